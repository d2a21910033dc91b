"""Recognises LayerNorm and RMSNorm that arrive in pieces.

Both are `value / sqrt(mean(value^2) + eps)` over the last axes, and in LayerNorm the value is `x - mean(x)`. A weight
and a bias that follow at once become the norm's own. After a cast they are its epilogue, which costs no more.
"""

from math import inf, prod
from typing import Any, NamedTuple

from opwright import ir
from opwright.compiler.graph import Graph, again
from opwright.compiler.trace import Call
from opwright.kernels.core.views import Shape
from opwright.ops.casting import cast
from opwright.ops.norms import layer_norm, rms_norm
from opwright.passes.patterns import Matcher, Reduced, is_close, is_float, same, vector_along
from opwright.tensors.dtypes import plain_dtype, promote
from opwright.tensors.tensor import Tensor


class _Spread(NamedTuple):
    """`mean(x^2) + eps` over some axes, or the same of `x - mean(x)` if it is `centred`."""

    x: Tensor
    axes: Shape
    centred: bool
    eps: float


def run(graph: Graph) -> None:
    if any(call.name in ("mean", "sum") for call in graph.calls):
        graph.rewrite(_Norms(graph).rule, ("multiply", "divide", "add"))


class _Norms(Matcher):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._made: set[object] = set()

    def rule(self, call: Call) -> Tensor | None:
        if not is_float(call.results) or call.results.ndim == 0:
            return None
        a, b = self.own_operands(call)
        for value, other in [(a, b)] if call.name == "divide" else [(a, b), (b, a)]:
            result = self._with_parameter(call, value, other)
            if result is None and call.name != "add":
                radicand = self._under_root(other) if call.name == "divide" else self._under_inverse_root(other)
                spread = None if radicand is None else self._spread(radicand)
                result = None if spread is None else self._normalised(value, spread, call.results)
            if result is not None:
                self._made.add(result._base)
                return result
        return None

    def _with_parameter(self, call: Call, value: Any, parameter: Any) -> Tensor | None:
        """A norm that this pass made, with one more of its weight and its bias."""
        norm = self.graph.origin(value)
        if norm is None or value._base not in self._made or not (same(value, norm.results) and self.is_sole(value)):
            return None
        name = {"multiply": "weight", "add": "bias"}.get(call.name)
        arguments = norm.arguments
        vacant = name in arguments and arguments[name] is None and arguments.get("bias") is None
        vector = vector_along(parameter, -1)
        if not (name and vacant) or vector is None or value.dtype is not call.results.dtype:
            return None
        result: Tensor = again(norm, **{name: vector})
        return result

    def _power_of(self, x: Any, name: str, exponent: float) -> Any:
        """The base, if `x` is this power of something, by the operator of this name or by `pow`."""
        found = self.made_by(x, name, "pow")
        return found[0] if found and (len(found) == 1 or self.number(found[1]) == exponent) else None

    def _under_root(self, x: Any) -> Any:
        return self._power_of(x, "sqrt", 0.5)

    def _under_inverse_root(self, x: Any) -> Any:
        if found := self.made_by(x, "divide"):
            return self._under_root(found[1]) if self.number(found[0]) == 1 else None
        radicand = self._power_of(x, "rsqrt", -0.5)
        return self._under_root(self._power_of(x, "reciprocal", -1)) if radicand is None else radicand

    def _under_square(self, x: Any) -> Any:
        if found := self.made_by(x, "multiply"):
            return found[0] if self.equal(*found) else None
        return self._power_of(x, "square", 2)

    def _mean(self, x: Any) -> Reduced | None:
        if (scaled := self.scaled(x)) and (total := self.reduced(scaled[0], "sum")):
            count = prod(total.x.shape[axis] for axis in total.axes)
            return total if type(count) is int and is_close(scaled[1], 1 / count, x) else None
        return self.reduced(x, "mean")

    def _centred(self, x: Any, axes: Shape) -> Tensor | None:
        """What `x` was before its mean over these axes was subtracted."""
        found = self.made_by(x, "subtract")
        mean = self._mean(found[1]) if found else None
        return found[0] if mean and mean.axes == axes and self.equal(mean.x, found[0]) else None

    def _spread(self, x: Any) -> _Spread | None:
        eps = 0.0
        for variance, other in self.either_order(x, "add"):
            if (number := self.number(other)) is not None and 0 <= number < inf:
                x, eps = variance, number
                break
        if (variance := self.reduced(x, "var")) and variance.call.arguments["ddof"] == 0:
            return _Spread(variance.x, variance.axes, True, eps)
        mean = self._mean(x)
        if mean is None or (value := self._under_square(mean.x)) is None:
            return None
        source = self._centred(value, mean.axes)
        return _Spread(value if source is None else source, mean.axes, source is not None, eps)

    def _normalised(self, value: Any, spread: _Spread, like: Tensor) -> Tensor | None:
        """The norm, if `value` is what it divides, or that times a factor."""
        if not is_float(spread.x) or spread.axes != tuple(range(-len(spread.axes), 0)):
            return None
        for part, factor in [(value, None), *self.either_order(value, "multiply")]:
            if self.equal(self._centred(part, spread.axes) if spread.centred else part, spread.x):
                x = self.uncast(spread.x, exact=True)
                x = _as(x, promote([plain_dtype(x.dtype), plain_dtype(like.dtype)]))
                rows = x.reshape(*x.shape[: spread.axes[0]], -1)
                result = (layer_norm if spread.centred else rms_norm)(rows, eps=spread.eps).reshape(x.shape)
                return _as(result if factor is None else result * factor, plain_dtype(like.dtype))
        return None


def _as(x: Tensor, dtype: ir.DType) -> Tensor:
    return x if x.dtype is dtype else cast(x, dtype)
