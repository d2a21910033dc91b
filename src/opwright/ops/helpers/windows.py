"""The window that convolution and pooling slide over the last axes: its argument rules, and how a formula reads it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Int, Value
from opwright.kernels.core.launch import INDEX_LIMIT
from opwright.kernels.core.sources import At, Source
from opwright.kernels.core.views import Shape
from opwright.ops.definition import Array
from opwright.ops.helpers.rules import choice, integers, require
from opwright.tensors.tensor import Tensor

#: One number for every axis, or one for each.
PerAxis: TypeAlias = int | Sequence[int]
#: Takes the total so far, the tap's position in the kernel, and its element.
Step: TypeAlias = Callable[[Value, At, Value], Value]
_UNROLLED = 8


class Window(NamedTuple):
    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape

    @property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation))

    def padded(self, extents: Shape) -> Shape:
        return tuple(map(sum, zip(extents, self.before, self.after)))

    def places(self, extents: Shape) -> Shape:
        """How many times it fits along each axis."""
        padded = self.padded(extents)
        fits = all(n >= span for n, span in zip(padded, self.spans))
        require(fits, f"the kernel spans {self.spans}, and the padded input only {padded}")
        return tuple((n - span) // s + 1 for n, span, s in zip(padded, self.spans, self.stride))


def per_axis(name: str, value: Any, rank: int, least: int) -> Shape:
    numbers = integers(name, value)
    require(len(numbers) in (1, rank), f"{name} is {value}, and must be one number or {rank}")
    require(all(least <= n < 1 << 28 for n in numbers), f"{name} is {value}, and must be from {least} to below 2^28")
    return (numbers * rank)[:rank]


def window_of(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    sizes = [per_axis(*pair, rank, 1) for pair in (("kernel size", kernel), ("stride", stride), ("dilation", dilation))]
    window = Window(sizes[0], sizes[1], sizes[2], (0,) * rank, (0,) * rank)
    if not isinstance(padding, str):
        both = per_axis("padding", padding, rank, 0)
        return window._replace(before=both, after=both)
    choice("padding", padding, ("same", "valid"))
    if padding == "valid":
        return window
    require(set(window.stride) == {1}, f"padding 'same' needs a stride of 1, not {stride}")
    spans = window.spans
    return window._replace(before=tuple((n - 1) // 2 for n in spans), after=tuple(n // 2 for n in spans))


def flattened(x: Tensor, window: Window) -> tuple[Any, ...]:
    """The operands from which a formula makes `Planes`."""
    extents = x.shape[-len(window.kernel) :]
    reach = prod(x.shape[: -len(extents)]) * prod(n + s for n, s in zip(window.padded(extents), window.stride))
    if not x._layout.contiguous:  # a plain copy would be fused in, and each tap would then pay for its strides
        x = primitives.elementwise(lambda value: value, x, dtype=x.dtype)
    return x.reshape(-1), window, ir.i32 if reach < INDEX_LIMIT else ir.i64, *extents


class Planes:
    """A row-major tensor that is not empty, as planes over which a window slides.

    A tap in the padding reads a neighbouring row and is masked, so that borders take wide loads too.
    """

    def __init__(self, flat: Source, window: Window, index: DType, *extents: Int) -> None:
        self.flat = flat
        self.window = window
        self.index = index
        self.extents = extents

    def corner(self, place: At) -> list[Value]:
        return [ir.cast(i, self.index) * s - p for i, s, p in zip(place, self.window.stride, self.window.before)]

    def element(self, plane: Value, place: At, tap: At) -> Value:
        """What one tap sees, or zero."""
        position = self._position(self.corner(place), tap)
        offset = self._offset(plane, position)
        safe = ir.all_lanes((offset >= 0) & (offset < self.flat.shape[0]))
        value = ir.choose(safe, lambda: self._read(offset, True), lambda: self._read(offset, False))
        return ir.where(self._inside(position), value, 0)

    def reduce(self, plane: Value, place: At, first: Value, fill: Value, step: Step) -> Value:
        """Apply `step` to each tap in turn. One in the padding sees `fill`."""
        corner = self.corner(place)
        kernel = self.window.kernel
        end = self._offset(plane, self._position(corner, [k - 1 for k in kernel]))
        safe = ir.all_lanes((self._offset(plane, corner) >= 0) & (end < self.flat.shape[0]))
        total = ir.Variable(first, max(first.lanes, end.lanes))

        def walk(tap: At, safe: bool) -> None:
            if len(tap) < len(kernel):
                count = kernel[len(tap)]
                unrolled = safe and count <= _UNROLLED and prod(kernel[len(tap) :]) <= 4 * _UNROLLED
                for k in map(ir.value_of, range(count)) if unrolled else ir.loop(count):
                    walk((*tap, k), safe)
                return
            position = self._position(corner, tap)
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

    def sweep(self, plane: Value, place: At, rows: int, grain: int, fill: Value) -> Iterator[tuple[int, Shape, Value]]:
        """Each row, tap and element, for `rows` rows of results from `place` on, whose last index is a plain ramp.

        Every input is read once, in aligned vectors. `grain` divides the width and the first column.
        """
        *outer, column = place
        window = self.window
        *corner, left = self.corner((*outer, ir.lane(column, 0)))
        left = ir.assume(left + window.before[-1], 0, None, grain)

        def vector(position: Sequence[Value], number: int) -> Value:
            position = (*position, left + number * grain)
            lasts = (*(n - 1 for n in self.extents[:-1]), self.extents[-1] - grain)
            start = self._offset(plane, [ir.clamp(i, 0, last) for i, last in zip(position, lasts)])
            run = self.flat[ir.ramp(ir.assume(start, 0, None, grain), grain)]
            return ir.where(self._inside(position), ir.cast(run, fill.dtype), fill)

        uses: dict[Shape, list[tuple[int, Shape]]] = {}
        for row, *tap in product(range(rows), *map(range, window.kernel[:-1])):
            line = [k * d for k, d in zip(tap, window.dilation)]
            uses.setdefault((*line[:-1], *(i + row * window.stride[-2] for i in line[-1:])), []).append((row, (*tap,)))
        for steps in sorted(uses):
            read = cache(partial(vector, [i + step for i, step in zip(corner, steps)]))
            for k in range(window.kernel[-1]):
                first = k * window.dilation[-1] - window.before[-1]
                columns = (first + lane * window.stride[-1] for lane in range(column.lanes))
                element = ir.pack([ir.lane(read(i // grain), i % grain) for i in columns])
                yield from ((row, (*tap, k), element) for row, tap in uses[steps])

    def _position(self, corner: Sequence[Value], tap: Sequence[Int]) -> list[Value]:
        return [c + ir.cast(k, self.index) * d for c, k, d in zip(corner, tap, self.window.dilation)]

    def _offset(self, plane: Value, position: Sequence[Value]) -> Value:
        offset = ir.cast(plane, self.index)
        for i, n in zip(position, self.extents):
            offset = offset * n + i
        return offset

    def _inside(self, position: Sequence[Value]) -> Value:
        inside = ir.value_of(True)
        for i, n, before, after in zip(position, self.extents, self.window.before, self.window.after):
            inside = inside & (i >= 0 if before else True) & (i < n if after else True)
        return inside

    def _read(self, offset: Value, safe: bool) -> Value:
        return self.flat[offset if safe else ir.clamp(offset, 0, self.flat.shape[0] - 1)]


def slid(x: Array, kernel: Sequence[int], stride: Any, pads: Any, dilation: Any, fill: float = 0) -> Array:
    """For references: every window over the last axes, as [..., places..., kernel...]. `pads` are pairs."""
    rank = len(kernel)
    stride, dilation = (np.broadcast_to(each, rank) for each in (stride, dilation))
    padded = np.pad(x, [(0, 0)] * (x.ndim - rank) + list(pads), constant_values=fill)
    spans, axes = tuple(dilation * (np.array(kernel) - 1) + 1), tuple(range(-rank, 0))
    every: Any = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)
    return every[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]  # type: ignore[no-any-return]


def both_sides(padding: Any, rank: int) -> list[tuple[int, int]]:
    return [(each, each) for each in np.broadcast_to(padding, rank)]
