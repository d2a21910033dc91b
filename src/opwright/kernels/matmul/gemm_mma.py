"""Tensor core GEMM with warp-level MMA: `mma.sync` on CUDA, and cooperative matrices on Vulkan.

The workgroup's tile is divided among a grid of warps, each with its accumulators in registers. K tiles are double
buffered in shared memory, and prefetched through registers: while tile i is multiplied, tile i + 1 is converted to f16
(dequantised, if need be) and stored to the other buffer, and the global loads of tile i + 2 are in flight.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value
from opwright.ir.mma import mma_shape
from opwright.kernels import tuning
from opwright.kernels.core.sources import Quantized
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import CHUNK, Store, Transfer

#: Words of padding after each row in shared memory, against bank conflicts.
_PAD = 4

#: A warp's accumulators, as [along M][along N].
_Accumulators = list[list[ir.MmaAccumulator]]


class Tiling(NamedTuple):
    #: The workgroup's tile.
    m: int
    n: int
    k: int
    #: Its grid of warps.
    warps_m: int
    warps_n: int

    def threads(self, capabilities: Capabilities) -> int:
        return self.warps_m * self.warps_n * capabilities.subgroup_size

    @property
    def stride(self) -> int:
        """Words from row to row in shared memory."""
        return self.k // 2 + _PAD

    @property
    def shared_words(self) -> int:
        return 2 * (self.m + self.n) * self.stride

    def multiply(
        self, x: Matrix, w: Matrix, origin: tuple[Value, Value], shared: Array, lanes: int, store: Store
    ) -> None:
        """Compute and store the tile whose first M and N are `origin`."""
        _epilogue(_main_loop(x, w, origin, self, shared), self, shared, lanes, store)


def tilings(capabilities: Capabilities, quantized: bool) -> dict[Tiling, float]:
    """Those that fit the device, each with the relative time of a tile."""
    if capabilities.mma_shape is None or max(capabilities.mma_shape) > 16:
        return {}

    def fits(tiling: Tiling) -> bool:
        threads = tiling.threads(capabilities)
        accumulator_registers = tiling.m * tiling.n // threads * (1 if quantized else 2)
        return (
            4 * tiling.shared_words <= capabilities.shared_bytes
            and threads <= capabilities.max_group_size
            and accumulator_registers <= 128
        )

    speeds = {Tiling(*shape): speed for shape, speed in tuning.GEMM_MMA_SPEEDS.items()}
    return {tiling: tiling.m * tiling.n / speed for tiling, speed in speeds.items() if fits(tiling)}


def _warp_position(tiling: Tiling) -> tuple[Value, Value]:
    """This warp's place in the grid of warps, along M and along N."""
    warp = ir.thread_id() // ir.capabilities().subgroup_size
    return warp // tiling.warps_n, warp % tiling.warps_n


def _main_loop(x: Matrix, w: Matrix, origin: tuple[Value, Value], tiling: Tiling, shared: Array) -> _Accumulators:
    mma_m, mma_n, _ = mma_shape()
    k = x.source.shape[-1]
    pipeline = _Pipeline(x, w, origin, tiling, shared)
    mmas_m = tiling.m // tiling.warps_m // mma_m
    mmas_n = tiling.n // tiling.warps_n // mma_n

    def zeros() -> _Accumulators:
        return [[ir.MmaAccumulator() for _ in range(mmas_n)] for _ in range(mmas_m)]

    def accumulate(k_start: Int, k_stop: Int) -> _Accumulators:
        accumulators = zeros()
        for start in ir.loop(k_start, k_stop, tiling.k):
            pipeline.run(start, accumulators)
        return accumulators

    # Quantisation's own error is far above that of the tensor cores' rounding, so one accumulator is enough.
    if isinstance(w.source, Quantized):
        return accumulate(0, k)
    totals = zeros()
    interval = tile_loaders.promotion_interval(k)
    for base in ir.loop(0, k, interval):
        for total, part in zip(chain(*totals), chain(*accumulate(base, ir.minimum(base + interval, k)))):
            total.add(part)
    return totals


class _Pipeline:
    """The two buffers, each with the rows of `x` and then those of `w`, and the registers that prefetch for them."""

    def __init__(self, x: Matrix, w: Matrix, origin: tuple[Value, Value], tiling: Tiling, shared: Array) -> None:
        """Emits the prologue, which stores the first K tile and starts to load the second."""
        self._tiling = tiling
        self._shared = shared
        zero = ir.value_of(0)
        of_w = tile_loaders.transfers(w, origin[1], tiling.n, tiling.k)
        self._transfers = [each._replace(row_offset=tiling.m + each.row_offset) for each in of_w]
        self._transfers += tile_loaders.transfers(x, origin[0], tiling.m, tiling.k)
        first_tile = [each.load(zero) for each in self._transfers]
        self._prefetched = [[ir.Variable(word) for word in each.load(zero + tiling.k)] for each in self._transfers]
        for transfer, words in zip(self._transfers, first_tile):
            for chunk in range(transfer.chunks):
                self._store(transfer, words, chunk, zero, zero)

    def _store(self, transfer: Transfer, words: Sequence[Value], chunk: int, start: Value, buffer: Value) -> None:
        stride = self._tiling.stride
        index = buffer + (transfer.row * stride + transfer.k // 2) + (transfer.row_offset * stride + chunk * CHUNK // 2)
        self._shared.store(index, transfer.to_f16(words, chunk, start))

    def run(self, start: Value, accumulators: _Accumulators) -> None:
        """Multiply the K tile at `start`, and fill the other buffer with the next."""
        tiling = self._tiling
        shared = self._shared
        mma_m, mma_n, mma_k = mma_shape()
        mmas_m, mmas_n = len(accumulators), len(accumulators[0])
        stride = tiling.stride
        buffer_words = tiling.shared_words // 2
        steps = tiling.k // mma_k
        warp_m, warp_n = _warp_position(tiling)
        ir.barrier()
        buffer = start // tiling.k % 2 * buffer_words
        next_start = start + tiling.k
        loaded = [[word.value for word in words] for words in self._prefetched]
        for step in range(steps):
            a_index = buffer + step * (mma_k // 2) + warp_m * (mmas_m * mma_m * stride)
            b_index = buffer + step * (mma_k // 2) + (tiling.m + warp_n * mmas_n * mma_n) * stride
            b_fragments = [ir.load_fragment(shared, b_index + j * mma_n * stride, stride, "b") for j in range(mmas_n)]
            a_fragments = [ir.load_fragment(shared, a_index + i * mma_m * stride, stride, "a") for i in range(mmas_m)]
            # The next tile's stores, and the loads of the tile after it, are interleaved with the steps of MMAs.
            for number, (transfer, words, registers) in enumerate(zip(self._transfers, loaded, self._prefetched)):
                for chunk in range(transfer.chunks):
                    if (number + chunk) % steps == step:
                        self._store(transfer, words, chunk, next_start, buffer_words - buffer)
                if (number if transfer.chunks == 1 else 0) % steps == step:
                    for register, word in zip(registers, transfer.load(next_start + tiling.k)):
                        register.value = word
            for a, row in zip(a_fragments, accumulators):
                for b, accumulator in zip(b_fragments, row):
                    accumulator.mma(a, b)


def _epilogue(accumulators: _Accumulators, tiling: Tiling, shared: Array, lanes: int, store: Store) -> None:
    """A cooperative matrix's layout in registers is opaque, so results go through shared memory, an MMA's M at once."""
    mma_m, mma_n, _ = mma_shape()
    warp_m, warp_n = _warp_position(tiling)
    stride = tiling.n + 2 * _PAD
    warp_rows = tiling.m // tiling.warps_m
    ir.barrier()
    for i, fragments in enumerate(accumulators):

        def store_strip(items: Sequence[tuple[Value, Value, Value]], first_row: int = i * mma_m) -> None:
            store([(row // mma_m * warp_rows + first_row + row % mma_m, column, value) for row, column, value in items])

        for j, accumulator in enumerate(fragments):
            accumulator.store(shared, warp_m * (mma_m * stride) + (warp_n * len(fragments) + j) * mma_n, stride)
        ir.barrier()
        tile_loaders.epilogue_store(shared, (1, tiling.warps_m * mma_m, tiling.n), stride, lanes, 4, store_strip)
        ir.barrier()
