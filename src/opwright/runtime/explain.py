"""What a compiled function does, for people and for programs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from opwright.runtime.plan import Plan
from opwright.runtime.segments import Copy, Segments


@dataclass(frozen=True)
class KernelReport:
    template: str
    #: The operators that are fused in it, or that it is one of the kernels of.
    operators: tuple[str, ...]
    device: str
    groups: int
    #: Each distinct element that it may read or write, counted once.
    bytes_moved: int
    #: Only `profile` measures it.
    seconds: float | None = None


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

    @property
    def bytes_moved(self) -> int:
        return sum(kernel.bytes_moved for kernel in self.kernels)

    def __repr__(self) -> str:
        count = f"{len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}"
        lines = [f"{self.name}: {count}, {self.bytes_moved:,} bytes moved, {self.arena_bytes:,} bytes of arena"]
        for number, kernel in enumerate(self.kernels):
            timing = ""
            if kernel.seconds:
                timing = f"{kernel.seconds * 1e6:10.1f} us {kernel.bytes_moved / kernel.seconds / 1e9:7.1f} GB/s"
            lines.append(
                f"{number:4} {kernel.device:9} {kernel.template:13} {kernel.groups:7} groups {kernel.bytes_moved:13,} B"
                f"{timing}  {' + '.join(kernel.operators)}"
            )
        lines += [f"copy from {copy.source} to {copy.target}: {copy.bytes_moved:,} B" for copy in self.copies]
        return "\n".join([*lines, *(f"fallback: {reason}" for reason in self.fallbacks)])


def explain(name: str, whole: Plan | Segments, fallbacks: Sequence[str], seconds: Sequence[float] = ()) -> Explanation:
    plans, copies = ([whole], []) if isinstance(whole, Plan) else (whole.plans, whole.copies())
    launches = [(plan.device.name, launch) for plan in plans for launch in plan.launches]
    kernels = tuple(
        KernelReport(launch.template, launch.operators, device, launch.groups, launch.arguments.traffic, time)
        for (device, launch), time in zip_longest(launches, seconds)
    )
    return Explanation(name, kernels, sum(sum(plan.arenas) for plan in plans), tuple(copies), tuple(fallbacks))
