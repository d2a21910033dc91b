"""Operators that search or run along an axis."""

import opwright as ow
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import INTEGERS


@translates("ArgMax", "ArgMin")
def position_of_extreme(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    axis = node.axis(node.get("axis", 0), x.ndim)
    find = ow.argmax if node.op_type == "ArgMax" else ow.argmin
    keepdims = bool(node.get("keepdims", 1))
    if node.get("select_last_index", 0):
        return x.shape[axis] - 1 - find(ow.flip(x, axis), axis, keepdims=keepdims)
    return find(x, axis, keepdims=keepdims)


@translates("TopK")
def top_k(node: Node) -> tuple[ow.Tensor, ow.Tensor]:
    x = node.tensor(0)
    k = node.integer(1) if node.opset >= 10 else node["k"]
    if node.get("largest", 1):
        return ow.top_k(x, k, node.get("axis", -1))
    reverse = ow.invert if node.type(0) in INTEGERS else ow.negative  # negating the least integer would wrap
    values, indices = ow.top_k(reverse(x), k, node.get("axis", -1))
    return reverse(values), indices


@translates("Hardmax")
def hardmax(node: Node) -> ow.Tensor:
    """Before opset 13, the axes from `axis` on count as one."""
    x = node.tensor(0)
    axis = node.axis(node.get("axis", -1 if node.opset >= 13 else 1), x.ndim)
    lines = x if node.opset >= 13 else x.reshape(*x.shape[:axis], -1)
    hot = _positions(node, lines.shape[axis], axis, lines.ndim) == ow.argmax(lines, axis, keepdims=True)
    return hot.astype(x.dtype).reshape(x.shape)


@translates("OneHot")
def one_hot(node: Node) -> ow.Tensor:
    indices, values = node.tensor(0).astype("int64"), node.tensor(2)
    depth = node.integer(1)
    axis = node.axis(node.get("axis", -1), indices.ndim + 1)
    indices = ow.expand_dims(ow.where(indices < 0, indices + depth, indices), axis)
    return ow.where(_positions(node, depth, axis, indices.ndim) == indices, values[1], values[0])


@translates("CumSum", "CumProd")
def cumulative(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    axis = node.axis(node.integer(1), x.ndim)
    scan, identity = (ow.cumsum, 0) if node.op_type == "CumSum" else (ow.cumprod, 1)
    along = (slice(None),) * axis
    order = (*along, slice(None, None, -1 if node.get("reverse", 0) else 1))
    terms = x[order]
    if node.get("exclusive", 0):
        widths = [(int(each == axis), 0) for each in range(x.ndim)]
        terms = ow.pad(terms, widths, constant_values=identity)[(*along, slice(-1))]
    return scan(terms, axis)[order].astype(x.dtype)


@translates("LogCumSumExp")
def log_cumulative_sum_of_exponentials(node: Node) -> ow.Tensor:
    return ow.logcumsumexp(node.tensor(0), node.get("axis", 0))


@translates("ReverseSequence")
def reverse_sequence(node: Node) -> ow.Tensor:
    x, lengths = node.tensors()
    time_axis, batch_axis = node.get("time_axis", 0), node.get("batch_axis", 1)
    steps = _positions(node, x.shape[time_axis], time_axis, x.ndim)
    lengths = lengths.reshape(x.shape[batch_axis], *[1] * (x.ndim - batch_axis - 1))
    return ow.take_along_axis(x, ow.where(steps < lengths, lengths - 1 - steps, steps), time_axis)


def _positions(node: Node, extent: int, axis: int, rank: int) -> ow.Tensor:
    """0, 1, 2... along one axis."""
    return ow.arange(extent, device=node.device).reshape([extent if each == axis else 1 for each in range(rank)])
