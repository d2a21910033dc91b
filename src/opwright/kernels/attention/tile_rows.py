"""A row of a tensor core kernel of FlashAttention: its position, and its Q and P as words of 16-bit parts."""

from collections.abc import Callable, Sequence

from opwright import ir
from opwright.ir import DType, Value
from opwright.ir.mma import pack_pair
from opwright.kernels.attention.problem import Attention
from opwright.kernels.attention.tiles import Item, Precision
from opwright.kernels.matmul.activation_quantization import magnitude_bits
from opwright.kernels.matmul.half_operands import within_bf16
from opwright.kernels.matmul.tile_loaders import f16_scale
from opwright.sizes import gcd

#: Combines values over all the threads that share a row.
ReduceRow = Callable[[Sequence[Value], Callable[[Value, Value], Value]], Value]


class Row:
    def __init__(self, problem: Attention, item: Item, number: Value) -> None:
        """`number` counts within the workgroup. A row past the last repeats that one, and stores nothing."""
        *batch, kv_head = item.outer
        row = ir.minimum(item.first_row + number, item.last_row)
        self._problem = problem
        self._live = item.first_row + number <= item.last_row
        self.number = number
        self.at = (*batch, kv_head * problem.gqa_group + row % problem.gqa_group, row // problem.gqa_group)
        #: The range of keys that it sees.
        self.keys = (problem.first_key(self.at), problem.visible_keys(self.at))

    def query(self, column: Value, lanes: int) -> Value:
        """A vector of Q, with zeros past its end."""
        q = self._problem.q
        dim = q.shape[-1]
        if dim % lanes:
            columns = ir.ramp(column, lanes)
            return ir.where(columns < dim, q[(*self.at, ir.minimum(columns, dim - 1))], 0)
        return ir.splat(
            ir.where(column < dim, q[(*self.at, ir.ramp(ir.minimum(column, dim - lanes), lanes))], 0), lanes
        )

    def store(self, write: Callable[[Value, Value], None], column: Value, results: Value) -> None:
        """Hand a vector of results to an `Attention.writer`, as far as V has columns."""
        width = self._problem.v.shape[-1]
        lanes = gcd(width, results.lanes)
        for at in range(0, results.lanes, lanes):
            with ir.when(self._live & (column + at < width)):
                write(ir.ramp(column + at, lanes), ir.shuffle(results, range(at, at + lanes)))


def pairs_of(vector: Value) -> list[Value]:
    return [ir.shuffle(vector, (at, at + 1)) for at in range(0, vector.lanes, 2)]


def _parts(vector: Value, dtype: DType, count: int, pack: Callable[[Value, DType], Value]) -> list[Value]:
    """The words of each part. Each is what the ones before have left, rounded."""
    words = ir.pack([pack(pair, dtype) for pair in pairs_of(vector)])
    return [words] if count == 1 else [words, *_parts(vector - ir.bitcast(words, dtype), dtype, count - 1, pack)]


def query_parts(
    vectors: Sequence[Value], precision: Precision, reduce_row: ReduceRow
) -> tuple[list[list[Value]], Value | None]:
    """The parts of each of a thread's vectors. If the row was scaled to fit f16, also the factor that undoes that."""
    dtype = precision.dtype
    if vectors[0].dtype is dtype:
        return [[ir.bitcast(vector, ir.u32)] for vector in vectors], None
    if dtype is ir.bf16:
        return [_parts(within_bf16(ir.cast(x, ir.f32)), dtype, precision.q_parts, pack_pair) for x in vectors], None
    factor, scale = f16_scale(reduce_row([magnitude_bits(vector) for vector in vectors], ir.maximum))
    return [_parts(vector * factor, dtype, precision.q_parts, pack_pair) for vector in vectors], scale


def probability_parts(ps: Value, precision: Precision) -> list[Value]:
    return _parts(ps, precision.dtype, precision.p_parts, _pack_probabilities)


def _pack_probabilities(pair: Value, dtype: DType) -> Value:
    """Without an instruction for bf16, this rounds ties up. It may lose a NaN, which the denominator still has."""
    if dtype is ir.f16 or ir.capabilities().mma_sync:
        return pack_pair(pair, dtype)
    rounded = ir.bits_of(pair) + 0x8000
    return (ir.lane(rounded, 0) >> 16) | (ir.lane(rounded, 1) & 0xFFFF0000)
