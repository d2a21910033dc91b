"""Adaptive pooling, which is given the size of its result."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.kernels.core.views import Shape
from opwright.kernels.pooling import adaptive_maximum
from opwright.ops import reductions
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, NUMBERS, Accuracy, Array, Case, case, data, op
from opwright.ops.helpers.pointwise import Definer
from opwright.ops.helpers.pools import LARGEST, avg_pool, max_pool
from opwright.ops.helpers.rules import accept, flag, require
from opwright.ops.helpers.windows import PerAxis, per_axis
from opwright.ops.resize import interpolate, resize_reference, resize_slack
from opwright.schedules.channels_last import planar
from opwright.tensors.tensor import Tensor


def _output_size(x: Tensor, rank: int, output_size: PerAxis) -> Shape:
    require(0 not in x.shape[-rank:], f"x has shape {x.shape}, and a pooled axis must not be empty")
    return per_axis("output_size", output_size, rank, 1)


def _kernel(x: Tensor, size: Shape) -> Shape | None:
    """The window of the ordinary pooling that has the same bins, if there is one and it is known when tracing."""
    pairs = list(zip(x.shape[-len(size) :], size))
    divides = all(type(n) is type(m) is int and n % m == 0 for n, m in pairs)
    return tuple(n // m for n, m in pairs) if divides else None


def _whole(reduce: Callable[..., Tensor], x: Tensor, rank: int) -> Tensor:
    return reduce(x, tuple(range(-rank, 0)), keepdims=True)


def _mean(rank: int, x: Tensor, output_size: PerAxis) -> Tensor:
    accept("x", x, FLOATS, rank)
    size = _output_size(x, rank, output_size)
    if prod(size) == 1:
        return _whole(reductions.mean, x, rank)
    kernel = _kernel(x, size)
    return interpolate(x, size, "area") if kernel is None else avg_pool(rank, x, kernel, None, 0, False, True)


def _maximum(rank: int, x: Tensor, output_size: PerAxis, return_indices: bool) -> Any:
    dtype = accept("x", x, NUMBERS, rank)
    size = _output_size(x, rank, output_size)
    shape = (*x.shape[:-rank], *size)

    def by_bins(gives_place: bool) -> Tensor:
        result = ir.i64 if gives_place else dtype
        if x.size == 0:
            return zeros(shape, dtype=result, device=x.device)
        planes = planar(x).reshape(prod(x.shape[:-rank]), *x.shape[-rank:])
        operands = (planes, gives_place, *size)
        return primitives.indexed(adaptive_maximum, (planes.shape[0], *size), *operands, dtype=result).reshape(shape)

    if prod(size) == 1:
        largest = _whole(reductions.max, x, rank)
    else:
        kernel = _kernel(x, size)
        largest = by_bins(False) if kernel is None else max_pool(rank, x, kernel, None, 0, 1, False)
    return (largest, by_bins(True)) if flag("return_indices", return_indices) else largest


def _averaging(rank: int, *cases: Case) -> Definer:
    def reference(x: Array, output_size: Any) -> Any:
        return resize_reference(x, np.broadcast_to(output_size, rank), "area")

    def slack(eps: float, x: Array, output_size: Any) -> Any:
        size = np.broadcast_to(output_size, rank)
        taps = np.divide(x.shape[-rank:], size)
        return resize_slack(eps, x, size, "area") * (1 + taps.prod() / (taps + 8).sum())

    return op(
        reference=reference,
        accuracy=Accuracy("(taps + 8) eps for each axis, and one for each element, of the mean magnitude", slack=slack),
        cases=cases,
        rejects=[case(data(*[2] * (rank - 1)), 1), case(data(*[2] * rank), 0)],
    )


@_averaging(1, case(data(2, 1700), 700))
def adaptive_avg_pool1d(x: Tensor, output_size: PerAxis) -> Tensor:
    """As `adaptive_avg_pool2d`, over the last axis."""
    return _mean(1, x, output_size)


@_averaging(
    2,
    case(data(5, 700), (3, 300)),
    case(data(3, 6, 20), (2, 5)).only("float32"),
    case(data(2, 5, 7, 6), 1).only("float32"),
)
def adaptive_avg_pool2d(x: Tensor, output_size: PerAxis) -> Tensor:
    """Cut each of the last two axes into bins, and take their means.

    Of `m` bins over `n` elements, bin `i` runs from `floor(i n / m)` to before `ceil((i + 1) n / m)`.
    """
    return _mean(2, x, output_size)


@_averaging(3, case(data(3, 3, 430), (2, 4, 300)))
def adaptive_avg_pool3d(x: Tensor, output_size: PerAxis) -> Tensor:
    """As `adaptive_avg_pool2d`, over the last three axes."""
    return _mean(3, x, output_size)


def _max_reference(rank: int, x: Array, output_size: Any, return_indices: bool = False) -> Any:
    extents, size = x.shape[-rank:], tuple(np.broadcast_to(output_size, rank))
    numbers = np.arange(prod(extents)).reshape(extents)
    flat = x.reshape(*x.shape[:-rank], numbers.size)
    places = np.empty((*x.shape[:-rank], *size), np.int64)
    for at in np.ndindex(size):
        inside = numbers[tuple(slice(i * n // m, -(-(i + 1) * n // m)) for i, n, m in zip(at, extents, size))].ravel()
        elements = flat[..., inside]
        last_nan = np.where(np.isnan(elements), inside, -1).max(-1)
        places[(..., *at)] = np.where(last_nan >= 0, last_nan, inside[elements.argmax(-1)])
    largest = np.take_along_axis(flat, places.reshape(*flat.shape[:-1], prod(size)), -1).reshape(places.shape)
    return (largest, places) if return_indices else largest


def _maximising(rank: int, *cases: Case) -> Definer:
    return op(
        reference=partial(_max_reference, rank),
        accuracy=LARGEST,
        dtypes=(*FLOATS, "int8"),
        cases=cases,
        rejects=[case(data(*[2] * (rank - 1)), 1), case(data(*[2] * rank), 0)],
    )


@_maximising(1, case(data(2, 3, 50), 21, True))
def adaptive_max_pool1d(x: Tensor, output_size: PerAxis, return_indices: bool = False) -> Any:
    """As `adaptive_max_pool2d`, over the last axis."""
    return _maximum(1, x, output_size, return_indices)


@_maximising(2, case(data(2, 3, 10, 37), (3, 7)), case(data(3, 6, 20), (2, 5), True).only("float32"))
def adaptive_max_pool2d(x: Tensor, output_size: PerAxis, return_indices: bool = False) -> Any:
    """The maxima of the bins of `adaptive_avg_pool2d`. `return_indices` adds their places, as `max_pool_indices`."""
    return _maximum(2, x, output_size, return_indices)


@_maximising(3, case(data(2, 5, 3, 19), (2, 4, 7), True))
def adaptive_max_pool3d(x: Tensor, output_size: PerAxis, return_indices: bool = False) -> Any:
    """As `adaptive_max_pool2d`, over the last three axes."""
    return _maximum(3, x, output_size, return_indices)
