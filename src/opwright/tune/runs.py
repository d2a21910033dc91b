"""Runs probes on one device under different capabilities, and compares their times."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from statistics import geometric_mean

import opwright as ow
from opwright.backends.device import Device
from opwright.bench.timing import Sampler, batched
from opwright.errors import KernelError
from opwright.ir import Capabilities
from opwright.kernels.core.launch import Launch
from opwright.runtime.compiled import Compiled
from opwright.runtime.kernel_cache import kernel_cache_of
from opwright.tensors.storage import allocator_of
from opwright.tune.probes import Operand, Probe

_SAMPLE_SECONDS = 0.005
_ROUNDS = 3


class Run:
    """A probe on a twin of the device. Nothing is compiled until it is checked or timed."""

    def __init__(self, probe: Probe, twin: Device, operands: Sequence[ow.Tensor]) -> None:
        self.probe = probe
        self.twin = twin
        self.operands = operands
        self._compiled = Compiled(lambda *given: probe.function(*given))

    @cached_property
    def launches(self) -> list[Launch]:
        return self._compiled._launches(*self.operands)

    @cached_property
    def is_right(self) -> bool:
        return self.probe.is_right(self._compiled(*self.operands).numpy())

    @cached_property
    def sample(self) -> Sampler:
        return batched(partial(self._compiled, *self.operands), self.twin.time, _SAMPLE_SECONDS)

    def seconds(self) -> float:
        """The best of a few samples, since whatever else the machine does can only add to one."""
        return min(self.sample() for _ in range(_ROUNDS))


class Rig:
    """Holds each operand once, for all the twins."""

    def __init__(self, device: Device) -> None:
        """`device` makes the operands, so its kernels must be right."""
        self._device = device
        self._operands: dict[Operand, ow.Tensor] = {}
        self._twins: list[Device] = [device]

    def runs(self, probes: Sequence[Probe], capabilities: Capabilities) -> list[Run]:
        for each in self._twins:
            allocator_of(each).release()
        twin = next((each for each in self._twins if each.capabilities == capabilities), None)
        if twin is None:
            self._twins.append(twin := self._device.twin(capabilities))
        return [Run(probe, twin, [self._shown(operand, twin) for operand in probe.operands]) for probe in probes]

    def _shown(self, operand: Operand, twin: Device) -> ow.Tensor:
        if operand not in self._operands:
            self._operands[operand] = operand(self._device)
        x = self._operands[operand]
        return ow.Tensor(x._base, x._layout.on(twin, x._layout.align), x._offset)


def compile_together(runs: Sequence[Run]) -> None:
    """A driver's compiler then works on several kernels at once. A kernel that fails does so again when it is run."""
    for twin in dict.fromkeys(run.twin for run in runs):
        with suppress(KernelError):
            kernel_cache_of(twin).load([launch for run in runs if run.twin is twin for launch in run.launches])


def slowdown(runs: Sequence[Run], rivals: Sequence[Run]) -> float:
    """How many times as long the runs take as their rivals, in the geometric mean. The two sides take turns."""
    ratios = []
    for run, rival in zip(runs, rivals):
        ours, theirs = zip(*[(run.sample(), rival.sample()) for _ in range(_ROUNDS)])
        ratios.append(min(ours) / min(theirs))
    return geometric_mean(ratios)
