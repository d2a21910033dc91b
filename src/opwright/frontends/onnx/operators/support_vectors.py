"""ai.onnx.ml's support vector machines, in the layout of LIBSVM."""

from typing import Any

import numpy as np

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators import classical
from opwright.frontends.onnx.operators.classical import ML, listed, required
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import Array

#: No pairwise probability is taken to be nearer than this to 0 or 1.
_LEAST_PROBABILITY = 1e-7


@translates("SVMRegressor", domain=ML)
def regressor(node: Node) -> ow.Tensor:
    weights = required(node, "coefficients")[None]
    y = _decisions(node, weights, bool(node.get("n_supports", 0)))
    return ow.where(y > 0, 1.0, -1.0) if node.get("one_class", 0) else y


@translates("SVMClassifier", domain=ML)
def classifier(node: Node) -> tuple[Any, ow.Tensor]:
    """Each pair of classes has a machine, which votes for its first class if its decision is positive."""
    labels = classical.class_labels(node)
    coefficients = required(node, "coefficients")
    counts = listed(node, "vectors_per_class")
    transform = node.get("post_transform", "NONE")
    if counts is None or not counts.any():  # a linear machine for each class
        scores = _decisions(node, coefficients.reshape(len(labels), -1), False)
        return classical.picked(node, labels, ow.argmax(scores, 1)), classical.transformed(scores, transform)
    require(len(counts) == len(labels), f"vectors_per_class has {len(counts)} counts for {len(labels)} classes")
    scores = _decisions(node, _pair_weights(coefficients, counts), True)
    votes = ow.sum(_by_class(node, scores > 0, scores <= 0, len(labels)), 2)
    if listed(node, "prob_a") is not None:
        scores = _probabilities(node, scores, len(labels))
    elif len(labels) == 2:
        scores = ow.concatenate([-scores, scores], 1)
    return classical.picked(node, labels, ow.argmax(votes, 1)), classical.transformed(scores, transform)


def _decisions(node: Node, weights: Array, has_vectors: bool) -> ow.Tensor:
    """[samples, machines]. A machine's weights are those of the support vectors, or without any, of the features."""
    x = classical.samples(node).astype("float32")
    if has_vectors:
        x = _kernel(node, x, node.upload(required(node, "support_vectors").reshape(weights.shape[1], -1)))
    return ow.linear(x, node.upload(weights)) + node.upload(required(node, "rho"))


def _kernel(node: Node, x: ow.Tensor, vectors: ow.Tensor) -> ow.Tensor:
    kind = node.get("kernel_type", "LINEAR")
    require(kind in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"kernel_type {kind!r} is not known")
    gamma, offset, degree = node.get("kernel_params") or (0.0, 0.0, 0.0)
    if kind == "RBF":  # by differences, since the expanded square would cancel
        return ow.exp(-gamma * ow.sum(ow.square(x[:, None] - vectors), 2))
    products = ow.linear(x, vectors)
    if kind == "LINEAR":
        return products
    return ow.pow(products * gamma + offset, degree) if kind == "POLY" else ow.tanh(products * gamma + offset)


def _pair_weights(coefficients: Array, counts: Array) -> Array:
    """[pairs, vectors]. A vector has a coefficient against each class but its own."""
    table = coefficients.reshape(len(counts) - 1, counts.sum())
    owners = np.repeat(np.arange(len(counts)), counts)
    first, second = np.triu_indices(len(counts), 1)
    return np.where(owners == first[:, None], table[second - 1], np.where(owners == second[:, None], table[first], 0))


def _by_class(node: Node, for_first: ow.Tensor, for_second: ow.Tensor, classes: int) -> ow.Tensor:
    """From two [samples, pairs], what each class gets against each other: [samples, classes, classes]."""
    first, second = np.triu_indices(classes, 1)
    places = np.full((classes, classes), 2 * len(first))  # past the end, which reads as 0
    places[first, second], places[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    return ow.gather(ow.concatenate([for_first, for_second], 1), node.upload(places), 1, mode="zero")


def _probabilities(node: Node, decisions: ow.Tensor, classes: int) -> ow.Tensor:
    """Platt's scaling, then pairwise coupling: the p that sums to 1 and has the least p'Qp.

    That p is proportional to the solution of (Q + 1) p = 1. The matrix is positive definite, so needs no pivoting.
    """
    slope, intercept = (node.upload(required(node, name)) for name in ("prob_a", "prob_b"))
    wins = ow.clip(ow.sigmoid(-(decisions * slope + intercept)), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    r = _by_class(node, wins, 1 - wins, classes)
    is_diagonal = ow.eye(classes, device=node.device) > 0
    q = ow.where(is_diagonal, ow.sum(ow.square(r), 1, keepdims=True), -r * r.transpose(0, 2, 1))
    system = ow.pad(q, [(0, 0), (0, 0), (0, 1)]) + 1
    for at in range(classes):  # Gauss-Jordan elimination
        row = system[:, at, None] / system[:, at, at, None, None]
        system = ow.where(is_diagonal[:, at, None], row, system - system[:, :, at, None] * row)
    return system[..., -1] / ow.sum(system[..., -1], 1, keepdims=True)
