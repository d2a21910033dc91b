"""Weights of which each item of a batch picks its own. Every product template reads them as it reads any others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments
from opwright.kernels.core.sources import At, Quantized, Source


def routed(weights: Source, picks: Source) -> Source:
    """`weights[picks]`, of [choices, columns, depth] and [batch]."""
    shape = (*picks.shape, *weights.shape[1:])
    if isinstance(weights, Quantized):
        return _RoutedBlocks(weights.dtype, shape, weights.buffer, weights.packing, whole=weights, picks=picks)
    return _Routed(weights.dtype, shape, whole=weights, picks=picks)


@dataclass(eq=False)
class _Routed(Source):
    whole: Source = field(kw_only=True)
    picks: Source = field(kw_only=True)

    def _children(self) -> Sequence[Source]:
        return self.whole, self.picks

    def _picked(self, at: Sequence[Int]) -> tuple[Int, ...]:
        return ir.assume(self.picks[at[0]], 0, ir.value_of(self.whole.shape[0]).high - 1), *at[1:]

    def prefetch(self, at: Sequence[Int]) -> None:
        self.whole.prefetch(self._picked(at))

    def _element(self, at: At) -> Value:
        return self.whole[self._picked(at)]

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        return {"whole": bind(self.whole, arguments), "picks": bind(self.picks, arguments)}


@dataclass(eq=False)
class _RoutedBlocks(_Routed, Quantized):
    def number(self, at: Sequence[Int]) -> Value:
        return super().number(self._picked(at))

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        # This comes first, so that the kernel's traffic counts the picked weights alone.
        return Quantized._bound_fields(self, arguments) | super()._bound_fields(arguments)
