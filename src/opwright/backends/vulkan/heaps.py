"""Which of a device's heaps and memory types to allocate from, and how much they hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opwright.backends.vulkan.driver import lib, pointer, vk

LOCAL, VISIBLE = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
_COHERENT, _CACHED = lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT, lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
#: Any other property, such as AMD's uncached memory, needs a feature that is not enabled.
_PLAIN = LOCAL | VISIBLE | _COHERENT | _CACHED


class MemoryType(NamedTuple):
    number: int
    flags: int
    heap: int


class Heaps(NamedTuple):
    types: Sequence[MemoryType]
    sizes: Sequence[int]
    #: An integrated GPU's heaps all lie in the host's memory chips, and are about equally fast.
    is_unified: bool

    @staticmethod
    def of(handle: Any, is_unified: bool) -> "Heaps":
        found = vk.VkPhysicalDeviceMemoryProperties2()
        lib.vkGetPhysicalDeviceMemoryProperties2(handle, pointer(found))
        memory = found.memoryProperties
        listed = enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
        types = [MemoryType(number, each.propertyFlags, each.heapIndex) for number, each in listed]
        sizes = [int(heap.size) for heap in memory.memoryHeaps[0 : memory.memoryHeapCount]]
        return Heaps([each for each in types if not each.flags & ~_PLAIN], sizes, is_unified)

    def for_staging(self, allowed: int) -> MemoryType:
        """The best of the `allowed` bits."""
        needed = VISIBLE | _COHERENT
        usable = [each for each in self.types if allowed >> each.number & 1 and each.flags & needed == needed]
        return min(usable, key=lambda each: (not each.flags & _CACHED, each.flags & LOCAL))

    def for_tensors(self, allowed: int = -1) -> list[MemoryType]:
        """One in the largest local heap. An integrated GPU's may be tiny, so it goes on in the largest other one.

        A further local heap is a window on the first, through which the host can write.
        """
        usable = [each for each in self.types if allowed >> each.number & 1]
        usable.sort(key=lambda each: (-self.sizes[each.heap], each.flags & VISIBLE, each.flags & _CACHED))
        local = [each for each in usable if each.flags & LOCAL][:1]
        local_heaps = {each.heap for each in self.types if each.flags & LOCAL}
        return local + [each for each in usable if self.is_unified and each.heap not in local_heaps][:1]

    def total_bytes(self, host_bytes: int) -> int:
        """Two heaps may both describe the host's memory. One that is larger than that was set aside by the firmware."""
        local, *other = (self.sizes[each.heap] for each in self.for_tensors())
        set_aside = local if local > host_bytes else 0
        return set_aside + min(local - set_aside + sum(other), host_bytes)


def room_in_budget(handle: Any, heap: int) -> int:
    """What this process may still take of a heap, by `VK_EXT_memory_budget`. Other programs' use is part of that."""
    budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
    head = vk.VkPhysicalDeviceMemoryProperties2(pNext=pointer(budget))
    lib.vkGetPhysicalDeviceMemoryProperties2(handle, pointer(head))
    return max(0, int(budget.heapBudget[heap]) - int(budget.heapUsage[heap]))
