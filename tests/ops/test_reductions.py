import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright import backends

torch = pytest.importorskip("torch")


def test_a_row_shorter_than_a_vector(device):
    y = ow.rms_norm(ow.tensor([1.0, 2, 3, 4, 5], device=device), eps=1e-6)
    assert_allclose(y, [0.301511, 0.603023, 0.904534, 1.206045, 1.507557], atol=1e-6)


def test_a_sum_of_halves_does_not_overflow(device):
    mean = ow.mean(ow.tensor([60000, 60000], "float16", device))
    assert (mean.item(), mean.dtype) == (60000, "float16")


@pytest.mark.parametrize("n", [5, 1000, 700_000])
def test_argmax_takes_the_first_of_equals_and_a_nan_before_all(device, n):
    x = np.zeros((3, n), np.float32)
    x[1:, [n // 2, -1]] = np.inf
    x[2, -2:] = np.nan
    found = ow.argmax(ow.tensor(x, device=device), 1)
    assert found.dtype == "int64"
    assert_array_equal(found, [0, n // 2, n - 2])


def test_the_norms_mean_what_pytorchs_do():
    rng, functions = np.random.default_rng(0), torch.nn.functional
    arrays = [rng.normal(size=shape) for shape in ((2, 6, 6), 6, 6)]
    (x, w, b), theirs = (ow.tensor(a, device="cpu") for a in arrays), [torch.from_numpy(a) for a in arrays]
    assert_allclose(ow.layer_norm(x, w, b), functions.layer_norm(theirs[0], (6,), *theirs[1:]), atol=1e-13)
    assert_allclose(ow.group_norm(x, 2, w, b), functions.group_norm(theirs[0], 2, *theirs[1:]), atol=1e-13)
    assert_allclose(ow.l2_norm(x), functions.normalize(theirs[0], dim=-1), atol=1e-13)


def test_a_tensor_larger_than_one_binding(device):
    x = ow.ones((65537, 1024), dtype="float16", device=device)
    assert x.nbytes > 128 << 20
    assert ow.sum(x[-1]).item() == 1024


def test_an_allocation_beyond_the_devices_limit(device):
    small = backends.limited(device, max_allocation=1 << 30)
    with pytest.raises(MemoryError):
        ow.zeros((65537, 32768), dtype="int8", device=small)
    assert ow.sum(ow.ones(3, device=small)).item() == 3


@pytest.mark.slow
def test_offsets_past_2_to_the_31(device):
    array = np.zeros((65537, 32768), np.int8)
    array[-1, -1] = 7
    if array.nbytes > device.capabilities.max_allocation:
        with pytest.raises(MemoryError):
            ow.tensor(array, device=device)
        return
    y = ow.copy(ow.tensor(array, device=device).T)
    assert (y[-1, -1].item(), ow.sum(y).item(), ow.argmax(y).item()) == (7, 7, array.size - 1)
