"""SIMT GEMM, for any GPU and dtype: shared-memory tiling with register blocking, and no tensor cores.

A workgroup loads a K tile of both operands into shared memory, and each thread accumulates 4 x 4 results from it by
outer products. There is one buffer, so loads and arithmetic overlap only between workgroups.
"""

from math import gcd, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, DType, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import Epilogue, Source
from opwright.kernels.matmul.operands import K_BLOCK, Matrix

_TILE_N = 64
#: The side of a thread's block of accumulators. Rows in shared memory are padded by as much.
_BLOCK = 4


class _Tiling(NamedTuple):
    dtype: DType
    m: int
    k: int
    #: For `x` and for `w`, the width of a thread's loads along K, or 0 if the operand is not K-major.
    load_lanes: tuple[int, int]
    store_lanes: int


def plan(planner: Planner, x: Source, w: Source, epilogue: Epilogue, dtype: DType, k_major: tuple[bool, bool]) -> None:
    *batch, n, k = w.shape
    m = prod(x.shape[len(batch) : -1])
    size = planner.group_size(tuning.GEMM_SIMT_GROUP_SIZE)
    load_lanes = (gcd(k, 4) * k_major[0], gcd(k, 4) * k_major[1])
    tiling = _Tiling(dtype, size * _BLOCK * _BLOCK // _TILE_N, 64 // dtype.itemsize, load_lanes, gcd(n, _BLOCK))
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(x, w, epilogue), divisibility=4)
    grid = (ceil_div(n, _TILE_N), ceil_div(m, tiling.m))
    operands = (bind(x, arguments), bind(w, arguments), epilogue.bind(arguments))
    spec = (*operands, tiling, *map(arguments.count, (m, *grid)))
    planner.launch("matmul", _kernel, spec, arguments, prod(batch) * prod(grid), size)


def _kernel(
    x: Source, w: Source, epilogue: Epilogue, tiling: _Tiling, m: Value, tiles_n: Value, tiles_m: Value
) -> None:
    *batch, n, k = w.shape
    *outer, tile_n, tile_m = views.unravel(ir.cast(ir.group_id(), m.dtype), (*batch, tiles_n, tiles_m))
    m0 = flat_id(tile_m * tiling.m, m.dtype)
    n0 = flat_id(tile_n * _TILE_N, m.dtype)
    matrices = (Matrix(x, tuple(outer), m), Matrix(w, tuple(outer), n))
    heights = (tiling.m, _TILE_N)
    tiles = [ir.shared(tiling.dtype, tiling.k * (height + _BLOCK)) for height in heights]
    thread_m = ir.thread_id() // (_TILE_N // _BLOCK) * _BLOCK
    thread_n = ir.thread_id() % (_TILE_N // _BLOCK) * _BLOCK
    totals = [ir.Variable(ir.cast(0, tiling.dtype), _BLOCK) for _ in range(_BLOCK)]
    for base in ir.loop(0, k, K_BLOCK):
        accumulators = [ir.Variable(ir.cast(0, tiling.dtype), _BLOCK) for _ in range(_BLOCK)]
        for start in ir.loop(base, ir.minimum(base + K_BLOCK, k), tiling.k):
            for matrix, tile, first_row, height, lanes in zip(matrices, tiles, (m0, n0), heights, tiling.load_lanes):
                _load_tile(matrix, tile, first_row, height, start, tiling.k, lanes)
            ir.barrier()
            for step in ir.loop(tiling.k, unroll=tiling.k):
                a = tiles[0].load(step * (tiling.m + _BLOCK) + thread_m, _BLOCK)
                b = tiles[1].load(step * (_TILE_N + _BLOCK) + thread_n, _BLOCK)
                for row, accumulator in enumerate(accumulators):
                    accumulator.value = ir.mad(ir.lane(a, row), b, accumulator.value)
            ir.barrier()
        for total, accumulator in zip(totals, accumulators):
            total.value += accumulator.value
    for row, total in enumerate(totals):
        for at in range(0, _BLOCK, tiling.store_lanes):
            column = n0 + thread_n + at
            with ir.when((m0 + thread_m + row < m) & (column < n)):
                position = (*matrices[0].at(m0 + thread_m + row), ir.ramp(column, tiling.store_lanes))
                epilogue.put(position, ir.shuffle(total.value, range(at, at + tiling.store_lanes)))


def _load_tile(
    matrix: Matrix, tile: Array, first_row: Value, height: int, start: Value, tile_k: int, load_lanes: int
) -> None:
    """Load a tile into shared memory as [K][row], with zeros past the end of K. Threads follow the fastest axis."""
    lanes = max(load_lanes, 1)
    k_end = matrix.source.shape[-1]
    for base in range(0, height * tile_k // lanes, ir.group_size()):
        item = base + ir.thread_id()
        if load_lanes:
            row = item // (tile_k // lanes)
            k = item % (tile_k // lanes) * lanes
        else:
            row, k = item % height, item // height
        with ir.when(item < height * tile_k // lanes):
            ks = ir.ramp(ir.assume(ir.minimum(start + k, k_end - lanes), 0), lanes)
            in_bounds = start + k < k_end
            value = ir.where(in_bounds, ir.cast(matrix.source[(*matrix.at(first_row + row), ks)], tile.dtype), 0)
            for at in range(lanes):
                tile[(k + at) * (height + _BLOCK) + row] = ir.lane(value, at)
