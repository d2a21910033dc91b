"""Sequences, which are lists of values, and optionals, which are their value or None."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import opwright as ow
from opwright.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.shapes import pieces
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import Value

#: Joining more tensors than this goes in stages, whose plans serve every length.
_MOST_JOINED = 16


def sequence(node: Node, at: int = 0) -> list[Any]:
    items = node.inputs[at]
    if not isinstance(items, list):
        raise ArgumentTypeError(f"input {at} must be a sequence")
    return items


def joined(values: list[Value], axis: int, device: ow.Device, new_axis: bool) -> Value:
    if values[0].is_text:
        return Value((np.stack if new_axis else np.concatenate)([value.read() for value in values], axis))
    parts = [value.on(device) for value in values]
    parts = [ow.expand_dims(part, axis) for part in parts] if new_axis else parts
    while len(parts) > 1:
        parts = [ow.concatenate(parts[at : at + _MOST_JOINED], axis) for at in range(0, len(parts), _MOST_JOINED)]
    return Value(parts[0], values[0].type)


def stacked(steps: Sequence[Value], axis: int, device: ow.Device) -> Value:
    """A loop's results. Their number is rounded up while they are joined, so that few trip counts need a new plan."""
    multiple = min(1 << (len(steps) - 1).bit_length(), _MOST_JOINED)
    whole = joined([*steps, *[steps[-1]] * (-len(steps) % multiple)], axis, device, new_axis=True)
    data = whole.read() if whole.is_text else whole.on(device)
    return Value(data[(*[slice(None)] * axis, slice(len(steps)))], whole.type)


def _position(node: Node, at: int, default: int, past_end: bool = False) -> int:
    length = len(sequence(node))
    position = int(node.integer(at, default))
    if not -length <= position < length + past_end:
        raise OutOfRangeError(f"position {position} is out of range for a sequence of {length}")
    return position + length * (position < 0)


@translates("SequenceEmpty", "SequenceConstruct")
def construct(node: Node) -> list[Any]:
    return list(node.inputs)


@translates("SequenceLength")
def length(node: Node) -> Any:
    return np.array(len(sequence(node)), np.int64)


@translates("SequenceAt")
def item_at(node: Node) -> Any:
    return sequence(node)[_position(node, 1, 0)]


@translates("SequenceInsert")
def insert(node: Node) -> list[Any]:
    items = sequence(node)
    at = _position(node, 2, len(items), past_end=True)
    return [*items[:at], node.value(1), *items[at:]]


@translates("SequenceErase")
def erase(node: Node) -> list[Any]:
    items = sequence(node)
    at = _position(node, 1, -1)
    return items[:at] + items[at + 1 :]


@translates("ConcatFromSequence")
def concat(node: Node) -> Value:
    require(sequence(node), "the sequence is empty")
    return joined(sequence(node), node["axis"], node.device, bool(node.get("new_axis")))


@translates("SplitToSequence")
def split(node: Node) -> list[Value]:
    data = node.array(0) if node.value(0).is_text else node.tensor(0)
    axis = node.axis(node.get("axis", 0), data.ndim)
    extent = data.shape[axis]
    if node.has(1) and node.shape(1):
        lengths = node.ints(1)
    else:
        each = node.integer(1, 1)
        require(each > 0, f"split must be positive, not {each}")
        lengths = [min(each, extent - at * each) for at in range(-(-extent // each))]
    parts = pieces(data, axis, lengths)
    if not node.has(1) and not node.get("keepdims", 1):
        parts = [part.reshape(part.shape[:axis] + part.shape[axis + 1 :]) for part in parts]
    return [Value(part, node.type(0)) for part in parts]


@translates("Optional")
def optional(node: Node) -> Any:
    return node.inputs[0] if node.has(0) else None


@translates("OptionalHasElement")
def has_element(node: Node) -> Any:
    return np.array(node.has(0))


@translates("OptionalGetElement")
def get_element(node: Node) -> Any:
    if not node.has(0):
        raise ArgumentError("the optional is empty")
    return node.inputs[0]
