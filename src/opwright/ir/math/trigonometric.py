"""Sine, cosine and tangent. Each takes whole quarter turns from the angle, and leaves about pi/4 at most."""

import math
from itertools import pairwise
from math import inf

from opwright import ir
from opwright.ir import Operand, Value, bitcast, bits_of, cast, f32, f64, i32, i64, mad, native, u32, u64, where
from opwright.ir.arithmetic import emit
from opwright.ir.math.bits import flip_sign
from opwright.ir.math.coefficients import COS, SIN
from opwright.ir.math.exponential import nearest
from opwright.ir.math.operands import real, unary
from opwright.ir.math.precise import exact_product, odd_series, polynomial, quotient, split_constant, times_constant

#: floor(2^224 * 2 / pi)
TWO_OVER_PI = 0xA2F9836E_4E441529_FC2757D1_F534DDC0_DB629599_3C439041_FE5163AB


def _half_pi_in_parts(*places: int) -> list[float]:
    """Numbers that add up to pi/2. Each but the last ends at one of these binary places."""
    one = 1 << 192
    rest = (one << 224) // TWO_OVER_PI
    parts = []
    for unit in (one >> place for place in places):
        parts.append((rest + unit // 2) // unit * unit)
        rest -= parts[-1]
    return [part / one for part in (*parts, rest)]


_FUSED_PARTS = _half_pi_in_parts(23, 48)
_FUSED_REACH = 2.0**17
#: These have 12 bits each, so that their products with up to 2^12 quarter turns are exact.
_SHORT_PARTS = _half_pi_in_parts(11, 24, 37)
_SHORT_REACH = 6400.0


def _reduce(angle: Value) -> tuple[Value, Value]:
    """What is left of an angle >= 0, and a word whose two low bits count the quarter turns taken."""
    fused = ir.capabilities().native_fma
    k, turns = nearest(angle, 2 / math.pi, 0)
    left = angle
    for part in _FUSED_PARTS if fused else _SHORT_PARTS:
        left = emit("fma" if fused else "mad", f32, (k, -part, left))
    huge = angle > (_FUSED_REACH if fused else _SHORT_REACH)
    rest = ir.Variable(left)
    count = ir.Variable(turns)
    with ir.when(ir.any_lane(huge)):
        huge_left, huge_turns = _reduce_huge(angle)
        rest.value = where(huge, where(angle < inf, huge_left, math.nan), left)
        count.value = where(huge, huge_turns, turns)
    return rest.value, count.value


def _reduce_huge(angle: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method: of 2/pi, only the 96 bits that matter at this exponent are multiplied."""
    bits = bitcast(angle, i32)
    start = ir.clamp(bits >> 23, 120, 254) - 120
    table = ir.table(u32, [(TWO_OVER_PI >> (224 - 32 * at)) & 0xFFFFFFFF for at in range(8)])
    words = [table[(start >> 5) + at] for at in range(4)]
    shift = start & 31
    window = [cast((high << shift) | ((low >> 1) >> (31 - shift)), u64) for high, low in pairwise(words)]
    mantissa = cast((bits & 0x7FFFFF) | 0x800000, u64)
    product = ((mantissa * window[0]) << 32) + mantissa * window[1] + ((mantissa * window[2]) >> 32)
    fraction = bitcast(product << 2, i64) >> 2  # of a quarter turn, times 2^62
    leading = cast(fraction, f32)
    trailing = cast(fraction - cast(leading, i64), f32)
    high, low = split_constant(math.pi / 2)
    left, error = exact_product(leading, high)
    return (left + mad(trailing, high, mad(leading, low, error))) * 2.0**-62, cast((product + (1 << 61)) >> 62, u32)


def _sine(left: Value, turns: Value) -> Value:
    """sin(left + turns pi/2)."""
    if left.dtype is f64:
        value = where((turns & 1) == 0, native("sin", left), native("cos", left))
        return where((turns & 2) == 0, value, -value)
    value = where((turns & 1) == 0, odd_series(left, SIN), polynomial(left * left, (1.0, *COS)))
    return bitcast(bits_of(value) ^ ((turns & 2) << 30), f32)


def sincos(x: Operand) -> tuple[Value, Value]:
    """The sine and the cosine, for little more than the cost of one."""
    x = real(x)
    if x.dtype is f64:
        return native("sin", x), native("cos", x)
    left, turns = _reduce(abs(x))
    return flip_sign(_sine(left, turns), x), _sine(left, turns + 1)


def sin(x: Operand) -> Value:
    return sincos(x)[0]


def cos(x: Operand) -> Value:
    return sincos(x)[1]


@unary
def tan(x: Value) -> Value:
    return where(abs(x) < 2.0**-13, x, quotient(*sincos(x)))


def _sincospi(x: Value) -> tuple[Value, Value]:
    even_from = 2.0 ** (53 if x.dtype is f64 else 24)
    angle = where(abs(x) < even_from, abs(x), where(abs(x) < inf, cast(0.0, x.dtype), math.nan))
    k = ir.rint(angle * 2.0)
    left = mad(k, -0.5, angle)
    turns = cast(cast(k, i64 if x.dtype is f64 else i32), u32)
    left = left * math.pi if x.dtype is f64 else times_constant(left, math.pi)
    sine, cosine = (_without_negative_zero(_sine(left, count)) for count in (turns, turns + 1))
    return flip_sign(sine, x), cosine


def _without_negative_zero(x: Value) -> Value:
    return bitcast(where((bits_of(x) << 1) == 0, 0, bits_of(x)), x.dtype)


def sinpi(x: Operand) -> Value:
    """sin(pi x). At an integer it is zero with the sign of `x`."""
    return _sincospi(real(x))[0]


def cospi(x: Operand) -> Value:
    """cos(pi x). Half way between integers it is +0."""
    return _sincospi(real(x))[1]


def tanpi(x: Operand) -> Value:
    """tan(pi x). Its zeros and infinities have the signs of `sinpi(x) / cospi(x)`."""
    sine, cosine = _sincospi(real(x))
    if sine.dtype is f64:
        return sine / cosine
    result = where(cosine == 0.0, flip_sign(ir.value_of(inf), sine), quotient(sine, cosine))
    return where(abs(sine) < 2.0**-13, flip_sign(sine, cosine), result)
