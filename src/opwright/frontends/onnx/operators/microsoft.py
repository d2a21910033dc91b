"""com.microsoft's fused float operators, other than attention. The compiler fuses their parts again."""

import math
from collections.abc import Callable
from typing import Any

import opwright as ow
from opwright.errors import ModelError
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.convolution import conv
from opwright.frontends.onnx.operators.heads import widened
from opwright.frontends.onnx.operators.layers import expert_linear
from opwright.frontends.onnx.operators.linear import gemm
from opwright.frontends.onnx.operators.microsoft_attention import MICROSOFT, refuse
from opwright.frontends.onnx.registry import translates

#: The weights of all experts, and their biases.
Projection = tuple[ow.Tensor, ow.Tensor | None]
#: By lower-case name. Their further parameters come in the order of the standard operators' attributes.
_ACTIVATIONS: dict[str, Callable[..., ow.Tensor]] = {
    "clip": lambda x, low, high: ow.clip(x, low, high),
    "elu": lambda x, alpha=1.0: ow.elu(x, alpha),
    "gelu": lambda x: ow.gelu(x, "tanh"),
    "hardsigmoid": lambda x, alpha=0.2, beta=0.5: ow.clip(x * alpha + beta, 0, 1),
    "hardswish": lambda x, *_: ow.hardswish(x),
    "identity": lambda x: x,
    "leakyrelu": lambda x, alpha=0.01: ow.leaky_relu(x, alpha),
    "relu": lambda x: ow.relu(x),
    "relu2": lambda x: ow.square(ow.relu(x)),
    "selu": lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: ow.elu(x, alpha) * gamma,
    "sigmoid": lambda x: ow.sigmoid(x),
    "silu": lambda x: ow.silu(x),
    "softplus": lambda x: ow.softplus(x),
    "softsign": lambda x: x / (ow.abs(x) + 1),
    "swish": lambda x: ow.silu(x),
    "tanh": lambda x: ow.tanh(x),
    "thresholdedrelu": lambda x, alpha=1.0: ow.where(x > alpha, x, 0),
}


def _activated(x: ow.Tensor, name: str, *parameters: float) -> ow.Tensor:
    if name.lower() not in _ACTIVATIONS:
        raise ModelError(f"opwright does not support the activation {name!r} here")
    return _ACTIVATIONS[name.lower()](x, *parameters)


def _plus(x: ow.Tensor, *terms: ow.Tensor | None) -> ow.Tensor:
    for term in terms:
        x = x if term is None else x + term
    return x


@translates("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(node: Node) -> ow.Tensor:
    return ow.gelu(_plus(node.tensor(0), node.optional(1)), "tanh" if node.op_type == "FastGelu" else "none")


@translates("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: Node) -> ow.Tensor:
    x, alpha = node.tensor(0), node.get("alpha", 1.702)
    return ow.silu(x) if alpha == 1 else (x * ow.sigmoid(widened(x) * alpha)).astype(x.dtype)


@translates("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(node: Node) -> ow.Tensor:
    return ow.geglu(node.tensor(0) + node.tensor(1), swapped=True)


@translates("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(node: Node) -> ow.Tensor:
    return ow.gelu(ow.linear(node.tensor(0), node.tensor(1).T, node.optional(2)), "tanh")


@translates("BiasAdd", domain=MICROSOFT)
def bias_add(node: Node) -> ow.Tensor:
    return _plus(*node.tensors())


@translates("ScaledSiLU", domain=MICROSOFT)
def scaled_silu(node: Node) -> ow.Tensor:
    x = node.tensor(0)
    return ow.silu((x * (node.tensor(1) if node.has(1) else node.get("alpha", 1.0))).astype(x.dtype))


@translates("GatedAdd", domain=MICROSOFT)
def gated_add(node: Node) -> ow.Tensor:
    gate = ow.sigmoid(node.tensor(2) @ node.tensor(3)) if node.has(3) else node.tensor(2)
    return node.tensor(0) + node.tensor(1) * gate


@translates("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(node: Node) -> ow.Tensor:
    """Each run of as many elements as the weight has is one row."""
    x, weight, gate = node.tensors()
    y = ow.rms_norm(widened(x).reshape(*x.shape[:-1], -1, weight.shape[0]), weight, node.get("epsilon", 1e-5))
    return (y.reshape(x.shape) * _activated(widened(gate), node.get("activation", "silu"))).astype(x.dtype)


@translates("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(node: Node) -> tuple[ow.Tensor, ow.Tensor | None]:
    a = node.tensor(0)
    decay = ow.softplus(widened(a) + node.tensor(1)) * node.tensor(2)
    return decay.astype(a.dtype), ow.sigmoid(node.tensor(3)) if node.has(3) else None


@translates("CDist", domain=MICROSOFT)
def distances(node: Node) -> ow.Tensor:
    metric = node.get("metric", "sqeuclidean")
    if metric not in ("euclidean", "sqeuclidean"):
        raise ModelError(f"opwright does not support the metric {metric!r}")
    squares = ow.sum(ow.square(node.tensor(0)[:, None] - node.tensor(1)), 2)
    return ow.sqrt(squares) if metric == "euclidean" else squares


@translates("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization(node: Node) -> tuple[ow.Tensor | None, ...]:
    centred = node.op_type == "SkipLayerNormalization"
    x = _plus(node.tensor(0), node.optional(4 if centred else 3), node.tensor(1))
    eps = node.get("epsilon", 1e-12)
    y = ow.layer_norm(x, node.tensor(2), node.optional(3), eps) if centred else ow.rms_norm(x, node.tensor(2), eps)
    if not (node.wants(1) or node.wants(2)):
        return y, None, None, x
    wide = widened(x)
    mean = ow.mean(wide, -1, keepdims=True) * centred
    return y, mean, ow.rsqrt(ow.mean(ow.square(wide - mean), -1, keepdims=True) + eps), x


@translates("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(node: Node) -> tuple[ow.Tensor, ...]:
    """BERT's embeddings. The second output is the length of each sequence."""
    ids = node.tensor(0)
    positions = node.tensor(8) if node.has(8) else ow.arange(ids.shape[1], device=node.device)
    x = ow.gather(node.tensor(2), ids) + ow.gather(node.tensor(3), positions)
    if node.has(1):
        x = x + ow.gather(node.tensor(4), node.tensor(1))
    lengths = ow.sum(node.tensor(7) == 1, 1) if node.has(7) else ow.zeros(ids.shape[0], device=node.device)
    return ow.layer_norm(x, node.tensor(5), node.tensor(6), node.get("epsilon", 1e-12)), lengths.astype("int32"), x


@translates("GroupNorm", "SkipGroupNorm", domain=MICROSOFT)
def group_norm(node: Node) -> tuple[ow.Tensor, ow.Tensor]:
    last = node.get("channels_last", 1)
    x, skip = node.tensor(0), node.optional(3)
    if skip is not None:
        x = _plus(x, node.optional(4), skip[:, None, None] if skip.ndim == 2 else skip)
    images = x.transpose(0, 3, 1, 2) if last else x
    y = ow.group_norm(images, node["groups"], node.tensor(1), node.tensor(2), node.get("epsilon", 1e-5))
    y = (ow.silu(y) if node["activation"] else y).astype(x.dtype)
    return y.transpose(0, 2, 3, 1) if last else y, x


@translates("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(node: Node) -> ow.Tensor:
    operands = []
    for x, name in zip(node.tensors(), "AB"):
        if node.get(f"transBatch{name}", 0):  # its first axis is the rows
            x = x.transpose(*range(1, x.ndim - 1), 0, -1)
        operands.append(x.transpose(*range(x.ndim - 2), -1, -2) if node.get(f"trans{name}", 0) and x.ndim > 1 else x)
    y = ow.matmul(*operands)
    return y if node.get("alpha", 1.0) == 1 else y * float(node["alpha"])


@translates("FusedGemm", domain=MICROSOFT)
def fused_gemm(node: Node) -> ow.Tensor:
    given = [node.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")]
    return _activated(gemm(node), node.get("activation", "identity"), *(each for each in given if each is not None))


@translates("FusedConv", domain=MICROSOFT)
def fused_conv(node: Node) -> ow.Tensor:
    y = _plus(conv(node), node.optional(3))
    return _activated(y, node.get("activation", "identity"), *node.get("activation_params", ()))


@translates("MoE", domain=MICROSOFT)
def mixture_of_experts(node: Node) -> ow.Tensor:
    return routed(node, [(node.tensor(at), node.optional(at + 1)) if node.has(at) else None for at in (2, 4, 6)])


def routed(node: Node, projections: list[Projection | None]) -> ow.Tensor:
    """Each token through its `k` experts, whose projections are fc1, fc2 and fc3. `router_probs` holds logits."""
    first, second, third = projections
    if first is None or second is None:
        raise ModelError("the weights of fc1 or fc2 are missing")
    refuse(node, ("use_sparse_mixer", "swiglu_limit_after_activation"))
    x = node.tensor(0)
    tokens = x.reshape(-1, 1, x.shape[-1])
    shares, ids = ow.top_k(ow.softmax(widened(node.tensor(1))), node.get("k", 1))
    if node.get("normalize_routing_weights", 0):
        shares = shares / ow.sum(shares, -1, keepdims=True)
    hidden = expert_linear(tokens, *first, ids)
    up = None if third is None else expert_linear(tokens, *third, ids)
    y = expert_linear(_expert_activation(node, hidden, up), *second, ids)
    return ow.sum(y * shares[..., None], 1).astype(x.dtype).reshape(x.shape)


def _expert_activation(node: Node, gate: ow.Tensor, up: Any) -> ow.Tensor:
    name = node.get("activation_type", "relu")
    if name not in ("swiglu", "geglu"):
        return _activated(gate, name) if up is None else _activated(gate, name) * up
    if up is None:
        gate, up = ow.split(gate, 2, -1) if node.get("swiglu_fusion", 0) == 2 else (gate[..., ::2], gate[..., 1::2])
    if name == "geglu":
        return ow.geglu(gate, up, approximate="tanh")
    limit = node.get("swiglu_limit", math.inf)
    gate = ow.minimum(gate, limit)
    up = ow.clip(up, -limit, limit) + node.get("activation_beta", 0.0)
    return ow.multiply(gate * ow.sigmoid(gate * node.get("activation_alpha", 1.0)), up)
