"""Float32 GEMM and implicit GEMM convolution on a CPU, with weights that were packed once, when the plan was made.

The weights are panels of [K][NR], so the microkernel streams them in order. It broadcasts `x` from where it lies. A row
of `x` may be several runs of memory, as a convolution's patch is, so no im2col matrix is formed either.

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
from opwright.sizes import typical

#: The rows of a register tile. Rows are dealt out evenly, so the last tile is never left with only one or two.
_HEIGHTS = (6, 5, 4)
_MR = _HEIGHTS[0]
_LINE = LINE_BYTES // 4


class _Tiling(NamedTuple):
    nr: int
    #: How many of the axes of `x` are rows. The others are K, and the last of those is a contiguous run.
    row_axes: int
    unroll: int
    #: Columns that the epilogue stores at once, and whether some are left over.
    store_lanes: int
    has_tail: bool


class _Counts(NamedTuple):
    tiles: Value
    #: Register tiles and panels in a task.
    task_tiles: Value
    task_panels: Value
    #: A block of the blocked sum has this many runs, and this many terms of each.
    block_runs: Value
    depth: Value


def panel_width(capabilities: Capabilities, n: int) -> int:
    """The NR that wastes least past the end of N, for its speed."""
    speeds = tuning.GEMM_PACKED_CPU_VECTORS[capabilities.vector_registers >= 32]
    widths = {vectors * capabilities.vector_lanes: speed for vectors, speed in speeds.items()}
    return min(widths, key=lambda nr: ceil_div(n, nr) * nr / widths[nr])


def plan(planner: Planner, epilogue: Epilogue, x: Stored, panels: Stored, row_axes: int) -> None:
    """`x` is [rows..., runs..., run], `panels` is [panels, K, NR], and the result is [M, N]."""
    capabilities = planner.capabilities
    m, n = epilogue.target.shape
    count, k, nr = panels.shape
    run = x.shape[-1]
    unroll = next(each for each in (4, 3, 2, 1) if run % each == 0)
    lanes = capabilities.vector_lanes
    store_lanes = 2 * lanes if n % (2 * lanes) == 0 and nr % (2 * lanes) == 0 else lanes
    tiling = _Tiling(nr, row_axes, unroll, store_lanes, n % lanes != 0)
    tiles = ceil_div(m, _MR)
    blocks_m = ceil_div(tiles, tuning.GEMM_PACKED_CPU_TASK_TILES)
    task_panels = _task_panels(capabilities, blocks_m, count, k, nr)
    arguments = Arguments(capabilities, largest_offset=sources.largest_offset(x, panels, epilogue), divisibility=lanes)
    block_runs, depth = _sum_block(k, run, unroll)
    counts = _Counts(
        *map(arguments.count, (tiles, ceil_div(tiles, blocks_m), task_panels, block_runs)),
        arguments.count(depth, unroll),
    )
    spec = (bind(x, arguments), bind(panels, arguments), epilogue.bind(arguments), tiling, counts)
    planner.launch("packed matmul", _kernel, spec, arguments, blocks_m * ceil_div(count, task_panels))


def _task_panels(capabilities: Capabilities, blocks_m: int, count: int, k: int, nr: int) -> int:
    fitting = min(tuning.GEMM_PACKED_CPU_TASK_BYTES // (4 * k * nr), tuning.GEMM_PACKED_CPU_MAX_NC // nr)
    wanted_tasks = tuning.GEMM_PACKED_CPU_TASKS * capabilities.compute_units
    parts = max(ceil_div(count, max(fitting, 1)), min(count, ceil_div(wanted_tasks, typical(blocks_m))))
    return ceil_div(count, parts)


def _sum_block(k: int, run: int, unroll: int) -> tuple[int, int]:
    """The runs and the terms of each in the fewest blocks that keep the accuracy bound of 8 + 2 sqrt(K) roundings.

    A sum of n equal terms may be off by n / 3 of them, and so may the sum of n blocks.
    """
    allowed = 3 * (8 + 2 * sqrt(k))
    longest = int(allowed / 2 + sqrt(allowed**2 / 4 - 2 * k)) // unroll * unroll  # short blocks may double their count
    if run <= longest:
        return ceil_div(k // run, ceil_div(k // run, longest // run)), run
    return 1, ceil_div(run, ceil_div(run, longest) * unroll) * unroll


def _kernel(x: Stored, panels: Stored, epilogue: Epilogue, tiling: _Tiling, counts: _Counts) -> None:
    m, n = epilogue.target.shape
    count, k, _ = panels.shape
    index = counts.tiles.dtype
    blocks_n = ir.assume((count + counts.task_panels - 1) // counts.task_panels, 1)
    group = ir.cast(ir.group_id(), index)
    first_tile = flat_id(group // blocks_n * counts.task_tiles, index)
    first_panel = flat_id(group % blocks_n * counts.task_panels, index)
    tiles = ir.assume(ir.minimum(counts.task_tiles, counts.tiles - first_tile), 0)
    stop_panel = ir.minimum(first_panel + counts.task_panels, count)
    panel_size = ir.cast(k, ir.i64) * tiling.nr
    # Each tile prefetches its share of the panels that follow, which are the first ones again after the last.
    share = ir.assume((tiling.nr * tiling.unroll + tiles - 1) // ir.maximum(tiles, 1), 0)
    ahead = ir.where(stop_panel < count, stop_panel, 0) * panel_size
    prefetched = ir.Variable(ahead)
    sums = ir.private(ir.f32, _MR * _PITCH)
    least, longer = m // counts.tiles, m % counts.tiles
    for tile in ir.loop(first_tile, first_tile + tiles):
        top = flat_id(tile * least + ir.minimum(tile, longer), index)
        height = least + ir.cast(tile < longer, index)
        rows = [_offset(x, 0, tiling.row_axes, top + ir.minimum(at, height - 1)) for at in range(_MR)]
        for panel in ir.loop(first_panel, stop_panel):
            _prefetch_epilogue(epilogue, top, height, panel * tiling.nr, tiling.nr)
            place = _Place(rows, panel * panel_size, ir.cast(panel - first_panel, ir.i64) * tiling.nr)
            for mr in _HEIGHTS:
                with ir.when(ir.maximum(height, _HEIGHTS[-1]) == mr):
                    _tile(x, panels, tiling, counts, place._replace(rows=rows[:mr]), sums, prefetched, share)
        left = flat_id(first_panel * tiling.nr, index)
        for row in ir.loop(height):
            _store_row(epilogue, tiling, top + row, left, ir.minimum(stop_panel * tiling.nr, n), sums, row * _PITCH)


_PITCH = tuning.GEMM_PACKED_CPU_MAX_NC + _LINE


class _Place(NamedTuple):
    """A register tile's offsets: of its rows in `x`, of its panel, and of its first column in the sums."""

    rows: list[Value]
    panel: Value
    column: Value


def _offset(x: Stored, first_axis: int, stop_axis: int, number: Value) -> Value:
    """Of a position on some axes of `x`, which is given by its row-major number."""
    position = views.unravel(ir.assume(number, 0), x.shape[first_axis:stop_axis])
    return sum((ir.cast(i, ir.i64) * step for i, step in zip(position, x.strides[first_axis:])), ir.cast(0, ir.i64))


def _tile(
    x: Stored,
    panels: Stored,
    tiling: _Tiling,
    counts: _Counts,
    place: _Place,
    sums: Array,
    prefetched: ir.Variable,
    share: Value,
) -> None:
    """The microkernel: one register tile over all of K, by broadcasts of `x` and FMAs."""
    lanes = ir.capabilities().vector_lanes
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
                weights = place.panel + ir.cast(number, ir.i64) * run * tiling.nr
                for k in ir.loop(ir.cast(start, ir.i64), stop, tiling.unroll, unroll=0, runs=True):
                    for line in range(0, tiling.nr * tiling.unroll, _LINE):
                        panels.buffer.prefetch(prefetched.value + line)
                    prefetched.value += share
                    for at in range(tiling.unroll):
                        _step(
                            x.buffer,
                            [row + k + at for row in rows],
                            panels.buffer,
                            weights + k * tiling.nr + at * tiling.nr,
                            totals,
                        )
            with ir.when((first_run > 0) | (start > 0)):
                for cell, total in zip(cells, totals):
                    total.value += sums.load(cell, lanes)
            for cell, total in zip(cells, totals):
                sums.store(cell, total.value)


def _step(x: Array, rows: list[Value], panels: Array, weights: Value, totals: list[ir.Variable]) -> None:
    lanes = totals[0].value.lanes
    vectors = len(totals) // len(rows)
    columns = [panels.load(weights + at * lanes, lanes) for at in range(vectors)]
    for number, row in enumerate(rows):
        scalar = x[row]
        for column, total in zip(columns, totals[number * vectors :]):
            total.value = ir.mad(scalar, column, total.value)


def _prefetch_epilogue(epilogue: Epilogue, top: Value, height: Value, left: Value, nr: int) -> None:
    """Prefetch a tile of the result, and of any residual."""
    parts = (part for part in dict.fromkeys(sources.elementwise_parts(epilogue.source)) if isinstance(part, Stored))
    matrices = [epilogue.target, *(part for part in parts if not isinstance(part.strides[0], int))]
    for row in ir.loop(top, top + height):
        for matrix in matrices:
            for column in range(0, nr, LINE_BYTES // matrix.dtype.itemsize):
                matrix.prefetch((row, left + column))


def _store_row(
    epilogue: Epilogue, tiling: _Tiling, row: Value, left: Value, right: Int, sums: Array, first: Value
) -> None:
    lanes = tiling.store_lanes
    whole = right - (right - left) % lanes if tiling.has_tail else right
    for column in ir.loop(left, whole, lanes):
        epilogue.put((row, ir.ramp(column, lanes)), sums.load(first + (column - left), lanes))
    for column in ir.loop(ir.assume(whole, 0), right) if tiling.has_tail else ():
        epilogue.put((row, column), sums[first + (column - left)])
