"""Stream compaction: the positions of the elements that are not zero, in order.

The elements are read once, into words of 32 bits. A prefix sum of the words' population counts says where the
positions of each word go.
"""

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.map import plan_copy, plan_each
from opwright.kernels.core.sources import At, Number, Source, Stored
from opwright.schedules.indices import target_type
from opwright.schedules.scan import prefix_sum
from opwright.tensors.tensor import Tensor

_BITS = 32


def nonzero_positions(x: Tensor, size: int) -> Tensor:
    """The first `size` such positions in a vector, padded with -1."""
    dtype = target_type(x.size)
    if x.size == 0 or size == 0:
        return primitives.indexed(lambda at: -1, (size,), dtype=dtype, device=x.device)
    shape = (ceil_div(x.size, _BITS),)
    words = primitives.each(_pack, shape, x, shape=shape, dtype=ir.u32, once=[0], work=_BITS)
    ends = prefix_sum(primitives.elementwise(_population, words, dtype=dtype), 0, dtype)
    return primitives.template(_plan_positions, (size,), words, ends, dtype=dtype)


def is_nonzero(x: Value) -> Value:
    """By its bits, so that a subnormal counts on a device that flushes them."""
    return ir.bits_of(x) << (max(_BITS - x.dtype.bits, 0) + 1) != 0 if x.dtype.is_float else x != 0


def _pack(at: At, out: Stored, x: Source) -> None:
    capabilities = ir.capabilities()
    lanes = capabilities.vector_lanes if capabilities.is_cpu else 4
    first = ir.assume(ir.cast(at[0], ir.value_of(x.shape[0]).dtype) * _BITS, 0, None, _BITS)

    def bits(number: Value) -> Value:
        return ir.cast(is_nonzero(x[first + number]), ir.u32) << number

    with ir.when(x.shape[0] - first >= _BITS):
        vectors = ir.Variable(ir.cast(0, ir.u32), lanes)
        for start in ir.loop(0, _BITS, lanes, unroll=_BITS // lanes):
            vectors.value = vectors.value | bits(ir.ramp(start, lanes))
        out[at] = ir.reduce_lanes(vectors.value, lambda a, b: a | b)
    with ir.otherwise():
        out[at] = ir.sum_over(x.shape[0] - first, bits)


def _population(word: Value) -> Value:
    """How many bits are set, by sums within the word."""
    word = word - ((word >> 1) & 0x55555555)
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ir.cast((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24, ir.i32)


def _plan_positions(planner: Planner, out: Stored, words: Source, ends: Source) -> None:
    plan_copy(planner, out, Number(out.dtype, out.shape, -1))
    plan_each(planner, Formula(_unpack), words.shape, (out, words, ends), vectors=False, work=_BITS, scatters=True)


def _unpack(at: At, out: Stored, words: Source, ends: Source) -> None:
    left = ir.Variable(words[at])
    end = ends[at]
    for rank in ir.loop(ir.assume(end - _population(words[at]), 0), ir.minimum(end, out.shape[0])):
        lowest = left.value & -left.value
        exponent = (ir.bitcast(ir.cast(lowest, ir.f32), ir.i32) >> 23) - 127
        out[rank] = ir.cast(at[0], out.dtype) * _BITS + exponent
        left.value = left.value ^ lowest
