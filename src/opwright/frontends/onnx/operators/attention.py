"""Attention, its rotary embedding and its cache, and the recurrent layers that take its place."""

import math
from typing import Any

import opwright as ow
from opwright.errors import require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators import heads
from opwright.frontends.onnx.registry import translates


@translates("Attention")
def attention(node: Node) -> tuple[ow.Tensor | None, ...]:
    names = ("q_num_heads", "kv_num_heads", "kv_num_heads")
    q, k, v = (heads.split_heads(node.tensor(at), node.get(name, 0)) for at, name in enumerate(names))
    require(node.has(4) == node.has(5), "past_key and past_value must be given together")
    k = heads.appended(node.optional(4), k)
    v = heads.appended(node.optional(5), v)
    scale = node.get("scale")
    softcap = node["softcap"] if node.get("softcap", 0) > 0 else None
    mask, fused = _masking(node, q, k)
    y = ow.attention(q, k, v.astype(q.dtype), mask=mask, scale=scale, softcap=softcap, **fused)
    scores = None
    if node.wants(3):
        stage = node.get("qk_matmul_output_mode", 0)
        scores = heads.logits(q, k, scale, softcap if stage > 0 else None, mask if stage > 1 else None)
        scores = (ow.softmax(scores) if stage == 3 else scores).astype(q.dtype)
    return heads.merge_heads(y) if len(node.shape(0)) == 3 else y, k, v, scores


def _masking(node: Node, q: ow.Tensor, k: ow.Tensor) -> tuple[ow.Tensor | None, dict[str, Any]]:
    """The mask, and the options of `ow.attention` that hide the rest without one, and so skip whole blocks of keys."""
    queries, keys = q.shape[2], k.shape[2]
    mask, lengths = node.optional(3), node.optional(6)
    if mask is not None:
        mask = mask if mask.dtype == "bool" else mask.astype(q.dtype)
        if mask.ndim and mask.shape[-1] < keys:
            widths = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
            mask = ow.pad(mask, widths, constant_values=False if mask.dtype == "bool" else -math.inf)
    left = node.get("left_window_size", -1)
    right = 0 if node.get("is_causal", 0) else node.get("right_window_size", -1)
    offset: Any = node.shape(4)[2] if node.has(4) else 0
    if right == 0 and not node.wants(3) and (offset + queries == keys if lengths is None else lengths.size == 1):
        return mask, {"causal": True, "window": left + 1 if left >= 0 else None, "length": lengths}
    if lengths is not None:
        mask = heads.restricted(mask, heads.key_positions(k) < heads.per_sequence(lengths))
        offset = heads.per_sequence(lengths) - queries
    return heads.banded(mask, q, k, offset, left, right), {}


@translates("FlexAttention", domain="ai.onnx.preview")
def flex_attention(node: Node) -> Any:
    if node.get("score_mod") is not None or node.get("prob_mod") is not None:
        return NotImplemented
    return ow.attention(*node.tensors(), scale=node.get("scale"))


@translates("RotaryEmbedding")
def rotary_embedding(node: Node) -> ow.Tensor:
    cos, sin = node.tensor(1), node.tensor(2)
    if node.has(3):
        cos, sin = (ow.gather(table, node.tensor(3)) for table in (cos, sin))
    return rotate_input(node, node.get("num_heads", 0), cos, sin)


def rotate_input(node: Node, count: int, cos: ow.Tensor, sin: ow.Tensor) -> ow.Tensor:
    """A node's first input, which has `count` heads, turned by tables of [batch, tokens, pairs]."""
    x = heads.split_heads(node.tensor(0), count)
    pairs = (node.get("rotary_embedding_dim", 0) or x.shape[-1]) // 2
    y = heads.rotated(x, cos[..., :pairs], sin[..., :pairs], node.get("interleaved", 0))
    return heads.merge_heads(y) if len(node.shape(0)) == 3 else y


@translates("TensorScatter", keeps_type=True)
def tensor_scatter(node: Node) -> ow.Tensor:
    cache, update = node.tensor(0), node.tensor(1)
    axis = node.axis(node.get("axis", -2), cache.ndim)
    room = cache.shape[axis] - update.shape[axis]
    require(axis > 0 and room >= 0, f"an update of {update.shape} does not fit a cache of {cache.shape} on axis {axis}")
    start = node.tensor(2) if node.has(2) else ow.zeros(1, dtype="int64", device=node.device)
    circular = node.get("mode", "linear") == "circular"
    if not circular:  # the gather changes no start, and refuses one that would write past the end
        start = ow.gather(ow.arange(room + 1, device=node.device), start)
    return heads.written(cache, update, start, axis, circular)


@translates("LinearAttention")
@translates("LinearAttention", domain="com.microsoft")
def linear_attention(node: Node) -> Any:
    rule = node.get("update_rule", "gated_delta")
    require(rule in ("linear", "gated", "delta", "gated_delta"), f"update_rule {rule!r} is not known")
    if (node.wants(2) and "delta" not in rule) or node.shape(0)[1] == 0:
        return NotImplemented
    states = node.get("v_num_heads", 0) or node["kv_num_heads"]
    count = max(states, node["q_num_heads"])

    def spread(at: int, given: int) -> ow.Tensor:
        """As [batch, tokens, count, dim]. Query heads that share a state each get a copy of it."""
        x = heads.split_heads(node.tensor(at), given).transpose(0, 2, 1, 3)
        return ow.repeat(x.astype("float32"), count // given, 2)

    q, k, v = spread(0, node["q_num_heads"]), spread(1, node["kv_num_heads"]), spread(2, states)
    decay = ow.broadcast_to(spread(4, states), k.shape) if "gated" in rule else ow.zeros_like(k)
    past = ow.repeat(node.tensor(3).astype("float32"), count // states, 1) if node.has(3) else None
    scale = node.get("scale", 0.0) or None
    if "delta" in rule:
        past = None if past is None else past.transpose(0, 1, 3, 2)
        beta = spread(5, node.shape(5)[2])[..., 0]
        snapshots = int(q.shape[1]) if node.wants(2) else 1
        y, history = ow.gated_delta_net(q, k, v, decay, beta, past, scale=scale, snapshots=snapshots)
        history = history[::-1].transpose(1, 0, 2, 4, 3)
    else:
        y, state = ow.gated_linear_attn(q, k, v, ow.exp(decay), past, scale=scale)
        history = state[:, None]
    history = history[:, :, :: count // states].astype(node.tensor(3 if node.has(3) else 0).dtype)
    return heads.merge_heads(y.transpose(0, 2, 1, 3)).astype(node.tensor(0).dtype), history[:, -1], history


@translates("CausalConvWithState")
@translates("CausalConvWithState", domain="com.microsoft")
def causal_convolution(node: Node) -> tuple[ow.Tensor, ow.Tensor]:
    x, weight = node.tensor(0), node.tensor(1)
    dilation = node.get("dilation", 1)
    activation = node.get("activation", "none")
    require(activation in ("none", "silu", "swish"), f"activation {activation!r} is not known")
    if node.has(3):
        whole = ow.concatenate([node.tensor(3), x], 2)
    else:
        whole = ow.pad(x, [(0, 0), (0, 0), ((weight.shape[2] - 1) * dilation, 0)])
    if x.shape[2] == 0:
        return x, whole
    y = ow.conv1d(whole, weight, node.optional(2), dilation=dilation, groups=x.shape[1])
    return y if activation == "none" else ow.silu(y), whole[:, :, x.shape[2] :]
