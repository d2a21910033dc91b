"""ai.onnx.ml's maps. No device holds one, so these nodes run on the host, between segments."""

from typing import Any

import numpy as np
from onnx import TensorProto

from opwright.errors import ArgumentTypeError, require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.classical import ML, class_labels, required
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import Array, Map, numpy_dtype


def _given(node: Node) -> Map:
    if not isinstance(found := node.inputs[0], Map):
        raise ArgumentTypeError("input 0 must be a map")
    return found


@translates("ZipMap", domain=ML, eager=True)
def zip_map(node: Node) -> list[Map]:
    labels = class_labels(node).tolist()
    scores = np.atleast_2d(node.array(0))
    require(scores.shape[1:] == (len(labels),), f"scores of the shape {scores.shape} do not fit {len(labels)} labels")
    return [Map(dict(zip(labels, row)), TensorProto.FLOAT) for row in scores.tolist()]


@translates("DictVectorizer", domain=ML, eager=True)
def dict_vectorizer(node: Node) -> Array:
    given = _given(node)
    keys = required(node, "string_vocabulary", "int64_vocabulary").tolist()
    absent = "" if given.type == TensorProto.STRING else 0
    return np.array([[given.items.get(key, absent) for key in keys]], numpy_dtype(given.type))


@translates("CastMap", domain=ML, eager=True)
def cast_map(node: Node) -> Array:
    """The values in the order of their keys. If it is SPARSE, each is at the place that its key gives."""
    items = _given(node).items
    keys = range(node.get("max_map", 1)) if node.get("map_form") == "SPARSE" else sorted(items)
    target = node.get("cast_to", "TO_FLOAT")
    require(target in ("TO_FLOAT", "TO_INT64", "TO_STRING"), f"cast_to {target!r} is not known")
    values: list[Any] = [items.get(key, 0) for key in keys]
    if target == "TO_STRING":
        return np.array([[each if isinstance(each, str) else f"{each:f}" for each in values]], object)
    return np.array([values], np.float64).astype(np.float32 if target == "TO_FLOAT" else np.int64)
