"""Folds a `pad` with zeros into the padding of the convolution that reads it, which saves a pass over the image."""

from math import copysign

from opwright.compiler.graph import Graph, again
from opwright.compiler.trace import Call
from opwright.ops.padding import widths_of
from opwright.passes.patterns import CONVOLUTIONS, same, window_in
from opwright.tensors.tensor import Tensor


def run(graph: Graph) -> None:
    def rule(call: Call) -> Tensor | None:
        arguments = call.arguments
        pad = graph.origin(arguments["x"])
        if pad is None or pad.name != "pad" or not same(arguments["x"], pad.results) or not _adds_zeros(pad):
            return None
        rank = CONVOLUTIONS[call.name]
        x = pad.arguments["x"]
        widths = widths_of(pad.arguments["pad_width"], x.ndim)
        if any(type(n) is not int for pair in widths for n in pair) or any(map(any, widths[:-rank])) or x.size == 0:
            return None
        window = window_in(arguments)
        own = zip(window.before, window.after)
        result: Tensor = again(call, x=x, padding=tuple((a + c, b + d) for (a, b), (c, d) in zip(own, widths[-rank:])))
        return result

    if any(call.name in CONVOLUTIONS for call in graph.calls):
        graph.rewrite(rule, CONVOLUTIONS)


def _adds_zeros(pad: Call) -> bool:
    fill = pad.arguments["constant_values"]
    return pad.arguments["mode"] == "constant" and type(fill) in (int, float) and fill == 0 and copysign(1, fill) > 0
