"""Calls opwright's operators for the nodes of an ATen graph. It runs while a compiled function is traced."""

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

import opwright as ow
from opwright import sizes
from opwright.errors import ArgumentError, ArgumentTypeError
from opwright.frontends.torch import memory, nodes
from opwright.frontends.torch.aten.table import Pairs, Unsupported, cast
from opwright.interchange import borrowing

aten = torch.ops.aten
#: PyTorch's functions of symbolic numbers, in forms that keep a run-time size one.
_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    aten.sym_size.int: lambda x, axis: _shape(x)[axis],
    aten.sym_numel.default: lambda x: prod(_shape(x)),
    torch.sym_max: sizes.most,
    torch.sym_min: sizes.least,
    torch.sym_float: lambda number: number * 1.0,
    torch.sym_not: operator.not_,
    torch.sym_ite: lambda condition, a, b: a if condition else b,
    torch.sym_sum: sum,
}


class Untranslatable(Exception):
    """A node whose arguments turned out to have no translation."""

    def __init__(self, node: Node, reason: str) -> None:
        self.node = node
        self.reason = reason


class Interpreter:
    def __init__(self, values: dict[Node, Any], device: ow.Device, seed: ow.Tensor | None) -> None:
        self._values = values
        self._device = device
        self._seed = seed

    def run(self, body: Sequence[Node], outputs: Sequence[Node]) -> list[ow.Tensor]:
        """Each output is a new row-major tensor, with its axes in the order in which PyTorch expects them in memory."""
        for number, node in enumerate(body):
            try:
                self._values[node] = self._evaluate(node, number)
            except (Unsupported, ArgumentError, ArgumentTypeError) as error:
                raise Untranslatable(node.args[0] if node.target is operator.getitem else node, str(error)) from error
        results = []
        taken = set()
        for node in outputs:
            x = self._as_in_memory(node)
            while not borrowing.is_whole(x) or borrowing.origin(x) in taken:  # equal values are computed once
                x = ow.copy(x)
            taken.add(borrowing.origin(x))
            results.append(x)
        return results

    def _as_in_memory(self, node: Node) -> ow.Tensor:
        x: ow.Tensor = self._values[node]
        order = nodes.axis_order(nodes.value(node))
        return x.transpose([*order, *range(len(order), x.ndim)])

    def _operand(self, node: Node) -> Any:
        fake = nodes.value(node)
        return Pairs(self._values[node]) if isinstance(fake, torch.Tensor) and fake.is_complex() else self._values[node]

    def _evaluate(self, node: Node, number: int) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._operand)
        if nodes.is_arithmetic(node):
            return _ARITHMETIC.get(node.target, node.target)(*args, **kwargs)
        if node.target is operator.getitem:
            item = args[0][args[1]]
            return _conformed(item() if callable(item) else item, node)
        if node.target is aten.as_strided.default:
            return self._as_strided(node.args[0], *args[1:], **kwargs)
        if node.target is aten.as_strided_scatter.default:
            return self._as_strided_scatter(node.args[0], *args[1:], **kwargs)
        translation = nodes.translation(node)
        assert translation
        first = next(iter(nodes.tensors(node)), None)
        given = {**kwargs, "device": self._device, "seed": (self._seed, number)}
        if first is not None:
            given |= {"dtype": _dtype(first), "is_complex": first.is_complex(), "place": first.device.type}
        if "shapes" in translation.keywords:
            given["shapes"] = [[n if type(n) is int else None for n in x.shape] for x in nodes.tensors(node)]
        wanted = {name: item for name, item in given.items() if name in translation.keywords}
        return _conformed(translation.function(*args, **wanted), node)

    def _as_strided(self, node: Node, size: list[int], stride: list[int], storage_offset: int | None = None) -> Any:
        """Its arguments speak of the memory that PyTorch would have used."""
        base = nodes.root(node)
        if base not in self._values or nodes.value(base).dtype != nodes.value(node).dtype:
            raise Unsupported("a view of a view")
        return borrowing.as_strided(self._flat(base), size, stride, _start(base, node, storage_offset))

    def _as_strided_scatter(
        self, node: Node, values: ow.Tensor, size: list[int], stride: list[int], storage_offset: int | None = None
    ) -> ow.Tensor:
        start = _start(node, node, storage_offset)
        borrowing.as_strided(flat := self._flat(node), size, stride, start)  # checks the bounds
        result = ow.as_strided_scatter(flat, cast(values, flat.dtype), stride, start)
        order = nodes.axis_order(nodes.value(node))
        return result.reshape(self._as_in_memory(node).shape).transpose([*map(order.index, range(len(order)))])

    def _flat(self, node: Node) -> ow.Tensor:
        """Its elements as they would lie in PyTorch's memory."""
        if not torch._prims_common.is_non_overlapping_and_dense_or_false(nodes.value(node)):
            raise Unsupported("a tensor with gaps")
        return self._as_in_memory(node).reshape(-1)


def _start(base: Node, view: Node, storage_offset: int | None) -> int:
    """A storage offset, which is by default the view's, as one from the first element of `base`."""
    first = nodes.value(base).storage_offset()
    given = nodes.value(view).storage_offset() if storage_offset is None else storage_offset
    if isinstance(first, torch.SymInt) or isinstance(given, torch.SymInt):
        raise Unsupported("at an offset that varies")
    start: int = given - first
    return start


def _shape(x: ow.Tensor | Pairs) -> tuple[int, ...]:
    return x.floats.shape[:-1] if isinstance(x, Pairs) else x.shape


def _dtype(x: torch.Tensor) -> str:
    return memory.DTYPES.get(x.dtype) or memory.COMPLEX[x.dtype]


def _conformed(result: Any, node: Node) -> Any:
    """A result in PyTorch's dtype. One of another shape is refused: it would be read as if it had PyTorch's."""
    expected = nodes.value(node)
    if not isinstance(expected, torch.Tensor):
        return result
    shape = nodes.stored_shape(expected)
    if len(shape) != result.ndim or any(type(n) is int and n != m for n, m in zip(shape, result.shape)):
        raise Unsupported(f"the result has shape {result.shape}, and PyTorch's {tuple(shape)}")
    return cast(result, _dtype(expected))
