"""The temporary memory that a function's plans hold between calls. One runs at a time, so they share it."""

import weakref
from collections.abc import Sequence
from contextlib import suppress

from opwright.backends.device import Device
from opwright.errors import OutOfMemoryError
from opwright.tensors.locks import Guarded
from opwright.tensors.storage import Storage, allocator_of


class Arena(Guarded):
    """A plan holds its lock while it runs. It has several allocations only if one would be too large."""

    def __init__(self, storages: Sequence[Storage] = ()) -> None:
        super().__init__()
        self.storages = storages


class Arenas:
    """Hands out one function's arenas. The plans own them, so an arena that was outgrown goes with its last plan."""

    def __init__(self) -> None:
        self._largest: weakref.WeakValueDictionary[Device, Arena] = weakref.WeakValueDictionary()

    def take(self, device: Device, sizes: Sequence[int]) -> Arena:
        allocate = allocator_of(device).allocate
        if len(sizes) != 1:
            return Arena([allocate(size) for size in sizes])
        arena = self._largest.get(device)
        held = arena.storages[0].memory.size if arena else 0
        if arena and sizes[0] <= held:
            return arena
        storage = None
        if 2 * held > sizes[0]:
            with suppress(OutOfMemoryError):  # by doubling, all the outgrown ones together are smaller than the last
                storage = allocate(2 * held)
        arena = self._largest[device] = Arena([storage or allocate(sizes[0])])
        return arena
