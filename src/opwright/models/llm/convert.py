"""Writes a language model as a quantised GGUF file, a few rows at a time."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Device
from opwright.errors import ArgumentTypeError, ModelError, require, warn
from opwright.models.formats.common_keys import REMOVE_THE_KEY
from opwright.models.formats.derived import Weight, chunks, raw_bytes, stored_tensors
from opwright.models.formats.encodings import ENCODINGS, FLOATS
from opwright.models.formats.gguf_writer import TensorData, check_destination, write_gguf
from opwright.models.llm.adapting import Adapted, open_adapted
from opwright.models.llm.checkpoint import Checkpoint
from opwright.models.llm.recipes import FILE_TYPES
from opwright.models.llm.to_gguf import FileTensor, file_type, gguf_layout, setting_metadata, setting_tensors
from opwright.models.llm.vision.convert import mmproj_path, tower_to_write, write_mmproj
from opwright.models.llm.vision.files import TowerSource
from opwright.models.tokenizers.to_gguf import vocabulary_metadata

_CHUNK_ELEMENTS = 1 << 22
_FLOAT16_MAX = 65504
#: Keys that describe a file, and not the model in it.
_STALE = ("split.", "quantize.", "general.alignment")


def convert(
    path_or_hub_id: str | os.PathLike[str],
    output: str | os.PathLike[str],
    quantize: str = "q8_0",
    device: Device | str | None = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Write a language model, given as for `load`, as one GGUF file. The file appears whole or not at all.

    `quantize` is one of llama.cpp's file types, such as "q8_0" or "q4_k_m", or a float dtype. The rounding runs on
    `device`. `progress` is called with the bytes read so far and their total. An `adapter` is merged in first.
    A vision tower goes into a second file, whose name is that of `output` after "mmproj-".
    """
    kind = quantize.lower() if isinstance(quantize, str) else ""
    kind = f"{kind}_m" if f"{kind}_m" in FILE_TYPES else kind
    require(kind in FILE_TYPES, f"quantize must be one of {', '.join(FILE_TYPES)}, not {quantize!r}")
    if not isinstance(output, str | os.PathLike):
        raise ArgumentTypeError(f"output must be a path, not {output!r}")
    place = ow.device(device)
    path = Path(os.path.expanduser(output))
    check_destination(path)
    checkpoint = open_adapted(path_or_hub_id, adapter)
    sources = {stored.source.path for weight in checkpoint.weights.values() for stored in stored_tensors(weight)}
    require(not (path.exists() and any(map(path.samefile, sources))), f"output {str(path)!r} is the model's own file")
    metadata = _metadata(checkpoint)
    tower = tower_to_write(TowerSource(path_or_hub_id, checkpoint), path)
    try:
        if checkpoint.stop_strings:
            warn(f"the GGUF file leaves out a rule: it has no place for stop_strings {checkpoint.stop_strings!r:.80}")
        checkpoint.check_generation(prompt_tokens=1)
    except ModelError as error:
        warn(f"the GGUF file leaves out a rule: {str(error).removesuffix(REMOVE_THE_KEY)}")
    metadata.setdefault("general.name", path.stem.encode(errors="replace").decode())
    layout = _layout(checkpoint, kind)
    metadata |= {"general.file_type": file_type(kind, layout), "general.quantization_version": 2}
    total = sum(each.nbytes for each in checkpoint.weights.values())
    total += sum(each.nbytes for each in tower.tensors.values()) if tower else 0
    done = 0

    def encoded(weights: list[Weight], dtype: str) -> Iterator[NDArray[Any]]:
        nonlocal done
        for weight in weights:
            for rows in chunks(weight, _CHUNK_ELEMENTS):
                yield _encoded(weight, raw_bytes(rows), dtype, place)
                done += rows.nbytes
                if progress:
                    progress(done, total)

    tensors = setting_tensors(checkpoint.settings)
    for each in layout:
        weights = [checkpoint.weights[name] for name in each.weights]
        tensors.append(TensorData(each.name, each.dtype, each.shape, encoded(weights, each.dtype)))
    write_gguf(path, metadata, tensors)
    if tower:
        write_mmproj(tower, mmproj_path(path), kind, encoded)


def _layout(checkpoint: Checkpoint, kind: str) -> list[FileTensor]:
    layout = []
    widened = 0
    for tensor in gguf_layout(checkpoint.architecture, checkpoint.weights, kind):
        weights = [checkpoint.weights[name] for name in tensor.weights]
        dtype = tensor.dtype
        if all(weight.dtype == "mxfp4" for weight in weights):  # any other type would be larger, or round it again
            dtype = "mxfp4"
        elif dtype not in FLOATS and any(isinstance(each, Adapted) and each.has_rounded_base for each in weights):
            dtype = "float16"  # a small update would be rounded back to the base's own codes
            widened += 1
        layout.append(tensor._replace(dtype=dtype))
    if widened:
        warn(
            f"the base is quantised, so the {widened} matrices that the adapter changes are written as float16; "
            f"convert the unquantised base to have them as {kind}"
        )
    return layout


def _metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    architecture = checkpoint.architecture
    metadata = setting_metadata(architecture, checkpoint.settings)
    if file := checkpoint.gguf:
        stale = (*_STALE, "tokenizer.") if checkpoint.adapter_vocabulary else _STALE
        metadata = {key: file.typed(key) for key in file.metadata if not key.startswith(stale)} | metadata
    else:
        _refuse_obstacles(checkpoint)
    if checkpoint.adapter_vocabulary or not file:
        folder = checkpoint.adapter_vocabulary or checkpoint.path
        metadata |= vocabulary_metadata(folder, checkpoint.tokenizer, architecture.vocabulary)
        if checkpoint.suppressed:
            metadata["tokenizer.ggml.suppress_tokens"] = checkpoint.suppressed
    return metadata


def _refuse_obstacles(checkpoint: Checkpoint) -> None:
    architecture = checkpoint.architecture
    obstacles = checkpoint.settings.obstacles + [
        f"llama.cpp has no place for {weight.name!r}"
        for ours, weight in checkpoint.weights.items()
        if ours.rpartition(".")[2] in architecture.unconvertible
    ]
    if obstacles:
        raise ModelError(f"{checkpoint.path}: {obstacles[0]} for {architecture.gguf_name}")


def _encoded(stored: Weight, data: NDArray[np.uint8], dtype: str, device: Device) -> NDArray[np.uint8]:
    old = ENCODINGS[stored.dtype]
    new = ENCODINGS[dtype]
    try:
        # One block to a row, so that the same kernels serve every matrix.
        x = ow.from_blocks(data, stored.dtype, (data.size // old.block_bytes, old.block_size), device)
    except ArgumentTypeError as error:
        raise ModelError(f"{stored.where} cannot be loaded: {error}") from None
    x = (ow.dequantize(x) if old.block_size > 1 else x).reshape(-1, new.block_size)
    largest = ow.max(abs(x.reshape(-1))).item()
    if not largest <= (np.finfo(np.float32).max if dtype in (stored.dtype, "float32", "bfloat16") else _FLOAT16_MAX):
        raise ModelError(f"{stored.where} holds {largest}, which cannot be stored as {dtype}")
    return data if dtype == stored.dtype else ow.to_blocks(x, dtype)
