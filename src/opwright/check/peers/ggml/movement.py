"""Operators that make, convert, pick, join or resize tensors."""

from collections.abc import Callable, Sequence
from ctypes import c_int64
from math import prod
from typing import Any

import numpy as np

from opwright.check.on_host import Blocks
from opwright.check.peers.common import NO_SUCH_INTEGER, each_axis, in_range, needs
from opwright.check.peers.ggml_library import FLOATS, SINGLE, WEIGHTS, Graph, dtype_of, extents, type_number
from opwright.check.subject import Difference
from opwright.ops.definition import Array
from opwright.quant.formats import FORMATS

_MODES = {"nearest": 0, "bilinear": 1, "bicubic": 2}
_ALIGN_CORNERS, _ANTIALIAS = 1 << 8, 1 << 9
_WORDS = ("float32", "int32")


def _full(graph: Graph, shape: Any, value: Any, *, dtype: Any = None) -> Any:
    needs(np.isscalar(value), "its value is a number")
    needs(dtype == "float32" or (dtype is None and isinstance(value, float)), "it fills float32")
    shape = each_axis(shape, 1)
    return graph.output(graph.node("fill", graph.blank(shape), float(value)), shape)


def _arange(graph: Graph, start: float, stop: float | None = None, step: float = 1, *, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    needs(dtype == "float32" or (dtype is None and isinstance(start + stop + step, float)), "it counts in float32")
    needs(np.float32(stop) > np.float32(start) and step > 0, "it counts upward")
    node = graph.node("arange", float(start), float(stop), float(step))
    return graph.output(node, (graph.library.call("nelements", node, returns=c_int64),))


def _converted(graph: Graph, x: Array | Blocks, dtypes: Sequence[str], dtype: str) -> Any:
    return graph.output(graph.node("cast", graph.input(x, dtypes), type_number(dtype)), x.shape, dtype)


def _cast(graph: Graph, x: Array, dtype: str, rounding: str = "nearest") -> Any:
    needs(rounding == "nearest", "it rounds to nearest")
    pair = {dtype_of(x), str(dtype)}
    needs(pair <= set(FLOATS) or pair <= set(_WORDS), "it converts among floats, and between float32 and int32")
    return _converted(graph, x, list(pair), str(dtype))


def _quantize(graph: Graph, x: Array, dtype: str) -> Any:
    needs(dtype_of(x) == "float32" and np.all(np.abs(x) < 1e15), "it quantises float32 whose squares are finite")
    return _converted(graph, x, SINGLE, str(dtype))


def _copy(graph: Graph, x: Array) -> Any:
    dtypes = (*FLOATS, "int32")
    if dtype_of(x) in dtypes and x.ndim > 1 and not x.flags.c_contiguous:
        node = graph.node("cont", graph.node("transpose", graph.input(x.swapaxes(-1, -2), dtypes)))
    else:
        node = graph.node("dup", graph.input(x, dtypes))
    return graph.output(node, x.shape, dtype_of(x))


def _gather(graph: Graph, x: Array | Blocks, indices: Array, axis: int = 0, mode: str = "raise") -> Any:
    needs(axis % len(x.shape) == 0 and (len(x.shape) > 1 or not isinstance(x, Blocks)), "it takes rows alone")
    rows = graph.numbers(in_range(indices, x.shape[0], mode == "raise").reshape(-1), "int32")
    table = graph.input(x, (*_WORDS, *FORMATS), (x.shape[0], prod(x.shape[1:])))
    dtype = "int32" if dtype_of(x) == "int32" else "float32"
    return graph.output(graph.node("get_rows", table, rows), (*indices.shape, *x.shape[1:]), dtype)


def _write_rows(graph: Graph, state: Array, rows: Array, positions: Array, axis: int = 0, mode: str = "raise") -> Any:
    axis %= len(state.shape)
    before, count, after = state.shape[:axis], state.shape[axis], state.shape[axis + 1 :]
    at = in_range(positions, count, mode == "raise").reshape(-1)
    needs(len(set(at.tolist())) == at.size, "its positions differ from each other")
    needs(np.shape(rows) == (*before, *positions.shape, *after), "it does not broadcast")
    target = graph.input(state, WEIGHTS, (prod(before), count, prod(after)))
    source = graph.input(rows, shape=(prod(before), at.size, prod(after)))
    return graph.output(
        graph.node("set_rows", target, source, graph.numbers(at, "int64")), state.shape, dtype_of(state)
    )


def _concatenate(graph: Graph, tensors: Sequence[Array], axis: int = 0) -> Any:
    first = tensors[0]
    needs(len(tensors) > 1 and dtype_of(first) in (*FLOATS, "int32"), "it joins floats or int32")
    axis %= first.ndim
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    needs(first.ndim <= 4, "it has four axes")
    node, *others = (graph.input(x, [dtype_of(first)]) for x in tensors)
    for other in others:
        node = graph.node("concat", node, other, len(after))
    return graph.output(node, (*before, sum(x.shape[axis] for x in tensors), *after), dtype_of(first))


def _pad(graph: Graph, x: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    needs(mode == "wrap" or (mode == "constant" and constant_values == 0), "it pads with zeros, or in a circle")
    needs(0 < x.ndim <= 4, "it has four axes")
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    needs(mode != "wrap" or np.all(widths[:, 0] <= x.shape), "it wraps once")
    sides = [*widths[::-1].reshape(-1).tolist(), *[0] * 8][:8]
    node = graph.node("pad_ext" + "_circular" * (mode == "wrap"), graph.input(x), *sides)
    return graph.output(node, (widths.sum(1) + x.shape).tolist())


def _pad_reflect_1d(graph: Graph, x: Array, left: int, right: int) -> Any:
    node = graph.node("pad_reflect_1d", graph.input(x), left, right)
    return graph.output(node, (*x.shape[:-1], left + x.shape[-1] + right))


def _interpolate(
    graph: Graph,
    x: Array,
    size: Sequence[int] | int,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Any:
    size = each_axis(size, 1)
    needs(mode in _MODES, "it has no such mode")
    needs(not antialias or mode == "bilinear", "only bilinear has antialiasing")
    needs(len(size) <= 4 and (len(size) < 4 or x.ndim == 4) and all(size), "it resizes up to four axes, none to 0")
    shape = (*x.shape[: x.ndim - len(size)], *size)
    flags = _MODES[mode] | _ALIGN_CORNERS * align_corners | _ANTIALIAS * antialias
    return graph.output(graph.node("interpolate", graph.input(x), *extents(shape), flags), shape)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "full": _full,
    "zeros": lambda graph, shape, *, dtype="float32": _full(graph, shape, 0.0, dtype=dtype),
    "ones": lambda graph, shape, *, dtype="float32": _full(graph, shape, 1.0, dtype=dtype),
    "arange": _arange,
    "cast": _cast,
    "quantize": _quantize,
    "dequantize": lambda graph, q: _converted(graph, q, list(FORMATS), "float32"),
    "copy": _copy,
    "gather": _gather,
    "write_rows": _write_rows,
    "concatenate": _concatenate,
    "pad": _pad,
    "pad_reflect_1d": _pad_reflect_1d,
    "interpolate": _interpolate,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {"cast": [NO_SUCH_INTEGER]}
