"""Attention on any GPU. A group takes one query of a few heads over a piece of the keys, with a running softmax.

A team of its threads spans the head's dimension, and each team takes different keys.
"""

from collections.abc import Sequence
from math import gcd, inf
from typing import NamedTuple

from opwright import ir
from opwright.ir import Value, math
from opwright.kernels import attention_panels, attention_tiles, views
from opwright.kernels.attention import Attention, finite, piece_bounds, plan_merge
from opwright.kernels.launch import Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.sources import At, Source

_GROUP_SIZE = 256
_GROUPS_PER_PROCESSOR = 4
#: Keys that a team takes in a round, and the most heads that share them.
_KEYS = 4
_HEADS = 4
#: Up to this many keys, the launch that merges pieces costs more than it saves.
_UNCUT_KEYS = 512


class _Shape(NamedTuple):
    team: int
    lanes: int
    heads: int
    keys: int
    pieces: int


def plan(planner: Planner, problem: Attention) -> None:
    if attention_panels.plan(planner, problem) or attention_tiles.plan(planner, problem):
        return
    capabilities, dim, width = planner.capabilities, problem.q.shape[-1], problem.v.shape[-1]
    size, lanes = planner.group_size(_GROUP_SIZE), gcd(dim, width, 8)
    team = min(ceil_power(max(dim, width) // lanes), 32, size)
    size = max(team, min(size, floor_power(capabilities.shared_bytes // 8 // (width + 1)) * team))
    room = (capabilities.shared_bytes // 4 - 16 * size // capabilities.subgroup_size) // (size // team * (width + 1))
    # Heads share what they load, but one group for each is quicker until there are enough groups anyway.
    wanted = _GROUPS_PER_PROCESSOR * capabilities.processors
    heads = problem.heads_together(min(_HEADS, room, 512 // max(dim, width), problem.rows * 8 // wanted))
    items = problem.rows // heads
    pieces, partial = problem.cut(items, wanted if problem.k.shape[-2] > _UNCUT_KEYS else 1, size // team * _KEYS)
    given, bound = problem.arguments(planner)
    planner.launch(
        "attention", _kernel, (bound, _Shape(team, lanes, heads, _KEYS, pieces)), given, items * pieces, size
    )
    plan_merge(planner, problem, partial)


def _starts(width: int, shape: _Shape) -> list[Value]:
    """The first column of each of this thread's runs of a row. The last may lie past the end."""
    step = shape.team * shape.lanes
    return [ir.thread_id() % shape.team * shape.lanes + step * at for at in range(ceil_div(width, step))]


def _row(source: Source, at: At, shape: _Shape) -> list[Value]:
    width, runs = source.shape[-1], []
    for start in _starts(width, shape):
        run = ir.cast(source[(*at, ir.ramp(ir.minimum(start, width - shape.lanes), shape.lanes))], ir.f32)
        runs.append(ir.splat(ir.where(start < width, run, 0.0), shape.lanes))
    return runs


def _dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = ir.value_of(0.0)
    for a, b in zip(left, right):
        for lane in range(a.lanes):
            total = ir.mad(ir.lane(a, lane), ir.lane(b, lane), total)
    return total


def _kernel(problem: Attention, shape: _Shape) -> None:
    q, k, v, teams = problem.q, problem.k, problem.v, ir.group_size() // shape.team
    grid = (*k.shape[:-2], q.shape[-2], problem.share // shape.heads, shape.pieces)
    *batch, key_head, query, chunk, piece = views.unravel(ir.group_id(), grid)
    first = key_head * problem.share + chunk * shape.heads
    places = [(*batch, first + head, query) for head in range(shape.heads)]
    queries = [_row(q, at, shape) for at in places]
    start, stop = piece_bounds(problem.visible(query), piece, shape.pieces, teams * shape.keys)
    tops, sums = ([ir.Variable(empty) for _ in places] for empty in (-inf, 0.0))
    totals = [[ir.Variable(0.0, shape.lanes) for _ in _starts(v.shape[-1], shape)] for _ in places]
    for base in ir.loop(start, stop, teams * shape.keys):
        keys = [base + teams * at + ir.thread_id() // shape.team for at in range(shape.keys)]
        rows = [(*batch, key_head, ir.assume(ir.minimum(key, stop - 1), 0)) for key in keys]
        key_rows, value_rows = ([_row(source, at, shape) for at in rows] for source in (k, v))
        for at, mine, top, weight_sum, parts in zip(places, queries, tops, sums, totals):
            products = [_dot(mine, row) for row in key_rows]
            products = list(ir.reduce_team(products, lambda a, b: [x + y for x, y in zip(a, b)], shape.team))
            logits = [problem.logit((*at, key), product, stop) for key, product in zip(keys, products)]
            _absorb(logits, value_rows, top, weight_sum, parts)
    _merge_teams(problem, shape, (*batch, first, query), piece, tops, sums, totals)


def _absorb(
    logits: list[Value], values: list[list[Value]], top: ir.Variable, weight_sum: ir.Variable, parts: list[ir.Variable]
) -> None:
    before = top.value
    for logit in logits:
        top.value = ir.maximum(logit, top.value)
    shift = finite(top.value)
    fade, weights = math.exp_nonpositive(before - shift), [math.exp_nonpositive(logit - shift) for logit in logits]
    weight_sum.value = ir.mad(weight_sum.value, fade, sum(weights[1:], weights[0]))
    for number, part in enumerate(parts):
        part.value *= fade
        for weight, row in zip(weights, values):
            part.value = ir.mad(weight, row[number], part.value)


def _merge_teams(
    problem: Attention,
    shape: _Shape,
    first: At,
    piece: Value,
    tops: list[ir.Variable],
    sums: list[ir.Variable],
    totals: list[list[ir.Variable]],
) -> None:
    width, size, heads = problem.v.shape[-1], ir.group_size(), shape.heads
    teams, team = size // shape.team, ir.thread_id() // shape.team
    largest = ir.reduce_team([top.value for top in tops], lambda a, b: list(map(ir.maximum, a, b)), size)
    values, weights = ir.shared(ir.f32, teams * heads * width), ir.shared(ir.f32, teams * heads)
    for head in range(heads):
        fade = math.exp_nonpositive(tops[head].value - finite(largest[head]))
        with ir.when(ir.thread_id() % shape.team == 0):
            weights[team * heads + head] = sums[head].value * fade
        for start, part in zip(_starts(width, shape), totals[head]):
            with ir.when(start < width):
                values.store((team * heads + head) * width + start, part.value * fade)
    ir.barrier()
    for item in ir.loop(ir.thread_id(), heads * width, size):
        mine, top = item // width, largest[0]
        for head in range(1, heads):
            top = ir.where(mine == head, largest[head], top)
        total, weight = ir.Variable(0.0), ir.Variable(0.0)
        for other in ir.loop(teams, unroll=16):
            total.value += values[other * heads * width + item]
            weight.value += weights[other * heads + mine]
        problem.put((*first[:-2], first[-2] + mine, first[-1]), piece, item % width, total.value, top, weight.value)
