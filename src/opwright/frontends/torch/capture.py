"""Lowers one of Dynamo's graphs to functional graphs of ATen operators, forward and backward, with AOTAutograd."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from opwright.frontends.torch import aten, attention  # noqa: F401 (importing `aten` fills the table of translations)
from opwright.frontends.torch.decompositions import decompositions
from opwright.frontends.torch.options import Options
from opwright.frontends.torch.partition import Partitioned
from opwright.frontends.torch.recorder import record


def capture(module: GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
    graph = None if trains else record(module, inputs)
    if graph is None:
        return _through_autograd(module, inputs, options, trains)
    pairs = zip(graph.find_nodes(op="placeholder"), module.graph.find_nodes(op="placeholder"), inputs)
    weights = [node for node, original, x in pairs if _is_weight(original, x)]
    function = Partitioned(module, graph, weights, options)
    return lambda *args: function(list(args))


def _is_weight(node: Node, x: object) -> bool:
    """Dynamo marks a module's parameters and buffers as static."""
    return isinstance(x, torch.nn.Parameter) or bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def _through_autograd(module: GraphModule, inputs: Sequence[Any], options: Options, trains: bool) -> Callable[..., Any]:
    from torch._dynamo.backends.common import aot_autograd

    # In training the weights change on every step, so they are never constants.
    thawed = options._replace(freeze=False)

    def inference(graph: GraphModule, _: object) -> Partitioned:
        return Partitioned(graph, graph.graph, _weights(graph), options)

    def forward(graph: GraphModule, _: object) -> Partitioned:
        return Partitioned(graph, graph.graph, _weights(graph), thawed)

    def backward(graph: GraphModule, _: object) -> Partitioned:
        return Partitioned(graph, graph.graph, (), thawed)

    attention.keep_whole(module)
    lower = aot_autograd(
        inference_compiler=inference, fw_compiler=forward, bw_compiler=backward, decompositions=decompositions()
    )
    # Attention that is inside another function, as in nn.MultiheadAttention, must have a gradient that we can read.
    # A recurrent layer must be taken apart, and not become a call of oneDNN.
    recurs = any(node.target is torch.lstm for node in module.graph.nodes)
    with (
        sdpa_kernel(SDPBackend.MATH) if trains else nullcontext(),
        torch.backends.mkldnn.flags(False, None, None, None) if recurs else nullcontext(),
    ):
        function: Callable[..., Any] = lower(module, inputs)
    return function


def _weights(module: GraphModule) -> list[Node]:
    """The parameters and buffers among the inputs, less those that the graph itself changes."""
    metadata = TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")
    positions = set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices)
    return [node for at, node in enumerate(inputs) if at in positions and isinstance(node.meta["val"], torch.Tensor)]
