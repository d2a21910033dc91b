"""The passes that rewrite a compiled function's graph of operators (`compiler/graph.py`) before fusion.

Constants are folded after these (`compiler/constants.py`), so a pass may put any arithmetic on weights into the graph.
"""

from importlib import import_module

from opwright.compiler.graph import Graph
from opwright.compiler.trace import Trace
from opwright.tensors.tensor import Tensor

_PRODUCTS = {"matmul", "linear"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
#: In order: each pass's module, whose `run(graph)` does it, and the operators of which a graph needs one for it to
#: apply. Any other graph does not even import it.
_PASSES = {
    "identities": {"copy", "cast"},
    "quantized": {"dequantize_linear"},
    "padding": {"pad"},
    "norms": {"sqrt", "rsqrt", "pow"},
    "activations": {"erf", "tanh", "sigmoid", "exp"},
    "softmax": {"exp", "where"},
    "attention": {"softmax"},
    "affine": _PRODUCTS | _CONVOLUTIONS,
    "siblings": _PRODUCTS,
    "channels_last": {*_CONVOLUTIONS, "conv_integer"},
    "packing": _PRODUCTS,
    "copies": {"copy", "cast"},
}


def optimize(trace: Trace, outputs: list[Tensor]) -> list[Tensor]:
    """Rewrite the trace in place. Returns its outputs, which keep their layouts."""
    graph = None
    for module, operators in _PASSES.items():
        if any(call.name in operators for call in trace.calls):
            graph = graph or Graph(trace, outputs)
            import_module(f"{__name__}.{module}").run(graph)
    return graph.outputs if graph else outputs
