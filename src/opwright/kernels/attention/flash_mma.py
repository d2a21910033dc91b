"""FlashAttention-2 on tensor cores whose MMA has an opaque layout, as cooperative matrices do. It serves prefill.

A workgroup has four warps, each with one MMA's M of rows, whose Q fragments stay in registers. It loads each block of K
and V into shared memory, and computes S = Q K^T, the online softmax, and P V. No thread knows which elements of a
fragment it has, so S, P and P V all pass through shared memory.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import inf
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value, math
from opwright.ir.mma import mma_shape
from opwright.kernels import tuning
from opwright.kernels.attention.problem import Attention, finite, plan_combine
from opwright.kernels.attention.tile_rows import Row, probability_parts, query_parts
from opwright.kernels.attention.tiles import Grid, Item, Precision, divided, readable_cache
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.sources import Source
from opwright.kernels.matmul import float_parts, tile_loaders
from opwright.kernels.matmul.shared_tile import SharedTile, tile_words
from opwright.kernels.matmul.tile_loaders import CHUNK
from opwright.sizes import gcd

_WARPS = 4
#: Q passes through shared memory in strips of this many columns. Head dimensions are padded to a multiple of it.
_STRIP = 32
#: Words of padding after each row of accumulators in shared memory, against bank conflicts.
_PAD = 4


class Tiling(NamedTuple):
    rows: int
    keys: int
    #: Q and K's columns, and a workgroup's columns of V.
    dim: int
    columns: int

    def words(self, capabilities: Capabilities, precision: Precision) -> tuple[int, int]:
        """Of the two shared arrays. The first holds a block of K and then one of V, and the second all else in turn."""
        kv = tile_words(capabilities, self.keys, max(self.dim, self.columns)) * precision.kv_parts
        strip = tile_words(capabilities, self.rows, max(self.keys, _STRIP))
        return kv, max(strip, self.rows * (self.keys + _PAD))


def choose_tiling(capabilities: Capabilities, problem: Attention, precision: Precision) -> Tiling | None:
    """The one with the largest block of keys that fits shared memory."""
    shape = capabilities.mma_shape
    warp_size = capabilities.subgroup_size
    if shape is None or max(shape) > 16 or not shape[0] <= warp_size <= 4 * shape[0]:
        return None
    slices = ceil_div(problem.v.shape[-1], tuning.FLASH_MMA_MAX_COLUMNS)
    widths = (ceil_div(problem.q.shape[-1], _STRIP) * _STRIP, ceil_div(problem.v.shape[-1], slices * _STRIP) * _STRIP)
    for keys in tuning.for_device(capabilities, "FLASH_MMA_BLOCK_KEYS"):
        tiling = Tiling(_WARPS * shape[0], keys, *widths)
        fits = 4 * sum(tiling.words(capabilities, precision)) <= capabilities.shared_bytes
        if fits and _WARPS * warp_size <= capabilities.max_group_size and keys * shape[0] >= CHUNK * warp_size:
            return tiling
    return None


def plan(planner: Planner, problem: Attention, precision: Precision, tiling: Tiling) -> None:
    k, v = readable_cache(planner, problem, precision, tiling.keys)
    arguments, bound, grid, items, partial = divided(planner, problem, tiling.rows, tiling.columns, tiling.keys, 1)
    spec = (bound, bind(k, arguments), bind(v, arguments), precision, tiling, grid.boxed(k, v))
    threads = _WARPS * planner.capabilities.subgroup_size
    planner.launch("tile attention", _kernel, spec, arguments, items, threads, problem.terms)
    plan_combine(planner, problem, partial)


class _Thread:
    """A thread's part in the softmax. Up to four threads of a warp share a row, and take its chunks in turn."""

    def __init__(self, shared: Array, precision: Precision, tiling: Tiling) -> None:
        mma_m = mma_shape()[0]
        warp_size = ir.capabilities().subgroup_size
        self._shared = shared
        self._dtype = precision.dtype
        self._tiling = tiling
        self._per_row = warp_size // mma_m
        self._warp_row = ir.thread_id() // warp_size * mma_m
        self._first = ir.thread_id() % warp_size // mma_m * CHUNK
        self.row = self._warp_row + ir.thread_id() % mma_m

    def chunks(self, width: int) -> list[Value]:
        """The first column of each of this thread's chunks."""
        return [self._first + start for start in range(0, width, self._per_row * CHUNK)]

    def reduce_row(self, values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all of a row's values."""
        total = ir.reduce_lanes(reduce(combine, values), combine)
        for step in range(self._per_row.bit_length() - 1):
            total = combine(total, ir.shuffle_xor(total, mma_shape()[0] << step))
        return total

    def fragments(self, chunks: Sequence[Value], strip: int) -> list[Value]:
        """Turn the words of this thread's chunks into the warp's A fragments, a strip of columns at a time."""
        tile = SharedTile(self._shared, 0, self._tiling.rows, strip, self._dtype)
        columns = self.chunks(strip)
        found = []
        for first in range(0, len(chunks), len(columns)):
            for column, words in zip(columns, chunks[first:]):
                self._shared.store(tile.word(self.row, 0, column, 0), words)
            ir.barrier()
            found += [tile.fragment(self._warp_row, 0, 0, k, "a") for k in range(0, strip, mma_shape()[2])]
            ir.barrier()
        return found

    def read_back(self, accumulators: Sequence[ir.MmaAccumulator]) -> list[Value]:
        """This thread's chunks of the warp's accumulators, which are at most a block of keys wide."""
        mma_n = mma_shape()[1]
        stride = self._tiling.keys + _PAD
        for number, accumulator in enumerate(accumulators):
            accumulator.store(self._shared, self._warp_row * stride + number * mma_n, stride)
        ir.barrier()
        chunks = [self._shared.load(self.row * stride + at, CHUNK) for at in self.chunks(mma_n * len(accumulators))]
        ir.barrier()
        return [ir.bitcast(chunk, ir.f32) for chunk in chunks]


def _kernel(problem: Attention, k: Source, v: Source, precision: Precision, tiling: Tiling, grid: Grid) -> None:
    grid.prefetch_sequence(problem, ir.group_id())
    item = grid.item(problem, ir.group_id())
    kv_shared, other_shared = (ir.shared(ir.u32, size) for size in tiling.words(ir.capabilities(), precision))
    thread = _Thread(other_shared, precision, tiling)
    row = Row(problem, item, thread.row)
    chunks = [row.query(column, CHUNK) for column in thread.chunks(tiling.dim)]
    parts, q_scale = query_parts(chunks, precision, thread.reduce_row)
    queries = [thread.fragments(part, _STRIP) for part in zip(*parts)]
    row_max = ir.Variable(-inf)
    denominator = ir.Variable(0.0)
    accumulators = [ir.Variable(0.0, CHUNK) for _ in thread.chunks(tiling.columns)]
    for block in ir.loop(item.blocks):
        base = item.first_key(block)
        k_tiles = _load(
            k, item, (base, 0), SharedTile(kv_shared, 0, tiling.keys, tiling.dim, precision.dtype), precision
        )
        logits = []
        for column, qk in zip(thread.chunks(tiling.keys), thread.read_back(_qk(queries, k_tiles))):
            keys = ir.ramp(base + column, CHUNK)
            qk = qk if q_scale is None else qk * q_scale
            logit = problem.score.function((*row.at, ir.maximum(keys, 0)), qk, *problem.operands)
            logits.append(ir.where((keys >= row.keys[0]) & (keys < row.keys[1]), logit, -inf))
        old_max = row_max.value
        row_max.value = ir.maximum(thread.reduce_row(logits, ir.maximum), old_max)
        new_max = finite(row_max.value)
        rescale = math.exp_nonpositive(old_max - new_max)
        ps = [math.exp_nonpositive(x - new_max) * precision.p_scale for x in logits]
        denominator.value = ir.mad(denominator.value, rescale, thread.reduce_row(ps, Value.__add__))
        fragments = [
            thread.fragments(part, tiling.keys) for part in zip(*(probability_parts(p, precision) for p in ps))
        ]
        v_tile = SharedTile(kv_shared, 0, tiling.keys, tiling.columns, precision.dtype)
        v_tiles = _load(v, item, (base, item.first_column), v_tile, precision)
        for accumulator, pv in zip(accumulators, _pv(fragments, v_tiles, thread)):
            accumulator.value = ir.mad(accumulator.value, rescale, pv)
    write = problem.writer(row.at, item.split, row_max.value, denominator.value, precision.p_scale)
    for column, accumulator in zip(thread.chunks(tiling.columns), accumulators):
        row.store(write, item.first_column + column, accumulator.value)


def _load(
    source: Source, item: Item, corner: tuple[Value, Int], first: SharedTile, precision: Precision
) -> list[SharedTile]:
    """Load a block, with a tile for each part."""
    shape = (first.rows, first.columns)
    words = tile_words(ir.capabilities(), *shape)
    tiles = [first._replace(first=part * words) for part in range(precision.kv_parts)]
    for tile, outer in zip(tiles, item.outers(len(tiles))):
        matrix, row = item.block(source, outer, corner[0])
        width = gcd(tile.columns, 64)
        steps = tile_loaders.fill(matrix, (row, corner[1]), shape, width, ir.group_size(), tile.array, tile.word)
        tile_loaders.emit(steps)
    tile_loaders.join()
    return tiles


def _qk(queries: Sequence[Sequence[Value]], k_tiles: Sequence[SharedTile]) -> list[ir.MmaAccumulator]:
    _, mma_n, mma_k = mma_shape()
    accumulators = [ir.MmaAccumulator() for _ in range(0, k_tiles[0].rows, mma_n)]
    for q_part, k_part in float_parts.terms(len(queries), len(k_tiles)):
        for (step, a), (number, accumulator) in product(enumerate(queries[q_part]), enumerate(accumulators)):
            accumulator.mma(a, k_tiles[k_part].fragment(0, number * mma_n, 0, step * mma_k, "b"))
    return accumulators


def _pv(ps: Sequence[Sequence[Value]], v_tiles: Sequence[SharedTile], thread: _Thread) -> list[Value]:
    """This thread's chunks of one block's P V."""
    _, mma_n, mma_k = mma_shape()
    _, _, keys, width, _ = v_tiles[0]
    results: list[Value] = []
    for start in range(0, width, keys):
        columns = range(start, min(start + keys, width), mma_n)
        accumulators = [ir.MmaAccumulator() for _ in columns]
        for p_part, v_part in float_parts.terms(len(ps), len(v_tiles)):
            for (step, a), (column, accumulator) in product(enumerate(ps[p_part]), zip(columns, accumulators)):
                accumulator.mma(a, v_tiles[v_part].fragment(0, step * mma_k, 0, column, "b_transposed"))
        results += thread.read_back(accumulators)
    return results
