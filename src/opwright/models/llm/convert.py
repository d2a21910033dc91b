"""Writes a language model as a quantised GGUF file, a few rows at a time."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Device
from opwright.errors import ArgumentTypeError, ModelError, require
from opwright.models.formats.encodings import ENCODINGS, has_whole_blocks
from opwright.models.formats.gguf_writer import TensorData, check_destination, write_gguf
from opwright.models.formats.stored import StoredTensor
from opwright.models.llm.checkpoint import Checkpoint, gguf_names, open_checkpoint
from opwright.models.llm.config import Config
from opwright.models.llm.placing import QUANTIZED
from opwright.models.llm.to_gguf import gguf_architecture, header_of

#: What `quantize` may be, each with llama.cpp's number for a file of that type.
FILE_TYPES = {
    **{"q8_0": 7, "q6_k": 18, "q5_k_m": 17, "q5_1": 9, "q5_0": 8, "q4_k_m": 15, "q4_1": 3, "q4_0": 2, "iq4_nl": 25},
    **{"float16": 1, "bfloat16": 32, "float32": 0},
}
_CHUNK_ELEMENTS = 1 << 22
_LARGEST_HALF = 65504


def convert(
    path_or_hub_id: str | os.PathLike[str],
    output: str | os.PathLike[str],
    quantize: str = "q8_0",
    device: Device | str | None = None,
    *,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Write a language model, given as for `load`, as one GGUF file. The file appears whole or not at all.

    `quantize` is one of llama.cpp's file types, such as "q8_0" or "q4_k_m", or a float dtype. The rounding runs on
    `device`. `progress` is called with the bytes read so far and their total.
    """
    kind = quantize.lower() if isinstance(quantize, str) else ""
    kind = f"{kind}_m" if f"{kind}_m" in FILE_TYPES else kind
    require(kind in FILE_TYPES, f"quantize must be one of {', '.join(FILE_TYPES)}, not {quantize!r}")
    if not isinstance(output, str | os.PathLike):
        raise ArgumentTypeError(f"output must be a path, not {output!r}")
    place = ow.device(device)
    path = Path(os.path.expanduser(output))
    check_destination(path)
    checkpoint = open_checkpoint(path_or_hub_id)
    sources = {stored.source.path for stored in checkpoint.weights.values()}
    require(not (path.exists() and any(map(path.samefile, sources))), f"output {str(path)!r} is the model's own file")
    metadata, tensors = header_of(checkpoint)
    metadata.setdefault("general.name", path.stem.encode(errors="replace").decode())
    metadata |= {"general.file_type": FILE_TYPES[kind], "general.quantization_version": 2}
    names = gguf_names(checkpoint.config)
    total = sum(each.nbytes for each in checkpoint.weights.values())
    done = 0

    def chunks(name: str, dtype: str) -> Iterator[NDArray[Any]]:
        nonlocal done
        for rows in _rows(checkpoint, name):
            yield _encoded(checkpoint.weights[name], rows, dtype, place)
            done += rows.nbytes
            if progress:
                progress(done, total)

    for name, stored in checkpoint.weights.items():
        dtype = _fitting(_wanted(name, kind, checkpoint.config), stored.shape)
        tensors.append(TensorData(names[name], dtype, stored.shape, chunks(name, dtype)))
    write_gguf(path, metadata, tensors)


def _wanted(name: str, kind: str, config: Config) -> str:
    """As in llama.cpp's files of the same name, the matrices whose errors cost most get more bits."""
    usual = kind.removesuffix("_m")
    if kind == "q8_0" or ENCODINGS[usual].block_size == 1:
        return kind
    if not name.startswith("layers."):
        return "q6_k" if name == "output" or config.tied_embeddings else usual
    layer = int(name.split(".")[1])
    part = name.split(".")[2]
    eighth = config.layers // 8
    if kind.endswith("_m") and part in ("v", "down"):
        inner = eighth <= layer < 7 * config.layers // 8
        return usual if inner and (layer - eighth) % 3 != 2 else "q6_k"
    shared_values = part == "v" and config.heads >= 4 * config.kv_heads
    return "q5_k" if kind == "iq4_nl" and (shared_values or (part == "down" and layer < eighth)) else usual


def _fitting(dtype: str, shape: tuple[int, ...]) -> str:
    if len(shape) == 1:
        return "float32"
    narrower = QUANTIZED.get(dtype) or dtype
    return next(each for each in (dtype, narrower, "float16") if has_whole_blocks(each, shape))


def _rows(checkpoint: Checkpoint, name: str) -> Iterator[NDArray[Any]]:
    """Whole heads at a time, since GGUF's Llama has the two halves of each query and key head interleaved."""
    config = checkpoint.config
    stored = checkpoint.weights[name]
    interleaves = config.rope_style == "halves" and gguf_architecture(config) == "llama"
    order = np.arange(config.head_dim)
    order[: config.rope_dims] = np.arange(config.rope_dims).reshape(2, -1).T.ravel()
    step = max(_CHUNK_ELEMENTS // (stored.shape[-1] * config.head_dim), 1) * config.head_dim
    for start in range(0, stored.rows, step):
        rows = stored.read(start, min(start + step, stored.rows))
        if interleaves and name.endswith((".q", ".k", ".q_bias", ".k_bias")):
            rows = rows.reshape(-1, config.head_dim, *rows.shape[1:])[:, order]
        yield np.ascontiguousarray(rows).reshape(-1).view(np.uint8)


def _encoded(stored: StoredTensor, data: NDArray[np.uint8], dtype: str, device: Device) -> NDArray[np.uint8]:
    old, new = ENCODINGS[stored.dtype], ENCODINGS[dtype]
    try:
        # One block to a row, so that the same kernels serve every matrix.
        x = ow.from_blocks(data, stored.dtype, (data.size // old.block_bytes, old.block_size), device)
    except ArgumentTypeError as error:
        raise ModelError(f"{stored.where} cannot be loaded: {error}") from None
    x = (ow.dequantize(x) if old.block_size > 1 else x).reshape(-1, new.block_size)
    largest = ow.max(abs(x.reshape(-1))).item()
    if not largest <= (np.finfo(np.float32).max if dtype in (stored.dtype, "float32", "bfloat16") else _LARGEST_HALF):
        raise ModelError(f"{stored.where} holds {largest}, which cannot be stored as {dtype}")
    return data if dtype == stored.dtype else ow.to_blocks(x, dtype)
