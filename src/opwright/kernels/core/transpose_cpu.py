"""A map of a transposed operand on a CPU: squares are read along its contiguous axis, and transposed in registers."""

from collections.abc import Iterator
from math import prod

from opwright import ir
from opwright.ir import Value
from opwright.ir.types import UNSIGNED
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.launch import Arguments, Planner, floor_power
from opwright.kernels.core.sources import Source, Stored
from opwright.kernels.core.transpose import transpose


def transposed_axis(source: Source) -> int | None:
    """The axis along which every operand of an elementwise source is contiguous or broadcast, if not the last."""
    layouts = [strides for _, strides in sources.layouts(source)]
    if (
        source.dtype.itemsize > 4
        or source.dtype is ir.boolean
        or not any(abs(each[-1]) > 1 for each in layouts if each)
    ):
        return None
    fitting = (at for at in range(source.ndim - 1) if {each[at] for each in layouts} - {0} == {1})
    return next((at for at in fitting if source.shape[at] >= 4 and source.shape[-1] >= 4), None)


def plan(planner: Planner, target: Stored, source: Source, axis: int) -> None:
    widest = planner.capabilities.vector_lanes
    lanes = min(
        widest if extent >= widest else floor_power(extent) for extent in (target.shape[axis], target.shape[-1])
    )
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(target, source))
    spec = (*bind_operands((target, source), arguments), axis, lanes)
    planner.launch("transpose", _kernel, spec, arguments, prod(_grid(target.shape, axis)))


def _grid(shape: views.Shape, axis: int) -> list[int]:
    grid = list(shape)
    for at, size in zip((axis, -1), tuning.TRANSPOSE_CPU_TILE):
        grid[at] = (grid[at] + size - 1) // size
    return grid


def _kernel(target: Stored, source: Source, axis: int, lanes: int) -> None:
    """A task takes a tile. Squares that would pass an end are moved back."""
    tile = views.unravel(ir.cast(ir.group_id(), target.index), [ir.assume(n, 1) for n in _grid(target.shape, axis)])
    height, width = tuning.TRANSPOSE_CPU_TILE

    def at(row: Value, column: Value) -> sources.At:
        return (*tile[:axis], row, *tile[axis + 1 : -1], column)

    def starts(along: int, size: int) -> Iterator[Value]:
        extent = target.shape[along]
        for start in ir.loop(tile[along] * size, ir.minimum(tile[along] * size + size, extent), lanes):
            yield ir.assume(ir.minimum(start, extent - lanes), 0)

    for row in starts(axis, height):
        for column in starts(-1, width):
            read = []
            for lane in range(lanes):
                source.prefetch(at(row + 2 * lanes, column + lane))
                read.append(ir.splat(source[at(ir.ramp(row, lanes), column + lane)], lanes))
            for lane, words in enumerate(transpose([ir.cast(ir.bits_of(each), ir.u32) for each in read])):
                target.prefetch(at(row + lane + lanes, column))
                bits = ir.cast(words, UNSIGNED[source.dtype.itemsize])
                target[at(row + lane, ir.ramp(column, lanes))] = ir.bitcast(bits, source.dtype)
