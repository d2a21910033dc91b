"""What one sequence has in the paged cache: its block tables, and its slots of recurrent state."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from opwright.models.llm.state import BLOCK, CHUNK, NOWHERE

#: A size of window or None, for a pool of blocks, or the pool of recurrent slots.
PoolKey = int | Literal["slots"] | None


class Snapshot(NamedTuple):
    """The recurrent state after some tokens. A slot is written by one step, or one run of them, and never after."""

    length: int = 0
    slot: int = NOWHERE


@dataclass
class Holding:
    #: For each window, the block of each `BLOCK` positions. Block 0 is zeros, and stands for those that are gone.
    tables: dict[int | None, list[int]]
    #: The tokens whose state is in the cache.
    length: int = 0
    #: The first blocks of each table, which a fork may hold too. They are copied before they are written.
    shared: int = 0
    #: The tokens that the prefix cache may give to others. Their rows are never written again, but later ones may be.
    published: int = 0
    #: A length to keep what is needed for going on from there, such as the end of a chat's prompt.
    mark: int = 0
    #: The recurrent state at `length`, before the latest step, and at `mark`.
    current: Snapshot = field(default_factory=Snapshot)
    previous: Snapshot = field(default_factory=Snapshot)
    marked: Snapshot = field(default_factory=Snapshot)
    #: The slot that the step under way writes.
    next_slot: int = NOWHERE

    def numbers(self, key: PoolKey) -> Sequence[int]:
        if key == "slots":
            return self.current.slot, self.previous.slot, self.marked.slot, self.next_slot
        return self.tables[key]

    def advance(self, count: int) -> None:
        """Note that a step has added this many tokens."""
        after = Snapshot(self.length + count, self.next_slot)
        self.previous, self.current, self.length, self.next_slot = self.current, after, after.length, NOWHERE
        if self.length == self.mark:
            self.marked = self.current

    def forked(self) -> "Holding":
        self.shared = max(map(len, self.tables.values()), default=0)
        return replace(self, tables={window: table.copy() for window, table in self.tables.items()}, next_slot=NOWHERE)

    def adopt(self, other: "Holding") -> None:
        """Share what another holds, in place of all that this one does."""
        self.previous = self.marked = Snapshot()
        self.shared, self.tables, self.current, self.length = other.shared, other.tables, other.current, other.length

    def missing(self, window: int | None, length: int) -> int:
        """The most blocks that it takes from a pool on its way to this length."""
        table = self.tables[window]
        first = self.length // BLOCK
        blocks = blocks_of(length) - (first if first < self.shared else len(table))
        if window and blocks > 0:
            blocks = min(blocks, most_held(window, length) - sum(map(bool, table)))
        return max(blocks, 0)

    def missing_slots(self) -> int:
        """A running sequence has the states before and after its latest step, and the one that the next writes."""
        return 3 - len({self.current.slot, self.previous.slot, self.next_slot} - {NOWHERE})

    def has_windows(self, length: int) -> bool:
        """Whether every window still has what the token at this position sees."""
        tables = self.tables.items()
        return all(table[number] for window, table in tables if window for number in _needed(length, window))

    def slide(self, window: int) -> None:
        """Let go of the blocks behind the window. One more is kept, so that a short rewind costs nothing."""
        table = self.tables[window]
        marked = _needed(self.mark, window)
        for number in range(_needed(self.length, window + BLOCK).start):
            if number not in marked:
                table[number] = 0


def blocks_of(tokens: int) -> int:
    return -(-tokens // BLOCK)


def most_held(window: int | None, tokens: int) -> int:
    """The blocks that a sequence of this length needs at once."""
    return blocks_of(min(tokens, window + CHUNK + 2 * BLOCK) if window else tokens)


def _needed(length: int, window: int) -> range:
    """The blocks that hold what the token at this position sees of those before it."""
    return range(max(length - window + 1, 0) // BLOCK, blocks_of(length))
