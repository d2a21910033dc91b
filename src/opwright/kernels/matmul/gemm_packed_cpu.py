"""Float32 GEMM and implicit GEMM convolution on a CPU, with weights that were packed once, when the plan was made.

The weights are panels of [K][two vectors], so the microkernel streams them in order. It broadcasts `x` from where it
lies. A row of `x` may be several runs of memory, as a convolution's patch is, so no im2col matrix is formed either.

A task takes a block of rows by a few panels, which stay in the L2 cache. For each register tile of rows it goes through
all of those panels, and then runs the epilogue along whole rows. Meanwhile it prefetches the next task's panels: with
few rows, the weights' way from memory is all that counts. One kernel serves any number of rows.
"""

from math import prod, sqrt
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import LINE_BYTES, Epilogue, Stored
from opwright.sizes import computed

#: The rows of a register tile. Rows are dealt out evenly, so the last tile is never left with only one or two.
_HEIGHTS = (6, 5, 4)
_MR = _HEIGHTS[0]
_LINE = LINE_BYTES // 4
#: Of a register tile's rows of sums.
_PITCH = tuning.GEMM_PACKED_CPU_MAX_NC + _LINE


class _Tiling(NamedTuple):
    #: The columns of a register tile, which are one panel or two. Those are a *strip*.
    nr: int
    #: How many of the axes of `x` are rows. The others are K, and the last of those is a contiguous run.
    row_axes: int
    unroll: int


class _Counts(NamedTuple):
    tiles: Value
    #: Register tiles and strips in a task.
    task_tiles: Value
    task_strips: Value
    #: A block of the blocked sum has this many runs, and this many terms of each.
    block_runs: Value
    depth: Value


def panel_width(capabilities: Capabilities) -> int:
    return 2 * capabilities.vector_lanes


def strip_width(capabilities: Capabilities, n: int) -> int:
    """The NR that wastes least past the end of N, for its speed."""
    speeds = tuning.GEMM_PACKED_CPU_PANELS[capabilities.vector_registers >= 32]
    widths = {panels * panel_width(capabilities): speed for panels, speed in speeds.items()}
    return min(widths, key=lambda nr: ceil_div(n, nr) * nr / widths[nr])


def plan(planner: Planner, epilogue: Epilogue, x: Stored, panels: Stored, row_axes: int, runs: int = 1) -> None:
    """`x` is [rows..., runs..., run], `panels` is [panels, K or more, width], and the result is [M, N].

    `runs` is a run-time size that is 0 for a call in which the launch is left out.
    """
    capabilities = planner.capabilities
    m, n = epilogue.target.shape
    k = prod(x.shape[row_axes:])
    nr = strip_width(capabilities, n)
    strips = ceil_div(n, nr)
    unroll = next(each for each in (4, 3, 2, 1) if x.shape[-1] % each == 0)
    tiles = ceil_div(m, _MR)
    blocks_m = ceil_div(tiles, tuning.GEMM_PACKED_CPU_TASK_TILES)
    task_strips = computed(_task_strips, capabilities.compute_units, blocks_m, strips, k, nr)
    largest_offset = sources.largest_offset(x, panels, epilogue)
    arguments = Arguments(capabilities, largest_offset=largest_offset, divisibility=panel_width(capabilities))
    block_runs, depth = _sum_block(k, x.shape[-1], unroll)
    sizes = (tiles, ceil_div(tiles, blocks_m), task_strips, block_runs, depth)
    counts = _Counts(*map(arguments.count, sizes, (1, 1, 1, 1, unroll)))
    tiling = _Tiling(nr, row_axes, unroll)
    spec = (bind(x, arguments), bind(panels, arguments), epilogue.bind(arguments), tiling, counts)
    planner.launch("matmul", _kernel, spec, arguments, blocks_m * ceil_div(strips, task_strips) * runs)


def _task_strips(cores: int, blocks_m: int, strips: int, k: int, nr: int) -> int:
    fitting = min(tuning.GEMM_PACKED_CPU_TASK_BYTES // (4 * k * nr), tuning.GEMM_PACKED_CPU_MAX_NC // nr)
    wanted_tasks = tuning.GEMM_PACKED_CPU_TASKS * cores
    parts = max(ceil_div(strips, max(fitting, 1)), min(strips, ceil_div(wanted_tasks, blocks_m)))
    return ceil_div(strips, parts)


def _sum_block(k: int, run: int, unroll: int) -> tuple[int, int]:
    """The runs and the terms of each in the fewest blocks that keep the accuracy bound of 8 + 2 sqrt(K) roundings.

    A sum of n equal terms may be off by n / 3 of them, and so may the sum of n blocks.
    """
    allowed = 3 * (8 + 2 * sqrt(k))
    longest = int(allowed / 2 + sqrt(allowed**2 / 4 - 2 * k)) // unroll * unroll  # short blocks may double their count
    if run <= longest:
        return ceil_div(k // run, ceil_div(k // run, longest // run)), run
    return 1, ceil_div(run, ceil_div(run, longest) * unroll) * unroll


class _Prefetcher:
    """Goes through the weights of the next task, a few lines in each iteration of the microkernel."""

    def __init__(self, weights: Array, start: Value, length: Value, share: Value) -> None:
        self._weights = weights
        self._next = ir.Variable(start)
        self._stop = start + length
        self._share = ir.cast((share + _LINE - 1) // _LINE * _LINE, ir.i64)

    def advance(self) -> None:
        first = self._next.value
        self._next.value = stop = ir.minimum(first + self._share, self._stop)
        for line in ir.loop(first, stop, _LINE, unroll=0):
            self._weights.prefetch(line)


class _Place(NamedTuple):
    """A register tile's offsets: of its rows in `x`, of its panels, and of its first column in the sums."""

    rows: list[Value]
    panels: list[Value]
    column: Value


def _kernel(x: Stored, panels: Stored, epilogue: Epilogue, tiling: _Tiling, counts: _Counts) -> None:
    m, n = epilogue.target.shape
    nr = tiling.nr
    width = panel_width(ir.capabilities())
    strips = (n + nr - 1) // nr
    index = counts.tiles.dtype
    blocks_n = ir.assume((strips + counts.task_strips - 1) // counts.task_strips, 1)
    group = ir.cast(ir.group_id(), index)
    first_tile = flat_id(group // blocks_n * counts.task_tiles, index)
    first_strip = flat_id(group % blocks_n * counts.task_strips, index)
    tiles = ir.minimum(counts.task_tiles, counts.tiles - first_tile)
    stop_strip = ir.minimum(first_strip + counts.task_strips, strips)
    depth = ir.cast(panels.shape[1], ir.i64)
    ahead = ir.where(stop_strip < strips, stop_strip, 0)  # after the last come the first ones again
    length = ir.where(blocks_n > 1, counts.task_strips, 0) * depth * nr
    share = (nr * tiling.unroll + tiles - 1) // ir.maximum(tiles, 1)
    prefetcher = _Prefetcher(panels.buffer, ahead * depth * nr, length, share)
    sums = ir.private(ir.f32, _MR * _PITCH)
    least, longer = m // counts.tiles, m % counts.tiles
    for tile in ir.loop(first_tile, first_tile + tiles):
        top = flat_id(tile * least + ir.minimum(tile, longer), index)
        height = least + ir.cast(tile < longer, index)
        rows = [_offset(x, 0, tiling.row_axes, top + ir.minimum(at, height - 1)) for at in range(_MR)]
        for strip in ir.loop(first_strip, stop_strip):
            for row in ir.loop(top, top + height):
                prefetch_results(epilogue, row, strip * nr, nr)
            starts = [(strip * nr + column) * depth for column in range(0, nr, width)]
            column = ir.cast(strip - first_strip, ir.i64) * nr
            for mr in _HEIGHTS:
                with ir.when(ir.maximum(height, _HEIGHTS[-1]) == mr):
                    _tile(x, panels.buffer, tiling, counts, _Place(rows[:mr], starts, column), sums, prefetcher)
        left = flat_id(first_strip * nr, index)
        for row in ir.loop(height):
            _store_row(epilogue, top + row, left, ir.minimum(stop_strip * nr, n), sums, row * _PITCH)


def _offset(x: Stored, first_axis: int, stop_axis: int, number: Value) -> Value:
    """Of a position on some axes of `x`, which is given by its row-major number."""
    position = views.unravel(ir.assume(number, 0), x.shape[first_axis:stop_axis])
    return sum((ir.cast(i, ir.i64) * step for i, step in zip(position, x.strides[first_axis:])), ir.cast(0, ir.i64))


def _tile(
    x: Stored, weights: Array, tiling: _Tiling, counts: _Counts, place: _Place, sums: Array, prefetcher: _Prefetcher
) -> None:
    """The microkernel: one register tile over all of K, by broadcasts of `x` and FMAs."""
    lanes = ir.capabilities().vector_lanes
    width = panel_width(ir.capabilities())
    run = x.shape[-1]
    runs = prod(x.shape[tiling.row_axes : -1])
    cells = [place.column + row * _PITCH + at for row in range(len(place.rows)) for at in range(0, tiling.nr, lanes)]
    for first_run in ir.loop(0, runs, counts.block_runs, runs=True):
        for start in ir.loop(0, run, counts.depth, runs=True):
            totals = [ir.Variable(0.0, lanes) for _ in cells]
            stop = ir.cast(ir.minimum(start + counts.depth, run), ir.i64)
            for number in ir.loop(first_run, ir.minimum(first_run + counts.block_runs, runs), runs=True):
                along = _offset(x, tiling.row_axes, x.ndim - 1, number)
                rows = [row + along for row in place.rows]
                panels = [panel + ir.cast(number, ir.i64) * run * width for panel in place.panels]
                for k in ir.loop(ir.cast(start, ir.i64), stop, tiling.unroll, unroll=0, runs=True):
                    prefetcher.advance()
                    for at in range(tiling.unroll):
                        starts = [panel + k * width + (at * width + half) for panel in panels for half in (0, lanes)]
                        columns = [weights.load(each, lanes) for each in starts]
                        _step(x.buffer, [row + k + at for row in rows], columns, totals)
            with ir.when((first_run > 0) | (start > 0)):
                for cell, total in zip(cells, totals):
                    total.value += sums.load(cell, lanes)
            for cell, total in zip(cells, totals):
                sums.store(cell, total.value)


def _step(x: Array, rows: list[Value], columns: list[Value], totals: list[ir.Variable]) -> None:
    for number, row in enumerate(rows):
        scalar = x[row]
        for column, total in zip(columns, totals[number * len(columns) :]):
            total.value = ir.mad(scalar, column, total.value)


def prefetch_results(epilogue: Epilogue, row: Value, left: Value, count: int) -> None:
    """Prefetch a part of a row of the result, and of any residual."""
    parts = (part for part in dict.fromkeys(sources.elementwise_parts(epilogue.source)) if isinstance(part, Stored))
    for matrix in (epilogue.target, *(part for part in parts if not isinstance(part.strides[0], int))):
        for column in range(0, count, LINE_BYTES // matrix.dtype.itemsize):
            matrix.prefetch((row, left + column))


def store_columns(epilogue: Epilogue, row: Value, left: Value, vectors: list[Value]) -> None:
    """Run the epilogue on a row of a panel, which may pass the end of N."""
    n = epilogue.target.shape[1]
    lanes = vectors[0].lanes
    count = len(vectors) * lanes
    if ir.value_of(n).multiple % count == 0:
        for at, vector in enumerate(vectors):
            epilogue.put((row, ir.ramp(left + at * lanes, lanes)), vector)
        return
    sums = ir.private(ir.f32, count)
    for at, vector in enumerate(vectors):
        sums.store(at * lanes, vector)
    _store_row(epilogue, row, left, ir.minimum(left + count, n), sums, 0)


def _store_row(epilogue: Epilogue, row: Value, left: Value, right: Value, sums: Array, first: Int) -> None:
    """Where N is not whole panels, narrower vectors and then single columns take the rest."""
    width = panel_width(ir.capabilities())
    is_whole = ir.value_of(epilogue.target.shape[1]).multiple % width == 0
    start = left
    for lanes in (width,) if is_whole else (width // 2, width // 4, 1):
        stop = right if is_whole else ir.assume(right - (right - start) % lanes, 0)
        for column in ir.loop(start, stop, lanes):
            epilogue.put((row, ir.ramp(column, lanes)), sums.load(first + (column - left), lanes))
        start = stop
