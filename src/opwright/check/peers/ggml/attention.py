"""Attention and rotary embeddings."""

from collections.abc import Callable, Sequence
from ctypes import c_int
from math import prod
from typing import Any

import numpy as np

from opwright.check.on_host import Blocks
from opwright.check.peers.common import needs
from opwright.check.peers.ggml_library import HALF_TOO, WEIGHTS, Graph, dtype_of
from opwright.check.subject import Difference
from opwright.ops.definition import Array

_F32_SUMS = 10
_STYLES = {"pairs": 0, "halves": 2}
_SECTIONINGS = {"blocks": 8, "vision": 24, "interleaved": 40}


def _one_mask(shape: tuple[int, ...], mask: Array | None, causal: bool, length: Any, window: int | None) -> Any:
    """One float16 mask for everything that hides a key, since ggml has no other way."""
    if mask is None and not causal and length is None:
        return None
    queries, keys = shape[-2:]
    added = np.zeros((queries, keys), np.float16)
    if mask is not None:
        needs(dtype_of(mask) in ("float16", "bool"), "its mask is float16")
        added = added + (np.where(mask, 0, -np.inf).astype(np.float16) if mask.dtype == bool else mask)
    needs(length is None or length.size == 1, "the adapter takes one length")
    live = keys if length is None else int(length.item())
    needs(0 <= live <= keys, "its length lies within the cache")
    last = live - 1 - np.arange(queries)[::-1, None] * causal
    seen = (np.arange(keys) <= last) & (np.arange(keys) > last - (window or live + queries))
    return np.ascontiguousarray(np.where(seen, added, np.float16(-np.inf)))


def _attention(
    graph: Graph,
    q: Array,
    k: Array | Blocks,
    v: Array | Blocks,
    *,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    length: Array | None = None,
    window: int | None = None,
    max_bias: float = 0.0,
    softcap: float | None = None,
    sinks: Array | None = None,
) -> Any:
    *batch, heads, queries, dim = q.shape
    needs(len(batch) <= 1 and k.shape[:-3] == v.shape[:-3] == q.shape[:-3], "it has one axis of batches")
    operands = graph.input(q), graph.input(k, WEIGHTS), graph.input(v, [dtype_of(k)])
    added = _one_mask((queries, k.shape[-2]), mask, causal, length, window)
    needs(added is not None or not max_bias, "its ALiBi needs a mask")
    options = dim**-0.5 if scale is None else float(scale), float(max_bias), float(softcap or 0)
    node = graph.node("flash_attn_ext", *operands, None if added is None else graph.input(added, HALF_TOO), *options)
    setter = "prec_set_acc" if graph.library.has("prec_set_acc") else "flash_attn_ext_set_prec"
    graph.library.call(setter, node, _F32_SUMS, returns=None)
    if sinks is not None:
        graph.library.call("flash_attn_ext_add_sinks", node, graph.input(sinks), returns=None)
    return graph.output(node, (*batch, queries, heads, v.shape[-1])).swapaxes(-2, -3)


def _rope(
    graph: Graph,
    x: Array,
    positions: Array,
    *,
    dims: int | None = None,
    base: float = 10000.0,
    style: str = "pairs",
    factors: Any = None,
    offset: int = 0,
    scale: float = 1.0,
    magnitude: float = 1.0,
    yarn_context: int | None = None,
    yarn_betas: tuple[float, float] = (32.0, 1.0),
    yarn_mix: float = 1.0,
    yarn_truncate: bool = True,
    sections: Sequence[int] | None = None,
    sectioning: str = "blocks",
    backward: bool = False,
) -> Any:
    dims = x.shape[-1] - offset if dims is None else dims
    needs(dims and x.shape[-1] % 2 == offset % 2 == 0, "it turns some pairs of an even row, from an even offset")
    needs(np.all(np.abs(positions) < 1 << 31), "its positions are int32")
    planes = [positions] if sections is None else [*positions, *[positions[0]] * 3][:4]
    at = graph.numbers(np.ravel([np.broadcast_to(plane, x.shape[:-2]) for plane in planes]), "int32")
    rows = graph.input(x, HALF_TOO, (prod(x.shape[:-2]), *x.shape[-2:]))
    divisors = (
        None if factors is None else graph.input(factors if isinstance(factors, np.ndarray) else np.array(factors, "f"))
    )
    pairing = (dims, _STYLES[style]) if sections is None else _sectioned(x.shape[-1], dims, style, sections, sectioning)
    options = map(float, (base, scale, yarn_mix if yarn_context else 0, magnitude, *yarn_betas))
    name = ("rope_ext" if sections is None else "rope_multi") + "_back" * backward
    node = graph.node(name, rows, at, divisors, *pairing, yarn_context or 0, *options)
    if offset:
        graph.library.call("rope_set_offset", node, offset)
    if not yarn_truncate:
        graph.library.call("rope_set_truncate", node, False)
    return graph.output(node, x.shape, dtype_of(x))


def _sectioned(width: int, dims: int, style: str, sections: Sequence[int], sectioning: str) -> tuple[Any, ...]:
    needs(style == "halves", "its sections go with halves")
    needs(len(sections) <= 4 and any(sections[:3]) and sum(sections) <= width, "it has up to four sections")
    needs(sectioning != "vision" or dims == width, "for vision it turns the whole row")
    return dims // 2 if sectioning == "vision" else dims, (c_int * 4)(*sections), _SECTIONINGS[sectioning]


def _timestep_embedding(graph: Graph, timesteps: Array, dim: int, max_period: float = 10000.0) -> Any:
    needs(max_period == int(max_period) and dim, "its period is whole, and the adapter passes no empty tensor")
    node = graph.node("timestep_embedding", graph.input(timesteps, shape=(timesteps.size,)), dim, int(max_period))
    return graph.output(node, (*timesteps.shape, dim))


def _hidden_sinks(q: Array, *_: Any, sinks: Array | None = None, **__: Any) -> Any:
    return False if sinks is None else (sinks == -np.inf)[:, None, None]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "attention": _attention,
    "rope": _rope,
    "timestep_embedding": _timestep_embedding,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {
    "attention": [Difference("a sink of -inf gives NaN for a query that sees nothing", _hidden_sinks)]
}
