"""Last write wins: drops every index of a scatter that a later one repeats, so that no two stores race.

There are three ways to find them:

- all pairs: compare each index with every later one, if there are few;
- a last-writer table with an entry for each target, filled serially on a CPU and by an atomic maximum on a GPU;
- a stable sort, which makes equal indices neighbours, if the table would be too large.
"""

from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value
from opwright.kernels import tuning
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Planner
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.reduce.row import Row
from opwright.kernels.sort.keys import LONGEST_ROW, position
from opwright.schedules.indices import sort_indices, sorted_target, target_of, target_type
from opwright.tensors.tensor import Tensor, broadcast_to


def keep_last(lines: Tensor, extent: int, wraps: bool) -> Tensor:
    """The targets of a matrix of indices. One that comes again later in its line is put out of range."""
    count, n = lines.shape
    dtype = target_type(extent)
    capabilities = lines.device.capabilities
    few = n <= tuning.DUPLICATES_SHORT_LINE or count * n * n <= tuning.DUPLICATES_MAX_PAIRS.on(capabilities)
    most_bytes = capabilities.max_allocation // tuning.DUPLICATES_GPU_TABLE_SHARE
    table_shape = (count, extent + 1)  # the last entry takes the indices that are out of range
    table_pays = tuning.DUPLICATES_SHORT_LINE < n <= LONGEST_ROW and extent <= n * n
    if table_pays and capabilities.is_cpu:
        writers = primitives.each(_fill_table_serially, (count,), lines, wraps, shape=table_shape, dtype=ir.i32, work=n)
    elif few:
        operands = (broadcast_to(lines[:, None], (count, n, n)), lines, primitives.number(extent, dtype), wraps)
        return primitives.rows(_last_by_pairs, *operands, dtype=dtype, reductions=1, keep=False)
    elif table_pays and prod(table_shape) * ir.i32.itemsize <= most_bytes:
        writers = primitives.template(_plan_table, table_shape, lines, wraps, dtype=ir.i32)
    else:
        ordered = sort_indices(lines, extent, wraps)
        return primitives.each(_last_by_sorting, lines.shape, *ordered, shape=lines.shape, dtype=dtype)
    return primitives.indexed(_last_by_table, lines.shape, writers, lines, wraps, dtype=dtype)


def _last_by_pairs(row: Row, others: Source, lines: Source, extent: Source, wraps: bool) -> Value:
    own = target_of(lines[row.index], extent[()], wraps)
    later = row.sum(lambda at: ir.cast((target_of(others[at], extent[()], wraps) == own) & (at[-1] > at[-2]), ir.i32))
    return ir.where(later > 0, -1, own)


def _last_by_sorting(at: At, out: Stored, targets: Source | None, keys: Source) -> None:
    line, rank = at
    last = keys.shape[1] - 1
    target, following = (sorted_target(targets, keys, line, each) for each in (rank, ir.minimum(rank + 1, last)))
    out[line, position(keys[at])] = ir.where((rank < last) & (following == target), -1, target)


def _fill_table_serially(at: At, out: Stored, lines: Source, wraps: bool) -> None:
    """Each index in turn stores its position in its target's entry. Other entries are never written or read."""
    for number in ir.loop(lines.shape[1]):
        out[at[0], target_of(lines[at[0], number], out.shape[1] - 1, wraps)] = number


def _clear_entry(at: At, out: Stored, lines: Source, wraps: bool) -> None:
    out[at[0], target_of(lines[at], out.shape[1] - 1, wraps)] = 0


def _raise_entry(at: At, out: Stored, lines: Source, wraps: bool) -> None:
    out.store_max((at[0], target_of(lines[at], out.shape[1] - 1, wraps)), at[1])


def _plan_table(planner: Planner, out: Stored, lines: Source, wraps: bool) -> None:
    """The same table, with a thread for each index. An integer maximum is the same in any order."""
    for formula in (_clear_entry, _raise_entry):
        plan_each(planner, Formula(formula), lines.shape, (out, lines, wraps), vectors=False)


def _last_by_table(at: At, writers: Source, lines: Source, wraps: bool) -> Value:
    target = target_of(lines[at], writers.shape[1] - 1, wraps)
    return ir.where(writers[at[0], target] == at[1], target, -1)
