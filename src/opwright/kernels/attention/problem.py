"""What the attention templates share: the problem, and the merge of results over pieces of the keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, prod
from typing import Any

from opwright import ir
from opwright.ir import Int, Value, math
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Source, Stored

MOST_PIECES = 16


@dataclass
class Attention:
    """`q`, `k`, `v` and `out` are [batch..., heads, tokens, dim]."""

    q: Source
    k: Source
    v: Source
    out: Stored
    causal: bool
    #: The number of keys, as a scalar that is read at run time. `k` then gives only the capacity.
    length: Source | None
    #: `score(at, product, *operands)` is the logit of the query and key at [batch..., head, query, key].
    score: Formula
    operands: tuple[Any, ...]
    #: Query heads for each key head.
    share: int
    #: [heads]: one more logit for each, which takes part in the sum of weights alone.
    sinks: Source | None = None
    #: If the keys are cut: [batch..., heads, tokens, piece, dim], and each piece's largest logit and sum of weights.
    partial: tuple[Stored, Stored] | None = None

    def bind(self, planner: Planner) -> tuple[Arguments, "Attention"]:
        inputs = (self.q, self.k, self.v, self.out, self.length, self.sinks, *(self.partial or ()))
        arguments = Arguments(
            planner.capabilities, largest_offset=sources.largest_offset(*inputs, *self.operands), divisibility=8
        )
        q, k, v, out, length, sinks, *partial = bind_operands(inputs, arguments)
        for bound, plain in zip((q, k, v), inputs):
            bound.shape = (*bound.shape[:-1], plain.shape[-1])  # type: ignore[union-attr]
        operands = bind_operands(self.operands, arguments)
        cut = (partial[0], partial[1]) if partial else None
        return arguments, Attention(q, k, v, out, self.causal, length, self.score, operands, self.share, sinks, cut)

    def visible(self, query: Value) -> Value:
        """How many keys, from the first, a query sees."""
        capacity = self.k.shape[-2]
        keys = capacity if self.length is None else ir.cast(ir.clamp(self.length[()], 0, 1 << 30), ir.i32)
        return ir.clamp(keys - self.q.shape[-2] + query + 1 if self.causal else keys, 0, capacity)

    def logit(self, at: At, product: Value, visible: Value | None) -> Value:
        """The logit, or -inf if the key is hidden. If `visible` is given, the key may lie past the end."""
        inside = at if visible is None else (*at[:-1], ir.minimum(at[-1], self.k.shape[-2] - 1))
        logit: Value = self.score.function(inside, product, *self.operands)
        return logit if visible is None else ir.where(at[-1] < visible, logit, -inf)

    def put(
        self, at: At, piece: Int, column: Value, total: Value, largest: Value, weight: Value, unit: float = 1.0
    ) -> None:
        """Store a row's sum of weighted values at these columns, given its largest logit and its sum of weights.

        `unit` is the weight of the largest logit.
        """
        if self.partial is None:
            sink = None if self.sinks is None else self.sinks[at[-2]]
            self.out[(*at, column)] = _normalised(total, largest, weight, sink, unit)
            return
        self.partial[0][(*at, piece, column)] = total
        with ir.when(ir.lane(column, 0) == 0):
            self.partial[1][(*at, piece, 0)] = largest
            self.partial[1][(*at, piece, 1)] = weight

    def cut(self, items: int, wanted: int, shortest: int, most: int = MOST_PIECES) -> tuple[int, Sequence[Stored]]:
        """Cut the keys so that there are about `wanted` groups. Returns the pieces and what `plan_merge` reads."""
        pieces = max(1, min(most, ceil_div(wanted, items), self.k.shape[-2] // shortest))
        if pieces == 1:
            return 1, ()
        totals, notes = (sources.scratch(ir.f32, (*self.out.shape[:-1], pieces, n)) for n in (self.v.shape[-1], 2))
        self.partial = (totals[0], notes[0])
        return pieces, (totals[1], notes[1])

    @property
    def rows(self) -> int:
        return prod(self.q.shape[:-1])


def finite(largest: Value) -> Value:
    """What to subtract from logits. If all are -inf so far, their weights must come out as 0 and not as NaN."""
    return ir.maximum(largest, -3.4028234663852886e38)


def piece_bounds(visible: Value, piece: Value, pieces: Int, step: int) -> tuple[Value, Value]:
    length = (visible + pieces * step - 1) // ir.assume(pieces * step, 1) * step
    start = ir.assume(piece * length, 0, 1 << 30)
    return start, ir.minimum(start + length, visible)


def _normalised(total: Value, largest: Value, weight: Value, sink: Value | None, unit: float = 1.0) -> Value:
    if sink is not None:
        sink = ir.cast(sink, ir.f32)
        top = finite(ir.maximum(largest, sink))
        fade = math.exp_nonpositive(largest - top)
        total = total * fade
        weight = ir.mad(weight, fade, math.exp_nonpositive(sink - top) * unit)
    return total * ir.where(weight == 0, 0.0, 1.0 / weight)


def plan_merge(planner: Planner, problem: Attention, partial: Sequence[Stored]) -> None:
    if not partial:
        return
    pieces = partial[0].shape[-2]

    def merge(at: At, out: Stored, sinks: Source | None, totals: Source, notes: Source) -> None:
        tops = [notes[(*at[:-1], piece, 0)] for piece in range(pieces)]
        largest = finite(reduce(ir.maximum, tops))
        total = ir.value_of(0.0)
        weight = ir.value_of(0.0)
        for piece, top in enumerate(tops):
            factor = math.exp_nonpositive(top - largest)
            total = ir.mad(totals[(*at[:-1], piece, at[-1])], factor, total)
            weight = ir.mad(notes[(*at[:-1], piece, 1)], factor, weight)
        out[at] = _normalised(total, largest, weight, None if sinks is None else sinks[at[-3]])

    plan_each(planner, Formula(merge), problem.out.shape, (problem.out, problem.sinks, *partial))
