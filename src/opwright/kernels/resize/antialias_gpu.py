"""Shrinks both axes of [planes, rows, columns] with antialiasing, in one launch of a GPU.

A group takes a strip of one output row. It filters the columns that the strip reads downwards into shared memory, and
then filters those across, so that the image in between is never stored.
"""

from collections.abc import Callable
from math import gcd, prod

from opwright import ir
from opwright.ir import Capabilities, DType, Value
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.map import FIXED_ELEMENTS, flat_id
from opwright.kernels.core.sources import Source, Stored

#: The most input columns that a group holds.
_SPAN = 2048
_GROUP_SIZE = 256


def can_shrink(capabilities: Capabilities, taps: int, dtype: DType) -> bool:
    """`taps` is the most that an output has across."""
    return not capabilities.is_cpu and taps <= _SPAN // 8 and _SPAN * dtype.itemsize <= capabilities.shared_bytes


def plan_shrink(planner: Planner, out: Stored, x: Source, *tables: Source) -> None:
    """The tables are the ends and the weights down, and then those across."""
    planes, height, width = out.shape
    n = x.shape[2]
    taps = tables[3].shape[0]
    lanes = gcd(n, 4 if x.dtype.itemsize >= 4 else 8)
    # First taps are n / width apart, give or take one, and the span starts and ends on whole vectors.
    strips = ceil_div(width, (_SPAN - taps - 2 * lanes) * width // n + 1)
    largest_offset = sources.largest_offset(out, x, *tables)
    fixed = prod(x.shape) >= FIXED_ELEMENTS
    arguments = Arguments(planner.capabilities, largest_offset=largest_offset, divisibility=lanes, fixed=fixed)
    spec = (
        lanes,
        arguments.count(strips),
        arguments.count(ceil_div(width, strips)),
        *bind_operands((out, x, *tables), arguments),
    )
    size = planner.group_size(min(max(ceil_power(n // lanes), 32), _GROUP_SIZE))
    planner.launch("shrink", _kernel, spec, arguments, planes * height * strips, size)


def _average(element: Callable[[Value], Value], ends: Source, weights: Source, i: Value, lanes: int) -> Value:
    start, end = ends[0, i], ends[1, i]
    total, norm = (ir.Variable(ir.cast(0, weights.dtype), count) for count in (lanes, 1))
    for tap in ir.loop(weights.shape[0], unroll=4, runs=True):
        weight = weights[tap, i]
        total.value = ir.mad(weight, element(ir.assume(ir.minimum(start + tap, end), 0)), total.value)
        norm.value += weight
    return total.value * (1.0 / norm.value)


def _kernel(lanes: int, strips: Value, strip: Value, out: Stored, x: Source, *tables: Source) -> None:
    plane, row, piece = views.unravel(
        flat_id(ir.cast(ir.group_id(), strips.dtype), strips.dtype), (*out.shape[:2], strips)
    )
    left = ir.assume(piece * strip, 0)
    right = ir.minimum(left + strip, out.shape[2])
    ends = tables[2]
    size = ir.group_size()
    first = ir.assume(ends[0, left], 0) // lanes * lanes
    line = ir.shared(tables[1].dtype, _SPAN)
    for at in ir.loop(ir.thread_id() * lanes, ends[1, right - 1] + 1 - first, size * lanes):
        columns = ir.ramp(ir.assume(first + at, 0, None, lanes), lanes)
        line.store(at, _average(lambda k: x[plane, k, columns], tables[0], tables[1], row, lanes))  # noqa: B023
    ir.barrier()
    for column in ir.loop(left + ir.thread_id(), right, size):
        out[plane, row, column] = _average(lambda k: line[k - first], ends, tables[3], column, 1)
