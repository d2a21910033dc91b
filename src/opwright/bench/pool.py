"""Inputs that cost nothing to make: views of one long array of noise for each dtype, which is uploaded once."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opwright.backends.device import Device, Memory
from opwright.bench.workloads import Array, Extents, noise
from opwright.ir.types import DTYPES
from opwright.tensors.layout import Layout
from opwright.tensors.storage import Storage
from opwright.tensors.tensor import Tensor

#: Each input starts on a multiple of this many elements, so it is as aligned as an allocation of its own.
_ALIGNMENT = 512


@dataclass(frozen=True)
class Operand:
    """An input's dtype and layout."""

    dtype: str
    shape: Extents
    #: The axes as they lie in memory, slowest first. Empty is row-major.
    order: Extents = ()
    #: The elements that a slice skips before and after each run of the fastest axis.
    margins: tuple[int, int] = (0, 0)
    #: If it is not 0, the elements are indices below it.
    bound: int = 0

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def strides(self) -> Extents:
        strides = [0] * len(self.shape)
        step = 1
        for number, axis in enumerate(reversed(self.order or range(len(self.shape)))):
            strides[axis] = step
            step *= self.shape[axis] + (sum(self.margins) if number == 0 else 0)
        return tuple(strides)

    @property
    def room(self) -> int:
        """The elements that it takes in a pool."""
        last = self.margins[0] + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides))
        return (last // _ALIGNMENT + 1) * _ALIGNMENT

    def view_of(self, flat: Tensor, start: int) -> Tensor:
        return flat._view((self.shape, self.strides, start + self.margins[0]))

    def unfilled(self, device: Device) -> Tensor:
        """A tensor with this layout and no memory, which serves for planning."""
        layout = Layout.of(DTYPES[self.dtype], (self.room,), device)
        return self.view_of(Tensor(Storage(Memory(layout.span()[1], 0)), layout), 0)


class Pool:
    """The arrays of noise, on the host and wherever a contender has asked for them."""

    def __init__(self, demands: Iterable[Sequence[Operand]]) -> None:
        """It has room for the operands of any one demand side by side."""
        lengths: dict[str, int] = {}
        for operands in demands:
            for dtype in {each.dtype for each in operands if not each.bound}:
                needed = sum(each.room for each in operands if each.dtype == dtype)
                lengths[dtype] = max(lengths.get(dtype, 0), needed)
        rng = np.random.default_rng(0)
        self.arrays = {dtype: noise(rng, (length,), dtype) for dtype, length in sorted(lengths.items())}
        self._copies: dict[tuple[Hashable, str], Any] = {}

    def copy(self, place: Hashable, dtype: str, upload: Callable[[Array], Any]) -> Any:
        if (place, dtype) not in self._copies:
            self._copies[place, dtype] = upload(self.arrays[dtype])
        return self._copies[place, dtype]

    def sets(self, operands: Sequence[Operand], count: int) -> list[tuple[Any, ...]]:
        """Sets of inputs that share no memory."""
        rng = np.random.default_rng(0)
        ends = dict.fromkeys(self.arrays, 0)

        def next_input(operand: Operand) -> Any:
            if operand.bound:
                return rng.integers(operand.bound, size=operand.shape).astype(operand.dtype)
            ends[operand.dtype] += operand.room
            return Pooled(self, operand, ends[operand.dtype] - operand.room)

        return [tuple(map(next_input, operands)) for _ in range(count)]


class Pooled(NamedTuple):
    """An input in a pool."""

    pool: Pool
    operand: Operand
    start: int

    def on_host(self) -> Array:
        operand = self.operand
        flat = self.pool.arrays[operand.dtype][self.start + operand.margins[0] :]
        strides = [stride * flat.itemsize for stride in operand.strides]
        return np.lib.stride_tricks.as_strided(flat, operand.shape, strides, subok=True)

    def in_opwright(self, device: Device, upload: Callable[[Array], Tensor]) -> Tensor:
        return self.operand.view_of(self.pool.copy(device, self.operand.dtype, upload), self.start)

    def in_torch(self, place: str, upload: Callable[[Array], Any]) -> Any:
        operand = self.operand
        flat = self.pool.copy(("torch", place), operand.dtype, upload)
        return flat.as_strided(operand.shape, operand.strides, self.start + operand.margins[0])


def on_host(item: Any) -> Any:
    return item.on_host() if isinstance(item, Pooled) else item
