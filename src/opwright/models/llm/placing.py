"""Puts a language model's weights on a device."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import opwright as ow
from opwright import Device, Tensor
from opwright.errors import ArgumentError, ArgumentTypeError, ModelError, OutOfMemoryError, require, warn
from opwright.models.formats.encodings import ENCODINGS, FLOATS
from opwright.models.llm.architectures.llama import Llama
from opwright.models.llm.checkpoint import Checkpoint, open_checkpoint
from opwright.models.llm.model import LanguageModel
from opwright.models.llm.recipes import type_on_load

#: A device keeps room for the KV cache of this many tokens, and for the activations of a call with this many.
_CACHED_TOKENS = 4096
_CALL_TOKENS = 512
#: One thread copies from the page cache several times more slowly than a GPU takes the bytes.
_MOST_READERS = 8
_HALVES = ("float16", "bfloat16")


class _Types(NamedTuple):
    """What the matrices that are stored as floats become, and the dtype that was asked for the activations."""

    quantize: str | None
    dtype: str | None


def load_language(
    path_or_hub_id: str | os.PathLike[str], place: Device, quantize: str | None, dtype: str | None, fallback: bool
) -> LanguageModel:
    agree = dtype not in _HALVES or quantize not in FLOATS or quantize == dtype
    require(agree, f"dtype is {dtype!r}, which converts the weights too, so quantize cannot be {quantize!r}")
    checkpoint = _opened(path_or_hub_id, place)
    if quantize == "auto":
        quantize = None if checkpoint.is_gguf else "q8_0"
    is_exact = quantize == "float32" or not (quantize or checkpoint.is_gguf)
    cache_dtype = dtype if dtype in _HALVES else "float32" if is_exact else "float16"
    may_spread = fallback and os.environ.get("OPWRIGHT_NO_FALLBACK", "") in ("", "0") and place.name != "cpu"
    room = _Room.of(checkpoint, ENCODINGS[cache_dtype].block_bytes) if may_spread else None
    weights, reasons = _placed(checkpoint, place, _Types(quantize, dtype), room)
    network = Llama(checkpoint.config, weights, dtype or "float32")
    with suppress(OutOfMemoryError):  # those that are left apart work as well
        network.join_qkv()
    network.fallback = fallback
    network.reasons = tuple(reasons)
    is_16_bit = all(x.dtype in _HALVES for name, x in weights.items() if name.startswith("layers.") and x.ndim == 2)
    if dtype in _HALVES or (dtype is None and checkpoint.is_gguf and is_16_bit):
        network.precision = "fast"
    if reasons:
        warn(f"load: {'; '.join(reasons)}", ow.FallbackWarning)
    return LanguageModel(checkpoint, network, place, cache_dtype)


def _opened(path_or_hub_id: str | os.PathLike[str], device: Device) -> Checkpoint:
    """A GPU's first use takes a while in its driver. The header and the vocabulary are read meanwhile."""
    if device.kind != "gpu":
        return open_checkpoint(path_or_hub_id)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ow.synchronize, device)
        checkpoint = open_checkpoint(path_or_hub_id)
        with suppress(ModelError):  # it is raised again if text is ever given
            _ = checkpoint.tokenizer
    return checkpoint


class _Room(NamedTuple):
    """The sizes of the buffers that running needs beside the weights.

    A device does not say how much of its memory is free. So placeholders of these sizes are allocated beside the
    weights, and released once all is loaded.
    """

    activations: list[int]
    layer_cache: list[int]

    @staticmethod
    def of(checkpoint: Checkpoint, cache_itemsize: int) -> "_Room":
        config = checkpoint.config
        keys_bytes = config.kv_heads * config.head_dim * min(config.context, _CACHED_TOKENS) * cache_itemsize
        row = 4 * min(config.context, _CALL_TOKENS)
        return _Room([row * config.ffn] * 3 + [row * config.width] * 6 + [4 * config.vocabulary] * 4, [keys_bytes] * 2)


def _placeholders(sizes: Sequence[int], device: Device) -> list[Tensor]:
    return [ow.zeros(size // 2, dtype="int16", device=device) for size in sizes]


def _placed(
    checkpoint: Checkpoint, device: Device, types: _Types, room: _Room | None
) -> tuple[dict[str, Tensor], list[str]]:
    """The weights, and why any are on the CPU. Without `room` none may be."""
    if device.kind == "gpu" and sum(each.nbytes for each in checkpoint.weights.values()) < device.memory_bytes:
        with suppress(OutOfMemoryError):  # one at a time they need less memory, and may be spread
            return _side_by_side(checkpoint, device, types, room), []
    if room:
        return _spread(checkpoint, device, types, room)
    return {name: _weight(checkpoint, name, device, types) for name in checkpoint.weights}, []


def _side_by_side(checkpoint: Checkpoint, device: Device, types: _Types, room: _Room | None) -> dict[str, Tensor]:
    """Load all the weights on several threads, the largest first."""
    names = sorted(checkpoint.weights, key=lambda name: -checkpoint.weights[name].nbytes)
    with ThreadPoolExecutor(min(_MOST_READERS, os.cpu_count() or 1)) as pool:
        loaded = dict(zip(names, pool.map(lambda name: _weight(checkpoint, name, device, types), names)))
    if room:
        _placeholders(room.activations + room.layer_cache * checkpoint.config.layers, device)
    return {name: loaded[name] for name in checkpoint.weights}


def _spread(checkpoint: Checkpoint, device: Device, types: _Types, room: _Room) -> tuple[dict[str, Tensor], list[str]]:
    """Fill the device with the first layers, then the output, then the embedding. The rest goes to the CPU."""
    config = checkpoint.config
    cpu = ow.device("cpu")
    weights: dict[str, Tensor] = {}
    held: list[Tensor] = []

    def put(names: list[str], place: Device, sizes: Sequence[int] = ()) -> str:
        """Load these weights and reserve `sizes`. If they do not all fit, load none and return the cause."""
        try:
            spare = _placeholders(sizes, device)
            weights.update({name: _weight(checkpoint, name, place, types) for name in names})
        except OutOfMemoryError as error:
            if place is cpu:
                raise
            return str(error).removeprefix("zeros: ")
        held.extend(spare)
        return ""

    reasons: list[str] = []
    cause = put([], device, room.activations)
    for layer in range(config.layers):
        names = [name for name in checkpoint.weights if name.startswith(f"layers.{layer}.")]
        if cause := cause or put(names, device, room.layer_cache):
            put(names, cpu)
            reasons = reasons or [f"layers {layer} to {config.layers - 1} moved to cpu: {cause}"]
    head = [name for name in ("norm", "output_bias") if name in checkpoint.weights]
    for names in [[*head, "embedding"]] if config.tied_embeddings else [[*head, "output"], ["embedding"]]:
        if cause := put(names, device) if held else cause:
            put(names, cpu)
            reasons.append(f"{names[-1]} moved to cpu: {cause}")
    return weights, reasons


def _weight(checkpoint: Checkpoint, name: str, device: Device, types: _Types) -> Tensor:
    stored = checkpoint.weights[name]
    try:
        with stored.opened() as file:
            weight = ow.from_blocks(file, stored.dtype, stored.shape, device)
    except (ArgumentError, ArgumentTypeError) as error:
        raise ModelError(f"the weight {name} cannot be loaded: {error}") from None
    if weight.ndim < 2 or stored.dtype not in FLOATS:
        return weight
    dtype = (types.quantize and type_on_load(name, stored.shape, types.quantize, checkpoint.config)) or stored.dtype
    if dtype in FLOATS and types.dtype in _HALVES:
        dtype = types.dtype
    if dtype == stored.dtype:
        return weight
    if dtype == "float16" and (largest := ow.max(abs(weight)).item()) > float(np.finfo(np.float16).max):
        raise ModelError(f"{stored.where} holds {largest}, which cannot be stored as float16")
    return weight.astype(dtype) if dtype in FLOATS else ow.quantize(weight, dtype)
