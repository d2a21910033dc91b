"""Prefix sum (inclusive scan), or the scan of another monoid, along rows on a GPU.

A lane group takes a row one tile at a time, and reads it once. Each thread scans its own vectors in registers, the
threads' totals are scanned by warp shuffles and then through shared memory, and a carry goes on to the next tile.

Few long rows use reduce-then-scan, which reads them twice: one launch sums each split, those sums are scanned, and the
last launch starts each split from its prefix.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from opwright import ir
from opwright.ir import Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.map import flat_id, lane_group_item, lanes_for
from opwright.kernels.core.sources import Source, Stored
from opwright.kernels.reduce.scan_blocked import MONOIDS
from opwright.sizes import ample, is_open, typical

#: The most totals that a thread adds up from shared memory between two barriers.
_RADIX = 8

#: An open width that was traced short is split from here on, which bounds the length of a running sum.
_MOST_UNSPLIT = 1 << 20


class _Tiling(NamedTuple):
    threads: int
    lanes: int
    #: A split has more than one tile.
    loops: bool
    #: If not, the kernel writes only each split's total.
    writes_scan: bool
    monoid: str


def plan_scan(planner: Planner, out: Stored, x: Source, monoid: str) -> None:
    """`x` and `out` are [rows, columns]."""
    capabilities = planner.capabilities
    rows, width = x.shape
    lanes = lanes_for(capabilities, width, (out, x))
    size = planner.group_size(tuning.SCAN_GPU_GROUP_SIZE)
    threads = min(ceil_power(ceil_div(ample(width), lanes * tuning.SCAN_GPU_VECTORS)), size)
    tile = threads * lanes * tuning.SCAN_GPU_VECTORS
    full = typical(rows) >= capabilities.compute_units
    whole = typical(width) <= tile * (tuning.SCAN_GPU_MAX_TILES_WHEN_FULL if full else tuning.SCAN_GPU_MAX_TILES)
    length = width if whole and width <= _MOST_UNSPLIT else tile
    splits = ceil_div(width, length)

    def launch(target: Stored, sums: Stored | None, writes_scan: bool) -> None:
        arguments = Arguments(capabilities, largest_offset=sources.largest_offset(out, x), divisibility=lanes)
        counts = (arguments.count(rows * splits), arguments.count(splits), arguments.count(length, lanes))
        tiling = _Tiling(threads, lanes, is_open(length) or length > tile, writes_scan, monoid)
        spec = (*bind_operands((target, x, sums), arguments), tiling, *counts)
        planner.launch("scan", _kernel, spec, arguments, ceil_div(rows * splits, size // threads), size)

    if splits == 1:
        launch(out, None, True)
        return
    totals, sums = (sources.scratch(arithmetic_type(out.dtype), (rows, splits)) for _ in range(2))
    launch(totals[0], None, False)
    plan_scan(planner, sums[0], totals[1], monoid)
    launch(out, sums[1], True)


def _kernel(
    out: Stored, x: Source, sums: Source | None, tiling: _Tiling, items: Value, splits: Value, length: Value
) -> None:
    threads, lanes, loops, writes_scan, monoid = tiling
    combine, identity = MONOIDS[monoid]
    thread = ir.thread_id()
    width = x.shape[1]
    item, live = lane_group_item(threads, items)
    row, split = (item, ir.value_of(0)) if writes_scan and sums is None else (item // splits, item % splits)
    empty = ir.cast(identity, arithmetic_type(out.dtype))
    carry = ir.Variable(empty if sums is None else ir.where(split > 0, sums[row, ir.maximum(split - 1, 0)], empty))
    for start in ir.loop(0, length, threads * lanes * tuning.SCAN_GPU_VECTORS, runs=True) if loops else [0]:
        first = flat_id(split * length, length.dtype) + start + thread % threads * lanes
        columns = [first + number * threads * lanes for number in range(tuning.SCAN_GPU_VECTORS)]
        places = [(row, ir.ramp(ir.assume(ir.minimum(column, width - lanes), 0), lanes)) for column in columns]
        vectors = [ir.where(column < width, ir.cast(x[at], empty.dtype), empty) for column, at in zip(columns, places)]
        thread_scans = [list(accumulate((ir.lane(vector, j) for j in range(lanes)), combine)) for vector in vectors]
        for column, at, terms, prefix, total in zip(
            columns, places, thread_scans, *exclusive_scan([x[-1] for x in thread_scans], threads, monoid)
        ):
            with ir.when(live & (column < width) & writes_scan):
                out[at] = combine(ir.pack(terms), combine(carry.value, prefix))
            carry.value = combine(carry.value, total)
    with ir.when(live & (thread % threads == 0) & (not writes_scan)):
        out[row, split] = carry.value


def exclusive_scan(totals: Sequence[Value], threads: int, monoid: str) -> tuple[Sequence[Value], Sequence[Value]]:
    """For each value, its sum over the earlier threads of the lane group, and over all of them."""
    combine, identity = MONOIDS[monoid]
    prefixes = [ir.cast(identity, total.dtype) for total in totals]
    part = 1
    while part < threads:
        by_shuffle = part < ir.capabilities().subgroup_size
        count = 2 if by_shuffle else min(threads // part, _RADIX)
        rank = ir.thread_id() // part % count
        if by_shuffle:
            others = [ir.shuffle_xor(total, part) for total in totals]
            prefixes = [ir.where(rank > 0, combine(a, b), a) for a, b in zip(prefixes, others)]
            totals = [combine(a, b) for a, b in zip(totals, others)]
        else:
            for number, others in enumerate(_gather_through_shared(totals, part, count)):
                prefixes = [ir.where(rank > number, combine(a, b), a) for a, b in zip(prefixes, others)]
                totals = [combine(a, b) for a, b in zip(totals, others)] if number else others
        part *= count
    return prefixes, totals


def _gather_through_shared(values: Sequence[Value], part: int, count: int) -> list[list[Value]]:
    """Each run of `part` threads holds one set of values. Returns the sets of `count` neighbouring runs."""
    thread = ir.thread_id()
    n = len(values)
    array = ir.shared(values[0].dtype, ir.group_size() // part * n)
    with ir.when(thread % part == 0):
        array.store(thread // part * n, ir.pack(values))
    ir.barrier()
    runs = [array.load((thread // (part * count) * count + number) * n, n) for number in range(count)]
    ir.barrier()  # the next iteration of a loop may write the array again
    return [[ir.lane(run, j) for j in range(n)] for run in runs]
