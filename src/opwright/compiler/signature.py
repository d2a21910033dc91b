"""Splits a call's arguments into tensors, which change from call to call, and the key of everything else."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from opwright.compiler.snapshot import SCALARS, Snapshot, float_key, has_fields, is_record, snapshot_if_unchanged
from opwright.errors import ArgumentTypeError
from opwright.sizes import Size
from opwright.tensors.host import from_host
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import escaped

_NUMPY = (np.ndarray, np.generic)
_SEQUENCES = (tuple, list)
_NESTS = (*_SEQUENCES, dict)


class NeedsConversion(Exception):
    """The arguments hold NumPy values, another trace's sizes, or objects that need a snapshot or must be opened."""


def flatten(item: Any, key: list[Any], tensors: list[Tensor]) -> None:
    """Append an argument's signature to `key`, and its tensors to `tensors`."""
    kind: Any = type(item)
    if kind is Tensor:
        if item._region is None:
            raise escaped()
        key.append(item._layout)
        tensors.append(item)
    elif kind in SCALARS:
        key.append((kind, item))  # 1 equals True, but they may trace differently
    elif kind is float:
        key.append(float_key(item))
    elif isinstance(item, _SEQUENCES):
        key.append((kind, len(item)))
        for each in item:
            flatten(each, key, tensors)
    elif isinstance(item, dict):
        key.append((kind, *item, *map(type, item)))
        for each in item.values():
            if type(each) is Tensor and each._region is not None:  # a layer's weights, with no call for each
                key.append(each._layout)
                tensors.append(each)
            else:
                flatten(each, key, tensors)
    elif kind is State:
        key.append(State)
        flatten(item._tensor, key, tensors)
    elif isinstance(item, _NUMPY) or kind is Size:
        raise NeedsConversion
    elif isinstance(item, frozenset) or (has_fields(item) and (kind.__hash__ is not None or is_record(item))):
        snapshot = snapshot_if_unchanged(item)
        if snapshot is None or (snapshot.has_tensors and is_record(item)):
            raise NeedsConversion
        key.append((Snapshot, snapshot))
    else:
        key.append((kind, item))


def rebuilt(item: Any, leaf: Callable[[Any], Any]) -> Any:
    """The same nest of tuples, lists and dicts, with `leaf` applied to all else in the order of `flatten`."""
    if isinstance(item, dict):
        return {name: rebuilt(each, leaf) for name, each in item.items()}
    if isinstance(item, _SEQUENCES):
        return same_sequence(item, [rebuilt(each, leaf) for each in item])
    return leaf(item)


def same_sequence(like: Any, items: list[Any]) -> Any:
    """A named tuple, a list or a tuple, as `like` is."""
    return like._make(items) if hasattr(like, "_make") else items if isinstance(like, list) else tuple(items)


def leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, _NESTS):
        for each in item.values() if isinstance(item, dict) else item:
            yield from leaves(each)
    else:
        yield item


def converted(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """NumPy arrays become tensors on the other operands' device, and NumPy scalars become Python's."""
    if not (_has_numpy(args) or _has_numpy(kwargs.values())):
        return args, kwargs
    device = next((x.device for x in leaves((args, kwargs)) if type(x) in (Tensor, State)), kwargs.get("device"))

    def convert(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return from_host(item, device=device)
        if isinstance(item, np.generic) and isinstance(item := item.item(), np.generic):
            raise ArgumentTypeError(f"a NumPy {item.dtype} has no counterpart in Python: convert it")
        return item

    return rebuilt(args, convert), rebuilt(kwargs, convert)


def _has_numpy(items: Iterable[Any]) -> bool:
    return any(isinstance(x, _NUMPY) or (isinstance(x, _NESTS) and _has_numpy(leaves(x))) for x in items)
