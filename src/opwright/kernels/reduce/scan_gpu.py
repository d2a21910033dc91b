"""Running sums along rows on a GPU. A team of threads takes a row a tile at a time, and reads it once.

Few long rows are cut into pieces, each of which starts from the running sum of the earlier ones' totals.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from opwright import ir
from opwright.ir import Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind_operands
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.map import flat_id, lane_group_item, lanes_for
from opwright.kernels.core.sources import Source, Stored

#: The vectors of a tile that one thread holds, and the most threads in a team.
_ROUNDS, _TEAM = 4, 256
#: The most tiles that a team takes in turn: of any row, and of one among enough to fill the device.
_FEW_TILES, _MANY_TILES = 4, 64
#: The most totals that a thread adds up from shared memory between two barriers.
_FAN = 8


class _Walk(NamedTuple):
    team: int
    lanes: int
    #: A piece has more than one tile.
    loops: bool
    #: It writes running sums, and not only each piece's total.
    running: bool


def plan_scan(planner: Planner, out: Stored, x: Source) -> None:
    """Of a matrix."""
    (rows, width), capabilities = x.shape, planner.capabilities
    lanes = lanes_for(capabilities, width, (out, x))
    size = planner.group_size(_TEAM)
    team = min(ceil_power(ceil_div(width, lanes * _ROUNDS)), size)
    tile = team * lanes * _ROUNDS
    length = width if width <= tile * (_MANY_TILES if rows >= capabilities.compute_units else _FEW_TILES) else tile
    pieces = ceil_div(width, length)

    def launch(target: Stored, sums: Stored | None, running: bool) -> None:
        arguments = Arguments(capabilities, largest_offset=sources.largest_offset(out, x), divisibility=lanes)
        counts = (arguments.count(rows * pieces), arguments.count(pieces), arguments.count(length, lanes))
        spec = (
            *bind_operands((target, x, sums), arguments),
            _Walk(team, lanes, length > tile, running),
            *counts,
        )
        planner.launch("scan", _kernel, spec, arguments, ceil_div(rows * pieces, size // team), size)

    if pieces == 1:
        launch(out, None, True)
        return
    totals, sums = (sources.scratch(arithmetic_type(out.dtype), (rows, pieces)) for _ in range(2))
    launch(totals[0], None, False)
    plan_scan(planner, sums[0], totals[1])
    launch(out, sums[1], True)


def _kernel(
    out: Stored, x: Source, sums: Source | None, walk: _Walk, items: Value, pieces: Value, length: Value
) -> None:
    team, lanes, loops, running = walk
    thread = ir.thread_id()
    width = x.shape[1]
    item, live = lane_group_item(team, items)
    row, piece = (item, ir.value_of(0)) if running and sums is None else (item // pieces, item % pieces)
    zero = ir.cast(0, arithmetic_type(out.dtype))
    carry = ir.Variable(zero if sums is None else ir.where(piece > 0, sums[row, ir.maximum(piece - 1, 0)], zero))
    for start in ir.loop(0, length, team * lanes * _ROUNDS, runs=True) if loops else [0]:
        first = flat_id(piece * length, length.dtype) + start + thread % team * lanes
        columns = [first + turn * team * lanes for turn in range(_ROUNDS)]
        places = [(row, ir.ramp(ir.assume(ir.minimum(column, width - lanes), 0), lanes)) for column in columns]
        vectors = [ir.where(column < width, ir.cast(x[at], zero.dtype), zero) for column, at in zip(columns, places)]
        own = [list(accumulate(ir.lane(vector, j) for j in range(lanes))) for vector in vectors]
        for column, at, terms, before, total in zip(columns, places, own, *_team_sums([x[-1] for x in own], team)):
            with ir.when(live & (column < width) & running):
                out[at] = ir.pack(terms) + (carry.value + before)
            carry.value += total
    with ir.when(live & (thread % team == 0) & (not running)):
        out[row, piece] = carry.value


def _team_sums(totals: Sequence[Value], team: int) -> tuple[Sequence[Value], Sequence[Value]]:
    """For each value, its sum over the earlier threads of the team, and over all of them."""
    earlier = [ir.cast(0, total.dtype) for total in totals]
    part = 1
    while part < team:
        exchanges = part < ir.capabilities().subgroup_size
        count = 2 if exchanges else min(team // part, _FAN)
        rank = ir.thread_id() // part % count
        if exchanges:
            others = [ir.shuffle_xor(total, part) for total in totals]
            earlier = [ir.where(rank > 0, a + b, a) for a, b in zip(earlier, others)]
            totals = [a + b for a, b in zip(totals, others)]
        else:
            for number, others in enumerate(_shared(totals, part, count)):
                earlier = [ir.where(rank > number, a + b, a) for a, b in zip(earlier, others)]
                totals = [a + b for a, b in zip(totals, others)] if number else others
        part *= count
    return earlier, totals


def _shared(values: Sequence[Value], part: int, count: int) -> list[list[Value]]:
    """Given that runs of `part` threads hold the same values, those of each of `count` neighbouring runs."""
    thread = ir.thread_id()
    n = len(values)
    array = ir.shared(values[0].dtype, ir.group_size() // part * n)
    with ir.when(thread % part == 0):
        array.store(thread // part * n, ir.pack(values))
    ir.barrier()
    runs = [array.load((thread // (part * count) * count + number) * n, n) for number in range(count)]
    ir.barrier()  # a loop may come round and write it again
    return [[ir.lane(run, j) for j in range(n)] for run in runs]
