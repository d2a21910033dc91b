"""Intel's Advanced Matrix Extensions: eight tile registers in each core, and their bf16 and int8 products.

They need `Capabilities.amx`. A tile is 16 rows of 16 words. A word is a float32 in an accumulator, and two bf16 in an
operand. The product reads a subnormal as zero, and flushes a subnormal sum to zero.
"""

from opwright.ir import builder
from opwright.ir.arithmetic import splat, value_of
from opwright.ir.arrays import Array
from opwright.ir.nodes import Int, Value
from opwright.ir.types import f32

#: A tile's rows, and the words in each.
SIDE = 16
TILE_WORDS = SIDE * SIDE
#: The terms that one product adds to each sum.
K = 2 * SIDE


class Tile:
    """The tile register with this number, from 0 to 7."""

    def __init__(self, number: int) -> None:
        self.number = number

    def zero(self) -> None:
        builder.append("amx_zero", attr=self.number)

    def load(self, array: Array, start: Int, stride: int = SIDE, *, reused: bool = True) -> None:
        """Read rows that lie `stride` words apart. Unless `reused`, they should not displace others in the L1 cache."""
        builder.append("amx_load", args=(value_of(start),), attr=(array, stride, self.number, reused))

    def store(self, array: Array, start: Int, stride: int = SIDE) -> None:
        builder.append("amx_store", args=(value_of(start),), attr=(array, stride, self.number))

    def add_product(self, a: "Tile", b: "Tile") -> None:
        """`tdpbf16ps`: add the dot product of the pairs `a[m, k]` and `b[k, n]` to `self[m, n]`, for every k."""
        builder.append("amx_multiply", attr=(self.number, a.number, b.number))

    def add_byte_product(self, a: "Tile", b: "Tile") -> None:
        """`tdpbusd`: the same for int32 sums, and words of four bytes. Those of `a` are unsigned."""
        builder.append("amx_multiply_bytes", attr=(self.number, a.number, b.number))


def dot_bf16(total: Value, a: Value, b: Value) -> Value:
    """`vdpbf16ps`: one row of one term of `Tile.add_product`, in vector registers. It needs `Capabilities.dot_bf16`."""
    return builder.append("dot_bf16", f32, SIDE, tuple(splat(each, SIDE) for each in (total, a, b)))
