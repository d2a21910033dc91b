"""Gather and scatter with an index on each of several axes."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError, OutOfRangeError
from opwright.ir import Value
from opwright.kernels.core.formula import touching
from opwright.kernels.core.sources import At, Source
from opwright.ops.casting import copy
from opwright.ops.creation import zeros
from opwright.ops.definition import COPY, EVERY_WIDTH, Array, Data, case, data, literal, op
from opwright.ops.helpers.indices import check_range
from opwright.ops.helpers.rules import Indices, accept, as_indices, broadcast_shapes, integer, require
from opwright.ops.helpers.scattering import DTYPES, checked_values, scatter_accuracy, scatter_reference, scattered
from opwright.schedules.indices import bounds_checked, flat_targets
from opwright.tensors.tensor import Tensor, TensorLike, broadcast_to


def _by_axis(indices: Indices, x: Tensor, first: int) -> tuple[list[Tensor], Sequence[int]]:
    """The checked indices for each axis from `first` on, and the shape that they broadcast to."""
    if isinstance(indices, tuple | list) and any(isinstance(each, Tensor) for each in indices):
        parts = [as_indices("indices", each, x) for each in indices]
        shape = broadcast_shapes(*(each.shape for each in parts))
    else:
        stacked = as_indices("indices", indices, x, rank=1)
        shape = stacked.shape[:-1]
        require(stacked.shape[-1] <= x.ndim, f"indices has shape {stacked.shape}, and x has only {x.ndim} axes")
        parts = [stacked[..., axis] for axis in range(stacked.shape[-1])]
    require(first + len(parts) <= x.ndim, f"indices names {len(parts)} axes from {first} on, and x has shape {x.shape}")
    for part, extent in zip(parts, x.shape[first:]) if prod(shape) else ():
        check_range("index", part, extent)
    return parts, shape


def _numpy_index(indices: Any) -> tuple[Array, ...]:
    return tuple(indices if isinstance(indices, tuple | list) else np.moveaxis(indices, -1, 0))


def _gather_reference(x: Array, indices: Any, batch_dims: int = 0) -> Any:
    at = _numpy_index(indices)
    return x[(*np.indices(np.broadcast(*at).shape, sparse=True)[:batch_dims], *at)]


def _indices(*shape: int, extents: tuple[int, ...], dtype: str = "int64") -> Data:
    highs = np.array(extents)
    return data(*shape, len(extents), dtype=dtype, values=lambda rng, shape: rng.integers(-highs, highs, shape))


_OUTER_PAIR = (literal([[4], [-1], [0]], "int32"), literal([5, 0, 2, -6], "int64"))
_REJECTS = (literal([[0, 4]], "int32"), literal([[0, 0, 0]], "int32"), literal([[0, 0]], "float32"))


@op(
    reference=_gather_reference,
    accuracy=COPY,
    dtypes=(*EVERY_WIDTH, "bool"),
    cases=[
        case(data(5, 6, 37), _indices(3, 4, extents=(5, 6))),
        case(data(4, 7), _indices(21, extents=(4, 7), dtype="int32")),
        case(data(2, 3, 5, 16), _indices(2, 3, 4, extents=(5,)), 2),
        case(data(5, 6, 9), _OUTER_PAIR),
        case(data(2, 2, 20_000), literal([[1, -1], [0, 1]], "int32")).only("float32"),
    ],
    rejects=[
        case(data(3, 4), _REJECTS[0]).raises(OutOfRangeError),
        case(data(3, 4), _REJECTS[1]),
        case(data(3, 4), _REJECTS[2]).raises(ArgumentTypeError),
        case(data(3, 4), literal([[0], [1]], "int32"), 1),
    ],
)
def gather_nd(x: Tensor, indices: Indices, batch_dims: int = 0) -> Tensor:
    """ONNX's GatherND: each line of `indices`, which is [..., k], names a slice of `x` by its first k axes.

    `indices` may also be a tuple of k tensors that broadcast, so that `gather_nd(x, (i, j))` is NumPy's `x[i, j]`.
    The first `batch_dims` axes of `x` are not indexed, but go with those of `indices`. A negative index counts from
    the end, and one out of range raises `IndexError`.
    """
    dtype = accept("x", x, rank=1)
    batch = integer("batch_dims", batch_dims)
    require(0 <= batch < x.ndim, f"batch_dims is {batch}, and x has {x.ndim} axes")
    parts, leading = _by_axis(indices, x, batch)
    fits = tuple(leading[:batch]) == x.shape[:batch]
    require(fits, f"indices has the batch shape {tuple(leading[:batch])}, and x has {x.shape[:batch]}")
    shape = (*leading, *x.shape[batch + len(parts) :])
    if x.size == 0:
        return zeros(shape, dtype=dtype, device=x.device)
    rank = len(leading)

    @touching(0)
    def value(at: At, x: Source, *parts: Source) -> Value:
        named = (bounds_checked(part[at[:rank]], n, True)[0] for part, n in zip(parts, x.shape[batch:]))
        return x[(*at[:batch], *named, *at[rank:])]

    return primitives.indexed(value, shape, x, *(broadcast_to(part, leading) for part in parts), dtype=dtype)


def _scatter_arguments(x: Array, indices: Any, values: Any, reduce: str | None = None) -> tuple[Any, ...]:
    return x, _numpy_index(indices), values, reduce, True


@op(
    reference=lambda *args, **options: scatter_reference(*_scatter_arguments(*args, **options)),
    accuracy=scatter_accuracy(_scatter_arguments),
    dtypes=DTYPES,
    cases=[
        case(data(5, 6, 37), _indices(3, 4, extents=(5, 6)), data(3, 4, 37)),
        case(data(4, 7), _indices(50, extents=(4, 7), dtype="int32"), data(50), "sum"),
        case(data(5, 6, 9), _OUTER_PAIR, data(9), "amin"),
        case(data(90, 3), _indices(1100, extents=(90,)), data(1100, 3)).only("float32"),
    ],
    rejects=[
        case(data(3, 4), _REJECTS[0], data(1)).raises(OutOfRangeError),
        case(data(3, 4), _REJECTS[1], data(1)),
        case(data(3, 4), literal([[0]], "int32"), data(3)),
    ],
)
def scatter_nd(x: Tensor, indices: Indices, values: TensorLike, reduce: str | None = None) -> Tensor:
    """A copy of `x` with `values` where `gather_nd(x, indices)` would read: ONNX's ScatterND, PyTorch's `index_put`.

    `values` is broadcast. Where a slice is named twice the last one counts, unless there is a `reduce`, which is as in
    `scatter_reduce`.
    """
    values = checked_values(x, values, reduce)
    parts, leading = _by_axis(indices, x, 0)
    extents = x.shape[: len(parts)]
    values = broadcast_to(values, (*leading, *x.shape[len(parts) :]))
    if values.size == 0 or x.size == 0:
        return copy(x)
    line = flat_targets(parts, extents, True) if parts else zeros(leading, dtype="int32", device=x.device)
    rows = values.reshape(1, line.size, -1)
    result = scattered(x.reshape(1, prod(extents), -1), line.reshape(1, -1, 1), rows, reduce, wraps=False)
    return result.reshape(x.shape)
