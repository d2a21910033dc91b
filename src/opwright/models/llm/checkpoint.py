"""One view of a Llama-family model, whichever format holds it.

Matrices are [outputs, inputs]. The weights are named:

    embedding, norm, output (absent with tied embeddings)
    layers.N.{attention_norm, q, k, v, o, ffn_norm, gate, up, down}
    layers.N.{q, k, v, o, gate, up, down}_bias, where the model has them
    layers.N.{q_norm, k_norm}, over each head and before RoPE, in Qwen3
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from opwright.errors import ModelError
from opwright.models.formats.encodings import ENCODINGS, FLOATS
from opwright.models.formats.gguf import GGUF, read_gguf
from opwright.models.formats.hub import CONFIG, locate
from opwright.models.formats.safetensors import read_safetensors
from opwright.models.formats.stored import StoredTensor
from opwright.models.llm.config import Config, config_from_gguf, config_from_json
from opwright.models.llm.rope_scaling import ROPE_FACTORS
from opwright.models.tokenizers.from_gguf import tokenizer_from_gguf
from opwright.models.tokenizers.from_json import OPTIONAL_FILES, TOKENIZER, tokenizer_from_folder
from opwright.models.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    weights: dict[str, StoredTensor] = field(repr=False)
    gguf: GGUF | None = field(repr=False)

    @property
    def is_gguf(self) -> bool:
        return self.gguf is not None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Built on first use, so a model without a vocabulary still runs on token ids."""
        tokenizer = tokenizer_from_gguf(self.gguf) if self.gguf else tokenizer_from_folder(self.path)
        # People add a padding token and leave the embeddings as they were. Only a text that holds it is refused.
        if not all(number in tokenizer.control_ids for number in range(self.config.vocabulary, tokenizer.size)):
            raise ModelError(f"{self.path} has {tokenizer.size} tokens but only {self.config.vocabulary} embeddings")
        return tokenizer


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Open a GGUF file, a safetensors folder, `owner/repo` or `owner/repo:file.gguf`. No weight is read yet."""
    path = locate(model, [TOKENIZER], OPTIONAL_FILES, check_config=config_from_json)
    if path.is_dir():
        tensors = read_safetensors(path)
    elif path.suffix == ".safetensors":
        tensors = read_safetensors(path)
        path = path.parent
    else:
        file = read_gguf(path)
        config = config_from_gguf(file)
        return Checkpoint(path, config, _name_weights(file.tensors, config, path, is_gguf=True), file)
    config = config_from_json(path / CONFIG)
    return Checkpoint(path, config, _name_weights(tensors, config, path, is_gguf=False), None)


class _Slot(NamedTuple):
    name: str
    in_gguf: str
    in_safetensors: str
    shape: tuple[int, ...]
    required: bool = True


def gguf_names(config: Config) -> dict[str, str]:
    return {slot.name: slot.in_gguf for slot in _slots(config)}


def _slots(config: Config) -> Iterator[_Slot]:
    table = (config.vocabulary, config.width)
    yield _Slot("embedding", "token_embd.weight", "model.embed_tokens.weight", table)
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
    if not config.tied_embeddings:
        yield _Slot("output", "output.weight", "lm_head.weight", table)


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


def _name_weights(
    tensors: dict[str, StoredTensor], config: Config, path: Path, is_gguf: bool
) -> dict[str, StoredTensor]:
    left = dict(tensors)
    weights = {}
    for slot in _slots(config):
        stored_name = slot.in_gguf if is_gguf else slot.in_safetensors
        if tensor := left.pop(stored_name, None):
            _check_weight(tensor, slot.shape, path)
            weights[slot.name] = tensor
        elif slot.required:
            raise ModelError(f"{path} lacks tensor {stored_name!r}")
    # Running without a tensor that the model needs would give wrong answers in silence. These three are redundant.
    for name in left:
        if name not in (ROPE_FACTORS, "lm_head.weight") and not name.endswith("rotary_emb.inv_freq"):
            raise ModelError(f"{path}: tensor {name!r} has no place in a {config.layers}-layer {config.architecture}")
    return weights


def _check_weight(tensor: StoredTensor, shape: tuple[int, ...], path: Path) -> None:
    if tensor.shape != shape:
        raise ModelError(f"{path}: tensor {tensor.name!r} has shape {tensor.shape}, but the settings call for {shape}")
    if tensor.dtype not in FLOATS and (len(shape) == 1 or ENCODINGS[tensor.dtype].block_size == 1):
        raise ModelError(f"{path}: tensor {tensor.name!r} has dtype {tensor.dtype}, which is not supported there")
