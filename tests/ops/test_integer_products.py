"""The int8 GEMMs that the operators' own cases reach only on other processors, or at large sizes."""

import numpy as np
import pytest

import opwright as ow
from opwright import backends
from opwright.schedules import integer_products


def assert_exact(device, m, k, n, function=ow.matmul_integer):
    rng = np.random.default_rng(0)
    a, b = rng.integers(256, size=(m, k), dtype=np.uint8), rng.integers(-128, 128, (k, n), np.int8)
    a[0], b[:, 0], a[1], b[:, 1] = 0, -128, 255, 127  # the largest sums
    found = function(ow.tensor(a, device=device), ow.tensor(b, device=device), 3, -5)
    np.testing.assert_array_equal(found.numpy(), (a - 3.0) @ (b + 5.0))


@pytest.mark.parametrize("lacks", [{}, {"amx": False}, {"byte_dot": False}], ids=["own", "no tiles", "pairs"])
def test_each_microkernel_of_a_cpu(lacks):
    assert_exact(backends.limited(backends.find_device("cpu"), **lacks), 203, 301, 83)


@pytest.mark.usefixtures("one_driver")
def test_sums_stay_exact_in_floats(device, monkeypatch):
    monkeypatch.setattr(integer_products, "_suits_tensor_cores", lambda x, w: True)
    assert_exact(device, 136, 2100, 72, ow.compile(ow.matmul_integer))
