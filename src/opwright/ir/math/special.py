"""The error function, the gamma function and their relatives."""

import math

from opwright.ir import Operand, Value, cast, f32, f64, mad, minimum, native, rint, sqrt, value_of, where
from opwright.ir.math import quick
from opwright.ir.math.arithmetic import divide
from opwright.ir.math.bits import flip_sign, isinf
from opwright.ir.math.coefficients import (
    ERF_ABOVE,
    ERF_BELOW,
    ERFC_ABOVE,
    ERFC_BELOW,
    ERFINV_CENTRE,
    ERFINV_TAIL,
    GAMMA,
    LGAMMA,
    LGAMMA_SMALL,
)
from opwright.ir.math.exponential import exp_parts, scale
from opwright.ir.math.logarithm import log, log_pair
from opwright.ir.math.operands import real, unary
from opwright.ir.math.precise import Pair, exact_product, exact_sum, polynomial, upper_half
from opwright.ir.math.trigonometric import sinpi

#: Stirling's series takes over from the recurrence here.
_STIRLING_FROM = 5
#: This many deviations out, the normal distribution's tail is under 2^-122.
_TAIL_END = 12.75


@unary
def erf(x: Value) -> Value:
    square = x * x
    value = abs(x) * (polynomial(square, ERF_ABOVE) / polynomial(square, ERF_BELOW))
    return flip_sign(where(abs(x) > 3.92, 1.0, minimum(1.0, value)), x)


@unary
def erfc(x: Value) -> Value:
    size = minimum(10.1, abs(x))
    high = upper_half(size)  # a rounded square would cost up to 64 ULP
    value, word = exp_parts(-high * high, (high - size) * (high + size))
    tail = scale(value * (polynomial(size, ERFC_ABOVE) / polynomial(size, ERFC_BELOW)), word)
    return where(x < 0.0, 2.0 - tail, tail)


def erfinv_of_pair(x: Value, complement: Value) -> Value:
    """erfinv(x) for `x` in [0, 1), given `1 - x` too, which keeps the tail's precision down to 2^-54.

    It is Giles's method: polynomials in w = -log(1 - x^2). float64 then takes two of Halley's steps.
    """
    w = -log(cast(complement * (x + 1.0), f32))
    y = x * where(w < 5.0, polynomial(w - 2.5, ERFINV_CENTRE), polynomial(log(w) - 2.5, ERFINV_TAIL) * sqrt(w))
    for _ in range(2 if x.dtype is f64 else 0):
        excess = where(x < 0.5, native("erf", y) - x, complement - native("erfc", y))
        step = excess * native("exp", y * y) * (math.sqrt(math.pi) / 2)
        y = y - step / mad(step, y, 1.0)
    return y


def erfinv(x: Operand) -> Value:
    x = real(x)
    size = abs(x)
    return flip_sign(where(size < 1.0, erfinv_of_pair(size, 1.0 - size), where(size == 1.0, math.inf, math.nan)), x)


def normal_distribution(x: Value) -> Value:
    """erfc(-x / sqrt(2)) / 2, with an error that grows as x^2 does. It is never subnormal, which would slow a CPU."""
    x = real(x)
    if x.dtype is f64:
        return native("erfc", x * -math.sqrt(0.5)) * 0.5
    size = minimum(_TAIL_END, abs(x))
    scaled = size * math.sqrt(0.5)
    halved = tuple(each / 2 for each in ERFC_ABOVE)
    tail = quick.gaussian(size) * quick.divide(polynomial(scaled, halved), polynomial(scaled, ERFC_BELOW))
    return where(x < -_TAIL_END, 0.0, where(x < 0.0, tail, 1.0 - tail))


def _gamma_by_recurrence(x: Value) -> Value:
    n = rint(x)
    f = x - n
    product = value_of(1.0)
    for step in range(1, _STIRLING_FROM + 1):
        product = product * where(n > step, f + step, where(n <= -step, f - step, 1.0))
    reciprocal = polynomial(f, (1.0, *GAMMA))
    return divide(where(n > 0.0, product, 1.0), where(n > 0.0, reciprocal, reciprocal * product * f))


def _log_gamma(x: Value) -> Pair:
    """Stirling's series."""
    high, low = log_pair(x)
    product, error = exact_product(x - 0.5, high)
    total, lost = exact_sum(product, -x)
    inverse = 1.0 / x
    series = mad(polynomial(inverse * inverse, (1 / 12, -1 / 360, 1 / 1260)), inverse, math.log(2 * math.pi) / 2)
    return total, series + mad(x - 0.5, low, error + lost)


@unary
def tgamma(x: Value) -> Value:
    size = minimum(50.0, abs(x))
    negative = x < 0.0
    value, word = exp_parts(*(flip_sign(part, x) for part in _log_gamma(size)))
    far = scale(where(negative, value * math.pi / (size * sinpi(x)), value), word)
    result = where(size < _STIRLING_FROM, _gamma_by_recurrence(x), far)
    return where(x == 0.0, flip_sign(value_of(math.inf), x), where(negative & (rint(x) == x), math.nan, result))


@unary
def lgamma(x: Value) -> Value:
    """log |gamma(x)|. Below -0.5 it is a difference of logarithms, so near its zeros there the error is absolute."""
    size = abs(x)
    logarithm = log(size)
    inverse = quick.divide(1.0, minimum(2.0**64, size))
    series = mad(polynomial(inverse * inverse, (1 / 12, -1 / 360)), inverse, (math.log(2 * math.pi) - 1) / 2)
    middle = (1.0 - size) * (2.0 - size) * polynomial(logarithm, LGAMMA) + 0.0  # so that no zero is negative
    positive = where(size < 8.0, middle, mad(size - 0.5, logarithm - 1.0, series))
    reflected = where(rint(x) == x, math.inf, -log(abs(sinpi(x)) * size * (1 / math.pi)) - positive)
    small = mad(x, polynomial(x, LGAMMA_SMALL), -logarithm)
    return where(isinf(x), math.inf, where(size <= 0.5, small, where(x < 0.0, reflected, positive)))
