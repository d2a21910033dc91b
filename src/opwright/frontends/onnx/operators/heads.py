"""What the attention operators share. Queries, keys and values are [batch, heads, tokens, dim]."""

import math
from typing import Any

import opwright as ow
from opwright.errors import require


def split_heads(x: ow.Tensor, heads: int) -> ow.Tensor:
    """A view of [batch, tokens, heads * dim]. A tensor that has its four axes already stays as it is."""
    if x.ndim == 4:
        return x
    require(x.ndim == 3 and heads > 0 and x.shape[2] % heads == 0, f"shape {x.shape} cannot hold {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def merge_heads(x: ow.Tensor) -> ow.Tensor:
    batch, heads, tokens, dim = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * dim)


def appended(past: ow.Tensor | None, x: ow.Tensor) -> ow.Tensor:
    return x if past is None else ow.concatenate([past, x], 2)


def written(cache: ow.Tensor, update: ow.Tensor, start: Any, axis: int = 2, circular: bool = False) -> ow.Tensor:
    """`cache` with `update` from `start` on along an axis. `start` has one element for each sequence of the batch."""
    capacity = cache.shape[axis]
    slots = ow.arange(capacity, device=cache.device).reshape(capacity, *[1] * (cache.ndim - axis - 1))
    rows = slots - start.reshape(start.size, *[1] * (cache.ndim - 1))
    rows = rows % capacity if circular else rows
    inside = (rows >= 0) & (rows < update.shape[axis])
    return ow.where(inside, ow.take_along_axis(update, rows, axis, mode="zero"), cache)


def rotated(x: ow.Tensor, cos: ow.Tensor, sin: ow.Tensor, interleaved: bool) -> ow.Tensor:
    """RoPE from tables of [batch, tokens, pairs]. The elements past those pairs stay as they are."""
    pairs = cos.shape[-1]
    require(2 * pairs <= x.shape[-1], f"{pairs} pairs do not fit a head of {x.shape[-1]}")
    cos, sin = widened(cos[:, None]), widened(sin[:, None])
    head, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = (head[..., ::2], head[..., 1::2]) if interleaved else (head[..., :pairs], head[..., pairs:])
    parts = [part.astype(x.dtype) for part in (a * cos - b * sin, a * sin + b * cos)]
    if interleaved:
        parts = [ow.stack(parts, -1).reshape(head.shape)]
    return ow.concatenate([*parts, rest] if rest.shape[-1] else parts, -1)


def widened(x: ow.Tensor) -> ow.Tensor:
    """In float32, if it has 16 bits."""
    return x.astype("float32") if x.dtype in ("float16", "bfloat16") else x


def key_positions(k: ow.Tensor) -> ow.Tensor:
    return ow.arange(k.shape[2], device=k.device)


def per_sequence(x: ow.Tensor) -> ow.Tensor:
    """One number for each sequence of the batch, so that it broadcasts over the logits."""
    return x.reshape(x.size, 1, 1, 1)


def banded(mask: ow.Tensor | None, q: ow.Tensor, k: ow.Tensor, offset: Any, left: int, right: int) -> ow.Tensor | None:
    """Also hide the keys over `left` before or `right` after query i's position, `offset + i`. -1 is no limit."""
    ahead = key_positions(k) - (ow.arange(q.shape[2], device=q.device)[:, None] + offset)
    mask = mask if left < 0 else restricted(mask, ahead >= -left)
    return mask if right < 0 else restricted(mask, ahead <= right)


def restricted(mask: ow.Tensor | None, visible: ow.Tensor) -> ow.Tensor:
    """A bool or float mask that also hides what is not `visible`."""
    if mask is None:
        return visible
    return mask & visible if mask.dtype == "bool" else ow.where(visible, mask, -math.inf)


def logits(
    q: ow.Tensor, k: ow.Tensor, scale: float | None, softcap: float | None = None, mask: ow.Tensor | None = None
) -> ow.Tensor:
    """What `ow.attention` does not store, for the operators that can output it. It has 32 bits at least."""
    keys = ow.repeat(widened(k), q.shape[1] // k.shape[1], 1).transpose(0, 1, 3, 2)
    z = widened(q) @ keys * (q.shape[-1] ** -0.5 if scale is None else scale)
    z = z if softcap is None else ow.tanh(z / softcap) * softcap
    if mask is None:
        return z
    return ow.where(mask, z, -math.inf) if mask.dtype == "bool" else z + mask
