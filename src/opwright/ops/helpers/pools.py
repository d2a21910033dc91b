"""What the pooling operators and their gradients share: argument rules, the launch, and references."""

from math import prod
from typing import Any

import numpy as np

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.kernels.conv.window import Window
from opwright.kernels.core.views import Shape
from opwright.kernels.pooling import Divisor, of_pixels, of_planes
from opwright.ops import reductions
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, NUMBERS, Accuracy, Array
from opwright.ops.helpers.rules import accept, flag, integer, integers, require
from opwright.ops.helpers.windows import Padding, PerAxis, pad_pairs, sliding_windows, window_of
from opwright.schedules.channels_last import channels_to_front, pixel_operands, pools_before_transposing
from opwright.schedules.sliding_window import window_operands
from opwright.tensors.tensor import Tensor

LARGEST = Accuracy("exact, but for the sign of zero", slack=lambda *args, **options: 0.0)


def pooled_rank(name: str, sizes: PerAxis) -> int:
    """The number of pooled axes, from an argument that has an extent for each."""
    rank = len(integers(name, sizes))
    require(1 <= rank <= 3, f"{name} is {sizes}, and must have one to three extents")
    return rank


def pool_window(
    size: Shape, kernel: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil_mode: bool
) -> tuple[Window, Window]:
    """The window that slides over axes of this size, and the same without the padding that `ceil_mode` adds.

    That is enough for one more, partial window, unless it would start in the padding.
    """
    require(all(n > 0 for n in size), f"the pooled axes have extents {size}, and none may be empty")
    given = window_of(len(size), kernel, kernel if stride is None else stride, padding, dilation)
    if not flag("ceil_mode", ceil_mode):
        return given, given
    axes = zip(given.spans, given.stride, given.after)
    after = (max(end, min(end + step, span) - 1) for span, step, end in axes)
    return given._replace(after=tuple(after)), given


def divisor_of(given: Window, count_include_pad: bool, divisor_override: int | None) -> Divisor:
    if divisor_override is not None:
        fits = 0 < integer("divisor_override", divisor_override) < 1 << 31
        require(fits, f"divisor_override is {divisor_override}, and must be from 1 to below 2^31")
    none = (0,) * len(given.kernel)
    margins = (given.before, given.after) if flag("count_include_pad", count_include_pad) else (none, none)
    return Divisor(*margins, divisor_override)


def max_pool(
    rank: int,
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
    channels_last: bool = False,
) -> Tensor:
    """Over `rank` axes. With `channels_last`, an image with its channels last in memory gives another."""
    dtype = accept("x", x, NUMBERS, rank)
    window, _ = pool_window(x.shape[-rank:], kernel_size, stride, padding, dilation, ceil_mode)
    return _pool(x, dtype, window, None, channels_last)


def avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
    dilation: PerAxis = 1,
    channels_last: bool = False,
) -> Tensor:
    """As `max_pool`."""
    dtype = accept("x", x, FLOATS, rank)
    window, given = pool_window(x.shape[-rank:], kernel_size, stride, padding, dilation, ceil_mode)
    return _pool(x, dtype, window, divisor_of(given, count_include_pad, divisor_override), channels_last)


def _pool(x: Tensor, dtype: DType, window: Window, divisor: Divisor | None, channels_last: bool) -> Tensor:
    """A mean, or without a `divisor` a maximum."""
    rank = len(window.kernel)
    size = x.shape[-rank:]
    output_size = window.output_size(size)
    shape = (*x.shape[:-rank], *output_size)
    if x.size == 0:
        return zeros(shape, dtype=dtype, device=x.device)
    if window.kernel == size == window.padded(size) and not (divisor and divisor.fixed):
        return (reductions.max if divisor is None else reductions.mean)(x, tuple(range(-rank, 0))).reshape(shape)
    if (channels_last or pools_before_transposing(x, rank)) and (operands := pixel_operands(x, window)):
        pixels = (x.shape[0], *output_size, x.shape[1])
        pooled = channels_to_front(primitives.indexed(of_pixels, pixels, dtype, divisor, *operands, dtype=dtype))
        return pooled if channels_last else primitives.rearranged(pooled)
    planes = (prod(x.shape[:-rank]), *output_size)
    pooled = primitives.indexed(of_planes, planes, dtype, divisor, *window_operands(x, window), dtype=dtype)
    return pooled.reshape(shape)


def windows_reference(
    rank: int, x: Array, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, *fills: float
) -> Any:
    """Every window. `fills` are the values of the padding, and of what `ceil_mode` reads beyond it."""
    kernel, pads = np.broadcast_to(kernel, rank), pad_pairs(padding, rank)
    stride = np.broadcast_to(kernel if stride is None else stride, rank)
    size = np.array(x.shape[-rank:])
    room = size + pads.sum(1) - (kernel - 1) * dilation - 1
    output_size = room // stride + 1
    output_size += ceil & (room % stride > 0) & (output_size * stride < size + pads[:, 0])
    padded = np.pad(x, [(0, 0)] * (x.ndim - rank) + list(pads), constant_values=fills[0])
    every: Any = sliding_windows(padded, tuple(kernel), stride, [(0, s) for s in stride], dilation, fills[1])
    return every[(..., *map(slice, output_size), *[slice(None)] * rank)]


def mean_reference(
    rank: int,
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    dilation: Any = 1,
) -> Any:
    def sums(x: Array, fill: float) -> Any:
        windows = windows_reference(rank, x, kernel_size, stride, padding, dilation, ceil_mode, fill, 0)
        return windows.sum(tuple(range(-rank, 0)))

    return sums(x, 0) / (divisor_override or np.maximum(sums(np.ones_like(x), count_include_pad), 1))
