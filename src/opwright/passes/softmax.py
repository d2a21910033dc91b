"""Recognises softmax and log-softmax that arrive in pieces, and drops the guard that turns a masked row into zeros.

`exp(x - max) / sum` gives NaN for a row of -inf, and `ow.softmax` gives zeros. So the pieces become `unguarded`, and
only a guard around them, such as that of PyTorch's `_safe_softmax`, makes them `ow.softmax`.
"""

from math import inf, nan
from typing import Any

from opwright import ir
from opwright.compiler import primitives
from opwright.compiler.graph import Graph, record
from opwright.compiler.trace import Call
from opwright.ir.math import quick
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.sources import Source
from opwright.kernels.reduce.row import Row, Term
from opwright.ops.helpers.rules import axis_back, axis_last, axis_of
from opwright.ops.softmax import log_probabilities, softmax
from opwright.passes.patterns import Matcher, Reduced, is_float, same
from opwright.tensors.dtypes import DTypeLike
from opwright.tensors.tensor import Tensor


def run(graph: Graph) -> None:
    if any(call.name in ("max", "any", "all") for call in graph.calls):
        graph.rewrite(_Softmax(graph).rule, ("divide", "multiply", "where", "subtract"))


def _weights(row: Row, x: Source) -> Term:
    logit = row.keep(lambda at: ir.cast(x[at], arithmetic_type(x.dtype)))
    row_max = row.max(logit)
    weight = row.keep(lambda at: quick.exp_nonpositive(logit(at) - row_max))
    reciprocal = 1.0 / row.sum(weight)
    return lambda at: weight(at) * reciprocal


def _logarithms(row: Row, x: Source) -> Term:
    return log_probabilities(row, x, masked=nan)


def unguarded(x: Tensor, axis: int, dtype: DTypeLike, log: bool = False) -> Tensor:
    """Softmax, with NaN for a row of -inf."""
    axis = axis_of(axis, x.ndim)
    formula = _logarithms if log else _weights
    return axis_back(primitives.rows(formula, axis_last(x, axis), dtype=dtype, reductions=2, keep=True), axis)


class _Softmax(Matcher):
    def rule(self, call: Call) -> Tensor | None:
        if not is_float(call.results):
            return None
        operands = self.own_operands(call)
        if call.name == "where":
            return self._guarded(call.results, *operands)
        if call.name == "divide":
            return self._quotient(call.results, *operands)
        if call.name == "subtract":
            return self._difference(call.results, *operands)
        for weights, other in (operands, operands[::-1]):
            inverse = self.made_by(other, "reciprocal", "divide")
            if len(inverse) == 1 or (inverse and self.number(inverse[0]) == 1):
                return self._quotient(call.results, weights, inverse[-1])
        return None

    def _quotient(self, like: Tensor, weights: Any, divisor: Any) -> Tensor | None:
        total = self.reduced(divisor, "sum")
        return self._normalised(like, total, log=False) if total and self.equal(total.x, weights) else None

    def _difference(self, like: Tensor, shifted: Any, logarithm: Any) -> Tensor | None:
        found = self.made_by(logarithm, "log")
        total = self.reduced(found[0], "sum") if found else None
        exponent = self.made_by(total.x, "exp") if total else []
        return (
            self._normalised(like, total, log=True) if total and exponent and self.equal(exponent[0], shifted) else None
        )

    def _normalised(self, like: Tensor, total: Reduced, log: bool) -> Tensor | None:
        """The result, if `total` is `sum(exp(x - max(x)))`."""
        exponent = self.made_by(total.x, "exp")
        shifted = self.made_by(exponent[0], "subtract") if exponent else []
        top = self.reduced(shifted[1], "max") if shifted else None
        if not (top and top.axes == total.axes and len(top.axes) == 1 and self.equal(top.x, shifted[0])):
            return None
        if not is_float(top.x) or (top.x.dtype is ir.f64) != (like.dtype is ir.f64):
            return None
        result: Tensor = record("log_softmax" if log else "softmax", unguarded, top.x, top.axes[0], like.dtype, log)
        return result

    def _guarded(self, like: Tensor, condition: Tensor, a: Any, b: Any) -> Tensor | None:
        """`where(all(x == -inf), 0, softmax(x))`, with its negations in any places."""
        condition, negated = self._unnegated(condition)
        rows = self.reduced(condition, "all") or self.reduced(condition, "any")
        if rows is None:
            return None
        is_any = rows.call.name == "any"
        filler, weights = (b, a) if negated != is_any else (a, b)
        call = self.graph.origin(weights)
        if call is None or call.name != "softmax" or not same(weights, call.results) or self.number(filler) != 0:
            return None
        arguments = call.arguments
        x = arguments["x"]
        plain = arguments.get("scale", 1) == 1 and arguments.get("mask") is None and arguments.get("sinks") is None
        along = rows.axes == (axis_of(arguments["axis"], x.ndim) - x.ndim,)
        if plain and along and x.dtype is weights.dtype is like.dtype and self._tests_for_masked(rows, x, is_any):
            return softmax(x, arguments["axis"])
        return None

    def _tests_for_masked(self, rows: Reduced, x: Tensor, negated: bool) -> bool:
        """Whether what is reduced is `x == -inf`, or if `negated` its opposite."""
        test, flipped = self._unnegated(rows.x)
        pairs = self.either_order(test, "equal" if flipped == negated else "not_equal")
        return any(self.equal(value, x) and self.number(limit) == -inf for value, limit in pairs)

    def _unnegated(self, x: Tensor) -> tuple[Tensor, bool]:
        found = self.made_by(x, "logical_not", "invert")
        return (found[0], True) if found and found[0].dtype is ir.boolean else (x, False)
