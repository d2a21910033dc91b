"""Reads a recording a block at a time, as one channel at the rate that a model wants."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentTypeError, require
from opwright.models.media import ffmpeg, sndfile
from opwright.models.media.channels import Samples, downmix
from opwright.models.media.opening import library, open_media

Audio = str | os.PathLike[str] | NDArray[Any]
_BLOCK = 1 << 17
#: An array with more columns has its axes the other way round.
_MOST_CHANNELS = 64
#: Full scale is 1. Far above this, a spectrum's power would overflow.
_LOUDEST = 1e12


@contextmanager
def open_audio(audio: Audio, rate: int) -> Iterator[Callable[[], Iterator[Samples]]]:
    """Gives a function that goes through the recording from its start. An array is taken to have the rate already."""
    if isinstance(audio, np.ndarray):
        if audio.dtype.kind != "f":
            raise ArgumentTypeError(f"audio must hold floats from -1 to 1, not {audio.dtype}")
        fits = audio.ndim == 1 or (audio.ndim == 2 and 0 < audio.shape[1] <= _MOST_CHANNELS)
        require(fits, f"audio must be [samples] or [samples, channels] at {rate} Hz, and has shape {audio.shape}")
        yield partial(_array_blocks, audio[:, None] if audio.ndim == 1 else audio, rate)
        return
    with open_media("audio", audio) as file:
        yield partial(_file_blocks, file, os.fspath(audio), rate)


def require_audio_libraries() -> None:
    """Those that every file needs. PyAV is imported only for a file that libsndfile cannot read."""
    library("soundfile", "audio")
    library("soxr", "audio")


def _array_blocks(audio: NDArray[Any], rate: int) -> Iterator[Samples]:
    return downmix((_checked(audio[at : at + _BLOCK], "audio") for at in range(0, len(audio), _BLOCK)), rate)


def _file_blocks(file: IO[bytes], name: str, rate: int) -> Iterator[Samples]:
    require_audio_libraries()
    streams = sndfile.streams if sndfile.can_open(file) else ffmpeg.streams
    for stored_rate, blocks in streams(file, name):
        mono = downmix((_checked(block, name) for block in blocks), stored_rate)
        yield from mono if stored_rate == rate else _resampled(mono, stored_rate, rate)


def _resampled(blocks: Iterator[Samples], stored_rate: int, rate: int) -> Iterator[Samples]:
    resampler = library("soxr", "audio").ResampleStream(stored_rate, rate, 1)
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _checked(samples: NDArray[Any], name: str) -> Samples:
    require(float(np.abs(samples).max(initial=0)) < _LOUDEST, f"{name} has samples that are NaN, infinite or huge")
    return samples.astype(np.float32, copy=False)
