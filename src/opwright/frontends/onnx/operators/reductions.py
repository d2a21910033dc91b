"""The Reduce family."""

from collections.abc import Callable
from math import inf, prod

import opwright as ow
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.shapes import axes_of
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import FLOATS
from opwright.tensors.dtypes import plain_dtype

_Axes = tuple[int, ...]


def _sum(x: ow.Tensor, axes: _Axes) -> ow.Tensor:
    return ow.sum(x, axes, keepdims=True)


def _extreme(x: ow.Tensor, axes: _Axes, largest: bool) -> ow.Tensor:
    dtype = plain_dtype(x.dtype)
    if dtype == "bool":
        return (ow.any if largest else ow.all)(x, axes, keepdims=True)
    if prod(x.shape[axis] for axis in axes) == 0:
        lowest, highest = (-inf, inf) if dtype.is_float else (dtype.min, dtype.max)
        return ow.full(_kept(x, axes), lowest if largest else highest, dtype=dtype, device=x.device)
    return (ow.max if largest else ow.min)(x, axes, keepdims=True)


def _log_sum_exp(x: ow.Tensor, axes: _Axes) -> ow.Tensor:
    top = _extreme(x, axes, largest=True)
    top = ow.where(ow.isfinite(top), top, 0)
    return ow.log(_sum(ow.exp(x - top), axes)) + top


def _kept(x: ow.Tensor, axes: _Axes) -> list[int]:
    return [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]


#: Each keeps its axes.
_FORMULAS: dict[str, Callable[[ow.Tensor, _Axes], ow.Tensor]] = {
    "ReduceL1": lambda x, axes: _sum(ow.abs(x), axes),
    "ReduceL2": lambda x, axes: ow.sqrt(_sum(x * x, axes)),
    "ReduceLogSum": lambda x, axes: ow.log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: _extreme(x, axes, largest=True),
    "ReduceMean": lambda x, axes: ow.mean(x, axes, keepdims=True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, largest=False),
    "ReduceProd": lambda x, axes: ow.prod(x, axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}
_SEVERAL_STEPS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")


@translates(*_FORMULAS)
def reduction(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    dtype = x.dtype
    given = axes_of(node, 1) or (() if node.get("noop_with_empty_axes") else range(x.ndim))
    axes = tuple(sorted({node.axis(axis, x.ndim) for axis in given}))
    if node.op_type in _SEVERAL_STEPS and dtype in ("float16", "bfloat16"):
        x = x.astype("float32")
    if node.op_type == "ReduceMean" and node.type(0) not in FLOATS:
        result = ow.trunc_divide(_sum(x, axes), prod(x.shape[axis] for axis in axes))
    else:
        result = _FORMULAS[node.op_type](x, axes)
    result = result.astype(dtype)
    return result if node.get("keepdims", 1) else ow.squeeze(result, axes)
