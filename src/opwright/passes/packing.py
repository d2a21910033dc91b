"""Gives a CPU's float32 linear layers and convolutions with constant weights the GEMM that reads them packed.

Without this, each call packs the weights again, which with few rows takes longer than the product.
"""

from math import prod
from typing import Any

from opwright.compiler.graph import Graph, record
from opwright.compiler.trace import Call
from opwright.kernels import tuning
from opwright.passes.patterns import window_in
from opwright.passes.projections import PRODUCTS, projection_of
from opwright.schedules import packed_gemm
from opwright.sizes import same, typical
from opwright.tensors.tensor import Tensor


def run(graph: Graph) -> None:
    def rule(call: Call) -> Tensor | None:
        found = projection_of(graph, call) if call in chosen else None
        return found and record(call.name, packed_gemm.linear, *found)

    if chosen := {call for call in graph.calls if _packs_projection(graph, call)}:
        graph.rewrite(rule, PRODUCTS)


def _packs_projection(graph: Graph, call: Call) -> bool:
    found = projection_of(graph, call)
    if found is None or not packed_gemm.suits(found.x, found.w) or graph.constants.holds(found.x):
        return False
    is_gemv = same(prod(found.x.shape[:-1]), 1)  # which streams its weights as they are
    return not is_gemv and graph.constants.may_copy(found.w)


def packs_convolution(graph: Graph, call: Call, channels_last: bool) -> bool:
    """Whether a batched convolution should be `packed_convolution`. `channels_last` says that its readers want that."""
    x, weight, groups = (call.arguments[name] for name in ("x", "weight", "groups"))
    if groups != 1 or not graph.constants.holds(weight) or not packed_gemm.suits(x, weight):
        return False
    small = typical(prod(call.results.shape[2:])) <= tuning.CONV_PACKED_CPU_MAX_PIXELS
    deep = x.device.capabilities.amx and prod(weight.shape[1:]) >= tuning.CONV_PACKED_AMX_MIN_TERMS
    return (channels_last or small or deep) and graph.constants.may_copy(weight)


def packed_convolution(**arguments: Any) -> Tensor:
    return packed_gemm.convolve(arguments["x"], arguments["weight"], arguments["bias"], window_in(arguments))
