"""Writes a vision tower as an mmproj file, which llama.cpp reads too."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from opwright.errors import ModelError, warn
from opwright.models.formats.derived import Weight
from opwright.models.formats.gguf_writer import TensorData, check_destination, write_gguf
from opwright.models.llm.recipes import FILE_TYPES
from opwright.models.llm.vision.files import TowerFiles, TowerSource

#: Gives weights' bytes in a dtype.
Encode = Callable[[list[Weight], str], Iterator[NDArray[Any]]]


def mmproj_path(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def tower_to_write(source: TowerSource, output: Path) -> TowerFiles | None:
    """The language model is worth having without its tower, so a fault in that is only a warning."""
    try:
        files = source.open()
    except ModelError as error:
        warn(f"no mmproj file is written, so the model will take no images: {error}")
        return None
    if files is None or (mmproj_path(output).exists() and mmproj_path(output).samefile(files.path)):
        return None
    check_destination(mmproj_path(output))
    return files


def write_mmproj(files: TowerFiles, path: Path, kind: str, encode: Encode) -> None:
    """`kind` is the language model's file type. A tower is small and suffers from rounding, so it stays in floats."""
    kind = kind if kind in ("float32", "bfloat16") else "float16"
    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.file_type": FILE_TYPES[kind],
        "clip.has_vision_encoder": True,
        "clip.projector_type": files.family.projector,
        **files.settings.metadata(),
    }
    tensors = []
    for name, weight in files.tensors.items():
        dtype = kind if len(weight.shape) == 2 and "position_embd" not in name else "float32"
        tensors.append(TensorData(name, dtype, weight.shape, encode([weight], dtype)))
    write_gguf(path, metadata, tensors)
