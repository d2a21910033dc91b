"""Activation quantisation to int8 (much as ggml's Q8_1), and the integer dot product with quantised weights.

A unit of 32 activations becomes eight words of signed codes and a header of four floats. These are the scale, which is
the unit's largest magnitude over 127, and the sums of its first 16 codes, its last 16 and all 32. The sums let the dot
product apply the weights' zero point and minimum once for each group.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.kernels.core.sources import Source
from opwright.kernels.reduce.row import Chunk, Row, chunks
from opwright.quant.formats import UNIT
from opwright.quant.packing import Packing, fp8_value

#: Words that a unit takes.
UNIT_WORDS = 12
#: Activations that a GPU thread quantises at once. Four threads share a unit.
GPU_LANES = 8
#: Adding this rounds a float to an integer, which is then its low 16 bits. A GPU converts far more slowly than it adds.
_ROUNDER = 1.5 * 2**23
_TINY = 2.0**-120  # a smaller magnitude has no finite reciprocal scale, and counts as zero


class Unit(NamedTuple):
    words: Sequence[Value]
    scale: Value
    #: Of the first 16 codes, the last 16 and all 32.
    sums: Sequence[Value]


#: Gives the index of four words, from a unit's number and a part: 0 and 1 are its codes, and 2 is its header.
Layout = Callable[[Int, Int], Value]


def magnitude_bits(x: Value) -> Value:
    """The bits of `abs(x)` in float32, unsigned."""
    return ir.bits_of(ir.cast(x, ir.f32)) & 0x7FFFFFFF


def quantize_row(row: Row, source: Source, array: Array, layout: Layout, spare_warps: bool = False) -> None:
    """A CPU thread takes a whole unit at a time. On a GPU four threads share one, and reduce by shuffles.

    `spare_warps` says that each warp lies wholly inside the row or wholly past its end, so that the latter may skip.
    """
    for chunk, value in chunks(row, source):
        with ir.when(chunk.valid) if spare_warps else nullcontext():
            store = _store_unit if value.lanes == UNIT else _store_quarter_unit
            store(chunk, ir.cast(value, ir.f32), array, layout)


def _scales(value: Value) -> tuple[Value, Value]:
    """The scale of the unit of which this thread has a part, and its reciprocal."""
    # Compared as bits, a NaN or an infinity is the largest, and so reaches the result through the scale.
    own = ir.reduce_lanes(magnitude_bits(value), ir.maximum)
    (bits,) = ir.reduce_lane_group([own], lambda a, b: [ir.maximum(a[0], b[0])], UNIT // value.lanes)
    largest = ir.bitcast(bits, ir.f32)
    return largest * (1 / 127), ir.where(largest > _TINY, 127.0 / largest, 0.0)


def _store_unit(chunk: Chunk, value: Value, array: Array, layout: Layout) -> None:
    scale, reciprocal = _scales(value)
    codes = ir.cast(ir.rint(value * reciprocal), ir.i32)
    unit = ir.lane(chunk.at[-1], 0) // UNIT
    sums_of_16 = [ir.reduce_lanes(ir.shuffle(codes, range(at, at + 16)), Value.__add__) for at in (0, 16)]
    array.store(layout(unit, 0), ir.bitcast(ir.cast(codes, ir.i8), ir.u32))
    header = [scale, *(ir.cast(total, ir.f32) for total in (*sums_of_16, sums_of_16[0] + sums_of_16[1]))]
    array.store(layout(unit, 2), ir.bits_of(ir.pack(header)))


def _store_quarter_unit(chunk: Chunk, value: Value, array: Array, layout: Layout) -> None:
    scale, reciprocal = _scales(value)
    rounded = ir.bits_of(ir.mad(value, reciprocal, _ROUNDER))
    words = ir.bitcast(ir.cast(rounded, ir.u8), ir.u32)
    column = ir.lane(chunk.at[-1], 0)
    unit = column // UNIT
    member = column // GPU_LANES % 4
    own_sum = ir.cast(ir.reduce_lanes(rounded, Value.__add__), ir.i32) << 16 >> 16
    packed_sums = own_sum << (16 * (member // 2))  # both sums of 16 in one word, so one reduction serves
    (packed_sums,) = ir.sum_lane_group([packed_sums], 4)
    first = packed_sums << 16 >> 16
    second = (packed_sums - first) >> 16
    total = ir.cast(ir.where(member == 1, first, ir.where(member == 2, second, first + second)), ir.f32)
    with ir.when(chunk.valid):
        array.store(layout(unit, member // 2) + member % 2 * 2, words)
        array[layout(unit, 2) + member] = ir.bits_of(ir.where(member == 0, scale, total))


def load_unit(array: Array, layout: Layout, unit: Int) -> Unit:
    if ir.capabilities().is_cpu:  # one at a time, since each is broadcast straight from memory
        items = [array[layout(unit, at // 4) + at % 4] for at in range(UNIT_WORDS)]
    else:
        wide = [array.load(layout(unit, part), 4) for part in range(3)]
        items = [ir.lane(wide[at // 4], at % 4) for at in range(UNIT_WORDS)]
    scale, *sums = (ir.bitcast(item, ir.f32) for item in items[8:])
    return Unit(items[:8], scale, sums)


def dot_unit(total: Value, packing: Packing, loaded: Sequence[Value], unit: Unit) -> Value:
    """`total` plus the dot product of a unit of weights and one of activations, by `dp4a`, VNNI or the like."""
    form = packing.format
    codes = packing.codes(loaded)
    factors = packing.factors(loaded)
    if form.is_fp8:
        return ir.mad(_fp8_dot(codes, unit.words), factors[0].scale * unit.scale, total)
    zero = form.zero
    low = 0
    high = form.top
    if high > 127 and not ir.capabilities().unsigned_dot:
        codes = [word ^ 0x80808080 for word in codes]
        zero = zero - 128
        low = -128
        high = 127
    words = len(codes) // len(factors)
    for group, (scale, minimum) in enumerate(factors):
        span = slice(group * words, (group + 1) * words)
        activation_sum = unit.sums[group if factors[1:] else 2]
        product = ir.cast(ir.dot(0, codes[span], unit.words[span], low, high), ir.f32)
        if zero:
            product = ir.mad(activation_sum, float(-zero), product)  # exact: these are small multiples of 1/8
        if minimum is None:
            total = ir.mad(product, scale * unit.scale, total)
        else:
            total = ir.mad(ir.mad(-minimum, activation_sum, product * scale), unit.scale, total)
    return total


def _fp8_dot(codes: Sequence[Value], activations: Sequence[Value]) -> Value:
    """FP8 spans 18 bits, which no integer dot product takes. So these are FMAs, in a chain for each byte of a word."""
    sums = [ir.value_of(0.0)] * 4
    for weights, word in zip(codes, activations):
        for byte in range(4):
            activation = ir.cast(ir.cast(word << (24 - 8 * byte), ir.i32) >> 24, ir.f32)
            sums[byte] = ir.mad(fp8_value(weights, byte), activation, sums[byte])
    return (sums[0] + sums[1]) + (sums[2] + sums[3])
