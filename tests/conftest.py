"""A test that takes `device` runs on every usable back end, or on the devices that OPWRIGHT_TEST_DEVICES lists."""

import gc
import os
import shutil
import tempfile
import zlib
from functools import cache

import pytest

from opwright import backends
from opwright.ops import everything  # noqa: F401 (importing an operator defines it)

#: The drivers that need no GPU: the back end of each, and words of which its description or driver has one.
SOFTWARE_DRIVERS = {
    "lavapipe": ("vulkan", ("llvmpipe", "lavapipe")),
    "PoCL": ("opencl", ("portable computing language",)),
    "Intel OpenCL": ("opencl", ("intel",)),
    "Intel SYCL": ("sycl", ("",)),
}
_used_devices = pytest.StashKey[bool]()


def _named():
    return [name.strip() for name in os.environ.get("OPWRIGHT_TEST_DEVICES", "").split(",") if name.strip()]


@cache
def _devices():
    return list(dict.fromkeys(map(backends.find_device, _named()))) or backends.devices()


def _missing_drivers():
    for name, (backend, words) in SOFTWARE_DRIVERS.items():
        found, problem, _ = backends.status(backend)
        if not any(word in f"{device.description} {device.driver}".lower() for device in found for word in words):
            yield f"{name} ({problem or 'its driver is not installed'})"


def pytest_addoption(parser):
    parser.addoption("--share", type=float, default=1.0, help="the part of the check's sample that a real device runs")


def pytest_configure(config):
    os.environ["OPWRIGHT_NO_FALLBACK"] = "1"
    os.environ["OPWRIGHT_CALIBRATE"] = "0"  # a path that is slow on a software driver must still be tested
    # PoCL would otherwise spend most of each build on vectorising the loop over a group's threads.
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")
    if not os.environ.get("OPWRIGHT_CACHE"):
        os.environ["OPWRIGHT_CACHE"] = folder = tempfile.mkdtemp(prefix="opwright-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_sessionstart():
    if os.environ.get("CI") == "true" and (missing := list(_missing_drivers())):
        raise pytest.UsageError(f"CI needs every software driver, and lacks {'; '.join(missing)}")


def _devices_for(test):
    """OpenCL drivers on a CPU take turns, unless they are named or the test is of a back end or of the check."""
    twins = [device for device in _devices() if (device.backend, device.kind) == ("opencl", "software")]
    if _named() or test.path.parent.name in ("backends", "check") or not twins:
        return _devices()
    chosen = twins[zlib.crc32(test.name.encode()) % len(twins)]
    return [device for device in _devices() if device is chosen or device not in twins]


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    given = (
        mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0] for mark in marks
    )
    if "device" in metafunc.fixturenames and not any("device" in names for names in given):
        metafunc.parametrize("device", _devices_for(metafunc.definition), ids=str, indirect=True, scope="session")
        metafunc.config.stash[_used_devices] = True


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Long tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


def pytest_collection_finish():
    gc.freeze()  # or each collection would search all that the tests have imported, PyTorch included
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def device(request):
    return backends.find_device(request.param)


@pytest.fixture
def one_driver(device):
    """Of the drivers that run a GPU's kernels on a CPU, a costly test takes only the quickest to compile."""
    if device.kind in ("cpu", "software") and device.backend not in ("cpu", "vulkan"):
        pytest.skip("these paths are a GPU's, and one driver on a CPU is enough to run them")


def pytest_terminal_summary(terminalreporter, config):
    # Under xdist this process collects nothing, so it cannot tell whether a test took a device.
    if not config.stash.get(_used_devices, False) and not config.getoption("numprocesses", None):
        return
    terminalreporter.write_line("devices: " + ", ".join(f"{device} ({device.description})" for device in _devices()))
    if _named():
        terminalreporter.write_line("left out: every device that OPWRIGHT_TEST_DEVICES does not list")
    elif missing := list(_missing_drivers()):
        terminalreporter.write_line(f"left out: {'; '.join(missing)}")
