"""FlashAttention on a CPU, in two kernels. Rows are the (query, head) pairs of one KV head.

Prefill: the lanes of a vector are rows, so the softmax needs no horizontal sum. A task takes several strips of rows and
converts each block of K and V to float32 once for all of them. `products_cpu.py` has Q K^T and P V. It also decodes
if a GQA group fills a vector, as in latent attention.

Decode: the lanes run along the head dimension. `flash_decode_cpu.py` has that kernel.

Both skip the blocks of keys that a causal mask or a sliding window hides, and in decode fill the cores by split-KV.
"""

from collections.abc import Sequence
from functools import partial
from math import inf, prod

from opwright import ir
from opwright.ir import Array, Int, Value, math
from opwright.kernels import tuning
from opwright.kernels.attention import flash_decode_cpu
from opwright.kernels.attention.problem import Attention, finite, plan_combine, split_bounds
from opwright.kernels.attention.products_cpu import AMX_VECTORS, AmxProducts, FmaProducts
from opwright.kernels.attention.rows_cpu import columns, copy_row, prefetch_row
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.matmul import bf16_planes_cpu as planes
from opwright.sizes import ample, gcd, least, most

#: Beyond this, the tiles and the float32 copies together would not fit a thread's stack.
_AMX_MAX_DIM = 256


def plan(planner: Planner, problem: Attention) -> None:
    queries, dim = problem.q.shape[-2:]
    vector_lanes = planner.capabilities.vector_lanes
    lanes = gcd(dim, problem.v.shape[-1], vector_lanes)
    fills_lanes = ample(problem.gqa_group * queries) >= vector_lanes
    if lanes < 4 or (fills_lanes and (problem.gqa_group >= tuning.FLASH_CPU_WIDE_GROUP or queries > 1)):
        _plan_prefill(planner, problem)
    else:
        _plan_decode(planner, problem, lanes)


def _split_kv(planner: Planner, problem: Attention, tasks: int) -> tuple[int, Sequence[Stored]]:
    wanted = tuning.FLASH_CPU_DECODE_TASKS * planner.capabilities.compute_units
    return problem.split_kv(tasks, wanted, tuning.FLASH_CPU_MIN_SPLIT_KEYS)


def _plan_prefill(planner: Planner, problem: Attention) -> None:
    capabilities = planner.capabilities
    queries, dim = problem.q.shape[-2:]
    rows = problem.gqa_group * queries
    items = prod(problem.k.shape[:-2])
    split = _amx_split(planner, problem)
    vectors = AMX_VECTORS if split else _strip_vectors(ceil_div(ample(rows), capabilities.vector_lanes))
    strips = ceil_div(rows, vectors * capabilities.vector_lanes)
    per_core = tuning.FLASH_CPU_CAUSAL_TASKS if problem.causal else tuning.FLASH_CPU_PREFILL_TASKS
    wanted = per_core * capabilities.compute_units
    tasks = ceil_div(strips, most(1, least(_max_strips(dim, problem.v.shape[-1]), items * strips // wanted)))
    splits, partials = _split_kv(planner, problem, items * tasks) if ample(queries) == 1 else (1, ())
    arguments, bound = problem.bind(planner)
    counts = (arguments.count(tasks), arguments.count(ceil_div(strips, tasks)))
    planner.launch("attention", _prefill, (bound, split, vectors, splits, *counts), arguments, items * tasks * splits)
    plan_combine(planner, problem, partials)


def _plan_decode(planner: Planner, problem: Attention, lanes: int) -> None:
    heads = _decode_heads(problem.gqa_group)
    splits, partials = _split_kv(planner, problem, problem.rows // heads)
    arguments, bound = problem.bind(planner, wide=True)
    planner.launch(
        "attention", flash_decode_cpu.kernel, (bound, heads, lanes, splits), arguments, problem.rows // heads * splits
    )
    plan_combine(planner, problem, partials)


def _decode_heads(group: int) -> int:
    """How many heads share a task. A group of 5 or 7 stays whole, or each head would read K and V by itself."""
    limit = tuning.FLASH_CPU_MAX_HEADS
    heads = max(count for count in range(1, limit + 1) if group % count == 0)
    return group if heads == 1 and group < 2 * limit else heads


def _amx_split(planner: Planner, problem: Attention) -> planes.Split | None:
    """How AMX takes the operands, if it should. Only the fast mode lets Q and P have as few bits as the cache."""
    rows = problem.gqa_group * problem.q.shape[-2]
    fits = problem.k.dtype is problem.v.dtype and max(problem.k.shape[-1], problem.v.shape[-1]) <= _AMX_MAX_DIM
    if not (planner.capabilities.amx and planner.fast and fits and ample(rows) >= tuning.FLASH_AMX_MIN_ROWS):
        return None
    return {ir.bf16: planes.ROUNDED, ir.f16: planes.EXACT[ir.f16]}.get(problem.k.dtype)


def _strip_vectors(row_vectors: int) -> int:
    """The width of strip that wastes least past the last row, for its speed."""
    speeds = tuning.FLASH_CPU_STRIP_SPEEDS
    return min(speeds, key=lambda vectors: ceil_div(row_vectors, vectors) * vectors / speeds[vectors])


def _max_strips(dim: int, v_dim: int) -> int:
    return max(1, tuning.FLASH_CPU_TASK_COLUMNS // (dim + v_dim))


def _prefill(
    problem: Attention, split: planes.Split | None, vectors: int, splits: int, tasks: Value, strips: Value
) -> None:
    q = problem.q
    k = problem.k
    v = problem.v
    lanes = ir.capabilities().vector_lanes
    v_dim = v.shape[-1]
    limit = _max_strips(q.shape[-1], v_dim)
    sizes = (q.shape[-1], v_dim, limit)
    products = AmxProducts(*sizes, split) if split else FmaProducts(*sizes, vectors, tuning.FLASH_CPU_BLOCK_KEYS)
    strip_rows = products.strip_rows
    block_keys = products.block_keys
    last = ir.assume(q.shape[-2] * problem.gqa_group - 1, 0)
    *batch, kv_head, number, kv_split = views.unravel(ir.group_id(), (*k.shape[:-2], tasks, splits))
    # Under a causal mask the last rows have the most keys, so they are scheduled first.
    first = flat_id((tasks - 1 - number) * strips * strip_rows, ir.i32)
    rows = ir.assume(ir.minimum(strips * strip_rows, last + 1 - first), 1, limit * strip_rows)
    strips = (rows + strip_rows - 1) // strip_rows

    def position(row: Value) -> At:
        row = ir.minimum(first + row, last)
        return (*batch, kv_head * problem.gqa_group + row % problem.gqa_group, row // problem.gqa_group)

    def prefetch_next_block(source: Source, base: Value, strip: Value, share: Value, shares: Int) -> None:
        """Spread over the microkernel's calls, each of which prefetches one share."""
        for key in ir.loop(share * strips + strip, block_keys, shares * strips):
            prefetch_row(source, (*batch, kv_head, base + block_keys + key))

    maxima, denominators = (ir.private(ir.f32, limit * strip_rows) for _ in range(2))
    for row in ir.loop(0, strips * strip_rows, lanes):
        maxima.store(row, ir.splat(-inf, lanes))
        denominators.store(row, ir.splat(0.0, lanes))
        for at in ir.loop(lanes):
            prefetch_row(q, position(row + at + lanes))
            copy_row(q, position(row + at), products.keys, at * products.k_pitch)
        products.take_queries(row)
    for item in ir.loop(0, strips * products.v_pitch * strip_rows, lanes):
        products.accumulators.store(item, ir.splat(0.0, lanes))

    stop = problem.visible_keys(position(rows - 1))
    start = problem.first_key(position(ir.value_of(0))) // block_keys * block_keys
    if splits > 1:
        start, stop = split_bounds(stop, kv_split, splits, block_keys, start)
    for base in ir.loop(start, stop, block_keys):
        for key in ir.loop(ir.minimum(block_keys, stop - base)):
            copy_row(k, (*batch, kv_head, base + key), products.keys, key * products.k_pitch)
            copy_row(v, (*batch, kv_head, base + key), products.values, key * products.v_pitch)
        products.take_block(ir.minimum(block_keys, stop - base))
        for strip in ir.loop(strips):
            first_row = strip * strip_rows
            count = ir.minimum(block_keys, problem.visible_keys(position(first_row + strip_rows - 1)) - base)
            hidden = ir.maximum(problem.first_key(position(first_row)) - base, 0)  # by a sliding window
            with ir.when(count > hidden):
                count = ir.assume(count, 1)
                products.compute_scores(strip, count, partial(prefetch_next_block, k, base, strip))
                positions = [position(ir.ramp(first_row + offset, lanes)) for offset in range(0, strip_rows, lanes)]
                arrays = (products.scores, maxima, denominators, products.rescales)
                _online_softmax(problem, positions, base, count, first_row, arrays)
                products.accumulate(strip, count, partial(prefetch_next_block, v, base, strip))

    for row in ir.loop(0, rows, lanes):
        products.give_results(row)
        for at in ir.loop(ir.minimum(lanes, rows - row)):
            prefetch_row(problem.out, position(row + at + lanes // 2), v_dim)
            write = problem.writer(position(row + at), kv_split, maxima[row + at], denominators[row + at])
            for column in columns(v_dim):
                write(column, products.values[at * products.v_pitch + column])


def _online_softmax(
    problem: Attention, positions: list[At], base: Value, count: Value, row: Value, arrays: tuple[Array, ...]
) -> None:
    """Turn a block's scores into P in place, and update the statistics of the strip that starts at `row`."""
    scores, maxima, denominators, rescales = arrays
    lanes = ir.capabilities().vector_lanes
    strip_rows = len(positions) * lanes
    offsets = range(0, strip_rows, lanes)
    old_maxima = [maxima.load(row + offset, lanes) for offset in offsets]
    row_maxima = [ir.Variable(each) for each in old_maxima]
    limits = [problem.visible_keys(at) if problem.causal else None for at in positions]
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
