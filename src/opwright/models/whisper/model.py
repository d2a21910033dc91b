"""A speech model, from a recording to its text."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from opwright import Device
from opwright.errors import ArgumentTypeError, require
from opwright.models.formats.common_keys import REMOVE_THE_KEY
from opwright.models.formats.fields import Fields
from opwright.models.formats.hub import CONFIG, GENERATION_CONFIG, locate
from opwright.models.formats.parameters import Array, Parameters, product_dtype
from opwright.models.formats.preprocessor import PREPROCESSOR, PROCESSOR, read_preprocessor
from opwright.models.formats.sources import read_json
from opwright.models.media.audio import Audio, open_audio
from opwright.models.pool import Pool
from opwright.models.tokenizers.from_json import TOKENIZER, tokenizer_from_folder
from opwright.models.whisper.activity import active_frames
from opwright.models.whisper.decoding import Decoder
from opwright.models.whisper.keys import CONFIG_KEYS, GENERATION_KEYS, PREPROCESSOR_KEYS
from opwright.models.whisper.languages import language_code
from opwright.models.whisper.mel import HOP, RATE, LogMel, Spectrogram
from opwright.models.whisper.network import Whisper
from opwright.models.whisper.settings import GenerationSettings

#: The frames for each position of the encoder, and from one timestamp token to the next.
_STRIDE = 2
#: The frames by which a timestamp may be late.
_TIME_ERROR = 100
#: Its first and last frame in the window, and its tokens.
_Phrase = tuple[int, int, list[int]]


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
        path = locate(model, [TOKENIZER, GENERATION_CONFIG], rare=[PROCESSOR, PREPROCESSOR])
        folder = path if path.is_dir() else path.parent
        config = CONFIG_KEYS.screen(Fields(read_json(folder / CONFIG), folder / CONFIG))
        generation = Fields(read_json(folder / GENERATION_CONFIG), folder / GENERATION_CONFIG)
        generation = GENERATION_KEYS.screen(generation, advice=REMOVE_THE_KEY)
        PREPROCESSOR_KEYS.screen(read_preprocessor(folder, "feature_extractor", "audio_processor"))
        self.device = device
        network = Whisper(config, Parameters(path, "model.", device, dtype))
        self._settings = settings = GenerationSettings(generation, config, network.vocabulary, network.context)
        #: The codes of the languages that it knows.
        self.languages = tuple(sorted(settings.language_tokens)) if settings.multilingual else (str(settings.language),)
        self._tokenizer = tokenizer_from_folder(folder)
        self._front_end = LogMel(network.bands, _STRIDE * network.audio_context, device)
        self._decoders = Pool(partial(Decoder, network, settings, fallback))

    def transcribe(self, audio: Audio, language: str | None = None) -> str:
        """The text of a file, or of an array [samples] or [samples, channels] at 16 kHz.

        By default the language is the one that the model's files set, or else it is detected.
        """
        return "".join(segment.text for segment in self.segments(audio, language, timed=False)).strip()

    def segments(self, audio: Audio, language: str | None = None, *, timed: bool = True) -> Iterator[Segment]:
        """Yield the text as it comes, a phrase at a time.

        With `timed=False`, a recording that fits one window of 30 s is decoded without times, as a single segment.
        """
        if not isinstance(language, str | None):
            raise ArgumentTypeError(f"language must be a code such as 'en', not {language!r}")
        chosen = None if language is None else language_code(language)
        known = chosen is None or chosen in self.languages
        require(known, f"language is {language!r}, and must be one of {', '.join(self.languages)}")
        return self._segments(audio, chosen if self._settings.multilingual else None, timed)

    def _segments(self, audio: Audio, chosen: str | None, timed: bool) -> Iterator[Segment]:
        settings = self._settings
        language = chosen or settings.language
        with open_audio(audio, RATE) as samples:
            spectrogram = Spectrogram(self._front_end, samples)
            window = self._front_end.frames
            total = spectrogram.samples // HOP
            # Only a timestamp tells where the next window is to start.
            timed = timed or settings.always_timed or total > window
            start = 0
            while start < total:
                frames = min(window, total - start)
                features = spectrogram.window(start)
                active = active_frames(features[:frames])
                onset = int(active.argmax())
                if onset > frames - frames // 6 and start + frames < total:
                    # From silence and the first sounds of a phrase Whisper invents text, so move the window up to them.
                    start += onset - frames // 15
                    continue
                speech = self._speech(features, language, bool(chosen), timed) if active.any() else None
                if speech is None:
                    # A first word may have begun at the very end, so the next window overlaps this one.
                    start += frames if start + frames == total else frames - frames // 15
                    continue
                language, tokens = speech
                phrases, done = _phrases(tokens, settings.zero_time, frames, timed)
                for first, last, phrase in phrases:
                    text = self._tokenizer.decode(token for token in phrase if token < settings.end)
                    if text and active[max(0, first - _TIME_ERROR) :].any():  # else it was invented after the speech
                        begins, ends = (min(start + frame, total) * HOP / RATE for frame in (first, last))
                        yield Segment(begins, ends, text, language)
                start += done

    def _speech(self, features: Array, language: str | None, chosen: bool, timed: bool) -> tuple[str, list[int]] | None:
        """A window's language and tokens, or None if the model finds no speech."""
        settings = self._settings
        loan = self._decoders.lend()
        decoder = loan.item
        decoder.encode(features)
        no_speech, detected = decoder.detect()
        language = language or detected
        tokens, logprob = decoder.decode(settings.prompt(language, chosen, timed), timed)
        self._decoders.take_idle()  # one spare decoder is enough, and this one will be it
        return None if settings.is_silent(no_speech, logprob) else (language, tokens)


def _phrases(tokens: list[int], zero_time: int, frames: int, timed: bool) -> tuple[list[_Phrase], int]:
    """A window's phrases, and how far on the next window starts.

    Two timestamps in a row separate two phrases. A last phrase with no timestamp after it was cut by the window's end,
    so it is left to the next window.
    """
    if not timed:
        return [(0, frames, tokens)], frames
    times = [(token - zero_time) * _STRIDE if token >= zero_time else None for token in tokens]
    cuts = [at for at in range(1, len(times)) if None not in times[at - 1 : at + 1]]
    if not cuts:
        last = next((time for time in reversed(times[1:]) if time), frames)
        return [((times or [0])[0] or 0, last, tokens)], frames
    closed = times[-1] is not None and times[-2] is None
    edges = pairwise([0, *cuts, *([len(tokens)] if closed else [])])
    phrases = [(times[first] or 0, times[stop - 1] or 0, tokens[first:stop]) for first, stop in edges]
    return phrases, frames if closed else min(frames, phrases[-1][1] or frames)
