"""Turns float32 values into one stored block. The formats with a single scale are rounded exactly as ggml does.

Those also take several blocks at once, with their elements interleaved, so that nothing is reduced across a register.
"""

from collections.abc import Callable
from math import inf

from opwright import ir
from opwright.ir import Int, Value, math
from opwright.ir.math.bits import magnitude_bits
from opwright.quant.formats import UNIT

#: Gives the block's float32 elements at a vector of positions.
Read = Callable[[Value], Value]
#: Stores a vector of bytes, or an f16, at an even offset in the block.
Write = Callable[[Int, Value], None]
#: Adding this and truncating rounds ties away from zero. With exactly 0.5, the float just below 0.5 would give 1.
_UNDER_HALF = 0.5 - 2.0**-25


def inverse(scale: Value) -> Value:
    """1 / scale, or 0 for a scale so small that it is stored as 0."""
    usable = abs(scale) >= 2.0**-126
    return ir.where(usable, 1.0 / ir.where(usable, scale, 1.0), 0.0)


def limited(x: Value, low: float, high: float) -> Value:
    """As `clamp`, but a NaN becomes `low`, so that the result always converts to an integer."""
    return ir.minimum(ir.maximum(x, low), high)


def _over_block(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for _ in range(UNIT.bit_length() - 1):
        x = combine(*_halves(x))
    return x


def _halves(x: Value) -> list[Value]:
    return [ir.shuffle(x, range(at, at + x.lanes // 2)) for at in (0, x.lanes // 2)]


def _repeated(of_block: Value, times: int = UNIT) -> Value:
    return ir.splat(of_block, times) if of_block.lanes == 1 else ir.concatenate([of_block] * times)


def _places(x: Value, count: int = UNIT) -> Value:
    """The position of each lane within its block."""
    return ir.ramp(0, x.lanes) // (x.lanes // count)


def _largest_magnitude(x: Value) -> Value:
    # Compared as bits a NaN is the largest, so it reaches its block's scale.
    return _over_block(magnitude_bits(x), ir.maximum)


def extreme(x: Value) -> Value:
    """The first of the elements of largest magnitude."""
    largest = _largest_magnitude(x)
    signs = ir.cast(ir.bits_of(x) >> 31, ir.i32)
    places = ir.where(magnitude_bits(x) == _repeated(largest), 2 * _places(x) + signs, 2 * UNIT)
    return ir.bitcast(largest | (_over_block(places, ir.minimum) << 31), ir.f32)


def _centred(read: Read, write: Write, zero: int) -> Value:
    """Store the scale that gives the extreme element code 0, and return the codes."""
    x = read(ir.ramp(0, UNIT))
    scale = extreme(x) * (-1 / zero)
    write(0, ir.cast(scale, ir.f16))
    return ir.cast(limited(x * _repeated(inverse(scale)) + (zero + 0.5), 0, 2 * zero - 1), ir.i32)


def split_nibbles(codes: Value) -> Value:
    first, second = _halves(codes)
    return (first & 0xF) | (second << 4)


def _offset(read: Read, write: Write, top: int) -> Value:
    """Store the scale and the lowest element, which gets code 0, and return the codes."""
    x = read(ir.ramp(0, UNIT))
    low, high = _over_block(x, ir.minimum), _over_block(x, ir.maximum)
    largest = ir.bitcast(_largest_magnitude(x), ir.f32)
    scale = ir.where(largest < inf, high - low, largest) / float(top)
    write(0, ir.cast(scale, ir.f16))
    write(2, ir.cast(low, ir.f16))
    return ir.cast(limited((x - _repeated(low)) * _repeated(inverse(scale)) + 0.5, 0, top), ir.i32)


def _write_five_bits(write: Write, at: int, codes: Value) -> None:
    fifth_bits = _repeated(_over_block((codes >> 4) << _places(codes), Value.__or__), 4)
    write(at, fifth_bits >> (8 * _places(fifth_bits, 4)))
    write(at + 4, split_nibbles(codes))


def q4_0(read: Read, write: Write) -> None:
    write(2, split_nibbles(_centred(read, write, 8)))


def q4_1(read: Read, write: Write) -> None:
    write(4, split_nibbles(_offset(read, write, 15)))


def q5_0(read: Read, write: Write) -> None:
    _write_five_bits(write, 2, _centred(read, write, 16))


def q5_1(read: Read, write: Write) -> None:
    _write_five_bits(write, 4, _offset(read, write, 31))


def q8_0(read: Read, write: Write) -> None:
    x = read(ir.ramp(0, UNIT))
    scale = ir.bitcast(_largest_magnitude(x), ir.f32) / 127.0
    write(0, ir.cast(scale, ir.f16))
    scaled = x * _repeated(inverse(scale))
    write(2, ir.cast(limited(scaled + math.copysign(_UNDER_HALF, scaled), -127, 127), ir.i32))
