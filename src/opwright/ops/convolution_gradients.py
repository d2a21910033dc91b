"""The gradients of convolution. Those of a transposed convolution are a convolution and `conv_weight_back`."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright.kernels.conv.window import Window
from opwright.kernels.core.views import Shape
from opwright.ops.creation import zeros
from opwright.ops.definition import Accuracy, Array, case, data, op, ordinary
from opwright.ops.helpers.rules import extents, float_type, integer, require
from opwright.ops.helpers.windows import Padding, PerAxis, pad_pairs, per_axis, sliding_windows, window_of
from opwright.ops.patches import col2im_reference
from opwright.ops.products import SUM_TEXT, fast_sum, precisely, sum_slack
from opwright.schedules.conv_gradients import input_gradient, weight_gradient
from opwright.tensors.tensor import Tensor


def _rank(grad: Tensor, name: str, other: Tensor, groups: int) -> int:
    require(3 <= grad.ndim <= 5, f"grad has shape {grad.shape}, and must be [batch, outputs] and one to three axes")
    require(other.ndim == grad.ndim, f"{name} has shape {other.shape}, and must have {grad.ndim} axes")
    fits = integer("groups", groups) > 0 and grad.shape[1] % groups == 0
    require(fits, f"groups is {groups}, and must be positive and divide the {grad.shape[1]} channels of grad")
    return grad.ndim - 2


def _require_result(grad: Tensor, window: Window, size: Shape) -> None:
    require(0 not in size, f"the input has extents {size}, and a convolved axis must not be empty")
    wanted = window.output_size(size)
    require(grad.shape[2:] == wanted, f"grad has shape {grad.shape}, and the convolution gives {wanted}")


def _accuracy(reference: Callable[..., Any], terms: Callable[[Array, Array], int]) -> Accuracy:
    def slack(eps: float, grad: Array, other: Array, *args: Any, **options: Any) -> Any:
        return sum_slack(eps, reference(np.abs(grad), np.abs(other), *args, **options), terms(grad, other))

    return Accuracy(SUM_TEXT, slack=slack, fast=fast_sum(reference))


def _input_reference(
    grad: Array, weight: Array, input_size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    pairs = zip(np.split(weight, groups), np.split(grad, groups, 1))
    patches = np.concatenate([precisely(partial(np.tensordot, axes=(0, 1)), *pair) for pair in pairs])
    size = tuple(np.broadcast_to(input_size, grad.ndim - 2))
    return col2im_reference(np.moveaxis(patches, grad.ndim - 1, 0), size, stride, padding, dilation)


@op(
    reference=_input_reference,
    accuracy=_accuracy(_input_reference, lambda grad, weight: len(weight) * prod(weight.shape[2:])),
    cases=[
        case(data(2, 16, 6, 9), ordinary(16, 8, 3, 2), (6, 10), 1, [(2, 0), (1, 0)], (1, 2)).only("float32", "float16"),
        case(data(2, 6, 10), ordinary(6, 2, 3), 20, 2, 1, groups=2),
        case(data(2, 3, 4, 18), ordinary(3, 1, 3, 3), (8, 35), 2, 1, groups=3).only("float32"),
    ],
    rejects=[case(data(1, 2, 5), data(2, 2, 2), 5), case(data(1, 2, 4), data(3, 2, 2), 5), case(data(4), data(2), 5)],
)
def conv_input_back(
    grad: Tensor,
    weight: Tensor,
    input_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv1d`, `conv2d` or `conv3d` for an input of [batch, channels, *input_size].

    A weight that is not finite may turn results in the margins into NaN.
    """
    dtype = float_type(grad=grad, weight=weight)
    rank = _rank(grad, "weight", weight, groups)
    require(weight.shape[0] == grad.shape[1], f"grad has {grad.shape[1]} channels, and weight gives {weight.shape[0]}")
    size = per_axis("input_size", extents("input_size", input_size), rank, 1)
    window = window_of(rank, weight.shape[2:], stride, padding, dilation, named=True)
    _require_result(grad, window, size)
    if grad.size == 0 or weight.size == 0:
        return zeros((grad.shape[0], groups * weight.shape[1], *size), dtype=dtype, device=grad.device)
    return input_gradient(grad, weight, groups, window, size, dtype)


def _weight_reference(
    grad: Array, x: Array, kernel_size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    rank = x.ndim - 2
    windows = sliding_windows(x, tuple(np.broadcast_to(kernel_size, rank)), stride, pad_pairs(padding, rank), dilation)
    product = partial(np.tensordot, axes=[[0, *range(2, x.ndim)]] * 2)
    pairs = zip(np.split(grad, groups, 1), np.split(windows, groups, 1))
    return np.concatenate([precisely(product, *pair) for pair in pairs])


@op(
    reference=_weight_reference,
    accuracy=_accuracy(_weight_reference, lambda grad, x: len(grad) * prod(grad.shape[2:])),
    cases=[
        case(ordinary(2, 24, 15, 19), ordinary(2, 8, 15, 19), 3, 1, 1).only("float32", "float16"),
        case(ordinary(2, 3, 4, 9), ordinary(2, 3, 8, 20), (3, 4), 2, [(1, 0), (2, 2)], (1, 2), 3),
        case(ordinary(2, 12, 2, 3, 5), ordinary(2, 4, 3, 5, 9), (2, 3, 1), (1, 1, 2), groups=2).only("float32"),
        case(data(3, 8, 21), data(3, 5, 21), 1).only("float32"),
    ],
    rejects=[case(data(1, 2, 5), data(1, 2, 5), 2), case(data(1, 2, 4), data(2, 2, 5), 2)],
)
def conv_weight_back(
    grad: Tensor,
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv1d`, `conv2d` or `conv3d` for a weight of [outputs, channels / groups, *kernel_size].

    An element that is not finite may turn every tap of its channel into NaN.
    """
    dtype = float_type(grad=grad, x=x)
    rank = _rank(grad, "x", x, groups)
    fits = x.shape[0] == grad.shape[0] and x.shape[1] % groups == 0
    require(fits, f"x has shape {x.shape}, and must have a batch of {grad.shape[0]} and channels for {groups} groups")
    window = window_of(rank, kernel_size, stride, padding, dilation, named=True)
    _require_result(grad, window, x.shape[2:])
    shape = (grad.shape[1], x.shape[1] // groups, *window.kernel)
    if grad.size == 0 or x.size == 0:
        return zeros(shape, dtype=dtype, device=grad.device)
    return weight_gradient(grad, x, groups, window, dtype).reshape(shape)
