"""Tensors that are made from a shape or a range."""

from math import ceil
from typing import Any

import numpy as np

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import folds, translates
from opwright.frontends.onnx.values import FLOATS, PLAIN, Value, host_numbers, is_small

#: Exporters fill a shape's worth of integers, to compare another shape with. Longer runs are data.
_MOST_AXES = 8


@folds("ConstantOfShape")
@translates("ConstantOfShape")
def constant_of_shape(node: Node) -> Value:
    shape = node.ints(0)
    require(all(extent >= 0 for extent in shape), f"the shape {shape} has a negative extent")
    fill: Value = node.get("value") or Value(np.zeros(1, np.float32))
    require(fill.read().size == 1, f"value must have one element, not the shape {fill.shape}")
    if fill.type not in FLOATS and len(shape) <= 2 and is_small(shape):
        return Value(np.full(shape, fill.read().reshape(())), fill.type)
    if fill.type in PLAIN:
        return Value(ow.full(shape, fill.read().item(), dtype=PLAIN[fill.type], device=node.device))
    return Value(ow.broadcast_to(fill.on(node.device).reshape(()), shape), fill.type)


@folds("Range")
@translates("Range")
def arange(node: Node) -> Any:
    dtype = PLAIN[node.type(0)]
    if node.type(0) in FLOATS:
        return _float_range(node).astype(dtype)
    start, limit, delta = map(node.integer, range(3))
    require(delta != 0, "delta is 0")
    count = max(-((start - limit) // delta), 0)
    if is_small([count]) and count <= _MOST_AXES:
        return host_numbers([start + at * delta for at in range(count)], code=node.type(0))
    return ow.arange(start, limit, delta, dtype=dtype, device=node.device)


def _float_range(node: Node) -> ow.Tensor:
    wide = "float64" if PLAIN[node.type(0)] == "float64" else "float32"
    if all(node.value(at).host is not None for at in range(3)):
        start, limit, delta = map(node.number, range(3))
        require(delta != 0, "delta is 0")
        count = max(ceil((limit - start) / delta), 0)
    else:
        start, limit, delta = (node.value(at).on(node.device).reshape(()).astype(wide) for at in range(3))
        exact = "float64" if node.device.capabilities.float64 else wide  # as ONNX Runtime counts the steps
        (count,) = node.measure(lambda: [ow.maximum(ow.ceil((limit.astype(exact) - start) / delta), 0).astype("int64")])
    steps: ow.Tensor = ow.arange(count, dtype="int64", device=node.device).astype(wide) * delta + start
    return steps
