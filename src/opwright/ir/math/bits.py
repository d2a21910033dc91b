"""Functions of a float's sign, exponent and class. They use integer code, which no driver's assumptions can change."""

from math import inf
from typing import NamedTuple

from opwright.ir import DType, Operand, Value, bitcast, bits_of, cast, clamp, f32, i32, i64, u32, where
from opwright.ir.math.operands import real, real_and_integer, reals, stored_type


class Layout(NamedTuple):
    fraction_bits: int
    bias: int

    @property
    def infinity(self) -> int:
        return (2 * self.bias + 1) << self.fraction_bits


LAYOUTS = {
    "float16": Layout(10, 15),
    "bfloat16": Layout(7, 127),
    "float32": Layout(23, 127),
    "float64": Layout(52, 1023),
}


def _signed_type(dtype: DType) -> DType:
    return i32 if dtype is f32 else i64


def magnitude_bits(x: Value) -> Value:
    """The bits of `abs(x)`, as a signed integer."""
    return bitcast(x, _signed_type(x.dtype)) & _signed_type(x.dtype).max


def sign_bits(x: Value) -> Value:
    return bits_of(x) & (1 << (x.dtype.bits - 1))


def flip_sign(x: Value, by: Value) -> Value:
    """`x`, negated where the sign bit of `by` is set."""
    return bitcast(bits_of(x) ^ sign_bits(by), x.dtype)


def _signed(x: Operand) -> Operand:
    """A value with the sign of `x`. A half's is taken from its bits, since widening a NaN may lose it."""
    if isinstance(x, Value) and x.dtype.is_half:
        return bitcast(cast(sign_bits(x), u32) << 16, f32)
    return x


def signbit(x: Operand) -> Value:
    x = real(_signed(x))
    return bitcast(x, _signed_type(x.dtype)) < 0


def isnan(x: Operand) -> Value:
    x = real(x)
    return magnitude_bits(x) > LAYOUTS[x.dtype.name].infinity


def isinf(x: Operand) -> Value:
    x = real(x)
    return magnitude_bits(x) == LAYOUTS[x.dtype.name].infinity


def isfinite(x: Operand) -> Value:
    x = real(x)
    return magnitude_bits(x) < LAYOUTS[x.dtype.name].infinity


def isnormal(x: Operand) -> Value:
    """Whether `x` is finite and neither zero nor subnormal in its own type, which may be a half."""
    return isfinite(x) & (abs(real(x)) >= 2.0 ** (1 - LAYOUTS[stored_type(x).name].bias))


def is_ordinary(x: Value) -> Value:
    """Whether `x` is finite and not zero."""
    return isfinite(x) & (x != 0.0)


def fabs(x: Operand) -> Value:
    return abs(real(x))


def copysign(x: Operand, sign: Operand) -> Value:
    x, sign = reals(x, _signed(sign))
    return flip_sign(bitcast(magnitude_bits(x), x.dtype), sign)


def power_of_two(n: Value, dtype: DType = f32) -> Value:
    """2^n, which must be a normal number."""
    layout = LAYOUTS[dtype.name]
    return bitcast(cast(n + layout.bias, _signed_type(dtype)) << layout.fraction_bits, dtype)


def decompose(x: Value) -> tuple[Value, Value]:
    """m in [1, 2) and an int32 e with `abs(x)` = m 2^e, for finite `x` other than zero."""
    fraction_bits, bias = LAYOUTS[x.dtype.name]
    subnormal = magnitude_bits(x) < 1 << fraction_bits
    bits = magnitude_bits(where(subnormal, x * 2.0**fraction_bits, x))
    exponent = cast(bits >> fraction_bits, i32) - where(subnormal, bias + fraction_bits, bias)
    return bitcast((bits & ((1 << fraction_bits) - 1)) | (bias << fraction_bits), x.dtype), exponent


def frexp(x: Operand) -> tuple[Value, Value]:
    """m with 0.5 <= |m| < 1 and an int32 e such that x = m 2^e. Zero, infinity and NaN give themselves and 0."""
    x = real(x)
    mantissa, exponent = decompose(x)
    ordinary = is_ordinary(x)
    return where(ordinary, flip_sign(mantissa * 0.5, x), x), where(ordinary, exponent + 1, 0)


def ldexp(x: Operand, n: Operand) -> Value:
    """x 2^n, rounded once."""
    x, n = real_and_integer(x, n)
    mantissa, exponent = decompose(x)
    reach = 2 * LAYOUTS[x.dtype.name].bias - 2
    total = clamp(exponent + clamp(n, -4096, 4096), -reach, reach)
    half = total >> 1
    scaled = mantissa * power_of_two(half, x.dtype) * power_of_two(total - half, x.dtype)
    return where(is_ordinary(x), flip_sign(scaled, x), x)


def ilogb(x: Operand) -> Value:
    """floor(log2 |x|) as an int32: the lowest for zero, and the highest for infinity and NaN."""
    x = real(x)
    return where(x == 0.0, i32.min, where(isfinite(x), decompose(x)[1], i32.max))


def logb(x: Operand) -> Value:
    x = real(x)
    return where(x == 0.0, -inf, where(isfinite(x), cast(decompose(x)[1], x.dtype), abs(x)))


def nextafter(x: Operand, toward: Operand) -> Value:
    """The neighbour of `x` in the operands' own type, which may be a half."""
    dtype = stored_type(x, toward)
    x, toward = reals(x, toward)
    word = bits_of(cast(x, dtype))
    away = (x < toward) ^ signbit(x)
    back = word - 1
    stepped = where(x == 0.0, 1, where(away, word + 1, back))
    neighbour = copysign(bitcast(cast(stepped, word.dtype), dtype), where(x == 0.0, toward, x))
    return where(isnan(x), x, where(isnan(toward) | (x == toward), toward, neighbour))
