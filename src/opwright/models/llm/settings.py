"""One reader for a language model's settings, whether config.json or GGUF holds them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.fields import Fields
from opwright.models.formats.stored import StoredTensor
from opwright.models.formats.verdicts import KeyTable

_T = TypeVar("_T")


class _Watched(Fields):
    """Notes each key that is asked for."""

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields.values, fields.path, fields.prefix)
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


class Settings:
    """A getter takes a setting's key in config.json and its key in GGUF, without the architecture's name.

    A format that has no key for it, given as None, gets the default. What is read from config.json is noted under its
    GGUF key, so `convert` writes it with no more code. `fields` serves for whatever differs more between the formats.
    """

    def __init__(self, fields: Fields, gguf_tensors: Mapping[str, StoredTensor] | None = None) -> None:
        self.fields = _Watched(fields)
        self.path: Path = fields.path
        self.is_gguf = gguf_tensors is not None
        #: A GGUF file's tensors, some of which settle a setting.
        self.tensors = gguf_tensors or {}
        #: The settings as GGUF holds them: as metadata, and as float32 tensors.
        self.metadata: dict[str, Any] = {}
        self.vectors: dict[str, NDArray[np.float32]] = {}
        #: Metadata that `convert` writes in any case, even in place of a GGUF file's own.
        self.revised: dict[str, Any] = {}
        #: Why llama.cpp would not run a GGUF file of this model as transformers runs it.
        self.obstacles: list[str] = []

    def integer(self, in_json: str | None, in_gguf: str | None, default: int | None = None, **limits: int) -> int:
        key = in_gguf if self.is_gguf else in_json
        if key is None and default is not None:
            return self.store(in_gguf, default)
        return self.store(in_gguf, self._same_in_every_layer(str(key)).integer(str(key), default, **limits))

    def positive(self, in_json: str | None, in_gguf: str | None, default: float | None = None) -> float:
        key = in_gguf if self.is_gguf else in_json
        if key is None and default is not None:
            return self.store(in_gguf, float(default))
        return self.store(in_gguf, self.fields.positive(str(key), default))

    def flag(self, in_json: str | None, in_gguf: str | None, default: bool) -> bool:
        key = in_gguf if self.is_gguf else in_json
        return self.store(in_gguf, default if key is None else self.fields.flag(key, default))

    def is_set(self, in_json: str | None, in_gguf: str | None) -> bool:
        """False for a key that is missing, null or 0."""
        key = in_gguf if self.is_gguf else in_json
        return key is not None and self.fields.is_set(key)

    def store(self, in_gguf: str | None, value: _T) -> _T:
        """Note a value for `convert`, and return it."""
        if in_gguf:
            self.metadata[in_gguf] = value
        return value

    def vector(self, name: str, size: int) -> NDArray[np.float32] | None:
        """A GGUF tensor of positive numbers that is a setting, and not a weight."""
        if not (stored := self.tensors.get(name)):
            return None
        values: NDArray[Any] = stored.read() if (stored.dtype, stored.shape) == ("float32", (size,)) else np.zeros(1)
        if not (np.isfinite(values) & (values > 0)).all():
            raise ModelError(f"{self.path}: {name} must hold {size} positive float32 numbers")
        self.vectors[name] = values
        return values

    def refuse(self, in_json: str, in_gguf: str, expected: str) -> NoReturn:
        self.fields.refuse(in_gguf if self.is_gguf else in_json, expected)

    def screen(self, own: KeyTable, common: KeyTable) -> None:
        """Raise for a key that nothing has read and that would change the result. `own` overrules `common`."""
        unread = {
            name: value
            for name, value in self.fields.values.items()
            if name.removeprefix(self.fields.prefix) not in self.fields.asked
        }
        own.screen(Fields(unread, self.path, self.fields.prefix))
        rest = {name: value for name, value in unread.items() if name.removeprefix(self.fields.prefix) not in own}
        common.screen(Fields(rest, self.path, self.fields.prefix))

    def _same_in_every_layer(self, key: str) -> Fields:
        """GGUF may give an array with a value for each layer. Returns fields with one value in its place."""
        if not isinstance(each := self.fields.get(key), np.ndarray):
            return self.fields
        if len(np.unique(each)) != 1:
            self.fields.refuse(key, "the same in every layer")
        return Fields({self.fields.prefix + key: each[0].item()}, self.path, self.fields.prefix)
