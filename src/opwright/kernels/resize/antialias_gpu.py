"""Antialiased downscaling of [planes, rows, columns] on a GPU: both passes of a separable filter, fused in one launch.

A workgroup takes a strip of one output row. It runs the vertical pass into shared memory, for the input columns that
the strip reads, and then the horizontal pass from there. So the intermediate image is never stored.
"""

from collections.abc import Callable
from math import prod

from opwright import ir
from opwright.ir import Capabilities, DType, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power, is_large
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import Source, Stored
from opwright.kernels.resize.taps import Axis, place_of_tap
from opwright.sizes import ample, gcd


def can_shrink(capabilities: Capabilities, axis: Axis, taps: int, dtype: DType) -> bool:
    """`taps` is the most horizontal taps that any output has."""
    columns = tuning.RESIZE_GPU_SHARED_COLUMNS
    if capabilities.is_cpu or axis.step <= 0:
        return False
    return taps <= columns // 8 and columns * dtype.itemsize <= capabilities.shared_bytes


def plan_shrink(planner: Planner, out: Stored, x: Source, step: int, unit: int, *tables: Source) -> None:
    """`tables` are the vertical filter's first and last taps and its weights, and then the horizontal filter's."""
    planes, height, width = out.shape
    n = x.shape[2]
    taps = tables[3].shape[0]
    lanes = gcd(n, 4 if x.dtype.itemsize >= 4 else 8)
    # A strip's inputs must fit shared memory. Neighbouring outputs start step / unit columns apart, give or take one,
    # and the range is widened to whole vectors at both ends.
    strips = ceil_div(width, (tuning.RESIZE_GPU_SHARED_COLUMNS - taps - 2 * lanes) * unit // step + 1)
    largest_offset = sources.largest_offset(out, x, *tables)
    fixed = is_large(prod(x.shape))
    arguments = Arguments(planner.capabilities, largest_offset=largest_offset, divisibility=lanes, fixed=fixed)
    counts = (arguments.count(strips), arguments.count(ceil_div(width, strips)))
    spec = (lanes, *counts, *bind_operands((out, x, *tables), arguments))
    size = planner.group_size(min(max(ceil_power(ample(n) // lanes), 32), tuning.RESIZE_GPU_GROUP_SIZE))
    planner.launch("shrink", _kernel, spec, arguments, planes * height * strips, size)


def _average(element: Callable[[Value], Value], ends: Source, weights: Source, i: Value, lanes: int) -> Value:
    start, end = ends[0, i], ends[1, i]
    total, norm = (ir.Variable(ir.cast(0, weights.dtype), count) for count in (lanes, 1))
    for tap in ir.loop(weights.shape[0], unroll=4, runs=True):
        weight = weights[tap, i]
        total.value = ir.mad(weight, element(place_of_tap(start, end, tap)), total.value)
        norm.value += weight
    return total.value * (1.0 / norm.value)


def _kernel(lanes: int, strips: Value, strip: Value, out: Stored, x: Source, *tables: Source) -> None:
    plane, row, strip_number = views.unravel(
        flat_id(ir.cast(ir.group_id(), strips.dtype), strips.dtype), (*out.shape[:2], strips)
    )
    left = ir.assume(strip_number * strip, 0)
    right = ir.minimum(left + strip, out.shape[2])
    ends = tables[2]
    size = ir.group_size()
    first = ir.assume(place_of_tap(ends[0, left], ends[1, left], ir.value_of(0)), 0) // lanes * lanes
    line = ir.shared(tables[1].dtype, tuning.RESIZE_GPU_SHARED_COLUMNS)
    for at in ir.loop(ir.thread_id() * lanes, ends[1, right - 1] + 1 - first, size * lanes):
        columns = ir.ramp(ir.assume(first + at, 0, None, lanes), lanes)
        line.store(at, _average(lambda k: x[plane, k, columns], tables[0], tables[1], row, lanes))  # noqa: B023
    ir.barrier()
    for column in ir.loop(left + ir.thread_id(), right, size):
        out[plane, row, column] = _average(lambda k: line[k - first], ends, tables[3], column, 1)
