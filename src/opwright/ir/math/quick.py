"""A GPU's special function unit, for formulas whose bounds have room for it. Other devices compute the same as usual.

A 16-bit map has about 30 instructions for each element before it is slower than memory, and a division takes ten.
"""

import math

from opwright.ir import Operand, Value, capabilities, f32, mad, maximum, native
from opwright.ir.math import exponential
from opwright.ir.math.exponential import LOG2_E
from opwright.ir.math.precise import split_constant


def _applies(x: Value) -> bool:
    return capabilities().quick_math and x.dtype is f32


def divide(a: Operand, b: Value) -> Value:
    """`a / b` to 2 ULP, for a divisor between 2^-126 and 2^126. That is all that Vulkan's division promises."""
    return a * native("quick_reciprocal", b) if _applies(b) else a / b


def exp_nonpositive(x: Value) -> Value:
    """`exponential.exp_nonpositive` to 3 ULP."""
    if not _applies(x):
        return exponential.exp_nonpositive(x)
    x = maximum(-120.0, x)  # finite, and far enough down to give 0
    high, low = split_constant(LOG2_E)
    exponent = x * high
    lost = mad(x, low, mad(x, high, -exponent))
    power = native("quick_exp2", exponent)
    return mad(power, lost * math.log(2), power)


def gaussian(x: Value) -> Value:
    """exp(-x^2 / 2), with an error that grows as x^2 does."""
    square = x * x
    return native("quick_exp2", square * (-0.5 * LOG2_E)) if _applies(x) else exponential.exp_nonpositive(square * -0.5)
