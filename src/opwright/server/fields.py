"""Typed access to a request's JSON. A field that is null counts as missing."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, overload

from opwright.server.refusals import invalid, require_at_most, unsupported

_T = TypeVar("_T")
_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
#: For a field whose meaning cannot be honoured: the reason, and the values that ask for nothing.
Unsupported = Mapping[str, tuple[str, Sequence[Any]]]


class Fields:
    """A JSON object. `path` is where it lies in the request, for errors."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            raise invalid(path or "the body", f"must be an object, not {values!r:.60}")
        self.values: dict[str, Any] = values
        self.path = path

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def raw(self, key: str) -> Any:
        return self.values.get(key)

    @overload
    def get(self, key: str, kind: type[_T]) -> _T | None: ...

    @overload
    def get(self, key: str, kind: type[_T], default: _T) -> _T: ...

    def get(self, key: str, kind: type[Any], default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) is kind or (kind is float and type(value) is int):
            return value
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        raise invalid(self.name(key), f"must be {_NAMES[kind]}, not {value!r:.60}")

    def required(self, key: str, kind: type[_T]) -> _T:
        value = self.get(key, kind)
        if value is None:
            raise invalid(self.name(key), "is missing")
        return value

    def integer(self, key: str, least: int, most: int) -> int | None:
        value = self.get(key, int)
        if value is not None and not least <= value <= most:
            raise invalid(self.name(key), f"must be from {least} to {most}, and is {value!s:.60}")
        return value

    def one_of(self, key: str, choices: Sequence[str], default: str | None = None) -> str:
        value = self.required(key, str) if default is None else self.get(key, str, default)
        if value not in choices:
            raise invalid(self.name(key), f"must be one of {', '.join(choices)}, not {value!r:.60}")
        return value

    def child(self, key: str) -> "Fields":
        """It is empty if the field is missing."""
        return Fields(self.get(key, dict, {}), self.name(key))

    def children(self, key: str, most: int) -> list["Fields"]:
        items = self.get(key, list, [])
        require_at_most(self.name(key), len(items), most, "items")
        return [Fields(item, f"{self.name(key)}[{place}]") for place, item in enumerate(items)]

    def refuse(self, table: Unsupported) -> None:
        for key in table.keys() & self.values.keys():
            reason, harmless = table[key]
            if self.values[key] is not None and self.values[key] not in harmless:
                raise unsupported(self.name(key), reason)
