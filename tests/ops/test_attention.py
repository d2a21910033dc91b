import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright import backends
from opwright.quant.formats import FORMATS
from opwright.quant.samples import random_blocks


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (3, 9), (40, 70)])
def test_a_causal_query_sees_up_to_its_own_key(device, queries, keys):
    q, k = (ow.zeros((1, n, 8), device=device) for n in (queries, keys))
    y = ow.attention(q, k, ow.tensor(np.eye(keys)[None], "float32", device), causal=True)
    seen = np.tri(queries, keys, keys - queries)
    assert_allclose(y[0], seen / seen.sum(1, keepdims=True), rtol=1e-6)


def test_query_heads_share_key_heads_in_runs(device):
    v = ow.broadcast_to(ow.tensor([10.0, 20], device=device)[:, None, None], (2, 4, 8))
    y = ow.attention(ow.zeros((6, 1, 8), device=device), v, v)
    assert_allclose(y[:, 0, 0], [10, 10, 10, 20, 20, 20], rtol=1e-6)


def test_the_default_scale_and_both_kinds_of_mask(device):
    q, k = ow.ones((1, 1, 4), device=device), ow.tensor([[[0.5] * 4, [1.0] * 4, [1.5] * 4]], device=device)
    v = ow.tensor(np.eye(3)[None], "float32", device)

    def weights(mask):
        return ow.attention(q, k, v, mask=mask and ow.tensor(mask, device=device))[0, 0]

    assert_allclose(weights(None), [0.0900306, 0.2447285, 0.6652410], atol=3e-7)
    assert_allclose(weights([2.0, 1, 0]), [1 / 3] * 3, atol=3e-7)
    assert_allclose(weights([True, True, False]), [0.2689414, 0.7310586, 0], atol=3e-7)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("keys", [127, 128])
def test_a_query_that_sees_nothing_gives_zeros(device, queries, keys):
    q, k = (ow.ones((2, n, 8), device=device) for n in (queries, keys))
    for hidden in (-np.inf, False):
        assert_array_equal(ow.attention(q, k, k, mask=ow.full(keys, hidden, device=device)), np.zeros(q.shape))


@pytest.mark.parametrize("causal", [False, True])
def test_a_cpu_gives_the_same_bits_however_it_shares_out_the_queries(causal):
    rng, cpu = np.random.default_rng(0), backends.find_device("cpu")
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in ((4, 700, 20), (2, 701, 20), (2, 701, 27)))
    weights = np.exp(q.astype(np.float64) @ k.repeat(2, 0).swapaxes(1, 2) / np.sqrt(20))
    weights *= np.tri(700, 701, 1) if causal else 1
    few, many = (
        ow.attention(*(ow.tensor(x, device=device) for x in (q, k, v)), causal=causal).numpy()
        for device in (backends.limited(cpu, compute_units=count) for count in (1, 64))
    )
    assert_allclose(few, weights @ v.repeat(2, 0) / weights.sum(-1, keepdims=True), atol=1e-5)
    assert_array_equal(few, many)


def test_seven_heads_share_a_long_cache(device):
    """Long enough for a large GPU to take four heads at once, so that the second four are one short."""
    rng, length = np.random.default_rng(0), 9001
    q, k, v = (rng.normal(size=shape).astype("f4") for shape in ((28, 1, 32), (4, 10000, 32), (4, 10000, 32)))
    values = ow.quantize(ow.tensor(v, device="cpu"), "q8_0")
    queries, keys, count = (ow.tensor(x, device=device) for x in (q, k, np.int32(length)))
    got = ow.attention(queries, keys, values.to(device), length=count)
    weights = np.exp(q.reshape(4, 7, 32).astype("f8") @ k[:, :length].transpose(0, 2, 1) / np.sqrt(32))
    expected = weights / weights.sum(-1, keepdims=True) @ values.numpy()[:, :length]
    assert_allclose(got.numpy().reshape(4, 7, 32), expected, atol=2e-6)


@pytest.mark.parametrize(
    ("dtype", "dim", "lanes"),
    [("q8_0", 96, 16), ("q8_0", 64, 8), ("q8_0", 32, 4), ("q5_1", 96, 16), ("iq4_nl", 64, 8), ("q2_k", 256, 16)],
)
def test_a_cpu_decodes_from_a_quantised_paged_cache(dtype, dim, lanes):
    """The keys past each length have a scale of NaN, and are unpacked along with their neighbours."""
    rng, form = np.random.default_rng(0), FORMATS[dtype]
    cpu = backends.limited(backends.find_device("cpu"), vector_lanes=lanes, amx=False, dot_bf16=False)
    table, lengths = np.int32([[3, 0, 2], [1, 1, 1]]), np.int32([71, 5])
    pools = random_blocks(form, 2 * 2 * 128 * dim // form.block, rng).reshape(2, 2, 128, -1, form.bytes)
    pools[:, :, np.r_[37:64, 71:96], :, form.d_at : form.d_at + 2] = 0xFF
    k, v = (ow.from_blocks(pool, dtype, (2, 128, dim), cpu) for pool in pools)
    q = rng.normal(size=(2, 6, 1, dim)).astype(np.float32)
    options = {"causal": True, "window": 60, "block_size": 32}
    ours_q, ours_table, ours_lengths = (ow.tensor(x, device=cpu) for x in (q, table, lengths))
    found = ow.attention(ours_q, k, v, block_table=ours_table, length=ours_lengths, **options)
    arrays = (np.nan_to_num(x.astype(np.float64)) for x in (q, k.numpy(), v.numpy()))
    expected = ow.attention.definition.reference(*arrays, block_table=table, length=lengths, **options)
    assert_allclose(found, expected, atol=2e-5)
