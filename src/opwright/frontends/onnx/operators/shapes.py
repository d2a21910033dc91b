"""Operators that only move elements. Each works alike on the device, and on shapes and strings on the host."""

from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

import opwright as ow
from opwright.errors import OutOfRangeError, require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import folds, translates
from opwright.frontends.onnx.values import Value, host_numbers, is_on_host, is_small
from opwright.sizes import is_open

#: Exporters write "to the end" as the largest int32 or int64, some of them even with a negative step.
_ENDLESS = 2**31 - 1


def _data(node: Node) -> Any:
    """The first input, as a NumPy array if shape arithmetic can go on with it, else as a tensor."""
    return node.array(0) if is_on_host(node.value(0)) else node.tensor(0)


def _moved(node: Node, data: Any) -> Value:
    if isinstance(data, np.ndarray) and data.dtype == object and not isinstance(next(data.flat, ""), str | bytes):
        return host_numbers(data.ravel().tolist(), data.shape, node.type(0))
    return Value(data, node.type(0))


def _reshaped(node: Node, shape: list[int]) -> Value:
    data = _data(node)
    if isinstance(data, np.ndarray):
        shape = [int(extent) for extent in shape]
    return _moved(node, data.reshape(shape))


def axes_of(node: Node, at: int) -> list[int] | None:
    """Later opsets have an input where earlier ones have an attribute."""
    axes = node.ints(at, node.get("axes"))
    return None if axes is None else [int(axis) for axis in axes]


@translates("Shape")
def shape(node: Node) -> Value:
    return host_numbers(node.shape(0)[node.get("start", 0) : node.get("end")])


@translates("Size")
def size(node: Node) -> Value:
    return host_numbers([prod(node.shape(0))], ())


@folds("Identity")
@translates("Identity")
def identity(node: Node) -> Any:
    return node.inputs[0]


@folds("Reshape")
@translates("Reshape")
def reshape(node: Node) -> Value:
    new = node.ints(1)
    old = node.shape(0)
    if not node.get("allowzero"):
        require(all(extent != 0 for extent in new[len(old) :]), "shape has a 0 past the input's last axis")
        new = [old[at] if extent == 0 else extent for at, extent in enumerate(new)]
    return _reshaped(node, new)


@folds("Flatten")
@translates("Flatten")
def flatten(node: Node) -> Value:
    old = node.shape(0)
    axis = node.get("axis", 1)
    require(abs(axis) <= len(old), f"axis {axis} is out of range for {len(old)} axes")
    return _reshaped(node, [prod(old[:axis]), prod(old[axis:])])


@folds("Squeeze")
@translates("Squeeze")
def squeeze(node: Node) -> Value:
    old = node.shape(0)
    given = axes_of(node, 1) or None  # ONNX Runtime takes an empty list for none
    ones = (at for at, extent in enumerate(old) if extent == 1)
    axes = set(ones) if given is None else {node.axis(axis, len(old)) for axis in given}
    require(all(old[axis] == 1 for axis in axes), f"axes {given} of the shape {old} must have one element")
    return _reshaped(node, [extent for at, extent in enumerate(old) if at not in axes])


@folds("Unsqueeze")
@translates("Unsqueeze")
def unsqueeze(node: Node) -> Value:
    given = axes_of(node, 1) or []
    rank = len(node.shape(0)) + len(given)
    axes = {node.axis(axis, rank) for axis in given}
    require(len(axes) == len(given), f"axes {given} has an axis twice")
    old = iter(node.shape(0))
    return _reshaped(node, [1 if at in axes else next(old) for at in range(rank)])


@folds("Transpose")
@translates("Transpose")
def transpose(node: Node) -> Value:
    return _moved(node, _data(node).transpose(node.get("perm") or list(range(len(node.shape(0))))[::-1]))


def _cut(start: Any, stop: Any, step: Any, extent: int) -> slice:
    """Python's slices clamp as ONNX's do, but for a backward one that starts before the first element."""
    require(step != 0, "a step is 0")
    if step < 0 and start < -extent:
        start = 0
    endless = (stop >= _ENDLESS or (step < 0 and stop <= -_ENDLESS)) and extent < _ENDLESS
    return slice(start, None if endless else stop, step)


@folds("Slice")
@translates("Slice")
def sliced(node: Node) -> Value:
    old = node.shape(0)
    starts, ends = (node.ints(1), node.ints(2)) if node.opset >= 10 else (node["starts"], node["ends"])
    axes = axes_of(node, 3) or range(len(starts))
    steps = node.ints(4, [1] * len(starts))
    require(len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length")
    index = [slice(None)] * len(old)
    for axis, start, stop, step in zip(axes, starts, ends, steps):
        index[node.axis(axis, len(old))] = _cut(start, stop, step, old[axis])
    data = _data(node)
    if isinstance(data, np.ndarray) and data.dtype != object:  # NumPy would pin a run-time size
        index = [
            slice(cut.start, None, 1) if cut.step == 1 and (cut.stop or 0) >= n else cut for cut, n in zip(index, old)
        ]
        data = node.tensor(0) if any(is_open(cut.start) or is_open(cut.stop) for cut in index) else data
    return _moved(node, data[(*index, ...)])


def pieces(data: Any, axis: int, lengths: list[int]) -> list[Any]:
    fits = sum(lengths) == data.shape[axis] and all(length >= 0 for length in lengths)
    require(fits, f"lengths {lengths} do not make up axis {axis} of the shape {data.shape}")
    before = [slice(None)] * axis
    return [data[(*before, slice(end - length, end))] for length, end in zip(lengths, accumulate(lengths))]


@folds("Split")
@translates("Split")
def split(node: Node) -> tuple[Value, ...]:
    axis = node.axis(node.get("axis", 0), len(node.shape(0)))
    lengths = node.ints(1, node.get("split"))
    if not lengths:
        extent = node.shape(0)[axis]
        each = -(-extent // node.output_count)
        lengths = [max(0, min(each, extent - at * each)) for at in range(node.output_count)]
    return tuple(_moved(node, piece) for piece in pieces(_data(node), axis, lengths))


@folds("Concat")
@translates("Concat")
def concat(node: Node) -> Value:
    if all(map(is_on_host, node.inputs)):
        return _moved(node, np.concatenate([node.array(at) for at in range(len(node.inputs))], node["axis"]))
    parts = node.tensors()
    parts = [part for part in parts if 0 not in part.shape] or parts  # ONNX Runtime joins an empty tensor to any other
    return _moved(node, parts[0] if len(parts) == 1 else ow.concatenate(parts, node["axis"]))


@folds("Gather")
@translates("Gather")
def gather(node: Node) -> Value:
    old = node.shape(0)
    axis = node.axis(node.get("axis", 0), len(old))
    indices = node.value(1)
    if indices.host is not None and (indices.host.size == 1 or (is_on_host(node.value(0)) and is_on_host(indices))):
        for index in node.ints(1):
            if not -old[axis] <= index < old[axis]:
                raise OutOfRangeError(f"index {index} is out of range for axis {axis} of the shape {old}")
    data = _data(node)
    known = node.known(1)
    if isinstance(data, np.ndarray) and ((known is not None and known.size <= data.size) or _is_text(node)):
        picks = node.array(1).astype(np.int64)
        return _moved(node, data.take(picks.ravel(), axis).reshape((*old[:axis], *picks.shape, *old[axis + 1 :])))
    if known is not None and known.size == 1:
        return _moved(node, node.tensor(0)[(*[slice(None)] * axis, *[None] * known.ndim, known.item())])
    return _moved(node, ow.gather(node.tensor(0), node.tensor(1), axis))


def _is_text(node: Node) -> bool:
    return node.value(0).is_text


@folds("Expand")
@translates("Expand")
def expand(node: Node) -> Value:
    old = node.shape(0)
    given = node.ints(1)
    rank = max(len(old), len(given))
    pairs = zip([1] * (rank - len(old)) + list(old), [1] * (rank - len(given)) + given)
    new = [own if wanted == 1 else wanted if own == 1 else _same(own, wanted, old, given) for own, wanted in pairs]
    if _is_text(node) or (is_on_host(node.value(0)) and is_small(new)):
        return _moved(node, np.broadcast_to(node.array(0), [int(extent) for extent in new]))
    return _moved(node, ow.broadcast_to(node.tensor(0), new))


def _same(own: int, wanted: int, old: Any, given: Any) -> int:
    if own != wanted:
        require(False, f"the shape {old} does not broadcast with {given}")
    return own


@folds("Tile")
@translates("Tile")
def tile(node: Node) -> Value:
    repeats = node.ints(1)
    old = node.shape(0)
    require(len(repeats) == len(old), f"repeats must have {len(old)} elements, not {len(repeats)}")
    if _is_text(node) or (is_on_host(node.value(0)) and is_small([*old, *repeats])):
        return _moved(node, np.tile(node.array(0), [int(count) for count in repeats]))
    return _moved(node, ow.tile(node.tensor(0), repeats))


@translates("Pad", keeps_type=True)
def pad(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    pads = node.ints(1) if node.opset >= 11 else node["pads"]
    axes = [node.axis(axis, x.ndim) for axis in axes_of(node, 3) or range(x.ndim)]
    require(len(pads) == 2 * len(axes), f"pads must have {2 * len(axes)} elements, not {len(pads)}")
    given = dict(zip(axes, zip(pads, pads[len(axes) :])))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    mode = node.get("mode", "constant")
    # What one end takes away may be more than there is, and then comes out of the other's padding.
    widths = [
        (max(before + min(extent + after, 0), 0), max(after + min(extent + before, 0), 0))
        for extent, (before, after) in zip(x.shape, pairs)
    ]
    kept = [slice(max(-before, 0), max(extent + min(after, 0), 0)) for extent, (before, after) in zip(x.shape, pairs)]
    x = x[tuple(kept)]
    if all(before == 0 and after == 0 for before, after in widths):
        return x
    if mode != "constant":
        return ow.pad(x, widths, mode)
    if not node.has(2):
        return ow.pad(x, widths, constant_values=node.get("value", 0))
    fill = node.operand(2)
    if isinstance(fill, int | float):
        return ow.pad(x, widths, constant_values=fill)
    inside = ow.pad(ow.ones_like(x, dtype="bool"), widths)
    return ow.where(inside, ow.pad(x, widths), node.tensor(2).reshape(()))
