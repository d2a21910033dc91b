"""Quantised matmuls of a few rows: the GEMV's tiles of tokens, and the GEMMs that dequantise into registers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from test_tensor_cores import gpu

import opwright as ow
from opwright import backends
from opwright.kernels import tuning
from opwright.kernels.matmul import gemm_tensor_cores, gemm_wgmma_dequant, qgemm_mma_sync
from opwright.quant.formats import FORMATS
from opwright.quant.samples import exact_blocks


def activations(*shape):
    """Small integers, which are exact in 8 bits and in f16."""
    x = np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)
    x[..., 5::32] = 127
    return x


def weights(device, name, *shape):
    form, rng = FORMATS[name], np.random.default_rng(shape)
    blocks = exact_blocks(form, rng.integers(0, 256, (np.prod(shape) // form.block, form.bytes), np.uint8), rng)
    dequantized = ow.from_blocks(blocks, name, shape, "cpu").astype("float32").numpy()
    return dequantized, ow.from_blocks(blocks, name, shape, device)


def assert_exact(device, m, n, k, name="q4_0"):
    """Returns the templates that ran."""
    x, (w, ours) = activations(m, k), weights(device, name, n, k)
    function, given = ow.compile(lambda x, w: ow.linear(x, w) + 1), ow.tensor(x, device=device)
    assert_array_equal(function(given, ours).numpy(), x.astype("f8") @ w.T + 1)
    return [launch.template for launch in function._launches(given, ours)]


def force(monkeypatch, tiling, splits=1):
    monkeypatch.setattr(gemm_tensor_cores, "fastest", lambda *_: (tiling, splits))


def name(tiling):
    return "-".join(map(str, tiling))


@pytest.mark.parametrize("tiling", [qgemm_mma_sync.Tiling(*shape) for shape in tuning.QGEMM_MMA_SYNC_TIMES], ids=name)
def test_each_skinny_tiling_with_ragged_extents(monkeypatch, tiling):
    force(monkeypatch, tiling)
    assert "tile matmul" in assert_exact(gpu("wgmma"), tiling.m + 3, tiling.n + 4, tiling.k + 96)


@pytest.mark.parametrize(("kind", "tokens"), [("wgmma", 8), ("known layout", 16)])
@pytest.mark.parametrize("splits", [1, 2])
def test_each_slice_of_a_long_row_has_its_own_scale(monkeypatch, kind, tokens, splits):
    """Each row has one slice of four that is far larger than the others, and its weights there are ignored."""
    force(monkeypatch, qgemm_mma_sync.Tiling(tokens, 16, 16, 4, 2), splits)
    x, w = activations(10, 2048), activations(20, 2048)
    w[:, 5::32] *= np.arange(64) % 7 == 0
    w[:, 6::32] = 127  # so that q8_0's scales are 1
    x[:, 6::32] = 0
    x *= np.float32([[1], [2**-70], [2**60], [1], [4]] * 2)
    x.reshape(10, 4, 4, 128)[:, :, 2] *= 2.0**45
    w.reshape(20, 4, 4, 128)[:, :, 2] = 0
    ours = ow.quantize(ow.tensor(w, device="cpu"), "q8_0").to(gpu(kind))
    found = ow.compile(lambda x, w: ow.linear(-x, w))(ow.tensor(x, device=gpu(kind)), ours)
    assert_array_equal(found.numpy(), -x.astype("f8") @ w.T)


@pytest.mark.parametrize("m", [8, 32])
def test_small_tiles_take_the_place_of_two_waves(monkeypatch, m):
    monkeypatch.setattr(tuning, "QGEMM_SMALL_TILES_MIN_K", 256)
    force(monkeypatch, large := qgemm_mma_sync.Tiling(m, 32, 32, 2, 1))
    assert "tile matmul" in assert_exact(gpu("wgmma"), m - 1, 140, 416)
    sizes = gemm_tensor_cores.Sizes((), m, (140,), 416)
    assert gemm_tensor_cores._or_smaller(gpu("wgmma").capabilities, sizes, large) != large


def test_a_skinny_tiling_on_cooperative_matrices(monkeypatch):
    force(monkeypatch, qgemm_mma_sync.Tiling(32, 32, 32, 2, 2))
    assert "tile matmul" in assert_exact(gpu("known layout"), 27, 35, 608)


@pytest.mark.parametrize(("kind", "tokens"), [("wgmma", 8), ("known layout", 16)])
@pytest.mark.parametrize("format_name", FORMATS)
def test_each_format_is_dequantised_exactly(monkeypatch, format_name, kind, tokens):
    force(monkeypatch, qgemm_mma_sync.Tiling(tokens, 16, 16, 2, 2))
    assert "tile matmul" in assert_exact(gpu(kind), tokens - 3, 17, 256, format_name)


@pytest.mark.parametrize(
    "tiling", [qgemm_mma_sync.Tiling(16, 32, 16, 2, 1), gemm_wgmma_dequant.Tiling(32, 128, 2, 4)], ids=name
)
def test_siblings_of_two_formats_with_split_k(monkeypatch, tiling):
    force(monkeypatch, tiling, splits=3)
    device = gpu("wgmma")
    x = activations(19, 1440)
    a, ours_a = weights(device, "q8_0", 40, 1440)
    b, ours_b = weights(device, "q5_1", 133, 1440)
    function = ow.compile(lambda x, a, b: (ow.linear(x, a), -ow.linear(x, b)))
    first, second = function(ow.tensor(x, device=device), ours_a, ours_b)
    assert_array_equal(first.numpy(), x @ a.T)
    assert_array_equal(second.numpy(), -x @ b.T)


def test_weights_of_zero_stay_zero_beside_a_large_minimum():
    """Their scale and minimum cancel, and neither is an f16."""
    device = gpu("wgmma")
    w = ow.quantize(ow.tensor(-np.eye(32, 256, dtype=np.float32) * np.linspace(1, 2, 32, dtype="f4")[:, None]), "q4_k")
    expected = w.astype("float32").numpy().sum(1)
    found = ow.linear(ow.tensor(np.ones((6, 256), np.float32), device=device), w.to(device)).numpy()
    np.testing.assert_allclose(found, np.tile(expected, (6, 1)), rtol=2**-9)


@pytest.mark.parametrize(
    ("kind", "tiling"),
    [
        ("mma.sync", qgemm_mma_sync.Tiling(8, 16, 16, 2, 2)),
        *(("mma.sync", qgemm_mma_sync.Tiling(*shape)) for shape in tuning.EXPERT_MMA_SYNC_TIMES),
        *(("wgmma", gemm_wgmma_dequant.Tiling(*shape)) for shape in tuning.EXPERT_WGMMA_TIMES),
        *(("known layout", qgemm_mma_sync.Tiling(*shape)) for shape in tuning.EXPERT_COOPERATIVE_TIMES),
        ("opaque layout", None),
    ],
    ids=str,
)
def test_experts_share_their_weights_among_a_tile_of_tokens(monkeypatch, kind, tiling):
    if tiling:
        monkeypatch.setattr(gemm_tensor_cores, "_fastest_grouped", lambda *_: tiling)
    device = gpu(kind)
    x, (w, ours) = activations(24, 1, 256), weights(device, "q4_k", 3, 20, 256)
    ids = np.random.default_rng(0).choice([0, 2, 2, 2, 2], (24, 2)).astype(np.int32)
    found = ow.mul_mat_id(ow.tensor(x, device=device), ours, ow.tensor(ids, device=device))
    assert_array_equal(found.numpy(), np.einsum("tk,tenk->ten", x[:, 0], w[ids]))


@pytest.mark.parametrize("m", [2, 3, 13])
def test_the_gemv_shares_weights_among_tokens(m):
    assert assert_exact(gpu("opaque layout"), m, 150, 1056) == ["matvec"]


@pytest.mark.parametrize("shared_bytes", [48 << 10, 4 << 10], ids=["copied to shared memory", "left in place"])
def test_the_gemv_of_activations_that_an_earlier_launch_quantises(monkeypatch, shared_bytes):
    monkeypatch.setattr(tuning, "QMATVEC_GPU_MAX_FUSED_ACTIVATIONS", (0, 0))
    device = backends.limited(gpu("opaque layout"), shared_bytes=shared_bytes)
    assert assert_exact(device, 3, 21, 2400) == ["quantise rows", "matvec"]


@pytest.mark.parametrize("m", [5, 64])
@pytest.mark.parametrize(("n", "k"), [(14336, 4096), (4096, 14336), (1024, 2880), (128256, 576)])
def test_a_split_of_k_is_whole_tiles(m, n, k):
    capabilities = backends.limited(gpu("wgmma"), compute_units=132).capabilities
    sizes = gemm_tensor_cores.Sizes((), m, (n,), k)
    times = gemm_tensor_cores._dequantizing_tilings(capabilities)
    tiling, splits = gemm_tensor_cores.fastest(capabilities, sizes, times)
    assert splits == 1 or sizes.split_length(splits) % tiling.k == 0


def test_a_narrow_router_that_shares_its_norm_with_quantised_experts(device):
    rng = np.random.default_rng(0)
    x, gain, router = (rng.normal(size=shape).astype(np.float32) for shape in ((1, 64), (64,), (6, 64)))
    experts = ow.quantize(ow.ones((6, 32, 64), device=device), "q8_0")

    @ow.compile
    def routed(x, gain, router):
        normed = ow.rms_norm(x, gain, 1e-5)
        logits = ow.linear(normed, router)
        return logits, ow.mul_mat_id(normed[:, None], experts, ow.route_experts(logits, 2)[1], "clip")

    logits, _ = routed(*(ow.tensor(each, device=device) for each in (x, gain, router)))
    np.testing.assert_allclose(logits.numpy(), x * gain / np.sqrt((x**2).mean() + 1e-5) @ router.T, atol=1e-4)
