"""Top-k and argsort of rows, with a bucket filter before the sort.

A long row is dealt round-robin into buckets, and one pass finds each bucket's smallest key. The k smallest keys of the
row must lie in the k buckets with the smallest minima, so only those buckets are sorted.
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


def sorted_keys(x: Tensor, count: int, descending: bool) -> Tensor:
    """The keys of the first `count` elements, in sorted order, of each row of a matrix that is not empty."""
    if x.dtype.itemsize == 8:  # type: ignore[union-attr]
        return _sorted_keys_of_64_bits(x, count, descending)
    rows, n = x.shape
    capabilities = x.device.capabilities
    # A GPU sorts this many keys in the time that the filter's extra launches would take.
    cheap_keys = 0 if capabilities.is_cpu else tuning.SORT_GPU_KEYS_PER_UNIT * capabilities.compute_units
    if n < max(tuning.TOP_K_FILTER_MIN_RATIO * count, tuning.TOP_K_FILTER_MIN_LENGTH) or x.size <= cheap_keys:
        keys = primitives.indexed(key_at, (rows, padded_length(n)), x, descending, dtype=ir.u64, once=[0])
        return smallest_keys(keys, count)
    # sqrt(n k) buckets make the two sorts equally long. A thread takes each bucket, so a GPU may need more to be full.
    buckets = padded_length(max(isqrt(n * count), cheap_keys // (8 * rows)))
    minima = primitives.indexed(_bucket_minimum, (rows, buckets), x, buckets, descending, dtype=ir.u64)
    minima = smallest_keys(minima, count, fused=False)
    shape = (rows, padded_length(count * ceil_div(n, buckets)))
    return smallest_keys(primitives.indexed(_candidate, shape, x, minima, buckets, descending, dtype=ir.u64), count)


def _bucket_minimum(at: At, x: Source, buckets: Value, descending: bool) -> Value:
    """The smallest key among columns `bucket`, `bucket + buckets`, ... The last of them may be padding."""
    row, bucket = at
    rounds = x.shape[1] // buckets
    least = ir.Variable(ordinal_of(x[at], descending), bucket.lanes)
    start = ir.Variable(0, bucket.lanes)
    for turn in ir.loop(1, rounds, unroll=8):
        ordinal = ordinal_of(x[row, bucket + turn * buckets], descending)
        start.value = ir.where(ordinal < least.value, turn * buckets, start.value)
        least.value = ir.minimum(ordinal, least.value)
    return ir.minimum(
        pack_key(least.value, start.value + bucket), key_at((row, bucket + rounds * buckets), x, descending)
    )


def _candidate(at: At, x: Source, minima: Source, buckets: Value, descending: bool) -> Value:
    """The keys of the buckets that hold `minima`, interleaved."""
    row, column = at
    count = minima.shape[1]
    return key_at((row, position(minima[row, column % count]) % buckets + column // count * buckets), x, descending)


def _sorted_keys_of_64_bits(x: Tensor, count: int, descending: bool) -> Tensor:
    """A key holds 32 bits of a value, so this is an LSD radix sort: by the low word, then stably by the high word.

    Only the `position`s of the result mean anything.
    """

    def low(value: Value) -> Value:
        return ordinal_of(value, descending)

    def high(at: At, x: Source, order: Source) -> Value:
        return ordinal_of(x[at[0], position(order[at])], descending) >> 32

    def composed(at: At, first: Source, second: Source) -> Value:
        return first[at[0], position(second[at])]

    first = sorted_keys(primitives.elementwise(low, x, dtype=ir.u32), x.shape[1], False)
    second = sorted_keys(primitives.indexed(high, x.shape, x, first, dtype=ir.u32), count, False)
    return primitives.indexed(composed, second.shape, first, second, dtype=ir.u64)
