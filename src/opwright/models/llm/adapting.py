"""Applies a LoRA adapter to a checkpoint. Either may be in either format: the slots say where each weight lies."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError, warn
from opwright.models.formats.derived import Derived, Factored, Weight, in_float32
from opwright.models.formats.encodings import FLOATS
from opwright.models.formats.hub import Name, locate_adapter
from opwright.models.formats.lora.adapter import MAGNITUDES, Adapter
from opwright.models.formats.lora.from_gguf import adapter_from_gguf
from opwright.models.formats.lora.from_peft import adapter_from_peft
from opwright.models.formats.stored import StoredTensor
from opwright.models.llm.architecture import EMBEDDING, HEAD, Architecture
from opwright.models.llm.checkpoint import Checkpoint, open_checkpoint, renamed, weights_of
from opwright.models.tokenizers.from_json import OPTIONAL_FILES, RARE_FILES, TOKENIZER

_ENDS = ("embedding", "output")


@dataclass(frozen=True, kw_only=True)
class Adapted(Derived):
    """Read as it is, it is the float32 sum of a matrix and its update."""

    base: Weight
    update: Weight

    @property
    def magnitudes(self) -> Weight | None:
        return self.update.by_row.get(MAGNITUDES) if isinstance(self.update, Factored) else None

    @property
    def has_rounded_base(self) -> bool:
        return self.base.dtype not in FLOATS or isinstance(self.base, Factored)


def open_adapted(model: Name, adapter: Name | None) -> Checkpoint:
    """The adapter is opened first, so that a bad one is refused before the base is fetched."""
    if adapter is None:
        return open_checkpoint(model)
    path = locate_adapter(adapter, (TOKENIZER, *OPTIONAL_FILES, *RARE_FILES))
    opened = adapter_from_peft(path) if path.is_dir() else adapter_from_gguf(path)
    return _adapted(open_checkpoint(model, is_adapted=True), opened)


def _adapted(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """The checkpoint's architecture is changed too, if the adapter adds tokens or unties the head."""
    architecture = checkpoint.architecture
    try:
        if adapter.architecture not in (None, architecture.gguf_name):
            raise ModelError(f"its architecture is {adapter.architecture}, not {architecture.gguf_name}")
        _follow_added_tokens(checkpoint, adapter)
        updates = _placed(architecture, adapter.updates, adapter)
        replacements = _placed(architecture, adapter.replacements, adapter)
        weights = _replaced(checkpoint.weights, replacements, adapter)
        _check_fit(architecture, weights, updates, adapter)
    except ModelError as error:
        base = f", which was made for {adapter.base!r}," if adapter.base else ""
        raise ModelError(f"the adapter {adapter.path}{base} does not fit {checkpoint.path}: {error}") from None
    for name, update in updates.items():
        if adapter.has_magnitudes and not isinstance(update, Factored):
            raise ModelError(f"{update.where}: opwright does not support DoRA on this weight")
        weights[name] = summed(weights[name], update, with_magnitudes=True)
    architecture.tied = weights["output"] is weights["embedding"]
    if architecture.tied:
        del weights["output"]
    has_vocabulary = adapter.path.is_dir() and (adapter.path / TOKENIZER).exists()
    return replace(checkpoint, weights=weights, adapter_vocabulary=adapter.path if has_vocabulary else None)


def summed(base: Weight, update: Weight, with_magnitudes: bool) -> Adapted:
    """With DoRA's magnitudes, each row of the sum is scaled to have that norm."""
    floats = in_float32(base)

    def reader(start: int, stop: int) -> NDArray[Any]:
        rows = floats.read(start, stop) + update.read(start, stop)
        if with_magnitudes and weight.magnitudes:
            rows *= weight.magnitudes.read(start, stop) / np.linalg.norm(rows, axis=-1, keepdims=True)
        return np.asarray(rows)

    by_rows = all(isinstance(each, StoredTensor) or each.by_rows for each in (base, update))
    weight = Adapted("float32", base.shape, (base, update), reader, by_rows, base=base, update=update)
    return weight


def _placed(architecture: Architecture, tensors: Mapping[str, Weight], adapter: Adapter) -> dict[str, Weight]:
    """By the slots' names, and laid out as the base's weights are."""
    is_gguf = adapter.architecture is not None
    kept = tensors if is_gguf else renamed(architecture, tensors, is_multimodal=True)
    if dropped := len(tensors) - len(kept):
        warn(f"{adapter.path}: {dropped} of the adapter's weights lie outside the language model, and are not applied")
    return weights_of(architecture, kept, adapter.path, is_gguf, partial=True)


def _follow_added_tokens(checkpoint: Checkpoint, adapter: Adapter) -> None:
    """PEFT saves the whole embedding and head if training has resized them."""
    architecture = checkpoint.architecture
    tensors = renamed(architecture, adapter.replacements, is_multimodal=True)
    if table := tensors.get(EMBEDDING) or tensors.get(HEAD):
        architecture.vocabulary = checkpoint.settings.store("vocab_size", table.rows)


def _replaced(base: Mapping[str, Weight], replacements: Mapping[str, Weight], adapter: Adapter) -> dict[str, Weight]:
    """The result always has a head. One that is tied is the embedding itself."""
    weights = {**base, **replacements}
    weights.setdefault("output", base["embedding"])
    match [replacements[name] for name in _ENDS if name in replacements]:
        case [table] if "output" not in base and not adapter.copies_tables:
            weights |= dict.fromkeys(_ENDS, table)
        case [StoredTensor() as table, StoredTensor() as head] if table.equals(head):
            weights["output"] = table
    return weights


def _check_fit(
    architecture: Architecture, weights: Mapping[str, Weight], updates: Mapping[str, Weight], adapter: Adapter
) -> None:
    for name in _ENDS:
        if (rows := weights[name].rows) != architecture.vocabulary:
            raise ModelError(f"it has {architecture.vocabulary} tokens, but the base's {name} has {rows}")
    if unknown := updates.keys() - weights.keys():
        raise ModelError(f"{updates[min(unknown)].where} is not in the base")
    # Shapes alone would let an adapter for a shallower model of the same width pass.
    last = max((int(name.split(".")[1]) for name in updates if name.startswith("layers.")), default=0)
    parts = [name.split(".")[2] for name in updates if name.startswith(f"layers.{last}.")]
    for layer in range(last + 1, architecture.depth) if adapter.spans_layers else ():
        if parts and all(f"layers.{layer}.{part}" in weights for part in parts):
            raise ModelError(f"it is for all of {last + 1} layers, and the base has {architecture.depth}")
