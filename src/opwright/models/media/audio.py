"""Reads a recording a block at a time, as one channel at the rate that a model wants."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, ArgumentTypeError, require
from opwright.models.media.opening import library, open_media
from opwright.models.media.streams import streams

Samples = NDArray[np.float32]
Audio = str | os.PathLike[str] | NDArray[Any]
_BLOCK = 1 << 17
#: Full scale is 1. Far above this, a spectrum's power would overflow.
_LOUDEST = 1e12


@contextmanager
def open_audio(audio: Audio, rate: int) -> Iterator[Callable[[], Iterator[Samples]]]:
    """Gives a function that goes through the recording from its start. An array is taken to have the rate already."""
    if isinstance(audio, np.ndarray):
        if audio.dtype.kind != "f":
            raise ArgumentTypeError(f"audio must hold floats from -1 to 1, not {audio.dtype}")
        require(audio.ndim == 1, f"audio must be one channel at {rate} Hz, and has shape {audio.shape}")
        yield lambda: (_checked(audio[at : at + _BLOCK], "audio") for at in range(0, len(audio), _BLOCK))
        return
    with open_media("audio", audio) as file:
        yield partial(_blocks, file, os.fspath(audio), rate)


def audio_libraries() -> tuple[Any, Any]:
    return library("soundfile", "audio"), library("soxr", "audio")


def _blocks(file: IO[bytes], name: str, rate: int) -> Iterator[Samples]:
    soundfile, soxr = audio_libraries()
    for sound in streams(soundfile, file, name):
        yield from _stream_blocks(soundfile, soxr, sound, name, rate)


def _stream_blocks(soundfile: Any, soxr: Any, sound: Any, name: str, rate: int) -> Iterator[Samples]:
    # Otherwise soundfile seeks after each read, and an MP3 decoder loses the bits that a frame left for the next.
    sound.seekable = lambda: False
    resampler = soxr.ResampleStream(sound.samplerate, rate, 1) if sound.samplerate != rate else None
    frames = max(1, min(_BLOCK // sound.channels, _BLOCK * sound.samplerate // rate))
    left = sound.frames
    ended = False
    while not ended:
        try:
            block = sound.read(min(frames, left), "float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ArgumentError(f"{name} is damaged or cut off: {error.error_string}") from None
        mono = _checked(block, name) @ np.full(sound.channels, 1 / sound.channels, np.float32)
        left = left - len(block)
        ended = not len(block)
        yield resampler.resample_chunk(mono, last=ended) if resampler else mono


def _checked(samples: NDArray[Any], name: str) -> Samples:
    require(float(np.abs(samples).max(initial=0)) < _LOUDEST, f"{name} has samples that are NaN, infinite or huge")
    return samples.astype(np.float32, copy=False)
