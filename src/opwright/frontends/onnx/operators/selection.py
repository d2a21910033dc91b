"""Outputs whose size depends on the elements. Each operator counts in one segment, and fills in the next."""

from typing import Any

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates


def _count(node: Node, x: ow.Tensor) -> Any:
    return node.measure(lambda: [ow.count_nonzero(x)])[0]


@translates("NonZero")
def nonzero(node: Node) -> ow.Tensor:
    """A tensor with no axes counts as a vector, as in ONNX Runtime."""
    x = node.tensor(0)
    x = x if x.ndim else x[None]
    return ow.stack(ow.nonzero(x, size=_count(node, x)))


@translates("Compress", keeps_type=True)
def compress(node: Node) -> ow.Tensor:
    x, condition = node.tensors()
    require(condition.ndim == 1, f"condition has the shape {condition.shape}, and must be a vector")
    x, axis = _with_axis(node, x)
    condition = condition[: x.shape[axis]]
    return ow.compress(condition, x, axis, size=_count(node, condition))


def _with_axis(node: Node, x: ow.Tensor) -> tuple[ow.Tensor, int]:
    """A node with no axis works on the flattened tensor."""
    return (x.reshape(x.size), 0) if node.get("axis") is None else (x, node.axis(node["axis"], x.ndim))


@translates("Unique")
def unique(node: Node) -> tuple[ow.Tensor, ...]:
    x, axis = _with_axis(node, node.tensor(0))

    def padded_groups() -> list[ow.Tensor]:
        _, firsts, inverse, counts = ow.unique(x, True, True, True, axis, size=x.shape[axis])
        return [ow.count_nonzero(counts), firsts, inverse, counts]

    count, firsts, inverse, counts = node.measure(padded_groups)
    firsts = firsts[:count]
    counts = counts[:count]
    if not node.get("sorted", 1):
        order = ow.argsort(firsts)
        firsts = ow.gather(firsts, order)
        counts = ow.gather(counts, order)
        inverse = ow.gather(ow.argsort(order), inverse)
    return ow.gather(x, firsts, axis), firsts, inverse, counts
