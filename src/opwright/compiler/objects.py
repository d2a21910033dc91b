"""Users' own objects among a compiled function's arguments and results.

The tensors in a dataclass are inputs and outputs, like those in a tuple. Any other object is passed as it is: its
tensors are constants, and a `Snapshot` of it enters the signature.
"""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, NamedTuple

from opwright.compiler.signature import rebuilt, same_sequence
from opwright.compiler.snapshot import SCALARS, Snapshot, has_fields, is_record, is_users_class, own_fields, snapshot_of
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor

#: Dataclasses and containers that are nested deeper than this are passed as they are.
_MOST_DEPTH = 32


class Opened(NamedTuple):
    """A dataclass that holds tensors, as a nest that `flatten` and `rebuilt` can walk."""

    kind: Snapshot
    fields: dict[str, Any]


def opened_arguments(nest: Any, trace_records: bool) -> Any:
    """Each of the user's objects becomes a `Snapshot`, or an `Opened` if it is a record whose tensors are traced."""

    def wrap(item: Any) -> Any:
        if type(item) is Tensor or not (has_fields(item) or isinstance(item, frozenset)):
            return item
        record = _Opener(is_record).open(item) if trace_records and is_record(item) else None
        return record or snapshot_of(item)

    return rebuilt(nest, wrap)


def opened_results(nest: Any) -> Any:
    """Each dataclass that holds tensors of the trace becomes an `Opened`."""

    def wrap(item: Any) -> Any:
        opener = _Opener(_is_dataclass)
        record = opener.open(item) if _is_dataclass(item) else None
        return record if record and any(tensor._region is None for tensor in opener.tensors) else item

    return rebuilt(nest, wrap)


def closed(nest: Any, leaf: Callable[[Any], Any]) -> Any:
    """Undo the opening, with `leaf` applied as by `rebuilt`. An `Opened` becomes a new instance of its class."""
    if type(nest) is Opened:
        instance = object.__new__(nest.kind.item)
        for name, value in nest.fields.items():
            object.__setattr__(instance, name, closed(value, leaf))  # it may be frozen
        return instance
    if isinstance(nest, dict):
        return {name: closed(each, leaf) for name, each in nest.items()}
    if isinstance(nest, tuple | list):
        return same_sequence(nest, [closed(each, leaf) for each in nest])
    return nest.item if type(nest) is Snapshot else leaf(nest)


def _is_dataclass(item: Any) -> bool:
    kind: Any = type(item)
    return is_users_class(kind) and is_dataclass(kind)


def _is_plain_container(kind: type) -> bool:
    """A subclass of a container cannot be rebuilt, unless it is a named tuple."""
    return kind in (tuple, list, dict) or (issubclass(kind, tuple) and hasattr(kind, "_make"))


class _NotATree(Exception):
    """A dataclass leads back to itself, or goes too deep."""


class _Opener:
    """Opens what leads to a tensor, and takes a snapshot of each value beside that path."""

    def __init__(self, opens: Callable[[Any], bool]) -> None:
        self._opens = opens
        self._done: dict[int, Any] = {}
        self._path: set[int] = set()
        self.tensors: list[Tensor] = []

    def open(self, item: Any) -> Any:
        """None if it is to be passed as it is."""
        try:
            return self._visit(item)
        except _NotATree:
            return None

    def _visit(self, item: Any) -> Any:
        kind = type(item)
        if kind in (Tensor, State):
            self.tensors.append(item.value if kind is State else item)
            return item
        if kind in SCALARS or not (_is_plain_container(kind) or self._opens(item)):
            return None
        if id(item) in self._path or len(self._path) == _MOST_DEPTH:
            raise _NotATree
        if id(item) not in self._done:
            self._path.add(id(item))
            self._done[id(item)] = self._visit_children(item)
            self._path.remove(id(item))
        return self._done[id(item)]

    def _visit_children(self, item: Any) -> Any:
        is_sequence = isinstance(item, tuple | list)
        children: dict[Any, Any] = dict(enumerate(item)) if is_sequence else _named_children(item)
        visited = {name: self._visit(child) for name, child in children.items()}
        if all(child is None for child in visited.values()):
            return None
        fields = {name: _constant(children[name]) if x is None else x for name, x in visited.items()}
        if is_sequence:
            return same_sequence(item, list(fields.values()))
        return fields if type(item) is dict else Opened(snapshot_of(type(item)), fields)


def _named_children(item: Any) -> dict[Any, Any]:
    return item if type(item) is dict else own_fields(item)


def _constant(value: Any) -> Any:
    return value if type(value) in SCALARS or type(value) is float else snapshot_of(value)
