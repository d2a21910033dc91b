"""Linear recurrences on a CPU, token by token.

A task takes a block of one head's columns, small enough to stay in the L1 cache, and updates it a register tile at a
time. Vectors lie along the state's last axis.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.sources import At
from opwright.kernels.recurrence.problem import Chunk, Recurrence, Tile, is_one
from opwright.sizes import gcd, typical


class _Tiling(NamedTuple):
    key_lanes: int
    tile_columns: int
    task_columns: int


def plan(planner: Planner, problem: Recurrence) -> None:
    capabilities = planner.capabilities
    keys = problem.keys
    sequences, tokens, heads, values = problem.out.shape
    lanes = capabilities.vector_lanes
    if problem.rule.keys_first:
        key_lanes = 1
        tile_columns = gcd(values, 4 * lanes)
    else:
        key_lanes = gcd(keys, lanes)
        tile_columns = gcd(values, capabilities.vector_registers // 4)
    columns = typical(sequences) * heads * values
    columns_for_balance = columns // (tuning.RECURRENCE_CPU_TASKS * capabilities.compute_units)
    wanted = max(ceil_div(tuning.CPU_TASK_ELEMENTS, typical(tokens) * keys), columns_for_balance)
    most = max(tile_columns, min(tuning.RECURRENCE_CPU_STATE_ELEMENTS // keys, wanted, values))
    task_columns = max(count for count in range(tile_columns, most + 1, tile_columns) if values % count == 0)
    arguments, bound = problem.bind(planner)
    spec = (bound, _Tiling(key_lanes, tile_columns, task_columns))
    planner.launch("recurrence", _kernel, spec, arguments, sequences * heads * values // task_columns)


@dataclass
class _Block:
    """A task's columns. For a single token they go straight from the old state to the new one, with no copy between."""

    problem: Recurrence
    tiling: _Tiling
    place: At
    start: Value
    cached: Array | None

    def tiles(self) -> Iterator[list[Value]]:
        for offset in ir.loop(0, self.tiling.task_columns, self.tiling.tile_columns, runs=True):
            if self.problem.rule.keys_first:
                yield [ir.ramp(offset, self.tiling.tile_columns)]
            else:
                yield [offset + at for at in range(self.tiling.tile_columns)]

    def key_vectors(self) -> Iterator[Value]:
        for key in ir.loop(0, self.problem.keys, self.tiling.key_lanes, runs=True):
            yield ir.ramp(key, self.tiling.key_lanes)

    def cells(self) -> Iterator[tuple[Value, Value]]:
        for offsets in self.tiles():
            for key in self.key_vectors():
                yield from ((key, offset) for offset in offsets)

    def load(self, key: Value, offset: Value) -> Value:
        if self.cached is None:
            return self.problem.initial_state(self.place, key, self.start + offset)
        return self.cached[self._index(key, offset)]

    def store(self, key: Value, offset: Value, value: Value) -> None:
        if self.cached is None:
            self._put(0, key, offset, value)
            if not self.problem.rule.keys_first:  # interleaved reads of several rows defeat the hardware prefetcher
                read, written = (self.problem.slot(self.place[0], each)[0] for each in (False, True))
                next_tile = (self.place[1], self.start + offset + self.tiling.tile_columns, ir.lane(key, 0))
                self.problem.new.prefetch((0, written, *next_tile))
                self.problem.state.prefetch((read, *next_tile))
        else:
            self.cached[self._index(key, offset)] = value

    def save(self, snapshot: Int) -> None:
        for key, offset in self.cells() if self.cached else ():
            self._put(snapshot, key, offset, self.load(key, offset))

    def _put(self, snapshot: Int, key: Value, offset: Value, value: Value) -> None:
        self.problem.save_state(snapshot, self.place, key, self.start + offset, value)

    def _index(self, key: Value, offset: Value) -> Value:
        if self.problem.rule.keys_first:
            return key * self.tiling.task_columns + offset
        return offset * self.problem.keys + key


class _Tile(Tile):
    def __init__(self, block: _Block, offsets: list[Value], token: Value) -> None:
        self.block = block
        self.offsets = offsets
        self.token = token
        self.columns = [block.start + offset for offset in offsets]
        self.key_lanes = block.tiling.key_lanes

    def chunks(self) -> Iterator[Chunk]:
        block = self.block
        for key in block.key_vectors():

            def write_back(state: Sequence[Value], key: Value = key) -> None:
                for offset, value in zip(self.offsets, state):
                    block.store(key, offset, value)

            terms = block.problem.read(block.place, self.token, key, False)
            yield Chunk(key, terms, [block.load(key, offset) for offset in self.offsets], write_back)

    def total(self, sums: Sequence[Value]) -> Value:
        if self.key_lanes == 1:
            return ir.pack(sums)
        # Horizontal sums of several vectors at once: each step halves a column's lanes, and packs two vectors into one.
        run = self.key_lanes
        while run > 1:
            run //= 2
            pairs = zip(sums[::2], sums[1::2]) if sums[1:] else [(sums[0], None)]
            sums = [_add_neighbouring_runs(first, second, run) for first, second in pairs]
        return ir.concatenate(sums)


def _add_neighbouring_runs(first: Value, second: Value | None, run: int) -> Value:
    """Add every even-numbered run of `run` lanes to the run after it, over both vectors."""
    low = [at for at in range(first.lanes * (1 if second is None else 2)) if at // run % 2 == 0]
    return ir.shuffle(first, low, second) + ir.shuffle(first, [at + run for at in low], second)


def _kernel(problem: Recurrence, tiling: _Tiling) -> None:
    sequences, tokens, heads, values = problem.out.shape
    sequence, head, block_number = views.unravel(
        ir.group_id(), (sequences, heads, ir.maximum(values // tiling.task_columns, 1))
    )
    direct = is_one(tokens) and is_one(problem.new.shape[0])
    cached = None if direct else ir.private(problem.out.dtype, tiling.task_columns * problem.keys)
    block = _Block(problem, tiling, (sequence, head), block_number * tiling.task_columns, cached)
    for key, offset in () if direct else block.cells():
        block.store(key, offset, problem.initial_state(block.place, key, block.start + offset))
    for token in problem.tokens(block.save):
        if not direct:
            later = token + tuning.RECURRENCE_CPU_PREFETCH_TOKENS
            prefetch(problem, block.place, later, block.start, tiling.task_columns)
        for offsets in block.tiles():
            tile = _Tile(block, offsets, token)
            terms = problem.read(block.place, token, tile.values, True)
            problem.out[sequence, token, head, tile.values] = problem.advance(tile, head, terms)


def prefetch(problem: Recurrence, place: At, token: Value, first_column: Value, columns: int) -> None:
    for key in ir.loop(0, problem.keys, 16):
        for _, source, at in problem.positions(place, token, key, False):
            source.prefetch(at)
    for offset in ir.loop(0, columns, 16):
        for _, source, at in problem.positions(place, token, first_column + offset, True):
            source.prefetch(at)
        problem.out.prefetch((place[0], token, place[1], first_column + offset))
