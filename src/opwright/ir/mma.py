"""Matrix tiles that a subgroup holds together. `Capabilities.tile` gives their rows, columns and depth.

Operands are f16, read from shared arrays of uint32 that hold two to a word. Indices and strides count array
elements, and every row starts on a multiple of 16 bytes. All the threads of a subgroup pass the same arguments.
"""

from typing import Literal

from opwright.errors import KernelError
from opwright.ir import builder
from opwright.ir.arithmetic import value_of
from opwright.ir.arrays import Array
from opwright.ir.nodes import Int, Value
from opwright.ir.types import f16, f32

#: "a" is stored as [row][depth], "b" as [column][depth] and "b_by_depth" as [depth][column].
Role = Literal["a", "b", "b_by_depth"]


def tile_shape() -> tuple[int, int, int]:
    shape = builder.capabilities().tile
    if shape is None:
        raise KernelError("the device has no tile multiply")
    return shape


def load_tile(array: Array, index: Int, stride: int, role: Role) -> Value:
    return builder.append("tile_load", f16, 1, (value_of(index),), (array, stride, role))


class TileSum:
    """A tile of float32 sums, which starts at zero."""

    def __init__(self) -> None:
        self._tile = builder.append("tile_zero", f32)

    def add_product(self, a: Value, b: Value) -> None:
        builder.append("tile_mma", f32, 1, (self._tile, a, b))

    def add(self, other: "TileSum") -> None:
        """Element by element, rounded to nearest."""
        builder.append("tile_add", f32, 1, (self._tile, other._tile))

    def store(self, array: Array, index: Int, stride: int) -> None:
        """Write the tile, as [row][column], to a shared array of 32-bit elements."""
        builder.append("tile_store", f32, 1, (value_of(index), self._tile), (array, stride))
