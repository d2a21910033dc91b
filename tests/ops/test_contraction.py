"""Einstein summation and determinants, beyond their cases."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright.schedules.contraction_order import contraction_order

EXTENTS = dict(zip("abcdeZ", (2, 3, 1, 4, 5, 2)))


def integers(rng, *shape):
    return rng.integers(-3, 4, shape, np.int32)


@pytest.mark.parametrize("seed", range(12))
def test_random_equations(seed):
    rng = np.random.default_rng(seed)
    terms = ["".join(rng.choice(list(EXTENTS), rng.integers(5))) for _ in range(1 + seed % 6)]
    used = sorted(set("".join(terms)))
    output = "->" + "".join(rng.permutation(used)[: rng.integers(len(used) + 1)]) if seed % 4 else ""
    operands = [integers(rng, *(EXTENTS[label] for label in term)) for term in terms]
    equation = ",".join(terms) + output
    found = ow.einsum(equation, *(ow.tensor(x, device="cpu") for x in operands))
    assert_array_equal(found.numpy(), np.einsum(equation, *operands), equation, strict=True)


@pytest.mark.parametrize("matrices", [2, 4, 9])
def test_a_chain_of_matrices_is_applied_to_its_vector(matrices):
    labels = "abcdefghij"[: matrices + 1]
    operands = [*(labels[at : at + 2] for at in range(matrices)), labels[-1]]
    steps = contraction_order(operands, "a", dict.fromkeys(labels, 100))
    assert [len(step.kept) for step in steps] == [1] * matrices


@pytest.mark.parametrize("axes", [0, 2, (0, 2), ([2, 0], [-2, 2])])
def test_tensordot(axes):
    rng = np.random.default_rng(0)
    a, b = integers(rng, 2, 3, 4), integers(rng, 3, 4, 2)
    assert_array_equal(ow.tensordot(ow.tensor(a, device="cpu"), b, axes).numpy(), np.tensordot(a, b, axes), strict=True)


@pytest.mark.parametrize("n", [4, 40])
def test_the_determinants_of_awkward_matrices(n):
    permutation = np.eye(n, dtype=np.float32)[np.random.default_rng(0).permutation(n)]
    sign = np.linalg.det(permutation)
    extremes = permutation * np.repeat(np.float32([2.0**100, 2.0**-100]), n // 2)[:, None]
    with_nan = permutation.copy()
    with_nan[1, 2] = np.nan
    a = ow.tensor(np.stack([extremes, permutation * 2**40, np.ones_like(extremes), with_nan]), device="cpu")
    assert_array_equal(ow.det(a), [sign, sign * np.inf, 0, np.nan])
    assert_allclose(ow.slogdet(a), [[sign, sign, 0, np.nan], [0, 40 * n * np.log(2), -np.inf, np.nan]], 1e-6, 1e-6)
