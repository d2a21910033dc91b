"""Takes apart the weights that run as several tensors, so that none is rounded again or widened to float32.

A part is named by its matrix and a suffix. blocks/products.py multiplies by them.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from opwright.models.formats.derived import Derived, Factored, Weight, chunks
from opwright.models.formats.lora.adapter import MAGNITUDES
from opwright.models.llm.adapting import Adapted, summed
from opwright.models.llm.blocks.experts import is_expert
from opwright.models.llm.blocks.products import GAINS
from opwright.models.llm.checkpoint import Checkpoint
from opwright.models.llm.weights import Slot

_CHUNK_ELEMENTS = 1 << 22


def in_parts(checkpoint: Checkpoint) -> Checkpoint:
    weights = {}
    slots = {}
    for name, weight in checkpoint.weights.items():
        slot = checkpoint.slots[name]
        for suffix, part in _parts(weight, slot).items():
            weights[name + suffix] = part
            if suffix or isinstance(part, Adapted):
                slots[name + suffix] = slot._replace(name=slot.name + suffix, shape=part.shape, exact=True)
    if weights.get("output") is weights["embedding"]:  # only their updates differ
        del weights["output"]
        checkpoint.architecture.tied = True
    return replace(checkpoint, weights=weights, part_slots=slots)


def _parts(weight: Weight, slot: Slot) -> dict[str, Weight]:
    is_embedding = slot.name == "embedding"
    is_multiplied = bool(slot.used) and not is_embedding and (len(slot.shape) == 2 or is_expert(slot.name))
    if isinstance(weight, Adapted) and isinstance(weight.update, Factored) and (is_multiplied or is_embedding):
        parts = {**_parts(weight.base, slot), **weight.update.by_row, **weight.update.shared}
        if magnitudes := parts.pop(MAGNITUDES, None):
            parts[GAINS] = _gains(weight, magnitudes)
        return parts
    if isinstance(weight, Factored) and is_multiplied:
        return {**weight.by_row, **weight.shared}
    return {"": weight}


def _gains(weight: Adapted, magnitudes: Weight) -> Derived:
    """What DoRA multiplies each output by."""

    def reader(start: int, stop: int) -> NDArray[np.float32]:
        rows = chunks(summed(weight.base, weight.update, with_magnitudes=False), _CHUNK_ELEMENTS)
        norms = np.concatenate([np.linalg.norm(some, axis=-1) for some in rows])
        return np.asarray(magnitudes.read()[..., 0] / norms)

    return Derived("float32", weight.shape[:-1], (weight,), reader, by_rows=False)
