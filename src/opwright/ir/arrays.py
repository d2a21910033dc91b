"""Arrays: a kernel's buffers, and its shared, private and constant memory."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Literal

from opwright.errors import KernelError
from opwright.ir import builder, half, ramps
from opwright.ir.arithmetic import cast, splat, value_of
from opwright.ir.nodes import Int, Operand, Value
from opwright.ir.target import Capabilities
from opwright.ir.types import DType, arithmetic_type, boolean, f32, i32, u8
from opwright.ir.vectors import lane, pack, shuffle

Space = Literal["buffer", "shared", "private", "table"]


class Array:
    """Elements of one type, indexed by a scalar or by a vector. A bool is stored as a byte.

    A buffer is the kernel's argument number `slot`, its address is a multiple of `align` bytes, and its indices
    may be negative. Other arrays have a `size` and are aligned for any vector.
    """

    __slots__ = ("align", "constant", "data", "dtype", "size", "slot", "space", "writable")

    def __init__(
        self, space: Space, dtype: DType, *, size: int = 0, slot: int = -1, align: int = 64, writable: bool = True
    ) -> None:
        self.space = space
        self.dtype = dtype
        self.size = size
        self.slot = slot
        self.align = align
        self.writable = writable
        #: No kernel of the same program writes this buffer, so it may be read before earlier ones have finished.
        self.constant = False
        self.data: Sequence[float] = ()

    def __repr__(self) -> str:
        return f"{self.space}({self.slot},{self.dtype},{self.align},{int(self.writable)},{int(self.constant)})"

    @property
    def stored(self) -> DType:
        return u8 if self.dtype is boolean else self.dtype

    def view(self, dtype: DType) -> Array:
        """The same buffer as elements of another type."""
        if self.space != "buffer":
            raise KernelError(f"only a buffer can be viewed as another type, not a {self.space} array")
        view = copy(self)
        view.dtype = dtype
        return view

    def load(self, start: Int, lanes: int = 1) -> Value:
        """`lanes` consecutive elements."""
        return self._read("load", _index(start), lanes)

    def store(self, start: Int, value: Operand) -> None:
        """Write the lanes of a value to consecutive elements."""
        value = cast(cast(value, self.dtype), self.stored)
        builder.append("store", self.stored, value.lanes, (_index(start), value), self)

    def stream(self, start: Int, value: Value) -> None:
        """As `store`, for a CPU's results that are too large for its caches: a non-temporal store."""
        value = cast(cast(value, self.dtype), self.stored)
        builder.append("stream", self.stored, value.lanes, (_index(start), value), self)

    def store_max(self, index: Int, value: Int) -> None:
        """An atomic max on one element. The order in which threads get there does not change the result."""
        self._atomic("store_max", index, value)

    def store_add(self, index: Int, value: Int) -> None:
        """As `store_max`, for a sum, which wraps."""
        self._atomic("store_add", index, value)

    def _atomic(self, op: str, index: Int, value: Int) -> None:
        args = (_index(index), cast(value, i32))
        if self.space != "buffer" or self.dtype is not i32 or any(arg.lanes > 1 for arg in args):
            raise KernelError(f"{op} takes one element of an int32 buffer")
        builder.append(op, i32, 1, args, self)

    def prefetch(self, index: Int) -> None:
        """Hint that an element will be read soon. The index may be out of bounds."""
        builder.append("prefetch", self.stored, 1, (_index(index),), self)

    def claim(self, index: Int) -> None:
        """On a CPU, hint that an element will be written soon, so that other cores give up its cache line."""
        builder.append("claim", self.stored, 1, (_index(index),), self)

    def __getitem__(self, at: Int) -> Value:
        index = _index(at)
        if index.lanes == 1:
            return self.load(index)
        if (parts := ramps.split(index)) is not None:
            base, offsets = parts
            first = min(offsets)
            span = max(offsets) - min(offsets) + 1
            if span == 1:
                return splat(self.load(base + first), index.lanes)
            if index.lanes < span <= 4 * index.lanes and builder.capabilities().is_cpu:
                return self._picked(base + first, [offset - first for offset in offsets])
            if span <= 2 * index.lanes:
                return shuffle(self.load(base + first, span), (offset - first for offset in offsets))
            if 4 * len(distinct := sorted(set(offsets))) <= index.lanes and builder.capabilities().is_cpu:
                few = [self.load(base + offset) for offset in distinct]  # a gather would read each of them many times
                return shuffle(pack(few + few[:1] * (index.lanes // 4 - len(few))), map(distinct.index, offsets))
        return self._read("gather", index, index.lanes)

    def __setitem__(self, at: Int, value: Operand) -> None:
        index = _index(at)
        value = splat(cast(value, self.dtype), index.lanes)
        if index.op == "ramp" and index.attr == tuple(range(index.lanes)):
            self.store(index.args[0], value)
        else:
            for position in range(index.lanes):
                self.store(lane(index, position), lane(value, position))

    def _picked(self, start: Value, offsets: Sequence[int]) -> Value:
        """By whole vectors, of which the last overlaps the one before. A load of any other length is cut in pieces."""
        lanes = len(offsets)
        end = max(offsets) + 1
        picked = shuffle(self.load(start, lanes), (min(offset, lanes - 1) for offset in offsets))
        for first in (min(at, end - lanes) for at in range(lanes, end, lanes)):
            taken = (lanes + offset - first if 0 <= offset - first < lanes else at for at, offset in enumerate(offsets))
            picked = shuffle(picked, taken, self.load(start + first, lanes))
        return picked

    def _read(self, op: str, index: Value, lanes: int) -> Value:
        emit = builder.append if self.writable else builder.pure
        return cast(emit(op, self.stored, lanes, (index,), self), self.dtype)


def _index(at: Int) -> Value:
    index = value_of(at)
    if index.dtype.is_float:
        raise KernelError(f"an array's index must be an integer, not {index.dtype}")
    return cast(index, arithmetic_type(index.dtype))


def shared(dtype: DType, size: int) -> Array:
    """An array in the workgroup's shared memory. It starts undefined."""
    return Array("shared", dtype, size=size)


def private(dtype: DType, size: int) -> Array:
    """An array of each thread's own. It starts undefined."""
    return Array("private", dtype, size=size)


def table(dtype: DType, numbers: Sequence[float]) -> Array:
    """A constant array of these numbers, each converted as by `cast`."""
    if not len(numbers):
        raise KernelError("a table needs at least one number")
    array = Array("table", dtype, size=len(numbers), writable=False)
    with builder.building(Capabilities(), 1):  # only to fold constants: a table may be made outside any kernel
        array.data = tuple(_as_stored(number, dtype) for number in numbers)
    return array


def _as_stored(number: float, dtype: DType) -> float:
    """Printers take a half by its bits."""
    if not dtype.is_half:
        return builder.constant(bool(number) if dtype is boolean else number, dtype).attr  # type: ignore[no-any-return]
    return half.narrow(builder.constant(number, f32), dtype).attr  # type: ignore[no-any-return]
