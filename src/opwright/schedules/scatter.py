"""A scatter into a copy of a tensor, which overwrites or reduces, in a fixed order and with no float atomics.

- In order: a task owns some of the result, and applies in turn each update that falls there. CPUs always do this, and
  GPUs where the lines of indices are short.
- A GPU uses integer atomics where the order cannot matter (`scatter_atomic`).
- It sorts each of several lines of indices that are not long, and a thread then applies each run of equal ones.
- Otherwise an overwrite first drops each index that comes again later (`duplicate_indices`), and a reduction sorts the
  indices and reduces each run of equal ones (`scatter_add`).
"""

from typing import Any

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.map import plan_copy, plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.sort.keys import position
from opwright.schedules.duplicate_indices import keep_last
from opwright.schedules.indices import (
    bounds_checked,
    count_leading,
    search_steps,
    sort_indices,
    sorted_target,
    target_type,
)
from opwright.schedules.scatter_add import Fold, segment_sums, tree_of_sums
from opwright.schedules.scatter_atomic import is_order_free, scatter_by_atomics
from opwright.sizes import typical
from opwright.tensors.tensor import Tensor, broadcast_to


def scatter(
    x: Tensor,
    indices: Tensor,
    values: Tensor,
    fold: Fold | None,
    dtype: DType,
    *,
    wraps: bool,
    include_self: bool,
    reduction: str | None = None,
) -> Tensor:
    """Put `values` of [outer, n, inner] into `x` of [outer, extent, inner], along the middle axis. Nothing is empty.

    `indices` has the shape of `values`, or 1 for the outer or inner extent. One out of range is dropped. With no
    `fold`, the last value for a position counts. Without `include_self`, a position that gets one starts afresh.
    `reduction` is the fold's name, which may allow atomics.
    """
    n = indices.shape[1]
    lines = indices.shape[0] * indices.shape[2]
    many_lines = typical(lines) >= tuning.SCATTER_GPU_MANY_LINES
    short = tuning.SCATTER_GPU_LONGEST_LINE if many_lines else tuning.SCATTER_GPU_SHORT_LINE
    if x.device.capabilities.is_cpu or n <= short:
        held = arithmetic_type(dtype) if fold and dtype.is_half else dtype
        operands = (x, indices, values, fold, wraps, include_self)
        once = [0, 2] if indices.shape[0] < x.shape[0] else [0, 1, 2]
        result = primitives.template(_plan_in_order, x.shape, *operands, dtype=held, once=once)
        return result if held is dtype else primitives.convert(result, dtype)
    if reduction and is_order_free(reduction, dtype):
        return scatter_by_atomics(x, indices, values, reduction, dtype, wraps, include_self)
    if fold and lines > 1 and n <= tuning.SCATTER_GPU_LONGEST_SORTED_LINE:
        ordered = sort_indices(indices.transpose(0, 2, 1).reshape(lines, n), x.shape[1], wraps)
        shared = (indices.shape[0] == 1, indices.shape[2] == 1)
        runs = (x, values, *ordered, search_steps(n), shared, fold, include_self)
        return primitives.template(_plan_runs, x.shape, *runs, dtype=dtype, once=[0])
    shape = x.shape
    x, line, values = _as_one_line(x, indices, values, wraps)
    if fold is None:
        targets = keep_last(line, x.shape[1], False)
        result = primitives.template(_plan_overwrite, x.shape, x, targets, values, dtype=dtype, once=[0, 2])
        return result.reshape(shape)
    wide_targets, keys = sort_indices(line, x.shape[1], False)
    ends = primitives.indexed(_segment_end, (line.size,), wide_targets, keys, search_steps(line.size), dtype=ir.i32)
    segments = (x, wide_targets, keys, ends, fold, include_self, *tree_of_sums(values, wide_targets, keys, fold))
    return primitives.template(_plan_segments, x.shape, *segments, dtype=dtype, once=[0]).reshape(shape)


def _as_one_line(x: Tensor, indices: Tensor, values: Tensor, wraps: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The same scatter with a single line of indices: the axes along which they vary are merged into the middle one."""
    outer, extent, inner = x.shape
    columns = indices.shape[2]
    lines = outer if columns > 1 else indices.shape[0]
    indices = broadcast_to(indices, (lines, *indices.shape[1:]))
    dtype = target_type(lines * extent * columns)

    def merged(at: At, indices: Source, extent: Value) -> Value:
        target, inside = bounds_checked(indices[at], extent, wraps)
        return ir.where(inside, (ir.cast(at[0], dtype) * extent + target) * indices.shape[2] + at[2], -1)

    line = primitives.indexed(merged, indices.shape, indices, extent, dtype=dtype, once=[0]).reshape(1, -1)
    shape = (outer // lines, -1, inner // columns)
    return x.reshape(shape), line, values.reshape(shape)


def _plan_in_order(planner: Planner, out: Stored, x: Source, indices: Source, values: Source, *options: Any) -> None:
    """A task takes some columns of one line. A CPU with too few tasks also shares out the targets of whole rows."""
    plan_copy(planner, out, x)
    capabilities = planner.capabilities
    outer, extent, inner = out.shape
    whole_rows = indices.shape[2] == 1
    width = min(inner, tuning.SCATTER_CPU_COLUMNS) if capabilities.is_cpu else 1
    lanes = capabilities.vector_lanes if whole_rows and width >= capabilities.vector_lanes > 1 else 1
    strips = ceil_div(inner, width)
    parts = ceil_div(capabilities.compute_units, outer * strips) if lanes > 1 else 1
    layout = (indices.shape[0] == 1, whole_rows, lanes, width == 1)
    operands = (out, indices, values, layout, width, ceil_div(extent, parts), *options)
    work = ceil_div(indices.shape[1] * width * (4 if lanes == 1 else 1), parts)
    plan_each(planner, Formula(_in_order), (outer, parts, strips), operands, vectors=False, work=work, scatters=True)


def _in_order(
    at: At,
    out: Stored,
    indices: Source,
    values: Source,
    layout: tuple[bool, bool, int, bool],
    width: Value,
    span: Value,
    fold: Fold | None,
    wraps: bool,
    include_self: bool,
) -> None:
    line, part, strip = at
    one_line, whole_rows, lanes, one_column = layout
    start = ir.assume(strip * width, 0)
    stop = ir.minimum(start + width, out.shape[2])

    def apply(number: Value, column: Value, first: Value, last: Value, clears: bool) -> None:
        """Apply the update that one index names, to the columns from `first` up to `last`."""
        index = indices[0 if one_line else line, number, 0 if whole_rows else column]
        target, inside = bounds_checked(index, out.shape[1], wraps)

        def update(column: Value) -> None:
            place = (line, target, column)
            value = values[line, number, column]
            out[place] = value if fold is None else fold[1] if clears else fold[0](out[place], value)

        if lanes == 1:
            with ir.when(inside):
                update(column)
            return
        with ir.when(inside & (target >= part * span) & (target < (part + 1) * span)):
            vector_end = ir.assume(last - (last - first) % lanes, 0)
            for each in ir.loop(first, vector_end, lanes):
                update(ir.ramp(each, lanes))
            for each in ir.loop(vector_end, last, unroll=0):
                update(each)

    for clears in (False,) if include_self or fold is None else (True, False):
        for number in ir.loop(indices.shape[1]):
            for column in [start] if lanes > 1 or one_column else ir.loop(start, stop):
                apply(number, column, start, stop, clears)


def _plan_runs(planner: Planner, out: Stored, x: Source, values: Source, *rest: Any) -> None:
    plan_copy(planner, out, x)
    plan_each(planner, Formula(_fold_run), values.shape, (out, values, *rest), vectors=False, scatters=True)


def _fold_run(
    at: At,
    out: Stored,
    values: Source,
    targets: Source | None,
    keys: Source,
    steps: Source,
    shared: tuple[bool, bool],
    fold: Fold,
    include_self: bool,
) -> None:
    """The thread at the first of a run of equal targets folds it, in the order that it had in its line."""
    outer, rank, inner = at
    line = 0 if shared[0] else outer
    line = line if shared[1] else line * values.shape[2] + inner
    own = sorted_target(targets, keys, line, rank)
    target, inside = bounds_checked(own, out.shape[1], False)
    with ir.when(inside & ((rank == 0) | (sorted_target(targets, keys, line, ir.maximum(rank - 1, 0)) != own))):
        end = count_leading(lambda other: sorted_target(targets, keys, line, other) <= own, keys.shape[1], steps, 1)
        wide = arithmetic_type(out.dtype)
        total = ir.Variable(ir.cast(out[outer, target, inner] if include_self else fold[1], wide))
        for each in ir.loop(rank, end, unroll=4):
            total.value = fold[0](total.value, ir.cast(values[outer, position(keys[line, each]), inner], wide))
        out[outer, target, inner] = total.value


def _plan_overwrite(planner: Planner, out: Stored, x: Source, targets: Source, values: Source) -> None:
    plan_copy(planner, out, x)
    plan_each(planner, Formula(_overwrite), values.shape, (out, targets, values), scatters=True)


def _overwrite(at: At, out: Stored, targets: Source, values: Source) -> None:
    target, inside = bounds_checked(targets[0, at[1]], out.shape[1], False)
    with ir.when(inside):
        out[at[0], target, at[2]] = values[at]


def _segment_end(at: At, targets: Source | None, keys: Source, steps: Source) -> Value:
    """For the first of a run of equal targets, where the run ends. For the others, 0."""
    (rank,) = at
    own = sorted_target(targets, keys, 0, rank)
    first = (rank == 0) | (sorted_target(targets, keys, 0, ir.maximum(rank - 1, 0)) != own)
    end = count_leading(lambda other: sorted_target(targets, keys, 0, other) <= own, keys.shape[1], steps, rank.lanes)
    return ir.where(first, end, 0)


def _plan_segments(planner: Planner, out: Stored, x: Source, targets: Source | None, keys: Source, *rest: Any) -> None:
    plan_copy(planner, out, x)
    domain = (out.shape[0], keys.shape[1], out.shape[2])
    plan_each(planner, Formula(_fold_segment), domain, (out, targets, keys, *rest), scatters=True)


def _fold_segment(
    at: At,
    out: Stored,
    targets: Source | None,
    keys: Source,
    ends: Source,
    fold: Fold,
    include_self: bool,
    *levels: Source,
) -> None:
    rank = at[1]
    end = ir.assume(ends[rank], 0)
    target, inside = bounds_checked(sorted_target(targets, keys, 0, rank), out.shape[1], False)
    with ir.when(inside & (rank < end)):
        place = (at[0], target, at[2])
        (total,) = segment_sums([at], rank, end, keys, levels, fold)
        out[place] = fold[0](ir.cast(out[place], total.dtype), total) if include_self else total
