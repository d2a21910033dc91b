"""Scatter-add without atomics: a sort by index, then a segmented reduction, in a fixed order.

Once the indices are sorted, the rows with one target form a segment. So that no thread adds many rows, however often
one index comes, there is a tree of partial sums: level 0 is the sorted rows, and each further level sums aligned blocks
of the one before. A segment takes its two ragged ends from each level, and leaves the blocks between to the next.
"""

from collections.abc import Callable, Sequence

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.sort.keys import position
from opwright.schedules.indices import count_leading, search_steps, sort_indices, sorted_target
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.tensor import Tensor

#: An associative operation, and its identity. "Sum" below stands for any such reduction.
Fold = tuple[Callable[[Value, Value], Value], float]
SUM: Fold = (lambda a, b: a + b, 0)
#: The entries of one level that make an entry of the next.
_BLOCK = 16


def scatter_add(rows: Tensor, indices: Tensor, extent: int, wraps: bool) -> Tensor:
    """Add each of [outer, indices, inner] into [outer, extent, inner] at its index. Nothing is empty."""
    outer, n, inner = rows.shape
    targets, keys = sort_indices(indices.reshape(1, n), extent, wraps)
    starts = primitives.indexed(_segment_start, (extent + 1,), targets, keys, search_steps(n), dtype=ir.i32)
    parts = tuning.SCATTER_ADD_VECTORS.on(rows.device.capabilities)
    parts = parts if inner % (parts * 128) == 0 else 1  # each part must be whole loads of a warp: 32 threads by 4
    domain = (outer, extent, inner // parts)
    inputs = (starts, keys, (parts,), *tree_of_sums(rows, targets, keys, SUM))
    shape = (outer, extent, inner)
    work = 1 + n // extent
    return primitives.each(_segment_sum, domain, *inputs, shape=shape, dtype=rows.dtype, vectors=True, work=work)


def tree_of_sums(rows: Tensor, targets: Tensor | None, keys: Tensor, fold: Fold) -> list[Tensor]:
    """The levels, given what `sort_indices` returned."""
    outer, _, inner = rows.shape
    wide = arithmetic_type(plain_dtype(rows.dtype))
    levels = [rows]
    while levels[-1].shape[1] > 2 * _BLOCK:
        shape = (outer, levels[-1].shape[1] // _BLOCK, inner)
        span = primitives.number(_BLOCK ** len(levels), ir.i32)
        operands = (levels[-1], targets, keys, span, len(levels) == 1, fold)
        levels.append(primitives.each(_block_sum, shape, *operands, shape=shape, dtype=wide, vectors=True, work=_BLOCK))
    return levels


def _segment_start(at: At, targets: Source | None, keys: Source, steps: Source) -> Value:
    return count_leading(lambda rank: sorted_target(targets, keys, 0, rank) < at[0], keys.shape[1], steps, at[0].lanes)


def _entry(at: At, rank: Value, rows: Source, keys: Source | None, wide: DType) -> Value:
    """An entry of a level. Level 0 is never stored: it is the input, read in the order of `keys`."""
    rank = ir.assume(rank, 0)
    return ir.cast(rows[at[0], rank if keys is None else position(keys[0, rank]), at[2]], wide)


def _block_sum(
    at: At, out: Stored, rows: Source, targets: Source | None, keys: Source, span: Source, first_level: bool, fold: Fold
) -> None:
    """Only a block whose `span` rows all have one target is ever read, so the others are left unwritten."""
    combine, identity = fold
    total = ir.Variable(ir.cast(identity, out.dtype), at[2].lanes)
    first = at[1] * span[()]
    with ir.when(sorted_target(targets, keys, 0, first) == sorted_target(targets, keys, 0, first + span[()] - 1)):
        for i in ir.loop(_BLOCK, unroll=4):
            entry = _entry(at, at[1] * _BLOCK + i, rows, keys if first_level else None, out.dtype)
            total.value = combine(total.value, entry)
        out[at] = total.value


def segment_sums(
    places: Sequence[At], low: Value, high: Value, keys: Source, levels: Sequence[Source], fold: Fold
) -> list[Value]:
    """The sum of the sorted rows from `low` up to `high`, at the outer and inner index of each place."""
    combine, identity = fold
    wide = arithmetic_type(levels[0].dtype)
    totals = [ir.Variable(ir.cast(identity, wide), at[2].lanes) for at in places]
    with ir.when(low < high):
        for rows in levels:
            first = (low + _BLOCK - 1) // _BLOCK
            last = first if rows is levels[-1] else ir.maximum(high // _BLOCK, first)
            skipped = (last - first) * _BLOCK
            sums = [ir.Variable(ir.cast(identity, wide), at[2].lanes) for at in places]
            for i in ir.loop(low, high - skipped, unroll=int(len(places) == 1)):
                rank = ir.where(i < first * _BLOCK, i, i + skipped)
                for at, each in zip(places, sums):
                    each.value = combine(each.value, _entry(at, rank, rows, keys if rows is levels[0] else None, wide))
            for total, each in zip(totals, sums):
                total.value = combine(total.value, each.value)
            low, high = first, last
    return [total.value for total in totals]


def _segment_sum(at: At, out: Stored, starts: Source, keys: Source, fixed: tuple[int], *levels: Source) -> None:
    """The sum of the rows with target `at[1]`. It takes one vector from each of `parts` equal parts of a row."""
    (parts,) = fixed
    places = [(*at[:2], at[2] + part * (out.shape[2] // parts)) for part in range(parts)]
    low, high = (ir.assume(starts[at[1] + end], 0) for end in (0, 1))
    for place, total in zip(places, segment_sums(places, low, high, keys, levels, SUM)):
        out[place] = total
