"""Products and convolutions of dequantised bytes become integer ones, whose sums are scaled afterwards.

That is how a quantised network arrives in QDQ form. The sums are then exact. If only the weights are dequantised, that
is done once, while there is room for the copy.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from opwright import ir
from opwright.compiler.graph import Graph, again
from opwright.compiler.trace import Call
from opwright.kernels.matmul.gemm_int8 import BYTES, MOST_TERMS
from opwright.ops.affine import dequantize_linear, spread
from opwright.ops.casting import cast
from opwright.ops.creation import full
from opwright.ops.integer_products import conv_integer, matmul_integer
from opwright.passes.patterns import CONVOLUTIONS, Matcher, operands_of, seen_through, unbroadcast
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import untraced


class _Affine(NamedTuple):
    """The scale and the zero point have the rank of the codes, and an extent of 1 wherever they do not vary."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None

    def varies_only_along(self, *axes: int) -> bool:
        shapes = [x.shape for x in self[1:] if x is not None]
        return all(shape[at] == 1 for shape in shapes for at in range(-len(shape), 0) if at not in axes)

    def each(self, view: Callable[[Tensor], Tensor]) -> "_Affine":
        return _Affine(view(self.codes), view(self.scale), None if self.zero is None else view(self.zero))


def run(graph: Graph) -> None:
    graph.rewrite(_Quantized(graph).rule, ("matmul", "linear", *CONVOLUTIONS))


class _Quantized(Matcher):
    def rule(self, call: Call) -> Tensor | None:
        x, w, *_ = operands_of(call)
        left, right = self._affine(x), self._affine(w)
        found = None
        if left and right:
            found = _convolution(call, left, right) if call.name in CONVOLUTIONS else _product(call, left, right)
        if found is not None:
            return found if found.dtype is call.results.dtype else cast(found, call.results.dtype)
        folded = self._folded(w)
        return None if folded is None else again(call, **{list(call.arguments)[1]: folded})

    def _maker(self, x: Tensor) -> Call | None:
        call = self.graph.origin(x)
        return call if call and call.name == "dequantize_linear" and x.size else None

    def _affine(self, x: Tensor) -> _Affine | None:
        call = self._maker(x := self.uncast(x))
        if call is None or x.ndim < 2 or call.arguments["q"].dtype not in BYTES or call.arguments["block_size"]:
            return None
        codes, scale, zero, axis, *_ = call.arguments.values()
        scale, zero = _parameter(scale, codes, axis, ir.f32), _parameter(zero, codes, axis, codes.dtype)
        seen = [seen_through(x, call.results, each) for each in (codes, scale, zero) if each is not None]
        if any(each is None for each in seen):
            return None
        return _Affine(seen[0], _single(unbroadcast(seen[1])), None if zero is None else unbroadcast(seen[2]))

    def _folded(self, w: Tensor) -> Any:
        call = self._maker(w)
        constants = self.graph.constants
        if call is None or constants.holds(w) or not all(x._region and constants.holds(x) for x in call.inputs):
            return None
        if not constants.may_copy(*[call.arguments["q"]] * (w.nbytes // w.size)):
            return None
        with untraced():
            return seen_through(w, call.results, dequantize_linear(**call.arguments))


def _single(x: Tensor) -> Tensor:
    return x if x.dtype is ir.f32 else cast(x, ir.f32)


def _parameter(given: Any, codes: Tensor, axis: int, dtype: Any) -> Any:
    """A scale or a zero point as a tensor that broadcasts against the codes."""
    if isinstance(given, Tensor):
        return spread("", given, codes, axis, 0)
    return None if given is None else full((), given, dtype=dtype, device=codes.device)


def _product(call: Call, x: _Affine, w: _Affine) -> Tensor | None:
    w = w.each(lambda each: each.T) if call.name == "linear" else w
    if x.codes.shape[-1] > MOST_TERMS or not x.varies_only_along(-2) or not w.varies_only_along(-1):
        return None
    y = cast(matmul_integer(x.codes, w.codes, x.zero, w.zero), ir.f32) * (x.scale * w.scale)
    bias = call.arguments.get("bias")
    return y if bias is None else y + bias


def _convolution(call: Call, x: _Affine, w: _Affine) -> Tensor | None:
    rank = CONVOLUTIONS[call.name]
    fits = x.codes.ndim == rank + 2 and prod(w.codes.shape[1:]) <= MOST_TERMS
    if not fits or not x.varies_only_along() or not w.varies_only_along(-rank - 2):
        return None
    arguments = call.arguments
    options = (arguments[name] for name in ("stride", "padding", "dilation", "groups"))
    sums = conv_integer(x.codes, w.codes, x.zero, None if w.zero is None else w.zero.reshape(-1), *options)
    by_channel = (-1, *[1] * rank)
    y = cast(sums, ir.f32) * (x.scale.reshape(()) * w.scale.reshape(by_channel))
    return y if arguments["bias"] is None else y + arguments["bias"].reshape(by_channel)
