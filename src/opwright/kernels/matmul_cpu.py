"""Dense products on a CPU: a register tile of sums, over a block of `x` and a panel of `w` that each task packs."""

from collections.abc import Iterator
from math import nan, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, DType, Int, Value
from opwright.kernels import sources, views
from opwright.kernels.launch import Arguments, Planner, ceil_div
from opwright.kernels.map import flat_id, last_vector
from opwright.kernels.sources import At, Sink, Source

#: The depth of a panel, and the most vectors across a task.
_DEPTH = 192
_MOST_VECTORS = 16
#: The most tiles two vectors wide down a task, whose block of `x` and sums then fit the second-level cache.
_MOST_TILES = 22
#: Rows by which prefetching leads, since a task reads and writes only a short run of each.
_AHEAD = 3


class _Tiling(NamedTuple):
    dtype: DType
    chain: int
    lanes: int
    #: The register tile is this many rows by this many vectors.
    rows: int
    vectors: int
    #: Whether `w` is read along its rows and turned, and whether each of `depth` and `columns` fills a vector.
    turn: bool
    deep: bool
    wide: bool

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def most_rows(self) -> int:
        return _MOST_TILES * self.rows * self.vectors // 2

    @property
    def pitch(self) -> int:
        """Packed operands start a vector's depth early, for a last vector that overlaps the one before."""
        return _DEPTH + self.lanes


def plan(planner: Planner, x: Source, w: Source, sink: Sink, dtype: DType, chain: int, turn: bool) -> None:
    """Sums are carried in `dtype`, in runs of `chain` terms. `turn` says that `w` is best read along its last axis."""
    capabilities, (*batch, columns, depth) = planner.capabilities, w.shape
    rows, lanes = prod(x.shape[len(batch) : -1]), capabilities.vector_lanes * 4 // dtype.itemsize
    # With 32 registers, 6 x 4 loads less for each product than 12 x 2, but wastes more past the last column.
    roomy = capabilities.vector_registers >= 32
    vectors = 4 if roomy and rows > 12 and (columns % (4 * lanes) == 0 or columns > 32 * lanes) else 2
    height = min(24 // vectors if roomy else 6, 2 * ceil_div(rows, 2))
    tiling = _Tiling(dtype, chain, lanes, height, vectors, turn or columns < lanes, depth >= lanes, columns >= lanes)
    bands = ceil_div(rows, tiling.most_rows)
    band, panels = ceil_div(rows, bands * height) * height, ceil_div(columns, tiling.width)
    span = max(1, min(_MOST_VECTORS // vectors, ceil_div(prod(batch) * bands * panels, 2 * capabilities.processors)))
    given = Arguments(capabilities, reach=sources.reach(x, w, sink), grain=lanes)
    spec = (sources.bind(x, given), sources.bind(w, given), sink.bind(given), tiling)
    counts = (rows, band, bands, span * tiling.width, ceil_div(panels, span))
    planner.launch("matmul", _kernel, (*spec, *map(given.count, counts)), given, prod(batch) * bands * counts[-1])


def _kernel(
    x: Source, w: Source, sink: Sink, tiling: _Tiling, rows: Value, band: Value, bands: Value, span: Value, spans: Value
) -> None:
    (*batch, columns, depth), width = w.shape, tiling.width
    *outer, band_number, span_number = views.unravel(ir.cast(ir.group_id(), rows.dtype), (*batch, bands, spans))
    top, left = flat_id(band_number * band, rows.dtype), flat_id(span_number * span, rows.dtype)
    height, right = ir.minimum(band, rows - top), ir.minimum(left + span, columns)
    panel = ir.private(tiling.dtype, tiling.pitch * width)
    block = ir.private(tiling.dtype, tiling.most_rows * tiling.pitch)
    sums = ir.private(tiling.dtype, tiling.most_rows * _MOST_VECTORS * tiling.lanes)

    def row_at(row: Value) -> At:
        return (*outer, *views.unravel(ir.assume(ir.minimum(top + row, rows - 1), 0), x.shape[len(batch) : -1]))

    def sums_at(row: Value, column: Value) -> Value:
        return (column - left) * tiling.most_rows + row * width

    for start in ir.loop(0, depth, _DEPTH):
        stop = ir.minimum(start + _DEPTH, depth)
        for row in ir.loop((height + tiling.rows - 1) // tiling.rows * tiling.rows):
            for place, along in _runs(tiling, depth, start, stop):
                x.prefetch((*row_at(row + _AHEAD), ir.lane(along, 0)))
                block.store(row * tiling.pitch + place, ir.splat(x[(*row_at(row), along)], tiling.lanes))
        for column in ir.loop(left, right, width):
            _pack(w, tuple(outer), tiling, panel, column, start, stop)
            for row in ir.loop(0, height, tiling.rows):
                _tile(tiling, block, row, panel, sums, sums_at(row, column), stop - start, start == 0)
    for row in ir.loop(height):
        for column in ir.loop(left, right, tiling.lanes if tiling.wide else 1):
            inner = (column - left) % width
            at = ir.ramp(last_vector(column, columns, tiling.lanes), tiling.lanes) if tiling.wide else column
            sink.target.prefetch((*row_at(row + _AHEAD), column))
            total = sums.load(sums_at(row, column - inner) + inner, at.lanes)
            if tiling.dtype.is_float and ir.value_of(columns).multiple % at.lanes:
                total = ir.where(total == total, total, nan)  # two tasks write the overlap, and their NaNs may differ
            sink.put((*row_at(row), at), total)


def _runs(tiling: _Tiling, depth: Int, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over vectors of depths, each with its place in a packed operand."""
    for k in ir.loop(start, stop, tiling.lanes):
        k = last_vector(k, depth, tiling.lanes) if tiling.deep else k
        along = ir.ramp(k, tiling.lanes)
        yield k - start + tiling.lanes, along if tiling.deep else ir.minimum(along, depth - 1)


def _pack(w: Source, outer: At, tiling: _Tiling, panel: Array, left: Value, start: Value, stop: Value) -> None:
    """Fill the panel as [depth][column]."""
    (*_, columns, depth), lanes = w.shape, tiling.lanes
    for half in ir.loop(0, tiling.width, lanes):
        first = ir.assume(ir.minimum(left + half, columns - lanes), 0) if tiling.wide else left + half
        if not tiling.turn:
            for k in ir.loop(start, stop):
                panel.store(
                    (k - start + lanes) * tiling.width + half, ir.splat(w[(*outer, ir.ramp(first, lanes), k)], lanes)
                )
            continue
        for place, along in _runs(tiling, depth, start, stop):
            for at in range(lanes):  # so many short runs defeat the processor's own prefetching
                w.prefetch((*outer, ir.minimum(first + at + lanes, columns - 1), ir.lane(along, 0)))
            read = (w[(*outer, ir.minimum(first + at, columns - 1), along)] for at in range(lanes))
            for at, vector in enumerate(_transpose([ir.splat(ir.cast(each, tiling.dtype), lanes) for each in read])):
                panel.store((place + at) * tiling.width + half, vector)


def _transpose(vectors: list[Value]) -> list[Value]:
    """Swap ever smaller off-diagonal blocks."""
    lanes = block = len(vectors)
    while (block := block // 2) >= 1:
        lower = [lanes + at - block if at & block else at for at in range(lanes)]
        upper = [lanes + at if at & block else at + block for at in range(lanes)]
        pairs = ((vectors[row & ~block], vectors[row | block], upper if row & block else lower) for row in range(lanes))
        vectors = [ir.shuffle(first, positions, second) for first, second, positions in pairs]
    return vectors


def _tile(
    tiling: _Tiling, block: Array, row: Value, panel: Array, sums: Array, first: Value, depth: Value, fresh: Value
) -> None:
    lanes, top = tiling.lanes, ir.cast(row, ir.i64) * tiling.pitch  # in 64 bits, LLVM walks by pointers
    for start in ir.loop(ir.cast(0, ir.i64), depth, tiling.chain):
        totals = [ir.Variable(ir.cast(0, tiling.dtype), lanes) for _ in range(tiling.vectors * tiling.rows)]
        for k in ir.loop(start + lanes, ir.minimum(start + tiling.chain, depth) + lanes):
            columns = [panel.load(k * tiling.width + half, lanes) for half in range(0, tiling.width, lanes)]
            scalars = [block[top + k + at * tiling.pitch] for at in range(tiling.rows)]
            for number, total in enumerate(totals):
                total.value = ir.mad(scalars[number // tiling.vectors], columns[number % tiling.vectors], total.value)
        with ir.when(~fresh | (start > 0)):
            for number, total in enumerate(totals):
                total.value += sums.load(first + number * lanes, lanes)
        for number, total in enumerate(totals):
            sums.store(first + number * lanes, total.value)
