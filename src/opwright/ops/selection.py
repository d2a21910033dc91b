"""Finding and keeping the elements that are not zero."""

from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value
from opwright.kernels.core.sources import At, Source
from opwright.ops.creation import filler, full, zeros
from opwright.ops.definition import COPY, EVERY_WIDTH, EXACT, Array, case, data, op
from opwright.ops.helpers.rules import accept, axis_of, integer, require
from opwright.ops.helpers.sized_by_data import checked_size, padded_size, sized_by_data
from opwright.ops.joining import stack
from opwright.ops.reductions import Axes, sum
from opwright.runtime.compiled import Eager
from opwright.schedules.compaction import is_nonzero, nonzero_positions
from opwright.schedules.indices import bounds_checked
from opwright.tensors.tensor import Tensor

_DTYPES = (*EVERY_WIDTH, "bool")


@Eager
def count_nonzero(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero, over some axes or all, as int64."""
    accept("x", x)
    return sum(primitives.elementwise(is_nonzero, x, dtype=ir.boolean), axis, keepdims=keepdims)


def fitted(array: Array, size: int, fill_value: Any, axis: int = 0) -> Array:
    """For references: cut or padded to a size."""
    result = np.full((*array.shape[:axis], size, *array.shape[axis + 1 :]), fill_value, array.dtype)
    kept = (*[slice(None)] * axis, slice(min(size, array.shape[axis])))
    result[kept] = array[kept]
    return result


def _coordinate(position: Value, stride: Value | None, extent: Value | None, fill_value: Value) -> Value:
    """The last axis needs no `stride`, and the first no `extent`."""
    index = ir.maximum(position, 0)
    index = index if stride is None else index // ir.maximum(stride, 1)
    index = index if extent is None else index % ir.maximum(extent, 1)
    return ir.where(position < 0, fill_value, ir.cast(index, ir.i64))


def _all_nonzero(x: Tensor, **options: Any) -> tuple[Tensor, ...]:
    count = count_nonzero(x).item()
    return tuple(each[:count] for each in nonzero(x, size=padded_size(count), **options))


@sized_by_data(_all_nonzero)
@op(
    reference=lambda x, *, size, fill_value=0: tuple(fitted(each, size, fill_value) for each in np.nonzero(x)),
    accuracy=EXACT,
    dtypes=_DTYPES,
    cases=[
        case(data(3, 67), size=210, fill_value=-1),
        case(data(2, 5, 32, dtype="bool"), size=100),
        case(data(70_001, dtype="bool"), size=36_000, fill_value=-1),
    ],
    rejects=[case(data(), size=1), case(data(3), size=-1)],
)
def nonzero(x: Tensor, *, size: int | None = None, fill_value: int = 0) -> tuple[Tensor, ...]:
    """For each axis, the int64 indices of the elements that are not zero, in row-major order.

    Without `size` it waits for the device to count them, which it cannot do inside `ow.compile`. With it, the results
    are cut to that length, or padded with `fill_value`.
    """
    accept("x", x, rank=1)
    positions = nonzero_positions(x.reshape(x.size), checked_size(size))
    fill = filler("fill_value", integer("fill_value", fill_value), ir.i64)
    strides = [*(prod(x.shape[axis:]) for axis in range(1, x.ndim)), None]
    return tuple(
        primitives.elementwise(_coordinate, positions, stride, extent, fill, dtype=ir.i64)
        for stride, extent in zip(strides, [None, *x.shape[1:]])
    )


def _all_where(x: Tensor, **options: Any) -> Tensor:
    count = count_nonzero(x).item()
    return argwhere(x, size=padded_size(count), **options)[:count]


@sized_by_data(_all_where)
@op(
    reference=lambda x, *, size, fill_value=0: fitted(np.argwhere(x), size, fill_value),
    accuracy=EXACT,
    dtypes=("float32", "bool"),
    cases=[case(data(3, 21), size=70, fill_value=-1), case(data(70_001, dtype="bool"), size=36_000)],
    rejects=[case(data(3), size=-1)],
)
def argwhere(x: Tensor, *, size: int | None = None, fill_value: int = 0) -> Tensor:
    """The results of `nonzero` as the columns of a matrix."""
    accept("x", x)
    if x.ndim == 0:
        return zeros((checked_size(size), 0), dtype=ir.i64, device=x.device)
    return stack(nonzero(x, size=size, fill_value=fill_value), 1)


def gather_padded(x: Tensor, positions: Tensor, axis: int, fill_value: float) -> Tensor:
    """The slices of `x` at a vector of positions, and `fill_value` where one is -1."""
    dtype = accept("x", x)
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    fill = filler("fill_value", fill_value, dtype)
    if x.size == 0:
        return full(shape, fill_value, dtype=dtype, device=x.device)

    def value(at: At, x: Source, positions: Source, fill: Source) -> Value:
        position, inside = bounds_checked(positions[at[axis]], x.shape[axis], False)
        return ir.where(inside, x[(*at[:axis], position, *at[axis + 1 :])], ir.cast(fill[()], dtype))

    return primitives.indexed(value, shape, x, positions, fill, dtype=dtype)


def _compress_reference(condition: Array, x: Array, axis: int | None = None, *, size: int, fill_value: Any = 0) -> Any:
    return fitted(np.compress(condition, x, axis), size, fill_value, (axis or 0) % max(x.ndim, 1))


def _all_compressed(condition: Tensor, x: Tensor, axis: int | None = None, **options: Any) -> Tensor:
    count = count_nonzero(condition).item()
    padded = compress(condition, x, axis, size=padded_size(count), **options)
    return padded[(*[slice(None)] * ((axis or 0) % padded.ndim), slice(count))]


@sized_by_data(_all_compressed)
@op(
    reference=_compress_reference,
    accuracy=COPY,
    dtypes=_DTYPES,
    cases=[
        case(data(41, dtype="bool"), data(41, 19), 0, size=30),
        case(data(50, dtype="int8"), data(3, 67), -1, size=60, fill_value=1).judged(EXACT),
        case(data(90, dtype="bool"), data(2, 45), size=21),
        case(data(70_001, dtype="bool"), data(70_001), size=36_000).only("float32"),
    ],
    rejects=[case(data(4, dtype="bool"), data(3), size=1), case(data(1, 3, dtype="bool"), data(3), size=1)],
)
def compress(
    condition: Tensor, x: Tensor, axis: int | None = None, *, size: int | None = None, fill_value: float = 0
) -> Tensor:
    """The slices of `x` along an axis, or the elements of the flattened `x`, for which `condition` is not zero.

    `condition` is a vector, and may be shorter than the axis. `size` and `fill_value` are as in `nonzero`.
    """
    accept("condition", condition)
    accept("x", x)
    x = x.reshape(x.size) if axis is None else x
    axis = 0 if axis is None else axis_of(axis, x.ndim)
    fits = condition.ndim == 1 and condition.size <= x.shape[axis]
    require(fits, f"condition has shape {condition.shape}, and must be a vector of at most {x.shape[axis]} elements")
    return gather_padded(x, nonzero_positions(condition, checked_size(size)), axis, fill_value)
