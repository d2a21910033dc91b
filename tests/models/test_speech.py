import gc
import json
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import numpy as np
import pytest
import soundfile
from tiny_media import END_ID, PLACES, UNTIMED, WIDTH, quickest_to_build, reading, sound, write_whisper

import opwright as ow
from opwright.cli import main, transcribe
from opwright.models.whisper.activity import active_frames
from opwright.models.whisper.decoding import Decoder
from opwright.models.whisper.mel import LogMel, Spectrogram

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


@pytest.mark.parametrize("order", [[0], pytest.param([0, 1, 2, 3, 4, 3, 1, 0, 2, 4, 0], marks=pytest.mark.slow)])
def test_whisper_tiny_against_transformers(transformers, tiny, tmp_path, order):
    samples = np.concatenate([reading(number) for number in order])
    soundfile.write(path := tmp_path / "reading.flac", samples, 16_000)
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(TINY)
    processor = transformers.WhisperProcessor.from_pretrained(TINY)
    features, found = features_of(processor.feature_extractor, samples), list(tiny.segments(path, timed=False))
    assert found[0].language == "en" and "John Dashwood" in found[0].text
    if len(order) == 1:
        assert found[0].text == processor.decode(peer.generate(features, language="en")[0], skip_special_tokens=True)
    else:
        expected = peer_segments(peer, features, lambda tokens: processor.decode(tokens, skip_special_tokens=True))
        assert [each[:3] for each in found] == expected


@pytest.fixture(scope="module")
def tiny():
    return ow.models.load(TINY, "cpu")


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * 16_000))


def hum(seconds):
    turns = np.arange(seconds * 16_000) * 2 * np.pi * 50 / 16_000
    return sum(np.sin(harmonic * turns) / harmonic for harmonic in range(1, 40)) / 50


@pytest.mark.parametrize("language", [None, "de"])
def test_no_words_from_nothing(tiny, language):
    fading = hiss(8, 0.01) * np.linspace(0, 1, 8 * 16_000)
    gated = np.pad(hiss(3, 0.003), 32_000)
    for samples in (np.zeros(80_000), np.full(80_000, 0.1), hiss(0.5, 0.01), hiss(70, 1e-3), hum(10), fading, gated):
        assert tiny.transcribe(samples, language) == "" and not list(tiny.segments(samples, language))


def test_no_words_from_beeps(tiny):
    """They stand out as syllables do, so it is the model that must tell."""
    seconds = np.arange(8 * 16_000) / 16_000
    beeps = 0.2 * np.sin(2 * np.pi * 880 * seconds) * (seconds % 1 < 0.2)
    assert active_frames(Spectrogram(tiny._front_end, lambda: iter([beeps.astype("f4")])).window(0)[:800]).any()
    assert tiny.transcribe(beeps, "en") == ""


def test_speech_among_silence(tiny):
    """The language is that of the speech, and not of the first window."""
    samples = np.concatenate([np.zeros(40 * 16_000), reading(1), hiss(62, 1e-3), reading(1), np.zeros(40 * 16_000)])
    first, second = tiny.segments(samples)
    for each in (first, second):
        assert each.text.startswith(" He was not an") and each.text.endswith("young man.") and each.language == "en"
    assert first.start <= 40.3 < first.end < second.start <= 105.3 < second.end


def test_speech_that_begins_as_a_silent_window_ends(tiny):
    samples = np.concatenate([np.zeros(int(29.5 * 16_000)), reading(1)])
    assert tiny.transcribe(samples) == tiny.transcribe(reading(1))


def test_quiet_speech_is_heard(tiny):
    assert tiny.transcribe(reading(1) / 1000).startswith("He was not an")


def test_a_word_on_its_own_is_heard(tiny):
    """The model is unsure of it, and thinks that the window has no speech."""
    ten = reading(0, "cards")[:5500]
    assert next(tiny.segments(ten)).text.startswith((" Ten", " 10"))


def test_speech_whose_channels_cancel(tiny, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.outer(reading(1), [1, -1]), 16_000)
    assert tiny.transcribe(tmp_path / "a.wav") == "He was not an ill-disposed young man."


def test_a_phrase_after_the_last_sound_is_dropped(tiny, monkeypatch):
    at_0, at_3, at_8, at_10 = (tiny._settings.zero_time + 50 * seconds for seconds in (0, 3, 8, 10))
    monkeypatch.setattr(tiny, "_speech", lambda *_: ("en", [at_0, 32, at_3, at_3, 33, at_8, at_8, 34, at_10]))
    assert [each.text for each in tiny.segments(np.pad(reading(1), (0, 160_000)))] == ["A", "B"]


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


def test_dropped_and_interrupted_recordings_harm_nothing(model, monkeypatch):
    recordings = [sound(3), sound(4)[9000:]]
    expected = [list(model.segments(samples)) for samples in recordings]
    cycle = [model.segments(sound(5))]
    next(cycle[0])
    cycle.append(cycle)
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "decode", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt) as caught:  # its traceback keeps the decoder on loan
            model.transcribe(sound(2))
    cycle.append(caught)
    in_turns = zip_longest(*map(model.segments, recordings))
    found = [next(in_turns)]
    del cycle, caught
    gc.collect()
    ones = [ow.tensor(np.ones(size, "f4"), device="cpu") for size in 4 * [24, 2 * 24 * WIDTH, 2 * PLACES * WIDTH]]
    assert [*found, *in_turns] == list(zip_longest(*expected))
    assert all((each.numpy() == 1).all() for each in ones)


def test_a_recording_that_starts_in_the_middle_of_anothers_window(model, monkeypatch):
    outer = sound(1)
    inner = sound(2)[16_000:]
    expected = [model.transcribe(inner), model.transcribe(outer)]
    found = []

    def detect(decoder):
        monkeypatch.undo()
        found.append(model.transcribe(inner))
        return decoder.detect()

    monkeypatch.setattr(Decoder, "detect", detect)
    found.append(model.transcribe(outer))
    assert found == expected and expected[0] != expected[1]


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
