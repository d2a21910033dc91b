"""Prefix caching: a radix tree of the blocks that sequences have filled, so that a later prompt skips what it shares.

A node is found by its tokens themselves, so there is no hash that could collide. The tree holds no block against a
living sequence: when a pool runs out, the least recently used are forgotten.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from opwright.models.llm.holding import Holding, PoolKey, Snapshot
from opwright.models.llm.state import BLOCK, NOWHERE

#: Sharing part of a block takes a copy of it, which fewer tokens than this are not worth.
_LEAST_PART = 16
#: How many of a node's latest children are searched for part of a block.
_MOST_SIBLINGS = 64
#: A block's tokens, and whatever else its state depends on, such as the images that lie in it.
_Key = tuple[tuple[int, ...], tuple[Hashable, ...]]


class Text(NamedTuple):
    """All that a sequence's state is computed from."""

    tokens: Sequence[int]
    #: Each is (start, stop, key): what else the state of those positions depends on.
    extras: Sequence[tuple[int, int, Hashable]] = ()

    def key(self, start: int, stop: int) -> _Key:
        return tuple(self.tokens[start:stop]), tuple(each for each in self.extras if each[0] < stop and start < each[1])


@dataclass(eq=False, slots=True)
class _Node:
    """Up to a block of tokens. Only a whole block has children."""

    parent: "_Node | None" = None
    key: _Key = ((), ())
    #: Its block in each pool that still has one, and any slot with the recurrent state after its last token.
    numbers: dict[PoolKey, int] = field(default_factory=dict)
    children: dict[_Key, "_Node"] = field(default_factory=dict)


class Prefixes:
    def __init__(self, windows: Sequence[int | None], is_recurrent: bool) -> None:
        self._windows = windows
        self._is_recurrent = is_recurrent
        self._root = _Node()
        #: The least recently used come first, and a node comes before its parent.
        self._by_age: OrderedDict[_Node, None] = OrderedDict()

    def publish(self, text: Text, holding: Holding) -> None:
        """Remember all that a sequence has in the cache."""
        holding.published = holding.length
        path = [self._root]
        for number, start in enumerate(range(0, holding.length, BLOCK)):
            key = text.key(start, min(start + BLOCK, holding.length))
            node = path[-1].children.get(key) or path[-1].children.setdefault(key, _Node(path[-1], key))
            self._by_age[node] = None  # first, so that the tree never has a block that a sweep does not see
            for window, table in holding.tables.items():
                if table[number]:
                    node.numbers.setdefault(window, table[number])
            path.append(node)
        if self._is_recurrent and holding.length:
            path[-1].numbers.setdefault("slots", holding.current.slot)
        self._touch(path[1:])

    def find(self, text: Text, most: int) -> tuple[Holding | None, int]:
        """The longest start of a text, up to `most` tokens, from which a sequence can go on.

        Also gives how many tokens are known at all. That is more if a window or a recurrent state is gone.
        """
        known = 0
        for path, length in self._matches(text, most):
            known = max(known, length)
            is_whole = length == (len(path) - 1) * BLOCK + len(path[-1].key[0])
            slot = path[-1].numbers.get("slots", NOWHERE) if is_whole else NOWHERE
            if self._is_recurrent and slot == NOWHERE:
                continue
            tables = {window: [node.numbers.get(window, 0) for node in path] for window in self._windows}
            holding = Holding(tables, length, shared=len(path), current=Snapshot(length, slot))
            if holding.has_windows(length):
                self._touch(path)
                return holding, known
        return None, known

    def numbers(self, key: PoolKey) -> Counter[int]:
        """The blocks or slots that are remembered, and by how many nodes."""
        found = Counter(node.numbers.get(key, NOWHERE) for node in list(self._by_age))
        del found[NOWHERE]
        return found

    def forget(self, key: PoolKey, held: set[int], count: int) -> None:
        """The least recently used, until this many more are free. To forget what is `held` would free nothing."""
        users = self.numbers(key)
        for node in list(self._by_age):
            if count <= 0:
                return
            if key in node.numbers and node.numbers[key] not in held:
                number = node.numbers.pop(key)
                users[number] -= 1
                count -= not users[number]
                if key is None:  # without full attention's block the rest is of no use
                    node.numbers.clear()
                self._prune(node)

    def _matches(self, text: Text, most: int) -> Iterator[tuple[list[_Node], int]]:
        """Paths that begin as the text does, and for how many tokens. The longest comes first."""
        path = [self._root]
        while (stop := len(path) * BLOCK) <= most:
            child = path[-1].children.get(text.key(stop - BLOCK, stop))
            if child is None or not self._is_usable(child):
                break
            path.append(child)
        for depth in reversed(range(len(path))):
            for count, node in self._parts(path[depth], text, depth * BLOCK, most):
                yield [*path[1 : depth + 1], node], depth * BLOCK + count
            if depth:
                yield path[1 : depth + 1], depth * BLOCK

    def _parts(self, parent: _Node, text: Text, start: int, most: int) -> list[tuple[int, _Node]]:
        """The children that share only some of their block with the text, and how many tokens."""
        tokens, extras = text.key(start, min(start + BLOCK, most))
        found = []
        for node in islice(reversed(parent.children.values()), _MOST_SIBLINGS):
            count = common_length(tokens, node.key[0]) if node.key[1] == extras and self._is_usable(node) else 0
            if (1 if self._is_recurrent and start else _LEAST_PART) <= count < BLOCK:
                found.append((count, node))
        return sorted(found, key=lambda pair: -pair[0])

    def _is_usable(self, node: _Node) -> bool:
        return None in node.numbers or None not in self._windows

    def _touch(self, path: Sequence[_Node]) -> None:
        for node in reversed(path):
            self._by_age[node] = None
            self._by_age.move_to_end(node)

    def _prune(self, node: _Node) -> None:
        while node.parent and not node.numbers and not node.children:
            node.parent.children.pop(node.key, None)
            self._by_age.pop(node, None)
            node = node.parent


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of their equal starts."""
    return next((at for at, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))
