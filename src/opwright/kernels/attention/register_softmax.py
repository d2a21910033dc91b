"""FlashAttention's online softmax on accumulators in registers, whose layout `mma.sync` and wgmma have in common.

A warp has 16 rows. A thread has two of them, and of each every fourth pair of columns. Its pairs alternate between the
rows, so four consecutive pairs of P are already an A fragment of the MMA with V.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import e, gcd, inf, log2

from opwright import ir
from opwright.ir import DType, Int, Value, wgmma
from opwright.ir.mma import pack_pair
from opwright.kernels.attention.problem import Attention, finite, scaled
from opwright.kernels.attention.tiles import Item, Precision
from opwright.kernels.matmul.activation_quantization import magnitude_bits
from opwright.kernels.matmul.tile_loaders import CHUNK, f16_scale

WARP_ROWS = 16
#: In f16, P is scaled up by this power of two, so that small probabilities stay clear of the subnormals.
_P_EXPONENT = 14


def _reduce_row(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a row's values over the four threads that share it."""
    total = ir.reduce_lanes(reduce(combine, values), combine)
    return ir.reduce_lane_group([total], lambda a, b: [combine(a[0], b[0])], 4)[0]


def _fmax(a: Value, b: Value) -> Value:
    """One instruction. It ignores a NaN logit, which still reaches the result through its own P."""
    return ir.native("fmax", a, b)


def _pairs(vector: Value) -> list[Value]:
    return [ir.shuffle(vector, (at, at + 1)) for at in range(0, vector.lanes, 2)]


def _joined(pairs: Sequence[Value]) -> Value:
    return ir.pack([ir.lane(pair, at) for pair in pairs for at in range(2)])


def _parts(pair: Value, dtype: DType, count: int) -> list[Value]:
    """A word for each part. Each is what the ones before have left, rounded."""
    word = pack_pair(pair, dtype)
    return [word] if count == 1 else [word, *_parts(pair - ir.bitcast(word, dtype), dtype, count - 1)]


class _Row:
    def __init__(self, problem: Attention, item: Item, wanted: Value) -> None:
        *batch, kv_head = item.outer
        row = ir.minimum(wanted, item.last_row)
        self.live = wanted <= item.last_row
        self.at = (*batch, kv_head * problem.gqa_group + row % problem.gqa_group, row // problem.gqa_group)
        self.keys = (problem.first_key(self.at[-1]), problem.visible_keys(self.at[-1]))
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
        self._p_scale = 2.0**_P_EXPONENT if precision.dtype is ir.f16 else 1.0
        self._column = ir.thread_id() % 4 * 2
        self._own_rows = [first_row + ir.thread_id() % 32 // 4 + offset for offset in (0, 8)]
        self._rows = [_Row(problem, item, item.first_row + row) for row in self._own_rows]
        ends = (ir.minimum(item.first_row + first_row + row, item.last_row) for row in (0, WARP_ROWS - 1))
        first, last = (row // problem.gqa_group for row in ends)
        #: The keys that all 16 rows see.
        self._unmasked = (problem.first_key(last), problem.visible_keys(first))

    def queries(self, width: int) -> list[tuple[int, Value, Value, Value]]:
        """This thread's chunks of Q, padded with zeros to a multiple of 32: (part, row, column, words)."""
        dtype, q_parts, *_ = self._precision
        columns = [ir.thread_id() % 4 * CHUNK + start for start in range(0, width, 4 * CHUNK)]
        found = []
        for row, number in zip(self._rows, self._own_rows):
            chunks = [self._query_chunk(row, column) for column in columns]
            if self._problem.q.dtype is dtype:
                found += [(0, number, column, ir.bitcast(chunk, ir.u32)) for column, chunk in zip(columns, chunks)]
                continue
            factor = ir.value_of(1.0)
            if dtype is ir.f16:
                factor, row.q_scale = f16_scale(_reduce_row([magnitude_bits(chunk) for chunk in chunks], ir.maximum))
            for column, chunk in zip(columns, chunks):
                parts = zip(*(_parts(pair, dtype, q_parts) for pair in _pairs(chunk * factor)))
                found += [(part, number, column, ir.pack(words)) for part, words in enumerate(parts)]
        return found

    def _query_chunk(self, row: _Row, column: Value) -> Value:
        q = self._problem.q
        dim = q.shape[-1]
        if dim % CHUNK:
            columns = ir.ramp(column, CHUNK)
            return ir.where(columns < dim, q[(*row.at, ir.minimum(columns, dim - 1))], 0)
        return ir.splat(ir.where(column < dim, q[(*row.at, ir.ramp(ir.minimum(column, dim - CHUNK), CHUNK))], 0), CHUNK)

    def _gain(self, row: _Row) -> Value:
        """The factor that `_logits` leaves out, which saves a multiplication for each of them."""
        if self._problem.score.function is not scaled:
            return ir.value_of(1.0)
        scale: Value = self._problem.operands[0]
        return scale if row.q_scale is None else scale * row.q_scale

    def _logits(self, qks: Sequence[Value], base: Value, masked: bool) -> Value:
        problem = self._problem
        first = (base if masked else ir.assume(base, 0)) + self._column
        logits = []
        for number, qk in enumerate(qks):
            row = self._rows[number % 2]
            offsets = ir.ramp(number // 2 * 8, 2)
            keys = ir.maximum(first + offsets, 0) if masked else first + offsets
            logit = qk
            if problem.score.function is not scaled:
                product = qk if row.q_scale is None else qk * row.q_scale
                logit = problem.score.function((*row.at, keys), product, *problem.operands)
            seen = (offsets >= row.keys[0] - first) & (offsets < row.keys[1] - first)
            logits.append(ir.where(seen, logit, -inf) if masked else logit)
        return _joined(logits)

    def softmax(self, qks: Sequence[Value], base: Value) -> tuple[list[Value], list[Value]]:
        """Update the statistics with the pairs of S for the keys from `base`. Returns P's, and the rescale factors."""
        whole = (base >= self._unmasked[0]) & (base + 4 * len(qks) <= self._unmasked[1])
        logits = _pairs(ir.choose(whole, lambda: self._logits(qks, base, False), lambda: self._logits(qks, base, True)))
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
        if self._p_scale == 1:
            return wgmma.exp2(x * gain)
        if self._precision.p_parts == 1:  # one instruction fewer, for an error that f16 hides
            return wgmma.exp2(ir.mad(x, gain, float(_P_EXPONENT)))
        return wgmma.exp2(x * gain) * self._p_scale

    def fragments(self, ps: Sequence[Value]) -> list[tuple[int, Value]]:
        """The A fragments of P, each with its first key. The smallest parts come first, so less is rounded away."""
        words = [_parts(p, self._precision.dtype, self._precision.p_parts) for p in ps]
        return [
            (4 * first, ir.pack([each[part] for each in words[first : first + 4]]))
            for part in reversed(range(self._precision.p_parts))
            for first in range(0, len(ps), 4)
        ]

    def finish(self, results: Sequence[Value]) -> None:
        """Store the pairs of P V. Neighbours trade pairs first, so that a quad fills whole sectors of memory."""
        problem = self._problem
        width = problem.v.shape[-1]
        lanes = gcd(width, 4)
        odd = ir.thread_id() % 2 == 1
        first: Int = self._item.first_column + ir.thread_id() % 2 * 8 + ir.thread_id() % 4 // 2 * 4
        for which, row in enumerate(self._rows):
            denominator = _reduce_row([row.denominator.value], Value.__add__)
            write = problem.writer(
                row.at, self._item.split, row.max.value * self._gain(row), denominator, self._p_scale
            )
            own = results[which::2]
            for number, (left, right) in enumerate(zip(own[::2], own[1::2])):
                traded = ir.shuffle_xor(ir.where(odd, left, right), 1)
                four = _joined([ir.where(odd, traded, left), ir.where(odd, right, traded)])
                for at in range(0, 4, lanes):
                    column = first + 16 * number + at
                    value = ir.shuffle(four, range(at, at + lanes))
                    with ir.when(row.live & (column < width)):
                        write(ir.ramp(column, lanes), value)
