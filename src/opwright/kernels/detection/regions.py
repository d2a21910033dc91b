"""RoIAlign and RoI max pooling, over a channels-last image.

A thread takes one bin of one region, and a vector of channels from each of a few equal parts of them. So its loops
have scalar bounds, every load is contiguous, and the parts share the arithmetic of the coordinates.

The image is [batch, height, width, channels], and the result [regions, bins down, bins across, channels].
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from opwright import ir
from opwright.ir import DType, Int, Value, math
from opwright.ir.math.division import rounded_quotient
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.pooling import larger


class Options(NamedTuple):
    #: The type that is computed in.
    wide: DType
    parts: int
    #: The rest is for RoIAlign. With no positive `samples` along each axis of a bin, they are about an element apart.
    samples: int = 0
    aligned: bool = False
    averages: bool = True


def image_number(value: Value) -> Value:
    """A region's first number as an integer. A NaN gives -1."""
    return ir.cast(ir.where(math.isnan(value), -1.0, ir.clamp(ir.cast(value, ir.f32), -(2.0**30), 2.0**30)), ir.i32)


def _inside(i: Value, n: Int) -> Value:
    return ir.assume(ir.clamp(i, 0, n - 1), 0)


def _channels(at: At, out: Stored, parts: int) -> list[Value]:
    return [at[3] + part * (out.shape[3] // parts) for part in range(parts)]


class _Samples(NamedTuple):
    """The samples of a bin along one axis. Sample `k` lies at `start + (k + 0.5) * step`."""

    start: Value
    step: Value
    samples: Value
    n: Int

    @staticmethod
    def of(low: Value, high: Value, i: Value, bins: Int, n: Int, options: Options) -> "_Samples":
        length = high - low if options.aligned else ir.maximum(high - low, 1.0)
        size = rounded_quotient(length, bins) if options.wide is ir.f32 else length / ir.cast(bins, options.wide)
        count = ir.cast(options.samples, options.wide) if options.samples > 0 else ir.maximum(ir.ceil(size), 0.0)
        start = low - (0.5 if options.aligned else 0.0) + ir.cast(i, options.wide) * size
        return _Samples(start, size / ir.maximum(count, 1.0), count, n)

    def visited(self, options: Options) -> Iterator[tuple[list[Value], list[Value], Value]]:
        """A loop over the samples: the two elements that each reads, their weights, and whether it is in reach.

        However large the region, it visits only those in the image, and a few on either side.
        """
        extent = ir.cast(self.n, options.wide)
        first = ir.cast(0, options.wide)
        count = self.samples
        if options.samples <= 0:
            count = ir.minimum(count, 2.0 * extent + 8.0)
            first = ir.minimum(ir.maximum(ir.floor((-1.0 - self.start) / self.step) - 2.0, 0.0), self.samples - count)
        for k in ir.loop(options.samples if options.samples > 0 else ir.cast(count, ir.i32)):
            place = self.start + (first + ir.cast(k, options.wide) + 0.5) * self.step
            nearest = ir.minimum(ir.maximum(place, 0.0), extent - 1.0)
            low = ir.cast(nearest, ir.i32)
            t = nearest - ir.floor(nearest)
            yield [_inside(low, self.n), _inside(low + 1, self.n)], [1.0 - t, t], (place >= -1.0) & (place <= extent)


def aligned_bin(at: At, out: Stored, x: Source, rois: Source, scale: Source, options: Options) -> None:
    image = _inside(image_number(rois[at[0], 0]), x.shape[0])
    left, top, right, bottom = (ir.cast(rois[at[0], k], options.wide) * scale[()] for k in range(1, 5))
    down = _Samples.of(top, bottom, at[1], out.shape[1], x.shape[1], options)
    across = _Samples.of(left, right, at[2], out.shape[2], x.shape[2], options)
    channels = _channels(at, out, options.parts)
    totals = [ir.Variable(ir.cast(0 if options.averages else -inf, options.wide), at[3].lanes) for _ in channels]
    for rows, row_weights, row_inside in down.visited(options):
        for columns, column_weights, column_inside in across.visited(options):
            corners = [(i, j, a * b) for i, a in zip(rows, row_weights) for j, b in zip(columns, column_weights)]
            for channel, total in zip(channels, totals):
                value, *terms = (ir.cast(x[image, i, j, channel], options.wide) * weight for i, j, weight in corners)
                for term in terms:
                    value = value + term if options.averages else larger(value, term)
                value = ir.where(row_inside & column_inside, value, 0.0)
                total.value = total.value + value if options.averages else larger(total.value, value)
    count = down.samples * across.samples
    for channel, total in zip(channels, totals):
        value = total.value * (1.0 / ir.maximum(count, 1.0)) if options.averages else total.value
        out[(*at[:3], channel)] = ir.where(count > 0.0, value, 0.0)


def _bin_ends(low: Value, high: Value, i: Value, bins: Int, n: Int) -> list[Value]:
    """In float32, whose roundings decide some of the ends in other libraries too."""
    first = math.round(low)
    size = rounded_quotient(ir.maximum(math.round(high) - first + 1.0, 1.0), bins)
    ends = (ir.floor(ir.cast(i, ir.f32) * size), ir.ceil(ir.cast(i + 1, ir.f32) * size))
    whole = (ir.cast(ir.minimum(ir.maximum(first + end, 0.0), 2.0**30), ir.i32) for end in ends)
    return [ir.assume(ir.minimum(end, n), 0) for end in whole]


def largest_in_bin(at: At, out: Stored, x: Source, rois: Source, scale: Source, options: Options) -> None:
    image = _inside(image_number(rois[at[0], 0]), x.shape[0])
    left, top, right, bottom = (ir.cast(rois[at[0], k], ir.f32) * ir.cast(scale[()], ir.f32) for k in range(1, 5))
    rows = _bin_ends(top, bottom, at[1], out.shape[1], x.shape[1])
    columns = _bin_ends(left, right, at[2], out.shape[2], x.shape[2])
    channels = _channels(at, out, options.parts)
    bests = [ir.Variable(ir.cast(-inf, options.wide), at[3].lanes) for _ in channels]
    for i in ir.loop(*rows):
        for j in ir.loop(*columns):
            for channel, best in zip(channels, bests):
                best.value = larger(best.value, ir.cast(x[image, i, j, channel], options.wide))
    for channel, best in zip(channels, bests):
        out[(*at[:3], channel)] = ir.where((rows[0] < rows[1]) & (columns[0] < columns[1]), best.value, 0.0)
