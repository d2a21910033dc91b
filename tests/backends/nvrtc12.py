"""Compiles the checker's kernels for cards that only NVRTC 12 serves. It needs tests/ and [cuda12] on the path.

    python nvrtc12.py variants 61 70    one kernel for each variant of each template
    python nvrtc12.py sample 61         also every kernel of the checker's sample, which takes minutes

It prints what it compiled, as JSON.
"""

import gc
import json
import sys
from contextlib import suppress

from template_calls import planning_as

from opwright.backends.cuda import compiler, toolkit
from opwright.backends.device import Header
from opwright.check import trials
from opwright.check.calls import Refused, Unsupported
from opwright.check.on_device import OnDevice
from opwright.check.runner import Examiner
from opwright.check.selection import Selection, find_operators
from opwright.check.variants import variant

#: The SMs and the most shared memory for one workgroup, of a GTX 750 Ti, a GTX 980, a P100, a GTX 1080 and a V100.
GPUS = {50: (5, 48 << 10), 52: (16, 48 << 10), 60: (56, 48 << 10), 61: (20, 48 << 10), 70: (80, 96 << 10)}
OPERATORS = find_operators(())
_UNIT_KERNELS = 50
_DRIVE_DISPLAYS = (50, 52, 61)


def stand_in(architecture):
    """It plans as that GPU would. Nothing can run on it."""
    capabilities = compiler.capabilities_of(*GPUS[architecture], 8 << 30, architecture)
    return OnDevice(planning_as(capabilities))


def launches(subject, chosen):
    for trial in chosen:
        with suppress(Refused, Unsupported):
            yield from subject._plan(trials.call_of(OPERATORS[trial.operator], trial, 0)).launches
        subject.prepare(())


def build(planned, capabilities, architecture):
    for start in range(0, len(planned), _UNIT_KERNELS):
        kernels = [launch.build(f"kernel{at}") for at, launch in enumerate(planned[start : start + _UNIT_KERNELS])]
        cubin = compiler.compile_cubin(kernels, capabilities, architecture, in_parts=architecture in _DRIVE_DISPLAYS)
        assert cubin.startswith(b"\x7fELF")
        for header in map(Header.of, kernels):
            assert f".text.{header.name}\0".encode() in cubin
            assert header.shared_bytes <= GPUS[architecture][1] and header.group_size <= 1024


def main(extent, *architectures):
    report = {"bindings": toolkit.BINDINGS, "nvrtc": toolkit.nvrtc_version()}
    operators = OPERATORS
    for architecture in map(int, architectures):
        subject = stand_in(architecture)
        surveyed = Examiner(subject, operators, 0).survey()
        # The cards have the same templates, so the next needs only the operators that reached them.
        operators = {trial.operator: OPERATORS[trial.operator] for trial in surveyed.values()}
        planned = {variant(launch): launch for launch in launches(subject, sorted(set(surveyed.values())))}
        assert set(planned) >= set(surveyed)
        report[architecture] = sorted(planned)
        if extent == "sample":
            sample = (trial for trial in Selection().trials(OPERATORS) if trial.size != "reject")
            planned |= {launch.key: launch for launch in launches(subject, sample)}
        build(list(planned.values()), subject.device.capabilities, architecture)
    print(json.dumps(report))


if __name__ == "__main__":
    gc.freeze()  # planning makes many objects, and would have the collector search the old ones again and again
    gc.set_threshold(20_000)
    main(*sys.argv[1:])
