import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwright as ow


@pytest.mark.parametrize("counts", [(1, 0, 2, 0), (0, 0, 0, 200), (33, 1, 65, 33), (5, 5, 5, 5)])
def test_each_use_gets_its_own_expert_however_they_fall(device, counts):
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(4, dtype=np.int32), counts))
    x = np.arange(1, len(ids) + 1, dtype=np.float32)[:, None].repeat(8, 1)
    w = ow.broadcast_to(ow.tensor([1.0, 10, 100, 1000], device=device)[:, None, None], (4, 6, 8))
    y = ow.mul_mat_id(ow.tensor(x, device=device), w, ow.tensor(ids, device=device))
    assert_array_equal(y, (8 * x[:, :6]) * 10.0 ** ids[:, None])


@pytest.mark.parametrize("experts", [8, 70])
def test_routing_gives_distinct_ids_whatever_the_logits(device, experts):
    logits = np.repeat([[np.nan], [-np.inf], [np.inf]], experts, 1).astype(np.float32)
    logits[:2, -1] = 0
    _, ids = ow.route_experts(ow.tensor(logits, device=device), 3)
    assert_array_equal(ids, [[experts - 1, 0, 1], [experts - 1, 0, 1], [0, 1, 2]])


def test_the_device_works_after_an_id_out_of_range(device):
    x, w = ow.ones((1, 32), device=device), ow.quantize(ow.full((2, 4, 32), 127.0, device=device), "q8_0")
    with pytest.raises(IndexError, match="id 2147483647 is out of range for 2 experts"):
        ow.mul_mat_id(x, w, [0, 2**31 - 1]).numpy()
    assert ow.mul_mat_id(x, w, [1]).numpy().round().tolist() == [[127 * 32] * 4]


@pytest.mark.parametrize("tokens", [1, 20])
def test_quantised_experts_with_one_output(tokens):
    rng = np.random.default_rng(0)
    w = ow.quantize(ow.tensor(rng.normal(size=(3, 1, 64)), "float32", "cpu"), "q4_0")
    ids, sums = rng.integers(0, 3, (tokens, 2)), ow.dequantize(w).numpy().sum(-1)
    np.testing.assert_allclose(ow.mul_mat_id(ow.ones(64, device="cpu"), w, ids), sums[ids], atol=1e-4)
