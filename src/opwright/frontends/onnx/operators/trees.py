"""ai.onnx.ml's ensembles of decision trees.

All samples walk all trees at once, one level to a step, by gathers from tables of the nodes. A leaf is a node whose
children are itself, so a short path waits there for the long ones.
"""

import math
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators import classical
from opwright.frontends.onnx.operators.classical import ML, TRANSFORMS, listed, required
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import Array

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
_MEMBER = _MODES.index("BRANCH_MEMBER")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


class _Forest(NamedTuple):
    """All but `roots` have a row for each node."""

    roots: Array
    features: Array
    modes: Array
    splits: Array
    #: The child if the test fails, and the child if it holds.
    children: Array
    #: Whether the test holds for a NaN.
    takes_missing: Array
    #: The sets that BRANCH_MEMBER tests, padded with NaN.
    members: Array
    #: A leaf's weight for each target, or NaN where it has none.
    weights: Array


@translates("TreeEnsemble", domain=ML)
def tree_ensemble(node: Node) -> ow.Tensor:
    scores = _scores(node, _from_split_tables(node), _AGGREGATES[node.get("aggregate_function", 1)])
    return classical.transformed(scores, TRANSFORMS[node.get("post_transform", 0)]).astype(node.tensor(0).dtype)


@translates("TreeEnsembleRegressor", domain=ML)
def tree_regressor(node: Node) -> ow.Tensor:
    scores = _scores(node, _from_node_ids(node, "target", node["n_targets"]), node.get("aggregate_function", "SUM"))
    return classical.transformed(_based(node, scores), node.get("post_transform", "NONE")).astype("float32")


@translates("TreeEnsembleClassifier", domain=ML)
def tree_classifier(node: Node) -> tuple[Any, ow.Tensor]:
    labels = classical.class_labels(node)
    forest = _from_node_ids(node, "class", len(labels))
    scores = _based(node, _scores(node, forest, "SUM"))
    scored = set(node["class_ids"])
    if len(labels) == 2 and len(scored) == 1:  # the positive class's probability, or if any is negative, its margin
        positive = scores[:, scored.pop(), None]
        scores = ow.concatenate([-positive if np.nanmin(forest.weights) < 0 else 1 - positive, positive], 1)
    probabilities = classical.transformed(scores, node.get("post_transform", "NONE")).astype("float32")
    return classical.picked(node, labels, ow.argmax(scores, 1)), probabilities


def _based(node: Node, scores: ow.Tensor) -> ow.Tensor:
    base = listed(node, "base_values", "base_values_as_tensor")
    return scores if base is None else scores + node.upload(base)


def _takes_missing(node: Node, count: int) -> Array:
    given = listed(node, "nodes_missing_value_tracks_true")
    return np.zeros(count, bool) if given is None else given != 0


def _from_split_tables(node: Node) -> _Forest:
    """TreeEnsemble numbers its leaves apart from its inner nodes. Here they come after them."""
    modes, leaf_weights = required(node, "nodes_modes"), required(node, "leaf_weights")
    inner = len(modes)
    leaves = inner + np.arange(len(leaf_weights))
    children = [
        np.append(required(node, f"nodes_{side}nodeids") + inner * required(node, f"nodes_{side}leafs"), leaves)
        for side in ("false", "true")
    ]
    weights = np.full((inner + len(leaves), node["n_targets"]), np.nan)
    weights[leaves, required(node, "leaf_targetids")] = leaf_weights
    listing = listed(node, "membership_values")
    sets = [] if listing is None else np.split(listing, np.flatnonzero(np.isnan(listing)) + 1)
    members = np.full((len(weights), max(map(len, sets), default=0)), np.nan)
    for at, values in zip(np.flatnonzero(modes == _MEMBER), sets):
        members[at, : len(values)] = values
    columns = (required(node, "nodes_featureids"), modes, required(node, "nodes_splits"), _takes_missing(node, inner))
    features, modes, splits, missing = (np.pad(column, (0, len(leaves)), "edge") for column in columns)
    roots = required(node, "tree_roots")
    return _Forest(roots, features, modes, splits, np.stack(children, 1), missing, members, weights)


def _from_node_ids(node: Node, prefix: str, targets: int) -> _Forest:
    """The older operators name a node by its tree and its id there. A tree's first node is its root."""
    trees = node["nodes_treeids"]
    rows = {key: at for at, key in enumerate(zip(trees, node["nodes_nodeids"], strict=True))}
    is_leaf = np.array(node["nodes_modes"]) == "LEAF"
    children = [
        [at if is_leaf[at] else rows[key] for at, key in enumerate(zip(trees, node[f"nodes_{side}nodeids"]))]
        for side in ("false", "true")
    ]
    places = ([rows[key] for key in zip(node[f"{prefix}_treeids"], node[f"{prefix}_nodeids"])], node[f"{prefix}_ids"])
    weights = np.full((len(trees), targets), np.nan)
    weights[places] = 0
    np.add.at(weights, places, required(node, f"{prefix}_weights", f"{prefix}_weights_as_tensor"))
    modes = np.array([0 if mode == "LEAF" else _MODES.index(mode) for mode in node["nodes_modes"]])
    return _Forest(
        roots=np.unique(trees, return_index=True)[1],
        features=np.where(is_leaf, 0, node["nodes_featureids"]),
        modes=modes,
        splits=required(node, "nodes_values", "nodes_values_as_tensor"),
        children=np.transpose(children),
        takes_missing=_takes_missing(node, len(trees)),
        members=np.empty((len(trees), 0)),
        weights=weights,
    )


def _depth(forest: _Forest) -> int:
    is_inner = (forest.children != np.arange(len(forest.children))[:, None]).any(1)
    level, depth = forest.roots, 0
    while (level := level[is_inner[level]]).size:
        level, depth = np.unique(forest.children[level]), depth + 1
        require(depth <= len(is_inner), "its nodes form a cycle")
    return depth


def _scores(node: Node, forest: _Forest, aggregate: str) -> ow.Tensor:
    """[samples, targets]. A target that no leaf on a sample's paths has gets 0."""
    require(aggregate in _AGGREGATES, f"aggregate_function {aggregate!r} is not known")
    x = classical.samples(node)
    neutral = {"MIN": math.inf, "MAX": -math.inf}.get(aggregate, 0)
    table = np.where(np.isnan(forest.weights), neutral, forest.weights).astype(x.dtype.name)
    weights = ow.gather(node.upload(table), _leaves(node, forest, x))
    if aggregate in ("SUM", "AVERAGE"):
        return ow.sum(weights, 1) if aggregate == "SUM" else ow.mean(weights, 1)
    extreme = ow.min(weights, 1) if aggregate == "MIN" else ow.max(weights, 1)
    return ow.where(extreme == neutral, 0, extreme)


def _leaves(node: Node, forest: _Forest, x: ow.Tensor) -> ow.Tensor:
    """The leaf that each sample reaches in each tree. Indices are checked here, so that no gather need check them."""
    used = forest.features
    require(used.min() >= 0 and used.max() < x.shape[1], f"it reads feature {used.max()} of only {x.shape[1]}")
    require(min(forest.children.min(), forest.roots.min()) >= 0, "a node's number is negative")
    features, modes, children = (node.upload(each.astype(np.int32)) for each in (used, forest.modes, forest.children))
    splits, members = (node.upload(each.astype(x.dtype.name)) for each in (forest.splits, forest.members))
    takes_missing = node.upload(forest.takes_missing)
    comparisons = (ow.less_equal, ow.less, ow.greater_equal, ow.greater, ow.equal, ow.not_equal)
    at = ow.broadcast_to(node.upload(forest.roots.astype(np.int32)), (x.shape[0], len(forest.roots)))

    def here(table: ow.Tensor) -> ow.Tensor:
        return ow.gather(table, at, mode="zero")

    for _ in range(_depth(forest)):
        value = ow.take_along_axis(x, here(features), 1, mode="zero")
        holds = ow.isnan(value) & here(takes_missing)
        for mode in (kinds := np.unique(forest.modes).tolist()):
            is_set = mode == _MEMBER
            test = ow.any(value[..., None] == here(members), -1) if is_set else comparisons[mode](value, here(splits))
            holds = holds | (test if len(kinds) == 1 else test & (here(modes) == mode))
        at = ow.gather(children.reshape(-1), 2 * at + holds, mode="zero")
    return at
