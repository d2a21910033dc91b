"""FlashAttention on a CPU, in two kernels. Rows are the (query, head) pairs of one KV head.

Prefill: the lanes of a vector are rows, so the softmax needs no horizontal sum. A task takes several strips of rows and
converts each block of K and V to float32 once for all of them. Q K^T and P V share one register-tiled microkernel.

Decode: the lanes run along the head dimension. A task takes a few heads of one query, and split-KV fills the cores.

Both skip the blocks of keys that a causal mask or a sliding window hides.
"""

from collections.abc import Iterator
from math import gcd, inf, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value, math
from opwright.kernels import tuning
from opwright.kernels.attention.problem import Attention, finite, plan_combine, split_bounds
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div, floor_power
from opwright.kernels.core.map import flat_id, last_vector
from opwright.kernels.core.sources import LINE_BYTES, At, Source
from opwright.kernels.core.transpose import sum_each, transpose

#: Vectors of rows in a strip, which is the width of the microkernel's register tile.
_VECTORS = 3


def plan(planner: Planner, problem: Attention) -> None:
    capabilities = planner.capabilities
    queries, dim = problem.q.shape[-2:]
    v_dim = problem.v.shape[-1]
    lanes = gcd(dim, v_dim, capabilities.vector_lanes)
    rows = problem.gqa_group * queries
    if lanes < 4 or (rows >= capabilities.vector_lanes and queries > 1):
        arguments, bound = problem.bind(planner)
        items = prod(problem.k.shape[:-2])
        strips = ceil_div(rows, _VECTORS * capabilities.vector_lanes)
        per_core = tuning.FLASH_CPU_CAUSAL_TASKS if problem.causal else tuning.FLASH_CPU_PREFILL_TASKS
        wanted = per_core * capabilities.compute_units
        tasks = ceil_div(strips, max(1, min(_max_strips(dim, v_dim), items * strips // wanted)))
        counts = (arguments.count(tasks), arguments.count(ceil_div(strips, tasks)))
        planner.launch("attention", _prefill, (bound, *counts), arguments, items * tasks)
        return
    heads = max(count for count in range(1, tuning.FLASH_CPU_MAX_HEADS + 1) if problem.gqa_group % count == 0)
    wanted = tuning.FLASH_CPU_DECODE_TASKS * capabilities.compute_units
    splits, partial = problem.split_kv(problem.rows // heads, wanted, tuning.FLASH_CPU_MIN_SPLIT_KEYS)
    arguments, bound = problem.bind(planner)
    planner.launch("attention", _decode, (bound, heads, lanes, splits), arguments, problem.rows // heads * splits)
    plan_combine(planner, problem, partial)


def _max_strips(dim: int, v_dim: int) -> int:
    return max(1, tuning.FLASH_CPU_TASK_COLUMNS // (dim + v_dim))


def _decode(problem: Attention, heads: int, lanes: int, splits: int) -> None:
    q, k, v = problem.q, problem.k, problem.v
    grid = (*k.shape[:-2], problem.gqa_group // heads, q.shape[-2], splits)
    *batch, kv_head, chunk, query, split = views.unravel(ir.group_id(), grid)
    first = kv_head * problem.gqa_group + chunk * heads
    visible = problem.visible_keys(query)
    start, stop = split_bounds(visible, split, splits, lanes, problem.first_key(query))
    queries = ir.private(ir.f32, heads * q.shape[-1])
    for head in ir.loop(heads):
        _copy_row(q, (*batch, first + head, query), queries, head * q.shape[-1])
    partial_qks = ir.private(ir.f32, heads * lanes * lanes)
    ps = ir.private(ir.f32, heads * lanes)
    maxima, denominators, rescales = (ir.private(ir.f32, heads * count) for count in (1, lanes, 1))
    maxima.store(0, ir.splat(-inf, heads))
    denominators.store(0, ir.splat(0.0, heads * lanes))
    columns = range(0, v.shape[-1], lanes)
    accumulators = [[ir.Variable(0.0, lanes) for _ in columns] for _ in range(heads)]

    def row(source: Source, key: Value) -> list[Value]:
        at = (*batch, kv_head, ir.assume(ir.minimum(key, stop - 1), 0))
        return [ir.cast(source[(*at, ir.ramp(c, lanes))], ir.f32) for c in range(0, source.shape[-1], lanes)]

    for base in ir.loop(start, stop, lanes):
        for key in ir.loop(lanes):
            for source in (k, v):
                _prefetch_row(source, (*batch, kv_head, base + key + lanes))
            vectors = row(k, base + key)
            for number in range(heads):
                total = ir.splat(0.0, lanes)
                for at, vector in enumerate(vectors):
                    total = ir.mad(queries.load(number * q.shape[-1] + at * lanes, lanes), vector, total)
                partial_qks.store((number * lanes + key) * lanes, total)
        for head in ir.loop(heads):
            qk = sum_each([partial_qks.load((head * lanes + at) * lanes, lanes) for at in range(lanes)])
            logits = problem.logit((*batch, first + head, query, ir.ramp(base, lanes)), qk, stop)
            old_max = maxima[head]
            maxima[head] = row_max = ir.maximum(ir.reduce_lanes(logits, ir.maximum), old_max)
            rescales[head] = rescale = math.exp_nonpositive(old_max - finite(row_max))
            p = math.exp_nonpositive(logits - finite(row_max))
            ps.store(head * lanes, p)
            denominators.store(head * lanes, ir.mad(denominators.load(head * lanes, lanes), rescale, p))
        for number, parts in enumerate(accumulators):
            for part in parts:
                part.value *= rescales[number]
        for key in ir.loop(ir.minimum(lanes, stop - base)):
            vectors = row(v, base + key)
            for number, parts in enumerate(accumulators):
                for part, vector in zip(parts, vectors):
                    part.value = ir.mad(ps[number * lanes + key], vector, part.value)
    for number, parts in enumerate(accumulators):
        denominator = ir.reduce_lanes(denominators.load(number * lanes, lanes), Value.__add__)
        for column, part in zip(columns, parts):
            problem.store(
                (*batch, first + number, query), split, ir.ramp(column, lanes), part.value, maxima[number], denominator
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


def _prefill(problem: Attention, tasks: Value, strips: Value) -> None:
    """A strip's Q, scores and accumulators are all stored transposed, with its rows along the last axis."""
    q = problem.q
    k = problem.k
    v = problem.v
    lanes = ir.capabilities().vector_lanes
    dim = q.shape[-1]
    v_dim = v.shape[-1]
    strip_rows = _VECTORS * lanes
    height = _microkernel_height()
    block_keys = tuning.FLASH_CPU_BLOCK_KEYS
    k_pitch, v_pitch = (ceil_div(extent, max(lanes, height)) * max(lanes, height) for extent in (dim, v_dim))
    most = _max_strips(dim, v_dim)
    last = ir.assume(q.shape[-2] * problem.gqa_group - 1, 0)
    *batch, kv_head, number = views.unravel(ir.group_id(), (*k.shape[:-2], tasks))
    # Under a causal mask the last rows have the most keys, so they are scheduled first.
    first = flat_id((tasks - 1 - number) * strips * strip_rows, ir.i32)
    rows = ir.assume(ir.minimum(strips * strip_rows, last + 1 - first), 1, most * strip_rows)
    strips = (rows + strip_rows - 1) // strip_rows

    def position(row: Value) -> At:
        row = ir.minimum(first + row, last)
        return (*batch, kv_head * problem.gqa_group + row % problem.gqa_group, row // problem.gqa_group)

    def prefetch_next_block(source: Source, base: Value, share: Value, shares: Value) -> None:
        """Spread over the microkernel's calls, each of which prefetches one share."""
        for key in ir.loop(share, block_keys, shares):
            _prefetch_row(source, (*batch, kv_head, base + block_keys + key))

    keys, values = (ir.private(ir.f32, block_keys * pitch) for pitch in (k_pitch, v_pitch))
    queries, accumulators, maxima, denominators = (
        ir.private(ir.f32, most * count * strip_rows) for count in (k_pitch, v_pitch, 1, 1)
    )
    scores, rescales = (ir.private(ir.f32, count * strip_rows) for count in (block_keys, 1))
    # Q is transposed by way of `keys`, and at the end the output by way of `values`.
    for row in ir.loop(0, strips * strip_rows, lanes):
        maxima.store(row, ir.splat(-inf, lanes))
        denominators.store(row, ir.splat(0.0, lanes))
        for at in ir.loop(lanes):
            _prefetch_row(q, position(row + at + lanes))
            _copy_row(q, position(row + at), keys, at * k_pitch)
        for column in ir.loop(0, dim, lanes):
            index = (row // strip_rows * k_pitch + column) * strip_rows + row % strip_rows
            _transpose_square(keys, column, k_pitch, queries, index, strip_rows)
    for item in ir.loop(0, strips * v_pitch * strip_rows, lanes):
        accumulators.store(item, ir.splat(0.0, lanes))

    stop = problem.visible_keys(position(rows - 1)[-1])
    start = problem.first_key(position(ir.value_of(0))[-1]) // block_keys * block_keys
    for base in ir.loop(start, stop, block_keys):
        for key in ir.loop(ir.minimum(block_keys, stop - base)):
            _copy_row(k, (*batch, kv_head, base + key), keys, key * k_pitch)
            _copy_row(v, (*batch, kv_head, base + key), values, key * v_pitch)
        for strip in ir.loop(strips):
            first_row = strip * strip_rows
            count = ir.minimum(block_keys, problem.visible_keys(position(first_row + strip_rows - 1)[-1]) - base)
            hidden = ir.maximum(problem.first_key(position(first_row)[-1]) - base, 0)  # by a sliding window
            with ir.when(count > hidden):
                for key in ir.loop(0, count, height):
                    prefetch_next_block(k, base, key // height * strips + strip, block_keys // height * strips)
                    key_rows = _Left(keys, key * k_pitch, k_pitch, 1)
                    _microkernel(scores, key, None, dim, key_rows, queries, first_row * k_pitch)
                positions = [position(ir.ramp(first_row + offset, lanes)) for offset in range(0, strip_rows, lanes)]
                _online_softmax(problem, positions, base, count, first_row, (scores, maxima, denominators, rescales))
                for column in ir.loop(0, v_dim, height):
                    prefetch_next_block(v, base, column // height * strips + strip, ceil_div(v_dim, height) * strips)
                    first_column = strip * v_pitch + column
                    _microkernel(
                        accumulators, first_column, rescales, count, _Left(values, column, 1, v_pitch), scores, 0
                    )

    for row in ir.loop(0, rows, lanes):
        for column in ir.loop(0, v_dim, lanes):
            index = (row // strip_rows * v_pitch + column) * strip_rows + row % strip_rows
            _transpose_square(accumulators, index, strip_rows, values, column, v_pitch)
        for at in ir.loop(ir.minimum(lanes, rows - row)):
            _prefetch_row(problem.out, position(row + at + lanes // 2), v_dim)
            for column in _columns(v_dim):
                out_row = position(row + at)
                accumulator = values[at * v_pitch + column]
                problem.store(out_row, 0, column, accumulator, maxima[row + at], denominators[row + at])


def _microkernel_height() -> int:
    return ir.capabilities().vector_registers // 4


def _transpose_square(source: Array, start: Value, pitch: int, target: Array, first: Value, target_pitch: int) -> None:
    """Copy a square of lanes x lanes elements, transposed."""
    lanes = ir.capabilities().vector_lanes
    for at, vector in enumerate(transpose([source.load(start + at * pitch, lanes) for at in range(lanes)])):
        target.store(first + at * target_pitch, vector)


class _Left(NamedTuple):
    """The microkernel's left operand, whose elements are broadcast."""

    array: Array
    start: Value
    row_stride: int
    k_stride: int


def _microkernel(
    out: Array, first: Value, rescales: Array | None, k_end: Int, left: _Left, right: Array, start: Int
) -> None:
    """`out[first + i] = out[first + i] * rescales + sum(left[i, k] * right[k])`, on rows of `_VECTORS` vectors."""
    lanes = ir.capabilities().vector_lanes
    height = _microkernel_height()
    strip_rows = _VECTORS * lanes
    offsets = range(0, _VECTORS * lanes, lanes)
    first, k_end = ir.cast(first, ir.i64), ir.cast(k_end, ir.i64)  # 64-bit indices let LLVM step pointers
    cells = [(offset, first * strip_rows + (at * strip_rows + offset)) for at in range(height) for offset in offsets]
    starts = (out.load(cell, lanes) * rescales.load(offset, lanes) if rescales else 0.0 for offset, cell in cells)
    accumulators = [ir.Variable(each, lanes) for each in starts]

    def step(k: Value) -> None:
        vectors = [right.load(k * strip_rows + start + offset, lanes) for offset in offsets]
        for at in range(height):
            scalar = left.array[k * left.k_stride + left.start + at * left.row_stride]
            for vector, total in zip(vectors, accumulators[at * _VECTORS :]):
                total.value = ir.mad(scalar, vector, total.value)

    for k in ir.loop(0, k_end - 1, 2):
        step(k)
        step(k + 1)
    with ir.when(k_end % 2 == 1):
        step(k_end - 1)
    for (_, cell), total in zip(cells, accumulators):
        out.store(cell, total.value)


def _online_softmax(
    problem: Attention, positions: list[At], base: Value, count: Value, row: Value, arrays: tuple[Array, ...]
) -> None:
    """Turn a block's scores into P in place, and update the statistics of the strip that starts at `row`."""
    scores, maxima, denominators, rescales = arrays
    lanes = ir.capabilities().vector_lanes
    strip_rows = _VECTORS * lanes
    offsets = range(0, _VECTORS * lanes, lanes)
    old_maxima = [maxima.load(row + offset, lanes) for offset in offsets]
    row_maxima = [ir.Variable(each) for each in old_maxima]
    limits = [problem.visible_keys(at[-1]) if problem.causal else None for at in positions]
    for key in ir.loop(count):
        for offset, row_max, at, visible in zip(offsets, row_maxima, positions, limits):
            logits = problem.logit((*at, base + key), scores.load(key * strip_rows + offset, lanes), visible)
            scores.store(key * strip_rows + offset, logits)
            row_max.value = ir.maximum(logits, row_max.value)
    new_maxima = [finite(row_max.value) for row_max in row_maxima]
    sums = []
    for offset, row_max, old_max, new_max in zip(offsets, row_maxima, old_maxima, new_maxima):
        rescale = math.exp_nonpositive(old_max - new_max)
        sums.append(ir.Variable(denominators.load(row + offset, lanes) * rescale))
        maxima.store(row + offset, row_max.value)
        rescales.store(offset, rescale)
    for key in ir.loop(count):
        for offset, total, new_max in zip(offsets, sums, new_maxima):
            p = math.exp_nonpositive(scores.load(key * strip_rows + offset, lanes) - new_max)
            scores.store(key * strip_rows + offset, p)
            total.value += p
    for offset, total in zip(offsets, sums):
        denominators.store(row + offset, total.value)
