"""Read GGUF files of versions 2 and 3, whole or split."""

import os
import re
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opwright.errors import ModelError
from opwright.models.formats.gguf_header import NUMBERS, Header, open_header
from opwright.models.formats.stored import StoredTensor

MAX_PARTS = 1024
_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class GGUF:
    """Numbers in `metadata` are Python's, arrays of numbers are NumPy's, and other arrays are lists."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    #: The stored type of each value in `metadata`.
    kinds: dict[str, int] = field(default_factory=dict, repr=False)

    def typed(self, key: str) -> Any:
        """A value, with a number as the NumPy scalar of its stored type."""
        form = NUMBERS.get(self.kinds[key])
        return np.array(self.metadata[key], form)[()] if form else self.metadata[key]


def read_gguf(path: str | os.PathLike[str]) -> GGUF:
    """Read the header of a GGUF file. Any part of a split file stands for the whole."""
    path = Path(path)
    totals = Counter[str]()
    with open_header(path, totals) as given:
        count = given.integer("split.count", 0)
        if count is None:
            raise ModelError(f"{path} is damaged: split.count is not an integer")
        if count <= 1:
            return _built(path, given, given.tensors())
        paths = [path.with_name(name) for name in part_names(path.name)]
        if len(paths) != count or path not in paths:
            raise ModelError(
                f"{path} is one of {count} parts, which must be named like NAME-00001-of-{count:05}.gguf "
                f"and number at most {MAX_PARTS}"
            )
        with nullcontext(given) if path == paths[0] else open_header(paths[0], totals) as first:
            return _built(paths[0], first, _joined(paths, {paths[0]: first, path: given}, totals))


def read_setting(path: Path, key: str) -> tuple[Any, Any]:
    """A file's architecture and its value of one of that architecture's keys, without building the vocabulary."""
    first = path.with_name(part_names(path.name)[0])
    with open_header(first if first.exists() else path, Counter()) as header:
        architecture = header.metadata.get("general.architecture", lambda: None)()
        return architecture, header.metadata.get(f"{architecture}.{key}", lambda: None)()


def part_names(name: str) -> list[str]:
    """The names of all parts of the split file that `name` belongs to, or just `name`."""
    match = _PART_NAME.fullmatch(name)
    if not match or not 0 < int(match[2]) <= MAX_PARTS:
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


def _built(path: Path, header: Header, tensors: dict[str, StoredTensor]) -> GGUF:
    return GGUF(path, {key: build() for key, build in header.metadata.items()}, tensors, header.kinds)


def _joined(paths: list[Path], known: dict[Path, Header], totals: Counter[str]) -> dict[str, StoredTensor]:
    """The tensors of all parts. None is built until every part's header has passed the limits."""
    parts = []
    for number, path in enumerate(paths):
        with nullcontext(known[path]) if path in known else open_header(path, totals) as part:
            if (part.integer("split.no"), part.integer("split.count")) != (number, len(paths)):
                raise ModelError(f"{path} is not part {number + 1} of {len(paths)}")
        parts.append(part)
    tensors: dict[str, StoredTensor] = {}
    for path, part in zip(paths, parts):
        own = part.tensors()
        if repeated := tensors.keys() & own.keys():
            raise ModelError(f"{path} repeats tensor {min(repeated)!r} of an earlier part")
        tensors |= own
    if known[paths[0]].integer("split.tensors.count", len(tensors)) != len(tensors):
        raise ModelError(f"{paths[0]}: its parts hold {len(tensors)} tensors, which is not its split.tensors.count")
    return tensors
