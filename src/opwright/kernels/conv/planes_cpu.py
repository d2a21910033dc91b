"""A channels-last image as planes of bf16, from which AMX loads the tiles of any tap without im2col.

Pixels are numbered along a flat *grid* that includes the padding, so a tap is a fixed distance along it. A few
positions of the grid are then no output, and their results are dropped. With strides, each *phase* of the image (its
pixels at one remainder) has a grid of its own. A matrix is an image with no spatial axes.

The layout is [phase][step of 32 channels][plane][position][16 words].
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.ir.amx import SIDE, K
from opwright.kernels.conv.window import Window
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import At, Stored
from opwright.kernels.core.views import Shape
from opwright.kernels.matmul.bf16_planes_cpu import EXACT, padded_rows
from opwright.sizes import least

SPLIT = EXACT[ir.f32]


class Grid(NamedTuple):
    """Each tuple has a number for each spatial axis. Once it is bound, the sizes are values of the kernel."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    before: tuple[Any, ...]
    outputs: tuple[Any, ...]
    extents: tuple[Any, ...]
    #: The positions up to the last output, and those that are stored.
    rows: Any
    positions: Any

    @staticmethod
    def of(shape: Shape, window: Window) -> "Grid":
        """For an image of this shape."""
        outputs = window.output_size(shape[1:-1])
        halos = [(span - 1) // stride for span, stride in zip(window.spans, window.stride)]
        # The zeros after one row are also those before the next.
        shared = [least(least(*ends), halo) for *ends, halo in zip(window.before, window.after, halos)]
        extents = [
            n + halo - (zeros if s == 1 else 0) for n, halo, zeros, s in zip(outputs, halos, shared, window.stride)
        ]
        rows = views.ravel([n - 1 for n in outputs], extents, shape[0] - 1) + 1
        positions = ceil_div(padded_rows(rows) + views.ravel(halos, extents), SIDE) * SIDE
        return Grid(*window[:4], outputs, tuple(extents), rows, positions)

    def bind(self, arguments: Arguments) -> "Grid":
        return self._replace(
            before=tuple(arguments.number(n, arguments.index) for n in self.before),
            outputs=tuple(map(arguments.count, self.outputs)),
            extents=tuple(map(arguments.count, self.extents)),
            rows=arguments.count(self.rows),
            positions=arguments.count(self.positions, SIDE),
        )

    @property
    def phases(self) -> Shape:
        return tuple(min(s, (k - 1) * d + 1) for k, s, d in zip(self.kernel, self.stride, self.dilation))

    def place(self, position: Value) -> At:
        """The image's number, and the coordinates."""
        return views.unravel(ir.assume(position, 0), (self.positions, *self.extents))

    def output_row(self, position: Value) -> Value:
        """The row of the result for a position, or -1."""
        image, *at = self.place(position)
        is_output = position < self.rows
        for i, n in zip(at, self.outputs):
            is_output &= i < n
        return ir.where(is_output, views.ravel(at, self.outputs, image), -1)

    def offsets(self, tap: Value) -> list[Value]:
        """How far a tap lies from the first along each axis."""
        return [i * d for i, d in zip(views.unravel(tap, self.kernel), self.dilation)]

    def tap_start(self, tap: Value, steps: Int) -> Value:
        """In words, where position 0 finds this tap's first step. A pixel has so many steps."""
        offsets = self.offsets(tap)
        phase = views.ravel([i % s for i, s in zip(offsets, self.stride)], self.phases)
        shift = views.ravel([i // s for i, s in zip(offsets, self.stride)], self.extents)
        return (ir.value_of(phase * steps * SPLIT.planes) * self.positions + shift) * SIDE  # type: ignore[no-any-return]

    def pixel(self, image: Stored, position: Value, offsets: Sequence[Value]) -> tuple[At, Value]:
        """The pixel at these offsets from a position, clamped to the image, and whether it lies inside."""
        number, *at = self.place(position)
        wanted = [number, *(i * s + d - p for i, s, d, p in zip(at, self.stride, offsets, self.before))]
        return views.clamped(wanted, image.shape)


def plan(planner: Planner, image: Stored, grid: Grid, runs: int) -> Stored:
    """`image` is [batch, ..., channels], and its channels are a contiguous multiple of 16."""
    steps = prod(grid.phases) * ceil_div(image.shape[-1], K)
    target, planes = sources.scratch(ir.u32, (steps * SPLIT.planes * grid.positions * SIDE,))
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(image, target), divisibility=K)
    spec = (bind(image, arguments), bind(target, arguments).buffer, grid.bind(arguments))
    planner.launch("pack rows", _kernel, spec, arguments, grid.positions // SIDE * runs)
    return planes


def _kernel(image: Stored, planes: Array, grid: Grid) -> None:
    """A task splits 16 positions."""
    index = grid.positions.dtype
    channels = image.shape[-1]
    steps = (channels + K - 1) // K
    first = flat_id(ir.cast(ir.group_id(), index) * SIDE, index)
    starts = ir.private(index, SIDE)
    is_inside = ir.private(ir.boolean, SIDE)
    for phase in ir.loop(prod(grid.phases)):
        for row in ir.loop(SIDE):
            at, is_inside[row] = grid.pixel(image, first + row, views.unravel(phase, grid.phases))
            starts[row] = sum(i * stride for i, stride in zip(at, image.strides))
        for step in ir.loop(steps):
            has_second = step * K + SIDE < channels
            for row in ir.loop(SIDE):
                start = starts[row] + step * K
                for line in (0, SIDE):
                    image.buffer.prefetch(start + 2 * K + line)
                low = ir.where(is_inside[row], image.buffer.load(start, SIDE), 0.0)
                high = image.buffer.load(start + ir.where(has_second, SIDE, 0), SIDE)
                high = ir.where(is_inside[row] & has_second, high, 0.0)
                for plane, words in enumerate(SPLIT.words(low, high)):
                    number = (phase * steps + step) * SPLIT.planes + plane
                    planes.prefetch(((number + 2 * SPLIT.planes) * grid.positions + first + row) * SIDE)
                    planes.store((number * grid.positions + first + row) * SIDE, words)
