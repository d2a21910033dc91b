"""Finds where a window may hold speech, from its features alone.

Whisper invents words for silence, noise and hum, often with confidence. Speech differs from all of those in that its
syllables stand out from the seconds around them, however quiet the recording is.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from opwright.models.formats.parameters import Array

#: The features are averaged over slices of 0.1 s and over groups of bands, which evens out noise.
_SLICE_FRAMES = 10
_BAND_GROUPS = 10
#: A slice's background is the median of those within 1 s of it. A median follows a step or a fade in the noise.
_REACH = 10
#: Noise rises about 3 dB over its background, and speech under noise of three times its power about 10 dB.
_RISE_DB = 6
_DB_PER_UNIT = 40


def active_frames(features: Array) -> NDArray[np.bool_]:
    """For each frame of features [frames, bands], whether some bands near it rise over their background."""
    frames, bands = features.shape
    slices = _means(_means(features, frames // _SLICE_FRAMES).T, min(bands, _BAND_GROUPS)).T
    if len(slices) <= _REACH:  # a word may fill so short a clip
        background = slices.min(axis=0)
    else:
        padded = np.pad(slices, ((_REACH, _REACH), (0, 0)), "edge")
        background = np.median(sliding_window_view(padded, 2 * _REACH + 1, axis=0), axis=-1)
    active = (slices - background).max(axis=1) * _DB_PER_UNIT > _RISE_DB
    return np.asarray(active[np.arange(frames) * len(active) // frames])


def _means(values: Array, count: int) -> Array:
    """The means of that many runs of rows, which are as near equal in length as can be."""
    return np.stack([run.mean(axis=0) for run in np.array_split(values, max(1, count))])
