"""Runs a float32 model in 16 bits.

Matrices of weights are stored *narrow*. All else that is float32 starts *wide*, and is narrowed where it meets a narrow
tensor. So positions, frequencies and masks are worked out in float32. Narrowing saturates, so that a mask of -3.4e38
stays finite. Squares and sums are widened again, since a norm that comes in pieces would overflow. So is
arithmetic with a number that 16 bits cannot hold.
"""

from __future__ import annotations

from math import copysign, isfinite
from typing import TYPE_CHECKING, Any

import opwright as ow
from opwright.frontends.onnx.values import PLAIN, Item, Value
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.tracing import untraced

if TYPE_CHECKING:
    from opwright.frontends.onnx.node import Node

_WIDENED = frozenset({
    "BitCast", "CumSum", "DynamicQuantizeLinear", "Exp", "Pow", "QuantizeLinear", "ReduceL1", "ReduceL2",
    "ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSum", "ReduceSumSquare",
})  # fmt: skip
#: These scale by a wide tensor in float32, and narrow the result.
_SCALING = frozenset({"Div", "Mul"})
#: These may keep a tensor from 0 by a tiny number. A huge one is a mask there, and saturates.
_LIFTING = frozenset({"Add", "Clip", "Max"})
_SMALLEST_FLOAT16 = 2.0**-24
_LEAST_NORMAL_FLOAT16 = 2.0**-14
_LARGEST_FLOAT16 = 65504.0


def narrowed(x: ow.Tensor, dtype: str) -> ow.Tensor:
    largest = float(plain_dtype(dtype).max)
    return ow.clip(x, -largest, largest).astype(dtype)


_narrowed_weight = ow.compile(narrowed)


def weight(x: ow.Tensor, dtype: str) -> ow.Tensor:
    if x.dtype != "float32" or dtype == "float32" or sum(extent > 1 for extent in x.shape) < 2:
        return x
    with untraced():
        return _narrowed_weight(x.reshape(-1), dtype).reshape(x.shape)


def width(node: Node) -> str | None:
    """The dtype that a node's float32 and narrow inputs are brought to, if any."""
    narrow = node.scope.model.float_dtype
    if narrow == "float32":
        return None
    inputs = node.operation.inputs
    if node.op_type in _WIDENED or (node.op_type == "Mul" and inputs[0] == inputs[1]):
        return "float32"
    if narrow == "float16" and any(_needs_range(node.op_type, item) for item in node.inputs):
        return "float32"
    tensors = [item.tensor for item in node.inputs if isinstance(item, Value) and item.tensor is not None]
    return narrow if any(x.dtype == narrow for x in tensors) else None


def _needs_range(op_type: str, item: Item) -> bool:
    """Whether it is one number, and this operator's result might change if it were brought into float16's range."""
    if not isinstance(item, Value) or item.host is None or item.host.size != 1 or PLAIN.get(item.type) != "float32":
        return False
    if item.has_sizes:
        return op_type in _SCALING
    magnitude = abs(item.host.item())
    if 0 < magnitude < _LEAST_NORMAL_FLOAT16:
        return op_type in _SCALING or op_type in _LIFTING
    return magnitude > _LARGEST_FLOAT16 and op_type in _SCALING


def fitted(node: Node, at: int, x: ow.Tensor, dtype: str) -> ow.Tensor:
    if dtype == "float32":
        return x.astype(dtype) if x.dtype == node.scope.model.float_dtype else x
    scales = node.op_type in _SCALING and not node.scope.model.is_constant(node.operation.inputs[at])
    is_statistic = node.op_type == "BatchNormalization" and at > 0  # a variance is a square
    return narrowed(x, dtype) if x.dtype == "float32" and not (scales or is_statistic) else x


def fitted_number(number: Any, dtype: str) -> Any:
    """It is not rounded to infinity or to 0."""
    if dtype == "float32" or not isinstance(number, float) or not number or not isfinite(number):
        return number
    smallest = _SMALLEST_FLOAT16 if dtype == "float16" else 0.0
    return copysign(min(max(abs(number), smallest), float(plain_dtype(dtype).max)), number)


def finished(node: Node, result: Any, dtype: str) -> Any:
    is_wide = isinstance(result, ow.Tensor) and result.dtype == "float32"
    return result.astype(dtype) if is_wide and node.op_type in _SCALING else result


def as_declared(node: Node) -> Any:
    """The translation that gives an output of the graph its declared type. With none, a narrow one is widened."""
    declared = PLAIN.get(node["to"])

    def restored(item: Any) -> Any:
        if isinstance(item, list):
            return [restored(each) for each in item]
        x = item.tensor if isinstance(item, Value) else None
        if x is None or not (declared or x.dtype == node.scope.model.float_dtype):
            return item
        return x.astype(declared or "float32")

    return restored(node.inputs[0])
