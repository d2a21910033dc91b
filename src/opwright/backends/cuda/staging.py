"""Uploads through host buffers of our own. An asynchronous copy may read its source at any time until it is done."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.backends.cuda.driver import check, cu
from opwright.backends.device import ALIGNMENT, CHUNK_BYTES, Bytes

_RING_BUFFERS = 4


class _Buffer:
    def __init__(self, pinned: bool = True) -> None:
        self.data = _pinned_bytes() if pinned else np.empty(CHUNK_BYTES, np.uint8)
        self.address = self.data.ctypes.data
        #: Recorded after the copies from it.
        self.copied = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def _pinned_bytes() -> Bytes:
    address = int(check(cu.cuMemHostAlloc(CHUNK_BYTES, 0)))
    return np.ctypeslib.as_array((ctypes.c_uint8 * CHUNK_BYTES).from_address(address))


class Ring:
    """Takes writes of up to `CHUNK_BYTES`, one behind another. It waits only when it has come full circle."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._lock = threading.RLock()  # a finaliser may write while its thread is inside
        #: The first is being filled, and the second is the oldest.
        self._buffers: list[_Buffer] = []
        self._used = CHUNK_BYTES

    def write(self, address: int, data: Bytes, stream: Any) -> None:
        with self._lock:
            if self._used + data.size > CHUNK_BYTES:
                self._turn(stream)
            buffer, start = self._buffers[0], self._used
            self._used += data.size + -data.size % ALIGNMENT
            buffer.data[start : start + data.size] = data.ravel()
            check(cu.cuMemcpyHtoDAsync(address, buffer.address + start, data.size, stream))

    def _turn(self, stream: Any) -> None:
        full, *others = self._buffers or [_Buffer(self._pinned) for _ in range(_RING_BUFFERS)]
        check(cu.cuEventRecord(full.copied, stream))
        check(cu.cuEventSynchronize(others[0].copied))
        self._buffers, self._used = [*others, full], 0


class Staging:
    """Each upload under way has two pinned buffers: the GPU copies from one by DMA while the host fills the other.

    They are kept, since pinning memory costs more than filling it.
    """

    def __init__(self) -> None:
        self._idle: list[tuple[_Buffer, _Buffer]] = []

    def upload(self, address: int, size: int, fill: Callable[[Bytes], None], stream: Any) -> None:
        try:
            pair = self._idle.pop()
        except IndexError:
            pair = _Buffer(), _Buffer()
        try:
            for number, start in enumerate(range(0, size, CHUNK_BYTES)):
                buffer = pair[number % 2]
                count = min(CHUNK_BYTES, size - start)
                check(cu.cuEventSynchronize(buffer.copied))
                fill(buffer.data[:count])
                check(cu.cuMemcpyHtoDAsync(address + start, buffer.address, count, stream))
                check(cu.cuEventRecord(buffer.copied, stream))
        finally:
            self._idle.append(pair)
