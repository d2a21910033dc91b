"""The state of all of a model's sequences: paged KV blocks, and slots of recurrent state.

Layers with the same window share one numbering of blocks, so a sequence has one block table for each size of window.
Nothing is ever handed back. When a pool runs out, whatever no living sequence holds is free again (mark and sweep), so
neither a fork nor an interrupt can free a block twice. Of that, what the prefix cache remembers is used last.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

import opwright as ow
from opwright import Device, State, Tensor
from opwright.errors import OutOfMemoryError
from opwright.lifetime import releasing
from opwright.models.llm.holding import Holding, PoolKey, Snapshot, blocks_of, most_held
from opwright.models.llm.prefixes import Prefixes
from opwright.models.llm.state import BLOCK, NOWHERE, Paged, Recurrent, Shared, StateKind
from opwright.models.llm.storage import copy_rows, element_bytes, keep_rows, new_state

_LEAST_BLOCKS = 8
#: A sequence holds up to this many recurrent states. A pool has as many again, for the prefix cache.
_SEQUENCE_SLOTS = 4
_LEAST_SLOTS = 2 * _SEQUENCE_SLOTS
#: A full pool forgets one part in this many of its prefixes at once, so that sweeps are rare.
_SWEPT_SHARE = 16


@dataclass
class _Pool:
    layers: list[int] = field(default_factory=list)
    size: int = 0
    #: The size beyond which it grows only for a sequence that runs alone.
    budget: int = NOWHERE
    #: In falling order, so that a sequence tends to get neighbours.
    free: list[int] = field(default_factory=list)


def state_shapes(kind: StateKind, size: int) -> Iterator[tuple[int, ...]]:
    """Of a layer's states, with room for this many blocks or slots."""
    if isinstance(kind, Paged):
        yield from ((kind.heads, size * BLOCK, dim) for dim in kind.dims)
    elif isinstance(kind, Recurrent):
        yield from ((size, *shape) for shape in kind.shapes)


def state_bytes(kind: StateKind, tokens: int, itemsize: float) -> list[int]:
    """The sizes of a layer's states for one sequence of this length."""
    if isinstance(kind, Paged):
        return [int(itemsize * math.prod(shape)) for shape in state_shapes(kind, most_held(kind.window, tokens))]
    return [4 * math.prod(shape) for shape in state_shapes(kind, _LEAST_SLOTS)]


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
        self.prefixes = Prefixes(self.windows, self.is_recurrent)
        self._copy_rows = ow.compile(_copy_rows)

    def state_of(self, layer: int) -> tuple[State, ...]:
        kind = self._kinds[layer]
        return self._states[kind.layer if isinstance(kind, Shared) else layer]

    def hold(self, holding: Holding) -> object:
        """A token: the holding's blocks and slots are its own for as long as that lives."""
        self._holdings[id(holding)] = holding
        return releasing(self._holdings.pop, id(holding))

    def set_budget(self, tokens: int, sequences: int) -> None:
        """Give `has_room` its limit: this many tokens in all, of up to so many sequences."""
        for key, pool in self._pools.items():
            pool.budget = self._size_for(key, tokens, sequences)

    def keep_size(self) -> None:
        """Make the present size the budget."""
        for pool in self._pools.values():
            pool.budget = pool.size or pool.budget

    def bytes_for(self, tokens: int, sequences: int, device: Device) -> float:
        """What the cache takes of a device, when it holds this many tokens of so many sequences."""
        return sum(
            math.prod(shape) * (4 if key == "slots" else element_bytes(self._dtype))
            for key, pool in self._pools.items()
            for layer in pool.layers
            if self._devices[layer] is device
            for shape in state_shapes(self._kinds[layer], self._size_for(key, tokens, sequences))
        )

    def allocate(self, tokens: int, sequences: int) -> None:
        """Grow to this size now, as far as the budget and the memory allow, since each growth voids the plans."""
        for key, pool in self._pools.items():
            size = min(self._size_for(key, tokens, sequences), pool.budget)
            if size > pool.size:
                with suppress(OutOfMemoryError):
                    self._grow(pool, {each for each in (size, size // 2, size // 4) if each > pool.size})

    def reserve(self, holding: Holding, length: int) -> None:
        """Make room for a sequence to reach this length, so that the cache grows once on the way."""
        for window in self.windows:
            self._ensure(window, holding.missing(window, length))

    def has_room(self, wanted: Sequence[tuple[Holding, int]]) -> bool:
        """Whether all these sequences can reach their lengths within the budget. If so, the room is made."""
        for key, pool in self._pools.items():
            count = sum(each.missing_slots() if key == "slots" else each.missing(key, size) for each, size in wanted)
            if count > len(pool.free) and len(self._held(key)) + count > max(pool.budget, pool.size):
                return False
            try:
                self._ensure(key, count)
            except OutOfMemoryError:
                pool.budget = pool.size
                return False
        return True

    def usage(self) -> tuple[int, int, int]:
        """All the blocks, those that sequences hold, and the others that the prefix cache remembers."""
        total = held = remembered = 0
        for window in self.windows:
            numbers = self._held(window)
            total += max(self._pools[window].size - 1, 0)
            held += len(numbers) - 1
            remembered += len(self.prefixes.numbers(window).keys() - numbers)
        return total, held, remembered

    def prepare(self, holding: Holding, count: int) -> None:
        """Give a sequence blocks of its own for its next tokens, and a slot for the state after them."""
        first, partly_filled = divmod(holding.length, BLOCK)
        if self.is_recurrent and holding.next_slot == NOWHERE:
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
        if start.length < holding.published:
            holding.shared, holding.published = blocks_of(holding.length), start.length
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
        held = self._held(key)
        if len(held) + count > pool.size:
            self._grow_for(key, len(held) + count)
        spare = pool.size - len(held | self.prefixes.numbers(key).keys())
        if spare < count:
            self.prefixes.forget(key, held, count - spare + pool.size // _SWEPT_SHARE)
        taken = held | self.prefixes.numbers(key).keys()
        pool.free = [number for number in reversed(range(pool.size)) if number not in taken]

    def _grow_for(self, key: PoolKey, needed: int) -> None:
        pool = self._pools[key]
        zeros = int(key != "slots")
        doubled = zeros + self._rounded(max(needed - zeros, _LEAST_BLOCKS if zeros else _LEAST_SLOTS))
        if needed <= pool.budget:
            doubled = min(doubled, pool.budget)
        try:
            self._grow(pool, {doubled, min(needed + needed // 8, doubled), needed})
        except OutOfMemoryError as error:
            wanted = f"{(needed - zeros) * BLOCK:,} tokens" if zeros else f"{needed} recurrent states"
            raise OutOfMemoryError(f"the cache cannot grow to hold {wanted}: {error}") from None

    def _size_for(self, key: PoolKey, tokens: int, sequences: int) -> int:
        if key == "slots":
            return _SEQUENCE_SLOTS * (1 + min(sequences, blocks_of(tokens) // _LEAST_BLOCKS))
        return 1 + min(blocks_of(tokens), sequences * most_held(key, tokens))

    def _held(self, key: PoolKey) -> set[int]:
        """Meanwhile another thread may fork a sequence and rewind it, so this goes on until it finds no new one."""
        held = set() if key == "slots" else {0}  # block 0 stays zeros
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
        cause = ""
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
        states = tuple(new_state(shape, self._dtype if axis else "float32", self._devices[layer]) for shape in shapes)
        for new, old in zip(states, self._states[layer]) if kept else ():
            keep_rows(new, old, kept * BLOCK if axis else kept, axis)
        self._states[layer] = states

    def _copy(self, window: int | None, block: int) -> int:
        (new,) = self._take(window, 1)
        layers = self._pools[window].layers
        rows = np.array([[block], [new]], np.int32) * BLOCK + np.arange(BLOCK, dtype=np.int32)
        uploaded = {device: ow.tensor(rows, device=device) for device in {self._devices[layer] for layer in layers}}
        for layer in layers:
            self._copy_rows(self._states[layer], uploaded[self._devices[layer]])
        return new


def _copy_rows(states: Sequence[State], rows: Tensor) -> None:
    for state in states:
        copy_rows(state, rows[0], rows[1])
