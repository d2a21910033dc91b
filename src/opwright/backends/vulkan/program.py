"""Records steps once, as command buffers that read their arguments from a table in device memory.

When the slots move, a queued write patches the table, so runs that are still waiting keep their own addresses.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from opwright.backends.device import Memory, Program, Region, Slot, Step
from opwright.backends.submissions import Part, submissions
from opwright.backends.vulkan.adapter import ARGUMENT_BYTES
from opwright.backends.vulkan.context import Context
from opwright.backends.vulkan.driver import check, lib, pointer, vk
from opwright.backends.vulkan.memory import GRAIN
from opwright.backends.vulkan.queue import before_program, between_steps, offset_in_block
from opwright.ir.threads import MAX_GROUPS
from opwright.lifetime import releasing

#: Drivers may count a launch's threads in 32 bits.
_MAX_THREADS = 1 << 28

_COMPUTE = lib.VK_PIPELINE_BIND_POINT_COMPUTE
_REPLAYED = vk.VkCommandBufferBeginInfo(flags=lib.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)


class Launch(NamedTuple):
    """A rectangle of a step's groups."""

    step: Step
    first: int
    columns: int
    rows: int


def split_grid(part: Part, max_groups: int) -> Iterator[Launch]:
    """Rectangles that cover a part's groups exactly."""
    step, first, _ = part
    stop = first + part.groups
    while first < stop:
        groups = min(stop - first, _MAX_THREADS // step.header.group_size)
        columns = min(groups, max_groups)
        rows = min(groups // columns, max_groups, 65535)
        yield Launch(step, first, columns, rows)
        first += columns * rows


class VulkanProgram(Program):
    def __init__(self, context: Context, steps: Sequence[Step], max_groups: int) -> None:
        self._context = context
        self._commands: list[Any] = []
        self._addresses: list[int] | None = None
        batches = [
            [x for part in each for x in split_grid(part, max_groups)] for each in submissions(steps, MAX_GROUPS)
        ]
        starts = self._lay_out([launch for batch in batches for launch in batch])
        numbers = count()
        with context.entered():
            table = context.allocate(self._words.nbytes + ARGUMENT_BYTES)
            self._token = releasing(_release, context, table, self._commands)
            self._region = (table, 0)
            context.queue.write(self._region, self._words.view(np.uint8))
            for batch in batches:
                self._record([(launch, offset_in_block((table, starts[next(numbers)]))) for launch in batch])

    def _lay_out(self, launches: list[Launch]) -> dict[int, int]:
        """Fill the table, and return where each launch's arguments start. Those with slots to patch are first."""
        table = bytearray()
        starts = {}
        patches = []
        slots = [[(at, each) for at, each in enumerate(x.step.buffers) if isinstance(each, Slot)] for x in launches]
        for number in sorted(range(len(launches)), key=lambda number: not slots[number]):
            table += bytes(-len(table) % GRAIN)
            starts[number] = len(table)
            patches += [(len(table) // 8 + at, *slot) for at, slot in slots[number]]
            table += launches[number].step.words() + launches[number].first.to_bytes(8, "little")
        self._words = np.frombuffer(table, np.uint64)
        self._positions, self._slots, offsets = np.array(patches, np.int64).reshape(-1, 3).T.copy()
        self._offsets = offsets.view(np.uint64)
        self._patched = self._words[: self._positions.max(initial=-1) + 1].view(np.uint8)
        return starts

    def _record(self, launches: list[tuple[Launch, int]]) -> None:
        pipelines = self._context.pipelines
        commands = self._context.queue.new_commands()
        descriptors = pipelines.descriptors(self._region[0].handle)
        self._commands.append(commands)
        check(lib.vkBeginCommandBuffer(commands, pointer(_REPLAYED)))
        before_program(commands)
        bound = None
        for (step, first, columns, rows), offset in launches:
            if step.barrier and first == 0 and bound is not None:
                between_steps(commands)
            if step.function is not bound:
                lib.vkCmdBindPipeline(commands, _COMPUTE, bound := step.function)
            lib.vkCmdBindDescriptorSets(commands, _COMPUTE, pipelines.layout, 0, 1, descriptors, 1, [offset])
            lib.vkCmdDispatch(commands, columns, rows, 1)
        check(lib.vkEndCommandBuffer(commands))

    def run(self, slots: Sequence[Region]) -> None:
        addresses = [memory.address + offset for memory, offset in slots]
        context = self._context
        with context.entered():
            if addresses != self._addresses:
                self._addresses = None
                self._words[self._positions] = np.array(addresses, np.uint64)[self._slots] + self._offsets
                context.queue.write(self._region, self._patched)
                self._addresses = addresses
            for commands in self._commands:
                context.queue.submit(commands)


def _release(context: Context, table: Memory, commands: list[Any]) -> None:
    context.later(partial(context.queue.retire, partial(context.queue.free_commands, commands)))
    context.later(partial(context.free, table))
