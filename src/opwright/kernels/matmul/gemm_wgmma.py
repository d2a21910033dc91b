"""A ring of swizzled K tiles that is filled by `cp.async`, for a kernel in which every thread copies and multiplies."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from opwright.ir import Array, Value, wgmma
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import Transfer

#: Emits one copy into a stage. They are deferred so that they can be interleaved with the wgmmas.
_CopyStep = Callable[[], None]


class _Ring(Protocol):
    @property
    def k(self) -> int: ...
    @property
    def stages(self) -> int: ...
    @property
    def stage_words(self) -> int: ...


class TileLoader:
    """Fills one operand's part of each stage, which starts `base` words into it. It is aligned, K-major f16."""

    is_async = True

    def __init__(self, matrix: Matrix, first_row: Value, rows: int, base: int, tiling: _Ring, shared: Array) -> None:
        self._rows = rows
        self._base = base
        self._tiling = tiling
        self._shared = shared
        self._transfers = tile_loaders.transfers(matrix, first_row, rows, tiling.k)
        assert all(each.row_offset % 8 == 0 for each in self._transfers), "a thread's rows must have the same swizzle"

    def async_copies(self, start: Value) -> list[_CopyStep]:
        """The copies of the K tile at `start`, which fill with zeros past the end of K."""

        def copy(transfer: Transfer) -> None:
            index = stage_offset(start, self._tiling) + wgmma.swizzled(transfer.row, transfer.column, self._rows)
            index += self._base + transfer.row_offset * wgmma.ROW_WORDS
            wgmma.copy_async(self._shared, index, transfer.load_dense(start), transfer.in_bounds(start))

        return [partial(copy, transfer) for transfer in self._transfers]


def emit(steps: Iterable[_CopyStep]) -> None:
    for step in steps:
        step()


def stage_offset(start: Value, tiling: _Ring) -> Value:
    """The first word of the stage that holds the K tile at `start`."""
    return start // tiling.k % tiling.stages * tiling.stage_words
