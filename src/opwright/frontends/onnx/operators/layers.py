"""Norms, gated activations, expert products, dropout and the losses."""

from math import prod
from typing import Any

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.heads import widened
from opwright.frontends.onnx.registry import translates


@translates("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(node: Node) -> tuple[ow.Tensor, ow.Tensor | None]:
    """ONNX Runtime has the second in the default domain. That may also give the reciprocal of each row's RMS."""
    x, weight = node.tensors()
    axis = node.axis(node.get("axis", -1), x.ndim)
    eps = node.get("epsilon", 1e-5)
    rows = x.reshape(*x.shape[:axis], prod(x.shape[axis:]))
    if weight.shape == x.shape[axis:]:
        y = ow.rms_norm(rows, weight.reshape(weight.size), eps).reshape(x.shape)
    else:
        y = ow.rms_norm(rows, None, eps).reshape(x.shape) * weight
    axes = tuple(range(axis, x.ndim))
    inverse = ow.rsqrt(ow.mean(ow.square(widened(x)), axes, keepdims=True) + eps) if node.wants(1) else None
    return y.astype(weight.dtype), inverse


@translates("LpNormalization")
def lp_normalization(node: Node) -> ow.Tensor:
    p = node.get("p", 2)
    require(p in (1, 2), f"p is {p}, and must be 1 or 2")
    return normalized(node.tensor(0), p, node.get("axis", -1))


def normalized(x: ow.Tensor, p: int, axis: int) -> ow.Tensor:
    """`x` over its 1-norm or 2-norm. Zeros stay zeros."""
    wide = widened(x)
    total = ow.sum(ow.abs(wide) if p == 1 else ow.square(wide), axis, keepdims=True)
    return ow.where(total == 0, 0, wide / (total if p == 1 else ow.sqrt(total))).astype(x.dtype)


@translates("MeanVarianceNormalization")
def mean_variance_normalization(node: Node) -> ow.Tensor:
    x = widened(node.tensor(0))
    axes = tuple(node.get("axes", (0, 2, 3))) or None
    deviation = ow.std(x, axes, keepdims=True) + node.get("epsilon", 1e-9)
    return ow.divide(x - ow.mean(x, axes, keepdims=True), deviation).astype(node.tensor(0).dtype)


@translates("SwiGLU")
def swiglu(node: Node) -> ow.Tensor:
    gate, up = node.tensors()
    if node.get("alpha", 1.0) == 1:
        return ow.swiglu(gate, up)
    wide = widened(gate)
    return (wide * ow.sigmoid(wide * node["alpha"]) * up).astype(gate.dtype)


@translates("GeGLU")
def geglu(node: Node) -> ow.Tensor:
    return ow.geglu(*node.tensors(), approximate=node.get("approximate", "none"))


@translates("GroupedMatMul")
def grouped_matmul(node: Node) -> ow.Tensor:
    weights = node.tensor(1) if node.get("transB", 0) else node.tensor(1).transpose(0, 2, 1)
    return expert_linear(node.tensor(0)[:, None], weights, node.optional(3), node.tensor(2))


def expert_linear(x: ow.Tensor, weights: ow.Tensor, bias: ow.Tensor | None, ids: ow.Tensor) -> ow.Tensor:
    y = ow.mul_mat_id(x, weights, ids)
    return y if bias is None else ow.add_id(y, bias, ids)


@translates("Dropout", random=True)
def dropout(node: Node) -> tuple[Any, ow.Tensor | None]:
    x = node.tensor(0)
    ratio = node.number(1, 0.5) if node.number(2, False) else 0
    require(0 <= ratio < 1, f"ratio is {ratio}, and must be from 0 up to 1")
    if ratio == 0:
        return x, ow.ones_like(x, dtype="bool" if node.opset >= 10 else None) if node.wants(1) else None
    kept = ow.random_uniform(x.shape, node.seed(), device=node.device) >= ratio
    return ow.where(kept, x / (1 - ratio), 0), kept


@translates("NegativeLogLikelihoodLoss")
def negative_log_likelihood(node: Node) -> ow.Tensor:
    return _loss(node, widened(node.tensor(0)))


@translates("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(node: Node) -> tuple[ow.Tensor, ow.Tensor]:
    log_probabilities = ow.log_softmax(widened(node.tensor(0)), 1)
    return _loss(node, log_probabilities), log_probabilities.astype(node.tensor(0).dtype)


def _loss(node: Node, log_probabilities: ow.Tensor) -> ow.Tensor:
    """The classes are axis 1. A mean is weighted, and leaves out the ignored labels."""
    labels = node.tensor(1)
    reduction = node.get("reduction", "mean")
    require(reduction in ("none", "sum", "mean"), f"reduction {reduction!r} is not known")
    ignored = node.get("ignore_index")
    counts = ow.ones_like(labels, dtype="bool") if ignored is None else labels != ignored
    labels = ow.where(counts, labels, 0)
    weights = ow.where(counts, widened(ow.gather(node.tensor(2), labels)), 0) if node.has(2) else counts
    losses = ow.where(counts, -ow.take_along_axis(log_probabilities, labels[:, None], 1)[:, 0] * weights, 0)
    if reduction != "none":
        losses = ow.sum(losses) / ow.sum(weights) if reduction == "mean" else ow.sum(losses)
    return losses.astype(node.tensor(0).dtype)
