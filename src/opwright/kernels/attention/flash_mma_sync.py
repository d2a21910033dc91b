"""FlashAttention-2 with `mma.sync`, for NVIDIA GPUs from sm_80 on: prefill, and decode of a long cache.

Each warp has one or two tiles of 16 rows. Q, a block of K and a block of V lie in shared memory, and S, P and the
results stay in registers. `cp.async` fetches V while Q K^T is computed, and the next K during P V.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value, wgmma
from opwright.ir.mma import load_matrices, mma_sync
from opwright.kernels import tuning
from opwright.kernels.attention.problem import Attention, plan_combine
from opwright.kernels.attention.register_softmax import WARP_ROWS, WarpRows
from opwright.kernels.attention.tiles import Grid, Item, Precision, divided, in_whole_chunks
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.sources import Source
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.operands import Matrix

#: Words of padding after each row in shared memory, against bank conflicts.
_PAD = 4
_WARP = 32


class Tiling(NamedTuple):
    warps: int
    #: Tiles of 16 rows in each warp.
    tiles: int
    keys: int
    #: Q and K's columns, and a workgroup's columns of V. Both are padded to a multiple of 32.
    dim: int
    columns: int
    q_parts: int

    @property
    def rows(self) -> int:
        return self.warps * self.tiles * WARP_ROWS

    @property
    def offsets(self) -> tuple[int, int, int]:
        """Q comes first in shared memory. These are where K starts, where V starts, and the end."""
        k = self.q_parts * self.rows * _stride(self.dim)
        v = k + self.keys * _stride(self.dim)
        return k, v, v + self.keys * _stride(self.columns)


def _stride(width: int) -> int:
    return width // 2 + _PAD


def choose_tiling(capabilities: Capabilities, problem: Attention, precision: Precision) -> Tiling | None:
    """The first of the table that fits shared memory and the registers, and that the problem can fill."""
    rows = problem.q.shape[-2] * problem.gqa_group
    slices = ceil_div(problem.v.shape[-1], 256)
    dim, columns = (ceil_div(width, 32) * 32 for width in (problem.q.shape[-1], ceil_div(problem.v.shape[-1], slices)))
    for warps, tiles, keys in tuning.FLASH_MMA_SYNC_TILINGS:
        tiling = Tiling(warps, tiles, keys, dim, columns, precision.q_parts)
        registers = tiles * (columns // 2 + max(keys // 2, keys // 4 * precision.p_parts + 16 * precision.promotes))
        groups = prod(problem.k.shape[:-2]) * slices * ceil_div(rows, tiling.rows)
        fills = tiling.rows <= 64 or (rows > 64 and groups >= capabilities.compute_units)
        if 4 * tiling.offsets[-1] <= capabilities.shared_bytes and registers <= 192 and fills:
            return tiling
    return None


def plan(planner: Planner, problem: Attention, precision: Precision, tiling: Tiling) -> None:
    k, v = (in_whole_chunks(planner, source) for source in (problem.k, problem.v))
    arguments, bound, grid, items, partial = divided(planner, problem, tiling.rows, tiling.columns, tiling.keys, 2)
    spec = (bound, bind(k, arguments), bind(v, arguments), precision, tiling, grid)
    planner.launch("tile attention", _kernel, spec, arguments, items, tiling.warps * _WARP)
    plan_combine(planner, problem, partial)


def _kernel(problem: Attention, k: Source, v: Source, precision: Precision, tiling: Tiling, grid: Grid) -> None:
    item = grid.item(problem, ir.group_id())
    k_offset, v_offset, words = tiling.offsets
    shared = ir.shared(ir.u32, words)
    warp = _Warp(shared, precision, tiling, problem.q.shape[-1])

    def base_of(block: Int) -> Value:
        return ir.assume(item.stop - (block + 1) * tiling.keys, -256, 1 << 30)

    with ir.when(item.blocks > 0):
        _fetch(k, item, (base_of(0), 0), (tiling.keys, tiling.dim), shared, k_offset)
    tiles = [WarpRows(problem, precision, item, first_row) for first_row in warp.first_rows]
    for part, row, column, chunk in (each for rows in tiles for each in rows.queries(tiling.dim)):
        shared.store((part * tiling.rows + row) * _stride(tiling.dim) + column // 2, chunk)
    for block in ir.loop(item.blocks, unroll=0):
        wgmma.wait_copies(0)
        ir.barrier()
        _fetch(v, item, (base_of(block), item.first_column), (tiling.keys, tiling.columns), shared, v_offset)
        qks = warp.qk()
        wgmma.wait_copies(0)
        ir.barrier()
        with ir.when(block + 1 < item.blocks):
            _fetch(k, item, (base_of(block + 1), 0), (tiling.keys, tiling.dim), shared, k_offset)
        ps, rescales = zip(*(rows.softmax(pairs, base_of(block)) for rows, pairs in zip(tiles, qks)))
        warp.add_pv([rows.fragments(each) for rows, each in zip(tiles, ps)], rescales)
    for rows, results in zip(tiles, warp.results):
        rows.finish(_pairs([result.value for result in results]))


def _fetch(
    source: Source, item: Item, corner: tuple[Value, Int], shape: tuple[int, int], shared: Array, at: int
) -> None:
    stride = _stride(shape[1])

    def index(row: Value, row_offset: int, column: Value, column_offset: int) -> Value:
        return row * stride + column // 2 + (at + row_offset * stride + column_offset // 2)

    matrix = Matrix(source, item.outer, item.stop)
    tile_loaders.fill(matrix, corner, shape, gcd(shape[1], 64), ir.group_size(), shared, index)
    wgmma.commit_copies()


def _pairs(accumulators: Sequence[Value]) -> list[Value]:
    return [ir.shuffle(each, lanes) for each in accumulators for lanes in ((0, 1), (2, 3))]


class _Warp:
    """A warp's MMAs. One `ldmatrix` gives an A fragment, or the B fragments of two MMAs side by side."""

    def __init__(self, shared: Array, precision: Precision, tiling: Tiling, dim: int) -> None:
        self._shared = shared
        self._precision = precision
        self._tiling = tiling
        self._dim = dim
        self._lane = ir.thread_id() % _WARP
        self.first_rows = [(ir.thread_id() // _WARP * tiling.tiles + at) * WARP_ROWS for at in range(tiling.tiles)]
        #: For each tile of rows, an accumulator for every 8 columns.
        self.results = [[ir.Variable(0.0, 4) for _ in range(tiling.columns // 8)] for _ in self.first_rows]

    def _multiply(self, totals: Sequence[Value], a: Value, b: Value) -> list[Value]:
        halves = (ir.shuffle(b, (0, 1)), ir.shuffle(b, (2, 3)))
        return [mma_sync(total, a, half, self._precision.dtype) for total, half in zip(totals, halves)]

    def qk(self) -> list[list[Value]]:
        """The pairs of S, for each tile of rows."""
        tiling = self._tiling
        lane = self._lane
        stride = _stride(tiling.dim)
        own_q = lane % 16 * stride + lane // 16 * 4
        own_k = (lane // 16 * 8 + lane % 8) * stride + lane // 8 % 2 * 4
        totals = [[ir.splat(0.0, 4)] * (tiling.keys // 8) for _ in self.first_rows]
        for part, column in ((p, c) for p in reversed(range(tiling.q_parts)) for c in range(0, self._dim, 16)):
            q_offset = part * tiling.rows * stride + column // 2
            qs = [load_matrices(self._shared, first * stride + own_q + q_offset) for first in self.first_rows]
            for key in range(0, tiling.keys, 16):
                b = load_matrices(self._shared, own_k + (tiling.offsets[0] + key * stride + column // 2))
                for a, row in zip(qs, totals):
                    row[key // 8 : key // 8 + 2] = self._multiply(row[key // 8 : key // 8 + 2], a, b)
        return [_pairs(row) for row in totals]

    def add_pv(self, fragments: Sequence[Sequence[tuple[int, Value]]], rescales: Sequence[Sequence[Value]]) -> None:
        """Both arguments are for each tile of rows."""
        tiling = self._tiling
        promotes = self._precision.promotes
        stride = _stride(tiling.columns)
        own_v = self._lane % 16 * stride + self._lane // 16 * 4
        factors = [ir.pack([upper, upper, lower, lower]) for upper, lower in rescales]
        for column in range(0, tiling.columns, 16):
            first = own_v + (tiling.offsets[1] + column // 2)
            vs = {key: load_matrices(self._shared, first + key * stride, True) for key in range(0, tiling.keys, 16)}
            for ps, factor, row in zip(fragments, factors, self.results):
                results = row[column // 8 : column // 8 + 2]
                totals = [ir.splat(0.0, 4) if promotes else result.value * factor for result in results]
                for key, a in ps:
                    totals = self._multiply(totals, a, vs[key])
                for result, total in zip(results, totals):
                    result.value = ir.mad(result.value, factor, total) if promotes else total
