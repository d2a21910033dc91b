"""Replays steps in one native call. Each has a kernel object of its own, which keeps its arguments between runs."""

import ctypes
import struct
from collections.abc import Sequence

from opwright.backends.device import Program, Region, Slot, Step, symbol
from opwright.backends.native_calls import Call, CallTable, Word
from opwright.backends.opencl.driver import Driver, Handle, entry
from opwright.backends.submissions import Part, submissions

#: A slot is three words: its memory object, its offset, and its allocation's serial number.
_OBJECT, _OFFSET, _SERIAL, _SLOT_WORDS = range(4)
#: Drivers hold launches back until a flush, so the device starts on these while the rest are queued.
_FLUSH_LAUNCHES = 32


class OpenClProgram(Program):
    def __init__(self, driver: Driver, steps: Sequence[Step], slots: int, max_groups: int) -> None:
        self._driver = driver
        self._queue = driver.queue.int_ptr
        #: What the calls point to.
        self._kept: list[object] = [steps]
        self._calls: list[Call] = []
        self._actions: list[str] = []
        self._patches: list[tuple[int, Word]] = []
        for submission in submissions(steps, max_groups, _FLUSH_LAUNCHES):
            for part in submission:
                if part.first == 0:
                    kernel = driver.kernel(part.step.function, symbol(part.step.header.name))
                    self._kept.append(kernel)
                    self._bind(kernel, part.step)
                self._launch(kernel, part)
            self._add("clFlush", part.step, self._queue)
        self._table = CallTable(self._calls, _SLOT_WORDS * slots, self._patches)

    def _add(self, name: str, step: Step, *arguments: int, watches: int | None = None) -> None:
        self._calls.append(Call(ctypes.cast(entry(name), ctypes.c_void_p).value or 0, arguments, watches=watches))
        self._actions.append(f"{name} of {step.header.name}")

    def _cell(self, number: int = 0) -> int:
        """The address of a word that lives as long as the program."""
        self._kept.append(cell := ctypes.c_int64(number))
        return ctypes.addressof(cell)

    def _bind(self, kernel: Handle, step: Step) -> None:
        set_now = self._driver.set_argument
        for at, buffer in enumerate(step.buffers):
            if isinstance(buffer, Slot):
                first = _SLOT_WORDS * buffer.number
                # A new memory object may have a freed one's address, so it is the serial number that is watched.
                self._set_later(kernel, step, 2 * at, Word(first + _OBJECT), first + _SERIAL)
                self._set_later(kernel, step, 2 * at + 1, Word(first + _OFFSET, buffer.offset), first + _OFFSET)
            else:
                set_now(kernel, 2 * at, struct.pack("P", buffer[0].address))
                set_now(kernel, 2 * at + 1, struct.pack("q", buffer[1]))
        for at, (code, number) in enumerate(zip(step.header.scalars, step.scalars), 2 * len(step.buffers)):
            set_now(kernel, at, struct.pack(f"={code}", number))

    def _set_later(self, kernel: Handle, step: Step, position: int, word: Word, watches: int) -> None:
        cell = self._cell()
        self._patches.append((cell, word))
        self._add("clSetKernelArg", step, kernel.pointer, position, 8, cell, watches=watches)

    def _launch(self, kernel: Handle, part: Part) -> None:
        """A kernel's last argument is its first workgroup."""
        step, first, groups = part
        position = 2 * len(step.buffers) + len(step.scalars)
        size = step.header.group_size
        if groups == step.groups:
            self._driver.set_argument(kernel, position, bytes(4))
        else:
            self._add("clSetKernelArg", step, kernel.pointer, position, 4, self._cell(first))
        threads = self._cell(groups * size)
        self._add("clEnqueueNDRangeKernel", step, self._queue, kernel.pointer, 1, 0, threads, self._cell(size))

    def run(self, slots: Sequence[Region]) -> None:
        words = [word for memory, offset in slots for word in (memory.address, offset, memory.handle.serial)]
        with self._driver.entered():
            failure = self._table.run(words)
        if failure:
            raise self._driver.error(failure.status, self._actions[failure.call])
