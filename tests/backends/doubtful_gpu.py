"""A simulated GPU that opwright has no record of, with a clock that counts launches and a flaw of one's choice.

DOUBTFUL_GPU names the flaw, so that the process that calibrates it has the same one.
"""

import dataclasses
import os
import signal

import numpy as np
import simulator

from opwright import backends, system
from opwright.backends import calibration
from opwright.backends.cuda.compiler import capabilities_of
from opwright.ir.nodes import walk
from opwright.tune import calibrate, runs

TINY = calibrate.Scale(17, 256, (8, 256))
_LIMITS = {"mma_registers": False, "mma_sync": False, "mma_bf16": False}


def has_mma(kernel):
    return any(value.op == "mma_multiply" for value in walk(kernel.body))


def is_product(step):
    return step.header.name.startswith(("mat", "tile", "att"))


class _Program(simulator._Program):
    def __init__(self, device, steps):
        super().__init__(steps)
        self.device = device

    def run(self, slots):
        device = self.device
        if device.flaw == "stopped":
            os.kill(os.getpid(), signal.SIGTERM)
        if device.flaw == "crash" and any(has_mma(step.function) for step in self.steps):
            os.abort()
        device.clock += sum(map(device.seconds, self.steps))
        if not device.timing:
            super().run(slots)


class DoubtfulGpu(simulator.SimulatedGpu):
    def __init__(self, flaw):
        super().__init__(None)
        for name in ("capabilities", "calibration"):  # the CPU device's
            vars(self).pop(name, None)
        self.claimed = dataclasses.replace(capabilities_of(4, 48 << 10, 1 << 30, 75), **_LIMITS)
        self.flaw = flaw
        self.backend = "cuda"
        self.name = "cuda:0"
        self.kind = "gpu"
        self.description = f"Doubtful GPU ({flaw})"
        self.has_watchdog = False
        self.clock = 0.0
        self.timing = False

    def seconds(self, step):
        factor = (3 if self.flaw == "slow" else 0.25) if has_mma(step.function) else 1
        return 1e-11 + factor * (10 if self.flaw == "weak" else 1e-9) * is_product(step)

    def time(self, work):
        """Nothing runs meanwhile."""
        self.timing = True
        start = self.clock
        work()
        self.timing = False
        return self.clock - start

    def record(self, steps, slots):
        return _Program(self, steps)


def _half_accumulator(self, value, active, total, a, b):
    with np.errstate(over="ignore"):
        total[:] = (total + a @ b).astype("f2")


def install(patch=setattr):
    """Make it the only GPU."""
    flaw = os.environ["DOUBTFUL_GPU"]
    if flaw == "wrong":
        patch(simulator._Threads, "mma_multiply", _half_accumulator)
    if flaw == "broken":
        patch(simulator, "_LANEWISE", simulator._LANEWISE | {"mad": lambda a, b, c: a * b})
    for name in ("SMALL", "MEDIUM", "LARGE"):
        patch(calibrate, name, TINY)
    patch(runs, "batched", lambda call, clock, seconds: lambda: clock(call))  # its clock needs no warming up
    patch(calibrate, "warm_up", lambda work: None)
    patch(calibration, "_HUNG_SECONDS", 600)
    absent = dict.fromkeys(("vulkan", "sycl", "opencl"), backends.Status((), "absent"))
    patch(backends, "_found", backends._found | absent | {"cuda": backends.Status((device := DoubtfulGpu(flaw),))})
    patch(system, "may_have_gpu", lambda: True)
    return device
