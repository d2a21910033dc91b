"""Where a plan's temporary buffers lie. Plans for nearby run-time sizes share that, so that a new size costs little."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opwright.backends.device import Step
from opwright.compiler import arena
from opwright.compiler.arena import Span
from opwright.kernels.core.launch import Launch
from opwright.runtime.shared_arena import Arena
from opwright.sizes import is_size

#: A buffer of an open size gets room for it rounded up to so many significant bits, which is at most an eighth more.
_ROOM_BITS = 4


@dataclass(eq=False)
class MemoryPlan:
    #: The bytes that it has for each distinct open size.
    rooms: list[int]
    places: dict[Hashable, Span]
    arenas: list[int]
    barriers: list[bool] = field(default_factory=list)
    #: The steps that were last made with it, and their arena. Those that have no open size serve again.
    last_steps: tuple[Arena, list[Step]] | None = None


class MemoryPlanner:
    """It keeps only its latest plan, which is enough for a KV cache that grows."""

    def __init__(self, launches: Sequence[Launch], sizes: Mapping[Hashable, int], largest: int) -> None:
        """`sizes` has the bytes of each temporary buffer, and `largest` those of the device's largest allocation."""
        self._launches = launches
        self._sizes = sizes
        self._largest = largest
        self._open = {id(size): size for size in sizes.values() if is_size(size)}
        self._latest: MemoryPlan | None = None

    def plan(self, bound: Callable[[Any], Any]) -> MemoryPlan:
        rooms = [self._room(bound(size)) for size in self._open.values()]
        latest = self._latest
        if latest is None or latest.rooms != rooms:
            room_of = dict(zip(self._open, rooms))
            sizes = {buffer: room_of.get(id(size), size) for buffer, size in self._sizes.items()}
            latest = self._latest = MemoryPlan(rooms, *arena.lay_out(self._launches, sizes, self._largest))
        return latest

    def _room(self, size: int) -> int:
        step = 1 << max(size.bit_length() - _ROOM_BITS, 0)
        room = -(-size // step) * step
        return room if room <= self._largest else size
