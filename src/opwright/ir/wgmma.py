"""Products from shared memory, and copies into it, that run while the threads go on. They need `Capabilities.wgmma`.

A panel has rows of 64 halves. It lies in a shared array of uint32, of which a kernel has one, from a multiple of
8 rows on. A team, which is four subgroups of 32 threads, multiplies together, and passes the same indices.
"""

from collections.abc import Sequence

from opwright.ir import builder
from opwright.ir.arithmetic import cast, value_of
from opwright.ir.arrays import Array
from opwright.ir.instructions import native
from opwright.ir.nodes import Int, Operand, Value
from opwright.ir.threads import thread_id
from opwright.ir.types import boolean, f16, f32
from opwright.ir.vectors import shuffle

WARPGROUP = 128
#: The rows of a team's sums, and the depth of one product.
M, K = 64, 16
#: A row of a panel, in halves and in words.
SWIZZLE_WIDTH, ROW_WORDS = 64, 32


def swizzled(row: Value, column: Int, rows: int) -> Value:
    """The word at which a run of 8 halves starts, in a matrix of so many rows whose panels follow one another.

    Each of eight rows has its runs in another order, so that a column is spread over the banks.
    """
    return (column // SWIZZLE_WIDTH * rows + row) * ROW_WORDS + ((column // 8 ^ row) & 7) * 4


def operand_offset(row: Int, column: int, rows: int) -> Int:
    """What `mma_async` takes for the part of that matrix from a row, a multiple of 8, and a column on."""
    return (column // SWIZZLE_WIDTH * rows + row) * ROW_WORDS + column % SWIZZLE_WIDTH // 2


def can_copy(value: Value) -> bool:
    """Whether `copy_async` takes this value: 8 halves, straight from an aligned place in a buffer."""
    if value.op != "load" or value.dtype is not f16 or value.lanes != 8:
        return False
    return bool(value.attr.space == "buffer" and value.attr.align % 16 == 0 and value.args[0].multiple % 8 == 0)


def copy_async(array: Array, index: Value, value: Value, wanted: Operand = True) -> None:
    """Start to copy the value to shared words, or zeros if it is not wanted."""
    assert can_copy(value)
    builder.append("async_copy", args=(value.args[0], index, cast(wanted, boolean)), attr=(value.attr, array))


def commit_copies() -> None:
    """Make one batch of this thread's copies since the last."""
    builder.append("async_commit")


def wait_copies(pending: int) -> None:
    """Wait for all but the last batches. After a barrier, products then see those and this thread's plain stores."""
    builder.append("async_wait", attr=pending)


def wait_mma(pending: int) -> None:
    """Wait for all but the last calls of `mma_async`. Until then their panels must not change."""
    builder.append("wgmma_wait", attr=pending)


def exp2(x: Value) -> Value:
    """In one instruction and within 2 ULP, but 0 in place of a subnormal."""
    return native("quick_exp2", x)


class Accumulator:
    """A team's float32 sums, of `ROWS` rows and a multiple of 8 columns up to 256. They start at zero."""

    def __init__(self, columns: int) -> None:
        self.columns = columns
        self._cells = builder.append("variable", f32, columns // 2, (builder.constant(0, f32, columns // 2),))

    def mma_async(
        self, array: Array, steps: Sequence[tuple[Int, Int]], *, transpose_b: bool = False, replace: bool = False
    ) -> None:
        """Start to add a product for each step, or with `replace` to put their sum in place of these.

        Both of a step's operands are from `step`: [row][depth], and [column][depth] or, for up to 64 columns,
        `transpose_b`. The left may instead be four words, each with the halves of one of four `pairs` in turn.
        """
        operands = tuple(value_of(operand) for pair in steps for operand in pair)
        attr = (array, self.columns, operands[0].lanes > 1, transpose_b, replace)
        builder.append("wgmma", args=(self._cells, *operands), attr=attr)

    def pairs(self) -> list[Value]:
        """This thread's sums, two neighbours in a row at a time, once their products have been waited for."""
        builder.append("wgmma_fence_registers", args=(self._cells,))
        sums = builder.append("get", f32, self._cells.lanes, (self._cells,))
        return [shuffle(sums, (at, at + 1)) for at in range(0, sums.lanes, 2)]


def pair_position(pair: int) -> tuple[Value, Value]:
    """The row and the first column of one of this thread's pairs. Four consecutive threads share two rows."""
    thread = thread_id() % WARPGROUP
    return thread // 32 * 16 + thread % 32 // 4 + pair % 2 * 8, thread % 4 * 2 + pair // 2 * 8
