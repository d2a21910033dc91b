"""/v1/audio/transcriptions"""

import asyncio
import html
import math
import tempfile
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from opwright.errors import ArgumentError
from opwright.models import Segment, SpeechModel
from opwright.models.media.audio import open_audio
from opwright.models.whisper.languages import language_code
from opwright.models.whisper.mel import RATE
from opwright.server.catalog import Served
from opwright.server.exchange import Exchange, event
from opwright.server.fields import Unsupported
from opwright.server.forms import read_form
from opwright.server.refusals import Refusal, invalid

_UNSUPPORTED: Unsupported = {
    "prompt": ("Whisper is given no earlier text", ()),
    "keywords": ("Whisper is given no earlier text", ()),
    "languages": ("give one as language", ()),
    "temperature": ("decoding is greedy", ("0", "0.0", "0.00")),
    "timestamp_granularities": ("only segments have times", ("segment", ["segment"])),
    "include": ("a transcription has no logprobs", ()),
    "known_speaker_names": ("speakers are not told apart", ()),
    "known_speaker_references": ("speakers are not told apart", ()),
}
_UNTIMED = ("json", "text")
_TIMED = ("verbose_json", "srt", "vtt")


async def answer(exchange: Exchange) -> None:
    form, audio = await read_form(exchange.headers, exchange.body)
    form.refuse(_UNSUPPORTED)
    kind = form.one_of("response_format", (*_UNTIMED, *_TIMED), "json")
    streams = form.get("stream", str, "false").lower() in ("true", "1")
    if streams and kind in _TIMED:
        raise invalid("stream", f"needs a response_format of json or text, not {kind}")
    served = exchange.admit(form.get("model", str), "transcription")
    hearing = _Hearing(audio, form.get("language", str), kind in _TIMED, exchange.limits.audio_seconds)
    exchange.cleanup.callback(hearing.stopped.set)
    if streams:
        await _stream(exchange, hearing, served)
        return
    segments = [segment async for segment in hearing.segments(served)]
    text = "".join(segment.text for segment in segments).strip()
    if kind == "json":
        await exchange.reply({"text": text, "usage": hearing.usage()})
    elif kind == "verbose_json":
        await exchange.reply({"text": text, **_details(hearing, segments)})
    else:
        written = f"{text}\n" if kind == "text" else _subtitles(segments, kind)
        await exchange.reply_with(written.encode(), f"text/{'vtt' if kind == 'vtt' else 'plain'}; charset=utf-8")


class _Hearing:
    """A recording that a thread transcribes. Once `stopped` is set, that ends at the next phrase."""

    def __init__(self, audio: bytes, language: str | None, timed: bool, most_seconds: float) -> None:
        self.language = language
        self.seconds = 0.0
        self.stopped = threading.Event()
        self._audio = audio
        self._timed = timed
        self._most_seconds = most_seconds

    def usage(self) -> dict[str, Any]:
        return {"type": "duration", "seconds": math.ceil(self.seconds)}

    async def segments(self, served: Served[SpeechModel]) -> AsyncIterator[Segment]:
        loop = asyncio.get_running_loop()
        found = asyncio.Queue[Segment | None]()
        work = served.call(self._run, served.model, lambda each: loop.call_soon_threadsafe(found.put_nowait, each))
        work.add_done_callback(lambda _: found.put_nowait(None))
        try:
            while segment := await found.get():
                yield segment
            await work
        finally:
            work.cancel()

    def _run(self, model: SpeechModel, give: Callable[[Segment], object]) -> None:
        """The file has a name of ours, and its decoders can open nothing else."""
        with tempfile.TemporaryDirectory(prefix="opwright-") as folder:
            path = Path(folder, "upload")
            path.write_bytes(self._audio)
            try:
                self._transcribe(model, path, give)
            except ArgumentError as error:
                raise Refusal(400, str(error).replace(str(path), "the file")) from None

    def _transcribe(self, model: SpeechModel, path: Path, give: Callable[[Segment], object]) -> None:
        segments = model.segments(path, self.language, timed=self._timed)  # it checks the language, and reads nothing
        self._measure(path)
        while not self.stopped.is_set() and (segment := next(segments, None)):
            give(segment)

    def _measure(self, path: Path) -> None:
        """By decoding it, since a header may lie and a small file may hold days of silence."""
        samples = 0
        with open_audio(path, RATE) as blocks:
            for block in blocks():
                samples += len(block)
                if samples > self._most_seconds * RATE:
                    message = f"the recording is over the limit of {self._most_seconds} seconds"
                    raise Refusal(400, message, "file", "limit_exceeded")
                if self.stopped.is_set():
                    return
        self.seconds = samples / RATE


async def _stream(exchange: Exchange, hearing: _Hearing, served: Served[SpeechModel]) -> None:
    """It begins with the first phrase, so that a bad file still gets a 400."""
    texts: list[str] = []
    async for segment in hearing.segments(served):
        if not texts:
            await exchange.begin_stream()
        texts.append(segment.text if texts else segment.text.lstrip())
        await exchange.write(event({"type": "transcript.text.delta", "delta": texts[-1]}))
    if not texts:
        await exchange.begin_stream()
    await exchange.end_stream(event({"type": "transcript.text.done", "text": "".join(texts).strip()}))


def _details(hearing: _Hearing, segments: list[Segment]) -> dict[str, Any]:
    language = segments[0].language if segments else language_code(hearing.language or "")
    items = [
        {"id": number, "start": segment.start, "end": segment.end, "text": segment.text, "temperature": 0.0}
        for number, segment in enumerate(segments)
    ]
    return {
        "task": "transcribe",
        "language": language,
        "duration": hearing.seconds,
        "segments": items,
        "usage": hearing.usage(),
    }


def _subtitles(segments: list[Segment], kind: str) -> str:
    cues = ["WEBVTT\n\n"] if kind == "vtt" else []
    for number, segment in enumerate((each for each in segments if each.text.strip()), 1):
        times = f"{_clock(segment.start)} --> {_clock(segment.end)}"
        text = " ".join(segment.text.split())
        if kind == "vtt":
            cues.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
        else:
            cues.append(f"{number}\n{times.replace('.', ',')}\n{text}\n\n")
    return "".join(cues)


def _clock(seconds: float) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}.{milliseconds:03}"
