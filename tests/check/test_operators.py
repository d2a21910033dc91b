"""Every operator on every back end, through the runner that `opwright check` uses."""

from pathlib import Path

import pytest

import opwright as ow
from opwright import backends
from opwright.backends.cpu.device import CpuDevice
from opwright.backends.cpu.host import Processor, host_processor
from opwright.check import records
from opwright.check.api import examine_all
from opwright.check.on_device import OnDevice
from opwright.check.selection import Selection, find_operators
from opwright.check.support import built_in

pytestmark = pytest.mark.long

RECORDS = Path(__file__).parents[2] / "records"
#: A software driver takes 0.1 to 0.3 s to build a kernel, so each gets a share of the sample, with a seed of its own.
SOFTWARE_SHARE = 0.08
#: What lesser GPUs offer, and the operators whose templates read those limits.
LESSER = {
    "no subgroups": {"subgroup_size": 1, "max_group_size": 128, "shared_bytes": 16384, "thread_registers": 64},
    "no native arithmetic": {"native_half": False, "native_fma": False, "native_dot": False, "float64": False},
    "few groups": {"max_groups": 7},
}
ON_TEMPLATES = ["add", "argmax", "attention", "cast", "cumsum", "linear", "matmul", "rms_norm", "softmax", "sort"]


def test_every_operator(device, pytestconfig):
    selection = Selection(share=pytestconfig.getoption("share"))
    names = built_in()
    if device.kind == "software":
        selection = Selection(seed=backends.devices().index(device), share=SOFTWARE_SHARE)
        drivers = [x for x in backends.devices() if (x.backend, x.kind) == (device.backend, "software")]
        names = names[drivers.index(device) :: len(drivers)]  # those of one back end share the operators out
    report = examine_all(OnDevice(device), find_operators(names), selection)
    assert report.passed, report
    assert sorted(report.by_operator()) == names
    assert not list(records.contradictions(report, records.read_all(RECORDS)))


def gpu_style():
    """The first device that runs the GPU templates."""
    found = (device for device in backends.devices() if not device.capabilities.is_cpu)
    return next(found, None) or pytest.skip("left out: no device runs the GPU templates")


def check_templates(device):
    report = examine_all(OnDevice(device), find_operators(ON_TEMPLATES), Selection(share=SOFTWARE_SHARE))
    assert report.passed, report


@pytest.mark.parametrize("limits", LESSER.values(), ids=LESSER)
def test_a_lesser_gpu(limits):
    check_templates(backends.limited(gpu_style(), **limits))


def test_products_that_share_an_input_fit_a_gpu_without_subgroups():
    device = backends.limited(gpu_style(), **LESSER["no subgroups"])
    weights = [ow.quantize(ow.full((8, 4096), n, device="cpu"), "q8_0").to(device) for n in (127.0, 254.0, 508.0)]
    results = ow.compile(lambda x: [ow.linear(ow.rms_norm(x), w) for w in weights])(ow.ones(4096, device=device))
    assert [y.numpy()[-1] for y in results] == pytest.approx([4096 * n for n in (127, 254, 508)], rel=1e-4)


def test_a_lesser_processor():
    limits = {"vector_lanes": 4, "vector_registers": 16, **LESSER["no native arithmetic"]}
    check_templates(backends.limited(backends.find_device("cpu"), **limits))


def test_without_float64_every_case_still_runs():
    device = backends.limited(backends.find_device("cpu"), float64=False)
    report = examine_all(OnDevice(device), find_operators(["pad"]), Selection())
    passed, skipped = (
        {each.trial.case for each in report.outcomes if each.status == status and each.trial.size == "given"}
        for status in ("passed", "unsupported")
    )
    assert report.passed and skipped and skipped <= passed


def test_avx2_alone():
    host = host_processor()
    if "avx512f" not in host.features:
        pytest.skip("without AVX-512, the cpu device itself has the narrower code")
    features = frozenset(name for name in host.features if "512" not in name and "vnni" not in name)
    device = CpuDevice(Processor(host.triple, "haswell", features))
    assert (device.capabilities.vector_lanes, device.capabilities.native_dot) == (8, True)
    report = examine_all(OnDevice(device), find_operators([*ON_TEMPLATES, "interpolate"]), Selection())
    assert report.passed, report
