"""The settings of a Llama-family model, from GGUF metadata or from config.json. keys.py lists the keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF
from opwright.models.formats.sources import read_json
from opwright.models.llm.keys import CONFIG_KEYS, GGUF_FILE_KEYS, GGUF_MODEL_KEYS, ROPE_KEYS
from opwright.models.llm.rope_scaling import Yarn, scaling_from_gguf, scaling_from_json
from opwright.models.supported import GGUF_ARCHITECTURES, kind_name, unsupported

MAX_LAYERS = 1024
MAX_HEAD_DIM = 4096
_ATTENTION = frozenset({"q", "k", "v", "o"})
_FEED_FORWARD = frozenset({"gate", "up", "down"})
_DEFAULT_CONTEXTS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}


@dataclass(frozen=True)
class Config:
    """At position p, RoPE rotates pair i of a head by p * rope_base ** (-2 * i / rope_dims) / rope_factors[i]."""

    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocabulary: int
    context: int
    eps: float
    rope_base: float
    rope_dims: int
    rope_style: Literal["pairs", "halves"]
    rope_factors: tuple[float, ...] | None
    #: What queries and keys are both multiplied by.
    rope_gain: float
    #: The settings that `rope_factors` came from, if they are YaRN's.
    yarn: Yarn | None
    #: For each layer, how many of the latest positions a token sees, its own included. None is all of them.
    sliding_windows: tuple[int | None, ...]
    tied_embeddings: bool
    #: The projections that may have a bias. One that is not stored is zero.
    biased: frozenset[str]


def config_from_gguf(file: GGUF) -> Config:
    general = Fields(file.metadata, file.path)
    architecture = general.text("general.architecture")
    if architecture not in GGUF_ARCHITECTURES:
        raise unsupported(file.path, architecture)
    GGUF_FILE_KEYS.screen(general)
    fields = GGUF_MODEL_KEYS.screen(Fields(file.metadata, file.path, f"{architecture}."))
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2 or not embedding.rows:
        raise ModelError(f"{file.path} lacks the matrix 'token_embd.weight'")
    layers = fields.integer("block_count", most=MAX_LAYERS)
    fields = _same_in_every_layer(fields, "feed_forward_length", "attention.head_count", "attention.head_count_kv")
    width = fields.integer("embedding_length")
    heads, kv_heads = _heads(fields, "attention.head_count", "attention.head_count_kv")
    head_dim = fields.integer("attention.key_length", width // heads, most=MAX_HEAD_DIM)
    if fields.integer("attention.value_length", head_dim) != head_dim:
        fields.refuse("attention.value_length", f"the keys' length, {head_dim}")
    rope_dims = _rope_dims(fields.integer("rope.dimension_count", head_dim), head_dim, file.path)
    base = fields.positive("rope.freq_base", 10000.0)
    scaling = scaling_from_gguf(file, fields, base, rope_dims)
    if scaling.gain != 1 and rope_dims != head_dim:  # the gain is applied to whole heads
        fields.refuse("rope.dimension_count", f"a whole head's {head_dim} with YaRN or rope.scaling.attn_factor")
    return Config(
        architecture=architecture,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn=fields.integer("feed_forward_length"),
        vocabulary=embedding.rows,
        context=fields.integer("context_length"),
        eps=fields.positive("attention.layer_norm_rms_epsilon"),
        rope_base=base,
        rope_dims=rope_dims,
        # Conversion to GGUF reorders the query and key rows of this architecture alone.
        rope_style="pairs" if architecture == "llama" else "halves",
        rope_factors=scaling.factors,
        rope_gain=scaling.gain,
        yarn=scaling.yarn,
        sliding_windows=(fields.integer("attention.sliding_window", 0, least=0) or None,) * layers,
        tied_embeddings="output.weight" not in file.tensors,
        biased=_ATTENTION | _FEED_FORWARD | {"output"},
    )


def config_from_json(path: Path) -> Config:
    fields = Fields(read_json(path), path)
    architecture = fields.text("model_type")
    if (kind := kind_name(architecture)) is None:
        raise unsupported(path, architecture)
    if kind != "language":
        raise ModelError(f"{path} describes a {kind} model ({architecture}), not a language model")
    if method := fields.section("quantization_config").get("quant_method"):
        raise ModelError(
            f"{path}: quantization_config says {method!r}, which is not supported; use a GGUF or the original model"
        )
    fields = CONFIG_KEYS.screen(fields)
    layers = fields.integer("num_hidden_layers", most=MAX_LAYERS)
    width = fields.integer("hidden_size")
    heads, kv_heads = _heads(fields, "num_attention_heads", "num_key_value_heads")
    head_dim = fields.integer("head_dim", 128 if architecture == "qwen3" else width // heads, most=MAX_HEAD_DIM)
    rope = _json_rope(fields)
    base = rope.positive("rope_theta", 10000.0)
    context = fields.integer("max_position_embeddings", _DEFAULT_CONTEXTS[architecture])
    scaling = scaling_from_json(rope, base, _rope_dims(head_dim, head_dim, path), context)
    if yarn := scaling.yarn:  # Qwen's instructions add YaRN to the file and leave max_position_embeddings as it was
        context = max(context, min(int(yarn.factor * yarn.original_context), 2**31 - 1))
    return Config(
        architecture=architecture,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn=fields.integer("intermediate_size"),
        vocabulary=fields.integer("vocab_size"),
        context=context,
        eps=fields.positive("rms_norm_eps", 1e-6),
        rope_base=base,
        rope_dims=head_dim,
        rope_style="halves",
        rope_factors=scaling.factors,
        rope_gain=scaling.gain,
        yarn=scaling.yarn,
        sliding_windows=_json_windows(fields, architecture, layers),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
        biased=_json_biased(fields, architecture),
    )


def _same_in_every_layer(fields: Fields, *keys: str) -> Fields:
    """GGUF may give these as an array with a value for each layer. Returns the fields with one value in its place."""
    values = dict(fields.values)
    for key in keys:
        if isinstance(each := fields.get(key), np.ndarray):
            if len(np.unique(each)) != 1:
                fields.refuse(key, "the same in every layer")
            values[fields.prefix + key] = each[0].item()
    return Fields(values, fields.path, fields.prefix)


def _heads(fields: Fields, key: str, kv_key: str) -> tuple[int, int]:
    heads = fields.integer(key)
    kv_heads = fields.integer(kv_key, heads)
    if heads % kv_heads:
        fields.refuse(kv_key, f"a divisor of the {heads} heads")
    return heads, kv_heads


def _rope_dims(dims: int, head_dim: int, path: Path) -> int:
    if dims % 2 or not 0 < dims <= head_dim:
        raise ModelError(f"{path}: RoPE covers {dims} dimensions, which must be even and within a head's {head_dim}")
    return dims


def _json_rope(fields: Fields) -> Fields:
    """RoPE's section, merged with the keys that older files keep outside it, in transformers' order of precedence."""
    section = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    values = dict(section.values)
    for key in ("rope_theta", "partial_rotary_factor"):
        values[key] = section.get(key, fields.get(key))
    key = "original_max_position_embeddings"
    values[key] = fields.get(key, section.get(key))
    return ROPE_KEYS.screen(Fields(values, fields.path))


def _json_biased(fields: Fields, architecture: str) -> frozenset[str]:
    biased = _ATTENTION - {"o"} if architecture == "qwen2" else frozenset()
    if architecture in ("llama", "qwen3") and fields.flag("attention_bias", False):
        biased |= _ATTENTION
    if architecture == "llama" and fields.flag("mlp_bias", False):
        biased |= _FEED_FORWARD
    return biased


def _json_windows(fields: Fields, architecture: str, layers: int) -> tuple[int | None, ...]:
    is_qwen = architecture.startswith("qwen")
    if architecture == "llama" or (is_qwen and not fields.flag("use_sliding_window", False)):
        window = None
    else:  # a null window is no window, while a missing one is the architecture's default
        window = fields.integer("sliding_window", 0 if "sliding_window" in fields.values else 4096, least=0) or None
    if "layer_types" in fields:
        kinds = fields.texts("layer_types")
        if len(kinds) != layers or not set(kinds) <= {"attention", "full_attention", "sliding_attention"}:
            fields.refuse("layer_types", f"a list of {layers} entries, each 'full_attention' or 'sliding_attention'")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = fields.integer("max_window_layers", 28, least=0) if is_qwen and window else 0
    return tuple(window if layer >= first else None for layer in range(layers))
