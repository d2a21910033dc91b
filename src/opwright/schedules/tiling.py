"""Tiling a tensor, as NumPy's `tile` does, by a broadcast copy; and its gradient, the sum of the tiles."""

from collections.abc import Sequence
from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core.sources import At, Source
from opwright.kernels.core.views import Shape
from opwright.schedules.reduction import reduce_axes, summing
from opwright.tensors.layout import MAX_RANK
from opwright.tensors.tensor import Tensor, broadcast_to


def tiled(x: Tensor, reps: Sequence[int]) -> Tensor:
    """`x` repeated `reps[i]` times along each axis i."""
    shape = [count * n for count, n in zip(reps, x.shape)]
    pairs = [pair for count, n in zip(reps, x.shape) for pair in ((1, count), (n, n)) if pair[1] != 1]
    short = x.ndim > 0 and reps[-1] > 1 and 1 < x.shape[-1] < tuning.TILE_MIN_BROADCAST_WIDTH
    if len(pairs) <= MAX_RANK and not short:
        # Put a broadcast axis before each axis that repeats, and copy that view.
        view = broadcast_to(x.reshape([old for old, _ in pairs]), [new for _, new in pairs])
        return primitives.convert(view, x.dtype).reshape(shape)
    width = x.shape[-1]  # compiled in, since dividing a vector by a run-time value is slow

    def value(at: At, x: Source) -> Value:
        return x.consecutive((*(i % n for i, n in zip(at[:-1], x.shape)), at[-1] % width))

    return primitives.indexed(value, shape, x, dtype=x.dtype)


def sum_of_tiles(grad: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """The sum of the tiles of this shape in `grad`, which is not empty and has the same rank."""
    wide = arithmetic_type(dtype)
    counts = [m // n for m, n in zip(grad.shape, shape)]
    while prod(counts) > tuning.TILE_MAX_SERIAL_SUM:
        axis = counts.index(max(counts))
        tiles = grad.reshape(prod(grad.shape[:axis]), counts[axis], -1)
        total = reduce_axes(summing(wide), tiles if tiles.dtype is wide else primitives.convert(tiles, wide), [1], wide)
        grad = total.reshape(*grad.shape[:axis], shape[axis], *grad.shape[axis + 1 :])
        counts[axis] = 1
    if prod(counts) > 1:
        grad = primitives.indexed(_tiles_added, shape, grad, tuple(counts), wide, dtype=dtype)
    return primitives.convert(grad, dtype)


def _tiles_added(at: At, grad: Source, counts: tuple[int, ...], wide: DType) -> Value:
    def total(place: At) -> Value:
        axis = len(place)
        if axis == len(at):
            return ir.cast(grad[place], wide)
        step = grad.shape[axis] // counts[axis]
        return ir.sum_over(counts[axis], lambda tile: total((*place, at[axis] + tile * step)))

    return total(())
