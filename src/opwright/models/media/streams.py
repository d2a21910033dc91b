"""Opens the streams of an audio file in turn. Left alone, libsndfile would stop after the first without a word."""

import os
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any

from opwright.errors import ArgumentError, require

#: What is left of an MP3 file is worth opening if it is more than the longest frame.
_MP3_FRAME_BYTES = 1441
#: A larger file that claims to hold no samples has a header that its writer never finished.
_EMPTY_BYTES = 1 << 14


def streams(soundfile: Any, file: IO[bytes], name: str) -> Iterator[Any]:
    """Yields each as a `SoundFile`, which must be read to its stated length, and no further, before the next."""
    size = file.seek(0, os.SEEK_END)
    for start, stop in pairwise([_after_tags(file, 0), *_later_ogg_streams(file), size]):
        try:
            sound = soundfile.SoundFile(_Part(file, start, stop))
        except soundfile.LibsndfileError as error:
            cause = f"is damaged, or is none of WAV, FLAC, MP3 and Ogg: {error.error_string}"
            raise ArgumentError(f"{name} {cause}") from None
        with sound:
            unfinished = not sound.frames and stop - start > _EMPTY_BYTES
            require(not unfinished, f"{name} has {size} bytes, but its header says that it holds no samples")
            is_mp3 = sound.format == "MP3"
            yield sound
        # MP3 files may have been joined, and the length of one without a header is a guess from its first frame.
        while is_mp3 and start < (start := _after_tags(file, file.tell())) < stop - _MP3_FRAME_BYTES:
            try:
                sound = soundfile.SoundFile(_Part(file, start, stop))
            except soundfile.LibsndfileError:  # lyrics, or another kind of tag
                return
            with sound:
                yield sound


def _after_tags(file: IO[bytes], at: int) -> int:
    """Step over ID3 tags, and the zeros that some programs leave after them."""
    while True:
        file.seek(at)
        head = file.read(4096)
        if head.startswith(b"TAG") and at:
            at += 128
        elif head.startswith(b"ID3"):
            at += 10 + sum((byte & 127) << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0)))
        elif head.startswith(b"\0") and at:
            at += len(head) - len(head.lstrip(b"\0"))
        else:
            return at


def _later_ogg_streams(file: IO[bytes]) -> list[int]:
    """Where a stream's first page follows other pages, as in joined files and recorded broadcasts."""
    starts = []
    at = file.seek(0)
    was_first = True
    while len(page := file.read(27)) == 27 and page.startswith(b"OggS"):
        is_first = bool(page[5] & 2)
        if is_first and not was_first:
            starts.append(at)
        at = file.seek(sum(file.read(page[26])), os.SEEK_CUR)
        was_first = is_first
    return starts


class _Part:
    """A stretch of a file. It has no name, so its format is told from its content: soundfile would trust a suffix."""

    def __init__(self, file: IO[bytes], start: int, stop: int) -> None:
        self._file = file
        self._start = start
        self._stop = max(start, stop)
        file.seek(start)

    def read(self, count: int) -> bytes:
        return self._file.read(max(0, min(count, self._stop - self._file.tell())))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._stop)[whence]
        return self._file.seek(max(self._start, origin + offset)) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start
