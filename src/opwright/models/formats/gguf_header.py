"""Parses the header of one GGUF file, and refuses it if it passes a `MAX_` limit, counted over all parts."""

import mmap
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from opwright.errors import ModelError
from opwright.models.formats.encodings import ENCODINGS
from opwright.models.formats.gguf_strings import step_over_strings
from opwright.models.formats.sources import Source, open_source
from opwright.models.formats.stored import MAX_RANK, StoredTensor, check_disjoint

MAX_HEADER_BYTES = 48 << 20
MAX_KEYS = 4096
MAX_TENSORS = 16384
MAX_NAME_BYTES = 512  # of a key or a tensor's name
MAX_STRINGS = 900_000  # in all values together; the largest vocabularies, with their merges, have 800,000
MAX_ARRAYS = 1024  # nested ones included
MAX_NESTING = 4
MAX_ALIGNMENT = 1 << 20

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
UINT32, STRING, ARRAY = 4, 8, 9
# Value type -> its format, which struct and NumPy read alike.
NUMBERS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}

_DTYPES = {encoding.ggml_id: name for name, encoding in ENCODINGS.items()}
_RETIRED_TYPES = {4, 5, 31, 32, 33, 36, 37, 38}


@contextmanager
def open_header(path: Path, totals: Counter[str]) -> Iterator["Header"]:
    with open_source(path) as (file, source):
        if file.read(4) != MAGIC:
            raise ModelError(f"{path} is not a GGUF file: it does not start with 'GGUF'")
        room = max(MAX_HEADER_BYTES - totals["bytes"], len(MAGIC))
        with mmap.mmap(file.fileno(), min(source.size, room), access=mmap.ACCESS_READ) as data:
            yield Header(data, source, totals)


class Header:
    """One pass over a header. Values come as functions that build them, so a refusal costs little time and memory."""

    def __init__(self, data: mmap.mmap, source: Source, totals: Counter[str]) -> None:
        """`totals` holds what the parts of a split file have counted so far."""
        self.data = data
        self.source = source
        self.totals = totals
        self.position = len(MAGIC)
        self.check_version()
        tensor_count = self.tally(self.number("<Q"), MAX_TENSORS, "tensors")
        self.metadata: dict[str, Callable[[], Any]] = {}
        self.kinds: dict[str, int] = {}
        for _ in range(self.tally(self.number("<Q"), MAX_KEYS, "keys")):
            self.read_entry()
        self.alignment = self.read_alignment()
        self.records = [self.read_record() for _ in range(tensor_count)]
        totals["bytes"] += self.position

    def integer(self, key: str, default: int | None = None) -> int | None:
        """A key's value, `default` if it is missing, or None if it is not an integer."""
        if key not in self.metadata:
            return default
        value = self.metadata[key]() if self.kinds[key] in NUMBERS else None
        return value if type(value) is int else None

    def tally(self, count: int, most: int, things: str) -> int:
        self.totals[things] = self.limit(self.totals[things] + count, most, f"the number of {things}")
        return count

    def fail(self, reason: str) -> NoReturn:
        raise ModelError(f"{self.source.path}: {reason}")

    def limit(self, value: int, most: int, what: str) -> int:
        if value > most:
            self.fail(f"{what} is {value}, over the limit of {most}")
        return value

    def overrun(self) -> NoReturn:
        if len(self.data) < self.source.size:
            self.fail(f"the header is longer than the limit of {MAX_HEADER_BYTES} bytes")
        self.fail(f"the header runs past the file's {self.source.size} bytes: the file is cut off or damaged")

    def skip(self, count: int) -> int:
        """Move on by `count` bytes and return where they start."""
        self.position += count
        if self.position > len(self.data):
            self.overrun()
        return self.position - count

    def number(self, form: str) -> Any:
        return struct.unpack_from(form, self.data, self.skip(struct.calcsize(form)))[0]

    def name(self) -> bytes:
        start = self.skip(self.limit(self.number("<Q"), MAX_NAME_BYTES, "the length of a name"))
        return self.data[start : self.position]

    def check_version(self) -> None:
        version = self.number("<I")
        if version in (2 << 24, 3 << 24):
            self.fail("big-endian GGUF is not supported")
        if version not in (2, 3):
            self.fail(f"GGUF version {version} is not supported, only 2 and 3")

    def read_entry(self) -> None:
        key = self.name().decode(errors="replace")
        kind = self.number("<I")
        if key in self.metadata:
            self.fail(f"key {key!r} appears twice")
        if key == "general.alignment" and kind != UINT32:
            self.fail(f"general.alignment has value type {kind}, and must be a u32")
        build, self.kinds[key] = self.values(kind, 1, 0), kind
        self.metadata[key] = lambda: build()[0].item() if kind in NUMBERS else build()[0]

    def values(self, kind: int, count: int, depth: int) -> Callable[[], Any]:
        if kind in NUMBERS:
            start = self.skip(count * struct.calcsize(NUMBERS[kind]))
            stop = self.position
            return lambda: np.frombuffer(self.data[start:stop], NUMBERS[kind])
        if kind == STRING:
            self.tally(count, MAX_STRINGS, "strings")
            end, decode = step_over_strings(self.data, self.position, count)
            self.skip(end - self.position)
            return decode
        if kind == ARRAY:
            self.limit(depth + 1, MAX_NESTING, "the nesting of arrays")
            self.tally(count, MAX_ARRAYS, "arrays")
            builds = [self.values(self.number("<I"), self.number("<Q"), depth + 1) for _ in range(count)]
            return lambda: [build() for build in builds]
        self.fail(f"value type {kind} is unknown")

    def read_alignment(self) -> int:
        alignment: int = self.metadata.get("general.alignment", lambda: DEFAULT_ALIGNMENT)()
        self.limit(alignment, MAX_ALIGNMENT, "general.alignment")
        if alignment.bit_count() != 1:
            self.fail(f"general.alignment is {alignment}, and must be a power of two")
        return alignment

    def read_record(self) -> tuple[bytes, tuple[int, ...]]:
        """A tensor's name, and then its extents, its type and its offset."""
        name = self.name()
        rank = self.number("<I")
        if rank > MAX_RANK:
            self.fail(f"the rank of tensor {name.decode(errors='replace')!r} is {rank}, over the limit of {MAX_RANK}")
        return name, struct.unpack_from(f"<{rank}QIQ", self.data, self.skip(8 * rank + 12))

    def tensors(self) -> dict[str, StoredTensor]:
        """Built from the records alone, so this works after the file is closed."""
        start = self.position + -self.position % self.alignment
        tensors: dict[str, StoredTensor] = {}
        for stored_name, (*extents, type_id, offset) in self.records:
            name = stored_name.decode(errors="replace")
            if type_id not in _DTYPES:
                adjective = "retired" if type_id in _RETIRED_TYPES else "unknown"
                self.fail(f"tensor {name!r} has the {adjective} type id {type_id}")
            if name in tensors:
                self.fail(f"tensor {name!r} appears twice")
            if offset % self.alignment:
                self.fail(f"tensor {name!r} has offset {offset}, which is not a multiple of {self.alignment}")
            tensors[name] = StoredTensor(name, _DTYPES[type_id], tuple(extents[::-1]), self.source, start + offset)
        check_disjoint(list(tensors.values()))
        return tensors
