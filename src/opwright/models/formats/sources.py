"""Opens a model's files, and reads the small ones within a limit."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from opwright.errors import ModelError

MAX_JSON_BYTES = 16 << 20


class Source(NamedTuple):
    """A file's size and time when its header was read, to notice if it changes before its tensors are."""

    path: Path
    size: int
    modified_ns: int


@contextmanager
def open_source(path: Path) -> Iterator[tuple[BinaryIO, Source]]:
    """Open a regular file. An I/O error inside the block becomes a `ModelError`."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is not a regular file")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            yield file, Source(path.absolute(), status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from error


def parse_any_json(data: bytes, path: Path) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is damaged: its JSON does not parse ({error})") from error


def parse_json(data: bytes, path: Path) -> dict[str, Any]:
    value = parse_any_json(data, path)
    if not isinstance(value, dict):
        raise ModelError(f"{path} is damaged: its JSON is not an object")
    return value


def read_small_file(path: Path) -> bytes:
    with open_source(path) as (file, source):
        if source.size > MAX_JSON_BYTES:
            raise ModelError(f"{path} has {source.size} bytes, over the limit of {MAX_JSON_BYTES}")
        return file.read()


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_small_file(path), path)
