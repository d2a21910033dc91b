"""com.microsoft's attention operators, as ONNX Runtime's optimiser and its model builders write them."""

from itertools import accumulate
from typing import Any

import opwright as ow
from opwright.errors import ModelError, require
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators import heads
from opwright.frontends.onnx.operators.attention import rotate_input
from opwright.frontends.onnx.registry import translates

MICROSOFT = "com.microsoft"
_Outputs = tuple[ow.Tensor | None, ...]


def refuse(node: Node, attributes: tuple[str, ...] = (), inputs: dict[int, str] | None = None) -> None:
    """Options that would change the result are refused, and never ignored."""
    used = [name for name in attributes if node.get(name)] + [
        name for at, name in (inputs or {}).items() if node.has(at)
    ]
    if used:
        raise ModelError(f"opwright does not support its {', '.join(used)}")


@translates("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(node: Node) -> ow.Tensor:
    refuse(node, ("is_packed_batching",))
    shape, positions = node.shape(0), node.tensor(1)
    if positions.size == 1:  # only the first token's
        positions = positions.reshape(1, 1) + ow.arange(shape[-2], device=node.device)
    cos, sin = (ow.gather(node.tensor(at), positions) for at in (2, 3))
    return rotate_input(node, node.get("num_heads", 0) or shape[-1] // (2 * cos.shape[-1]), cos, sin)


@translates("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(node: Node) -> ow.Tensor:
    """A token has a position in time, height and width, and each pair of a head follows one of them."""
    refuse(node, ("is_packed_batching",))
    time, height, width = node["mrope_section"]
    pair = ow.arange(node.shape(2)[-1], device=node.device)
    if node.get("mrope_layout", 0):
        by_height, by_width = (pair % 3 == 1) & (pair < 3 * height), (pair % 3 == 2) & (pair < 3 * width)
    else:
        by_height, by_width = pair >= time, pair >= time + height
    tables = (ow.gather(node.tensor(at), node.tensor(1)) * node.get("scale", 1.0) for at in (2, 3))
    cos, sin = (ow.where(by_width, x[2], ow.where(by_height, x[1], x[0])) for x in tables)
    return rotate_input(node, node.get("num_heads", 0) or node.shape(0)[-1] // (2 * cos.shape[-1]), cos, sin)


@translates("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(node: Node) -> _Outputs:
    """Each sequence has its own length, which only the device knows. The cache may be longer than all of them."""
    refuse(node, ("sliding_window_cache",), {12: "k_scale", 13: "v_scale", 16: "query_seqlens"})
    q, k, v = _grouped_inputs(node)
    batch, count, queries, _ = q.shape
    total = node.integer(6)
    lengths = node.tensor(5).reshape(batch).astype("int64") + 1
    is_prompt = bool(queries == total)
    start = ow.zeros_like(lengths) if is_prompt else lengths - queries
    if node.get("do_rotary", 0):
        positions = node.tensor(9) if node.has(9) else start[:, None] + ow.arange(queries, device=node.device)
        cos, sin = (ow.gather(node.tensor(at), positions) for at in (7, 8))
        q, k = (heads.rotated(x, cos, sin, node.get("rotary_interleaved", 0)) for x in (q, k))
    present = [_cached(node.optional(at), x, start, total, is_prompt) for at, x in ((3, k), (4, v))]
    k, v = (x[:, :, :total] for x in present)

    causal = bool(node.get("causal", 1))
    window = node["local_window_size"] if node.get("local_window_size", -1) > 0 else None
    mask = node.tensor(10)[..., :total] if node.has(10) else None
    fused: dict[str, Any] = {}
    if batch == 1 and not is_prompt and not node.wants(3):
        fused = {"length": lengths, "causal": causal, "window": window}
    else:
        mask = heads.restricted(mask, heads.key_positions(k) < heads.per_sequence(lengths))
        if is_prompt and not node.wants(3):
            fused = {"causal": causal, "window": window}
        elif causal:
            mask = heads.banded(mask, q, k, heads.per_sequence(start), (window or 0) - 1, 0)
    sinks = node.optional(11)
    if sinks is None and node.get("smooth_softmax", 0) == 1:
        sinks = ow.zeros(count, device=node.device)
    scale = node.get("scale", 0.0) or None
    softcap = node.get("softcap", 0.0) or None
    y = ow.attention(q, k, v, mask=mask, scale=scale, softcap=softcap, sinks=sinks, **fused)
    scores = None
    if node.wants(3):
        scores = heads.logits(q, k, scale, softcap, mask)
        scores = ow.softmax(scores, sinks=sinks) if node.get("qk_output") == 2 else ow.where(scores < -3e38, 0, scores)
        scores = scores.astype(q.dtype)
    return heads.merge_heads(y), *present, scores


def _grouped_inputs(node: Node) -> list[ow.Tensor]:
    """Queries, keys and values, which may come packed in one input, and may have a norm for each head."""
    count, shared = node["num_heads"], node["kv_num_heads"]
    if node.has(1):
        parts = [heads.split_heads(node.tensor(at), n) for at, n in enumerate((count, shared, shared))]
    else:
        parts = list(ow.split(heads.split_heads(node.tensor(0), count + 2 * shared), [count, count + shared], 1))
    for at, name in enumerate(("q_norm_epsilon", "k_norm_epsilon")):
        if node.has(14 + at):
            parts[at] = ow.rms_norm(parts[at], node.tensor(14 + at), node.get(name, node.get("qk_norm_epsilon", 1e-6)))
    return parts


def _cached(past: ow.Tensor | None, x: ow.Tensor, start: ow.Tensor, total: int, is_prompt: bool) -> ow.Tensor:
    """The present keys or values. They fill the past's buffer if it has room, and else a longer one."""
    capacity = max(total, 0 if past is None else past.shape[2])
    kept = x if is_prompt else past
    if kept is None:
        raise ModelError(f"it has no past, but only {x.shape[2]} of {total} tokens")
    padded = ow.pad(kept, [(0, 0), (0, 0), (0, capacity - kept.shape[2]), (0, 0)])
    return padded if is_prompt else heads.written(padded, x, start)


@translates("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(node: Node) -> _Outputs:
    refuse(node, inputs={8: "past_sequence_length", 9: "cache_indirection"})
    count = node["num_heads"]
    given = [node.tensor(at) for at in range(3) if node.has(at)]
    parts = []
    for x in given:  # with five axes it is packed, as [batch, tokens, heads, parts, dim]
        parts += list(x.transpose(3, 0, 2, 1, 4)) if x.ndim == 5 else [heads.split_heads(x, count)]
    require(len(parts) == 3, f"shapes {[x.shape for x in given]} are not those of queries, keys and values")
    if node.has(3):
        biases = ow.split(node.tensor(3), list(accumulate(count * x.shape[3] for x in parts[:2])))
        projected = given[-1].ndim == 4  # cached keys and values of cross attention have their biases already
        for at in range(1 if projected else 3):
            parts[at] = parts[at] + biases[at].reshape(count, 1, -1)
    q = parts[0]
    k = heads.appended(node.optional(6), parts[1])
    v = heads.appended(node.optional(7), parts[2])
    y, mask = _masked_attention(node, q, k, v, node.optional(4), node.optional(5))
    scores = heads.logits(q, k, node.get("scale", 0.0) or None, mask=mask).astype(q.dtype) if node.wants(3) else None
    return y, k, v, scores


@translates("Attention", domain=MICROSOFT)
def projected_attention(node: Node) -> _Outputs:
    """Self-attention with its input projection."""
    packed = ow.linear(node.tensor(0), node.tensor(1).T, node.optional(2))
    return packed_attention(node, packed, node.optional(3), node.optional(4), node.optional(5))


def packed_attention(
    node: Node, packed: ow.Tensor, padding: ow.Tensor | None, past: ow.Tensor | None, bias: ow.Tensor | None
) -> _Outputs:
    """Of queries, keys and values that lie side by side in the last axis."""
    refuse(node, ("past_present_share_buffer",))
    widths = node.get("qkv_hidden_sizes") or [packed.shape[2] // 3] * 3
    q, k, v = (heads.split_heads(x, node["num_heads"]) for x in ow.split(packed, list(accumulate(widths[:2])), 2))
    if node.get("do_rotary", 0):
        first = 0 if past is None else past.shape[3]
        positions = ow.arange(q.shape[2], device=node.device) + first
        dims = node.get("rotary_embedding_dim", 0) or None
        q, k = (ow.rope(x.transpose(0, 2, 1, 3), positions, dims=dims, style="halves") for x in (q, k))
        q, k = (x.transpose(0, 2, 1, 3) for x in (q, k))
    if past is not None:
        k, v = heads.appended(past[0], k), heads.appended(past[1], v)
    y, _ = _masked_attention(node, q, k, v, padding, bias)
    return y, ow.stack([k, v]) if node.wants(1) else None


def _masked_attention(
    node: Node, q: ow.Tensor, k: ow.Tensor, v: ow.Tensor, padding: ow.Tensor | None, bias: ow.Tensor | None
) -> tuple[ow.Tensor, ow.Tensor | None]:
    """The output and the mask. Padding only lowers a logit by `mask_filter_value`, so no query is left with no key."""
    mask = bias
    if padding is not None:
        lowered = ow.where(_unpadded(padding, q, k), 0.0, node.get("mask_filter_value", -10000.0))
        mask = lowered if bias is None else lowered + bias
    causal = bool(node.get("unidirectional", 0))
    y = ow.attention(q, k, v, mask=mask, causal=causal, scale=node.get("scale", 0.0) or None)
    if causal and node.wants(3):
        mask = heads.banded(mask, q, k, k.shape[2] - q.shape[2], -1, 0)
    return heads.merge_heads(y), mask


def _unpadded(padding: ow.Tensor, q: ow.Tensor, k: ow.Tensor) -> ow.Tensor:
    """Which keys count. With one axis, `padding` has each sequence's end, and then perhaps each one's start."""
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if padding.ndim == 1:
        visible = heads.key_positions(k) < heads.per_sequence(padding[:batch])
        if padding.size == 2 * batch:
            return visible & (heads.key_positions(k) >= heads.per_sequence(padding[batch:]))
        return visible
    if padding.ndim == 4:  # made for the longest sequence
        return padding[:, :, keys - queries : keys, :keys] > 0
    return (padding[:, None, None] if padding.ndim == 2 else padding[:, None]) > 0
