"""Triangular systems."""

from typing import Any

import numpy as np

from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir.types import arithmetic_type
from opwright.ops.definition import Accuracy, Array, Data, Random, case, data, op, ordinary
from opwright.ops.helpers.rules import broadcast_shapes, flag, float_type, in_type, require
from opwright.schedules.triangular_solve import solve_lower
from opwright.tensors.tensor import Tensor, broadcast_to


def _triangle(a: Array, upper: bool = False, unitriangular: bool = False) -> Array:
    triangle = np.triu(a) if upper else np.tril(a)
    return np.where(np.eye(a.shape[-1], dtype=bool), 1.0, triangle) if unitriangular else triangle


def _reference(a: Array, b: Array, *, left: bool = True, **options: Any) -> Any:
    a = _triangle(a, **options)
    return np.linalg.solve(a, b) if left else np.linalg.solve(a.swapaxes(-1, -2), b.swapaxes(-1, -2)).swapaxes(-1, -2)


def _slack(eps: float, a: Array, b: Array, *, left: bool = True, **options: Any) -> Any:
    x = np.abs(_reference(a, b, left=left, **options))
    a = _triangle(a, **options)
    inverse = np.abs(np.linalg.inv(a))
    return (8 + 2 * np.sqrt(a.shape[-1])) * eps * (inverse @ (np.abs(a) @ x) if left else x @ np.abs(a) @ inverse)


def _system(*shape: int, unread: Any = None) -> Data:
    """A well-conditioned matrix, with NaN wherever `unread(row, column)` holds."""

    def values(rng: Random, shape: tuple[int, ...]) -> Any:
        diagonal = rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)
        matrix = np.where(np.eye(shape[-1], dtype=bool), diagonal, rng.normal(size=shape) / np.sqrt(shape[-1] + 1))
        return matrix if unread is None else np.where(unread(*np.indices(shape[-2:])), np.nan, matrix)

    return data(*shape, values=values)


@op(
    reference=_reference,
    accuracy=Accuracy("(8 + 2 sqrt(n)) eps of |inverse(a)| |a| |x|", slack=_slack),
    ggml=("SOLVE_TRI",),
    cases=[
        case(_system(2, 64, 64), ordinary(2, 64, 37)),
        case(_system(11, 11, unread=np.greater), ordinary(3, 11, 1), upper=True),
        case(_system(2, 1, 5, 5, unread=np.less_equal), ordinary(3, 4, 5), left=False, unitriangular=True),
        case(_system(150, 150, unread=np.less), ordinary(150, 8)).only("float32", "float16"),
        case(_system(17, 17, unread=np.less), ordinary(17, 68_000)).only("float32"),
        case(_system(0, 0), ordinary(0, 2)),
    ],
    rejects=[
        case(ordinary(3, 4), ordinary(3, 2)),
        case(ordinary(3, 3), ordinary(2, 3)),
        case(ordinary(3, 3), ordinary(3)),
        case(ordinary(2, 3, 3), ordinary(3, 3, 1)),
        case(ordinary(3, 3, dtype="int32"), ordinary(3, 1)).raises(ArgumentTypeError),
    ],
)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool = False, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """The `x` for which `a @ x = b`, or without `left`, `x @ a = b`. Axes before the last two broadcast.

    Only the lower triangle of `a` is read, or the `upper` one. With `unitriangular` its diagonal is taken as ones.
    A zero on the diagonal gives infinities or NaN, and no error.
    """
    dtype = float_type(a=a, b=b)
    upper = flag("upper", upper)
    left = flag("left", left)
    unit = flag("unitriangular", unitriangular)
    fits = min(a.ndim, b.ndim) >= 2 and a.shape[-2] == a.shape[-1] == b.shape[-2 if left else -1]
    require(fits, f"a of shape {a.shape} must be square, and match the {'rows' if left else 'columns'} of b, {b.shape}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    if b.size == 0:
        return primitives.convert(b, dtype)
    swapped = (*range(len(batch)), -1, -2)
    backward = upper == left
    if not left:
        a = a.transpose(*swapped)
        b = b.transpose(*swapped)
    if backward:
        a = a[..., ::-1, ::-1]
        b = b[..., ::-1, :]
    x = solve_lower(a, b, unit, arithmetic_type(dtype))
    if left and not backward:
        return in_type(x, dtype)
    x = x[..., ::-1, :] if backward else x
    return primitives.convert(x if left else x.transpose(*swapped), dtype)
