"""A product with a constant matrix, whether it was called as `linear` or as `matmul`."""

from typing import NamedTuple

from opwright.compiler.graph import Graph
from opwright.compiler.trace import Call
from opwright.passes.patterns import is_float, operands_of
from opwright.tensors.tensor import Tensor

PRODUCTS = ("linear", "matmul")


class Projection(NamedTuple):
    """The arguments of `linear`."""

    x: Tensor
    w: Tensor
    bias: Tensor | None = None


def projection_of(graph: Graph, call: Call) -> Projection | None:
    """The call as a `linear` whose weight and bias are constant floats, if it is one and computes something."""
    if call.name not in PRODUCTS:
        return None
    x, w, bias, *_ = *operands_of(call), None
    if not (is_float(x) and is_float(w) and w.ndim >= 2 and x.size and w.size and graph.constants.holds(w)):
        return None
    if bias is not None and not graph.constants.holds(bias):
        return None
    if call.name == "linear":
        return Projection(x, w, bias)
    one_matrix = all(stride == 0 for stride in w._layout.strides[:-2]) and call.results.shape[:-1] == x.shape[:-1]
    return Projection(x, w[(0,) * (w.ndim - 2)].T) if one_matrix else None
