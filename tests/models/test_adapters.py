"""LoRA adapters against PEFT, on bases of each format."""

import json
import shutil

import numpy as np
import pytest
from architectures import VARIANTS, write_variant
from safetensors.numpy import load_file, save_file
from test_architectures import assert_close, converter, peer_logits  # noqa: F401 (a fixture)
from test_quantized_checkpoints import ACT_ORDER, error, quantize
from tiny import random_weight, write_experts, write_model
from tokenizers import Tokenizer
from vocabularies import needs_llama_cpp_source

import opwright as ow
from opwright import cli
from opwright.errors import ModelError
from opwright.models.formats.gguf import read_gguf
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.formats.lora.from_peft import PEFT_KEYS

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = np.random.default_rng(0).integers(4, 420, 20).tolist()
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 3}, "use_rslora": True}
TABLES = ["embed_tokens", "lm_head"]
#: The base's variant, and PEFT's settings.
QUICK = {
    "patterns and norms": ("llama", PATTERNS | {"bias": "all", "modules_to_save": ["input_layernorm"]}),
    "DoRA": ("llama", {"use_dora": True}),
    "tied tables": ("granite", {"target_modules": TABLES}),
    "experts": ("gpt-oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
}
OTHERS = {
    "the embedding of a tied pair": ("granite", {"target_modules": ["embed_tokens"]}),
    "the head of a tied pair": ("granite", {"target_modules": ["lm_head"]}),
    "kept tied": ("granite", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "a copy of the head": ("granite", {"modules_to_save": ["lm_head"]}),
    "a copy of the embedding": ("granite", {"modules_to_save": ["embed_tokens"]}),
    "a tied copy": ("granite", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "the first layer": ("llama", {"layers_to_transform": [0]}),
    "one kind of expert": ("qwen3 moe", {"target_modules": [], "target_parameters": [EXPERTS[0], "mlp.gate.weight"]}),
    "experts by their old names": ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
    **{name: (name, {"target_modules": "all-linear"}) for name in VARIANTS},
    **{f"{name}, DoRA": (name, {"target_modules": "all-linear", "use_dora": True}) for name in ("phi3", "qwen3.5")},
}
CASES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]


def write_adapter(peer, folder, **settings):
    """Returns PEFT's logits, with an adapter whose every parameter has moved."""
    before = peer_logits(peer, TOKENS)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 12, "target_modules": targets, "task_type": "CAUSAL_LM"} | settings
    )
    torch.manual_seed(0)
    peer = peft.get_peft_model(peer, config).eval()
    for parameter in peer.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape)
    peer.save_pretrained(folder)
    after = peer_logits(peer, TOKENS)
    assert before.shape != after.shape or error(before, after) > 0.02
    return after


def base_peer(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def logits(base, adapter=None, quantize="float32", device="cpu"):
    return ow.models.load(base, device, quantize, adapter=adapter, fallback=False).logits(TOKENS)


@pytest.mark.parametrize("case", CASES)
def test_against_peft(tmp_path, case):
    variant, settings = (QUICK | OTHERS)[case]
    base, adapter, file = tmp_path / "base", tmp_path / "adapter", tmp_path / "model.gguf"
    write_variant(base, variant)
    expected = write_adapter(base_peer(base), adapter, **settings)
    assert_close(logits(base, adapter), expected)
    if not VARIANTS[variant].unconvertible:
        ow.models.convert(base, file, "float32", "cpu")
        assert_close(logits(file, adapter), expected)
        ow.models.convert(base, file, "float32", "cpu", adapter=adapter)
        assert_close(logits(file), expected)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A base with GPTQ's values, in floats and quantised; an adapter; and PEFT's logits."""
    root = tmp_path_factory.mktemp("llama")
    write_variant(root / "base", "llama")
    quantize(root / "base", root / "gptq", ACT_ORDER)
    return root, write_adapter(base_peer(root / "base"), root / "adapter")


@pytest.mark.parametrize("base", ["base", "gptq"])
def test_a_quantised_base_stays_so(llama, base):
    root, expected = llama
    model = ow.models.load(root / base, "cpu", "q8_0", adapter=root / "adapter")
    assert str(model._network.weights["layers.0.q"].dtype) == {"base": "q8_0", "gptq": "affine4_32_2"}[base]
    assert error(model.logits(TOKENS), expected) < 0.04 < error(logits(root / "base"), expected) / 4


@pytest.mark.slow
@pytest.mark.parametrize("case", QUICK)
def test_on_every_device(tmp_path, case, device):
    variant, settings = QUICK[case]
    write_variant(tmp_path / "base", variant)
    expected = write_adapter(base_peer(tmp_path / "base"), tmp_path / "adapter", **settings)
    assert_close(logits(tmp_path / "base", tmp_path / "adapter", device=device), expected)
    model = ow.models.load(tmp_path / "base", device, "q8_0", dtype="float16", adapter=tmp_path / "adapter")
    assert error(model.sequence().feed(TOKENS[:1]), expected[0]) < 0.06


def test_convert_does_not_round_an_update_back_to_the_bases_codes(llama, tmp_path, capsys):
    root, expected = llama
    command = ["convert", str(root / "gptq"), str(tmp_path / "m.gguf"), "--adapter", str(root / "adapter")]
    assert cli.main([*command, "--device", "cpu"]) == 0
    assert "the 14 matrices that the adapter changes are written as float16" in capsys.readouterr().err
    assert read_gguf(tmp_path / "m.gguf").tensors["blk.0.attn_q.weight"].dtype == "float16"
    assert error(logits(tmp_path / "m.gguf"), expected) < 0.03


def test_added_tokens_come_with_the_adapters_tokenizer(llama, tmp_path):
    base, adapter = llama[0] / "base", tmp_path / "adapter"
    peer = base_peer(base)
    peer.resize_token_embeddings(452)
    expected = write_adapter(peer, adapter)
    engine = Tokenizer.from_file(str(base / "tokenizer.json"))
    engine.add_special_tokens([f"<new {number}>" for number in range(452 - engine.get_vocab_size())])
    engine.save(str(adapter / "tokenizer.json"))
    ow.models.convert(base, plain := tmp_path / "base.gguf", "float32", "cpu")
    ow.models.convert(plain, merged := tmp_path / "merged.gguf", "float32", "cpu", adapter=adapter)
    for model in (ow.models.load(base, "cpu", adapter=adapter), ow.models.load(merged, "cpu", "float32")):
        assert_close(model.logits(TOKENS), expected)
        assert model.detokenize([451], special=True) == engine.id_to_token(451)


@pytest.mark.slow
@needs_llama_cpp_source
@pytest.mark.parametrize("variant", ["llama", "phi3"])
def test_llama_cpps_adapters(tmp_path, variant, converter):  # noqa: F811
    write_variant(base := tmp_path / "base", variant)
    targets = ["q_proj", "k_proj", "qkv_proj", "gate_up_proj", "down_proj", *TABLES]
    expected = write_adapter(base_peer(base), tmp_path / "adapter", target_modules=targets)
    assert converter(tmp_path / "adapter") == "done"
    ow.models.convert(base, file := tmp_path / "base.gguf", "float32", "cpu")
    for each in (base, file):
        assert_close(logits(each, tmp_path / "adapter.gguf"), expected)


def write_gguf_adapter(path, **changes):
    rng = np.random.default_rng(0)
    metadata = {"general.type": "adapter", "general.architecture": "llama", "adapter.type": "lora"}
    factors = {"lora_a": random_weight(rng, (4, 64)), "lora_b": random_weight(rng, (64, 4))}
    tensors = [TensorData(f"blk.1.attn_output.weight.{key}", "float32", x.shape, x) for key, x in factors.items()]
    write_gguf(path, metadata | {"adapter.lora.alpha": 2.0} | changes, tensors)
    return factors["lora_b"] @ factors["lora_a"] / 2


def test_a_gguf_adapter(llama, tmp_path):
    merged = shutil.copytree(llama[0] / "base", tmp_path / "merged")
    tensors = load_file(merged / "model.safetensors")
    tensors["model.layers.1.self_attn.o_proj.weight"] += write_gguf_adapter(path := tmp_path / "adapter.gguf")
    save_file(tensors, merged / "model.safetensors")
    assert_close(logits(llama[0] / "base", path), logits(merged))


def test_factors_for_each_expert_as_transformers_4_named_them(tmp_path):
    (base := tmp_path / "base").mkdir()
    merged = shutil.copytree(write_experts(base, vocab_size=448), tmp_path / "merged")
    tensors = load_file(merged / "model.safetensors")
    rng = np.random.default_rng(0)
    factors = {}
    for name in [name for name in tensors if ".experts." in name and "gate_proj" in name]:
        a, b = random_weight(rng, (2, 64)), random_weight(rng, (96, 2))
        tensors[name] += b @ a / 2
        module = name.replace("mlp", "block_sparse_moe").replace("gate_proj.weight", "w1")
        factors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    save_file(tensors, merged / "model.safetensors")
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 1}))
    model = ow.models.load(base, "cpu", adapter=tmp_path)
    assert model._network.weights["layers.0.gate_exps_lora_a"].shape == (4, 2, 64)
    assert_close(model.logits(TOKENS), logits(merged))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_size": 32}, r"has shape \(64, 64\), but the settings call for \(32, 32\)"),
        ({"num_hidden_layers": 1}, "has no place in a 1-layer llama"),
        ({"num_hidden_layers": 3}, "it is for all of 2 layers, and the base has 3"),
    ],
)
def test_an_adapter_for_another_base_is_refused(llama, tmp_path, settings, cause):
    with pytest.raises(ModelError, match=f"the adapter .*, which was made for .*, does not fit .*{cause}"):
        logits(write_model(tmp_path, **settings), llama[0] / "adapter")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "qwen3"}, "its architecture is qwen3, not llama"),
        ({"general.type": "model"}, "general.type is 'model', and must be 'adapter'"),
        ({"adapter.alora.invocation_tokens": [5]}, "activated LoRA"),
    ],
)
def test_gguf_adapters_that_are_refused(llama, tmp_path, changes, cause):
    write_gguf_adapter(tmp_path / "adapter.gguf", **changes)
    with pytest.raises(ModelError, match=cause):
        logits(llama[0] / "base", tmp_path / "adapter.gguf")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa"}, "initialisation changes the base"),
        ({"r": 8}, "has rank 4, but adapter_config.json gives it 8"),
        ({"lora_alpha": "6"}, "lora_alpha is '6'"),
        ({"alpha_pattern": {"(": 1}}, "keyed by regular expressions"),
    ],
)
def test_settings_that_are_refused(llama, tmp_path, changes, cause):
    path = shutil.copytree(llama[0] / "adapter", tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ModelError, match=cause):
        logits(llama[0] / "base", path)


def test_a_model_and_an_adapter_are_told_apart(llama):
    root, _ = llama
    with pytest.raises(ModelError, match="is a LoRA adapter; give its base as the model"):
        logits(root / "adapter")
    with pytest.raises(ModelError, match="is no adapter"):
        logits(root / "base", root / "base")
    with pytest.raises(ModelError, match="adapter 'nowhere' does not exist"):
        logits(root / "base", "nowhere")


def test_the_table_knows_every_key_of_peft():
    assert [key for key in peft.LoraConfig().to_dict() if key not in PEFT_KEYS] == []
