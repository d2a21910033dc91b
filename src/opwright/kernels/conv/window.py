"""The window that convolution and pooling slide over the last axes, and how a kernel reads it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from math import prod
from typing import NamedTuple, TypeAlias

from opwright import ir
from opwright.errors import require
from opwright.ir import DType, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core.sources import At, Source
from opwright.kernels.core.views import Shape, ravel

#: Takes the total so far, the tap's position in the kernel, and its element.
Step: TypeAlias = Callable[[Value, At, Value], Value]


class Window(NamedTuple):
    """Each field has a number for each spatial axis. A tap is one position in the kernel."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    #: The padding at either end.
    before: Shape
    after: Shape

    @property
    def spans(self) -> Shape:
        """The size of the dilated kernel."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation))

    def padded(self, extents: Shape) -> Shape:
        return tuple(map(sum, zip(extents, self.before, self.after)))

    def output_size(self, extents: Shape) -> Shape:
        """How many times it fits along each axis."""
        padded = self.padded(extents)
        fits = all(n >= span for n, span in zip(padded, self.spans))
        require(fits, f"the kernel spans {self.spans}, and the padded input only {padded}")
        return tuple((n - span) // s + 1 for n, span, s in zip(padded, self.spans, self.stride))


class Planes:
    """A flat, row-major tensor that is not empty, as 1-, 2- or 3-D planes over which a window slides.

    A tap in the padding loads from the neighbouring row and is then masked, so that borders keep their vector loads.
    Only a window that would leave the whole tensor takes a slower path, which clamps each offset.
    """

    def __init__(self, flat: Source, window: Window, index: DType, *extents: Int) -> None:
        self.flat = flat
        self.window = window
        self.index = index
        self.extents = extents

    def origin(self, output: At) -> list[Value]:
        """The input position of an output's first tap. It is negative in the padding."""
        return [ir.cast(i, self.index) * s - p for i, s, p in zip(output, self.window.stride, self.window.before)]

    def element(self, plane: Value, output: At, tap: At) -> Value:
        """What one tap sees, or zero."""
        position = self._position(self.origin(output), tap)
        offset = self._offset(plane, position)
        safe = ir.all_lanes((offset >= 0) & (offset < self.flat.shape[0]))
        value = ir.choose(safe, lambda: self._read(offset, True), lambda: self._read(offset, False))
        return ir.where(self._inside(position), value, 0)

    def reduce(self, plane: Value, output: At, first: Value, fill: Value, step: Step) -> Value:
        """Apply `step` to each tap in turn. One in the padding sees `fill`."""
        origin = self.origin(output)
        kernel = self.window.kernel
        end = self._offset(plane, self._position(origin, [k - 1 for k in kernel]))
        safe = ir.all_lanes((self._offset(plane, origin) >= 0) & (end < self.flat.shape[0]))
        total = ir.Variable(first, max(first.lanes, end.lanes))

        def walk(tap: At, safe: bool) -> None:
            if len(tap) < len(kernel):
                count = kernel[len(tap)]
                unrolled = (
                    safe
                    and count <= tuning.WINDOW_UNROLLED_TAPS
                    and prod(kernel[len(tap) :]) <= 4 * tuning.WINDOW_UNROLLED_TAPS
                )
                for k in map(ir.value_of, range(count)) if unrolled else ir.loop(count):
                    walk((*tap, k), safe)
                return
            position = self._position(origin, tap)
            value = ir.cast(self._read(self._offset(plane, position), safe), fill.dtype)
            total.value = step(total.value, tap, ir.where(self._inside(position), value, fill))

        if not any(self.window.before + self.window.after):
            walk((), True)
            return total.value
        with ir.when(safe):
            walk((), True)
        with ir.otherwise():
            walk((), False)
        return total.value

    def unrolled_taps(
        self, plane: Value, output: At, rows: int, load_lanes: int, fill: Value
    ) -> Iterator[tuple[int, Shape, Value]]:
        """Yield (row, tap, element) for every tap of `rows` rows of results, from `output` down.

        The last index of `output` is a scalar or a ramp of consecutive columns. Each input is loaded once, in aligned
        vectors of `load_lanes`, which must divide the input's width and the first column.
        """
        *outer, column = output
        window = self.window
        *origin, left = self.origin((*outer, ir.lane(column, 0)))
        left = ir.assume(left + window.before[-1], 0, None, load_lanes)

        def vector(position: Sequence[Value], number: int) -> Value:
            position = (*position, left + number * load_lanes)
            lasts = (*(n - 1 for n in self.extents[:-1]), self.extents[-1] - load_lanes)
            start = self._offset(plane, [ir.clamp(i, 0, last) for i, last in zip(position, lasts)])
            run = self.flat[ir.ramp(ir.assume(start, 0, None, load_lanes), load_lanes)]
            return ir.where(self._inside(position), ir.cast(run, fill.dtype), fill)

        # For each input row, as an offset from the origin: the result rows that read it, and with which row of taps.
        uses: dict[Shape, list[tuple[int, Shape]]] = {}
        for row, *tap in product(range(rows), *map(range, window.kernel[:-1])):
            line = [k * d for k, d in zip(tap, window.dilation)]
            uses.setdefault((*line[:-1], *(i + row * window.stride[-2] for i in line[-1:])), []).append((row, (*tap,)))
        for steps in sorted(uses):
            read = cache(partial(vector, [i + step for i, step in zip(origin, steps)]))
            for k in range(window.kernel[-1]):
                first = k * window.dilation[-1] - window.before[-1]
                columns = (first + lane * window.stride[-1] for lane in range(column.lanes))
                element = ir.pack([ir.lane(read(i // load_lanes), i % load_lanes) for i in columns])
                yield from ((row, (*tap, k), element) for row, tap in uses[steps])

    def _position(self, origin: Sequence[Value], tap: Sequence[Int]) -> list[Value]:
        return [c + ir.cast(k, self.index) * d for c, k, d in zip(origin, tap, self.window.dilation)]

    def _offset(self, plane: Value, position: Sequence[Value]) -> Value:
        offset: Value = ravel(position, self.extents, ir.cast(plane, self.index))
        return offset

    def _inside(self, position: Sequence[Value]) -> Value:
        inside = ir.value_of(True)
        for i, n, before, after in zip(position, self.extents, self.window.before, self.window.after):
            inside = inside & (i >= 0 if before else True) & (i < n if after else True)
        return inside

    def _read(self, offset: Value, safe: bool) -> Value:
        return self.flat[offset if safe else ir.clamp(offset, 0, self.flat.shape[0] - 1)]
