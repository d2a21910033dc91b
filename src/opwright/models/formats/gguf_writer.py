"""Write GGUF files of version 3, atomically and one chunk at a time."""

import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, ArgumentTypeError, ModelError, require
from opwright.models.formats.atomic import replacing
from opwright.models.formats.encodings import ENCODINGS, has_whole_blocks, stored_bytes
from opwright.models.formats.gguf_header import ARRAY, DEFAULT_ALIGNMENT, MAGIC, NUMBERS, STRING

_KINDS = {np.dtype(form): kind for kind, form in NUMBERS.items()}
_MAX_NAME_BYTES, _MAX_RANK = 63, 4  # what ggml loads


class TensorData(NamedTuple):
    """A tensor to write. `data` is its stored form, as one array or as an iterable of consecutive chunks."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[Any] | Iterable[NDArray[Any]]


def write_gguf(path: str | os.PathLike[str], metadata: Mapping[str, Any], tensors: Sequence[TensorData]) -> None:
    """Write a file that appears whole or not at all.

    A NumPy value keeps its type. Python's int is stored as u32 where it fits, a list of ints as i32, and float as f32,
    which are the types that llama.cpp asks for.
    """
    path = Path(path)
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    require(
        isinstance(alignment, int | np.uint32) and 0 < alignment < 1 << 32 and int(alignment).bit_count() == 1,
        f"general.alignment must be a u32 power of two, not {alignment!r}",
    )
    check_destination(path)
    header = _header(metadata, tensors, int(alignment))
    try:
        with replacing(path) as file:
            file.write(header)
            file.write(bytes(-file.tell() % int(alignment)))
            for tensor in tensors:
                _write_data(file, tensor)
                file.write(bytes(-file.tell() % int(alignment)))
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from error


def check_destination(path: Path) -> None:
    """Refuse a bad path before any work. The final rename would replace a device or a pipe with a plain file."""
    try:
        exists = path.exists()
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror}") from None
    if exists and not path.is_file():
        raise ModelError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")
    if not os.path.isdir(path.parent):
        raise ModelError(f"cannot write {path}: there is no folder {path.parent}")


def _header(metadata: Mapping[str, Any], tensors: Sequence[TensorData], alignment: int) -> bytes:
    parts = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        kind, data = _encode(key, value)
        parts += [_string(key), struct.pack("<I", kind), data]
    offset = 0
    names = set()
    for name, dtype, shape, _ in tensors:
        require(name not in names, f"tensor {name!r} appears twice")
        require(len(name.encode()) <= _MAX_NAME_BYTES, f"tensor name {name!r} is over {_MAX_NAME_BYTES} bytes")
        require(dtype in ENCODINGS and ENCODINGS[dtype].ggml_id is not None, f"{name!r}: GGUF has no dtype {dtype!r}")
        require(
            len(shape) <= _MAX_RANK and min(shape, default=0) >= 0 and has_whole_blocks(dtype, shape),
            f"{name!r}: GGUF cannot hold {dtype} of shape {shape}",
        )
        names.add(name)
        record = struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), ENCODINGS[dtype].ggml_id, offset)
        parts += [_string(name), record]
        offset += stored_bytes(dtype, shape)
        offset += -offset % alignment
    return b"".join(parts)


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _encode(key: str, value: Any) -> tuple[int, bytes]:
    """A value's type and its bytes."""
    if isinstance(value, str):
        return STRING, _string(value)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return ARRAY, struct.pack("<IQ", STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, list | tuple) and all(isinstance(item, list | tuple | np.ndarray) for item in value):
        return ARRAY, struct.pack("<IQ", ARRAY, len(value)) + b"".join(_encode(key, item)[1] for item in value)
    array = value if isinstance(value, np.ndarray | np.generic) else _narrow(np.asarray(value))
    if array.dtype not in _KINDS or array.ndim > 1:
        raise ArgumentTypeError(f"metadata {key!r}: GGUF cannot hold {value!r}")
    if array.ndim == 0:
        return _KINDS[array.dtype], array.tobytes()
    return ARRAY, struct.pack("<IQ", _KINDS[array.dtype], array.size) + array.tobytes()


def _narrow(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    if array.dtype.kind == "i":
        for dtype in (np.int32,) if array.ndim else (np.uint32, np.int32):
            if (array.astype(dtype) == array).all():
                return array.astype(dtype)
    return array


def _write_data(file: BinaryIO, tensor: TensorData) -> None:
    written = 0
    carrier = np.dtype(ENCODINGS[tensor.dtype].carrier)
    for chunk in [tensor.data] if isinstance(tensor.data, np.ndarray) else tensor.data:
        if chunk.dtype not in (carrier, np.uint8):
            raise ArgumentTypeError(
                f"{tensor.name!r}: {tensor.dtype} data must be {carrier} or raw bytes, not {chunk.dtype}"
            )
        written += file.write(chunk.ravel().view(np.uint8).data)
    expected = stored_bytes(tensor.dtype, tensor.shape)
    if written != expected:
        raise ArgumentError(f"{tensor.name!r}: {tensor.dtype} {tensor.shape} takes {expected} bytes, not {written}")
