"""Random attention: encoders, prompts, prompts that continue a cache, and decoding."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from opwright.bench.pool import Operand
from opwright.bench.sweep.drawing import F32, Draw, Drawn, describe, reference, with_float32_way
from opwright.bench.verify import decoded
from opwright.bench.workloads import Array, Box, Node

#: How often each pair of a key size and a value size is drawn.
_HEAD_SIZES = {
    **{(32, 32): 1, (40, 40): 1, (64, 64): 7, (72, 72): 1, (80, 80): 1, (96, 96): 1, (128, 128): 10},
    **{(160, 160): 1, (192, 128): 2, (256, 256): 3, (512, 512): 1, (128, 64): 1},
}
#: [batch, tokens, heads, dim] in memory, as a projection leaves it.
_TOKEN_MAJOR = (0, 2, 1, 3)
#: PyTorch's only fused kernel for larger heads, or for float32, has no GQA.
_LARGEST_GQA_HEAD = 256
#: The fewest queries that are worth a call of their own.
_LEAST_BLOCK = 512


class _Masking(NamedTuple):
    causal: bool
    window: int | None


def attention(d: Draw) -> Drawn:
    dtype = d.dtype()
    kind = d.pick({"encoder": 3, "prompt": 4, "continued": 1, "decode": 3})
    dim, value_dim = d.pick(_HEAD_SIZES)
    group = 1 if kind == "encoder" else d.pick({1: 3, 2: 1, 3: 1, 4: 4, 7: 1, 8: 2})
    key_heads = d.shrunk(d.among((8, 12, 16, 20, 32) if group == 1 else (1, 2, 4, 8, 8)))
    batch = d.count(1, 128)
    queries, keys = _lengths(d, kind)
    window = d.extent(128, 4096) if kind != "encoder" and d.chance(0.25) else None
    masking = _Masking(kind != "encoder", window if window and window < keys else None)
    order = _TOKEN_MAJOR if d.chance(0.4) else ()
    operands = [
        Operand(dtype, (batch, key_heads * group, queries, dim), order),
        Operand(dtype, (batch, key_heads, keys, dim), order),
        Operand(dtype, (batch, key_heads, keys, value_dim), order),
    ]
    if kind == "encoder" and d.chance(0.4):
        padding = Operand("bool", (batch, 1, 1, keys))
        operands.append(padding if d.chance(0.5) else Operand(dtype, (1, key_heads, queries, keys)))
    return with_float32_way(d, _described(d, operands, masking))


def _lengths(d: Draw, kind: str) -> tuple[int, int]:
    """The queries and the keys."""
    if kind == "encoder":
        queries = d.extent(64, 4096, (128, 197, 257, 512, 577, 1024, 1500, 4096))
        return queries, d.extent(64, 2048, (77, 256, 1500)) if d.chance(0.25) else queries
    if kind == "decode":
        return 1, d.extent(512, 65536)
    queries = d.extent(128, 16384) if kind == "prompt" else d.extent(4, 1024)
    return queries, queries + (d.extent(512, 32768) if kind == "continued" else 0)


def _described(d: Draw, operands: list[Operand], masking: _Masking) -> Drawn:
    q, k, v, *masks = operands
    batch, heads, queries, dim = q.shape
    keys = k.shape[2]
    result = Operand(q.dtype, (batch, heads, queries, v.shape[3]))
    seen = np.minimum(np.arange(keys - queries, keys) + 1, masking.window or keys)
    pairs = int(seen.sum()) if masking.causal else queries * keys
    cache_bytes = (k.nbytes + v.nbytes) * _keys_in_sight(queries, keys, masking) // keys
    options = {name: value for name, value in masking._asdict().items() if value}
    grouped = heads > k.shape[1]
    has_gqa = not d.budget.gpu or (q.dtype != F32 and dim <= _LARGEST_GQA_HEAD)
    # With unequal sizes or a mask, `enable_gqa` may leave PyTorch no fused kernel. Then both ways are timed.
    doubtful = grouped and has_gqa and (dim != v.shape[3] or bool(masking.window) or queries < keys)
    sdpa = _sdpa if has_gqa or not grouped else _sdpa_without_gqa
    ways = {"no GQA": partial(_sdpa_without_gqa, masking)} if doubtful else {}
    if masking.window and queries >= 2 * max(masking.window, _LEAST_BLOCK):
        ways["in blocks"] = partial(_in_blocks, sdpa, masking)
    return describe(
        "attention",
        operands,
        result,
        (1, 1, 24, 0),
        partial(_expected, masking),
        options,
        call=lambda function, q, k, v, mask=None: function(q, k, v, mask=mask, **options),
        flops=2 * batch * heads * pairs * (dim + v.shape[3]),
        traffic=cache_bytes + sum(each.nbytes for each in (q, result, *masks)),
        torch=partial(sdpa, masking),
        torch_ways=ways,
        onnx=_onnx(queries, keys, masking, bool(masks)),
    )


def _keys_in_sight(queries: int, keys: int, masking: _Masking) -> int:
    """How many of the last keys any query sees."""
    return min(keys, queries + masking.window - 1) if masking.window else keys


def _expected(masking: _Masking, box: Box, q: Array, k: Array, v: Array, mask: Array | None = None) -> Array:
    item, head, rows, _ = box
    key_head = head.start // (q.shape[1] // k.shape[1])
    end = k.shape[2] - q.shape[2] + rows.stop if masking.causal else None
    k, v = (decoded(x[item, key_head : key_head + 1, :end]) for x in (k, v))
    if mask is not None:
        mask = decoded(mask[tuple(cut if extent > 1 else slice(None) for cut, extent in zip(box[:3], mask.shape))])
    return np.asarray(reference("attention")(decoded(q[box[:3]]), k, v, mask=mask, **masking._asdict()))


def _visible(queries: int, keys: int, window: int | None) -> Array:
    behind = np.arange(keys - queries, keys, dtype=np.int32)[:, None] - np.arange(keys, dtype=np.int32)
    return (behind >= 0) & (behind < (window or keys))


@cache
def _causal_bias(queries: int, keys: int) -> Any:
    return import_module("torch.nn.attention.bias").causal_lower_right(queries, keys)


def _sdpa(masking: _Masking, torch: Any, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    queries = q.shape[2]
    keys = _keys_in_sight(queries, k.shape[2], masking)
    if keys < k.shape[2]:
        k, v = k[:, :, -keys:], v[:, :, -keys:]
    causal = masking.causal and queries > 1
    if causal and (masking.window or (queries < keys and not q.is_cuda)):
        mask = _additive_mask(torch, queries, keys, masking.window, q.dtype, q.device)
    elif causal and queries < keys:  # `is_causal` would align the first query with the first key
        mask = _causal_bias(queries, keys)
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal and mask is None, enable_gqa=q.shape[1] > k.shape[1]
    )


def _sdpa_without_gqa(masking: _Masking, torch: Any, q: Any, k: Any, v: Any) -> Any:
    """A group of heads becomes the queries of one head when decoding, and else shares a broadcast view of its keys."""
    batch, heads, queries, dim = q.shape
    keys = _keys_in_sight(queries, k.shape[2], masking)
    k, v = k[:, :, -keys:], v[:, :, -keys:]
    if queries == 1:
        out = torch.nn.functional.scaled_dot_product_attention(q.reshape(batch, k.shape[1], -1, dim), k, v)
    else:
        group = heads // k.shape[1]
        k, v = (x.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for x in (k, v))
        out = _sdpa(masking, torch, q.reshape(-1, group, queries, dim), k, v)
    return out.reshape(batch, heads, queries, -1)


def _in_blocks(sdpa: Callable[..., Any], masking: _Masking, torch: Any, q: Any, k: Any, v: Any) -> Any:
    """PyTorch skips no keys that a mask hides, so a block of queries is given only those that its windows span."""
    block = max(masking.window or 0, _LEAST_BLOCK)
    parts = []
    for start in range(0, q.shape[2], block):
        end = k.shape[2] - q.shape[2] + start + block
        parts.append(sdpa(masking, torch, q[:, :, start : start + block], k[:, :, :end], v[:, :, :end]))
    return torch.cat(parts, 2)


@lru_cache(maxsize=4)
def _additive_mask(torch: Any, queries: int, keys: int, window: int | None, dtype: Any, device: Any) -> Any:
    """Made once, as a model would, with rows that are aligned for the fused kernels."""
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    seen = seen.triu(keys - queries - (window or keys) + 1)
    mask = torch.zeros(queries, -(-keys // 16) * 16, dtype=dtype, device=device)[:, :keys]
    return mask.masked_fill_(~seen, -torch.inf)


def _onnx(queries: int, keys: int, masking: _Masking, masked: bool) -> list[Node]:
    inputs = ["x0", "x1", "x2"]
    if masked:  # it does not broadcast a mask over the queries
        return [Node("Expand", ["x3", np.array([1, 1, queries, keys])]), Node("Attention", [*inputs, "y0"])]
    if masking.window or (masking.causal and 1 < queries < keys):
        return [Node("Attention", [*inputs, partial(_visible, queries, keys, masking.window)])]
    return [Node("Attention", inputs, {"is_causal": int(masking.causal and queries > 1)})]
