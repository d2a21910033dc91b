"""Notices when a driver cuts loops short.

Mesa's lavapipe 22.3, unlike 26.2, gives each thread 65,535 rounds for all its loops together. After that every loop
ends with its first round, and nothing is reported. So on lavapipe a kernel ends with a canary: a loop of two rounds,
which sets a flag if it makes only one.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opwright import ir
from opwright.backends.device import Device, Program, Region
from opwright.errors import KernelError
from opwright.ir import Capabilities, Kernel
from opwright.ir.kernel import buffer, build_kernel
from opwright.ir.nodes import walk

_ROUNDS = 65_535
#: The flag, and the canary's rounds. They come from memory, so that the driver cannot unroll it.
_CLEAR = np.array([0, 2], np.int32).view(np.uint8)
FLAG_BYTES = _CLEAR.size


def has_loop(kernel: Kernel) -> bool:
    return any(value.op == "loop" for value in walk(kernel.body))


def with_canary(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """It takes the flag as one more buffer."""
    flag = buffer(len(kernel.buffers), ir.i32, writable=True)

    def canary() -> None:
        wanted = flag[1]
        rounds = ir.Variable(0)
        for _ in ir.loop(wanted):
            rounds.value = rounds.value + 1
        with ir.when(rounds.value != wanted):
            flag[0] = 1

    ending = build_kernel(kernel.name, canary, [flag], [], kernel.group_size, capabilities)
    return replace(kernel, buffers=[*kernel.buffers, flag], body=[*kernel.body, *ending.body])


class CheckedProgram(Program):
    """Waits for a program whose kernels have canaries, and raises if any has set the flag."""

    def __init__(self, device: Device, program: Program, flag: Region, token: object) -> None:
        """`token` frees the flag."""
        self._token = token
        self._device = device
        self._flag = flag
        self._program = program

    def run(self, slots: Sequence[Region]) -> None:
        found = np.empty_like(_CLEAR)
        self._device.write(self._flag, _CLEAR)
        self._program.run(slots)
        self._device.read(self._flag, found)
        if found[0]:
            raise KernelError(
                f"{self._device} ends a thread's loops after {_ROUNDS:,} rounds in all, and a kernel has more:"
                " share the work among threads, or use another device"
            )
