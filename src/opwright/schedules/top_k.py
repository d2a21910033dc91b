"""Puts rows in order, for the operators that sort or select.

An element becomes a key of 64 bits: 32 that order as its value does, above its position. Keys are all different, so
any way of sorting them is stable. Short runs are sorted first, and then merged: in pairs, one launch for each
doubling, or many at once where a GPU has threads to spare. Lengths are run-time numbers there, so that all shapes
share those kernels.
"""

from math import isqrt

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value
from opwright.kernels import tuning
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Source
from opwright.kernels.sort.keys import key_at, ordinal_of, pack_key, padded_length, position
from opwright.schedules.merge_sort import smallest_keys
from opwright.tensors.tensor import Tensor


def first_positions(x: Tensor, count: int, descending: bool) -> Tensor:
    """For rows of `x`, which is a matrix and not empty, keys whose `position`s are those of the first `count`."""
    if x.dtype.itemsize == 8:  # type: ignore[union-attr]
        return _wide_positions(x, count, descending)
    rows, n = x.shape
    capabilities = x.device.capabilities
    if n < max(tuning.TOP_K_FILTER_MIN_RATIO * count, tuning.TOP_K_FILTER_MIN_LENGTH) or (
        not capabilities.is_cpu and x.size <= tuning.SORT_GPU_KEYS_PER_UNIT * capabilities.compute_units
    ):
        return smallest_keys(
            primitives.indexed(key_at, (rows, padded_length(n)), x, descending, dtype=ir.u64, once=[0]), count
        )
    # Deal the row out to piles. The first `count` elements lie in the `count` piles whose own first come first.
    filling = (
        0 if capabilities.is_cpu else tuning.SORT_GPU_KEYS_PER_UNIT * capabilities.compute_units // (8 * rows)
    )  # a thread takes each
    piles = padded_length(max(isqrt(n * count), filling))
    leaders = primitives.indexed(_leader, (rows, piles), x, piles, descending, dtype=ir.u64)
    leaders = smallest_keys(leaders, count, fused=False)
    shape = (rows, padded_length(count * ceil_div(n, piles)))
    return smallest_keys(primitives.indexed(_dealt, shape, x, leaders, piles, descending, dtype=ir.u64), count)


def _leader(at: At, x: Source, piles: Value, descending: bool) -> Value:
    row, pile = at
    rounds = x.shape[1] // piles
    least, start = ir.Variable(ordinal_of(x[at], descending), pile.lanes), ir.Variable(0, pile.lanes)
    for turn in ir.loop(1, rounds, unroll=8):
        ordinal = ordinal_of(x[row, pile + turn * piles], descending)
        start.value = ir.where(ordinal < least.value, turn * piles, start.value)
        least.value = ir.minimum(ordinal, least.value)
    return ir.minimum(pack_key(least.value, start.value + pile), key_at((row, pile + rounds * piles), x, descending))


def _dealt(at: At, x: Source, leaders: Source, piles: Value, descending: bool) -> Value:
    row, column = at
    count = leaders.shape[1]
    return key_at((row, position(leaders[row, column % count]) % piles + column // count * piles), x, descending)


def _wide_positions(x: Tensor, count: int, descending: bool) -> Tensor:
    """Values of 64 bits are sorted by their low halves, and then by their high ones."""

    def low(value: Value) -> Value:
        return ordinal_of(value, descending)

    def high(at: At, x: Source, order: Source) -> Value:
        return ordinal_of(x[at[0], position(order[at])], descending) >> 32

    def composed(at: At, first: Source, second: Source) -> Value:
        return first[at[0], position(second[at])]

    first = first_positions(primitives.elementwise(low, x, dtype=ir.u32), x.shape[1], False)
    second = first_positions(primitives.indexed(high, x.shape, x, first, dtype=ir.u32), count, False)
    return primitives.indexed(composed, second.shape, first, second, dtype=ir.u64)
