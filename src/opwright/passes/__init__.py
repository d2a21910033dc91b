"""The passes that rewrite a compiled function's graph of operators (`compiler/graph.py`) before fusion.

Constants are folded after these (`compiler/constants.py`), so a pass may put any arithmetic on weights into the graph.
"""

from importlib import import_module

from opwright.compiler.graph import Graph
from opwright.compiler.trace import Trace
from opwright.tensors.tensor import Tensor

#: In order: each pass's module, whose `run(graph)` does it, and the operators of which a graph needs one for it to
#: apply. Any other graph does not even import it.
_PASSES = {
    "channels_last": {"conv1d", "conv2d", "conv3d"},
}


def optimize(trace: Trace, outputs: list[Tensor]) -> list[Tensor]:
    """Rewrite the trace in place. Returns its outputs, which keep their layouts."""
    for module, operators in _PASSES.items():
        if any(call.name in operators for call in trace.calls):
            graph = Graph(trace, outputs)
            import_module(f"{__name__}.{module}").run(graph)
            outputs = graph.outputs
    return outputs
