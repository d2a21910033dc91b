"""What a comparison with the reference cannot show: that the generator is Philox, and the distributions are right."""

from statistics import NormalDist

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwright as ow

COUNT = 200_000


def test_the_first_block_is_philoxs_known_answer(device):
    assert ow.random_bits(4, 0, device=device).numpy().tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_the_bits_depend_on_the_position_alone():
    """A fused draw is read by other vectors than a stored one."""
    stream = ow.random_bits(7 * 45, 5, 9, device="cpu").numpy().reshape(7, 45)
    fused = ow.compile(lambda x: ow.random_bits(x.shape, 5, 9, device="cpu")[:, ::-1] ^ x)
    assert_array_equal(fused(ow.zeros((7, 45), dtype="uint32", device="cpu")), stream[:, ::-1])
    assert_array_equal(ow.random_bits(20, 5, 9, device="cpu"), stream.ravel()[:20])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("draw", "cdf"), [(ow.random_uniform, lambda x: x), (ow.random_normal, NormalDist().cdf)])
def test_the_distribution(draw, cdf, dtype):
    """By Kolmogorov and Smirnov, at a level of 0.001."""
    ordered = np.sort(draw(COUNT, 1, dtype=dtype, device="cpu").numpy())
    at = np.arange(0, COUNT, 50)
    assert np.abs([cdf(x) for x in ordered[at].tolist()] - at / COUNT).max() < 1.95 / COUNT**0.5


def test_neighbouring_seeds_and_offsets_are_uncorrelated():
    draws = [ow.random_normal(COUNT, *pair, device="cpu").numpy() for pair in [(0, 0), (0, 1), (1, 0), (2**32, 0)]]
    assert np.abs(np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(5)).max() < 4 / COUNT**0.5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_uniform_never_rounds_up_to_one(dtype):
    assert 0.99 < ow.max(ow.random_uniform(COUNT, 3, dtype=dtype, device="cpu")).item() < 1


def test_a_counter_in_a_state_draws_anew_with_one_trace():
    counter = ow.State(ow.zeros(1, dtype="int64", device="cpu"))
    traces = []

    @ow.compile
    def draw():
        traces.append(None)
        numbers = ow.random_uniform(9, 7, counter.value)
        counter.assign(counter.value + 1)
        return numbers

    for offset in range(3):
        assert_array_equal(draw(), ow.random_uniform(9, 7, offset, device="cpu"))
    assert len(traces) == 1
