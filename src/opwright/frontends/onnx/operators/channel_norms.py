"""Normalisation of [batch, channels, ...]."""

from math import prod

import opwright as ow
from opwright.errors import ModelError
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates


def _epsilon(node: Node) -> float:
    return float(node.get("epsilon", 1e-5))


@translates("BatchNormalization")
def batch_normalization(node: Node) -> ow.Tensor | tuple[ow.Tensor, ...]:
    x, weight, bias, mean, var = (node.tensor(at) for at in range(5))
    shape = x.shape
    if x.ndim == 1 or not node.get("spatial", 1):  # each element of an item is a channel
        x = x.reshape(x.shape[0], prod(shape[1:]))
        weight, bias, mean, var = (each.reshape(-1) for each in (weight, bias, mean, var))
    if not node.get("training_mode", node.opset < 14 and node.wants(1)):
        return ow.batch_norm(x, mean, var, weight, bias, _epsilon(node)).reshape(shape)
    own = ow.batch_statistics(x)
    momentum = node.get("momentum", 0.9)
    running = [(old * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in zip((mean, var), own)]
    y = ow.batch_norm(x, *own, weight, bias, _epsilon(node)).reshape(shape)
    return (y, *running, *(each.astype(x.dtype) for each in own))[: node.output_count]


@translates("InstanceNormalization")
def instance_normalization(node: Node) -> ow.Tensor:
    return ow.instance_norm(node.tensor(0), node.tensor(1), node.tensor(2), _epsilon(node))


@translates("GroupNormalization")
def group_normalization(node: Node) -> ow.Tensor:
    x, weight, bias = (node.tensor(at) for at in range(3))
    groups = node["num_groups"]
    if node.opset < 21 and x.ndim > 1 and weight.shape == (groups,):  # they were given for each group
        weight, bias = (ow.repeat(each, x.shape[1] // groups) for each in (weight, bias))
    return ow.group_norm(x, groups, weight, bias, _epsilon(node))


@translates("LRN")
def local_response_normalization(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    size = node["size"]
    if x.ndim < 2:
        raise ModelError(f"the input has shape {x.shape}, and must be [batch, channels, ...]")
    wide = (x if x.dtype == "float64" else x.astype("float32")).reshape(*x.shape[:2], prod(x.shape[2:]))
    mean = ow.avg_pool2d(wide * wide, (size, 1), 1, [((size - 1) // 2, size // 2), (0, 0)])
    scale: ow.Tensor = (mean * node.get("alpha", 1e-4) + node.get("bias", 1.0)) ** -node.get("beta", 0.75)
    return ow.multiply(wide, scale).astype(x.dtype).reshape(x.shape)
