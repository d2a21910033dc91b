"""An adapter's changes to a base model, whichever format holds them. They are read only when they are loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.derived import Factored, Weight, changed, in_float32
from opwright.models.formats.encodings import ENCODINGS, FLOATS
from opwright.models.formats.stored import StoredTensor

#: The parts of an update, `b @ a`: `a` is [rank, inputs], and `b` is [outputs, rank] with the adapter's scale in it.
LORA_A = "_lora_a"
LORA_B = "_lora_b"
#: DoRA's part, [outputs, 1]: the norm that each row has after the update.
MAGNITUDES = "_magnitudes"


class _Update(Factored):
    @property
    def where(self) -> str:
        return f"the matrix that {self.name!r} updates"


@dataclass(frozen=True)
class Adapter:
    """Its keys are the names that the base's tensors have in the adapter's own format."""

    path: Path
    #: What is added to each matrix.
    updates: Mapping[str, Factored]
    #: Tensors that take the place of the base's, such as trained norms and PEFT's `modules_to_save`.
    replacements: Mapping[str, StoredTensor]
    #: GGUF's name for the base's architecture. PEFT gives none.
    architecture: str | None = None
    #: What its files call the base, for messages.
    base: str = ""
    #: Whether it was made for all the layers of its base.
    spans_layers: bool = False
    #: Whether it trained a copy of the embedding or the head, so that replacing one of a tied pair leaves the other.
    copies_tables: bool = False

    def __post_init__(self) -> None:
        if not self.updates:
            raise ModelError(f"the adapter {self.path} holds no LoRA factors")

    @property
    def has_magnitudes(self) -> bool:
        return any(MAGNITUDES in update.by_row for update in self.updates.values())


def factors(tensors: dict[str, StoredTensor], a_name: str, b_name: str) -> tuple[Weight, Weight]:
    """Remove a pair of low-rank factors, of which at least one is there."""
    for name, other in ((a_name, b_name), (b_name, a_name)):
        if name not in tensors:
            raise ModelError(f"{tensors[other].where} lacks its other factor, {name!r}")
        if len(tensors[name].shape) not in (2, 3) or 0 in tensors[name].shape:
            raise ModelError(f"{tensors[name].where} has shape {tensors[name].shape}, and must be a matrix")
    return floats(tensors.pop(a_name)), floats(tensors.pop(b_name))


def floats(tensor: StoredTensor) -> Weight:
    if tensor.dtype not in FLOATS and ENCODINGS[tensor.dtype].block_size == 1:
        raise ModelError(f"{tensor.where} has dtype {tensor.dtype}, which is not supported in an adapter")
    return in_float32(tensor)


def transposed(matrix: Weight) -> Weight:
    return changed(matrix, np.transpose, matrix.shape[::-1])


def update(a: Weight, b: Weight, scale: float, magnitudes: Weight | None = None) -> Factored:
    """The factors of experts have a first axis for the expert."""
    if (*b.shape[:-2], b.shape[-1]) != a.shape[:-1]:
        raise ModelError(f"{b.where} has shape {b.shape}, which does not fit its other factor's {a.shape}")
    scaled = changed(b, lambda data: data * np.float32(scale))
    by_row = {LORA_B: scaled}
    if magnitudes:
        if magnitudes.shape != b.shape[:-1]:
            raise ModelError(f"{magnitudes.where} has shape {magnitudes.shape}, and must have {b.shape[:-1]}")
        by_row[MAGNITUDES] = changed(magnitudes, lambda data: data[..., None], (*magnitudes.shape, 1))

    def reader(start: int, stop: int) -> NDArray[Any]:
        return np.asarray(scaled.read(start, stop) @ (a.read(start, stop) if len(a.shape) > 2 else a.read()))

    return _Update("float32", (*b.shape[:-1], a.shape[-1]), (b, a), reader, by_row=by_row, shared={LORA_A: a})
