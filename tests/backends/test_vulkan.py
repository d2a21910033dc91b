"""What is Vulkan's own: its queue, memory, caches and errors. The last test repeats the rest under validation."""

import dataclasses
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from kernels_by_hand import run_kernel

import opwright as ow
from opwright import backends, ir
from opwright.backends import submissions
from opwright.backends.device import ALIGNMENT, Header, Slot, Step
from opwright.errors import DeviceError, KernelError, OutOfMemoryError
from opwright.ir.kernel import buffer, build_kernel, scalar

if not backends.status("vulkan").devices:
    pytest.skip(backends.status("vulkan").problem, allow_module_level=True)

from opwright.backends.vulkan import adapter, heaps, pipelines, program, queue
from opwright.backends.vulkan.device import find_devices
from opwright.backends.vulkan.driver import lib
from opwright.backends.vulkan.subgroups import Offer

ALSO_VALIDATED = ("spirv", "instructions", "one_thread", "cooperation", "programs")
VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}


@pytest.fixture(params=backends.status("vulkan").devices, ids=str)
def vulkan(request):
    return request.param


def stepper(device, group_size=1):
    """Makes steps that set y to 3 x + n."""
    x, y, n = buffer(0, ir.u32, align=4), buffer(1, ir.u32, writable=True, align=4), scalar(0, ir.u32)

    def body():
        at = ir.group_id() * group_size + ir.thread_id()
        y[at] = 3 * x[at] + n

    kernel = build_kernel("affine", body, [x, y], [n], group_size, device.capabilities)
    header = Header.of(kernel)
    function = device.function(device.load(device.compile([kernel])), header)
    return lambda source, target, n, groups=1: Step(function, header, groups, (source, target), (n,), True)


def upload(device, array):
    region = (device.allocate(array.nbytes), 0)
    device.write(region, array.view(np.uint8))
    return region


def download(device, region, count, dtype=np.uint32):
    array = np.empty(count, dtype)
    device.read(region, array.view(np.uint8))
    return array


def python(code, **variables):
    command = [sys.executable, *code] if isinstance(code, list) else [sys.executable, "-c", code]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_queued_runs_keep_their_own_slots(vulkan):
    step, count = stepper(vulkan), 600
    memory, _ = region = upload(vulkan, np.arange(count + 1, dtype=np.uint32))
    middle = (vulkan.allocate(4), 0)
    chain = vulkan.record([step(Slot(0, -4), middle, 1), step(middle, Slot(1, 0), 2)], 2)
    for at in range(1, count + 1):
        chain.run([(memory, 4 * at), (memory, 4 * at)])
    del chain
    expected = [0]
    for _ in range(count):
        expected.append((9 * expected[-1] + 5) % 2**32)
    assert download(vulkan, region, count + 1).tolist() == expected


def test_a_long_program_is_split_and_stays_in_order(vulkan):
    step, count = stepper(vulkan), 2 * submissions.MOST_LAUNCHES + 5
    region = upload(vulkan, np.zeros(1, np.uint32))
    long = vulkan.record([step(Slot(0, 0), Slot(0, 0), n) for n in range(count)], 1)
    assert len(long._commands) == 3
    expected = 0
    for _ in range(2):
        long.run([region])
        for n in range(count):
            expected = (3 * expected + n) % 2**32
    assert download(vulkan, region, 1)[0] == expected


@pytest.mark.parametrize(("max_groups", "groups"), [(3, 1), (3, 9), (3, 10), (3, 32), (65535, 65535 * 2 + 7)])
def test_a_folded_grid_runs_each_group_once(vulkan, max_groups, groups):
    twin = backends.limited(vulkan, max_groups=max_groups)
    x = np.arange(2 * groups + 64, dtype=np.uint32)
    region = upload(twin, x)
    twin.record([stepper(twin, 2)(region, region, 1, groups)], 0).run([])
    x[: 2 * groups] = 3 * x[: 2 * groups] + 1
    np.testing.assert_array_equal(download(twin, region, x.size), x)


def test_a_huge_grid_is_spread_over_launches():
    step = Step(None, Header("huge", 0, "", 256, 0), 2**24 + 8, (), (), True)
    launches = list(program.split_grid(submissions.Part(step, 5, step.groups - 5), 65535))
    assert [x.first for x in launches] + [step.groups] == [5] + [x.first + x.columns * x.rows for x in launches]
    assert all(x.columns * x.rows * 256 < 2**31 for x in launches)


def test_many_arguments(vulkan):
    inputs = [np.array([at], np.int64) for at in range(40)]
    scalars = [(scalar(at, (ir.i32, ir.i64, ir.f32)[at % 3]), -at) for at in range(60)]

    def body(*arguments):
        for at, value in enumerate([*(x[0] for x in arguments[:40]), *arguments[41:]]):
            arguments[40][at] = value

    (result,) = run_kernel(vulkan, body, inputs, [np.zeros(100, np.int64)], scalars=scalars)
    assert result.tolist() == [*range(40), *range(0, -60, -1)]


def test_too_many_arguments_are_refused(vulkan):
    with pytest.raises(KernelError, match="600 arguments"):
        run_kernel(vulkan, lambda *_: None, [], [], scalars=[(scalar(at, ir.i32), 0) for at in range(600)])


@pytest.mark.parametrize("size", [0, 1, 4, 65536, 65540, 3 * queue._HALF_BYTES + 5])
@pytest.mark.parametrize("offset", [0, 3])
def test_copies_of_any_size_and_offset(vulkan, size, offset):
    expected = np.full(size + 8, 7, np.uint8)
    memory, _ = region = upload(vulkan, expected)
    data = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8).copy()
    expected[offset : offset + size] = data
    vulkan.write((memory, offset), data)
    data[:] = 0
    assert np.array_equal(download(vulkan, region, size + 8, np.uint8), expected)
    assert np.array_equal(download(vulkan, (memory, offset), size, np.uint8), expected[offset : offset + size])
    vulkan.free(memory)


def test_thousands_of_tensors_share_a_few_allocations():
    device, random = find_devices()[0], np.random.default_rng(0)
    live = {}
    for number in range(6000):
        live[number] = upload(device, np.full(random.integers(1, 9000), number, np.uint32))
        if number % 3 == 2:
            device.free(live.pop(random.choice(list(live)))[0])
    assert len({memory.handle for memory, _ in live.values()}) == 2
    assert all(memory.address % ALIGNMENT == 0 for memory, _ in live.values())
    assert all((download(device, region, region[0].size // 4) == number).all() for number, region in live.items())
    for memory, _ in live.values():
        device.free(memory)
    device.synchronize()
    assert [block.is_empty for block in device._context.heap.shared] == [True]


def test_memory_and_programs_may_be_dropped_while_queued(vulkan):
    step, count = stepper(vulkan, 64), 9 << 20
    large, small = upload(vulkan, np.ones(count, np.uint32)), (vulkan.allocate(256), 0)
    vulkan.record([step(large, large, 1, count // 64), step(large, small, 0)], 0).run([])
    vulkan.free(large[0])
    gc.collect()
    other = upload(vulkan, np.zeros(count, np.uint32))
    assert (download(vulkan, small, 64) == 12).all()
    vulkan.free(other[0])


def test_threads_share_a_device(vulkan):
    step = stepper(vulkan)

    def work(seed):
        region, results = (vulkan.allocate(4), 0), []
        once = vulkan.record([step(region, region, seed)], 0)
        for n in range(40):
            vulkan.write(region, np.array([n], np.uint32).view(np.uint8))
            once.run([])
            results.append(download(vulkan, region, 1)[0])
        return results

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[3 * n + seed for n in range(40)] for seed in range(4)]


def test_nans_are_found_where_the_driver_does_not_promise_them(vulkan):
    twin = backends.limited(vulkan)
    twin.dialect = dataclasses.replace(vulkan.dialect, keeps_specials=())
    a, b = (x.ravel().astype("f4") for x in np.meshgrid(*[[np.nan, -np.nan, np.inf, -np.inf, -0.0, 0, 1]] * 2))

    def body(a, b, y):
        at = ir.group_id()
        for row, result in enumerate((a[at] < b[at], a[at] <= b[at], a[at] == b[at], a[at] != b[at])):
            y[49 * row + at] = result

    (result,) = run_kernel(twin, body, [a, b], [np.zeros((4, 49), bool)], groups=49)
    np.testing.assert_array_equal(result, [a < b, a <= b, a == b, a != b])


def test_native_half_conversions(vulkan):
    """Lavapipe converts as IEEE does without promising it, so it can run the code that GPUs get."""
    if not (vulkan.capabilities.native_half or "llvmpipe" in vulkan.description):
        pytest.skip("the device's halves are converted in integer code")
    halves = np.arange(65536).astype(np.uint16).view(np.float16)
    floats = np.random.default_rng(0).integers(0x32000000, 0x48000000, 65536).astype(np.uint32).view(np.float32)

    def body(halves, floats, wide, narrow):
        at = ir.group_id()
        wide[at], narrow[at] = halves[at], floats[at]

    outputs = [np.zeros_like(floats), np.zeros_like(halves)]
    run_kernel(backends.limited(vulkan, native_half=True), body, [halves, floats], outputs, groups=65536)
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(outputs[0], halves.astype(np.float32))
        np.testing.assert_array_equal(outputs[1], floats.astype(np.float16))


def test_neighbouring_threads_write_parts_of_one_shared_vector(vulkan):
    """A shared array with wide accesses is declared as vectors, and a driver must not rewrite a whole one."""

    def body(x, y):
        thread, words = ir.thread_id(), ir.shared(ir.i32, 128)
        words[x[thread]] = thread
        ir.barrier()
        with ir.when(thread < 32):
            y.store(4 * thread, words.load(4 * thread, 4))

    order = np.random.default_rng(0).permutation(128).astype(np.int32)
    (result,) = run_kernel(vulkan, body, [order], [np.zeros(128, np.int32)], group_size=128)
    np.testing.assert_array_equal(result, np.argsort(order))


class Failing:
    """The loader, with one function that returns an error."""

    def __init__(self, name, result):
        setattr(self, name, lambda *_: result)

    def __getattr__(self, name):
        return getattr(lib, name)


def test_a_failed_allocation_leaves_the_device_working(vulkan, monkeypatch):
    with pytest.raises(OutOfMemoryError, match="1,025 bytes"):
        backends.limited(vulkan, max_allocation=1024).allocate(1025)
    vulkan.synchronize()
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError, match=f"{vulkan.name} cannot allocate"):
        patch.setattr("opwright.backends.vulkan.memory.lib", Failing("vkAllocateMemory", -2))
        vulkan.allocate(100 << 20)
    assert download(vulkan, upload(vulkan, np.array([5], np.uint32)), 1)[0] == 5


def test_memory_fills_to_the_budget_and_no_further(vulkan, monkeypatch):
    real = vulkan._context._adapter
    assert 0 < real.room(real.heaps.for_tensors()[0].heap) <= vulkan.memory_bytes
    monkeypatch.setattr(real, "room", lambda heap: 100 << 20)
    vulkan.free(vulkan.allocate(99 << 20))
    with pytest.raises(OutOfMemoryError, match="budget has room for 104,857,600"):
        vulkan.allocate(101 << 20)


GIB = 1 << 30
#: The flags of local, host-visible and cached memory, each with its heap.
AMD_TYPES = [(1, 0), (6, 1), (7, 2), (14, 1)]


@pytest.mark.parametrize(
    ("types", "sizes", "is_unified", "chosen", "total"),
    [
        (AMD_TYPES, [8 * GIB, 16 * GIB, GIB // 4], False, [0], 8 * GIB),  # a card never spills to the host
        (AMD_TYPES, [GIB // 2, 16 * GIB, GIB // 4], True, [0, 1], 16.5 * GIB),  # an APU with a small carve-out
        (AMD_TYPES, [96 * GIB, 16 * GIB, GIB // 4], True, [0, 1], 112 * GIB),  # and one with most of the memory
        (AMD_TYPES, [30 * GIB, 30 * GIB, GIB // 4], True, [0, 1], 32 * GIB),  # two views of the same memory
        ([(1, 0), (7, 0), (15, 0)], [24 * GIB], True, [0], 24 * GIB),  # Intel and Apple
    ],
)
def test_an_integrated_gpu_uses_all_its_memory_and_counts_it_once(types, sizes, is_unified, chosen, total):
    found = heaps.Heaps([heaps.MemoryType(at, *each) for at, each in enumerate(types)], sizes, is_unified)
    assert [each.number for each in found.for_tensors()] == chosen
    assert found.total_bytes(32 * GIB) == total


@pytest.mark.parametrize(
    ("offer", "size", "requested"),
    [
        ((0x10DE, 32, 32, 32, True, True), 32, 0),
        ((0x1002, 64, 32, 64, True, True), 32, 32),  # RDNA
        ((0x1002, 64, 64, 64, True, False), 64, 0),  # GCN
        ((0x8086, 32, 8, 32, True, True), 16, 16),
        ((0x106B, 32, 4, 32, True, False), 32, 0),  # MoltenVK on Apple's GPU
        ((0x8086, 32, 8, 32, True, False), 1, 0),  # and on Intel's
        ((0x5143, 64, 64, 128, True, True), 64, 64),  # Adreno
        ((0x10DE, 32, 32, 32, False, True), 1, 0),
    ],
)
def test_the_subgroup_suits_the_vendor(offer, size, requested):
    assert (Offer(*offer).size, Offer(*offer).requested) == (size, requested)


@pytest.mark.parametrize(
    ("shape", "subgroup", "shared_bytes"),
    [((16, 16, 16), 32, 32768), ((16, 16, 16), 64, 65536), ((8, 16, 16), 16, 49152), ((8, 8, 16), 16, 32768)],
)
def test_attention_takes_the_tensor_cores_of_amd_and_intel(vulkan, shape, subgroup, shared_bytes):
    limits = {"mma_shape": shape, "mma_registers": False, "subgroup_size": subgroup, "shared_bytes": shared_bytes}
    twin = backends.limited(vulkan, **limits)
    for dim in (64, 128):
        q = ow.tensor(np.zeros((4, 64, dim), np.float16), device=twin)
        launches = ow.compile(lambda q: ow.attention(q, q, q, causal=True))._launches(q)
        assert [launch.template for launch in launches] == ["tile attention"]
        assert Header.of(launches[0].build("attention")).shared_bytes <= shared_bytes


def test_a_failed_build_names_the_kernel(vulkan, monkeypatch):
    monkeypatch.setattr(pipelines, "lib", Failing("vkCreateComputePipelines", lib.VK_ERROR_UNKNOWN))
    with pytest.raises(KernelError, match=r"affine.*VK_ERROR_UNKNOWN"):
        stepper(vulkan)
    with pytest.raises(KernelError, match="damaged"):
        vulkan.load(b"not a binary of ours")


def test_a_lost_device_is_reported(vulkan, monkeypatch):
    region = upload(vulkan, np.zeros(1, np.uint32))
    once = vulkan.record([stepper(vulkan)(region, region, 1)], 0)
    monkeypatch.setattr(queue, "lib", Failing("vkQueueSubmit", lib.VK_ERROR_DEVICE_LOST))
    with pytest.raises(DeviceError, match="lost"):
        once.run([])


def test_a_device_that_lacks_a_feature_is_ruled_out(monkeypatch):
    has = adapter.Adapter.has
    monkeypatch.setattr(adapter.Adapter, "has", lambda self, name: name != "shaderInt64" and has(self, name))
    with pytest.raises(DeviceError, match="ruled out: it lacks shaderInt64"):
        find_devices()


def test_a_missing_driver_says_what_to_install(tmp_path):
    code = "from opwright import backends; print(backends.status('vulkan').problem, backends.find_device('cpu'))"
    absent = str(tmp_path / "absent.json")
    assert "mesa-vulkan-drivers" in python(code, VK_ICD_FILENAMES=absent, VK_DRIVER_FILES=absent)


def test_a_damaged_pipeline_cache_is_ignored_and_replaced(tmp_path):
    code = "from opwright import backends; import test_vulkan; test_vulkan.stepper(backends.find_device('vulkan'))"
    python(code, OPWRIGHT_CACHE=str(tmp_path))
    (path,) = (tmp_path / "vulkan-1").iterdir()
    assert pipelines.read_cache(path)
    path.write_bytes(path.read_bytes()[:-1])
    assert not pipelines.read_cache(path)
    python(code, OPWRIGHT_CACHE=str(tmp_path))
    assert pipelines.read_cache(path)
    python(code, OPWRIGHT_CACHE=str(path))  # a file, under which nothing can be written


#: Two copies to one place with no barrier between them.
HAZARD = """
import numpy as np
from opwright import backends
from opwright.backends.vulkan import queue
queue._before_copy = lambda commands: None
device = backends.find_device("vulkan")
memory = device.allocate(3)
for _ in range(2):
    device.write((memory, 0), np.zeros(3, np.uint8))
"""


def test_the_validation_layers_are_silent():
    if "SYNC-HAZARD" not in python(HAZARD, **VALIDATION):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("the validation layers are missing")
    files = [__file__, *(str(Path(__file__).with_name(f"test_{name}.py")) for name in ALSO_VALIDATED)]
    chosen = "not layers_are_silent and not valid and not missing_driver and not cache"
    devices = ",".join(device.name for device in backends.status("vulkan").devices)
    arguments = ["-m", "pytest", "-qs", "-p", "no:cacheprovider", "-k", chosen, *files]
    output = python(arguments, OPWRIGHT_TEST_DEVICES=devices, **VALIDATION)
    assert not [
        line for line in output.splitlines() if "VUID-" in line or "SYNC-" in line or "Validation Error" in line
    ]
