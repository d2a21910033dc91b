"""Mixed-input wgmma GEMM: quantised weights are dequantised straight into registers. Small tiles use split-K.

Only wgmma's A operand can come from registers, so the operands are swapped: a warpgroup computes a transposed tile, of
64 rows of weights by all the tile's tokens. `x` is the B operand, and goes through a ring that `cp.async` fills.

Each thread dequantises whole units (`weight_fragments.py`), and `x` is stored K-permuted to match.

Split-K is within a workgroup (CUTLASS's sliced-K): `split_k` warpgroups each take a slice of every K tile, and the
epilogue sums their accumulators through shared memory in a fixed order.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Operand, Value, async_copy, wgmma
from opwright.kernels.core.launch import Planner
from opwright.kernels.core.sources import Source, Stored
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.half_operands import scaled_to_f16
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.shared_tile import SharedTile
from opwright.kernels.matmul.tile_loaders import CHUNK, Step, Store, Transfer, emit
from opwright.kernels.matmul.weight_fragments import STEP_K, WeightLoader
from opwright.quant.formats import UNIT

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
        return self.split_k * STEP_K

    def threads(self, capabilities: Capabilities) -> int:
        return self.split_k * self.n // wgmma.M * wgmma.WARPGROUP

    @property
    def stage_words(self) -> int:
        return self.m * self.k // 2

    @property
    def shared_words(self) -> int:
        """The epilogue reuses the memory of the stages."""
        return max(self.stages * self.stage_words, self.split_k * self.m * (self.n + _PAD))

    def converted(self, planner: Planner, x: Source) -> tuple[Source, Stored]:
        """`x` as `multiply` reads it, and the scales of its rows."""
        return scaled_to_f16(planner, x, STEP_K, _KPermuted)

    def multiply(
        self, x: Matrix, w: Matrix, origin: tuple[Value, Value], shared: Array, lanes: int, store: Store
    ) -> None:
        """Compute and store the tile whose first M and N are `origin`. A split of K must be whole K tiles."""
        warpgroup = ir.thread_id() // wgmma.WARPGROUP
        stride = self.n + _PAD
        first_column = warpgroup // self.split_k * wgmma.M
        k_slice = warpgroup % self.split_k
        rows = [origin[1] + first_column + wgmma.pair_position(pair)[0] for pair in range(2)]
        accumulator = _main_loop(x, origin[0], w, rows, k_slice, self, shared)
        for number, pair in enumerate(accumulator.pairs()):
            column, row = wgmma.pair_position(number)  # the accumulator is transposed
            shared[ir.ramp(k_slice * self.m + row, 2) * stride + (first_column + column)] = ir.bitcast(pair, ir.u32)
        ir.barrier()
        tile_loaders.epilogue_store(shared, (self.split_k, self.m, self.n), stride, lanes, 8, store)


def tilings(capabilities: Capabilities, table: Mapping[Any, float]) -> dict[Tiling, float]:
    """Those of a table that fit the device, each with its time."""
    times = {Tiling(*shape): time for shape, time in table.items() if capabilities.wgmma}
    return {tiling: time for tiling, time in times.items() if 4 * tiling.shared_words <= capabilities.shared_bytes}


class _KPermuted(Stored):
    """Permutes K as it is written. Each step holds the first pair of each of its four units, then the second, etc."""

    def __setitem__(self, at: Int | Sequence[Int], value: Operand) -> None:
        *outer, ks = self._position(at)
        width = min(ks.lanes, 2)
        for lane in range(0, ks.lanes, width):
            k = ir.lane(ks, lane)
            permuted = k // STEP_K * STEP_K + k % UNIT // 2 * 8 + k // UNIT % 4 * 2 + k % 2
            part = ir.shuffle(ir.value_of(value), range(lane, lane + width))
            super().__setitem__((*outer, ir.ramp(permuted, width)), part)


def _stage(start: Value, tiling: Tiling) -> Value:
    """The first word of the stage that holds the K tile at `start`."""
    return start // tiling.k % tiling.stages * tiling.stage_words


def _copies(transfers: Sequence[Transfer], start: Value, tiling: Tiling, shared: Array) -> list[Step]:
    """The copies of the K tile at `start`, which fill with zeros past the end of K."""
    tile = SharedTile(shared, _stage(start, tiling), tiling.m, tiling.k, ir.f16)

    def copy(transfer: Transfer) -> None:
        index = tile.word(transfer.row, transfer.row_offset, transfer.column, 0)
        async_copy.copy_async(shared, index, transfer.load_dense(start), transfer.in_bounds(start))

    return [partial(copy, transfer) for transfer in transfers]


def _main_loop(
    x: Matrix, m0: Value, w: Matrix, rows: Sequence[Value], k_slice: Value, tiling: Tiling, shared: Array
) -> wgmma.Accumulator:
    first, stop = x.k_span or (0, x.source.shape[-1])
    weights = WeightLoader(w, rows, first + k_slice * STEP_K, stop, tiling.k)
    transfers = tile_loaders.transfers(x, m0, tiling.m, tiling.k)
    lookahead = tiling.stages - 2
    chunks = UNIT // CHUNK
    for stage in range(lookahead):
        emit(_copies(transfers, ir.value_of(first + stage * tiling.k), tiling, shared))
        async_copy.commit_copies()
    accumulator = wgmma.Accumulator(tiling.m)
    for start in ir.loop(ir.assume(first, multiple=tiling.k), stop, tiling.k, runs=True):
        loaded = weights.advance(start + k_slice * STEP_K)
        copies = _copies(transfers, start + lookahead * tiling.k, tiling, shared)
        own_slice = _stage(start, tiling) + k_slice * wgmma.operand_offset(0, STEP_K, tiling.m)
        for chunk in range(chunks):
            a = weights.fragments(loaded, chunk)
            if chunk == 0:
                async_copy.wait_copies(lookahead - 1)
                ir.barrier()
            b = (own_slice + wgmma.operand_offset(0, (2 * chunk + at) * wgmma.K, tiling.m) for at in range(2))
            accumulator.mma_async(shared, list(zip(a, b)))
            # Copies that the very next iteration needs are all issued in the first half of this one.
            emit(copies[chunk::chunks] if lookahead > 1 else copies[chunk::2] * (chunk < 2))
            wgmma.wait_mma(1)  # frees the registers of the chunk before
        async_copy.commit_copies()
    wgmma.wait_mma(0)
    async_copy.wait_copies(0)
    ir.barrier()
    return accumulator
