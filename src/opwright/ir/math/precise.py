"""Float32 building blocks whose accuracy depends neither on a fused `mad` nor on the device's divide and sqrt."""

from collections.abc import Sequence

import numpy as np

from opwright.ir import Operand, Value, bitcast, bits_of, capabilities, f32, mad, sqrt, value_of, where
from opwright.ir.arithmetic import emit

#: A hi/lo pair (double-float): a number as the unrounded sum of a float32 and a much smaller one.
Pair = tuple[Value, Value]

#: Adding this rounds a float32 below 2^22 to an integer, which is then in the sum's low bits.
ROUNDER = 1.5 * 2**23


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the lowest power first."""
    total = value_of(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = mad(total, x, coefficient)
    return total


def odd_series(x: Value, coefficients: Sequence[float]) -> Value:
    """x + x^3 P(x^2)."""
    square = x * x
    return mad(polynomial(square, coefficients) * square, x, x)


def split_constant(number: float) -> tuple[float, float]:
    """The nearest float32, and what it leaves."""
    high = float(np.float32(number))
    return high, number - high


def times_constant(x: Value, number: float) -> Value:
    """A finite `x` times a constant, without the error of rounding that constant."""
    high, low = split_constant(number)
    return mad(x, high, x * low)


def upper_half(x: Value) -> Value:
    """The leading 12 bits of `x`. The product of two such numbers is exact."""
    return bitcast(bits_of(x) & 0xFFFFF000, f32)


def exact_sum(a: Value, b: Value) -> Pair:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def exact_product(a: Value, b: Operand) -> Pair:
    """Exact while the operands and their product lie between 2^-100 and overflow."""
    product = a * b
    b = value_of(b)
    if capabilities().native_fma:
        return product, emit("fma", f32, (a, b, -product))
    a1, b1 = upper_half(a), upper_half(b)
    a2, b2 = a - a1, b - b1
    return product, mad(a2, b2, mad(a2, b1, mad(a1, b2, mad(a1, b1, -product))))


def residual(target: Value, a: Value, b: Value) -> Value:
    """`target - a * b`, where the two nearly cancel."""
    product, error = exact_product(a, b)
    return (target - product) - error


def quotient(a: Value, b: Value) -> Value:
    """`a / b` to about half an ULP, for operands far from overflow and a divisor other than zero."""
    first = a / b
    return first + residual(a, first, b) / b


def root(x: Value) -> Value:
    """`sqrt(x)` to about half an ULP, for `x` that is zero or far from underflow and overflow."""
    first = sqrt(x)
    return where(x == 0.0, x, first + residual(x, first, first) / (first + first))
