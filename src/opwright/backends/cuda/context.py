"""A device's primary context, and our stream in it."""

import os
import threading
from typing import Any

from opwright.backends.cuda.driver import check, cu, undisturbed
from opwright.errors import DeviceError


class Context:
    """Entering it gives the stream. Both are made on first use, because they take device memory.

    Leaving it gives the thread its context back, from which other libraries take their current device.
    """

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._context = self._stream = None

    def __enter__(self) -> Any:
        if os.getpid() != self._process:
            raise DeviceError("CUDA does not work in a forked child: start processes with the spawn method")
        if self._stream is None:
            self._open()
        check(cu.cuCtxPushCurrent(self._context))
        return self._stream

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def _open(self) -> None:
        with self._lock:
            if self._stream is None:
                self._context = check(cu.cuDevicePrimaryCtxRetain(self._handle))
                check(cu.cuCtxPushCurrent(self._context))
                try:
                    self._stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
                finally:
                    cu.cuCtxPopCurrent()

    def wait_for_all(self) -> None:
        """Wait for every library's streams."""
        if self._stream is not None and os.getpid() == self._process:
            with self, undisturbed():
                check(cu.cuCtxSynchronize())
