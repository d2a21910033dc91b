"""im2col and col2im: cutting an image into patches, and adding patches back into one."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value
from opwright.kernels.conv.col2im import sum_of_patches
from opwright.kernels.conv.window import Planes
from opwright.kernels.core import views
from opwright.kernels.core.sources import At
from opwright.ops.creation import zeros
from opwright.ops.definition import COPY, FLOATS, PLAIN, Accuracy, Array, case, data, float_limits, op
from opwright.ops.helpers.rules import accept, extents, require
from opwright.ops.helpers.windows import Padding, PerAxis, pad_pairs, sliding_windows, window_of
from opwright.schedules.sliding_window import window_operands
from opwright.tensors.tensor import Tensor


def _unfold_reference(x: Array, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    rank = x.ndim - 2
    kernel = tuple(np.broadcast_to(kernel_size, rank))
    windows = sliding_windows(x, kernel, stride, pad_pairs(padding, rank), dilation)
    by_tap = np.moveaxis(windows, range(-rank, 0), range(2, 2 + rank))
    return by_tap.reshape(len(x), x.shape[1] * prod(kernel), prod(by_tap.shape[-rank:]))


def _patch_element(at: At, *operands: Any) -> Value:
    planes = Planes(*operands)
    return planes.element(at[0], at[2:], views.unravel(at[1], planes.window.kernel))


@op(
    reference=_unfold_reference,
    accuracy=COPY,
    dtypes=PLAIN,
    ggml=("IM2COL", "IM2COL_3D"),
    cases=[
        case(data(2, 3, 7, 21), 3, padding=1),
        case(data(1, 2, 40), 4, 3, 2, 2),
        case(data(1, 2, 4, 5, 14), (2, 3, 2), (2, 1, 1), (0, 1, 0), (1, 2, 3)).only("float32", "float16"),
        case(data(1, 2, 0), 1, padding=1).only("float32"),
    ],
    rejects=[
        case(data(3, 4), 2),
        case(data(1, 1, 3, 4), 4),
        case(data(1, 1, 3, 4), 2, padding="same").raises(ArgumentTypeError),
    ],
)
def unfold(x: Tensor, kernel_size: PerAxis, dilation: PerAxis = 1, padding: Padding = 0, stride: PerAxis = 1) -> Tensor:
    """Every patch of [batch, channels, ...], over one to three axes, as [batch, channels * kernel, positions].

    This is im2col. ggml's result is the view `.transpose(0, 2, 1)`. Convolutions never need it.
    """
    dtype = accept("x", x)
    require(3 <= x.ndim <= 5, f"x has shape {x.shape}, and must be [batch, channels] and one to three axes")
    window = window_of(x.ndim - 2, kernel_size, stride, padding, dilation)
    batch, channels = x.shape[:2]
    positions = window.output_size(x.shape[2:])
    taps = prod(window.kernel)
    shape = (batch, channels * taps, prod(positions))
    if x.size == 0:
        return zeros(shape, dtype=dtype, device=x.device)
    by_tap = (batch * channels, taps, *positions)
    return primitives.indexed(_patch_element, by_tap, *window_operands(x, window), dtype=dtype).reshape(shape)


def col2im_reference(patches: Any, size: Sequence[int], stride: Any, padding: Any, dilation: Any) -> Any:
    """For references: add [..., kernel..., positions...] into [..., size...]."""
    rank = len(size)
    stride, dilation = (np.broadcast_to(each, rank) for each in (stride, dilation))
    pads = pad_pairs(padding, rank)
    kernel, positions = patches.shape[-2 * rank : -rank], patches.shape[-rank:]
    canvas: Any = np.zeros((*patches.shape[: -2 * rank], *(size + pads.sum(1))))
    for tap in np.ndindex(kernel):
        where = (slice(k * d, k * d + n * s, s) for k, d, n, s in zip(tap, dilation, positions, stride))
        canvas[(..., *where)] += patches[(..., *tap, *[slice(None)] * rank)]
    return canvas[(..., *(slice(p, p + n) for p, n in zip(pads[:, 0], size)))]


def _fold_reference(
    x: Array, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    size = np.atleast_1d(output_size)
    kernel = np.broadcast_to(kernel_size, len(size))
    positions = (size + pad_pairs(padding, len(size)).sum(1) - np.multiply(dilation, kernel - 1) - 1) // stride + 1
    patches = x.reshape(len(x), x.shape[1] // prod(kernel), *kernel, *positions)
    return col2im_reference(patches, tuple(size), stride, padding, dilation)


def _fold_slack(eps: float, x: Array, *args: Any, **options: Any) -> Any:
    sizes, terms = (_fold_reference(each, *args, **options) for each in (np.abs(x), np.ones_like(x)))
    return np.where(sizes > float_limits(eps).max, np.inf, terms * eps * sizes)


@op(
    reference=_fold_reference,
    accuracy=Accuracy("eps of the sum of the terms' magnitudes for each term, unless it overflows", slack=_fold_slack),
    ggml=("COL2IM_1D",),
    cases=[
        case(data(2, 12, 20), 40, 4, padding=1, stride=2),
        case(data(1, 12, 21), (6, 45), (2, 3), (2, 4), (1, 0), (2, 6)),
        case(data(1, 3, 35), 37, 3),
        case(data(0, 3, 2), 4, 3).only("float32"),
    ],
    rejects=[case(data(1, 3, 5), 4, 3), case(data(1, 4, 2), 4, 3), case(data(3, 2), 4, 3), case(data(1, 1, 1), (), 1)],
)
def fold(
    x: Tensor,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """Add patches, laid out as `unfold` gives them, into [batch, channels, *output_size]. This is col2im."""
    dtype = accept("x", x, FLOATS)
    size = extents("output_size", output_size)
    require(1 <= len(size) <= 3, f"output_size is {size}, and must have one to three extents")
    window = window_of(len(size), kernel_size, stride, padding, dilation)
    positions = window.output_size(size)
    taps = prod(window.kernel)
    fits = x.ndim == 3 and x.shape[1] % taps == 0 and x.shape[2] == prod(positions)
    require(fits, f"x has shape {x.shape}, and must be [batch, channels * {taps}, {prod(positions)}]")
    batch = x.shape[0]
    channels = x.shape[1] // taps
    if x.size == 0:
        return zeros((batch, channels, *size), dtype=dtype, device=x.device)
    patches = x.reshape(batch * channels, taps, *positions)
    planes = primitives.indexed(sum_of_patches, (batch * channels, *size), patches, window, dtype=dtype)
    return planes.reshape(batch, channels, *size)
