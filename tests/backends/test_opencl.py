"""What only the OpenCL back end has: platforms, probes and the driver's errors."""

import ctypes
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from kernels_by_hand import run_kernel

from opwright import backends, ir
from opwright.backends.device import Header
from opwright.errors import DeviceError, KernelError, OutOfMemoryError
from opwright.ir.kernel import buffer, build_kernel

cl = pytest.importorskip("pyopencl")

from opwright.backends.opencl import dialect, driver, platforms, printer, program  # noqa: E402
from opwright.backends.opencl.device import OpenClDevice  # noqa: E402

NVIDIA = SimpleNamespace(
    extensions="cl_khr_fp64 cl_nv_device_attribute_query", compute_capability_major_nv=9, compute_capability_minor_nv=0
)


@pytest.fixture
def opencl():
    found, problem, _ = backends.status("opencl")
    if not found:
        pytest.skip(problem)
    return found[0]


def works(device):
    (got,) = run_kernel(device, lambda out: out.store(0, 7), [], [np.zeros(1, np.int32)])
    return got[0] == 7


def test_a_broken_platform_disables_only_itself(opencl, monkeypatch):
    def fail():
        raise OSError("the firmware is missing")

    real, broken = cl.get_platforms(), SimpleNamespace(get_devices=fail)
    monkeypatch.setattr(cl, "get_platforms", lambda: [broken, *reversed(real)])
    listed = [(device.name, device.driver) for device in backends.status("opencl").devices]
    assert [(device.name, device.driver) for device in platforms.find_devices()] == listed
    monkeypatch.setattr(cl, "get_platforms", lambda: [broken])
    with pytest.raises(DeviceError, match="the firmware is missing"):
        platforms.find_devices()


def test_intels_runtime_is_found_with_no_variable_and_leaves_none():
    if not list(metadata.distributions(name="intel-opencl-rt")):
        pytest.skip("intel-opencl-rt is not installed")
    script = "import os, opwright.backends as b; print([d.driver for d in b.status('opencl').devices], [*os.environ])"
    clean = {name: value for name, value in os.environ.items() if not name.startswith("OCL_ICD")}
    printed = subprocess.run([sys.executable, "-c", script], env=clean, capture_output=True, text=True).stdout
    assert "Intel(R) OpenCL" in printed and "OCL_ICD" not in printed


def test_a_spelling_that_fails_its_probe_gives_way(opencl, monkeypatch):
    wrong = dialect.Spelling("wrong", "#define widen(h) (float)(h)\n#define narrow(f) (ushort)(f)")
    portable = next(pair for pair in dialect.candidates(NVIDIA) if pair[0] == "half" and pair[1].name == "core")
    offered = [("dot", dialect.Spelling("rejected", "no such words;")), ("half", wrong), portable]
    monkeypatch.setattr(dialect, "candidates", lambda _: offered)
    device = OpenClDevice(opencl._driver.device)
    assert device.dialect.features == dict([portable]) and "-Werror" in device.dialect.options
    assert not device.capabilities.native_dot and works(device)


def test_nvidias_dialect_compiles_to_its_instructions():
    clang = next(filter(None, map(shutil.which, ("clang", *(f"clang-{n}" for n in range(14, 25))))), None)
    if clang is None:
        pytest.skip("clang is not installed")
    features = {feature: spelling for feature, spelling in dialect.candidates(NVIDIA) if spelling.name == "ptx"}
    found, out = dialect.Dialect("", "", features, True), buffer(0, ir.i32, writable=True)
    has = ir.Capabilities(subgroup_size=32, native_half=True, native_dot=True)

    def body():
        out.prefetch(99)
        total = ir.dot(ir.dot(0, [out[0]], [out[1]], -8, 7), [out[2]], [out[3]], 0, 15)
        out.view(ir.f16)[0] = ir.shuffle_xor(out.view(ir.f16)[1] * total, 16)

    text = found.prelude + printer.print_program([build_kernel("all", body, [out], [], 32, has)], has, found)
    command = [clang, "-x", "cl", found.options, "-Werror", "-target", "nvptx64-nvidia-nvcl", "-O1", "-S", "-o-", "-"]
    command.append("-Dasm=__asm__")  # NVIDIA's compiler has the short keyword in OpenCL C too
    result = subprocess.run(command, input=text + dialect.probe_source(found, 64), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for name in ("shfl.sync.bfly", "dp4a.s32", "dp4a.u32", "cvt.f32.f16", "cvt.rn.f16", "prefetch.global", "mul.rn"):
        assert name in result.stdout.partition("ow_all(")[2].partition("probe")[0]


def test_a_program_loads_from_what_another_device_object_compiled(device):
    """For PoCL that is the program's text."""
    if device.backend != "opencl":
        pytest.skip("it is not an OpenCL device")
    compiler, loader = OpenClDevice(device._driver.device), OpenClDevice(device._driver.device)
    loader.compile = compiler.compile
    assert works(loader)


def test_failed_builds_are_kernel_errors(opencl):
    with pytest.raises(KernelError, match="no_such_function"):
        run_kernel(opencl, lambda out: out.store(0, ir.native("no_such_function", out[0])), [], [np.zeros(1, "f4")])
    with pytest.raises(KernelError):
        opencl.load(b"not a program")
    with pytest.raises(KernelError, match="by zero"):  # only a warning
        opencl._driver.build_source("kernel void f(global int* x) { x[0] = x[1] / 0; }", opencl.dialect.options)
    module = opencl.load(opencl.compile([build_kernel("empty", lambda: None, [], [], 1, opencl.capabilities)]))
    with pytest.raises(KernelError, match="INVALID_KERNEL_NAME"):
        opencl.function(module, Header("other", 0, "", 1, 0))
    assert works(opencl)


@pytest.mark.parametrize(
    ("status", "error"), [("MEM_OBJECT_ALLOCATION_FAILURE", OutOfMemoryError), ("OUT_OF_RESOURCES", DeviceError)]
)
def test_a_failed_launch_is_typed_and_names_its_kernel(opencl, monkeypatch, status, error):
    failing = ctypes.CFUNCTYPE(ctypes.c_int32)(lambda: getattr(cl.status_code, status))
    with monkeypatch.context() as patch:
        patch.setattr(program, "entry", lambda name: failing if "NDRange" in name else driver.entry(name))
        with pytest.raises(error, match=f"by_hand.*{status}"):
            works(opencl)
    assert works(opencl)


def test_allocations_keep_to_a_lowered_limit_and_the_drivers_own(opencl):
    with pytest.raises(OutOfMemoryError, match="1,025 bytes"):
        backends.limited(opencl, max_allocation=1024).allocate(1025)
    with pytest.raises(OutOfMemoryError, match="cannot allocate"):
        backends.limited(opencl, max_allocation=1 << 60).allocate(1 << 60)


def test_a_forked_child_is_told_to_spawn(opencl, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(DeviceError, match="spawn"):
        opencl.synchronize()


@pytest.mark.slow
def test_oclgrind_finds_no_bad_access_or_race():
    if not shutil.which("oclgrind"):
        pytest.skip("Oclgrind is not installed")
    names = ("instructions", "one_thread", "cooperation", "programs")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    # Oclgrind cannot run all that its optimiser emits, is not thread-safe, and takes minutes over every half pattern.
    command = ["oclgrind", "--data-races", "--build-options", "-cl-opt-disable", sys.executable, "-m", "pytest", "-qs"]
    command += ["-k", "not every_pattern and not share_a_device", *files]
    environment = {**os.environ, "OPWRIGHT_TEST_DEVICES": "opencl", "CI": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "Oclgrind Simulator" in result.stdout, result.stdout
    assert not result.stderr  # it exits with 0 whatever it reports
