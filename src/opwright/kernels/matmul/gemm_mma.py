"""A group's part of a product, from tiles that each subgroup multiplies in its registers.

Both operands pass through shared memory in two stages: while one is multiplied the next is fetched and decoded.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value
from opwright.ir.mma import mma_shape
from opwright.kernels.core.sources import Quantized
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import RUN, Move, Put

#: Words after each row in shared memory, which spread a column over the banks.
_PAD = 4


class Tiling(NamedTuple):
    #: What a group computes, and the depth of a stage.
    rows: int
    columns: int
    depth: int
    #: Its subgroups, down and across.
    down: int
    across: int

    def threads(self, capabilities: Capabilities) -> int:
        return self.down * self.across * capabilities.subgroup_size

    @property
    def stride(self) -> int:
        return self.depth // 2 + _PAD

    @property
    def words(self) -> int:
        return 2 * (self.rows + self.columns) * self.stride

    def multiply(self, x: Matrix, w: Matrix, first: tuple[Value, Value], memory: Array, lanes: int, put: Put) -> None:
        _drain(_multiply(x, w, first, self, memory), self, memory, lanes, put)


#: Each with its speed on a full H200, relative to the best. The shallow ones are for 48 KiB of shared memory.
_SPEEDS = {
    Tiling(256, 64, 128, 4, 2): 1.0,
    Tiling(128, 128, 64, 2, 2): 0.9,
    Tiling(128, 128, 32, 2, 2): 0.8,
    Tiling(128, 64, 64, 2, 2): 0.72,
    Tiling(128, 64, 32, 2, 2): 0.6,
    Tiling(64, 64, 64, 2, 2): 0.45,
    Tiling(32, 64, 32, 1, 4): 0.25,
}


def tilings(capabilities: Capabilities, quantized: bool) -> dict[Tiling, float]:
    """Those that fit the device, each with the time of a tile."""
    if capabilities.mma_shape is None or max(capabilities.mma_shape) > 16:
        return {}

    def fits(tiling: Tiling) -> bool:
        threads = tiling.threads(capabilities)
        sums = tiling.rows * tiling.columns // threads * (1 if quantized else 2)  # in each thread's registers
        return 4 * tiling.words <= capabilities.shared_bytes and threads <= capabilities.max_group_size and sums <= 128

    return {tiling: tiling.rows * tiling.columns / speed for tiling, speed in _SPEEDS.items() if fits(tiling)}


def _corner(tiling: Tiling) -> tuple[Value, Value]:
    """This subgroup's place, down and across."""
    subgroup = ir.thread_id() // ir.capabilities().subgroup_size
    return subgroup // tiling.across, subgroup % tiling.across


def _multiply(
    x: Matrix, w: Matrix, first: tuple[Value, Value], tiling: Tiling, memory: Array
) -> list[list[ir.MmaAccumulator]]:
    height, width, _ = mma_shape()
    depth = x.source.shape[-1]
    stages = _Stages(x, w, first, tiling, memory)
    tall, wide = tiling.rows // tiling.down // height, tiling.columns // tiling.across // width

    def product(base: Int, stop: Int) -> list[list[ir.MmaAccumulator]]:
        sums = [[ir.MmaAccumulator() for _ in range(wide)] for _ in range(tall)]
        for start in ir.loop(base, stop, tiling.depth):
            stages.run(start, sums)
        return sums

    if isinstance(w.source, Quantized):  # its own rounding is far coarser than any drift
        return product(0, depth)
    totals = [[ir.MmaAccumulator() for _ in range(wide)] for _ in range(tall)]
    for base in ir.loop(0, depth, length := tile_loaders.chain(depth)):
        for total, part in zip(chain(*totals), chain(*product(base, ir.minimum(base + length, depth)))):
            total.add(part)
    return totals


class _Stages:
    """Making it fills the first stage, and fetches the second."""

    def __init__(self, x: Matrix, w: Matrix, first: tuple[Value, Value], tiling: Tiling, memory: Array) -> None:
        self._tiling = tiling
        self._memory = memory
        zero = ir.value_of(0)
        of_w = tile_loaders.moves(w, first[1], tiling.columns, tiling.depth)
        self._moves = [move._replace(below=tiling.rows + move.below) for move in of_w]
        self._moves += tile_loaders.moves(x, first[0], tiling.rows, tiling.depth)
        firsts = [move.load(zero) for move in self._moves]
        self._held = [[ir.Variable(word) for word in move.load(zero + tiling.depth)] for move in self._moves]
        for move, words in zip(self._moves, firsts):
            for run in range(move.runs):
                self._put(move, words, run, zero, zero)

    def _put(self, move: Move, words: Sequence[Value], run: int, start: Value, stage: Value) -> None:
        stride = self._tiling.stride
        place = stage + (move.row * stride + move.first // 2) + (move.below * stride + run * RUN // 2)
        self._memory.store(place, move.halves(words, run, start))

    def run(self, start: Value, sums: list[list[ir.MmaAccumulator]]) -> None:
        tiling = self._tiling
        memory = self._memory
        height, width, deep = mma_shape()
        stride = tiling.stride
        half = tiling.words // 2
        steps = tiling.depth // deep
        down, across = _corner(tiling)
        ir.barrier()
        stage = start // tiling.depth % 2 * half
        following = start + tiling.depth
        loaded = [[word.value for word in words] for words in self._held]
        for step in range(steps):
            left = stage + step * (deep // 2) + down * (len(sums) * height * stride)
            right = stage + step * (deep // 2) + (tiling.rows + across * len(sums[0]) * width) * stride
            columns = [ir.load_fragment(memory, right + at * width * stride, stride, "b") for at in range(len(sums[0]))]
            rows = [ir.load_fragment(memory, left + at * height * stride, stride, "a") for at in range(len(sums))]
            # The next stage's moves are spread between the products, and each is fetched again as soon as it is done.
            for number, (move, words, variables) in enumerate(zip(self._moves, loaded, self._held)):
                for run in range(move.runs):
                    if (number + run) % steps == step:
                        self._put(move, words, run, following, half - stage)
                if (number if move.runs == 1 else 0) % steps == step:
                    for variable, word in zip(variables, move.load(following + tiling.depth)):
                        variable.value = word
            for row, line in zip(rows, sums):
                for column, total in zip(columns, line):
                    total.mma(row, column)


def _drain(sums: list[list[ir.MmaAccumulator]], tiling: Tiling, memory: Array, lanes: int, put: Put) -> None:
    """Pass the sums through shared memory a strip at a time, since only there is their layout known."""
    height, width, _ = mma_shape()
    down, across = _corner(tiling)
    stride = tiling.columns + 2 * _PAD
    tall = tiling.rows // tiling.down
    ir.barrier()
    for strip, line in enumerate(sums):

        def put_strip(items: Sequence[tuple[Value, Value, Value]], top: int = strip * height) -> None:
            put([(row // height * tall + top + row % height, column, value) for row, column, value in items])

        for at, total in enumerate(line):
            total.store(memory, down * (height * stride) + (across * len(line) + at) * width, stride)
        ir.barrier()
        tile_loaders.drain(memory, (1, tiling.down * height, tiling.columns), stride, lanes, 4, put_strip)
        ir.barrier()
