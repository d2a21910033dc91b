"""Replays steps as a native loop of submissions. The queue is in order, so every step has a barrier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.backends.device import Program, Region, Slot, Step
from opwright.backends.native_calls import Call, CallTable, Result, Word, address_of
from opwright.backends.submissions import parts
from opwright.backends.sycl.queue import Queue, library

#: dpctl's DPCTLKernelArgType, for each `struct` format character.
_TYPES = {"i": 4, "I": 5, "q": 6, "Q": 7, "f": 8, "d": 9, "P": 10}


class SyclProgram(Program):
    def __init__(self, queue: Queue, steps: Sequence[Step], slots: int, max_groups: int) -> None:
        self._queue = queue
        #: All that the calls point to.
        self._kept: list[object] = [step.function for step in steps]
        self._patches: list[tuple[int, Word]] = []
        self._names: list[str] = []
        submit, release = (address_of(library(), name) for name in ("DPCTLQueue_SubmitNDRange", "DPCTLEvent_Delete"))
        calls: list[Call] = []
        for step in steps:
            for part in parts(step, max_groups):  # the runtime submits each launch by itself
                arguments = self._arguments(*part)
                calls += [Call(submit, arguments, "pointer"), Call(release, [Result(len(calls))], "nothing")]
                self._names += [step.header.name] * 2
        self._table = CallTable(calls, slots, self._patches)

    def _keep(self, array: NDArray[Any]) -> int:
        self._kept.append(array)
        return array.ctypes.data

    def _arguments(self, step: Step, first: int, groups: int) -> list[int]:
        """Those of DPCTLQueue_SubmitNDRange, which takes a buffer as its address and a scalar by reference."""
        header = step.header
        words = np.frombuffer(step.words() + first.to_bytes(8, "little"), np.uint64)
        items = np.uint64(self._keep(words)) + 8 * np.arange(len(words), dtype=np.uint64)
        items[: header.buffers] = words[: header.buffers]
        start = self._keep(items)
        self._patches += [(start + 8 * at, Word(*x)) for at, x in enumerate(step.buffers) if isinstance(x, Slot)]
        types = self._keep(np.array([_TYPES[code] for code in f"{'P' * header.buffers}{header.scalars}I"], np.int32))
        ranges = self._keep(np.array([groups * header.group_size, 1, 1, header.group_size, 1, 1], np.uint64))
        kernel = step.function.addressof_ref()
        return [kernel, self._queue.address, start, types, len(words), ranges, ranges + 24, 1, 0, 0]

    def run(self, slots: Sequence[Region]) -> None:
        with self._queue.entered():
            if failure := self._table.run([memory.address + offset for memory, offset in slots]):
                raise self._queue.failure(f"launching {self._names[failure.call]}")
