"""One plan of each operator serves other lengths, and gives what a plan of their own would."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opwright as ow

#: Each takes floats of [n, 8], and integers of [n, 8] from 0 to 7.
FUNCTIONS = {
    "argwhere": lambda x, i: ow.argwhere(i, size=x.shape[0] * 7),
    "compress": lambda x, i: ow.compress(i[:, 0], x, 0, size=x.shape[0]),
    "unique": lambda x, i: ow.unique(i.astype("int32"), return_counts=True, size=x.shape[0])[1],
    "bincount": lambda x, i: ow.bincount(i[:, 0], x[:, 0], size=8),
    "searchsorted": lambda x, i: ow.searchsorted(ow.arange(x.shape[0], device=x.device), x * 9),
    "gather_nd": lambda x, i: ow.gather_nd(x, i[:, :2]),
    "scatter_nd": lambda x, i: ow.scatter_nd(x, i[:, :1], x),
    "scatter_reduce": lambda x, i: ow.scatter_reduce(x, i, x, "mean"),
    "index_reduce": lambda x, i: ow.index_reduce(x, i[:, 0], x, "sum"),
    "einsum": lambda x, i: ow.einsum("ij,kj,kl->il", x, x, x),
    "det": lambda x, i: ow.det(x.reshape(-1, 2, 2)),
    "random_normal": lambda x, i: x + ow.random_normal(x.shape, 1, device=x.device),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_plan_serves_other_lengths(name):
    rng = np.random.default_rng(0)
    traces = []

    @ow.compile(dynamic=[("n", None), ("n", None)])
    def opened(x, i):
        traces.append(None)
        return FUNCTIONS[name](x, i)

    for n in (41, 43, 50, 59):
        x = ow.tensor(rng.standard_normal((n, 8), np.float32), device="cpu")
        i = ow.tensor(rng.integers(0, 8, (n, 8)), device="cpu")
        found = opened(x, i)
    assert len(traces) == 1
    assert_allclose(found, FUNCTIONS[name](x, i), 1e-5, 1e-4)
