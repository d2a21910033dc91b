"""Drops the casts and copies that change nothing, so that other passes see a value's producer and its readers."""

from opwright.compiler.graph import Graph, is_whole
from opwright.compiler.trace import Call
from opwright.passes.patterns import is_plain_cast, operands_of
from opwright.tensors.tensor import Tensor


def run(graph: Graph) -> None:
    def rule(call: Call) -> Tensor | None:
        source = operands_of(call)[0]
        if graph.origin(source) is None or not is_whole(source) or source.dtype is not call.results.dtype:
            return None
        # Two outputs never share memory, since another library may write to one.
        return source if is_plain_cast(call) and None not in graph.readers(call.results) else None

    names = ("cast", "copy")
    if any(call.name in names and rule(call) is not None for call in graph.calls):
        graph.rewrite(rule, names)
