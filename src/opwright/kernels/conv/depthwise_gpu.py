"""Depthwise convolution with the channels last (NHWC), on a GPU.

A thread takes a vector of channels, so every load is wide, and a strip of results down the first spatial axis, which
share their inputs and weights in registers. Results side by side share theirs through the L1 cache.
"""

from math import prod

from opwright import ir
from opwright.ir import Value
from opwright.kernels import tuning
from opwright.kernels.conv.window import Window
from opwright.kernels.core import views
from opwright.kernels.core.formula import Strip, strip_mined
from opwright.kernels.core.sources import At, Source


def _results(
    at: At, strip: Strip, x: Source, weight: Source, bias: Source | None, padding: Source, window: Window
) -> list[Value]:
    """`x` is [batch, ..., channels] and `weight` [..., channels]."""
    image, top, *place, channel = at
    zero = padding[()]
    height, *kernel = window.kernel
    stride, dilation = window.stride[0], window.dilation[0]
    totals = [ir.Variable(zero, max(i.lanes for i in at)) for _ in range(strip.length)]
    unrolled = prod(window.kernel) <= tuning.CONV_NHWC_UNROLLED_TAPS
    for number in map(ir.value_of, range(prod(kernel))) if unrolled else ir.loop(prod(kernel), unroll=0):
        tap = views.unravel(number, kernel)
        across = [i * s + k * d for i, k, s, d in zip(place, tap, window.stride[1:], window.dilation[1:])]
        weights = [ir.cast(weight[(k, *tap, channel)], zero.dtype) for k in range(height)]
        for down in sorted({row * stride + k * dilation for row in range(strip.length) for k in range(height)}):
            wanted = [i - before for i, before in zip((top * stride + down, *across), window.before)]
            element = _padded(x, image, wanted, channel, zero)
            for row, total in enumerate(totals):
                k, rest = divmod(down - row * stride, dilation)
                if 0 <= k < height and not rest:
                    total.value = ir.mad(element, weights[k], total.value)
    return [total.value if bias is None else total.value + bias[channel] for total in totals]


def _padded(x: Source, image: Value, wanted: list[Value], channel: Value, zero: Value) -> Value:
    nearest = [ir.clamp(i, 0, n - 1) for i, n in zip(wanted, x.shape[1:])]
    inside = ir.value_of(True)
    for i, j in zip(wanted, nearest):
        inside &= i == j
    return ir.where(inside, ir.cast(x[(image, *nearest, channel)], zero.dtype), zero)


result = strip_mined(_results)
