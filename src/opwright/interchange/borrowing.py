"""Runs compiled functions on the memory of a library that orders the work itself, so that the host never waits.

DLPack waits for the device whenever shared memory is let go. A front end can do better: it makes our queue and its
library's wait for each other around a call, and has that library allocate the results.
"""

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any

from opwright.backends.device import ALIGNMENT, Device, Memory
from opwright.compiler import primitives
from opwright.compiler.trace import Node, Trace
from opwright.errors import require
from opwright.kernels.core.views import Shape, extremes
from opwright.runtime.compiled import Compiled
from opwright.runtime.plan import Plan
from opwright.runtime.segments import Segments
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.layout import Layout
from opwright.tensors.storage import Storage
from opwright.tensors.tensor import Tensor

#: Takes a number of bytes. Gives the address of as many, aligned as a device's own, and the object that holds them.
Allocate = Callable[[int], tuple[int, object]]


def borrow(address: int, dtype: str, shape: Shape, strides: Shape, device: Device, constant: bool = False) -> Tensor:
    """A tensor on memory that the caller keeps alive. If it is `constant`, what depends only on it may be folded."""
    layout = Layout.of(plain_dtype(dtype), shape, device, strides, gcd(16, address))
    offset = address % ALIGNMENT  # kernels assume aligned allocations. The bytes before it are not touched.
    memory = Memory(offset + layout.span()[1], address - offset)
    return Tensor(Storage(memory, memory if constant else None), layout, offset)


def holder(x: Tensor) -> tuple[Any, int]:
    """What `Allocate` gave for a result's memory, and the result's offset in bytes. None for any other memory."""
    assert isinstance(x._base, Storage)
    return None if x._base.is_owned else x._base.memory.handle, x._offset


def is_whole(x: Tensor) -> bool:
    """Whether a traced tensor is all of a newly computed value, in row-major order."""
    base = x._base
    return isinstance(base, Node) and base.kind != "input" and x._layout.contiguous and x.size == base.size


def origin(x: Tensor) -> object:
    """The same object for all views of one value."""
    return x._base


def as_strided(flat: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """A view of a vector, with strides and an offset that count its elements."""
    low, high = extremes(tuple(shape), tuple(strides))
    inside = 0 in shape or (offset + low >= 0 and offset + high < flat.size)
    require(inside, f"as_strided: strides {tuple(strides)} from {offset} reach outside {flat.size} elements")
    (step,) = flat._layout.strides
    return flat._view((tuple(shape), tuple(step * stride for stride in strides), step * offset))


def check_indices(indices: Tensor, extent: int, message: str = "index {} is out of range") -> None:
    """Make the call raise `IndexError` unless every index lies in [0, extent)."""
    primitives.check_indices(indices, 0, extent - 1, message)


class _Foreign:
    """Stands in for one of the allocator's size classes."""

    def __init__(self, allocate: Allocate, size: int) -> None:
        self._allocate = allocate
        self._size = size

    def allocate(self) -> Storage:
        return Storage(Memory(self._size, *self._allocate(self._size)))


class Borrowing(Compiled[..., Any]):
    """A compiled function whose results are in the other library's memory."""

    allocate: Allocate | None = None

    def _plan(self, trace: Trace, outputs: list[Tensor], prepare: bool) -> Plan | Segments:
        plan = super()._plan(trace, outputs, prepare)
        if self.allocate and isinstance(plan, Plan):
            plan._size_classes = [_Foreign(self.allocate, size) for size in plan.fresh_bytes]  # type: ignore[misc]
        return plan
