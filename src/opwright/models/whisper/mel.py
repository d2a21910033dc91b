"""Whisper's front end: from samples to log-mel frames, a block at a time."""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

import opwright as ow
from opwright import Device, Tensor
from opwright.models.formats.parameters import Array
from opwright.models.media.channels import Samples

RATE = 16_000
#: The samples from one frame to the next.
HOP = 160
#: The samples in a frame.
_LENGTH = 400
_MARGIN = _LENGTH // 2
#: The hops that a frame touches.
_SPAN = -(-_LENGTH // HOP)
#: The dynamic range, in powers of ten. What is further below the recording's peak is raised to that floor.
_RANGE = 8


class LogMel:
    """`frames` is the length of the model's window."""

    def __init__(self, bands: int, frames: int, device: Device) -> None:
        self.bands = bands
        self.frames = frames
        self.device = device
        self._waves, self._filters = (ow.tensor(table, "float32", device) for table in (_waves(), _filters(bands)))

    def blocks(self, samples: Iterator[Samples]) -> Iterator[Array]:
        """The base-10 logarithms of the bands' power, as [frames, bands]. The last block may be shorter."""
        size = (self.frames + _SPAN - 1) * HOP
        step = self.frames * HOP
        held = np.empty(0, np.float32)
        for piece in self._reflected(samples):
            held = np.concatenate([held, piece])
            while len(held) >= step + _LENGTH:
                yield self._transform(ow.tensor(held[:size], device=self.device)).numpy()
                held = held[step:]
        if count := (len(held) - _LENGTH) // HOP:
            padded = np.pad(held, (0, step + _LENGTH))[:size]
            yield self._transform(ow.tensor(padded, device=self.device)).numpy()[:count]

    def _reflected(self, samples: Iterator[Samples]) -> Iterator[Samples]:
        """Frames are centred on their hop, so the recording is mirrored about both ends."""
        edge = np.empty(0, np.float32)
        started = False
        for piece in samples:
            edge = np.concatenate([edge, piece])
            if len(edge) > _MARGIN:
                yield piece if started else np.concatenate([self._mirrored(edge[: _MARGIN + 1])[:_MARGIN], edge])
                edge = edge[-_MARGIN - 1 :]
                started = True
        yield self._mirrored(edge)[-_MARGIN:]

    def _mirrored(self, edge: Samples) -> Samples:
        return ow.pad_reflect_1d(ow.tensor(edge, device=self.device), _MARGIN, _MARGIN).numpy()

    @ow.compile(fallback=False, precision="accurate")
    def _transform(self, samples: Tensor) -> Tensor:
        hops = samples.reshape(-1, HOP)
        frames = ow.concatenate([hops[at : at + self.frames] for at in range(_SPAN)], axis=1)
        # The DFT is a matmul. About a frame's middle, cosines are even and sines odd, so folding the frame halves K.
        after, before = frames[:, _MARGIN:_LENGTH], frames[:, _MARGIN:0:-1]
        real, imaginary = ow.linear(after + before, self._waves[0]), ow.linear(after - before, self._waves[1])
        power = ow.linear(real * real + imaginary * imaginary, self._filters)
        return ow.log(ow.maximum(power, 1e-10)) * float(1 / np.log(10))


class Spectrogram:
    """A recording's features, of which only a window or two are held.

    Their floor depends on the loudest moment, so a recording that is longer than a window is read twice.
    """

    def __init__(self, front_end: LogMel, samples: Callable[[], Iterator[Samples]]) -> None:
        self._window = front_end.frames
        #: The recording's length.
        self.samples = 0
        peak = -np.inf
        count = 0
        for block in front_end.blocks(self._counted(samples())):
            peak = max(peak, float(block.max()))
            count += 1
        self._floor = peak - _RANGE
        self._blocks = iter([block]) if count == 1 else front_end.blocks(samples())
        self._held = block[:0]
        self._start = 0

    def _counted(self, samples: Iterator[Samples]) -> Iterator[Samples]:
        """Count the samples, and pad a short recording with silence to a whole window."""
        for piece in samples:
            self.samples += len(piece)
            yield piece
        yield np.zeros(max(0, self._window * HOP - self.samples), np.float32)

    def window(self, start: int) -> Array:
        """The encoder's input [frames, bands] from this frame on, which is not before that of the last call."""
        for block in chain([self._held[:0]], self._blocks):
            self._held = np.concatenate([self._held, block])
            if self._start + len(self._held) >= start + self._window:
                break
        self._held = self._held[start - self._start :]
        self._start = start
        features = (np.maximum(self._held[: self._window], self._floor) + 4) / 4
        return np.pad(features, ((0, self._window - len(features)), (0, 0)))


def _waves() -> Array:
    """The Fourier transform under a Hann window, from a frame's middle on: the cosines, then the sines."""
    turns = 2 * np.pi * np.arange(_MARGIN) / _LENGTH
    angles = np.outer(np.arange(_LENGTH // 2 + 1), turns)
    window = np.where(turns == 0, 0.5, (1 + np.cos(turns)) / 2)  # both halves hold the middle sample
    return np.asarray(np.stack([np.cos(angles), np.sin(angles)]) * window)


def _filters(bands: int) -> Array:
    """Triangles of equal area on Slaney's scale, which has 15 mels up to 1 kHz and then 27 for each factor of 6.4."""
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.arange(_LENGTH // 2 + 1) * RATE / _LENGTH
    triangles = (corners[at : at + 3] for at in range(bands))
    return np.array([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in triangles])
