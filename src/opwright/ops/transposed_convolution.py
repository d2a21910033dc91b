"""Transposed convolution."""

from functools import partial
from typing import Any

import numpy as np

from opwright.ir.types import arithmetic_type
from opwright.ops.convolution import operand_type, require_bias, sum_accuracy
from opwright.ops.creation import zeros
from opwright.ops.definition import Array, case, data, op
from opwright.ops.helpers.rules import require
from opwright.ops.helpers.windows import Padding, PerAxis, pad_pairs, per_axis, window_of
from opwright.ops.patches import col2im_reference
from opwright.ops.products import precisely
from opwright.schedules.conv_transposed import convolve_transposed
from opwright.schedules.convolution import with_bias
from opwright.tensors.tensor import Tensor


def _conv_transpose(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *sliding: Any) -> Tensor:
    dtype = operand_type(rank, x, weight, bias, groups)
    if x.ndim == rank + 1:
        return _conv_transpose(rank, x[None], weight, bias, groups, *sliding)[0]
    batch, channels, *input_size = x.shape
    _, outputs, *kernel = weight.shape
    require(channels == len(weight), f"x has {channels} channels, and weight takes {len(weight)}")
    stride, padding, output_padding, dilation = sliding
    window = window_of(rank, kernel, stride, padding, dilation)
    extra = per_axis("output_padding", output_padding, rank, 0)
    fits = all(e < max(s, d) for e, s, d in zip(extra, window.stride, window.dilation))
    require(fits, f"output_padding is {output_padding}, and must be below the stride or the dilation")
    sizes = zip(input_size, window.stride, window.spans, window.before, window.after, extra)
    size = tuple((n - 1) * s + span - before - after + e for n, s, span, before, after, e in sizes)
    require(all(n > 0 for n in (*input_size, *size)), f"x has shape {x.shape}, which leaves an output of {size}")
    shape = (batch, groups * outputs, *size)
    require_bias(bias, groups * outputs)
    if x.size == 0 or outputs == 0:
        return with_bias(zeros(shape, dtype=arithmetic_type(dtype), device=x.device), bias, dtype)
    return convolve_transposed(x, weight, bias, groups, window, size, dtype)


def _reference(
    x: Array,
    weight: Array,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    if x.ndim < weight.ndim:
        return _reference(x[None], weight, bias, stride, padding, output_padding, groups, dilation)[0]
    rank = x.ndim - 2
    pairs = zip(np.split(x, groups, 1), np.split(weight, groups))
    patches = np.concatenate(
        [np.moveaxis(precisely(partial(np.tensordot, axes=(0, 1)), w, part), rank + 1, 0) for part, w in pairs], 1
    )
    reached = np.subtract(x.shape[2:], 1) * stride + np.subtract(weight.shape[2:], 1) * dilation + 1
    out = col2im_reference(
        patches, tuple(reached - pad_pairs(padding, rank).sum(1) + output_padding), stride, padding, dilation
    )
    return out if bias is None else out + bias.reshape(-1, *[1] * rank)


@op(
    reference=_reference,
    accuracy=sum_accuracy(_reference),
    ggml=("CONV_TRANSPOSE_1D",),
    cases=[
        case(data(2, 16, 21), data(16, 5, 4), data(5), 2, 1),
        case(data(6, 9), data(6, 1, 3), stride=4, output_padding=2, groups=3, dilation=6),
        case(data(1, 1, 1), data(1, 1, 1)),
        case(data(1, 0, 3), data(0, 2, 2), data(2)).only("float32"),
    ],
    rejects=[
        case(data(1, 2, 5), data(3, 2, 2)),
        case(data(1, 2, 5), data(2, 2, 2), output_padding=1),
        case(data(1, 2, 2), data(2, 2, 2), padding=2),
    ],
)
def conv_transpose1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """As `conv_transpose2d`, over one axis: `x` is [batch, channels, length]."""
    return _conv_transpose(1, x, weight, bias, groups, stride, padding, output_padding, dilation)


@op(
    reference=_reference,
    accuracy=sum_accuracy(_reference),
    ggml=("CONV_TRANSPOSE_2D",),
    cases=[
        case(data(2, 8, 5, 11), data(8, 3, 2, 3), stride=2),
        case(data(2, 32, 5, 6), data(32, 6, 3, 4), data(6), 2, 1, (1, 0)).only("float16"),
        case(data(1, 4, 3, 18), data(4, 3, 3, 2), data(6), (3, 1), (1, 0), (2, 0), 2, (1, 2)),
    ],
    rejects=[case(data(4, 4), data(1, 1, 2, 2))],
)
def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv2d`, where `weight` is [channels, outputs / groups, height, width].

    `padding` is cut from both ends of an axis, and may be a pair for each. `output_padding` extends its far end.
    """
    return _conv_transpose(2, x, weight, bias, groups, stride, padding, output_padding, dilation)


@op(
    reference=_reference,
    accuracy=sum_accuracy(_reference),
    cases=[
        case(data(2, 4, 3, 2, 9), data(4, 3, 2, 3, 3), data(3), (2, 1, 2), (1, 0, 1), (0, 0, 1)),
        case(data(2, 3, 2, 5), data(2, 1, 2, 3, 3), stride=2, padding=[(1, 0), (0, 1), (0, 2)]).only("float32"),
    ],
    rejects=[case(data(1, 4, 4), data(1, 1, 2, 2, 2))],
)
def conv_transpose3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """As `conv_transpose2d`, over three axes: `x` is [batch, channels, depth, height, width]."""
    return _conv_transpose(3, x, weight, bias, groups, stride, padding, output_padding, dilation)
