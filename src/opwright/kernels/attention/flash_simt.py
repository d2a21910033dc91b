"""Attention on any GPU. A group takes one query of a few heads over a piece of the keys, with a running softmax.

A team of its threads spans the head's dimension, and each team takes different keys. Every thread sums its columns for
all the heads, but does the softmax of only one. It lists the heads by their xor with that one, so that what it
hands to another thread has a fixed place in both their lists.
"""

from collections.abc import Sequence
from functools import reduce
from math import gcd, inf
from typing import NamedTuple

from opwright import ir
from opwright.ir import Int, Value, math
from opwright.kernels.attention import flash_mma, flash_wgmma
from opwright.kernels.attention.problem import MOST_PIECES, Attention, finite, piece_bounds, plan_merge
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.core.sources import At, Source

_GROUP_SIZE = 256
_GROUPS_PER_PROCESSOR = 4
#: Keys that a team takes in a round, and the most heads that share them.
_KEYS = 4
_HEADS = 4
#: Up to this many keys, the launch that merges pieces costs more than it saves.
_UNCUT_KEYS = 512
#: A query is worth a group for each run of this many keys.
_GROUP_KEYS = 128


class _Shape(NamedTuple):
    team: int
    lanes: int
    heads: int
    pieces: int


def plan(planner: Planner, problem: Attention) -> None:
    if flash_wgmma.plan(planner, problem) or flash_mma.plan(planner, problem):
        return
    capabilities = planner.capabilities
    dim = problem.q.shape[-1]
    width = problem.v.shape[-1]
    size = planner.group_size(_GROUP_SIZE)
    lanes = gcd(dim, width, 8)
    team = min(ceil_power(max(dim, width) // lanes), 32, size)
    size = max(team, min(size, floor_power(capabilities.shared_bytes // 8 // (width + 1)) * team))
    room = (capabilities.shared_bytes // 4 - 16 * size // capabilities.subgroup_size) // (size // team * (width + 1))
    # Heads share what they load, but one group for each is quicker until there are enough groups anyway.
    wanted = _GROUPS_PER_PROCESSOR * capabilities.compute_units
    keys = problem.k.shape[-2]
    spare = problem.rows * max(8, keys // _GROUP_KEYS) // wanted
    most = min(_HEADS, ceil_power(problem.share), team, room, 512 // max(dim, width), spare)
    heads = floor_power(max(1, most)) if team <= capabilities.subgroup_size else 1
    items = problem.rows // problem.share * ceil_div(problem.share, heads)
    if heads > 1 and room >= 2 * heads and keys > _UNCUT_KEYS and items * MOST_PIECES <= capabilities.compute_units:
        size = planner.group_size(2 * size)  # more pieces would fill the device too, but take longer to merge
    pieces, partial = problem.cut(items, wanted if keys > _UNCUT_KEYS else 1, size // team * _KEYS)
    arguments, bound = problem.bind(planner)
    planner.launch("attention", _kernel, (bound, _Shape(team, lanes, heads, pieces)), arguments, items * pieces, size)
    plan_merge(planner, problem, partial)


def _starts(width: int, shape: _Shape) -> list[Value]:
    """The first column of each of this thread's runs of a row. The last may lie past the end."""
    step = shape.team * shape.lanes
    return [ir.thread_id() % shape.team * shape.lanes + step * at for at in range(ceil_div(width, step))]


def _row(source: Source, at: At, shape: _Shape) -> list[Value]:
    width = source.shape[-1]
    runs = []
    for start in _starts(width, shape):
        run = ir.cast(source[(*at, ir.ramp(ir.minimum(start, width - shape.lanes), shape.lanes))], ir.f32)
        runs.append(ir.splat(ir.where(start < width, run, 0.0), shape.lanes))
    return runs


def _prefetch(source: Source, rows: Sequence[At], shape: _Shape) -> None:
    for at in rows:
        for start in _starts(source.shape[-1], shape):
            source.prefetch((*at, start))


def _dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = ir.value_of(0.0)
    for a, b in zip(left, right):
        for lane in range(a.lanes):
            total = ir.mad(ir.lane(a, lane), ir.lane(b, lane), total)
    return total


def _own_head(shape: _Shape) -> Value:
    return ir.thread_id() // (shape.team // shape.heads) % shape.heads


def _of_each_head(own: Value, shape: _Shape) -> list[Value]:
    """Given a value of this thread's head, those of all the heads in its list."""
    return [own, *(ir.shuffle_xor(own, place * (shape.team // shape.heads)) for place in range(1, shape.heads))]


def _own_share(sums: Sequence[Value], team: int) -> Value:
    """Hand the other heads' sums to their threads and take this head's from them, in half the list at a time."""
    while half := len(sums) // 2:
        team //= 2
        sums = [kept + ir.shuffle_xor(arguments, team) for kept, arguments in zip(sums[:half], sums[half:])]
    return sums[0]


def _kernel(problem: Attention, shape: _Shape) -> None:
    q = problem.q
    k = problem.k
    v = problem.v
    teams = ir.group_size() // shape.team
    grid = (*k.shape[:-2], q.shape[-2], ceil_div(problem.share, shape.heads), shape.pieces)
    *batch, key_head, query, chunk, piece = views.unravel(ir.group_id(), grid)
    first = key_head * problem.share + chunk * shape.heads
    # The last group of a key head may have too few heads, and then repeats one.
    heads = ir.minimum(problem.share - chunk * shape.heads, shape.heads) if problem.share % shape.heads else shape.heads
    places = [(*batch, first + ir.minimum(_own_head(shape) ^ at, heads - 1), query) for at in range(shape.heads)]
    queries = [_row(q, at, shape) for at in places]
    start, stop = piece_bounds(problem.visible(query), piece, shape.pieces, teams * _KEYS)
    top, weight_sum = ir.Variable(-inf), ir.Variable(0.0)
    totals = [[ir.Variable(0.0, shape.lanes) for _ in _starts(v.shape[-1], shape)] for _ in places]

    def keys_from(base: Value) -> list[Value]:
        return [base + teams * at + ir.thread_id() // shape.team for at in range(_KEYS)]

    def rows_from(base: Value) -> list[At]:
        return [(*batch, key_head, ir.assume(ir.minimum(key, stop - 1), 0)) for key in keys_from(base)]

    for base in ir.loop(start, stop, teams * _KEYS):
        if shape.heads > 1 and shape.pieces > 1:  # too few such threads fit on a processor to hide the wait for memory
            _prefetch(k, rows_from(base + teams * _KEYS), shape)
            _prefetch(v, rows_from(base), shape)
        key_rows, value_rows = ([_row(source, at, shape) for at in rows_from(base)] for source in (k, v))
        shares = [_own_share([_dot(mine, row) for mine in queries], shape.team) for row in key_rows]
        products = ir.sum_lane_group(shares, shape.team // shape.heads)
        logits = [problem.logit((*places[0], key), product, stop) for key, product in zip(keys_from(base), products)]
        factors = [_of_each_head(factor, shape) for factor in _absorb(logits, top, weight_sum)]
        for parts, (fade, *weights) in zip(totals, zip(*factors)):
            for number, part in enumerate(parts):
                part.value *= fade
                for weight, row in zip(weights, value_rows):
                    part.value = ir.mad(weight, row[number], part.value)
    _merge_teams(problem, shape, (*batch, first, query), heads, piece, top.value, weight_sum.value, totals)


def _absorb(logits: list[Value], top: ir.Variable, weight_sum: ir.Variable) -> list[Value]:
    """Take logits into a running softmax. Returns the factor for the sums so far, and then the logits' weights."""
    before = top.value
    for logit in logits:
        top.value = ir.maximum(logit, top.value)
    shift = finite(top.value)
    fade = math.exp_nonpositive(before - shift)
    weights = [math.exp_nonpositive(logit - shift) for logit in logits]
    weight_sum.value = ir.mad(weight_sum.value, fade, sum(weights[1:], weights[0]))
    return [fade, *weights]


def _merge_teams(
    problem: Attention,
    shape: _Shape,
    first: At,
    live_heads: Int,
    piece: Value,
    top: Value,
    weight_sum: Value,
    totals: list[list[ir.Variable]],
) -> None:
    width = problem.v.shape[-1]
    size = ir.group_size()
    heads = shape.heads
    own = _own_head(shape)
    teams, team = size // shape.team, ir.thread_id() // shape.team
    tops = [ir.where(own == head, top, -inf) for head in range(heads)]
    largest = ir.reduce_lane_group(tops, lambda a, b: list(map(ir.maximum, a, b)), size)

    def largest_of(head: Value) -> Value:
        return reduce(lambda found, at: ir.where(head == at, largest[at], found), range(1, heads), largest[0])

    values, weights = ir.shared(ir.f32, teams * heads * width), ir.shared(ir.f32, teams * heads)
    fades = _of_each_head(math.exp_nonpositive(top - finite(largest_of(own))), shape)
    with ir.when(ir.thread_id() % (shape.team // heads) == 0):
        weights[team * heads + own] = weight_sum * fades[0]
    for place, (fade, parts) in enumerate(zip(fades, totals)):
        for start, part in zip(_starts(width, shape), parts):
            with ir.when(start < width):
                values.store((team * heads + (own ^ place)) * width + start, part.value * fade)
    ir.barrier()
    for item in ir.loop(ir.thread_id(), live_heads * width, size):
        head = item // width
        total = ir.Variable(0.0)
        weight = ir.Variable(0.0)
        for other in ir.loop(teams, unroll=16):
            total.value += values[other * heads * width + item]
            weight.value += weights[other * heads + head]
        at = (*first[:-2], first[-2] + head, first[-1])
        problem.put(at, piece, item % width, total.value, largest_of(head), weight.value)
