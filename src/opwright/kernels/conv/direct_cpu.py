"""Direct convolution on a CPU, for dense, grouped and depthwise filters alike.

It is traced as a matmul of the filters with `patch`, so that epilogues fuse in, but no patch is ever formed. A task
stages its inputs a chunk of channels at a time (`staging_cpu.py`). The microkernel holds a few output channels by a few
vectors of results. For each term it broadcasts weights, and loads the inputs at an offset that it takes from a table.
"""

from collections.abc import Sequence
from math import nan, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.kernels import tuning
from opwright.kernels.conv.staging_cpu import Layout, Stage, nested_loops
from opwright.kernels.conv.tiling_cpu import MAX_NR, MAX_TERMS, Order, Problem, Registers, Task, choose
from opwright.kernels.conv.window import Window
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.formula import addressing
from opwright.kernels.core.launch import Arguments, Planner, floor_power
from opwright.kernels.core.map import last_vector
from opwright.kernels.core.sources import At, Epilogue, Indexed, Source
from opwright.kernels.matmul.operands import K_BLOCK

_WEIGHT_PITCH = MAX_TERMS + 16


@addressing
def patch(at: At, x: Source, window: Window, order: Order, channels: Int, *output_size: Int) -> Value:
    """One element of the im2col matrix, as [images, groups, results, K]. `channels` are those of a group."""
    image, group, result, k = at
    channel, tap = _term(k, channels, window, order)
    corner = views.unravel(result, output_size)
    wanted = [i * s + t * d - p for i, t, s, d, p in zip(corner, tap, window.stride, window.dilation, window.before)]
    nearest, inside = views.clamped(wanted, x.shape[2:])
    return ir.where(inside, x[(image, group * channels + channel, *nearest)], 0)


def _term(k: Value, channels: Int, window: Window, order: Order) -> tuple[Value, At]:
    if order.k_channels_last:
        return k % channels, views.unravel(k // channels, window.kernel)
    return k // prod(window.kernel), views.unravel(k % prod(window.kernel), window.kernel)


def is_patches(w: Source) -> bool:
    return isinstance(w, Indexed) and w.formula.function is patch


def plan(planner: Planner, filters: Source, patches: Source, epilogue: Epilogue) -> None:
    """`filters` are [images, groups, outputs, K], the same for each image."""
    assert isinstance(patches, Indexed)
    x, window, order, channels, *output_size = patches.operands
    images, groups, outputs, _ = filters.shape
    lanes = planner.capabilities.vector_lanes
    chosen = choose(planner.capabilities, Problem(window, order, images, groups, channels, outputs, (*output_size,)))
    assert chosen is not None
    registers, task = chosen
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(x, filters, epilogue))

    def counts(sizes: Sequence[int]) -> tuple[Value, ...]:
        return tuple(arguments.count(size) for size in sizes)

    layout = task.layout
    bound = Layout(layout.axes, counts(layout.tile), counts(layout.pitches), *counts(layout[3:]))
    store_lanes = lanes if layout.tile[-1] >= lanes else floor_power(layout.tile[-1])
    operands = (bind(x, arguments), bind(filters, arguments), epilogue.bind(arguments))
    sizes = (Task(bound, *counts(task[1:])), arguments.count(channels), counts(output_size))
    tasks = prod(task.grid(images, groups, outputs, tuple(output_size)))
    planner.launch("convolution", _kernel, (*operands, window, order, registers, store_lanes, *sizes), arguments, tasks)


def _kernel(
    x: Source,
    filters: Source,
    epilogue: Epilogue,
    window: Window,
    order: Order,
    registers: Registers,
    store_lanes: int,
    task: Task,
    channels: Value,
    output_size: tuple[Value, ...],
) -> None:
    images, groups, outputs, _ = filters.shape
    layout = task.layout
    mr = registers.mr
    nr = registers.vectors * ir.capabilities().vector_lanes
    grid = [ir.assume(count, 1) for count in task.grid(images, groups, outputs, output_size)]
    numbers = views.unravel(ir.cast(ir.group_id(), channels.dtype), grid)
    *origin, first_group, first_output = (i * n for i, n in zip(numbers, (*layout.tile, task.groups, task.outputs)))
    origin[-1] = ir.minimum(origin[-1], output_size[-1] - layout.tile[-1])  # so that every tile has whole vectors
    stage = Stage(x, layout, tuple(origin), task.chunk_groups * task.chunk_channels, MAX_NR)
    offsets = ir.private(ir.i32, MAX_TERMS)
    weights = ir.private(ir.f32, mr * _WEIGHT_PITCH)
    accumulators = ir.private(ir.f32, tuning.CONV_CPU_ACCUMULATORS)
    pitch = (layout.positions + nr - 1) // nr * nr
    group_stop = ir.minimum(first_group + task.groups, groups)
    output_stop = ir.minimum(first_output + task.outputs, outputs)
    tabled = ir.Variable(ir.cast(0, channels.dtype))
    for base, first in nested_loops([(first_group, group_stop, task.chunk_groups), (0, channels, task.chunk_channels)]):
        count = ir.assume(ir.minimum(task.chunk_channels, channels - first), 1, MAX_TERMS)
        terms = count * prod(window.kernel)
        with ir.when(tabled.value != count):
            tabled.value = count
            for k in ir.loop(terms):
                channel, tap = _term(k, count, window, order)
                offsets[k] = channel * stage.plane_size + layout.tap_offset(tap)
        staged_groups = ir.minimum(task.chunk_groups, group_stop - base)
        (stage.load_transposed if order.x_channels_last else stage.load)(base * channels + first, staged_groups * count)
        for group, output in nested_loops([(0, staged_groups), (first_output, output_stop, mr)]):
            _pack_weights(filters, (base + group, output), mr, _runs(window, order, channels, first, count), weights)
            row = ir.where(count == channels, 0, output - first_output) * pitch
            for start, position in nested_loops([(0, terms, _block_length(terms)), (0, layout.positions, nr)]):
                span = (start, ir.minimum(start + _block_length(terms), terms))
                inputs = group * count * stage.plane_size + position
                totals = _microkernel(registers, weights, offsets, span, stage.array, inputs)
                _accumulate(totals, accumulators, row + position, pitch, (first == 0) & (start == 0))
            with ir.when(first + count == channels):
                for at in ir.loop(ir.minimum(mr, output_stop - output)):
                    sums = (accumulators, row + at * pitch)
                    _epilogue_store(epilogue, stage, (base + group, output + at), output_size, store_lanes, *sums)


def _block_length(terms: Value) -> Value:
    """Of the fewest equal blocks of a blocked sum."""
    blocks = ir.assume((terms + K_BLOCK - 1) // K_BLOCK, 1)
    return ir.assume((terms + blocks - 1) // blocks, 1)


class _Runs(NamedTuple):
    """Where a chunk's terms lie along K."""

    number: int
    start: Value
    length: Value
    stride: Int


def _runs(window: Window, order: Order, channels: Value, first: Value, count: Value) -> _Runs:
    taps = prod(window.kernel)
    return _Runs(taps, first, count, channels) if order.k_channels_last else _Runs(1, first * taps, count * taps, 0)


def _pack_weights(filters: Source, first: At, mr: int, runs: _Runs, weights: Array) -> None:
    """Copy a chunk of `mr` filters, and prefetch that of the next ones."""
    group, output = first
    lanes = ir.capabilities().vector_lanes
    for row, run in nested_loops([(0, mr), (0, runs.number)]):
        filter_at = (0, group, ir.minimum(output + row, filters.shape[2] - 1))
        start = runs.start + run * runs.stride
        place = row * _WEIGHT_PITCH + run * runs.length
        with ir.when(runs.length >= lanes):
            for k in ir.loop(0, runs.length, lanes):
                k = last_vector(k, runs.length, lanes)
                filters.prefetch((0, group, output + row + mr, start + k + lanes - 1))
                weights.store(place + k, ir.splat(filters[(*filter_at, ir.ramp(start + k, lanes))], lanes))
            filters.prefetch((0, group, output + row + mr, start))
        with ir.otherwise():
            for k in ir.loop(runs.length):
                weights[place + k] = filters[(*filter_at, start + k)]


def _microkernel(
    registers: Registers, weights: Array, offsets: Array, span: tuple[Value, Value], inputs: Array, start: Value
) -> list[list[ir.Variable]]:
    lanes = ir.capabilities().vector_lanes
    totals = [[ir.Variable(0.0, lanes) for _ in range(registers.vectors)] for _ in range(registers.mr)]
    for k in ir.loop(ir.cast(span[0], ir.i64), span[1]):
        place = ir.cast(start, ir.i64) + offsets[k]
        vectors = [inputs.load(place + at * lanes, lanes) for at in range(registers.vectors)]
        for row, parts in enumerate(totals):
            weight = weights[k + row * _WEIGHT_PITCH]
            for vector, total in zip(vectors, parts):
                total.value = ir.mad(weight, vector, total.value)
    return totals


def _accumulate(totals: list[list[ir.Variable]], sums: Array, start: Value, pitch: Value, is_first: Value) -> None:
    lanes = ir.capabilities().vector_lanes
    rows = (ir.cast(start + row * pitch, ir.i64) for row in range(len(totals)))
    cells = [(row + at * lanes, total) for row, parts in zip(rows, totals) for at, total in enumerate(parts)]
    with ir.when(~is_first):
        for cell, total in cells:
            total.value += sums.load(cell, lanes)
    for cell, total in cells:
        sums.store(cell, total.value)


def _epilogue_store(
    epilogue: Epilogue, stage: Stage, channel: At, output_size: tuple[Value, ...], lanes: int, sums: Array, start: Value
) -> None:
    """Store the tile's results for one (group, output)."""
    *tile, width = stage.layout.tile
    extents = (epilogue.target.shape[0], *output_size)
    for row in nested_loops([(0, ir.minimum(size, n - i)) for size, n, i in zip(tile, extents, stage.origin)]):
        image, *outer = (i + j for i, j in zip(stage.origin, row))
        first = views.ravel((*outer, stage.origin[-1]), output_size)
        for column in ir.loop(0, width, lanes, runs=True):
            column = last_vector(column, width, lanes)
            total = sums.load(start + stage.layout.number((*row, column)), lanes)
            total = ir.where(total == total, total, nan)  # two tasks may write the overlap: give both one NaN
            epilogue.target.prefetch((image, channel[0], channel[1] + 1, first + column))
            epilogue.put((image, *channel, ir.ramp(ir.assume(first + column, 0), lanes)), total)
