"""Hyperbolic functions and their inverses."""

import math

from opwright.ir import Value, mad, minimum, where
from opwright.ir.math import quick
from opwright.ir.math.bits import flip_sign
from opwright.ir.math.coefficients import EXP2, SINH, TANH
from opwright.ir.math.exponential import LOG2_E, POWER_BIAS, biased_power, exp_parts, nearest, scale
from opwright.ir.math.logarithm import log1p
from opwright.ir.math.operands import unary
from opwright.ir.math.precise import odd_series, polynomial, quotient, root

#: Above this, x^2 + 1 and x^2 - 1 are x^2 to within rounding.
_LARGE = 2.0**12


def _half_exponentials(x: Value) -> tuple[Value, Value]:
    """exp |x| / 2, which is finite a little further than exp |x| is, and exp -|x| / 2."""
    value, word = exp_parts(minimum(90.0, abs(x)))
    rising = scale(value, word - 1)
    return rising, 0.25 / minimum(2.0**100, rising)


@unary
def sinh(x: Value) -> Value:
    rising, falling = _half_exponentials(x)
    return flip_sign(where(abs(x) < 1.0, odd_series(abs(x), SINH), rising - falling), x)


@unary
def cosh(x: Value) -> Value:
    rising, falling = _half_exponentials(x)
    return rising + falling


@unary
def tanh(x: Value) -> Value:
    size = minimum(10.0, abs(x))
    k, word = nearest(size, 2 * LOG2_E, POWER_BIAS)
    denominator = mad(polynomial(mad(size, 2 * LOG2_E, -k), (1.0, *EXP2)), biased_power(word), 1.0)
    return flip_sign(where(size < 0.55, odd_series(size, TANH), 1.0 - quick.divide(2.0, denominator)), x)


def _log1p_or_twice(large: Value, x: Value, moderate: Value) -> Value:
    """log(2 x) where `large` holds, else log1p(moderate)."""
    result = log1p(where(large, x - 1.0, moderate))
    return where(large, result + math.log(2), result)


@unary
def asinh(x: Value) -> Value:
    size = abs(x)
    square = x * x
    return flip_sign(_log1p_or_twice(size > _LARGE, size, size + quotient(square, root(square + 1.0) + 1.0)), x)


@unary
def acosh(x: Value) -> Value:
    excess = x - 1.0
    result = _log1p_or_twice(x > _LARGE, x, excess + root(mad(excess, excess, excess * 2.0)))
    return where(x < 1.0, math.nan, result)


@unary
def atanh(x: Value) -> Value:
    size = abs(x)
    result = where(size < 1.0, log1p(quotient(size * 2.0, 1.0 - size)) * 0.5, where(size == 1.0, math.inf, math.nan))
    return where(size < 2.0**-13, x, flip_sign(result, x))
