"""Channels are averaged, and do not cancel."""

import numpy as np
import pytest
import soundfile
from encoders import movie
from tiny_media import reading, samples_of, sound


@pytest.fixture(scope="module")
def speech():
    return reading(0)


def noise(like, level, seed=0):
    return np.random.default_rng(seed).normal(0, level * like.std(), like.shape).astype(np.float32)


def lost(found, expected):
    """The error's share of the speech, in amplitude."""
    return np.std(found - expected) / np.std(expected)


@pytest.mark.parametrize(
    "gains",
    [(1, -1), (1, -0.9), (0.7, -1), (1, -0.5, -0.5), (1, -1, -1, 1), (0, 0, 1, -1, 0, 0), (1, -1, 0.1, 0, 1, -1)],
    ids=str,
)
def test_inverted_channels(speech, gains):
    assert lost(samples_of(np.outer(speech, gains)), speech * np.abs(gains).mean()) < 1e-6


def test_inverted_channels_in_files(speech, tmp_path):
    stereo = np.outer(speech, [1, -1])
    soundfile.write(tmp_path / "a.wav", stereo, 16_000)
    (tmp_path / "a.m4a").write_bytes(movie("ipod", [(0, stereo)], codec="alac", rate=16_000))
    soundfile.write(tmp_path / "a.flac", np.outer(sound(2, 44_100), [1, -1]), 44_100)
    for name, expected in (("a.wav", speech), ("a.m4a", speech), ("a.flac", sound(2))):
        assert lost(samples_of(tmp_path / name), expected) < 1e-3


def test_nearly_inverted_channels(speech):
    hum = 3 * speech.std() * np.sin(np.arange(len(speech)) * 2 * np.pi * 50 / 16_000) + 0.1
    for left, right in [
        (speech + noise(speech, 0.3), -speech + noise(speech, 0.3, seed=1)),
        (speech, -np.roll(speech, 1)),
        (speech + hum, hum - speech),
    ]:
        assert np.dot(samples_of(np.stack([left, right], 1)), speech) > 0.9 * np.dot(speech, speech)


@pytest.mark.parametrize(("start", "stop"), [(0, 2.27), (1.13, 3.4), (5.21, 9), (2.2, 2.9)])
def test_inverted_for_a_while(speech, start, stop):
    stereo = np.outer(speech, [1, 1])
    stereo[int(start * 16_000) : int(stop * 16_000), 1] *= -1
    assert lost(samples_of(stereo), speech) < 0.1


def test_ordinary_stereo_is_the_plain_average(speech):
    rng = np.random.default_rng(0)
    rooms = rng.normal(size=(2, 2000)) * np.exp(-np.arange(2000) / 400) / 30
    rooms[:, 0] = 1
    pairs = [(speech, speech), (speech, speech * 0), (speech, speech / 3), (speech, speech[::-1])]
    pairs += [(speech, np.roll(speech, delay)) for delay in (3, 10, 20, 32, 50, 80)]  # microphones that stand apart
    pairs += [(noise(speech, 1), noise(speech, 1, seed=1)), [np.convolve(speech, room) for room in rooms]]
    for number, pair in enumerate(pairs):
        stereo = np.stack(pair, 1).astype(np.float32)
        assert np.array_equal(samples_of(stereo), stereo.mean(1)), number


@pytest.mark.parametrize("length", [1, 8, 9, 10, 321, 8000, 16_001])
def test_no_sample_is_lost(length):
    mono = sound(3)[8000 : 8000 + length]
    assert np.array_equal(samples_of(np.outer(mono, [1, 1])), mono)
    assert len(samples_of(np.outer(mono, [1, -1]))) == length
