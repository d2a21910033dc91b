"""The mean and variance of each channel of a batch.

A row-major batch has each channel in several runs of memory. Each run is reduced as a row, and the runs' moments are
then merged as Chan, Golub and LeVeque do. Any other layout is a column reduction.
"""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.schedules.column_reduction import column_axes
from opwright.schedules.reduction import averaging, reduce_axes
from opwright.schedules.variance import squared_deviations
from opwright.tensors.tensor import Tensor


def channel_moments(x: Tensor, wide: DType) -> tuple[Tensor, Tensor]:
    """`x` is [batch, channels, ...] and not empty. The variance is the biased one."""
    batch, channels, *size = x.shape
    axes = (0, *range(2, x.ndim))
    if batch == 1 or prod(size) == 1 or column_axes(x, axes):
        return _moments(x, axes, wide, (channels,))
    means, variances = _moments(x, axes[1:], wide, (batch, channels))
    mean, between = _moments(means, (0,), wide, (channels,))
    within = reduce_axes(averaging(wide), variances, (0,), wide).reshape(channels)
    return mean, primitives.elementwise(lambda a, b: a + b, within, between, dtype=wide)


def _moments(x: Tensor, axes: tuple[int, ...], wide: DType, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    mean = reduce_axes(averaging(wide), x, axes, wide).reshape(shape)
    squares = squared_deviations(x, axes, wide).reshape(shape)
    count = prod(x.shape[axis] for axis in axes)
    return mean, primitives.elementwise(lambda total, count: total / count, squares, count, dtype=wide)
