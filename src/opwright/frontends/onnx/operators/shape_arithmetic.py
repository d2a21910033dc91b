"""Arithmetic on shapes and other small values that the host knows. No kernel runs, and a run-time size stays one."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from math import prod, trunc
from typing import Any

import numpy as np
from onnx import TensorProto

from opwright.errors import ArgumentError
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import folds
from opwright.frontends.onnx.values import FLOATS, INTEGERS, PLAIN, Array, Value, host_numbers, is_small, numpy_dtype
from opwright.sizes import computed, least, most


def _quotient(a: Any, b: Any) -> Any:
    """Rounded toward zero."""
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "Abs": abs, "Add": operator.add, "Div": _quotient, "Max": lambda *items: reduce(most, items),
    "Min": lambda *items: reduce(least, items), "Mod": operator.mod, "Mul": operator.mul, "Neg": operator.neg,
    "Sub": operator.sub, "Sum": lambda *items: sum(items),
}  # fmt: skip
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "Ceil": np.ceil, "Div": np.divide, "Floor": np.floor, "Mul": np.multiply,
    "Max": lambda *items: reduce(np.maximum, items), "Min": lambda *items: reduce(np.minimum, items),
    "Neg": np.negative, "Reciprocal": np.reciprocal, "Sqrt": np.sqrt, "Sub": np.subtract, "Pow": np.power,
    "Log": np.log, "Round": np.rint,
}  # fmt: skip
_TO_BOOL: dict[str, Callable[..., Any]] = {
    "And": operator.and_, "Equal": operator.eq, "Greater": operator.gt, "GreaterOrEqual": operator.ge,
    "Less": operator.lt, "LessOrEqual": operator.le, "Not": operator.not_, "Or": operator.or_, "Xor": operator.xor,
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceMax": partial(reduce, most),
    "ReduceMin": partial(reduce, least),
    "ReduceProd": prod,
    "ReduceSum": sum,
}


def _arrays(node: Node) -> list[Array]:
    return [node.array(at) for at in range(len(node.inputs))]


def _stays_small(node: Node) -> bool:
    return node.value(len(node.inputs) - 1).is_text or is_small(np.broadcast_shapes(*(x.shape for x in _arrays(node))))


def _each(function: Callable[..., Any], arrays: list[Array]) -> tuple[list[Any], tuple[int, ...]]:
    """A function of Python's own values, at each position."""
    arrays = list(np.broadcast_arrays(*arrays))
    return [function(*items) for items in zip(*(x.ravel().tolist() for x in arrays))], arrays[0].shape


def _in_floats(op_type: str, code: int, *numbers: float) -> float:
    """Rounded as the element type is, so that a size which is made from it is the one that other runtimes get."""
    with np.errstate(all="ignore"):
        return float(_ON_FLOATS[op_type](*np.array(numbers).astype(numpy_dtype(code))))


@folds(*_ON_INTEGERS, *_ON_FLOATS)
def arithmetic(node: Node) -> Any:
    code = node.type(0)
    if code in FLOATS and node.op_type in _ON_FLOATS:
        function: Callable[..., Any] = partial(computed, _in_floats, node.op_type, code)
    elif code in INTEGERS and node.op_type in _ON_INTEGERS and not node.get("fmod"):
        function = _ON_INTEGERS[node.op_type]
    else:
        return NotImplemented
    try:
        return host_numbers(*_each(function, _arrays(node)), code) if _stays_small(node) else NotImplemented
    except ZeroDivisionError:
        raise ArgumentError("an integer is divided by 0") from None


@folds(*_TO_BOOL)
def logic(node: Node) -> Any:
    if not _stays_small(node):
        return NotImplemented
    items, shape = _each(_TO_BOOL[node.op_type], _arrays(node))
    return np.array([bool(item) for item in items], bool).reshape(shape)


@folds("Where")
def where(node: Node) -> Any:
    arrays = _arrays(node)
    if not _stays_small(node):
        return NotImplemented
    if not (node.value(1).has_sizes or node.value(2).has_sizes):
        return Value(np.where(*arrays), node.type(1))
    return host_numbers(*_each(lambda condition, a, b: a if condition else b, arrays), node.type(1))


@folds("Cast")
def cast(node: Node, target: int | None = None) -> Any:
    target = target or node["to"]
    array = node.array(0)
    if target not in PLAIN or node.type(0) not in PLAIN:
        return NotImplemented
    if not node.value(0).has_sizes:
        if node.type(0) in FLOATS and target in INTEGERS and not np.all(_fits(array, target)):
            return NotImplemented  # the kernel saturates
        return array.astype(numpy_dtype(target))
    if target == TensorProto.BOOL:
        return np.array([bool(item != 0) for item in array.flat], bool).reshape(array.shape)
    if target in FLOATS:
        return host_numbers([computed(_rounded, target, item) for item in array.flat], array.shape, target)
    if target in (TensorProto.INT32, TensorProto.INT64):
        return host_numbers([trunc(item) for item in array.flat], array.shape, target)
    return NotImplemented


def _rounded(code: int, number: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.array(number).astype(numpy_dtype(code)))


def _fits(array: Array, target: int) -> Any:
    limits = np.iinfo(numpy_dtype(target))
    return (array.astype(np.float64) >= limits.min) & (array.astype(np.float64) < limits.max)


@folds(*_REDUCTIONS)
def reduction(node: Node) -> Any:
    array = node.array(0)
    if node.type(0) not in INTEGERS or array.ndim != 1 or not array.size or node.get("noop_with_empty_axes"):
        return NotImplemented
    total = _REDUCTIONS[node.op_type](array.tolist())
    return host_numbers([total], (1,) * node.get("keepdims", 1), node.type(0))
