"""Mixed-input wgmma GEMM: quantised weights are dequantised straight into registers. Small tiles use split-K.

Only wgmma's A operand can come from registers, so the operands are swapped: a warpgroup computes a transposed tile, of
64 rows of weights by all the tile's tokens. `x` is the B operand, and goes through `gemm_wgmma`'s `cp.async` ring.

In an A fragment four threads share a row, and each holds every fourth pair of K. Here each dequantises a whole unit of
32 consecutive weights instead, and `x` is stored K-permuted to match, which leaves the dot product as it is.

Split-K is within a workgroup (CUTLASS's sliced-K): `split_k` warpgroups each take a slice of every K tile, and the
epilogue sums their accumulators through shared memory in a fixed order. K is never split between workgroups.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Operand, Value, wgmma
from opwright.kernels import tuning
from opwright.kernels.core.sources import Quantized, Stored
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.gemm_wgmma import TileLoader, emit, stage_offset
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import CHUNK, Store
from opwright.quant.formats import UNIT

#: The K that one warpgroup takes of each stage: a unit for each of the four threads that share a row.
SLICE_K = 4 * UNIT
#: Words of padding after each row of accumulators in shared memory, against bank conflicts.
_PAD = 4


class Tiling(NamedTuple):
    #: The workgroup's tile: tokens, and rows of weights.
    m: int
    n: int
    #: Warpgroups that split K for the same rows of weights, so that a small tile still gives an SM enough warps.
    split_k: int
    stages: int

    @property
    def k(self) -> int:
        return self.split_k * SLICE_K

    def threads(self, capabilities: Capabilities) -> int:
        return self.split_k * self.n // wgmma.M * wgmma.WARPGROUP

    @property
    def stage_words(self) -> int:
        return self.m * self.k // 2

    @property
    def shared_words(self) -> int:
        """The epilogue reuses the memory of the stages."""
        return max(self.stages * self.stage_words, self.split_k * self.m * (self.n + _PAD))

    def multiply(
        self, x: Matrix, w: Matrix, origin: tuple[Value, Value], shared: Array, lanes: int, store: Store
    ) -> None:
        """Compute and store the tile whose first M and N are `origin`."""
        warpgroup = ir.thread_id() // wgmma.WARPGROUP
        stride = self.n + _PAD
        first_column = warpgroup // self.split_k * wgmma.M
        k_slice = warpgroup % self.split_k
        weights = _WeightLoader(w, origin[1] + first_column, k_slice, self)
        accumulator = _main_loop(x, origin[0], weights, k_slice, self, shared)
        for number, pair in enumerate(accumulator.pairs()):
            column, row = wgmma.pair_position(number)  # the accumulator is transposed
            shared[ir.ramp(k_slice * self.m + row, 2) * stride + (first_column + column)] = ir.bitcast(pair, ir.u32)
        ir.barrier()
        tile_loaders.epilogue_store(shared, (self.split_k, self.m, self.n), stride, lanes, 8, store)


def tilings(capabilities: Capabilities) -> dict[Tiling, float]:
    """Those that fit the device, each with the time of a tile."""
    times = {Tiling(*shape): time for shape, time in tuning.GEMM_WGMMA_DEQUANT_TIMES.items()}
    return {tiling: time for tiling, time in times.items() if 4 * tiling.shared_words <= capabilities.shared_bytes}


class KPermuted(Stored):
    """Permutes K as it is written. Each slice holds the first pair of each of its four units, then the second, etc."""

    def __setitem__(self, at: Int | Sequence[Int], value: Operand) -> None:
        *outer, ks = self._position(at)
        assert ks.lanes % 2 == 0
        for lane in range(0, ks.lanes, 2):
            k = ir.lane(ks, lane)
            permuted = k // SLICE_K * SLICE_K + k % UNIT // 2 * 8 + k // UNIT % 4 * 2
            super().__setitem__((*outer, ir.ramp(permuted, 2)), ir.shuffle(ir.value_of(value), (lane, lane + 1)))


class _WeightLoader:
    """Loads this thread's unit of each of its two rows of the A fragment into registers, one K tile ahead."""

    def __init__(self, w: Matrix, first_row: Value, k_slice: Value, tiling: Tiling) -> None:
        assert isinstance(w.source, Quantized)
        self._packing = w.source.packing
        self._tile_k = tiling.k
        positions = (w.at(first_row + wgmma.pair_position(pair)[0]) for pair in range(2))
        self._rows = [w.source.row(w.source.number(at)) for at in positions]
        self._unit = k_slice * 4 + ir.thread_id() % 4
        self._prefetched = [[ir.Variable(word) for word in words] for words in self._load(0)]

    def _load(self, start: Int) -> list[list[Value]]:
        """Past the end of K this loads the last unit again. That is harmless, since `x` is filled with zeros there."""
        return [row.load(ir.minimum(start // UNIT + self._unit, self._packing.units - 1)) for row in self._rows]

    def advance(self, start: Value) -> list[list[Value]]:
        """Return the raw words of the K tile at `start`, and start to load the next."""
        loaded = [[word.value for word in words] for words in self._prefetched]
        for registers, words in zip(self._prefetched, self._load(start + self._tile_k)):
            for register, word in zip(registers, words):
                register.value = word
        return loaded

    def fragments(self, loaded: Sequence[Sequence[Value]], chunk: int) -> list[Value]:
        """Dequantise one chunk of both rows, which makes the A fragments of two wgmmas."""
        rows = [tile_loaders.dequantize(self._packing, words, chunk * CHUNK) for words in loaded]
        return [ir.pack([ir.lane(row, at + word) for word in range(2) for row in rows]) for at in (0, 2)]


def _main_loop(
    x: Matrix, m0: Value, weights: _WeightLoader, k_slice: Value, tiling: Tiling, shared: Array
) -> wgmma.Accumulator:
    x_loader = TileLoader(x, m0, tiling.m, 0, tiling, shared)
    lookahead = tiling.stages - 2
    chunks = UNIT // CHUNK
    assert x_loader.is_async
    for stage in range(lookahead):
        emit(x_loader.async_copies(ir.value_of(stage * tiling.k)))
        wgmma.commit_copies()
    accumulator = wgmma.Accumulator(tiling.m)
    for start in ir.loop(0, x.source.shape[-1], tiling.k, runs=True):
        loaded = weights.advance(start)
        copies = x_loader.async_copies(start + lookahead * tiling.k)
        own_slice = stage_offset(start, tiling) + k_slice * wgmma.operand_offset(0, SLICE_K, tiling.m)
        for chunk in range(chunks):
            a = weights.fragments(loaded, chunk)
            if chunk == 0:
                wgmma.wait_copies(lookahead - 1)
                ir.barrier()
            b = (own_slice + wgmma.operand_offset(0, (2 * chunk + at) * wgmma.K, tiling.m) for at in range(2))
            accumulator.mma_async(shared, list(zip(a, b)))
            # Copies that the very next iteration needs are all issued in the first half of this one.
            emit(copies[chunk::chunks] if lookahead > 1 else copies[chunk::2] * (chunk < 2))
            wgmma.wait_mma(1)  # frees the registers of the chunk before
        wgmma.commit_copies()
    wgmma.wait_mma(0)
    wgmma.wait_copies(0)
    ir.barrier()
    return accumulator
