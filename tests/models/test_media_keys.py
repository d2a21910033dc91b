"""Each key and tensor in a Whisper or DINOv2 model's files is followed, harmless or refused."""

import dataclasses
import inspect
import json
import re
from importlib import import_module

import numpy as np
import pytest
from PIL import Image
from tiny_media import (
    END_ID,
    START,
    TASKS,
    UNTIMED,
    WHISPER,
    WIDTH,
    difference,
    edit_json,
    edit_weights,
    photo,
    pixels,
    sound,
    write_dinov2,
    write_whisper,
)

import opwright as ow
from opwright.models.dinov2 import keys as dinov2_keys
from opwright.models.whisper import keys as whisper_keys
from opwright.models.whisper.languages import CODES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CONFIG, GENERATION, PREPROCESSOR = (f"{name}config.json" for name in ("", "generation_", "preprocessor_"))
GERMAN = START + 2
EMBEDDING = "model.decoder.embed_tokens.weight"
HEAD = "proj_out.weight"


def attributes_read(owner, module):
    """The names that a model's source reads from an object, as attributes or through getattr."""
    source = inspect.getsource(import_module(f"transformers.models.{module}"))
    code = re.sub(r'(?s)""".*?"""', "", source)
    return set(re.findall(rf'\b{owner}(?:\.|,\s*")(\w+)', code)) - {"json"}


def config_keys(config):
    return {*config().to_dict(), *config.attribute_map, *(field.name for field in dataclasses.fields(config))}


def test_the_tables_know_every_key_of_transformers():
    whisper = config_keys(transformers.WhisperConfig) | attributes_read("config", "whisper.modeling_whisper")
    generation = {*transformers.GenerationConfig().to_dict()}
    generation |= attributes_read("generation_config", "whisper.generation_whisper")
    extractor = transformers.WhisperFeatureExtractor
    extraction = {*inspect.signature(extractor).parameters, *vars(extractor())} - {"kwargs"}
    dinov2 = config_keys(transformers.Dinov2Config) | config_keys(transformers.Dinov2WithRegistersConfig)
    for name in ("dinov2", "dinov2_with_registers"):
        dinov2 |= attributes_read("config", f"{name}.modeling_{name}")
    for table, keys, example in [
        (whisper_keys.CONFIG_KEYS, whisper, "d_model"),
        (whisper_keys.GENERATION_KEYS, generation, "lang_to_id"),
        (whisper_keys.PREPROCESSOR_KEYS, extraction, "dither"),
        (dinov2_keys.CONFIG_KEYS, dinov2, "num_register_tokens"),
        (dinov2_keys.PREPROCESSOR_KEYS, transformers.processing_utils.ImagesKwargs.__annotations__, "image_mean"),
    ]:
        assert example in keys
        assert [key for key in keys if key not in table] == []
    assert import_module("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE == CODES


def features():
    extractor = transformers.WhisperFeatureExtractor(16, chunk_length=1)
    return extractor(sound(1), sampling_rate=16_000, return_tensors="pt").input_features


def text_of(folder, language=None):
    """Ours, which must be that of transformers."""
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    tokens = peer.generate(features(), language=language)[0].tolist()
    found = ow.models.load(folder, "cpu").transcribe(sound(1), language)
    assert found == "".join(chr(ord("!") + token) for token in tokens if token < END_ID)
    return found


def write_untimed(folder, **generation):
    """Left to itself a random model writes timestamps when told not to, and transformers then decodes once more."""
    suppressed = [*range(94, END_ID), *range(START, WHISPER["vocab_size"])]
    return write_whisper(folder, **{"suppress_tokens": suppressed} | generation)


@pytest.fixture(scope="module")
def usual_text(tmp_path_factory):
    return text_of(write_untimed(tmp_path_factory.mktemp("whisper")))


@pytest.mark.parametrize(
    "generation",
    [
        {"language": "de"},
        {"language": "German", "task": "translate"},
        {"language": "<|de|>", "task": "transcribe", "is_multilingual": False},
        {"task": "translate"},
        {"forced_decoder_ids": [[1, GERMAN], [2, TASKS["translate"]], [3, UNTIMED]]},
        {"forced_decoder_ids": [[1, None], [2, TASKS["translate"]]]},
        {"forced_decoder_ids": [[1, TASKS["transcribe"]], [2, UNTIMED]]},
        {"forced_decoder_ids": [[1, UNTIMED]], "is_multilingual": False},
        {"max_length": 5},
        {"max_new_tokens": 3},
    ],
    ids=str,
)
def test_followed_generation_keys(tmp_path, usual_text, generation):
    assert text_of(write_untimed(tmp_path, **generation)) != usual_text


def test_the_callers_language_comes_first(tmp_path, usual_text):
    assert text_of(write_untimed(tmp_path, language="de"), "en") == usual_text
    assert next(ow.models.load(tmp_path, "cpu").segments(sound(1))).language == "de"
    forced = [[1, GERMAN], [2, TASKS["translate"]]]
    assert text_of(write_untimed(tmp_path, forced_decoder_ids=forced), "English") == usual_text


@pytest.mark.parametrize(
    "config", [{"forced_decoder_ids": [[1, GERMAN], [2, TASKS["translate"]]]}, {"num_attention_heads": 4}]
)
def test_followed_config_keys(tmp_path, usual_text, config):
    write_untimed(tmp_path, **({"forced_decoder_ids": None} if "forced_decoder_ids" in config else {}))
    edit_json(tmp_path / CONFIG, **config)
    assert text_of(tmp_path) != usual_text


def test_return_timestamps(tmp_path):
    model = ow.models.load(write_whisper(tmp_path), "cpu")
    timed = list(model.segments(sound(1)))
    assert list(model.segments(sound(1), timed=False)) != timed
    edit_json(tmp_path / GENERATION, return_timestamps=True)
    assert list(ow.models.load(tmp_path, "cpu").segments(sound(1), timed=False)) == timed


def test_the_thresholds_of_silence(tmp_path, usual_text):
    """Each is set just to either side of what transformers computes."""
    peer = transformers.WhisperForConditionalGeneration.from_pretrained(write_untimed(tmp_path)).requires_grad_(False)
    no_speech = peer(features(), decoder_input_ids=torch.tensor([[START]])).logits.softmax(-1)[0, 0, UNTIMED - 1].item()
    scores = peer.generate(features(), return_dict_in_generate=True, output_scores=True).scores
    logprob = torch.cat(scores).log_softmax(-1).amax(-1).mean().item()
    for a, b, text in ((0.999, 0.001, ""), (1.001, 0.001, usual_text), (0.999, -0.001, usual_text)):
        edit_json(tmp_path / GENERATION, no_speech_threshold=no_speech * a, logprob_threshold=logprob + b)
        assert ow.models.load(tmp_path, "cpu").transcribe(sound(1)) == text


def test_harmless_whisper_keys(tmp_path, usual_text):
    sampling = {"do_sample": True, "temperature": 5.0, "top_k": 3, "top_p": 0.5, "compression_ratio_threshold": 0.1}
    neutral = {"num_beams": 1, "repetition_penalty": 1.0, "condition_on_prev_tokens": False, "use_scan": False}
    write_untimed(tmp_path, **sampling, **neutral, length_penalty=3.0, renormalize_logits=True, use_cache=False)
    edit_json(tmp_path / CONFIG, scale_embedding=True, dropout=0.5, apply_spec_augment=True, max_length=3)
    edit_json(tmp_path / CONFIG, suppress_tokens=list(range(90)), eos_token_id=3, decoder_start_token_id=4)
    transformers.WhisperFeatureExtractor(16, chunk_length=1).save_pretrained(tmp_path)
    assert text_of(tmp_path) == usual_text


@pytest.mark.parametrize(
    ("edit", "tied", "same"),
    [
        (lambda weights: weights.update({HEAD: np.roll(weights[EMBEDDING], 1, 0)}), True, False),
        (lambda weights: weights.update({HEAD: np.roll(weights[EMBEDDING], 1, 0)}), False, False),
        (lambda weights: weights.update({HEAD: weights[EMBEDDING].copy()}), True, True),
        (lambda weights: weights.update({HEAD: weights.pop(EMBEDDING)}), True, True),
    ],
    ids=["both differ", "untied", "both alike", "the head alone"],
)
def test_whichever_head_is_stored(tmp_path, usual_text, edit, tied, same):
    edit_weights(write_untimed(tmp_path), edit)
    edit_json(tmp_path / CONFIG, tie_word_embeddings=tied)
    assert (text_of(tmp_path) == usual_text) == same


@pytest.mark.parametrize(
    ("write", "file", "table"),
    [
        (write_whisper, CONFIG, whisper_keys.CONFIG_KEYS),
        (write_whisper, GENERATION, whisper_keys.GENERATION_KEYS),
        (write_whisper, PREPROCESSOR, whisper_keys.PREPROCESSOR_KEYS),
        (write_dinov2, CONFIG, dinov2_keys.CONFIG_KEYS),
    ],
)
def test_refused_keys_are_named(tmp_path, write, file, table):
    path = write(tmp_path) / file
    usual = json.loads(path.read_text()) if path.exists() else {}
    for key in (key for key, verdict in table.verdicts.items() if verdict.kind == "refused"):
        path.write_text(json.dumps(usual | {key: 7}))
        with pytest.raises(ow.Error, match=f"{file}: {key} is 7, and must be"):
            ow.models.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("write", "file", "changes", "cause"),
    [
        (write_whisper, GENERATION, {"language": "french"}, "language is 'french', and must be one of de, en"),
        (write_whisper, GENERATION, {"task": "summarise"}, "task is 'summarise'"),
        (write_whisper, GENERATION, {"forced_decoder_ids": [[2, 5]]}, "forced_decoder_ids is"),
        (write_whisper, GENERATION, {"forced_decoder_ids": 5}, "forced_decoder_ids is"),
        (write_whisper, GENERATION, {"logprob_threshold": "low"}, "logprob_threshold is 'low'"),
        (write_whisper, CONFIG, {"tie_word_embeddings": False}, "lacks tensor 'proj_out.weight'"),
        (write_whisper, "processor_config.json", {"feature_extractor": {"hop_length": 80}}, "hop_length is 80"),
        (write_dinov2, CONFIG, {"qkv_bias": False}, "bias' has no place"),
        (write_dinov2, PREPROCESSOR, {"image_mean": [0, 1], "image_std": 1}, "image_mean is"),
        (write_dinov2, PREPROCESSOR, {"image_mean": 0, "image_std": 0}, "image_std is 0"),
    ],
)
def test_bad_values(tmp_path, write, file, changes, cause):
    edit_json(write(tmp_path) / file, **changes)
    with pytest.raises(ow.Error, match=cause):
        ow.models.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("write", "name"),
    [(write_whisper, "proj_out.bias"), (write_whisper, "encoder.conv1.bias"), (write_dinov2, "pooler.dense.bias")],
)
def test_no_tensor_is_dropped(tmp_path, write, name):
    edit_weights(write(tmp_path), lambda weights: weights.update({name: np.ones(WIDTH, "f4")}))
    with pytest.raises(ow.Error, match=f"'{name}'"):
        ow.models.load(tmp_path, "cpu")


def test_a_dinov2_classifier_that_transformers_saved(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70}
    harmless = {"apply_layernorm": False, "out_indices": [1], "drop_path_rate": 0.5, "layerscale_value": 0.3}
    config = transformers.Dinov2Config(**sizes, **harmless, qkv_bias=False, use_mask_token=False, use_swiglu_ffn=True)
    transformers.Dinov2ForImageClassification(config).save_pretrained(tmp_path)
    x = pixels(1, 3, 42, 56)
    expected = transformers.AutoModel.from_pretrained(tmp_path)(torch.from_numpy(x)).last_hidden_state
    assert difference(ow.models.load(tmp_path, "cpu")(x), expected.detach()) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"image_mean": [0.53, 0.2, 0.1], "image_std": 0.25, "resample": 2},
        {"do_normalize": False, "rescale_factor": 0.01, "resample": 0},
        {"do_rescale": False, "image_mean": 120.0, "image_std": [50.0, 60.0, 70.0]},
    ],
    ids=str,
)
def test_followed_preprocessor_keys(tmp_path, settings):
    processor = transformers.BitImageProcessorPil(size={"height": 42, "width": 56}, do_center_crop=False, **settings)
    processor.save_pretrained(write_dinov2(tmp_path))
    (image := Image.fromarray(photo())).save(tmp_path / "a.png")
    model = ow.models.load(tmp_path, "cpu")
    expected = model(processor(image, return_tensors="np").pixel_values)[0]
    assert difference(model.embed(tmp_path / "a.png", 56).tokens, expected) < 1e-5
    # The section of a processor's file comes first.
    edit_json(tmp_path / "processor_config.json", image_processor=json.loads((tmp_path / PREPROCESSOR).read_text()))
    (tmp_path / PREPROCESSOR).write_text("{}")
    assert difference(ow.models.load(tmp_path, "cpu").embed(tmp_path / "a.png", 56).tokens, expected) < 1e-5
