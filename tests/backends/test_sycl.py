"""What is SYCL's own: finding the runtime, choosing subgroups, the native replay and errors."""

import os
import subprocess
import sys

import numpy as np
import pytest
from kernels_by_hand import run_kernel

from opwright import backends, ir
from opwright.backends.device import Header, Slot, Step
from opwright.errors import DeviceError, KernelError, OutOfMemoryError
from opwright.ir.kernel import buffer, build_kernel, scalar

if not backends.status("sycl").devices:
    pytest.skip(backends.status("sycl").problem, allow_module_level=True)

from opwright.backends.sycl import device as sycl_device
from opwright.backends.sycl import program


@pytest.fixture(params=backends.status("sycl").devices, ids=str)
def sycl(request):
    return request.param


def affine_step(device, source, target, groups=1):
    """Sets y to 3 x + 1, in a kernel that has the name of a built-in function."""
    x, y = buffer(0, ir.u32, align=4), buffer(1, ir.u32, writable=True, align=4)

    def body():
        y[ir.group_id()] = 3 * x[ir.group_id()] + 1

    kernel = build_kernel("exp", body, [x, y], [], 1, device.capabilities)
    header = Header.of(kernel)
    function = device.function(device.load(device.compile([kernel])), header)
    return Step(function, header, groups, (source, target), (), True)


@pytest.mark.parametrize("first", ["sycl", "opencl"])
def test_the_runtime_is_found_with_no_variable_set(first):
    code = (
        f"import os; from opwright import backends; backends.status({first!r}); "
        "print(len(backends.status('sycl').devices), 'OCL_ICD_FILENAMES' in os.environ)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OCL_ICD_FILENAMES"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.split() == [str(len(backends.status("sycl").devices)), "False"]


def test_a_device_without_usm_is_ruled_out(monkeypatch):
    class Lesser:
        has_aspect_usm_device_allocations = False

        def __getattr__(self, name):
            return getattr(handle, name)

    handle = backends.find_device("sycl")._queue._device
    monkeypatch.setattr(sycl_device.dpctl, "get_devices", lambda: [Lesser()])
    with pytest.raises(DeviceError, match=r"install.*lacks unified shared memory"):
        sycl_device.find_devices()


@pytest.mark.parametrize("size", [2, 8, 32])
def test_subgroups_of_a_chosen_size(sycl, size):
    def body(y):
        for at in range(size):
            y[64 * at + ir.thread_id()] = ir.shuffle_xor(ir.thread_id(), at)

    twin = backends.limited(sycl, subgroup_size=size)
    (result,) = run_kernel(twin, body, [], [np.zeros((size, 64), np.int32)], group_size=64)
    np.testing.assert_array_equal(result, np.arange(size)[:, None] ^ np.arange(64))


def test_a_subgroup_that_the_device_lacks_is_refused(sycl):
    with pytest.raises(KernelError, match="not of 512"):
        run_kernel(backends.limited(sycl, subgroup_size=512), lambda: None, [], [])


def test_queued_runs_keep_their_own_slots_and_grids_are_split(sycl):
    twin, x = backends.limited(sycl, max_groups=3), np.zeros((21, 8), np.uint32)
    x[0] = np.arange(8)
    memory = twin.allocate(x.nbytes)
    twin.write((memory, 0), x.reshape(-1).view(np.uint8))
    chain = twin.record([affine_step(twin, Slot(0, -32), Slot(0, 0), 7)], 1)
    for row in range(1, 21):
        chain.run([(memory, 32 * row)])
        x[row, :7] = 3 * x[row - 1, :7] + 1
    del chain
    twin.synchronize()
    result = np.empty_like(x)
    twin.read((memory, 0), result.reshape(-1).view(np.uint8))
    twin.free(memory)
    np.testing.assert_array_equal(result, x)


def test_many_arguments_of_every_type(sycl):
    dtypes = (ir.i32, ir.u32, ir.i64, ir.u64, ir.f32, ir.f64 if sycl.capabilities.float64 else ir.f32)
    inputs, scalars = [np.array([at]) for at in range(40)], [(scalar(at, dtypes[at % 6]), 40 + at) for at in range(60)]

    def body(*arguments):
        for at, value in enumerate([*(x[0] for x in arguments[:40]), *arguments[41:]]):
            arguments[40][at] = value

    (result,) = run_kernel(sycl, body, inputs, [np.zeros(100, np.int64)], scalars=scalars)
    assert result.tolist() == list(range(100))


def test_failures_are_typed_and_leave_the_device_working(sycl, monkeypatch):
    with pytest.raises(OutOfMemoryError, match="limit"):
        sycl.allocate(sycl.capabilities.max_allocation + 1)
    with pytest.raises(OutOfMemoryError, match=sycl.name):
        backends.limited(sycl, max_allocation=2**60).allocate(2**50)
    with pytest.raises(KernelError, match="cannot build"):
        sycl.load(b"this is no SPIR-V at all")
    region = (sycl.allocate(4), 0)
    step = affine_step(sycl, region, region)
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="launching exp"):
        patch.setitem(program._TYPES, "I", 14)  # a type that dpctl refuses
        sycl.record([step], 0).run([])
    word = np.array([2], np.uint32)
    sycl.write(region, word.view(np.uint8))
    sycl.record([step], 0).run([])
    sycl.read(region, word.view(np.uint8))
    assert word[0] == 7


@pytest.mark.parametrize("dtype", [ir.boolean, ir.u8, ir.i32, ir.i64, ir.f32], ids=str)
def test_a_loop_may_copy_one_variable_to_another(sycl, dtype):
    def body(y):
        a, b = (ir.Variable(ir.cast(first, dtype)) for first in (0, 1))
        for _ in ir.loop(ir.thread_id() % 13):
            a.value, b.value = b.value, a.value ^ b.value if dtype is ir.boolean else a.value + b.value
        y[ir.thread_id()] = a.value

    expected = np.resize([0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144], 64)
    (result,) = run_kernel(sycl, body, [], [np.zeros(64, np.int32)], group_size=64)
    np.testing.assert_array_equal(result, expected % 2 if dtype is ir.boolean else expected)
