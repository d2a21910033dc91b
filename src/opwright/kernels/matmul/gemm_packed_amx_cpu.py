"""Float32 GEMM and implicit GEMM convolution on AMX, with the packed weights of `gemm_packed_cpu.py`.

A task takes a block of rows by some panels, a *chunk* at a time, which is a slice of K of one panel. It splits its rows
of `x` into planes of bf16, unless many tasks or taps need them: then a launch before does (`conv/planes_cpu.py`). The
weights stay float32, since their planes would be half as many bytes again to store and to stream.

It is software-pipelined. While the tiles multiply one chunk, the vector units split the next, prefetch the one after,
and add up the sums of the microkernel's call before, or run the epilogue on them. That work is dealt out in small
parts between the tile instructions, since the core looks only a few of those ahead.

An infinity does not survive a split, so a row with a sum that is not finite is computed again without tiles.
"""

from functools import lru_cache, partial
from itertools import product
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.ir.amx import SIDE, TILE_WORDS, K
from opwright.kernels import tuning
from opwright.kernels.conv import planes_cpu
from opwright.kernels.conv.planes_cpu import Grid
from opwright.kernels.conv.window import Window
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import Epilogue, Stored
from opwright.kernels.matmul import bf16_planes_cpu as planes
from opwright.kernels.matmul.bf16_planes_cpu import Split, Tiles
from opwright.kernels.matmul.gemm_cpu import even_parts
from opwright.kernels.matmul.gemm_packed_cpu import prefetch_results, store_columns
from opwright.sizes import computed, typical

#: The rows and the columns that the microkernel computes, and the width of a panel.
_PAIR = 2 * SIDE
_SUMS = _PAIR * _PAIR
_X = planes_cpu.SPLIT
#: Truncated planes are cheaper. With those of `x` rounded, the products that are left out come to 3 roundings.
_W = Split(3, exponent=23)
_STEP_WORDS = _W.planes * TILE_WORDS
#: A step of the microkernel has six products. Weights are split after each of the first four.
_SPLIT_SLOTS = 4
_PREFETCH_SLOT = 4
_DRAIN_SLOT = 5


class _Counts(NamedTuple):
    #: The pairs of tiles of rows in a task, and its panels.
    pairs: Value
    panels: Value
    slice_steps: Value


def plan(planner: Planner, epilogue: Epilogue, image: Stored, panels: Stored, window: Window, runs: int = 1) -> None:
    """`image` is [batch, ..., channels], `panels` is [panels, K, 32], and the result is [M, N].

    `runs` is a run-time size that is 0 for a call in which the launches are left out.
    """
    n = epilogue.target.shape[1]
    grid = Grid.of(image.shape, window)
    pairs = ceil_div(grid.rows, _PAIR)
    count = ceil_div(n, _PAIR)
    steps = panels.shape[1] // K
    cores = planner.capabilities.compute_units
    splits_x = image.ndim == 2 and _splits_x(ceil_div(typical(grid.rows), _PAIR), count, cores)
    packed = None if splits_x else planes_cpu.plan(planner, image, grid, runs)
    task_pairs, task_panels = (computed(_task_size, axis, pairs, count, cores, splits_x) for axis in (0, 1))
    slice_steps = ceil_div(steps, ceil_div(steps, tuning.GEMM_PACKED_AMX_SLICE_STEPS))
    largest_offset = sources.largest_offset(image, packed, panels, epilogue)
    arguments = Arguments(planner.capabilities, largest_offset=largest_offset, divisibility=K)
    counts = _Counts(*map(arguments.count, (task_pairs, task_panels, slice_steps)))
    operands = (bind(image, arguments), packed and bind(packed, arguments).buffer, bind(panels, arguments))
    spec = (*operands, epilogue.bind(arguments), grid.bind(arguments), counts)
    tasks = ceil_div(pairs, task_pairs) * ceil_div(count, task_panels)
    planner.launch("tile matmul", _kernel, spec, arguments, tasks * runs)


def _splits_x(pairs: int, panels: int, cores: int) -> bool:
    """Whether tasks split their own rows. Few rows stay in the caches even if a launch before splits them."""
    sharing_tasks = ceil_div(panels, _task_size(1, pairs, panels, cores, True))
    many_rows = pairs > tuning.GEMM_PACKED_AMX_MAX_TASK[0]
    return sharing_tasks <= (tuning.GEMM_PACKED_AMX_MAX_SPLITTING_TASKS if many_rows else 1)


@lru_cache(256)
def _task_size(axis: int, pairs: int, panels: int, cores: int, splits_x: bool) -> int:
    """One of a task's pairs and panels, for the least estimated time. They do not change the order of any sum."""
    split_cost, fetch_cost, start_cost = tuning.GEMM_PACKED_AMX_COSTS[splits_x]

    def time(shape: tuple[int, int]) -> float:
        height, width = shape
        waves = ceil_div(ceil_div(pairs, height) * ceil_div(panels, width), cores)
        return (waves + 0.25) * (height * width + width * split_cost + height * fetch_cost + start_cost)

    most_pairs, most_panels = tuning.GEMM_PACKED_AMX_MAX_TASK
    return min(product(even_parts(pairs, 1, most_pairs), even_parts(panels, 1, most_panels)), key=time)[axis]


class _Chunk(NamedTuple):
    #: Among the task's panels.
    panel: Value
    first_step: Value
    #: Zero past the task's last chunk.
    steps: Value
    #: Its offset in the weights.
    start: Value


class _Task:
    def __init__(self, panels: Stored, grid: Grid, counts: _Counts, n: Int) -> None:
        self.index = index = counts.pairs.dtype
        count = ir.value_of((n + _PAIR - 1) // _PAIR)
        blocks_n = ir.assume((count + counts.panels - 1) // counts.panels, 1)
        group = ir.cast(ir.group_id(), index)
        self.top = flat_id(group // blocks_n * counts.pairs * _PAIR, index)
        self.pairs = ir.assume(ir.minimum(counts.pairs, (grid.rows - self.top + _PAIR - 1) // _PAIR), 1)
        self.first_panel = flat_id(group % blocks_n * counts.panels, index)
        self.panels = ir.assume(ir.minimum(counts.panels, count - self.first_panel), 1)
        self.all_steps = ir.value_of(panels.shape[1] // K)
        self.slice_steps = counts.slice_steps
        self.chunks = ir.assume((self.all_steps + counts.slice_steps - 1) // counts.slice_steps * self.panels, 1)
        self._next_task = ir.where(self.first_panel + self.panels < count, self.first_panel + self.panels, 0)

    def chunk(self, number: Value) -> _Chunk:
        """Those past the last start where the next task's do, which may run on this thread too."""
        is_own = number < self.chunks
        number = ir.assume(ir.where(is_own, number, number - self.chunks), 0)
        panel = number % self.panels
        first = number // self.panels * self.slice_steps
        steps = ir.where(is_own, ir.minimum(self.slice_steps, self.all_steps - first), 0)
        start = (ir.where(is_own, self.first_panel, self._next_task) + panel) * self.all_steps + first
        return _Chunk(panel, first, steps, ir.cast(start, ir.i64) * (K * _PAIR))


class _Splitter:
    """Splits a chunk of weights into tiles, a row of words at a time. Chunks take turns with two buffers."""

    def __init__(self, weights: Array, task: _Task) -> None:
        self._weights = weights
        self._task = task
        self._pitch = tuning.GEMM_PACKED_AMX_SLICE_STEPS * _STEP_WORDS
        self._words = ir.private(ir.u32, 4 * self._pitch)

    def tiles(self, number: Value) -> Tiles:
        return Tiles(self._words, ir.cast(number % 2, ir.i64) * 2 * self._pitch, self._pitch, _W.planes)

    def start(self, number: Value, parts: Int) -> None:
        chunk = self._task.chunk(number)
        self._tiles = self.tiles(number)
        self._source = chunk.start
        self._ahead = self._task.chunk(number + 1).start
        self._rows = ir.cast(chunk.steps * SIDE, ir.i64)
        self._quota = (self._rows + parts - 1) // ir.assume(ir.value_of(parts), 1)
        self._done = ir.Variable(ir.cast(0, ir.i64))

    def advance(self) -> None:
        first = ir.assume(self._done.value, 0)
        self._done.value = stop = ir.minimum(first + self._quota, self._rows)
        for number in ir.loop(first, stop, unroll=0):
            step, row = number // SIDE, number % SIDE
            for line in range(0, 2 * _PAIR, SIDE):
                self._weights.prefetch(self._ahead + number * (2 * _PAIR) + line)
            start = self._source + (step * K + row) * _PAIR
            for half in range(2):
                low, high = (self._weights.load(start + (k * _PAIR + half * SIDE), SIDE) for k in (0, SIDE))
                self._tiles.store_row(half, step, row, _W.words(low, high))


class _Drain:
    """Takes the sums of a call of the microkernel into the task's accumulators, or after the last slice stores them."""

    def __init__(self, epilogue: Epilogue, grid: Grid, task: _Task) -> None:
        most_pairs, most_panels = tuning.GEMM_PACKED_AMX_MAX_TASK
        self._epilogue = epilogue
        self._task = task
        #: Calls take turns with its halves.
        self.sums = ir.private(ir.f32, 2 * _SUMS)
        self._accumulators = ir.private(ir.f32, most_pairs * most_panels * _SUMS)
        #: For each of the task's positions, its row of the result or -1, and whether a sum was not finite.
        self.rows = ir.private(task.index, most_pairs * _PAIR)
        self.failed = ir.private(ir.boolean, most_pairs * _PAIR)
        for row in ir.loop(task.pairs * _PAIR):
            self.rows[row] = grid.output_row(task.top + row)
            self.failed[row] = False
        #: The call that is drained: its half of the sums, its pair and panel, and the place of its slice.
        self.half, self._pair, self._panel = (ir.Variable(ir.cast(0, task.index)) for _ in range(3))
        self._is_first, self._is_last = (ir.Variable(False) for _ in range(2))
        self._done = ir.Variable(ir.cast(_PAIR, task.index))

    def start(self, pair: Value, chunk: _Chunk) -> None:
        self.half.value = 1 - self.half.value
        self._pair.value = pair
        self._panel.value = chunk.panel
        self._is_first.value = chunk.first_step == 0
        self._is_last.value = chunk.first_step + chunk.steps == self._task.all_steps
        self._done.value = 0

    def advance(self, quota: Int) -> None:
        first = ir.assume(self._done.value, 0)
        self._done.value = stop = ir.minimum(first + quota, _PAIR)
        pair, panel = self._pair.value, self._panel.value
        sums = ir.cast(self.half.value * _SUMS, ir.i64)
        cells = ir.cast((panel * self._task.pairs + pair) * _SUMS, ir.i64)
        for row in ir.loop(first, stop, unroll=0):
            offsets = [ir.cast(row, ir.i64) * _PAIR + at for at in (0, SIDE)]
            totals = [ir.Variable(self.sums.load(sums + at, SIDE)) for at in offsets]
            with ir.when(~self._is_first.value):
                for total, at in zip(totals, offsets):
                    total.value += self._accumulators.load(cells + at, SIDE)
            with ir.when(self._is_last.value):
                self._finish(pair * _PAIR + row, panel, [total.value for total in totals])
            with ir.otherwise():
                for total, at in zip(totals, offsets):
                    self._accumulators.store(cells + at, total.value)

    def _finish(self, number: Value, panel: Value, totals: list[Value]) -> None:
        row = self.rows[number]
        with ir.when(row >= 0):
            with ir.when(ir.any_lane(ir.mad(totals[0], 0.0, totals[1] * 0.0) != 0)):
                self.failed[number] = True
            unscaled = [total * 2.0 ** -(_X.exponent + _W.exponent) for total in totals]
            left = flat_id((self._task.first_panel + panel) * _PAIR, self._task.index)
            prefetch_results(self._epilogue, ir.assume(row, 0), left + _PAIR, _PAIR)
            store_columns(self._epilogue, ir.assume(row, 0), left, unscaled)


class _Rows(NamedTuple):
    """The left tiles of a pair, in the planes of a launch before. `starts` has the offset of each step of the slice."""

    array: Array
    starts: Array
    position: Value
    positions: Value
    planes: int = _X.planes
    reused: bool = False

    def place(self, tile: Int, step: Int, plane: int = 0) -> Value:
        start = self.starts[step] + (ir.cast(self.position, ir.i64) + plane * ir.cast(self.positions, ir.i64)) * SIDE
        return start + tile * TILE_WORDS


class _SharedPlanes:
    """`x` as a launch before has split it."""

    def __init__(self, image: Stored, packed: Array, grid: Grid, task: _Task) -> None:
        self._packed = packed
        self._grid = grid
        self._task = task
        self._tap_steps = ir.assume(ir.value_of((image.shape[-1] + K - 1) // K), 1)
        self._starts = ir.private(ir.i64, tuning.GEMM_PACKED_AMX_SLICE_STEPS)

    def start_slice(self, chunk: _Chunk) -> None:
        for step in ir.loop(chunk.steps):
            k = ir.assume(chunk.first_step + step, 0)
            within_tap = k % self._tap_steps * (_X.planes * SIDE) * self._grid.positions
            self._starts[step] = self._grid.tap_start(k // self._tap_steps, self._tap_steps) + within_tap

    def tiles(self, pair: Value) -> planes.Operand:
        return _Rows(self._packed, self._starts, self._task.top + pair * _PAIR, self._grid.positions)

    def prefetch(self, chunk: _Chunk, pair: Value, step: Value) -> None:
        return


class _OwnPlanes:
    """A matrix `x` whose rows the task splits itself, a slice at a time, so that the planes never leave its cache."""

    def __init__(self, x: Stored, task: _Task) -> None:
        self._x = x
        self._task = task
        pitch = tuning.GEMM_PACKED_AMX_SLICE_STEPS * _STEP_WORDS
        words = ir.private(ir.u32, 2 * tuning.GEMM_PACKED_AMX_MAX_TASK[0] * pitch)
        self._tiles = Tiles(words, 0, ir.cast(task.slice_steps, ir.i64) * _STEP_WORDS, _X.planes, reused=False)

    def start_slice(self, chunk: _Chunk) -> None:
        for row in ir.loop(self._task.pairs * _PAIR):
            at = ir.assume(ir.minimum(self._task.top + row, self._x.shape[0] - 1), 0)
            for step in ir.loop(chunk.steps):
                words = planes.row_words(self._x, _X, (at,), ir.assume(chunk.first_step + step, 0) * K)
                self._tiles.store_row(row // SIDE, step, row % SIDE, words)

    def tiles(self, pair: Value) -> planes.Operand:
        return self._tiles.after(2 * pair)

    def prefetch(self, chunk: _Chunk, pair: Value, step: Value) -> None:
        """One panel's share of the same step of the next slice, or else of the first slice of the next task's rows."""
        task = self._task
        is_last = chunk.first_step + chunk.steps == task.all_steps
        top = task.top + (ir.where(is_last, task.pairs, 0) + pair) * _PAIR
        k = (ir.where(is_last, 0, chunk.first_step + chunk.steps) + step) * K
        for row in ir.loop(chunk.panel, _PAIR, task.panels, unroll=0):
            for line in (0, SIDE):
                self._x.prefetch((top + row, k + line))


def _kernel(
    image: Stored, packed: Array | None, panels: Stored, epilogue: Epilogue, grid: Grid, counts: _Counts
) -> None:
    task = _Task(panels, grid, counts, epilogue.target.shape[1])
    splitter = _Splitter(panels.buffer, task)
    splitter.start(ir.cast(0, task.index), 1)
    splitter.advance()
    drain = _Drain(epilogue, grid, task)
    left = _OwnPlanes(image, task) if packed is None else _SharedPlanes(image, packed, grid, task)

    def between(chunk: _Chunk, pair: Value, step: Value, slot: int) -> None:
        if slot == _PREFETCH_SLOT:
            left.prefetch(chunk, pair, step)
        elif slot == _DRAIN_SLOT:
            drain.advance((_PAIR + chunk.steps - 1) // chunk.steps)
        else:
            splitter.advance()

    for number in ir.loop(task.chunks, runs=True):
        chunk = task.chunk(number)
        chunk = chunk._replace(steps=ir.assume(chunk.steps, 1, tuning.GEMM_PACKED_AMX_SLICE_STEPS))
        with ir.when(chunk.panel == 0):
            left.start_slice(chunk)
        splitter.start(number + 1, task.pairs * chunk.steps * _SPLIT_SLOTS)
        for pair in ir.loop(task.pairs, runs=True):
            operands = (left.tiles(pair), splitter.tiles(number), chunk.steps)
            sums = (1 - drain.half.value) * _SUMS
            is_full = task.top + pair * _PAIR + SIDE < grid.rows
            planes.multiply_by_tiles(*operands, drain.sums, sums, partial(between, chunk, pair), is_full)
            drain.start(pair, chunk)
    drain.advance(_PAIR)
    for row in ir.loop(task.pairs * _PAIR):
        with ir.when(drain.failed[row]):
            _redo(image, panels, epilogue, grid, task, task.top + row)


def _redo(image: Stored, panels: Stored, epilogue: Epilogue, grid: Grid, task: _Task, position: Value) -> None:
    """A row of the task, in float64, which needs no blocked sum."""
    channels = image.shape[-1]
    for panel in ir.loop(task.first_panel, task.first_panel + task.panels):
        totals = [ir.Variable(ir.cast(0, ir.f64), SIDE) for _ in range(2)]
        for tap in ir.loop(prod(grid.kernel)):
            at, inside = grid.pixel(image, position, grid.offsets(tap))
            for channel in ir.loop(channels):
                value = ir.cast(ir.where(inside, image[(*at, channel)], 0.0), ir.f64)
                for half, total in enumerate(totals):
                    weights = panels[panel, tap * channels + channel, ir.ramp(ir.value_of(half * SIDE), SIDE)]
                    total.value = ir.mad(value, ir.cast(weights, ir.f64), total.value)
        row = ir.assume(grid.output_row(position), 0)
        store_columns(epilogue, row, panel * _PAIR, [ir.cast(total.value, ir.f32) for total in totals])
