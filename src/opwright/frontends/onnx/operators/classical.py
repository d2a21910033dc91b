"""ai.onnx.ml's preprocessing and linear models, as scikit-learn's converter writes them."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.layers import normalized
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import FLOATS, Array, Value

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def listed(node: Node, *names: str) -> Array | None:
    """The first of these attributes that the node has, be it a list, one value or a tensor."""
    for name in names:
        found = node.get(name)
        if isinstance(found, Value):
            return found.read().ravel()
        if found is not None and (array := np.array(found).ravel()).size:
            return array.astype({"f": np.float32, "i": np.int64, "U": object}[array.dtype.kind])
    return None


def required(node: Node, *names: str) -> Array:
    found = listed(node, *names)
    require(found is not None, f"it needs the attribute {' or '.join(names)}")
    assert found is not None
    return found


def samples(node: Node) -> ow.Tensor:
    """The input as [samples, features], in float32 unless it has 64 bits."""
    x = node.tensor(0)
    x = x if x.dtype == "float64" else x.astype("float32")
    return x[None] if x.ndim == 1 else x


def transformed(scores: ow.Tensor, name: str) -> ow.Tensor:
    require(name in TRANSFORMS, f"post_transform {name!r} is not known")
    if name == "PROBIT":
        return ow.erfinv(2 * scores - 1) * math.sqrt(2)
    if name == "SOFTMAX_ZERO":  # zeros take no part
        return ow.softmax(ow.where(ow.abs(scores) > 1e-7, scores, -math.inf))
    return ow.softmax(scores) if name == "SOFTMAX" else ow.sigmoid(scores) if name == "LOGISTIC" else scores


def class_labels(node: Node) -> Array:
    return required(node, "classlabels_ints", "classlabels_int64s", "classlabels_strings")


def picked(node: Node, table: Array, indices: ow.Tensor) -> Any:
    """`table[indices]`. Strings are picked on the host, which ends the segment."""
    if table.dtype != object:
        return ow.gather(node.upload(table), indices)
    found = node.measure(lambda: [indices.reshape(indices.size)])[0]
    return table[[int(each) for each in found]].reshape(indices.shape)


def _positions_in(node: Node, keys: Array) -> ow.Tensor:
    """Where each element of the input last comes in `keys`, or -1. A NaN matches a NaN."""
    if node.type(0) == TensorProto.STRING:
        places = {key: at for at, key in enumerate(keys)}
        return node.upload(np.vectorize(lambda text: places.get(text, -1), otypes=[np.int64])(node.array(0)))
    x = node.tensor(0)[..., None]
    table = node.upload(keys).astype(x.dtype)
    matches = (x == table) | ((x != x) & (table != table))
    return ow.max(ow.where(matches, ow.arange(len(keys), device=node.device), -1), -1)


@translates("Binarizer", domain=ML)
def binarizer(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    return ow.greater(x, node.get("threshold", 0.0)).astype(x.dtype)


@translates("Scaler", domain=ML)
def scaler(node: Node) -> ow.Tensor:
    offset, scale = (node.upload(required(node, name)) for name in ("offset", "scale"))
    return ((node.tensor(0) - offset) * scale).astype("float32")


@translates("Normalizer", domain=ML)
def normalizer(node: Node) -> ow.Tensor:
    x, norm = node.tensor(0).astype("float32"), node.get("norm", "MAX")
    require(norm in ("MAX", "L1", "L2"), f"norm {norm!r} is not known")
    if norm != "MAX":
        return normalized(x, int(norm[1]), -1)
    largest = ow.max(x, -1, keepdims=True)
    return ow.where(largest == 0, x, x / largest)


@translates("Imputer", domain=ML)
def imputer(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    missing = node.get("replaced_value_float" if node.type(0) in FLOATS else "replaced_value_int64", 0)
    values = node.upload(required(node, "imputed_value_floats", "imputed_value_int64s")).astype(x.dtype)
    return ow.where(ow.isnan(x) if math.isnan(missing) else x == missing, values, x)


@translates("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(node: Node) -> Any:
    if node.type(0) == TensorProto.STRING:
        return np.atleast_2d(node.array(0)[..., [int(each) for each in node.ints(1)]])
    y = ow.gather(node.tensor(0), node.tensor(1).reshape(-1), -1)
    return y[None] if y.ndim == 1 else y


@translates("FeatureVectorizer", domain=ML)
def feature_vectorizer(node: Node) -> ow.Tensor:
    parts = []
    for x, width in zip(node.tensors(), node["inputdimensions"], strict=True):
        x = x.reshape(x.shape[0] if x.ndim > 1 else 1, -1)[:, :width].astype("float32")
        parts.append(ow.pad(x, [(0, 0), (0, width - x.shape[1])]))
    return ow.concatenate(parts, 1)


@translates("OneHotEncoder", domain=ML)
def one_hot_encoder(node: Node) -> ow.Tensor:
    categories = required(node, "cats_int64s", "cats_strings")
    positions = _positions_in(node, categories)
    identity = ow.eye(len(categories), device=node.device)
    if node.get("zeros", 1):
        return ow.gather(identity, positions, mode="zero")
    return ow.gather(identity, ow.where(positions < 0, len(categories), positions))  # an unknown one is an error


@translates("LabelEncoder", domain=ML, since=2)
def label_encoder(node: Node) -> Any:
    kinds = ("tensor", "int64s", "floats", "strings")
    keys, values = (required(node, *(f"{role}_{kind}" for kind in kinds)) for role in ("keys", "values"))
    require(len(keys) == len(values), f"it has {len(keys)} keys and {len(values)} values")
    name, default = {"O": ("string", "_Unused"), "f": ("float", -0.0)}.get(values.dtype.kind, ("int64", -1))
    given = listed(node, "default_tensor", f"default_{name}")
    table = np.concatenate([values, np.array([default] if given is None else given).astype(values.dtype)])
    return picked(node, table, _positions_in(node, keys))


@translates("CategoryMapper", domain=ML)
def category_mapper(node: Node) -> Any:
    texts, numbers = required(node, "cats_strings"), required(node, "cats_int64s")
    if node.type(0) == TensorProto.STRING:
        return picked(node, np.append(numbers, node.get("default_int64", -1)), _positions_in(node, texts))
    return picked(node, np.append(texts, node.get("default_string", "_Unused")), _positions_in(node, numbers))


def _linear_scores(node: Node) -> ow.Tensor:
    x = samples(node).astype("float32")
    intercepts = listed(node, "intercepts")
    weights = node.upload(required(node, "coefficients")).reshape(-1, x.shape[1])
    return ow.linear(x, weights, None if intercepts is None else node.upload(intercepts))


@translates("LinearRegressor", domain=ML)
def linear_regressor(node: Node) -> ow.Tensor:
    return transformed(_linear_scores(node), node.get("post_transform", "NONE"))


@translates("LinearClassifier", domain=ML)
def linear_classifier(node: Node) -> tuple[Any, ow.Tensor]:
    scores, labels = _linear_scores(node), class_labels(node)
    if scores.shape[1] == 1 and len(labels) == 2:  # only the positive class is scored
        winners = (scores[:, 0] > 0).astype("int64")
        return picked(node, labels, winners), ow.concatenate([1 - scores, scores], 1)
    return picked(node, labels, ow.argmax(scores, 1)), transformed(scores, node.get("post_transform", "NONE"))
