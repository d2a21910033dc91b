"""Max pooling and average pooling."""

from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.kernels.pooling import place_of_maximum
from opwright.ops.creation import zeros
from opwright.ops.definition import EXACT, FLOATS, NUMBERS, Accuracy, Array, case, data, float_limits, op
from opwright.ops.helpers.pools import (
    LARGEST,
    avg_pool,
    max_pool,
    mean_reference,
    pool_window,
    pooled_rank,
    windows_reference,
)
from opwright.ops.helpers.rules import accept
from opwright.ops.helpers.windows import Padding, PerAxis
from opwright.schedules.sliding_window import window_operands
from opwright.tensors.tensor import Tensor


def _max_reference(
    rank: int, x: Array, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: Any = 0
) -> Any:
    least = -inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    windows = windows_reference(rank, x, kernel_size, stride, padding, dilation, ceil_mode, least, least)
    return windows.max(tuple(range(-rank, 0)))


def _mean_slack(rank: int, eps: float, x: Array, kernel_size: Any, *args: Any, **options: Any) -> Any:
    sizes = mean_reference(rank, np.abs(x), kernel_size, *args, **options)
    taps = np.broadcast_to(kernel_size, rank).prod()
    largest = float_limits(eps).max
    return np.where(sizes * taps > largest, np.inf, (2 + taps) * eps * sizes)


_MEAN = "(2 + taps) eps of the mean magnitude, unless the sum overflows"


@op(
    reference=partial(_max_reference, 1),
    accuracy=LARGEST,
    dtypes=(*FLOATS, "uint8"),
    ggml=("POOL_1D",),
    cases=[case(data(2, 3, 70), 3, 2, 1), case(data(41), 2, 3, 2, 3, True), case(data(5, 9), 9).only("float32")],
    rejects=[
        case(data(2, 3), 4),
        case(data(2, 0), 1, padding=1),
        case(data(4, dtype="bool"), 2).raises(ArgumentTypeError),
    ],
)
def max_pool1d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """As `max_pool2d`, over the last axis."""
    return max_pool(1, x, kernel_size, stride, padding, dilation, ceil_mode)


@op(
    reference=partial(_max_reference, 2),
    accuracy=LARGEST,
    dtypes=(*FLOATS, "uint8"),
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
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window over the last two axes, or NaN if it holds one. It takes integers too.

    The stride defaults to the kernel's size. The padding is the lowest value, and may be a pair (before, after) for
    each axis. `ceil_mode` adds a last window that runs over the end.
    """
    return max_pool(2, x, kernel_size, stride, padding, dilation, ceil_mode)


@op(
    reference=partial(mean_reference, 1),
    accuracy=Accuracy(_MEAN, slack=partial(_mean_slack, 1)),
    ggml=("POOL_1D",),
    cases=[case(data(2, 3, 70), 2), case(data(2, 90), 11, 4, 12, True, False)],
    rejects=[case(data(2, 3), 4), case(data(2, 3), 2, 0)],
)
def avg_pool1d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    dilation: PerAxis = 1,
) -> Tensor:
    """As `avg_pool2d`, over the last axis."""
    return avg_pool(1, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation)


@op(
    reference=partial(mean_reference, 2),
    accuracy=Accuracy(_MEAN, slack=partial(_mean_slack, 2)),
    ggml=("POOL_2D",),
    cases=[
        case(data(2, 3, 10, 38), 3, 2, 1, True),
        case(data(3, 6, 19), (2, 3), 1, (0, 1), count_include_pad=False),
        case(data(2, 5, 7, 6), (7, 6)).only("float32"),
        case(data(2, 9, 22), 3, 2, [(2, 0), (1, 2)], True, False, dilation=(1, 2)).only("float32"),
    ],
    rejects=[case(data(4), 2), case(data(4, 4), (2, 2, 2))],
)
def avg_pool2d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    dilation: PerAxis = 1,
) -> Tensor:
    """The mean of each window over the last two axes. The padding is zeros, which `count_include_pad` counts.

    `divisor_override` replaces the count, so 1 gives sums. The other options are those of `max_pool2d`.
    """
    return avg_pool(2, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation)


@op(
    reference=partial(_max_reference, 3),
    accuracy=LARGEST,
    dtypes=(*FLOATS, "int8"),
    cases=[
        case(data(2, 5, 6, 19), (2, 3, 2), (2, 1, 2), (0, 1, 1), (2, 1, 1), True),
        case(data(4, 5, 9), 2, padding=[(1, 0), (0, 1), (0, 2)]).only("float32"),
    ],
    rejects=[case(data(4, 4), 2), case(data(4, 4, 4), 2, padding=[(1, 0)])],
)
def max_pool3d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """As `max_pool2d`, over the last three axes."""
    return max_pool(3, x, kernel_size, stride, padding, dilation, ceil_mode)


@op(
    reference=partial(mean_reference, 3),
    accuracy=Accuracy(_MEAN, slack=partial(_mean_slack, 3)),
    cases=[
        case(data(2, 5, 6, 19), (2, 3, 2), 2, (1, 1, 0), True),
        case(data(4, 5, 9), 2, 1, divisor_override=3).only("float32"),
    ],
    rejects=[case(data(4, 4), 2), case(data(4, 4, 4), 2, divisor_override=0)],
)
def avg_pool3d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    dilation: PerAxis = 1,
) -> Tensor:
    """As `avg_pool2d`, over the last three axes."""
    return avg_pool(3, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, dilation)


def _indices_reference(
    x: Array, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: Any = 0
) -> Any:
    rank = np.size(kernel_size)
    numbers = np.broadcast_to(np.arange(prod(x.shape[-rank:])).reshape(x.shape[-rank:]), x.shape)
    both = (
        windows_reference(rank, each, kernel_size, stride, padding, dilation, ceil_mode, fill, fill)
        for each, fill in ((x.astype(float), -inf), (numbers, -1))
    )
    values, places = (each.reshape(*each.shape[:-rank], prod(each.shape[-rank:])) for each in both)
    first = np.argmax((values == values.max(-1, keepdims=True)) & (places >= 0), -1, keepdims=True)
    last_nan = np.where(np.isnan(values), places, -1).max(-1)
    return np.where(last_nan >= 0, last_nan, np.take_along_axis(places, first, -1)[..., 0])


@op(
    reference=_indices_reference,
    accuracy=EXACT,
    dtypes=("float32", "float16", "int8"),
    cases=[
        case(data(2, 3, 9, 37), (3, 2), 2, (1, 0), (1, 2), True),
        case(data(3, 40), 2, 3, [(3, 1)]).only("float32"),
    ],
    rejects=[case(data(4), (2, 2)), case(data(2, 2, 2, 2), (1, 1, 1, 1))],
)
def max_pool_indices(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Where max pooling over the last `len(kernel_size)` axes finds each maximum, as a flat int64 index into them.

    The first of equal maxima wins, and the last NaN. A window that is all padding gives -1.
    """
    rank = pooled_rank("kernel_size", kernel_size)
    dtype = accept("x", x, NUMBERS, rank)
    window, _ = pool_window(x.shape[-rank:], kernel_size, stride, padding, dilation, ceil_mode)
    size = window.output_size(x.shape[-rank:])
    shape = (*x.shape[:-rank], *size)
    if x.size == 0:
        return zeros(shape, dtype=ir.i64, device=x.device)
    planes = (prod(x.shape[:-rank]), *size)
    return primitives.indexed(place_of_maximum, planes, dtype, *window_operands(x, window), dtype=ir.i64).reshape(shape)
