"""Puts a language model's weights on a device."""

import os
from collections.abc import Sequence

import numpy as np

import opwright as ow
from opwright import Device, Tensor
from opwright.errors import ArgumentTypeError, ModelError, OutOfMemoryError, warn
from opwright.models.formats.encodings import FLOATS
from opwright.models.llm.architectures.llama import Llama
from opwright.models.llm.checkpoint import Checkpoint, open_checkpoint
from opwright.models.llm.model import LanguageModel
from opwright.models.llm.recipes import type_on_load

#: A device keeps room for the KV cache of this many tokens, and for the activations of a call with this many.
_CACHED_TOKENS = 4096
_CALL_TOKENS = 512


def load_language(
    path_or_hub_id: str | os.PathLike[str], place: Device, quantize: str | None, fallback: bool
) -> LanguageModel:
    checkpoint = open_checkpoint(path_or_hub_id)
    if quantize == "auto":
        quantize = None if checkpoint.is_gguf else "q8_0"
    is_exact = quantize == "float32" or not (quantize or checkpoint.is_gguf)
    cache_dtype = "float32" if is_exact else "float16"
    if fallback and os.environ.get("OPWRIGHT_NO_FALLBACK", "") in ("", "0") and place.name != "cpu":
        weights, reasons = _spread(checkpoint, place, quantize, np.dtype(cache_dtype).itemsize)
    else:
        weights = {name: _weight(checkpoint, name, place, quantize) for name in checkpoint.weights}
        reasons = []
    network = Llama(checkpoint.config, weights)
    network.fallback = fallback
    network.reasons = tuple(reasons)
    if reasons:
        warn(f"load: {'; '.join(reasons)}", ow.FallbackWarning)
    return LanguageModel(checkpoint, network, place, cache_dtype)


def _spread(
    checkpoint: Checkpoint, device: Device, quantize: str | None, cache_itemsize: int
) -> tuple[dict[str, Tensor], list[str]]:
    """Fill the device with the first layers, then the output, then the embedding. The rest goes to the CPU.

    A device does not say how much of its memory is free. So placeholders for the KV cache and the activations are
    allocated beside the weights, and released once all is loaded.
    """
    config = checkpoint.config
    cpu = ow.device("cpu")
    keys_bytes = config.kv_heads * config.head_dim * min(config.context, _CACHED_TOKENS) * cache_itemsize
    row = 4 * min(config.context, _CALL_TOKENS)
    activations = [row * config.ffn] * 3 + [row * config.width] * 6 + [4 * config.vocabulary] * 4
    weights: dict[str, Tensor] = {}
    held: list[Tensor] = []

    def put(names: list[str], place: Device, room: Sequence[int] = ()) -> str:
        """Load these weights and reserve `room`. If they do not all fit, load none and return the cause."""
        try:
            spare = [ow.zeros(size // 2, dtype="int16", device=device) for size in room]
            weights.update({name: _weight(checkpoint, name, place, quantize) for name in names})
        except OutOfMemoryError as error:
            if place is cpu:
                raise
            return str(error).removeprefix("zeros: ")
        held.extend(spare)
        return ""

    reasons: list[str] = []
    cause = put([], device, activations)
    for layer in range(config.layers):
        names = [name for name in checkpoint.weights if name.startswith(f"layers.{layer}.")]
        if cause := cause or put(names, device, [keys_bytes] * 2):
            put(names, cpu)
            reasons = reasons or [f"layers {layer} to {config.layers - 1} moved to cpu: {cause}"]
    head = [name for name in ("norm", "output_bias") if name in checkpoint.weights]
    for names in [[*head, "embedding"]] if config.tied_embeddings else [[*head, "output"], ["embedding"]]:
        if cause := put(names, device) if held else cause:
            put(names, cpu)
            reasons.append(f"{names[-1]} moved to cpu: {cause}")
    return weights, reasons


def _weight(checkpoint: Checkpoint, name: str, device: Device, quantize: str | None) -> Tensor:
    stored = checkpoint.weights[name]
    try:
        weight = ow.from_blocks(stored.read().reshape(-1).view(np.uint8), stored.dtype, stored.shape, device)
    except ArgumentTypeError as error:
        raise ModelError(f"the weight {name} cannot be loaded: {error}") from None
    if not quantize or weight.ndim < 2 or stored.dtype not in FLOATS:
        return weight
    dtype = type_on_load(name, stored.shape, quantize, checkpoint.config)
    if dtype is None or dtype == stored.dtype:
        return weight
    if dtype == "float16" and (largest := ow.max(abs(weight)).item()) > float(np.finfo(np.float16).max):
        raise ModelError(f"{stored.where} holds {largest}, which cannot be stored as float16")
    return weight.astype(dtype) if dtype in FLOATS else ow.quantize(weight, dtype)
