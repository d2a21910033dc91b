"""How values enter and leave a compiled segment.

A plain tensor is itself. Any other value is a tuple of a tag, its tensor and its elements on the host. Small integers
are separate arguments there, so that they become run-time sizes. The tag is text, so that it does not.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

import opwright as ow
from opwright.frontends.onnx.values import FLOATS, INTEGERS, PLAIN, SMALL, Item, Map, Value, host_numbers, numpy_dtype
from opwright.sizes import identity, is_open

#: Stands for a sequence or for strings, which would need a plan for each length or text. Their nodes run eagerly.
OUTSIDE: Any = "outside"


def is_outside(item: Item) -> bool:
    return isinstance(item, list | Map) or (item is not None and item.is_text)


def packed(item: Item, with_host: bool = False) -> Any:
    """The elements go along if the value has no tensor, or if they are asked for."""
    if not isinstance(item, Value):
        return [packed(each) for each in item] if isinstance(item, list) else item
    if item.tensor is not None and not with_host:
        return item.tensor if item.type in PLAIN else (str(item.type), item.tensor)
    host = item.read()
    tag = " ".join(map(str, (item.type, *host.shape)))
    if host.size and (host.dtype == object or (item.type in INTEGERS and host.size <= SMALL)):
        return tag, item.tensor, *host.ravel().tolist()
    if item.type in FLOATS and 0 < host.size <= SMALL and _are_counts(host.ravel().tolist()):
        return tag, item.tensor, *map(int, host.flat)
    return tag, item.tensor, host.tobytes()


def _are_counts(numbers: list[float]) -> bool:
    """Exporters keep some sizes in floats."""
    return all(0 < number <= 2**24 and number.is_integer() for number in numbers)


def unpacked(data: Any) -> Item:
    if type(data) is ow.Tensor:
        return Value(data)
    if not isinstance(data, tuple):
        return [unpacked(each) for each in data] if isinstance(data, list) else data
    tag, tensor, *elements = data
    code, *shape = map(int, tag.split())
    if not elements:
        return Value(tensor, code)
    if code == TensorProto.STRING:
        value = Value(np.array(elements if all(shape) else [], object).reshape(shape), code)
    elif isinstance(elements[0], bytes):
        value = Value(np.frombuffer(elements[0], numpy_dtype(code)).reshape(shape), code)
    else:
        value = host_numbers(elements, shape, code)
    value.tensor = tensor
    return value


class Varying(NamedTuple):
    """Which of a value's numbers are run-time sizes from the first run on. Each has a name, and the others None."""

    axes: Sequence[str | None] = ()
    elements: Sequence[str | None] = ()


def varying(name: str, value: Value, is_read: bool) -> Varying:
    """For a value that one segment hands to the next. What the host reads from the device is expected to vary."""
    axes = [_label(extent) for extent in value.shape]
    if value.host is not None:
        return Varying(axes, [_label(each) for each in value.host.flat] if value.has_sizes else ())
    return Varying(axes, [f"{name} {at}" for at in range(SMALL)] if is_read else ())


def _label(number: Any) -> str | None:
    return str(identity(number)) if is_open(number) else None


def named_sizes(data: Any, names: Varying) -> Iterator[Any]:
    """What `Compiled` is told about each tensor and each int of a packed value."""
    parts = data if isinstance(data, tuple) else (data,)
    elements = iter(names.elements)
    for part in parts:
        if type(part) is ow.Tensor:
            yield list(names.axes) if len(names.axes) == part.ndim else None
        elif type(part) is int:
            name = next(elements, None)
            yield name if name and part > 0 else ""
