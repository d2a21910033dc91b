"""Write the text of a recording to standard output, as it comes."""

import argparse
import io
import json
import sys
from collections.abc import Iterator

from opwright import models
from opwright.cli.model_options import add_model_options, load_model
from opwright.models.media.audio import require_audio_libraries
from opwright.system.console import STDIN

DEFAULT_MODEL = "openai/whisper-tiny"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("audio", metavar="AUDIO", help="an audio or video file, or - for standard input")
    add("--language", metavar="CODE", help="such as en or de (default: what the model's files set, else detected)")
    add("--format", choices=_FORMATS, default="text", help="default: %(default)s")
    add("--json", dest="format", action="store_const", const="json", help="the same as --format json")
    add_model_options(parser, models.SpeechModel, DEFAULT_MODEL)


def run(args: argparse.Namespace) -> int:
    require_audio_libraries()  # so that a missing extra is named before a model is downloaded
    model = load_model(args, models.SpeechModel)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file is UTF-8 everywhere, and a terminal may lack what is said.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    audio = STDIN if args.audio == "-" else args.audio
    for text in _FORMATS[args.format](model.segments(audio, args.language, timed=args.format != "text")):
        print(text, end="", flush=True)
    return 0


def _text(segments: Iterator[models.Segment]) -> Iterator[str]:
    for number, segment in enumerate(segments):
        yield segment.text if number else segment.text.lstrip()
    yield "\n"


def _srt(segments: Iterator[models.Segment]) -> Iterator[str]:
    for number, segment in enumerate((each for each in segments if each.text.strip()), 1):
        yield f"{number}\n{_clock(segment.start)} --> {_clock(segment.end)}\n{' '.join(segment.text.split())}\n\n"


def _clock(seconds: float) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02},{milliseconds:03}"


def _json(segments: Iterator[models.Segment]) -> Iterator[str]:
    found = list(segments)
    result = {
        "version": 1,
        "language": found[0].language if found else None,
        "text": "".join(each.text for each in found).strip(),
        "segments": [{"start": each.start, "end": each.end, "text": each.text.strip()} for each in found],
    }
    yield json.dumps(result, ensure_ascii=False, indent=1) + "\n"


_FORMATS = {"text": _text, "srt": _srt, "json": _json}
