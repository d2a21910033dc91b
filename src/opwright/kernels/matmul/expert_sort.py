"""The counting sort that makes a mixture of experts a grouped GEMM. `experts.py` has the terms.

Pairs are sorted into tiles that each belong to one expert, whose weights are then read once for a whole tile. Only the
pairs' numbers are sorted: a GEMM gathers its rows of `x` as it loads them, and scatters its results as it stores them.
"""

from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import At, Indexed, Source, Stored
from opwright.kernels.matmul.experts import Routing, expert_of
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.reduce.scan_gpu import exclusive_scan
from opwright.sizes import typical


class Grouping(NamedTuple):
    """The pairs, sorted into tiles."""

    #: For each tile: its expert, where its pairs begin in `order`, and how many it has, which may be none.
    tiles: Source
    #: The pairs, by expert.
    order: Source
    #: The most pairs in a tile.
    rows: int
    experts: Any
    fan_out: Any

    @property
    def count(self) -> Any:
        return self.tiles.shape[0]

    def bind(self, arguments: Arguments) -> "Grouping":
        tiles, order, experts, fan_out = bind_operands((self.tiles, self.order, self.experts, self.fan_out), arguments)
        return Grouping(tiles, order, self.rows, experts, fan_out)

    def tile(self, number: Int) -> "Tile":
        expert, first, height = (self.tiles[number, field] for field in range(3))
        last_expert = ir.value_of(self.experts).high - 1
        return Tile(self, ir.assume(expert, 0, last_expert), flat_id(first, ir.i32), ir.assume(height, 0, self.rows))


class Tile(NamedTuple):
    """One tile of a grouping, in a kernel."""

    grouping: Grouping
    expert: Value
    first: Value
    height: Value

    def pair(self, row: Int) -> Value:
        """The row of the result for a row of the tile, which must be below its height."""
        return flat_id(self.grouping.order[self.first + row], ir.i32)

    def token(self, row: Int) -> Value:
        """The same for the row of `x`."""
        fan_out: Int = self.grouping.fan_out
        return self.pair(row) // fan_out

    def inputs(self, x: Source) -> Matrix:
        """Its rows of `x`. It must not be empty."""
        return Matrix(x, (), ir.assume(self.height, 1), k_span=(0, x.shape[-1]), lookup=self.token)

    def results(self, target: Source) -> Matrix:
        return Matrix(target, (), ir.assume(self.height, 1), lookup=self.pair)


def plan_sort(planner: Planner, routing: Routing, rows: int, places: Stored | None = None) -> Grouping:
    """Sort into tiles of up to `rows` pairs. `places` gets each pair's row among all the tiles' rows.

    An expert's first tile is its own number plus the whole tiles that the earlier experts' pairs would fill. That
    leaves room for any routing, and takes no sum over experts, so one launch sorts with a workgroup for each.
    """
    pairs = routing.pairs
    tiles_target, tiles = sources.scratch(ir.i32, (pairs // rows + routing.experts, 3))
    order_target, order = sources.scratch(ir.i32, (pairs,))
    operands = (routing.expert_ids, routing.experts, tiles_target, order_target, places)
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(*operands))
    pairs_each, largest = tuning.EXPERT_SORT_GPU_GROUP
    wanted = min(max(32, ceil_power(ceil_div(typical(pairs), pairs_each))), largest)
    size = 1 if planner.capabilities.is_cpu else planner.group_size(wanted)
    planner.launch("sort", _sort, (*bind_operands(operands, arguments), rows), arguments, routing.experts, size)
    return Grouping(tiles, order, rows, routing.experts, routing.fan_out)


def _sort(expert_ids: Source, experts: Int, tiles: Stored, order: Stored, places: Stored | None, rows: int) -> None:
    expert = ir.group_id()
    threads = ir.group_size()
    own_pairs = (ir.thread_id(), expert_ids.shape[0], threads)
    earlier = ir.Variable(0)
    own = ir.Variable(0)
    for pair in ir.loop(*own_pairs, unroll=8):
        found = expert_of(expert_ids[pair], experts)
        earlier.value += ir.cast(found < expert, ir.i32)
        own.value += ir.cast(found == expert, ir.i32)
    prefixes, totals = exclusive_scan([earlier.value, own.value], threads, "sum")
    first, count = (flat_id(total, ir.i32) for total in totals)
    first_tile = first // rows + expert
    rank = ir.Variable(prefixes[1])
    with ir.when(own.value > 0):
        for pair in ir.loop(*own_pairs, unroll=4):
            with ir.when(expert_of(expert_ids[pair], experts) == expert):
                order[first + rank.value] = pair
                if places is not None:
                    places[pair] = first_tile * rows + rank.value
                rank.value += 1
    for number in ir.loop(ir.thread_id(), (first + count) // rows - first // rows + 1, threads):
        height = ir.clamp(count - number * rows, 0, rows)
        # Empty tiles all name one expert, so a GEMM that does not skip them finds their weights in its cache.
        for at, value in enumerate((ir.where(height > 0, expert, 0), first + number * rows, height)):
            tiles[first_tile + number, at] = value


def sorted_rows(x: Source, grouping: Grouping) -> Source:
    """[tiles, rows, K], padded with copies of other rows, for a GEMM that cannot gather."""
    shape = (grouping.count, grouping.rows, x.shape[-1])
    return Indexed(x.dtype, shape, Formula(_sorted_row), (x, grouping.tiles, grouping.order, grouping.fan_out))


def _sorted_row(at: At, x: Source, tiles: Source, order: Source, fan_out: Int) -> Value:
    pair = order[ir.clamp(tiles[at[0], 1] + at[1], 0, order.shape[0] - 1)]
    return x[flat_id(pair, ir.i32) // fan_out, at[2]]


def unsorted_rows(results: Source, places: Source) -> Source:
    """[pairs, 1, N], from the results of all the tiles' rows."""
    shape = (*places.shape, 1, results.shape[-1])
    return Indexed(results.dtype, shape, Formula(_unsorted_row), (results, places))


def _unsorted_row(at: At, results: Source, places: Source) -> Value:
    return results[flat_id(places[at[0]], ir.i32), at[2]]
