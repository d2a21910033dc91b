"""Activation functions and softmax."""

from math import prod

import opwright as ow
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import translates

_DIRECT = {"HardSwish": "hardswish", "Relu": "relu", "Sigmoid": "sigmoid", "Softplus": "softplus"}


@translates(*_DIRECT)
def direct(node: Node) -> ow.Tensor:
    result: ow.Tensor = getattr(ow, _DIRECT[node.op_type])(node.tensor(0))
    return result


@translates("LeakyRelu")
def leaky_relu(node: Node) -> ow.Tensor:
    return ow.leaky_relu(node.tensor(0), node.get("alpha", 0.01))


@translates("PRelu")
def parametric_relu(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    return ow.where(x < 0, x * node.tensor(1), x)


@translates("ThresholdedRelu")
def thresholded_relu(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    return ow.where(x > node.get("alpha", 1.0), x, 0)


@translates("Elu")
def elu(node: Node) -> ow.Tensor:
    return ow.elu(node.tensor(0), node.get("alpha", 1.0))


@translates("Selu")
def selu(node: Node) -> ow.Tensor:
    return ow.elu(node.tensor(0), node.get("alpha", 1.6732632423543772)) * float(node.get("gamma", 1.0507009873554805))


@translates("Celu")
def celu(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    alpha = node.get("alpha", 1.0)
    return ow.where(x > 0, x, (ow.expm1(_wide(x) / alpha) * alpha).astype(x.dtype))


@translates("Gelu")
def gelu(node: Node) -> ow.Tensor:
    return ow.gelu(node.tensor(0), node.get("approximate", "none"))


@translates("HardSigmoid")
def hard_sigmoid(node: Node) -> ow.Tensor:
    return ow.clip(node.tensor(0) * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1)


@translates("Swish")
def swish(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    alpha = node.get("alpha", 1.0)
    return ow.silu(x) if alpha == 1 else (x * ow.sigmoid(_wide(x) * alpha)).astype(x.dtype)


@translates("Mish")
def mish(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    return (x * ow.tanh(ow.softplus(_wide(x)))).astype(x.dtype)


@translates("Softsign")
def softsign(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    return x / (ow.abs(x) + 1)


@translates("Shrink")
def shrink(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    threshold = node.get("lambd", 0.5)
    bias = node.get("bias", 0.0)
    return ow.where(x < -threshold, x + bias, ow.where(x > threshold, x - bias, 0)).astype(x.dtype)


@translates("Softmax", "LogSoftmax")
def softmax(node: Node) -> ow.Tensor:
    function = ow.softmax if node.op_type == "Softmax" else ow.log_softmax
    x = node.tensor(0)
    axis = node.axis(node.get("axis", -1 if node.opset >= 13 else 1), x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return function(x, axis - x.ndim)
    return function(x.reshape(*x.shape[:axis], prod(x.shape[axis:]))).reshape(x.shape)  # it covers the later axes too


def _wide(x: ow.Tensor) -> ow.Tensor:
    """So that a formula of several steps is rounded to 16 bits only once."""
    return x.astype("float32") if x.dtype in ("float16", "bfloat16") else x
