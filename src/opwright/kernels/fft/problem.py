"""One pass of a Stockham FFT: many short transforms, each of which is loaded, done in local memory and stored.

A short transform goes by decimation in frequency, in place. Its results end up in digit-reversed order, which the store
undoes. An inverse transform is a forward one with the real and imaginary parts swapped, before and after.
"""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import DType, Int, Value
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.fft.butterflies import Complex, butterfly, radices, root
from opwright.sizes import same


class Pass(NamedTuple):
    """An item is a position on the outer axis and a column."""

    #: [outer, length, columns, 1 or 2 parts].
    x: Source
    #: [outer, columns / width, results, width, 1 or 2 parts], flattened. The results may be only the first few.
    out: Stored
    #: [length, 2]: the roots of unity, in the type that is computed in.
    roots: Source
    scale: Source
    #: The columns are (rest of the transform, what earlier passes have done, inner), and the last two make the width.
    inner: Int
    width: Int
    done: int
    length: int
    results: int
    parts: int
    inverse: bool
    is_last: bool

    @property
    def dtype(self) -> DType:
        return self.roots.dtype

    def load(self, outer: Value, position: Value, column: Value) -> Complex:
        real = ir.cast(self.x[outer, position, column, 0], self.dtype)
        imag = ir.cast(self.x[outer, position, column, 1] if self.x.shape[-1] == 2 else 0, self.dtype)
        value = Complex(imag, real) if self.inverse else Complex(real, imag)
        if self.done == 1:
            return value
        return value * root(column // self.inner % self.done * position, self.done * self.length, self.dtype)

    def offset(self, outer: Value, position: Value, column: Value) -> Value:
        """Where a result goes, in complex numbers."""
        outer, position, column = (ir.cast(each, self.out.index) for each in (outer, position, column))
        if not self.is_last:
            column += column // self.width * self.width * (self.results - 1)
        columns: Int = self.x.shape[2]
        return outer * columns * self.results + position * self.width + column

    def store(self, offset: Value, value: Complex) -> None:
        value = value.scaled(self.scale[()])
        parts = [ir.splat(each, offset.lanes) for each in (value.real, value.imag)][:: -1 if self.inverse else 1]
        lanes = offset.lanes
        if self.parts == 2 and (lanes == 1 or (offset.op == "ramp" and offset.attr == tuple(range(lanes)))):
            interleaved = ir.shuffle(parts[0], (at // 2 + at % 2 * lanes for at in range(2 * lanes)), parts[1])
            self.out[ir.ramp(2 * ir.lane(offset, 0), 2 * lanes)] = interleaved
            return
        for number in range(self.parts):
            self.out[offset * self.parts + number] = parts[number]

    def stages(self) -> Iterator[tuple[int, int]]:
        """Each stage's radix, and the distance between the values of one of its butterflies."""
        span = self.length
        for radix in radices(self.length):
            span //= radix
            yield radix, span

    def butterfly(
        self,
        radix: int,
        span: int,
        number: Value,
        get: Callable[[Value], Complex],
        put: Callable[[Value, Complex], None],
    ) -> None:
        places = [number // span * (radix * span) + number % span + at * span for at in range(radix)]
        for at, (place, value) in enumerate(zip(places, butterfly([get(place) for place in places]))):
            if at and span > 1:
                turn = number % span * (at * self.length // (radix * span))
                value *= Complex(self.roots[turn, 0], self.roots[turn, 1])
            put(place, value)

    def place_of(self, result: Int) -> Int:
        """Where the last stage leaves a result."""
        place: Int = 0
        for radix, span in self.stages():
            place += result % radix * span
            result //= radix
        return place


def bound_pass(
    planner: Planner, out: Stored, x: Source, scale: Source, done: int, inverse: bool
) -> tuple[Pass, Arguments]:
    """Also plans the table of roots."""
    _, length, columns, _ = x.shape
    *_, results, width, parts = out.shape
    target, roots = sources.scratch(scale.dtype, (length, 2))
    plan_each(planner, Formula(_fill_roots), (length,), (target, (length,)), vectors=False)
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(x, out), fixed=True)
    flat = sources.reshape(out, (prod(out.shape),))
    arguments.bound[flat.shape] = (arguments.count(flat.shape[0]),)  # so that another batch compiles nothing
    operands = bind_operands((x, flat, roots, scale, width // done, width), arguments)
    return Pass(*operands, done, length, results, parts, inverse, same(width, columns)), arguments  # type: ignore[call-arg]


def _fill_roots(at: At, out: Stored, length: tuple[int]) -> None:
    value = root(at[0], *length, out.dtype)
    out[at[0], 0], out[at[0], 1] = value.real, value.imag
