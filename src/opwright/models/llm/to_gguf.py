"""A checkpoint's settings as the GGUF metadata that llama.cpp reads."""

from typing import Any

import numpy as np

from opwright.errors import ModelError
from opwright.models.formats.gguf_writer import TensorData
from opwright.models.llm.checkpoint import Checkpoint
from opwright.models.llm.config import Config
from opwright.models.llm.rope_scaling import ROPE_FACTORS, Yarn, yarn_gain
from opwright.models.tokenizers.to_gguf import vocabulary_metadata

#: Keys that describe a file, and not the model in it.
_STALE = ("split.", "quantize.", "general.alignment")


def gguf_architecture(config: Config) -> str:
    return "llama" if config.architecture == "mistral" else config.architecture


def header_of(checkpoint: Checkpoint) -> tuple[dict[str, Any], list[TensorData]]:
    """The metadata, and the tensors that are settings and not weights."""
    if file := checkpoint.gguf:
        metadata = {key: file.typed(key) for key in file.metadata if not key.startswith(_STALE)}
        factors = file.tensors[ROPE_FACTORS].read() if ROPE_FACTORS in file.tensors else None
    else:
        architecture = gguf_architecture(checkpoint.config)
        scaling, factors = _rope_scaling(checkpoint)
        settings = _sizes(checkpoint.config) | _window(checkpoint.config) | scaling
        _check_biases(checkpoint)
        metadata = {"general.architecture": architecture}
        metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
        metadata |= vocabulary_metadata(checkpoint.path, checkpoint.tokenizer, checkpoint.config.vocabulary)
    return metadata, [] if factors is None else [TensorData(ROPE_FACTORS, "float32", factors.shape, factors)]


def _sizes(config: Config) -> dict[str, Any]:
    return {
        "block_count": config.layers,
        "context_length": config.context,
        "embedding_length": config.width,
        "feed_forward_length": config.ffn,
        "vocab_size": config.vocabulary,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.eps,
        "rope.freq_base": config.rope_base,
        "rope.dimension_count": config.rope_dims,
    }


def _window(config: Config) -> dict[str, Any]:
    window = min(filter(None, config.sliding_windows), default=config.context)
    if window >= config.context:
        return {}
    # GGUF cannot say which layers have a window. A context that fits in the window makes that irrelevant.
    return {"attention.sliding_window" if all(config.sliding_windows) else "context_length": window}


def _rope_scaling(checkpoint: Checkpoint) -> tuple[dict[str, Any], Any]:
    config = checkpoint.config
    yarn = config.yarn
    if yarn and yarn == Yarn(yarn.factor, yarn.original_context):  # llama.cpp fixes the other settings
        keys = {"type": "yarn", "factor": yarn.factor, "original_context_length": yarn.original_context}
        keys["attn_factor"] = config.rope_gain / yarn_gain(yarn.factor)
        return {f"rope.scaling.{key}": value for key, value in keys.items()}, None
    if yarn is None:
        if config.rope_factors is None:
            return {}, None
        if len(set(config.rope_factors)) == 1:
            return {"rope.scaling.type": "linear", "rope.scaling.factor": config.rope_factors[0]}, None
        if gguf_architecture(config) == "llama":
            return {}, np.array(config.rope_factors, np.float32)
    raise ModelError(f"{checkpoint.path}: llama.cpp does not read this RoPE scaling for {config.architecture}")


def _check_biases(checkpoint: Checkpoint) -> None:
    architecture = gguf_architecture(checkpoint.config)
    for name, stored in checkpoint.weights.items():
        if architecture != "llama" and name.endswith((".o_bias", ".gate_bias", ".up_bias", ".down_bias")):
            raise ModelError(f"{checkpoint.path}: llama.cpp has no place for {stored.name!r} in {architecture}")
