"""The operands of a mixture of experts' matmul: routed weights, and the weighted sum of a token's experts.

A *pair* is a token with one of its experts, and gives one row of the result. The pairs of a token are consecutive, and
if they share a row of `x`, their number is the *fan-out*.

An expert's id is looked up in the address calculation, so every matmul kernel reads routed weights as it reads any.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import exp
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments
from opwright.kernels.core.sources import At, Elementwise, Indexed, Quantized, Source
from opwright.sizes import typical


def expert_of(index: Value, experts: Int) -> Value:
    """An id that is out of range is clamped."""
    clamped = ir.clamp(index if index.dtype is ir.i32 else ir.cast(index, ir.i64), 0, experts - 1)
    return ir.assume(ir.cast(clamped, ir.i32), 0, ir.value_of(experts).high - 1)


def routed(weights: Source, expert_ids: Source) -> Source:
    """`weights[expert_ids]`, where they are [experts, N, K] and [batch]."""
    shape = (*expert_ids.shape, *weights.shape[1:])
    if isinstance(weights, Quantized):
        return _RoutedQuantized(
            weights.dtype, shape, weights.buffer, weights.packing, experts=weights, expert_ids=expert_ids
        )
    return _Routed(weights.dtype, shape, experts=weights, expert_ids=expert_ids)


@dataclass(eq=False)
class _Routed(Source):
    experts: Source = field(kw_only=True)
    expert_ids: Source = field(kw_only=True)

    def _children(self) -> Sequence[Source]:
        return self.experts, self.expert_ids

    def _in_expert(self, at: Sequence[Int]) -> tuple[Int, ...]:
        return expert_of(self.expert_ids[at[0]], self.experts.shape[0]), *at[1:]

    def prefetch(self, at: Sequence[Int]) -> None:
        self.experts.prefetch(self._in_expert(at))

    def _element(self, at: At) -> Value:
        return self.experts[self._in_expert(at)]

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        return {"experts": bind(self.experts, arguments), "expert_ids": bind(self.expert_ids, arguments)}


@dataclass(eq=False)
class _RoutedQuantized(_Routed, Quantized):
    def number(self, at: Sequence[Int]) -> Value:
        return super().number(self._in_expert(at))

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        # This comes first, so that the kernel's traffic counts only the experts that it reads.
        return Quantized._bound_fields(self, arguments) | super()._bound_fields(arguments)


def side_by_side(weights: Quantized, expert_ids: Source, tokens: int) -> Quantized:
    """[tokens, N, count * K]: the matrices of each token's `count` experts, joined along K. Only `unit` reads it.

    One GEMV with these, and with the pairs' rows of `x` joined likewise, gives the sum over a token's experts.
    """
    shape = (tokens, weights.shape[1], int(expert_ids.shape[0] // tokens) * weights.shape[2])
    fields = (weights.dtype, shape, weights.buffer, weights.packing)
    return _SideBySide(*fields, experts=weights, expert_ids=expert_ids)


@dataclass(eq=False)
class _SideBySide(_RoutedQuantized):
    @property
    def nbytes(self) -> int:
        return self.packing.nbytes(self.expert_ids.shape[0] * self.shape[1])

    def unit(self, at: Sequence[Int], unit: Value) -> list[Value]:
        token, row = at
        units = self.packing.units
        pair = token * (self.shape[-1] // self.packing.columns) + unit // units
        return super().unit((pair, row), unit % units)


def weighted(x: Source, factors: Source) -> Source:
    """[pairs, K] in float32: each row of `x` times its pair's factor."""
    return Elementwise(ir.f32, x.shape, Formula(_product), (x, sources.view(factors, x.shape, (1, 0))))


def _product(a: Value, b: Value) -> Value:
    return ir.cast(a, ir.f32) * ir.cast(b, ir.f32)


def combined(products: Source, factors: Source, tokens: int) -> Source:
    """[tokens, 1, N]: the sum of each token's `products`, which are [pairs, 1, N], each times its factor."""
    count = int(products.shape[0] // tokens)

    def total(at: At, products: Source, factors: Source) -> Value:
        def term(number: Int) -> Value:
            pair = at[0] * count + number
            return products[pair, 0, at[2]] * ir.cast(factors[pair], products.dtype)

        return ir.sum_over(count, term)

    return Indexed(products.dtype, (tokens, *products.shape[1:]), Formula(total), (products, factors))


class Routing(NamedTuple):
    """The expert of each pair."""

    expert_ids: Source
    experts: int
    fan_out: int

    @staticmethod
    def of(x: Source, weights: Source, expert_ids: Source) -> "Routing":
        return Routing(expert_ids, weights.shape[0], int(expert_ids.shape[0] // x.shape[0]))

    @property
    def average(self) -> float:
        """The pairs of the average expert."""
        return typical(self.pairs) / typical(self.experts)

    @property
    def pairs(self) -> int:
        pairs: int = self.expert_ids.shape[0]
        return pairs

    def expected_tiles(self, rows: int) -> float:
        """About how many tiles of so many rows are not empty. An expert's last is half full on average."""
        pairs = typical(self.pairs)
        experts = typical(self.experts)
        visited = experts * (1 - exp(-pairs / experts))
        return max(visited, pairs / rows + visited / 2)

    def for_pairs(self, values: Source, shape: Sequence[int]) -> Source:
        """A value for each row of `x`, broadcast to a result of [pairs, ...]."""
        return Indexed(values.dtype, tuple(shape), Formula(_of_token), (values, self.fan_out))


def _of_token(at: At, values: Source, fan_out: Int) -> Value:
    return values[at[0] // fan_out]
