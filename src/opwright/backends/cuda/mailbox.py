"""Pinned host memory, which kernels write directly."""

import ctypes
from typing import Any

import numpy as np

from opwright.backends.cuda.context import Context
from opwright.backends.cuda.driver import check, cu, undisturbed
from opwright.backends.device import Bytes, Mailbox, Memory
from opwright.lifetime import releasing


class CudaMailbox(Mailbox):
    def __init__(self, context: Context, size: int) -> None:
        self._context = context
        with context:
            address = int(check(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
            self._event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._token = releasing(_free, context, address, self._event)
        self.memory = Memory(size, address)
        self._data: Bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        self._data[:] = 0

    def mark(self) -> None:
        with self._context as stream:
            check(cu.cuEventRecord(self._event, stream))

    def collect(self) -> Bytes:
        check(cu.cuEventSynchronize(self._event))
        return self._data


def _free(context: Context, address: int, event: Any) -> None:
    with context, undisturbed():
        cu.cuEventSynchronize(event)
        cu.cuEventDestroy(event)
        cu.cuMemFreeHost(address)
