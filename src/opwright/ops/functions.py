"""Roots, elementary functions and rounding. The bounds are OpenCL's, on every device. Integers give float32."""

from math import erf as _erf
from typing import Any

import numpy as np

from opwright.ir import math
from opwright.ops.definition import EXACT, FLOATS, NUMBERS, Array, case, data, literal, ulps
from opwright.ops.helpers.pointwise import Formula, floating, promoted, unary
from opwright.ops.helpers.rules import choice
from opwright.tensors.tensor import Tensor

#: Positive numbers of every size.
_WIDE = [
    case(data(1021, values=lambda rng, shape: 2.0 ** rng.uniform(-125, 127, shape))).only("float32", "float64"),
]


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


@unary(np.tanh, ulps(5), "TANH", cases=_WIDE)
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return floating(math.tanh, x=x)


@unary(np.vectorize(_erf, [float]), ulps(16), cases=_WIDE)
def erf(x: Tensor) -> Tensor:
    """The error function."""
    return floating(math.erf, x=x)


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
