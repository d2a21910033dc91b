"""Dense GEMM on a CPU, in the manner of GotoBLAS and BLIS: cache blocking, a packed panel and a microkernel.

Each task of the thread pool computes an MC x NC block of the result. It packs a panel of `w`, one register tile wide,
which stays in the L1 cache while the microkernel runs down the block's rows. Meanwhile the next panel is prefetched.
A long K is taken in slices of KC, so that the task's part of `x` stays in the L2 cache.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import nan, prod, sqrt
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, DType, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id, last_vector
from opwright.kernels.core.sources import LINE_BYTES, At, Epilogue, Source, Stored
from opwright.kernels.core.transpose import transpose
from opwright.kernels.matmul.operands import K_BLOCK
from opwright.sizes import ample, computed, divides, is_open

#: Rows that lie a multiple of this many bytes apart fall in the same cache sets, and evict each other.
_ALIASING_BYTES = 4096


class _Tiling(NamedTuple):
    dtype: DType
    lanes: int
    #: The microkernel's register tile is MR rows by this many vectors, which make NR columns.
    mr: int
    vectors: int
    #: `w` is read along K, and transposed in registers as it is packed.
    transpose_w: bool
    #: `x` is not packed.
    x_in_place: bool
    #: `x` is read along M, and packed as [K][row].
    x_m_major: bool
    k_fills_vector: bool
    #: The terms in a panel, which are one block of the blocked sum.
    depth: int
    #: K is more than one slice.
    sliced: bool
    #: Columns that are stored at once: 1 if N is under a vector. An epilogue runs faster on two vectors than on one.
    store_lanes: int

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    @property
    def max_mc(self) -> int:
        return tuning.GEMM_CPU_MAX_MC_TILES * self.mr * self.vectors // 2

    @property
    def kc(self) -> int:
        return ceil_div(tuning.GEMM_CPU_UNSLICED_BYTES // (self.dtype.itemsize << self.sliced), self.depth) * self.depth


def plan(planner: Planner, x: Source, w: Source, epilogue: Epilogue, dtype: DType, transpose_w: bool) -> None:
    """Accumulators are of `dtype`. `transpose_w` says that `w` is K-major."""
    capabilities = planner.capabilities
    *batch, n, k = w.shape
    m = prod(x.shape[len(batch) : -1])
    lanes = capabilities.vector_lanes * 4 // dtype.itemsize
    mr, vectors = _register_tile(capabilities, ample(m), ceil_div(ample(n), lanes))
    flat = sources.reshape(x, (*batch, m, k))
    x_in_place = mr <= 6 and _is_plain(flat, dtype)  # each row takes an address register
    x_m_major = _is_m_major(flat) and m >= lanes
    transpose_w = transpose_w or n < lanes
    depth = _depth(k, vectors * lanes * dtype.itemsize) if dtype.itemsize == 4 and not is_open(k) else K_BLOCK
    sliced = k * dtype.itemsize > tuning.GEMM_CPU_UNSLICED_BYTES
    store_lanes = 1 if n < lanes else lanes if not divides(2 * lanes, n) or vectors % 2 else 2 * lanes
    tiling = _Tiling(
        dtype, lanes, mr, vectors, transpose_w, x_in_place, x_m_major, k >= lanes, depth, sliced, store_lanes
    )
    mc, nc = (computed(_task_side, side, tiling, prod(batch), m, n, capabilities.compute_units) for side in (0, 1))
    blocks_m, blocks_n = ceil_div(m, mc), ceil_div(n, nc)
    arguments = Arguments(capabilities, largest_offset=sources.largest_offset(x, w, epilogue), divisibility=lanes)
    x = flat if x_in_place or x_m_major else x
    spec = (bind(x, arguments), bind(w, arguments), epilogue.bind(arguments), tiling)
    counts = map(arguments.count, (m, mc, blocks_m, nc, blocks_n))
    planner.launch("matmul", _kernel, (*spec, *counts), arguments, prod(batch) * blocks_m * blocks_n)


def _register_tile(capabilities: Capabilities, m: int, n_vectors: int) -> tuple[int, int]:
    """The rows and vectors that waste least past the end of N, for their speed."""
    speeds = tuning.GEMM_CPU_REGISTER_TILES[capabilities.vector_registers >= 32]
    tiles = [tile for tile in speeds if tile[1] <= 2 or m > tuning.GEMM_CPU_NARROW_MAX_M]
    rows, vectors = min(tiles, key=lambda tile: ceil_div(n_vectors, tile[1]) * tile[1] / speeds[tile])
    return 2 * ceil_div(m, 2 * ceil_div(m, rows)), vectors


def _depth(k: int, row_bytes: int) -> int:
    """The deepest panel that fits the L1 cache and keeps the accuracy bound of 8 + 2 sqrt(K) roundings.

    A sum of n equal terms may be off by n / 3 of them, and so may the sum of n blocks.
    """
    fitting = [depth for depth in tuning.GEMM_CPU_DEPTHS if depth * row_bytes <= tuning.GEMM_CPU_PANEL_BYTES]
    return max((depth for depth in fitting if (depth + k / depth) / 3 <= 8 + 2 * sqrt(k)), default=K_BLOCK)


def _is_m_major(x: Source) -> bool:
    return isinstance(x, Stored) and x.strides[-2] == 1 and x.strides[-1] != 1


def _is_plain(x: Source, dtype: DType) -> bool:
    if not isinstance(x, Stored) or x.dtype is not dtype:
        return False
    return bool(x.strides[-1] == 1 and not divides(_ALIASING_BYTES, x.strides[-2] * dtype.itemsize))


def even_parts(extent: int, unit: int, most: int) -> list[int]:
    """The sizes, in whole units and up to `most`, that cut an extent into nearly equal parts."""
    counts = {ceil_div(extent, size) for size in range(unit, most + 1, unit)}
    return sorted({ceil_div(extent, count * unit) * unit for count in counts})


def _task_side(side: int, tiling: _Tiling, items: int, m: int, n: int, cores: int) -> int:
    return _task_shape(tiling, items, m, n, cores)[side]


@lru_cache(64)
def _task_shape(tiling: _Tiling, items: int, m: int, n: int, cores: int) -> tuple[int, int]:
    """The MC and NC with the least estimated time on this many cores. They do not change the order of any sum."""

    def time(shape: tuple[int, int]) -> float:
        mc, nc = shape
        waves = ceil_div(items * ceil_div(m, mc) * ceil_div(n, nc), cores)
        fetch = tuning.GEMM_CPU_FETCH_COST
        return (waves + 0.1) * (mc + fetch) * (nc + fetch)  # some core always starts a little late

    widest = tuning.GEMM_CPU_MAX_NC_VECTORS * tiling.lanes * (1 if tiling.sliced else 4)
    mcs = even_parts(m, tiling.mr, tiling.max_mc)
    ncs = even_parts(n, tiling.nr, widest)
    return min(product(mcs, ncs), key=time)


class Block(NamedTuple):
    """A task's rows: `height` from `m0` on, in the item of the batch at `outer`."""

    outer: At
    m0: Value
    height: Value
    #: For rows that are gathered, as an expert's are: where each lies in the source.
    lookup: Callable[[Value], Value] | None = None

    def at(self, source: Source, row: Value) -> At:
        """The position of a row. A row past the end is clamped to the last, so loads need no mask."""
        number = ir.assume(self.m0 + ir.minimum(row, self.height - 1), 0)
        number = number if self.lookup is None else self.lookup(number)
        return (*self.outer, *views.unravel(number, source.shape[len(self.outer) : -1]))


def _kernel(
    x: Source,
    w: Source,
    epilogue: Epilogue,
    tiling: _Tiling,
    m: Value,
    mc: Value,
    blocks_m: Value,
    nc: Value,
    blocks_n: Value,
) -> None:
    *batch, n, k_end = w.shape
    nr = tiling.nr
    *outer, block_m, block_n = views.unravel(ir.cast(ir.group_id(), m.dtype), (*batch, blocks_m, blocks_n))
    m0, n0 = flat_id(block_m * mc, m.dtype), flat_id(block_n * nc, m.dtype)
    block = Block(tuple(outer), m0, ir.minimum(mc, m - m0))
    n_stop = ir.minimum(n0 + nc, n)
    tiles = ir.assume((block.height + tiling.mr - 1) // tiling.mr, 1, tiling.max_mc)
    panel = ir.private(tiling.dtype, (tiling.depth + tiling.lanes) * nr)
    kept_columns = tuning.GEMM_CPU_MAX_NC_VECTORS * tiling.lanes if tiling.sliced else nr
    accumulators = ir.private(tiling.dtype, tiling.max_mc * kept_columns)
    for start in ir.loop(0, k_end, tiling.kc):
        stop = ir.minimum(start + tiling.kc, k_end)
        element = _pack_x(x, block, tiling, tiles * tiling.mr, start, stop)
        for column in ir.loop(n0, n_stop, nr):
            # What to prefetch at the end of this slice of these columns: the next columns, else the next slice, else
            # the start of the next task, which this thread is likely to run.
            last = column + nr >= n_stop
            next_column = ir.where(last & (stop < k_end), n0, column + nr)
            next_start = ir.where(last, ir.where(stop < k_end, stop, 0), start)
            for k in ir.loop(start, stop, tiling.depth):
                end = ir.minimum(k + tiling.depth, k_end)
                _pack_panel(w, block.outer, tiling, panel, column, k, end)
                next_panel = ir.where(end < stop, column, next_column), ir.where(end < stop, end, next_start)
                for tile in ir.loop(tiles):
                    row = tile * tiling.mr
                    first = ir.cast((column - n0) * (tiling.max_mc * tiling.sliced) + row * nr, ir.i64)
                    _prefetch(w, block.outer, tiling, *next_panel, tile, tiles)
                    with ir.when((column == n0) & (n <= tuning.GEMM_CPU_PREFETCH_X_MAX_N) & (not tiling.x_m_major)):
                        _prefetch_x(x, block, tiling, row, k)
                    _accumulate(_microkernel(tiling, element, row, panel, k, end), accumulators, first, k == 0)
                    with ir.when(end == k_end):
                        for at in ir.loop(ir.minimum(tiling.mr, block.height - row)):
                            place = block.at(epilogue.target, row + at)
                            _epilogue_store(epilogue, tiling, place, column, n, accumulators, first + at * nr)


#: Reads an element of `x`, given a register tile's first row, a row within that tile, and K.
_Element = Callable[[Value, int, Value], Value]


def _pack_x(x: Source, block: Block, tiling: _Tiling, rows: Value, start: Value, stop: Value) -> _Element:
    """Copy the block's rows of `x` for one slice of K, unless they can be read in place."""
    if tiling.x_in_place:
        assert isinstance(x, Stored)
        wide = replace(x, index=ir.i64)
        return lambda row, at, k: wide[(*block.at(x, row + at), k)]
    if tiling.x_m_major:
        return _pack_x_by_k(x, block, tiling, rows, start, stop)
    pitch = tiling.kc + tiling.lanes
    packed = ir.private(tiling.dtype, tiling.max_mc * pitch)
    for row in ir.loop(rows):
        for place, ks in _k_vectors(tiling, x.shape[-1], start, stop):
            x.prefetch((*block.at(x, row + tuning.GEMM_CPU_PREFETCH_ROWS), ir.lane(ks, 0)))
            packed.store(row * pitch + place, ir.splat(x[(*block.at(x, row), ks)], tiling.lanes))
    return lambda row, at, k: packed[ir.cast(row * pitch - start, ir.i64) + k + (at * pitch + tiling.lanes)]


def _pack_x_by_k(x: Source, block: Block, tiling: _Tiling, rows: Value, start: Value, stop: Value) -> _Element:
    """Each K has a vector of room on either side, since the last vector of M is moved back to end with M."""
    lanes = tiling.lanes
    pitch = (ceil_div(tiling.max_mc, lanes) + 2 | 1) * lanes
    packed = ir.private(tiling.dtype, tiling.kc * pitch)
    for k in ir.loop(start, stop):
        # Rows past the end are zeros, since stale subnormals there would be slow.
        packed.store((k - start) * pitch + rows, ir.splat(ir.cast(0, tiling.dtype), lanes))
        for row in ir.loop(0, block.height, lanes):
            first = ir.assume(ir.minimum(block.m0 + row, x.shape[-2] - lanes), 0)
            x.prefetch((*block.outer, first, k + 2 * tuning.GEMM_CPU_PREFETCH_ROWS))
            packed.store((k - start) * pitch + lanes + first - block.m0, x[(*block.outer, ir.ramp(first, lanes), k)])
    return lambda row, at, k: packed[ir.cast(row - start * pitch, ir.i64) + k * pitch + (at + lanes)]


def _prefetch_x(x: Source, block: Block, tiling: _Tiling, row: Value, start: Value) -> None:
    """Prefetch a register tile's rows, a panel deep, from where they are next read from memory."""
    ahead = start + (tiling.depth if tiling.x_in_place else tiling.kc)
    with ir.when(ahead < x.shape[-1]):
        for at in ir.loop(tiling.mr):
            for k in range(0, tiling.depth, LINE_BYTES // x.dtype.itemsize):
                x.prefetch((*block.at(x, row + at), ahead + k))


def _k_vectors(tiling: _Tiling, k_end: Int, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over K a vector at a time. Yields the vector's place in a packed operand, and its positions along K.

    A packed operand has one vector of room before `start`, since the last vector of K is moved back to end with K.
    """
    for k in ir.loop(start, stop, tiling.lanes):
        k = last_vector(k, k_end, tiling.lanes) if tiling.k_fills_vector else k
        ks = ir.ramp(k, tiling.lanes)
        yield k - start + tiling.lanes, ks if tiling.k_fills_vector else ir.minimum(ks, k_end - 1)


def _prefetch(w: Source, outer: At, tiling: _Tiling, left: Value, start: Value, tile: Value, tiles: Value) -> None:
    """Prefetch one microkernel call's share of the next panel. Its many short runs defeat the hardware prefetcher."""
    runs, length = (tiling.nr, tiling.depth) if tiling.transpose_w else (tiling.depth, tiling.nr)
    for run in ir.loop(tile, runs, tiles):
        for at in range(0, length, LINE_BYTES // w.dtype.itemsize):
            w.prefetch((*outer, left + run, start + at) if tiling.transpose_w else (*outer, left + at, start + run))


def _pack_panel(w: Source, outer: At, tiling: _Tiling, panel: Array, left: Value, start: Value, stop: Value) -> None:
    """Fill the panel as [K][column]."""
    *_, n, k_end = w.shape
    lanes = tiling.lanes
    for offset in ir.loop(0, tiling.nr, lanes):
        first = ir.assume(ir.minimum(left + offset, n - lanes), 0) if tiling.store_lanes > 1 else left + offset
        if not tiling.transpose_w:
            for k in ir.loop(start, stop):
                panel.store(
                    (k - start + lanes) * tiling.nr + offset, ir.splat(w[(*outer, ir.ramp(first, lanes), k)], lanes)
                )
            continue
        for place, ks in _k_vectors(tiling, k_end, start, stop):
            read = (w[(*outer, ir.minimum(first + at, n - 1), ks)] for at in range(lanes))
            for at, vector in enumerate(transpose([ir.splat(ir.cast(each, tiling.dtype), lanes) for each in read])):
                panel.store((place + at) * tiling.nr + offset, vector)


def _microkernel(
    tiling: _Tiling, element: _Element, row: Value, panel: Array, start: Value, stop: Value
) -> list[ir.Variable]:
    """Accumulate one register tile over a panel, by broadcasts of `x` and FMAs. Returns it as [row][vector]."""
    lanes = tiling.lanes
    unroll = 1 if stop.multiple % 2 else 2
    totals = [ir.Variable(ir.cast(0, tiling.dtype), lanes) for _ in range(tiling.vectors * tiling.mr)]
    # With a 64-bit counter that includes the panel's leading room, LLVM addresses all rows from one induction variable.
    for step in ir.loop(ir.cast(start, ir.i64) + lanes, stop + lanes, unroll):
        for k in (step + at for at in range(unroll)):
            columns = [panel.load((k - start) * tiling.nr + offset, lanes) for offset in range(0, tiling.nr, lanes)]
            for at in range(tiling.mr):
                scalar = element(row, at, k - lanes)
                for column, total in zip(columns, totals[at * tiling.vectors :]):
                    total.value = ir.mad(scalar, column, total.value)
    return totals


def _accumulate(totals: list[ir.Variable], accumulators: Array, first: Value, is_first: Value) -> None:
    lanes = totals[0].value.lanes
    with ir.when(~is_first):
        for number, total in enumerate(totals):
            total.value += accumulators.load(first + number * lanes, lanes)
    for number, total in enumerate(totals):
        accumulators.store(first + number * lanes, total.value)


def _epilogue_store(
    epilogue: Epilogue, tiling: _Tiling, row: At, left: Value, n: Int, accumulators: Array, first: Value
) -> None:
    """Store one row of a tile."""
    overlaps = tiling.store_lanes == tiling.lanes and ir.value_of(n).multiple % tiling.lanes
    for column in ir.loop(left, ir.minimum(left + tiling.nr, n), tiling.store_lanes):
        total = accumulators.load(first + (column - left), tiling.store_lanes)
        for line in range(0, tiling.store_lanes, LINE_BYTES // epilogue.target.dtype.itemsize):
            epilogue.target.prefetch((*row, column + tiling.nr + line))
        if overlaps:
            column = last_vector(column, n, tiling.lanes)
            if tiling.dtype.is_float:
                total = ir.where(total == total, total, nan)  # two tasks may write the overlap: give both one NaN
        epilogue.put((*row, ir.ramp(column, tiling.store_lanes) if tiling.store_lanes > 1 else column), total)
