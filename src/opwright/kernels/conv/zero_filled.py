"""Convolutions that suit a GEMM once their filters are filled out with zeros, and the repair that keeps them exact.

Narrow groups are merged into wide ones, whose filters are block-diagonal. A transposed convolution becomes a sub-pixel
convolution, with one filter for each phase of its stride. The added terms are zero times something, so they change
nothing unless that is infinite or NaN. The sum is then NaN. So each NaN result is computed again, from its own terms.
"""

from collections.abc import Callable, Sequence
from math import prod

from opwright import ir
from opwright.ir import Int, Value
from opwright.ir.math import isnan
from opwright.kernels.conv.window import Window
from opwright.kernels.core import views
from opwright.kernels.core.sources import At, Source


def block_diagonal(at: At, weight: Source, fixed: tuple[int, int, int]) -> Value:
    """One element of the merged groups' filters, as [outputs, kernel..., channels].

    `fixed` holds a group's channels and outputs before merging, and how many groups become one.
    """
    output, *tap, channel = at
    channels, outputs, merged = fixed
    return ir.where(channel // channels == output // outputs % merged, weight[(output, channel % channels, *tap)], 0)


def merged_result(
    at: At,
    result: Source,
    x: Source,
    weight: Source,
    bias: Source | None,
    window: Window,
    fixed: tuple[bool, int],
    *size: Int,
) -> Value:
    """`result[at]`, repaired. Row-major, that is [batch, outputs, *size], or has its outputs last.

    `fixed` holds whether it does, and the outputs of a group before merging.
    """
    channels_last, group_outputs = fixed

    def exact() -> Value:
        flat = at[0]
        for i, extent in zip(at[1:], result.shape[1:]):
            flat = ir.cast(flat, ir.i64) * extent + i
        if channels_last:
            image, *place, output = views.unravel(flat, (x.shape[0], *size, weight.shape[0]))
        else:
            image, output, *place = views.unravel(flat, (x.shape[0], weight.shape[0], *size))

        def term(channel: Value, tap: At) -> Value:
            wanted = [i * s + k * d - p for i, k, s, d, p in zip(place, tap, *window[1:4])]
            element, inside = _nearest(x, image, output // group_outputs * weight.shape[1] + channel, wanted)
            return ir.where(inside, element, 0) * ir.cast(weight[(output, channel, *tap)], ir.f32)

        return _sum(weight.shape[1], window.kernel, term, None if bias is None else bias[output])

    return _unless_nan(result[at], exact)


def phase_filter(at: At, weight: Source, window: Window, taps: tuple[int, ...], fixed: tuple[int, int]) -> Value:
    """One element of a sub-pixel convolution's filters, as [outputs x phases, taps..., channels].

    `weight` is [channels, outputs of a group, kernel...], and `fixed` holds a group's channels and outputs.
    """
    row, *tap, channel = at
    channels, outputs = fixed
    output = row // prod(window.stride)
    phase = views.unravel(row % prod(window.stride), window.stride)
    wanted = [r + (count - 1 - t) * s for r, t, count, s in zip(phase, tap, taps, window.stride)]
    element, inside = _nearest(weight, output // outputs * channels + channel, output % outputs, wanted)
    return ir.where(inside, element, 0)


def transposed_result(
    at: At, phases: Source, x: Source, weight: Source, bias: Source | None, window: Window, fixed: tuple[int, ...]
) -> Value:
    """One repaired element of [batch, outputs, size...], from [batch, outputs, phases, positions...].

    `fixed` holds a group's channels and outputs, and then the input position at which each axis of `phases` starts.
    """
    image, output, *place = at
    channels, outputs, *first = fixed
    padded = [i + before for i, before in zip(place, window.before)]
    phase = ir.value_of(0)
    for i, stride in zip(padded, window.stride):
        phase = phase * stride + i % stride
    positions = [ir.assume(i // stride - start, 0) for i, stride, start in zip(padded, window.stride, first)]

    def term(channel: Value, step: At) -> Value:
        channel = output // outputs * channels + channel
        element, inside = _nearest(x, image, channel, [i // s - t for i, s, t in zip(padded, window.stride, step)])
        tap = [i % s + t * s for i, s, t in zip(padded, window.stride, step)]
        factor, exists = _nearest(weight, channel, output % outputs, tap)
        return ir.where(inside & exists, element * factor, 0)

    def exact() -> Value:
        return _sum(channels, phase_taps(window), term, None if bias is None else bias[output])

    return _unless_nan(phases[(image, output, phase, *positions)], exact)


def phase_taps(window: Window) -> tuple[int, ...]:
    """The most taps of a transposed convolution that reach one output, along each axis."""
    return tuple(-(-kernel // stride) for kernel, stride in zip(window.kernel, window.stride))


def _nearest(source: Source, outer: Value, inner: Value, wanted: Sequence[Value]) -> tuple[Value, Value]:
    """The element that is nearest to a position on all axes but the first two, and whether it is at that position."""
    nearest = [ir.clamp(i, 0, extent - 1) for i, extent in zip(wanted, source.shape[2:])]
    inside = ir.value_of(True)
    for i, j in zip(wanted, nearest):
        inside &= i == j
    return ir.cast(source[(outer, inner, *nearest)], ir.f32), inside


def _sum(channels: Int, kernel: Sequence[int], term: Callable[[Value, At], Value], bias: Value | None) -> Value:
    total = ir.sum_over(prod(kernel), lambda tap: ir.sum_over(channels, lambda c: term(c, views.unravel(tap, kernel))))
    return total if bias is None else total + ir.cast(bias, ir.f32)


def _unless_nan(value: Value, exact: Callable[[], Value]) -> Value:
    value = ir.cast(value, ir.f32)
    return ir.choose(ir.any_lane(isnan(value)), lambda: ir.where(isnan(value), exact(), value), lambda: value)
