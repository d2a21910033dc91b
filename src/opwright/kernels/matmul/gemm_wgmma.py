"""The wgmma GEMM: Hopper's asynchronous tensor cores, fed by a multi-stage `cp.async` pipeline.

The tile's rows are divided among warpgroups, and both operands are read from shared memory with the 128-byte swizzle.
There is no TMA and no warp specialisation: every thread both copies and multiplies. The stages form a ring, in which
one is being multiplied, the wgmmas of the one before may still be in flight, and the rest are being filled.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from opwright import ir
from opwright.ir import Array, Capabilities, Value, wgmma
from opwright.kernels import tuning
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import CHUNK, Store, Transfer

#: Words of padding after each row of accumulators in shared memory, against bank conflicts.
_PAD = 8

#: Emits one copy or store into a stage. They are deferred so that they can be interleaved with the wgmmas.
_CopyStep = Callable[[], None]


class Tiling(NamedTuple):
    #: The workgroup's tile. A stage holds one K tile of both operands.
    m: int
    n: int
    k: int
    stages: int
    warpgroups: int
    #: A stage's wgmmas are issued in this many batches, with a share of the copy steps after each.
    batches: int

    def threads(self, capabilities: Capabilities) -> int:
        return self.warpgroups * wgmma.WARPGROUP

    @property
    def stage_words(self) -> int:
        return (self.m + self.n) * self.k // 2

    @property
    def shared_words(self) -> int:
        """The epilogue reuses the memory of the stages."""
        return max(self.stages * self.stage_words, self.m * (self.n + _PAD))

    def multiply(
        self, x: Matrix, w: Matrix, origin: tuple[Value, Value], shared: Array, lanes: int, store: Store
    ) -> None:
        """Compute and store the tile whose first M and N are `origin`."""
        totals = _main_loop(x, w, origin, self, shared)
        stride = self.n + _PAD
        for first_row, pairs in zip(_first_rows(self), totals):
            for number, pair in enumerate(pairs):
                row, column = wgmma.pair_position(number)
                shared.store((first_row + row) * stride + column, ir.bitcast(pair.value, ir.u32))
        ir.barrier()
        tile_loaders.epilogue_store(shared, (1, self.m, self.n), stride, lanes, 8, store)


def tilings(capabilities: Capabilities) -> dict[Tiling, float]:
    """Those that fit the device, each with the time of a tile."""
    times = {Tiling(*shape): time for shape, time in tuning.GEMM_WGMMA_TIMES.items()}
    return {tiling: time for tiling, time in times.items() if 4 * tiling.shared_words <= capabilities.shared_bytes}


def _first_rows(tiling: Tiling) -> list[Value]:
    """The tile's row at which each of this warpgroup's accumulators starts."""
    rows = tiling.m // tiling.warpgroups
    return [ir.thread_id() // wgmma.WARPGROUP * rows + row for row in range(0, rows, wgmma.M)]


class _Ring(Protocol):
    @property
    def k(self) -> int: ...
    @property
    def stages(self) -> int: ...
    @property
    def stage_words(self) -> int: ...


class TileLoader:
    """Fills one operand's part of each stage, which starts `base` words into it.

    Aligned, K-major f16 goes by async copy. Anything else (quantised, strided or computed) is loaded into registers
    one stage ahead, converted and stored. So of `async_copies` and `register_stores`, one is always empty.
    """

    def __init__(self, matrix: Matrix, first_row: Value, rows: int, base: int, tiling: _Ring, shared: Array) -> None:
        self._rows = rows
        self._base = base
        self._tiling = tiling
        self._shared = shared
        transfers = tile_loaders.transfers(matrix, first_row, rows, tiling.k)
        zero = ir.value_of(0)
        assert all(each.row_offset % 8 == 0 for each in transfers), "a thread's rows must have the same swizzle"
        # Stands for the main loop's counter, of which all that is known is that it is a multiple of the K tile.
        any_start = ir.assume(ir.Variable(0).value, 0, None, tiling.k)
        probe = transfers[0]
        self.is_async = probe.chunks == 1 and all(wgmma.can_copy(probe.load_dense(at)) for at in (zero, any_start))
        self._async = transfers if self.is_async else []
        self._via_registers = [] if self.is_async else transfers
        self.prologue_stores = self._stores([each.load(zero) for each in self._via_registers], zero)
        self._prefetched = [[ir.Variable(word) for word in each.load(zero + tiling.k)] for each in self._via_registers]

    def _index(self, transfer: Transfer, chunk: int, start: Value) -> Value:
        stage = stage_offset(start, self._tiling)
        index = stage + wgmma.swizzled(transfer.row, transfer.k + chunk * CHUNK, self._rows)
        return index + (self._base + transfer.row_offset * wgmma.ROW_WORDS)

    def async_copies(self, start: Value) -> list[_CopyStep]:
        """The copies of the K tile at `start`, which fill with zeros past the end of K."""

        def copy(transfer: Transfer) -> None:
            index = self._index(transfer, 0, start)
            wgmma.copy_async(self._shared, index, transfer.load_dense(start), transfer.in_bounds(start))

        return [partial(copy, transfer) for transfer in self._async]

    def register_stores(self, start: Value) -> list[_CopyStep]:
        """The stores of the prefetched K tile, which is at `start`. The loads of the next are emitted at once."""
        loaded = [[word.value for word in words] for words in self._prefetched]
        for transfer, registers in zip(self._via_registers, self._prefetched):
            for register, word in zip(registers, transfer.load(start + self._tiling.k)):
                register.value = word
        return self._stores(loaded, start)

    def _stores(self, loaded: Sequence[Sequence[Value]], start: Value) -> list[_CopyStep]:
        def store(transfer: Transfer, words: Sequence[Value], chunk: int) -> None:
            self._shared.store(self._index(transfer, chunk, start), transfer.to_f16(words, chunk, start))

        return [
            partial(store, transfer, words, chunk)
            for transfer, words in zip(self._via_registers, loaded)
            for chunk in range(transfer.chunks)
        ]


def emit(steps: Iterable[_CopyStep]) -> None:
    for step in steps:
        step()


def stage_offset(start: Value, tiling: _Ring) -> Value:
    """The first word of the stage that holds the K tile at `start`."""
    return start // tiling.k % tiling.stages * tiling.stage_words


def _main_loop(
    x: Matrix, w: Matrix, origin: tuple[Value, Value], tiling: Tiling, shared: Array
) -> list[list[ir.Variable]]:
    """Returns this thread's pairs of results, for each of `_first_rows`."""
    k = x.source.shape[-1]
    prologue = [ir.value_of(stage * tiling.k) for stage in range(tiling.stages - 2)]
    # Weights come first: with programmatic dependent launch, they can be read before the kernel that makes `x` ends.
    w_loader = TileLoader(w, origin[1], tiling.n, tiling.m * tiling.k // 2, tiling, shared)
    emit(step for start in prologue for step in w_loader.async_copies(start))
    x_loader = TileLoader(x, origin[0], tiling.m, 0, tiling, shared)
    for start in prologue:
        emit(x_loader.async_copies(start))
        wgmma.commit_copies()
    emit(w_loader.prologue_stores + x_loader.prologue_stores)
    totals = [[ir.Variable(0.0, 2) for _ in range(tiling.n // 4)] for _ in _first_rows(tiling)]
    interval = tile_loaders.promotion_interval(k)
    for base in ir.loop(0, k, interval, runs=True):
        accumulators = [wgmma.Accumulator(tiling.n) for _ in totals]
        for start in ir.loop(base, ir.minimum(base + interval, k), tiling.k, runs=True):
            _run_stage(start, (w_loader, x_loader), accumulators, tiling, shared)
        wgmma.wait_mma(0)
        for pairs, accumulator in zip(totals, accumulators):
            for total, pair in zip(pairs, accumulator.pairs()):
                total.value += pair
    wgmma.wait_copies(0)
    ir.barrier()
    return totals


def _run_stage(
    start: Value,
    loaders: Sequence[TileLoader],
    accumulators: Sequence[wgmma.Accumulator],
    tiling: Tiling,
    shared: Array,
) -> None:
    """Issue the wgmmas of the K tile at `start`, interleaved with the copies of later tiles."""
    lookahead = tiling.stages - 2
    batch_k = tiling.k // tiling.batches
    stage = stage_offset(start, tiling)
    wgmma.wait_copies(lookahead - 1)
    ir.barrier()
    copy_steps = [step for loader in loaders for step in loader.async_copies(start + lookahead * tiling.k)]
    copy_steps += [step for loader in loaders for step in loader.register_stores(start + tiling.k)]
    for batch in range(tiling.batches):
        ks = range(batch * batch_k, (batch + 1) * batch_k, wgmma.K)
        b = [stage + (tiling.m * tiling.k // 2 + wgmma.operand_offset(0, k, tiling.n)) for k in ks]
        for first_row, accumulator in zip(_first_rows(tiling), accumulators):
            a = [stage + wgmma.operand_offset(first_row, k, tiling.m) for k in ks]
            accumulator.mma_async(shared, list(zip(a, b)))
        emit(copy_steps[batch :: tiling.batches])
    wgmma.commit_copies()
    wgmma.wait_mma(len(accumulators) * tiling.batches)  # for the stage before, which the next iteration refills
