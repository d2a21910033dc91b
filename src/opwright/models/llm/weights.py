"""Finds each weight of a Llama-family model among a file's tensors, and refuses any tensor that is left over.

Matrices are [outputs, inputs]. The weights are named:

    embedding, norm, output (absent with tied embeddings), output_bias (where the model has one)
    layers.N.{attention_norm, q, k, v, o, ffn_norm, gate, up, down}
    layers.N.{q, k, v, o, gate, up, down}_bias, where the model has them
    layers.N.{q_norm, k_norm}, over each head and before RoPE, in Qwen3
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opwright.errors import ModelError
from opwright.models.formats.encodings import ENCODINGS, FLOATS
from opwright.models.formats.gguf import GGUF
from opwright.models.formats.stored import StoredTensor
from opwright.models.llm.config import Config
from opwright.models.llm.rope_scaling import ROPE_FACTORS

Tensors = dict[str, StoredTensor]
_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class _Slot(NamedTuple):
    name: str
    in_gguf: str
    in_safetensors: str
    shape: tuple[int, ...]
    required: bool = True


def gguf_names(config: Config) -> dict[str, str]:
    return {slot.name: slot.in_gguf for slot in _slots(config)}


def gguf_weights(file: GGUF, config: Config) -> Tensors:
    tensors = {name: tensor for name, tensor in file.tensors.items() if name != ROPE_FACTORS}  # the config holds it
    _split_fused_qkv(tensors, config, file.path)
    return _named(tensors, config, file.path, is_gguf=True)


def safetensors_weights(tensors: Tensors, config: Config, folder: Path) -> Tensors:
    # Old checkpoints store RoPE's frequencies. transformers, too, computes them from the settings instead.
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tied_embeddings and _HEAD in tensors:
        # As in transformers, either of the pair stands for both, and two that differ are not tied.
        if _EMBEDDING not in tensors:
            tensors[_EMBEDDING] = tensors.pop(_HEAD)
        elif tensors[_HEAD].equals(tensors[_EMBEDDING]):
            del tensors[_HEAD]
    return _named(tensors, config, folder, is_gguf=False)


def _slots(config: Config) -> Iterator[_Slot]:
    table = (config.vocabulary, config.width)
    yield _Slot("embedding", "token_embd.weight", _EMBEDDING, table)
    for layer in range(config.layers):
        for name, in_gguf, in_safetensors, shape, required in _layer_slots(config):
            yield _Slot(
                f"layers.{layer}.{name}",
                f"blk.{layer}.{in_gguf}",
                f"model.layers.{layer}.{in_safetensors}",
                shape,
                required,
            )
    yield _Slot("norm", "output_norm.weight", "model.norm.weight", (config.width,))
    yield _Slot("output", "output.weight", _HEAD, table, required=not config.tied_embeddings)
    yield _Slot("output_bias", "output.bias", "lm_head.bias", table[:1], required=False)


def _layer_slots(config: Config) -> Iterator[_Slot]:
    width = config.width
    queries = config.heads * config.head_dim
    keys = config.kv_heads * config.head_dim
    yield _Slot("attention_norm", "attn_norm.weight", "input_layernorm.weight", (width,))
    yield _Slot("ffn_norm", "ffn_norm.weight", "post_attention_layernorm.weight", (width,))
    for name, in_gguf, in_safetensors, shape in (
        ("q", "attn_q", "self_attn.q_proj", (queries, width)),
        ("k", "attn_k", "self_attn.k_proj", (keys, width)),
        ("v", "attn_v", "self_attn.v_proj", (keys, width)),
        ("o", "attn_output", "self_attn.o_proj", (width, queries)),
        ("gate", "ffn_gate", "mlp.gate_proj", (config.ffn, width)),
        ("up", "ffn_up", "mlp.up_proj", (config.ffn, width)),
        ("down", "ffn_down", "mlp.down_proj", (width, config.ffn)),
    ):
        yield _Slot(name, f"{in_gguf}.weight", f"{in_safetensors}.weight", shape)
        yield _Slot(f"{name}_bias", f"{in_gguf}.bias", f"{in_safetensors}.bias", shape[:1], required=False)
    if config.architecture == "qwen3":
        for name in ("q_norm", "k_norm"):
            yield _Slot(name, f"attn_{name}.weight", f"self_attn.{name}.weight", (config.head_dim,))


def _split_fused_qkv(tensors: Tensors, config: Config, path: Path) -> None:
    """A layer's query, key and value projections may be stored as one tensor, in that order."""
    sizes = [heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)]
    for layer in range(config.layers):
        for suffix, columns in (("weight", (config.width,)), ("bias", ())):
            name = f"blk.{layer}.attn_qkv.{suffix}"
            parts = [f"blk.{layer}.attn_{part}.{suffix}" for part in "qkv"]
            if name in tensors and tensors.keys().isdisjoint(parts):
                _check_weight(tensors[name], (sum(sizes), *columns), path)
                tensors.update(zip(parts, tensors.pop(name).split(sizes)))


def _named(tensors: Tensors, config: Config, path: Path, is_gguf: bool) -> Tensors:
    left = dict(tensors)
    weights = {}
    for slot in _slots(config):
        stored_name = slot.in_gguf if is_gguf else slot.in_safetensors
        if tensor := left.pop(stored_name, None):
            _check_weight(tensor, slot.shape, path)
            if not _is_undeclared_bias(slot, config):
                weights[slot.name] = tensor
            elif tensor.read().any():  # transformers would drop it, and llama.cpp would add it
                raise ModelError(
                    f"{path}: tensor {stored_name!r} is not zero, but config.json (model_type, attention_bias, "
                    f"mlp_bias) gives this {config.architecture} no such bias"
                )
        elif slot.required:
            raise ModelError(f"{path} lacks tensor {stored_name!r}")
    if left:
        raise ModelError(f"{path}: tensor {min(left)!r} has no place in a {config.layers}-layer {config.architecture}")
    return weights


def _is_undeclared_bias(slot: _Slot, config: Config) -> bool:
    projection, is_bias, _ = slot.name.rpartition(".")[2].partition("_bias")
    return bool(is_bias) and projection not in config.biased


def _check_weight(tensor: StoredTensor, shape: tuple[int, ...], path: Path) -> None:
    if tensor.shape != shape:
        raise ModelError(f"{path}: tensor {tensor.name!r} has shape {tensor.shape}, but the settings call for {shape}")
    if tensor.dtype not in FLOATS and (len(shape) == 1 or ENCODINGS[tensor.dtype].block_size == 1):
        raise ModelError(f"{path}: tensor {tensor.name!r} has dtype {tensor.dtype}, which is not supported there")
