"""Arithmetic, comparisons and logic."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

import opwright as ow
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import INTEGERS

_UNARY = {
    "Abs": "abs", "BitwiseNot": "invert", "Ceil": "ceil", "Cos": "cos", "Erf": "erf", "Exp": "exp", "Expm1": "expm1",
    "Floor": "floor", "IsNaN": "isnan", "Log": "log", "Log1p": "log1p", "Neg": "negative", "Not": "logical_not",
    "Reciprocal": "reciprocal", "Round": "round", "Sign": "sign", "Sin": "sin", "Sqrt": "sqrt", "Tan": "tan",
    "Tanh": "tanh",
}  # fmt: skip
_BINARY = {
    "Add": "add", "And": "logical_and", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor", "Equal": "equal", "Greater": "greater", "GreaterOrEqual": "greater_equal",
    "Less": "less", "LessOrEqual": "less_equal", "Max": "maximum", "Min": "minimum", "Mul": "multiply",
    "Or": "logical_or", "Sub": "subtract", "Sum": "add", "Xor": "not_equal",
}  # fmt: skip
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def operands(node: Node, first: int = 0) -> list[Any]:
    """The inputs from `first` on. Those that the host knows are numbers, but one at least is a tensor."""
    found = [node.operand(at) for at in range(first, len(node.inputs))]
    if not any(isinstance(each, ow.Tensor) for each in found[:2]):
        found[0] = node.tensor(first)
    return found


@translates(*_UNARY)
def unary(node: Node) -> Any:
    return getattr(ow, _UNARY[node.op_type])(node.tensor(0))


@translates(*_BINARY)
def binary(node: Node) -> Any:
    function: Callable[[Any, Any], Any] = getattr(ow, _BINARY[node.op_type])
    return reduce(function, operands(node))


@translates("Mean")
def mean(node: Node) -> Any:
    return reduce(ow.add, operands(node)) / len(node.inputs)


@translates("Div")
def divide(node: Node) -> ow.Tensor:
    return (ow.trunc_divide if node.type(0) in INTEGERS else ow.divide)(*operands(node))


@translates("Mod")
def modulo(node: Node) -> ow.Tensor:
    return (ow.fmod if node.get("fmod") else ow.remainder)(*operands(node))


@translates("Pow")
def power(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    if node.type(0) in INTEGERS and node.type(1) not in INTEGERS:
        return ow.pow(x.astype("float64" if x.dtype == "int64" else "float32"), node.tensor(1)).astype(x.dtype)
    return ow.pow(x, node.operand(1)).astype(x.dtype)


@translates("IsInf")
def is_infinite(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    return ow.isinf(x) & ow.where(x > 0, bool(node.get("detect_positive", 1)), bool(node.get("detect_negative", 1)))


@translates("Where")
def where(node: Node) -> Any:
    if node.value(1).is_text:
        return np.where(*map(node.array, range(3)))
    return ow.where(node.tensor(0), *operands(node, 1))


@translates("Clip")
def clip(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    low, high = (node.operand(at) if node.has(at) else node.get(name) for at, name in ((1, "min"), (2, "max")))
    if node.opset < 11 and x.dtype == "float32":
        low, high = node.get("min", -_LARGEST_FLOAT), node.get("max", _LARGEST_FLOAT)
    return x if low is None and high is None else ow.clip(x, low, high)
