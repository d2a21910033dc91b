"""The ways in which a tensor may lie in memory. Each is a view of a larger block, taken alike on host and device."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from opwright.check.values import Shape
from opwright.ops.definition import Array
from opwright.tensors.tensor import Tensor, broadcast_to

LAYOUTS = ("contiguous", "transposed", "sliced", "offset", "reversed", "broadcast-first", "broadcast-last")
#: Bytes on each side of every buffer. It is a multiple of every alignment, and more than any vector.
GUARD_BYTES = 256
#: What fills guards, gaps, outputs and scratch, in two runs. The first is NaN in every float type.
POISONS = (0xFF, 0x5A)


class View(NamedTuple):
    shape: Shape
    layout: str

    @property
    def repeated_axis(self) -> int | None:
        """The axis with a stride of zero."""
        if not self.layout.startswith("broadcast"):
            return None
        axes = [axis for axis, extent in enumerate(self.shape) if extent > 1]
        return (min if self.layout == "broadcast-first" else max)(axes, default=None)

    @property
    def distinct(self) -> Shape:
        axis = self.repeated_axis
        return self.shape if axis is None else (*self.shape[:axis], 1, *self.shape[axis + 1 :])

    @property
    def block(self) -> Shape:
        """The shape of the row-major block that it is taken from."""
        shape = self.distinct
        if self.layout == "offset" or not shape:
            return (prod(shape) + (self.layout == "offset"),)
        if self.layout == "sliced":
            return (*shape[:-2], *(extent + 2 for extent in shape[-2:-1]), 2 * shape[-1] + 1)
        return shape[::-1] if self.layout == "transposed" else shape

    def _taken(self, block: Any) -> Any:
        shape = self.distinct
        if self.layout == "offset" or not shape:
            return block[int(self.layout == "offset") :].reshape(shape)
        if self.layout == "sliced":
            return block[..., 1:-1, 1::2] if len(shape) > 1 else block[1::2]
        if self.layout == "reversed":
            return block[(slice(None, None, -1),) * len(shape)]
        return block.T if self.layout == "transposed" else block

    def of_tensor(self, block: Tensor) -> Tensor:
        return broadcast_to(self._taken(block), self.shape)

    def of_memory(self, memory: Array, dtype: np.dtype[Any]) -> Array:
        """The view, given the bytes of its block with their guards."""
        array: Array = self._taken(memory[GUARD_BYTES:-GUARD_BYTES].view(dtype).reshape(self.block))
        return array if self.repeated_axis is None else np.broadcast_to(array, self.shape)

    def conform(self, stored: Array) -> Array:
        """The elements that it holds when it is given these."""
        return stored if self.repeated_axis is None else np.broadcast_to(self._once(stored), self.shape)

    def _once(self, stored: Array) -> Array:
        return stored if self.repeated_axis is None else stored.take([0], self.repeated_axis)

    def memory(self, stored: Array, poison: int) -> Array:
        """The bytes of a block that holds these elements, with poison in its gaps and its guards."""
        memory = poisoned(prod(self.block) * stored.itemsize, poison)
        block = memory[GUARD_BYTES:-GUARD_BYTES].view(stored.dtype).reshape(self.block)
        self._taken(block)[...] = self._once(stored)
        return memory


def poisoned(nbytes: int, poison: int) -> Array:
    return np.full(nbytes + 2 * GUARD_BYTES, poison, np.uint8)


def overrun(memory: Array, poison: int) -> str:
    """Where something was written to the guards of these bytes, if anywhere."""
    if memory[:GUARD_BYTES].tobytes() == memory[-GUARD_BYTES:].tobytes() == bytes([poison]) * GUARD_BYTES:
        return ""
    if (past := np.flatnonzero(memory[-GUARD_BYTES:] != poison)).size:
        return f"{past[-1] + 1} bytes past the end"
    return f"{GUARD_BYTES - np.flatnonzero(memory[:GUARD_BYTES] != poison)[0]} bytes before the start"
