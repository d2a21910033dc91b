"""A group's part of a product, from panels in shared memory that each team multiplies while it fetches the next.

The stages form a ring. One is being multiplied, the one before may still be, and the others are being filled.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from opwright import ir
from opwright.ir import Array, Capabilities, Value, wgmma
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import RUN, Move, Put

#: Words after each row of sums in shared memory, which spread a column over the banks.
_PAD = 8

#: Emits a piece of the work of filling a stage.
_Chore = Callable[[], None]


class Tiling(NamedTuple):
    #: What a group computes, and the depth of a stage.
    rows: int
    columns: int
    depth: int
    stages: int
    #: They share out the rows.
    teams: int
    #: A stage's products are started in this many batches, with a share of the fetching after each.
    batches: int

    def threads(self, capabilities: Capabilities) -> int:
        return self.teams * wgmma.WARPGROUP

    @property
    def stage_words(self) -> int:
        return (self.rows + self.columns) * self.depth // 2

    @property
    def words(self) -> int:
        return max(self.stages * self.stage_words, self.rows * (self.columns + _PAD))

    def multiply(self, x: Matrix, w: Matrix, first: tuple[Value, Value], memory: Array, lanes: int, put: Put) -> None:
        sums = _multiply(x, w, first, self, memory)
        stride = self.columns + _PAD
        for top, total in zip(_tops(self), sums):
            for number, pair in enumerate(total):
                row, column = wgmma.pair_position(number)
                memory.store((top + row) * stride + column, ir.bitcast(pair.value, ir.u32))
        ir.barrier()
        tile_loaders.drain(memory, (1, self.rows, self.columns), stride, lanes, 8, put)


#: Each with the nanoseconds that a processor of an H100 takes for each 64 of the depth.
_TIMES = {
    Tiling(128, 192, 64, 5, 2, 4): 610,
    Tiling(128, 128, 64, 5, 2, 2): 420,
    Tiling(64, 128, 64, 4, 1, 4): 260,
    Tiling(64, 64, 64, 7, 1, 2): 215,
    Tiling(64, 32, 128, 6, 1, 2): 150,
}


def tilings(capabilities: Capabilities) -> dict[Tiling, float]:
    """Those that fit the device, each with the time of a tile."""
    return {tiling: time for tiling, time in _TIMES.items() if 4 * tiling.words <= capabilities.shared_bytes}


def _tops(tiling: Tiling) -> list[Value]:
    """The first row of each of this team's sums."""
    tall = tiling.rows // tiling.teams
    return [ir.thread_id() // wgmma.WARPGROUP * tall + row for row in range(0, tall, wgmma.M)]


class _Ring(Protocol):
    @property
    def depth(self) -> int: ...
    @property
    def stages(self) -> int: ...
    @property
    def stage_words(self) -> int: ...


class Feed:
    """Fills one operand's part of the stages. What cannot be copied goes through registers, one stage ahead."""

    def __init__(self, matrix: Matrix, first: Value, rows: int, base: int, tiling: _Ring, memory: Array) -> None:
        self._rows = rows
        self._base = base
        self._tiling = tiling
        self._memory = memory
        moves = tile_loaders.moves(matrix, first, rows, tiling.depth)
        zero = ir.value_of(0)
        assert all(move.below % 8 == 0 for move in moves), "rows that far apart have their runs in the same order"
        # The loop's depths are multiples of a stage's, which is all that is known of them.
        later = ir.assume(ir.Variable(0).value, 0, None, tiling.depth)
        self.is_copied = moves[0].runs == 1 and all(wgmma.can_copy(moves[0].plain(at)) for at in (zero, later))
        self._copied, self._held = (moves, []) if self.is_copied else ([], moves)
        self.first_stores = self._stores([move.load(zero) for move in self._held], zero)
        self._words = [[ir.Variable(word) for word in move.load(zero + tiling.depth)] for move in self._held]

    def _place(self, move: Move, run: int, start: Value) -> Value:
        mine = stage_of(start, self._tiling) + wgmma.swizzled(move.row, move.first + run * RUN, self._rows)
        return mine + (self._base + move.below * wgmma.ROW_WORDS)

    def copies(self, start: Value) -> list[_Chore]:
        def copy(move: Move) -> None:
            wgmma.copy_async(self._memory, self._place(move, 0, start), move.plain(start), move.inside(start))

        return [partial(copy, move) for move in self._copied]

    def stores(self, start: Value) -> list[_Chore]:
        """Of the stage that is held. The one after it is fetched at once."""
        held = [[word.value for word in words] for words in self._words]
        for move, variables in zip(self._held, self._words):
            for variable, word in zip(variables, move.load(start + self._tiling.depth)):
                variable.value = word
        return self._stores(held, start)

    def _stores(self, loaded: Sequence[Sequence[Value]], start: Value) -> list[_Chore]:
        def store(move: Move, words: Sequence[Value], run: int) -> None:
            self._memory.store(self._place(move, run, start), move.halves(words, run, start))

        return [partial(store, move, words, run) for move, words in zip(self._held, loaded) for run in range(move.runs)]


def do(chores: Iterable[_Chore]) -> None:
    for chore in chores:
        chore()


def stage_of(start: Value, tiling: _Ring) -> Value:
    return start // tiling.depth % tiling.stages * tiling.stage_words


def _multiply(
    x: Matrix, w: Matrix, first: tuple[Value, Value], tiling: Tiling, memory: Array
) -> list[list[ir.Variable]]:
    """For each of this team's `_tops`, the thread's pairs of sums."""
    depth = x.source.shape[-1]
    starts = [ir.value_of(stage * tiling.depth) for stage in range(tiling.stages - 2)]
    # Weights come first, since they may be read before the kernel that makes `x` has ended.
    of_w = Feed(w, first[1], tiling.columns, tiling.rows * tiling.depth // 2, tiling, memory)
    do(chore for start in starts for chore in of_w.copies(start))
    of_x = Feed(x, first[0], tiling.rows, 0, tiling, memory)
    for start in starts:
        do(of_x.copies(start))
        wgmma.commit_copies()
    do(of_w.first_stores + of_x.first_stores)
    totals = [[ir.Variable(0.0, 2) for _ in range(tiling.columns // 4)] for _ in _tops(tiling)]
    for base in ir.loop(0, depth, chain := tile_loaders.chain(depth), runs=True):
        sums = [wgmma.Accumulator(tiling.columns) for _ in totals]
        for start in ir.loop(base, ir.minimum(base + chain, depth), tiling.depth, runs=True):
            _run_stage(start, (of_w, of_x), sums, tiling, memory)
        wgmma.wait_mma(0)
        for variables, part in zip(totals, sums):
            for total, pair in zip(variables, part.pairs()):
                total.value += pair
    wgmma.wait_copies(0)
    ir.barrier()
    return totals


def _run_stage(
    start: Value, feeds: Sequence[Feed], sums: Sequence[wgmma.Accumulator], tiling: Tiling, memory: Array
) -> None:
    lead = tiling.stages - 2
    part = tiling.depth // tiling.batches
    stage = stage_of(start, tiling)
    wgmma.wait_copies(lead - 1)
    ir.barrier()
    chores = [chore for feed in feeds for chore in feed.copies(start + lead * tiling.depth)]
    chores += [chore for feed in feeds for chore in feed.stores(start + tiling.depth)]
    for batch in range(tiling.batches):
        steps = range(batch * part, (batch + 1) * part, wgmma.K)
        columns = [
            stage + (tiling.rows * tiling.depth // 2 + wgmma.operand_offset(0, at, tiling.columns)) for at in steps
        ]
        for top, total in zip(_tops(tiling), sums):
            rows = [stage + wgmma.operand_offset(top, at, tiling.rows) for at in steps]
            total.mma_async(memory, list(zip(rows, columns)))
        do(chores[batch :: tiling.batches])
    wgmma.commit_copies()
    wgmma.wait_mma(len(sums) * tiling.batches)
