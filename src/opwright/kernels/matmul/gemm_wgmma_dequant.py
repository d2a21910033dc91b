"""A group's part of a product with quantised weights, which its teams decode straight into their registers.

A team's sums are transposed: 64 columns of the result, by all the tile's rows. Four threads share a row of weights,
and each decodes whole units. A product takes two halves from each of the four in turn, so `x` is stored in that order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Operand, Value, wgmma
from opwright.kernels.core.sources import Quantized, Stored
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.gemm_wgmma import Feed, do, stage_of
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import RUN, Put
from opwright.quant.formats import UNIT

#: The depth that a team takes of each stage.
SPAN = 4 * UNIT
#: Words after each row of sums in shared memory, which spread a column over the banks.
_PAD = 4


class Tiling(NamedTuple):
    #: What a group computes.
    rows: int
    columns: int
    #: Teams that share out the depth of the same columns, for when there are few tiles.
    parts: int
    stages: int

    @property
    def depth(self) -> int:
        return self.parts * SPAN

    def threads(self, capabilities: Capabilities) -> int:
        return self.parts * self.columns // wgmma.M * wgmma.WARPGROUP

    @property
    def stage_words(self) -> int:
        return self.rows * self.depth // 2

    @property
    def words(self) -> int:
        return max(self.stages * self.stage_words, self.parts * self.rows * (self.columns + _PAD))

    def multiply(self, x: Matrix, w: Matrix, first: tuple[Value, Value], memory: Array, lanes: int, put: Put) -> None:
        team = ir.thread_id() // wgmma.WARPGROUP
        stride = self.columns + _PAD
        left = team // self.parts * wgmma.M
        part = team % self.parts
        total = _multiply(x, first[0], _Weights(w, first[1] + left, part, self), part, self, memory)
        for number, pair in enumerate(total.pairs()):
            column, row = wgmma.pair_position(number)
            memory[ir.ramp(part * self.rows + row, 2) * stride + (left + column)] = ir.bitcast(pair, ir.u32)
        ir.barrier()
        tile_loaders.drain(memory, (self.parts, self.rows, self.columns), stride, lanes, 8, put)


#: Each with the nanoseconds that a processor of an H100 takes for a depth of 128.
_TIMES = {
    Tiling(256, 128, 1, 3): 1750,
    Tiling(128, 128, 1, 4): 1130,
    Tiling(64, 128, 1, 4): 870,
    Tiling(128, 64, 2, 3): 700,
    Tiling(64, 64, 2, 4): 500,
    Tiling(32, 64, 4, 4): 340,
}


def tilings(capabilities: Capabilities) -> dict[Tiling, float]:
    """Those that fit the device, each with the time of a tile."""
    return {tiling: time for tiling, time in _TIMES.items() if 4 * tiling.words <= capabilities.shared_bytes}


class Woven(Stored):
    """Where `x` is written: in each span, the first two halves of all four units, then the next two, and so on."""

    def __setitem__(self, at: Int | Sequence[Int], value: Operand) -> None:
        *outer, depths = self._position(at)
        assert depths.lanes % 2 == 0
        for lane in range(0, depths.lanes, 2):
            k = ir.lane(depths, lane)
            place = k // SPAN * SPAN + k % UNIT // 2 * 8 + k // UNIT % 4 * 2
            super().__setitem__((*outer, ir.ramp(place, 2)), ir.shuffle(ir.value_of(value), (lane, lane + 1)))


class _Weights:
    """This thread's unit of two rows, loaded one stage ahead."""

    def __init__(self, w: Matrix, first: Value, part: Value, tiling: Tiling) -> None:
        assert isinstance(w.source, Quantized)
        self._packing = w.source.packing
        self._depth = tiling.depth
        self._rows = [w.source.row(w.source.number(w.at(first + wgmma.pair_position(half)[0]))) for half in range(2)]
        self._unit = part * 4 + ir.thread_id() % 4
        self._held = [[ir.Variable(word) for word in words] for words in self._load(0)]

    def _load(self, start: Int) -> list[list[Value]]:
        """Past the end this repeats the last unit, which meets zeros in the other operand."""
        return [row.load(ir.minimum(start // UNIT + self._unit, self._packing.units - 1)) for row in self._rows]

    def take(self, start: Value) -> list[list[Value]]:
        """The words of this stage. Those of the next are fetched."""
        taken = [[word.value for word in words] for words in self._held]
        for variables, words in zip(self._held, self._load(start + self._depth)):
            for variable, word in zip(variables, words):
                variable.value = word
        return taken

    def operands(self, taken: Sequence[Sequence[Value]], run: int) -> list[Value]:
        """A run of both rows serves two steps."""
        rows = [tile_loaders.decoded(self._packing, words, run * RUN) for words in taken]
        return [ir.pack([ir.lane(row, at + word) for word in range(2) for row in rows]) for at in (0, 2)]


def _multiply(
    x: Matrix, top: Value, weights: _Weights, part: Value, tiling: Tiling, memory: Array
) -> wgmma.Accumulator:
    feed = Feed(x, top, tiling.rows, 0, tiling, memory)
    lead = tiling.stages - 2
    runs = UNIT // RUN
    assert feed.is_copied
    for stage in range(lead):
        do(feed.copies(ir.value_of(stage * tiling.depth)))
        wgmma.commit_copies()
    total = wgmma.Accumulator(tiling.rows)
    for start in ir.loop(0, x.source.shape[-1], tiling.depth, runs=True):
        taken = weights.take(start)
        copies = feed.copies(start + lead * tiling.depth)
        mine = stage_of(start, tiling) + part * wgmma.operand_offset(0, SPAN, tiling.rows)
        for run in range(runs):
            operands = weights.operands(taken, run)
            if run == 0:
                wgmma.wait_copies(lead - 1)
                ir.barrier()
            depths = (mine + wgmma.operand_offset(0, (2 * run + at) * wgmma.K, tiling.rows) for at in range(2))
            total.mma_async(memory, list(zip(operands, depths)))
            do(copies[run::runs] if lead > 1 else copies[run::2] * (run < 2))
            wgmma.wait_mma(1)  # which frees the registers of the run before
        wgmma.commit_copies()
    wgmma.wait_mma(0)
    wgmma.wait_copies(0)
    ir.barrier()
    return total
