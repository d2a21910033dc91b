"""Results whose size depends on the elements. The check gives `size=`; these calls do not."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opwright as ow

X = np.random.default_rng(0).integers(0, 3, (9, 4, 5))
ROWS = X[[0, 3, 0, 1, 3, 3]]
CALLS = [
    ("nonzero", X),
    ("nonzero", X * 0),
    ("nonzero", np.float32([0, -0.0, 1e-45, np.nan])),
    ("argwhere", X),
    ("argwhere", np.array(3)),
    ("argwhere", X[:0]),
    ("compress", X[0, 0] > 0, X, -1),
    ("compress", X[0, 0] > 0, X),
    ("unique", X),
    ("unique", X << 33, True, True, True),
    ("unique", np.float32([np.nan, 1, np.nan, -np.inf, 1]), False, False, True),
    ("unique", ROWS, True, False, True, 0),
    ("unique", X[:0]),
    ("bincount", X.ravel()),
    ("bincount", X.ravel(), X.ravel() / 4, 100),
    ("bincount", X.ravel()[:0]),
    ("count_nonzero", X, (0, 2)),
]


def on_cpu(args):
    return [ow.tensor(x, device="cpu") if isinstance(x, np.ndarray) else x for x in args]


@pytest.mark.parametrize("call", CALLS, ids=[call[0] for call in CALLS])
def test_it_means_what_numpys_does(call):
    name, *args = call
    results = getattr(ow, name)(*on_cpu(args)), getattr(np, name)(*args)
    for found, expected in zip(*(each if isinstance(each, tuple) else (each,) for each in results), strict=True):
        assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("nonzero", ("text",)),
        ("unique", (X, False, False, False, 3)),
        ("unique", (X, "yes")),
        ("compress", (X, X)),
        ("bincount", (X.ravel() / 2,)),
        ("bincount", (X.ravel() - 1,)),
        ("bincount", (X.ravel(), None, -1)),
    ],
)
def test_a_bad_argument_names_the_function(name, args):
    with pytest.raises(ow.Error, match=f"^{name}: "):
        getattr(ow, name)(*on_cpu(args))


def test_a_compiled_function_is_told_to_give_a_size():
    with pytest.raises(ValueError, match=r"nonzero: .* needs size="):
        ow.compile(lambda x: ow.nonzero(x))(*on_cpu([X]))
