"""Products on any GPU: tiles of both operands in shared memory, and a 4 x 4 block of sums in each thread."""

from math import gcd, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, DType, Value
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import Epilogue, Source
from opwright.kernels.matmul.operands import CHAIN, Matrix

_COLUMNS = 64
_BLOCK = 4


class _Tiling(NamedTuple):
    dtype: DType
    rows: int
    depth: int
    #: For `x` and for `w`, the elements along the depth that a thread loads at once, or 0 to go along the rows.
    runs: tuple[int, int]
    #: Columns that a thread stores at once.
    lanes: int


def plan(
    planner: Planner, x: Source, w: Source, epilogue: Epilogue, dtype: DType, along_depth: tuple[bool, bool]
) -> None:
    *batch, columns, depth = w.shape
    rows = prod(x.shape[len(batch) : -1])
    size = planner.group_size(256)
    runs = (gcd(depth, 4) * along_depth[0], gcd(depth, 4) * along_depth[1])
    tiling = _Tiling(dtype, size * _BLOCK * _BLOCK // _COLUMNS, 64 // dtype.itemsize, runs, gcd(columns, _BLOCK))
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(x, w, epilogue), divisibility=4)
    grid = (ceil_div(columns, _COLUMNS), ceil_div(rows, tiling.rows))
    spec = (
        bind(x, arguments),
        bind(w, arguments),
        epilogue.bind(arguments),
        tiling,
        *map(arguments.count, (rows, *grid)),
    )
    planner.launch("matmul", _kernel, spec, arguments, prod(batch) * prod(grid), size)


def _kernel(x: Source, w: Source, epilogue: Epilogue, tiling: _Tiling, rows: Value, across: Value, down: Value) -> None:
    *batch, columns, depth = w.shape
    *outer, left, top = views.unravel(ir.cast(ir.group_id(), rows.dtype), (*batch, across, down))
    top, left = flat_id(top * tiling.rows, rows.dtype), flat_id(left * _COLUMNS, rows.dtype)
    matrices, heights = (Matrix(x, tuple(outer), rows), Matrix(w, tuple(outer), columns)), (tiling.rows, _COLUMNS)
    tiles = [ir.shared(tiling.dtype, tiling.depth * (height + _BLOCK)) for height in heights]
    mine = (ir.thread_id() // (_COLUMNS // _BLOCK) * _BLOCK, ir.thread_id() % (_COLUMNS // _BLOCK) * _BLOCK)
    totals = [ir.Variable(ir.cast(0, tiling.dtype), _BLOCK) for _ in range(_BLOCK)]
    for base in ir.loop(0, depth, CHAIN):
        parts = [ir.Variable(ir.cast(0, tiling.dtype), _BLOCK) for _ in range(_BLOCK)]
        for start in ir.loop(base, ir.minimum(base + CHAIN, depth), tiling.depth):
            for matrix, tile, first, height, run in zip(matrices, tiles, (top, left), heights, tiling.runs):
                _fill(matrix, tile, first, height, start, tiling.depth, run)
            ir.barrier()
            for k in ir.loop(tiling.depth, unroll=tiling.depth):
                a, b = (tile.load(k * (size + _BLOCK) + at, _BLOCK) for tile, size, at in zip(tiles, heights, mine))
                for row, part in enumerate(parts):
                    part.value = ir.mad(ir.lane(a, row), b, part.value)
            ir.barrier()
        for total, part in zip(totals, parts):
            total.value += part.value
    for row, total in enumerate(totals):
        for at in range(0, _BLOCK, tiling.lanes):
            column = left + mine[1] + at
            with ir.when((top + mine[0] + row < rows) & (column < columns)):
                position = (*matrices[0].at(top + mine[0] + row), ir.ramp(column, tiling.lanes))
                epilogue.put(position, ir.shuffle(total.value, range(at, at + tiling.lanes)))


def _fill(matrix: Matrix, tile: Array, first: Value, height: int, start: Value, depth: int, run: int) -> None:
    """Load a tile as [depth][row], with zeros past the end of the depth."""
    lanes = max(run, 1)
    full = matrix.source.shape[-1]
    for base in range(0, height * depth // lanes, ir.group_size()):
        item = base + ir.thread_id()
        row, k = (item // (depth // lanes), item % (depth // lanes) * lanes) if run else (item % height, item // height)
        with ir.when(item < height * depth // lanes):
            along = ir.ramp(ir.assume(ir.minimum(start + k, full - lanes), 0), lanes)
            value = ir.where(start + k < full, ir.cast(matrix.source[(*matrix.at(first + row), along)], tile.dtype), 0)
            for at in range(lanes):
                tile[(k + at) * (height + _BLOCK) + row] = ir.lane(value, at)
