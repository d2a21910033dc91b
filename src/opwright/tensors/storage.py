"""A caching allocator for tensors: a driver's allocation costs far more than a small operator."""

import gc
import weakref
from collections import defaultdict

from opwright.backends.device import Device, Memory
from opwright.errors import OutOfMemoryError
from opwright.lifetime import new_token
from opwright.tensors.locks import Guarded

_SMALLEST = 256
#: Idle memory may reach this many times the most that has been in use at once.
_IDLE_FACTOR = 4


class Storage:
    """An allocation in use. It goes back to the allocator once nothing can reach this object.

    Work that is still queued may use the memory after that. That is safe: the next owner's work queues behind it.
    """

    __slots__ = ("_token", "memory")

    def __init__(self, memory: Memory, token: object = None) -> None:
        """Memory that another library owns has no token."""
        self.memory = memory
        self._token = token

    @property
    def is_owned(self) -> bool:
        """False for another library's memory, which that library may write at any time."""
        return self._token is not None


class Lease(weakref.ref[object]):
    """The allocator's record of who has its memory. When that storage's token dies, the lease joins a free list."""

    __slots__ = ("memory",)
    memory: Memory


class SizeClass:
    """The free list for allocations of one rounded size."""

    __slots__ = ("_allocator", "_expire", "_leases", "free", "size")

    def __init__(self, allocator: "Allocator", size: int) -> None:
        self._allocator = allocator
        self._leases = allocator.leases
        self.size = size
        self.free = allocator.free_lists[size]
        self._expire = self.free.append  # not Python code, so Ctrl-C cannot interrupt it

    def allocate(self) -> Storage:
        try:
            memory = self.free.pop().memory
        except IndexError:
            memory = self._allocator.fresh(self.size)
        token = new_token()
        lease = Lease(token, self._expire)
        lease.memory = memory
        self._leases[memory] = lease
        return Storage(memory, token)


class Allocator(Guarded):
    """The one owner of a device's tensor memory. Reuse takes no lock: a list's `pop` and `append` are atomic."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.free_lists: defaultdict[int, list[Lease]] = defaultdict(list)
        #: Every allocation, with its latest lease.
        self.leases: dict[Memory, Lease] = {}
        #: Bytes that it has from the driver, in use or idle.
        self.held_bytes = 0
        self._peak_bytes = (64 if device.kind == "gpu" else 4) << 20

    def size_class(self, nbytes: int) -> SizeClass:
        if cause := too_large(nbytes, self.device):
            raise OutOfMemoryError(cause)
        step = max(_SMALLEST, 1 << max(nbytes.bit_length() - 6, 0))  # wastes at most a 32nd
        return SizeClass(self, min(self.device.capabilities.max_allocation, max(step, -(-nbytes // step) * step)))

    def allocate(self, nbytes: int) -> Storage:
        return self.size_class(nbytes).allocate()

    def fresh(self, size: int) -> Memory:
        with self._lock:
            idle = self.idle_bytes()
            most = self.device.memory_bytes // (8 if self.device.kind == "gpu" else 64)
            if idle > min(most, _IDLE_FACTOR * self._peak_bytes):
                self.release()
            try:
                memory = self._from_driver(size)
            except OutOfMemoryError:
                gc.collect()  # tensors that only a cycle still holds
                for each in self._sharers():
                    each._release_idle()
                memory = self._from_driver(size)
            self._peak_bytes = max(self._peak_bytes, self.held_bytes - self.idle_bytes())
            return memory

    def _from_driver(self, size: int) -> Memory:
        # A driver or an operating system may promise more than it has, and end the process when that is touched.
        for owners in ([self], self._sharers()):
            held = sum(each.held_bytes for each in owners)
            if held + size > (most := max(each.device.memory_bytes for each in owners)):
                whose = "its" if len(owners) == 1 else "the host's"
                raise OutOfMemoryError(
                    f"{self.device} cannot allocate {size:,} bytes: {held:,} of {whose} {most:,} are in use"
                )
        memory = self.device.allocate(size)
        self.held_bytes += size
        return memory

    def _sharers(self) -> list["Allocator"]:
        """Itself, and the others that draw on the same memory: an integrated GPU's is the CPU's."""
        shared = ("cpu", "integrated")
        others = [each for each in _allocators.copy().values() if each is not self and each.device.kind in shared]
        return [self, *others] if self.device.kind in shared else [self]

    def idle_bytes(self) -> int:
        return sum([size * len(free) for size, free in self.free_lists.copy().items() if free])

    def release(self) -> None:
        """Give all idle memory back to the driver."""
        with self._lock:
            for size, free in self.free_lists.copy().items():
                while free:
                    try:
                        memory = free.pop().memory
                    except IndexError:  # another thread took it
                        break
                    self.held_bytes -= size
                    del self.leases[memory]
                    self.device.free(memory)

    def _release_idle(self) -> None:
        """As `release`, unless another thread is inside. That one may be waiting for the caller's allocator."""
        if self._lock.acquire(blocking=False):
            try:
                self.release()
            finally:
                self._lock.release()


def too_large(nbytes: int, device: Device) -> str:
    """Why a device cannot have a buffer of this size, if it cannot."""
    largest = device.capabilities.max_allocation
    return f"{nbytes:,} bytes exceed the largest allocation on {device}, {largest:,}" if nbytes > largest else ""


_allocators: dict[Device, Allocator] = {}


def allocator_of(device: Device) -> Allocator:
    return _allocators.get(device) or _allocators.setdefault(device, Allocator(device))
