"""FlashAttention on Hopper's tensor cores, with wgmma, for f16 KV: prefill, and decode over a long cache by split-KV.

A workgroup is one warpgroup. It takes 64 rows, which are (query, head) pairs of one KV head, and one split of the keys.
Blocks of K and V are double buffered in shared memory by `cp.async`. S = Q K^T stays in registers, where the online
softmax turns it into P, the A operand of the wgmma for P V. Unlike FlashAttention-3 it has no TMA and no warp
specialisation: softmax overlaps with wgmmas only between the workgroups on an SM.

As in `flash_mma.py`, P and float32 Q have a hi/lo split.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import e, inf, log2, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value, wgmma
from opwright.kernels import tuning
from opwright.kernels.attention.flash_mma import P_SCALE, split_hi_lo
from opwright.kernels.attention.problem import Attention, finite, plan_combine, split_bounds
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import At, Source
from opwright.kernels.matmul.activation_quantization import magnitude_bits
from opwright.kernels.matmul.tile_loaders import CHUNK, f16_scale


class _Layout(NamedTuple):
    """Shared memory, in words: two stages, each with a block of K and one of V, and then Q."""

    keys: int
    dim: int
    #: 2 if Q has a hi/lo split, else 1.
    q_parts: int

    @property
    def block_words(self) -> int:
        return self.keys * self.dim // 2

    def stage(self, base: Value) -> Value:
        return base // self.keys % 2 * (2 * self.block_words)

    def q_offset(self, part: int) -> int:
        return 4 * self.block_words + part * wgmma.M * self.dim // 2

    @property
    def words(self) -> int:
        return self.q_offset(self.q_parts)


def _layout(q: Source) -> _Layout:
    dim = q.shape[-1]
    return _Layout(tuning.FLASH_WGMMA_BLOCK_KEYS[dim], dim, 1 if q.dtype is ir.f16 else 2)


def supports(capabilities: Capabilities, problem: Attention) -> bool:
    if not (capabilities.wgmma and problem.suits_tensor_cores and problem.q.shape[-1] in tuning.FLASH_WGMMA_BLOCK_KEYS):
        return False
    return 4 * _layout(problem.q).words <= capabilities.shared_bytes


def plan(planner: Planner, problem: Attention, prefill: bool) -> None:
    blocks = ceil_div(problem.q.shape[-2] * problem.gqa_group, wgmma.M)
    groups = prod(problem.k.shape[:-2]) * blocks
    wanted = int(tuning.FLASH_WGMMA_GROUPS_PER_SM * planner.capabilities.compute_units)
    limits = tuning.FLASH_WGMMA_PREFILL_SPLITS if prefill else tuning.FLASH_WGMMA_DECODE_SPLITS
    splits, partial = problem.split_kv(groups, wanted, *limits)
    arguments, bound = problem.bind(planner)
    spec = (bound, _layout(problem.q), arguments.count(blocks), arguments.size(splits))
    planner.launch("tile attention", _kernel, spec, arguments, groups * splits, wgmma.WARPGROUP)
    plan_combine(planner, problem, partial)


def _reduce_row(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a row's values over the four threads that share it."""
    total = ir.reduce_lanes(reduce(combine, values), combine)
    return ir.reduce_lane_group([total], lambda a, b: [combine(a[0], b[0])], 4)[0]


def _fmax(a: Value, b: Value) -> Value:
    """One instruction. It ignores a NaN logit, which still reaches the result through its own P."""
    return ir.native("fmax", a, b)


def _exp(x: Value) -> Value:
    return wgmma.exp2(x * log2(e))


class _Row:
    """One of a thread's two rows of the wgmma accumulator, with its online softmax. It holds every fourth pair."""

    def __init__(self, problem: Attention, outer: At, first: Value, last: Value, which: int) -> None:
        self._problem = problem
        *batch, kv_head = outer
        self._row, self._column = wgmma.pair_position(which)
        self._live = first + self._row <= last
        row = ir.minimum(first + self._row, last)
        self._at = (*batch, kv_head * problem.gqa_group + row % problem.gqa_group, row // problem.gqa_group)
        self._visible = problem.visible_keys(self._at[-1])
        self._max = ir.Variable(-inf)
        self._denominator = ir.Variable(0.0, 2)
        self._accumulators = [ir.Variable(0.0, 2) for _ in range(problem.v.shape[-1] // 8)]
        self._scale = self._rescale = ir.value_of(1.0)

    def store_query(self, layout: _Layout, shared: Array) -> None:
        columns = [self._column * (CHUNK // 2) + start for start in range(0, layout.dim, 4 * CHUNK)]
        chunks = [ir.splat(self._problem.q[(*self._at, ir.ramp(column, CHUNK))], CHUNK) for column in columns]
        if layout.q_parts == 1:
            parts = [[ir.bitcast(chunk, ir.u32)] for chunk in chunks]
        else:
            chunks = [ir.cast(chunk, ir.f32) for chunk in chunks]
            factor, self._scale = f16_scale(_reduce_row([magnitude_bits(chunk) for chunk in chunks], ir.maximum))
            parts = [split_hi_lo(chunk * factor) for chunk in chunks]
        for column, words in zip(columns, parts):
            for part, chunk in enumerate(words):
                shared.store(layout.q_offset(part) + wgmma.swizzled(self._row, column, wgmma.M), chunk)

    def softmax(self, qks: Sequence[Value], base: Value) -> list[list[Value]]:
        """Update the statistics with a block's S. Returns the hi and lo words of P for each pair."""
        keys = (ir.ramp(base + self._column + 8 * number, 2) for number in range(len(qks)))
        logits = [self._problem.logit((*self._at, key), qk * self._scale, self._visible) for key, qk in zip(keys, qks)]
        old_max = self._max.value
        self._max.value = _fmax(_reduce_row(logits, _fmax), old_max)
        new_max = finite(self._max.value)
        self._rescale = _exp(old_max - new_max)
        ps = [_exp(x - new_max) * P_SCALE for x in logits]
        self._denominator.value = ir.mad(self._denominator.value, self._rescale, reduce(Value.__add__, ps))
        return [split_hi_lo(p) for p in ps]

    def accumulate(self, pv: Sequence[Value]) -> None:
        """Tensor cores round towards zero, so they sum only one block's P V, and the blocks are added up here."""
        for accumulator, added in zip(self._accumulators, pv):
            accumulator.value = ir.mad(accumulator.value, self._rescale, added)

    def finish(self, split: Value) -> None:
        denominator = _reduce_row([self._denominator.value], Value.__add__) * (1 / P_SCALE)
        row_max = self._max.value
        with ir.when(self._live):
            for number, accumulator in enumerate(self._accumulators):
                column = ir.ramp(self._column + 8 * number, 2)
                self._problem.store(self._at, split, column, accumulator.value * (1 / P_SCALE), row_max, denominator)


def _kernel(problem: Attention, layout: _Layout, blocks: Value, splits: Int) -> None:
    q = problem.q
    k = problem.k
    shared = ir.shared(ir.u32, layout.words)
    number, split, *outer = views.unravel(ir.group_id(), (blocks, splits, *k.shape[:-2]))
    # Under a causal mask the last rows have the most keys, so they are launched first.
    first = flat_id((blocks - 1 - number) * wgmma.M, ir.i32)
    last = ir.assume(q.shape[-2] * problem.gqa_group - 1, 0)
    visible = problem.visible_keys(ir.minimum(first + wgmma.M - 1, last) // problem.gqa_group)
    start, stop = split_bounds(visible, split, splits, layout.keys)
    _load_kv((k, problem.v), tuple(outer), start, stop, layout, shared)
    rows = [_Row(problem, tuple(outer), first, last, which) for which in range(2)]
    for row in rows:
        row.store_query(layout, shared)
    for base in ir.loop(start, stop, layout.keys):
        wgmma.wait_copies(0)
        ir.barrier()
        accumulator = _start_qk(layout.stage(base), layout, shared)
        _load_kv((k, problem.v), tuple(outer), base + layout.keys, stop, layout, shared)
        wgmma.wait_mma(0)
        qks = accumulator.pairs()
        upper, lower = (row.softmax(qks[which::2], base) for which, row in enumerate(rows))
        ps = [words for both in zip(upper, lower) for words in both]
        pv = _pv(ps, layout.stage(base) + layout.block_words, layout, shared)
        for which, row in enumerate(rows):
            row.accumulate(pv[which::2])
    for row in rows:
        row.finish(split)


def _load_kv(pair: Sequence[Source], at: At, base: Value, stop: Value, layout: _Layout, shared: Array) -> None:
    """Start to copy the block of K and V at `base`, if any. Keys from `stop` on repeat the last, and are masked."""
    chunks_per_row = layout.dim // CHUNK
    with ir.when(base < stop):
        for start in range(0, layout.keys, wgmma.WARPGROUP // chunks_per_row):
            key = start + ir.thread_id() // chunks_per_row
            column = ir.thread_id() % chunks_per_row * CHUNK
            first_index = layout.stage(base) + wgmma.swizzled(ir.thread_id() // chunks_per_row, column, layout.keys)
            for offset, source in zip((0, layout.block_words), pair):
                chunk = source[(*at, ir.assume(ir.minimum(base + key, stop - 1), 0), ir.ramp(column, CHUNK))]
                index = first_index + (offset + start * wgmma.ROW_WORDS)
                if wgmma.can_copy(chunk):
                    wgmma.copy_async(shared, index, chunk)
                else:
                    shared.store(index, ir.bitcast(ir.splat(chunk, CHUNK), ir.u32))
    wgmma.commit_copies()


def _start_qk(k_offset: Value, layout: _Layout, shared: Array) -> wgmma.Accumulator:
    accumulator = wgmma.Accumulator(layout.keys)
    ks = range(0, layout.dim, wgmma.K)
    steps = [
        (
            layout.q_offset(part) + wgmma.operand_offset(0, at, wgmma.M),
            k_offset + wgmma.operand_offset(0, at, layout.keys),
        )
        for part in reversed(range(layout.q_parts))  # lo before hi, so that less of it is rounded away
        for at in ks
    ]
    accumulator.mma_async(shared, steps, replace=True)
    return accumulator


def _pv(ps: Sequence[Sequence[Value]], v_offset: Value, layout: _Layout, shared: Array) -> list[Value]:
    """This thread's pairs of one block's P V. The pairs of S already have the layout of an A fragment."""
    p_fragments = [
        (ir.pack([words[part] for words in ps[key // 4 : key // 4 + 4]]), key)
        for part in (1, 0)
        for key in range(0, layout.keys, wgmma.K)
    ]
    accumulators = {
        column: wgmma.Accumulator(wgmma.SWIZZLE_WIDTH) for column in range(0, layout.dim, wgmma.SWIZZLE_WIDTH)
    }
    for column, accumulator in accumulators.items():
        steps = [(fragment, v_offset + wgmma.operand_offset(key, column, layout.keys)) for fragment, key in p_fragments]
        accumulator.mma_async(shared, steps, transpose_b=True, replace=True)
    wgmma.wait_mma(0)
    return [pair for accumulator in accumulators.values() for pair in accumulator.pairs()]
