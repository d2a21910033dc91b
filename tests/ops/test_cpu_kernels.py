"""The CPU's kernels at sizes with several tasks, tiles and chunks. Sums of small integers are exact."""

import numpy as np
import pytest

import opwright as ow
from opwright import backends
from opwright.backends.cpu import jit
from opwright.kernels import tuning
from opwright.kernels.conv import direct_cpu
from opwright.ops.definition import OPERATORS


@pytest.fixture(params=["own", "wide"])
def cpu(request):
    """LLVM splits vectors that are too wide, so any processor runs the tilings of AVX-512."""
    wide = {"vector_lanes": 16, "vector_registers": 32} if request.param == "wide" else {}
    return backends.limited(backends.find_device("cpu"), compute_units=3, amx=False, dot_bf16=False, **wide)


def integers(cpu, shape, order=None, dtype="float32"):
    """The values, and a tensor of them whose axes lie in memory in this order."""
    order = order or range(len(shape))
    values = np.random.default_rng(shape).integers(-2, 3, shape).astype("f4")
    return values, ow.tensor(values.transpose(order).copy(), dtype, cpu).transpose(*np.argsort(order).tolist())


def kernels(function, *tensors):
    return [launch.body.__module__.rpartition(".")[2] for launch in function._launches(*tensors)]


#: The input, the filters, the options, and whether the channels are last in memory.
CONVOLUTIONS = {
    "stem": ((2, 3, 45, 70), (21, 3, 7, 7), {"stride": 2, "padding": 3}, False),
    "depthwise": ((3, 21, 19, 37), (21, 1, 5, 5), {"padding": 2, "groups": 21}, True),
    "small images": ((5, 37, 7, 7), (70, 37, 3, 3), {"padding": 2, "dilation": 2}, True),
    "grouped": ((2, 18, 11, 30), (12, 3, 3, 2), {"stride": (1, 3), "padding": (0, 2), "groups": 6}, True),
    "long": ((1, 70, 4500), (5, 70, 3), {"padding": 1}, False),
    "video": ((2, 9, 5, 6, 9), (7, 9, 3, 3, 3), {"padding": 1}, False),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_direct_convolution_with_its_epilogue(cpu, name):
    *shapes, options, channels_last = CONVOLUTIONS[name]
    operator = f"conv{len(shapes[0]) - 2}d"
    order = (0, *range(2, len(shapes[0])), 1) if channels_last else None
    (x, ours_x), (w, ours_w) = (integers(cpu, shape, order) for shape in shapes)
    function = ow.compile(lambda x, w: ow.relu(getattr(ow, operator)(x, w, **options)))
    assert kernels(function, ours_x, ours_w)[-1] == "direct_cpu"
    expected = OPERATORS[operator].definition.reference(x, w, **options)
    np.testing.assert_array_equal(function(ours_x, ours_w).numpy(), np.maximum(expected, 0))


def test_any_gemm_can_read_the_patches(monkeypatch):
    monkeypatch.setattr(direct_cpu, "is_patches", lambda w: False)
    (x, ours_x), (w, ours_w) = (integers("cpu", shape) for shape in ((2, 4, 6, 9), (6, 2, 3, 2)))
    found = ow.compile(lambda x, w: ow.conv2d(x, w, None, 2, 1, 1, 2))(ours_x, ours_w)
    np.testing.assert_array_equal(found.numpy(), OPERATORS["conv2d"].definition.reference(x, w, None, 2, 1, 1, 2))


@pytest.mark.parametrize(
    "m, n, k, x_order, w_order, kernel",
    [
        (5, 301, 1101, (0, 1), (1, 0), "gemm_skinny_cpu"),
        (301, 19, 1101, (0, 1), (0, 1), "gemm_skinny_cpu"),
        (3, 3301, 515, (0, 1), (0, 1), "gemm_skinny_cpu"),
        (7, 301, 1101, (0, 1), (1, 0), "gemm_skinny_cpu"),
        (17, 301, 515, (0, 1), (1, 0), "gemm_skinny_cpu"),
        (203, 7, 515, (1, 0), (1, 0), "gemm_skinny_cpu"),
        (301, 33, 515, (1, 0), (0, 1), "gemm_cpu"),
    ],
)
def test_narrow_products(cpu, m, n, k, x_order, w_order, kernel):
    (x, ours_x), (w, ours_w) = integers(cpu, (m, k), x_order), integers(cpu, (k, n), w_order, "float16")
    function = ow.compile(ow.matmul)
    assert kernels(function, ours_x, ours_w)[-1] == kernel
    np.testing.assert_array_equal(function(ours_x, ours_w).numpy(), x @ w)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_transposing_map(cpu, dtype):
    x, ours = integers(cpu, (2, 301, 77), (0, 2, 1), dtype)
    function = ow.compile(lambda x: x + x)
    assert kernels(function, ours) == ["transpose_cpu"]
    np.testing.assert_array_equal(function(ours).numpy(), x + x)


def test_a_large_result_is_written_past_the_caches(cpu, monkeypatch):
    monkeypatch.setattr(tuning, "CPU_UNCACHED_BYTES", 1)
    x, ours = integers(cpu, (70, 512))
    function = ow.compile(lambda x: x * x)
    np.testing.assert_array_equal(function(ours).numpy(), x * x)
    code = jit.assembly(cpu.source([function._launches(ours)[0].build("kernel")]), cpu.processor)
    assert "movnt" in code and "sfence" in code if cpu.processor.is_x86 else "stnp" in code


@pytest.mark.parametrize("queries", [1, 70])
def test_attention_reads_no_block_that_a_window_hides(cpu, queries):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, rows, 16)).astype("f4") for rows in (queries, 3000, 3000))
    expected = OPERATORS["attention"].definition.reference(q.astype("f8"), k, v, causal=True, window=300)
    v[:, :2500] = np.nan
    found = ow.attention(*(ow.tensor(x, device=cpu) for x in (q, k, v)), causal=True, window=300)
    np.testing.assert_allclose(found.numpy(), expected, atol=2e-6)


def test_seven_heads_decode_from_one_pass_over_the_cache(cpu):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=shape) for shape in ((14, 1, 32), (2, 333, 32), (2, 333, 32)))
    found = ow.attention(*(ow.tensor(x, "float32", cpu) for x in (q, k, v)))
    np.testing.assert_allclose(found.numpy(), OPERATORS["attention"].definition.reference(q, k, v), atol=2e-6)
