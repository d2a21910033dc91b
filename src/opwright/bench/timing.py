"""Takes turns among contenders, so that a drift in the machine's speed falls on all alike."""

import math
import time
from collections.abc import Callable, Mapping

from opwright.backends.device import Device
from opwright.bench.results import Row

#: Gives the seconds that a device takes over what the work queues.
Clock = Callable[[Callable[[], object]], float]
#: Gives one sample: the seconds of one call.
Sampler = Callable[[], float]

_BATCH_SECONDS = 0.03
_WARM_SECONDS = 1.0
_MOST_CALLS = 2000
_NAP_SECONDS, _MOST_NAPS = 0.01, 50


def on_gpu(device: Device) -> bool:
    return device.kind in ("gpu", "integrated")


def wall_clock(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def settle() -> None:
    """Wait for this process's threads to rest. A pool spins after its work, and would slow the next contender."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 5:
            return


def warm_up(work: Callable[[], object]) -> None:
    """A GPU that has been idle takes a while to raise its clocks, unless a CUDA context holds them up."""
    end = time.perf_counter() + _WARM_SECONDS
    while time.perf_counter() < end:
        work()


def batched(call: Callable[[], object], clock: Clock, seconds: float | None = None) -> Sampler:
    """Times many queued calls at once, so that on an asynchronous device Python runs ahead of the work."""
    call()
    count = min(_MOST_CALLS, math.ceil((seconds or _BATCH_SECONDS) / max(clock(call), 1e-7)))

    def batch() -> None:
        for _ in range(count):
            call()

    def sample() -> float:
        if count > 1:
            call()  # wakes a pool, and keeps a GPU busy while the first timed call is queued
        return clock(batch) / count

    return sample


def interleave(row: Row, samplers: Mapping[str, Sampler], rounds: int, rest: bool) -> None:
    """Fill in the row's seconds. With `rest`, each contender starts on idle cores."""
    names = list(samplers)
    row.seconds = {name: [] for name in names}
    for number in range(rounds):
        for name in reversed(names) if number % 2 else names:
            if name not in row.failures:
                if rest:
                    settle()
                with row.guard(name):
                    row.seconds[name].append(samplers[name]())
