"""How the operands of a product reach shared memory as f16, a stage of the depth at a time, and how its sums leave."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import gcd
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.kernels.core.sources import At, Quantized, Source
from opwright.kernels.matmul.operands import Matrix
from opwright.quant.formats import UNIT
from opwright.quant.packing import Packing

#: Halves that a thread moves at once.
RUN = 8

#: Takes sums from a group's tile, each with its row and first column there.
Put = Callable[[Sequence[tuple[Value, Value, Value]]], None]


def chain(depth: Int) -> Value:
    """How much of a dense product's depth the matrix units may sum at a time.

    They round towards zero, so a sum of one sign drifts with its length, while its bound grows with the square root.
    """
    return reduce(Value.__mul__, (ir.where(ir.value_of(depth) >= 1024 << step, 2, 1) for step in (0, 2, 4))) * 128


def half_scale(largest_bits: Value) -> tuple[Value, Value]:
    """The power of two that brings a largest magnitude near the top of f16's range, and its reciprocal."""
    exponent = ir.clamp(largest_bits >> 23, 15, 254) - 14
    return ir.bitcast((254 - exponent) << 23, ir.f32), ir.bitcast(exponent << 23, ir.f32)


class Move(NamedTuple):
    """A thread's share of filling a stage: it loads some words, and stores runs of halves that it makes of them.

    The methods take the stage's first depth, which may lie past the end.
    """

    source: Source
    at: At
    #: Its row in the tile is `row + below`. A thread's moves differ in `below` alone.
    row: Value
    below: int
    #: Its first depth in the stage.
    first: Value
    #: Whether the depth is a whole number of stages.
    whole: bool

    @property
    def runs(self) -> int:
        return UNIT // RUN if isinstance(self.source, Quantized) else 1

    def inside(self, start: Value) -> Value:
        return start + self.first < ir.value_of(self.source.shape[-1])

    def plain(self, start: Value) -> Value:
        along = ir.assume(ir.minimum(start + self.first, self.source.shape[-1] - RUN), 0)
        return ir.splat(self.source[(*self.at, ir.ramp(along, RUN))], RUN)

    def load(self, start: Value) -> list[Value]:
        if not isinstance(source := self.source, Quantized):
            return [ir.bitcast(self.plain(start), ir.u32)]
        # Past the end this repeats the last unit, which meets zeros in the other operand.
        return source.row(source.number(self.at)).load(
            ir.minimum((start + self.first) // UNIT, source.packing.units - 1)
        )

    def halves(self, words: Sequence[Value], run: int, start: Value) -> Value:
        if isinstance(self.source, Quantized):
            return decoded(self.source.packing, words, run * RUN)
        return words[0] if self.whole else ir.where(self.inside(start), words[0], 0)


def moves(matrix: Matrix, first: Value, count: int, depth: int) -> list[Move]:
    """This thread's, for so many rows from the first. If there are too few to go round, some are done twice."""
    length = UNIT if isinstance(matrix.source, Quantized) else RUN
    each = depth // length
    whole = ir.value_of(matrix.source.shape[-1]).multiple % depth == 0
    together = gcd(count, ir.group_size() // each)
    number = ir.thread_id() % (together * each)
    row, column = number // each, number % each
    if length == UNIT and each > 2:  # eight threads store at once: two units of four rows lie in different banks
        row, column = number // (4 * each) * 4 + number // 2 % 4, number // 8 % (each // 2) * 2 + number % 2
    return [
        Move(matrix.source, matrix.at(first + row + below), row, below, column * length, whole)
        for below in range(0, count, together)
    ]


def decoded(packing: Packing, loaded: Sequence[Value], first: int) -> Value:
    """A run of a unit as f16. A code is placed in the mantissa of a float, which is quicker than converting it."""
    form = packing.format
    scale, minimum = packing.factors(loaded)[first // form.group]
    place, base = (16, 128.0) if form.top < 128 else (8, 32768.0)
    offset = scale * -(base + form.zero) - (0.0 if minimum is None else minimum)
    values = []
    for word in packing.codes(loaded)[first // 4 : (first + RUN) // 4]:
        for shift in range(-place, 32 - place, 8):
            code = (word >> shift if shift >= 0 else word << -shift) & (0xFF << place)
            values.append(ir.mad(ir.bitcast(code | ir.bits_of(ir.value_of(base)), ir.f32), scale, offset))
    return ir.bitcast(ir.cast(ir.pack(values), ir.f16), ir.u32)


def drain(memory: Array, shape: tuple[int, int, int], stride: int, lanes: int, most: int, put: Put) -> None:
    """Add up and pass on sums that lie in shared memory as [part][row][column], up to `most` runs at a time."""
    parts, rows, each = *shape[:2], shape[2] // lanes
    rounds = rows * each // ir.group_size()
    batch = max(count for count in range(1, most + 1) if rounds % count == 0)

    def item(number: Value) -> tuple[Value, Value, Value]:
        row = number // each
        column = number % each * lanes
        loaded = (memory.load((part * rows + row) * stride + column, lanes) for part in range(parts))
        return row, column, reduce(Value.__add__, (ir.bitcast(words, ir.f32) for words in loaded))

    for start in ir.loop(0, rounds, batch):
        put([item((start + at) * ir.group_size() + ir.thread_id()) for at in range(batch)])
