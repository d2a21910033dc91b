"""Linear recurrences in their recurrent (token by token) form: Mamba's selective scan, RWKV, GLA and the delta rule.

Each head has a state matrix of keys by values. A column of it, which is all the keys of one value, is updated
independently of the others. So a thread or a lane group keeps a tile of whole columns in registers or in the L1 cache,
and loops over the tokens. The update is written once, here, and the CPU and GPU kernels each supply a `Tile`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Int, Value, math
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.bounds import bounds_checked
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.core.views import Shape

#: The terms that have an element for each value. The others have one for each key, or one for all keys.
BY_VALUE = ("v", "beta", "step")
#: A token's terms at some keys or some values, by name.
Terms = dict[str, Value]


class Rule(NamedTuple):
    """With S[key] one column of the state and v its value, a token does this. Terms that are absent drop out.

        decay = exp(step * rates)
        v     = beta * (v - sum(k * decay * S))
        S'    = decay * S + k * v + b * sum(a * S)
        out   = scale * sum(q * S'), or with a bonus, scale * sum(q * (S + bonus * k * v))

    `rates` is [heads, values, keys], and the other terms are [sequences, tokens, heads, keys or values]. A term
    may have fewer sequences or heads than `v`, and neighbours then share them.
    """

    #: The terms that are there, in the order in which they are passed.
    names: tuple[str, ...]
    #: The state is [..., keys, values], not [..., values, keys].
    keys_first: bool = False
    #: Shared heads repeat as 0, 1, 0, 1 and not as 0, 0, 1, 1.
    tiled: bool = False


class Chunk(NamedTuple):
    """Some keys of a tile."""

    key: Value
    terms: Terms
    #: The state at these keys, for each of the tile's columns, and the function that stores its new value.
    state: Sequence[Value]
    write_back: Callable[[Sequence[Value]], None]


class Tile(ABC):
    """Some whole columns of one head's state.

    It is vectorised along one axis: `columns` are scalars and a chunk's keys are a vector, or `columns` is one vector
    and keys are scalars.
    """

    columns: Sequence[Value]
    key_lanes: int

    @property
    def values(self) -> Value:
        """All the columns as one vector."""
        return ir.ramp(self.columns[0], len(self.columns)) if self.columns[1:] else self.columns[0]

    def per_column(self, vector: Value) -> list[Value]:
        """Split a vector that has a lane for each column into one value for each entry of `columns`."""
        return [ir.lane(vector, at) for at in range(len(self.columns))] if self.columns[1:] else [vector]

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]: ...

    @abstractmethod
    def total(self, sums: Sequence[Value]) -> Value:
        """Finish each column's sum over the keys. Returns a vector with a lane for each column."""


@dataclass
class Recurrence:
    rule: Rule
    terms: dict[str, Source]
    scale: Source
    #: [sequences, heads, ...] as the rule says. `new` has the snapshots before that, the latest first.
    state: Source
    new: Stored
    out: Stored
    #: Each sequence's slot to read and its slot to write, or nothing. With them `new` is `state`, a pool of slots.
    slots: tuple[Source, ...]

    @staticmethod
    def of(
        packed: Stored, state: Source, rule: tuple[Any, ...], snapshots: int, scale: Source, *rest: Source
    ) -> "Recurrence":
        """`rest` has the terms, and then any slots. With those there are no snapshots."""
        named = dict(zip(Rule(*rule).names, rest))
        slots = rest[len(named) :]
        shapes = ((snapshots, *state.shape), named["v"].shape)
        starts = (0, output_start(shapes[0]))
        new, out = (sources.view(packed, s, views.contiguous_strides(s), at) for s, at in zip(shapes, starts))
        new = sources.reshape(state, (1, *state.shape)) if slots else new
        assert isinstance(new, Stored) and isinstance(out, Stored)
        return Recurrence(Rule(*rule), named, scale, state, new, out, slots)

    @property
    def keys(self) -> int:
        return int(self.state.shape[-2 if self.rule.keys_first else -1])

    def bind(self, planner: Planner, *others: Source) -> tuple[Arguments, "Recurrence"]:
        """The number of keys is compiled in. So are all inner sizes for one token, since a model has few.

        `others` are the kernel's further operands, which the caller binds.
        """
        inputs = (self.scale, self.state, self.new, self.out, *self.terms.values(), *self.slots)
        arguments = Arguments(
            planner.capabilities,
            largest_offset=sources.largest_offset(*inputs, *others),
            divisibility=4,
            fixed=self.out.shape[1] == 1,
        )
        scale, state, new, out, *rest = bind_operands(inputs, arguments)
        axis = 2 if self.rule.keys_first else 3
        state.shape = (*state.shape[:axis], self.keys, *state.shape[axis + 1 :])
        terms = dict(zip(self.terms, rest))
        return arguments, Recurrence(self.rule, terms, scale, state, new, out, tuple(rest[len(terms) :]))

    def cell(self, key: Value, column: Value) -> At:
        return (key, column) if self.rule.keys_first else (column, key)

    def slot(self, sequence: Value, written: bool) -> tuple[Value, Value]:
        """Where a sequence's state is read or written, which is always safe to read, and whether it was in range."""
        if not self.slots:
            return sequence, ir.value_of(True)
        return bounds_checked(self.slots[written][sequence], self.state.shape[0], wraps=False)

    def initial_state(self, place: At, key: Value, column: Value) -> Value:
        """The state that a sequence and head start from."""
        slot, inside = self.slot(place[0], written=False)
        state = self._widened(self.state[(slot, place[1], *self.cell(key, column))], max(key.lanes, column.lanes))
        return ir.where(inside, state, 0.0)

    def save_state(self, snapshot: Int, place: At, key: Value, column: Value, state: Value) -> None:
        slot, inside = self.slot(place[0], written=True)
        with ir.when(inside):
            self.new[(snapshot, slot, place[1], *self.cell(key, column))] = state

    def key_head(self, head: Value) -> tuple[Value, Value]:
        """The head of `k` that a head reads, and whether no head before it does."""
        heads = self.out.shape[2]
        distinct = self.terms["k"].shape[2]
        is_first = head < distinct if self.rule.tiled else head % ir.maximum(heads // distinct, 1) == 0
        return ir.value_of(_shared_index(head, heads, distinct, self.rule.tiled)), is_first

    def positions(self, place: At, token: Int, index: Int, by_value: bool) -> Iterator[tuple[str, Source, At]]:
        """Where to read a token's terms, by value or by key, at `index`. `place` is (sequence, head)."""
        sequences, _, heads, _ = self.out.shape
        for name, source in self.terms.items():
            if name != "rates" and (name in BY_VALUE) == by_value:
                sequence = _shared_index(place[0], sequences, source.shape[0], False)
                head = _shared_index(place[1], heads, source.shape[2], self.rule.tiled)
                at = (sequence, 0 if is_one(source.shape[1]) else token, head, 0 if is_one(source.shape[3]) else index)
                yield name, source, tuple(map(ir.value_of, at))

    def read(self, place: At, token: Int, index: Value, by_value: bool) -> Terms:
        return {name: self._widened(source[at]) for name, source, at in self.positions(place, token, index, by_value)}

    def advance(self, tile: Tile, head: Value, terms: Terms) -> Value:
        """Take a tile through one token, given its terms by value. Returns the output."""
        values = terms["v"]
        steps = tile.per_column(terms["step"]) if "step" in terms else []
        if "beta" in terms:
            values = terms["beta"] * (values - self._read_state(tile))
        recalled = tile.per_column(self._read_state(tile)) if "a" in self.terms else []
        sums = self._zeros(tile)
        column_values = tile.per_column(values)
        for key, by_key, state, write_back in tile.chunks():
            new_state = []
            for at, (column, old, value, total) in enumerate(zip(tile.columns, state, column_values, sums)):
                decay = math.exp(steps[at] * self.terms["rates"][head, column, key]) if steps else by_key["decay"]
                added = by_key["k"] * value
                if recalled:
                    added = ir.mad(by_key["b"], recalled[at], added)
                new_state.append(ir.mad(old, decay, added))
                read_out = ir.mad(by_key["bonus"], added, old) if "bonus" in by_key else new_state[-1]
                total.value = ir.mad(by_key["q"], read_out, total.value)
            write_back(new_state)
        return tile.total([total.value for total in sums]) * self.scale[()]

    def _read_state(self, tile: Tile) -> Value:
        """Each column's dot product with `a`, or in the delta rule with the decayed key."""
        sums = self._zeros(tile)
        for _, by_key, state, _ in tile.chunks():
            probe = by_key["a"] if "a" in by_key else by_key["k"] * by_key["decay"]
            for old, total in zip(state, sums):
                total.value = ir.mad(probe, old, total.value)
        return tile.total([total.value for total in sums])

    def _zeros(self, tile: Tile) -> list[ir.Variable]:
        return [ir.Variable(self._widened(ir.value_of(0.0)), tile.key_lanes * column.lanes) for column in tile.columns]

    def _widened(self, value: Value, lanes: int | None = None) -> Value:
        return ir.splat(ir.cast(value, self.out.dtype), lanes or value.lanes)

    @property
    def snapshot_tokens(self) -> Int:
        """How many of the last tokens have the state saved after them. Those must go through the loop of `tokens`."""
        return 0 if is_one(self.new.shape[0]) else self.new.shape[0]

    def tokens(self, save: Callable[[Int], None], start: Int = 0) -> Iterator[Value]:
        """Loop over the tokens from `start`, and call `save(snapshot)` whenever the state is one that is returned."""
        count = self.out.shape[1]
        snapshots = self.new.shape[0]
        if not is_one(snapshots):
            for snapshot in ir.loop(count, snapshots):
                save(snapshot)
        for token in ir.loop(start, count, runs=isinstance(start, int)):
            yield token
            if not is_one(snapshots):
                with ir.when(count - 1 - token < snapshots):
                    save(ir.assume(count - 1 - token, 0))
        if is_one(snapshots):
            save(0)


def output_start(states: Shape) -> int:
    """One buffer holds the new states and then, aligned for any vector, the output."""
    return ceil_div(prod(states), 16) * 16


def is_one(extent: Int) -> bool:
    return isinstance(extent, int) and extent == 1


def _shared_index(position: Value, count: Int, distinct: Int, tiled: bool) -> Int:
    if is_one(distinct):
        return 0
    return position % distinct if tiled else position // ir.maximum(count // distinct, 1)
