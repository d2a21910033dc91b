"""Functions of each element, arithmetic and the gated units."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opwright.check.peers.common import NAN_LOST, needs
from opwright.check.peers.ggml_library import FLOATS, HALF_TOO, SINGLE, Graph, dtype_of, extents
from opwright.check.subject import Difference
from opwright.ops.definition import Array

_ALIKE = (
    "abs", "ceil", "cos", "exp", "expm1", "floor", "hardsigmoid", "hardswish", "log", "relu", "sigmoid", "silu", "sin",
    "softplus", "sqrt", "tanh", "trunc",
)  # fmt: skip
_RENAMED = {"negative": "neg", "sign": "sgn", "square": "sqr"}
_GELUS = {"none": "_erf", "tanh": "", "quick": "_quick"}


def _applied(name: str, graph: Graph, x: Array, *options: Any) -> Any:
    return graph.output(graph.node(name, graph.input(x, HALF_TOO), *options), x.shape, dtype_of(x))


def _unary(name: str, graph: Graph, x: Array) -> Any:
    return _applied(name, graph, x)


def _elu(graph: Graph, x: Array, alpha: float = 1.0) -> Any:
    needs(alpha == 1, "its alpha is 1")
    return _applied("elu", graph, x)


def _heaviside(graph: Graph, x: Array, at_zero: Any) -> Any:
    needs(np.isscalar(at_zero) and at_zero == 0, "it is 0 at zero")
    return _applied("step", graph, x)


def _round(graph: Graph, x: Array, *, ties: str = "even") -> Any:
    needs(ties == "away", "its ties go away from zero")
    return _applied("round", graph, x)


def _clip(graph: Graph, x: Array, min: Any = None, max: Any = None) -> Any:
    limits = (-np.inf if min is None else min, np.inf if max is None else max)
    needs(all(map(np.isscalar, limits)), "its limits are numbers")
    return _applied("clamp", graph, x, *map(float, limits))


def _xielu(graph: Graph, x: Array, alpha_n: float, alpha_p: float, beta: float = 0.5, eps: float = -1e-6) -> Any:
    needs(np.isscalar(alpha_n) and np.isscalar(alpha_p), "its alphas are numbers")
    return _applied("xielu", graph, x, *map(float, (alpha_n, alpha_p, beta, eps)))


def _binary(name: str, graph: Graph, a: Any, b: Any) -> Any:
    if np.isscalar(a) and name in ("add", "mul"):
        a, b = b, a
    left = graph.input(a, FLOATS)
    dtype = dtype_of(a)
    shape = np.broadcast_shapes(a.shape, np.shape(b))
    needs(len(shape) <= 4 or a.shape == np.shape(b) or np.size(b) == 1, "it broadcasts over four axes")
    if np.isscalar(b) and name == "mul" and dtype == "float32":
        return graph.output(graph.node("scale", left, float(b)), shape)  # type: ignore[arg-type]
    right = graph.numbers(b) if np.isscalar(b) else graph.input(b, [dtype])
    if a.size != prod(shape):
        left = graph.node("repeat_4d", left, *extents(shape))
    if name == "add" and np.size(b) == 1:  # ADD1 has no node of its own in later versions
        return graph.output(
            graph.node("add1" if graph.library.has("add1") else "add", left, right, row="ADD1"), shape, dtype
        )
    return graph.output(graph.node(name, left, right), shape, dtype)


def _fma(graph: Graph, a: Array, b: Any, c: Any) -> Any:
    needs(np.isscalar(b) and np.isscalar(c), "its scale and bias are numbers")
    return graph.output(graph.node("scale_bias", graph.input(a), float(b), float(c)), a.shape)


def _gated(name: str, graph: Graph, x: Array, up: Array | None = None, *, swapped: bool = False) -> Any:
    if up is None:
        node = graph.node(name + "_swapped" * swapped, graph.input(x, HALF_TOO))
        return graph.output(node, (*x.shape[:-1], x.shape[-1] // 2), dtype_of(x))
    return _split(f"{name}_split", graph, x, up, swapped, HALF_TOO)


def _split(name: str, graph: Graph, x: Array, up: Any, swapped: bool, dtypes: Sequence[str], *options: float) -> Any:
    if up is None:
        needs(x.flags.c_contiguous, "the adapter passes no view")
        x, up = (half.copy() for half in np.split(x, 2, -1))
    needs(np.shape(up) == x.shape, "it does not broadcast")
    sides = graph.input(x, dtypes), graph.input(up, [dtype_of(x)])
    node = graph.node(name, *(sides[::-1] if swapped else sides), *map(float, options))
    return graph.output(node, x.shape, dtype_of(x))


def _geglu(graph: Graph, x: Array, up: Array | None = None, *, swapped: bool = False, approximate: str = "none") -> Any:
    return _gated("geglu" + _GELUS[approximate], graph, x, up, swapped=swapped)


def _swiglu(graph: Graph, x: Array, up: Any = None, *, swapped: bool = False, limit: float | None = None) -> Any:
    if limit is None:
        return _gated("swiglu", graph, x, up, swapped=swapped)
    return _split("swiglu_clamp", graph, x, up, swapped, HALF_TOO, limit)


def _swiglu_oai(
    graph: Graph, x: Array, up: Any = None, *, swapped: bool = False, alpha: float = 1.702, limit: float = 7.0
) -> Any:
    return _split("swiglu_oai", graph, x, up, swapped, SINGLE, alpha, limit)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_unary, _RENAMED.get(name, name)) for name in (*_ALIKE, *_RENAMED)},
    **{name: partial(_binary, name[:3]) for name in ("add", "subtract", "multiply", "divide")},
    "fma": _fma,
    "elu": _elu,
    "heaviside": _heaviside,
    "round": _round,
    "clip": _clip,
    "xielu": _xielu,
    "gelu": lambda graph, x, approximate="none": _applied("gelu" + _GELUS[approximate], graph, x),
    "leaky_relu": lambda graph, x, negative_slope=0.01: _applied("leaky_relu", graph, x, float(negative_slope), False),
    "reglu": partial(_gated, "reglu"),
    "geglu": _geglu,
    "swiglu": _swiglu,
    "swiglu_oai": _swiglu_oai,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {
    "clip": [
        Difference(
            "if min is above max it gives min, and opwright max",
            lambda x, min=None, max=None: min is not None and max is not None and min > max,
        ),
        NAN_LOST,
    ],
    **{name: [NAN_LOST] for name in ("heaviside", "sign", "relu", "hardsigmoid", "leaky_relu")},
}
