"""Convolution."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright.errors import ArgumentTypeError
from opwright.ir import DType
from opwright.ir.types import arithmetic_type
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, case, data, op
from opwright.ops.helpers.rules import accept, float_type, integer, require
from opwright.ops.helpers.windows import Padding, PerAxis, pad_pairs, sliding_windows, window_of
from opwright.ops.products import SUM_TEXT, fast_sum, precisely, sum_slack
from opwright.schedules.convolution import convolve, with_bias
from opwright.tensors.tensor import Tensor


def operand_type(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> DType:
    """Check the arguments that convolutions and transposed convolutions share, and return the promoted dtype."""
    dtype = float_type(x=x, weight=weight)
    require(x.ndim in (rank + 1, rank + 2), f"x has shape {x.shape}, and must have {rank + 1} or {rank + 2} axes")
    require(weight.ndim == rank + 2, f"weight has shape {weight.shape}, and must have {rank + 2} axes")
    fits = integer("groups", groups) > 0 and len(weight) % groups == 0
    require(fits, f"groups is {groups}, and must be positive and divide the first extent of weight {weight.shape}")
    if bias is not None:
        accept("bias", bias, FLOATS)
    return dtype


def require_bias(bias: Tensor | None, outputs: int) -> None:
    if bias is not None:
        require(bias.shape == (outputs,), f"bias has shape {bias.shape}, and must have {(outputs,)}")


def convolution(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding | str,
    dilation: PerAxis,
    groups: int,
    channels_last: bool = False,
) -> Tensor:
    """Over `rank` axes. `channels_last` asks for a result with its channels last in memory."""
    dtype = operand_type(rank, x, weight, bias, groups)
    if x.ndim == rank + 1:
        return convolution(rank, x[None], weight, bias, stride, padding, dilation, groups)[0]
    outputs, channels, *kernel = weight.shape
    require(x.shape[1] == channels * groups, f"x has {x.shape[1]} channels, and weight takes {channels * groups}")
    require(0 not in x.shape[2:], f"x has shape {x.shape}, and a convolved axis must not be empty")
    window = window_of(rank, kernel, stride, padding, dilation, named=True)
    shape = (x.shape[0], outputs, *window.output_size(x.shape[2:]))
    require_bias(bias, outputs)
    if x.size == 0 or outputs == 0:
        return with_bias(zeros(shape, dtype=arithmetic_type(dtype), device=x.device), bias, dtype)
    return convolve(x, weight, bias, groups, window, dtype, channels_last)


def _reference(
    x: Array, weight: Array, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    if x.ndim < weight.ndim:
        return _reference(x[None], weight, bias, stride, padding, dilation, groups)[0]
    kernel = weight.shape[2:]
    rank = weight.ndim - 2
    pads: Any
    if isinstance(padding, str):
        totals = np.multiply(dilation, np.subtract(kernel, 1)) * (padding == "same")
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        pads = pad_pairs(padding, rank)
    windows = sliding_windows(x, kernel, stride, pads, dilation)
    parts = []
    for patches, filters in zip(np.split(windows, groups, 1), np.split(weight, groups)):
        parts.append(precisely(partial(np.tensordot, axes=[[1, *range(-rank, 0)]] * 2), patches, filters))
    return np.moveaxis(np.concatenate(parts, -1) + (0 if bias is None else bias), -1, 1)


def _slack(reference: Callable[..., Any], eps: float, x: Array, weight: Array, *args: Any, **options: Any) -> Any:
    bias = args[0] if args else options.pop("bias", None)
    sizes = reference(np.abs(x), np.abs(weight), None if bias is None else np.abs(bias), *args[1:], **options)
    terms = prod(weight.shape[1:]) if reference is _reference else len(weight) * prod(weight.shape[2:])
    return sum_slack(eps, sizes, terms + (bias is not None))


def sum_accuracy(reference: Callable[..., Any]) -> Accuracy:
    def without_bias(x: Array, weight: Array, bias: Any = None, *args: Any, **options: Any) -> Any:
        return reference(x, weight, None, *args, **options)

    return Accuracy(SUM_TEXT, slack=partial(_slack, reference), fast=fast_sum(without_bias))


@op(
    reference=_reference,
    accuracy=sum_accuracy(_reference),
    ggml=("CONV_1D_DW",),
    cases=[
        case(data(2, 16, 50), data(24, 16, 3), data(24), 2, 1),
        case(data(6, 37), data(6, 1, 4), padding="same", dilation=2, groups=6),
        case(data(1, 1, 1), data(1, 1, 1)),
        case(data(2, 16, 40), data(24, 16, 3), padding=[(4, 1)]).only("float32"),
        case(data(0, 2, 5), data(3, 2, 2)).only("float32"),
        case(data(1, 0, 5), data(3, 0, 2), data(3)).only("float32"),
    ],
    rejects=[
        case(data(1, 2, 5), data(3, 4, 2)),
        case(data(1, 2, 2), data(3, 2, 3)),
        case(data(1, 2, 0), data(3, 2, 1), padding=1),
        case(data(1, 2, 5), data(3, 1, 2), groups=2),
        case(data(1, 2, 5), data(3, 2, 2), data(2)),
        case(data(1, 2, 5), data(3, 2, 2), stride=0),
        case(data(1, 2, 5), data(3, 2, 2), stride=2, padding="same"),
        case(data(1, 2, 5), data(3, 2, 0)),
        case(data(1, 2, 5, dtype="int32"), data(3, 2, 2)).raises(ArgumentTypeError),
    ],
)
def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv2d`, over one axis: `x` is [batch, channels, length]."""
    return convolution(1, x, weight, bias, stride, padding, dilation, groups)


@op(
    reference=_reference,
    accuracy=sum_accuracy(_reference),
    ggml=("CONV_2D", "CONV_2D_DW"),
    cases=[
        case(data(2, 3, 19, 22), data(20, 3, 5, 7), data(20), (2, 3), (2, 1)),
        case(data(1, 32, 9, 13), data(40, 16, 3, 3), padding=2, dilation=(1, 2), groups=2).only("float16", "float32"),
        case(data(2, 24, 5, 7), data(9, 24, 1, 1)),
        case(data(2, 32, 6, 9), data(24, 8, 3, 3), data(24), 1, 1, groups=4).only("float16"),
        case(data(3, 60, 19, 21), data(16, 60, 3, 2), None, (2, 1), (2, 1), (1, 2)).only("float16"),
        case(data(2, 16, 7, 6), data(8, 16, 1, 1), data(8), 2).only("float16", "float32"),
        case(data(1, 40, 4, 5), data(1, 40, 4, 4)).only("float32"),
        case(data(2, 5, 11, 37), data(5, 1, 3, 3), data(5), 1, 1, groups=5),
        case(data(4, 10, 35), data(4, 2, 2, 9), stride=2, padding="valid", groups=2),
        case(data(2, 3, 10, 12), data(3, 1, 5, 5), data(3), padding="same", groups=3).only("float16", "float32"),
        case(data(1, 4, 9, 7), data(2, 2, 4, 2), padding=(0, 1), groups=2).only("float32"),
        case(data(1, 2, 6, 16), data(2, 1, 3, 3), stride=2, padding=1, groups=2).only("float32"),
    ],
    rejects=[
        case(data(4, 4), data(1, 1, 2, 2)),
        case(data(1, 1, 4, 4), data(1, 1, 2)),
        case(data(1, 1, 4, 4), data(1, 1, 2, 2), padding=(1, 1, 1)),
        case(data(1, 1, 4, 4), data(1, 1, 2, 2), padding=-1),
        case(data(1, 1, 4, 4), data(1, 1, 2, 2), stride=1.5).raises(ArgumentTypeError),
    ],
)
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate [batch, channels, height, width] with [outputs, channels / groups, height, width].

    The batch axis may be left out. Padding is with zeros: a number, one for each axis, a pair (before, after) for each
    axis, "same" or "valid". With as many `groups` as channels it is depthwise.
    """
    return convolution(2, x, weight, bias, stride, padding, dilation, groups)


@op(
    reference=_reference,
    accuracy=sum_accuracy(_reference),
    ggml=("CONV_3D",),
    cases=[
        case(data(2, 4, 5, 6, 9), data(7, 4, 2, 3, 3), data(7), (1, 2, 1), (1, 0, 2), (2, 1, 1)),
        case(data(2, 4, 5, 18), data(2, 1, 3, 2, 3), padding="same", groups=2),
        case(data(1, 3, 9, 48, 52), data(4, 3, 3, 3, 3), padding=1).only("float32"),
    ],
    rejects=[case(data(1, 4, 4), data(1, 1, 2, 2, 2))],
)
def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As `conv2d`, over three axes: `x` is [batch, channels, depth, height, width]."""
    return convolution(3, x, weight, bias, stride, padding, dilation, groups)
