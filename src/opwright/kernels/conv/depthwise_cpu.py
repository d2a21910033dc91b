"""Depthwise convolution of a channels-last image on a CPU.

Vectors run along the channels. A register tile is several pixels of one row, so each input that is loaded serves all
the taps that see it. The channels are the inner loop, which keeps memory in order. A tap in the padding loads the
nearest pixel and masks it to zero, so borders need neither a padded copy nor code of their own.
"""

from math import prod

from opwright import ir
from opwright.ir import Capabilities, Value
from opwright.kernels import tuning
from opwright.kernels.conv.window import Window
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id, last_vector
from opwright.kernels.core.sources import At, Epilogue, Stored
from opwright.sizes import divides, most

#: One sum of more terms would not keep the accuracy bound.
_MOST_TAPS = 64


def takes(capabilities: Capabilities, channels: int, window: Window) -> bool:
    return capabilities.is_cpu and channels >= capabilities.vector_lanes and prod(window.kernel) <= _MOST_TAPS


def plan(planner: Planner, epilogue: Epilogue, x: Stored, weight: Stored, window: Window) -> None:
    """`x` and the result are [batch, ..., channels], and `weight` is [taps..., channels]."""
    capabilities = planner.capabilities
    *outer, width, channels = epilogue.target.shape
    widths = tuning.DEPTHWISE_CPU_TILE_PIXELS[capabilities.vector_registers >= 32]
    pixels = next((each for each in widths if divides(each, width)), widths[0])
    tiles = prod(outer) * ceil_div(width, pixels)
    task_tiles = most(1, tuning.DEPTHWISE_CPU_TASK_TERMS // (pixels * channels * prod(window.kernel)))
    largest_offset = sources.largest_offset(x, weight, epilogue)
    arguments = Arguments(capabilities, largest_offset=largest_offset, divisibility=capabilities.vector_lanes)
    operands = (bind(x, arguments), bind(weight, arguments), epilogue.bind(arguments))
    spec = (*operands, window, pixels, arguments.count(tiles), arguments.count(task_tiles))
    planner.launch("convolution", _kernel, spec, arguments, ceil_div(tiles, task_tiles))


def _kernel(
    x: Stored, weight: Stored, epilogue: Epilogue, window: Window, pixels: int, tiles: Value, task_tiles: Value
) -> None:
    *outer, width, channels = epilogue.target.shape
    lanes = ir.capabilities().vector_lanes
    across = ir.assume(ir.value_of((width + pixels - 1) // pixels), 1)
    first = flat_id(ir.cast(ir.group_id(), tiles.dtype) * task_tiles, tiles.dtype)
    sums = ir.private(ir.f32, pixels * lanes)
    for tile in ir.loop(first, ir.minimum(first + task_tiles, tiles), runs=True):
        *row, number = views.unravel(tile, (*outer, across))
        left = flat_id(number * pixels, tiles.dtype)
        for start in ir.loop(0, channels, lanes, runs=True):
            channel = ir.ramp(last_vector(start, channels, lanes), lanes)
            for at, total in enumerate(_tile(x, weight, window, (*row, left, channel), pixels)):
                sums.store(at * lanes, total)
            for pixel in ir.loop(ir.minimum(pixels, width - left)):
                epilogue.put((*row, left + pixel, channel), sums.load(pixel * lanes, lanes))


def _tile(x: Stored, weight: Stored, window: Window, at: At, pixels: int) -> list[Value]:
    """The sums of the pixels of a row from `at` on."""
    image, *place, channel = at
    *outer, left = (i * s - p for i, s, p in zip(place, window.stride, window.before))
    #: For each column of the input, from `left`: the pixels that see it, and by which tap.
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(pixels):
        for k in range(window.kernel[-1]):
            uses.setdefault(pixel * window.stride[-1] + k * window.dilation[-1], []).append((pixel, k))
    totals = [ir.Variable(0.0, channel.lanes) for _ in range(pixels)]
    for line in ir.loop(prod(window.kernel[:-1]), unroll=0, runs=True):
        tap = views.unravel(line, window.kernel[:-1])
        wanted = [i + k * d for i, k, d in zip(outer, tap, window.dilation)]
        row = [_clamped(i, n) for i, n in zip(wanted, x.shape[1:])]
        row_mask = ir.cast(-1, ir.i32)
        for _, mask in row:
            row_mask &= mask
        for offset in sorted(uses):
            column, mask = _clamped(left + offset, x.shape[-2])
            loaded = ir.cast(x[(image, *(i for i, _ in row), column, channel)], ir.f32)
            value = ir.bitcast(ir.bitcast(loaded, ir.i32) & mask & row_mask, ir.f32)
            for pixel, k in uses[offset]:
                totals[pixel].value = ir.mad(value, ir.cast(weight[(*tap, k, channel)], ir.f32), totals[pixel].value)
    return [total.value for total in totals]


def _clamped(i: Value, extent: ir.Int) -> tuple[Value, Value]:
    """The nearest position in the image, and a mask of all ones if that is `i` itself."""
    nearest = ir.assume(ir.clamp(i, 0, extent - 1), 0)
    return nearest, -ir.cast(nearest == i, ir.i32)
