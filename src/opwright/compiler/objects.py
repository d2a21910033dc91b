"""Users' own objects among a compiled function's arguments and results.

Their fields enter the signature, so that a change never replays a stale plan. The tensors in a dataclass are inputs
and outputs, like those in a tuple. The tensors in any other object are constants.
"""

import copy
import dataclasses
from collections.abc import Callable
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from opwright.compiler.signature import float_key, is_users, leaves, rebuilt, same_sequence
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor

#: Each call reads the fields again, so past these limits a container or an array is not looked into.
_MOST_ITEMS = 1024
_MOST_BYTES = 1 << 16
_MOST_DEPTH = 16


class Watched:
    """An argument whose fields are part of the signature, as they were when this was made."""

    __slots__ = ("fields", "item", "key")

    def __init__(self, item: Any, skipped: Any = ()) -> None:
        self.item = item
        seen = {id(item)}
        named = _fields(item) if is_users(item) else {"": item}
        self.fields = {name: _value_key(x, seen if name else set()) for name, x in named.items() if name not in skipped}
        self.key = (type(item), _Opaque(item) if _has_identity(item) else None, *self.fields.items())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Watched) and self.key == other.key

    def changed_since(self, earlier: "Watched") -> list[str]:
        """The fields of this very object that had other values then. A dataclass is expected to change."""
        if earlier.item is not self.item or not _has_identity(self.item):
            return []
        return [name for name, key in earlier.fields.items() if self.fields.get(name, key) != key]


class Opened(NamedTuple):
    """A dataclass as a nest: the fields that hold tensors, and all the rest."""

    rest: Watched
    tensors: dict[str, Any]


def opened(nest: Any, dataclass_tensors: bool = True) -> Any:
    """The nest with each of the user's objects as a `Watched`, or as an `Opened` if its tensors are to be traced."""

    def wrap(item: Any) -> Any:
        if not is_users(item):
            return item
        return _open(item, ()) if dataclass_tensors else Watched(item)

    return rebuilt(nest, wrap)


def closed(nest: Any, leaf: Callable[[Any], Any]) -> Any:
    """Undo `opened`, with `leaf` applied as by `rebuilt`. A dataclass with tensors is copied to hold the new ones."""
    if isinstance(nest, Opened):
        twin = copy.copy(nest.rest.item)
        for name, value in nest.tensors.items():
            object.__setattr__(twin, name, closed(value, leaf))  # it may be frozen
        return twin
    if isinstance(nest, dict):
        return {name: closed(each, leaf) for name, each in nest.items()}
    if isinstance(nest, tuple | list):
        return same_sequence(nest, [closed(each, leaf) for each in nest])
    return nest.item if type(nest) is Watched else leaf(nest)


def _open(item: Any, outer: tuple[int, ...]) -> Any:
    """`outer` has the ids of the dataclasses that hold this one, to which it may refer."""
    if type(item) in (Tensor, State):
        return item
    if not (_is_dataclass(item) and id(item) not in outer):
        return Watched(item)
    nests = {name: rebuilt(x, lambda each: _open(each, (*outer, id(item)))) for name, x in _fields(item).items()}
    tensors = {name: x for name, x in nests.items() if any(type(each) in (Tensor, State) for each in leaves(x))}
    return Opened(Watched(item, tensors), tensors) if tensors else Watched(item)


def _is_dataclass(item: Any) -> bool:
    return is_users(item) and dataclasses.is_dataclass(type(item))


def _has_identity(item: Any) -> bool:
    """Whether it may be more than its fields, so that its own hash and equality count too."""
    return is_users(item) and not dataclasses.is_dataclass(type(item))


def _fields(item: Any) -> dict[str, Any]:
    slots = {name: getattr(item, name) for name in _slots(item.__class__) if hasattr(item, name)}
    return {**getattr(item, "__dict__", {}), **slots}


@lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    members = (pair for base in kind.__mro__ if hasattr(base, "__slots__") for pair in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _value_key(item: Any, seen: set[int], depth: int = 0) -> object:
    """Equal only for values that trace alike, which 2 and 2.0, or 0.0 and -0.0, may not."""
    kind = type(item)
    if kind is float:
        return float_key(item)
    if isinstance(item, np.ndarray | np.generic) and item.nbytes <= _MOST_BYTES:
        return kind, item.dtype.str, item.shape, item.tobytes()
    parts = None if id(item) in seen or depth == _MOST_DEPTH else _parts(item)
    if parts is None:
        return kind, _Opaque(item)
    if not isinstance(item, tuple):  # only what can change can hold itself
        seen.add(id(item))
    return kind, _Opaque(item) if _has_identity(item) else None, *[_value_key(x, seen, depth + 1) for x in parts]


def _parts(item: Any) -> list[Any] | None:
    if isinstance(item, tuple | list | set | frozenset | dict):
        return list(item.items() if isinstance(item, dict) else item) if len(item) <= _MOST_ITEMS else None
    return list(_fields(item).items()) if is_users(item) else None


class _Opaque:
    """Compares an object by its own hash and equality if it has them, and else by identity."""

    __slots__ = ("hash", "item")

    def __init__(self, item: Any) -> None:
        self.item = item
        try:
            self.hash = hash(item)
        except TypeError:
            self.hash = id(item)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Opaque) or self.hash != other.hash:
            return False
        return self.item is other.item or (self.item == other.item) is True
