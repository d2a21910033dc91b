"""Keeps `scaled_dot_product_attention` one operator on its way through AOTAutograd, and gives it a gradient.

PyTorch would pick a kernel of its own for it, or else take it apart and store the probabilities.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.functional import scaled_dot_product_attention

from opwright.frontends.torch.nodes import axis_order


def _by_pytorch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    """It runs on fake tensors, for the shape, and in a fallback."""
    grouped = q.ndim > 2 and bool(k.shape[-3] != q.shape[-3]) and bool(k.shape[-3] != 1)
    return scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=grouped)


def _shape(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    return q.new_empty((*batch, *q.shape[-3:-1], v.shape[-1]))


def _repeated(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values with a head for each of the queries'."""
    if min(x.ndim, q.ndim) < 3 or x.shape[-3] == q.shape[-3] or x.shape[-3] == 1:
        return x
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def _summed(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of `_repeated` and of broadcasting."""
    if x.ndim > 2 and grad.shape[-3] != x.shape[-3]:
        grad = grad.unflatten(-3, (x.shape[-3], -1)).sum(-3)
    return grad.sum_to_size(x.shape)


def _probabilities(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    # The scale comes first, so that 16-bit logits do not overflow.
    logits = ((q * scale) @ _repeated(k, q).mT).to(torch.promote_types(q.dtype, torch.float32))
    if causal:
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else logits + mask
    return torch.ops.aten._safe_softmax(logits, -1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.causal, ctx.scale = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The probabilities are computed again, so that the forward pass stores nothing of their size."""
    q, k, v, mask = ctx.saved_tensors
    scale = q.shape[-1] ** -0.5 if ctx.scale is None else ctx.scale
    chances = _probabilities(q, k, mask, ctx.causal, scale)
    of_chances = (grad @ _repeated(v, q).mT).to(chances.dtype)
    of_logits = torch.ops.aten._softmax_backward_data(of_chances, chances, -1, chances.dtype)
    scaled = (of_logits * scale).to(q.dtype)
    return (
        (scaled @ _repeated(k, q)).sum_to_size(q.shape),
        _summed(scaled.mT @ q, k),
        _summed(chances.to(v.dtype).mT @ grad, v),
        of_logits.sum_to_size(mask.shape).to(mask.dtype) if ctx.needs_input_grad[3] else None,
        None,
        None,
    )


_NAME = "opwright::attention"
torch.library.define(_NAME, "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale) -> Tensor")
torch.library.impl(_NAME, "default", lambda *args: _by_pytorch(*args).contiguous())
torch.library.register_fake(_NAME, _shape)
torch.library.register_autograd(_NAME, _backward, setup_context=_save)


def _attention(
    order: tuple[int, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`order` is that of the result's axes in memory. The graph may hold views that only this order allows."""
    if torch.is_autocast_enabled(query.device.type) and query.dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if dropout_p:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        chances = _probabilities(query, key, attn_mask, is_causal, scale)
        result = torch.dropout(chances, dropout_p, True).to(value.dtype) @ _repeated(value, query)
    else:
        result = torch.ops.opwright.attention(query, key, value, attn_mask, is_causal, scale)
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def keep_whole(module: GraphModule) -> None:
    for graph in module.modules():
        if isinstance(graph, GraphModule):
            calls = graph.graph.find_nodes(op="call_function", target=scaled_dot_product_attention)
            for node in calls:
                node.target = _attention
                node.args = (tuple(axis_order(node.meta["example_value"])), *node.args)
            if calls:
                graph.recompile()
