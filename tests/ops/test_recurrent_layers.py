"""What the operators' own cases leave out: open sizes, and many sequences."""

import numpy as np
import pytest

import opwright as ow


@pytest.mark.parametrize(("units", "directions"), [(8, 2), (320, 1)], ids=["persistent", "stepwise"])
@pytest.mark.usefixtures("one_driver")
def test_one_plan_serves_many_lengths(device, units, directions):
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal((directions, 4 * units, k), np.float32) / k for k in (8, units)]
    on_device = [ow.tensor(each, device=device) for each in weights]
    traced = []

    @ow.compile(dynamic=[("steps", None, None)])
    def layer(x):
        traced.append(x)
        return ow.lstm(x, *on_device)

    for steps in (12, 9, 16):
        x = rng.standard_normal((steps, 1, 8), np.float32)
        for got, exact in zip(layer(ow.tensor(x, device=device)), ow.lstm.definition.reference(x, *weights)):
            np.testing.assert_allclose(got.numpy(), exact, atol=2e-6)
    assert len(traced) == 1


@pytest.mark.usefixtures("one_driver")
def test_many_short_sequences_of_their_own_lengths(device):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) / 3 for shape in ((3, 301, 4), (2, 18, 4), (2, 18, 6))]
    lengths = rng.integers(4, size=301)
    found = ow.gru(*(ow.tensor(x, device=device) for x in arrays), lengths=lengths.tolist())
    for got, exact in zip(found, ow.gru.definition.reference(*arrays, lengths=lengths)):
        np.testing.assert_allclose(got.numpy(), exact, atol=2e-6)
