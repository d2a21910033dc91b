"""Roots, elementary functions and rounding. The bounds are OpenCL's, on every device. Integers give float32."""

import math as host_math
from statistics import NormalDist
from typing import Any

import numpy as np

from opwright import ir
from opwright.ir import Value, math
from opwright.ops.definition import EXACT, FLOATS, NUMBERS, Accuracy, Array, case, data, literal, ulps
from opwright.ops.helpers.pointwise import Formula, binary, floating, promoted, unary
from opwright.ops.helpers.rules import choice
from opwright.tensors.tensor import Tensor, TensorLike

#: Positive numbers of every size.
_WIDE = [
    case(data(1021, values=lambda rng, shape: 2.0 ** rng.uniform(-125, 127, shape))).only("float32", "float64"),
]
_UNIT = [case(data(1021, within=(-1, 1))).only("float32", "float64")]


@unary(np.sqrt, ulps(3), "SQRT", cases=_WIDE)
def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return floating(math.sqrt, x=x)


@unary(lambda x: 1 / np.sqrt(x), ulps(2), cases=_WIDE)
def rsqrt(x: Tensor) -> Tensor:
    """`1 / sqrt(x)`."""
    return floating(math.rsqrt, x=x)


@unary(lambda x: np.divide(1.0, x), ulps(2.5), cases=_WIDE)
def reciprocal(x: Tensor) -> Tensor:
    """`1 / x`."""
    return floating(lambda x: math.divide(1.0, x), x=x)


@unary(np.exp, ulps(3), "EXP", cases=[*_WIDE, case(data(1021, within=(-105, 90)))])
def exp(x: Tensor) -> Tensor:
    """e to the power `x`."""
    return floating(math.exp, x=x)


@unary(np.exp2, ulps(3), cases=[case(data(1021, within=(-150, 130))).only("float32")])
def exp2(x: Tensor) -> Tensor:
    """2 to the power `x`."""
    return floating(math.exp2, x=x)


@unary(np.expm1, ulps(3), "EXPM1", cases=_WIDE)
def expm1(x: Tensor) -> Tensor:
    """`exp(x) - 1`, accurate near zero too."""
    return floating(math.expm1, x=x)


@unary(np.log, ulps(3), "LOG", cases=_WIDE)
def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return floating(math.log, x=x)


@unary(np.log1p, ulps(2), cases=_WIDE)
def log1p(x: Tensor) -> Tensor:
    """`log(1 + x)`, accurate near zero too."""
    return floating(math.log1p, x=x)


@unary(np.log2, ulps(3), cases=_WIDE)
def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return floating(math.log2, x=x)


@unary(np.log10, ulps(3), cases=_WIDE)
def log10(x: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return floating(math.log10, x=x)


def _logaddexp(a: Value, b: Value) -> Value:
    gap = ir.where(a == b, 0.0, abs(a - b))  # two equal infinities have no difference
    return ir.maximum(a, b) + math.log1p(math.exp(-gap))


def _logaddexp_slack(eps: float, a: Any, b: Any) -> Any:
    gap = np.where(a == b, 0.0, np.minimum(np.abs(np.subtract(a, b)), 1e3))
    return (10 + gap) * eps * np.exp(-gap)


@binary(np.logaddexp, Accuracy("1 ULP, plus (10 + d) exp(-d) eps, where d is |a - b|", 1, _logaddexp_slack))
def logaddexp(a: TensorLike, b: TensorLike) -> Tensor:
    """`log(exp(a) + exp(b))`, with no overflow on the way."""
    return floating(_logaddexp, a=a, b=b)


@binary(np.hypot, ulps(4))
def hypot(a: TensorLike, b: TensorLike) -> Tensor:
    """`sqrt(a * a + b * b)`, with no overflow or underflow on the way."""
    return floating(math.hypot, a=a, b=b)


@unary(np.sin, ulps(4), "SIN", cases=_WIDE)
def sin(x: Tensor) -> Tensor:
    """The sine of an angle in radians, however large."""
    return floating(math.sin, x=x)


@unary(np.cos, ulps(4), "COS", cases=_WIDE)
def cos(x: Tensor) -> Tensor:
    """The cosine of an angle in radians, however large."""
    return floating(math.cos, x=x)


@unary(np.tan, ulps(5), cases=_WIDE)
def tan(x: Tensor) -> Tensor:
    """The tangent of an angle in radians, however large."""
    return floating(math.tan, x=x)


@unary(np.arcsin, ulps(4), cases=_UNIT)
def asin(x: Tensor) -> Tensor:
    """The inverse sine, in [-pi/2, pi/2]."""
    return floating(math.asin, x=x)


@unary(np.arccos, ulps(4), cases=_UNIT)
def acos(x: Tensor) -> Tensor:
    """The inverse cosine, in [0, pi]."""
    return floating(math.acos, x=x)


@unary(np.arctan, ulps(5), cases=_WIDE)
def atan(x: Tensor) -> Tensor:
    """The inverse tangent, in [-pi/2, pi/2]."""
    return floating(math.atan, x=x)


@binary(np.arctan2, ulps(6))
def atan2(a: TensorLike, b: TensorLike) -> Tensor:
    """The angle of the point (x, y) = (b, a), in [-pi, pi]."""
    return floating(math.atan2, a=a, b=b)


@unary(np.sinh, ulps(4), cases=_WIDE)
def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return floating(math.sinh, x=x)


@unary(np.cosh, ulps(4), cases=_WIDE)
def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return floating(math.cosh, x=x)


@unary(np.tanh, ulps(5), "TANH", cases=_WIDE)
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return floating(math.tanh, x=x)


@unary(np.arcsinh, ulps(4), cases=_WIDE)
def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    return floating(math.asinh, x=x)


@unary(np.arccosh, ulps(4), cases=_WIDE)
def acosh(x: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    return floating(math.acosh, x=x)


@unary(np.arctanh, ulps(5), cases=_UNIT)
def atanh(x: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return floating(math.atanh, x=x)


@unary(np.vectorize(host_math.erf, [float]), ulps(16), cases=_WIDE)
def erf(x: Tensor) -> Tensor:
    """The error function."""
    return floating(math.erf, x=x)


@unary(np.vectorize(host_math.erfc, [float]), ulps(16), cases=_WIDE)
def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)`, accurate for large `x` too."""
    return floating(math.erfc, x=x)


def _erfinv_reference(x: float) -> float:
    if not abs(x) < 1:
        return np.inf * x if abs(x) == 1 else np.nan
    y = -NormalDist().inv_cdf((1 - abs(x)) / 2) / 2**0.5
    if abs(x) < 0.5:  # 1 - x has lost bits, which a step of Newton's method brings back
        y -= (host_math.erf(y) - abs(x)) * host_math.exp(y * y) * np.pi**0.5 / 2
    return host_math.copysign(y, x)


_NEAR_ONE = case(data(500, values=lambda rng, shape: 1 - 2.0 ** rng.uniform(-53, 0, shape)))


@unary(np.vectorize(_erfinv_reference, [float]), ulps(16), cases=[*_UNIT, _NEAR_ONE.only("float32", "float64")])
def erfinv(x: Tensor) -> Tensor:
    """The inverse of the error function."""
    return floating(math.erfinv, x=x)


def _lgamma_reference(x: float) -> float:
    if x > 2.55e305 or (x <= 0 and x == np.floor(x)):  # where Python raises
        return np.inf
    return host_math.lgamma(x)


def _lgamma_slack(eps: float, x: Array) -> Any:
    """Python's own lgamma has an absolute error near its zeros, which shows only beside float64."""
    return np.where(x < 0, 32 * eps * (1 + np.log1p(np.abs(x))), 2.0**-48)


@unary(
    np.vectorize(_lgamma_reference, [float]),
    Accuracy("16 ULP plus 2^-48, and for negative x, 32 (1 + log(1 - x)) eps", 16, _lgamma_slack),
    cases=[*_WIDE, case(data(1021, within=(-4, 9))).only("float32")],
)
def lgamma(x: Tensor) -> Tensor:
    """The logarithm of the gamma function's magnitude."""
    return floating(math.lgamma, x=x)


def _to_whole(formula: Formula, x: Tensor) -> Tensor:
    return promoted(lambda x: formula(x) if x.dtype.is_float else x, x=x)


def _of_floats(function: Any) -> Any:
    return lambda x, **options: function(x, **options) if x.dtype.kind == "f" else x


_TIES = literal([-2.5, -1.5, -0.5, -0.25, 0.5 - 2**-25, 0.5, 1.5, 2.5, 2**23 - 0.5, 2**23 + 1])
_NEAR_WHOLE = [case(_TIES).only(*FLOATS)]


@unary(_of_floats(np.floor), EXACT, "FLOOR", dtypes=NUMBERS, cases=_NEAR_WHOLE)
def floor(x: Tensor) -> Tensor:
    """Round down. Integers keep their dtype, as in `ceil`, `trunc` and `round`."""
    return _to_whole(math.floor, x)


@unary(_of_floats(np.ceil), EXACT, "CEIL", dtypes=NUMBERS, cases=_NEAR_WHOLE)
def ceil(x: Tensor) -> Tensor:
    """Round up."""
    return _to_whole(math.ceil, x)


@unary(_of_floats(np.trunc), EXACT, "TRUNC", dtypes=NUMBERS, cases=_NEAR_WHOLE)
def trunc(x: Tensor) -> Tensor:
    """Round toward zero."""
    return _to_whole(math.trunc, x)


def _round_reference(x: Array, ties: str = "even") -> Any:
    return np.where((ties == "away") & (np.abs(np.modf(x)[0]) == 0.5), x + np.copysign(0.5, x), np.rint(x))


@unary(
    _of_floats(_round_reference),
    EXACT,
    "ROUND",
    dtypes=NUMBERS,
    cases=[*_NEAR_WHOLE, case(_TIES, ties="away").only(*FLOATS), case(data(67), ties="away")],
    rejects=[case(data(2), ties="up")],
)
def round(x: Tensor, *, ties: str = "even") -> Tensor:
    """Round to the nearest integer. Ties go to "even", as in NumPy, or "away" from zero, as in ggml."""
    choice("ties", ties, ("even", "away"))
    return _to_whole(math.rint if ties == "even" else math.round, x)
