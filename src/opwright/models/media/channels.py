"""Mixes channels down to mono without letting them cancel.

The mix is the plain average, except where one channel is an inverted copy of another, as a miswired cable or
microphone makes it. There the copy's polarity is reversed first. That may hold for only part of a recording.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]
#: Inverted pairs are looked for in spans of 0.5 s, which are long enough to rule out chance. In and beside such a span
#: the polarity is chosen for each frame of 20 ms, so that no word is lost where the inversion starts or ends.
_FRAME_SECONDS = 0.02
_SPAN_FRAMES = 25
#: The correlation below which a pair may be inverted. It allows for noise that is as strong as the speech.
_INVERTED = -0.5


def downmix(blocks: Iterable[Samples], rate: int) -> Iterator[Samples]:
    """From blocks [samples, channels] of any lengths to mono blocks."""
    frame = int(np.clip(rate * _FRAME_SECONDS, 1, 1 << 13))
    lag = 1 + frame // 40
    held = None
    before: dict[int, int] = {}
    during: dict[int, int] = {}
    for span in chain(_spans(blocks, frame * _SPAN_FRAMES), [None]):
        after = {} if span is None else _inverted_pairs(_high_pass(span, lag))
        if held is not None:
            aligned = _aligned(held, before | after | during, frame, lag)
            yield aligned @ np.full(held.shape[1], 1 / held.shape[1], np.float32)
        held = span
        before, during = during, after


def _spans(blocks: Iterable[Samples], length: int) -> Iterator[Samples]:
    """The same samples in pieces of this length. The last also takes what is left over."""
    held = None
    for block in blocks:
        held = block if held is None else np.concatenate([held, block])
        while len(held) >= 2 * length:
            yield held[:length]
            held = held[length:]
    if held is not None and len(held):
        yield held


def _high_pass(span: Samples, lag: int) -> NDArray[np.float64]:
    """The change over half a millisecond, so that a DC offset or hum in both channels does not hide the speech."""
    change = np.zeros(span.shape)
    change[lag:] = span[lag:] - span[:-lag]
    return change


def _inverted_pairs(span: NDArray[np.float64]) -> dict[int, int]:
    """Maps each channel that is an inverted copy of an earlier channel to that one."""
    covariance = span.T @ span
    levels = np.sqrt(covariance.diagonal())
    correlation = np.tril(covariance / np.maximum(np.outer(levels, levels), 1e-300), -1)
    return {
        copy: original
        for copy, original in enumerate(correlation.argmin(axis=1).tolist())
        if correlation[copy, original] < _INVERTED and not _is_delayed(span[:, copy], span[:, original])
    }


def _is_delayed(a: NDArray[np.float64], b: NDArray[np.float64]) -> bool:
    """Whether they match better, upright, at some delay. Microphones that stand apart give a vowel opposite signs."""
    size = 2 * len(a)
    cross_correlation = np.fft.irfft(np.fft.rfft(a, size) * np.fft.rfft(b, size).conj())
    return bool(cross_correlation.max() > -cross_correlation[0])


def _aligned(span: Samples, pairs: dict[int, int], frame: int, lag: int) -> Samples:
    """Reverse each copy's polarity in the frames where it opposes its original."""
    span = span.copy() if pairs else span
    for copy, original in sorted(pairs.items()):
        products = _high_pass(span[:, [copy, original]], lag).prod(axis=1)
        opposed = np.add.reduceat(products, np.arange(0, len(span), frame)) < 0
        span[opposed.repeat(frame)[: len(span)], copy] *= -1
    return span
