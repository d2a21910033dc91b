"""Parses arrays of strings in a GGUF header with NumPy, since a vocabulary has too many for a Python loop.

Each string is a length field of eight bytes, and then UTF-8.
"""

import mmap
import struct
from collections.abc import Callable
from itertools import pairwise, repeat

import numpy as np
from numpy.typing import NDArray

_LENGTH_AT = struct.Struct("<Q").unpack_from
_RUN = 2048  # strings found at a time
_SEPARATOR = "\0\1\2\3\4\5\6\7"


def step_over_strings(data: mmap.mmap, start: int, count: int) -> tuple[int, Callable[[], list[str]]]:
    """The offset after `count` strings (past the data's end if they do not fit), and a function that decodes them.

    The vectorised search fails on long or unusual strings. Once it has failed on an eighth of them, a plain loop skips
    the rest, so that no file can make this slow.
    """
    try:
        found = _bounds(data, start, count, most_misses=count // (8 * _RUN))
        end = int(found[-1])
        left = count + 1 - len(found)
        length_at = _LENGTH_AT
        for _ in repeat(None, left):
            end += 8 + length_at(data, end)[0]
    except (struct.error, OverflowError):
        return len(data) + 1, list

    def decode() -> list[str]:
        rest = _bounds(data, int(found[-1]), left, most_misses=left)
        return _decode_strings(data, np.concatenate([found[:-1], rest]))

    return end, decode


def _bounds(data: mmap.mmap, start: int, count: int, most_misses: int) -> NDArray[np.int64]:
    """The offset of each string, and the end of the last. Stops once the search has failed on `most_misses` runs."""
    runs = [np.array([start])]
    while count and most_misses:
        end = int(runs[-1][-1])
        wanted = min(count, _RUN)
        ends = end + _short_string_ends(data, end, count)
        if len(ends) < wanted:
            ends = np.array([end := end + 8 + _LENGTH_AT(data, end)[0] for _ in range(wanted)], np.int64)
            most_misses -= 1
        runs.append(ends)
        count -= len(ends)
    return np.concatenate(runs)


def _short_string_ends(data: mmap.mmap, start: int, count: int) -> NDArray[np.int64]:
    """Where the next strings end, counted from `start`, for as many as can be found without a loop.

    A length under 256 is one byte and seven zeros, so every such pattern is a candidate for a length field. Candidates
    are accepted for as long as each starts exactly where the string before it ends.
    """
    window = np.frombuffer(data[start : start + 32 * min(count, _RUN)], np.uint8)
    filled = np.flatnonzero(window != 0)
    fields = filled[:-1][np.diff(filled) >= 8][:count]
    ends = fields + 8 + window[fields]
    return ends[np.logical_and.accumulate(fields == np.concatenate([[0], ends])[:-1])]


def _decode_strings(data: mmap.mmap, bounds: NDArray[np.int64]) -> list[str]:
    """A vocabulary decodes several times faster in one piece, with a separator written over each length field."""
    run = np.frombuffer(data[bounds[0] : bounds[-1]], np.uint8).copy()
    fields = bounds[:-1] - bounds[0]
    for index, byte in enumerate(_SEPARATOR.encode()):
        run[fields + index] = byte
    strings = str(run.data, "utf-8", "replace").split(_SEPARATOR, len(bounds))[1:]
    if len(strings) == len(fields):  # unless a string holds the separator itself
        return strings
    return [data[start + 8 : stop].decode(errors="replace") for start, stop in pairwise(bounds.tolist())]
