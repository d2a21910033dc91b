"""Turns a model's stored tensors into values: small ones on the host, and the others on the device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from math import prod
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

import opwright as ow
from opwright.errors import Error, ModelError, OutOfMemoryError
from opwright.frontends.onnx import halves
from opwright.frontends.onnx.files import OWN_FILE, Source, regular_file
from opwright.frontends.onnx.values import CODED, PLAIN, SMALL, Array, Value, holder, numpy_dtype, upload


class Weights:
    def __init__(self, source: Source, device: ow.Device, float_dtype: str, folder: str | None = None) -> None:
        """External data lies in `folder`, or else beside the model's file."""
        self._file = source.file
        self._path = source.path
        self._folder = Path(folder) if folder else source.path and source.path.parent
        self._device = device
        self._float_dtype = float_dtype
        #: What has been read from files, so that a function's calls share it, and no file is needed after loading.
        self._loaded: dict[bytes, Value] = {}

    def dense(self, proto: Any) -> Value:
        with _about(proto.name):
            if any(extent < 0 for extent in proto.dims):
                raise ModelError(f"its shape is {list(proto.dims)}")
            if proto.data_location != TensorProto.EXTERNAL:
                return self._placed(_array(proto))
            key = proto.SerializeToString()
            if key not in self._loaded:
                self._loaded[key] = self._from_file(proto)
            return self._loaded[key]

    def sparse(self, proto: Any) -> Value:
        values, indices = (self.dense(part).read() for part in (proto.values, proto.indices))
        with _about(proto.values.name):
            shape = tuple(proto.dims)
            array = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            if np.any(indices < 0):
                raise ModelError("it has a negative index")
            array.reshape(-1)[np.ravel_multi_index(indices.T, array.shape) if indices.ndim == 2 else indices] = values
            return self._placed(array)

    def _placed(self, array: Array) -> Value:
        value = Value(array)
        if array.size <= SMALL or value.is_text:
            return value
        return self._narrowed(upload(array, self._device), value.type)

    def _narrowed(self, x: ow.Tensor, type: int) -> Value:
        return Value(halves.weight(x, self._float_dtype), type)

    def _from_file(self, proto: Any) -> Value:
        entries = {entry.key: entry.value for entry in proto.external_data}
        bits = CODED.get(proto.data_type) or 8 * numpy_dtype(proto.data_type).itemsize
        size = -(-prod(proto.dims) * bits // 8)
        offset = int(entries.get("offset") or 0)
        if int(entries.get("length") or size) != size:
            raise ModelError(f"its shape {list(proto.dims)} takes {size:,} bytes, and it has {entries['length']}")
        with self._holder(entries) as file:
            if not 0 <= offset <= file.seek(0, os.SEEK_END) - size:
                raise ModelError(f"its {size:,} bytes from {offset:,} on lie past the end of their file")
            file.seek(offset)
            if proto.data_type in PLAIN and prod(proto.dims) > SMALL:
                x = ow.from_blocks(
                    file, PLAIN[proto.data_type], tuple(proto.dims), holder(proto.data_type, self._device)
                )
                return self._narrowed(x, proto.data_type)
            whole = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=file.read(size))
        return self._placed(_array(whole))

    @contextmanager
    def _holder(self, entries: dict[str, str]) -> Iterator[BufferedIOBase]:
        if OWN_FILE in entries and self._file:
            yield self._file
        else:
            with regular_file(self._external(entries.get("location", ""))) as file:
                yield file

    def _external(self, location: str) -> Path:
        if self._folder is None:
            raise ModelError(f"it is stored in {location!r}, so the model must be given by its path")
        spelled = PureWindowsPath(location)  # which takes either slash
        path = self._folder / location
        # In Hugging Face's cache, a model and its data are both links into one other folder.
        homes = [self._folder.resolve(), *([self._path.resolve().parent] if self._path else [])]
        if spelled.anchor or ".." in spelled.parts or not any(map(path.resolve().is_relative_to, homes)):
            raise ModelError(f"it is stored in {location!r}, which is outside the model's folder")
        return path


def _array(proto: Any) -> Array:
    numpy_dtype(proto.data_type)  # raises unless it is a type
    array: Array = numpy_helper.to_array(proto)
    return array


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"the tensor {name!r}: {error}") from None
    except MemoryError:
        raise OutOfMemoryError(f"the host has no room for the tensor {name!r}") from None
    except (IndexError, OSError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"the tensor {name!r} is damaged: {error}") from None
