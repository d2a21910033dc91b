"""Gradients, the loss and the optimisers."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from opwright.check.peers.common import HIDDEN_LABELS, HIDDEN_LOGITS, each_axis, in_range, last_axis, needs
from opwright.check.peers.ggml_library import Graph, Node
from opwright.check.subject import Difference
from opwright.ops.definition import Array


def _alike(graph: Graph, *tensors: Array) -> list[Node]:
    needs(len({np.shape(x) for x in tensors}) == 1, "it does not broadcast")
    return [graph.input(x) for x in tensors]


def _silu_back(graph: Graph, grad: Array, x: Array) -> Any:
    return graph.output(graph.node("silu_back", *_alike(graph, grad, x)), x.shape)


def _softmax_back(graph: Graph, grad: Array, y: Array, axis: int = -1, *, scale: float = 1.0) -> Any:
    last_axis(y, axis)
    return graph.output(graph.node("soft_max_ext_back", *_alike(graph, grad, y), float(scale), 0.0), y.shape)


def _rms_norm_back(graph: Graph, grad: Array, x: Array, eps: float = 1e-6) -> Any:
    return graph.output(graph.node("rms_norm_back", *_alike(graph, grad, x), float(eps)), x.shape)


def _tile_back(graph: Graph, grad: Array, shape: Any) -> Any:
    needs(grad.ndim <= 4, "it has four axes")
    shape = each_axis(shape, 1)
    return graph.output(graph.node("repeat_back", graph.input(grad), graph.blank(shape)), shape)


def _gather_back(graph: Graph, grad: Array, indices: Array, extent: int, axis: int = 0, mode: str = "raise") -> Any:
    needs(axis == 0, "it adds rows alone")
    row = grad.shape[indices.ndim :]
    at = graph.numbers(in_range(indices, extent, mode == "raise").reshape(-1), "int32")
    rows = graph.input(grad, shape=(indices.size, prod(row)))
    return graph.output(graph.node("get_rows_back", rows, at, graph.blank((extent, prod(row)))), (extent, *row))


def _cross_entropy_loss(graph: Graph, logits: Array, labels: Array) -> Any:
    return graph.output(graph.node("cross_entropy_loss", *_alike(graph, logits, labels)), ())


def _cross_entropy_loss_back(graph: Graph, grad: Any, logits: Array, labels: Array) -> Any:
    operands = _alike(graph, logits, labels)
    factor = graph.numbers(grad) if np.isscalar(grad) else graph.input(grad)
    return graph.output(graph.node("cross_entropy_loss_back", factor, *operands), logits.shape)


def _step(name: str, graph: Graph, tensors: Sequence[Array], options: Sequence[Any]) -> Any:
    """The new values of the weights, and of the states after the gradient."""
    weights, grad, *states = _alike(graph, *tensors)
    graph.library.call("set_param", weights, returns=None)
    node = graph.node(name, weights, grad, *states, graph.numbers(options))
    return graph.output(node, tensors[0].shape), *(graph.read(state, tensors[0].shape) for state in states)


def _sgd(graph: Graph, weights: Array, grad: Array, *, lr: Any = 1e-3, weight_decay: float = 0.0) -> Any:
    return _step("opt_step_sgd", graph, (weights, grad), (lr, weight_decay))[0]


def _adamw(
    graph: Graph,
    weights: Array,
    grad: Array,
    m: Array,
    v: Array,
    step: Any,
    *,
    lr: Any = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> Any:
    corrections = (1 / (1 - beta ** max(int(step), 1)) for beta in betas)
    return _step("opt_step_adamw", graph, (weights, grad, m, v), (lr, *betas, eps, weight_decay, *corrections))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "silu_back": _silu_back,
    "softmax_back": _softmax_back,
    "rms_norm_back": _rms_norm_back,
    "tile_back": _tile_back,
    "gather_back": _gather_back,
    "cross_entropy_loss": _cross_entropy_loss,
    "cross_entropy_loss_back": _cross_entropy_loss_back,
    "opt_step_sgd": _sgd,
    "opt_step_adamw": _adamw,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {
    "cross_entropy_loss": [HIDDEN_LABELS],
    "cross_entropy_loss_back": [HIDDEN_LOGITS],
}
