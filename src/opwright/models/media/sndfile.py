"""Decodes WAV, FLAC, MP3, Ogg and libsndfile's other formats.

MP3 or Ogg files that were joined hold several streams, and libsndfile stops after the first. So each is found here.
"""

import os
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any

from opwright.errors import ArgumentError, require
from opwright.models.media.channels import Samples
from opwright.models.media.opening import FileSlice, library

#: The longest MP3 frame. Fewer bytes than this after a stream cannot be another stream.
_MP3_FRAME_BYTES = 1441
#: A larger file that claims to hold no samples has a header that its writer never finished.
_EMPTY_BYTES = 1 << 14
#: The samples that are read at once, over all channels.
_BLOCK = 1 << 15


def can_open(file: IO[bytes]) -> bool:
    sound = _open(file, _after_tags(file, 0))
    if sound is not None:
        sound.close()
    return sound is not None


def streams(file: IO[bytes], name: str) -> Iterator[tuple[int, Iterator[Samples]]]:
    """The rate and the blocks [samples, channels] of each stream, which must be read to its end before the next."""
    size = file.seek(0, os.SEEK_END)
    for start, stop in pairwise([_after_tags(file, 0), *_later_ogg_streams(file), size]):
        sound = _open(file, start, stop)
        require(sound is not None, f"{name} is damaged: its stream at byte {start} cannot be read")
        with sound:
            unfinished = not sound.frames and stop - start > _EMPTY_BYTES
            require(not unfinished, f"{name} has {size} bytes, but its header says that it holds no samples")
            is_mp3 = sound.format == "MP3"
            yield sound.samplerate, _blocks(sound, name)
        # More may follow an MP3 stream: a joined file, or the rest of one whose length libsndfile could only guess.
        while is_mp3 and start < (start := _after_tags(file, file.tell())) < stop - _MP3_FRAME_BYTES:
            if (sound := _open(file, start, stop)) is None:  # lyrics, or another kind of tag
                return
            with sound:
                yield sound.samplerate, _blocks(sound, name)


def _open(file: IO[bytes], start: int, stop: int | None = None) -> Any:
    """A `SoundFile`, or None if libsndfile cannot read these bytes."""
    soundfile = library("soundfile", "audio")
    try:
        return soundfile.SoundFile(FileSlice(file, start, stop))
    except soundfile.LibsndfileError:
        return None


def _blocks(sound: Any, name: str) -> Iterator[Samples]:
    """Reads no further than the stated length, which leaves the file's position at the next stream."""
    soundfile = library("soundfile", "audio")
    # soundfile seeks after each read if it can, and a seek empties the MP3 decoder's bit reservoir.
    sound.seekable = lambda: False
    left = sound.frames
    try:
        while len(block := sound.read(min(_BLOCK // sound.channels, left), "float32", always_2d=True)):
            left -= len(block)
            yield block
    except soundfile.LibsndfileError as error:
        raise ArgumentError(f"{name} is damaged or cut off: {error.error_string}") from None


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
