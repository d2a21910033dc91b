"""Finding strings in text that comes in pieces."""

from collections.abc import Sequence


def split_at(text: str, markers: Sequence[str], final: bool = False) -> tuple[str, str | None, str]:
    """The text before the first marker, that marker, and the rest. The first is the one that is complete first.

    With no marker, the rest is the tail that may yet become one, unless the text is `final`.
    """
    found = [(start + len(marker), start, marker) for marker in markers if (start := text.find(marker)) >= 0]
    if found:
        end, start, marker = min(found)
        return text[:start], marker, text[end:]
    start = len(text) if final else min((_partial_start(text, marker) for marker in markers), default=len(text))
    return text[:start], None, text[start:]


def _partial_start(text: str, marker: str) -> int:
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start


class StopFilter:
    """Passes text up to the first stop string, and holds back what may turn out to be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str, final: bool = False) -> str:
        if self.stopped:
            return ""
        passed, stop, self._held = split_at(self._held + text, self.stops, final)
        self.stopped = stop is not None
        return passed
