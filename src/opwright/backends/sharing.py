"""What a device must do for another library to use its memory through DLPack."""

from opwright.errors import require

#: DLPack's number for the devices of each back end.
DLPACK_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4, "vulkan": 7, "sycl": 14}


class Sharing:
    """This form is for a device that queues nothing."""

    def stream(self) -> int | None:
        """Our queue, which a library that lends us memory makes wait for its own work."""
        return None

    def publish(self, stream: int | None) -> None:
        """Make a borrower's queue wait for all that we have queued."""
        require(stream in (None, -1), f"stream must be None for a tensor on the CPU, not {stream!r}")

    def follow(self, stream: int) -> None:
        """Make our queue wait for all that is in another library's."""

    def settle(self) -> None:
        """Wait for the work of both sides, before shared memory goes back to its owner. Finalisers call this."""
