"""The memory plan: lays temporary buffers out in one arena, and finds where launches need barriers.

Both take time in proportion to the launches, however many buffers are alive at once.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from opwright.backends.device import ALIGNMENT
from opwright.kernels.core.launch import Launch


class Span(NamedTuple):
    """A range of bytes. `owner` is an arena's number, or else identifies a buffer outside the arenas."""

    owner: Hashable
    start: int
    stop: int


class _Ranges:
    """A set of bytes, as sorted ranges that do not touch."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.stops: list[int] = []

    def add(self, start: int, stop: int) -> int:
        """Add a range and coalesce it with its neighbours. Returns the coalesced length."""
        joined = slice(bisect_left(self.stops, start), bisect_right(self.starts, stop))
        start = min([start, *self.starts[joined]])
        stop = max([stop, *self.stops[joined]])
        self.starts[joined] = [start]
        self.stops[joined] = [stop]
        return stop - start

    def overlaps(self, start: int, stop: int) -> bool:
        return bisect_right(self.stops, start) < bisect_left(self.starts, stop)


class _Arena:
    """A first-fit allocator over `limit` bytes, of which `size` have been used so far."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        #: All is free from here up.
        self._top = 0
        #: The free ranges below the top.
        self._gaps = _Ranges()
        #: No gap is wider, so a larger request skips the search.
        self._widest = 0

    def take(self, size: int) -> int | None:
        start = self._take_gap(size) if size <= self._widest else None
        if start is None and (self._top + size <= self._limit or not self.size):
            start = self._top
            self._top += size
            self.size = max(self.size, self._top)
        return start

    def _take_gap(self, size: int) -> int | None:
        starts = self._gaps.starts
        stops = self._gaps.stops
        for at, start in enumerate(starts):
            if start + size <= stops[at]:
                starts[at] += size
                if starts[at] == stops[at]:
                    del starts[at], stops[at]
                return start
        self._widest = size - 1
        return None

    def free(self, start: int, stop: int) -> None:
        width = self._gaps.add(start, stop)
        if stop == self._top:
            self._top = self._gaps.starts.pop()
            self._gaps.stops.pop()
        else:
            self._widest = max(self._widest, width)


def lay_out(
    launches: Sequence[Launch], sizes: Mapping[Hashable, int], largest: int
) -> tuple[dict[Hashable, Span], list[int]]:
    """Where each buffer goes, and each arena's size. There are several only if one would exceed `largest`."""
    used = [dict.fromkeys(ref.buffer for ref in launch.arguments.refs if ref.buffer in sizes) for launch in launches]
    last = {buffer: at for at, buffers in enumerate(used) for buffer in buffers}
    places: dict[Hashable, Span] = {}
    arenas: list[_Arena] = []
    for at, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in places:
                places[buffer] = _place(max(-(-sizes[buffer] // ALIGNMENT), 1) * ALIGNMENT, arenas, largest)
        for number, start, stop in (places[buffer] for buffer in buffers if last[buffer] == at):
            assert isinstance(number, int)
            arenas[number].free(start, stop)
    return places, [arena.size for arena in arenas]


def _place(size: int, arenas: list[_Arena], largest: int) -> Span:
    for number, arena in enumerate(arenas):
        if (start := arena.take(size)) is not None:
            return Span(number, start, start + size)
    arenas.append(_Arena(largest))
    return _place(size, arenas, largest)


def barriers(launches: Sequence[Launch], span_of: Callable[[Hashable], Span]) -> list[bool]:
    """For each launch, whether it must wait for those before it."""
    needed: list[bool] = []
    # What the launches since the last barrier have written, and read or written.
    written: defaultdict[Hashable, _Ranges] = defaultdict(_Ranges)
    touched: defaultdict[Hashable, _Ranges] = defaultdict(_Ranges)
    for launch in launches:
        buffers = zip(launch.arguments.refs, launch.arguments.arrays)
        own = [(span_of(ref.buffer), array.writable) for ref, array in buffers if not ref.constant]
        hazard = any(
            (touched if writes else written)[owner].overlaps(start, stop) for (owner, start, stop), writes in own
        )
        needed.append(hazard or not needed)
        if hazard:
            written.clear()
            touched.clear()
        for (owner, start, stop), writes in own:
            touched[owner].add(start, stop)
            if writes:
                written[owner].add(start, stop)
    return needed
