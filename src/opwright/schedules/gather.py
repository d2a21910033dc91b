"""Gather (embedding lookup): one map over the result, with software prefetch on a CPU."""

from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.kernels.core.formula import touching
from opwright.kernels.core.sources import At, Source
from opwright.schedules.indices import bounds_checked
from opwright.sizes import ample, typical
from opwright.tensors.tensor import Tensor


def gather_along(x: Tensor, indices: Tensor, axis: int, dtype: DType, *, wraps: bool) -> Tensor:
    """Index one axis of `x`, which is not empty. Without `wraps`, an index outside [0, n) gives zeros."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    @touching(0)
    def value(at: At, x: Source, indices: Source) -> Value:
        end = axis + indices.ndim
        position, inside = bounds_checked(indices[at[axis:end]], x.shape[axis], wraps)
        element = x[(*at[:axis], position, *at[end:])]
        # The hardware prefetcher cannot guess which row the next index names.
        if ir.capabilities().is_cpu and axis < end < len(at) and at[-1].lanes > 1:
            following = indices[(*at[axis : end - 1], ir.minimum(at[end - 1] + 1, indices.shape[-1] - 1))]
            place = (*at[:axis], bounds_checked(following, x.shape[axis], wraps)[0], *at[end:])
            x.prefetch([ir.lane(each, 0) for each in place])
        return element if wraps else ir.where(inside, element, 0)

    once = [at for at, operand in enumerate((x, indices)) if typical(operand.size) >= ample(prod(shape))]
    return primitives.indexed(value, shape, x, indices, dtype=dtype, once=once)
