"""Where a kernel's operands come from. Fusion is composition: a source may compute its elements from other sources.

While a launch is planned, sizes are numbers and buffers are `Ref`s. Binding a source gives a copy for the kernel's
key, whose sizes may be run-time values. Indexing that copy emits the code that yields an element.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, TypeAlias

from opwright import ir
from opwright.errors import KernelError
from opwright.ir import DType, Int, Operand, Value
from opwright.kernels import tuning
from opwright.kernels.core import views
from opwright.kernels.core.binding import Bindable, bind, bind_operands
from opwright.kernels.core.formula import Formula, Strip, addressing
from opwright.kernels.core.launch import INDEX_LIMIT, Arguments, Ref, Scratch
from opwright.kernels.core.views import Shape
from opwright.quant.packing import PackedRow, Packing
from opwright.sizes import gcd, typical

#: A position: one integer for each axis. Any of them may be a vector.
At: TypeAlias = tuple[Value, ...]
LINE_BYTES = 64
#: A GPU thread's widest load or store.
VECTOR_BYTES = 16


@dataclass(eq=False)
class Source(Bindable, ABC):
    """An operand, as a formula sees it: `x[i, j]` is an element. Positions must lie inside `x.shape`."""

    dtype: DType
    shape: tuple[Any, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, at: Int | Sequence[Int]) -> Value:
        return self._element(self._position(at))

    def consecutive(self, at: Sequence[Int]) -> Value:
        """`self[at]`, with a run-time fast path: one wide load if the last index rises by one from lane to lane."""
        *outer, last = self._position(at)
        if last.lanes < 4 or last.op in ("ramp", "splat"):
            return self[at]
        if not ir.capabilities().is_cpu and not self._loads_wide(outer):
            return self[at]
        first = ir.lane(last, 0)
        alignment = 1 if ir.capabilities().is_cpu else last.lanes
        regular = ir.all_lanes(last == ir.ramp(first, last.lanes)) & (first % alignment == 0)
        if ir.capabilities().is_cpu and all(each.lanes == 1 for each in outer):
            self.prefetch((*outer, first + tuning.CPU_PREFETCH_BYTES // self.dtype.itemsize))
        return ir.choose(
            regular, lambda: self[(*outer, ir.ramp(ir.assume(first, 0, None, alignment), last.lanes))], lambda: self[at]
        )

    def nearby(self, at: Sequence[Int]) -> Value:
        """`self[at]`, with a run-time fast path: a load and a permute if the last indices lie within one vector."""
        *outer, last = self._position(at)
        lanes = ir.capabilities().vector_lanes
        if lanes < 8 or last.lanes != lanes or last.op in ("ramp", "splat") or any(x.lanes > 1 for x in outer):
            return self[at]
        first = ir.minimum(ir.lane(last, 0), self.shape[-1] - lanes)
        regular = ir.all_lanes(ir.bits_of(last - first) < lanes) & (first >= 0)

        def window() -> Value:
            run = ir.splat(self[(*outer, ir.ramp(ir.assume(first, 0), lanes))], lanes)
            return ir.permute(run, last - first)

        return ir.choose(regular, window, lambda: ir.splat(self[at], lanes))

    def prefetch(self, at: Sequence[Int]) -> None:
        """Hint that one element will be read soon."""
        return

    def _loads_wide(self, outer: Sequence[Value]) -> bool:
        """Whether an aligned run of this row may be one access on a GPU."""
        return all(each.lanes == 1 for each in outer)

    def _position(self, at: Int | Sequence[Int]) -> At:
        position = tuple(map(ir.value_of, at)) if isinstance(at, Sequence) else (ir.value_of(at),)
        if len(position) != len(self.shape):
            raise KernelError(f"{len(position)} indices were given for an operand of {len(self.shape)} axes")
        return position

    @abstractmethod
    def _element(self, at: At) -> Value: ...

    def _children(self) -> Sequence[Source]:
        return ()

    def _viewed(self, shape: Shape, strides: Shape, offset: int) -> Source:
        found = views.axis_steps(shape, strides, offset, self.shape) if self.shape else ((), [(0, 0)] * len(shape))
        if found is None:
            return Reshaped(self.dtype, shape, self, strides, offset)
        return Strided(self.dtype, shape, self, found[0], *zip(*found[1]))


@dataclass(eq=False)
class Stored(Source):
    """Elements in memory. A kernel's output is one too, and is assigned to: `out[at] = value`."""

    buffer: Any
    strides: tuple[Any, ...]
    writable: bool = False
    index: DType = ir.i32
    streamed: bool = False
    #: It is streamed, and too large to stay in the caches.
    uncached: bool = False

    @property
    def nbytes(self) -> int:
        """The bytes of its distinct elements. Only for a source that is not yet bound."""
        count: int = prod(extent for extent, stride in zip(self.shape, self.strides) if stride)
        return count * self.dtype.itemsize

    def _offset(self, at: At) -> Value:
        terms = [ir.cast(i, self.index) * stride for i, stride in zip(at, self.strides)]
        # Terms from outer loops are added first, so that their partial sum is hoisted out of the inner ones.
        return sum(sorted(terms, key=lambda term: term.depth), ir.cast(0, self.index))

    def _element(self, at: At) -> Value:
        return self.buffer[self._offset(at)]  # type: ignore[no-any-return]

    def _loads_wide(self, outer: Sequence[Value]) -> bool:
        if not super()._loads_wide(outer):
            return False
        start = self._offset((*outer, ir.value_of(0)))
        return gcd(self.buffer.align, start.multiple * self.dtype.itemsize) > self.dtype.itemsize

    def prefetch(self, at: Sequence[Int]) -> None:
        self.buffer.prefetch(self._offset(self._position(at)))

    def claim(self, at: Sequence[Int]) -> None:
        """On a CPU, hint that one element will be written soon."""
        self.buffer.claim(self._offset(self._position(at)))

    def __setitem__(self, at: Int | Sequence[Int], value: Operand) -> None:
        offset = self._offset(self._position(at))
        if self.uncached and offset.op == "ramp" and _is_aligned_run(offset):
            self.buffer.stream(offset.args[0], ir.splat(ir.cast(value, self.dtype), offset.lanes))
            return
        if self.streamed and offset.op == "ramp":
            self.buffer.prefetch(ir.lane(offset, 0) + tuning.CPU_PREFETCH_BYTES // self.dtype.itemsize)
        self.buffer[offset] = value

    def store_max(self, at: Sequence[Int], value: Int) -> None:
        self.buffer.store_max(self._offset(self._position(at)), value)

    def store_add(self, at: Sequence[Int], value: Int) -> None:
        self.buffer.store_add(self._offset(self._position(at)), value)

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        array = arguments.buffer(self.buffer, self.dtype, self.nbytes, self.writable)
        strides = tuple(map(arguments.size, self.strides))
        streamed = self.writable and arguments.streams
        fields = {"buffer": array, "strides": strides, "index": arguments.index, "streamed": streamed}
        return fields | {"uncached": streamed and typical(self.nbytes) >= tuning.CPU_UNCACHED_BYTES}

    def _viewed(self, shape: Shape, strides: Shape, offset: int) -> Source:
        found = views.compose(shape, strides, offset, self.shape, self.strides)
        if found is None:
            return super()._viewed(shape, strides, offset)
        moved = self.buffer._replace(offset=self.buffer.offset + found[1] * self.dtype.itemsize)
        return replace(self, shape=shape, strides=found[0], buffer=moved)


def _is_aligned_run(ramp: Value) -> bool:
    return bool(ramp.attr == tuple(range(ramp.lanes)) and ramp.args[0].multiple % ramp.lanes == 0)


@dataclass(eq=False)
class Quantized(Source):
    """Quantised weights, dequantised to float32 when indexed. A kernel that packs them writes through `row`."""

    buffer: Any
    packing: Packing
    writable: bool = False
    index: DType = ir.i32

    def row(self, number: Int) -> PackedRow:
        """A row, counted over all the leading axes."""
        return PackedRow(self.packing, self.buffer, ir.assume(ir.cast(number, self.index), 0))

    def number(self, at: Sequence[Int]) -> Value:
        """The flat number of the row at a position on the leading axes."""
        number = ir.cast(at[0] if at else 0, self.index)
        for position, extent in zip(at[1:], self.shape[1:]):
            number = number * extent + position
        return number

    def unit(self, at: Sequence[Int], unit: Value) -> list[Value]:
        """The raw words of one unit of the row at a position on the leading axes."""
        return self.row(self.number(at)).load(unit)

    @property
    def nbytes(self) -> int:
        """Only for a source that is not yet bound."""
        return self.packing.nbytes(prod(self.shape[:-1]))

    def _element(self, at: At) -> Value:
        return self.row(self.number(at[:-1])).element(at[-1])

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        return {"buffer": arguments.buffer(self.buffer, ir.u8, self.nbytes, self.writable), "index": arguments.index}


@dataclass(eq=False)
class Number(Source):
    """One number everywhere. It is an argument of the kernel, so a new value compiles nothing."""

    value: Any

    def _element(self, at: At) -> Value:
        return ir.cast(self.value, self.dtype)

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        return {"value": arguments.number(self.value, self.dtype if self.dtype.itemsize >= 4 else ir.i32)}

    def _viewed(self, shape: Shape, strides: Shape, offset: int) -> Source:
        return replace(self, shape=shape)


@dataclass(eq=False)
class Result(Source):
    """In an epilogue, the value that the template has just computed for this position."""

    value: Any = field(default=None, repr=False)

    def _element(self, at: At) -> Value:
        return ir.cast(self.value, self.dtype)

    def _viewed(self, shape: Shape, strides: Shape, offset: int) -> Source:
        return self  # an epilogue only reshapes it, so it is still the value for the position


@dataclass(eq=False)
class Computed(Source, ABC):
    formula: Formula
    #: Sources, sizes (int), numbers (float) and constants.
    operands: tuple[Any, ...]

    def _children(self) -> Sequence[Source]:
        return [operand for operand in self.operands if isinstance(operand, Source)]

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        return {"operands": bind_operands(self.operands, arguments)}


class Elementwise(Computed):
    """`formula(*elements)`, of operands that all have its shape."""

    def prefetch(self, at: Sequence[Int]) -> None:
        for operand in self._children():
            operand.prefetch(at)

    def _element(self, at: At) -> Value:
        values = (operand._element(at) if isinstance(operand, Source) else operand for operand in self.operands)
        return ir.cast(self.formula.function(*values), self.dtype)

    def _viewed(self, shape: Shape, strides: Shape, offset: int) -> Source:
        operands = (view(x, shape, strides, offset) if isinstance(x, Source) else x for x in self.operands)
        return replace(self, shape=shape, operands=tuple(operands))


class Indexed(Computed):
    """`formula(at, *operands)`."""

    def _element(self, at: At) -> Value:
        return ir.cast(self.formula.function(at, *self.operands), self.dtype)

    @property
    def strip(self) -> Strip | None:
        """What a thread should compute at a time, if the formula is strip-mined and gains by it."""
        first = self.operands[0] if self.operands else None
        return first if isinstance(first, Strip) and first.length > 1 else None

    def strip_from(self, at: At) -> list[Value]:
        return self.formula.function.results(at, *self.operands)  # type: ignore[attr-defined, no-any-return]


@dataclass(eq=False)
class Rowwise(Computed):
    """`formula(row, *operands)`, which reduces over a row of the first operand. Only a row's kernel can read it."""

    reductions: int = 1
    #: What the formula returned for the current row: a value, or a function of the position.
    outcome: Value | Callable[[At], Value] | None = field(default=None, repr=False)

    def _element(self, at: At) -> Value:
        assert self.outcome is not None
        return ir.cast(self.outcome(at) if callable(self.outcome) else self.outcome, self.dtype)


@dataclass(eq=False)
class Strided(Source):
    """A view of a computed source, each of whose axes steps along one of the source's."""

    source: Source
    first: tuple[Any, ...]
    axes: tuple[int, ...] = ()
    steps: tuple[Any, ...] = ()

    def _children(self) -> Sequence[Source]:
        return (self.source,)

    def _element(self, at: At) -> Value:
        inner = [ir.value_of(start) for start in self.first]
        for position, axis, step in zip(at, self.axes, self.steps) if inner else ():
            inner[axis] += position * step
        return self.source._element(tuple(ir.assume(position, 0) for position in inner))

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        first, steps = (tuple(map(arguments.size, sizes)) for sizes in (self.first, self.steps))
        return {"source": bind(self.source, arguments), "first": first, "steps": steps}


@dataclass(eq=False)
class Reshaped(Source):
    """Any other view of a source, which costs a division for each axis."""

    source: Source
    strides: tuple[Any, ...]
    offset: Any
    index: DType = ir.i32

    def _children(self) -> Sequence[Source]:
        return (self.source,)

    def _element(self, at: At) -> Value:
        flat = sum(
            (ir.cast(i, self.index) * step for i, step in zip(at, self.strides)), ir.cast(self.offset, self.index)
        )
        return self.source._element(views.unravel(ir.assume(flat, 0), self.source.shape))

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        strides = tuple(map(arguments.size, self.strides))
        offset = arguments.size(self.offset)
        return {"source": bind(self.source, arguments), "strides": strides, "offset": offset, "index": arguments.index}


@dataclass(eq=False)
class Epilogue:
    """The elementwise work that is fused after a matmul or a reduction, and the store that ends it."""

    #: Stands for the value that the template has computed.
    result: Result
    #: What is stored: a formula over `result`, or `result` itself.
    source: Source
    target: Stored

    @staticmethod
    def into(target: Stored) -> Epilogue:
        """A plain store."""
        result = Result(target.dtype, target.shape)
        return Epilogue(result, result, target)

    @staticmethod
    def after(part: Source, source: Source, target: Stored) -> Epilogue:
        """What is left of a source once one of its `elementwise_parts` is computed."""
        result = Result(part.dtype, part.shape)
        return Epilogue(result, substituted(source, {part: result}), target)

    def finish(self, at: Sequence[Int], value: Value) -> Value:
        """Apply the fused formula, without storing."""
        self.result.value = value
        return self.source[at]

    def put(self, at: Sequence[Int], value: Value) -> None:
        self.target[at] = self.finish(at, value)

    def bind(self, arguments: Arguments) -> Epilogue:
        return Epilogue(bind(self.result, arguments), bind(self.source, arguments), bind(self.target, arguments))


@addressing
def copy(value: Value) -> Value:
    """The formula of a copy or a plain cast, which the result's dtype decides."""
    return value


def assign(at: At, out: Stored, source: Source) -> None:
    out[at] = source[at]


COPY, ASSIGN = Formula(copy), Formula(assign)


def count_at(counts: Source, at: At) -> Value:
    """A run-time count, as an int32 from 0 up. `counts` has the first axes of the position, or none."""
    return ir.cast(ir.clamp(counts[at[: counts.ndim]], 0, 1 << 30), ir.i32)


def is_cheap(source: Source) -> bool:
    """Whether an element costs little more than a load."""
    return all(part.formula.cheap for part in parts(source) if isinstance(part, Computed))


def view(source: Source, shape: Shape, strides: Shape, offset: int = 0) -> Source:
    """A view of a source. The strides and offset count its elements in row-major order."""
    if views.same_sizes((*shape, offset, *strides), (*source.shape, 0, *views.contiguous_strides(shape))):
        return source
    return source._viewed(shape, strides, offset)


def reshape(source: Source, shape: Shape) -> Source:
    return view(source, shape, views.contiguous_strides(shape))


def parts(*sources: Any) -> Iterator[Source]:
    """These sources and all that they read."""
    for source in sources:
        if isinstance(source, Epilogue):
            yield from parts(source.source, source.target)
        elif isinstance(source, Source):
            yield source
            yield from parts(*source._children())


def layouts(source: Source) -> Iterator[tuple[Stored, Shape]]:
    """What a source reads from memory, with the stride that each of the source's axes has there.

    It is only a guess that a formula reads an operand of its own rank axis by axis.
    """
    if isinstance(source, Stored):
        yield source, source.strides
    elif isinstance(source, Strided):
        for part, inner in layouts(source.source) if source.first else ():
            yield part, tuple(inner[axis] * step for axis, step in zip(source.axes, source.steps))
    elif isinstance(source, Computed):
        for child in source._children():
            yield from layouts(child) if child.ndim == source.ndim else ()


def elementwise_parts(source: Source) -> Iterator[Source]:
    """This source, and those that it reads through elementwise formulas alone, and so at its own position."""
    yield source
    for child in source._children() if isinstance(source, Elementwise) else ():
        yield from elementwise_parts(child)


def substituted(source: Source, replacements: dict[Source, Source]) -> Source:
    """A source with some of its parts replaced. The dictionary gains the parts that are rebuilt, so each is once."""
    if source not in replacements and any(part in replacements for part in parts(source)):
        if isinstance(source, Computed):
            operands = (substituted(x, replacements) if isinstance(x, Source) else x for x in source.operands)
            replacements[source] = replace(source, operands=tuple(operands))
        elif isinstance(source, Strided | Reshaped):
            replacements[source] = replace(source, source=substituted(source.source, replacements))
    return replacements.get(source, source)


def heaviest(*sources: Any) -> Stored | None:
    """The largest of the arrays that these sources read or write."""
    return max(
        (part for part in parts(*sources) if isinstance(part, Stored)), key=lambda x: typical(x.nbytes), default=None
    )


def aligned_lanes(source: Source, axis: int, most: int = 8) -> int:
    """The longest aligned vector along an axis, up to `most`, in the largest array that an unbound source reads."""
    part, strides = max(layouts(source), key=lambda found: typical(found[0].nbytes), default=(None, ()))
    if part is None or not strides or strides[axis] == 0:
        return most
    if abs(strides[axis]) != 1:
        return 1
    others = (stride for at, stride in enumerate(strides) if at != axis % len(strides))
    size = part.dtype.itemsize
    aligned = gcd(VECTOR_BYTES, part.buffer.align, part.buffer.offset, *(stride * size for stride in others))
    return most if aligned == VECTOR_BYTES else gcd(most, max(1, aligned // size))


def offset_bound(offset: int) -> int:
    """A plain int for `Arguments`' largest offset. An open size is guarded to stay on its side of the 32-bit limit."""
    return typical(offset) if offset < INDEX_LIMIT else INDEX_LIMIT


def largest_offset(*sources: Any) -> int:
    """A bound on every offset and flat position that reading these sources computes."""
    most = 0
    for part in parts(*sources):
        most = max(most, offset_bound(prod(part.shape)))
        if isinstance(part, Stored):
            low, high = views.extremes(part.shape, part.strides)
            most = max(most, offset_bound(high - low))
        elif isinstance(part, Quantized):
            most = max(most, offset_bound(part.nbytes))
    return most


def scratch(dtype: DType, shape: Shape) -> tuple[Stored, Stored]:
    """A temporary array, as two sources: one to write it and one to read it."""
    source = Stored(dtype, shape, Ref(Scratch(prod(shape) * dtype.itemsize)), views.contiguous_strides(shape))
    return replace(source, writable=True), source
