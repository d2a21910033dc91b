import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow

torch = pytest.importorskip("torch")

F = torch.nn.functional


def test_softplus_of_a_transposed_view(device):
    x = ow.tensor(np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3), device=device)
    assert_allclose(ow.softplus(x.T), [[0.3133, 0.7981], [0.4375, 1.0375], [0.5981, 1.3133]], atol=5e-5)


def test_no_nan_from_a_finite_input(device):
    assert_array_equal(ow.tanh(ow.tensor([-100.0, 100], device=device)), [-1, 1])
    y = ow.gelu(ow.tensor([-20.625, 11, 20.625], device=device), approximate="tanh").numpy()
    assert y.tobytes() == np.float32([-0.0, 11, 20.625]).tobytes()


def test_division_by_zero(device):
    whole, real = ow.tensor([7, -7, 0], device=device), ow.tensor([7.0, -7, 0], device=device)
    assert_array_equal(whole // 0, 0)
    assert_array_equal(whole % 0, 0)
    assert_array_equal(real / 0, [np.inf, -np.inf, np.nan])


def test_both_ways_to_round_a_tie(device):
    x = ow.tensor([-2.5, 0.5, 1.5], device=device)
    assert_array_equal(ow.round(x), [-2, 0, 2])
    assert_array_equal(ow.round(x, ties="away"), [-3, 1, 2])


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow and_ or_ xor lt le gt ge eq ne".split())  # noqa: SIM905
def test_pythons_operators_on_either_side(name):
    function, array = getattr(operator, name), np.int32([1, 2, 3, 5])
    x = ow.tensor(array, device="cpu")
    assert_allclose(function(x, 3), function(array, 3), rtol=1e-6)
    assert_allclose(function(3, x), function(3, array), rtol=1e-6)
    assert_allclose(function(array[::-1], x), function(array[::-1], array), rtol=1e-6)


def test_promotion_is_pytorchs():
    names = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    ours = [ow.ones(shape, dtype=name, device="cpu") for name in names for shape in ((), (2,))]
    theirs = [torch.ones(shape, dtype=getattr(torch, name)) for name in names for shape in ((), (2,))]
    numbers, found = [True, 2, 2.5], []

    def sums(*tensors):
        found.extend((a + b).dtype for a in tensors for b in (*tensors, *numbers))

    ow.compile(sums).explain(*ours)
    assert [f"torch.{dtype}" for dtype in found] == [str((a + b).dtype) for a in theirs for b in theirs + numbers]


def test_a_half_is_compared_with_the_nearest_half_and_an_integer_never_wraps(device):
    assert ow.tensor(0.1, "float16", device) == 0.1
    assert ow.tensor(44, "uint8", device) != 300
    assert ow.tensor(0, "int32", device) < 2**32


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("relu", "sigmoid", "silu", "hardsigmoid", "hardswish", "softplus", "gelu")),
        ("leaky_relu", {"negative_slope": 0.3}),
        ("elu", {"alpha": 0.3}),
        ("gelu", {"approximate": "tanh"}),
    ],
)
def test_an_activation_means_what_pytorchs_does(name, options):
    x = np.linspace(-9, 9, 101)
    expected = getattr(F, name)(torch.from_numpy(x), **options)
    assert_allclose(getattr(ow, name)(ow.tensor(x, device="cpu"), **options), expected, atol=1e-14, rtol=1e-14)
