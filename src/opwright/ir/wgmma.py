"""Hopper's asynchronous tensor core instructions, `wgmma`.

They need `Capabilities.wgmma`. A warpgroup, which is four warps, issues a wgmma together and with the same indices.

Operands are f16 or bf16 in a shared array of uint32, of which a kernel has one, with the 128-byte swizzle. A matrix is
stored as blocks of 64 columns, one after another, and starts on a multiple of 1,024 bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opwright.ir import builder
from opwright.ir.arithmetic import value_of
from opwright.ir.arrays import Array
from opwright.ir.instructions import native
from opwright.ir.nodes import Int, Value
from opwright.ir.threads import thread_id
from opwright.ir.types import DType, f16, f32
from opwright.ir.vectors import lane, pack, shuffle

WARPGROUP = 128
#: The shape of one wgmma. Its N is the accumulator's.
M = 64
K = 16
#: A swizzled row of 128 bytes, in f16 elements and in words.
SWIZZLE_WIDTH = 64
ROW_WORDS = 32


def swizzled(row: Value, column: Int, rows: int) -> Value:
    """The word at which a chunk of 8 f16 starts, in a matrix with this many rows.

    The swizzle xors the chunk's position with the row's low three bits, which spreads a column over all the banks.
    """
    return (column // SWIZZLE_WIDTH * rows + row) * ROW_WORDS + ((column // 8 ^ row) & 7) * 4


def operand_offset(row: Int, column: int, rows: int) -> Int:
    """The index that `mma_async` takes for the operand at this row, a multiple of 8, and column of such a matrix."""
    return (column // SWIZZLE_WIDTH * rows + row) * ROW_WORDS + column % SWIZZLE_WIDTH // 2


def wait_mma(pending: int) -> None:
    """Wait until at most `pending` calls of `mma_async` are in flight. Until then their operands must not change."""
    builder.append("wgmma_wait", attr=pending)


def exp2(x: Value) -> Value:
    """On NVIDIA's hardware, `ex2.approx`: one instruction and within 2 ULP, but it may flush subnormals to zero."""
    return native("quick_exp2", x)


class Form(NamedTuple):
    """The constants of a wgmma instruction."""

    array: Array
    dtype: DType
    columns: int
    a_in_registers: bool
    transpose_a: bool
    #: 0 if B is not transposed.
    b_rows: int
    replace: bool


class Accumulator:
    """A warpgroup's float32 accumulator, of `M` rows and a multiple of 8 columns up to 256. It starts at zero."""

    def __init__(self, columns: int, dtype: DType = f16) -> None:
        """`dtype` is that of the operands."""
        self.columns = columns
        self._dtype = dtype
        self._registers = builder.append("variable", f32, columns // 2, (builder.constant(0, f32, columns // 2),))

    def mma_async(
        self,
        array: Array,
        steps: Sequence[tuple[Int, Int]],
        *,
        transpose_a: bool = False,
        transposed_b_rows: int = 0,
        replace: bool = False,
    ) -> None:
        """Issue a wgmma for each (A, B) of `steps`, as one commit group. With `replace`, the old value is dropped.

        A and B are indices from `operand_offset`. A is stored as [M][K], or transposed as [K][M]. B is stored as
        [N][K], or as [K][N] in a matrix of `transposed_b_rows`. A may instead be a fragment in registers: four words,
        which are laid out as four consecutive `pairs` are.
        """
        operands = tuple(value_of(operand) for pair in steps for operand in pair)
        form = Form(array, self._dtype, self.columns, operands[0].lanes > 1, transpose_a, transposed_b_rows, replace)
        builder.append("wgmma", args=(self._registers, *operands), attr=form)

    def assign(self, pairs: Sequence[Value]) -> None:
        """No wgmma on this accumulator may be in flight."""
        builder.append("set", args=(self._registers, pack([lane(pair, at) for pair in pairs for at in range(2)])))

    def pairs(self) -> list[Value]:
        """This thread's results, as pairs of neighbouring columns. Call `wait_mma` first."""
        builder.append("wgmma_fence_registers", args=(self._registers,))
        registers = builder.append("get", f32, self._registers.lanes, (self._registers,))
        return [shuffle(registers, (at, at + 1)) for at in range(0, registers.lanes, 2)]


def pair_position(pair: int) -> tuple[Value, Value]:
    """The row and the first column of one of this thread's pairs. A quad of threads shares two rows."""
    thread = thread_id() % WARPGROUP
    return thread // 32 * 16 + thread % 32 // 4 + pair % 2 * 8, thread % 4 * 2 + pair // 2 * 8
