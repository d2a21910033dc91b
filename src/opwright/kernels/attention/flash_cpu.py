"""Attention on a CPU, a block of keys at a time with a running softmax.

With many queries the lanes of a vector are queries, so nothing is summed across lanes. With few they run along the
head's dimension, and the keys are cut into pieces for the threads.
"""

from collections.abc import Iterator
from math import gcd, inf, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value, math
from opwright.kernels.attention.problem import Attention, finite, piece_bounds, plan_merge
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div, floor_power
from opwright.kernels.core.map import flat_id, last_vector
from opwright.kernels.core.sources import LINE_BYTES, At, Source
from opwright.kernels.core.transpose import sum_each, transpose

_KEYS = 64
#: The most heads of one query that share what a task loads.
_HEADS = 4
#: Vectors of queries in a strip.
_VECTORS = 3
#: The most columns of queries and results in all the strips of a task, which then fit the second-level cache.
_STRIP_COLUMNS = 1024


def plan(planner: Planner, problem: Attention) -> None:
    capabilities = planner.capabilities
    queries, dim = problem.q.shape[-2:]
    width = problem.v.shape[-1]
    lanes = gcd(dim, width, capabilities.vector_lanes)
    together = problem.share * queries
    if lanes < 4 or (together >= capabilities.vector_lanes and queries > 1):
        arguments, bound = problem.bind(planner)
        items = prod(problem.k.shape[:-2])
        strips = ceil_div(together, _VECTORS * capabilities.vector_lanes)
        wanted = (12 if problem.causal else 6) * capabilities.compute_units  # causal tasks differ in length
        tasks = ceil_div(strips, max(1, min(_most_strips(dim, width), items * strips // wanted)))
        counts = (arguments.count(tasks), arguments.count(ceil_div(strips, tasks)))
        planner.launch("attention", _many, (bound, *counts), arguments, items * tasks)
        return
    heads = max(count for count in range(1, _HEADS + 1) if problem.share % count == 0)
    pieces, partial = problem.cut(problem.rows // heads, 2 * capabilities.compute_units, 128)
    arguments, bound = problem.bind(planner)
    planner.launch("attention", _few, (bound, heads, lanes, pieces), arguments, problem.rows // heads * pieces)
    plan_merge(planner, problem, partial)


def _most_strips(dim: int, width: int) -> int:
    return max(1, _STRIP_COLUMNS // (dim + width))


def _few(problem: Attention, heads: int, lanes: int, pieces: int) -> None:
    q, k, v = problem.q, problem.k, problem.v
    grid = (*k.shape[:-2], problem.share // heads, q.shape[-2], pieces)
    *batch, key_head, chunk, query, piece = views.unravel(ir.group_id(), grid)
    first = key_head * problem.share + chunk * heads
    visible = problem.visible(query)
    start, stop = piece_bounds(visible, piece, pieces, lanes)
    queries = ir.private(ir.f32, heads * q.shape[-1])
    for head in ir.loop(heads):
        _copy_row(q, (*batch, first + head, query), queries, head * q.shape[-1])
    products, weights = ir.private(ir.f32, heads * lanes * lanes), ir.private(ir.f32, heads * lanes)
    tops, sums, fades = (ir.private(ir.f32, heads * count) for count in (1, lanes, 1))
    tops.store(0, ir.splat(-inf, heads))
    sums.store(0, ir.splat(0.0, heads * lanes))
    columns = range(0, v.shape[-1], lanes)
    totals = [[ir.Variable(0.0, lanes) for _ in columns] for _ in range(heads)]

    def row(source: Source, key: Value) -> list[Value]:
        at = (*batch, key_head, ir.assume(ir.minimum(key, stop - 1), 0))
        return [ir.cast(source[(*at, ir.ramp(c, lanes))], ir.f32) for c in range(0, source.shape[-1], lanes)]

    for base in ir.loop(start, stop, lanes):
        for key in ir.loop(lanes):
            for source in (k, v):
                _prefetch_row(source, (*batch, key_head, base + key + lanes))
            vectors = row(k, base + key)
            for number in range(heads):
                total = ir.splat(0.0, lanes)
                for at, vector in enumerate(vectors):
                    total = ir.mad(queries.load(number * q.shape[-1] + at * lanes, lanes), vector, total)
                products.store((number * lanes + key) * lanes, total)
        for head in ir.loop(heads):
            product = sum_each([products.load((head * lanes + at) * lanes, lanes) for at in range(lanes)])
            logits = problem.logit((*batch, first + head, query, ir.ramp(base, lanes)), product, stop)
            before = tops[head]
            tops[head] = top = ir.maximum(ir.reduce_lanes(logits, ir.maximum), before)
            fades[head] = fade = math.exp_nonpositive(before - finite(top))
            weight = math.exp_nonpositive(logits - finite(top))
            weights.store(head * lanes, weight)
            sums.store(head * lanes, ir.mad(sums.load(head * lanes, lanes), fade, weight))
        for number, parts in enumerate(totals):
            for part in parts:
                part.value *= fades[number]
        for key in ir.loop(ir.minimum(lanes, stop - base)):
            vectors = row(v, base + key)
            for number, parts in enumerate(totals):
                for part, vector in zip(parts, vectors):
                    part.value = ir.mad(weights[number * lanes + key], vector, part.value)
    for number, parts in enumerate(totals):
        weight = ir.reduce_lanes(sums.load(number * lanes, lanes), Value.__add__)
        for column, part in zip(columns, parts):
            problem.put(
                (*batch, first + number, query), piece, ir.ramp(column, lanes), part.value, tops[number], weight
            )


def _columns(width: int) -> Iterator[Value]:
    lanes = min(ir.capabilities().vector_lanes, floor_power(width))
    for column in ir.loop(0, width, lanes):
        yield ir.ramp(last_vector(column, width, lanes), lanes)


def _copy_row(source: Source, at: At, array: Array, start: Value) -> None:
    for column in _columns(source.shape[-1]):
        array[start + column] = source[(*at, column)]


def _prefetch_row(source: Source, at: At, width: int = 0) -> None:
    for column in range(0, width or source.shape[-1], LINE_BYTES // source.dtype.itemsize):
        source.prefetch((*at, column))


def _many(problem: Attention, tasks: Value, strips: Value) -> None:
    """A task's rows are (query, head) pairs that share a key head. Its strips of them share each copy of some keys.

    A strip's arrays are all [something][row].
    """
    q = problem.q
    k = problem.k
    v = problem.v
    lanes = ir.capabilities().vector_lanes
    dim = q.shape[-1]
    width = v.shape[-1]
    block = _VECTORS * lanes
    height = _tile_height()
    deep, wide = (ceil_div(extent, max(lanes, height)) * max(lanes, height) for extent in (dim, width))
    most = _most_strips(dim, width)
    last = ir.assume(q.shape[-2] * problem.share - 1, 0)
    *batch, key_head, number = views.unravel(ir.group_id(), (*k.shape[:-2], tasks))
    first = flat_id((tasks - 1 - number) * strips * block, ir.i32)  # the longest first, so that threads finish together
    rows = ir.assume(ir.minimum(strips * block, last + 1 - first), 1, most * block)
    strips = (rows + block - 1) // block

    def place(row: Value) -> At:
        row = ir.minimum(first + row, last)
        return (*batch, key_head * problem.share + row % problem.share, row // problem.share)

    def look_ahead(source: Source, base: Value, share: Value, shares: Value) -> None:
        for key in ir.loop(share, _KEYS, shares):
            _prefetch_row(source, (*batch, key_head, base + _KEYS + key))

    keys, values = (ir.private(ir.f32, _KEYS * pitch) for pitch in (deep, wide))
    queries, totals, tops, sums = (ir.private(ir.f32, most * count * block) for count in (deep, wide, 1, 1))
    scores, fades = (ir.private(ir.f32, count * block) for count in (_KEYS, 1))
    for row in ir.loop(0, strips * block, lanes):
        tops.store(row, ir.splat(-inf, lanes))
        sums.store(row, ir.splat(0.0, lanes))
        for at in ir.loop(lanes):
            _prefetch_row(q, place(row + at + lanes))
            _copy_row(q, place(row + at), keys, at * deep)
        for column in ir.loop(0, dim, lanes):
            _turn(keys, column, deep, queries, (row // block * deep + column) * block + row % block, block)
    for item in ir.loop(0, strips * wide * block, lanes):
        totals.store(item, ir.splat(0.0, lanes))

    stop = problem.visible(place(rows - 1)[-1])
    for base in ir.loop(0, stop, _KEYS):
        for key in ir.loop(ir.minimum(_KEYS, stop - base)):
            _copy_row(k, (*batch, key_head, base + key), keys, key * deep)
            _copy_row(v, (*batch, key_head, base + key), values, key * wide)
        for strip in ir.loop(strips):
            top = strip * block
            count = ir.minimum(_KEYS, problem.visible(place(top + block - 1)[-1]) - base)
            with ir.when(count > 0):
                for key in ir.loop(0, count, height):
                    look_ahead(k, base, key // height * strips + strip, _KEYS // height * strips)
                    _tile(scores, key, None, dim, _Left(keys, key * deep, deep, 1), queries, top * deep)
                places = [place(ir.ramp(top + offset, lanes)) for offset in range(0, block, lanes)]
                _soften(problem, places, base, count, top, (scores, tops, sums, fades))
                for column in ir.loop(0, width, height):
                    look_ahead(v, base, column // height * strips + strip, ceil_div(width, height) * strips)
                    _tile(totals, strip * wide + column, fades, count, _Left(values, column, 1, wide), scores, 0)

    for row in ir.loop(0, rows, lanes):
        for column in ir.loop(0, width, lanes):
            _turn(totals, (row // block * wide + column) * block + row % block, block, values, column, wide)
        for at in ir.loop(ir.minimum(lanes, rows - row)):
            _prefetch_row(problem.out, place(row + at + lanes // 2), width)
            for column in _columns(width):
                problem.put(place(row + at), 0, column, values[at * wide + column], tops[row + at], sums[row + at])


def _tile_height() -> int:
    return ir.capabilities().vector_registers // 4


def _turn(source: Array, start: Value, pitch: int, target: Array, first: Value, target_pitch: int) -> None:
    """Copy a square of a vector's side, transposed."""
    lanes = ir.capabilities().vector_lanes
    for at, vector in enumerate(transpose([source.load(start + at * pitch, lanes) for at in range(lanes)])):
        target.store(first + at * target_pitch, vector)


class _Left(NamedTuple):
    """A tile's left operand, with its steps from row to row and along the depth."""

    array: Array
    start: Value
    down: int
    along: int


def _tile(out: Array, first: Value, fades: Array | None, depth: Int, left: _Left, right: Array, start: Int) -> None:
    """`out[first + i] = out[first + i] * fades + sum(left[i, j] * right[j])`, where rows are `_VECTORS` vectors."""
    lanes = ir.capabilities().vector_lanes
    height = _tile_height()
    block = _VECTORS * lanes
    offsets = range(0, _VECTORS * lanes, lanes)
    first, depth = ir.cast(first, ir.i64), ir.cast(depth, ir.i64)  # in 64 bits, LLVM walks by pointers
    cells = [(offset, first * block + (at * block + offset)) for at in range(height) for offset in offsets]
    starts = (out.load(cell, lanes) * fades.load(offset, lanes) if fades else 0.0 for offset, cell in cells)
    totals = [ir.Variable(each, lanes) for each in starts]

    def step(inner: Value) -> None:
        vectors = [right.load(inner * block + start + offset, lanes) for offset in offsets]
        for at in range(height):
            scalar = left.array[inner * left.along + left.start + at * left.down]
            for vector, total in zip(vectors, totals[at * _VECTORS :]):
                total.value = ir.mad(scalar, vector, total.value)

    for inner in ir.loop(0, depth - 1, 2):
        step(inner)
        step(inner + 1)
    with ir.when(depth % 2 == 1):
        step(depth - 1)
    for (_, cell), total in zip(cells, totals):
        out.store(cell, total.value)


def _soften(
    problem: Attention, places: list[At], base: Value, count: Value, row: Value, arrays: tuple[Array, ...]
) -> None:
    """Turn a block's products into weights, for the strip that starts at a row."""
    scores, tops, sums, fades = arrays
    lanes = ir.capabilities().vector_lanes
    block = _VECTORS * lanes
    offsets = range(0, _VECTORS * lanes, lanes)
    before = [tops.load(row + offset, lanes) for offset in offsets]
    largest = [ir.Variable(each) for each in before]
    limits = [problem.visible(at[-1]) if problem.causal else None for at in places]
    for key in ir.loop(count):
        for offset, top, at, visible in zip(offsets, largest, places, limits):
            logits = problem.logit((*at, base + key), scores.load(key * block + offset, lanes), visible)
            scores.store(key * block + offset, logits)
            top.value = ir.maximum(logits, top.value)
    shifts = [finite(top.value) for top in largest]
    totals = []
    for offset, top, old, shift in zip(offsets, largest, before, shifts):
        fade = math.exp_nonpositive(old - shift)
        totals.append(ir.Variable(sums.load(row + offset, lanes) * fade))
        tops.store(row + offset, top.value)
        fades.store(offset, fade)
    for key in ir.loop(count):
        for offset, total, shift in zip(offsets, totals, shifts):
            weights = math.exp_nonpositive(scores.load(key * block + offset, lanes) - shift)
            scores.store(key * block + offset, weights)
            total.value += weights
    for offset, total in zip(offsets, totals):
        sums.store(row + offset, total.value)
