"""Determinants."""

from collections.abc import Callable
from math import log, prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value, math
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.sources import At, Source
from opwright.ops.definition import Accuracy, Array, Data, Random, case, data, float_limits, literal, op, ordinary
from opwright.ops.helpers.rules import float_type, require
from opwright.schedules.lu import signed_pivots
from opwright.tensors.tensor import Tensor

_Finish = Callable[[Value, Value], Value]


def _from_determinant(a: Tensor, *finishes: _Finish) -> list[Tensor]:
    """Each `finish(fraction, exponent)` of the determinant. In that form no partial product overflows."""
    dtype = float_type(a=a)
    require(a.ndim >= 2 and a.shape[-2] == a.shape[-1], f"a has shape {a.shape}, whose last two extents must be equal")
    *batch, n, _ = a.shape
    count = prod(batch)
    wide = arithmetic_type(dtype)
    if a.size:
        pivots = signed_pivots(a.reshape(count, n, n), wide)
    else:
        pivots = primitives.indexed(lambda at: 1, (count, 1), dtype=wide, device=a.device)
    return [primitives.indexed(_product, (count,), pivots, each, dtype=dtype).reshape(batch) for each in finishes]


def _product(at: At, pivots: Source, finish: _Finish) -> Value:
    (matrix,) = at
    fraction = ir.Variable(ir.cast(1, pivots.dtype), matrix.lanes)
    exponent = ir.Variable(0, matrix.lanes)
    for step in ir.loop(pivots.shape[1]):
        factor, scale = math.frexp(pivots[matrix, step])
        fraction.value, carry = math.frexp(fraction.value * factor)
        exponent.value = exponent.value + scale + carry
    return finish(fraction.value, exponent.value)


def _value(fraction: Value, exponent: Value) -> Value:
    return ir.where(fraction == 0, 0, math.ldexp(fraction, exponent))


def _sign(fraction: Value, exponent: Value) -> Value:
    return ir.where(fraction > 0, 1, ir.where(fraction < 0, -1, abs(fraction)))


def _logarithm(fraction: Value, exponent: Value) -> Value:
    return ir.cast(exponent, fraction.dtype) * log(2) + math.log(abs(fraction))


def _relative_error(eps: float, a: Array) -> Any:
    """To first order, a change d in `a` multiplies its determinant by 1 + trace(inverse(a) d)."""
    singular = np.linalg.svd(a, compute_uv=False)
    ratios = singular[..., :1] / np.maximum(singular, np.finfo(float).tiny)
    return 8 * eps * np.minimum(ratios, 1 / eps).sum(-1)


def _det_slack(eps: float, a: Array) -> Any:
    """The product of all singular values but one takes the place of the determinant over that one."""
    singular = np.linalg.svd(a, compute_uv=False)
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, singular[..., None, :]).prod(-1)
    return 8 * eps * (singular[..., :1] * others).sum(-1) + float(float_limits(eps).tiny)


def _slogdet_slack(eps: float, a: Array) -> Any:
    error = _relative_error(eps, a)
    return np.where(error > 0.5, np.inf, error)


def _matrices(*shape: int) -> Data:
    """Well conditioned, with determinants near 1 or -1, and no use for the diagonal as pivots."""

    def values(rng: Random, shape: tuple[int, ...]) -> Any:
        rotation = np.linalg.qr(rng.normal(size=shape)).Q
        return rotation * np.exp(rng.uniform(-0.3, 0.3, (*shape[:-1], 1))) * rng.choice([-1, 1], (*shape[:-1], 1))

    return data(*shape, values=values)


_CASES = [
    case(_matrices(2, 19, 3, 3)),
    case(_matrices(3, 7, 7)),
    case(_matrices(2, 70, 70)).only("float32", "float64"),
    case(_matrices(4200, 4, 4)).only("float32"),
    case(literal([[0, 2], [3, 0]])).only("float32"),
    case(ordinary(2, 0, 0)).only("float32"),
]
_REJECTS = [case(ordinary(3, 4)), case(ordinary(3)), case(ordinary(2, 2, dtype="int32")).raises(ArgumentTypeError)]


@op(
    reference=np.linalg.det,
    accuracy=Accuracy(
        "8 eps of it, times the sum of the largest singular value's ratios to each", ulps=2, slack=_det_slack
    ),
    cases=[*_CASES, case(literal(np.diag([1.0, 2, 0, 4, 5, 6, 7]))).only("float32")],
    rejects=_REJECTS,
)
def det(a: Tensor) -> Tensor:
    """The determinant of each matrix in the last two axes, by LU with partial pivoting, in 32 bits or more."""
    return _from_determinant(a, _value)[0]


@op(
    reference=lambda a: tuple(np.linalg.slogdet(a)),
    accuracy=Accuracy(
        "4 ULP, plus 8 eps of the sum of the largest singular value's ratios to each", ulps=4, slack=_slogdet_slack
    ),
    cases=_CASES,
    rejects=_REJECTS,
)
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    """The sign of `det(a)` and the logarithm of its magnitude, which does not overflow. For a zero they are 0, -inf."""
    sign, logarithm = _from_determinant(a, _sign, _logarithm)
    return sign, logarithm
