"""FlashAttention's online softmax on accumulators in registers, whose layout `mma.sync` and wgmma have in common.

A warp has 16 rows. A thread has two of them, and of each every fourth pair of columns. Its pairs alternate between the
rows, so four consecutive pairs of P are already an A fragment of the MMA with V.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import e, inf, log2

from opwright import ir
from opwright.ir import Int, Value, wgmma
from opwright.kernels.attention.problem import Attention, finite, scaled
from opwright.kernels.attention.tile_rows import Row, pairs_of, probability_parts, query_parts
from opwright.kernels.attention.tiles import Item, Precision

WARP_ROWS = 16


def _reduce_row(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a row's values over the four threads that share it."""
    total = ir.reduce_lanes(reduce(combine, values), combine)
    return ir.reduce_lane_group([total], lambda a, b: [combine(a[0], b[0])], 4)[0]


def _fmax(a: Value, b: Value) -> Value:
    """One instruction. It ignores a NaN logit, which still reaches the result through its own P."""
    return ir.native("fmax", a, b)


def _joined(pairs: Sequence[Value]) -> Value:
    return ir.pack([ir.lane(pair, at) for pair in pairs for at in range(2)])


class _Row(Row):
    """With its online softmax."""

    def __init__(self, problem: Attention, item: Item, number: Value) -> None:
        super().__init__(problem, item, number)
        self.max = ir.Variable(-inf)
        self.denominator = ir.Variable(0.0, 2)
        #: Undoes the scaling of Q.
        self.q_scale: Value | None = None


class WarpRows:
    def __init__(self, problem: Attention, precision: Precision, item: Item, first_row: Value) -> None:
        """`first_row` counts within the workgroup."""
        self._problem = problem
        self._precision = precision
        self._item = item
        self._column = ir.thread_id() % 4 * 2
        self._rows = [_Row(problem, item, first_row + ir.thread_id() % 32 // 4 + offset) for offset in (0, 8)]
        ends = (ir.minimum(item.first_row + first_row + row, item.last_row) for row in (0, WARP_ROWS - 1))
        first, last = ((*item.outer, row // problem.gqa_group) for row in ends)
        #: The keys that all 16 rows see.
        self._unmasked = (problem.first_key(last), problem.visible_keys(first))

    def queries(self, width: int, lanes: int, first: Int = 0) -> list[tuple[int, Value, Value, Value]]:
        """This thread's share of Q's columns from `first` on, in vectors of `lanes` that alternate between its rows.

        Each is (part, row, column, words). The rows are padded with zeros.
        """
        columns = [first + ir.thread_id() % 4 * lanes + start for start in range(0, width, 4 * lanes)]
        by_row = []
        for row in self._rows:
            vectors = [row.query(column, lanes) for column in columns]
            parts, row.q_scale = query_parts(vectors, self._precision, _reduce_row)
            by_row.append(parts)
        return [
            (part, row.number, column, words)
            for column, *both in zip(columns, *by_row)
            for row, each in zip(self._rows, both)
            for part, words in enumerate(each)
        ]

    def take_q_scales(self) -> list[Value | None]:
        """Each row's factor that undoes the scaling of Q. The caller must then apply it to S."""
        scales = [row.q_scale for row in self._rows]
        for row in self._rows:
            row.q_scale = None
        return scales

    def _gain(self, row: _Row) -> Value:
        """The factor that `_logits` leaves out, which saves a multiplication for each of them."""
        if self._problem.score.function is not scaled:
            return ir.value_of(1.0)
        scale: Value = self._problem.operands[0]
        return scale if row.q_scale is None else scale * row.q_scale

    def _logits(self, qks: Sequence[Value], base: Value, masked: bool) -> Value:
        problem = self._problem
        item = self._item
        start = (base if masked else ir.assume(base, 0)) + self._column
        last_box = item.block_keys - item.box_keys
        logits = []
        for number, qk in enumerate(qks):
            row = self._rows[number % 2]
            first = start
            lowest = row.keys[0]
            if masked and item.shifted and number // 2 * 8 >= last_box:
                first -= item.shift(base + last_box)
                lowest = ir.maximum(lowest, base + last_box)
            offsets = ir.ramp(number // 2 * 8, 2)
            keys = ir.maximum(first + offsets, 0) if masked else first + offsets
            logit = qk
            if problem.score.function is not scaled:
                product = qk if row.q_scale is None else qk * row.q_scale
                logit = problem.score.function((*row.at, keys), product, *problem.operands)
            seen = (offsets >= lowest - first) & (offsets < row.keys[1] - first)
            logits.append(ir.where(seen, logit, -inf) if masked else logit)
        return _joined(logits)

    def softmax(self, qks: Sequence[Value], base: Value) -> tuple[list[Value], list[Value]]:
        """Update the statistics with the pairs of S for the keys from `base`. Returns P's, and the rescale factors."""
        whole = (base >= self._unmasked[0]) & (base + 4 * len(qks) <= self._unmasked[1])
        logits = pairs_of(
            ir.choose(whole, lambda: self._logits(qks, base, False), lambda: self._logits(qks, base, True))
        )
        ps = list(logits)
        rescales = []
        for which, row in enumerate(self._rows):
            old_max = row.max.value
            row.max.value = _fmax(_reduce_row(logits[which::2], _fmax), old_max)
            new_max = finite(row.max.value)
            gain = self._gain(row) * log2(e)
            rescales.append(wgmma.exp2((old_max - new_max) * gain))
            ps[which::2] = [self._probability(logit - new_max, gain) for logit in logits[which::2]]
            row.denominator.value = ir.mad(row.denominator.value, rescales[-1], reduce(Value.__add__, ps[which::2]))
        return ps, rescales

    def _probability(self, x: Value, gain: Value) -> Value:
        if self._precision.p_scale == 1:
            return wgmma.exp2(x * gain)
        if self._precision.p_parts == 1:  # one instruction fewer, for an error that f16 hides
            return wgmma.exp2(ir.mad(x, gain, log2(self._precision.p_scale)))
        return wgmma.exp2(x * gain) * self._precision.p_scale

    def fragments(self, ps: Sequence[Value]) -> list[list[Value]]:
        """The words of P's A fragments, as [part][16 keys]."""
        words = [probability_parts(p, self._precision) for p in ps]
        return [[ir.pack(part[at : at + 4]) for at in range(0, len(ps), 4)] for part in zip(*words)]

    def finish(self, results: Sequence[Value]) -> None:
        """Store the pairs of P V. Neighbours trade pairs first, so that a quad fills whole sectors of memory."""
        problem = self._problem
        odd = ir.thread_id() % 2 == 1
        first = self._item.first_column + ir.thread_id() % 2 * 8 + ir.thread_id() % 4 // 2 * 4
        for which, row in enumerate(self._rows):
            denominator = _reduce_row([row.denominator.value], Value.__add__)
            write = problem.writer(
                row.at, self._item.split, row.max.value * self._gain(row), denominator, self._precision.p_scale
            )
            own = results[which::2]
            for number, (left, right) in enumerate(zip(own[::2], own[1::2])):
                traded = ir.shuffle_xor(ir.where(odd, left, right), 1)
                four = _joined([ir.where(odd, traded, left), ir.where(odd, right, traded)])
                row.store(write, first + 16 * number, four)
