"""FlashAttention without tensor cores, for any GPU. With split-KV it is Flash-Decoding, and the usual decode kernel.

A workgroup takes one query, a few heads of one GQA group, and one split of the keys. It is divided into lane groups,
each of which spans the head dimension and runs its own online softmax over its share of the keys. At the end they are
combined through shared memory.

The heads share each load of K and V. Every thread accumulates its columns for all of them, but computes the softmax of
only one, its own head. It keeps head `own ^ i` in slot i. Then the slot that a `shuffle_xor` sends or receives is a
constant, and so all slots stay in registers.
"""

from collections.abc import Sequence
from functools import reduce
from math import inf
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, Int, Value, math
from opwright.kernels import tuning
from opwright.kernels.attention.paging import Paged, for_hints, located
from opwright.kernels.attention.problem import Attention, finite, plan_combine, split_bounds
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.core.sources import At, Source
from opwright.sizes import gcd, typical

#: Keys that a lane group takes in one iteration.
_KEYS_PER_STEP = 4


class _Tiling(NamedTuple):
    #: The size of a lane group, and the width of each thread's loads.
    threads: int
    lanes: int
    #: Query heads in a workgroup.
    heads: int
    splits: int
    #: The first keys and values, which are prefetched while the kernel before still runs.
    early_keys: int


def plan(planner: Planner, problem: Attention) -> None:
    capabilities = planner.capabilities
    dim = problem.q.shape[-1]
    v_dim = problem.v.shape[-1]
    wide = max(dim, v_dim) >= tuning.FLASH_WIDE_HEAD and typical(problem.rows) <= capabilities.compute_units
    size = planner.group_size(tuning.for_device(capabilities, "FLASH_SIMT_GROUP_SIZE") * (2 if wide else 1))
    lanes = gcd(dim, v_dim, 8)
    threads = min(ceil_power(max(dim, v_dim) // lanes), 32, size)
    # The final combination needs a row of shared memory for each head of each lane group.
    size = max(threads, min(size, floor_power(capabilities.shared_bytes // 8 // (v_dim + 1)) * threads))
    free_words = capabilities.shared_bytes // 4 - 16 * size // capabilities.subgroup_size
    heads_that_fit = free_words // (size // threads * (v_dim + 1))
    heads = _heads_per_group(capabilities, problem, threads, heads_that_fit)
    groups = problem.rows // problem.gqa_group * ceil_div(problem.gqa_group, heads)
    long_cache = problem.most_keys > tuning.FLASH_UNSPLIT_KEYS
    underfilled = typical(groups) * tuning.FLASH_MAX_SPLITS <= capabilities.compute_units
    if long_cache and underfilled and not wide and heads > 1 and heads_that_fit >= 2 * heads:
        size = planner.group_size(2 * size)  # more splits would fill the device too, but take longer to combine
    wanted = tuning.FLASH_SIMT_GROUPS_PER_SM * capabilities.compute_units if long_cache else 1
    splits, partial = problem.split_kv(groups, wanted, size // threads * _KEYS_PER_STEP)
    arguments, bound = problem.bind(planner)
    decodes = splits == 1 and problem.q.shape[-2] == 1 and problem.window is None
    spec = (bound, _Tiling(threads, lanes, heads, splits, tuning.FLASH_SIMT_EARLY_KEYS if decodes else 0))
    planner.launch("attention", _kernel, spec, arguments, groups * splits, size, problem.terms)
    plan_combine(planner, problem, partial)


def _heads_per_group(capabilities: Capabilities, problem: Attention, threads: int, heads_that_fit: int) -> int:
    """Sharing loads among heads makes fewer workgroups, so it pays only while enough remain to fill the device."""
    if threads > capabilities.subgroup_size:  # heads trade values by shuffles
        return 1
    possible_groups = typical(problem.rows) * max(8, problem.most_keys // tuning.FLASH_SIMT_KEYS_PER_GROUP)
    for_occupancy = possible_groups // (tuning.FLASH_SIMT_GROUPS_PER_SM * capabilities.compute_units)
    for_registers = tuning.FLASH_SIMT_MAX_COLUMNS // max(problem.q.shape[-1], problem.v.shape[-1])
    limits = (ceil_power(problem.gqa_group), threads, heads_that_fit, for_registers, for_occupancy)
    most = tuning.within_registers(capabilities, tuning.FLASH_SIMT_MAX_HEADS)
    return floor_power(max(1, min(most, *limits)))


def _columns(width: int, tiling: _Tiling) -> list[Value]:
    """The first column of each of this thread's vectors of a row. The last may lie past the end."""
    step = tiling.threads * tiling.lanes
    return [ir.thread_id() % tiling.threads * tiling.lanes + step * at for at in range(ceil_div(width, step))]


def _load_row(source: Source, at: At, tiling: _Tiling) -> list[Value]:
    width = source.shape[-1]
    vectors = []
    for start in _columns(width, tiling):
        vector = ir.cast(source[(*at, ir.ramp(ir.minimum(start, width - tiling.lanes), tiling.lanes))], ir.f32)
        vectors.append(ir.splat(ir.where(start < width, vector, 0.0), tiling.lanes))
    return vectors


def _prefetch(source: Source, rows: Sequence[At], tiling: _Tiling) -> None:
    for at in rows:
        for start in _columns(source.shape[-1], tiling):
            source.prefetch((*at, start))


def _prefetch_early_keys(problem: Attention, outer: At, tiling: _Tiling) -> None:
    """All of a step's pages are looked up before its first prefetch, so that those loads overlap."""
    lane_groups = ir.group_size() // tiling.threads
    offsets = range(0, min(lane_groups * _KEYS_PER_STEP, tiling.early_keys), lane_groups)
    cache = [for_hints(source) for source in (problem.k, problem.v)]
    for first in ir.loop(ir.thread_id() // tiling.threads, tiling.early_keys, lane_groups * _KEYS_PER_STEP):
        keys = [ir.minimum(first + offset, problem.k.shape[-2] - 1) for offset in offsets]
        for source, row in [located(source, (*outer, key)) for key in keys for source in cache]:
            _prefetch(source, [row], tiling)


def _dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = ir.value_of(0.0)
    for a, b in zip(left, right):
        for lane in range(a.lanes):
            total = ir.mad(ir.lane(a, lane), ir.lane(b, lane), total)
    return total


def _own_head(tiling: _Tiling) -> Value:
    return ir.thread_id() // (tiling.threads // tiling.heads) % tiling.heads


def _all_gather(own: Value, tiling: _Tiling) -> list[Value]:
    """Given a value of this thread's own head, those of the heads in all its slots."""
    return [own, *(ir.shuffle_xor(own, slot * (tiling.threads // tiling.heads)) for slot in range(1, tiling.heads))]


def _reduce_scatter(sums: Sequence[Value], threads: int) -> Value:
    """Given a partial sum for each slot, returns the own head's, summed over one thread of each head.

    Each step sends the upper half of the slots to the thread that has the same heads in its lower half.
    """
    while half := len(sums) // 2:
        threads //= 2
        sums = [kept + ir.shuffle_xor(sent, threads) for kept, sent in zip(sums[:half], sums[half:])]
    return sums[0]


class _Walk:
    """The rows of K and V that a thread takes, step by step.

    Pages are looked up a step ahead. So the first are read beside the length, and no load of a row waits for one.
    """

    def __init__(self, problem: Attention, outer: At, lane_groups: int, start: Value, stop: Value) -> None:
        self._paged = problem.k if isinstance(problem.k, Paged) else None
        self._outer = outer
        self._stop = stop
        self.k, self.v = (x.pool if isinstance(x, Paged) else x for x in (problem.k, problem.v))
        self._lane_group = ir.thread_id() // (ir.group_size() // lane_groups)
        self._offsets = range(0, lane_groups * _KEYS_PER_STEP, lane_groups)
        self._pages = [ir.Variable(page) for page in self._look_up(start)]

    def keys(self, base: Value) -> list[Value]:
        return [base + offset + self._lane_group for offset in self._offsets]

    def _look_up(self, base: Value) -> list[Value]:
        """The page of the step's first key, and then that of each of this thread's keys."""
        if self._paged is None:
            return []
        size = self._paged.page_keys
        own = self._lane_group // size * size if self._offsets.step > size else 0
        keys = [base, *(base + offset // size * size + own for offset in self._offsets)]
        return [self._paged.page(self._outer[:-1], key) for key in keys]

    def _rows(self, base: Value, pages: Sequence[Value]) -> list[At]:
        """A key past the end repeats one that is not."""
        if self._paged is None:
            return [(*self._outer, ir.assume(ir.minimum(key, self._stop - 1), 0)) for key in self.keys(base)]
        first, *own = map(self._paged.slot, pages, [base, *self.keys(base)])
        slots = (ir.where(key < self._stop, slot, first) for key, slot in zip(self.keys(base), own))
        return [(self._outer[-1], ir.assume(slot, 0)) for slot in slots]

    def rows(self, base: Value) -> list[At]:
        """This step's, as positions in `k` and `v`."""
        return self._rows(base, [page.value for page in self._pages])

    def advance(self, base: Value) -> list[At]:
        """Go on to the step at `base`. Returns its rows."""
        pages = self._look_up(base)
        for variable, page in zip(self._pages, pages):
            variable.value = page
        return self._rows(base, pages)


def _kernel(problem: Attention, tiling: _Tiling) -> None:
    q = problem.q
    k = problem.k
    v = problem.v
    lane_groups = ir.group_size() // tiling.threads
    grid = (*k.shape[:-2], q.shape[-2], ceil_div(problem.gqa_group, tiling.heads), tiling.splits)
    *batch, kv_head, query, chunk, split = views.unravel(ir.group_id(), grid)
    first = kv_head * problem.gqa_group + chunk * tiling.heads
    # If the GQA group does not divide evenly, its last workgroup fills its spare slots with its last head.
    heads: Int = tiling.heads
    if problem.gqa_group % tiling.heads:
        heads = ir.minimum(problem.gqa_group - chunk * tiling.heads, tiling.heads)
    rows = [(*batch, first + ir.minimum(_own_head(tiling) ^ at, heads - 1), query) for at in range(tiling.heads)]
    problem.prefetch_sequence(batch)
    if tiling.early_keys:
        _prefetch_early_keys(problem, (*batch, kv_head), tiling)
    queries = [_load_row(q, at, tiling) for at in rows]
    step = lane_groups * _KEYS_PER_STEP
    start, stop = split_bounds(problem.visible_keys(rows[0]), split, tiling.splits, step, problem.first_key(rows[0]))
    row_max = ir.Variable(-inf)
    denominator = ir.Variable(0.0)
    accumulators = [[ir.Variable(0.0, tiling.lanes) for _ in _columns(v.shape[-1], tiling)] for _ in rows]
    walk = _Walk(problem, (*batch, kv_head), lane_groups, start, stop)
    for base in ir.loop(start, stop, step):
        current = walk.rows(base)
        following = walk.advance(base + step)
        if tiling.heads > 1 and tiling.splits > 1:  # occupancy is then too low to hide the latency of memory
            _prefetch(walk.k, following, tiling)
            _prefetch(walk.v, current, tiling)
        key_rows, value_rows = ([_load_row(source, at, tiling) for at in current] for source in (walk.k, walk.v))
        partial_qks = [_reduce_scatter([_dot(q_row, row) for q_row in queries], tiling.threads) for row in key_rows]
        qks = ir.sum_lane_group(partial_qks, tiling.threads // tiling.heads)
        logits = [problem.logit((*rows[0], key), qk, stop) for key, qk in zip(walk.keys(base), qks)]
        factors = [_all_gather(factor, tiling) for factor in _online_softmax(logits, row_max, denominator)]
        for parts, (rescale, *ps) in zip(accumulators, zip(*factors)):
            for number, part in enumerate(parts):
                part.value *= rescale
                for p, row in zip(ps, value_rows):
                    part.value = ir.mad(p, row[number], part.value)
    _combine_lane_groups(
        problem, tiling, (*batch, first, query), heads, split, row_max.value, denominator.value, accumulators
    )


def _online_softmax(logits: list[Value], row_max: ir.Variable, denominator: ir.Variable) -> list[Value]:
    """Update the running max and the denominator. Returns the rescale factor, followed by each logit's P."""
    old_max = row_max.value
    for logit in logits:
        row_max.value = ir.maximum(logit, row_max.value)
    new_max = finite(row_max.value)
    rescale = math.exp_nonpositive(old_max - new_max)
    ps = [math.exp_nonpositive(logit - new_max) for logit in logits]
    denominator.value = ir.mad(denominator.value, rescale, sum(ps[1:], ps[0]))
    return [rescale, *ps]


def _combine_lane_groups(
    problem: Attention,
    tiling: _Tiling,
    first: At,
    live_heads: Int,
    split: Value,
    row_max: Value,
    denominator: Value,
    accumulators: list[list[ir.Variable]],
) -> None:
    """Rescale every lane group's results to the workgroup's max, sum them in shared memory and store them."""
    v_dim = problem.v.shape[-1]
    size = ir.group_size()
    heads = tiling.heads
    own = _own_head(tiling)
    lane_groups = size // tiling.threads
    lane_group = ir.thread_id() // tiling.threads
    maxima = [ir.where(own == head, row_max, -inf) for head in range(heads)]
    group_max = ir.reduce_lane_group(maxima, lambda a, b: list(map(ir.maximum, a, b)), size)

    def max_of(head: Value) -> Value:
        return reduce(lambda found, at: ir.where(head == at, group_max[at], found), range(1, heads), group_max[0])

    values = ir.shared(ir.f32, lane_groups * heads * v_dim)
    denominators = ir.shared(ir.f32, lane_groups * heads)
    rescales = _all_gather(math.exp_nonpositive(row_max - finite(max_of(own))), tiling)
    with ir.when(ir.thread_id() % (tiling.threads // heads) == 0):
        denominators[lane_group * heads + own] = denominator * rescales[0]
    for slot, (rescale, parts) in enumerate(zip(rescales, accumulators)):
        for start, part in zip(_columns(v_dim, tiling), parts):
            with ir.when(start < v_dim):
                values.store((lane_group * heads + (own ^ slot)) * v_dim + start, part.value * rescale)
    ir.barrier()
    for item in ir.loop(ir.thread_id(), live_heads * v_dim, size):
        head = item // v_dim
        total = ir.Variable(0.0)
        total_denominator = ir.Variable(0.0)
        for other in ir.loop(lane_groups, unroll=16):
            total.value += values[other * heads * v_dim + item]
            total_denominator.value += denominators[other * heads + head]
        at = (*first[:-2], first[-2] + head, first[-1])
        problem.store(at, split, item % v_dim, total.value, max_of(head), total_denominator.value)
