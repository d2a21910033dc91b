import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow


def test_without_a_mask(device):
    y = ow.softmax(ow.tensor([[1.0, 2, 3], [0, 0, 0]], device=device))
    assert_allclose(y, [[0.0900306, 0.2447285, 0.6652410], [1 / 3] * 3], atol=2e-7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_mask_and_a_scale(device, dtype):
    mask = ow.tensor([0, -np.inf, 0], dtype, device)
    y = ow.softmax(ow.tensor([1.0, 2, 3], device=device), mask=mask, scale=0.5).numpy()
    assert_allclose(y, [0.2689414, 0, 0.7310586], atol=2e-7)
    assert y[1] == 0


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_another_mask_type_is_refused_with_the_list(device, dtype):
    with pytest.raises(TypeError, match=f"softmax: mask is {dtype}.*float16, bfloat16, float32"):
        ow.softmax(ow.ones(3, device=device), mask=ow.ones(3, dtype=dtype, device=device))


def test_a_sink(device):
    assert_allclose(ow.softmax(ow.zeros(2, device=device), sinks=ow.zeros(1, device=device)), [1 / 3] * 2, atol=1e-7)


def test_the_slopes_of_six_heads(device):
    y = ow.softmax(ow.zeros((6, 1, 2), device=device), mask=ow.tensor([0.0, 16], device=device), max_bias=8).numpy()
    slopes = np.log(y[:, 0, 1] / y[:, 0, 0]) / 16
    assert_allclose(np.log2(slopes), [-2, -4, -6, -8, -1, -3], atol=1e-4)


def test_a_mask_repeats_by_modulo(device):
    mask = ow.tensor([[[0, -np.inf]], [[-np.inf, 0]]], device=device)
    assert_array_equal(ow.softmax(ow.zeros((4, 1, 2), device=device), mask=mask), [[[1, 0]], [[0, 1]]] * 2)


@pytest.mark.parametrize("n", [1, 127, 128, 600_001])
def test_rows_that_are_not_ordinary(device, n):
    x = np.full((4, n), -np.inf, np.float32)
    x[1, n // 2] = x[2, -1] = np.nan
    x[2, :-1] = x[3, 0] = 5
    y = ow.softmax(ow.tensor(x, device=device)).numpy()
    assert not y[0].any()
    assert np.isnan(y[1:3]).all()
    assert_array_equal(y[3], np.arange(n) == 0)


def test_it_is_one_kernel_that_moves_each_element_once(device):
    x, mask = ow.zeros((4, 32, 256), device=device), ow.zeros((32, 256), dtype="float16", device=device)
    report = ow.compile(lambda x, mask: ow.softmax(x * 2, mask=mask, scale=0.1) + 1).explain(x, mask)
    assert len(report.kernels) == 1
    assert report.bytes_moved == 2 * x.nbytes + mask.nbytes


def test_a_negated_row_that_spans_several_subgroups(device):
    """Intel's CPU compiler took such a value to be the same in every thread."""
    x = np.linspace(-2, 2, 200, dtype=np.float32)
    found = ow.compile(lambda x: ow.softmax(-x))(ow.tensor(x, device=device))
    np.testing.assert_allclose(found.numpy(), np.exp(-x) / np.exp(-x).sum(), rtol=1e-5)


def test_a_log_probability_near_zero_keeps_its_digits(device):
    result = ow.log_softmax(ow.tensor([[20.0, 0.0, -1.0]], device=device)).numpy()
    assert result[0, 0] == pytest.approx(-(np.exp(-20) + np.exp(-21)), rel=1e-5, abs=0)
