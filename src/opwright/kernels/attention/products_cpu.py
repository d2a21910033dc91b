"""The two products of FlashAttention's prefill on a CPU, Q K^T and P V: by FMAs, or on AMX tiles.

A *strip* is a few vectors of rows. Its Q, scores and accumulators are all stored transposed, with its rows along the
last axis.
"""

from collections.abc import Callable
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.ir.amx import SIDE, TILE_WORDS, K
from opwright.kernels import tuning
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.transpose import transpose
from opwright.kernels.matmul import bf16_planes_cpu as planes
from opwright.kernels.matmul.bf16_planes_cpu import Split, Tiles

#: The vectors of rows in a strip on AMX: a pair of tiles.
AMX_VECTORS = 2
#: Prefetches one of so many shares of the next block.
Prefetch = Callable[[Value, Int], None]


class _Left(NamedTuple):
    """The microkernel's left operand, whose elements are broadcast."""

    array: Array
    start: Value
    row_stride: int
    k_stride: int


class FmaProducts:
    """It holds float32 copies of a task's Q and of one block of K and V, and the task's accumulators."""

    def __init__(self, dim: int, v_dim: int, strips: int, vectors: int, block_keys: int, unit: int = 0) -> None:
        """A strip is as many `vectors` wide as the microkernel. Rows of K and V are padded to a multiple of `unit`."""
        self.vectors = vectors
        self.lanes = ir.capabilities().vector_lanes
        self.height = ir.capabilities().vector_registers // 4 if vectors > 1 else 8
        self.dim = dim
        self.v_dim = v_dim
        self.block_keys = block_keys
        self.strip_rows = self.vectors * self.lanes
        unit = unit or max(self.lanes, self.height)
        self.k_pitch, self.v_pitch = (ceil_div(extent, unit) * unit for extent in (dim, v_dim))
        self.keys, self.values = (ir.private(ir.f32, block_keys * pitch) for pitch in (self.k_pitch, self.v_pitch))
        self.queries = ir.private(ir.f32, strips * self.k_pitch * self.strip_rows)
        self.accumulators = ir.private(ir.f32, strips * self.v_pitch * self.strip_rows)
        self.scores = ir.private(ir.f32, block_keys * self.strip_rows)
        self.rescales = ir.private(ir.f32, self.strip_rows)

    def take_queries(self, row: Value) -> None:
        """Take a vector of rows of Q, from `row` on, which were copied to `keys`."""
        for column in ir.loop(0, self.dim, self.lanes):
            index = (row // self.strip_rows * self.k_pitch + column) * self.strip_rows + row % self.strip_rows
            self._transpose_square(self.keys, column, self.k_pitch, self.queries, index, self.strip_rows)

    def give_results(self, row: Value) -> None:
        """Copy a vector of rows of the accumulators, from `row` on, to `values`."""
        for column in ir.loop(0, self.v_dim, self.lanes):
            index = (row // self.strip_rows * self.v_pitch + column) * self.strip_rows + row % self.strip_rows
            self._transpose_square(self.accumulators, index, self.strip_rows, self.values, column, self.v_pitch)

    def take_block(self, count: Value) -> None:
        """So many rows were copied to `keys` and `values`."""

    def compute_scores(self, strip: Value, count: Value, prefetch: Prefetch) -> None:
        for key in ir.loop(0, count, self.height):
            prefetch(key // self.height, self.block_keys // self.height)
            keys = _Left(self.keys, key * self.k_pitch, self.k_pitch, 1)
            self._multiply(self.scores, key, self.dim, keys, self.queries, strip * self.strip_rows * self.k_pitch)

    def accumulate(self, strip: Value, count: Value, prefetch: Prefetch) -> None:
        """Rescale a strip's accumulators and add P V, where `scores` now holds P."""
        for column in ir.loop(0, self.v_dim, self.height):
            prefetch(column // self.height, ceil_div(self.v_dim, self.height))
            values = _Left(self.values, column, 1, self.v_pitch)
            self._multiply(self.accumulators, strip * self.v_pitch + column, count, values, self.scores, 0)

    def _transpose_square(self, source: Array, start: Value, pitch: int, target: Array, first: Value, to: int) -> None:
        for at, vector in enumerate(transpose([source.load(start + i * pitch, self.lanes) for i in range(self.lanes)])):
            target.store(first + at * to, vector)

    def _multiply(self, out: Array, first: Value, k_end: Int, left: _Left, right: Array, start: Int) -> None:
        """The microkernel: `out[first + i] = sum(left[i, k] * right[k])`, plus any rescaled accumulators."""
        lanes = self.lanes
        offsets = range(0, self.strip_rows, lanes)
        first, k_end = ir.cast(first, ir.i64), ir.cast(k_end, ir.i64)  # 64-bit indices let LLVM step pointers
        cells = [
            (at, first * self.strip_rows + (i * self.strip_rows + at)) for i in range(self.height) for at in offsets
        ]
        adds = out is self.accumulators
        starts = (out.load(cell, lanes) * self.rescales.load(at, lanes) if adds else 0.0 for at, cell in cells)
        totals = [ir.Variable(each, lanes) for each in starts]

        def step(k: Value) -> None:
            vectors = [right.load(k * self.strip_rows + start + offset, lanes) for offset in offsets]
            for at in range(self.height):
                scalar = left.array[k * left.k_stride + left.start + at * left.row_stride]
                for vector, total in zip(vectors, totals[at * self.vectors :]):
                    total.value = ir.mad(scalar, vector, total.value)

        for k in ir.loop(0, k_end - 1, 2):
            step(k)
            step(k + 1)
        with ir.when(k_end % 2 == 1):
            step(k_end - 1)
        for (_, cell), total in zip(cells, totals):
            out.store(cell, total.value)


class AmxProducts(FmaProducts):
    """Q, K, P and V all become planes of bf16, by one `split`."""

    def __init__(self, dim: int, v_dim: int, strips: int, split: Split) -> None:
        super().__init__(dim, v_dim, strips, AMX_VECTORS, tuning.FLASH_AMX_BLOCK_KEYS, K)
        self.split = split
        self.q_tiles = self._tiles(strips * self.strip_rows, self.k_pitch)
        self.k_tiles = self._tiles(self.block_keys, self.k_pitch)
        self.v_tiles = self._tiles(self.v_pitch, self.block_keys)
        self.p_tiles = self._tiles(self.strip_rows, self.block_keys)
        self.sums = ir.private(ir.f32, self.v_pitch * self.strip_rows)
        for at in ir.loop(0, self.keys.size if dim % K else 0, SIDE):  # the padding of Q and K
            self.keys.store(at, ir.splat(0.0, SIDE))

    def _tiles(self, rows: int, depth: int) -> Tiles:
        pitch = depth // K * self.split.planes * TILE_WORDS
        return Tiles(ir.private(ir.u32, rows // SIDE * pitch), 0, pitch, self.split.planes)

    def _pack_rows(self, tiles: Tiles, first: Int, count: Int) -> None:
        """From the first rows of `keys`, to the tiles from number `first` on."""
        for row in ir.loop(count):
            for step in ir.loop(self.k_pitch // K):
                halves = (self.keys.load(row * self.k_pitch + step * K + at, SIDE) for at in (0, SIDE))
                tiles.store_row(first + row // SIDE, step, row % SIDE, self.split.words(*halves))

    def _pack_pairs(self, tiles: Tiles, number: Int, step: Value, array: Array, start: Value, pitch: int) -> None:
        """A tile whose rows pair the keys of a step, from an array that has a row for each key."""
        for row in ir.loop(SIDE):
            halves = (array.load((step * K + row + at) * pitch + start, SIDE) for at in (0, SIDE))
            tiles.store_row(number, step, row, self.split.words(*halves))

    def _clear_after(self, array: Array, count: Value, pitch: int) -> None:
        """Zero the rows from `count` to the end of its step."""
        for at in ir.loop(count * pitch, (count + K - 1) // K * K * pitch, SIDE):
            array.store(at, ir.splat(0.0, SIDE))

    def take_queries(self, row: Value) -> None:
        self._pack_rows(self.q_tiles, row // SIDE, SIDE)
        for step in ir.loop(self.k_pitch // K):
            self.q_tiles.transpose(row // SIDE, step)

    def take_block(self, count: Value) -> None:
        self._pack_rows(self.k_tiles, 0, count)
        self._clear_after(self.values, count, self.v_pitch)
        for step in ir.loop((count + K - 1) // K):
            for number in ir.loop(self.v_pitch // SIDE):
                self._pack_pairs(self.v_tiles, number, step, self.values, number * SIDE, self.v_pitch)
                self.v_tiles.transpose(number, step)

    def compute_scores(self, strip: Value, count: Value, prefetch: Prefetch) -> None:
        for key in ir.loop(0, count, 2 * SIDE):
            prefetch(key // (2 * SIDE), self.block_keys // (2 * SIDE))
            operands = (self.k_tiles.after(key // SIDE), self.q_tiles.after(2 * strip))
            planes.multiply(*operands, self.k_pitch // K, self.scores, key * self.strip_rows)

    def accumulate(self, strip: Value, count: Value, prefetch: Prefetch) -> None:
        steps = (count + K - 1) // K
        self._clear_after(self.scores, count, self.strip_rows)
        for step in ir.loop(steps):
            for number in ir.loop(2):
                self._pack_pairs(self.p_tiles, number, step, self.scores, number * SIDE, self.strip_rows)
        for column in ir.loop(0, self.v_pitch, 2 * SIDE):
            prefetch(column // (2 * SIDE), self.v_pitch // (2 * SIDE))
            planes.multiply(
                self.v_tiles.after(column // SIDE), self.p_tiles, steps, self.sums, column * self.strip_rows
            )
        rescales = [self.rescales.load(half, SIDE) for half in (0, SIDE)]
        for at in ir.loop(0, self.v_dim * self.strip_rows, self.strip_rows):
            for half, rescale in zip((0, SIDE), rescales):
                cell = strip * self.v_pitch * self.strip_rows + at + half
                total = ir.mad(self.accumulators.load(cell, SIDE), rescale, self.sums.load(at + half, SIDE))
                self.accumulators.store(cell, total)
