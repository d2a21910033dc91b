"""Reduction over any axes: the choice between a row reduction and a column reduction, by the order of memory."""

import math
from collections.abc import Callable, Sequence

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.sources import Source
from opwright.kernels.reduce.row import Row
from opwright.schedules.column_reduction import Reduction, column_axes, reduce_columns
from opwright.tensors.tensor import Tensor


def reduce_axes(reduction: Reduction, x: Tensor, axes: Sequence[int], dtype: DType) -> Tensor:
    """The results in row-major order, for the caller to reshape. No reduced axis is empty."""
    if x.size and (columns := column_axes(x, axes)):
        return reduce_columns(reduction, x, axes, columns, dtype)

    def formula(row: Row, x: Source) -> Value:
        merged = row.reduce(lambda at: reduction.term(x[at], at[-1]), reduction.combine, reduction.identity)
        return reduction.finish(merged, row.size)

    return primitives.rows(formula, as_rows(x, axes), dtype=dtype, reductions=1, keep=False)


def as_rows(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with these axes merged into one last axis."""
    kept = [each for each in range(x.ndim) if each not in axes]
    outer = [x.shape[each] for each in kept]
    merged = [*outer[:-2], math.prod(outer[-2:])] if len(outer) == 8 else outer
    return x.transpose((*kept, *axes)).reshape(*merged, math.prod(x.shape[each] for each in axes))


def folding(combine: Callable[[Value, Value], Value], identity: float, dtype: DType) -> Reduction:
    """The reduction by one associative operation. Elements are converted to `dtype`, and held in 32 bits or more."""
    wide = arithmetic_type(dtype)
    dtype = wide if dtype.is_float else dtype

    def term(element: Value, position: Value) -> Sequence[Value]:
        return (ir.cast(ir.cast(element, dtype), wide),)

    return Reduction(term, lambda a, b: (combine(a[0], b[0]),), (identity,), (wide,))


def summing(dtype: DType) -> Reduction:
    return folding(lambda a, b: a + b, 0, dtype)


def averaging(dtype: DType) -> Reduction:
    return summing(dtype)._replace(finish=lambda totals, count: totals[0] / count)
