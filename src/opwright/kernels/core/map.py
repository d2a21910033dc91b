"""Elementwise kernels (the map template): a formula for every position of a shape, a vector of positions at a time.

On a GPU each thread takes one vector of up to 16 bytes along the last axis, so accesses coalesce. On a CPU each task
takes a tile of rows by columns.

A large map on a GPU needs 16 bytes in flight from every thread to fill the memory's bandwidth. If rows do not divide
into such vectors, the vectors run over the flat index, or a thread loads several narrow ones before it stores any.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, TypeGuard

from opwright import ir
from opwright.ir import Capabilities, DType, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, transpose_cpu, transpose_gpu, views
from opwright.kernels.core.binding import bind, bind_operands, bind_shape
from opwright.kernels.core.formula import Formula, Strip
from opwright.kernels.core.launch import INDEX_LIMIT, Arguments, Planner, ceil_div, floor_power, is_large
from opwright.kernels.core.sources import Elementwise, Epilogue, Indexed, Number, Source, Stored
from opwright.kernels.core.views import Shape
from opwright.sizes import ample, divides, gcd, is_open, least, most, typical


def plan_copy(planner: Planner, target: Stored, source: Source) -> None:
    """Compute every element of a source into memory."""
    parts = list(sources.parts(source, target))
    if all(isinstance(part, Elementwise | Stored | Number) for part in parts):
        shape = views.merged_shape(target.shape, *(part.strides for part in parts if isinstance(part, Stored)))
        merged = sources.reshape(target, shape)
        assert isinstance(merged, Stored)
        target = merged
        source = sources.reshape(source, shape)
        if planner.capabilities.is_cpu and all(shape) and (axis := transpose_cpu.transposed_axis(source)) is not None:
            transpose_cpu.plan(planner, target, source, axis)
            return
    plan_each(planner, sources.ASSIGN, target.shape, (target, source))


def _plan_large_copy(planner: Planner, target: Stored, source: Source) -> None:
    if (part := next(filter(_is_strip_mined, sources.elementwise_parts(source)), None)) and _only_use(part, source):
        _plan_strips(planner, part, Epilogue.after(part, source, target))
        return
    source = with_strips_stored(planner, source)
    axis = transpose_gpu.transposed_axis(source)
    narrow = ample(target.shape[-1]) * target.dtype.itemsize <= tuning.TRANSPOSE_GPU_NARROW_BYTES
    if axis is not None and not (narrow and axis == target.ndim - 2):
        transpose_gpu.plan(planner, target, source, axis)
    else:
        _plan_stream(planner, target, source)


def _plan_stream(planner: Planner, target: Stored, source: Source) -> None:
    total = prod(target.shape)
    largest_offset = sources.largest_offset(target, source)
    arguments = Arguments(planner.capabilities, largest_offset=largest_offset, fixed=target.ndim > 1)
    widest = widest_lanes((target, source))
    lanes = gcd(target.shape[-1], sources.aligned_lanes(target, -1, widest))
    flat = sources.reshape(target, (total,))
    # Over the flat index, contiguous operands keep their wide accesses, and the others need an address for each lane.
    flattens = target.ndim == 1 or 2 * lanes < widest
    if flattens and isinstance(flat, Stored) and sources.aligned_lanes(flat, 0, widest) == widest:
        target = flat
        source = sources.reshape(source, (total,))
        lanes = widest
    if target.ndim == 1:
        arguments.bound[target.shape] = (arguments.count(total),)  # so that another length compiles nothing
    vectors = widest // lanes
    size = planner.group_size(tuning.MAP_GPU_GROUP_SIZE)
    spec = (*bind_operands((target, source), arguments), lanes, vectors, arguments.count(total // lanes))
    planner.launch("map", _gpu_stream, spec, arguments, ceil_div(total // lanes, size * vectors), size)


def _is_strip_mined(source: Source) -> TypeGuard[Indexed]:
    return isinstance(source, Indexed) and source.strip is not None


def _only_use(part: Source, source: Source) -> bool:
    """Whether a source reads one of its parts at its own position alone."""
    return list(sources.parts(source)).count(part) == list(sources.elementwise_parts(source)).count(part)


def with_strips_stored(planner: Planner, source: Source) -> Source:
    """Compute a source's large strip-mined parts by launches of their own, for a kernel that cannot ask for strips."""
    stored: dict[Source, Source] = {}
    for part in dict.fromkeys(filter(_is_strip_mined, sources.parts(source))):
        if typical(prod(part.shape)) >= tuning.FIXED_SIZES_MIN_ELEMENTS:
            target, stored[part] = sources.scratch(part.dtype, part.shape)
            plan_copy(planner, target, part)
    return sources.substituted(source, stored) if stored else source


def _plan_strips(planner: Planner, source: Indexed, epilogue: Epilogue) -> None:
    assert source.strip is not None
    count = prod(_strip_grid(source.shape, source.strip))
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(source, epilogue), fixed=True)
    spec = (bind(source, arguments), epilogue.bind(arguments), arguments.count(count))
    size = planner.group_size(tuning.MAP_GPU_STRIP_GROUP_SIZE)
    planner.launch("map", _gpu_strips, spec, arguments, ceil_div(count, size), size)


def _strip_grid(shape: Sequence[Any], strip: Strip) -> list[Any]:
    grid = [*shape[:-1], shape[-1] // strip.lanes]
    grid[strip.axis] = (grid[strip.axis] + strip.length - 1) // strip.length
    return grid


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
    if (
        formula.function is sources.assign
        and not capabilities.is_cpu
        and typical(total) >= tuning.FIXED_SIZES_MIN_ELEMENTS
    ):
        _plan_large_copy(planner, *operands)
        return
    width = shape[-1] if shape else 1
    lanes = lanes_for(capabilities, width, operands) if vectors else 1
    largest_offset = max(sources.offset_bound(total), sources.largest_offset(*operands))
    fixed = is_large(total) and len(shape) > 1
    arguments = Arguments(capabilities, largest_offset=largest_offset, divisibility=lanes, fixed=fixed)
    transposed = vectors and any(map(_is_transposed, sources.parts(*operands)))
    arguments.streams = capabilities.is_cpu and not transposed and not scatters
    spec: tuple[Any, ...] = (formula, bind_shape(shape, arguments), bind_operands(operands, arguments), lanes)
    if not capabilities.is_cpu:
        size = planner.group_size(tuning.MAP_GPU_GROUP_SIZE)
        threads = total // lanes
        planner.launch("map", _gpu, (*spec, arguments.count(threads)), arguments, ceil_div(threads, size), size)
        return
    # A scalar formula is taken to cost as much at each position as 32 elements of a vectorised one.
    min_elements = ceil_div(tuning.CPU_TASK_ELEMENTS, work or (1 if vectors else 32))
    task_elements = most(min_elements, total // (tuning.CPU_TASKS_PER_CORE * capabilities.compute_units))
    # A transposed operand is read in narrow strips, so that each cache line serves many rows before it is evicted.
    widest = 16 if transposed else task_elements
    tile_width = ceil_div(least(width, widest), lanes) * lanes
    rows = total // width
    tiles_across = ceil_div(width, tile_width)
    tile_height = most(1, task_elements // least(width, widest))
    tile_height = (
        least(tile_height, 1024) if typical(widest) < min(typical(task_elements), ample(width)) else tile_height
    )
    counts = (
        arguments.count(rows),
        arguments.count(tile_height),
        arguments.count(tiles_across),
        arguments.count(tile_width, lanes),
    )
    spec = (*spec, may_be_short(width, lanes), *counts)
    planner.launch("map", _cpu, spec, arguments, ceil_div(rows, tile_height) * tiles_across)


def _is_transposed(source: Source) -> bool:
    if not isinstance(source, Stored) or source.ndim < 2:
        return False
    return bool(abs(typical(source.strides[-2])) == 1 and abs(ample(source.strides[-1])) * source.dtype.itemsize >= 256)


def lanes_for(capabilities: Capabilities, width: int, operands: Sequence[Any]) -> int:
    """The vector width: up to 16 aligned bytes for a GPU thread, and on a CPU the widest vector that fits a row."""
    if capabilities.is_cpu:
        return min(capabilities.vector_lanes, floor_power(ample(width))) if ample(width) >= 4 else 1
    return gcd(width, widest_lanes(operands))


def may_be_short(width: int, lanes: int) -> bool:
    """Whether a CPU's kernel needs scalar code too, for the calls on which an open width is less than one vector."""
    return is_open(width) and not divides(lanes, width)


def by_width(width: Int, lanes: int, short: bool) -> Iterator[int]:
    """The lanes for a CPU's row. If it `may_be_short`, the caller's loop body is emitted for each side of a branch."""
    if not short:
        yield lanes
        return
    with ir.when(width >= lanes):
        yield lanes
    with ir.otherwise():
        yield 1


def widest_lanes(operands: Sequence[Any]) -> int:
    """The elements that a GPU thread takes at a time, by the dtype of the largest operand."""
    heaviest = sources.heaviest(*operands)
    return 8 if heaviest is not None and heaviest.dtype.itemsize < 4 else 4


def flat_id(number: Value, index: DType) -> Value:
    """Tell the range analysis that an index computed from the grid has not overflowed, as planning made sure."""
    return ir.assume(number, 0, INDEX_LIMIT + (1 << 20) if index is ir.i32 else 1 << 62)


def lane_group_item(threads: int, items: Value, group: Value | None = None) -> tuple[Value, Value]:
    """Give one item to each lane group of `threads` consecutive threads. Returns this one's, and whether it is valid.

    A lane group past the end gets the last item again, so that it still takes part in the workgroup's barriers.
    """
    group = ir.group_id() if group is None else group
    number = ir.cast(group, items.dtype) * (ir.group_size() // threads) + ir.thread_id() // threads
    wanted = flat_id(number, items.dtype)
    return ir.minimum(wanted, items - 1), wanted < items


def last_vector(start: Value, width: Int, lanes: int) -> Value:
    """Move a vector that would pass the end of its row back, so that it overlaps the one before."""
    if ir.value_of(width).multiple % lanes == 0:
        return start
    return ir.assume(ir.minimum(start, width - lanes), 0)


def _gpu(
    formula: Formula,
    shape: tuple[Int, ...],
    operands: tuple[Any, ...],
    lanes: int,
    count: Value,
    group: Value | None = None,
) -> None:
    """`group` is the workgroup's number within this map, if the launch holds several."""
    item = _first_item(group, 1, count.dtype)
    with ir.when(item < count):
        formula.function(_vector_at(item, shape, lanes) if shape else (), *operands)


def _gpu_stream(
    out: Stored, source: Source, lanes: int, vectors: int, count: Value, group: Value | None = None
) -> None:
    """A thread takes several vectors, a workgroup's width apart, and computes them all before it stores the first."""
    first = _first_item(group, vectors, count.dtype)
    items = [first + number * ir.group_size() for number in range(vectors)]
    places = [_vector_at(ir.minimum(item, count - 1), out.shape, lanes) for item in items]
    values = [source[at] for at in places]
    for item, at, value in zip(items, places, values):
        with ir.when(item < count):
            out[at] = value
    if out.ndim == 1 and lanes > 1:  # the elements after the last whole vector
        left_over = flat_id(count * lanes, count.dtype) + first
        with ir.when(left_over < out.shape[0]):
            out[left_over] = source[left_over]


def _gpu_strips(source: Indexed, epilogue: Epilogue, count: Value, group: Value | None = None) -> None:
    assert source.strip is not None
    axis, length, lanes = source.strip
    item = _first_item(group, 1, count.dtype)
    with ir.when(item < count):
        *outer, vector = views.unravel(item, _strip_grid(source.shape, source.strip))
        at = (*outer, ir.ramp(vector * lanes, lanes))
        rows = [at[axis] * length + number for number in range(length)]
        extent = source.shape[axis]
        places = [(*at[:axis], ir.minimum(row, extent - 1), *at[axis + 1 :]) for row in rows]
        results = source.strip_from((*at[:axis], rows[0], *at[axis + 1 :]))
        values = [epilogue.finish(place, result) for place, result in zip(places, results)]
        for row, place, value in zip(rows, places, values):
            with ir.when(row < extent):
                epilogue.target[place] = value


def _first_item(group: Value | None, per_thread: int, index: DType) -> Value:
    number = ir.cast(ir.group_id() if group is None else group, index)
    return flat_id(number * (ir.group_size() * per_thread) + ir.thread_id(), index)


def _vector_at(number: Value, shape: tuple[Int, ...], lanes: int) -> tuple[Value, ...]:
    *outer, vector = views.unravel(number, (*shape[:-1], shape[-1] // lanes))
    return (*outer, ir.ramp(ir.assume(vector * lanes, 0, ir.value_of(shape[-1]).high - lanes), lanes))


def _cpu(
    formula: Formula,
    shape: tuple[Int, ...],
    operands: tuple[Any, ...],
    widest: int,
    short: bool,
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
        for lanes in by_width(width, widest, short):
            for column in ir.loop(start, ir.minimum(start + tile_width, width), lanes, runs=True):
                at = (*outer, ir.ramp(last_vector(column, width, lanes), lanes))
                formula.function(at if shape else (), *operands)
