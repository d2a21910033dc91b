"""The kernels that use wgmma. Without a Hopper GPU, a model of the instructions runs on Intel's OpenCL."""

import numpy as np
import pytest

import opwright as ow
from opwright import backends, ir
from opwright.check.api import examine_all
from opwright.check.on_device import OnDevice
from opwright.check.selection import Selection, find_operators
from opwright.ir import wgmma
from opwright.kernels import tuning
from opwright.kernels.matmul import gemm_wgmma, gemm_wgmma_dequant


def f16_at(array, first, row, column):
    """The hardware takes the 128-byte swizzle from the bits of the address."""
    index = first + row * wgmma.ROW_WORDS + column // 2
    return f16_of(array[index ^ (index >> 5 & 7) << 2], column)


def f16_of(word, column):
    return ir.cast(ir.bitcast(ir.cast(word >> 16 * (column % 2), ir.u16), ir.f16), ir.f32)


def rolled(count):
    """A loop whose length the driver cannot see. It would take minutes to build it unrolled."""
    return ir.loop(count - (ir.group_id() >> 29))


class ModelAccumulator:
    def __init__(self, columns):
        self.count = columns // 2
        self.sums = ir.private(ir.f32, self.count)
        for at in rolled(self.count):
            self.sums[at] = 0.0

    def mma_async(self, array, steps, *, transpose_b=False, replace=False):
        thread, in_registers = ir.thread_id() % wgmma.WARPGROUP, ir.value_of(steps[0][0]).lanes > 1
        lefts, rights, held = ir.private(ir.u32, 4 * len(steps)), ir.private(ir.i32, len(steps)), ir.private(ir.u32, 16)
        for number, (left, right) in enumerate(steps):
            lefts.store(4 * number, left)
            rights[number] = right
        for step in rolled(len(steps)):
            for word in rolled(4) if in_registers else ():
                for other in range(4):
                    bits = ir.shuffle_xor(lefts[4 * step + word], other) if other else lefts[4 * step + word]
                    held[word % 2 * 8 + word // 2 * 4 + (thread % 4 ^ other)] = bits
            for at in rolled(self.count):
                half, left = at // 2 % 2, ir.cast(lefts[4 * step], ir.i32)
                row, column = thread // 32 * 16 + thread % 32 // 4 + half * 8, at // 4 * 8 + thread % 4 * 2 + at % 2
                for k in rolled(wgmma.K):
                    a = f16_of(held[half * 8 + k // 2], k) if in_registers else f16_at(array, left, row, k)
                    self.sums[at] += a * f16_at(array, rights[step], *((k, column) if transpose_b else (column, k)))

    def pairs(self):
        return [ir.pack([self.sums[at], self.sums[at + 1]]) for at in range(0, self.count, 2)]


def copy_at_once(array, index, value, in_bounds=True):
    array.store(index, ir.where(in_bounds, ir.bitcast(value, ir.u32), 0))


@pytest.fixture
def gpu(monkeypatch):
    if real := [device for device in backends.devices() if device.capabilities.wgmma]:
        return backends.limited(real[0])
    able = (x for x in backends.devices() if x.backend == "opencl" and x.capabilities.subgroup_size > 1)
    device = next((x for x in able if "intel" in x.driver.lower()), None)
    if device is None:
        pytest.skip("left out: no device has wgmma, and Intel's OpenCL is not installed")
    monkeypatch.setattr(wgmma, "Accumulator", ModelAccumulator)
    monkeypatch.setattr(wgmma, "copy_async", copy_at_once)
    monkeypatch.setattr(wgmma, "exp2", lambda x: ir.native("exp2", x))
    for name in ("commit_copies", "wait_copies", "wait_mma"):
        monkeypatch.setattr(wgmma, name, lambda *_: None)
    return backends.limited(device, subgroup_size=4, wgmma=True, mma_sync=True)


def integers(device, *shape):
    """Sums of their products are exact."""
    values = np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float16)
    return values, ow.tensor(values, device=device)


def assert_gemm(x, w, ours_x, ours_w):
    function = ow.compile(ow.linear)
    assert function.explain(ours_x, ours_w).kernels[-1].template == "tile matmul"
    np.testing.assert_array_equal(function(ours_x, ours_w).numpy(), x.astype(np.float32) @ w.astype(np.float32).T)


def assert_quantized_gemm(device, rows, columns, depth):
    (x, _), (w, _) = integers(device, rows, depth), integers(device, columns, depth)
    w[:, ::32], x[:, ::32] = 127, np.sign(x[:, ::32]) * (np.arange(0, depth, 32) < 256)  # so that q8_0's scales are 1
    assert_gemm(x, w, ow.tensor(x, device=device), ow.quantize(ow.tensor(w, device=device), "q8_0"))


def name(tiling):
    return "-".join(map(str, tiling))


@pytest.mark.parametrize("tiling", [gemm_wgmma.Tiling(*shape) for shape in tuning.GEMM_WGMMA_TIMES], ids=name)
def test_each_dense_tiling_goes_round_its_stages(gpu, monkeypatch, tiling):
    monkeypatch.setattr(tuning, "GEMM_WGMMA_TIMES", {tiling: 1})
    depth = (tiling.stages + 1) * tiling.k + 24
    (x, ours_x), (w, ours_w) = integers(gpu, tiling.m + 5, depth), integers(gpu, tiling.n + 12, depth)
    assert_gemm(x, w, ours_x, ours_w)


@pytest.mark.parametrize(
    "tiling", [gemm_wgmma_dequant.Tiling(*shape) for shape in tuning.GEMM_WGMMA_DEQUANT_TIMES], ids=name
)
def test_each_quantized_tiling_goes_round_its_stages(gpu, monkeypatch, tiling):
    monkeypatch.setattr(tuning, "GEMM_WGMMA_DEQUANT_TIMES", {tiling: 1})
    assert_quantized_gemm(gpu, tiling.m + 5, tiling.n + 12, tiling.stages * tiling.k + 128)


def test_quantized_weights_whose_k_is_no_multiple_of_128(gpu):
    assert_quantized_gemm(gpu, 70, 40, 864)


def test_operands_that_rule_out_async_copies_go_through_registers(gpu):
    (x, ours_x), (w, ours_w) = integers(gpu, 70, 465), integers(gpu, 33, 928)
    assert_gemm(x[:, 1:], w[:, ::2], ours_x[:, 1:], ours_w[:, ::2])


def test_more_tiles_along_m_than_one_group_of_the_grouped_order(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "GEMM_WGMMA_TIMES", {min(tuning.GEMM_WGMMA_TIMES): 1})
    (x, ours_x), (w, ours_w) = integers(gpu, 1200, 16), integers(gpu, 72, 16)
    assert_gemm(x, w, ours_x, ours_w)


def test_flash_attention(gpu):
    selection = Selection(pattern=r"/(20/float16/mixed|2[01]/float16/contiguous)$")
    report = examine_all(OnDevice(gpu), find_operators(["attention"]), selection)
    assert report.passed and len(report.outcomes) == 3, report
    assert all(any("flash_wgmma" in variant for variant in each.variants) for each in report.outcomes)


@pytest.mark.parametrize("dim", [64, 128])
def test_split_kv_decode_over_a_long_cache(gpu, dim):
    rng, function = np.random.default_rng(0), ow.compile(lambda q, k, v, n: ow.attention(q, k, v, length=n))
    q, (k, v) = rng.normal(size=(10, 1, dim)).astype("f4"), rng.normal(size=(2, 2, 4096, dim)).astype("f2")
    k[:, 3001:] = v[:, 3001:] = np.nan
    for length in (1, 300, 3001):
        given = [ow.tensor(x, device=gpu) for x in (q, k, v, np.int32(length))]
        weights = np.exp(q.reshape(2, 5, dim).astype("f8") @ k[:, :length].transpose(0, 2, 1) / np.sqrt(dim))
        expected = weights / weights.sum(-1, keepdims=True) @ v[:, :length]
        np.testing.assert_allclose(function(*given).numpy().reshape(2, 5, dim), expected, atol=2e-6)
    assert function.explain(*given).kernels[0].template == "tile attention"
