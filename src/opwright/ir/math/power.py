"""Powers and roots."""

from math import inf, nan

from opwright.ir import Operand, Value, bitcast, cast, f32, f64, mad, maximum, minimum, native, sqrt, trunc, where
from opwright.ir.math.bits import decompose, flip_sign, is_ordinary, isinf, isnan, ldexp, magnitude_bits, power_of_two
from opwright.ir.math.exponential import exp2, exp_of_pair
from opwright.ir.math.logarithm import log2, log_pair
from opwright.ir.math.operands import binary, real, real_and_integer, reals, unary
from opwright.ir.math.precise import exact_product, exact_sum, residual, root


def rsqrt(x: Operand) -> Value:
    x = real(x)
    y = 1.0 / sqrt(x)
    if x.dtype is f64:
        return y
    error = mad(-(x * y), y, 1.0)  # not finite for zero, a flushed subnormal or infinity, where y is right
    return where(abs(error) < 1.0, mad(y * 0.5, error, y), y)


@unary
def cbrt(x: Value) -> Value:
    mantissa, exponent = decompose(x)
    third = (exponent + 150) // 3 - 50
    reduced = mantissa * power_of_two(exponent - 3 * third)
    y = exp2(log2(reduced) * (1 / 3))
    y = y + residual(reduced, y * y, y) / (y * y * 3.0)
    return where(is_ordinary(x), flip_sign(y * power_of_two(third), x), x)


@binary
def hypot(x: Value, y: Value) -> Value:
    sizes = magnitude_bits(x), magnitude_bits(y)  # ordered as integers, which no driver flushes
    large, exponent = decompose(bitcast(maximum(*sizes), f32))
    small = ldexp(bitcast(minimum(*sizes), f32), -exponent)
    result = ldexp(root(mad(large, large, small * small)), exponent)
    return where(isinf(x) | isinf(y), inf, where(is_ordinary(x) & is_ordinary(y), result, abs(x) + abs(y)))


def _power(x: Value, y: Value, y_low: Value | None = None) -> Value:
    """exp((y + y_low) log x), which is NaN wherever that product is."""
    high, low = log_pair(x)
    product, error = exact_product(y, high)
    error = mad(y, low, error)
    return exp_of_pair(product, error if y_low is None else mad(y_low, high, error))


@binary
def pow(x: Value, y: Value) -> Value:
    whole = trunc(y) == y
    odd = whole & (trunc(y * 0.5) * 2.0 != y)
    magnitude = where(((abs(x) == 1.0) & ~isnan(y)) | (x == 1.0) | (y == 0.0), 1.0, _power(abs(x), y))
    return where((x < 0.0) & (x > -inf) & ~whole, nan, where(odd, flip_sign(magnitude, x), magnitude))


def powr(x: Operand, y: Operand) -> Value:
    """exp(y log x): unlike `pow`, NaN for a negative `x` and for 0^0, inf^0 and 1^inf."""
    x, y = reals(x, y)
    if x.dtype is f64:
        return where(isnan(y * native("log", x)), nan, native("pow", abs(x), y))
    return _power(x, y)


def pown(x: Operand, n: Operand) -> Value:
    """`x` to an int32 power."""
    x, n = real_and_integer(x, n)
    if x.dtype is f64:
        return native("pow", x, n)
    magnitude = _power(abs(x), *exact_sum(cast(n & -128, f32), cast(n & 127, f32)))
    return where(n == 0, 1.0, where((n & 1) == 1, flip_sign(magnitude, x), magnitude))


def rootn(x: Operand, n: Operand) -> Value:
    """`x` to the power 1/n, for an int32 n."""
    x, n = real_and_integer(x, n)
    degree = cast(n, x.dtype)
    odd = (n & 1) == 1
    magnitude = (_wide_root if x.dtype is f64 else _root)(abs(x), degree)
    return where((n == 0) | ((x < 0.0) & ~odd), nan, where(odd, flip_sign(magnitude, x), magnitude))


def _root(x: Value, degree: Value) -> Value:
    high, low = log_pair(x)
    first = high / degree
    return exp_of_pair(first, (residual(high, first, degree) + low) / degree)


def _wide_root(x: Value, degree: Value) -> Value:
    power = 1.0 / degree
    first = native("pow", x, power)
    lost = native("fma", -power, degree, 1.0) * power  # what rounding took from 1 / degree
    return where(is_ordinary(first), mad(first, lost * native("log", x), first), first)
