"""The tensor core kernels, on an NVIDIA GPU that has their instructions, and otherwise on a simulated one."""

import os
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import opwright as ow
from opwright import backends
from opwright.backends import fragment_layout
from opwright.kernels import tuning
from opwright.tune.search import FURTHER_TILINGS

if os.environ.get("CI") != "true":
    pytest.importorskip("cuda.bindings")

import simulator

_VULKAN = {"wgmma": False, "mma_sync": False, "native_bf16": False, "picks_bytes": False, "shared_bytes": 48 << 10}
#: Each kind of GPU, as the limits that turn an H100 into it.
KINDS = {
    "wgmma": {},
    "mma.sync": {"wgmma": False, "shared_bytes": 99 << 10},
    "known layout": _VULKAN,
    "opaque layout": _VULKAN | {"mma_registers": False},
}
F32, F16, BF16 = "float32", "float16", "bfloat16"


@cache
def gpu(kind):
    """With few SMs, a persistent kernel takes several tiles."""
    real = [device for device in backends.status("cuda").devices if device.capabilities.wgmma]
    return backends.limited(real[0], compute_units=4, **KINDS[kind]) if real else simulator.simulated(90, **KINDS[kind])


def integers(*shape):
    """Sums of their products are exact."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)


def placed(array, dtype, device, transposed=False):
    if not transposed:
        return ow.tensor(array, dtype, device)
    return ow.tensor(array.swapaxes(-1, -2).copy(), dtype, device).transpose(*range(array.ndim - 2), -1, -2)


def on_tensor_cores(function, *operands, precision="accurate"):
    compiled = ow.compile(function, precision=precision)
    assert any(kernel.template.startswith("tile") for kernel in compiled.explain(*operands).kernels)
    return compiled(*operands).numpy()


def assert_gemm(x, w, ours_x, ours_w, precision="accurate"):
    """With an epilogue."""
    bias = integers(len(w))

    def linear(x, w, bias):
        return ow.linear(x, w).astype(F32) + bias

    expected = ow.tensor(x @ w.T, ours_x.dtype if ours_w.dtype != F32 else F32, "cpu").numpy() + bias
    found = on_tensor_cores(linear, ours_x, ours_w, ow.tensor(bias, device=ours_x.device), precision=precision)
    np.testing.assert_array_equal(found, expected)


def shapes_of(table):
    return [*getattr(tuning, table), *FURTHER_TILINGS.get(table, ())]


def tilings(*tables):
    found = [(kind, table, shape) for kind, table in tables for shape in shapes_of(table)]
    return pytest.mark.parametrize(("kind", "table", "shape"), found, ids=str)


@tilings(("wgmma", "GEMM_WGMMA_TIMES"), ("mma.sync", "GEMM_MMA_ASYNC_TIMES"), ("mma.sync", "GEMM_MMA_TIMES"))
def test_each_dense_tiling_goes_round_its_stages(monkeypatch, kind, table, shape):
    number = shapes_of(table).index(shape)
    device = backends.limited(gpu(kind), mma_sync=table != "GEMM_MMA_TIMES")
    monkeypatch.setattr(tuning, table, {min(getattr(tuning, table)): 1e9} | {shape: 1})
    monkeypatch.setattr(tuning, "GEMM_SPLITS", (1,))
    x, w = integers(2 * shape[0] + 8, 856), integers(shape[1] + 24, 856)
    dtype = (F16, BF16)[number % 2]
    assert_gemm(x, w, placed(x, dtype, device, number % 3 == 1), placed(w, dtype, device, number % 4 > 1), "fast")


@pytest.mark.parametrize(("rows", "copies"), [(40, 0), (80, 1)])
def test_rows_that_straddle_cache_lines_are_copied_if_they_are_read_often(monkeypatch, rows, copies):
    monkeypatch.setattr(tuning, "GEMM_WGMMA_REALIGN_MIN_READERS", {32: 64})
    x, w = integers(rows, 264), integers(48, 264)
    ours = [placed(each, F16, gpu("wgmma")) for each in (x, w)]
    assert len(ow.compile(lambda x, w: ow.linear(x, w)).explain(*ours).kernels) == 1 + copies
    assert_gemm(x, w, *ours)


@tilings(("wgmma", "GEMM_WGMMA_DEQUANT_TIMES"))
def test_each_quantized_tiling_goes_round_its_stages(monkeypatch, kind, table, shape):
    monkeypatch.setattr(tuning, table, {shape: 1})
    assert_quantized_gemm(gpu(kind), max(shape[0], 128) + 5, shape[1] + 12, (shape[2] * shape[3] + 1) * 128)


def assert_quantized_gemm(device, rows, columns, depth):
    x, w = integers(rows, depth), integers(columns, depth)
    w[:, ::32] = 127  # so that q8_0's scales are 1
    x[:, ::32] = np.sign(x[:, ::32]) * (np.arange(0, depth, 32) < 256)
    assert_gemm(x, w, ow.tensor(x, device=device), ow.quantize(ow.tensor(w, device=device), "q8_0"))


@pytest.mark.parametrize("kind", ["wgmma", "opaque layout"])
def test_quantized_weights_whose_k_is_no_multiple_of_128(kind):
    assert_quantized_gemm(gpu(kind), 140, 40, 864)


@pytest.mark.parametrize(
    ("kind", "rows"), [("wgmma", 140), ("mma.sync", 8), ("known layout", 12), ("opaque layout", 140)]
)
def test_fp8_weights(kind, rows):
    """Each row of x picks one column, and the columns hold every finite code."""
    codes = np.random.default_rng(0).permutation(np.resize(np.setdiff1d(range(256), [127, 255]), 256 * 40))
    codes = codes.astype(np.uint8).reshape(40, 2, 128)
    scales = np.tile(np.float32([[1], [2]]), (40, 1, 1))
    blocks = np.concatenate([scales.view(np.uint8), codes], -1)
    w = (codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales).reshape(40, 256)
    x = np.eye(256, dtype=np.float32)[np.arange(rows) * 37 % 256]
    assert_gemm(x, w, ow.tensor(x, device=gpu(kind)), ow.from_blocks(blocks, "fp8_128", w.shape, gpu(kind)))


@pytest.mark.parametrize("kind", ["wgmma", "mma.sync", "opaque layout"])
class TestEveryGemm:
    @pytest.mark.parametrize("transposed", [False, True])
    def test_odd_extents_and_unaligned_views(self, kind, transposed):
        x, w = integers(70, 466), integers(33, 930)
        ours = (placed(each, BF16, gpu(kind), transposed) for each in (x, w))
        assert_gemm(x[:, 1:], w[:, ::2], next(ours)[:, 1:], next(ours)[:, ::2])

    def test_few_tiles_split_k(self, kind):
        x, w = integers(16, 9000), integers(24, 9000)
        ours = [placed(each, F16, gpu(kind)) for each in (x, w)]
        assert [kernel.template for kernel in ow.compile(ow.linear).explain(*ours).kernels] == ["tile matmul", "map"]
        assert_gemm(x, w, *ours)

    def test_a_batch_that_is_partly_broadcast(self, kind):
        a, b = integers(2, 1, 40, 67), integers(3, 67, 48)
        np.testing.assert_array_equal(on_tensor_cores(ow.matmul, *(placed(x, F16, gpu(kind)) for x in (a, b))), a @ b)

    @pytest.mark.parametrize("dtypes", [(F32, F16), (F16, F32), (F32, BF16)], ids="-".join)
    def test_the_fast_mode_rounds_a_float32_operand_whatever_its_range(self, kind, dtypes):
        x, w = integers(40, 136), integers(24, 136)
        wide = x if dtypes[0] == F32 else w
        wide *= np.exp2(np.linspace(-100, 100, len(wide)).round())[:, None]
        ours = (placed(each, dtype, gpu(kind)) for each, dtype in zip((x, w), dtypes))
        np.testing.assert_array_equal(on_tensor_cores(ow.linear, *ours, precision="fast"), x @ w.T)


def test_more_tiles_along_m_than_one_group_of_the_grouped_order(monkeypatch):
    monkeypatch.setattr(tuning, "GEMM_GROUP_ROWS", 256)
    x, w = integers(1200, 16), integers(300, 16)
    assert_gemm(x, w, placed(x, F16, gpu("wgmma")), placed(w, F16, gpu("wgmma")))


@pytest.mark.parametrize(("dtype", "precision"), [(BF16, "accurate"), (F16, "accurate"), (F32, "fast")])
def test_bf16_parts_keep_all_of_a_float32(monkeypatch, dtype, precision):
    monkeypatch.setattr(tuning, "GEMM_SIMT_TERM_NS", 1.0)
    x = np.random.default_rng(0).normal(size=(70, 300)).astype(np.float32)
    x[0] = np.finfo(np.float32).max
    x[1] *= 2.0**-130
    w = np.eye(300, dtype=np.float32)[::3]
    w[-1, 0] = np.inf
    found = on_tensor_cores(
        ow.linear, placed(x, F32, gpu("wgmma"), True), placed(w, dtype, gpu("wgmma")), precision=precision
    )
    np.testing.assert_array_equal(found[:, :-1], x[:, :-3:3])
    np.testing.assert_array_equal(found[2:, -1], x[2:, 0] * np.inf)


def test_two_float32_operands_stay_off_tensor_cores_by_default(monkeypatch):
    monkeypatch.setattr(tuning, "GEMM_SIMT_TERM_NS", 1.0)
    x = placed(integers(256, 256), F32, gpu("wgmma"))
    assert "tile matmul" not in [kernel.template for kernel in ow.compile(ow.linear).explain(x, x).kernels]


#: Heads, KV heads, queries, keys, the two head sizes, the dtypes of Q and the cache, options, and the mode.
ATTENTIONS = {
    "causal GQA": (4, 2, 100, 210, 64, 64, BF16, BF16, {"causal": True}, "fast"),
    "groups of three": (3, 1, 70, 140, 128, 128, F16, F16, {}, "accurate"),
    "a window": (1, 1, 130, 900, 40, 40, F32, BF16, {"causal": True, "window": 50}, "accurate"),
    "wide heads": (1, 1, 20, 40, 512, 264, F16, F16, {"causal": True}, "fast"),
    "wide heads of float32 queries": (2, 1, 20, 40, 320, 320, F32, F16, {"causal": True}, "accurate"),
    "odd heads": (2, 2, 17, 33, 20, 6, F32, F16, {"softcap": 2.0}, "accurate"),
    "a q8_0 cache": (2, 1, 24, 100, 96, 32, F32, "q8_0", {"causal": True, "length": 77}, "fast"),
    "a float32 cache": (2, 1, 24, 100, 32, 32, F32, F32, {"causal": True, "length": 77}, "accurate"),
    "split keys": (1, 1, 16, 1100, 32, 32, F32, F16, {"length": 1031}, "accurate"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_flash_attention(kind, name):
    heads, kv_heads, queries, keys, dim, v_dim, q_dtype, dtype, options, precision = ATTENTIONS[name]
    rng = np.random.default_rng(0)
    k, v = rng.normal(size=(kv_heads, keys, dim)), rng.normal(size=(kv_heads, keys, v_dim))
    length = options.get("length", keys)
    if dtype != "q8_0":
        k[:, length:] = v[:, length:] = np.nan
    arrays = (rng.normal(size=(heads, queries, dim)), k, v)
    ours = [ow.tensor(x.astype(np.float32), kept, gpu(kind)) for x, kept in zip(arrays, (q_dtype, dtype, dtype))]
    q, k, v = (x.numpy().astype(np.float64) for x in ours)
    found = on_tensor_cores(lambda *x: ow.attention(*x, **options), *ours, precision=precision)
    expected = ow.attention.definition.reference(q, k[:, :length], v[:, :length], **options)
    coarsest = BF16 if q_dtype == BF16 else F16 if precision == "fast" or q_dtype == F16 else F32
    np.testing.assert_allclose(found, expected, atol={BF16: 1e-2, F16: 3e-3, F32: 3e-6}[coarsest])


#: Queries, the block size, the dtype of the cache, and options.
PAGED = {
    "prefill": (40, 64, F16, {}),
    "small blocks and a window": (20, 16, F16, {"window": 70, "softcap": 3.0}),
    "decode": (1, 256, F16, {}),
    "a q8_0 cache": (16, 32, "q8_0", {}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PAGED)
def test_paged_attention_reads_only_its_own_keys(kind, name):
    queries, block_size, dtype, options = PAGED[name]
    if queries == 1 and kind == "opaque layout":
        queries = 16
    rng = np.random.default_rng(0)
    lengths = np.int32([301 if queries == 1 else 141, 0, 64])
    table = rng.permutation(3072 // block_size).astype(np.int32).reshape(3, -1)
    k, v = np.full((2, 1, 3072, 64), 100 if dtype == "q8_0" else np.nan, np.float32)
    for row, length in zip(table, lengths):
        slots = (row[:, None] * block_size + np.arange(block_size)).ravel()[:length]
        k[:, slots], v[:, slots] = rng.normal(size=(2, 1, length, 64))
    q = ow.tensor(rng.normal(size=(3, 4, queries, 64)), F16, gpu(kind))
    k, v = (ow.tensor(x, dtype, q.device) for x in (k, v))
    options = options | {"causal": True, "block_size": block_size}

    def attend(q, k, v, table, lengths, function=ow.attention):
        return function(q, k, v, block_table=table, length=lengths, **options)

    found = on_tensor_cores(
        attend, q, k, v, *(ow.tensor(x, device=q.device) for x in (table, lengths)), precision="fast"
    )
    arrays = (np.nan_to_num(x.numpy().astype(np.float64)) for x in (q, k, v))
    np.testing.assert_allclose(found, attend(*arrays, table, lengths, ow.attention.definition.reference), atol=4e-3)


@pytest.mark.parametrize("dim", tuning.FLASH_MMA_RAGGED_TILINGS)
def test_accurate_decode_of_several_sequences(dim):
    rng = np.random.default_rng(0)
    q, (k, v) = rng.normal(size=(3, 4, 1, dim)).astype("f4"), rng.normal(size=(2, 1, 3072, dim)).astype("f2")
    arrays = (q, k, v, rng.permutation(48).astype(np.int32).reshape(3, -1), np.int32([700, 0, 65]))

    def attend(q, k, v, table, lengths, function=ow.attention):
        return function(q, k, v, block_table=table, block_size=64, length=lengths)

    found = on_tensor_cores(attend, *(ow.tensor(x, device=gpu("wgmma")) for x in arrays))
    expected = attend(*(x.astype("f8") for x in arrays[:3]), *arrays[3:], ow.attention.definition.reference)
    np.testing.assert_allclose(found, expected, atol=3e-6)


@pytest.mark.parametrize("kind", ["wgmma", "mma.sync", "known layout"])
@pytest.mark.parametrize("heads", [16, 40])
def test_latent_decode_whose_values_are_the_first_columns_of_its_keys(kind, heads):
    rng = np.random.default_rng(0)
    q, latent = rng.normal(size=(2, heads, 1, 576)).astype("f4"), rng.normal(size=(1, 256, 576)).astype("f2")
    arrays = (q, latent, np.int32([[2, 1], [3, 0]]), np.int32([75, 9]))

    def attend(q, latent, table, lengths, function=ow.attention):
        return function(q * 0.5, latent, latent[..., :512], block_table=table, length=lengths)

    found = on_tensor_cores(attend, *(ow.tensor(x, device=gpu(kind)) for x in arrays), precision="fast")
    expected = attend(q.astype("f8"), latent.astype("f8"), *arrays[2:], ow.attention.definition.reference)
    np.testing.assert_allclose(found, expected, atol=3e-3)


@pytest.mark.parametrize("kind", ["wgmma", "mma.sync", "known layout"])
def test_split_kv_decode_over_a_long_cache(kind):
    rng = np.random.default_rng(0)
    q, (k, v) = rng.normal(size=(5, 1, 64)).astype("f4"), rng.normal(size=(2, 1, 2048, 64)).astype("f2")
    k[:, 1501:] = v[:, 1501:] = np.nan
    for length in (0, 1, 1501):
        given = [ow.tensor(x, device=gpu(kind)) for x in (q, k, v, np.int32(length))]
        found = on_tensor_cores(lambda q, k, v, n: ow.attention(q, k, v, length=n), *given)
        expected = ow.attention.definition.reference(*(x.astype("f8") for x in (q, k[:, :length], v[:, :length])))
        np.testing.assert_allclose(found, expected, atol=2e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_keys_before_the_window_are_not_visited(kind):
    """A visited NaN would reach the results, even with a probability of zero."""
    q, k = integers(1, 16, 32), integers(1, 4096, 32)
    v = k.copy()
    v[:, :3700] = np.nan
    ours = (placed(x, F16, gpu(kind)) for x in (q, k, v))
    assert np.isfinite(on_tensor_cores(lambda *x: ow.attention(*x, causal=True, window=100), *ours)).all()


def test_a_trial_finds_whether_fragments_lie_as_expected(monkeypatch):
    device = simulator.simulated(90, **_VULKAN)
    assert fragment_layout.is_known(device, device.capabilities)
    monkeypatch.setattr(
        simulator._Threads, "mma_words", lambda _, x, __, *words: simulator._a_matrix(words[::-1], x.dtype)
    )
    assert not fragment_layout.is_known(device, device.capabilities)


@pytest.mark.parametrize(
    ("kind", "keys", "values", "interleaved"), [("mma.sync", 128, 32, False), ("known layout", 32, 16, True)]
)
def test_the_chunkwise_delta_rule_keeps_its_bound_under_any_decay(kind, keys, values, interleaved):
    """Each head has its own decays: none, mild ones, some that underflow, and a reset."""
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, 1, 70, 2, keys))
    k[:, :, 0] += 10 * k[:, 0, 0]
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    g = -(rng.random((1, 70, 4)) ** 8) * [0, 1, 300, 0.1]
    g[0, 40, 3] = -np.inf
    arrays = (q, k, rng.normal(size=(*g.shape, values)), g, rng.random(g.shape), rng.normal(size=(1, 4, values, keys)))
    ours = [ow.tensor(x, F32, gpu(kind)) for x in arrays]
    compiled = ow.compile(lambda *x: ow.gated_delta_net(*x, interleaved=interleaved), precision="fast")
    assert [kernel.template for kernel in compiled.explain(*ours).kernels] == ["tile recurrence"] * 2
    given = [x.numpy().astype("f8") for x in ours]
    definition = ow.gated_delta_net.definition
    bounds = definition.accuracy.in_fast_mode([F32]).slack(2.0**-24, *given, interleaved=interleaved)
    for found, expected, bound in zip(compiled(*ours), definition.reference(*given, interleaved=interleaved), bounds):
        assert (np.abs(found.numpy() - expected) <= bound).all()
