"""The keys and tensors of a language model's files: each is followed, harmless or refused."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from test_checkpoint import folder, gguf_file, weights
from tiny import END, LLAMA3, YARN, finished, random_weight, write_model

import opwright as ow
from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.formats.safetensors import INDEX, SINGLE
from opwright.models.llm import keys
from opwright.models.llm.architecture import registered
from opwright.models.llm.checkpoint import open_checkpoint
from opwright.models.llm.reading import from_config

TOKENS = [7 * place % 250 for place in range(60)]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def keys_read_by(module):
    """The attributes of a config that a module's source reads, but for the config's own methods."""
    pattern = r"""\b(?:self\.)?config(?:\.(?!\w+\()|, ["'])([a-z]\w*)"""
    code = re.sub(r'(?s)""".*?"""|#[^\n]*', "", inspect.getsource(module))
    return set(re.findall(pattern, code))


@pytest.mark.parametrize("family", [name for each in registered() for name in each.model_types])
def test_the_table_knows_every_config_key_of_transformers(transformers, family):
    without_default = {"num_experts_per_tok": 2} if family == "deepseek_v2" else {}
    config = transformers.AutoConfig.for_model(family, **without_default)
    modeling = inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    read = {*config.to_dict(), *(field.name for field in dataclasses.fields(config))}
    for module in (modeling, transformers.masking_utils, transformers.cache_utils, transformers.modeling_rope_utils):
        read |= keys_read_by(module)
    assert {"is_causal", "hidden_size", "rope_parameters"} <= read
    architecture, settings = from_config(Fields(config.to_dict(), Path("config.json")))
    known = (keys.CONFIG_KEYS, architecture.keys, settings.fields.asked)
    assert [key for key in read if not any(key in table for table in known)] == []


def test_the_tables_know_every_rope_and_generation_key_of_transformers(transformers):
    rope = transformers.modeling_rope_utils
    read = set(re.findall(r"""rope_parameters\w*(?:\[|\.get\()["'](\w+)""", inspect.getsource(rope)))
    assert "beta_fast" in read
    assert [key for key in {*read, *rope.RopeParameters.__annotations__} if key not in keys.ROPE_KEYS] == []
    assert [key for key in transformers.GenerationConfig().to_dict() if key not in keys.GENERATION_KEYS] == []


def edited(path, edit):
    """Give `edit` the folder's tensors, and save them as it leaves them."""
    tensors = load_file(path / SINGLE)
    edit(tensors)
    save_file(tensors, path / SINGLE)
    return path


def another_head(tensors):
    tensors[HEAD] = random_weight(np.random.default_rng(1), tensors[EMBEDDING].shape)


def assert_logits_agree(transformers, path):
    import torch

    peer = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    with torch.no_grad():
        expected = peer(torch.tensor([TOKENS]), return_dict=True, use_cache=False).logits[0].numpy()
    assert abs(ow.models.load(path, "cpu").logits(TOKENS) - expected).max() < 1e-4 * abs(expected).max()
    return expected


@pytest.mark.parametrize(
    ("edit", "tied"),
    [
        (another_head, False),
        (lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].copy()}), True),
        (lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}), True),
    ],
    ids=["two that differ", "two that are equal", "the head alone"],
)
def test_a_tied_pair_is_read_as_transformers_reads_it(transformers, tmp_path, edit, tied):
    expected = assert_logits_agree(transformers, edited(write_model(tmp_path, tie_word_embeddings=True), edit))
    ow.models.convert(tmp_path, tmp_path / "m.gguf", "float32", "cpu")
    assert [open_checkpoint(each).architecture.tied for each in (tmp_path, tmp_path / "m.gguf")] == [tied] * 2
    assert (ow.models.load(tmp_path / "m.gguf", "cpu").logits(TOKENS) - expected).std() < 5e-3 * expected.std()


def test_a_head_that_differs_only_in_its_last_value_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("opwright.models.formats.stored._COMPARED_BYTES", 100)
    tensors = dict(weights().values())
    tensors[HEAD] = tensors[EMBEDDING].copy()
    tensors[HEAD][-1, -1] += 1
    assert "output" in open_checkpoint(folder(tmp_path, tensors, tie_word_embeddings=True)).weights


HARMLESS = {"attention_dropout": 0.5, "initializer_range": 0.5, "pad_token_id": 7, "bos_token_id": 14}
HARMLESS |= {"pretraining_tp": 2, "chunk_size_feed_forward": 4, "use_cache": False, "torch_dtype": "bfloat16"}
HARMLESS |= {"_attn_implementation": "eager", "output_hidden_states": True, "num_labels": 5, "no_rope_layers": [0, 1]}
HARMLESS |= {"architectures": ["Other"], "auto_map": {"AutoModelForCausalLM": "own.Model"}, "num_local_experts": 1}
HARMLESS |= {"rope_parameters": YARN | {"attn_factor": 0.878, "extrapolation_factor": 0.5, "mrope_section": [2, 3, 3]}}
MIXED_LAYERS = {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}
SETTINGS = {
    "harmless keys": HARMLESS,
    "mistral with layer_types": {"model_type": "mistral", "head_dim": 16, **MIXED_LAYERS},
    "qwen2 with layer_types": {"model_type": "qwen2", "use_sliding_window": True, **MIXED_LAYERS},
    "llama has no window": {"sliding_window": 9},
    "plain RoPE covers whole heads": {"partial_rotary_factor": 0.5},
    "an empty rope_scaling": {"rope_scaling": {}, "rope_parameters": LLAMA3},
    "the original context outside the section": {"rope_parameters": YARN, "original_max_position_embeddings": 40},
    "Llama 3's scaling with no original context": {
        "rope_parameters": {key: value for key, value in LLAMA3.items() if not key.startswith("original")}
    },
    "YaRN with zeros and a null": {"rope_parameters": YARN | {"beta_fast": 0, "beta_slow": 0, "truncate": None}},
    "a bias that is declared and not stored": {"mlp_bias": True},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_are_read_as_transformers_reads_them(transformers, tmp_path, name):
    assert_logits_agree(transformers, write_model(tmp_path, **SETTINGS[name]))


def refused_keys(table):
    return [key for key, verdict in table.verdicts.items() if verdict.kind == "refused"]


def with_metadata(path, metadata):
    file = read_gguf(path)
    tensors = [TensorData(name, each.dtype, each.shape, each.read()) for name, each in file.tensors.items()]
    write_gguf(path, file.metadata | metadata, tensors)
    return path


def with_generation(path, **settings):
    (path / "generation_config.json").write_text(json.dumps(settings))
    return path


@pytest.mark.parametrize(
    ("table", "write"),
    [
        (keys.CONFIG_KEYS, lambda path, key: folder(path, **{key: {"a": 3}})),
        (keys.ROPE_KEYS, lambda path, key: folder(path, rope_parameters={key: {"rope_theta": 3}})),
        (keys.GGUF_FILE_KEYS, lambda path, key: with_metadata(gguf_file(path), {key: 3})),
        (keys.GGUF_MODEL_KEYS, lambda path, key: gguf_file(path, "qwen3", {key: 3})),
    ],
    ids=["config", "RoPE", "GGUF file", "GGUF model"],
)
def test_every_refused_key_is_refused_by_name(tmp_path, table, write):
    assert refused_keys(table)
    for key in refused_keys(table):
        with pytest.raises(ModelError, match=f"{key}.* is .*does not support|quant_method is missing"):
            open_checkpoint(write(tmp_path, key))


@pytest.mark.parametrize("write", [lambda path, **rule: with_generation(write_model(path), **rule), write_model])
def test_every_refused_rule_stops_a_generation_by_name(tmp_path, write):
    for key in refused_keys(keys.GENERATION_KEYS):
        model = ow.models.load(write(tmp_path, **{key: 300}), "cpu")
        for start in (model.generate, model.chat().send):
            with pytest.raises(ModelError, match=f"{key} is .*does not support.*remove the key"):
                start("Hello")


def test_a_suppressed_token_is_never_generated(tmp_path):
    (first,) = finished(ow.models.load(write_model(tmp_path), "cpu").generate("Hello", 1))
    with_generation(tmp_path, suppress_tokens=[first, 9999])
    ow.models.convert(tmp_path, tmp_path / "m.gguf", "float32", "cpu")
    for path in (tmp_path, tmp_path / "m.gguf"):
        assert first not in finished(ow.models.load(path, "cpu").generate("Hello", 1))


def test_a_refused_rule_does_not_stop_logits_or_convert(tmp_path):
    expected = ow.models.load(write_model(tmp_path), "cpu").logits(TOKENS)
    with_generation(tmp_path, begin_suppress_tokens=[7])
    assert np.array_equal(ow.models.load(tmp_path, "cpu").logits(TOKENS), expected)
    with pytest.warns(UserWarning, match="leaves out a rule: .*suppress_tokens is"):
        ow.models.convert(tmp_path, tmp_path / "m.gguf", "float32", "cpu")
    assert open_checkpoint(tmp_path / "m.gguf").weights.keys() == open_checkpoint(tmp_path).weights.keys()


def test_the_files_stop_strings_end_an_answer(tmp_path):
    only_x = {"logit_bias": {ow.models.load(write_model(tmp_path), "cpu").tokenize("x")[0]: 100}}
    for stops in ("xx", ["y", "xx"]):
        model = ow.models.load(with_generation(tmp_path, stop_strings=stops), "cpu")
        for start in (model.generate, model.chat().send):
            answer = start("Hello", 4, stop="z", **only_x)
            assert ("".join(answer), len(answer.tokens), answer.finish_reason) == ("", 2, "stop")
    assert "".join(model.generate("Hello", 4, ignore_eos=True, **only_x)) == "xxxx"
    assert "".join(model.generate("Hello", regex="xxx")) == "xxx"
    with pytest.warns(UserWarning, match="leaves out a rule: .*stop_strings"):
        ow.models.convert(tmp_path, tmp_path / "m.gguf", "float32", "cpu")
    with pytest.raises(ModelError, match="stop_strings is 300, and must be a list of strings"):
        ow.models.load(with_generation(tmp_path, stop_strings=300), "cpu").generate("Hello")


@pytest.mark.parametrize("stops", [END, [END], []])
def test_rules_that_change_nothing_are_not_refused(tmp_path, stops):
    expected = finished(ow.models.load(write_model(tmp_path), "cpu").generate("Hello", 4))
    with_generation(tmp_path, stop_strings=stops, min_length=5, sequence_bias=[], bad_words_ids=[], suppress_tokens=[])
    assert finished(ow.models.load(tmp_path, "cpu").generate("Hello", 4)) == expected


def test_ordinary_files_are_not_refused(tmp_path):
    """The settings that transformers 4 saved in full, and the sampling that Qwen's and Llama's files suggest."""
    defaults = {"is_encoder_decoder": False, "min_length": 0, "num_beams": 1, "bad_words_ids": None, "max_length": 20}
    defaults |= {"forced_eos_token_id": None, "suppress_tokens": None, "pruned_heads": {}, "rope_scaling": None}
    plain = vars(open_checkpoint(folder(tmp_path)).architecture)
    assert vars(open_checkpoint(folder(tmp_path, **defaults)).architecture) == plain
    open_checkpoint(tmp_path).check_generation(1)
    with_generation(tmp_path, do_sample=True, temperature=0.6, top_k=20, repetition_penalty=1.05, max_new_tokens=2048)
    assert vars(open_checkpoint(tmp_path).architecture) == plain
    open_checkpoint(tmp_path).check_generation(1)
    plain = vars(open_checkpoint(gguf_file(tmp_path)).architecture)
    path = gguf_file(tmp_path, changes={"expert_count": 0, "attention.causal": True, "attention.head_count": [4, 4]})
    assert (
        vars(open_checkpoint(with_metadata(path, {"general.type": "model", "general.sampling.temp": 0.6})).architecture)
        == plain
    )


def test_llama_cpps_other_yarn_keys_are_ignored(tmp_path):
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    plain = vars(open_checkpoint(gguf_file(tmp_path, "qwen3", yarn)).architecture)
    assert plain["rope"].scaling.gain == pytest.approx(1 + 0.1 * np.log(4))
    for key, value in {"attn_factor": 0.878, "beta_fast": 2.0, "beta_slow": 0.1, "truncate": False}.items():
        path = gguf_file(tmp_path, "qwen3", yarn | {f"rope.scaling.yarn_{key}": value})
        assert vars(open_checkpoint(path).architecture) == plain


@pytest.mark.parametrize(
    ("architecture", "name", "size"),
    [
        ("llama", "model.layers.0.self_attn.q_proj.bias", 64),
        ("mistral", "model.layers.1.mlp.up_proj.bias", 48),
        ("qwen2", "model.layers.0.self_attn.o_proj.bias", 32),
        ("qwen2", "model.layers.0.self_attn.q_norm.weight", 16),
        ("qwen3", "lm_head.bias", 10),
        ("llama", "model.norm.bias", 32),
        ("llama", "model.layers.0.mlp.up_proj.weight_scale", 1),
        ("llama", "rope_freqs.weight", 8),
    ],
)
def test_a_safetensors_tensor_that_would_be_dropped_is_refused(tmp_path, architecture, name, size):
    tensors = dict(weights(architecture).values()) | {name: np.ones(size, np.float32)}
    with pytest.raises(ModelError, match=f"tensor '{name}'"):
        open_checkpoint(folder(tmp_path, tensors, model_type=architecture))


@pytest.mark.parametrize(
    "name", ["lm_head.weight", "blk.0.attn_q.scale", "rope_factors_long.weight", "blk.0.attn_qkv.weight"]
)
def test_a_gguf_tensor_that_would_be_dropped_is_refused(tmp_path, name):
    with pytest.raises(ModelError, match=f"tensor '{name}' has no place"):
        open_checkpoint(gguf_file(tmp_path, extra={name: np.ones(8, np.float32)}))


def test_tensors_that_change_nothing_are_dropped(tmp_path):
    extra = {"model.layers.0.self_attn.o_proj.bias": np.zeros(32, np.float32)}
    extra["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    assert open_checkpoint(folder(tmp_path, dict(weights().values()) | extra)).weights.keys() == weights().keys()


def test_a_tensor_that_the_index_leaves_out_still_counts(tmp_path):
    tensors = dict(weights().values())
    (folder(tmp_path, tie_word_embeddings=True) / SINGLE).rename(tmp_path / "a.safetensors")
    places = {name: "a.safetensors" for name in tensors if name != HEAD}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    np.testing.assert_array_equal(open_checkpoint(tmp_path).weights["output"].read(), tensors[HEAD])
    save_file({HEAD: tensors[HEAD] + 1}, tmp_path / "b.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places | {HEAD: "b.safetensors"}}))
    with pytest.raises(ModelError, match=r"'lm_head.weight' is also in a.safetensors"):
        open_checkpoint(tmp_path)


def test_an_adapter_beside_the_weights_gets_a_warning(tmp_path):
    (folder(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="adapter is not applied"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("kind", [None, ow.models.LanguageModel, ow.models.SpeechModel])
def test_an_unknown_architecture_lists_all_that_load(tmp_path, kind):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    calls = [lambda: ow.models.load(tmp_path, "cpu", kind=kind)]
    if kind is None:
        calls.append(lambda: ow.models.load(gguf_file(tmp_path, "mamba"), "cpu"))
        calls.append(lambda: ow.models.convert(folder(tmp_path, model_type="mamba"), tmp_path / "out.gguf"))
    for call in calls:
        with pytest.raises(ModelError, match="'mamba' is not supported") as caught:
            call()
        words = set(re.findall(r"\w+", str(caught.value)))
        assert words >= {"llama", "mistral", "qwen2", "qwen3", "dinov2", "dinov2_with_registers", "whisper"}
