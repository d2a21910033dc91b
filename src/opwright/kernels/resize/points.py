"""Sampling images at arbitrary points, by a nearest, linear or cubic filter, and the gradients of that.

A point's taps are the same for every channel. So either a thread works them out once and loops over a block of
channels, or its vector runs along the channels of a channels-last image.

Images are [batch, channels, ...], and points [batch, points, axes].
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from opwright import ir
from opwright.ir import DType, Int, Value
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.resize.taps import cubic_weights

_SLOPE = -0.75


class Sampler(NamedTuple):
    mode: str
    padding: str
    align_corners: bool
    #: A point's coordinates run from -1 to 1, with the last axis first. Otherwise they count elements, in order.
    normalized: bool
    #: The type that is computed in.
    wide: DType

    @property
    def taps(self) -> int:
        """Along one axis."""
        return {"nearest": 1, "bilinear": 2, "bicubic": 4}[self.mode]


class _Tap(NamedTuple):
    #: It is always safe to read.
    place: Value
    inside: Value
    weight: Value
    #: The weight's derivative by the point's coordinate.
    slope: Value


def _padded(position: Value, n: Int, sampler: Sampler) -> tuple[Value, Value]:
    """The element that a position reads, and whether it counts. A NaN reads the first."""
    last = ir.cast(n - 1, sampler.wide)
    if sampler.padding == "reflection":
        edge = 0.0 if sampler.align_corners else 0.5
        period = ir.maximum(2.0 * last + 4 * edge, 1.0)
        position = abs(position + edge - period * ir.rint((position + edge) / period)) - edge
    whole = ir.rint(position) if sampler.mode == "nearest" else position
    nearest = ir.minimum(ir.maximum(whole, 0.0), last)
    inside = nearest == whole if sampler.padding == "zeros" else ir.value_of(True)
    return ir.assume(ir.minimum(ir.cast(nearest, ir.i32), n - 1), 0), inside


def _cubic_slopes(t: Value) -> list[Value]:
    def far(t: Value) -> Value:
        return _SLOPE * (1.0 - t) * (1.0 - 3.0 * t)

    def near(t: Value) -> Value:
        return t * (3 * (_SLOPE + 2) * t - 2 * (_SLOPE + 3))

    return [far(t), near(t), -near(1.0 - t), -far(1.0 - t)]


def _axis_taps(coordinate: Value, n: Int, sampler: Sampler) -> list[_Tap]:
    one = ir.cast(1.0, sampler.wide)
    scale = one
    position = ir.cast(coordinate, sampler.wide)
    if sampler.normalized:
        scale = 0.5 * ir.cast(n - 1 if sampler.align_corners else n, sampler.wide)
        position = (position + 1.0) * scale - (0.0 if sampler.align_corners else 0.5)
    if sampler.mode == "nearest":
        return [_Tap(*_padded(position, n, sampler), one, one - one)]
    position = ir.clamp(position, -(2.0**100), 2.0**100)  # so that an infinity has a fraction
    floor = ir.floor(position)
    t = position - floor
    weights, slopes = ([1.0 - t, t], [-one, one]) if sampler.taps == 2 else (cubic_weights(t, _SLOPE), _cubic_slopes(t))
    each = enumerate(zip(weights, slopes), 1 - sampler.taps // 2)
    return [_Tap(*_padded(floor + float(k), n, sampler), weight, slope * scale) for k, (weight, slope) in each]


def _column(axis: int, rank: int, sampler: Sampler) -> int:
    """Which of a point's coordinates belongs to an axis."""
    return rank - 1 - axis if sampler.normalized else axis


def _taps(image: Value, point: Value, points: Source, extents: Sequence[Int], sampler: Sampler) -> list[list[_Tap]]:
    rank = len(extents)
    return [_axis_taps(points[image, point, _column(a, rank, sampler)], n, sampler) for a, n in enumerate(extents)]


def _filtered(x: Source, at: At, axes: Sequence[Sequence[_Tap]], inside: Value | bool = True) -> Value:
    """The separable sum over the axes that `at` still lacks."""
    if not axes:
        return ir.where(inside, x[at], 0)
    first, *others = ((tap.weight, _filtered(x, (*at, tap.place), axes[1:], tap.inside & inside)) for tap in axes[0])
    total = ir.cast(first[1], first[0].dtype) * first[0] if others else first[1]
    for weight, value in others:
        total = ir.mad(weight, ir.cast(value, weight.dtype), total)
    return total


def of_planes(
    at: At, out: Stored, x: Source, points: Source, factors: Source | None, sampler: Sampler, block: Value
) -> None:
    """`at` is (image, block of channels, point), and `out` [batch, channels, points]."""
    image, number, point = at
    axes = _taps(image, point, points, x.shape[2:], sampler)
    factor = None if factors is None else ir.cast(factors[image, point], sampler.wide)
    first = ir.assume(number * block, 0)
    for channel in ir.loop(first, ir.minimum(first + block, x.shape[1]), runs=True):
        value = _filtered(x, (image, channel), axes)
        out[image, channel, point] = value if factor is None else value * factor


def of_pixels(at: At, x: Source, points: Source, factors: Source | None, sampler: Sampler) -> Value:
    """One element of [batch, points, channels]."""
    image, point, channel = at
    value = _filtered(x, (image, channel), _taps(image, point, points, x.shape[2:], sampler))
    return value if factors is None else value * ir.cast(factors[image, point], sampler.wide)


def points_gradient(at: At, out: Stored, grad: Source, x: Source, points: Source, sampler: Sampler) -> None:
    """`at` is (image, point), `out` has the shape of the points, and `grad` is [batch, channels, points]."""
    image, point = at
    axes = _taps(image, point, points, x.shape[2:], sampler)
    totals = [ir.Variable(ir.cast(0, sampler.wide), point.lanes) for _ in axes]
    for channel in ir.loop(x.shape[1], runs=True):
        share = ir.cast(grad[image, channel, point], sampler.wide)
        for axis, total in enumerate(totals):
            derived = [*axes[:axis], [tap._replace(weight=tap.slope) for tap in axes[axis]], *axes[axis + 1 :]]
            total.value = ir.mad(share, _filtered(x, (image, channel), derived), total.value)
    for axis, total in enumerate(totals):
        out[image, point, _column(axis, len(axes), sampler)] = total.value


def tap_table(at: At, out: Stored, points: Source, sampler: Sampler, *extents: Int) -> None:
    """`out` is [batch, taps, points]. It gets each tap's weight or, if it holds integers, its flat position or -1."""
    image, point = at
    for number, taps in enumerate(product(*_taps(image, point, points, extents, sampler))):
        flat = ir.cast(0, ir.i64 if out.dtype is ir.i64 else ir.i32)
        inside = ir.value_of(True)
        weight = ir.cast(1.0, sampler.wide)
        for tap, n in zip(taps, extents):
            flat = flat * n + tap.place
            inside &= tap.inside
            weight *= tap.weight
        out[image, number, point] = weight if out.dtype.is_float else ir.where(inside, flat, -1)
