"""What one sequence has in the paged cache: its block tables, and its slots of recurrent state."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from opwright.models.llm.state import BLOCK, NOWHERE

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
        self.previous, self.current, self.length = (
            self.current,
            Snapshot(self.length + count, self.next_slot),
            self.length + count,
        )
        if self.length == self.mark:
            self.marked = self.current

    def forked(self) -> "Holding":
        self.shared = max(map(len, self.tables.values()), default=0)
        return replace(self, tables={window: table.copy() for window, table in self.tables.items()})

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


def _needed(length: int, window: int) -> range:
    """The blocks that hold what the token at this position sees of those before it."""
    return range(max(length - window + 1, 0) // BLOCK, blocks_of(length))
