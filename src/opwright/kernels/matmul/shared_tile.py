"""A tile of halves in shared memory, from which warps load the fragments of their MMAs."""

from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, DType, Int, Value, wgmma
from opwright.ir.mma import Role, load_fragment, load_fragment_by_rows

#: Words of padding after each row, against bank conflicts.
_PAD = 4


def _is_swizzled(capabilities: Capabilities, columns: int) -> bool:
    """A swizzle avoids bank conflicts too, and keeps the rows aligned, which `cp.async` needs for its full speed."""
    return capabilities.mma_sync and columns % wgmma.SWIZZLE_WIDTH == 0


def tile_words(capabilities: Capabilities, rows: int, columns: int) -> int:
    return rows * (columns // 2 + (0 if _is_swizzled(capabilities, columns) else _PAD))


class SharedTile(NamedTuple):
    """A position in it is a run-time row and column, and constant offsets from them."""

    array: Array
    first: Int
    rows: int
    columns: int
    dtype: DType

    @property
    def _stride(self) -> int:
        return self.columns // 2 + _PAD

    def word(self, row: Int, row_offset: int, column: Int, column_offset: int) -> Value:
        """The word at which a chunk starts."""
        row = ir.value_of(row)
        if not _is_swizzled(ir.capabilities(), self.columns):
            return self.first + (row * self._stride + column // 2) + (row_offset * self._stride + column_offset // 2)
        strips, within = divmod(column_offset, wgmma.SWIZZLE_WIDTH)
        own = wgmma.swizzled(row + row_offset % 8, column + within, self.rows)
        return self.first + own + wgmma.operand_offset(row_offset // 8 * 8, strips * wgmma.SWIZZLE_WIDTH, self.rows)

    def fragment(self, row: Int, row_offset: int, column: Int, column_offset: int, role: Role) -> Value:
        if not _is_swizzled(ir.capabilities(), self.columns):
            index = self.word(row, row_offset, column, column_offset)
            return load_fragment(self.array, index, self._stride, role, self.dtype)

        def index_of(down: Value, across: Value) -> Value:
            return self.word(row + down, row_offset, column + across, column_offset)

        return load_fragment_by_rows(self.array, index_of, role, self.dtype)
