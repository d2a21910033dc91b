"""An in-order SYCL queue, and the calls on it that go through dpctl's C interface because they take addresses."""

import atexit
import ctypes
import os
import threading
from ctypes import c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import dpctl

from opwright.backends.device import ALIGNMENT
from opwright.errors import DeviceError
from opwright.system.libraries import linked_by

_P, _N = c_void_p, c_size_t
#: The result and the parameters of each function that Python calls.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "DPCTLaligned_alloc_device": (_P, _N, _N, _P),
    "DPCTLfree_with_queue": (None, _P, _P),
    "DPCTLQueue_Memcpy": (_P, _P, _P, _P, _N),
    "DPCTLQueue_SubmitBarrier": (_P, _P),
    "DPCTLQueue_Wait": (None, _P),
    "DPCTLEvent_Wait": (None, _P),
    "DPCTLEvent_GetCommandExecutionStatus": (c_int, _P),
    "DPCTLEvent_Delete": (None, _P),
}
_COMPLETE = 3


@cache
def library() -> ctypes.CDLL:
    found = linked_by(dpctl._sycl_queue.__file__, "DPCTLSyclInterface.dll")
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(found, name)
        function.restype, function.argtypes = result, parameters
    return found


class Queue:
    """Enter it with `with`, which keeps one thread's steps together. Its context is made on first use."""

    def __init__(self, device: Any, name: str) -> None:
        self._device = device
        self._name = name
        self._process = os.getpid()
        self._lock = threading.RLock()  # a finalizer may free memory while its thread is inside
        self._library = library()
        self.queue: Any = None
        self.address = 0

    def entered(self) -> threading.RLock:
        """The lock that keeps one thread's steps together in the queue."""
        if os.getpid() != self._process:
            raise DeviceError("SYCL does not work in a forked child: start processes with the spawn method")
        if not self.address:
            self._open()
        return self._lock

    def _open(self) -> None:
        with self._lock:
            if self.address:
                return
            try:
                self.queue = dpctl.SyclQueue(dpctl.SyclContext(self._device), self._device, property="in_order")
            except (dpctl.SyclContextCreationError, dpctl.SyclQueueCreationError):
                raise self.failure("making a queue") from None
            self.address = self.queue.addressof_ref()
            atexit.register(self._close)

    def _close(self) -> None:
        """A runtime that is unloaded while it runs a kernel can crash."""
        if os.getpid() == self._process:
            self._library.DPCTLQueue_Wait(self.address)

    def failure(self, action: str) -> DeviceError:
        return DeviceError(f"{self._name}: {action} failed, and the device may be lost; DPCTL_VERBOSITY=error says why")

    def _wait(self, event: int | None, action: str) -> None:
        """The C interface swallows errors, so a failure shows as an event that is missing or never completes."""
        if not event:
            raise self.failure(action)
        self._library.DPCTLEvent_Wait(event)
        status = self._library.DPCTLEvent_GetCommandExecutionStatus(event)
        self._library.DPCTLEvent_Delete(event)
        if status != _COMPLETE:
            raise self.failure(action)

    def allocate(self, size: int) -> int | None:
        address: int | None = self._library.DPCTLaligned_alloc_device(ALIGNMENT, max(size, 1), self.address)
        return address

    def free(self, address: int) -> None:
        self._library.DPCTLQueue_Wait(self.address)
        self._library.DPCTLfree_with_queue(address, self.address)

    def copy(self, target: int, source: int, size: int) -> None:
        if not size:
            return
        try:
            self._wait(self._library.DPCTLQueue_Memcpy(self.address, target, source, size), "a copy")
        except KeyboardInterrupt:
            self._library.DPCTLQueue_Wait(self.address)  # the host's array is about to be freed
            raise

    def finish(self) -> None:
        self._wait(self._library.DPCTLQueue_SubmitBarrier(self.address), "a wait")
