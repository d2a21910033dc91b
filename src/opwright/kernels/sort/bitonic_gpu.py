"""Sorting on a GPU, of keys that are all different: blocks by a bitonic network, and then many runs at once by rank.

A row of keys lies in sorted runs of one length, of which the last may be shorter.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, Value
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.map import flat_id, lane_group_item
from opwright.kernels.core.sources import Source, Stored

#: The keys that a thread holds. Rows and runs are multiples of it.
HELD = 4
_GROUP = 256
#: The most runs that a thread searches side by side, and the fewest neighbouring keys that search one run together.
_SEARCHES, _NEIGHBOURS = 8, 16


class _Search(NamedTuple):
    """The other runs are shared between `helpers` threads for each key, which search `each` of them."""

    helpers: int
    each: int


def longest_block(capabilities: Capabilities) -> int:
    return HELD * Planner(capabilities).group_size(_GROUP)


def most_ways(capabilities: Capabilities) -> int:
    """The most runs that `plan_merge` makes one of."""
    return 1 + Planner(capabilities).group_size(_GROUP) // _NEIGHBOURS * _SEARCHES


def plan_blocks(planner: Planner, out: Stored, keys: Source, block: int, kept: int) -> None:
    """Make a run of the `kept` smallest in each block of a row. A block is a power of two."""
    rows, length = keys.shape
    size = planner.group_size(_GROUP)
    team = block // HELD
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(keys), divisibility=HELD)
    blocks = ceil_div(length, block)
    counts = (arguments.count(rows * blocks), arguments.count(blocks), arguments.count(kept, HELD))
    spec = (*bind_operands((out, keys), arguments), team, block > HELD * planner.capabilities.subgroup_size)
    planner.launch("sort", _blocks, (*spec, *counts), arguments, ceil_div(rows * blocks, size // team), size)


def _blocks(out: Stored, keys: Source, team: int, shares: bool, items: Value, blocks: Value, kept: Value) -> None:
    item, live = lane_group_item(team, items)
    member = ir.thread_id() % team
    length = keys.shape[1]
    row = item // blocks
    block = item % blocks
    last = ir.cast(keys.dtype.max, keys.dtype)
    columns = [flat_id(block * team * HELD, items.dtype) + member + turn * team for turn in range(HELD)]
    first = [ir.where(column < length, keys[row, ir.minimum(column, length - 1)], last) for column in columns]
    ordered = _network(first, team, shares)
    column = flat_id(block * kept, items.dtype) + member * HELD
    with ir.when(live & (member * HELD < kept) & (column < out.shape[1])):
        out[row, ir.ramp(column, HELD)] = ir.pack(ordered)


def _network(keys: Sequence[Value], team: int, shares: bool) -> list[Value]:
    """Sort what a team holds. Each level merges a rising run with a falling one, from the widest pairs inwards."""
    thread = ir.thread_id()
    member = ir.thread_id() % team
    for size in (2 << bit for bit in range(HELD.bit_length() - 1)):
        keys = _in_thread(keys, size, [(member * HELD + at) & size != 0 for at in range(HELD)])
    held = [ir.Variable(key) for key in keys]
    near = min(team, ir.capabilities().subgroup_size).bit_length() - 1

    def meet(others: Sequence[Value], mask: ir.Int, falls: Value) -> None:
        larger = (member & mask != 0) ^ falls
        for own, other in zip(held, others):
            own.value = ir.where((other < own.value) ^ larger, other, own.value)

    for level in ir.loop(team.bit_length() - 1):
        falls = member & (2 << level) != 0
        for step in ir.loop(near, level + 1, unroll=0) if shares else ():
            array = ir.shared(keys[0].dtype, HELD * ir.group_size())
            mask = 1 << (level + near - step)
            for at, own in enumerate(held):
                array[at * ir.group_size() + thread] = own.value
            ir.barrier()
            meet([array[at * ir.group_size() + (thread ^ mask)] for at in range(HELD)], mask, falls)
            ir.barrier()
        for bit in reversed(range(near)):
            with ir.when(level >= bit):
                meet([ir.shuffle_xor(own.value, 1 << bit) for own in held], 1 << bit, falls)
        for own, key in zip(held, _in_thread([own.value for own in held], HELD, [falls] * HELD)):
            own.value = key
    return [own.value for own in held]


def _in_thread(keys: Sequence[Value], size: int, falls: Sequence[Value]) -> list[Value]:
    keys = list(keys)
    while size := size // 2:
        for at in (at for at in range(HELD) if not at & size):
            a, b = keys[at], keys[at + size]
            swaps = (b < a) ^ falls[at]
            keys[at], keys[at + size] = ir.where(swaps, b, a), ir.where(swaps, a, b)
    return keys


def plan_merge(planner: Planner, out: Stored, keys: Source, run: int, ways: int, kept: int) -> None:
    """Make a run of the `kept` smallest in each `ways` runs. A key's place is the number of smaller ones in them."""
    rows, length = keys.shape
    size = planner.group_size(_GROUP)
    helpers = ceil_power(ceil_div(ways - 1, _SEARCHES))
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(keys))
    counts = map(arguments.count, (rows * length, run, ways, kept, run.bit_length()))
    spec = (*bind_operands((out, keys), arguments), _Search(helpers, ceil_div(ways - 1, helpers)), *counts)
    planner.launch("sort", _merge, spec, arguments, ceil_div(rows * length, size // helpers), size)


def _merge(out: Stored, keys: Source, search: _Search, *sizes: Value) -> None:
    items, run, ways, kept, halvings = sizes
    thread = ir.thread_id()
    length = keys.shape[1]
    width = ir.group_size() // search.helpers
    wanted = flat_id(ir.cast(ir.group_id(), items.dtype) * width + thread % width, items.dtype)
    item = ir.minimum(wanted, items - 1)
    helper = thread // width
    row, column = item // length, item % length
    own = keys[row, column]
    merged = column // run // ways
    mine = column // run % ways
    others = [helper * search.each + turn for turn in range(search.each)]
    others = [other + ir.cast(other >= mine, ir.i32) for other in others]
    starts = [ir.where(other < ways, ir.minimum((merged * ways + other) * run, length), length) for other in others]
    stops = [ir.minimum(start + run, length) for start in starts]
    places = [ir.Variable(start) for start in starts]
    # A key is used only in the round after its load. Within one, CUDA has the searches wait for one another.
    found = [ir.Variable(own) for _ in starts]
    for halving in ir.loop(halvings + 1, unroll=0):
        step = 1 << (halvings - halving)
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
