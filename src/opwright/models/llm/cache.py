"""The state of all of a model's sequences: paged KV blocks, and slots of recurrent state.

Layers with the same window share one numbering of blocks, so a sequence has one block table for each size of window.
Nothing is ever handed back. When a pool runs out, whatever no living sequence holds is free again (mark and sweep), so
neither a fork nor an interrupt can free a block twice.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import opwright as ow
from opwright import Device, State
from opwright.errors import OutOfMemoryError
from opwright.lifetime import releasing
from opwright.models.llm.holding import Holding, PoolKey, Snapshot, blocks_of
from opwright.models.llm.state import BLOCK, NOWHERE, Paged, Recurrent, Shared, StateKind

#: The most tokens that a sequence adds in one step.
CHUNK = 512
_LEAST_BLOCKS = 8
_LEAST_SLOTS = 4


@dataclass
class _Pool:
    layers: list[int] = field(default_factory=list)
    size: int = 0
    #: In falling order, so that a sequence tends to get neighbours.
    free: list[int] = field(default_factory=list)


def state_shapes(kind: StateKind, size: int) -> Iterator[tuple[int, ...]]:
    """Of a layer's states, with room for this many blocks or slots."""
    if isinstance(kind, Paged):
        yield from ((kind.heads, size * BLOCK, dim) for dim in kind.dims)
    elif isinstance(kind, Recurrent):
        yield from ((size, *shape) for shape in kind.shapes)


def state_bytes(kind: StateKind, tokens: int, itemsize: int) -> list[int]:
    """The sizes of a layer's states for one sequence of this length."""
    if isinstance(kind, Paged):
        return [itemsize * math.prod(shape) for shape in state_shapes(kind, _most_held(kind.window, tokens))]
    return [4 * math.prod(shape) for shape in state_shapes(kind, _LEAST_SLOTS)]


def _most_held(window: int | None, tokens: int) -> int:
    return blocks_of(min(tokens, window + CHUNK + 2 * BLOCK) if window else tokens)


class Cache:
    """Its caller runs one step at a time."""

    def __init__(
        self,
        kinds: Sequence[StateKind],
        devices: Sequence[Device],
        dtype: str,
        context: int,
        growing: Callable[[], None],
    ) -> None:
        """`growing` is called before states are replaced by larger ones."""
        self._growing = growing
        self._kinds = kinds
        self._devices = devices
        self._dtype = dtype
        self._most_blocks = blocks_of(context)
        self._states: list[tuple[State, ...]] = [() for _ in kinds]
        self._holdings: dict[int, Holding] = {}
        self._pools: dict[PoolKey, _Pool] = {}
        for number, kind in enumerate(kinds):
            if not isinstance(kind, Shared):
                key: PoolKey = kind.window if isinstance(kind, Paged) else "slots"
                self._pools.setdefault(key, _Pool()).layers.append(number)
        self.windows = tuple(key for key in self._pools if key != "slots")
        self.is_recurrent = "slots" in self._pools
        #: The entries of a block table on the device. It only doubles, so that few plans are ever made again.
        self.table_width = min(_LEAST_BLOCKS, self._most_blocks)

    def state_of(self, layer: int) -> tuple[State, ...]:
        kind = self._kinds[layer]
        return self._states[kind.layer if isinstance(kind, Shared) else layer]

    def hold(self, holding: Holding) -> object:
        """A token: the holding's blocks and slots are its own for as long as that lives."""
        self._holdings[id(holding)] = holding
        return releasing(self._holdings.pop, id(holding))

    def reserve(self, holding: Holding, length: int) -> None:
        """Make room for a sequence to reach this length, so that the cache grows once on the way."""
        blocks = blocks_of(length)
        for window, table in holding.tables.items():
            if blocks > len(table):
                self._ensure(window, min(blocks - len(table), _most_held(window, length) - sum(map(bool, table))))
        if blocks > self.table_width:
            self.table_width = self._rounded(blocks)

    def prepare(self, holding: Holding, count: int) -> None:
        """Give a sequence blocks of its own for its next tokens, and a slot for the state after them."""
        first, partly_filled = divmod(holding.length, BLOCK)
        if self.is_recurrent:
            (holding.next_slot,) = self._take("slots", 1)
        if 0 < partly_filled <= BLOCK - count and first >= holding.shared:  # as most decode steps find it
            return
        self.reserve(holding, holding.length + count)
        for window, table in holding.tables.items():
            if first < holding.shared:
                table[first:] = [self._copy(window, table[first])] if partly_filled else []
            if (missing := blocks_of(holding.length + count) - len(table)) > 0:
                if window:
                    holding.slide(window)
                table += self._take(window, missing)
        holding.shared = min(holding.shared, first)

    def rewind(self, holding: Holding, length: int) -> None:
        """Forget the tokens from `length` on. Where the state there is gone, forget more: back to where it is known."""
        snapshots = [holding.current, holding.previous, holding.marked, Snapshot()]
        if not self.is_recurrent:
            snapshots += [Snapshot(min(length, holding.length)), Snapshot(min(holding.mark, holding.length))]
        snapshots = [each for each in snapshots if each.length <= min(length, holding.length)]
        start = max(each for each in snapshots if holding.has_windows(each.length))
        holding.current, holding.length = start, start.length
        holding.previous, holding.marked = (
            each if each.length <= start.length else Snapshot() for each in (holding.previous, holding.marked)
        )
        for table in holding.tables.values():
            del table[blocks_of(start.length) :]

    def _take(self, key: PoolKey, count: int) -> list[int]:
        self._ensure(key, count)
        return [self._pools[key].free.pop() for _ in range(count)]

    def _ensure(self, key: PoolKey, count: int) -> None:
        pool = self._pools[key]
        if len(pool.free) >= count:
            return
        zeros = int(key != "slots")
        held = self._held(key) | set(range(zeros))
        if (needed := len(held) + count) > pool.size:
            doubled = zeros + self._rounded(max(needed - zeros, _LEAST_BLOCKS if zeros else _LEAST_SLOTS))
            try:
                self._grow(pool, {doubled, min(needed + needed // 8, doubled), needed})
            except OutOfMemoryError as error:
                wanted = f"{(needed - zeros) * BLOCK:,} tokens" if zeros else f"{needed} recurrent states"
                raise OutOfMemoryError(f"the cache cannot grow to hold {wanted}: {error}") from None
        pool.free = [number for number in reversed(range(pool.size)) if number not in held]

    def _held(self, key: PoolKey) -> set[int]:
        """Meanwhile another thread may fork a sequence and rewind it, so this goes on until it finds no new one."""
        held: set[int] = set()
        seen: dict[int, Holding] = {}
        while new := {name: each for name, each in self._holdings.copy().items() if name not in seen}:
            held.update(*(holding.numbers(key) for holding in new.values()))
            seen |= new
        return held - {NOWHERE}

    def _rounded(self, blocks: int) -> int:
        """Up to a power of two, or to one whole context if that is enough."""
        power = 1 << (blocks - 1).bit_length()
        return min(power, self._most_blocks) if blocks <= self._most_blocks else power

    def _grow(self, pool: _Pool, sizes: set[int]) -> None:
        """To the largest size that fits. A layer at a time, so that the old and the new are never all in memory."""
        self._growing()
        for size in sorted(sizes, reverse=True):
            try:
                for layer in pool.layers:
                    self._resize(layer, size, pool.size)
                pool.size = size
                return
            except OutOfMemoryError as error:
                cause = str(error)  # its traceback holds states, and so it must go first
            for layer in pool.layers:  # those that did grow would leave no room for anything else
                self._resize(layer, pool.size, pool.size)
        raise OutOfMemoryError(cause)

    def _resize(self, layer: int, size: int, kept: int) -> None:
        """The first `kept` blocks or slots keep their contents."""
        kind = self._kinds[layer]
        shapes = list(state_shapes(kind, size)) if size else []
        if shapes == [state.shape for state in self._states[layer]]:
            return
        axis = int(isinstance(kind, Paged))
        zero = ow.tensor(0, self._dtype if axis else "float32", self._devices[layer])
        states = tuple(State(ow.broadcast_to(zero, shape)) for shape in shapes)
        for new, old in zip(states, self._states[layer]) if kept else ():
            rows = old.value[:, : kept * BLOCK] if axis else old.value[:kept]
            places = ow.arange(rows.shape[axis], dtype="int32", device=new.device)
            ow.write_rows(new, rows, places, axis=axis, mode="drop")
        self._states[layer] = states

    def _copy(self, window: int | None, block: int) -> int:
        (new,) = self._take(window, 1)
        for layer in self._pools[window].layers:
            places = ow.arange(new * BLOCK, (new + 1) * BLOCK, dtype="int32", device=self._devices[layer])
            for state in self._states[layer]:
                rows = ow.copy(state.value[:, block * BLOCK : (block + 1) * BLOCK])
                ow.write_rows(state, rows, places, axis=1, mode="drop")
        return new
