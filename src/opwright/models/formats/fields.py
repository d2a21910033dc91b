"""Typed access to settings that come from a model's files."""

import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError


class Fields:
    """Each getter takes its default for a missing or null key. With no default, the key is required."""

    def __init__(self, values: Mapping[str, Any], path: Path, prefix: str = "") -> None:
        self.values = values
        self.path = path
        self.prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        return default if value is None else value

    def refuse(self, key: str, expected: str) -> NoReturn:
        found = " ".join(reprlib.repr(self.get(key)).split()) if key in self else "missing"
        raise ModelError(f"{self.path}: {self.prefix}{key} is {found}, and must be {expected}")

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"an integer from {least} to {most}")
        return value

    def is_set(self, key: str) -> bool:
        """False also for 0, which some keys use for "take the default"."""
        value = self.get(key, 0)
        return type(value) not in (int, float) or value != 0

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.ldexp(1, 127):
            self.refuse(key, "a finite number above 0")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            self.refuse(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        value = self.get(key)
        if not isinstance(value, list) or not set(map(type, value)) <= {str}:
            self.refuse(key, "a list of strings")
        return value

    def integers(self, key: str, least: int = 0) -> list[int]:
        """A list of at least so many, which may be missing if that is none."""
        value = self.get(key, [])
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(value, list) or len(value) < least or not set(map(type, value)) <= {int, bool}:
            self.refuse(key, f"a list of {f'{least} ' * bool(least)}integers")
        return value

    def numbers(self, key: str, count: int, fill: int) -> NDArray[Any]:
        """An array of `count` numbers, all `fill` if the key is missing."""
        value = self.get(key, np.full(count, fill))
        if not isinstance(value, np.ndarray) or len(value) < count:
            self.refuse(key, f"an array of {count} numbers")
        return value[:count]

    def section(self, key: str) -> "Fields":
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "an object")
        return Fields(value, self.path)
