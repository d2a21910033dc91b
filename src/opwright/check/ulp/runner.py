"""Runs loaded kernels on batches of operands."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from opwright.backends.builtin_math import Call, Launch
from opwright.backends.device import Device, Memory, Step
from opwright.check.ulp.formats import Stored
from opwright.check.ulp.inputs import BATCH

#: Room for the last workgroup of a launch to run past the batch.
_SPARE = 8192
_POISON = 0x5A


class Runner:
    """Holds the device's buffers for the length of a `with` block."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._memory: list[Memory] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._memory:
            self.device.free(self._memory.pop())

    def run(self, call: Call, launch: Launch, operands: Sequence[Stored]) -> list[Stored]:
        device = self.device
        count = len(operands[0])
        kinds = [f"uint{dtype.bits}" if dtype.is_float else dtype.name for dtype in call.results]
        # Poisoned, so that an element that is not written cannot pass on an earlier kernel's result.
        results = [np.full(count * np.dtype(kind).itemsize, _POISON, np.uint8).view(kind) for kind in kinds]
        arrays = [*operands, *results]
        while len(self._memory) < len(arrays):
            self._memory.append(device.allocate(4 * (BATCH + _SPARE)))
        regions = tuple((memory, 0) for memory in self._memory[: len(arrays)])
        for region, array in zip(regions, arrays):
            device.write(region, np.ascontiguousarray(array).view(np.uint8))
        step = Step(launch.function, launch.header, -(-count // launch.block), regions, (), True)
        device.record([step], 0).run([])
        for region, result in zip(regions[len(operands) :], results):
            device.read(region, result.view(np.uint8))
        return results
