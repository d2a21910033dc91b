"""A speech model, from a recording to its text."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from opwright import Device
from opwright.errors import ArgumentTypeError, require
from opwright.models.formats.fields import Fields
from opwright.models.formats.hub import CONFIG, locate
from opwright.models.formats.parameters import Parameters, product_dtype
from opwright.models.formats.sources import read_json
from opwright.models.media.audio import Audio, open_audio
from opwright.models.tokenizers.from_json import TOKENIZER, tokenizer_from_folder
from opwright.models.whisper.decoding import Decoder, Marks
from opwright.models.whisper.mel import HOP, RATE, LogMel, Spectrogram
from opwright.models.whisper.network import Whisper

_GENERATION = "generation_config.json"
#: The frames in a place of the encoder, which is also the step of a time token.
_STRIDE = 2


class Segment(NamedTuple):
    #: In seconds from the start of the recording.
    start: float
    end: float
    #: With the space before it, in a language that has spaces.
    text: str
    #: The code of the recording's language, such as "en".
    language: str


class SpeechModel:
    """Get one from `ow.models.load`. Several recordings may be under way at once."""

    def __init__(self, model: str | os.PathLike[str], device: Device, dtype: object, fallback: bool) -> None:
        dtype = product_dtype(dtype)
        path = locate(model, [TOKENIZER, _GENERATION])
        folder = path if path.is_dir() else path.parent
        config, generation = (Fields(read_json(file), file) for file in (Path(folder, CONFIG), folder / _GENERATION))
        self.device = device
        self._network = Whisper(config, Parameters(path, "model.", device, dtype))
        self._marks = Marks(generation, self._network.vocabulary)
        #: The codes of the languages that it knows.
        self.languages = tuple(sorted(self._marks.languages)) or ("en",)
        self._tokenizer = tokenizer_from_folder(folder)
        self._front_end = LogMel(self._network.bands, _STRIDE * self._network.places, device)
        self._fallback = fallback
        self._idle: list[Decoder] = []

    def transcribe(self, audio: Audio, language: str | None = None) -> str:
        """The text of a file, or of an array of mono samples at 16 kHz. By default the language is detected."""
        return "".join(segment.text for segment in self.segments(audio, language, timed=False)).strip()

    def segments(self, audio: Audio, language: str | None = None, *, timed: bool = True) -> Iterator[Segment]:
        """Yield the text as it comes, a phrase at a time.

        With `timed=False`, a recording that fits one window of 30 s is decoded without times, as a single segment.
        """
        if not isinstance(language, str | None):
            raise ArgumentTypeError(f"language must be a code such as 'en', not {language!r}")
        known = language is None or language.lower() in self.languages
        require(known, f"language is {language!r}, and must be one of {', '.join(self.languages)}")
        return self._segments(audio, language.lower() if language else None if self._marks.languages else "en", timed)

    def _segments(self, audio: Audio, language: str | None, timed: bool) -> Iterator[Segment]:
        with open_audio(audio, RATE) as samples:
            spectrogram = Spectrogram(self._front_end, samples)
            window = self._front_end.frames
            start = 0
            total = spectrogram.samples // HOP
            timed = timed or total > window  # only a time tells where the next window is to start
            while start < total:
                with self._decoder() as decoder:
                    decoder.listen(spectrogram.window(start))
                    language = language or decoder.language()
                    tokens = decoder.tokens(language, timed)
                frames = min(window, total - start)
                phrases, done = (
                    _phrases(tokens, self._marks.zero_time, frames) if timed else ([(0, frames, tokens)], frames)
                )
                for *ends, said in phrases:
                    text = self._tokenizer.decode(token for token in said if token < self._marks.end)
                    first, last = (min(start + frame, total) * HOP / RATE for frame in ends)
                    if text:
                        yield Segment(first, last, text, language)
                start += done

    @contextmanager
    def _decoder(self) -> Iterator[Decoder]:
        try:
            decoder = self._idle.pop()
        except IndexError:
            decoder = Decoder(self._network, self._marks, self._fallback)
        try:
            yield decoder
        finally:
            self._idle[:] = [decoder]


def _phrases(tokens: list[int], zero_time: int, frames: int) -> tuple[list[tuple[int, int, list[int]]], int]:
    """A window's phrases, each with its first and last frame, and the frames that are done with.

    Two times in a row part two phrases. Unless the last phrase is closed, the window cut it, and it is heard again.
    """
    times = [(token - zero_time) * _STRIDE if token >= zero_time else None for token in tokens]
    cuts = [at for at in range(1, len(times)) if None not in times[at - 1 : at + 1]]
    if not cuts:
        last = next((time for time in reversed(times[1:]) if time), frames)
        return [((times or [0])[0] or 0, last, tokens)], frames
    closed = times[-1] is not None and times[-2] is None
    edges = pairwise([0, *cuts, *([len(tokens)] if closed else [])])
    phrases = [(times[first] or 0, times[stop - 1] or 0, tokens[first:stop]) for first, stop in edges]
    return phrases, frames if closed else min(frames, phrases[-1][1] or frames)
