import json
import math

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from opwright.errors import ModelError
from opwright.models.formats.gguf_writer import TensorData, write_gguf
from opwright.models.formats.safetensors import INDEX, SINGLE, read_safetensors
from opwright.models.llm.checkpoint import open_checkpoint

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 48,
    "vocab_size": 10,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.25,
    "rope_theta": 500000.0,
}
METADATA = {
    "block_count": 2,
    "embedding_length": 32,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "feed_forward_length": 48,
    "context_length": 64,
    "attention.layer_norm_rms_epsilon": 0.25,
    "rope.freq_base": 500000.0,
}


def weights(architecture="llama"):
    """Our name -> (the name in safetensors, values)."""
    layer = {
        "attention_norm": ("input_layernorm.weight", 32),
        "ffn_norm": ("post_attention_layernorm.weight", 32),
        "q": ("self_attn.q_proj.weight", 64, 32),
        "k": ("self_attn.k_proj.weight", 32, 32),
        "v": ("self_attn.v_proj.weight", 32, 32),
        "o": ("self_attn.o_proj.weight", 32, 64),
        "gate": ("mlp.gate_proj.weight", 48, 32),
        "up": ("mlp.up_proj.weight", 48, 32),
        "down": ("mlp.down_proj.weight", 32, 48),
    }
    if architecture == "qwen2":
        layer |= {f"{x}_bias": (f"self_attn.{x}_proj.bias", n) for x, n in (("q", 64), ("k", 32), ("v", 32))}
    if architecture == "qwen3":
        layer |= {f"{x}_norm": (f"self_attn.{x}_norm.weight", 16) for x in "qk"}
    table = {"embedding": ("model.embed_tokens.weight", 10, 32), "output": ("lm_head.weight", 10, 32)}
    table["norm"] = ("model.norm.weight", 32)
    for n in range(2):
        table |= {f"layers.{n}.{ours}": (f"model.layers.{n}.{name}", *shape) for ours, (name, *shape) in layer.items()}
    rng = np.random.default_rng(0)
    return {ours: (name, rng.random(shape, np.float32)) for ours, (name, *shape) in table.items()}


def folder(path, tensors=None, **changes):
    config = CONFIG | changes
    (path / "config.json").write_text(json.dumps(config))
    save_file(tensors or dict(weights(config["model_type"]).values()), path / SINGLE)
    return path


def gguf_file(path, architecture="llama", changes=None, extra=None):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    arrays = {names.get_name(name, (".weight", ".bias")): data for name, data in weights(architecture).values()}
    metadata = {f"{architecture}.{key}": value for key, value in (METADATA | (changes or {})).items()}
    tensors = [TensorData(name, "float32", data.shape, data) for name, data in (arrays | (extra or {})).items()]
    write_gguf(path / "m.gguf", {"general.architecture": architecture, **metadata}, tensors)
    return path / "m.gguf"


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_both_formats_give_one_view(tmp_path, architecture):
    first = open_checkpoint(folder(tmp_path, model_type=architecture))
    second = open_checkpoint(gguf_file(tmp_path, architecture))
    assert (first.is_gguf, second.is_gguf) == (False, True)
    assert vars(second.architecture) == vars(first.architecture)
    expected = weights(architecture)
    for checkpoint in (first, second):
        assert checkpoint.weights.keys() == expected.keys()
        for name, (_, data) in expected.items():
            if checkpoint is first and architecture == "llama" and name.endswith((".q", ".k")):  # in GGUF's order
                data = data.reshape(-1, 2, 8, 32).swapaxes(1, 2).reshape(-1, 32)
            np.testing.assert_array_equal(checkpoint.weights[name].read(), data, strict=True)
    with pytest.raises(ModelError, match="no vocabulary"):
        second.tokenizer.encode("a")


def test_smollm2(smol):
    config, embedding = smol.architecture, smol.weights["embedding"]
    assert (config.depth, config.width, config.heads, config.kv_heads, config.head_dim) == (30, 576, 9, 3, 64)
    assert (config.rope.base, config.tied, "output" in smol.weights) == (100000, True, False)
    bits = embedding.read(100, 200)
    assert (embedding.dtype, bits.dtype, bits.shape) == ("bfloat16", np.uint16, (100, 576))
    assert 0.01 < (bits.astype(np.uint32) << 16).view(np.float32).std() < 1


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama3_rope_scaling(tmp_path, key):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    config = open_checkpoint(
        folder(tmp_path, **{key: scaling | {"original_max_position_embeddings": 8192}})
    ).architecture
    blend = (8192 / (2 * math.pi * 500000**0.5) - 1) / 3
    assert config.rope.scaling.factors == pytest.approx([1, 1, 1, 1, 1 / ((1 - blend) / 8 + blend), 8, 8, 8])


def test_linear_and_stored_rope_factors(tmp_path):
    assert (
        open_checkpoint(
            folder(tmp_path, rope_scaling={"type": "linear", "factor": 2})
        ).architecture.rope.scaling.factors
        == (2,) * 8
    )
    stored = {"rope_freqs.weight": np.arange(1, 9, dtype=np.float32)}
    path = gguf_file(tmp_path, changes={"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}, extra=stored)
    assert open_checkpoint(path).architecture.rope.scaling.factors == tuple(range(2, 18, 2))


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 8}, (8, 8)),
        ({"model_type": "mistral", "sliding_window": None}, (None, None)),
        ({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1}, (None, None)),
        ({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1, "use_sliding_window": True}, (None, 8)),
    ],
)
def test_sliding_windows(tmp_path, changes, windows):
    assert (
        tuple(layer.mixer.window for layer in open_checkpoint(folder(tmp_path, **changes)).architecture.layers)
        == windows
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"hidden_size": "32"}, "hidden_size is '32'"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_key_value_heads": 3}, "divisor of the 4 heads"),
        ({"intermediate_size": 40}, r"has shape \(48, 32\).*\(40, 32\)"),
        ({"num_hidden_layers": 3}, "lacks tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps is nan"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope'"),
        (
            {"rope_scaling": {"rope_type": "yarn", "factor": 2}, "partial_rotary_factor": 0.5},
            "partial_rotary_factor is 0.5",
        ),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}, "rope_theta": 1}, "base above 1"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
    ],
)
def test_bad_settings_are_refused(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(folder(tmp_path, **changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba'"),
        ({"architecture": "qwen2", "changes": {"expert_count": 8}}, "mixture of experts"),
        ({"changes": {"attention.head_count": [4, 2]}}, "head_count is array.* the same in every layer"),
        ({"changes": {"rope.dimension_count": 18}}, "18 dimensions"),
        ({"changes": {"rope.scaling.type": "longrope"}}, "'longrope'"),
        ({"extra": {"rope_freqs.weight": np.zeros(8, np.float32)}}, "8 positive"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(gguf_file(tmp_path, **options))


def test_shards(tmp_path):
    tensors = dict(weights("qwen2").values())
    places = {name: f"part{number % 2}.safetensors" for number, name in enumerate(tensors)}
    (folder(tmp_path, model_type="qwen2") / SINGLE).unlink()
    with pytest.raises(ModelError, match="holds neither"):
        open_checkpoint(tmp_path)
    for shard in set(places.values()):
        save_file({name: data for name, data in tensors.items() if places[name] == shard}, tmp_path / shard)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    for path in (tmp_path, tmp_path / INDEX, tmp_path / "part1.safetensors"):
        for tensor in open_checkpoint(path).weights.values():
            np.testing.assert_array_equal(tensor.read(), tensors[tensor.name])
    for shard, message in [("../x", "plain file name"), ("gone", "cannot read"), ("part0.safetensors", "lacks tensor")]:
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"t": shard}}))
        with pytest.raises(ModelError, match=message):
            open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("{", "does not parse"),
        pytest.param("[" * 100_000, "does not parse", id="deep"),
        ("[]", "not an object"),
        ('{"t": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}}', "damaged record"),
        ('{"t": {"dtype": "C64", "shape": [1], "data_offsets": [0, 8]}}', "dtype 'C64'"),
        ('{"t": {"dtype": "F32", "shape": [1], "data_offsets": [0, 8]}}', "has 8 bytes"),
        ('{"t": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}', "cut off"),
    ],
)
def test_damaged_safetensors(tmp_path, header, message):
    (tmp_path / SINGLE).write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(8))
    with pytest.raises(ModelError, match=message):
        read_safetensors(tmp_path)
