"""DeepSeek's files as they are found, beyond what test_architectures.py compares."""

import json

import numpy as np
import pytest
from architectures import DEEPSEEK, MSCALE, VARIANTS, Variant, write_variant
from safetensors.numpy import load_file, save_file
from test_against_llama_cpp import PROGRAM, difference
from test_architectures import PROMPT, assert_close, peer_logits

import opwright as ow
from opwright.errors import ModelError
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.formats.safetensors import SINGLE
from opwright.models.llm.checkpoint import open_checkpoint

TOKENS = PROMPT[:40]
UP_PROJECTIONS = ("k_b.weight", "v_b.weight")


@pytest.fixture(scope="module")
def lite(tmp_path_factory):
    """Like V2-Lite: no latent for the queries, and no groups. Gives its folder, its GGUF file and its logits."""
    folder = tmp_path_factory.mktemp("lite")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(VARIANTS, "", Variant("deepseek_v2", DEEPSEEK | {"q_lora_rank": None, "rope_parameters": MSCALE}))
        peer = write_variant(folder, "")
    ow.models.convert(folder, folder / "new.gguf", "float32", "cpu")
    return folder, folder / "new.gguf", peer_logits(peer, TOKENS)


def logits(path):
    return ow.models.load(path, "cpu", "float32").logits(TOKENS)


def old_file(lite, path, dtype="float32"):
    """As llama.cpp's converter wrote it before it split `attn_kv_b`."""
    folder, new, _ = lite
    file = read_gguf(new)
    absent = ("_mla", "q_lora_rank", "expert_gating_func", "expert_weights_norm", "nextn_predict_layers")
    metadata = {key: file.typed(key) for key in file.metadata if not key.endswith(absent)}
    for key, value in {"head_count_kv": 4, "key_length": 48, "value_length": 24}.items():
        metadata[f"deepseek2.attention.{key}"] = value
    kept = {name: each for name, each in file.tensors.items() if not name.endswith(UP_PROJECTIONS)}
    tensors = [TensorData(name, each.dtype, each.shape, each.read()) for name, each in kept.items()]
    for layer in range(2):
        joint = load_file(folder / SINGLE)[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
        data = ow.to_blocks(ow.tensor(joint, device="cpu"), dtype)
        tensors.append(TensorData(f"blk.{layer}.attn_kv_b.weight", dtype, joint.shape, data))
    write_gguf(path, metadata, tensors)
    return path


def test_an_old_file_loads_and_converts_to_a_new_one(lite, tmp_path):
    old = old_file(lite, tmp_path / "old.gguf")
    ow.models.convert(old, again := tmp_path / "again.gguf", "float32", "cpu")
    assert read_gguf(again).tensors.keys() == read_gguf(lite[1]).tensors.keys()
    for path in (old, again):
        assert_close(logits(path), lite[2])
    if PROGRAM:
        assert difference(old, again, "float32") < 2e-4


def test_quantised_up_projections(lite, tmp_path):
    """Only they are rounded. The error is a median, since rounding may give a token another expert."""
    old = old_file(lite, tmp_path / "old.gguf", "q8_0")
    ow.models.convert(lite[0], tmp_path / "rounded.gguf", "q8_0", "cpu")
    rounded, file = read_gguf(tmp_path / "rounded.gguf"), read_gguf(lite[1])
    mixed = file.tensors | {name: each for name, each in rounded.tensors.items() if name.endswith(UP_PROJECTIONS)}
    tensors = [TensorData(name, each.dtype, each.shape, each.read()) for name, each in mixed.items()]
    write_gguf(new := tmp_path / "new.gguf", {key: file.typed(key) for key in file.metadata}, tensors)
    for path, dtypes in ((new, ["q8_0", "q8_0"]), (old, ["float16", "q8_0"])):
        assert [open_checkpoint(path).weights[f"layers.0.{name}"].dtype for name in ("k_b", "v_b")] == dtypes
        assert np.median((logits(path) - lite[2]).std(-1)) < 0.05 * lite[2].std()


def test_only_the_latent_is_cached(lite):
    assert {layer.mixer.state for layer in open_checkpoint(lite[1]).architecture.layers} == {(1, (32 + 16,), None)}


def changed_folder(lite, path, **changes):
    (path / "config.json").write_text(json.dumps(json.loads((lite[0] / "config.json").read_text()) | changes))
    save_file(load_file(lite[0] / SINGLE) | {"model.layers.2.enorm.weight": np.ones(64, np.float32)}, path / SINGLE)
    return path


def test_only_declared_layers_for_multi_token_prediction_are_dropped(lite, tmp_path):
    weights = open_checkpoint(changed_folder(lite, tmp_path, num_nextn_predict_layers=1)).weights
    assert weights.keys() == open_checkpoint(lite[0]).weights.keys()
    with pytest.raises(ModelError, match=r"layers\.2\.enorm\.weight' has no place"):
        open_checkpoint(changed_folder(lite, tmp_path))


@pytest.mark.parametrize(
    "changes",
    [
        {"scoring_func": "sigmoid"},
        {"norm_topk_prob": True},
        {"topk_method": "noaux_tc"},
        {"moe_layer_freq": 2},
        {"kv_lora_rank": 4096},
        {"n_group": 5, "model_type": "deepseek_v3", "topk_method": "noaux_tc"},
        {"topk_group": 1, "num_experts_per_tok": 4, "topk_method": "group_limited_greedy"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_settings_that_cannot_be_followed_are_refused_by_name(lite, tmp_path, changes):
    with pytest.raises(ModelError, match=f"{next(iter(changes))} is .*must be"):
        open_checkpoint(changed_folder(lite, tmp_path, num_nextn_predict_layers=1, **changes))
