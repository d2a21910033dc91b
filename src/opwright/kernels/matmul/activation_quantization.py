"""Activation quantisation to int8 (much as ggml's Q8_1), and the integer dot product with quantised weights.

A unit of 32 activations becomes eight words of signed codes and a header of four floats. These are the scale, which is
the unit's largest magnitude over 127, and the sums of its first 16 codes, its last 16 and all 32. The sums let the dot
product apply the weights' zero point and minimum once for each group.

Where products are summed in 16 bits (`ir/byte_pairs.py`), those sums can start from the zero point's share, which saves
a step for every unit and token. The header then holds these *starts* in place of the two sums of 16.

Arm's i8mm multiplies two tokens at once (`ir/i8mm.py`). Their units are then *paired*: two words of the first token's
codes and two of the second's take turns, and both headers follow.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value, byte_pairs
from opwright.kernels.core.sources import Source
from opwright.kernels.reduce.row import Chunk, Row, chunks
from opwright.quant.formats import UNIT, Format
from opwright.quant.packing import Factors, Packing, fp8_value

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


class Starts(NamedTuple):
    """The weights for which a header holds starts: their zero point, and the elements that share a scale."""

    zero: float
    group: int


def starts_for(capabilities: Capabilities, formats: Sequence[Format]) -> Starts | None:
    """The starts that serve one of the formats, if none of the others needs the sums that they replace."""
    if not capabilities.adds_byte_pairs:
        return None
    for form in formats:
        starts = Starts(form.zero, form.group)
        if _can_start(form) and all(other.group == UNIT or _takes(other, starts) for other in formats):
            return starts
    return None


def _can_start(form: Format) -> bool:
    fits = byte_pairs.words_that_fit(max(form.zero, form.top - form.zero)) >= form.group // 4
    has_minimum = form.dmin_at is not None or form.singles > 1
    return fits and form.zero > 0 and form.zero % 1 == 0 and not has_minimum


def _takes(form: Format, starts: Starts | None) -> bool:
    return starts == (form.zero, form.group) and _can_start(form)


def magnitude_bits(x: Value) -> Value:
    """The bits of `abs(x)` in float32, unsigned."""
    return ir.bits_of(ir.cast(x, ir.f32)) & 0x7FFFFFFF


def quantize_row(
    row: Row,
    source: Source,
    array: Array,
    layout: Layout,
    spare_warps: bool = False,
    starts: Starts | None = None,
    paired: bool = False,
) -> None:
    """A CPU thread takes a whole unit at a time. On a GPU four threads share one, and reduce by shuffles.

    `spare_warps` says that each warp lies wholly inside the row or wholly past its end, so that the latter may skip.
    """
    for chunk, value in chunks(row, source):
        with ir.when(chunk.valid) if spare_warps else nullcontext():
            if value.lanes == UNIT:
                _store_unit(chunk, ir.cast(value, ir.f32), array, layout, starts, paired)
            else:
                _store_quarter_unit(chunk, ir.cast(value, ir.f32), array, layout)


def _scales(value: Value) -> tuple[Value, Value]:
    """The scale of the unit of which this thread has a part, and its reciprocal."""
    # Compared as bits, a NaN or an infinity is the largest, and so reaches the result through the scale.
    own = ir.reduce_lanes(magnitude_bits(value), ir.maximum)
    (bits,) = ir.reduce_lane_group([own], lambda a, b: [ir.maximum(a[0], b[0])], UNIT // value.lanes)
    largest = ir.bitcast(bits, ir.f32)
    return largest * (1 / 127), ir.where(largest > _TINY, 127.0 / largest, 0.0)


def _store_unit(chunk: Chunk, value: Value, array: Array, layout: Layout, starts: Starts | None, paired: bool) -> None:
    scale, reciprocal = _scales(value)
    codes = ir.cast(ir.rint(value * reciprocal), ir.i32)
    unit = ir.lane(chunk.at[-1], 0) // UNIT
    first = layout(unit, 0)
    words = ir.bitcast(ir.cast(codes, ir.i8), ir.u32)
    if paired:
        for at in range(0, words.lanes, 2):
            array.store(first + 2 * at, ir.shuffle(words, (at, at + 1)))
    else:
        array.store(first, words)
    halves = _half_sums(codes)
    sums = [halves[0] + halves[1], halves[2] + halves[3]]
    header = [ir.bits_of(x) for x in (scale, *(ir.cast(total, ir.f32) for total in (*sums, sums[0] + sums[1])))]
    if starts:
        pairs = [(halves[0] + halves[2], halves[1] + halves[3])] if starts.group == UNIT else [halves[:2], halves[2:]]
        for at, (low, high) in enumerate(pairs):
            header[1 + at] = ir.cast((low * -int(starts.zero) & 0xFFFF) | (high * -int(starts.zero) << 16), ir.u32)
    array.store(layout(unit, 2), ir.pack(header))


def _half_sums(codes: Value) -> list[Value]:
    """For the first 16 codes and then the last: the sum of those in the low halves of words, and in the high halves."""
    folded = ir.shuffle(codes, [*range(8), *range(16, 24)]) + ir.shuffle(codes, [*range(8, 16), *range(24, 32)])
    folded = ir.shuffle(folded, [*range(4), *range(8, 12)]) + ir.shuffle(folded, [*range(4, 8), *range(12, 16)])
    folded = ir.shuffle(folded, range(0, 8, 2)) + ir.shuffle(folded, range(1, 8, 2))
    return [ir.lane(folded, at) for at in range(4)]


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
    has = ir.capabilities()
    if has.is_cpu and not has.multiplies_by_lane:  # one at a time, since each is broadcast straight from memory
        items = [array[layout(unit, at // 4) + at % 4] for at in range(UNIT_WORDS)]
    else:
        wide = [array.load(layout(unit, part), 4) for part in range(3)]
        items = [ir.lane(wide[at // 4], at % 4) for at in range(UNIT_WORDS)]
    return _unit(items)


def load_pair(array: Array, layout: Layout, unit: Int) -> list[Unit]:
    """The paired units of two tokens, given the layout of the first."""
    vectors = [array.load(layout(unit, 0) + at, 4) for at in range(0, 2 * UNIT_WORDS, 4)]
    units = []
    for token, header in enumerate(vectors[4:]):
        codes = [ir.lane(vector, 2 * token + at) for vector in vectors[:4] for at in range(2)]
        units.append(_unit([*codes, *(ir.lane(header, at) for at in range(4))]))
    return units


def _unit(items: Sequence[Value]) -> Unit:
    scale, *sums = (ir.bitcast(item, ir.f32) for item in items[8:])
    return Unit(items[:8], scale, sums)


def dot_unit(total: Value, packing: Packing, loaded: Sequence[Value], unit: Unit) -> Value:
    """`total` plus the dot product of a unit of weights and one of activations, by `dp4a`, VNNI or the like."""
    return dot_units([total], packing, loaded, [unit])[0]


def dot_units(
    totals: Sequence[Value],
    packing: Packing,
    loaded: Sequence[Value],
    units: Sequence[Unit],
    starts: Starts | None = None,
) -> list[Value]:
    """`dot_unit` of the same weights with the activations of several tokens, whose headers have these `starts`."""
    form = packing.format
    codes = packing.codes(loaded)
    factors = packing.factors(loaded)
    if form.is_fp8:
        return [ir.mad(_fp8_dot(codes, x.words), factors[0].scale * x.scale, total) for x, total in zip(units, totals)]
    zero, low, high = form.zero, 0, form.top
    has = ir.capabilities()
    if high > 127 and (has.adds_byte_pairs or not has.unsigned_dot):
        codes = [word ^ 0x80808080 for word in codes]
        zero, low, high = zero - 128, -128, 127
    words = len(codes) // len(factors)
    for group, each in enumerate(factors):
        span = slice(group * words, (group + 1) * words)
        rows = [unit.words[span] for unit in units]
        if _takes(form, starts):
            products = byte_pairs.narrow_dots([ir.bits_of(unit.sums[group]) for unit in units], codes[span], rows)
            zero = 0
        else:
            products = ir.dots(codes[span], rows, low, high)
        totals = [
            _add_group(total, product, zero, each, unit.scale, unit.sums[group if factors[1:] else 2])
            for total, product, unit in zip(totals, products, units)
        ]
    return list(totals)


def _add_group(total: Value, product: Value, zero: float, factors: Factors, scale: Value, code_sum: Value) -> Value:
    """`product` is that of a group's codes. `scale` and `code_sum` are of its activations."""
    product = ir.cast(product, ir.f32)
    if zero:
        product = ir.mad(code_sum, float(-zero), product)  # exact: these are small multiples of 1/8
    if factors.minimum is None:
        return ir.mad(product, factors.scale * scale, total)
    return ir.mad(ir.mad(-factors.minimum, code_sum, product * factors.scale), scale, total)


def _fp8_dot(codes: Sequence[Value], activations: Sequence[Value]) -> Value:
    """FP8 spans 18 bits, which no integer dot product takes. So these are FMAs, in a chain for each byte of a word."""
    sums = [ir.value_of(0.0)] * 4
    for weights, word in zip(codes, activations):
        for byte in range(4):
            activation = ir.cast(ir.cast(word << (24 - 8 * byte), ir.i32) >> 24, ir.f32)
            sums[byte] = ir.mad(fp8_value(weights, byte), activation, sums[byte])
    return (sums[0] + sums[1]) + (sums[2] + sums[3])
