"""Matrix multiplication."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from opwright.check.on_host import Blocks
from opwright.check.peers.common import in_range, needs
from opwright.check.peers.ggml_library import FLOATS, SINGLE, Graph
from opwright.check.subject import Difference
from opwright.ops.definition import Array
from opwright.quant.formats import FORMATS


def _matmul(graph: Graph, a: Array, b: Array) -> Any:
    needs(2 <= b.ndim <= a.ndim <= 4 and b.flags.c_contiguous, "it takes matrices, with up to two axes of batches")
    needs(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) == a.shape[:-2], "it broadcasts one side alone")
    right = graph.input(b.swapaxes(-1, -2).copy(), FLOATS)  # ggml wants K last in both operands
    return graph.output(graph.node("mul_mat", right, graph.input(a)), (*a.shape[:-1], b.shape[-1]))


def _linear(graph: Graph, x: Array, w: Array | Blocks, bias: Array | None = None) -> Any:
    rows = graph.input(x, shape=(prod(x.shape[:-1]), x.shape[-1]))
    node = graph.with_weights(w, lambda weights: graph.node("mul_mat", weights, rows))
    if bias is not None:
        needs(bias.shape == w.shape[:1], "its bias is one row")
        node = graph.node("add", node, graph.input(bias))
    return graph.output(node, (*x.shape[:-1], w.shape[0]))


def _mul_mat_id(graph: Graph, x: Array, w: Array | Blocks, ids: Array) -> Any:
    used = (1, *ids.shape)[-1]
    tokens = prod(ids.shape[:-1])
    needs(x.ndim > 1 and prod(x.shape[:-2]) == tokens, "it has an input for each token")
    at = graph.numbers(in_range(ids, w.shape[0], False).reshape(tokens, used), "int32")
    needs(np.all(np.diff(np.sort(ids.reshape(tokens, used)))), "a token's experts differ from each other")
    rows = graph.input(x, shape=(tokens, *x.shape[-2:]))
    node = graph.with_weights(w, lambda weights: graph.node("mul_mat_id", weights, rows, at))
    return graph.output(node, (*ids.shape, w.shape[1]))


def _out_prod(graph: Graph, a: Array | Blocks, b: Array) -> Any:
    needs(len(a.shape) <= b.ndim <= 4, "it has two axes of batches")
    node = graph.node("out_prod", graph.input(a, (*SINGLE, *FORMATS)), graph.input(b))
    return graph.output(node, (*b.shape[:-2], b.shape[-1], a.shape[-1]))


def _solve_triangular(
    graph: Graph, a: Array, b: Array, *, upper: bool = False, left: bool = True, unitriangular: bool = False
) -> Any:
    needs(left and not upper and not unitriangular, "it solves from the left, with a lower triangle and its diagonal")
    needs(a.shape[:-2] == b.shape[:-2], "it does not broadcast")
    needs(np.all(np.diagonal(a, 0, -2, -1)), "its diagonal has no zero")
    return graph.output(graph.node("solve_tri", graph.input(a), graph.input(b), True, True, False), b.shape)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "linear": _linear,
    "mul_mat_id": _mul_mat_id,
    "out_prod": _out_prod,
    "solve_triangular": _solve_triangular,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
