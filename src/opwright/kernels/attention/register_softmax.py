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
from opwright.kernels.matmul.half_operands import within_bf16
from opwright.kernels.matmul.tile_loaders import f16_scale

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


def _parts(pair: Value, dtype: DType, count: int, pack: Callable[[Value, DType], Value]) -> list[Value]:
    """A word for each part. Each is what the ones before have left, rounded."""
    word = pack(pair, dtype)
    return [word] if count == 1 else [word, *_parts(pair - ir.bitcast(word, dtype), dtype, count - 1, pack)]


def _pack_probabilities(pair: Value, dtype: DType) -> Value:
    """Without an instruction for bf16, this rounds ties up. It may lose a NaN, which the denominator still has."""
    if dtype is ir.f16 or ir.capabilities().mma_sync:
        return pack_pair(pair, dtype)
    rounded = ir.bits_of(pair) + 0x8000
    return (ir.lane(rounded, 0) >> 16) | (ir.lane(rounded, 1) & 0xFFFF0000)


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

    def queries(self, width: int, lanes: int) -> list[tuple[int, Value, Value, Value]]:
        """This thread's share of Q, in vectors of `lanes` columns that alternate between its rows.

        Each is (part, row, column, words). The rows are padded with zeros.
        """
        dtype, q_parts, *_ = self._precision
        columns = [ir.thread_id() % 4 * lanes + start for start in range(0, width, 4 * lanes)]
        by_row = []
        for row in self._rows:
            vectors = [self._query_vector(row, column, lanes) for column in columns]
            if self._problem.q.dtype is dtype:
                by_row.append([[ir.bitcast(vector, ir.u32)] for vector in vectors])
                continue
            if dtype is ir.f16:
                factor, row.q_scale = f16_scale(_reduce_row([magnitude_bits(each) for each in vectors], ir.maximum))
            fitted = [each * factor if dtype is ir.f16 else within_bf16(ir.cast(each, ir.f32)) for each in vectors]
            parts = [zip(*(_parts(pair, dtype, q_parts, pack_pair) for pair in _pairs(each))) for each in fitted]
            by_row.append([list(map(ir.pack, each)) for each in parts])
        return [
            (part, row, column, words)
            for column, *both in zip(columns, *by_row)
            for row, each in zip(self._own_rows, both)
            for part, words in enumerate(each)
        ]

    def _query_vector(self, row: _Row, column: Value, lanes: int) -> Value:
        q = self._problem.q
        dim = q.shape[-1]
        if dim % lanes:
            columns = ir.ramp(column, lanes)
            return ir.where(columns < dim, q[(*row.at, ir.minimum(columns, dim - 1))], 0)
        return ir.splat(ir.where(column < dim, q[(*row.at, ir.ramp(ir.minimum(column, dim - lanes), lanes))], 0), lanes)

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

    def fragments(self, ps: Sequence[Value]) -> list[list[Value]]:
        """The words of P's A fragments, as [part][16 keys]."""
        words = [_parts(p, self._precision.dtype, self._precision.p_parts, _pack_probabilities) for p in ps]
        return [[ir.pack(part[at : at + 4]) for at in range(0, len(ps), 4)] for part in zip(*words)]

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
