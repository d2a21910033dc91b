"""The settings of a Llama-family model, from GGUF metadata or from config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.gguf import GGUF
from opwright.models.formats.sources import read_json
from opwright.models.llm.rope_scaling import Yarn, scaling_from_gguf, scaling_from_json

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
MAX_LAYERS = 1024
MAX_HEAD_DIM = 4096


@dataclass(frozen=True)
class Config:
    """At position p, pair i of a head turns by p * rope_base ** (-2 * i / rope_dims) / rope_factors[i]."""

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
    # If the factors are YaRN's, which also sharpens attention.
    yarn: Yarn | None
    # For each layer, how many of the latest positions a token sees, its own included. None is all of them.
    sliding_windows: tuple[int | None, ...]
    tied_embeddings: bool


def config_from_gguf(file: GGUF) -> Config:
    architecture = _architecture(Fields(file.metadata, file.path), "general.architecture")
    fields = Fields(file.metadata, file.path, f"{architecture}.")
    if fields.integer("expert_count", 0, least=0):
        raise ModelError(f"{file.path}: architecture {architecture!r} with a mixture of experts is not supported")
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None or len(embedding.shape) != 2 or not embedding.rows:
        raise ModelError(f"{file.path} lacks the matrix 'token_embd.weight'")
    layers, width = fields.integer("block_count", most=MAX_LAYERS), fields.integer("embedding_length")
    heads, kv_heads = _heads(fields, "attention.head_count", "attention.head_count_kv")
    head_dim = fields.integer("attention.key_length", width // heads, most=MAX_HEAD_DIM)
    rope_dims = _rope_dims(fields.integer("rope.dimension_count", head_dim), head_dim, file.path)
    base = fields.positive("rope.freq_base", 10000.0)
    factors, yarn = scaling_from_gguf(file, fields, base, rope_dims)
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
        rope_factors=factors,
        yarn=_whole_heads(yarn, rope_dims, head_dim, file.path),
        sliding_windows=(fields.integer("attention.sliding_window", 0, least=0) or None,) * layers,
        tied_embeddings="output.weight" not in file.tensors,
    )


def config_from_json(path: Path) -> Config:
    fields = Fields(read_json(path), path)
    architecture = _architecture(fields, "model_type")
    if "quantization_config" in fields:
        method = fields.section("quantization_config").text("quant_method", "unknown")
        raise ModelError(f"{path}: weights quantised by {method!r} are not supported; use a GGUF or the original model")
    if fields.text("hidden_act", "silu") not in ("silu", "swish"):
        fields.refuse("hidden_act", "'silu'")
    layers, width = fields.integer("num_hidden_layers", most=MAX_LAYERS), fields.integer("hidden_size")
    heads, kv_heads = _heads(fields, "num_attention_heads", "num_key_value_heads")
    head_dim = fields.integer("head_dim", 128 if architecture == "qwen3" else width // heads, most=MAX_HEAD_DIM)
    rope = fields.section("rope_scaling" if "rope_scaling" in fields else "rope_parameters")
    base = rope.positive("rope_theta", fields.positive("rope_theta", 10000.0))
    share = rope.positive("partial_rotary_factor", fields.positive("partial_rotary_factor", 1.0))
    rope_dims = _rope_dims(int(head_dim * share), head_dim, path)
    context = fields.integer("max_position_embeddings", 2048 if architecture == "llama" else None)
    factors, yarn = scaling_from_json(rope, base, rope_dims, context)
    if yarn:  # people switch it on and leave the context as it was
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
        rope_dims=rope_dims,
        rope_style="halves",
        rope_factors=factors,
        yarn=_whole_heads(yarn, rope_dims, head_dim, path),
        sliding_windows=_json_windows(fields, architecture, layers),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
    )


def _architecture(fields: Fields, key: str) -> str:
    name = fields.text(key)
    if name not in ARCHITECTURES:
        raise ModelError(f"{fields.path}: architecture {name!r} is not supported, only {', '.join(ARCHITECTURES)}")
    return name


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


def _whole_heads(yarn: Yarn | None, dims: int, head_dim: int, path: Path) -> Yarn | None:
    if yarn and dims != head_dim:
        raise ModelError(f"{path}: YaRN over {dims} of a head's {head_dim} dimensions is not supported")
    return yarn


def _json_windows(fields: Fields, architecture: str, layers: int) -> tuple[int | None, ...]:
    # A null window is no window, while a missing one is the architecture's default.
    window = fields.integer("sliding_window", 0 if "sliding_window" in fields.values else 4096, least=0) or None
    if architecture == "mistral":
        return (window,) * layers
    if architecture == "llama" or not fields.flag("use_sliding_window", False):
        return (None,) * layers
    if "layer_types" in fields:
        if len(kinds := fields.texts("layer_types")) != layers:
            fields.refuse("layer_types", f"a list of {layers} entries")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = fields.integer("max_window_layers", 28, least=0)
    return tuple(window if layer >= first else None for layer in range(layers))
