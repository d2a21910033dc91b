"""MatMul, Gemm and LayerNormalization."""

from math import prod

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.block_quantized import blocked_product
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.values import FLOATS, PLAIN


@translates("MatMul")
def matmul(node: Node) -> ow.Tensor:
    if (product := blocked_product(node)) is not None:
        return product
    a, b = node.tensors()
    return ow.matmul(a, b).astype(a.dtype)


@translates("Gemm")
def gemm(node: Node) -> ow.Tensor:
    a = node.tensor(0)
    b = node.tensor(1)
    require(b.ndim == 2, f"B must be a matrix, not of the shape {b.shape}")
    if node.get("transA") and a.ndim > 1:
        a = a.transpose(*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    weight = b if node.get("transB") else b.T
    alpha = node.get("alpha", 1.0)
    beta = node.get("beta", 1.0)
    c = node.optional(2) if beta else None
    if alpha == 1 and node.type(0) in FLOATS and (c is None or (beta == 1 and c.shape == weight.shape[:1])):
        return ow.linear(a, weight, c)
    y = ow.matmul(a, weight.T)
    y = y if alpha == 1 else y * alpha
    return (y if c is None else y + (c if beta == 1 else c * beta)).astype(a.dtype)


@translates("LayerNormalization")
def layer_norm(node: Node) -> tuple[ow.Tensor, ...]:
    x = node.tensor(0)
    axis = node.axis(node.get("axis", -1), x.ndim)
    epsilon = node.get("epsilon", 1e-5)
    rows = x.reshape(*x.shape[:axis], prod(x.shape[axis:]))
    scale = node.tensor(1)
    bias = node.optional(2)
    if scale.shape == x.shape[axis:] and (bias is None or bias.shape == scale.shape):
        y = ow.layer_norm(rows, scale.reshape(-1), None if bias is None else bias.reshape(-1), epsilon).reshape(x.shape)
    else:
        y = ow.layer_norm(rows, eps=epsilon).reshape(x.shape) * scale
        y = y if bias is None else y + bias
    if not (node.wants(1) or node.wants(2)):
        return (y,)
    wide = x.astype(PLAIN[node.get("stash_type", 1)])
    axes = tuple(range(axis, x.ndim))
    return y, ow.mean(wide, axes, keepdims=True), ow.rsqrt(ow.var(wide, axes, keepdims=True) + epsilon)
