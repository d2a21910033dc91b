"""The fused multiply-add and the remainders, which need more bits than a float32 has and so use integers."""

from functools import reduce
from math import nan

from opwright import ir
from opwright.ir import Operand, Value, bitcast, cast, f32, f64, i32, maximum, minimum, native, u32, u64, where
from opwright.ir.arithmetic import emit
from opwright.ir.math.bits import decompose, flip_sign, is_ordinary, isfinite, isnan, ldexp, signbit
from opwright.ir.math.operands import binary, reals, stored_type

#: Bits of quotient that one 64-bit division by a 25-bit number can give.
_DIGIT_BITS = 39


def _unpack(x: Value) -> tuple[Value, Value]:
    """A uint64 m of 24 bits and an int32 e with `abs(x)` = m 2^(e - 23)."""
    mantissa, exponent = decompose(x)
    return cast((bitcast(mantissa, u32) & 0x7FFFFF) | 0x800000, u64), exponent


def _shift_to_odd(word: Value, count: Value) -> Value:
    """`word >> count`, made odd if any bit is lost, so that a later rounding still comes out right."""
    count = ir.clamp(count, 0, 63)
    kept = word >> count
    return kept | cast((kept << count) != word, u64)


def _pack(word: Value, exponent: Value, to_odd: bool) -> Value:
    """The float32 for `word` 2^(exponent - 63): the nearest, or the neighbour that is odd."""
    for count in (32, 16, 8, 4, 2, 1):
        short = (word >> (64 - count)) == 0
        word, exponent = where(short, word << count, word), where(short, exponent - count, exponent)
    dropped = 40 + maximum(-126 - exponent, 0)
    if to_odd:
        mantissa = cast(_shift_to_odd(word, dropped), i32)
    else:
        guarded = cast(_shift_to_odd(word, dropped - 2), i32)
        mantissa = (guarded + 1 + ((guarded >> 2) & 1)) >> 2
    bits = where(exponent > 127, 0x7F800000, ((ir.clamp(exponent, -126, 127) + 126) << 23) + mantissa)
    return bitcast(bits, f32)


def _emulated_fma(a: Value, b: Value, c: Value, to_odd: bool) -> Value:
    (ma, ea), (mb, eb), (mc, ec) = map(_unpack, (a, b, c))
    mc, ec = where(c == 0.0, 0, mc), where(c == 0.0, -1000, ec)
    exponent = maximum(ea + eb, ec)
    product, addend = _shift_to_odd((ma * mb) << 14, exponent - ea - eb), _shift_to_odd(mc << 37, exponent - ec)
    difference = where(product < addend, addend - product, product - addend)
    total = where(signbit(a) ^ signbit(b) ^ signbit(c), difference, product + addend)
    result = flip_sign(_pack(total, exponent + 3, to_odd), where(product < addend, c, flip_sign(a, b)))
    result = where(isfinite(c), bitcast(where(total == 0, 0, bitcast(result, u32)), f32), c)
    return where(is_ordinary(a) & is_ordinary(b), result, a * b + c)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once. For halves, that one rounding is the caller's cast of the result."""
    halves = stored_type(a, b, c).is_half
    a, b, c = reals(a, b, c)
    if a.dtype is f64 or (ir.capabilities().native_fma and not halves):
        return emit("fma", a.dtype, (a, b, c))
    return _emulated_fma(a, b, c, halves)


def _long_division(x: Value, y: Value, to_nearest: bool) -> tuple[Value, Value]:
    """The remainder of `x` by `y`, and the low bits of the quotient's magnitude, which is truncated or rounded."""
    (mx, ex), (my, ey) = _unpack(x), _unpack(y)
    divisor = maximum(my << 1, 1)  # in units of 2^(ey - 24), so that a quotient from 1/2 up can be rounded
    gap = where(is_ordinary(x) & is_ordinary(y), ex - ey + 1, -1)
    partial = ir.Variable(mx)
    digits = ir.Variable(0, x.lanes)
    left = ir.Variable(maximum(gap, 0))
    widest = reduce(maximum, (ir.lane(gap, at) for at in range(x.lanes)))
    for _ in ir.loop(0, widest, _DIGIT_BITS):
        count = minimum(left.value, _DIGIT_BITS)
        dividend = partial.value << count
        digit = dividend // divisor
        partial.value, left.value = dividend - digit * divisor, left.value - count
        digits.value = (digits.value << minimum(count, 31)) + cast(digit & 127, i32)
    rest = cast(partial.value, i32)
    whole = digits.value
    size = cast(divisor, i32)
    if to_nearest:
        up = 2 * rest + (whole & 1) > size
        rest = where(up, rest - size, rest)
        whole = whole + cast(up, i32)
    result = where(gap < 0, x, flip_sign(ldexp(cast(rest, f32), ey - 24), x))
    return where(isfinite(x) & ~isnan(y) & (y != 0.0), result, nan), where(gap < 0, 0, whole)


@binary
def fmod(x: Value, y: Value) -> Value:
    """`x - y trunc(x / y)`, exactly."""
    return _long_division(x, y, False)[0]


def remquo(x: Operand, y: Operand) -> tuple[Value, Value]:
    """`remainder(x, y)`, and an int32 with the sign and the seven low bits of the rounded quotient."""
    x, y = reals(x, y)
    if x.dtype is f64:
        result, part = native("remainder", x, y), native("fmod", abs(x), abs(y) * 128.0)
        digits = where(isnan(result), 0, cast(ir.rint(part / abs(y) - flip_sign(result, x) / abs(y)), i32))
    else:
        result, digits = _long_division(x, y, True)
    return result, where(signbit(x) ^ signbit(y), -(digits & 127), digits & 127)


def remainder(x: Operand, y: Operand) -> Value:
    """`x - y rint(x / y)`, exactly."""
    return remquo(x, y)[0]
