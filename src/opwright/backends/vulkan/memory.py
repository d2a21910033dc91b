"""Device memory. Drivers allow few allocations and make them slowly, so tensors share large blocks."""

from bisect import bisect
from typing import Any

from opwright.backends.device import Memory
from opwright.backends.vulkan.adapter import Adapter
from opwright.backends.vulkan.driver import NULL, check, create, ffi, lib, pointer, vk
from opwright.backends.vulkan.heaps import MemoryType
from opwright.errors import OutOfMemoryError

#: The most that Vulkan may ask of a uniform block's offset, and so the unit of all that is handed out.
GRAIN = 256
_BLOCK_BYTES = 64 << 20

_COPIES = lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
_KERNELS = (
    lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)


def rounded(size: int) -> int:
    return max(1, -(-size // GRAIN)) * GRAIN


class Buffer:
    """A buffer with an allocation of its own: on the device, or on the host for staging."""

    def __init__(self, adapter: Adapter, device: Any, size: int, *, staging: bool) -> None:
        self.device = device
        self.size = size
        usage = _COPIES if staging else _COPIES | _KERNELS
        self.handle = create("Buffer", device, vk.VkBufferCreateInfo(size=size, usage=usage))
        self.memory = NULL
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, self.handle, needs)
        try:
            if staging:
                self._allocate(adapter.heaps.for_staging(needs.memoryTypeBits), needs.size, 0)
            else:
                self._allocate_within_budget(adapter, needs)
            check(lib.vkBindBufferMemory(device, self.handle, self.memory, 0))
        except BaseException:
            Buffer.destroy(self)
            raise

    def _allocate(self, kind: MemoryType, size: int, flags: int) -> None:
        memory = ffi.new("VkDeviceMemory*")
        options = vk.VkMemoryAllocateFlagsInfo(flags=flags)
        info = vk.VkMemoryAllocateInfo(pNext=pointer(options), allocationSize=size, memoryTypeIndex=kind.number)
        check(lib.vkAllocateMemory(self.device, pointer(info), NULL, memory))
        self.memory = memory[0]

    def _allocate_within_budget(self, adapter: Adapter, needs: Any) -> None:
        cause = "no kind of its memory can hold a buffer"
        for kind in adapter.heaps.for_tensors(needs.memoryTypeBits):
            if needs.size > (room := adapter.room(kind.heap)):
                cause = f"the driver's budget has room for {room:,}"
                continue
            try:
                return self._allocate(kind, needs.size, lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
            except OutOfMemoryError as error:
                cause = str(error)
        raise OutOfMemoryError(cause)

    def mapped(self) -> Any:
        start = ffi.new("void**")
        check(lib.vkMapMemory(self.device, self.memory, 0, self.size, 0, start))
        return ffi.buffer(start[0], self.size)

    def destroy(self) -> None:
        lib.vkDestroyBuffer(self.device, self.handle, NULL)
        lib.vkFreeMemory(self.device, self.memory, NULL)


class Block(Buffer):
    """Device-local memory with a list of its holes, each a start and a stop, in order."""

    def __init__(self, adapter: Adapter, device: Any, size: int) -> None:
        super().__init__(adapter, device, size, staging=False)
        info = vk.VkBufferDeviceAddressInfo(buffer=self.handle)
        self.address = int(lib.vkGetBufferDeviceAddress(device, pointer(info)))
        self.holes = [(0, size)]
        #: The descriptor pool and set through which kernels read arguments that lie in this block.
        self.pool = self.descriptors = NULL

    @property
    def is_empty(self) -> bool:
        return self.holes == [(0, self.size)]

    def take(self, size: int) -> int | None:
        for at, (start, stop) in enumerate(self.holes):
            if stop - start >= size:
                self.holes[at : at + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        first = last = bisect(self.holes, (start, stop))
        if first and self.holes[first - 1][1] == start:
            first, start = first - 1, self.holes[first - 1][0]
        if last < len(self.holes) and self.holes[last][0] == stop:
            last, stop = last + 1, self.holes[last][1]
        self.holes[first:last] = [(start, stop)]

    def destroy(self) -> None:
        lib.vkDestroyDescriptorPool(self.device, self.pool, NULL)
        super().destroy()


class Heap:
    """Hands out `Memory` whose handle is its block. All use of it is queued in order, so a hole is reused at once."""

    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._adapter = adapter
        self._device = device
        self.shared: list[Block] = []

    def allocate(self, size: int) -> Memory:
        room = rounded(size)
        if room > _BLOCK_BYTES // 2:
            return self._alone(size)
        for block in reversed(self.shared):
            if (start := block.take(room)) is not None:
                return Memory(size, block.address + start, block)
        try:
            self.shared.append(Block(self._adapter, self._device, _BLOCK_BYTES))
        except OutOfMemoryError:
            return self._alone(size)
        return self.allocate(size)

    def _alone(self, size: int) -> Memory:
        block = Block(self._adapter, self._device, rounded(size))
        block.take(block.size)
        return Memory(size, block.address, block)

    def free(self, memory: Memory) -> Block | None:
        """Returns a block that is no longer needed, if there is one. One empty block stays for the next tensors."""
        block: Block = memory.handle
        start = memory.address - block.address
        block.give_back(start, start + rounded(memory.size))
        if block not in self.shared:
            return block
        if block.is_empty and any(other.is_empty for other in self.shared if other is not block):
            self.shared.remove(block)
            return block
        return None
