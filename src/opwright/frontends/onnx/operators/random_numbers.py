"""Random tensors. The standard leaves their values open, so only their distributions agree with another runtime's."""

from collections.abc import Sequence

from onnx import TensorProto

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates


def _shape_and_dtype(node: Node) -> tuple[Sequence[int], str]:
    if node.op_type.endswith("Like"):
        return node.shape(0), node.dtype(node.get("dtype", node.type(0)))
    return node["shape"], node.dtype(node.get("dtype", TensorProto.FLOAT))


@translates("RandomUniform", "RandomUniformLike", random=True)
def uniform(node: Node) -> ow.Tensor:
    shape, dtype = _shape_and_dtype(node)
    return ow.random_uniform(shape, node.seed(), low=node.get("low", 0.0), high=node.get("high", 1.0), dtype=dtype)


@translates("RandomNormal", "RandomNormalLike", random=True)
def normal(node: Node) -> ow.Tensor:
    shape, dtype = _shape_and_dtype(node)
    return ow.random_normal(shape, node.seed(), mean=node.get("mean", 0.0), std=node.get("scale", 1.0), dtype=dtype)


@translates("Bernoulli", random=True)
def bernoulli(node: Node) -> ow.Tensor:
    chances = node.tensor(0)
    draws = ow.random_uniform(chances.shape, node.seed(), dtype="float64" if chances.dtype == "float64" else "float32")
    return (draws < chances).astype(node.dtype(node.get("dtype", node.type(0))))


@translates("Multinomial", random=True)
def multinomial(node: Node) -> ow.Tensor:
    """Each row holds logits."""
    logits = node.tensor(0)
    require(
        logits.ndim == 2 and logits.shape[1] > 0, f"input has the shape {logits.shape}, and must be [batch, classes]"
    )
    draws = ow.random_uniform((logits.shape[0], node.get("sample_size", 1)), node.seed())
    chances = ow.softmax(logits.astype("float32"), -1)
    # The possible classes come first, so that no rounding of the sums can pick one of the others.
    possible = chances > 0
    order = ow.argsort(ow.where(possible, 0, 1), -1)
    ends = ow.cumsum(ow.take_along_axis(chances, order, -1), -1)
    ranks = ow.searchsorted(ends, draws * ends[:, -1:], "right")
    ranks = ow.minimum(ranks, ow.maximum(ow.count_nonzero(possible, -1, keepdims=True) - 1, 0))
    return ow.take_along_axis(order, ranks, -1).astype(node.dtype(node.get("dtype", TensorProto.INT32)))
