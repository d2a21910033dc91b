"""Dense products on a CPU: a register tile of sums, over rows of `x` and a panel of `w` that each task packs.

A panel is one run of sums deep, so it stays in the first-level cache while the task's tiles pass over it. Meanwhile
they prefetch the next.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import nan, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, DType, Int, Value
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id, last_vector
from opwright.kernels.core.sources import LINE_BYTES, At, Epilogue, Source, Stored
from opwright.kernels.core.transpose import transpose
from opwright.kernels.matmul.operands import CHAIN

#: A task takes rows of `x` of up to this many bytes whole. It takes longer ones in slices of half as many, between
#: which it keeps the sums of all its panels.
_WHOLE_BYTES = 1536
#: The most vectors across a task that keeps its sums.
_MOST_VECTORS = 16
#: The most tiles two vectors wide down a task, whose slice of `x` and sums then fit the second-level cache.
_MOST_TILES = 22
#: Fetching an element takes about as long as this many products with it.
_FETCH_COST = 12
#: Rows that lie a multiple of this many bytes apart evict each other from the caches.
_CLASHING_BYTES = 4096
#: Up to this many rows, a product waits for `w`, which comes sooner in the fewer runs of a narrow panel.
_FEW_ROWS = 36
#: Rows by which prefetching leads, since a task reads only a short run of each.
_AHEAD = 3


class _Tiling(NamedTuple):
    dtype: DType
    lanes: int
    #: The register tile is this many rows by this many vectors.
    rows: int
    vectors: int
    #: Whether `w` is read along its rows and turned, and whether `x` is read where it lies and not from a copy.
    turn: bool
    in_place: bool
    #: Whether the depth fills a vector, and whether it is taken in slices.
    deep: bool
    sliced: bool
    #: Columns that are stored at once: one, if they fill no vector. An epilogue runs faster on two vectors than on one.
    stored: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def most_rows(self) -> int:
        return _MOST_TILES * self.rows * self.vectors // 2

    @property
    def slice(self) -> int:
        return ceil_div(_WHOLE_BYTES // (self.dtype.itemsize << self.sliced), CHAIN) * CHAIN


def plan(planner: Planner, x: Source, w: Source, epilogue: Epilogue, dtype: DType, turn: bool) -> None:
    """Sums are carried in `dtype`, in runs of `CHAIN` terms. `turn` says that `w` is best read along its last axis."""
    capabilities, (*batch, columns, depth) = planner.capabilities, w.shape
    rows = prod(x.shape[len(batch) : -1])
    lanes = capabilities.vector_lanes * 4 // dtype.itemsize
    # With 32 registers, 6 x 4 loads less for each product than 12 x 2, but wastes more past the last column.
    roomy = capabilities.vector_registers >= 32
    vectors = 4 if roomy and rows > _FEW_ROWS and (columns % (4 * lanes) == 0 or columns > 32 * lanes) else 2
    height = 2 * ceil_div(rows, 2 * ceil_div(rows, 24 // vectors if roomy else 6))
    flat = sources.reshape(x, (*batch, rows, depth))
    in_place = height <= 6 and _is_plain(flat, dtype)  # each row takes an address register
    turn = turn or columns < lanes
    sliced = depth * dtype.itemsize > _WHOLE_BYTES
    stored = 1 if columns < lanes else lanes if columns % (2 * lanes) else 2 * lanes
    tiling = _Tiling(dtype, lanes, height, vectors, turn, in_place, depth >= lanes, sliced, stored)
    band, span = _task_shape(tiling, prod(batch), rows, columns, capabilities.compute_units)
    bands, spans = ceil_div(rows, band), ceil_div(columns, span)
    arguments = Arguments(capabilities, largest_offset=sources.largest_offset(x, w, epilogue), divisibility=lanes)
    spec = (
        bind(flat if in_place else x, arguments),
        bind(w, arguments),
        epilogue.bind(arguments),
        tiling,
    )
    counts = map(arguments.count, (rows, band, bands, span, spans))
    planner.launch("matmul", _kernel, (*spec, *counts), arguments, prod(batch) * bands * spans)


def _is_plain(x: Source, dtype: DType) -> bool:
    if not isinstance(x, Stored) or x.dtype is not dtype:
        return False
    return bool(x.strides[-1] == 1 and x.strides[-2] * dtype.itemsize % _CLASHING_BYTES)


@lru_cache(64)
def _task_shape(tiling: _Tiling, items: int, rows: int, columns: int, processors: int) -> tuple[int, int]:
    """The rows and columns of a task with which the last processor finishes first. They change no sum's order."""

    def even_parts(extent: int, unit: int, most: int) -> list[int]:
        counts = {ceil_div(extent, size) for size in range(unit, most + 1, unit)}
        return sorted({ceil_div(extent, count * unit) * unit for count in counts})

    def time(shape: tuple[int, int]) -> float:
        band, span = shape
        rounds = ceil_div(items * ceil_div(rows, band) * ceil_div(columns, span), processors)
        return (rounds + 0.1) * (band + _FETCH_COST) * (span + _FETCH_COST)  # some processor is always a little late

    widest = _MOST_VECTORS * tiling.lanes * (1 if tiling.sliced else 4)
    bands, spans = even_parts(rows, tiling.rows, tiling.most_rows), even_parts(columns, tiling.width, widest)
    return min(product(bands, spans), key=time)


class _Band(NamedTuple):
    """A task's rows: `height` from `top` on, in the item of the batch at `outer`."""

    outer: At
    top: Value
    height: Value

    def at(self, source: Source, row: Value) -> At:
        """The position of a row. One past the end stands for the last, so that it is safe to read."""
        number = ir.assume(self.top + ir.minimum(row, self.height - 1), 0)
        return (*self.outer, *views.unravel(number, source.shape[len(self.outer) : -1]))


def _kernel(
    x: Source,
    w: Source,
    epilogue: Epilogue,
    tiling: _Tiling,
    rows: Value,
    tall: Value,
    bands: Value,
    span: Value,
    spans: Value,
) -> None:
    (*batch, columns, depth), width = w.shape, tiling.width
    *outer, band_number, span_number = views.unravel(ir.cast(ir.group_id(), rows.dtype), (*batch, bands, spans))
    top, left = flat_id(band_number * tall, rows.dtype), flat_id(span_number * span, rows.dtype)
    band = _Band(tuple(outer), top, ir.minimum(tall, rows - top))
    right = ir.minimum(left + span, columns)
    tiles = ir.assume((band.height + tiling.rows - 1) // tiling.rows, 1, tiling.most_rows)
    panel = ir.private(tiling.dtype, (CHAIN + tiling.lanes) * width)
    sums = ir.private(tiling.dtype, tiling.most_rows * (_MOST_VECTORS * tiling.lanes if tiling.sliced else width))
    for start in ir.loop(0, depth, tiling.slice):
        stop = ir.minimum(start + tiling.slice, depth)
        element = _slice_of(x, band, tiling, tiles * tiling.rows, start, stop)
        for column in ir.loop(left, right, width):
            # After its last run comes the next panel, the next slice, or the next task, which is likely this thread's.
            last = column + width >= right
            after = ir.where(last & (stop < depth), left, column + width)
            again = ir.where(last, ir.where(stop < depth, stop, 0), start)
            for k in ir.loop(start, stop, CHAIN):
                end = ir.minimum(k + CHAIN, depth)
                _pack(w, band.outer, tiling, panel, column, k, end)
                coming = ir.where(end < stop, column, after), ir.where(end < stop, end, again)
                for tile in ir.loop(tiles):
                    row = tile * tiling.rows
                    first = ir.cast((column - left) * (tiling.most_rows * tiling.sliced) + row * width, ir.i64)
                    _prefetch(w, band.outer, tiling, *coming, tile, tiles)
                    _keep(_tile(tiling, element, row, panel, k, end), sums, first, k == 0)
                    with ir.when(end == depth):
                        for at in ir.loop(ir.minimum(tiling.rows, band.height - row)):
                            place = band.at(epilogue.target, row + at)
                            _drain(epilogue, tiling, place, column, columns, sums, first + at * width)


#: Reads `x` at a tile's first row, a row of the tile and a depth.
_Element = Callable[[Value, int, Value], Value]


def _slice_of(x: Source, band: _Band, tiling: _Tiling, rows: Value, start: Value, stop: Value) -> _Element:
    if tiling.in_place:
        assert isinstance(x, Stored)
        wide = replace(x, index=ir.i64)
        return lambda row, at, k: wide[(*band.at(x, row + at), k)]
    pitch = tiling.slice + tiling.lanes
    block = ir.private(tiling.dtype, tiling.most_rows * pitch)
    for row in ir.loop(rows):
        for place, along in _runs(tiling, x.shape[-1], start, stop):
            x.prefetch((*band.at(x, row + _AHEAD), ir.lane(along, 0)))
            block.store(row * pitch + place, ir.splat(x[(*band.at(x, row), along)], tiling.lanes))
    return lambda row, at, k: block[ir.cast(row * pitch - start, ir.i64) + k + (at * pitch + tiling.lanes)]


def _runs(tiling: _Tiling, depth: Int, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over vectors of depths, each with its place in a packed operand.

    Packed operands start a vector's depth early, for a last vector that overlaps the one before.
    """
    for k in ir.loop(start, stop, tiling.lanes):
        k = last_vector(k, depth, tiling.lanes) if tiling.deep else k
        along = ir.ramp(k, tiling.lanes)
        yield k - start + tiling.lanes, along if tiling.deep else ir.minimum(along, depth - 1)


def _prefetch(w: Source, outer: At, tiling: _Tiling, left: Value, start: Value, tile: Value, tiles: Value) -> None:
    """One tile's share of a panel. So many short runs defeat the processor's own prefetching."""
    runs, length = (tiling.width, CHAIN) if tiling.turn else (CHAIN, tiling.width)
    for run in ir.loop(tile, runs, tiles):
        for at in range(0, length, LINE_BYTES // w.dtype.itemsize):
            w.prefetch((*outer, left + run, start + at) if tiling.turn else (*outer, left + at, start + run))


def _pack(w: Source, outer: At, tiling: _Tiling, panel: Array, left: Value, start: Value, stop: Value) -> None:
    """Fill the panel as [depth][column]."""
    (*_, columns, depth), lanes = w.shape, tiling.lanes
    for half in ir.loop(0, tiling.width, lanes):
        first = ir.assume(ir.minimum(left + half, columns - lanes), 0) if tiling.stored > 1 else left + half
        if not tiling.turn:
            for k in ir.loop(start, stop):
                panel.store(
                    (k - start + lanes) * tiling.width + half, ir.splat(w[(*outer, ir.ramp(first, lanes), k)], lanes)
                )
            continue
        for place, along in _runs(tiling, depth, start, stop):
            read = (w[(*outer, ir.minimum(first + at, columns - 1), along)] for at in range(lanes))
            for at, vector in enumerate(transpose([ir.splat(ir.cast(each, tiling.dtype), lanes) for each in read])):
                panel.store((place + at) * tiling.width + half, vector)


def _tile(tiling: _Tiling, element: _Element, row: Value, panel: Array, start: Value, stop: Value) -> list[ir.Variable]:
    """One run of sums, as [row][vector]."""
    lanes = tiling.lanes
    together = 1 if stop.multiple % 2 else 2
    totals = [ir.Variable(ir.cast(0, tiling.dtype), lanes) for _ in range(tiling.vectors * tiling.rows)]
    # Counted in 64 bits and from the panel's early start, the depth leads LLVM to walk all rows with one pointer.
    for step in ir.loop(ir.cast(start, ir.i64) + lanes, stop + lanes, together):
        for k in (step + at for at in range(together)):
            columns = [panel.load((k - start) * tiling.width + half, lanes) for half in range(0, tiling.width, lanes)]
            for at in range(tiling.rows):
                scalar = element(row, at, k - lanes)
                for column, total in zip(columns, totals[at * tiling.vectors :]):
                    total.value = ir.mad(scalar, column, total.value)
    return totals


def _keep(totals: list[ir.Variable], sums: Array, first: Value, fresh: Value) -> None:
    lanes = totals[0].value.lanes
    with ir.when(~fresh):
        for number, total in enumerate(totals):
            total.value += sums.load(first + number * lanes, lanes)
    for number, total in enumerate(totals):
        sums.store(first + number * lanes, total.value)


def _drain(epilogue: Epilogue, tiling: _Tiling, row: At, left: Value, columns: Int, sums: Array, first: Value) -> None:
    """Store one row of a tile."""
    overlaps = tiling.stored == tiling.lanes and ir.value_of(columns).multiple % tiling.lanes
    for column in ir.loop(left, ir.minimum(left + tiling.width, columns), tiling.stored):
        total = sums.load(first + (column - left), tiling.stored)
        if overlaps:
            column = last_vector(column, columns, tiling.lanes)
            if tiling.dtype.is_float:
                total = ir.where(total == total, total, nan)  # two tasks write the overlap, and their NaNs may differ
        epilogue.put((*row, ir.ramp(column, tiling.stored) if tiling.stored > 1 else column), total)
