import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
from tiny_media import END_ID, PLACES, UNTIMED, quickest_to_build, sound, write_whisper

import opwright as ow
from opwright.cli import main, transcribe
from opwright.models.whisper.mel import LogMel, Spectrogram

#: Readings from LibriVox, in Debian's pocketsphinx-testdata.
READINGS = sorted(Path("/usr/share/pocketsphinx/test/data/librivox").glob("*.wav"))
TINY = "openai/whisper-tiny"
ENGLISH_ALONE = {"is_multilingual": False, "lang_to_id": None, "task_to_id": None, "forced_decoder_ids": None}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def model(folder):
    return ow.models.load(folder, "cpu")


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def features_of(extractor, samples):
    options = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
    return extractor(samples, sampling_rate=16_000, return_tensors="pt", **options).input_features


def peer_segments(peer, features, decode):
    found = peer.generate(features, return_timestamps=True, return_segments=True)["segments"][0]
    return [(round(float(each["start"]), 2), round(float(each["end"]), 2), decode(each["tokens"])) for each in found]


@pytest.mark.parametrize("length", [1, 16_000, 16_160, 32_039, 32_240, 50_001])
def test_features_against_transformers(transformers, length):
    """The lengths end at and near a window's edge, and the loudest moment comes last."""
    rng = np.random.default_rng(0)
    samples = (rng.normal(size=length) * np.geomspace(1e-5, 1, length) + sound(length / 16_000) / 100).astype("f4")
    expected = features_of(transformers.WhisperFeatureExtractor(16, chunk_length=1), samples)[0].numpy().T
    pieces = np.split(samples, [0, 7, 150, 230, 9000, max(9000, length - 50)])
    spectrogram = Spectrogram(LogMel(16, 100, ow.device("cpu")), lambda: iter(pieces))
    assert spectrogram.samples == length
    for start in range(0, len(expected), 66):
        window = np.pad(expected[start : start + 100], ((0, max(0, start + 100 - len(expected))), (0, 0)))
        assert np.abs(spectrogram.window(start) - window).max() < 1e-4


@pytest.mark.parametrize("generation", [{}, ENGLISH_ALONE])
def test_a_small_random_model_against_transformers(transformers, tmp_path, generation):
    model = ow.models.load(write_whisper(tmp_path, **generation), "cpu")
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path)
    features = features_of(transformers.WhisperFeatureExtractor(16, chunk_length=1), samples := sound(4))

    def decode(tokens):
        return "".join(chr(ord("!") + token) for token in tokens.tolist() if token < END_ID)

    found, expected = list(model.segments(samples)), [each for each in peer_segments(peer, features, decode) if each[2]]
    assert len(found) > 4 and [each.text for each in found] == [text for *_, text in expected]
    assert [each.end for each in found] == [min(end, 4) for _, end, _ in expected]
    if not generation:
        assert found[0].language == ("en", "de")[peer.detect_language(features, num_segment_frames=100) - END_ID - 2]


@pytest.mark.skipif(not READINGS and os.environ.get("CI") != "true", reason="needs Debian's pocketsphinx-testdata")
@pytest.mark.parametrize("order", [[0], pytest.param([0, 1, 2, 3, 4, 3, 1, 0, 2, 4, 0], marks=pytest.mark.slow)])
def test_whisper_tiny_against_transformers(transformers, tmp_path, order):
    samples = np.concatenate([soundfile.read(READINGS[number], dtype="float32")[0] for number in order])
    soundfile.write(path := tmp_path / "reading.flac", samples, 16_000)
    model, peer = ow.models.load(TINY, "cpu"), transformers.WhisperForConditionalGeneration.from_pretrained(TINY)
    processor = transformers.WhisperProcessor.from_pretrained(TINY)
    features, found = features_of(processor.feature_extractor, samples), list(model.segments(path, timed=False))
    assert found[0].language == "en" and "John Dashwood" in found[0].text
    if len(order) == 1:
        assert found[0].text == processor.decode(peer.generate(features, language="en")[0], skip_special_tokens=True)
    else:
        expected = peer_segments(peer, features, lambda tokens: processor.decode(tokens, skip_special_tokens=True))
        assert [each[:3] for each in found] == expected


@pytest.mark.slow
def test_every_device_agrees_with_the_cpu(folder, model, device):
    expected = list(model.segments(sound(1.5), "de"))
    assert len(expected) > 1 and list(ow.models.load(folder, device).segments(sound(1.5), "de")) == expected


def test_the_gpu_forms_agree_with_the_cpu(folder, model):
    test_every_device_agrees_with_the_cpu(folder, model, quickest_to_build())


@pytest.mark.slow
def test_float16_on_every_device(folder, model, device):
    expected = list(model.segments(sound(1), timed=False))
    assert (
        expected and list(ow.models.load(folder, device, dtype=np.float16).segments(sound(1), timed=False)) == expected
    )


def test_float16(folder, model):
    test_float16_on_every_device(folder, model, "cpu")


def test_the_text_depends_on_the_sound_and_the_language(model):
    texts = [model.transcribe(samples, code) for samples in (sound(2), sound(3)[16_000:]) for code in ("en", "DE")]
    assert len(set(texts)) == 4 and model.languages == ("de", "en")
    assert model.transcribe(np.zeros(0)) == ""
    with pytest.raises(ow.Error, match="'xx', and must be one of de, en"):
        model.segments(sound(1), "xx")


def test_recordings_at_once(model):
    recordings = [sound(3)[1000 * number :] for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.transcribe, recordings)) == list(map(model.transcribe, recordings))


def test_memory_does_not_grow_with_length(model, tmp_path):
    peaks = []
    for seconds in (20, 200):
        soundfile.write(tmp_path / "a.wav", sound(seconds, 8000), 8000)
        model.transcribe(sound(2))
        tracemalloc.start()
        last = max(each.end for each in model.segments(tmp_path / "a.wav"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert seconds - 2 < last <= seconds
    assert peaks[1] < 1.25 * peaks[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"no_timestamps_token_id": UNTIMED + PLACES + 2}, "no_timestamps_token_id"),
        ({"suppress_tokens": "1"}, "a list of token ids"),
        ({"lang_to_id": {"<|en|>": -1}}, r"<\|en\|> is -1"),
    ],
)
def test_bad_settings(tmp_path, changes, cause):
    with pytest.raises(ow.Error, match=cause):
        ow.models.load(write_whisper(tmp_path, **changes), "cpu")


def test_the_command(folder, model, tmp_path, capsys):
    soundfile.write(path := tmp_path / "mémo 1.wav", sound(2.5), 16_000)

    def output(*words):
        assert main(["transcribe", str(path), "--model", str(folder), "--device", "cpu", *words]) == 0
        return capsys.readouterr().out

    segments, result = list(model.segments(path)), json.loads(output("--json"))
    assert output() == result["text"] + "\n" == model.transcribe(path) + "\n"
    assert result["version"] == 1 and result["language"] == segments[0].language
    assert [tuple(each.values()) for each in result["segments"]] == [each[:3] for each in segments]
    assert output("--format", "srt").split("\n")[2::4] == [each.text for each in segments]
    assert main(["transcribe", __file__, "--model", str(folder), "--device", "cpu"]) == 2
    assert "none of WAV" in capsys.readouterr().err


def test_subtitles():
    said = [(0.02, 1, " One\n\ntwo"), (1, 2, " "), (3599.98, 36061.5, " three")]
    text = "".join(transcribe._srt(ow.models.Segment(*each, "en") for each in said))
    assert text == "1\n00:00:00,020 --> 00:00:01,000\nOne two\n\n2\n00:59:59,980 --> 10:01:01,500\nthree\n\n"
