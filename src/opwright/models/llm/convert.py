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
from opwright.models.formats.encodings import ENCODINGS
from opwright.models.formats.gguf_writer import TensorData, check_destination, write_gguf
from opwright.models.formats.stored import StoredTensor
from opwright.models.llm.checkpoint import Checkpoint, open_checkpoint
from opwright.models.llm.recipes import FILE_TYPES, type_in_file
from opwright.models.llm.to_gguf import gguf_architecture, header_of
from opwright.models.llm.weights import gguf_names

_CHUNK_ELEMENTS = 1 << 22
_FLOAT16_MAX = 65504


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
    try:
        checkpoint.check_generation(prompt_tokens=1)
    except ModelError as error:
        warn(f"the GGUF file leaves out a rule: {str(error).removesuffix(REMOVE_THE_KEY)}")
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
        dtype = type_in_file(name, stored.shape, kind, checkpoint.config)
        tensors.append(TensorData(names[name], dtype, stored.shape, chunks(name, dtype)))
    write_gguf(path, metadata, tensors)


def _rows(checkpoint: Checkpoint, name: str) -> Iterator[NDArray[Any]]:
    """A weight's bytes, in chunks of whole heads.

    RoPE pairs dimension i of a head with i + dims / 2 in safetensors, and with its neighbour in GGUF's Llama. So the
    rows of each query and key head are interleaved on the way.
    """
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
