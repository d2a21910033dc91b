"""Host memory, in huge pages where the system has them. In small pages, streaming weights takes up to twice as long."""

import mmap
import threading

import numpy as np

from opwright import system
from opwright.backends.device import ALIGNMENT, Memory
from opwright.system import pages

_HUGE_PAGE = 2 << 20
#: Allocations from this size up are cut from slabs, so that those smaller than a huge page can share one.
_SMALLEST = 64 << 10
_SLAB = 16 << 20


class _Slab:
    def __init__(self, size: int) -> None:
        self.pages = pages.map_private(size + _HUGE_PAGE)
        self.address = np.frombuffer(self.pages, np.uint8).ctypes.data
        self.used = -self.address % _HUGE_PAGE
        self.end = self.used + size
        pages.prefer_huge(self.pages, self.used, size // _HUGE_PAGE * _HUGE_PAGE)

    def take(self, size: int) -> Memory:
        memory = Memory(size, self.address + self.used, self)
        self.used += _in_pages(size)
        return memory


def _in_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Heap:
    """A slab is unmapped when its last allocation goes. Until then the pages of the others go back one by one."""

    def __init__(self) -> None:
        self._slab: _Slab | None = None
        self._new_lock()
        system.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    def allocate(self, size: int) -> Memory:
        if size < _SMALLEST:
            block = np.empty(size + ALIGNMENT, np.uint8)
            return Memory(size, -(-block.ctypes.data // ALIGNMENT) * ALIGNMENT, block)
        if size >= _SLAB // 2:
            return _Slab(_in_pages(size)).take(size)
        with self._lock:
            if self._slab is None or self._slab.used + size > self._slab.end:
                self._slab = _Slab(_SLAB)
            return self._slab.take(size)

    def free(self, memory: Memory) -> None:
        slab, memory.handle = memory.handle, None
        if isinstance(slab, _Slab):
            pages.discard(slab.pages, memory.address - slab.address, _in_pages(memory.size))
