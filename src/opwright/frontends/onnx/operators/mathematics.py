"""Einstein summation, determinants, shifts, and the inverse and hyperbolic functions."""

from typing import Any

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.elementwise import operands
from opwright.frontends.onnx.registry import translates


@translates("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh")
def function(node: Node) -> Any:
    return getattr(ow, node.op_type.lower())(node.tensor(0))


@translates("BitShift")
def bit_shift(node: Node) -> ow.Tensor:
    direction = node["direction"]
    require(direction in ("LEFT", "RIGHT"), f"direction is {direction!r}, and must be LEFT or RIGHT")
    return (ow.left_shift if direction == "LEFT" else ow.right_shift)(*operands(node))


@translates("Einsum")
def einsum(node: Node) -> ow.Tensor:
    return ow.einsum(node["equation"], *node.tensors())


@translates("Det")
def det(node: Node) -> ow.Tensor:
    return ow.det(node.tensor(0))
