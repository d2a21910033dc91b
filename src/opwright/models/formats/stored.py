"""Tensors that lie in a file."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError, OutOfMemoryError, OutOfRangeError
from opwright.models.formats.encodings import ENCODINGS, has_whole_blocks, stored_bytes
from opwright.models.formats.sources import Source, open_source

MAX_RANK = 8
_COMPARED_BYTES = 1 << 22


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, with its shape in NumPy order. It holds no data and keeps no file open."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    source: Source
    offset: int

    def __post_init__(self) -> None:
        if not has_whole_blocks(self.dtype, self.shape):
            block = ENCODINGS[self.dtype].block_size
            raise ModelError(f"{self.where} has shape {self.shape}, but {self.dtype} rows come in blocks of {block}")
        if math.prod(filter(None, self.shape)) >= 1 << 56:  # an empty tensor's other extents must fit NumPy too
            raise ModelError(f"{self.where} has the impossible shape {self.shape}")
        end = self.offset + self.nbytes
        if end > max(self.offset, self.source.size):
            raise ModelError(f"{self.where} ends at byte {end} of {self.source.size}: the file is cut off")

    @property
    def where(self) -> str:
        """The start of an error message about this tensor."""
        return f"{self.source.path}: tensor {self.name!r}"

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.dtype, self.shape)

    @property
    def rows(self) -> int:
        """The extent of the first axis. A vector or a scalar is a single row."""
        return self.shape[0] if len(self.shape) > 1 else 1

    def read(self, start_row: int = 0, stop_row: int | None = None) -> NDArray[Any]:
        """Read rows into a new array.

        bfloat16 comes as uint16 bits. A quantised type comes as uint8, with the last axis counting bytes.
        """
        stop_row = self.rows if stop_row is None else stop_row
        if not 0 <= start_row <= stop_row <= self.rows:
            raise OutOfRangeError(f"rows [{start_row}, {stop_row}) lie outside the {self.rows} of {self.name!r}")
        if len(self.shape) > 1:
            shape = (stop_row - start_row, *self.shape[1:])
        else:
            shape = self.shape if stop_row > start_row else (0,)
        data = self._read_bytes(start_row * stored_bytes(self.dtype, self.shape[1:]), stored_bytes(self.dtype, shape))
        encoding = ENCODINGS[self.dtype]
        if encoding.block_size > 1:
            shape = (*shape[:-1], stored_bytes(self.dtype, shape[-1:]))
        return data.view(encoding.carrier).reshape(shape)

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """The file, at the tensor's first byte."""
        with open_source(self.source.path) as (file, now):
            if now != self.source:
                raise self._changed()
            file.seek(self.offset)
            yield file

    def _changed(self) -> ModelError:
        return ModelError(f"{self.source.path} changed while the model was loading")

    def split(self, extents: Sequence[int]) -> Iterator["StoredTensor"]:
        """Consecutive slices of the first axis."""
        offset = self.offset
        for extent in extents:
            part = replace(self, shape=(extent, *self.shape[1:]), offset=offset)
            offset += part.nbytes
            yield part

    def equals(self, other: "StoredTensor") -> bool:
        """Whether both have the same type, shape and bytes. Only a few megabytes are in memory at once."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        spans = ((start, min(_COMPARED_BYTES, self.nbytes - start)) for start in range(0, self.nbytes, _COMPARED_BYTES))
        return all(np.array_equal(self._read_bytes(*span), other._read_bytes(*span)) for span in spans)

    def _read_bytes(self, start: int, count: int) -> NDArray[np.uint8]:
        try:
            data = np.empty(count, np.uint8)
        except MemoryError as error:
            raise OutOfMemoryError(f"the host cannot hold the {count} bytes of tensor {self.name!r}") from error
        if count:
            with self.opened() as file:
                file.seek(self.offset + start)
                if file.readinto(data.data) != count:  # type: ignore[attr-defined]
                    raise self._changed()
        return data


def check_disjoint(tensors: list[StoredTensor]) -> None:
    """Refuse tensors of one file that share bytes: a small file could otherwise claim any amount of memory."""
    ordered = sorted((tensor for tensor in tensors if tensor.nbytes), key=lambda tensor: tensor.offset)
    for first, second in pairwise(ordered):
        if first.offset + first.nbytes > second.offset:
            raise ModelError(f"{first.source.path} is damaged: tensors {first.name!r} and {second.name!r} overlap")
