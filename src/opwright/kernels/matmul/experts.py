"""Mixture-of-experts weights, for a grouped GEMM: each item of the batch reads the matrix of its own expert.

The expert's id is looked up in the address calculation, so every matmul kernel reads these as it reads any weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments
from opwright.kernels.core.sources import At, Quantized, Source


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
        return ir.assume(self.expert_ids[at[0]], 0, ir.value_of(self.experts.shape[0]).high - 1), *at[1:]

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
