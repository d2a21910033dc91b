"""Uploads through pinned host memory, from which the GPU copies by DMA while the host fills the next buffer."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.backends.cuda.driver import check, cu
from opwright.backends.device import CHUNK_BYTES, Bytes


class _Buffer:
    def __init__(self) -> None:
        self.address = int(check(cu.cuMemHostAlloc(CHUNK_BYTES, 0)))
        self.data = np.ctypeslib.as_array((ctypes.c_uint8 * CHUNK_BYTES).from_address(self.address))
        #: Recorded after each copy from it.
        self.copied = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


class Staging:
    """Each upload under way has two buffers. They are kept, since pinning memory costs more than filling it."""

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
