"""Elementwise kernels (the map template): a formula for every position of a shape, a vector of positions at a time.

On a GPU each thread takes one vector of up to 16 bytes along the last axis, so accesses coalesce. On a CPU each task
takes a tile of rows by columns.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import Any

from opwright import ir
from opwright.ir import Capabilities, DType, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind_operands, bind_shape
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import INDEX_LIMIT, Arguments, Planner, ceil_div, floor_power
from opwright.kernels.core.sources import Elementwise, Number, Source, Stored
from opwright.kernels.core.views import Shape


def plan_copy(planner: Planner, target: Stored, source: Source) -> None:
    """Compute every element of a source into memory."""
    parts = list(sources.parts(source, target))
    if all(isinstance(part, Elementwise | Stored | Number) for part in parts):
        shape = views.merged_shape(target.shape, *(part.strides for part in parts if isinstance(part, Stored)))
        merged = sources.reshape(target, shape)
        assert isinstance(merged, Stored)
        target = merged
        source = sources.reshape(source, shape)
    large = not planner.capabilities.is_cpu and prod(target.shape) >= tuning.FIXED_SIZES_MIN_ELEMENTS
    if large and (axis := _transposed_axis(source)) is not None:
        _plan_transposed(planner, target, source, axis)
    else:
        plan_each(planner, sources.ASSIGN, target.shape, (target, source))


def _transposed_axis(source: Source) -> int | None:
    """The axis along which a large operand is contiguous in memory, or nearly so, if that is not the last."""
    most = max((part.nbytes for part in sources.parts(source) if isinstance(part, Stored)), default=0)
    for part, strides in sources.layouts(source):
        if 4 * part.nbytes >= most and strides and abs(strides[-1]) > 1:
            step, axis = min((abs(stride), axis) for axis, stride in enumerate(strides) if stride)
            if axis < source.ndim - 1 and step * part.dtype.itemsize <= 16:
                return axis
    return None


def _plan_transposed(planner: Planner, target: Stored, source: Source, axis: int) -> None:
    """A transpose without shared memory. Threads go down narrow strips of the result, so reads and writes coalesce."""
    width = target.shape[-1]
    size = planner.group_size(tuning.MAP_GPU_GROUP_SIZE)
    lanes = lanes_for(planner.capabilities, width, (target, source))
    threads_for_bytes = tuning.TRANSPOSE_GPU_STRIP_BYTES // (lanes * target.dtype.itemsize)
    strip = min(width // lanes, max(tuning.TRANSPOSE_GPU_STRIP_THREADS, threads_for_bytes))
    count = prod(target.shape[:-1]) * ceil_div(width, strip * lanes) * strip
    largest_offset = max(count, sources.largest_offset(target, source))
    arguments = Arguments(planner.capabilities, largest_offset=largest_offset, divisibility=lanes, fixed=True)
    spec = (*bind_operands((target, source), arguments), (axis, strip), lanes, arguments.count(count))
    planner.launch("transpose", _gpu_transposed, spec, arguments, ceil_div(count, size), size)


def plan_each(
    planner: Planner,
    formula: Formula,
    shape: Shape,
    operands: Sequence[Any],
    vectors: bool = True,
    work: int = 0,
    scatters: bool = False,
) -> None:
    """Run `formula(at, *operands)`, which does its own stores, at every position of the shape.

    With `vectors` the last index is a ramp, and a position may be visited twice, since a CPU overlaps a row's last
    vector with the one before. `work` estimates the cost of a position, in elements. `scatters` says that the stores
    are not in the order of their addresses.
    """
    total = prod(shape)
    capabilities = planner.capabilities
    if total == 0:
        return
    width = shape[-1] if shape else 1
    lanes = lanes_for(capabilities, width, operands) if vectors else 1
    largest_offset = max(total, sources.largest_offset(*operands))
    fixed = total >= tuning.FIXED_SIZES_MIN_ELEMENTS and len(shape) > 1
    arguments = Arguments(capabilities, largest_offset=largest_offset, divisibility=lanes, fixed=fixed)
    transposed = vectors and any(map(_is_transposed, sources.parts(*operands)))
    arguments.streams = capabilities.is_cpu and not transposed and not scatters
    spec = (formula, bind_shape(shape, arguments), bind_operands(operands, arguments), lanes)
    if not capabilities.is_cpu:
        size = planner.group_size(tuning.MAP_GPU_GROUP_SIZE)
        threads = total // lanes
        planner.launch("map", _gpu, (*spec, arguments.count(threads)), arguments, ceil_div(threads, size), size)
        return
    # A scalar formula is taken to cost as much at each position as 32 elements of a vectorised one.
    min_elements = ceil_div(tuning.CPU_TASK_ELEMENTS, work or (1 if vectors else 32))
    task_elements = max(min_elements, total // (tuning.CPU_TASKS_PER_CORE * capabilities.compute_units))
    # A transposed operand is read in narrow strips, so that each cache line serves many rows before it is evicted.
    widest = 16 if transposed else task_elements
    tile_width = ceil_div(min(width, widest), lanes) * lanes
    rows = total // width
    tiles_across = ceil_div(width, tile_width)
    tile_height = max(1, task_elements // min(width, widest))
    tile_height = min(tile_height, 1024) if widest < min(task_elements, width) else tile_height
    counts = (
        arguments.count(rows),
        arguments.count(tile_height),
        arguments.count(tiles_across),
        arguments.count(tile_width, lanes),
    )
    planner.launch("map", _cpu, (*spec, *counts), arguments, ceil_div(rows, tile_height) * tiles_across)


def _is_transposed(source: Source) -> bool:
    if not isinstance(source, Stored) or source.ndim < 2:
        return False
    return bool(abs(source.strides[-2]) == 1 and abs(source.strides[-1]) * source.dtype.itemsize >= 256)


def lanes_for(capabilities: Capabilities, width: int, operands: Sequence[Any]) -> int:
    """The vector width: up to 16 aligned bytes for a GPU thread, and on a CPU the widest vector that fits a row."""
    if capabilities.is_cpu:
        return min(capabilities.vector_lanes, floor_power(width)) if width >= 4 else 1
    stored = [part for part in sources.parts(*operands) if isinstance(part, Stored)]
    heaviest = max(stored, key=lambda part: part.nbytes, default=None)
    return gcd(width, 8 if heaviest is not None and heaviest.dtype.itemsize < 4 else 4)


def flat_id(number: Value, index: DType) -> Value:
    """Tell the range analysis that an index computed from the grid has not overflowed, as planning made sure."""
    return ir.assume(number, 0, INDEX_LIMIT + (1 << 20) if index is ir.i32 else 1 << 62)


def lane_group_item(threads: int, items: Value) -> tuple[Value, Value]:
    """Give one item to each lane group of `threads` consecutive threads. Returns this one's, and whether it is valid.

    A lane group past the end gets the last item again, so that it still takes part in the workgroup's barriers.
    """
    number = ir.cast(ir.group_id(), items.dtype) * (ir.group_size() // threads) + ir.thread_id() // threads
    wanted = flat_id(number, items.dtype)
    return ir.minimum(wanted, items - 1), wanted < items


def last_vector(start: Value, width: Int, lanes: int) -> Value:
    """Move a vector that would pass the end of its row back, so that it overlaps the one before."""
    if ir.value_of(width).multiple % lanes == 0:
        return start
    return ir.assume(ir.minimum(start, width - lanes), 0)


def _gpu(*spec: Any) -> None:
    gpu_group(ir.group_id(), *spec)


def gpu_group(
    group: Value, formula: Formula, shape: tuple[Int, ...], operands: tuple[Any, ...], lanes: int, count: Value
) -> None:
    item = flat_id(ir.cast(group, count.dtype) * ir.group_size() + ir.thread_id(), count.dtype)
    with ir.when(item < count):
        at = views.unravel(item, (*shape[:-1], shape[-1] // lanes)) if shape else ()
        if at:
            at = (*at[:-1], ir.ramp(ir.assume(at[-1] * lanes, 0, ir.value_of(shape[-1]).high - lanes), lanes))
        formula.function(at, *operands)


def _gpu_transposed(out: Stored, source: Source, order: tuple[int, int], lanes: int, count: Value) -> None:
    axis, strip = order
    *outer, width = out.shape
    height = outer.pop(axis)
    item = flat_id(ir.cast(ir.group_id(), count.dtype) * ir.group_size() + ir.thread_id(), count.dtype)
    *others, strip_id, row, thread_in_strip = views.unravel(
        item, (*outer, ceil_div(width, strip * lanes), height, strip)
    )
    column = (strip_id * strip + thread_in_strip) * lanes
    with ir.when((item < count) & (column < width)):
        at = (*others[:axis], row, *others[axis:], ir.ramp(ir.assume(column, 0, width - lanes), lanes))
        out[at] = source[at]


def _cpu(
    formula: Formula,
    shape: tuple[Int, ...],
    operands: tuple[Any, ...],
    lanes: int,
    rows: Value,
    tile_height: Value,
    tiles_across: Value,
    tile_width: Value,
) -> None:
    group = ir.cast(ir.group_id(), rows.dtype)
    width = shape[-1] if shape else 1
    first_row = flat_id(group // tiles_across * tile_height, rows.dtype)
    start = flat_id(group % tiles_across * tile_width, rows.dtype)
    for row in ir.loop(first_row, ir.minimum(first_row + tile_height, rows), runs=True):
        outer = views.unravel(row, shape[:-1])
        for column in ir.loop(start, ir.minimum(start + tile_width, width), lanes, runs=True):
            at = (*outer, ir.ramp(last_vector(column, width, lanes), lanes))
            formula.function(at if shape else (), *operands)
