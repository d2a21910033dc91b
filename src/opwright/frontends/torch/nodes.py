"""What a node of an ATen graph is, as the fake tensors in its `meta` tell."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from opwright.frontends.torch import memory
from opwright.frontends.torch.aten.table import Translation, find
from opwright.tensors.layout import MAX_RANK

aten = torch.ops.aten
_NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZES = (aten.sym_size.int, aten.sym_numel.default)
#: Their schemas do not say that they are views.
_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)


def value(node: Node) -> Any:
    return node.meta.get("val")


def tensors(node: Node) -> list[torch.Tensor]:
    """The fake tensors that it gives."""
    given = value(node)
    return [x for x in (given if isinstance(given, tuple | list) else [given]) if isinstance(x, torch.Tensor)]


def touched(node: Node) -> Iterator[torch.Tensor]:
    """The fake tensors that it takes or gives."""
    for each in (node, *node.all_input_nodes):
        yield from tensors(each)


def is_arithmetic(node: Node) -> bool:
    """Whether it computes a number from sizes and other numbers."""
    if node.op != "call_function" or not isinstance(value(node), _NUMBERS):
        return False
    return node.target in _SIZES or all(isinstance(value(each), _NUMBERS) for each in node.all_input_nodes)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target in _VIEWS or bool(getattr(node.target, "is_view", False))


def root(node: Node) -> Node:
    """The node whose memory it views."""
    while is_view(node):
        node = node.args[0]
    return node


def translation(node: Node) -> Translation | None:
    return find(node.target, any(x.is_complex() for x in touched(node)))


def obstacle(x: torch.Tensor) -> str:
    """Why opwright cannot hold a tensor like this, if it cannot."""
    if x.layout is not torch.strided or x.is_nested:
        return "sparse or nested tensors"
    if x.dtype not in memory.DTYPES and x.dtype not in memory.COMPLEX:
        return str(x.dtype)
    if x.device.type not in memory.DEVICE_TYPES:
        return f"the device {x.device}"
    if x.is_neg():
        return "a negated view"
    return f"{x.ndim} axes" if x.ndim + x.is_complex() > MAX_RANK else ""


def stored_shape(x: torch.Tensor) -> tuple[Any, ...]:
    """Its shape as one of our tensors."""
    return (*x.shape, 2) if x.is_complex() else tuple(x.shape)


def symbol(number: object) -> str | None:
    """A name for a symbolic integer, which equal ones share. None for anything else."""
    return str(number) if isinstance(number, torch.SymInt) and number.node.expr.free_symbols else None


def has_open_sizes(node: Node) -> bool:
    """Whether an extent or a stride of what it gives may differ from call to call."""
    return any(symbol(number) for x in tensors(node) for number in (*x.shape, *x.stride()))


def axis_order(x: torch.Tensor) -> list[int]:
    """Its axes as they lie in memory, outermost first."""
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in x.stride()]
    if None in strides:  # they depend on data
        return list(x.dim_order())
    return sorted(range(x.ndim), key=lambda axis: (-strides[axis], isinstance(n := x.shape[axis], int) and n == 1))
