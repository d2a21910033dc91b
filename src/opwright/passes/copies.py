"""Lets kernels read through copies: those of `contiguous` and `reshape`, and those that other passes left behind.

A reader takes the copy's source instead if strides can express its view of that, and the axis that was contiguous
still is. A copy that no reader needs any more is dead. This pass changes primitives and not calls, so it comes last.
"""

from typing import Any

from opwright.compiler.graph import Graph
from opwright.compiler.trace import Node
from opwright.passes.patterns import seen_through
from opwright.tensors.tensor import Tensor

#: The primitives that take any strides. Others may have been chosen for the layout that they were traced with.
_ANY_STRIDES = ("elementwise", "rows", "matmul", "attention")


def run(graph: Graph) -> None:
    copies: dict[object, Tensor] = {}
    for call in graph.calls:
        result = call.results
        if call.name in ("copy", "cast") and graph.origin(result) is call and _is_copy(result._base):
            copies[result._base] = result

    def forwarded(x: Any, any_strides: bool) -> Any:
        if type(x) is not Tensor or x._base not in copies or not isinstance(x._base, Node):
            return x
        source = seen_through(x, copies[x._base], x._base.operands[0])
        fits = source is not None and (_reads_as_well(source, x) if any_strides else source._layout is x._layout)
        return source if fits else x

    for call in graph.calls if copies else ():
        for node in call.nodes:
            if node.kind in _ANY_STRIDES:
                is_template = node.kind == "matmul" and node.formula is not None
                node.operands = tuple(forwarded(x, not is_template) for x in node.operands)


def _is_copy(node: Node) -> bool:
    source = node.operands[0]
    plain = node.kind == "elementwise" and source.dtype is node.dtype and source.device is node.device
    return bool(plain and not source._layout.mutable)


def _reads_as_well(source: Tensor, copy: Tensor) -> bool:
    """Whether the source is contiguous along the same axis, and its rows are aligned as well as the copy's."""
    if source._layout.contiguous and source._layout.align >= copy._layout.align:
        return True
    pairs = list(zip(source._layout.strides, copy._layout.strides))
    if source._layout.align < copy._layout.align or any((new == 1) != (old == 1) for new, old in pairs):
        return False
    return source.device.capabilities.is_cpu or all(new == 1 or new % 8 == 0 or old % 8 for new, old in pairs)
