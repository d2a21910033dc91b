"""The map template: a formula for every position of a shape, a vector of positions at a time."""

from collections.abc import Sequence
from math import gcd, prod
from typing import Any

from opwright import ir
from opwright.ir import Capabilities, DType, Int, Value
from opwright.kernels.core import sources, views
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import INDEX_LIMIT, Arguments, Planner, ceil_div, floor_power
from opwright.kernels.core.sources import Elementwise, Number, Source, Stored
from opwright.kernels.core.views import Shape

#: From this many elements on, compiling for the inner sizes pays.
FIXED_ELEMENTS = 1 << 18
#: Elements in one task of the CPU pool, at the least. Fewer would cost more to hand over than to compute.
TASK_ELEMENTS = 1 << 14
#: Where a GPU reads a transposed operand, the fewest threads side by side in a row, and the fewest bytes they write.
_STRIP_THREADS, _STRIP_BYTES = 4, 32


def plan_copy(planner: Planner, target: Stored, source: Source) -> None:
    """Compute every element of a source into memory."""
    parts = list(sources.parts(source, target))
    if all(isinstance(part, Elementwise | Stored | Number) for part in parts):
        shape = views.merged_shape(target.shape, *(part.strides for part in parts if isinstance(part, Stored)))
        merged = sources.reshape(target, shape)
        assert isinstance(merged, Stored)
        target = merged
        source = sources.reshape(source, shape)
    large = not planner.capabilities.is_cpu and prod(target.shape) >= FIXED_ELEMENTS
    if large and (axis := _turned_axis(source)) is not None:
        _plan_turned(planner, target, source, axis)
    else:
        plan_each(planner, sources.ASSIGN, target.shape, (target, source))


def _turned_axis(source: Source) -> int | None:
    """The axis along which a large operand lies in memory, if that is not the last."""
    most = max((part.nbytes for part in sources.parts(source) if isinstance(part, Stored)), default=0)
    for part, strides in sources.layouts(source):
        if 4 * part.nbytes >= most and strides and abs(strides[-1]) > 1:
            step, axis = min((abs(stride), axis) for axis, stride in enumerate(strides) if stride)
            if axis < source.ndim - 1 and step * part.dtype.itemsize <= 16:
                return axis
    return None


def _plan_turned(planner: Planner, target: Stored, source: Source, axis: int) -> None:
    """Threads go down narrow strips of the result, so that neighbours both read and write whole runs of memory."""
    width = target.shape[-1]
    size = planner.group_size(256)
    lanes = lanes_for(planner.capabilities, width, (target, source))
    strip = min(width // lanes, max(_STRIP_THREADS, _STRIP_BYTES // (lanes * target.dtype.itemsize)))
    count = prod(target.shape[:-1]) * ceil_div(width, strip * lanes) * strip
    arguments = Arguments(
        planner.capabilities,
        largest_offset=max(count, sources.largest_offset(target, source)),
        divisibility=lanes,
        fixed=True,
    )
    spec = (*sources.bind_operands((target, source), arguments), (axis, strip), lanes, arguments.count(count))
    planner.launch("transpose", _turned, spec, arguments, ceil_div(count, size), size)


def plan_each(
    planner: Planner,
    formula: Formula,
    shape: Shape,
    operands: Sequence[Any],
    vectors: bool = True,
    work: int = 0,
    scatters: bool = False,
) -> None:
    """Run `formula(at, *operands)`, which does its own stores. With `vectors` it may see a position twice."""
    total = prod(shape)
    capabilities = planner.capabilities
    if total == 0:
        return
    width = shape[-1] if shape else 1
    lanes = lanes_for(capabilities, width, operands) if vectors else 1
    largest_offset = max(total, sources.largest_offset(*operands))
    arguments = Arguments(
        capabilities,
        largest_offset=largest_offset,
        divisibility=lanes,
        fixed=total >= FIXED_ELEMENTS and len(shape) > 1,
    )
    turned = vectors and any(map(_is_transposed, sources.parts(*operands)))
    arguments.streams = capabilities.is_cpu and not turned and not scatters
    spec = (formula, sources.bind_shape(shape, arguments), sources.bind_operands(operands, arguments), lanes)
    if not capabilities.is_cpu:
        size = planner.group_size(256)
        planner.launch(
            "map", _gpu, (*spec, arguments.count(total // lanes)), arguments, ceil_div(total // lanes, size), size
        )
        return
    # A formula that works alone on each position does the work of a vector or more there.
    task = max(ceil_div(TASK_ELEMENTS, work or (1 if vectors else 32)), total // (16 * capabilities.compute_units))
    # A transposed operand is read in narrow strips, so that each cache line serves many rows before it is evicted.
    longest = 16 if turned else task
    piece = ceil_div(min(width, longest), lanes) * lanes
    rows = total // width
    pieces = ceil_div(width, piece)
    band = max(1, task // min(width, longest))
    band = min(band, 1024) if longest < min(task, width) else band
    counts = (arguments.count(rows), arguments.count(band), arguments.count(pieces), arguments.count(piece, lanes))
    planner.launch("map", _cpu, (*spec, *counts), arguments, ceil_div(rows, band) * pieces)


def _is_transposed(source: Source) -> bool:
    if not isinstance(source, Stored) or source.ndim < 2:
        return False
    return bool(abs(source.strides[-2]) == 1 and abs(source.strides[-1]) * source.dtype.itemsize >= 256)


def lanes_for(capabilities: Capabilities, width: int, operands: Sequence[Any]) -> int:
    """A GPU thread takes up to 16 aligned bytes. A CPU takes any vector that fits, and overlaps the last."""
    if capabilities.is_cpu:
        return min(capabilities.vector_lanes, floor_power(width)) if width >= 4 else 1
    stored = [part for part in sources.parts(*operands) if isinstance(part, Stored)]
    heaviest = max(stored, key=lambda part: part.nbytes, default=None)
    return gcd(width, 8 if heaviest is not None and heaviest.dtype.itemsize < 4 else 4)


def flat_id(number: Value, index: DType) -> Value:
    """Say of a position in a grid what planning knows: that it did not overflow."""
    return ir.assume(number, 0, INDEX_LIMIT + (1 << 20) if index is ir.i32 else 1 << 62)


def lane_group_item(team: int, items: Value) -> tuple[Value, Value]:
    """The item of this thread's team, and whether it is its own. Spare teams repeat the last, to reach the barriers."""
    number = ir.cast(ir.group_id(), items.dtype) * (ir.group_size() // team) + ir.thread_id() // team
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


def _turned(out: Stored, source: Source, order: tuple[int, int], lanes: int, count: Value) -> None:
    axis, strip = order
    *outer, width = out.shape
    height = outer.pop(axis)
    item = flat_id(ir.cast(ir.group_id(), count.dtype) * ir.group_size() + ir.thread_id(), count.dtype)
    *others, across, row, member = views.unravel(item, (*outer, ceil_div(width, strip * lanes), height, strip))
    column = (across * strip + member) * lanes
    with ir.when((item < count) & (column < width)):
        at = (*others[:axis], row, *others[axis:], ir.ramp(ir.assume(column, 0, width - lanes), lanes))
        out[at] = source[at]


def _cpu(
    formula: Formula,
    shape: tuple[Int, ...],
    operands: tuple[Any, ...],
    lanes: int,
    rows: Value,
    band: Value,
    pieces: Value,
    piece: Value,
) -> None:
    group = ir.cast(ir.group_id(), rows.dtype)
    width = shape[-1] if shape else 1
    first_row, start = flat_id(group // pieces * band, rows.dtype), flat_id(group % pieces * piece, rows.dtype)
    for row in ir.loop(first_row, ir.minimum(first_row + band, rows), runs=True):
        outer = views.unravel(row, shape[:-1])
        for column in ir.loop(start, ir.minimum(start + piece, width), lanes, runs=True):
            at = (*outer, ir.ramp(last_vector(column, width, lanes), lanes))
            formula.function(at if shape else (), *operands)
