"""The layout of quantised weights on a device, which is the same scheme for every format.

A *code* is a weight's small integer. A *unit* is 32 consecutive weights of a row, which is what kernels load and
dequantise at once: a whole block of Q4_0, or an eighth of a K-quant's super-block. A *group* here is the 16 or 32
weights that share a scale, and *factors* are scales and minimums.

Stored blocks of 18, 34 or 210 bytes defeat wide loads, so a row is repacked into planes (a structure of arrays): the
low bits of its codes, their high bits, the blocks' f16 factors and the units' small factors. On a CPU as many rows as a
vector has lanes are interleaved item by item, so that each lane works on a row of its own and no sum crosses lanes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright import ir
from opwright.ir import Array, DType, Int, Value
from opwright.ir.types import UNSIGNED
from opwright.quant.formats import RUN, UNIT, Field, Format
from opwright.quant.readers import BYTE_ONES, Block

_WORDS = UNIT // 4
#: An E4M3 number whose fields are moved into an f16 is smaller by this, as the biases differ by 8. Its scale makes up.
_FP8_DIVISOR = 256.0


class Plane(NamedTuple):
    #: Bytes from the start of the row.
    start: int
    item: DType
    items: int


class Factors(NamedTuple):
    """An element of a group is `scale * (code - zero) - minimum`."""

    scale: Value
    minimum: Value | None


def _factor(field: Field, word: Value, at: int) -> Value:
    rest = 32 - field.bits
    return field.meaning((word << (rest - at)) >> rest if field.signed else (word >> at) & ((1 << field.bits) - 1))


@dataclass(frozen=True)
class Packing:
    format: Format
    columns: int
    #: Rows that are interleaved.
    interleave: int

    @property
    def units(self) -> int:
        return self.columns // UNIT

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """Bits of a code in each code plane, the lowest first. A plane has that many words to a unit."""
        return tuple(width for width in (8, 4, 2, 1) if self.format.bits & width)

    @cached_property
    def _small_bits(self) -> int:
        """The bits of a unit's scales and minimums. Its `raised` bits follow them."""
        form = self.format
        return UNIT // form.group * sum(field.bits for field in (form.scale, form.minimum) if field is not None)

    @property
    def _singles(self) -> int:
        """The float32 factors of a block. Each has a plane."""
        return self.format.singles * (UNIT // self.format.group)

    @cached_property
    def _layout(self) -> tuple[list[Plane], int]:
        form = self.format
        small = -(-(self._small_bits + (UNIT // RUN if form.raised else 0)) // 8)
        sizes = [(4, width * self.units) for width in self.widths]
        sizes += [] if form.d_at is None else [(2 if form.dmin_at is None else 4, self.columns // form.block)]
        sizes += [(small, self.units)] if small else []
        sizes += [(4, self.columns // form.block)] * self._singles
        planes = []
        end = 0
        for item, count in sizes:
            start = -(-end // item) * item
            planes.append(Plane(start, UNSIGNED[item], count))
            end = start + item * count
        alignment = 16 if self.interleave == 1 else 4
        return planes, -(-end // alignment) * alignment

    @property
    def planes(self) -> list[Plane]:
        return self._layout[0]

    @property
    def row_bytes(self) -> int:
        return self._layout[1]

    def padded_rows(self, rows: int) -> int:
        return -(-rows // self.interleave) * self.interleave

    def nbytes(self, rows: int) -> int:
        return self.padded_rows(rows) * self.row_bytes

    def codes(self, loaded: Sequence[Value]) -> list[Value]:
        """The eight words of a loaded unit, each with four unsigned codes."""
        parts: list[list[Value]] = []
        below = 0  # bits of a code in the earlier planes, which is also their words in a unit
        for width in self.widths:
            per_byte = 8 // width
            mask = ((1 << width) - 1) * BYTE_ONES
            moves = ((loaded[below + i // per_byte], width * (i % per_byte) - below) for i in range(_WORDS))
            parts.append([(word >> by if by >= 0 else word << -by) & (mask << below) for word, by in moves])
            below += width
        form = self.format
        words = [reduce(Value.__or__, words) for words in zip(*parts)]
        if form.raised:
            raised = (loaded[-1] & (1 << (self._small_bits + i * 4 // RUN)) != 0 for i in range(_WORDS))
            return [(word << 2) | ir.where(bit, BYTE_ONES, 0) for word, bit in zip(words, raised)]
        if form.table:
            return [word for pair in zip(words[::2], words[1::2]) for word in ir.lookup_pair(form.table, *pair)]
        return words

    def code(self, bits: Value, column: Value, small: Value) -> Value:
        """One element's code, given its bits and the last word of its unit."""
        form = self.format
        if form.raised:
            return (bits << 2) | ((small >> (self._small_bits + column % UNIT // RUN)) & 1)
        return ir.pick(form.table, bits) if form.table else bits

    def factors(self, loaded: Sequence[Value]) -> list[Factors]:
        """One for each group of a loaded unit. Only its last words are needed."""
        form = self.format
        if form.singles:
            singles = [ir.bitcast(word, ir.f32) for word in loaded[-self._singles :]]
            if form.is_fp8:
                return [Factors(singles[0] * _FP8_DIVISOR, None)]
            minimums = singles[1::2] if form.singles > 1 else [None] * len(singles)
            return list(map(Factors, singles[:: form.singles], minimums))
        f16_factors, *_ = loaded[len(self.widths) - len(self.planes) :]
        d, dmin = (
            ir.cast(ir.bitcast(ir.cast(bits, ir.u16), ir.f16), ir.f32) for bits in (f16_factors, f16_factors >> 16)
        )
        small = ir.cast(loaded[-1], ir.i32)
        found = []
        at = 0
        for _ in range(UNIT // form.group):
            scale = d
            minimum = None if form.dmin_at is None else dmin
            if form.scale is not None:
                scale = _factor(form.scale, small, at)
                at = at + form.scale.bits
                scale = scale if form.d_at is None else d * scale
            if form.minimum is not None:
                minimum = dmin * _factor(form.minimum, small, at)
                at = at + form.minimum.bits
            found.append(Factors(scale, minimum))
        return found

    def convert(self, data: NDArray[np.uint8], rows: int, other: "Packing") -> NDArray[np.uint8]:
        """The same rows as `other` lays them out, on the host."""
        if other == self or data.size == 0:
            return data
        old = data.reshape(-1, self.interleave * self.row_bytes)
        new = np.zeros((other.padded_rows(rows) // other.interleave, other.interleave * other.row_bytes), np.uint8)
        for start, item, count in self.planes:
            source, target = (
                sets[:, start * interleave : (start + count * item.itemsize) * interleave].view(item.storage)
                for sets, interleave in ((old, self.interleave), (new, other.interleave))
            )
            by_row = source.reshape(-1, count, self.interleave).transpose(0, 2, 1).reshape(-1, count)[:rows]
            by_row = np.pad(by_row, [(0, other.padded_rows(rows) - rows), (0, 0)])
            target[:] = by_row.reshape(-1, other.interleave, count).transpose(0, 2, 1).reshape(target.shape)
        return new.reshape(-1)


class PackedRow:
    """One row of packed weights, or a vector of rows."""

    def __init__(self, packing: Packing, array: Array, row: Value) -> None:
        self.packing = packing
        self.array = array
        self.row = row

    def _index(self, plane: Plane, item: Int) -> Value:
        interleave = self.packing.interleave
        size = plane.item.itemsize
        first = self.row // interleave * (self.packing.row_bytes * interleave // size) + self.row % interleave
        return first + (item + plane.start // size) * interleave

    def _read(self, plane: Plane, item: Int) -> Value:
        return ir.cast(self.array.view(plane.item)[self._index(plane, item)], ir.u32)

    def _unit_words(self, plane: Plane, width: int, unit: Int) -> list[Value]:
        if self.packing.interleave > 1:
            return [self._read(plane, unit * width + word) for word in range(width)]
        wide = self.array.view(ir.u32).load(self._index(plane, unit * width), width)
        return [ir.lane(wide, word) for word in range(width)]

    def _factor_words(self, unit: Int, block: Int | None) -> list[Value]:
        planes = self.packing.planes[len(self.packing.widths) :]
        block = unit // (self.packing.format.block // UNIT) if block is None else block
        items = (unit,) if self.packing.format.d_at is None else (block, unit)
        if self.packing.format.singles:
            return [self._read(plane, block) for plane in planes]
        return [self._read(plane, item) for plane, item in zip(planes, items)]

    def load(self, unit: Int, block: Int | None = None) -> list[Value]:
        """A unit's words, for `Packing.codes` and `Packing.factors`. Loading is separate, for prefetching.

        A loop over the units of a block passes `block`, so that what they share is read once.
        """
        planes = zip(self.packing.planes, self.packing.widths)
        codes = [word for plane, width in planes for word in self._unit_words(plane, width, unit)]
        return codes + self._factor_words(unit, block)

    def element(self, column: Value) -> Value:
        """The dequantised float32 at a column, or at a vector of them."""
        form = self.packing.format
        unit = column // UNIT
        word = column // 4 % _WORDS
        code = ir.cast(0, ir.u32)
        below = 0
        for plane, width in zip(self.packing.planes, self.packing.widths):
            per_byte = 8 // width
            stored = self._read(plane, unit * width + word // per_byte)
            code |= ((stored >> (8 * (column % 4) + width * (word % per_byte))) & ((1 << width) - 1)) << below
            below += width
        words = self._factor_words(unit, None)
        code = self.packing.code(code, column, words[-1])
        first, *rest = (dequantize(form, code, factors) for factors in self.packing.factors(words))
        return ir.where(column % UNIT < form.group, first, rest[0]) if rest else first

    def store(self, block: Block, unit: Value) -> None:
        """Repack one unit of a stored block. `unit` counts from the start of the row."""
        form = self.packing.format
        planes = iter(self.packing.planes)
        inner = unit % (form.block // UNIT)
        codes = [form.codes(block, inner, i) for i in range(_WORDS)]
        below = 0
        for width, plane in zip(self.packing.widths, planes):
            parts = [(word >> below) & (((1 << width) - 1) * BYTE_ONES) for word in codes]
            per_byte = 8 // width
            words = [
                _joined([(part, width) for part in parts[at : at + per_byte]]) for at in range(0, _WORDS, per_byte)
            ]
            self._write_words(plane, unit * width, words)
            below += width
        if form.d_at is not None:
            with ir.when(inner == 0):
                f16_factors = form.f16_factors(block)
                self._write(next(planes), unit // (form.block // UNIT), _joined([(half, 16) for half in f16_factors]))
        for number, plane in enumerate(planes if form.singles else ()):
            with ir.when(inner == 0):
                self._write(plane, unit // (form.block // UNIT), block.word(4 * number))
        groups = UNIT // form.group
        fields = [field for field in (form.scale, form.minimum) if field is not None]
        small = [
            (field.read(block, inner * groups + group) & ((1 << field.bits) - 1), field.bits)
            for group in range(groups)
            for field in fields
        ]
        if form.raised:
            small += [(form.raised(block, inner * (UNIT // RUN) + run), 1) for run in range(UNIT // RUN)]
        if small:
            self._write(next(planes), unit, _joined(small))

    def _write_words(self, plane: Plane, first: Value, words: Sequence[Value]) -> None:
        if self.packing.interleave == 1:
            self.array.view(ir.u32).store(self._index(plane, first), ir.pack(words))
            return
        for at, word in enumerate(words):
            self._write(plane, first + at, word)

    def _write(self, plane: Plane, item: Int, value: Value) -> None:
        self.array.view(plane.item)[self._index(plane, item)] = value


def _joined(fields: Sequence[tuple[Value, int]]) -> Value:
    """Pack bit fields into a word, the first lowest. Each comes with its width."""
    starts = accumulate((width for _, width in fields), initial=0)
    return reduce(Value.__or__, (ir.cast(field, ir.u32) << at for (field, _), at in zip(fields, starts)))


def fp8_value(word: Value, byte: int) -> Value:
    """One of a word's four FP8 codes, as what its `Factors.scale` multiplies. f16 has the same subnormals."""
    top = ir.cast(word << (24 - 8 * byte), ir.i32)
    return ir.cast(ir.bitcast(ir.cast((top >> 17) & 0xBF80, ir.u16), ir.f16), ir.f32)


def dequantize(form: Format, code: Value, factors: Factors) -> Value:
    """The float32 that an unsigned code stands for, rounded as ggml rounds it."""
    if form.is_fp8:
        return factors.scale * fp8_value(code, 0)
    value = factors.scale * ir.cast(ir.cast(code, ir.i32) - form.zero, ir.f32)
    return value if factors.minimum is None else value - factors.minimum
