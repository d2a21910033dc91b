"""SIMT GEMM, for any GPU and dtype: shared-memory tiling with register blocking, and no tensor cores.

A workgroup holds K tiles of both operands in shared memory, as [K][row], and each thread accumulates a block of up to
8 x 8 results from them by outer products. The tiles are double buffered: the next one is on its way to registers during
the arithmetic on this one, and is stored to the other buffer after it, so there is one barrier for each. Results too
few to fill the device use split-K.
"""

from collections.abc import Callable, Sequence
from itertools import product
from math import isqrt, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, DType, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, floor_power
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import Epilogue, Source
from opwright.kernels.matmul import split_k
from opwright.kernels.matmul.operands import K_BLOCK, Matrix
from opwright.sizes import ample, computed, divides, gcd, most, typical

#: The elements in one wide load from shared memory. Rows there are padded by as many.
_LANES = 4


class _Tile(NamedTuple):
    m: int
    n: int
    k: int
    #: A thread's block of accumulators.
    block_m: int
    block_n: int

    @property
    def threads(self) -> int:
        return self.m // self.block_m * self.n // self.block_n

    def shared_bytes(self, dtype: DType) -> int:
        return 2 * self.k * (self.m + self.n + 2 * _LANES) * dtype.itemsize


class _Loads(NamedTuple):
    """A thread reads an operand in vectors of `lanes`, along K or else along its rows."""

    k_major: bool
    lanes: int


class _Tiling(NamedTuple):
    dtype: DType
    tile: _Tile
    loads: tuple[_Loads, _Loads]
    store_lanes: int
    #: K may end within a tile.
    k_tail: bool
    split: bool
    #: If each element is a word of four bytes, the range of those of `x`. Words are multiplied by `dp4a`.
    byte_range: tuple[int, int] | None


class _Counts(NamedTuple):
    m: Value
    tiles_n: Value
    tiles_m: Value
    splits: Value
    split_length: Value
    #: The terms in a block of the blocked sum.
    block_length: Value


def plan(
    planner: Planner,
    x: Source,
    w: Source,
    epilogue: Epilogue,
    dtype: DType,
    k_major: tuple[bool, bool],
    byte_range: tuple[int, int] | None = None,
) -> None:
    *batch, n, k = w.shape
    m = prod(x.shape[len(batch) : -1])
    usual = (typical(prod(batch)), ample(m), ample(n), typical(k))
    tile, splits = _choose(planner.capabilities, dtype, *usual)
    length = most(1, ceil_div(k, splits * tile.k)) * tile.k
    splits = most(1, ceil_div(k, length)) if splits > 1 else 1
    store_lanes = _LANES if divides(_LANES, n) else 1
    loads = (_loads(x, len(batch), k_major[0], _LANES), _loads(w, len(batch), k_major[1], store_lanes))
    k_tail = not divides(tile.k, k) or not _is_large(*usual)  # so that small products share kernels
    tiling = _Tiling(dtype, tile, loads, store_lanes, k_tail, splits > 1, byte_range)
    final = epilogue
    partial = None
    if splits > 1:
        epilogue, partial = split_k.partial_results(final, splits)
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(x, w, epilogue), divisibility=4)
    grid = (ceil_div(n, tile.n), ceil_div(m, tile.m), splits)
    lengths = (arguments.count(length, tile.k), arguments.count(computed(_block_length, k), tile.k))
    counts = _Counts._make((*map(arguments.count, (m, *grid)), *lengths))
    spec = (bind(x, arguments), bind(w, arguments), epilogue.bind(arguments), tiling, counts)
    terms = (*batch, m, n, k, tuning.GEMM_SIMT_WIDE_TERM_COST if dtype.itemsize == 8 else 1)
    planner.launch("matmul", _kernel, spec, arguments, prod(batch) * prod(grid), tile.threads, terms)
    if partial is not None:
        split_k.plan_combine(planner, partial, final)


def _block_length(k: int) -> int:
    """The bound on a sum's error grows as the root of its length, so a longer sum may have longer blocks."""
    return max(K_BLOCK, floor_power(2 * isqrt(k) + 1))


def _loads(source: Source, batch_axes: int, k_major: bool, most_rows: int) -> _Loads:
    if k_major or source.ndim < batch_axes + 2:
        return _Loads(True, gcd(source.shape[-1], _LANES))
    return _Loads(False, gcd(source.shape[-2], sources.aligned_lanes(source, -2, most_rows)))


def _choose(capabilities: Capabilities, dtype: DType, batch: int, m: int, n: int, k: int) -> tuple[_Tile, int]:
    """The tile, and the splits of K, with which the busiest compute unit finishes first."""
    units = capabilities.compute_units
    times = tuning.for_device(capabilities, "GEMM_SIMT_TIMES")

    def nanoseconds(choice: tuple[_Tile, int]) -> float:
        tile, splits = choice
        alone, among_others = times[tile]
        groups = batch * ceil_div(m, tile.m) * ceil_div(n, tile.n) * splits
        terms = ceil_div(k, splits * tile.k) * tile.k + tuning.GEMM_SIMT_START_TERMS
        combining = tuning.GEMM_SIMT_COMBINE_NS + batch * m * n * splits / units if splits > 1 else 0
        return float(terms * ((alone - among_others) + ceil_div(groups, units) * among_others) + combining)

    tiles = _tiles(capabilities, dtype, _is_large(batch, m, n, k))
    counts = [count for count in tuning.GEMM_SIMT_SPLITS if count == 1 or (dtype is ir.f32 and count * K_BLOCK <= k)]
    return min(product(tiles, counts), key=nanoseconds)


def _is_large(*extents: int) -> bool:
    return prod(extents) >= tuning.GEMM_SIMT_LARGE_BLOCKS_MIN_TERMS


def _tiles(capabilities: Capabilities, dtype: DType, large_blocks: bool) -> list[_Tile]:
    """Those that the device has room for. Elements of 64 bits would take too many registers in large blocks."""
    return [
        tile
        for tile in map(_Tile._make, tuning.for_device(capabilities, "GEMM_SIMT_TIMES"))
        if tile.threads <= capabilities.max_group_size
        and tile.shared_bytes(dtype) <= capabilities.shared_bytes
        and (tile.block_m == tile.block_n == _LANES or (large_blocks and dtype.itemsize == 4))
        and tile.block_m * tile.block_n <= tuning.within_registers(capabilities, tuning.GEMM_SIMT_MAX_BLOCK)
    ]


class _Operand:
    """One operand's way from memory to a thread's registers, through two buffers in shared memory."""

    def __init__(
        self, matrix: Matrix, row_at: Callable[[Value], Value], height: int, loads: _Loads, tiling: _Tiling
    ) -> None:
        """`row_at` gives the matrix's row for a row of the tile."""
        self.matrix = matrix
        self.row_at = row_at
        self.loads = loads
        self.tiling = tiling
        self.pitch = height + _LANES
        self.shared = ir.shared(tiling.dtype, 2 * tiling.tile.k * self.pitch)
        lines, length = (height, tiling.tile.k) if loads.k_major else (tiling.tile.k, height)
        places = views.deal_tile(lines, length, loads.lanes)
        #: The row and the K, within the tile, of each vector that this thread loads.
        self.places = places if loads.k_major else [(row, k) for k, row in places]
        self.registers: list[ir.Variable] = []

    def fetch(self, start: Value) -> None:
        """Load this thread's share of the tile that begins at `start`. Positions past an edge are clamped."""
        vectors = [ir.splat(self._vector(self.row_at(row), start + k), self.loads.lanes) for row, k in self.places]
        if self.matrix.source.dtype.is_half and self.loads.lanes > 1:  # to unpack them now would be to wait for them
            vectors = [ir.bitcast(vector, ir.u32) for vector in vectors]
        self.registers = self.registers or [ir.Variable(ir.cast(0, each.dtype), each.lanes) for each in vectors]
        for register, vector in zip(self.registers, vectors):
            register.value = vector

    def _vector(self, row: Value, k: Value) -> Value:
        source = self.matrix.source
        k_major, lanes = self.loads
        if self.tiling.k_tail:
            k = ir.assume(ir.minimum(k, source.shape[-1] - (lanes if k_major else 1)), 0)
        if k_major:
            return source[(*self.matrix.at(row), ir.ramp(k, lanes))]
        *outer, last = self.matrix.at(ir.minimum(row, self.matrix.rows - lanes))
        return source[(*outer, ir.ramp(ir.assume(last, 0, None, lanes), lanes), k)]

    def stash(self, start: Value, buffer: Value) -> None:
        """Store what `fetch` loaded to a buffer, with zeros past the end of K."""
        k_major, lanes = self.loads
        for (row, k), register in zip(self.places, self.registers):
            value = register.value
            value = value if value.lanes == lanes else ir.bitcast(value, self.matrix.source.dtype)
            value = ir.cast(value, self.tiling.dtype)
            if self.tiling.k_tail:
                value = ir.where(start + k < self.matrix.source.shape[-1], value, 0)
            offsets = ir.ramp(0, lanes) * (self.pitch if k_major else 1)
            self.shared[self._offset(buffer, k) + row + offsets] = value

    def fragment(self, buffer: Value, k: ir.Int, rows: Sequence[Value]) -> Value:
        """At one K, the vectors that begin at these rows."""
        return ir.concatenate([self.shared.load(self._offset(buffer, k) + row, _LANES) for row in rows])

    def _offset(self, buffer: Value, k: ir.Int) -> Value:
        return buffer * (self.tiling.tile.k * self.pitch) + k * self.pitch


def _kernel(x: Source, w: Source, epilogue: Epilogue, tiling: _Tiling, counts: _Counts) -> None:
    tile = tiling.tile
    *batch, n, k = w.shape
    index = counts.m.dtype
    grid = (counts.splits if tiling.split else 1, *batch, counts.tiles_n, counts.tiles_m)
    split, *outer, tile_n, tile_m = views.unravel(ir.cast(ir.group_id(), index), grid)
    m0 = flat_id(tile_m * tile.m, index)
    n0 = flat_id(tile_n * tile.n, index)

    def column_at(place: Value) -> Value:
        """Without wide stores the tile's columns are interleaved, so that neighbouring threads store to neighbours."""
        if tiling.store_lanes > 1:
            return n0 + place
        threads = tile.n // tile.block_n
        run, thread, lane = views.unravel(place, (tile.block_n // _LANES, threads, _LANES))
        return n0 + (run * _LANES + lane) * threads + thread

    left = _Operand(Matrix(x, tuple(outer), counts.m), lambda row: m0 + row, tile.m, tiling.loads[0], tiling)
    right = _Operand(Matrix(w, tuple(outer), n), column_at, tile.n, tiling.loads[1], tiling)
    rows, columns = _thread_block(tile)
    first = flat_id(split * counts.split_length, index)
    span = (first, ir.minimum(first + counts.split_length, k), counts.block_length)
    totals = _zeros(tiling)
    if ir.value_of(k).high:
        _accumulate(totals, (left, right), (rows, columns), tiling, *span)
    for number, total in enumerate(totals):
        row = m0 + rows[number // _LANES] + number % _LANES
        for at in range(0, tile.block_n, tiling.store_lanes):
            column = column_at(columns[at // _LANES] + at % _LANES)
            with ir.when((row < counts.m) & (column < n)):
                position = (*(split,) * tiling.split, *left.matrix.at(row), ir.ramp(column, tiling.store_lanes))
                epilogue.put(position, ir.shuffle(total.value, range(at, at + tiling.store_lanes)))


def _thread_block(tile: _Tile) -> tuple[list[Value], list[Value]]:
    """The first row and the first column of each of this thread's runs of `_LANES`, within the tile.

    A warp covers 4 x 8 threads in Z order. Neighbouring threads then share their wide loads from shared memory, which
    halves the cycles that each takes.
    """
    extents = {"m": tile.m // tile.block_m, "n": tile.n // tile.block_n}
    places = dict.fromkeys(extents, ir.value_of(0))
    covered = dict.fromkeys(extents, 1)
    rest = ir.thread_id()
    for axis, limit in (("m", 2), ("n", 8), ("m", 2), ("n", extents["n"]), ("m", extents["m"])):
        count = min(limit, extents[axis] // covered[axis])
        places[axis] += rest % count * covered[axis]
        covered[axis] *= count
        rest //= count
    rows = [places["m"] * _LANES + at for at in range(0, tile.m, extents["m"] * _LANES)]
    return rows, [places["n"] * _LANES + at for at in range(0, tile.n, extents["n"] * _LANES)]


def _zeros(tiling: _Tiling) -> list[ir.Variable]:
    return [ir.Variable(ir.cast(0, tiling.dtype), tiling.tile.block_n) for _ in range(tiling.tile.block_m)]


def _accumulate(
    totals: list[ir.Variable],
    operands: Sequence[_Operand],
    block: Sequence[list[Value]],
    tiling: _Tiling,
    first: Value,
    stop: Value,
    block_length: Value,
) -> None:
    """The main loop. Each step's fragments are read from shared memory one step ahead of their arithmetic."""
    tile_k = tiling.tile.k
    last = ir.assume((stop - 1) // tile_k * tile_k, 0)
    buffer = ir.Variable(0)
    for operand in operands:
        operand.fetch(first)

    def advance(start: Value, to_buffer: Value) -> None:
        """The loads come before the barrier, or a compiler would delay them until just before their use."""
        for operand in operands:
            operand.stash(start, to_buffer)
        for operand in operands:
            operand.fetch(ir.minimum(start + tile_k, last))
        ir.barrier()

    advance(first, ir.value_of(0))
    fragments = [ir.Variable(operand.fragment(ir.value_of(0), 0, rows)) for operand, rows in zip(operands, block)]

    def step(sums: list[ir.Variable], next_buffer: Value, next_k: ir.Int) -> None:
        a, b = (fragment.value for fragment in fragments)
        for fragment, operand, rows in zip(fragments, operands, block):
            fragment.value = operand.fragment(next_buffer, next_k, rows)
        for row, each in enumerate(sums):
            if tiling.byte_range:
                each.value = ir.dot(each.value, [ir.lane(a, row)], [b], *tiling.byte_range)
            else:
                each.value = ir.mad(ir.lane(a, row), b, each.value)

    def run(sums: list[ir.Variable], start: Value, end: Value) -> None:
        for current in ir.loop(start, end, tile_k, unroll=0, runs=True):
            this = ir.assume(buffer.value, 0, 1)
            for k in ir.loop(1, tile_k, unroll=tile_k):
                step(sums, this, k)
            advance(current + tile_k, 1 - this)
            step(sums, 1 - this, 0)
            buffer.value = 1 - this

    if not tiling.dtype.is_float:
        run(totals, first, stop)
        return
    for start in ir.loop(first, stop, block_length, runs=True):
        sums = _zeros(tiling)
        run(sums, start, ir.minimum(start + block_length, stop))
        for total, each in zip(totals, sums):
            total.value += each.value
