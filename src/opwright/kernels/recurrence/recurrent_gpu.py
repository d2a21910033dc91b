"""Recurrences on a GPU. A team of threads spans the keys of a few columns, and keeps them in registers.

There are too few threads to hide a wait for memory, so the terms of a batch of tokens are loaded a batch ahead.
"""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.core.map import lane_group_item
from opwright.kernels.core.sources import At
from opwright.kernels.recurrence.problem import BY_VALUE, Chunk, Recurrence, Terms, Tile

_GROUP_SIZE = 128
#: Columns share a thread's loads, but only once there are this many threads for each processor. Batches need fewer.
_THREADS, _BATCHED_THREADS = 256, 96
#: The most tokens in a batch, and the registers that their terms may take.
_BATCH, _BATCH_WORDS = 8, 176
#: How many batches early a prefetch is.
_AHEAD = 3


class _Shape(NamedTuple):
    team: int
    key_lanes: int
    #: Columns that a team takes.
    width: int
    #: Those are one vector.
    across: bool
    batch: int


def plan(planner: Planner, problem: Recurrence) -> None:
    capabilities = planner.capabilities
    keys = problem.keys
    sequences, tokens, heads, values = problem.out.shape
    size = planner.group_size(_GROUP_SIZE)
    columns = sequences * heads * values
    team = min(ceil_power(ceil_div(keys, 4)), 16 if keys <= 256 else 32, size)
    long = tokens >= 2 * _BATCH and team <= capabilities.subgroup_size
    # Over few tokens the state is most of what is read, and the teams of a subgroup take neighbouring vectors of a row.
    across = problem.rule.keys_first and not long
    key_lanes = 1 if across else gcd(keys, 4)
    width = gcd(values, 4 if across or keys <= 128 else 2)
    threads = (_BATCHED_THREADS if long else _THREADS) * capabilities.compute_units
    while not across and width > 1 and columns // width * team < threads:
        width //= 2
    words = sum(width if name in BY_VALUE else ceil_div(x.shape[-1], team) for name, x in problem.terms.items())
    batch = floor_power(min(max(_BATCH_WORDS * 4 // (words * problem.out.dtype.itemsize), 1), _BATCH)) if long else 1
    arguments, bound = problem.bind(planner)
    spec = (bound, _Shape(team, key_lanes, width, across, batch), arguments.count(columns // width))
    planner.launch("recurrence", _kernel, spec, arguments, ceil_div(columns // width, size // team), size)


class _Registers(Tile):
    def __init__(self, problem: Recurrence, shape: _Shape, place: At, start: Value) -> None:
        team, self.key_lanes, width, across, _ = shape
        self.problem = problem
        self.place = place
        self.team = team
        self.columns = [ir.ramp(start, width)] if across else [start + at for at in range(width)]
        starts = [
            ir.thread_id() % team * self.key_lanes + first for first in range(0, problem.keys, team * self.key_lanes)
        ]
        #: A run past the end repeats the last one, and adds to no sum.
        self.inside = [first < problem.keys for first in starts]
        self.keys = [ir.ramp(ir.minimum(first, problem.keys - self.key_lanes), self.key_lanes) for first in starts]
        self.state = [[ir.Variable(problem.first(place, key, column)) for column in self.columns] for key in self.keys]
        self.terms: Sequence[Terms] = ()

    def read(self, token: Int) -> list[Terms]:
        """A token's terms by value, and then by key for each run of keys."""
        read = self.problem.read
        place = self.place
        return [read(place, token, self.values, True), *(read(place, token, key, False) for key in self.keys)]

    def prefetch(self, token: Value) -> None:
        for index, by_value in ((self.columns[0], True), *((ir.lane(key, 0), False) for key in self.keys)):
            for _, source, at in self.problem.positions(self.place, token, index, by_value):
                source.prefetch(at)

    def chunks(self) -> Iterator[Chunk]:
        for key, inside, terms, cells in zip(self.keys, self.inside, self.terms, self.state):

            def keep(state: Sequence[Value], cells: Sequence[ir.Variable] = cells) -> None:
                for cell, value in zip(cells, state):
                    cell.value = value

            with ir.when(inside):
                yield Chunk(key, terms, [cell.value for cell in cells], keep)

    def total(self, sums: Sequence[Value]) -> Value:
        if self.key_lanes > 1:
            sums = [ir.reduce_lanes(vector, lambda a, b: a + b) for vector in sums]
        return ir.pack(ir.sum_lane_group(sums, self.team))

    def save(self, slot: Int, live: Value) -> None:
        for key, inside, cells in zip(self.keys, self.inside, self.state):
            with ir.when(live & inside):
                for column, cell in zip(self.columns, cells):
                    self.problem.new[(slot, *self.place, *self.problem.cell(key, column))] = cell.value


def _kernel(problem: Recurrence, shape: _Shape, items: Value) -> None:
    sequences, tokens, heads, values = problem.out.shape
    team = shape.team
    item, live = lane_group_item(team, items)
    sequence, head, piece = views.unravel(item, (sequences, heads, ir.maximum(values // shape.width, 1)))
    tile = _Registers(problem, shape, (sequence, head), piece * shape.width)

    def advance(first: Value, batch: Sequence[Sequence[Terms]]) -> None:
        results = []
        for by_value, *tile.terms in batch:
            results.append(problem.advance(tile, head, by_value))
        with ir.when(live & (ir.thread_id() % team == 0)):
            for at, result in enumerate(results):
                problem.out[sequence, first + at, head, tile.values] = result

    batched: Int = 0
    if shape.batch > 1:
        batched = ir.maximum(tokens - problem.saving_tokens, 0) // shape.batch * shape.batch
        coming = [[_variables(terms) for terms in tile.read(at)] for at in range(shape.batch)]
        for first in ir.loop(0, batched, shape.batch):
            # Between them, the teams of a head ask for every token of a later batch.
            tile.prefetch(ir.minimum(first + _AHEAD * shape.batch + piece % shape.batch, tokens - 1))
            following = ir.assume(ir.minimum(first + shape.batch, tokens - shape.batch), 0)
            advance(first, [list(map(_swapped, held, tile.read(following + at))) for at, held in enumerate(coming)])
    for token in problem.tokens(lambda slot: tile.save(slot, live), batched):
        advance(token, [tile.read(token)])


def _variables(terms: Terms) -> dict[str, ir.Variable]:
    return {name: ir.Variable(value) for name, value in terms.items()}


def _swapped(held: dict[str, ir.Variable], new: Terms) -> Terms:
    """What was held, now that the new terms are."""
    old = {name: variable.value for name, variable in held.items()}
    for name, value in new.items():
        held[name].value = value
    return old
