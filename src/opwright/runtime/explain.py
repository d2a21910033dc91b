"""What a compiled function does, for people and for programs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from opwright.kernels.core.launch import Launch
from opwright.runtime.plan import Plan
from opwright.runtime.segments import Copy, Segments
from opwright.sizes import typical


@dataclass(frozen=True)
class KernelReport:
    template: str
    #: The operators that it computes, whole or in part.
    operators: tuple[str, ...]
    device: str
    groups: int
    #: Each distinct element that it may read or write, counted once.
    bytes_moved: int
    #: Only `profile` measures it.
    seconds: float | None = None
    #: `bytes_moved` is only a bound, since a length on the device says how much of a KV cache it reads.
    at_most: bool = False


@dataclass(frozen=True)
class Explanation:
    """Print it, or read its fields."""

    name: str
    kernels: tuple[KernelReport, ...]
    #: Temporary memory, which the kernels share.
    arena_bytes: int
    #: What each call copies between devices.
    copies: tuple[Copy, ...] = ()
    #: What is on the CPU although another device was asked for, and why.
    fallbacks: tuple[str, ...] = ()
    #: Memory that holds what was computed once, from constants alone. Plans that need the same values share it.
    folded_bytes: int = 0

    @property
    def bytes_moved(self) -> int:
        return sum(kernel.bytes_moved for kernel in self.kernels)

    def __repr__(self) -> str:
        count = f"{len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}"
        lines = [f"{self.name}: {count}, {self.bytes_moved:,} bytes moved, {self.arena_bytes:,} bytes of arena"]
        lines[0] += f", {self.folded_bytes:,} bytes of folded constants" if self.folded_bytes else ""
        lines += [f"{number:4} {_row(kernel)}" for number, kernel in enumerate(self.kernels)]
        lines += [f"copy from {copy.source} to {copy.target}: {copy.bytes_moved:,} B" for copy in self.copies]
        return "\n".join([*lines, *(f"fallback: {reason}" for reason in self.fallbacks)])


def _row(kernel: KernelReport) -> str:
    moved = f"{'<=' * kernel.at_most}{kernel.bytes_moved:,} B"
    timing = ""
    if kernel.seconds:
        rate = "" if kernel.at_most else f"{kernel.bytes_moved / kernel.seconds / 1e9:.1f} GB/s"
        timing = f"{kernel.seconds * 1e6:10.1f} us {rate:>12}"
    operators = " + ".join(kernel.operators)
    return f"{kernel.device:9} {kernel.template:13} {kernel.groups:7} groups {moved:>15}{timing}  {operators}"


def _report(device: str, launch: Launch, seconds: float | None) -> KernelReport:
    moved = sum(map(typical, launch.arguments.nbytes))
    groups = typical(launch.groups)
    return KernelReport(launch.template, launch.operators, device, groups, moved, seconds, launch.reads_less)


def explain(name: str, traced: Plan | Segments, fallbacks: Sequence[str], seconds: Sequence[float] = ()) -> Explanation:
    plans = [traced] if isinstance(traced, Plan) else traced.plans
    copies = [] if isinstance(traced, Plan) else traced.copies()
    launches = [(plan.device.name, launch) for plan in plans for launch in plan.launches]
    kernels = tuple(_report(device, launch, time) for (device, launch), time in zip_longest(launches, seconds))
    arena_bytes = sum(sum(plan.arenas) for plan in plans)
    folded_bytes = sum(plan.folded_bytes for plan in plans)
    return Explanation(name, kernels, arena_bytes, tuple(copies), tuple(fallbacks), folded_bytes)
