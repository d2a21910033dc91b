"""Two-pass variance: the mean, then the squared distances from it. One pass, mean(x^2) - mean(x)^2, would cancel.

Down the columns of a large tensor a second pass would read memory again, so a GPU merges moments in one pass there.
"""

from collections.abc import Sequence

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.ir.math import quick
from opwright.kernels import tuning
from opwright.kernels.core.sources import Source
from opwright.kernels.reduce.row import Row
from opwright.schedules.column_reduction import Reduction, column_axes, reduce_columns
from opwright.schedules.reduction import as_rows, averaging, reduce_axes, summing
from opwright.sizes import typical
from opwright.tensors.tensor import Tensor


def squared_deviations(x: Tensor, axes: Sequence[int], wide: DType) -> Tensor:
    """The sums of `(x - mean)^2` over some axes, for the caller to reshape. `x` is not empty."""

    def widened(x: Tensor) -> Tensor:
        return x if x.dtype is wide else primitives.convert(x, wide)

    columns = column_axes(x, axes)
    if not columns:  # one kernel, which still has the row at hand for the second pass
        return primitives.rows(_row_squares, widened(as_rows(x, axes)), dtype=wide, reductions=2, keep=False)
    # In the order of memory, so that what is computed from `x` is reduced down its columns too.
    others = [axis for axis in range(x.ndim) if axis not in (*axes, *columns)]
    x = x.transpose((*others, *axes, *columns))
    axes = range(len(others), len(others) + len(axes))
    if typical(x.size) >= tuning.COLUMN_LARGE_SIZE and not x.device.capabilities.is_cpu:
        return _in_one_pass(x, axes, wide)
    mean = reduce_axes(averaging(wide), widened(x), axes, wide)
    mean = mean.reshape([1 if axis in axes else n for axis, n in enumerate(x.shape)])
    squares = primitives.elementwise(lambda x, mean: _squared_distance(ir.cast(x, wide), mean), x, mean, dtype=wide)
    return reduce_axes(summing(wide), squares, axes, wide)


def _in_one_pass(x: Tensor, axes: range, wide: DType) -> Tensor:
    """Each column is taken relative to its first element, so that a large mean does not enter the rounding errors."""
    origin = x[(*[slice(None)] * axes.start, *[slice(1)] * len(axes))]
    shifted = primitives.elementwise(lambda x, origin: ir.cast(x, wide) - origin, x, origin, dtype=wide)
    moments = Reduction(_moments_of_one, _merge_moments, (0, 0, 0), (wide,) * 3)
    return reduce_columns(moments, shifted, axes, range(axes.stop, x.ndim), wide)


def _moments_of_one(element: Value, position: Value) -> Sequence[Value]:
    """The count, the mean and the sum of squared deviations, which is NaN unless the element is finite."""
    return ir.cast(1, element.dtype), element, element - element


def _merge_moments(a: Sequence[Value], b: Sequence[Value]) -> Sequence[Value]:
    """The pairwise update of Chan, Golub and LeVeque."""
    count = a[0] + b[0]
    distance = b[1] - a[1]
    shift = distance * quick.divide(b[0], ir.maximum(count, 1))
    return count, a[1] + shift, ir.mad(shift * a[0], distance, a[2] + b[2])


def _squared_distance(x: Value, centre: Value) -> Value:
    return (x - centre) * (x - centre)


def _row_squares(row: Row, x: Source) -> Value:
    centre = row.sum(x.__getitem__) / row.size
    return row.sum(lambda at: _squared_distance(x[at], centre))
