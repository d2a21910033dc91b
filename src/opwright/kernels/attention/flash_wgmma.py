"""FlashAttention-3 on Hopper's tensor cores, with wgmma and TMA: prefill, and decode of a long cache by split-KV.

The producer keeps a ring of K's blocks and one of V's full, and fetches Q too if that needs no conversion. Each
consumer warpgroup has 64 rows. S = Q K^T stays in registers, where the online softmax turns it into P, the A operand of
the wgmma for P V. The softmax of one block runs while the tensor cores multiply P V of the block before.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value, tma, wgmma
from opwright.kernels import tuning
from opwright.kernels.attention.paging import Paged
from opwright.kernels.attention.problem import Attention, plan_combine
from opwright.kernels.attention.register_softmax import WARP_ROWS, WarpRows
from opwright.kernels.attention.tiles import Grid, Item, Precision, divided, readable_cache
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.matmul import float_parts
from opwright.kernels.matmul.half_operands import suits_tma
from opwright.kernels.matmul.tile_loaders import CHUNK
from opwright.kernels.matmul.tma_pipeline import MBARRIER_WORDS, WARP, Load, Loader, Ring, Roles
from opwright.sizes import ample, is_open, least, typical

#: Of K's ring and of V's. More were no faster.
_STAGES = 2
#: Shared memory that the driver keeps for each workgroup.
_RESERVED_BYTES = 1024


class Tiling(NamedTuple):
    consumers: int
    #: The keys in a block.
    keys: int
    #: Q and K's columns, and a workgroup's columns of V. Both are padded to the swizzle's width.
    dim: int
    columns: int
    q_parts: int
    kv_parts: int

    @property
    def rows(self) -> int:
        return self.consumers * wgmma.M

    @property
    def q_words(self) -> int:
        """Of one part."""
        return self.rows * self.dim // 2

    @property
    def offsets(self) -> tuple[int, int, int]:
        """Q comes first in shared memory. These are where K's ring, V's ring and the mbarriers start."""
        k = self.q_parts * self.q_words
        v = k + _STAGES * self.kv_parts * self.keys * self.dim // 2
        return k, v, v + _STAGES * self.kv_parts * self.keys * self.columns // 2

    @property
    def shared_words(self) -> int:
        return self.offsets[-1] + MBARRIER_WORDS


def _padded(width: int) -> int:
    return ceil_div(width, wgmma.SWIZZLE_WIDTH) * wgmma.SWIZZLE_WIDTH


def choose_tiling(capabilities: Capabilities, problem: Attention, precision: Precision) -> Tiling | None:
    """Of those that fit shared memory and the registers, the one with which the busiest SM finishes first."""
    queries = ample(problem.q.shape[-2])
    rows = queries * problem.gqa_group
    slices = ceil_div(problem.v.shape[-1], 128 if precision.promotes else 256)
    widths = (_padded(problem.q.shape[-1]), _padded(ceil_div(problem.v.shape[-1], slices)))
    times = {}
    for (consumers, keys), speed in tuning.FLASH_WGMMA_SPEEDS.items():
        tiling = Tiling(consumers, _even_blocks(problem, keys), *widths, precision.q_parts, precision.kv_parts)
        registers = widths[1] // 2 * (1 + precision.promotes) + keys // 2 + keys // 4 * precision.p_parts
        if 4 * tiling.shared_words > capabilities.shared_bytes or registers > (208 if consumers < 3 else 128):
            continue
        items = typical(prod(problem.k.shape[:-2])) * slices * ceil_div(rows, tiling.rows)
        # A causal row sees about half of the keys beside the queries, and a tile also has those of its other rows.
        seen = problem.most_keys + problem.causal * (tiling.rows // problem.gqa_group - queries) / 2
        length = max(seen, problem.most_keys / 2) + tuning.FLASH_WGMMA_ITEM_KEYS
        waves = ceil_div(items, capabilities.compute_units)
        times[tiling] = waves * tiling.rows * length / speed
    return min(times, key=times.__getitem__, default=None)


def _even_blocks(problem: Attention, keys: int) -> int:
    """If every row has the same few blocks, they are made no longer than it takes to cover the keys."""
    count = problem.k.shape[-2]
    varies = problem.causal or problem.length is not None or is_open(count)
    if varies or isinstance(problem.k, Paged) or not keys < count <= 4 * keys:
        return keys
    return ceil_div(count, ceil_div(count, keys) * wgmma.K) * wgmma.K


def _query_loader(problem: Attention, precision: Precision, tiling: Tiling, arguments: Arguments) -> Loader | None:
    """If TMA can fetch Q. It then sees [batch..., KV heads, queries, GQA group, dim]."""
    q = problem.q
    group = problem.gqa_group
    if not isinstance(q, Stored) or q.dtype is not precision.dtype or tiling.rows % group:
        return None
    if group > 1:
        *batch, head, query, column = q.strides
        shape = (*problem.k.shape[:-2], q.shape[-2], group, q.shape[-1])
        q = replace(q, shape=shape, strides=(*batch, head * group, query, head, column))
    if not suits_tma(q) or problem.q.strides[-2] <= 0:  # type: ignore[attr-defined]
        return None
    loader = Loader.of(q, tiling.rows, tiling.dim, arguments)
    return loader._replace(tensor=loader.tensor and loader.tensor._replace(folded=group))


def _boxed(source: Source, block_keys: int) -> Stored | None:
    """A paged cache's pool as [KV heads, boxes, keys, dim], if TMA can copy it."""
    if not (isinstance(source, Paged) and isinstance(pool := source.pool, Stored) and pool.dtype.is_half):
        return None
    keys = min(source.page_keys, block_keys)
    heads, slots, dim = pool.shape
    head, slot, column = pool.strides
    boxed = replace(pool, shape=(heads, slots // keys, keys, dim), strides=(head, keys * slot, slot, column))
    return boxed if suits_tma(boxed) else None


def _cache_loaders(k: Source, v: Source, tiling: Tiling, arguments: Arguments) -> tuple[list[Loader], int]:
    """Of K and of V, and the keys in a box, which is 1 unless TMA copies pages."""
    widths = (tiling.dim, tiling.columns)
    pools = [pool for source in (k, v) if (pool := _boxed(source, tiling.keys))]
    if len(pools) < 2:
        return [Loader.of(source, tiling.keys, width, arguments) for source, width in zip((k, v), widths)], 1
    keys = pools[0].shape[-2]
    return [
        Loader.of(pool, keys, width, arguments)._replace(rows=tiling.keys) for pool, width in zip(pools, widths)
    ], keys


def plan(planner: Planner, problem: Attention, precision: Precision, tiling: Tiling) -> None:
    capabilities = planner.capabilities
    k, v = readable_cache(planner, problem, precision, tiling.keys)
    twice = tiling.consumers == 1 and 2 * 4 * tiling.shared_words + _RESERVED_BYTES <= capabilities.shared_bytes
    arguments, bound, grid, items, partial = divided(
        planner, problem, tiling.rows, tiling.columns, tiling.keys, 1 + twice
    )
    loaders, box_keys = _cache_loaders(k, v, tiling, arguments)
    grid = grid._replace(box_keys=box_keys, shifted=box_keys > 1)
    resident = (1 + twice) * capabilities.compute_units
    uneven = problem.causal and problem.window is None
    stays = tiling.consumers > 1 and (not uneven or typical(items) >= tuning.FLASH_WGMMA_BALANCED_ITEMS * resident)
    groups = least(items, resident) if stays else items
    q = _query_loader(problem, precision, tiling, arguments)
    spec = (bound, q, *loaders, precision, tiling, grid, arguments.count(items), arguments.count(groups))
    threads = Roles(tiling.consumers, all(loader.tensor for loader in loaders)).threads
    planner.launch("tile attention", _kernel, spec, arguments, groups, threads, problem.terms)
    plan_combine(planner, problem, partial)


class _Rings(NamedTuple):
    q: Ring | None
    k: Ring
    v: Ring


def _kernel(
    problem: Attention,
    q: Loader | None,
    k: Loader,
    v: Loader,
    precision: Precision,
    tiling: Tiling,
    grid: Grid,
    items: Value,
    groups: Value,
) -> None:
    grid.prefetch_sequence(problem, ir.group_id())
    shared = ir.shared(ir.u32, tiling.shared_words)
    k_offset, v_offset, mbarriers = tiling.offsets
    rings = _Rings(
        q and Ring(shared, 0, mbarriers, 1, [q]),
        Ring(shared, k_offset, mbarriers + 4, _STAGES, [k] * tiling.kv_parts),
        Ring(shared, v_offset, mbarriers + 4 + 4 * _STAGES, _STAGES, [v] * tiling.kv_parts),
    )
    roles = Roles(tiling.consumers, rings.k.all_by_tma and rings.v.all_by_tma)
    with ir.when(ir.thread_id() == 0):
        for ring in filter(None, rings):
            ring.initialize(4 * tiling.consumers)
    ir.barrier()
    # The blocks so far, and the items that had any.
    turn = ir.Variable(0)
    q_turn = ir.Variable(0)

    def own_items() -> Iterator[Item]:
        """Items get shorter, so every other round deals them out in reverse."""
        for first in ir.loop(0, items, groups):
            number = first + ir.where(first // groups % 2 == 0, ir.group_id(), groups - 1 - ir.group_id())
            with ir.when(number < items):
                yield (item := grid.item(problem, ir.assume(ir.cast(number, ir.i32), 0)))
                turn.value += item.blocks
                q_turn.value += ir.minimum(item.blocks, 1)

    warpgroup = roles.warpgroup()
    with ir.when(warpgroup == tiling.consumers), ir.when(roles.become_producer()):
        for item in own_items():
            _produce(problem, tiling, rings, item, turn.value, q_turn.value)
    with ir.otherwise():
        roles.become_consumer()
        for item in own_items():
            rows = WarpRows(problem, precision, item, ir.thread_id() // WARP * WARP_ROWS)
            _Consumer(problem, precision, tiling, shared, rings, rows, warpgroup).run(item, turn.value, q_turn.value)


def _boxes(cache: Source, item: Item, first_key: Value) -> list[tuple[At, Int]]:
    """A block's boxes in a paged cache. One that lies before key 0 is shifted out whole, and so is all zeros."""
    if not item.shifted:
        return []
    assert isinstance(cache, Paged)
    boxes: list[tuple[At, Int]] = []
    for offset in range(0, item.block_keys, item.box_keys):
        key = first_key + offset
        head, slot = cache.in_pool((*item.outer, ir.maximum(key, 0)))
        boxes.append(((head, slot // item.box_keys), -ir.where(key < 0, item.box_keys, item.shift(key))))
    return boxes


def _produce(problem: Attention, tiling: Tiling, rings: _Rings, item: Item, first_turn: Value, q_turn: Value) -> None:
    """Q comes after the first K, since its room is free only once the item before has had its last."""
    outers = item.outers(tiling.kv_parts)
    for block in ir.loop(item.blocks, unroll=0):
        key = item.first_key(block)
        boxes = _boxes(problem.k, item, key)
        rings.k.fill(first_turn + block, [Load(outer, (key, 0), item.stop, boxes) for outer in outers])
        if rings.q:
            query = item.first_row // problem.gqa_group
            load = Load((*item.outer, query), (0, 0), 0) if problem.gqa_group > 1 else Load(item.outer, (query, 0), 0)
            with ir.when(block == 0):
                rings.q.fill(q_turn, [load])
        rings.v.fill(first_turn + block, [Load(outer, (key, item.first_column), item.stop, boxes) for outer in outers])


class _Consumer:
    def __init__(
        self,
        problem: Attention,
        precision: Precision,
        tiling: Tiling,
        shared: Array,
        rings: _Rings,
        rows: WarpRows,
        warpgroup: Value,
    ) -> None:
        self._precision = precision
        self._tiling = tiling
        self._shared = shared
        self._q_ring, self._k_ring, self._v_ring = rings
        self._rows = rows
        self._dim = problem.q.shape[-1]
        self._first_row = warpgroup * wgmma.M
        self._pv = wgmma.Accumulator(tiling.columns, precision.dtype)
        self._totals = [ir.Variable(0.0, 2) for _ in range(tiling.columns // 4 * precision.promotes)]

    def run(self, item: Item, first_turn: Value, q_turn: Value) -> None:
        if self._q_ring is None:
            self._store_queries()
        with ir.when(item.blocks > 0):
            if self._q_ring:
                self._q_ring.wait(q_turn)
            self._k_ring.wait(first_turn)
            ps, rescales = self._softmax(self._start_qk(first_turn), 0, item, (first_turn, q_turn), 0)
            held = [list(map(ir.Variable, part)) for part in self._rows.fragments(ps)]
            factors = [ir.Variable(rescale) for rescale in rescales]
            for block in ir.loop(1, item.blocks, unroll=0):
                turn = first_turn + block
                qk = self._start_qk(turn)
                self._start_pv(turn - 1, held, factors)
                ps, rescales = self._softmax(qk, 1, item, (turn, q_turn), block)
                self._finish_pv(turn - 1)
                for variables, values in zip([*held, factors], [*self._rows.fragments(ps), rescales]):
                    for variable, value in zip(variables, values):
                        variable.value = value
            self._start_pv(first_turn + item.blocks - 1, held, factors)
            self._finish_pv(first_turn + item.blocks - 1)
        self._rows.finish(self._results())

    def _softmax(
        self, qk: wgmma.Accumulator, pending: int, item: Item, turns: tuple[Value, Value], block: Int
    ) -> tuple[list[Value], list[Value]]:
        """It ends by waiting for the next K. That branch keeps the compiler from waiting for P V before the softmax."""
        turn, q_turn = turns
        wgmma.wait_mma(pending)
        self._k_ring.release(turn)
        if self._q_ring:
            with ir.when(block + 1 == item.blocks):
                self._q_ring.release(q_turn)
        found = self._rows.softmax(qk.pairs(), item.first_key(block))
        with ir.when(block + 1 < item.blocks):
            self._k_ring.wait(turn + 1)
        return found

    def _finish_pv(self, turn: Value) -> None:
        wgmma.wait_mma(0)
        self._v_ring.release(turn)

    def _results(self) -> list[Value]:
        pairs = self._pv.pairs()
        return [total.value + pair for total, pair in zip(self._totals, pairs)] or pairs

    def _store_queries(self) -> None:
        tiling = self._tiling
        chunks = self._rows.queries(self._dim, CHUNK)
        tma.warpgroup_barrier()  # the item before has done with its Q
        for part, row, column, words in chunks:
            self._shared.store(part * tiling.q_words + wgmma.swizzled(row, column, tiling.rows), words)
        tma.fence()
        tma.warpgroup_barrier()

    def _start_qk(self, turn: Value) -> wgmma.Accumulator:
        tiling = self._tiling
        k = self._k_ring.tiles(turn)
        q = self._first_row * wgmma.ROW_WORDS
        accumulator = wgmma.Accumulator(tiling.keys, self._precision.dtype)
        terms = float_parts.terms(tiling.q_parts, tiling.kv_parts)
        steps = [
            (
                q + (q_part * tiling.q_words + wgmma.operand_offset(0, column, tiling.rows)),
                k[k_part] + wgmma.operand_offset(0, column, tiling.keys),
            )
            for (q_part, k_part), column in product(terms, range(0, self._dim, wgmma.K))
        ]
        accumulator.mma_async(self._shared, steps, replace=True)
        return accumulator

    def _start_pv(self, turn: Value, ps: Sequence[Sequence[ir.Variable]], rescales: Sequence[ir.Variable]) -> None:
        """Bring the results so far to this block's running max, and start to add its P V."""
        keys = self._tiling.keys
        pairs = [pair * rescales[number % 2].value for number, pair in enumerate(self._results())]
        for total, pair in zip(self._totals, pairs):
            total.value = pair
        if not self._totals:
            self._pv.assign(pairs)
        v = self._v_ring.wait(turn)
        steps = [
            (fragment.value, v[v_part] + wgmma.operand_offset(number * wgmma.K, 0, keys))
            for p_part, v_part in float_parts.terms(len(ps), len(v))
            for number, fragment in enumerate(ps[p_part])
        ]
        self._pv.mma_async(self._shared, steps, transposed_b_rows=keys, replace=self._precision.promotes)
