"""Logarithms. Each writes its operand as 2^e (1 + f), with 1 + f between the square roots of 1/2 and 2."""

import math
from math import inf, nan

from opwright.ir import Value, bitcast, cast, f32, i32, mad, where
from opwright.ir.math.coefficients import ATANH, LOG, LOG1P
from opwright.ir.math.exponential import LN2_HIGH, LN2_LOW, LOG2_E
from opwright.ir.math.operands import unary
from opwright.ir.math.precise import Pair, exact_sum, polynomial, split_constant, upper_half

_ROOT_HALF_BITS = 0x3F3504F3


def _reduce_normal(x: Value) -> tuple[Value, Value]:
    bits = bitcast(x, i32)
    exponent = (bits - _ROOT_HALF_BITS) >> 23
    return cast(exponent, f32), bitcast(bits - (exponent << 23), f32) - 1.0


def _reduce(x: Value) -> tuple[Value, Value]:
    """e and f, for positive finite `x`."""
    subnormal = x < 2.0**-126
    e, f = _reduce_normal(where(subnormal, x * 2.0**23, x))
    return where(subnormal, e - 23.0, e), f


def _with_special_values(x: Value, result: Value) -> Value:
    return where(x > 0.0, where(x < inf, result, x), where(x == 0.0, -inf, nan))


@unary
def log(x: Value) -> Value:
    e, f = _reduce(x)
    return _with_special_values(x, mad(e, math.log(2), mad(polynomial(f, LOG), f * f, f)))


def _scaled_log1p(f: Value, factor: float) -> Value:
    high, low = split_constant(factor)
    return mad(f, high, f * polynomial(f, (low, *(factor * coefficient for coefficient in LOG1P))))


@unary
def log2(x: Value) -> Value:
    e, f = _reduce(x)
    return _with_special_values(x, e + _scaled_log1p(f, LOG2_E))


@unary
def log10(x: Value) -> Value:
    e, f = _reduce(x)
    high = round(math.log10(2) * 2**16) / 2**16
    small = mad(e, math.log10(2) - high, _scaled_log1p(f, math.log10(math.e)))
    return _with_special_values(x, mad(e, high, small))


@unary
def log1p(x: Value) -> Value:
    total = x + 1.0
    e, f = _reduce_normal(total)
    lost = where((e == 0.0) | (e > 24.0), 0.0, (x - (total - 1.0)) / total)
    f = where(e == 0.0, x, f)
    result = mad(e, LN2_HIGH, f + mad(polynomial(f, LOG1P), f * f, mad(e, LN2_LOW, lost)))
    return where(abs(x) < 2.0**-25, x, _with_special_values(total, result))


def log_complement(x: Value) -> Value:
    """log(1 - x) for a float32 in (0, 1), to about 3 ULP and in half the instructions of `log1p`."""
    e, f = _reduce_normal(1.0 - x)
    f = where(e == 0.0, -x, f)
    return mad(e, math.log(2), mad(polynomial(f, LOG), f * f, f))


def log_pair(x: Value) -> Pair:
    """log(x) to about 28 bits, as 2 atanh(f / (2 + f)). Only the first part holds a special value."""
    e, f = _reduce(x)
    reciprocal = 1.0 / (f + 2.0)
    f_high = upper_half(f)
    s_high = upper_half(f * reciprocal)
    s_low = mad(-s_high, f - f_high, mad(-s_high, f_high, mad(s_high, -2.0, f))) * reciprocal
    s = s_high + s_low
    tail = mad(polynomial(s * s, ATANH) * (s * s), s, s_low)
    total, error = exact_sum(e * LN2_HIGH, s_high * 2.0)
    high, low = exact_sum(total, mad(tail, 2.0, mad(e, LN2_LOW, error)))
    return _with_special_values(x, high), low
