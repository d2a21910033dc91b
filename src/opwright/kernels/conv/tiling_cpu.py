"""How a CPU's direct convolution is cut into tasks, chunks of channels and register tiles, by an estimate of cycles."""

from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, NamedTuple

from opwright.ir import Capabilities, Int
from opwright.kernels import tuning
from opwright.kernels.conv.staging_cpu import Layout
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import ceil_div, floor_power
from opwright.kernels.core.views import Shape
from opwright.sizes import ample, computed, is_open, typical

#: The most terms in a chunk, and the most results that a microkernel holds of one channel.
MAX_TERMS = 512
MAX_NR = 128
#: A tile that is not a whole row is a multiple of this many results wide.
_ROW_UNIT = 16


class Order(NamedTuple):
    """Whether the channels are the fastest axis."""

    x_channels_last: bool
    k_channels_last: bool


class Problem(NamedTuple):
    window: Window
    order: Order
    images: int
    groups: int
    #: The input and output channels of a group.
    channels: int
    outputs: int
    output_size: Shape
    #: Which of `output_size` may be otherwise on another call.
    open_axes: tuple[bool, ...] = ()

    def typical(self) -> "Problem":
        sizes = tuple(map(ample, self.output_size))
        open_axes = tuple(map(is_open, self.output_size))
        return self._replace(images=typical(self.images), output_size=sizes, open_axes=open_axes)

    def layout(self, unfolded: int, tile: Shape, lanes: int) -> Layout:
        known = tuple(0 if varies else n for n, varies in zip(self.output_size, self.open_axes))
        return Layout.of(self.window, unfolded, tile, known, lanes)


class Registers(NamedTuple):
    """The microkernel's output channels and vectors."""

    mr: int
    vectors: int


class Task(NamedTuple):
    """What one task takes."""

    layout: Layout
    groups: Any
    outputs: Any
    #: What it stages at a time: some channels of one group, or several whole groups.
    chunk_groups: Any
    chunk_channels: Any

    def grid(self, images: Int, groups: Int, outputs: Int, output_size: tuple[Int, ...]) -> list[Any]:
        sizes = (*self.layout.tile, self.groups, self.outputs)
        return [(n + size - 1) // size for n, size in zip((images, *output_size, groups, outputs), sizes)]


def choose(capabilities: Capabilities, problem: Problem) -> tuple[Registers, Task] | None:
    """The tiling with the least estimated time, or None if this kernel does not suit the problem.

    Along an open axis, each call shrinks the tile so that it cuts that call's extent evenly.
    """
    chosen = _fastest(capabilities, usual := problem.typical())
    if chosen is None:
        return None
    registers, task = chosen
    units = (*[1] * len(problem.output_size), _ROW_UNIT)
    axes = zip((problem.images, *problem.output_size), task.layout.tile, units)
    tile = tuple(computed(_within, n, size, unit) if is_open(n) else size for n, size, unit in axes)
    unfolded = sum(axis.unfolded for axis in task.layout.axes)
    return registers, task._replace(layout=usual.layout(unfolded, tile, capabilities.vector_lanes))


def _within(extent: int, most: int, unit: int) -> int:
    return min(_even(extent, most, unit), most)


@lru_cache(256)
def _fastest(capabilities: Capabilities, problem: Problem) -> tuple[Registers, Task] | None:
    if prod(problem.window.kernel) > MAX_TERMS:
        return None
    shapes = tuning.CONV_CPU_REGISTER_TILES[capabilities.vector_registers >= 32]
    options = [
        (Registers(*registers), task)
        for registers, layout in product(shapes, _layouts(problem, capabilities.vector_lanes))
        for task in _tasks(capabilities, problem, layout, registers[0])
    ]
    return min(options, key=lambda option: _cycles(capabilities, problem, *option), default=None)


def _even(extent: int, most: int, unit: int = 1) -> int:
    """The size, in whole units, of the fewest equal parts of at most about `most`."""
    return min(extent, ceil_div(extent, ceil_div(extent, max(most, 1)) * unit) * unit)


def _layouts(problem: Problem, lanes: int) -> list[Layout]:
    """Tiles of each size, which fill the last axis first or have at least four rows, with each way to unfold."""
    tiles = []
    for positions, rows in product(tuning.CONV_CPU_TILE_POSITIONS, (1, 4)):
        tile = [_even(problem.output_size[-1], positions // rows, _ROW_UNIT)]
        for extent in reversed((problem.images, *problem.output_size[:-1])):
            tile.insert(0, _even(extent, positions // prod(tile)))
        tiles.append(tuple(tile))
    options = product(range(len(problem.output_size) + 1), dict.fromkeys(tiles))
    return [problem.layout(unfolded, tile, lanes) for unfolded, tile in options]


def _tasks(capabilities: Capabilities, problem: Problem, layout: Layout, mr: int) -> list[Task]:
    """Ways to share out the output channels, if the tile fits a task's arrays."""
    window, order, images, groups, channels, outputs, output_size, _ = problem
    lanes = capabilities.vector_lanes
    room = (tuning.CONV_CPU_STAGE_ELEMENTS - MAX_NR) // layout.plane_size - 1
    least = lanes if any(order) else 1
    taps = prod(window.kernel)
    chunk = min(channels, MAX_TERMS // taps, max(least, floor_power(max(1, tuning.CONV_CPU_CHUNK_TERMS // taps))))
    chunk_groups = min(groups, ceil_div(lanes, channels)) if order.x_channels_last and chunk == channels else 1
    most_outputs = (tuning.CONV_CPU_ACCUMULATORS // (layout.positions + MAX_NR)) // mr * mr
    if chunk * chunk_groups > room or most_outputs < mr:
        return []
    tiles = prod(map(ceil_div, (images, *output_size), layout.tile))
    wanted = ceil_div(tuning.CONV_CPU_TASKS * capabilities.compute_units, tiles)
    task_groups = _even(groups, ceil_div(groups, wanted), chunk_groups)
    most_outputs = outputs if chunk == channels else most_outputs
    sizes = {_even(outputs, min(most_outputs, ceil_div(outputs, parts)), mr) for parts in (1, 2, 4, 8, 16)}
    return [Task(layout, task_groups, size, chunk_groups, chunk) for size in sorted(sizes)]


def _cycles(capabilities: Capabilities, problem: Problem, registers: Registers, task: Task) -> float:
    mr, vectors = registers
    lanes = capabilities.vector_lanes
    layout = task.layout
    step = max(mr * vectors / 2, 0.9 * vectors + mr / 3, 4) + 0.2 * vectors + 0.5  # by FMAs, loads or latency
    calls = ceil_div(layout.positions, vectors * lanes)
    terms = problem.channels * prod(problem.window.kernel)
    multiplying = ceil_div(task.outputs, mr) * terms * (calls * step + mr * tuning.CONV_CPU_WEIGHT_CYCLES)
    staged = problem.channels * layout.plane_size
    rows = prod(layout.tile[:-1]) * (problem.channels * prod(layout.phases) + task.outputs)
    moving = staged * tuning.CONV_CPU_STAGING_CYCLES + rows * tuning.CONV_CPU_ROW_CYCLES
    tasks = prod(task.grid(problem.images, problem.groups, problem.outputs, problem.output_size))
    waves = ceil_div(tasks, capabilities.compute_units)
    return float((waves + 0.2) * (task.groups * (multiplying + moving) + tuning.CONV_CPU_TASK_CYCLES))
