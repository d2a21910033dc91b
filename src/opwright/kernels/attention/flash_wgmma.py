"""FlashAttention-3 on Hopper, with wgmma, TMA, and producer and consumer warps: prefill, and decode of a long cache.

The producer keeps a ring of K's blocks and one of V's full. Each consumer warpgroup has 64 rows, whose Q it holds in
shared memory. S = Q K^T stays in registers, where the online softmax turns it into P, the A operand of the wgmma for
P V. The softmax of one block runs while the tensor cores multiply P V of the block before.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value, tma, wgmma
from opwright.kernels import tuning
from opwright.kernels.attention.problem import Attention, plan_combine
from opwright.kernels.attention.register_softmax import WARP_ROWS, WarpRows
from opwright.kernels.attention.tiles import Grid, Item, Precision, divided, in_whole_chunks
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.matmul.tma_pipeline import MBARRIER_WORDS, WARP, Load, Loader, Ring, Roles

_Fragments = Sequence[tuple[int, ir.Variable]]


class Tiling(NamedTuple):
    consumers: int
    #: The keys in a block, and the stages of each ring.
    keys: int
    stages: int
    #: Q and K's columns, and a workgroup's columns of V. Both are padded to the swizzle's width.
    dim: int
    columns: int
    q_parts: int

    @property
    def q_words(self) -> int:
        """Of one part, for one consumer."""
        return wgmma.M * self.dim // 2

    @property
    def offsets(self) -> tuple[int, int, int]:
        """Q comes first in shared memory. These are where K's ring, V's ring and the mbarriers start."""
        k = self.consumers * self.q_parts * self.q_words
        v = k + self.stages * self.keys * self.dim // 2
        return k, v, v + self.stages * self.keys * self.columns // 2

    @property
    def shared_words(self) -> int:
        return self.offsets[-1] + MBARRIER_WORDS


def _padded(width: int) -> int:
    return ceil_div(width, wgmma.SWIZZLE_WIDTH) * wgmma.SWIZZLE_WIDTH


def choose_tiling(capabilities: Capabilities, problem: Attention, precision: Precision) -> Tiling | None:
    """The first of the table that fits shared memory and the registers, and that the problem can fill."""
    rows = problem.q.shape[-2] * problem.gqa_group
    width = problem.v.shape[-1]
    slices = ceil_div(width, 128 if precision.promotes else 256)
    columns = _padded(ceil_div(width, slices))
    for consumers, keys, stages in tuning.FLASH_WGMMA_TILINGS:
        tiling = Tiling(consumers, keys, stages, _padded(problem.q.shape[-1]), columns, precision.q_parts)
        registers = columns // 2 * (1 + precision.promotes) + keys // 2 + keys // 4 * precision.p_parts
        groups = prod(problem.k.shape[:-2]) * slices * ceil_div(rows, consumers * wgmma.M)
        fills = consumers == 1 or (rows > (consumers - 1) * wgmma.M and groups >= capabilities.compute_units * 3 // 4)
        fits = 4 * tiling.shared_words <= capabilities.shared_bytes and registers <= (208 if consumers < 3 else 128)
        if fits and fills:
            return tiling
    return None


def plan(planner: Planner, problem: Attention, precision: Precision, tiling: Tiling) -> None:
    capabilities = planner.capabilities
    k, v = (in_whole_chunks(planner, source) for source in (problem.k, problem.v))
    per_sm = 1 if tiling.consumers > 1 else min(2, capabilities.shared_bytes // (4 * tiling.shared_words + 1024) or 1)
    rows = tiling.consumers * wgmma.M
    arguments, bound, grid, items, partial = divided(planner, problem, rows, tiling.columns, tiling.keys, per_sm)
    loaders = (Loader.of(k, tiling.keys, tiling.dim, arguments), Loader.of(v, tiling.keys, tiling.columns, arguments))
    groups = min(items, per_sm * capabilities.compute_units) if tuning.FLASH_PERSISTENT else items
    spec = (bound, *loaders, precision, tiling, grid, arguments.count(items), arguments.count(groups))
    threads = Roles(tiling.consumers, all(loader.tensor for loader in loaders)).threads
    planner.launch("tile attention", _kernel, spec, arguments, groups, threads)
    plan_combine(planner, problem, partial)


def _kernel(
    problem: Attention,
    k: Loader,
    v: Loader,
    precision: Precision,
    tiling: Tiling,
    grid: Grid,
    items: Value,
    groups: Value,
) -> None:
    shared = ir.shared(ir.u32, tiling.shared_words)
    k_offset, v_offset, mbarriers = tiling.offsets
    k_ring = Ring(shared, k_offset, mbarriers, tiling.stages, [k])
    v_ring = Ring(shared, v_offset, mbarriers + MBARRIER_WORDS // 2, tiling.stages, [v])
    roles = Roles(tiling.consumers, k_ring.all_by_tma and v_ring.all_by_tma)
    with ir.when(ir.thread_id() == 0):
        k_ring.initialize(4 * tiling.consumers)
        v_ring.initialize(4 * tiling.consumers)
    ir.barrier()

    def own_items() -> Iterator[Item]:
        """Items get shorter, so every other round deals them out in reverse."""
        for first in ir.loop(0, items, groups):
            number = first + ir.where(first // groups % 2 == 0, ir.group_id(), groups - 1 - ir.group_id())
            with ir.when(number < items):
                yield grid.item(problem, ir.assume(ir.cast(number, ir.i32), 0))

    turn = ir.Variable(0)
    warpgroup = roles.warpgroup()
    with ir.when(warpgroup == tiling.consumers), ir.when(roles.become_producer()):
        for item in own_items():
            for block in ir.loop(item.blocks, unroll=0):
                base = item.stop - (block + 1) * tiling.keys
                k_ring.fill(turn.value, [Load(item.outer, (ir.assume(base, -256, 1 << 30), 0), item.stop)])
                v_ring.fill(
                    turn.value, [Load(item.outer, (ir.assume(base, -256, 1 << 30), item.first_column), item.stop)]
                )
                turn.value += 1
    with ir.otherwise():
        roles.become_consumer()
        for item in own_items():
            rows = WarpRows(problem, precision, item, ir.thread_id() // WARP * WARP_ROWS)
            consumer = _Consumer(problem, precision, tiling, shared, (k_ring, v_ring), rows, warpgroup)
            consumer.run(item, turn.value)
            turn.value += item.blocks


class _Consumer:
    def __init__(
        self,
        problem: Attention,
        precision: Precision,
        tiling: Tiling,
        shared: Array,
        rings: tuple[Ring, Ring],
        rows: WarpRows,
        warpgroup: Value,
    ) -> None:
        self._precision = precision
        self._tiling = tiling
        self._shared = shared
        self._k_ring, self._v_ring = rings
        self._rows = rows
        self._dim = problem.q.shape[-1]
        self._q = warpgroup * (tiling.q_parts * tiling.q_words)
        self._pv = wgmma.Accumulator(tiling.columns, precision.dtype)
        self._totals = [ir.Variable(0.0, 2) for _ in range(tiling.columns // 4 * precision.promotes)]

    def run(self, item: Item, first_turn: Value) -> None:
        self._store_queries()
        with ir.when(item.blocks > 0):
            self._k_ring.wait(first_turn)
            ps, rescales = self._softmax(self._start_qk(first_turn), 0, item, first_turn, 0)
            held = [(key, ir.Variable(fragment)) for key, fragment in self._rows.fragments(ps)]
            factors = [ir.Variable(rescale) for rescale in rescales]
            for block in ir.loop(1, item.blocks, unroll=0):
                turn = first_turn + block
                qk = self._start_qk(turn)
                self._start_pv(turn - 1, held, factors)
                ps, rescales = self._softmax(qk, 1, item, turn, block)
                self._finish_pv(turn - 1)
                for (_, variable), (_, fragment) in zip(held, self._rows.fragments(ps)):
                    variable.value = fragment
                for variable, rescale in zip(factors, rescales):
                    variable.value = rescale
            self._start_pv(first_turn + item.blocks - 1, held, factors)
            self._finish_pv(first_turn + item.blocks - 1)
        self._rows.finish(self._results())

    def _softmax(
        self, qk: wgmma.Accumulator, pending: int, item: Item, turn: Value, block: Int
    ) -> tuple[list[Value], list[Value]]:
        """It ends by waiting for the next K. That branch keeps the compiler from waiting for P V before the softmax."""
        wgmma.wait_mma(pending)
        self._k_ring.release(turn)
        found = self._rows.softmax(qk.pairs(), item.stop - (block + 1) * self._tiling.keys)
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
        chunks = self._rows.queries(self._dim)
        tma.warpgroup_barrier()  # the item before has done with its Q
        for part, row, column, words in chunks:
            index = self._q + part * self._tiling.q_words + wgmma.swizzled(row % wgmma.M, column, wgmma.M)
            self._shared.store(index, words)
        tma.fence()
        tma.warpgroup_barrier()

    def _start_qk(self, turn: Value) -> wgmma.Accumulator:
        tiling = self._tiling
        (k,) = self._k_ring.tiles(turn)
        accumulator = wgmma.Accumulator(tiling.keys, self._precision.dtype)
        steps = [
            (
                self._q + (part * tiling.q_words + wgmma.operand_offset(0, column, wgmma.M)),
                k + wgmma.operand_offset(0, column, tiling.keys),
            )
            for part in reversed(range(tiling.q_parts))  # the smallest first, so that less of it is rounded away
            for column in range(0, self._dim, wgmma.K)
        ]
        accumulator.mma_async(self._shared, steps, replace=True)
        return accumulator

    def _start_pv(self, turn: Value, fragments: _Fragments, rescales: Sequence[ir.Variable]) -> None:
        """Bring the results so far to this block's running max, and start to add its P V."""
        keys = self._tiling.keys
        pairs = [pair * rescales[number % 2].value for number, pair in enumerate(self._results())]
        for total, pair in zip(self._totals, pairs):
            total.value = pair
        if not self._totals:
            self._pv.assign(pairs)
        (v,) = self._v_ring.wait(turn)
        steps = [(fragment.value, v + wgmma.operand_offset(key, 0, keys)) for key, fragment in fragments]
        self._pv.mma_async(self._shared, steps, transposed_b_rows=keys, replace=self._precision.promotes)
