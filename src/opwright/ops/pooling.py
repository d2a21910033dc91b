"""Max pooling and average pooling."""

from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value, math
from opwright.ir.types import arithmetic_type
from opwright.kernels.conv.channels_last import Pixels
from opwright.kernels.conv.window import Planes, Window
from opwright.kernels.core.sources import At
from opwright.kernels.core.views import Shape
from opwright.ops import reductions
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, case, data, float_limits, op
from opwright.ops.helpers.rules import accept, extents, flag, require
from opwright.ops.helpers.windows import PerAxis, sliding_windows, window_of
from opwright.schedules.channels_last import channels_to_front, pixel_operands, pools_before_transposing
from opwright.schedules.sliding_window import window_operands
from opwright.tensors.tensor import Tensor


def max_pool(
    rank: int,
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
    channels_last: bool = False,
) -> Tensor:
    """Over `rank` axes. With `channels_last`, an image with its channels last in memory gives another."""
    return _pool(rank, x, None, ceil_mode, channels_last, kernel_size, stride, padding, dilation)


def avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    ceil_mode: bool,
    count_include_pad: bool,
    channels_last: bool = False,
) -> Tensor:
    """As `max_pool`."""
    counts_padding = flag("count_include_pad", count_include_pad)
    return _pool(rank, x, counts_padding, ceil_mode, channels_last, kernel_size, stride, padding, 1)


def _pool(
    rank: int, x: Tensor, counts_padding: bool | None, ceil_mode: bool, channels_last: bool, *sliding: Any
) -> Tensor:
    """`counts_padding` says whether a mean counts the padding, and is None for a maximum."""
    dtype = accept("x", x, FLOATS, rank)
    size = x.shape[-rank:]
    require(0 not in size, f"x has shape {x.shape}, and a pooled axis must not be empty")
    kernel, stride, padding, dilation = sliding
    window = window_of(rank, kernel, kernel if stride is None else stride, extents("padding", padding), dilation)
    if flag("ceil_mode", ceil_mode):
        window = _with_ceil_mode(window, size)
    output_size = window.output_size(size)
    shape = (*x.shape[:-rank], *output_size)
    if x.size == 0:
        return zeros(shape, dtype=dtype, device=x.device)
    if window.kernel == size == window.padded(size):
        return (reductions.max if counts_padding is None else reductions.mean)(x, tuple(range(-rank, 0))).reshape(shape)
    options = (dtype, counts_padding)
    if (channels_last or pools_before_transposing(x, rank)) and (operands := pixel_operands(x, window)):
        pixels = (len(x), *output_size, x.shape[1])
        pooled = channels_to_front(primitives.indexed(_of_pixels, pixels, *options, *operands, dtype=dtype))
        return pooled if channels_last else primitives.rearranged(pooled)
    planes = (prod(x.shape[:-rank]), *output_size)
    return primitives.indexed(_of_planes, planes, *options, *window_operands(x, window), dtype=dtype).reshape(shape)


def _with_ceil_mode(window: Window, size: Shape) -> Window:
    """Pad further for one more, partial window, unless that would start in the padding."""
    after = []
    for n, span, stride, before in zip(size, window.spans, window.stride, window.before):
        short = (span - n - 2 * before) % stride
        after.append(before + (short if before + short < span else 0))
    return window._replace(after=tuple(after))


def _of_planes(at: At, dtype: DType, counts_padding: bool | None, *operands: Any) -> Value:
    return _pooled(Planes(*operands), at[0], at[1:], arithmetic_type(dtype), counts_padding)


def _of_pixels(at: At, dtype: DType, counts_padding: bool | None, *operands: Any) -> Value:
    return _pooled(Pixels(*operands), (at[0], at[-1]), at[1:-1], arithmetic_type(dtype), counts_padding)


def _pooled(image: Planes | Pixels, plane: Any, output: At, wide: DType, counts_padding: bool | None) -> Value:
    if counts_padding is None:
        return _largest(image, plane, output, wide)
    return _mean(image, plane, output, wide, counts_padding)


def _largest(image: Planes | Pixels, plane: Any, output: At, wide: DType) -> Value:
    def step(best: Value, tap: At, element: Value) -> Value:
        return ir.where(math.isnan(element), element, ir.maximum(element, best))

    lowest = ir.cast(-inf, wide)
    return image.reduce(plane, output, lowest, lowest, step)


def _mean(image: Planes | Pixels, plane: Any, output: At, wide: DType, counts_padding: bool) -> Value:
    count = ir.value_of(1)
    window = image.window
    zero = ir.cast(0, wide)
    for start, k, n, before, after in zip(image.origin(output), window.kernel, image.extents, *window[3:]):
        margin = before if counts_padding else 0
        count *= k if after == margin else ir.minimum(start + k, n + margin) - ir.maximum(start, -margin)
        count = ir.maximum(count, 0)
    total = image.reduce(plane, output, zero, zero, lambda total, tap, element: total + element)
    return math.divide(total, ir.cast(ir.maximum(count, 1), zero.dtype))


def _windows(rank: int, x: Array, kernel: Any, stride: Any, pad: Any, dilation: Any, ceil: bool, *fills: float) -> Any:
    """For references. `fills` are the values of the padding, and of what `ceil_mode` reads beyond it."""
    kernel, pad = np.broadcast_to(kernel, rank), np.broadcast_to(pad, rank)
    stride = np.broadcast_to(kernel if stride is None else stride, rank)
    size = np.array(x.shape[-rank:])
    room = size + 2 * pad - (kernel - 1) * dilation - 1
    output_size = room // stride + 1
    output_size += ceil & (room % stride > 0) & (output_size * stride < size + pad)
    padded = np.pad(x, [(0, 0)] * (x.ndim - rank) + [(p, p) for p in pad], constant_values=fills[0])
    every: Any = sliding_windows(padded, tuple(kernel), stride, [(0, s) for s in stride], dilation, fills[1])
    return every[(..., *map(slice, output_size), *[slice(None)] * rank)]


def _max_reference(
    rank: int, x: Array, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: Any = 0
) -> Any:
    windows = _windows(rank, x, kernel_size, stride, padding, dilation, ceil_mode, -inf, -inf)
    return windows.max(tuple(range(-rank, 0)))


def _sums(rank: int, x: Array, fill: float, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool) -> Any:
    return _windows(rank, x, kernel_size, stride, padding, 1, ceil_mode, fill, 0).sum(tuple(range(-rank, 0)))


def _mean_reference(
    rank: int,
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    options = (kernel_size, stride, padding, ceil_mode)
    return _sums(rank, x, 0, *options) / np.maximum(_sums(rank, np.ones_like(x), count_include_pad, *options), 1)


def _mean_slack(rank: int, eps: float, x: Array, kernel_size: Any, *args: Any, **options: Any) -> Any:
    sizes = _mean_reference(rank, np.abs(x), kernel_size, *args, **options)
    taps = np.broadcast_to(kernel_size, rank).prod()
    largest = float_limits(eps).max
    return np.where(sizes * taps > largest, np.inf, (2 + taps) * eps * sizes)


_LARGEST = Accuracy("exact, but for the sign of zero", slack=lambda *args, **options: 0.0)
_MEAN = "(2 + taps) eps of the mean magnitude, unless the sum overflows"


@op(
    reference=partial(_max_reference, 1),
    accuracy=_LARGEST,
    ggml=("POOL_1D",),
    cases=[case(data(2, 3, 70), 3, 2, 1), case(data(41), 2, 3, 2, 3, True), case(data(5, 9), 9).only("float32")],
    rejects=[
        case(data(2, 3), 4),
        case(data(2, 0), 1, padding=1),
        case(data(4, dtype="int8"), 2).raises(ArgumentTypeError),
    ],
)
def max_pool1d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """As `max_pool2d`, over the last axis."""
    return max_pool(1, x, kernel_size, stride, padding, dilation, ceil_mode)


@op(
    reference=partial(_max_reference, 2),
    accuracy=_LARGEST,
    ggml=("POOL_2D",),
    cases=[
        case(data(2, 3, 10, 37), 2),
        case(data(3, 8, 36), (3, 2), (2, 1), (1, 0), (1, 2), True),
        case(data(0, 4, 4), 2).only("float32"),
    ],
    rejects=[case(data(4), 2), case(data(4, 4), 0), case(data(4, 4), 2, padding=-1)],
)
def max_pool2d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window over the last two axes, or NaN if it holds one. The padding is -inf.

    The stride defaults to the kernel's size. `ceil_mode` adds a last window that runs over the end.
    """
    return max_pool(2, x, kernel_size, stride, padding, dilation, ceil_mode)


@op(
    reference=partial(_mean_reference, 1),
    accuracy=Accuracy(_MEAN, slack=partial(_mean_slack, 1)),
    ggml=("POOL_1D",),
    cases=[case(data(2, 3, 70), 2), case(data(2, 90), 11, 4, 12, True, False)],
    rejects=[case(data(2, 3), 4), case(data(2, 3), 2, 0)],
)
def avg_pool1d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """As `avg_pool2d`, over the last axis."""
    return avg_pool(1, x, kernel_size, stride, padding, ceil_mode, count_include_pad)


@op(
    reference=partial(_mean_reference, 2),
    accuracy=Accuracy(_MEAN, slack=partial(_mean_slack, 2)),
    ggml=("POOL_2D",),
    cases=[
        case(data(2, 3, 10, 38), 3, 2, 1, True),
        case(data(3, 6, 19), (2, 3), 1, (0, 1), count_include_pad=False),
        case(data(2, 5, 7, 6), (7, 6)).only("float32"),
    ],
    rejects=[case(data(4), 2), case(data(4, 4), (2, 2, 2))],
)
def avg_pool2d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window over the last two axes. The padding is zeros, which `count_include_pad` counts.

    The stride defaults to the kernel's size. `ceil_mode` adds a last window that runs over the end.
    """
    return avg_pool(2, x, kernel_size, stride, padding, ceil_mode, count_include_pad)
