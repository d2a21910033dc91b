"""The logical device with all that belongs to it, behind one lock."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from opwright.backends.device import Memory
from opwright.backends.vulkan.adapter import Adapter
from opwright.backends.vulkan.memory import Heap
from opwright.backends.vulkan.pipelines import Pipelines
from opwright.backends.vulkan.queue import Queue
from opwright.errors import DeviceError, Error, OutOfMemoryError


class Context:
    """Use its parts only in `with context.entered()`. They are made on first use, because they take device memory."""

    heap: Heap
    pipelines: Pipelines
    queue: Queue

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._device: Any = None
        self._chores: deque[Callable[[], None]] = deque()

    def entered(self) -> AbstractContextManager[bool]:
        """The lock itself, since Ctrl-C could come between the steps of an `__enter__` that is written in Python."""
        if os.getpid() != self._process:
            raise DeviceError("Vulkan does not work in a forked child: start processes with the spawn method")
        if self._device is None or self._chores:
            with self._lock:
                if self._device is None:
                    self._open()
                self._do_chores()
        return self._lock

    def _open(self) -> None:
        device = self._adapter.open()
        self.heap = Heap(self._adapter, device)
        self.queue = Queue(self._adapter, device)
        self.pipelines = Pipelines(self._adapter, device)
        self._device = device
        atexit.register(self._close)

    def _close(self) -> None:
        """A driver that is unloaded while it runs a kernel can crash."""
        if os.getpid() == self._process and self._lock.acquire(timeout=10):
            with suppress(Error):
                self.queue.finish()
                self.pipelines.save()
            self._lock.release()

    def later(self, chore: Callable[[], None]) -> None:
        """Do this at the next entry. A finalizer must not enter, since it can run while its thread is inside."""
        self._chores.append(chore)

    def tidy(self) -> None:
        """Do the chores now, unless some thread is inside."""
        if os.getpid() == self._process and not self._lock.locked():
            with self._lock, suppress(Error):  # the next entry reports a lost device
                self._do_chores()

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()

    def allocate(self, size: int) -> Memory:
        self.queue.collect()
        try:
            return self.heap.allocate(size)
        except OutOfMemoryError:
            self.queue.finish()  # which releases the blocks that queued work still held
            return self.heap.allocate(size)

    def free(self, memory: Memory) -> None:
        if (block := self.heap.free(memory)) is not None:
            self.queue.retire(block.destroy)
            self.queue.collect()
