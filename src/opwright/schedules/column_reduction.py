"""Column reduction, as a multi-pass split reduction. Neighbours in memory belong to different results.

Vector lanes and threads take neighbouring columns, so that every load is contiguous. The rows are dealt round-robin
into splits. Each launch leaves one partial result for each split, and the next launch takes those as its rows.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Int, Value
from opwright.ir.threads import Combine
from opwright.ir.types import UNSIGNED
from opwright.kernels import tuning
from opwright.kernels.core.launch import ceil_div, floor_power
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.core.views import merged_shape, unravel
from opwright.kernels.reduce.row import Span, merge_in_blocks, merge_pairwise
from opwright.sizes import ample, is_open, most, typical
from opwright.tensors.layout import MAX_RANK
from opwright.tensors.tensor import Tensor

#: An open number of rows is split at least this often, so that one plan serves it up to some thousands.
_OPEN_PASSES = 2


class Reduction(NamedTuple):
    """How elements become one result, in any grouping."""

    #: Gives values of `dtypes`, from an element and its position among those that are reduced.
    term: Callable[[Value, Value], Sequence[Value]]
    combine: Combine
    identity: tuple[float, ...]
    dtypes: tuple[DType, ...]
    #: Gives the result, from the merged values and the number of elements.
    finish: Callable[[Sequence[Value], Int], Value] = lambda values, count: values[-1]


def column_axes(x: Tensor, axes: Sequence[int]) -> list[int]:
    """The trailing kept axes whose strides are shorter than those of all reduced axes.

    If there are none, or they hold too few columns, the list is empty and a row reduction is better.
    """
    strides = {axis: abs(typical(stride)) for axis, stride in enumerate(x._layout.strides) if x.shape[axis] > 1}
    shortest = min((stride for axis, stride in strides.items() if axis in axes), default=None)
    kept = [axis for axis in strides if axis not in axes]
    outside = [axis for axis in kept if shortest is not None and strides[axis] >= shortest]
    columns = [axis for axis in kept if axis > max(outside, default=-1)]
    enough = ample(prod(x.shape[axis] for axis in columns)) >= tuning.COLUMN_MIN_COLUMNS.on(x.device.capabilities)
    return columns if enough else []


def reduce_columns(
    reduction: Reduction, x: Tensor, axes: Sequence[int], columns: Sequence[int], dtype: DType
) -> Tensor:
    """The results for the axes that are kept, flat. `x` is not empty."""
    others = [axis for axis in range(x.ndim) if axis not in (*axes, *columns)]
    outer, rows, inner = (
        merged_shape(tuple(x.shape[axis] for axis in group), tuple(x._layout.strides[axis] for axis in group))
        for group in (others, axes, columns)
    )
    if len(outer) + len(rows) + len(inner) > MAX_RANK:
        outer, rows, inner = ((prod(group),) for group in (outer, rows, inner))
    x = x.transpose((*others, *axes, *columns)).reshape(*outer, *rows, *inner)
    ranks = (len(outer), len(rows))
    shape = (prod(outer) * prod(inner[:-1]), inner[-1])
    count = n = prod(rows)
    batched = typical(x.size) >= tuning.COLUMN_LARGE_SIZE and not x.device.capabilities.is_cpu
    split_rows, later_split_rows = _split_rows(x)
    # Partial results of different dtypes, such as a value and its position, share one tensor as raw bits.
    word = UNSIGNED[max(each.itemsize for each in reduction.dtypes)]

    def store(at: At, out: Stored, x: Source, ranks: tuple[int, int] | None) -> None:
        line, split, column = at
        for slot, value in enumerate(_reduce_split(reduction, x, ranks, (line, column), split, out.shape[2], batched)):
            out[slot, line, split, column] = ir.bits_of(value)

    def value(at: At, x: Source, ranks: tuple[int, int] | None, count: Source) -> Value:
        return reduction.finish(_reduce_split(reduction, x, ranks, at, 0, 1, batched), count[()])

    input_ranks: tuple[int, int] | None = ranks
    passes = _OPEN_PASSES if is_open(n) else 0
    while (passes := passes - 1) >= 0 or n > split_rows:
        n = most(2, ceil_div(n, split_rows))
        domain = (shape[0], n, shape[1])
        partials = (len(reduction.dtypes), *domain)
        x = primitives.each(
            store, domain, x, input_ranks, shape=partials, dtype=word, vectors=True, once=[0], work=split_rows
        )
        input_ranks = None
        split_rows = later_split_rows
    return primitives.indexed(value, shape, x, input_ranks, primitives.number(count, ir.i64), dtype=dtype, once=[0])


def _split_rows(x: Tensor) -> tuple[int, int]:
    """The most rows that a thread reduces in the first launch, and in later ones."""
    if typical(x.size) < tuning.COLUMN_LARGE_SIZE:
        return tuning.COLUMN_SPLIT_ROWS, tuning.COLUMN_SPLIT_ROWS
    rows = tuning.COLUMN_SPLIT_ROWS_LARGE.on(x.device.capabilities)
    filling = floor_power(ceil_div(typical(x.size) + 1, tuning.COLUMN_GPU_PARTIAL_RESULTS))
    return rows if x.device.capabilities.is_cpu else min(max(filling, rows // 2), 2 * rows), rows


def _reduce_split(
    reduction: Reduction, x: Source, ranks: tuple[int, int] | None, at: At, first: Int, step: Int, batched: bool
) -> Sequence[Value]:
    """Reduce rows `first`, `first + step`, ... of one column.

    In the first pass `x` is the input, and `ranks` counts its outer and its reduced axes. In later passes `ranks` is
    None, and `x` holds partial results. If `batched`, the loads of several rows are in flight together.
    """
    line, column = at
    if ranks is None:
        n = x.shape[2]

        def term(row: Value) -> Sequence[Value]:
            words = (x[slot, line, row, column] for slot in range(len(reduction.dtypes)))
            return [ir.bitcast(ir.cast(word, UNSIGNED[t.itemsize]), t) for word, t in zip(words, reduction.dtypes)]

    else:
        start = ranks[0]
        stop = sum(ranks)
        n = prod(x.shape[start:stop])
        place = unravel(line, (*x.shape[:start], *x.shape[stop:-1]))

        def term(row: Value) -> Sequence[Value]:
            return reduction.term(x[(*place[:start], *unravel(row, x.shape[start:stop]), *place[start:], column)], row)

    lanes = max(line.lanes, column.lanes)
    empty = [ir.splat(ir.cast(value, dtype), lanes) for value, dtype in zip(reduction.identity, reduction.dtypes)]
    tallest = max(tuning.COLUMN_SPLIT_ROWS, tuning.COLUMN_SPLIT_ROWS_LARGE.on(ir.capabilities()))
    height = ir.assume(ir.value_of((n - first + step - 1) // step), 1, 2 * tallest if batched else tallest)

    def terms(span: Span) -> Iterator[Sequence[Value]]:
        return (term(ir.assume(first + i * step, 0)) for i in ir.loop(*span, unroll=4, runs=True))

    if batched:
        return _merge_in_batches(lambda i: term(ir.assume(first + i * step, 0)), reduction.combine, empty, height)
    return merge_in_blocks(terms, reduction.combine, empty, (0, height), (tuning.COLUMN_SPLIT_ROWS,))


def _merge_in_batches(
    term: Callable[[Value], Sequence[Value]], combine: Combine, empty: Sequence[Value], count: Value
) -> Sequence[Value]:
    """Combine `count` terms, in unrolled batches. Only the last needs its positions clamped and its values masked."""
    size = tuning.COLUMN_GPU_ROWS_IN_FLIGHT[empty[0].lanes < 4]
    totals = [ir.Variable(value) for value in empty]

    def add(batch: list[Sequence[Value]]) -> None:
        for total, value in zip(totals, combine([total.value for total in totals], merge_pairwise(combine, batch))):
            total.value = value

    def masked(i: Value) -> Sequence[Value]:
        values = term(ir.minimum(i, count - 1))
        return [ir.where(i < count, ir.cast(value, each.dtype), each) for value, each in zip(values, empty)]

    whole = count // size * size
    for start in ir.loop(0, whole, size, unroll=0):
        add([term(start + i) for i in range(size)])
    with ir.when(whole < count):
        add([masked(whole + i) for i in range(size)])
    return [total.value for total in totals]
