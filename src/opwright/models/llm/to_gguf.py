"""An architecture's settings and weights as the GGUF file that llama.cpp reads."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from opwright.models.formats.gguf_writer import TensorData
from opwright.models.llm.architecture import Architecture
from opwright.models.llm.checkpoint import scopes
from opwright.models.llm.recipes import FILE_TYPES, type_in_file
from opwright.models.llm.settings import Settings
from opwright.models.llm.weights import Slot

#: llama.cpp's number for a file with MXFP4 experts, and q8_0 elsewhere.
_MXFP4_MOE = 38


class FileTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    #: Our names of the weights whose rows it holds.
    weights: list[str]


def setting_metadata(architecture: Architecture, settings: Settings) -> dict[str, Any]:
    name = architecture.gguf_name
    values = settings.revised if settings.is_gguf else settings.metadata | settings.revised
    return {"general.architecture": name} | {f"{name}.{key}": value for key, value in values.items()}


def setting_tensors(settings: Settings) -> list[TensorData]:
    return [TensorData(name, "float32", values.shape, values) for name, values in settings.vectors.items()]


def file_type(kind: str, tensors: Iterable[FileTensor]) -> int:
    """`general.file_type`"""
    return _MXFP4_MOE if kind == "q8_0" and any(each.dtype == "mxfp4" for each in tensors) else FILE_TYPES[kind]


def gguf_layout(architecture: Architecture, present: Container[str], kind: str) -> Iterator[FileTensor]:
    """The tensors that hold the weights which are `present`."""
    for scope in scopes(architecture):
        by_tensor: dict[str, list[Slot]] = {}
        for slot in scope.slots:
            if scope.ours + slot.name in present:
                by_tensor.setdefault(f"{scope.in_gguf}{slot.sources(is_gguf=True)[0]}", []).append(slot)
        for name, slots in by_tensor.items():
            weights = [scope.ours + slot.name for slot in slots]
            shape = (sum(slot.shape[0] for slot in slots), *slots[0].shape[1:])
            yield FileTensor(name, type_in_file(architecture, weights[0], slots[0], kind), shape, weights)
