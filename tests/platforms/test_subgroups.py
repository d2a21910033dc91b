"""The check passes in subgroups of 8 to 64. Intel's 16 and AMD's 64 come with the smaller tilings of those GPUs.

Intel's OpenCL runtime for CPUs builds each kernel for the size that it asks for.
"""

from math import inf

import pytest
from vendor_tools import missing

from opwright import backends
from opwright.backends.spirv.emitter import uses_subgroups
from opwright.check.api import examine_all
from opwright.check.calls import Unsupported
from opwright.check.on_device import OnDevice
from opwright.check.selection import Selection, find_operators
from opwright.check.support import built_in

GPUS = {
    8: {},
    16: {"thread_registers": 64, "max_group_size": 512, "shared_bytes": 32 << 10},
    32: {},
    64: {"thread_registers": 128, "max_group_size": 512, "shared_bytes": 32 << 10},
}
#: An operator for each template that shuffles.
SAMPLE = ["argmax", "attention", "cumsum", "gated_delta_net", "linear", "rms_norm", "route_experts", "softmax", "sort"]


class OnlyWithSubgroups(OnDevice):
    """Leaves out the calls whose kernels have no shuffle, and those of more than `largest` elements."""

    def __init__(self, device, largest):
        super().__init__(device)
        self._largest = largest
        self._shuffles = {}

    def _plan(self, call):
        if call.size > self._largest:
            raise Unsupported("it is too large")
        plan = super()._plan(call)
        for launch in plan.launches:
            if launch.key not in self._shuffles:
                self._shuffles[launch.key] = uses_subgroups(launch.build("kernel"))
        if not any(self._shuffles[launch.key] for launch in plan.launches):
            raise Unsupported("it uses no subgroup")
        return plan


def stand_in(size):
    """Its kernels are not optimised, since the compiler takes minutes to vectorise some of them 64 wide."""
    devices = (device for device in backends.status("opencl").devices if "intel" in device.driver.lower())
    device = next((x for x in devices if x.kind == "software"), None) or missing("Intel's runtime", "intel-opencl-rt")

    class Unoptimised(type(device)):
        dialect = device.dialect._replace(flags=f"{device.dialect.flags} -cl-opt-disable")

    twin = backends.limited(device, subgroup_size=size, slow_compiler=False, **GPUS[size])
    twin.__class__ = Unoptimised
    twin.target = f"{device.target} unoptimised"
    return twin


def checked(size, operators, selection, largest=inf):
    """The trials that ran."""
    report = examine_all(OnlyWithSubgroups(stand_in(size), largest), find_operators(operators), selection)
    assert report.passed, report
    return [each.trial for each in report.outcomes if each.status == "passed" and each.trial.size != "reject"]


@pytest.mark.long
@pytest.mark.parametrize("size", GPUS)
def test_a_sample(size):
    trials = checked(size, SAMPLE, Selection(seed=size, share=0.14), largest=1 << 16)
    assert {trial.operator for trial in trials} == set(SAMPLE)


@pytest.mark.slow
@pytest.mark.parametrize("size", GPUS)
def test_every_operator_that_uses_them(size):
    trials = checked(size, built_in(), Selection())
    print(f"{len(trials)} trials of {len({trial.operator for trial in trials})} operators in subgroups of {size}")
    assert {trial.operator for trial in trials} > set(SAMPLE)
