"""State spaces and linear attention. ggml packs the output and the states after it into one tensor."""

from collections.abc import Callable, Sequence
from ctypes import c_int64
from math import prod
from typing import Any

import numpy as np

from opwright.check.peers.common import in_range, needs
from opwright.check.peers.ggml_library import Graph, Node
from opwright.check.subject import Difference
from opwright.ops.definition import Array

#: Its WKV7 reads whole groups of vectors, whatever the size of a head.
_WKV7_STEP = 64


def _start(graph: Graph, state: Array | None, shape: tuple[int, ...], laid_out: Sequence[int] | None = None) -> Node:
    return graph.input(np.zeros(shape, np.float32) if state is None else state, shape=laid_out)


def _unpacked(graph: Graph, node: Node, output: Sequence[int], state: Sequence[int]) -> Any:
    count = prod(output) + prod(state)
    needs(graph.library.call("nelements", node, returns=c_int64) == count, "it has no snapshots")
    first, second = np.split(graph.output(node, (count,)), [prod(output)])
    return first.reshape(output), second.reshape(state)


def _with_snapshots(shape: tuple[int, ...], snapshots: int | None, tokens: int) -> tuple[int, ...]:
    needs(snapshots in (None, 1, tokens), "with other than a snapshot for each token, it may leave some unwritten")
    return shape if snapshots is None else (snapshots, *shape)


def _mixed(name: str, graph: Graph, terms: Sequence[Array], v: Array, state: Array | None, *options: float) -> Any:
    """Its tokens are those of all the sequences, one after another."""
    sequences, _, heads, size = v.shape
    needs(all(term.shape[-1] == size for term in terms), "its keys are as long as its values")
    shape = (sequences, heads, size, size)
    operands = (graph.input(term, shape=(prod(term.shape[:-2]), heads, size)) for term in terms)
    start = _start(graph, state, shape, (sequences, heads * size * size))
    return _unpacked(graph, graph.node(name, *operands, start, *options), v.shape, shape)


def _gated_linear_attn(
    graph: Graph, q: Array, k: Array, v: Array, decay: Array, state: Array | None = None, *, scale: float | None = None
) -> Any:
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    return _mixed("gated_linear_attn", graph, (k, v, q, decay), v, state, scale)


def _rwkv_wkv6(graph: Graph, r: Array, k: Array, v: Array, decay: Array, bonus: Array, state: Any = None) -> Any:
    return _mixed("rwkv_wkv6", graph, (k, v, r, bonus, decay), v, state)


def _rwkv_wkv7(graph: Graph, r: Array, k: Array, v: Array, decay: Array, a: Array, b: Array, state: Any = None) -> Any:
    needs(v.shape[-1] % _WKV7_STEP == 0, f"its heads are a multiple of {_WKV7_STEP} long")
    return _mixed("rwkv_wkv7", graph, (r, decay, k, v, a, b), v, state)


def _gated_delta_net(
    graph: Graph,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None = None,
    *,
    scale: float | None = None,
    snapshots: int | None = None,
    interleaved: bool = False,
    slots: Any = None,
) -> Any:
    needs(slots is None, "it updates no state in place")
    sequences, tokens, heads, size = v.shape
    needs(q.shape[-1] == size and scale is None, "its keys are as long as its values, and its scale is fixed")
    needs(not interleaved or q.shape[2] == heads, "it tiles the heads of keys")
    shape = (sequences, heads, size, size)
    gates = graph.input(g, shape=(*g.shape, 1)[:4]), graph.input(beta, shape=(*beta.shape, 1))
    start = _start(graph, state, shape, shape if graph.library.recent else (sequences, 1, heads * size * size))
    node = graph.node("gated_delta_net", *map(graph.input, (q, k, v)), *gates, start, c_int64(snapshots or 1))
    return _unpacked(graph, node, v.shape, _with_snapshots(shape, snapshots, tokens))


def _ssm_conv(graph: Graph, x: Array, weight: Array) -> Any:
    tokens = x.shape[2] - weight.shape[1] + 1
    needs(tokens, "the adapter passes no empty tensor")
    return graph.output(graph.node("ssm_conv", graph.input(x), graph.input(weight)), (len(x), tokens, x.shape[1]))


def _ssm_scan(
    graph: Graph,
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    state: Array | None = None,
    *,
    ids: Array | None = None,
    snapshots: int | None = None,
) -> Any:
    sequences, tokens, heads, dim = x.shape
    needs(a.ndim == 1 or snapshots in (None, 1), "it has no snapshots of Mamba-1")
    shape = (sequences, heads, dim, b.shape[-1])
    starts = np.arange(sequences) if ids is None else in_range(ids, len(x if state is None else state), True)
    rates = graph.input(a, shape=(*a.shape, 1)[:2])
    operands = _start(graph, state, shape), graph.input(x), graph.input(dt), rates, graph.input(b), graph.input(c)
    node = graph.node("ssm_scan", *operands, graph.numbers(starts, "int32"), c_int64(snapshots or 1))
    return _unpacked(graph, node, x.shape, _with_snapshots(shape, snapshots, tokens))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "gated_linear_attn": _gated_linear_attn,
    "rwkv_wkv6": _rwkv_wkv6,
    "rwkv_wkv7": _rwkv_wkv7,
    "gated_delta_net": _gated_delta_net,
    "ssm_conv": _ssm_conv,
    "ssm_scan": _ssm_scan,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
