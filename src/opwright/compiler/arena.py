"""Lays a program's temporary buffers out in one allocation, and finds where its launches need barriers."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from opwright.backends.device import ALIGNMENT
from opwright.kernels.core.launch import Launch


class Span(NamedTuple):
    """Bytes of an arena, or of any other memory that `owner` stands for."""

    owner: Hashable
    start: int
    stop: int

    def overlaps(self, other: "Span") -> bool:
        return self.owner == other.owner and self.start < other.stop and other.start < self.stop


def lay_out(
    launches: Sequence[Launch], sizes: Mapping[Hashable, int], largest: int
) -> tuple[dict[Hashable, Span], list[int]]:
    """Where each buffer goes, and each arena's size. There are several only if one would exceed `largest`."""
    last = {ref.buffer: at for at, launch in enumerate(launches) for ref in launch.arguments.refs}
    places: dict[Hashable, Span] = {}
    live: list[Hashable] = []
    arenas: list[int] = []
    for at, launch in enumerate(launches):
        live = [buffer for buffer in live if last[buffer] >= at]
        for ref in launch.arguments.refs:
            if ref.buffer in sizes and ref.buffer not in places:
                size = max(-(-sizes[ref.buffer] // ALIGNMENT), 1) * ALIGNMENT
                places[ref.buffer] = _first_fit([places[buffer] for buffer in live], size, arenas, largest)
                live.append(ref.buffer)
    return places, arenas


def _first_fit(taken: list[Span], size: int, arenas: list[int], largest: int) -> Span:
    for arena in range(len(arenas)):
        start = 0
        for _, other_start, other_stop in sorted(span for span in taken if span.owner == arena):
            if start + size <= other_start:
                break
            start = other_stop
        if start + size <= largest:
            arenas[arena] = max(arenas[arena], start + size)
            return Span(arena, start, start + size)
    arenas.append(size)
    return Span(len(arenas) - 1, 0, size)


def barriers(launches: Sequence[Launch], span_of: Callable[[Hashable], Span]) -> list[bool]:
    """For each launch, whether it must wait for those before it."""
    needed: list[bool] = []
    touched: list[tuple[Span, bool]] = []
    for launch in launches:
        arguments = launch.arguments
        own = [
            (span_of(ref.buffer), array.writable)
            for ref, array in zip(arguments.refs, arguments.arrays)
            if not ref.constant
        ]
        clash = any((writes or wrote) and span.overlaps(other) for span, writes in own for other, wrote in touched)
        needed.append(clash or not needed)
        touched = own if clash else touched + own
    return needed
