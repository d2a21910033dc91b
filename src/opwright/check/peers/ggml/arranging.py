"""Operators that repeat, shift, mask or scatter elements."""

from collections.abc import Callable, Sequence
from ctypes import c_size_t
from functools import partial
from typing import Any

import numpy as np

from opwright.check.on_host import Blocks
from opwright.check.peers.common import each_axis, in_range, needs
from opwright.check.peers.ggml_library import FLOATS, SINGLE, WEIGHTS, Graph, dtype_of, extents
from opwright.check.subject import Difference
from opwright.ops.definition import Array
from opwright.quant.formats import FORMATS

_TRIANGLES = {("upper", 0): 0, ("upper", 1): 1, ("lower", 0): 2, ("lower", -1): 3}


def _tile(graph: Graph, x: Array, reps: Any) -> Any:
    reps = each_axis(reps, 1)
    rank = max(len(reps), x.ndim)
    needs(rank <= 4 and all(reps), "it has four axes, and the adapter passes no empty tensor")
    shape = [a * b for a, b in zip((1, 1, 1, 1, *x.shape)[4 + x.ndim - rank :], (1,) * (rank - len(reps)) + reps)]
    return graph.output(
        graph.node("repeat_4d", graph.input(x, (*FLOATS, "int32")), *extents(shape)), shape, dtype_of(x)
    )


def _roll(graph: Graph, x: Array, shift: Any, axis: Any = None) -> Any:
    shape = (x.size,) if axis is None else x.shape
    needs(0 < len(shape) <= 4, "it has four axes")
    source = graph.input(x, shape=shape)
    shifts = [0] * 4
    for places, along in np.broadcast(shift, 0 if axis is None else axis):
        inner = len(shape) - 1 - int(along) % len(shape)
        shifts[inner] = (shifts[inner] + int(places)) % shape[along]
    return graph.output(graph.node("roll", source, *shifts), x.shape)


def _triangle(side: str, graph: Graph, x: Array, k: int = 0) -> Any:
    needs((side, k) in _TRIANGLES and x.shape[-1] == x.shape[-2], "it cuts squares, at the main diagonal")
    return graph.output(graph.node("tri", graph.input(x), _TRIANGLES[side, k]), x.shape)


def _diag_embed(graph: Graph, x: Array, offset: int = 0) -> Any:
    needs(offset == 0, "it has the main diagonal alone")
    rows = graph.input(x, shape=(*x.shape[:-1], 1, x.shape[-1]))
    return graph.output(graph.node("diag", rows), (*x.shape, x.shape[-1]))


def _take_along_axis(graph: Graph, x: Array | Blocks, indices: Array, axis: int = -1, mode: str = "raise") -> Any:
    rank = len(x.shape)
    needs(2 <= rank <= 4 and axis % rank == rank - 2 and indices.shape[-1] == 1, "it takes whole rows")
    needs(indices.shape[:-2] == x.shape[:-2], "it does not broadcast")
    at = graph.numbers(in_range(indices, x.shape[-2], mode == "raise")[..., 0], "int32")
    return graph.output(
        graph.node("get_rows", graph.input(x, (*SINGLE, *FORMATS)), at), (*indices.shape[:-1], x.shape[-1])
    )


def _put_along_axis(
    graph: Graph, state: Array, indices: Array, values: Array, axis: int = -1, mode: str = "raise"
) -> Any:
    rank = len(state.shape)
    needs(2 <= rank <= 4 and axis % rank == rank - 2 and indices.shape[-1] == 1, "it writes whole rows")
    needs(np.shape(values) == (*state.shape[:-2], indices.shape[-2], state.shape[-1]), "it does not broadcast")
    at = in_range(indices, state.shape[-2], mode == "raise")[..., 0]
    needs(np.all(np.diff(np.sort(at))), "its positions differ from each other")
    node = graph.node("set_rows", graph.input(state, WEIGHTS), graph.input(values), graph.numbers(at, "int64"))
    return graph.output(node, state.shape, dtype_of(state))


def _as_strided_scatter(
    graph: Graph, x: Array, values: Array, strides: Any, offset: int = 0, *, accumulate: bool = False
) -> Any:
    strides = each_axis(strides, 1)
    needs(0 < len(strides) <= 4 and strides[-1] == 1, "its rows are contiguous")
    operands = graph.input(x), graph.input(values)
    places = (c_size_t(x.itemsize * count) for count in (*(*strides[-2::-1], 0, 0, 0)[:3], offset))
    return graph.output(graph.node("acc" if accumulate else "set", *operands, *places), x.shape)


def _add_id(graph: Graph, x: Array, table: Array, ids: Array) -> Any:
    needs(2 <= x.ndim <= 3, "it has two axes of rows")
    lowest = -1 if graph.library.recent else 0
    needs(np.all((ids.astype(np.int64) >= lowest) & (ids < len(table))), f"its ids lie in [{lowest}, n)")
    at = graph.numbers(np.broadcast_to(ids, x.shape[:-1]), "int32")
    return graph.output(graph.node("add_id", graph.input(x), graph.input(table), at), x.shape)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tile": _tile,
    "roll": _roll,
    "tril": partial(_triangle, "lower"),
    "triu": partial(_triangle, "upper"),
    "diag_embed": _diag_embed,
    "take_along_axis": _take_along_axis,
    "put_along_axis": _put_along_axis,
    "as_strided_scatter": _as_strided_scatter,
    "add_id": _add_id,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
