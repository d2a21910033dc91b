"""/v1/audio/transcriptions, through the official client."""

import io
import re

import openai
import pytest
import soundfile
from serving import client_of, fetch, refusal, serving
from tiny_media import sound, write_whisper

from opwright.server import load_models

SOUND = sound(2.5)


def wav(samples):
    soundfile.write(file := io.BytesIO(), samples, 16_000, "FLOAT", format="WAV")
    return "talk.wav", file.getvalue()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (model,) = load_models([write_whisper(tmp_path_factory.mktemp("whisper"))], "cpu").values()
    return model


@pytest.fixture(scope="module")
def url(model):
    with serving({"whisper": model}, audio_seconds=3) as url:
        yield url


@pytest.fixture
def transcribe(url):
    with client_of(url) as client:
        yield lambda **options: client.audio.transcriptions.create(**{"model": "a", "file": wav(SOUND)} | options)


def test_the_text_whole_and_streamed(transcribe, model):
    expected = model.transcribe(SOUND, "de")
    answer = transcribe(language="de", temperature=0)
    *deltas, done = transcribe(language="de", stream=True)
    assert expected and (answer.text, answer.usage.seconds) == (expected, 3)
    assert "".join(event.delta for event in deltas).strip() == done.text == expected
    assert transcribe(language="de", response_format="text") == f"{expected}\n"


def test_segments_and_subtitles_have_times(transcribe, model):
    expected = list(model.segments(SOUND))
    answer = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    assert [(each.start, each.end, each.text) for each in answer.segments] == [each[:3] for each in expected]
    assert (answer.duration, answer.language) == (2.5, expected[0].language)
    assert re.match(r"1\n00:00:00,\d{3} --> 00:00:0\d,\d{3}\n\S", transcribe(response_format="srt"))
    assert re.match(r"WEBVTT\n\n00:00:00\.\d{3} --> ", transcribe(response_format="vtt"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"file": b"no sound"}, "the file"),
        ({"file": b"no sound", "stream": True}, "the file"),
        ({"file": wav(sound(4))}, "over the limit of 3 seconds"),
        ({"language": "xx"}, "language"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
    ],
)
def test_a_bad_request_is_refused(transcribe, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        transcribe(**options)


@pytest.mark.parametrize("kind", ["application/json", "multipart/form-data", "multipart/form-data; boundary=x"])
def test_a_body_that_is_no_form_is_refused(url, kind):
    reply = fetch(url, "/v1/audio/transcriptions", {"file": "talk.wav"}, {"content-type": kind})
    assert "form" in refusal(reply, 400)["message"]
