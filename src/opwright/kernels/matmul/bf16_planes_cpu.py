"""Packs a GEMM's operands into AMX tiles of bf16.

An operand with more than bf16's 8 bits is split into *planes* of bf16 that add up to it, the largest first. Two planes
hold an f16 exactly, and three a float32. A *step* is the 32 elements along K that one tile product sums. Word j of a
row holds elements j and j + 16 of its step, so two vectors are packed with no shuffle.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any, NamedTuple, Protocol

from opwright import ir
from opwright.ir import Array, Int, Value, amx
from opwright.ir.amx import SIDE, TILE_WORDS, K
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner
from opwright.kernels.core.sources import At, Epilogue, Quantized, Rowwise, Source, Stored
from opwright.kernels.core.transpose import transpose
from opwright.kernels.matmul.activation_quantization import magnitude_bits
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.reduce import rows as reductions
from opwright.kernels.reduce.row import Row, RowTiling, Term, chunks
from opwright.quant.formats import UNIT
from opwright.quant.packing import fp8_value

#: The longest row that `plan_scaled_rows` takes, since a thread keeps it on its stack.
MAX_SCALED_ROW = 1 << 17
_HIGH_HALF = 0xFFFF0000
_TINY = 2.0**-120  # a smaller magnitude has no finite reciprocal scale, and counts as zero


class Split(NamedTuple):
    """How an operand becomes bf16."""

    planes: int
    #: How many planes, from the first, are rounded to nearest. The others are truncated, which is cheaper.
    rounded: int = 0
    #: The operand is first multiplied by 2 to this power, which lifts its lowest bit out of the subnormals.
    exponent: int = 0

    def words(self, first: Value, second: Value) -> list[Value]:
        """For each plane, the words that pair the lanes of two vectors."""
        pairs = zip(self._planes(first), self._planes(second))
        return [(low >> 16) | (high & _HIGH_HALF) for low, high in pairs]

    def _planes(self, value: Value) -> list[Value]:
        """Each has its bf16 in the high half of a word."""
        rest = ir.splat(ir.cast(value, ir.f32), SIDE)
        rest = rest * 2.0**self.exponent if self.exponent else rest
        planes = []
        for plane in range(self.planes):
            bits = ir.bits_of(rest)
            if plane < self.rounded:  # a carry could turn a NaN into zero, so some plane must keep it as it is
                bits = ir.where(rest == rest, bits + 0x8000, bits) if self.rounded == self.planes else bits + 0x8000
            planes.append(bits)
            rest = rest - ir.bitcast(bits & _HIGH_HALF, ir.f32)
        return planes


EXACT = {ir.bf16: Split(1, exponent=7), ir.f16: Split(2), ir.f32: Split(3, rounded=2, exponent=23)}
#: For the fast mode: a float32 with at least the precision of the other operand's dtype.
NARROWED = {ir.bf16: Split(1, rounded=1, exponent=7), ir.f16: Split(2, exponent=23)}
ROUNDED = Split(1, rounded=1)
DEQUANTIZED = Split(2)


class Operand(Protocol):
    """Where the microkernel finds its tiles. See `Tiles`."""

    @property
    def array(self) -> Array: ...
    @property
    def planes(self) -> int: ...
    @property
    def reused(self) -> bool: ...
    def place(self, tile: Int, step: Int, plane: int = 0) -> Value: ...


class Tiles(NamedTuple):
    """A packed operand, as [tile of 16 rows or columns][step][plane]."""

    array: Array
    start: Int
    #: Words from one tile of rows or columns to the next.
    pitch: Int
    planes: int
    #: It is read so often that it should stay in the L1 cache.
    reused: bool = True

    def place(self, tile: Int, step: Int, plane: int = 0) -> Value:
        return ir.value_of(self.start + tile * self.pitch) + step * (self.planes * TILE_WORDS) + plane * TILE_WORDS

    def after(self, tiles: Int, steps: Int = 0) -> "Tiles":
        return self._replace(start=self.place(tiles, steps))

    def store_row(self, tile: Int, step: Int, row: Int, planes: list[Value]) -> None:
        for plane, words in enumerate(planes):
            self.array.store(self.place(tile, step, plane) + row * SIDE, words)

    def transpose(self, tile: Int, step: Int) -> None:
        """Turn a left tile into a right one, or back, in each plane."""
        for first in ir.loop(self.place(tile, step), self.place(tile, step, self.planes), TILE_WORDS):
            for row, words in enumerate(transpose([self.array.load(first + at * SIDE, SIDE) for at in range(SIDE)])):
                self.array.store(first + row * SIDE, words)


def products(left_planes: int, right_planes: int) -> list[tuple[int, int]]:
    """The pairs of planes whose product is above float32's rounding. Neighbours in the list share a plane."""
    # An operand's middle plane never comes last, since the sum of the other two may need more bits than a float32 has.
    order = ((2, 0), (1, 0), (1, 1), (0, 1), (0, 0), (0, 2))
    return [(i, j) for i, j in order if i < left_planes and j < right_planes]


def multiply(
    left: Tiles, right: Tiles, steps: Int, sums: Array, start: Int, each_step: Callable[[Value], None] = lambda _: None
) -> None:
    """The microkernel: write 32 rows of 32 sums."""
    last = len(products(left.planes, right.planes)) - 1
    if ir.capabilities().amx:
        multiply_by_tiles(left, right, steps, sums, start, lambda step, at: each_step(step) if at == last else None)
    else:
        _multiply_by_dots(left, right, steps, sums, start, each_step)


def multiply_by_tiles(
    left: Operand,
    right: Operand,
    steps: Int,
    sums: Array,
    start: Int,
    after: Callable[[Value, int], None],
    is_full: Value | None = None,
) -> None:
    """By 2 x 2 tiles, each loaded just before its first use. `after` is given each step, and each of its products.

    Unless `is_full`, the second 16 rows of sums are zeros.
    """
    *totals, a0, a1, b0, b1 = (amx.Tile(number) for number in range(8))
    for total in totals:
        total.zero()
    for step in ir.loop(steps):
        held: dict[amx.Tile, int] = {}
        for at, pair in enumerate(products(left.planes, right.planes)):
            for i, row in enumerate((a0, a1)):
                with ir.when(is_full) if i and is_full is not None else nullcontext():
                    for j, column in enumerate((b0, b1)):
                        for tile, tiles, number, plane in zip((row, column), (left, right), (i, j), pair):
                            if held.get(tile) != plane:
                                tile.load(tiles.array, tiles.place(number, step, plane), reused=tiles.reused)
                                held[tile] = plane
                        totals[2 * i + j].add_product(row, column)
            after(step, at)
    for number, total in enumerate(totals):
        total.store(sums, start + number // 2 * 2 * TILE_WORDS + number % 2 * SIDE, 2 * SIDE)


def _multiply_by_dots(
    left: Tiles, right: Tiles, steps: Int, sums: Array, start: Int, each_step: Callable[[Value], None]
) -> None:
    """The same for one plane without AMX, 8 rows at a time. Two steps make a block of the blocked sum."""
    for first in ir.loop(0, steps, 2):
        for row in ir.loop(0, 2 * SIDE, 8):
            totals = [ir.Variable(0.0, SIDE) for _ in range(8 * 2)]
            for step in ir.loop(first, ir.minimum(first + 2, steps)):
                rows = ir.cast(left.place(row // SIDE, step) + row % SIDE * SIDE, ir.i64)
                for k in ir.loop(ir.cast(SIDE, ir.i64)):
                    columns = [right.array.load(k * SIDE + right.place(half, step), SIDE) for half in range(2)]
                    for at, total in enumerate(totals):
                        total.value = amx.dot_bf16(total.value, left.array[rows + k + at // 2 * SIDE], columns[at % 2])
                with ir.when(row == 0):
                    each_step(step)
            for at, total in enumerate(totals):
                cell = start + (2 * row + at) * SIDE
                sums.store(cell, total.value + ir.where(first == 0, 0.0, sums.load(cell, SIDE)))


def _along_k(source: Source, row: At, start: Value) -> Value:
    """Half a step of a row. Past the end of K the vector moves back, and the elements that it repeats are zeros."""
    k_end = source.shape[-1]
    if ir.value_of(k_end).multiple % K == 0:
        return source[(*row, ir.ramp(start, SIDE))]
    ks = ir.ramp(ir.assume(ir.minimum(start, k_end - SIDE), 0), SIDE)
    return ir.where(ks >= start, ir.cast(source[(*row, ks)], ir.f32), 0.0)


def row_words(source: Source, split: Split, row: At, k: Value) -> list[Value]:
    """For each plane, one row's step from `k` on: a row of a left tile."""
    return split.words(_along_k(source, row, k), _along_k(source, row, k + SIDE))


def first_column(w: Source, column: Value) -> Value:
    """Where a tile's columns start. One that would pass the end of N moves back."""
    return ir.assume(ir.minimum(column, w.shape[-2] - SIDE), 0)


def pack_k_major(w: Source, split: Split, outer: At, column: Value, k: Value, tiles: Tiles) -> None:
    """Write the first of these right tiles, with one step of 16 columns, by transposing rows of `w`."""
    for row in ir.loop(SIDE):
        tiles.store_row(0, 0, row, row_words(w, split, (*outer, column + row), k))
    tiles.transpose(0, 0)


def pack_n_major(w: Source, split: Split, outer: At, column: Value, k: Value, tiles: Tiles) -> None:
    """As `pack_k_major`, for a `w` whose columns are consecutive in memory."""

    def across(first: Value, row: Value) -> Value:
        if ir.value_of(w.shape[-1]).multiple % K == 0:
            return w[(*outer, ir.ramp(column, SIDE), first + row)]
        at = ir.assume(ir.minimum(first, w.shape[-1] - SIDE), 0) + row  # in the order of `_along_k`
        return ir.where(at >= first, ir.cast(w[(*outer, ir.ramp(column, SIDE), at)], ir.f32), 0.0)

    for row in ir.loop(SIDE):
        tiles.store_row(0, 0, row, split.words(across(k, row), across(k + SIDE, row)))


def pack_quantized(w: Source, split: Split, outer: At, column: Value, k: Value, tiles: Tiles) -> None:
    """As `pack_k_major`. A step is a unit, and the interleaved rows of the weights are the tile's columns."""
    assert isinstance(w, Quantized)
    packing = w.packing
    loaded = w.row(ir.ramp(ir.assume(w.number((*outer, column)), 0, None, SIDE), SIDE)).load(k // UNIT)
    form = packing.format
    codes = packing.codes(loaded)
    factors = packing.factors(loaded)

    def weights(at: int) -> Value:
        """A code is masked where it lies in its word, and the scale makes up for its place."""
        if form.is_fp8:
            return fp8_value(codes[at // 4], at % 4) * factors[0].scale
        shift = 8 * (at % 4)
        code = codes[at // 4] >> shift if shift == 24 else codes[at // 4] & (0xFF << shift)
        scale, minimum = factors[at // form.group]
        offset = scale * float(-form.zero) - (0.0 if minimum is None else minimum)
        return ir.mad(ir.cast(ir.cast(code, ir.i32), ir.f32), scale * 2.0 ** -(shift % 24), offset)

    for row in range(SIDE):
        tiles.store_row(0, 0, row, split.words(weights(row), weights(row + SIDE)))


def _row_pitch(k: Int, split: Split) -> Any:
    """Padded away from a large power of two, at which a slice of every tile would fall in the same cache sets."""
    steps = (k + K - 1) // K
    return (steps + 8 * (steps % 16 == 0)) * (split.planes * TILE_WORDS)


def packed_rows(array: Array, k: Int, split: Split) -> Tiles:
    return Tiles(array, 0, _row_pitch(k, split), split.planes, reused=False)


def padded_rows(m: Int) -> Any:
    """The rows of an item of packed `x`: whole pairs of tiles. Those past M repeat the last."""
    return (m + 2 * SIDE - 1) // (2 * SIDE) * (2 * SIDE)


def plan_rows(planner: Planner, x: Source, batch_axes: int, split: Split) -> Stored:
    """Pack a cheap `x` as [item][tile of rows][step][plane]."""
    return _plan_rows(planner, x, batch_axes, split, None)


def plan_scaled_rows(planner: Planner, x: Source, batch_axes: int) -> tuple[Stored, Stored]:
    """Pack any `x` into one plane, and give the factor that undoes the scaling of each row.

    A row's largest magnitude becomes 127. So a row that is exact in 8-bit codes is exact here, as are equal elements.
    """
    target, scales = sources.scratch(ir.f32, (prod(x.shape[:batch_axes]) * padded_rows(prod(x.shape[batch_axes:-1])),))
    return _plan_rows(planner, x, batch_axes, ROUNDED, target), scales


def _plan_rows(planner: Planner, x: Source, batch_axes: int, split: Split, scales: Stored | None) -> Stored:
    m = prod(x.shape[batch_axes:-1])
    rows = prod(x.shape[:batch_axes]) * padded_rows(m)
    target, packed = sources.scratch(ir.u32, (rows // SIDE * _row_pitch(x.shape[-1], split),))
    largest_offset = sources.largest_offset(x, target)
    arguments = Arguments(planner.capabilities, largest_offset=largest_offset, divisibility=K, fixed=bool(scales))
    arrays = (each and bind(each, arguments).buffer for each in (target, scales))
    spec = (bind(x, arguments), *arrays, batch_axes, split, arguments.count(m))
    planner.launch("pack rows", _pack_rows, spec, arguments, rows // SIDE)
    return packed


def _pack_rows(x: Source, packed: Array, scales: Array | None, batch_axes: int, split: Split, m: Value) -> None:
    """A task packs one tile of rows."""
    tile = ir.cast(ir.group_id(), m.dtype)
    *outer, tile_m = views.unravel(tile, (*x.shape[:batch_axes], ir.assume(padded_rows(m) // SIDE, 1)))
    for row in ir.loop(SIDE):
        at = Matrix(x, tuple(outer), m).at(tile_m * SIDE + row)
        words = partial(row_words, x, split, at) if scales is None else _scaled(x, at, scales, tile * SIDE + row)
        for step in ir.loop((x.shape[-1] + K - 1) // K):
            packed_rows(packed, x.shape[-1], split).store_row(tile, step, row, words(step * K))


def _scaled(x: Source, at: At, scales: Array, number: Value) -> Callable[[Value], list[Value]]:
    """Compute a row and store its scale. Returns what gives its words from a position along K."""
    kept = ir.private(ir.f32, x.shape[-1])
    bits = ir.Variable(ir.cast(0, ir.u32), K)
    for chunk, value in chunks(Row(at, x.shape[-1], RowTiling(1, K)), x):
        kept[chunk.at[-1]] = value
        bits.value = ir.maximum(bits.value, magnitude_bits(value))
    factor, scales[number] = _scale_to_127(ir.reduce_lanes(bits.value, ir.maximum))
    return lambda k: ROUNDED.words(kept.load(k, SIDE) * factor, kept.load(k + SIDE, SIDE) * factor)


def _scale_to_127(largest_bits: Value) -> tuple[Value, Value]:
    """A row's factor, and its reciprocal."""
    # Compared as bits, a NaN or an infinity is the largest, and so reaches the result through the scale.
    largest = ir.bitcast(largest_bits, ir.f32)
    return ir.where(largest > _TINY, 127.0 / largest, 0.0), largest / 127.0


def plan_scaled_copy(planner: Planner, x: Source) -> tuple[Stored, Stored]:
    """As `plan_scaled_rows`, but the rows of bf16 are left in order, for tasks that gather them."""
    target, copy = sources.scratch(ir.bf16, x.shape)
    scales_target, scales = sources.scratch(ir.f32, x.shape[:-1])
    scaled = Rowwise(ir.bf16, x.shape, Formula(_scale_row), (x, scales_target))
    reductions.plan_rows(planner, scaled, Epilogue.into(target))
    return copy, scales


def _scale_row(row: Row, x: Source, scales: Stored) -> Term:
    kept = row.keep(lambda at: ir.cast(x[at], ir.f32))
    (largest,) = row.reduce(lambda at: [magnitude_bits(kept(at))], lambda a, b: [ir.maximum(a[0], b[0])], [0])
    factor, scales[row.index] = _scale_to_127(largest)
    return lambda at: kept(at) * factor
