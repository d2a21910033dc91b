"""Recurrences on a CPU. Vectors lie along the state's last axis, and a task's columns stay in the nearest cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.map import TASK_ELEMENTS
from opwright.kernels.core.sources import At
from opwright.kernels.recurrence.problem import Chunk, Recurrence, Tile, is_one

#: Elements of the state that a task walks the tokens with.
_HELD = 1 << 12
#: A head's terms lie too far apart for the hardware to foresee them, so they are fetched this many tokens early.
_AHEAD = 1


class _Shape(NamedTuple):
    key_lanes: int
    #: Columns in a tile, and in a task.
    width: int
    band: int


def plan(planner: Planner, problem: Recurrence) -> None:
    capabilities = planner.capabilities
    keys = problem.keys
    sequences, tokens, heads, values = problem.out.shape
    lanes = capabilities.vector_lanes
    if problem.rule.keys_first:
        key_lanes = 1
        width = gcd(values, 4 * lanes)
    else:
        key_lanes, width = gcd(keys, lanes), gcd(values, capabilities.vector_registers // 4)
    wanted = max(ceil_div(TASK_ELEMENTS, tokens * keys), sequences * heads * values // (4 * capabilities.compute_units))
    most = max(width, min(_HELD // keys, wanted, values))
    band = max(count for count in range(width, most + 1, width) if values % count == 0)
    arguments, bound = problem.bind(planner)
    planner.launch(
        "recurrence", _kernel, (bound, _Shape(key_lanes, width, band)), arguments, sequences * heads * values // band
    )


@dataclass
class _Band:
    """A task's columns. For a single token they go straight from the old state to the new one, and none is held."""

    problem: Recurrence
    shape: _Shape
    place: At
    start: Value
    held: Array | None

    def tiles(self) -> Iterator[list[Value]]:
        for offset in ir.loop(0, self.shape.band, self.shape.width, runs=True):
            if self.problem.rule.keys_first:
                yield [ir.ramp(offset, self.shape.width)]
            else:
                yield [offset + at for at in range(self.shape.width)]

    def key_runs(self) -> Iterator[Value]:
        for key in ir.loop(0, self.problem.keys, self.shape.key_lanes, runs=True):
            yield ir.ramp(key, self.shape.key_lanes)

    def cells(self) -> Iterator[tuple[Value, Value]]:
        for offsets in self.tiles():
            for key in self.key_runs():
                yield from ((key, offset) for offset in offsets)

    def load(self, key: Value, offset: Value) -> Value:
        if self.held is None:
            return self.problem.first(self.place, key, self.start + offset)
        return self.held[self._index(key, offset)]

    def store(self, key: Value, offset: Value, value: Value) -> None:
        if self.held is None:
            self._put(0, key, offset, value)
            if not self.problem.rule.keys_first:  # a tile's rows are read side by side, which looks like no stream
                coming = (*self.place, self.start + offset + self.shape.width, ir.lane(key, 0))
                self.problem.new.prefetch((0, *coming))
                self.problem.state.prefetch(coming)
        else:
            self.held[self._index(key, offset)] = value

    def save(self, slot: Int) -> None:
        for key, offset in self.cells() if self.held else ():
            self._put(slot, key, offset, self.load(key, offset))

    def _put(self, slot: Int, key: Value, offset: Value, value: Value) -> None:
        self.problem.new[(slot, *self.place, *self.problem.cell(key, self.start + offset))] = value

    def _index(self, key: Value, offset: Value) -> Value:
        return key * self.shape.band + offset if self.problem.rule.keys_first else offset * self.problem.keys + key


class _Tile(Tile):
    def __init__(self, band: _Band, offsets: list[Value], token: Value) -> None:
        self.band = band
        self.offsets = offsets
        self.token = token
        self.columns = [band.start + offset for offset in offsets]
        self.key_lanes = band.shape.key_lanes

    def chunks(self) -> Iterator[Chunk]:
        band = self.band
        for key in band.key_runs():

            def keep(state: Sequence[Value], key: Value = key) -> None:
                for offset, value in zip(self.offsets, state):
                    band.store(key, offset, value)

            terms = band.problem.read(band.place, self.token, key, False)
            yield Chunk(key, terms, [band.load(key, offset) for offset in self.offsets], keep)

    def total(self, sums: Sequence[Value]) -> Value:
        if self.key_lanes == 1:
            return ir.pack(sums)
        # Each step halves the lanes that a column has, and the vectors too, so that all lanes stay busy.
        run = self.key_lanes
        while run > 1:
            run //= 2
            pairs = zip(sums[::2], sums[1::2]) if sums[1:] else [(sums[0], None)]
            sums = [_halved(first, second, run) for first, second in pairs]
        return ir.concatenate(sums)


def _halved(first: Value, second: Value | None, run: int) -> Value:
    """Add each run of lanes to the next."""
    low = [at for at in range(first.lanes * (1 if second is None else 2)) if at // run % 2 == 0]
    return ir.shuffle(first, low, second) + ir.shuffle(first, [at + run for at in low], second)


def _kernel(problem: Recurrence, shape: _Shape) -> None:
    sequences, tokens, heads, values = problem.out.shape
    sequence, head, piece = views.unravel(ir.group_id(), (sequences, heads, ir.maximum(values // shape.band, 1)))
    direct = is_one(tokens) and is_one(problem.new.shape[0])
    held = None if direct else ir.private(problem.out.dtype, shape.band * problem.keys)
    band = _Band(problem, shape, (sequence, head), piece * shape.band, held)
    for key, offset in () if direct else band.cells():
        band.store(key, offset, problem.first(band.place, key, band.start + offset))
    for token in problem.tokens(band.save):
        if not direct:
            _prefetch(band, token + _AHEAD)
        for offsets in band.tiles():
            tile = _Tile(band, offsets, token)
            terms = problem.read(band.place, token, tile.values, True)
            problem.out[sequence, token, head, tile.values] = problem.advance(tile, head, terms)


def _prefetch(band: _Band, token: Value) -> None:
    problem = band.problem
    for key in ir.loop(0, problem.keys, 16):
        for _, source, at in problem.positions(band.place, token, key, False):
            source.prefetch(at)
    for offset in ir.loop(0, band.shape.band, 16):
        for _, source, at in problem.positions(band.place, token, band.start + offset, True):
            source.prefetch(at)
        problem.out.prefetch((band.place[0], token, band.place[1], band.start + offset))
