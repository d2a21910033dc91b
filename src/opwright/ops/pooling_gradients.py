"""The gradients of max pooling and average pooling."""

from math import prod
from typing import Any

import numpy as np

from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir.types import arithmetic_type
from opwright.kernels import pooling
from opwright.kernels.conv.window import Window
from opwright.kernels.core.views import Shape
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Array, Random, case, data, op, ordinary
from opwright.ops.helpers.pools import divisor_of, pool_window, pooled_rank, windows_reference
from opwright.ops.helpers.rules import INDICES, accept, extents, require
from opwright.ops.helpers.sums import weighted_sum
from opwright.ops.helpers.windows import Padding, PerAxis
from opwright.schedules.channels_last import planar
from opwright.schedules.indices import target_of, target_type
from opwright.tensors.tensor import Tensor


def _input_size(input_size: PerAxis) -> Shape:
    pooled_rank("input_size", input_size)
    return extents("input_size", input_size)


def _planes(grad: Tensor, window: Window, size: Shape) -> Tensor:
    """`grad` as [planes, ...], once it is known to have the shape of the pooling's result."""
    pooled = window.output_size(size)
    require(grad.shape[-len(size) :] == pooled, f"grad has shape {grad.shape}, and the pooling gives {pooled}")
    return planar(grad).reshape(prod(grad.shape[: -len(size)]), *pooled)


def _places(size: Any, *sliding: Any) -> Any:
    """For references: the flat position that each tap of each window reads. It is -1 in the padding, and -2 beyond."""
    numbers = np.arange(np.prod(size)).reshape(size)
    windows = windows_reference(numbers.ndim, numbers, *sliding, -1, -2)
    return windows.reshape(prod(windows.shape[: numbers.ndim]), -1)


def _added(grad: Array, size: Any, places: Any, terms: Any) -> Any:
    """For references: add `terms` of [planes, ...] at `places`, and drop those at negative ones."""
    result = np.zeros((len(terms), np.prod(size) + 2))
    planes = np.arange(len(terms)).reshape(-1, *[1] * (terms.ndim - 1))
    np.add.at(result, (planes, places), terms)
    return result[:, :-2].reshape(*grad.shape[: -np.size(size)], *np.atleast_1d(size))


def _roundings(grad: Array, input_size: Any, kernel_size: Any, *args: Any, **options: Any) -> Any:
    return 2 + np.broadcast_to(kernel_size, np.size(input_size)).prod()


def _max_reference(grad: Array, indices: Array, input_size: Any, *args: Any, **options: Any) -> Any:
    shape = (prod(grad.shape[: -np.size(input_size)]), prod(grad.shape[-np.size(input_size) :]))
    return _added(grad, input_size, indices.reshape(shape), grad.reshape(shape))


def _maxima(size: Shape, *sliding: Any) -> Any:
    """For cases: indices that pick a tap of each window at random."""

    def values(rng: Random, shape: Shape) -> Any:
        places = _places(size, *sliding)
        scores = rng.random((prod(shape) // len(places), *places.shape)) * (places >= 0)
        return places[np.arange(len(places)), scores.argmax(-1)].reshape(shape)

    return values


@op(
    reference=_max_reference,
    accuracy=weighted_sum("(2 + taps)", lambda grad, indices, *args, **_: _roundings(grad, *args), _max_reference),
    cases=[
        case(
            data(2, 3, 5, 19),
            data(2, 3, 5, 19, dtype="int64", values=_maxima((9, 37), 3, 2, 1, 1, False)),
            (9, 37),
            3,
            2,
            1,
        ),
        case(
            ordinary(2, 33_000),
            data(2, 33_000, dtype="int32", values=_maxima((33_003,), 2, 1, 0, 3, False)),
            33_003,
            2,
            1,
            dilation=3,
        ).only("float32"),
    ],
    rejects=[
        case(data(3), data(3, dtype="int64"), 8, 2),
        case(data(4), data(3, dtype="int64"), 8, 2),
        case(data(4), data(4), 8, 2).raises(ArgumentTypeError),
    ],
)
def max_pool_back(
    grad: Tensor,
    indices: Tensor,
    input_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The gradient of max pooling over the last axes, whose extents were `input_size`.

    `indices` are those of `max_pool_indices`. One that lies outside its window may be dropped.
    """
    size = _input_size(input_size)
    dtype = accept("grad", grad, FLOATS, len(size))
    accept("indices", indices, INDICES)
    require(indices.shape == grad.shape, f"indices has shape {indices.shape}, and must have {grad.shape}")
    window, _ = pool_window(size, kernel_size, stride, padding, dilation, ceil_mode)
    planes = _planes(grad, window, size)
    shape = (*grad.shape[: -len(size)], *size)
    if grad.size == 0:
        return zeros(shape, dtype=dtype, device=grad.device)
    # Each index is read several times, and vectors of 32 bits are far cheaper to permute.
    places = primitives.elementwise(target_of, indices, prod(size), False, dtype=target_type(prod(size)))
    operands = (planes, places.reshape(planes.shape), window, *size)
    return primitives.indexed(pooling.maximum_gradient, (planes.shape[0], *size), *operands, dtype=dtype).reshape(shape)


def _mean_reference(
    grad: Array,
    input_size: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    places = _places(input_size, kernel_size, stride, padding, 1, ceil_mode)
    counts = divisor_override or np.maximum((places >= -count_include_pad).sum(-1), 1)
    shares = grad.reshape(-1, len(places)) / counts
    return _added(grad, input_size, places, np.repeat(shares[..., None], places.shape[1], -1))


@op(
    reference=_mean_reference,
    accuracy=weighted_sum("(2 + taps)", _roundings, _mean_reference),
    cases=[
        case(data(2, 3, 6, 20), (10, 38), 3, 2, 1, True, False),
        case(data(2, 21), 27, 7, 1, divisor_override=3).only("float32"),
    ],
    rejects=[case(data(3), 8, 2), case(data(4), (8, 8), 2)],
)
def avg_pool_back(
    grad: Tensor,
    input_size: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The gradient of average pooling over the last axes, whose extents were `input_size`."""
    size = _input_size(input_size)
    dtype = accept("grad", grad, FLOATS, len(size))
    window, given = pool_window(size, kernel_size, stride, padding, 1, ceil_mode)
    divisor = divisor_of(given, count_include_pad, divisor_override)
    planes = _planes(grad, window, size)
    shape = (*grad.shape[: -len(size)], *size)
    if grad.size == 0:
        return zeros(shape, dtype=dtype, device=grad.device)
    operands = (planes, window, divisor, *size)
    shares = primitives.indexed(pooling.share_of_mean, planes.shape, *operands, dtype=arithmetic_type(dtype), once=[0])
    return primitives.indexed(pooling.mean_gradient, (planes.shape[0], *size), shares, window, dtype=dtype).reshape(
        shape
    )
