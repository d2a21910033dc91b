"""Scatters along one axis that return a new tensor. None adds atomically, so each gives the same bits on every run."""

from math import prod
from typing import Any

import numpy as np

from opwright.errors import ArgumentTypeError, OutOfRangeError
from opwright.ops.casting import copy
from opwright.ops.creation import arange
from opwright.ops.definition import COPY, NUMBERS, Array, Data, case, data, literal, op
from opwright.ops.helpers.indices import check_range
from opwright.ops.helpers.rules import Indices, as_indices, axis_of, flag, require
from opwright.ops.helpers.scattering import DTYPES, checked_values, scatter_accuracy, scatter_reference, scattered
from opwright.schedules.indices import flat_targets
from opwright.tensors.tensor import Tensor, TensorLike, broadcast_to


def _indices(*shape: int, extent: int, dtype: str = "int32") -> Data:
    return data(*shape, dtype=dtype, within=(-extent, extent))


def _around(x: Tensor, axis: int) -> Tensor:
    return x.reshape(prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :]))


def _without_repeats(indices: Tensor, axis: int) -> Tensor:
    """[outer, n, inner], where the first or last is 1 if the indices are only broadcast along it."""
    for axes in (range(axis), range(axis + 1, indices.ndim)):
        if all(indices._layout.strides[each] == 0 or indices.shape[each] == 1 for each in axes):
            indices = indices[tuple(slice(1) if each in axes else slice(None) for each in range(indices.ndim))]
    return _around(indices, axis)


def _element_arguments(
    x: Array, indices: Array, values: Any, reduce: str | None, axis: int = 0, *, include_self: bool = True
) -> tuple[Any, ...]:
    at: list[Array] = list(np.indices(indices.shape, sparse=True))
    at[axis] = indices
    used = values[tuple(map(slice, indices.shape))] if np.ndim(values) else values
    return x, tuple(at), used, reduce, include_self


_NOT_BOOL = tuple(dtype for dtype in DTYPES if dtype in NUMBERS)


@op(
    reference=lambda *args, **options: scatter_reference(*_element_arguments(*args, **options)),
    accuracy=scatter_accuracy(_element_arguments),
    dtypes=DTYPES,
    cases=[
        case(data(5, 19), _indices(7, 19, extent=5), data(7, 19), "sum"),
        case(data(3, 9), _indices(3, 70, extent=9, dtype="int64"), data(3, 70), None, -1).judged(COPY),
        case(data(2, 6, 3), _indices(2, 40, 3, extent=6), data(2, 40, 3), "amax", 1, include_self=False),
        case(data(4, 5, 3), _indices(2, 6, 2, extent=5), data(3, 7, 2), "mean", 1).only(*_NOT_BOOL),
        case(data(2, 7, 3), _indices(2, 37, 3, extent=7), data(2, 37, 3), "sum", 1, include_self=False),
        case(data(3, 50), _indices(3, 70, extent=50), data(3, 70), "amin", 1).only("float32", "uint32", "int8"),
        case(data(9, 2), _indices(4200, 2, extent=9), data(4200, 2), "sum").only("int64"),
        case(data(4100, 4), _indices(4100, 20, extent=3), 2, "prod", 1).only("float32"),
    ],
    rejects=[
        case(data(3), literal([3], "int32"), data(1), "sum").raises(OutOfRangeError),
        case(data(3), literal([0], "int32"), data(1), "add"),
        case(data(3, 2), literal([[0, 0, 0]], "int32"), data(1, 3), "sum"),
        case(data(3), literal([0, 1], "int32"), data(1), "sum"),
        case(data(3, dtype="bool"), literal([0], "int32"), True, "mean").raises(ArgumentTypeError),
    ],
)
def scatter_reduce(
    x: Tensor, indices: Indices, values: TensorLike, reduce: str | None, axis: int = 0, *, include_self: bool = True
) -> Tensor:
    """A copy of `x` in which each of `values` goes to the position along `axis` that its own index names.

    `reduce` is "sum", "prod", "mean", "amax" or "amin", over the values for a position and, with `include_self`, what
    was there. With None the last value counts. The mean of integers rounds down.

    As in PyTorch, the three have one rank, and `indices` may be smaller than `values`, and than `x` on other axes.
    `values` may be one number. A negative index counts from the end, and one out of range raises `IndexError`.
    """
    values = checked_values(x, values, reduce)
    indices = as_indices("indices", indices, x)
    include_self = flag("include_self", include_self)
    axis = axis_of(axis, x.ndim)
    others = [(m, n) for each, (m, n) in enumerate(zip(indices.shape, x.shape)) if each != axis]
    fits = indices.ndim == x.ndim and all(m <= n for m, n in others)
    require(fits, f"indices has shape {indices.shape}, which must lie within {x.shape}, that of x, on other axes")
    values = values if values.ndim else broadcast_to(values, indices.shape)
    fits = values.ndim == x.ndim and all(m <= n for m, n in zip(indices.shape, values.shape))
    require(fits, f"indices has shape {indices.shape}, which must lie within {values.shape}, that of values")
    values = values[tuple(slice(n) for n in indices.shape)]
    lines = _without_repeats(indices, axis)
    if indices.size:
        check_range("index", lines, x.shape[axis])
    if indices.size == 0 or x.size == 0:
        return copy(x)
    if all(m == n for m, n in others):
        result = scattered(
            _around(x, axis), lines, _around(values, axis), reduce, wraps=True, include_self=include_self
        )
        return result.reshape(x.shape)
    at = [arange(n, device=x.device).reshape(-1, *[1] * (x.ndim - 1 - each)) for each, n in enumerate(indices.shape)]
    at[axis] = indices
    flat, line, updates = (each.reshape(1, -1, 1) for each in (x, flat_targets(at, x.shape, True), values))
    return scattered(flat, line, updates, reduce, wraps=False, include_self=include_self).reshape(x.shape)


def _slice_arguments(
    x: Array, indices: Array, values: Any, reduce: str | None, axis: int = 0, *, include_self: bool = True
) -> tuple[Any, ...]:
    return x, (*[slice(None)] * (axis % x.ndim), indices), values, reduce, include_self


#: A bound on a long sum cannot see one missing term, but these integers can.
_SKEWED = data(1500, dtype="int32", values=lambda rng, shape: np.minimum(rng.geometric(0.5, shape), 8))


@op(
    reference=lambda *args, **options: scatter_reference(*_slice_arguments(*args, **options)),
    accuracy=scatter_accuracy(_slice_arguments),
    dtypes=DTYPES,
    cases=[
        case(data(7, 37), _indices(5, extent=7), data(5, 37), "sum"),
        case(data(2, 9, 16), _indices(40, extent=7, dtype="int64"), data(2, 40, 16), None, 1),
        case(data(3, 50), _indices(21, extent=9), data(3, 21), "amin", -1, include_self=False),
        case(data(6, 4), _indices(33, extent=5), data(33, 4), "mean", include_self=False).only(*_NOT_BOOL),
        case(data(9, 4), _SKEWED, data(1500, 4), "sum").only("int64", "int32"),
    ],
    rejects=[
        case(data(3), literal([-4], "int64"), data(1), "sum").raises(OutOfRangeError),
        case(data(3, 2), literal([0], "int32"), data(2, 2), "sum"),
    ],
)
def index_reduce(
    x: Tensor, indices: Indices, values: TensorLike, reduce: str | None, axis: int = 0, *, include_self: bool = True
) -> Tensor:
    """As `scatter_reduce`, where an index names a whole slice: the one that `gather(x, indices, axis)` would read.

    `values` is broadcast to the shape of that. "sum" is PyTorch's `index_add`, and None its `index_copy`.
    """
    values = checked_values(x, values, reduce)
    indices = as_indices("indices", indices, x)
    include_self = flag("include_self", include_self)
    axis = axis_of(axis, x.ndim)
    values = broadcast_to(values, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    check_range("index", indices, x.shape[axis])
    if values.size == 0 or x.size == 0:
        return copy(x)
    rows = values.reshape(prod(x.shape[:axis]), indices.size, -1)
    result = scattered(_around(x, axis), indices.reshape(1, -1, 1), rows, reduce, wraps=True, include_self=include_self)
    return result.reshape(x.shape)
