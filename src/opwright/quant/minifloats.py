"""Floats of 8, 6 and 4 bits (OCP's FP8 and microscaling formats), and their conversion in integer arithmetic.

A code is the low bits of a byte: the sign, then the exponent, then the mantissa.
"""

from math import inf, nan
from typing import Literal, NamedTuple

from opwright import ir
from opwright.ir import DType, Value
from opwright.ir.math.bits import LAYOUTS


class Minifloat(NamedTuple):
    exponent: int
    mantissa: int
    bias: int
    #: Which codes are not finite. "ieee": the top exponent. "fn": all ones, NaN. "fnuz": negative zero, NaN.
    specials: Literal["ieee", "fn", "fnuz", "none"]

    @property
    def sign(self) -> int:
        return 1 << (self.exponent + self.mantissa)

    @property
    def largest(self) -> int:
        """The code of the largest finite number."""
        return self.sign - 1 - {"ieee": 1 << self.mantissa, "fn": 1}.get(self.specials, 0)


#: A power of two, with no sign and no zero.
E8M0 = Minifloat(8, 0, 127, "fn")
MINIFLOATS = {
    "float8_e4m3fn": Minifloat(4, 3, 7, "fn"),
    "float8_e4m3fnuz": Minifloat(4, 3, 8, "fnuz"),
    "float8_e5m2": Minifloat(5, 2, 15, "ieee"),
    "float8_e5m2fnuz": Minifloat(5, 2, 16, "fnuz"),
    "float8_e8m0fnu": E8M0,
    "float6_e2m3fn": Minifloat(2, 3, 1, "none"),
    "float6_e3m2fn": Minifloat(3, 2, 3, "none"),
    "float4_e2m1fn": Minifloat(2, 1, 1, "none"),
}


def decode(code: Value, form: Minifloat) -> Value:
    """The float32 that a code stands for. Bits above the code's are ignored."""
    code = ir.cast(code, ir.i32)
    if form == E8M0:
        return ir.bitcast(ir.where(code == 0, 1 << 22, ir.where(code == 0xFF, 0x7FC00000, code << 23)), ir.f32)
    size = code & (form.sign - 1)
    normal = ir.bitcast((size << (23 - form.mantissa)) + ((127 - form.bias) << 23), ir.f32)
    value = ir.where(size >> form.mantissa == 0, ir.cast(size, ir.f32) * 2.0 ** (1 - form.bias - form.mantissa), normal)
    if form.specials == "ieee":
        value = ir.where(size > form.largest, ir.where(size == form.largest + 1, inf, nan), value)
    elif form.specials != "none":
        value = ir.where(code == form.sign if form.specials == "fnuz" else size > form.largest, nan, value)
    return ir.bitcast(ir.bitcast(value, ir.i32) | ir.where(code & form.sign != 0, ir.i32.min, 0), ir.f32)


class _Fields(NamedTuple):
    """A float32 or float64 as a signed integer without its sign bit."""

    size: Value
    negative: Value
    is_nan: Value
    fraction_bits: int
    bias: int


def _fields(x: Value) -> _Fields:
    x = x if x.dtype is ir.f64 else ir.cast(x, ir.f32)
    integer: DType = ir.i64 if x.dtype is ir.f64 else ir.i32
    fraction_bits = LAYOUTS[x.dtype.name].fraction_bits
    bias = integer.max >> (fraction_bits + 1)
    bits = ir.bitcast(x, integer)
    size = bits & integer.max
    return _Fields(size, bits < 0, size > (2 * bias + 1) << fraction_bits, fraction_bits, bias)


def encode(x: Value, form: Minifloat, saturate: bool) -> Value:
    """The nearest code, with ties to even. A format without NaN always saturates, and has 0 for NaN."""
    size, negative, is_nan, fraction_bits, bias = _fields(x)
    exponent = (size >> fraction_bits) - (bias - form.bias + 1)  # 0 for the least normal one
    significand = (size & ((1 << fraction_bits) - 1)) | 1 << fraction_bits
    dropped = fraction_bits - form.mantissa + ir.clamp(-exponent, 0, form.mantissa + 2)
    under_half = (ir.cast(1, size.dtype) << (dropped - 1)) - 1
    rounded = (significand + under_half + ((significand >> dropped) & 1)) >> dropped
    code = ir.cast(rounded + (ir.maximum(exponent, 0) << form.mantissa), ir.i32)
    # The code after the largest is an infinity, or else NaN.
    code = ir.minimum(code, form.largest + int(not saturate and form.specials != "none"))
    signed = code | ir.where(negative & (code != 0 if form.specials == "fnuz" else True), form.sign, 0)
    nans = {"none": 0, "fnuz": form.sign}.get(form.specials, signed | (form.sign - 1))
    return ir.where(is_nan, nans, signed)


def encode_power(x: Value, saturate: bool, rounding: str) -> Value:
    """The E8M0 code of the magnitude, rounded "up", "down" or to the "nearest" power of two, with ties up."""
    size, _, is_nan, fraction_bits, bias = _fields(x)
    unit = 1 << fraction_bits
    if bias == E8M0.bias:  # the least power is a subnormal of float32
        size = ir.where(size < unit, 2 * ir.minimum(size, unit) - unit, size)
    size -= (bias - E8M0.bias) * unit
    carry = (size & (unit - 1)) + {"up": unit - 1, "nearest": unit // 2, "down": 0}[rounding]
    code = ir.cast((size >> fraction_bits) + (carry >> fraction_bits), ir.i32)
    outside = (size < 0) | (code > E8M0.largest)
    return ir.where(is_nan | (outside & (not saturate)), 0xFF, ir.clamp(code, 0, E8M0.largest))
