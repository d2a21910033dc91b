import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwright as ow
from opwright import backends

ONE = np.float16([1]).view(np.uint8)


def test_a_device_that_reports_almost_2_to_the_32_groups(device):
    x = ow.ones((3, 2, 2), device=backends.limited(device, max_groups=4_294_967_295))
    assert_array_equal(x @ x, np.full((3, 2, 2), 2))


@pytest.mark.parametrize("rows", [1, 40])
def test_an_odd_number_of_blocks(device, rows):
    codes = np.zeros(96, np.uint8)
    codes[[0, 32, 64, 65]] = 127, 127, 127, 1
    w = ow.from_blocks(np.hstack([[ONE] * 3, codes.reshape(3, 32)]), "q8_0", (1, 96), device)
    assert_array_equal(ow.linear(ow.full((rows, 96), 127.0, device=device), w), np.full((rows, 1), 48514))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(275, 70, 1100), (41, 1024, 320), (43, 450, 515), (17, 386, 33)],
    ids=["several tasks", "rows that clash", "slices", "few rows"],
)
def test_a_cpu_shares_out_a_product_exactly_and_in_one_order(rows, depth, columns):
    rng, cpu = np.random.default_rng(0), backends.find_device("cpu")
    whole = [rng.integers(-9, 10, (count, depth)).astype(np.float32) for count in (rows, columns)]
    real = [rng.standard_normal(each.shape, np.float32) for each in whole]
    results = []
    for device in (backends.limited(cpu, compute_units=count) for count in (1, 7)):
        assert_array_equal(ow.linear(*(ow.tensor(each, device=device) for each in whole)), whole[0] @ whole[1].T)
        results.append(ow.linear(*(ow.tensor(each, device=device) for each in real)).numpy())
    assert_array_equal(*results)
