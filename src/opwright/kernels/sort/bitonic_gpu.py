"""Sorting on a GPU: a bitonic sort of blocks, and then a multi-way merge by rank. Keys must all be different.

In the bitonic network a lane group sorts a block. A compare-exchange is within a thread's registers at the shortest
distances, by `shuffle_xor` within a warp, and through shared memory beyond that.

Between launches a row consists of sorted runs of one length, of which the last may be shorter. The merge finds each
key's place by a binary search of every other run.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.map import flat_id, lane_group_item
from opwright.kernels.core.sources import Source, Stored

#: The lengths of rows and runs are multiples of this.
KEYS_PER_THREAD = 4


class _Search(NamedTuple):
    """Each key has `helpers` threads, and each of those searches `each` of the other runs."""

    helpers: int
    each: int


def longest_block(capabilities: Capabilities) -> int:
    return KEYS_PER_THREAD * Planner(capabilities).group_size(tuning.SORT_GPU_GROUP_SIZE)


def most_ways(capabilities: Capabilities) -> int:
    """The most runs that `plan_merge` can merge into one."""
    max_helpers = Planner(capabilities).group_size(tuning.SORT_GPU_GROUP_SIZE) // tuning.SORT_GPU_MIN_MERGE_KEYS
    return 1 + max_helpers * tuning.SORT_GPU_SEARCHES_PER_THREAD


def plan_blocks(planner: Planner, out: Stored, keys: Source, block: int, kept: int) -> None:
    """Sort each block of a row, and keep its `kept` smallest keys as a run. `block` is a power of two."""
    rows, length = keys.shape
    size = planner.group_size(tuning.SORT_GPU_GROUP_SIZE)
    threads = block // KEYS_PER_THREAD
    arguments = Arguments(
        planner.capabilities, largest_offset=sources.largest_offset(keys), divisibility=KEYS_PER_THREAD
    )
    blocks = ceil_div(length, block)
    counts = (arguments.count(rows * blocks), arguments.count(blocks), arguments.count(kept, KEYS_PER_THREAD))
    across_warps = block > KEYS_PER_THREAD * planner.capabilities.subgroup_size
    spec = (*bind_operands((out, keys), arguments), threads, across_warps)
    planner.launch("sort", _sort_blocks, (*spec, *counts), arguments, ceil_div(rows * blocks, size // threads), size)


def _sort_blocks(
    out: Stored, keys: Source, threads: int, across_warps: bool, items: Value, blocks: Value, kept: Value
) -> None:
    item, live = lane_group_item(threads, items)
    lane = ir.thread_id() % threads
    length = keys.shape[1]
    row = item // blocks
    block = item % blocks
    padding = ir.cast(keys.dtype.max, keys.dtype)
    columns = [
        flat_id(block * threads * KEYS_PER_THREAD, items.dtype) + lane + at * threads for at in range(KEYS_PER_THREAD)
    ]
    first = [ir.where(column < length, keys[row, ir.minimum(column, length - 1)], padding) for column in columns]
    ordered = _bitonic_sort(first, threads, across_warps)
    column = flat_id(block * kept, items.dtype) + lane * KEYS_PER_THREAD
    with ir.when(live & (lane * KEYS_PER_THREAD < kept) & (column < out.shape[1])):
        out[row, ir.ramp(column, KEYS_PER_THREAD)] = ir.pack(ordered)


def _bitonic_sort(keys: Sequence[Value], threads: int, across_warps: bool) -> list[Value]:
    """Sort a lane group's keys. Each level merges an ascending run with a descending one, longest distance first."""
    thread = ir.thread_id()
    lane = ir.thread_id() % threads
    for size in (2 << bit for bit in range(KEYS_PER_THREAD.bit_length() - 1)):
        keys = _merge_in_thread(
            keys, size, [(lane * KEYS_PER_THREAD + at) & size != 0 for at in range(KEYS_PER_THREAD)]
        )
    registers = [ir.Variable(key) for key in keys]
    warp_bits = min(threads, ir.capabilities().subgroup_size).bit_length() - 1

    def compare_exchange(others: Sequence[Value], mask: ir.Int, descending: Value) -> None:
        keeps_larger = (lane & mask != 0) ^ descending
        for own, other in zip(registers, others):
            own.value = ir.where((other < own.value) ^ keeps_larger, other, own.value)

    for level in ir.loop(threads.bit_length() - 1):
        descending = lane & (2 << level) != 0
        for step in ir.loop(warp_bits, level + 1, unroll=0) if across_warps else ():
            array = ir.shared(keys[0].dtype, KEYS_PER_THREAD * ir.group_size())
            mask = 1 << (level + warp_bits - step)
            for at, own in enumerate(registers):
                array[at * ir.group_size() + thread] = own.value
            ir.barrier()
            compare_exchange(
                [array[at * ir.group_size() + (thread ^ mask)] for at in range(KEYS_PER_THREAD)], mask, descending
            )
            ir.barrier()
        for bit in reversed(range(warp_bits)):
            with ir.when(level >= bit):
                compare_exchange([ir.shuffle_xor(own.value, 1 << bit) for own in registers], 1 << bit, descending)
        for own, key in zip(
            registers,
            _merge_in_thread([own.value for own in registers], KEYS_PER_THREAD, [descending] * KEYS_PER_THREAD),
        ):
            own.value = key
    return [own.value for own in registers]


def _merge_in_thread(keys: Sequence[Value], size: int, descending: Sequence[Value]) -> list[Value]:
    keys = list(keys)
    while size := size // 2:
        for at in (at for at in range(KEYS_PER_THREAD) if not at & size):
            a, b = keys[at], keys[at + size]
            swaps = (b < a) ^ descending[at]
            keys[at], keys[at + size] = ir.where(swaps, b, a), ir.where(swaps, a, b)
    return keys


def plan_merge(planner: Planner, out: Stored, keys: Source, run: int, ways: int, kept: int) -> None:
    """Merge every `ways` runs into one, and keep its `kept` smallest. A key's place is the count of smaller keys."""
    rows, length = keys.shape
    size = planner.group_size(tuning.SORT_GPU_GROUP_SIZE)
    helpers = ceil_power(ceil_div(ways - 1, tuning.SORT_GPU_SEARCHES_PER_THREAD))
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(keys))
    counts = map(arguments.count, (rows * length, run, ways, kept, run.bit_length()))
    spec = (*bind_operands((out, keys), arguments), _Search(helpers, ceil_div(ways - 1, helpers)), *counts)
    planner.launch("sort", _merge, spec, arguments, ceil_div(rows * length, size // helpers), size)


def _merge(out: Stored, keys: Source, search: _Search, *sizes: Value) -> None:
    items, run, ways, kept, search_steps = sizes
    thread = ir.thread_id()
    length = keys.shape[1]
    width = ir.group_size() // search.helpers
    wanted = flat_id(ir.cast(ir.group_id(), items.dtype) * width + thread % width, items.dtype)
    item = ir.minimum(wanted, items - 1)
    helper = thread // width
    row, column = item // length, item % length
    own = keys[row, column]
    merged = column // run // ways
    own_run = column // run % ways
    others = [helper * search.each + at for at in range(search.each)]
    others = [other + ir.cast(other >= own_run, ir.i32) for other in others]
    starts = [ir.where(other < ways, ir.minimum((merged * ways + other) * run, length), length) for other in others]
    stops = [ir.minimum(start + run, length) for start in starts]
    places = [ir.Variable(start) for start in starts]
    # A probe is compared only in the iteration after its load, so that the loads of all the searches overlap. If it
    # were compared at once, CUDA's compiler would run them one after another.
    found = [ir.Variable(own) for _ in starts]
    for search_step in ir.loop(search_steps + 1, unroll=0):
        step = 1 << (search_steps - search_step)
        for place, stop, key in zip(places, stops, found):
            place.value = ir.where(key.value < own, ir.minimum(place.value + step, stop), place.value)
        for place, stop, key in zip(places, stops, found):
            key.value = keys[row, ir.minimum(place.value + ((step + 1) >> 1), stop) - 1]
    smaller = [sum((place.value - start for start, place in zip(starts, places)), ir.value_of(0))]
    if search.helpers > 1:
        array = ir.shared(smaller[0].dtype, ir.group_size())
        array[thread] = smaller[0]
        ir.barrier()
        smaller = [array[each * width + thread % width] for each in range(search.helpers)]
    rank = sum(smaller, column % run)
    with ir.when((wanted < items) & (helper == 0) & (rank < kept)):
        out[row, merged * kept + rank] = own
