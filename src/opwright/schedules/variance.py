"""Two-pass variance: the mean, then the squared distances from it. One pass, mean(x^2) - mean(x)^2, would cancel."""

from collections.abc import Sequence

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.kernels.core.sources import Source
from opwright.kernels.reduce.row import Row
from opwright.schedules.column_reduction import column_axes
from opwright.schedules.reduction import as_rows, averaging, reduce_axes, summing
from opwright.tensors.tensor import Tensor


def squared_deviations(x: Tensor, axes: Sequence[int], wide: DType) -> Tensor:
    """The sums of `(x - mean)^2` over some axes, for the caller to reshape. `x` is not empty."""

    def widened(x: Tensor) -> Tensor:
        return x if x.dtype is wide else primitives.convert(x, wide)

    if not column_axes(x, axes):  # one kernel, which still has the row at hand for the second pass
        return primitives.rows(_row_squares, widened(as_rows(x, axes)), dtype=wide, reductions=2, keep=False)
    mean = reduce_axes(averaging(wide), widened(x), axes, wide)
    mean = mean.reshape([1 if axis in axes else n for axis, n in enumerate(x.shape)])
    squares = primitives.elementwise(lambda x, mean: _squared_distance(ir.cast(x, wide), mean), x, mean, dtype=wide)
    return reduce_axes(summing(wide), squares, axes, wide)


def _squared_distance(x: Value, centre: Value) -> Value:
    return (x - centre) * (x - centre)


def _row_squares(row: Row, x: Source) -> Value:
    centre = row.sum(x.__getitem__) / row.size
    return row.sum(lambda at: _squared_distance(x[at], centre))
