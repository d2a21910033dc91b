"""Reductions, norms, softmax and sorting, all along the last axis."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright.check.peers.common import HIDDEN_ROWS, last_axis, needs, ties
from opwright.check.peers.ggml_library import HALF_TOO, Graph, four_axes
from opwright.check.subject import Difference
from opwright.ops.definition import Array


def _reduced(name: str, graph: Graph, x: Array, axis: Any = None, *, keepdims: bool = False) -> Any:
    if axis is None:
        rows = (1, x.size)
        shape = (1,) * x.ndim * keepdims
    else:
        last_axis(x, axis)
        rows = (prod(x.shape[:-1]), x.shape[-1])
        shape = x.shape[:-1] + (1,) * keepdims
    node = graph.node("sum_rows" if name == "sum" and axis is not None else name, graph.input(x, shape=rows))
    return graph.output(node, shape, "int32").astype(np.int64) if name == "argmax" else graph.output(node, shape)


def _count_equal(graph: Graph, a: Array, b: Array) -> Any:
    needs(np.shape(a) == np.shape(b), "it does not broadcast")
    rows = (prod(np.shape(a)[:-1]), *np.shape(a)[-1:])
    return graph.output(graph.node("count_equal", *(graph.input(x, ["int32"], rows) for x in (a, b))), (), "int64")


def _cumsum(graph: Graph, x: Array, axis: int | None = None) -> Any:
    if axis is not None:
        last_axis(x, axis)
    shape = (x.size,) if axis is None else x.shape
    return graph.output(graph.node("cumsum", graph.input(x, shape=shape)), shape)


def _argsort(graph: Graph, x: Array, axis: int = -1, *, descending: bool = False) -> Any:
    last_axis(x, axis)
    needs(not np.isnan(x).any(), "its order of NaNs is undefined")
    return graph.output(graph.node("argsort", graph.input(x), int(descending)), x.shape, "int32").astype(np.int64)


def _top_k(graph: Graph, x: Array, k: int, axis: int = -1) -> Any:
    last_axis(x, axis)
    needs(k and not np.isnan(x).any(), "it takes at least one, and its order of NaNs is undefined")
    indices = graph.output(graph.node("top_k", graph.input(x), k), (*x.shape[:-1], k), "int32").astype(np.int64)
    order = np.lexsort((indices, -np.take_along_axis(x, indices, -1)))  # ggml promises no order
    indices = np.take_along_axis(indices, order, -1)
    return np.take_along_axis(x, indices, -1), indices


def _softmax(
    graph: Graph,
    x: Array,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: Array | None = None,
    max_bias: float = 0.0,
    sinks: Array | None = None,
) -> Any:
    last_axis(x, axis)
    if mask is not None:
        needs(x.ndim <= 4 and four_axes(mask.shape)[2:] == four_axes(x.shape)[2:], "its mask has whole rows")
    added = None if mask is None else graph.input(mask, HALF_TOO)
    node = graph.node("soft_max_ext", graph.input(x), added, float(scale), float(max_bias))
    if sinks is not None:
        graph.library.call("soft_max_add_sinks", node, graph.input(sinks), returns=None)
    return graph.output(node, x.shape)


def _norm(name: str, graph: Graph, x: Array, eps: float, weight: Array | None, bias: Array | None) -> Any:
    node = graph.node(name, graph.input(x), float(eps))
    for operation, operand in (("mul", weight), ("add", bias)):
        if operand is not None:
            needs(operand.ndim == 1, "its weights are one row")
            node = graph.node(operation, node, graph.input(operand))
    return graph.output(node, x.shape)


def _group_norm(
    graph: Graph, x: Array, num_groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Any:
    planes = graph.input(x, shape=(*x.shape[:2], 1, prod(x.shape[2:])))
    node = graph.node("group_norm", planes, num_groups, float(eps))
    for operation, operand in (("mul", weight), ("add", bias)):
        if operand is not None:
            node = graph.node(operation, node, graph.input(operand, shape=(operand.size, 1, 1)))
    return graph.output(node, x.shape)


def _several_largest(x: Array, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return (x == x.max(axis, keepdims=True)).sum(axis, keepdims=keepdims) > 1


def _has_nan(x: Array, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return np.isnan(x).any(axis, keepdims=keepdims)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_reduced, name) for name in ("sum", "mean", "argmax")},
    "count_equal": _count_equal,
    "cumsum": _cumsum,
    "argsort": _argsort,
    "top_k": _top_k,
    "softmax": _softmax,
    "rms_norm": lambda graph, x, weight=None, eps=1e-6: _norm("rms_norm", graph, x, eps, weight, None),
    "layer_norm": lambda graph, x, weight=None, bias=None, eps=1e-5: _norm("norm", graph, x, eps, weight, bias),
    "l2_norm": lambda graph, x, eps=1e-12: _norm("l2_norm", graph, x, eps, None, None),
    "group_norm": _group_norm,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {
    "softmax": [HIDDEN_ROWS],
    "argmax": [
        Difference("of equal largest elements it gives the last, and opwright the first", _several_largest),
        Difference("it passes over NaN, which opwright counts as largest", _has_nan),
    ],
    **ties("equal elements come in any order, where opwright keeps theirs"),
}
