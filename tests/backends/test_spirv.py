"""Both flavours of SPIR-V satisfy spirv-val, and mean the same on the devices that run them."""

import dataclasses
import itertools
import os
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
from kernels_by_hand import run_kernel

from opwright import backends, ir
from opwright.backends.spirv.codes import OPCODES
from opwright.backends.spirv.kernel import kernel_module
from opwright.backends.spirv.shader import Dialect, shader_module
from opwright.errors import KernelError
from opwright.ir.kernel import buffer, build_kernel, scalar
from opwright.ir.mma import fragment_of
from opwright.ir.types import DTYPES

LEAST = ir.Capabilities()
MOST = dataclasses.replace(
    LEAST, subgroup_size=32, native_half=True, native_dot=True, mma_shape=(16, 16, 16), mma_registers=True
)
ALL_WIDTHS = (16, 32, 64)
STRICT = Dialect(ALL_WIDTHS, ALL_WIDTHS, ALL_WIDTHS, 32)
THREADS = 64


def offered(dtypes):
    return [dtype for dtype in dtypes if dtype is not ir.f64 or ir.capabilities().float64]


def conversions(x, y, count):
    for at, (source, target) in enumerate(itertools.product(offered(DTYPES.values()), repeat=2)):
        y.view(target)[at] = x.view(source)[count]


def integers(x, y, count):
    for dtype in (ir.i32, ir.u32, ir.i64, ir.u64):
        a, b = x.view(dtype)[0], ir.clamp(x.view(dtype)[1], 1, 31)
        flags = ((a < b) & (a <= b)) | ((a == b) ^ (a != count))
        for at, result in enumerate((a + b, a - b, a * b, a // b, a % b, a << b, a >> b, a & b, a | b, a ^ b, flags)):
            y.view(dtype)[at] = result
    for low, high in ((-8, 7), (0, 15), (0, 255)):
        y[high] = ir.dot(count, [x[0], x[1]], [x[2], x[3]], low, high)


def floats(x, y, count):
    for dtype in offered((ir.f32, ir.f64)):
        a, b = x.view(dtype)[0], x.view(dtype)[1]
        results = [a + b, a - b, a * b, a / b, -a, abs(a), ir.mad(a, b, 0.5), a < b, a <= b, a == b, a != a]
        results += [function(a) for function in (ir.sqrt, ir.floor, ir.ceil, ir.trunc, ir.rint)]
        for at, result in enumerate([*results, ir.native("exp2", a), ir.where(a < 0, float("nan"), -float("inf"))]):
            y.view(dtype)[at] = result


def memory(x, y, count):
    thread = ir.thread_id()
    for dtype in offered((ir.u8, ir.f16, ir.i32, ir.f32, ir.u64, ir.f64)):
        source, target = x.view(dtype), y.view(dtype)
        shared, private, table = ir.shared(dtype, 4 * THREADS + 1), ir.private(dtype, 4), ir.table(dtype, range(8))
        shared.store(4 * thread, source.load(ir.cast(4 * thread, ir.i64) - 8, 4))
        private.store(0, table.load(4 * (count & 1), 4))
        source.prefetch(thread)
        ir.barrier()
        target.store(2 * thread, shared.load(2 * thread, 2))
        target[thread - count] = ir.where(count < 3, shared[thread], private[count & 3])
    y.view(ir.i32).store_max(count, thread)
    y.view(ir.i32).store_add(count + 1, thread)


def control(x, y, count):
    total = ir.Variable(0)
    for outer in ir.loop(ir.cast(count, ir.i64), unroll=4):
        for inner in ir.loop(3, unroll=4):
            with ir.when(x[inner] < outer):
                total.value = total.value + 1
            with ir.otherwise():
                total.value = total.value * 3
    y[ir.group_id()] = ir.reduce_lane_group([total.value], lambda a, b: [a[0] + b[0]], THREADS)[0]


def mma_product(x, y, role):
    """The first subgroup multiplies the two tiles of halves in `x`, and adds the product to itself."""
    (rows, columns, depth), thread = ir.capabilities().mma_shape, ir.thread_id()
    first, words = rows * depth // 2, (rows + columns) * depth // 2
    halves, sums = ir.shared(ir.u32, words), ir.shared(ir.f32, rows * columns)
    for at in ir.loop(thread, words, THREADS):
        halves[at] = x.view(ir.u32)[at]
    ir.barrier()
    with ir.when(thread < ir.capabilities().subgroup_size):
        total, stride = ir.MmaAccumulator(), (depth if role == "b" else columns) // 2
        for _ in ir.loop(2):
            total.mma(ir.load_fragment(halves, 0, depth // 2, "a"), ir.load_fragment(halves, first, stride, role))
        total.store(sums, 0, columns)
    ir.barrier()
    for at in ir.loop(thread, rows * columns, THREADS):
        y.view(ir.f32)[at] = sums[at]


BODIES = [conversions, integers, floats, memory, control]


def built(body, capabilities):
    buffers, count = [buffer(0, ir.i32, constant=True), buffer(1, ir.i32, writable=True)], scalar(0, ir.i32)
    return build_kernel(body.__name__, lambda: body(*buffers, count), buffers, [count], THREADS, capabilities)


def tiles(x, y, count):
    for role in ("b", "b_transposed"):
        mma_product(x, y, role)
    total = ir.MmaAccumulator()
    total.assign([x.view(ir.f32).load(2 * at, 2) for at in range(4)])
    words = x.view(ir.u32).load(8, 4)
    total.mma(fragment_of(words, ir.f16), fragment_of(words, ir.f16, "b"))
    y.view(ir.f32).store(0, total.pairs()[0])


def every_kernel_module(capabilities):
    capabilities = dataclasses.replace(capabilities, native_dot=False, float64=True)
    return kernel_module([built(body, capabilities) for body in BODIES], capabilities, capabilities.subgroup_size)


@cache
def validator():
    if not (path := shutil.which("spirv-val")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("spirv-val is missing: install spirv-tools")
    return path


def complaints(module, environment):
    command = [validator(), "--target-env", environment, "-"]
    result = subprocess.run(command, input=module.binary(), capture_output=True, check=False)
    return (result.stdout + result.stderr).decode() or result.returncode


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(("capabilities", "dialect"), [(LEAST, Dialect()), (MOST, STRICT)], ids=["least", "most"])
def test_shaders_are_valid(body, capabilities, dialect):
    assert not complaints(shader_module(built(body, capabilities), capabilities, dialect), "vulkan1.2")


def test_cooperative_matrices_are_valid():
    found = complaints(shader_module(built(tiles, MOST), MOST, STRICT), "vulkan1.3")
    if found and "Invalid capability operand: 6022" in found:
        pytest.skip("this spirv-val predates cooperative matrices")
    assert not found


@pytest.mark.parametrize("capabilities", [LEAST, MOST], ids=["least", "most"])
def test_kernel_modules_are_valid(capabilities):
    assert not complaints(every_kernel_module(capabilities), "spv1.2")


def test_the_validator_notices_a_fault():
    module = shader_module(built(control, LEAST), LEAST, Dialect())
    module.modes.clear()
    assert "LocalSize" in complaints(module, "vulkan1.2")


def test_the_validated_kernels_use_every_opcode():
    modules = [shader_module(built(body, MOST), MOST, STRICT) for body in (*BODIES, tiles)]
    modules += [shader_module(built(floats, LEAST), LEAST, Dialect()), every_kernel_module(MOST)]
    used = {line.split()[0].removeprefix("Op") for module in modules for line in module.text().splitlines()}
    assert used == set(OPCODES)


def test_float_controls_are_asked_for_only_where_offered():
    text = shader_module(built(floats, LEAST), LEAST, Dialect(nearest_even=(32,), keeps_subnormals=(16,))).text()
    modes = {tuple(line.split()[2:]) for line in text.splitlines() if line.startswith("OpExecutionMode")}
    assert modes == {("LocalSize", str(THREADS), "1", "1"), ("RoundingModeRTE", "32"), ("DenormPreserve", "16")}


def test_no_float_arithmetic_may_be_contracted():
    lines = [line.split() for line in shader_module(built(floats, MOST), MOST, STRICT).text().splitlines()]
    results = {line[2] for line in lines if line[0] in ("OpFAdd", "OpFSub", "OpFMul")}
    assert len(results) == 3
    assert results <= {line[1] for line in lines if line[-1] == "NoContraction"}


def test_an_unknown_native_function_is_named():
    def body(x, y, count):
        y[0] = ir.native("j0", x[0])

    with pytest.raises(KernelError, match="'j0'"):
        shader_module(built(body, LEAST), LEAST, Dialect())


@pytest.mark.parametrize("role", ["b", "b_transposed"])
def test_cooperative_matrices_multiply(role):
    devices = [device for device in backends.status("vulkan").devices if device.capabilities.mma_shape]
    if not devices:
        pytest.skip("no Vulkan device has cooperative matrices")
    for device in devices:
        rows, columns, depth = device.capabilities.mma_shape
        a, b = (np.random.default_rng(n).integers(-9, 9, (size, depth)) for n, size in enumerate((rows, columns)))
        halves = np.concatenate([a.ravel(), (b if role == "b" else b.T).ravel()]).astype(np.float16)
        result = np.zeros((rows, columns), np.float32)
        run_kernel(device, lambda x, y: mma_product(x, y, role), [halves], [result], group_size=THREADS)
        np.testing.assert_array_equal(result, 2 * a @ b.T)
