"""Runs of nodes that an exporter writes for one function, and that lose some of its meaning."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import opwright as ow
from opwright.frontends.onnx.registry import Translation
from opwright.frontends.onnx.values import FLOATS, Item, Value

if TYPE_CHECKING:
    from opwright.frontends.onnx.graph import Operation

#: In a pattern, a tuple is a node's type and inputs, a number is a constant, and a string is any one value.
_ANGLE = ("Atan", ("Div", "y", "x"))
_TURNED = ("Where", ("Greater", "y", 0), ("Add", _ANGLE, math.pi), ("Sub", _ANGLE, math.pi))
_ATAN2 = ("Where", ("Less", "x", 0), _TURNED, _ANGLE)


def restore_atan2(operations: Sequence[Operation], constants: Mapping[str, Item]) -> None:
    """As PyTorch exports it, atan2 is NaN at the origin, and -pi for pi on the negative x axis.

    Vocoders take the phase of a spectrum with it. A transform with enough rounding noise never meets those points, and
    an accurate one meets them in every silent bin.
    """
    makers = {each.outputs[0]: each for each in operations if each.outputs and not each.domain}

    def matches(name: str, pattern: Any, found: dict[str, str]) -> bool:
        if isinstance(pattern, str):
            return found.setdefault(pattern, name) == name
        if not isinstance(pattern, tuple):
            return _is_number(constants.get(name), pattern)
        maker = makers.get(name)
        if maker is None or maker.op_type != pattern[0] or len(maker.inputs) != len(pattern) - 1:
            return False
        return all(matches(each, part, found) for each, part in zip(maker.inputs, pattern[1:]))

    for name, operation in makers.items():
        found: dict[str, str] = {}
        if matches(name, _ATAN2, found):
            operation.op_type = "Atan2"
            operation.inputs = operation.reads = (found["y"], found["x"])
            operation.translation = Translation(lambda node: ow.atan2(*node.tensors()))


def _is_number(item: Item, number: float) -> bool:
    """Whether it is that number, rounded to its type, with no axes."""
    if not isinstance(item, Value) or item.host is None or item.type not in FLOATS or item.shape:
        return False
    return bool(item.host == item.host.dtype.type(number))
