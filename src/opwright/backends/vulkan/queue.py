"""The device's queue, made in-order by barriers, and the copies to and from the host that go through it."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from opwright.backends.device import Bytes, Region
from opwright.backends.vulkan.adapter import Adapter
from opwright.backends.vulkan.driver import NULL, check, create, ffi, lib, pointer, vk
from opwright.backends.vulkan.memory import Buffer, rounded

#: The staging buffer has two halves of this size, so that the host fills one while the device empties the other.
_HALF_BYTES = 16 << 20
#: The most that a command can carry within itself.
_INLINE_BYTES = 65536
#: How far the host may run ahead of the device, in submissions with copies, and how many copies one may hold.
_MAX_BATCHES = _MAX_COPIES = 256
_MAX_SPARE_COMMANDS = 256
#: One wait is short, so that Ctrl-C works.
_WAIT_NANOSECONDS = 100_000_000

_COMPUTE, _TRANSFER = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, lib.VK_PIPELINE_STAGE_TRANSFER_BIT
_SHADER_WRITE, _TRANSFER_WRITE = lib.VK_ACCESS_SHADER_WRITE_BIT, lib.VK_ACCESS_TRANSFER_WRITE_BIT
_SHADER_ACCESS = lib.VK_ACCESS_SHADER_READ_BIT | _SHADER_WRITE
_WRITES = _SHADER_WRITE | _TRANSFER_WRITE


def _barrier(stages_before: int, writes: int, stages_after: int, accesses: int) -> Callable[[Any], None]:
    barrier = ffi.new("VkMemoryBarrier*", (lib.VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, writes, accesses))
    record = lib.vkCmdPipelineBarrier
    return lambda commands: record(commands, stages_before, stages_after, 0, 1, barrier, 0, NULL, 0, NULL)


before_program = _barrier(_COMPUTE | _TRANSFER, _WRITES, _COMPUTE, _SHADER_ACCESS | lib.VK_ACCESS_UNIFORM_READ_BIT)
between_steps = _barrier(_COMPUTE, _SHADER_WRITE, _COMPUTE, _SHADER_ACCESS)
_before_copy = _barrier(_COMPUTE | _TRANSFER, _WRITES, _TRANSFER, lib.VK_ACCESS_TRANSFER_READ_BIT | _TRANSFER_WRITE)
_before_host = _barrier(_TRANSFER, _TRANSFER_WRITE, lib.VK_PIPELINE_STAGE_HOST_BIT, lib.VK_ACCESS_HOST_READ_BIT)


def offset_in_block(region: Region) -> int:
    memory, offset = region
    return int(memory.address - memory.handle.address + offset)


class _Inbox:
    """A buffer on the host. It is free once nobody can call its reader, since the queue's copies are in order."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.host = np.frombuffer(buffer.mapped(), np.uint8)
        self.reader: Callable[[], object] = lambda: None


class Queue:
    """Submissions are numbered by a timeline semaphore. The caller holds the device's lock.

    Copies gather in an open command buffer, which goes to the device with the next program or wait.
    """

    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._device = device
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, adapter.family, 0, queue)
        self._queue = queue[0]
        resets = lib.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        self._pool = create(
            "CommandPool", device, vk.VkCommandPoolCreateInfo(flags=resets, queueFamilyIndex=adapter.family)
        )
        self._staging = Buffer(adapter, device, 2 * _HALF_BYTES, staging=True)
        self._host = np.frombuffer(self._staging.mapped(), np.uint8)
        self._new_staging = partial(Buffer, adapter, device, staging=True)
        #: For `read_later`, by their size.
        self._inboxes: dict[int, list[_Inbox]] = {}
        self._half = self._filled = self._other_half_until = 0
        # Waking from a sleep takes longer than many kernels, but a software driver needs the core.
        self._spin_seconds = 0.0 if adapter.type == lib.VK_PHYSICAL_DEVICE_TYPE_CPU else 0.02
        self._submitted = self._finished = self._copies = 0
        #: The command buffer that takes copies, and one that is ended and not yet submitted.
        self._open: Any = None
        self._ended: Any = None
        self._batches: deque[tuple[int, Any]] = deque()
        self._spare: list[Any] = []
        self._retired: deque[tuple[int, Callable[[], None]]] = deque()
        self._prepare_structures()

    def _prepare_structures(self) -> None:
        """Those of the frequent calls are made once."""
        timeline = vk.VkSemaphoreTypeCreateInfo(semaphoreType=lib.VK_SEMAPHORE_TYPE_TIMELINE)
        semaphore = create("Semaphore", self._device, vk.VkSemaphoreCreateInfo(pNext=pointer(timeline)))
        self._semaphore = ffi.new("VkSemaphore[]", [semaphore])
        self._number = ffi.new("uint64_t[1]")
        self._commands = ffi.new("VkCommandBuffer[2]")
        self._copy = ffi.new("VkBufferCopy[1]")
        self._signal = vk.VkTimelineSemaphoreSubmitInfo(pSignalSemaphoreValues=self._number)
        self._submit = vk.VkSubmitInfo(
            pNext=pointer(self._signal), pCommandBuffers=self._commands, pSignalSemaphores=self._semaphore
        )
        self._wait = vk.VkSemaphoreWaitInfo(pSemaphores=self._semaphore, pValues=self._number)
        self._once = vk.VkCommandBufferBeginInfo(flags=lib.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        self._one_buffer = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)

    def new_commands(self) -> Any:
        if self._spare:
            return self._spare.pop()  # beginning it resets it
        commands = ffi.new("VkCommandBuffer*")
        check(lib.vkAllocateCommandBuffers(self._device, pointer(self._one_buffer), commands))
        return commands[0]

    def free_commands(self, buffers: Sequence[Any]) -> None:
        """Some are kept for reuse: NVIDIA's driver holds on to megabytes of host memory after a run of frees."""
        room = _MAX_SPARE_COMMANDS - len(self._spare)
        self._spare += buffers[:room]
        if rest := list(buffers[room:]):
            lib.vkFreeCommandBuffers(self._device, self._pool, len(rest), rest)

    def submit(self, commands: Any = None) -> None:
        """Send the open copies, then these commands.

        Ctrl-C may come after any call. So each step is noted just before the call that takes it, and none is lost.
        """
        if self._open is not None:
            self._ended, self._open = self._open, None
            check(lib.vkEndCommandBuffer(self._ended))
        copies = self._ended
        buffers = [each for each in (copies, commands) if each is not None]
        if not buffers:
            return
        self._commands[0 : len(buffers)] = buffers
        self._submit.commandBufferCount = len(buffers)
        submission = pointer(self._submit)
        self._number[0] = self._submitted = self._submitted + 1
        self._ended = None
        self._copies = 0
        if result := lib.vkQueueSubmit(self._queue, 1, submission, NULL):
            self._submitted -= 1
            check(result)
        if copies is not None:
            self._batches.append((self._submitted, copies))

    def _has_finished(self, number: int) -> bool:
        if self._finished < number:
            check(lib.vkGetSemaphoreCounterValue(self._device, self._semaphore[0], self._number))
            self._finished = self._number[0]
        return self._finished >= number

    def _wait_for(self, number: int) -> None:
        sleep_at = perf_counter() + self._spin_seconds * (number == self._submitted)  # else the device has work left
        while not self._has_finished(number):
            if perf_counter() >= sleep_at:
                self._number[0] = number
                check(lib.vkWaitSemaphores(self._device, pointer(self._wait), _WAIT_NANOSECONDS))

    def finish(self) -> None:
        self.submit()
        self._wait_for(self._submitted)
        self.collect()

    def retire(self, destroy: Callable[[], None]) -> None:
        """Call this once all that is now queued has run."""
        self.submit()
        self._retired.append((self._submitted, destroy))

    def collect(self) -> None:
        while self._retired and self._has_finished(self._retired[0][0]):
            self._retired.popleft()[1]()

    def _next_copy(self) -> Any:
        """The open command buffer, ready for a copy."""
        if self._copies >= _MAX_COPIES or self._ended is not None:
            self.submit()
        if self._open is None:
            if len(self._batches) >= _MAX_BATCHES:
                self._wait_for(self._batches[0][0])
            reusable = self._batches and self._has_finished(self._batches[0][0])
            commands = self._batches.popleft()[1] if reusable else self.new_commands()
            check(lib.vkBeginCommandBuffer(commands, pointer(self._once)))
            self._open = commands
        self._copies += 1
        _before_copy(self._open)
        return self._open

    def _stage(self, size: int) -> int:
        """The offset of room in the staging buffer that no queued copy uses."""
        if self._filled + size > _HALF_BYTES:
            self.submit()
            self._wait_for(self._other_half_until)
            self._half = 1 - self._half
            self._filled = 0
            self._other_half_until = self._submitted
        start = self._half * _HALF_BYTES + self._filled
        self._filled += rounded(size)
        return start

    def write(self, region: Region, data: Bytes) -> None:
        target = region[0].handle.handle
        offset = offset_in_block(region)
        size = data.size
        if 0 < size <= _INLINE_BYTES and not (offset | size) & 3:
            lib.vkCmdUpdateBuffer(self._next_copy(), target, offset, size, ffi.from_buffer(data))
            return
        for done in range(0, size, _HALF_BYTES):
            part = data[done : done + _HALF_BYTES]
            start = self._stage(part.size)
            self._host[start : start + part.size] = part
            self._copy[0] = (start, offset + done, part.size)
            lib.vkCmdCopyBuffer(self._next_copy(), self._staging.handle, target, 1, self._copy)

    def read(self, region: Region, data: Bytes) -> None:
        source = region[0].handle.handle
        offset = offset_in_block(region)
        for done in range(0, data.size, _HALF_BYTES):
            size = min(_HALF_BYTES, data.size - done)
            start = self._stage(size)
            self._copy[0] = (offset + done, start, size)
            lib.vkCmdCopyBuffer(self._next_copy(), source, self._staging.handle, 1, self._copy)
            _before_host(self._open)
            self.finish()
            data[done : done + size] = self._host[start : start + size]

    def read_later(self, region: Region, data: Bytes) -> Callable[[], None]:
        size = 1 << data.size.bit_length()
        inboxes = self._inboxes.setdefault(size, [])
        if all(each.reader() for each in inboxes):
            inboxes.append(_Inbox(self._new_staging(size)))
        inbox = next(each for each in inboxes if not each.reader())
        self._copy[0] = (offset_in_block(region), 0, data.size)
        lib.vkCmdCopyBuffer(self._next_copy(), region[0].handle.handle, inbox.buffer.handle, 1, self._copy)
        _before_host(self._open)
        self.submit()
        number = self._submitted

        def finish() -> None:
            self._wait_for(number)
            data[:] = inbox.host[: data.size]

        inbox.reader = weakref.ref(finish)
        return finish
