"""Orders our stream with those of other libraries, which use the same primary context."""

from typing import Any

from opwright.backends.cuda.context import Context
from opwright.backends.cuda.driver import check, cu
from opwright.backends.sharing import Sharing
from opwright.errors import require

#: DLPack's words for "do not wait" and for the legacy default stream. The latter is the driver's handle too.
_UNORDERED, _LEGACY = -1, 1


class CudaSharing(Sharing):
    def __init__(self, context: Context) -> None:
        self._context = context

    def stream(self) -> int:
        with self._context as stream:
            return int(stream)

    def publish(self, stream: int | None) -> None:
        stream = _LEGACY if stream is None else stream
        valid = type(stream) is int and (stream == _UNORDERED or 0 < stream < 1 << 64)
        require(valid, f"stream must be None, -1 or a CUDA stream's handle, with 1 for the default, not {stream!r}")
        if stream == _UNORDERED:
            return
        with self._context as ours:
            _order(ours, cu.CUstream(stream))

    def follow(self, stream: int) -> None:
        with self._context as ours:
            _order(cu.CUstream(stream), ours)

    def settle(self) -> None:
        # A borrower may have used any of its streams, and may have destroyed the one that it named.
        self._context.wait_for_all()


def _order(first: Any, second: Any) -> None:
    """Make the second stream wait for what the first holds now."""
    event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        check(cu.cuEventRecord(event, first))
        check(cu.cuStreamWaitEvent(second, event, 0))
    finally:
        cu.cuEventDestroy(event)  # the driver keeps it until the wait is over
