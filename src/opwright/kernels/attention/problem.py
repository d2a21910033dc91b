"""What the FlashAttention kernels share: the problem, masking, normalisation, and split-KV (Flash-Decoding).

For each row, which is one query of one head, a kernel carries an online softmax: the running max of the logits, the
denominator, which is the sum of P = exp(logit - max), and the output accumulator, which is the sum of P V. When the max
rises, the other two are multiplied by the rescale factor exp(old max - new max).

With too few rows to fill the device, the keys are split among workgroups. Each split leaves its accumulator and its
statistics (max and denominator) in scratch memory, and a second launch combines them in a fixed order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import inf, prod
from typing import Any

from opwright import ir
from opwright.ir import Int, Value, math
from opwright.kernels import tuning
from opwright.kernels.attention.paging import Paged, prefetch_table
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import INDEX_LIMIT, Arguments, Planner, ceil_div
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.sizes import typical

#: The scales that `scaled` takes. They are positive, and stay finite and above zero when they are folded into others.
PLAIN_SCALES = (2.0**-20, 2.0**10)


def scaled(at: At, qk: Value, scale: Value) -> Value:
    """The usual score. A kernel that sees this one may fold its scale into the exponential's."""
    return qk * scale


@dataclass
class Attention:
    """`q`, `k`, `v` and `out` are [batch..., heads, tokens, dim]."""

    q: Source
    k: Source
    v: Source
    out: Stored
    causal: bool
    #: The number of keys, read at run time: a scalar, or [batch...]. `k` then gives only the capacity.
    length: Source | None
    #: `score(at, qk, *operands)` turns the dot product at [batch..., head, query, key] into a logit.
    score: Formula
    operands: tuple[Any, ...]
    #: Query heads for each KV head.
    gqa_group: int
    #: Attention sinks, as [heads]: one more logit for each head, which adds to the denominator alone.
    sinks: Source | None = None
    #: With a sliding window, the most keys that a query sees.
    window: Int | None = None
    #: With split-KV: the accumulators as [batch..., heads, tokens, split, dim], and the statistics as [..., split, 2].
    partial: tuple[Stored, Stored] | None = None

    def bind(self, planner: Planner, wide: bool = False) -> tuple[Arguments, "Attention"]:
        """The head dimensions are compiled in. With `wide`, offsets have 64 bits, which lets LLVM step pointers."""
        inputs = (self.q, self.k, self.v, self.out, self.length, self.sinks, *(self.partial or ()))
        largest_offset = INDEX_LIMIT if wide else sources.largest_offset(*inputs, *self.operands)
        arguments = Arguments(planner.capabilities, largest_offset=largest_offset, divisibility=8)
        q, k, v, out, length, sinks, *scratch = bind_operands(inputs, arguments)
        for bound, plain in zip((q, k, v), inputs):
            for each in (bound, bound.pool) if isinstance(bound, Paged) else (bound,):
                each.shape = (*each.shape[:-1], int(plain.shape[-1]))  # type: ignore[union-attr]
        operands = bind_operands(self.operands, arguments)
        window = None if self.window is None else arguments.number(self.window, ir.i32)  # type: ignore[arg-type]
        partial = (scratch[0], scratch[1]) if scratch else None
        tensors = {"q": q, "k": k, "v": v, "out": out, "length": length, "sinks": sinks}
        return arguments, replace(self, **tensors, operands=operands, window=window, partial=partial)

    def prefetch_sequence(self, batch: Sequence[Int]) -> None:
        """On a GPU, hint at the length and the block table, which all loads of K and V wait for."""
        if self.length is not None:
            self.length.prefetch(batch[: self.length.ndim])
        prefetch_table(self.k, batch)

    def _keys(self, at: At) -> Int:
        return self.k.shape[-2] if self.length is None else sources.count_at(self.length, at)

    def first_key(self, at: At) -> Value:
        """The first key that the query at [batch..., head, query] sees, which is 0 without a window."""
        if self.window is None:
            return ir.value_of(0)
        return ir.clamp(self._keys(at) - self.q.shape[-2] + at[-1] + 1 - self.window, 0, self.k.shape[-2])

    def visible_keys(self, at: At) -> Value:
        """How many keys, from the first, a query sees. The causal mask lines the last query up with the last key."""
        keys = self._keys(at)
        return ir.clamp(keys - self.q.shape[-2] + at[-1] + 1 if self.causal else keys, 0, self.k.shape[-2])

    def logit(self, at: At, qk: Value, visible: Value | None) -> Value:
        """The logit, or -inf for a key before the window or from `visible` on.

        Only if `visible` is given may the key lie past the end.
        """
        inside = at if visible is None else (*at[:-1], ir.minimum(at[-1], self.k.shape[-2] - 1))
        logit: Value = self.score.function(inside, qk, *self.operands)
        if self.window is not None:
            logit = ir.where(at[-1] >= self.first_key(at[:-1]), logit, -inf)
        return logit if visible is None else ir.where(at[-1] < visible, logit, -inf)

    def writer(
        self, at: At, split: Int, row_max: Value, denominator: Value, p_scale: float = 1.0
    ) -> Callable[[Value, Value], None]:
        """A function that normalises and stores (columns, accumulator) of a row, or leaves them for `plan_combine`.

        `p_scale` is a factor by which both the accumulator and the denominator are too large.
        """
        sink = None if self.sinks is None else self.sinks[at[-2]]
        normalised = _normaliser(row_max, denominator, sink, p_scale)

        def write(column: Value, accumulator: Value) -> None:
            if self.partial is None:
                self.out[(*at, column)] = normalised(accumulator)
                return
            accumulators, statistics = self.partial
            accumulators[(*at, split, column)] = accumulator * (1 / p_scale) if p_scale != 1 else accumulator
            with ir.when(ir.lane(column, 0) == 0):
                statistics[(*at, split, 0)] = row_max
                statistics[(*at, split, 1)] = denominator * (1 / p_scale)

        return write

    def store(self, at: At, split: Int, column: Value, accumulator: Value, row_max: Value, denominator: Value) -> None:
        self.writer(at, split, row_max, denominator)(column, accumulator)

    def split_kv(
        self, groups: int, wanted_groups: int, min_keys: int, max_splits: int = tuning.FLASH_MAX_SPLITS
    ) -> tuple[int, Sequence[Stored]]:
        """Split the keys, to make about `wanted_groups` of `groups`. Returns the splits and `plan_combine`'s input."""
        splits = max(1, min(max_splits, ceil_div(wanted_groups, typical(groups)), self.most_keys // min_keys))
        if splits == 1:
            return 1, ()
        accumulators = sources.scratch(ir.f32, (*self.out.shape[:-1], splits, self.v.shape[-1]))
        statistics = sources.scratch(ir.f32, (*self.out.shape[:-1], splits, 2))
        self.partial = (accumulators[0], statistics[0])
        return splits, (accumulators[1], statistics[1])

    @property
    def most_keys(self) -> int:
        """The most keys that one query may see, in a typical call. Only for a problem that is not yet bound."""
        keys: int = typical(self.k.shape[-2])
        return min(keys, typical(self.window)) if isinstance(self.window, int) else keys

    @property
    def terms(self) -> tuple[int, ...]:
        """As a `Launch` has them."""
        keys = self.window if type(self.window) is int and self.window == self.most_keys else self.k.shape[-2]
        return (*self.q.shape[:-1], keys, int(self.q.shape[-1]) + int(self.v.shape[-1]))

    @property
    def ragged(self) -> bool:
        """Whether there are several sequences, each with a length of its own."""
        return self.length is not None and typical(prod(self.length.shape)) > 1

    @property
    def rows(self) -> int:
        return prod(self.q.shape[:-1])


def finite(row_max: Value) -> Value:
    """The max to subtract from logits. While all are masked it is -inf, which would make P a NaN in place of 0."""
    return ir.maximum(row_max, -3.4028234663852886e38)


def split_bounds(visible: Value, split: Value, splits: Int, step: int, first: Int = 0) -> tuple[Value, Value]:
    """The range of keys of one split. Only those from `first` to `visible` are shared out, in multiples of `step`."""
    first = first // step * step
    length = (ir.maximum(visible - first, 0) + splits * step - 1) // ir.assume(splits * step, 1) * step
    start = ir.assume(first + split * length, 0, 1 << 30)
    return start, ir.minimum(start + length, visible)


def _normaliser(
    row_max: Value, denominator: Value, sink: Value | None, p_scale: float = 1.0
) -> Callable[[Value], Value]:
    """Divides by the denominator, to which a sink adds. A row whose keys are all masked gives zeros."""
    rescale = None
    if sink is not None:
        sink = ir.cast(sink, ir.f32)
        new_max = finite(ir.maximum(row_max, sink))
        rescale = math.exp_nonpositive(row_max - new_max)
        denominator = ir.mad(denominator, rescale, math.exp_nonpositive(sink - new_max) * p_scale)
    reciprocal = ir.where(denominator == 0, 0.0, 1.0 / denominator)
    return lambda accumulator: (accumulator if rescale is None else accumulator * rescale) * reciprocal


def plan_combine(planner: Planner, problem: Attention, partial: Sequence[Stored]) -> None:
    """Plan the second launch of split-KV, if the keys were split."""
    if not partial:
        return
    splits = partial[0].shape[-2]

    def combine(at: At, out: Stored, sinks: Source | None, accumulators: Source, statistics: Source) -> None:
        maxima = [statistics[(*at[:-1], split, 0)] for split in range(splits)]
        row_max = finite(reduce(ir.maximum, maxima))
        total = ir.value_of(0.0)
        denominator = ir.value_of(0.0)
        for split, split_max in enumerate(maxima):
            rescale = math.exp_nonpositive(split_max - row_max)
            total = ir.mad(accumulators[(*at[:-1], split, at[-1])], rescale, total)
            denominator = ir.mad(statistics[(*at[:-1], split, 1)], rescale, denominator)
        out[at] = _normaliser(row_max, denominator, None if sinks is None else sinks[at[-3]])(total)

    plan_each(planner, Formula(combine), problem.out.shape, (problem.out, problem.sinks, *partial))
