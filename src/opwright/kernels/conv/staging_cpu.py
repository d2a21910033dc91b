"""The staged input of a direct convolution on a CPU, in which every tap is a constant offset from its result.

A task computes a *tile* of results: a range of images, and of each spatial axis. It copies the inputs that the tile
needs into a *plane* of float32 for each channel, with zeros for the padding. A stride splits the plane into *phases*,
which hold every stride-th input. Results are numbered as their first inputs lie in a phase, so a vector of results may
run on into the next row. The few numbers that fall between rows are computed and dropped.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels import tuning
from opwright.kernels.conv.window import Window
from opwright.kernels.core import views
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.map import last_vector
from opwright.kernels.core.sources import LINE_BYTES, At, Source
from opwright.kernels.core.transpose import transpose
from opwright.kernels.core.views import Shape
from opwright.sizes import same


class Axis(NamedTuple):
    """How one spatial axis is staged."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    #: Each tap has a phase of its own, as in im2col. That copies more, but no number falls between rows.
    unfolded: bool

    @property
    def halo(self) -> int:
        """How many more inputs than results a phase has."""
        return 0 if self.unfolded else (self.taps - 1) * self.dilation // self.stride

    @property
    def phases(self) -> int:
        return self.taps if self.unfolded else min((self.taps - 1) * self.dilation + 1, self.stride)

    def first_input(self, phase: Value) -> Value:
        return phase * (self.dilation if self.unfolded else 1) - self.before

    def place_of(self, tap: Value) -> tuple[Int, Int]:
        """The phase that a tap reads, and how far from its result."""
        return (tap, 0) if self.unfolded else (tap * self.dilation % self.stride, tap * self.dilation // self.stride)


class Layout(NamedTuple):
    """Its sizes are numbers while it is planned, and run-time values in a kernel."""

    axes: tuple[Axis, ...]
    #: The tile's images, and its results along each axis.
    tile: tuple[Any, ...]
    #: The distance between neighbours along each of those but the last.
    pitches: tuple[Any, ...]
    #: How many numbers the results span.
    positions: Any
    phase_size: Any

    @staticmethod
    def of(window: Window, unfolded: int, tile: Shape, output_size: Shape, lanes: int) -> "Layout":
        """The last `unfolded` axes are unfolded. An extent of 0 is one that is not known."""
        axes = tuple(Axis(*fields, at >= len(output_size) - unfolded) for at, fields in enumerate(zip(*window)))
        extents = []
        for axis, count, n in zip(axes, tile[1:], output_size):
            # If a row is whole, the zeros after it are also those before the next.
            shared = min(axis.before, axis.after, axis.halo) if axis.stride == 1 and same(count, n) else 0
            extents.append(count + axis.halo - shared)
        pitches = [prod(extents[at:]) for at in range(len(tile))]
        positions = 1 + sum((count - 1) * pitch for count, pitch in zip(tile, pitches))
        size = positions + sum(axis.halo * pitch for axis, pitch in zip(axes, pitches[1:])) + lanes
        odd_vectors = ceil_div(size, lanes) | 1  # so that planes start in different cache sets
        return Layout(axes, tile, tuple(pitches[:-1]), positions, odd_vectors * lanes)

    @property
    def phases(self) -> Shape:
        return tuple(axis.phases for axis in self.axes)

    @property
    def plane_size(self) -> Any:
        return self.phase_size * prod(self.phases)

    def number(self, position: Sequence[Int]) -> Value:
        return sum((i * pitch for i, pitch in zip(position, self.pitches)), ir.value_of(position[-1]))

    def tap_offset(self, tap: At) -> Value:
        """Where a tap reads in a plane, relative to its result's number."""
        places = [axis.place_of(k) for axis, k in zip(self.axes, tap)]
        phase = ir.value_of(0)
        for axis, (own, _) in zip(self.axes, places):
            phase = phase * axis.phases + own
        return self.number((0, *(shift for _, shift in places))) + ir.value_of(phase * self.phase_size)


class _Row(NamedTuple):
    """Inputs along the last axis that are consecutive in a phase, and not padding."""

    image: Value
    outer: At
    first_column: Value
    length: Value
    place: Value


class Stage:
    """The planes of some channels, for the tile that starts at `origin`. `x` is [images, channels, ...]."""

    def __init__(self, x: Source, layout: Layout, origin: At, planes: Int, slack: int) -> None:
        """Up to `slack` elements after the planes may be read."""
        self.x = x
        self.layout = layout
        self.origin = origin
        self.planes = planes
        self.array = ir.private(ir.f32, tuning.CONV_CPU_STAGE_ELEMENTS)
        self.plane_size = layout.plane_size
        lanes = ir.capabilities().vector_lanes
        for at in ir.loop(0, planes * self.plane_size + slack, lanes):  # loads leave the padding as it is
            self.array.store(at, ir.splat(0.0, lanes))

    def load(self, first: Value, count: Value) -> None:
        """Fill the planes from these channels, and prefetch as many after them."""
        stride = self.layout.axes[-1].stride
        lanes = ir.capabilities().vector_lanes

        def copy(row: _Row, width: int) -> None:
            for channel in ir.loop(count, runs=True):
                for at in ir.loop(0, row.length, width, runs=True):
                    at = last_vector(at, row.length, width)
                    columns = ir.ramp(at, width) * stride + row.first_column
                    self.x.prefetch((row.image, first + channel + count, *row.outer, ir.lane(columns, 0)))
                    value = ir.splat(self.x[(row.image, first + channel, *row.outer, columns)], width)
                    self.array.store(channel * self.plane_size + row.place + at, value)

        widths = sorted({lanes, min(lanes, 8), 4, 1})
        for row in self._rows():
            for width, limit in zip(widths, (*widths[1:], 1 << 30)):
                with ir.when((row.length >= width) & (row.length < limit)):
                    copy(row, width)

    def load_transposed(self, first: Value, count: Value) -> None:
        """As `load`, if the channels are last in memory. Channels that are not wanted go to a plane after the last."""
        lanes = ir.capabilities().vector_lanes
        for row in self._rows():
            for at, block in nested_loops([(0, row.length, lanes), (0, count, lanes)]):
                start = ir.assume(ir.minimum(first + block, self.x.shape[1] - lanes), 0)
                pixels = []
                for lane in range(lanes):
                    column = ir.minimum(at + lane, row.length - 1) * self.layout.axes[-1].stride + row.first_column
                    self.x.prefetch((row.image, start + LINE_BYTES // self.x.dtype.itemsize, *row.outer, column))
                    pixel = self.x[(row.image, ir.ramp(start, lanes), *row.outer, column)]
                    pixels.append(ir.splat(ir.cast(pixel, ir.f32), lanes))
                inside = ir.ramp(at, lanes) < row.length  # the zeros past the end fall on padding or on later rows
                for lane, vector in enumerate(transpose(pixels)):
                    plane = start + lane - first
                    plane = ir.where((plane >= 0) & (plane < count), plane, self.planes)
                    self.array.store(plane * self.plane_size + row.place + at, ir.where(inside, vector, 0.0))

    def _rows(self) -> Iterator[_Row]:
        """Loop over the rows in the order of their places."""
        layout = self.layout
        for phase in ir.loop(prod(layout.phases)):
            starts = []
            ranges = []
            along = zip(layout.axes, views.unravel(phase, layout.phases), self.origin[1:], layout.tile[1:])
            for (axis, own_phase, first, count), extent in zip(along, self.x.shape[2:]):
                start = first * axis.stride + axis.first_input(own_phase)
                low, high = ((ir.maximum(end - start, 0) + axis.stride - 1) // axis.stride for end in (0, extent))
                starts.append(start)
                ranges.append((low, ir.minimum(high, count + axis.halo)))
            *outer_ranges, (low, high) = ranges
            images = ir.minimum(layout.tile[0], self.x.shape[0] - self.origin[0])
            for image, *outer in nested_loops([(0, images), *outer_ranges]):
                *at, column = (ir.assume(a + i * b.stride, 0) for a, i, b in zip(starts, (*outer, low), layout.axes))
                place = phase * layout.phase_size + layout.number((image, *outer, low))
                yield _Row(self.origin[0] + image, tuple(at), column, high - low, place)


def nested_loops(ranges: Sequence[tuple[Int, ...]]) -> Iterator[At]:
    """A loop for each (start, stop) or (start, stop, step), the first outermost."""
    for first in ir.loop(*ranges[0]):
        for rest in nested_loops(ranges[1:]) if ranges[1:] else [()]:
            yield (first, *rest)
