"""Puts a language model's weights on a device."""

import os
import warnings
from collections.abc import Sequence

import numpy as np

import opwright as ow
from opwright import Device, Tensor
from opwright.errors import ArgumentTypeError, ModelError, OutOfMemoryError
from opwright.models.formats.encodings import FLOATS, has_whole_blocks
from opwright.models.formats.stored import StoredTensor
from opwright.models.llm.architectures.llama import Llama
from opwright.models.llm.checkpoint import Checkpoint, open_checkpoint
from opwright.models.llm.model import LanguageModel

#: The types that weights can be rounded to, each with the type for rows that are not whole blocks of it.
QUANTIZED: dict[str, str | None] = {
    **dict.fromkeys(("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")),
    **{"q6_k": "q8_0", "q5_k": "q5_1", "q4_k": "q5_0"},
}
#: A device keeps room for the KV cache of this many tokens, and for the activations of a call with this many.
_CACHED_TOKENS = 4096
_CALL_TOKENS = 512


def load_language(
    path_or_hub_id: str | os.PathLike[str], place: Device, quantize: str | None, fallback: bool
) -> LanguageModel:
    checkpoint = open_checkpoint(path_or_hub_id)
    if quantize == "auto":
        quantize = None if checkpoint.is_gguf else "q8_0"
    cache_dtype = "float16" if checkpoint.is_gguf or quantize else "float32"
    if fallback and os.environ.get("OPWRIGHT_NO_FALLBACK", "") in ("", "0") and place.name != "cpu":
        weights, reasons = _spread(checkpoint, place, quantize, np.dtype(cache_dtype).itemsize)
    else:
        weights = {name: _weight(name, stored, place, quantize) for name, stored in checkpoint.weights.items()}
        reasons = []
    network = Llama(checkpoint.config, weights)
    network.fallback, network.reasons = fallback, tuple(reasons)
    if reasons:
        warnings.warn(f"load: {'; '.join(reasons)}", ow.FallbackWarning, stacklevel=3)
    return LanguageModel(checkpoint, network, place, cache_dtype)


def _spread(
    checkpoint: Checkpoint, device: Device, quantize: str | None, cache_itemsize: int
) -> tuple[dict[str, Tensor], list[str]]:
    """Fill the device with the first layers, then the output, then the embedding. The rest goes to the CPU.

    Only an allocation tells how much is free, so the room that running needs is really held until all is loaded.
    """
    config = checkpoint.config
    cpu = ow.device("cpu")
    half_cache = config.kv_heads * config.head_dim * min(config.context, _CACHED_TOKENS) * cache_itemsize
    row = 4 * min(config.context, _CALL_TOKENS)
    activations = [row * config.ffn] * 3 + [row * config.width] * 6 + [4 * config.vocabulary] * 4
    weights: dict[str, Tensor] = {}
    held: list[Tensor] = []

    def put(names: list[str], place: Device, room: Sequence[int] = ()) -> str:
        """Load all of these, or else none and say why."""
        try:
            spare = [ow.zeros(size // 2, dtype="int16", device=device) for size in room]
            weights.update({name: _weight(name, checkpoint.weights[name], place, quantize) for name in names})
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
        if cause := cause or put(names, device, [half_cache] * 2):
            put(names, cpu)
            reasons = reasons or [f"layers {layer} to {config.layers - 1} moved to cpu: {cause}"]
    for names in [["norm", "embedding"]] if config.tied_embeddings else [["norm", "output"], ["embedding"]]:
        if cause := put(names, device) if held else cause:
            put(names, cpu)
            reasons.append(f"{names[-1]} moved to cpu: {cause}")
    return weights, reasons


def _weight(name: str, stored: StoredTensor, device: Device, quantize: str | None) -> Tensor:
    try:
        weight = ow.from_blocks(stored.read().reshape(-1).view(np.uint8), stored.dtype, stored.shape, device)
    except ArgumentTypeError as error:
        raise ModelError(f"the weight {name} cannot be loaded: {error}") from None
    if weight.ndim < 2 or weight.dtype not in FLOATS:
        return weight
    while quantize and not has_whole_blocks(quantize, weight.shape):
        quantize = QUANTIZED[quantize]
    return ow.quantize(weight, quantize) if quantize else weight
