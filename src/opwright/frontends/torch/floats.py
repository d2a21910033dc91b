"""Keeps Python floats constant under `dynamic=True`, until one is seen to change.

Dynamo would pass each as a float64 tensor on the CPU, a norm's epsilon too. That costs a copy on each call, and hides
the norm from the passes.
"""

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx import GraphModule

#: By its symbol, which Dynamo names after where the float came from.
first_values: dict[str, float] = {}
#: The symbols that are constants at our request, in the graph that is being compiled.
_fixed: set[str] = set()


def fix_steady_floats(module: GraphModule) -> None:
    """If there are any, Dynamo traces the function again with them as constants."""
    if torch._dynamo.config.assume_static_by_default:  # then a float is open only because it has changed
        return
    values = [node.meta.get("example_value") for node in module.graph.find_nodes(op="call_method", target="item")]
    floats = {str(x.node._expr): x.node.hint for x in values if isinstance(x, torch.SymFloat) and x.node.has_hint()}
    steady = [name for name, value in floats.items() if first_values.setdefault(name, value) == value]
    if fresh := [name for name in steady if not TensorifyState.should_specialize(name)]:
        _fixed.update(fresh)
        TensorifyState.force_specializations.update(fresh)
        raise TensorifyScalarRestartAnalysis


def release_floats() -> None:
    """Once the graph is compiled. Dynamo would keep the request, and compile again for each new value."""
    TensorifyState.force_specializations.difference_update(_fixed)
    _fixed.clear()
