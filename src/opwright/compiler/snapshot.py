"""The state of a user's object as part of a signature, so that a change to it never replays a stale plan."""

import gc
import sys
from collections import deque
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from math import copysign
from operator import is_
from types import MappingProxyType, MemberDescriptorType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opwright.backends.device import Device
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor

SCALARS = frozenset((int, bool, str, type(None)))
#: Every call checks a snapshot, so these bound its size: one container's items, one array's bytes, and all its values.
_MOST_ITEMS = 1024
_MOST_BYTES = 1 << 16
_MOST_VALUES = 1 << 14
_MAPPINGS = (dict, MappingProxyType)
_CONTAINERS = (tuple, list, set, frozenset, deque, bytearray, *_MAPPINGS)
#: Its one referent marks where the referents of one holder end and the next one's begin.
_SEPARATOR = (object(),)


def has_fields(item: Any) -> bool:
    """Whether it has attributes that may change a trace: the user's object or class, or a function bound to values."""
    kind: Any = type(item)
    return kind is MethodType or kind is partial or is_users_class(item if issubclass(kind, type) else kind)


@lru_cache(maxsize=1024)
def is_users_class(kind: Any) -> bool:
    """The classes of Python, NumPy and opwright are plain values, but for those that only hold what a user puts in."""
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names:
        return kind.__name__ in ("Namespace", "SimpleNamespace", "UserDict", "UserList", "ChainMap")
    return package not in ("numpy", "opwright") and not issubclass(kind, (type, Enum, Device))


def is_record(item: Any) -> bool:
    """Whether it is a dataclass that compares by its fields. One that compares by identity is more than they are."""
    kind: Any = type(item)
    return is_users_class(kind) and kind.__eq__ is not object.__eq__ and is_dataclass(kind)


def float_key(number: float) -> object:
    """Tells -0.0 from 0.0, and makes a NaN equal to itself."""
    return (number, copysign(1.0, number)) if number == number else "not a number"


class Snapshot:
    """All the values that an object leads to, breadth first. Two snapshots are equal if they would trace alike."""

    __slots__ = ("__weakref__", "_guard", "_hash", "_labels", "_objects", "_values", "has_tensors", "item")

    def __init__(self, item: Any) -> None:
        self.item = item
        self._guard = _Guard()
        self._values: list[object] = []
        #: For each value, the field that holds it, as in "Config.scale".
        self._labels: list[str] = []
        #: The objects that are more than their fields, so that their own equality counts too.
        self._objects: list[_ByEquality] = []
        #: Whether it holds a tensor, or may hold one in a part that is not looked into.
        self.has_tensors = False
        places: dict[int, int] = {}
        queue = [("", item)]
        for label, value in queue:  # it grows as it is read
            self._labels.append(label)
            if not (has_fields(value) or issubclass(type(value), (*_CONTAINERS, np.ndarray))):
                self._values.append(_scalar_key(value))
            elif id(value) in places:
                self._values.append(places[id(value)])
            else:
                places[id(value)] = len(self._values)
                key, children = self._expand(label, value, room=_MOST_VALUES - len(queue))
                self._values.append(key)
                queue += children
        self.has_tensors |= any(type(value) in (Tensor, State) for _, value in queue)
        self._hash = hash((*self._values, *self._objects))

    def _expand(self, label: str, value: Any, room: int) -> tuple[object, list[tuple[str, Any]]]:
        """The key of an object, container or array itself, and the labelled values in it."""
        kind = type(value)
        children: list[tuple[str, Any]] = []
        if issubclass(kind, np.ndarray | bytearray):
            return self._guard.summarise(value), []
        if issubclass(kind, _CONTAINERS):
            if len(value) > min(_MOST_ITEMS, room):
                self.has_tensors = True
                return self._guard.summarise(value), []
            self._guard.hold(value)
            items = [*value, *value.values()] if issubclass(kind, _MAPPINGS) else list(value)
            children = [(label, each) for each in items]
        if not has_fields(value):
            return (kind, len(children)), children
        if room <= 0:
            self.has_tensors = True
            return (kind, _ByEquality(value)), []
        if not is_record(value):
            self._objects.append(_ByEquality(value))
        self._guard.hold(value)
        fields = _visible_fields(value)
        owner = value.__name__ if issubclass(kind, type) else kind.__name__
        children += [(f"{owner}.{name}", field) for name, field in fields.items()]
        return (kind, len(children), *fields), children

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._values == other._values and self._objects == other._objects

    def changed_since(self, earlier: "Snapshot") -> str:
        """A field of this very object that had another value then, if any. A record is expected to change."""
        if _identity(earlier.item) != _identity(self.item) or is_record(self.item):
            return ""
        return next((label for label, new, old in zip(self._labels, self._values, earlier._values) if new != old), "")


#: The latest snapshot of each object, for as long as a plan's signature holds it.
_latest: WeakValueDictionary[object, Snapshot] = WeakValueDictionary()


def snapshot_if_unchanged(item: Any) -> Snapshot | None:
    known = _latest.get(_identity(item))
    return known if known is not None and known._guard.holds() else None


def snapshot_of(item: Any) -> Snapshot:
    """As `Snapshot(item)`, but quick for an object that has not changed."""
    if unchanged := snapshot_if_unchanged(item):
        return unchanged
    new = Snapshot(item)
    known = _latest.get(_identity(item))
    if known is not None and known == new:  # a field was assigned an equal value
        known._guard = new._guard
        return known
    _latest[_identity(item)] = new
    return new


def _identity(item: Any) -> object:
    """Each look-up of a method makes a new object, which stands for the same thing."""
    return (id(item.__self__), id(item.__func__)) if type(item) is MethodType else id(item)


class _Guard:
    """Tells that nothing in a snapshot has been assigned to, with no Python code run for each value.

    `gc.get_referents` lists what objects refer to in one native call. It leaves out a dict's keys if they are strings.
    """

    def __init__(self) -> None:
        self._holders: list[Any] = []
        self._referents: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._summarised: list[Any] = []
        self._summaries: list[object] = []

    def hold(self, value: Any) -> None:
        """Guard a container's items, or an object's attributes."""
        attributes = _attributes(value)
        for holder in (value, attributes) if attributes is not None else (value,):
            if type(holder) is MappingProxyType:
                (holder,) = gc.get_referents(holder)
            self._holders += (holder, _SEPARATOR)
            self._referents += gc.get_referents(holder, _SEPARATOR)
            if isinstance(holder, dict):
                self._dicts.append(holder)
                self._keys += holder

    def summarise(self, value: Any) -> object:
        """Guard an array, or a container that is not looked into. Returns its key."""
        self._summarised.append(value)
        self._summaries.append(_summary(value))
        return self._summaries[-1]

    def holds(self) -> bool:
        referents = gc.get_referents(*self._holders)
        return (
            len(referents) == len(self._referents)
            and all(map(is_, referents, self._referents))
            and all(map(is_, chain.from_iterable(self._dicts), self._keys))
            and list(map(_summary, self._summarised)) == self._summaries
        )


def own_fields(item: Any) -> dict[str, Any]:
    """What an instance has in its `__dict__` and its slots. None of the user's code runs."""
    fields = dict(_attributes(item) or {})
    for base in type(item).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):  # the slot is not set
                    fields[name] = member.__get__(item)
    return fields


def _attributes(item: Any) -> Any:
    try:
        return vars(item) if isinstance(item, type) else object.__getattribute__(item, "__dict__")
    except AttributeError:
        return None


def _visible_fields(item: Any) -> dict[str, Any]:
    """Its own fields, and the objects whose fields show through it: its class, its bases, or what it is bound to."""
    kind: Any = type(item)
    if issubclass(kind, type):
        data = {name: x for name, x in vars(item).items() if not (name.startswith("__") or hasattr(type(x), "__get__"))}
        return data | {"__bases__": item.__bases__}
    if kind is MethodType:
        return {"__self__": item.__self__}
    if issubclass(kind, partial):
        return {"func": item.func, "args": item.args, "keywords": item.keywords}
    return own_fields(item) | ({"__class__": kind} if is_users_class(kind) else {})


def _scalar_key(value: Any) -> object:
    """Equal only for values that trace alike, which 2 and 2.0, or 0.0 and -0.0, may not."""
    kind = type(value)
    if kind is float:
        return float_key(value)
    if kind in SCALARS:
        return kind, value
    return _summary(value) if issubclass(kind, np.generic) else (kind, _ByEquality(value))


def _summary(value: Any) -> object:
    """A small array's contents. Of anything larger, only which one it is and its size."""
    if isinstance(value, np.ndarray | np.generic):
        contents = value.tobytes() if value.nbytes <= _MOST_BYTES else _ByEquality(value)
        return type(value), value.dtype, value.shape, contents
    if isinstance(value, bytearray) and len(value) <= _MOST_BYTES:
        return bytearray, bytes(value)
    return type(value), _ByEquality(value), len(value)


class _ByEquality:
    """Compares an object by its own hash and equality if it has them, and else by identity."""

    __slots__ = ("hash", "item")

    def __init__(self, item: Any) -> None:
        self.item = item
        try:
            self.hash = hash(item)
        except Exception:  # not only TypeError: a writable memoryview raises ValueError
            self.hash = id(item)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ByEquality) or self.hash != other.hash:
            return False
        return self.item is other.item or (self.item == other.item) is True
