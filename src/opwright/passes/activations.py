"""Recognises GELU and SiLU that arrive in pieces.

Each is a polynomial in `x` and in one *gate*, such as erf, whose argument is a polynomial in `x` too. Comparing
coefficients finds them in any order and grouping of their sums and products.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from math import inf, nan, pi, sqrt
from typing import Any, NamedTuple

from opwright.compiler.graph import Graph, record
from opwright.compiler.trace import Call
from opwright.ops.activations import gelu, silu
from opwright.ops.casting import cast
from opwright.ops.logic import where
from opwright.passes.patterns import Matcher, is_close, is_float, operands_of
from opwright.tensors.dtypes import DTypeLike
from opwright.tensors.tensor import Tensor

#: Coefficients, by the powers of `x` and of the gate.
Polynomial = dict[tuple[int, int], float]


class _Form(NamedTuple):
    gate: str
    argument: Polynomial
    #: For a gate of `exp`, this is what `x` is divided by.
    whole: Polynomial
    #: GELU's `approximate`, or None for SiLU.
    approximate: str | None


_HALVES: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_FORMS = (
    _Form("erf", {(1, 0): sqrt(0.5)}, _HALVES, "none"),
    _Form("tanh", {(1, 0): sqrt(2 / pi), (3, 0): 0.044715 * sqrt(2 / pi)}, _HALVES, "tanh"),
    _Form("sigmoid", {(1, 0): 1.702}, {(1, 1): 1}, "quick"),
    _Form("sigmoid", {(1, 0): 1}, {(1, 1): 1}, None),
    _Form("exp", {(1, 0): -1}, {(0, 0): 1, (0, 1): 1}, None),
)
_GATES = {form.gate for form in _FORMS}
_ARITHMETIC = ("add", "multiply", "divide", "negative", "square", "pow")
#: The most arithmetic calls from a gate to the result, and from `x` to the gate.
_MOST_AFTER = 3
_MOST_BEFORE = 5


def run(graph: Graph) -> None:
    graph.rewrite(_Activations(graph).rule, (*_GATES, "add", "multiply", "divide", "cast"))


class _Activations(Matcher):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        #: For each value that closely follows a gate: that gate, and how many calls lie between.
        self._near: dict[object, tuple[Call, int]] = {}

    def rule(self, call: Call) -> Tensor | None:
        result = call.results
        if call.name in _GATES:
            self._near[result._base] = (call, 0)
            return None
        gates = [self._near[x._base] for x in operands_of(call) if type(x) is Tensor and x._base in self._near]
        if not gates or not is_float(result):
            return None
        gate, distance = min(gates, key=lambda pair: pair[1])
        if call.name != "cast" and (found := self._activation(call, gate)) is not None:
            return found
        if distance + (call.name != "cast") < _MOST_AFTER:
            self._near[result._base] = (gate, distance + (call.name != "cast"))
        return None

    def _activation(self, call: Call, gate: Call) -> Tensor | None:
        result = call.results
        parts = list(self._parts(result, _MOST_AFTER))
        gated = next((part for part in parts if self.graph.origin(self.uncast(part)) is gate), None)
        if gated is None or not (argument := self.made_by(gated, gate.name)):
            return None
        for x, form in product(parts[1:], (form for form in _FORMS if form.gate == gate.name)):
            whole = result
            if form.gate == "exp":
                numerator, whole = self.made_by(result, "divide") or (None, None)
                if not self.equal(numerator, x):
                    continue
            if _agree(self._polynomial(whole, x, gated, _MOST_AFTER), form.whole, result) and _agree(
                self._polynomial(argument[0], x, None, _MOST_BEFORE), form.argument, x
            ):
                name = "gelu" if form.approximate else "silu"
                found: Tensor = record(name, _activated, x, form.approximate, result.dtype)
                return found
        return None

    def _parts(self, x: Any, depth: int) -> Iterator[Tensor]:
        """`x`, and the values that a few arithmetic calls make it from."""
        if is_float(x):
            yield x
            for operand in self.made_by(x, *_ARITHMETIC) if depth else ():
                yield from self._parts(operand, depth - 1)

    def _polynomial(self, value: Any, x: Tensor, gated: Tensor | None, depth: int) -> Polynomial | None:
        if self.equal(value, x) or self.equal(value, gated):
            return {(1, 0) if self.equal(value, x) else (0, 1): 1}
        if (number := self.number(value)) is not None:
            return {(0, 0): number}
        call = self.graph.origin(self.uncast(value))
        operands = self.made_by(value, *_ARITHMETIC) if depth else []
        if call is None or not operands:
            return None
        terms = []
        for operand in operands:
            if (term := self._polynomial(operand, x, gated, depth - 1)) is None:
                return None
            terms.append(term)
        return _combined(call.name, terms[0], terms[-1])


def _combined(name: str, a: Polynomial, b: Polynomial) -> Polynomial | None:
    """The result of an arithmetic operator. One with a single operand is given it twice."""
    number = b[0, 0] if list(b) == [(0, 0)] else None
    if name == "add":
        return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
    if name == "negative":
        return _times(a, {(0, 0): -1})
    if name == "divide":
        return _times(a, {(0, 0): 1 / number}) if number else None
    if name == "pow":
        return _times(a, a) if number == 2 else _times(a, _times(a, a)) if number == 3 else None
    return _times(a, b)


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for ((i, j), first), ((k, m), second) in product(a.items(), b.items()):
        result[i + k, j + m] += first * second
    return dict(result)


def _agree(found: Polynomial | None, wanted: Polynomial, like: Tensor) -> bool:
    """A coefficient that any dtype holds exactly must be equal, and another must be as near as `like` can hold."""
    if found is None or found.keys() != wanted.keys():
        return False
    return all(found[at] == c if abs(c) in (0.5, 1) else is_close(found[at], c, like) for at, c in wanted.items())


def _activated(x: Tensor, approximate: str | None, dtype: DTypeLike) -> Tensor:
    """The operators give their limit at -inf, where the pieces multiply infinity by zero."""
    x = x if x.dtype is dtype or dtype in ("float16", "bfloat16") else cast(x, dtype)
    result = where(x == -inf, nan, gelu(x, approximate) if approximate else silu(x))
    return result if result.dtype is dtype else cast(result, dtype)
