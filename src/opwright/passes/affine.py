"""Folds a constant scale and shift for each channel into the convolution or the linear layer before it.

That covers a bias after a `matmul`, batch norm with stored statistics, and either of them in pieces. A scale rounds the
weights once more, so it goes into 16-bit weights only in the fast mode. What is not folded is still an epilogue.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opwright.compiler.graph import Graph, again, mode_of
from opwright.compiler.trace import Call
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.views import same_sizes
from opwright.ops.casting import cast
from opwright.ops.functions import rsqrt
from opwright.ops.products import linear
from opwright.passes.patterns import CONVOLUTIONS, Matcher, is_float, is_reshape, same, vector_along
from opwright.passes.projections import projection_of
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import untraced

#: A scale is folded only up to this size. An infinite one would make NaN of a sum whose terms differ in sign.
_MOST_SCALE = 2.0**12


class _Layer(NamedTuple):
    call: Call
    #: [outputs, ...]
    weight: Tensor
    bias: Tensor | None
    #: The axis of the channels, in the view that is read.
    axis: int
    #: Calls it with another weight and bias.
    remade: Callable[[Tensor, Tensor | None], Tensor]


def run(graph: Graph) -> None:
    if any(call.name in CONVOLUTIONS or projection_of(graph, call) for call in graph.calls):
        graph.rewrite(_Affine(graph).rule, ("add", "subtract", "multiply", "divide", "batch_norm"))


class _Affine(Matcher):
    def rule(self, call: Call) -> Tensor | None:
        if call.name == "batch_norm":
            return self._batch_norm(call)
        a, b = self.own_operands(call)
        for x, other in [(a, b), (b, a)] if call.name in ("add", "multiply") else [(a, b)]:
            layer = self._layer(x, call)
            vector = None if layer is None else vector_along(other, layer.axis)
            if layer is None or vector is None or not self.graph.constants.holds(vector):
                continue
            if call.name in ("add", "subtract"):
                return _shifted(layer, vector if call.name == "add" else -vector).reshape(x.shape)
            if (values := _values(vector)) is not None and self._may_scale(layer, values, call.name == "divide"):
                vector = _wide(vector, layer)
                return _scaled(layer, vector if call.name == "multiply" else 1 / vector, None, None).reshape(x.shape)
        return None

    def _layer(self, x: Any, reader: Call) -> _Layer | None:
        """The layer with constant weights that gave `x`, if only this call reads it, and keeps its dtype."""
        call = self.graph.origin(x)
        if call is None or not is_float(x) or not self.is_sole(x) or x.dtype is not reader.results.dtype:
            return None
        if (found := projection_of(self.graph, call)) is not None:
            fits = is_reshape(x, call.results) and same_sizes(x.shape[-1:], call.results.shape[-1:])
            return _Layer(call, found.w, found.bias, -1, lambda w, bias: linear(found.x, w, bias)) if fits else None
        if call.name not in CONVOLUTIONS or not same(x, call.results):
            return None
        weight, bias = (call.arguments[name] for name in ("weight", "bias"))
        if not all(each is None or self.graph.constants.holds(each) for each in (weight, bias)):
            return None
        return _Layer(call, weight, bias, -1 - CONVOLUTIONS[call.name], lambda w, b: again(call, weight=w, bias=b))

    def _batch_norm(self, call: Call) -> Tensor | None:
        x, mean, var, gain, shift, eps = (
            call.arguments[name] for name in ("x", "mean", "var", "weight", "bias", "eps")
        )
        layer = self._layer(x, call)
        if layer is None or mean is None or layer.axis % x.ndim != 1:
            return None
        if not all(each is None or self.graph.constants.holds(each) for each in (mean, var, gain, shift)):
            return None
        variances, gains = _values(var), 1.0 if gain is None else _values(gain)
        if variances is None or gains is None:
            return None
        with np.errstate(all="ignore"):
            if not self._may_scale(layer, gains / np.sqrt(variances + eps)):
                return None
        scale = rsqrt(_wide(var, layer) + eps)
        return _scaled(layer, scale if gain is None else scale * gain, mean, shift).reshape(x.shape)

    def _may_scale(self, layer: _Layer, values: Any, inverse: bool = False) -> bool:
        sizes = np.abs(values)
        moderate = np.all((sizes >= 1 / _MOST_SCALE) & np.isfinite(sizes)) if inverse else np.all(sizes <= _MOST_SCALE)
        may_round = layer.call.fast or plain_dtype(layer.weight.dtype).itemsize >= 4
        same_dtype = layer.weight.dtype is layer.call.results.dtype
        return bool(moderate and may_round and same_dtype) and self.graph.constants.may_copy(layer.weight)


def _values(x: Tensor) -> Any:
    """A stored constant's elements, to judge whether it may be folded. None for one that is still to be computed."""
    with untraced():
        return None if x._region is None else x.numpy().astype(np.float64)


def _wide(x: Tensor, layer: _Layer) -> Tensor:
    dtype = arithmetic_type(plain_dtype(layer.call.results.dtype))
    return x if x.dtype is dtype else cast(x, dtype)


def _shifted(layer: _Layer, shift: Tensor) -> Tensor:
    bias = shift if layer.bias is None else _wide(layer.bias, layer) + shift
    with mode_of(layer.call):
        return layer.remade(layer.weight, bias)


def _scaled(layer: _Layer, scale: Tensor, mean: Tensor | None, shift: Tensor | None) -> Tensor:
    """`(layer - mean) * scale + shift`."""
    weight = layer.weight * scale.reshape(-1, *[1] * (layer.weight.ndim - 1))
    bias = None if layer.bias is None else _wide(layer.bias, layer)
    if mean is not None:
        bias = -_wide(mean, layer) if bias is None else bias - mean
    if bias is not None:
        bias = bias * scale if shift is None else bias * scale + shift
    with mode_of(layer.call):
        return layer.remade(weight if weight.dtype is layer.weight.dtype else cast(weight, layer.weight.dtype), bias)
