"""Puts rows in order, for the operators that sort or select.

An element becomes a key of 64 bits: 32 that order as its value does, above its position. Keys are all different, so
any way of sorting them is stable. Short runs are sorted first, and then merged: in pairs, one launch for each
doubling, or many at once where a GPU has threads to spare. Lengths are run-time numbers there, so that all shapes
share those kernels.
"""

from math import ceil, isqrt, log

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value
from opwright.ir.types import UNSIGNED
from opwright.kernels.core.launch import INDEX_LIMIT, ceil_div, ceil_power
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.sort import bitonic_gpu
from opwright.tensors.tensor import Tensor

#: Positions, padding included, must fit an int32.
LONGEST_ROW = INDEX_LIMIT
#: The length of a CPU's first runs. Every row of keys is a multiple of it.
_RUN = 32
#: What one processor of a GPU does in about the time of a few launches: keys sorted in blocks, and searches of a run.
_KEYS, _SEARCHES = 1 << 12, 1 << 13
#: Fewer keys than this are stored before a GPU sorts them, so that all small sorts share their kernels.
_FUSED_KEYS = 1 << 16
#: Up to this many keys, a CPU goes through the row once for each.
_FEW = 32
_INFINITIES = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80 << 16, "float64": 0x7FF << 52}


def first_positions(x: Tensor, count: int, descending: bool) -> Tensor:
    """For rows of `x`, which is a matrix and not empty, keys whose `position`s are those of the first `count`."""
    if x.dtype.itemsize == 8:  # type: ignore[union-attr]
        return _wide_positions(x, count, descending)
    rows, n = x.shape
    capabilities = x.device.capabilities
    if n < max(16 * count, 8 * _RUN) or (not capabilities.is_cpu and x.size <= _KEYS * capabilities.compute_units):
        return _smallest(primitives.indexed(_key, (rows, _whole(n)), x, descending, dtype=ir.u64, once=[0]), count)
    # Deal the row out to piles. The first `count` elements lie in the `count` piles whose own first come first.
    filling = 0 if capabilities.is_cpu else _KEYS * capabilities.compute_units // (8 * rows)  # a thread takes each
    piles = _whole(max(isqrt(n * count), filling))
    leaders = primitives.indexed(_leader, (rows, piles), x, piles, descending, dtype=ir.u64)
    leaders = _smallest(leaders, count, fused=False)
    shape = (rows, _whole(count * ceil_div(n, piles)))
    return _smallest(primitives.indexed(_dealt, shape, x, leaders, piles, descending, dtype=ir.u64), count)


def position(key: Value) -> Value:
    return ir.assume(ir.cast(key, ir.i32), 0)


def int32_of(key: Value) -> Value:
    """The element, if it is an int32 in rising order."""
    return ir.cast(key >> 32, ir.i32) ^ ir.i32.min


def _whole(length: int) -> int:
    return ceil_div(length, _RUN) * _RUN


def _ordinal(x: Value, descending: bool) -> Value:
    """An unsigned integer that orders as `x` does. Zeros are equal, and NaN is last in both directions."""
    word = UNSIGNED[max(4, x.dtype.itemsize)]
    middle = ir.cast(1 << (word.bits - 1), word)
    if not x.dtype.is_float:
        ordinal = ir.cast(x, word) ^ middle if x.dtype.kind == "int" else ir.cast(x, word)
        return ~ordinal if descending else ordinal
    bits = ir.cast(ir.bits_of(x), word)
    magnitude = bits & ((1 << (x.dtype.bits - 1)) - 1)
    early = bits == magnitude if descending else bits != magnitude
    ordinal = ir.where(early, middle - magnitude, middle + magnitude)
    return ir.where(magnitude > _INFINITIES[x.dtype.name], ir.cast(word.max, word), ordinal)


def _joined(ordinal: Value, column: Value) -> Value:
    return (ir.cast(ordinal, ir.u64) << 32) | ir.cast(column, ir.u64)


def _key(at: At, x: Source, descending: bool) -> Value:
    """A position past the end of the row is padding, which comes after everything."""
    row, column = at
    ordinal = _ordinal(x.consecutive((row, ir.minimum(column, x.shape[1] - 1))), descending)
    return _joined(ir.where(column < x.shape[1], ordinal, ir.cast(ir.u32.max, ir.u32)), column)


def _leader(at: At, x: Source, piles: Value, descending: bool) -> Value:
    row, pile = at
    rounds = x.shape[1] // piles
    least, start = ir.Variable(_ordinal(x[at], descending), pile.lanes), ir.Variable(0, pile.lanes)
    for turn in ir.loop(1, rounds, unroll=8):
        ordinal = _ordinal(x[row, pile + turn * piles], descending)
        start.value = ir.where(ordinal < least.value, turn * piles, start.value)
        least.value = ir.minimum(ordinal, least.value)
    return ir.minimum(_joined(least.value, start.value + pile), _key((row, pile + rounds * piles), x, descending))


def _dealt(at: At, x: Source, leaders: Source, piles: Value, descending: bool) -> Value:
    row, column = at
    count = leaders.shape[1]
    return _key((row, position(leaders[row, column % count]) % piles + column // count * piles), x, descending)


def _wide_positions(x: Tensor, count: int, descending: bool) -> Tensor:
    """Values of 64 bits are sorted by their low halves, and then by their high ones."""

    def low(value: Value) -> Value:
        return _ordinal(value, descending)

    def high(at: At, x: Source, order: Source) -> Value:
        return _ordinal(x[at[0], position(order[at])], descending) >> 32

    def composed(at: At, first: Source, second: Source) -> Value:
        return first[at[0], position(second[at])]

    first = first_positions(primitives.elementwise(low, x, dtype=ir.u32), x.shape[1], False)
    second = first_positions(primitives.indexed(high, x.shape, x, first, dtype=ir.u32), count, False)
    return primitives.indexed(composed, second.shape, first, second, dtype=ir.u64)


def _smallest(keys: Tensor, count: int, fused: bool = True) -> Tensor:
    """The `count` smallest of each row, in order. With `fused`, a GPU may compute the keys where it sorts them."""
    rows, length = keys.shape
    cpu = keys.device.capabilities.is_cpu
    if cpu and count <= _FEW:
        return primitives.each(_select, (rows,), keys, shape=(rows, count), dtype=ir.u64, work=length * count // 4)
    if cpu:
        flat = (keys.size,)
        run = _RUN
        step = _RUN
        keys = primitives.each(_sort_run, flat, keys.reshape(-1), shape=flat, dtype=ir.u64, vectors=True)
    else:
        keys, run = _runs_on_gpu(keys, count, fused and keys.size >= _FUSED_KEYS)
        step = bitonic_gpu.HELD
        length = keys.shape[1]
    index = ir.i32 if keys.size < INDEX_LIMIT else ir.i64
    while run < length:
        merged, kept = _cut(length, 2 * run, count, step)
        sizes = [primitives.number(size, index) for size in (length, run, kept, merged, run.bit_length())]
        domain = (rows * kept // step,)
        keys = primitives.each(_merge, domain, keys.reshape(-1), (step,), *sizes, shape=(rows * kept,), dtype=ir.u64)
        length, run = kept, merged
    return keys.reshape(rows, length)[:, :count]


def _cut(length: int, span: int, count: int, step: int) -> tuple[int, int]:
    """The lengths of a run and of a row, once each `span` keys are one run that keeps `count` in whole steps."""
    run = min(span, ceil_div(count, step) * step)
    return run, length // span * run + min(length % span, run)


def _runs_on_gpu(keys: Tensor, count: int, fused: bool) -> tuple[Tensor, int]:
    """Rows of sorted runs, and the length of one. They are merged for as long as launches cost more than work."""
    rows, length = keys.shape
    capabilities = keys.device.capabilities
    block = min(ceil_power(length), bitonic_gpu.longest_block(capabilities))
    run, length = _cut(length, block, count, bitonic_gpu.HELD)
    keys = primitives.template(
        bitonic_gpu.plan_blocks, (rows, length), keys, block, run, dtype=ir.u64, once=[0] * fused
    )
    while run < length:
        most = min(_SEARCHES * capabilities.compute_units // keys.size, bitonic_gpu.most_ways(capabilities))
        if most < 3:
            break
        runs = ceil_div(length, run)
        ways = ceil(runs ** (1 / ceil(log(runs - 0.5, most))) - 1e-9)  # the same in each of the fewest launches
        merged, length = _cut(length, ways * run, count, bitonic_gpu.HELD)
        keys = primitives.template(bitonic_gpu.plan_merge, (rows, length), keys, run, ways, merged, dtype=ir.u64)
        run = merged
    return keys, run


def _select(at: At, out: Stored, keys: Source) -> None:
    """Less the floor, the keys that are already taken wrap round to the largest numbers."""
    floor = ir.Variable(ir.cast(0, ir.u64))
    lanes = ir.capabilities().vector_lanes
    for rank in ir.loop(out.shape[1]):
        least = ir.Variable(ir.cast(ir.u64.max, ir.u64), lanes)
        for column in ir.loop(0, keys.shape[1], lanes, unroll=2):
            least.value = ir.minimum(least.value, keys[at[0], ir.ramp(column, lanes)] - floor.value)
        key = floor.value + ir.reduce_lanes(least.value, ir.minimum)
        out[at[0], rank], floor.value = key, key + 1


def _sort_run(at: At, out: Stored, keys: Source) -> None:
    own = keys[at]
    first = ir.lane(at[0], 0) // _RUN * _RUN
    rank = ir.Variable(first, own.lanes)
    for other in ir.loop(_RUN, unroll=8):
        rank.value = ir.where(keys[first + other] < own, rank.value + 1, rank.value)
    out[rank.value] = own


def _merge(at: At, out: Stored, keys: Source, steps: tuple[int], *sizes: Source) -> None:
    """Write a few keys of two merged runs. Rows of `length` in runs of `run` become rows of `kept` in `merged`."""
    length, run, kept, merged, halvings = (ir.assume(size[()], 1) for size in sizes)
    start = ir.assume(ir.cast(at[0], length.dtype) * steps[0], 0, None, steps[0])
    row, pair, before = start // kept, start % kept // merged, start % kept % merged
    end = (row + 1) * length
    left = row * length + pair * 2 * run
    right = ir.minimum(left + run, end)
    stop = ir.minimum(right + run, end)

    def head(place: Value, limit: Value) -> Value:
        return ir.where(place < limit, keys[ir.minimum(place, stop - 1)], ir.cast(ir.u64.max, ir.u64))

    # Of the keys before these, find how many come from the left run.
    a = ir.Variable(ir.maximum(left, left + before - (stop - right)))
    high = ir.minimum(left + before, right)
    both = left + right + before  # the sum of the places in the two runs
    for halving in ir.loop(halvings):
        trial = a.value + (1 << (halvings - 1 - halving))
        last = ir.clamp(trial - 1, left, ir.maximum(high - 1, left))
        taken = (trial <= high) & (keys[last] < keys[ir.clamp(both - 1 - last, left, stop - 1)])
        a.value = ir.where(taken, trial, a.value)
    for done in ir.loop(steps[0], unroll=4):
        first, second = head(a.value, right), head(both + done - a.value, stop)
        out[start + done] = ir.minimum(first, second)
        a.value = a.value + ir.cast(first < second, length.dtype)
