"""Reads a model's file without its weights, which then go from the file to the device a little at a time.

protobuf would hold the file twice over. So this first walks the wire format, and gives each large tensor an entry that
says where its bytes are, as external data has.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from opwright.errors import ArgumentTypeError, ModelError, type_name

#: The key in a tensor's `external_data` that marks bytes which lie in the model's own file.
OWN_FILE = "opwright.own_file"
#: Smaller messages are left as they are.
_LARGE = 4096
#: protobuf's own limit on the nesting of messages.
_DEEPEST = 100
#: The ways from a model to its tensors: for each kind of message, the kind of some fields, by their numbers.
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_LFS_POINTER = b"version https://git-lfs"
_DATA_TYPE = 2
_RAW_DATA = 9
#: The packed fields that have the same bytes as `raw_data`, and for which element type.
_PACKED = {4: onnx.TensorProto.FLOAT, 10: onnx.TensorProto.DOUBLE}
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


class Source(NamedTuple):
    """A model that is being loaded."""

    proto: Any
    #: These are None if it came as a message, and `path` also if it came as bytes.
    file: BufferedIOBase | None
    path: Path | None


@contextmanager
def opened(model: Any) -> Iterator[Source]:
    if isinstance(model, onnx.ModelProto):
        yield Source(_checked(model, "the model"), None, None)
    elif isinstance(model, bytes | bytearray | memoryview):
        data = bytes(model)
        yield Source(_parsed(data, "the model"), BytesIO(data), None)
    elif isinstance(model, str | os.PathLike):
        path = Path(model)
        with regular_file(path) as file:
            if not os.fstat(file.fileno()).st_size:
                raise ModelError(f"{path} is empty")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                proto = _parsed(mapped, str(path))
            yield Source(proto, file, path)
    else:
        raise ArgumentTypeError(f"the model must be a path, bytes or an onnx.ModelProto, not {type_name(model)}")


def regular_file(path: Path) -> BufferedIOBase:
    try:
        if not path.is_file():
            raise ModelError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        return path.open("rb")
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


def _parsed(data: Any, name: str) -> Any:
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"{name} is a Git LFS pointer, not the model: fetch it with `git lfs pull`")
    try:
        return _checked(onnx.ModelProto.FromString(_stripped(data, 0, len(data), "model", 0)), name)
    except (DecodeError, IndexError, UnicodeError) as error:
        cause = "it ends too soon" if isinstance(error, IndexError) else error
        raise ModelError(f"{name} is damaged, nested too deep, or not an ONNX model: {cause}") from None


def _checked(proto: Any, name: str) -> Any:
    for part, present in (("graph", proto.HasField("graph")), ("opset", proto.opset_import)):
        if not present:
            raise ModelError(f"{name} is damaged or not an ONNX model: it has no {part}")
    return proto


class _Field(NamedTuple):
    number: int
    sized: bool
    #: Where it begins, where its content does, and where both end.
    start: int
    content: int
    end: int


def _varint(data: Any, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise DecodeError("a number is too long")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)


def _fields(data: Any, at: int, end: int) -> Iterator[_Field]:
    while at < end:
        tag, content = _varint(data, at)
        kind = tag & 7
        if kind not in (_VARINT, _FIXED64, _SIZED, _FIXED32) or tag < 8:
            raise DecodeError(f"byte {at} begins no field")
        if kind == _SIZED:
            size, content = _varint(data, content)
        else:
            size = _varint(data, content)[1] - content if kind == _VARINT else 8 if kind == _FIXED64 else 4
        if content + size > end:
            raise IndexError
        yield _Field(tag >> 3, kind == _SIZED, at, content, content + size)
        at = content + size


def _stripped(data: Any, start: int, end: int, kind: str, depth: int) -> bytes:
    """A message, without the bytes of the large tensors in it."""
    if depth > _DEEPEST:
        raise DecodeError(f"messages are nested more than {_DEEPEST} deep")
    if kind == "tensor":
        return _stripped_tensor(data, start, end)
    parts = []
    copied = start
    for field in _fields(data, start, end):
        if field.sized and field.end - field.content > _LARGE and field.number in _PATHS[kind]:
            inner = _stripped(data, field.content, field.end, _PATHS[kind][field.number], depth + 1)
            parts += [data[copied : field.start], _encoded(field.number << 3 | _SIZED), _encoded(len(inner)), inner]
            copied = field.end
    return b"".join([*parts, data[copied:end]])


def _stripped_tensor(data: Any, start: int, end: int) -> bytes:
    element_type = None
    for field in _fields(data, start, end):
        if field.number == _DATA_TYPE and not field.sized:
            element_type = _varint(data, field.content)[0]
        is_raw = field.number == _RAW_DATA or (field.number in _PACKED and _PACKED[field.number] == element_type)
        if is_raw and field.sized and end - field.end < _LARGE < field.end - field.content:
            entries = {OWN_FILE: "", "offset": field.content, "length": field.end - field.content}
            place = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            for key, value in entries.items():
                place.external_data.add(key=key, value=str(value))
            return b"".join([data[start : field.start], data[field.end : end], place.SerializeToString()])
    return bytes(data[start:end])
