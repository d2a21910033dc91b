"""Tensor core GEMM with warp-level MMA: `mma.sync` on CUDA, and cooperative matrices on Vulkan.

The workgroup's tile is divided among a grid of warps, each with its accumulators in registers. K tiles go round a ring
of stages in shared memory, as they lie in global memory, transposed or not. From sm_80 on, `cp.async` fills the ring.
Elsewhere, and for quantised weights, tiles are prefetched through registers. While tile i is multiplied,
tile i + 1 is converted and stored to the other stage, and the global loads of tile i + 2 are in flight.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Value, async_copy
from opwright.ir.mma import mma_shape
from opwright.kernels import tuning
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.shared_tile import SharedTile, tile_words
from opwright.kernels.matmul.tile_loaders import CHUNK, Step, Store, Transfer

#: Words of padding after each row of results in shared memory, against bank conflicts.
_PAD = 8
_LARGEST_MMA = 16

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
    #: More than two are filled by `cp.async`. One leaves room for the widest K tile, and costs a second barrier.
    stages: int
    #: The accumulators are added into a second set at intervals.
    promotes: bool
    #: The room for a K tile of each operand, either way round.
    x_words: int
    w_words: int

    def threads(self, capabilities: Capabilities) -> int:
        return self.warps_m * self.warps_n * capabilities.subgroup_size

    @property
    def stage_words(self) -> int:
        return self.x_words + self.w_words

    @property
    def shared_words(self) -> int:
        """The epilogue reuses the memory of the stages."""
        return max(self.stages * self.stage_words, self.warps_m * _LARGEST_MMA * (self.n + _PAD))

    def multiply(
        self, x: Matrix, w: Matrix, origin: tuple[Value, Value], shared: Array, lanes: int, store: Store
    ) -> None:
        """Compute and store the tile whose first M and N are `origin`."""
        _epilogue(_main_loop(x, w, origin, self, shared), self, shared, lanes, store)


def tilings(capabilities: Capabilities, promotes: bool, copies: bool) -> dict[Tiling, float]:
    """Those that fit the device, each with its time. With `copies` they use `cp.async`."""
    if capabilities.mma_shape is None or max(capabilities.mma_shape) > _LARGEST_MMA:
        return {}

    def fits(tiling: Tiling) -> bool:
        threads = tiling.threads(capabilities)
        accumulator_registers = tiling.m * tiling.n // threads * (1 + promotes)
        return (
            4 * tiling.shared_words <= capabilities.shared_bytes
            and threads <= capabilities.max_group_size
            and accumulator_registers <= 128
        )

    table = tuning.for_device(capabilities, "GEMM_MMA_ASYNC_TIMES" if copies else "GEMM_MMA_TIMES")

    def room(rows: int, k: int) -> int:
        return max(tile_words(capabilities, rows, k), tile_words(capabilities, k, rows))

    times = {
        Tiling._make((*shape, promotes, room(shape[0], shape[2]), room(shape[1], shape[2]))): time
        for shape, time in table.items()
    }
    return {tiling: time for tiling, time in times.items() if fits(tiling)}


def _warp_position(tiling: Tiling) -> tuple[Value, Value]:
    """This warp's place in the grid of warps, along M and along N."""
    warp = ir.thread_id() // ir.capabilities().subgroup_size
    return warp // tiling.warps_n, warp % tiling.warps_n


def _main_loop(x: Matrix, w: Matrix, origin: tuple[Value, Value], tiling: Tiling, shared: Array) -> _Accumulators:
    mma_m, mma_n, _ = mma_shape()
    assert x.k_span is not None
    first, last = map(ir.value_of, x.k_span)
    tiles = (
        _Tile(x, origin[0], tiling.m, 0, tiling, shared),
        _Tile(w, origin[1], tiling.n, tiling.x_words, tiling, shared),
    )
    pipeline = (_AsyncPipeline if tiling.stages > 2 else _RegisterPipeline)(tiles, first, tiling)

    def zeros() -> _Accumulators:
        mmas_n = tiling.n // tiling.warps_n // mma_n
        return [[ir.MmaAccumulator() for _ in range(mmas_n)] for _ in range(tiling.m // tiling.warps_m // mma_m)]

    def accumulate(k_start: Value, k_stop: Value) -> _Accumulators:
        accumulators = zeros()
        for start in ir.loop(k_start, k_stop, tiling.k, runs=True):
            _multiply_tile(tiles, start, pipeline.advance(start), accumulators, tiling)
        return accumulators

    if tiling.promotes:
        totals = zeros()
        interval = tile_loaders.promotion_interval(x.source.shape[-1])
        for base in ir.loop(first, last, interval, runs=True):
            for total, part in zip(chain(*totals), chain(*accumulate(base, ir.minimum(base + interval, last)))):
                total.add(part)
    else:
        totals = accumulate(first, last)
    if tiling.stages > 2:
        async_copy.wait_copies(0)
    return totals


class _Tile:
    """One operand's part of each stage, which starts `base` words into it."""

    def __init__(self, matrix: Matrix, first_row: Value, rows: int, base: int, tiling: Tiling, shared: Array) -> None:
        self.transfers = tile_loaders.transfers(matrix, first_row, rows, tiling.k)
        self._transposed = matrix.transposed
        self._tiling = tiling
        shape = (tiling.k, rows) if matrix.transposed else (rows, tiling.k)
        self._first = SharedTile(shared, base, *shape, matrix.source.dtype if matrix.source.dtype.is_half else ir.f16)

    def _stage(self, start: Value) -> SharedTile:
        stage = start // self._tiling.k % self._tiling.stages
        return self._first._replace(first=stage * self._tiling.stage_words + self._first.first)

    def _index(self, transfer: Transfer, chunk: int, start: Value) -> Value:
        return self._stage(start).word(transfer.row, transfer.row_offset, transfer.column, chunk * CHUNK)

    def store(self, transfer: Transfer, words: Sequence[Value], chunk: int, start: Value) -> None:
        self._first.array.store(self._index(transfer, chunk, start), transfer.to_halves(words, chunk, start))

    def copy(self, transfer: Transfer, start: Value) -> None:
        if transfer.can_copy(start):
            index = self._index(transfer, 0, start)
            async_copy.copy_async(self._first.array, index, transfer.load_dense(start), transfer.in_bounds(start))
        else:
            self.store(transfer, transfer.load(start), 0, start)

    def fragment(self, start: Value, warp_row: Value, row: int, k: int, is_a: bool) -> Value:
        """The fragment at `warp_row + row` and `k` in the K tile at `start`."""
        if self._transposed:
            return self._stage(start).fragment(0, k, warp_row, row, "a_transposed" if is_a else "b_transposed")
        return self._stage(start).fragment(warp_row, row, 0, k, "a" if is_a else "b")


class _AsyncPipeline:
    def __init__(self, tiles: Sequence[_Tile], first: Value, tiling: Tiling) -> None:
        """Emits the prologue, which starts to fill all the stages but one."""
        self._tiles = tiles
        self._tiling = tiling
        for stage in range(tiling.stages - 1):
            tile_loaders.emit(self._copies(first + stage * tiling.k))

    def _copies(self, start: Value) -> list[Step]:
        copies: list[Step] = [partial(tile.copy, each, start) for tile in self._tiles for each in tile.transfers]
        return [*copies, async_copy.commit_copies]

    def advance(self, start: Value) -> list[Step]:
        """Wait for the K tile at `start`. Returns the steps that refill the stage before it."""
        async_copy.wait_copies(self._tiling.stages - 2)
        ir.barrier()
        return self._copies(start + (self._tiling.stages - 1) * self._tiling.k)


class _RegisterPipeline:
    def __init__(self, tiles: Sequence[_Tile], first: Value, tiling: Tiling) -> None:
        """Emits the prologue, which stores the first K tile and starts to load the second."""
        self._k = tiling.k
        self._transfers = [(tile, transfer) for tile in reversed(tiles) for transfer in tile.transfers]
        loaded = [each.load(first) for _, each in self._transfers]
        self._prefetched = [[ir.Variable(word) for word in each.load(first + self._k)] for _, each in self._transfers]
        for (tile, transfer), words in zip(self._transfers, loaded):
            for chunk in range(transfer.chunks):
                tile.store(transfer, words, chunk, first)

    def advance(self, start: Value) -> list[Step]:
        """Wait for the K tile at `start`. Returns the steps that store the next, and load the one after that."""

        def prefetch(transfer: Transfer, registers: Sequence[ir.Variable]) -> None:
            for register, word in zip(registers, transfer.load(start + 2 * self._k)):
                register.value = word

        ir.barrier()
        steps: list[Step] = []
        for (tile, transfer), registers in zip(self._transfers, self._prefetched):
            words = [register.value for register in registers]
            stores = [partial(tile.store, transfer, words, chunk, start + self._k) for chunk in range(transfer.chunks)]
            steps += [stores[0], partial(prefetch, transfer, registers), *stores[1:]]
        return steps


def _multiply_tile(
    tiles: Sequence[_Tile], start: Value, steps: Sequence[Step], accumulators: _Accumulators, tiling: Tiling
) -> None:
    """The MMAs of the K tile at `start`, with the pipeline's steps spread among them."""
    mma_m, mma_n, mma_k = mma_shape()
    rows = range(0, tiling.m // tiling.warps_m, mma_m)
    columns = range(0, tiling.n // tiling.warps_n, mma_n)
    warp_m, warp_n = _warp_position(tiling)
    for k in range(0, tiling.k, mma_k):
        b_fragments = [tiles[1].fragment(start, warp_n * columns.stop, column, k, is_a=False) for column in columns]
        a_fragments = [tiles[0].fragment(start, warp_m * rows.stop, row, k, is_a=True) for row in rows]
        tile_loaders.emit(steps[len(steps) * k // tiling.k : len(steps) * (k + mma_k) // tiling.k])
        for a, row_of_accumulators in zip(a_fragments, accumulators):
            for b, accumulator in zip(b_fragments, row_of_accumulators):
                accumulator.mma(a, b)


def _epilogue(accumulators: _Accumulators, tiling: Tiling, shared: Array, lanes: int, store: Store) -> None:
    """A cooperative matrix's layout in registers is opaque, so results go through shared memory, an MMA's M at once."""
    mma_m, mma_n, _ = mma_shape()
    warp_m, warp_n = _warp_position(tiling)
    stride = tiling.n + _PAD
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
