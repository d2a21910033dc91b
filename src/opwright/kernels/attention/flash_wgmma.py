"""Attention for many queries or a long cache, with f16 keys and values, on a GPU that multiplies panels.

A team takes rows that are (query, head) pairs of one key head. Their logits and weights never leave its registers.
As in `attention_tiles.py`, queries and weights are each split into two halves.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import e, inf, log2, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value, wgmma
from opwright.kernels.attention.flash_mma import WEIGHT_SCALE, split
from opwright.kernels.attention.problem import MOST_PIECES, Attention, finite, piece_bounds, plan_merge
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import At, Source
from opwright.kernels.matmul.activation_quantization import magnitude_bits
from opwright.kernels.matmul.tile_loaders import RUN, half_scale

#: For each dimension that is served, the keys in a block.
_KEYS = {64: 128, 128: 64}
#: The shortest piece of the keys and the most pieces, for many queries and for few.
_PIECES, _FEW_PIECES = (512, MOST_PIECES), (128, 2 * MOST_PIECES)
#: With few queries most of a team's rows are idle. From these rows and keys on, its copies still outrun other loads.
_FEW_ROWS, _LONG_CACHE = 4, 1024


class _Memory(NamedTuple):
    """Two stages, each with a block of keys and one of values, and then the parts of the queries."""

    keys: int
    dim: int
    parts: int

    @property
    def block(self) -> int:
        return self.keys * self.dim // 2

    def stage(self, base: Value) -> Value:
        return base // self.keys % 2 * (2 * self.block)

    def queries(self, part: int) -> int:
        return 4 * self.block + part * wgmma.M * self.dim // 2


def plan(planner: Planner, problem: Attention) -> bool:
    """Returns whether the device and the problem suit this template."""
    queries, dim = problem.q.shape[-2:]
    halves = problem.k.dtype is ir.f16 and problem.v.dtype is ir.f16
    if not (planner.capabilities.wgmma and halves and dim in _KEYS and dim == problem.v.shape[-1]):
        return False
    few = queries < 16
    if few and (queries * problem.share < _FEW_ROWS or problem.k.shape[-2] < _LONG_CACHE):
        return False
    memory = _Memory(_KEYS[dim], dim, 1 if problem.q.dtype is ir.f16 else 2)
    if 4 * memory.queries(memory.parts) > planner.capabilities.shared_bytes:
        return False
    blocks = ceil_div(queries * problem.share, wgmma.M)
    items = prod(problem.k.shape[:-2]) * blocks
    # A processor needs two teams, so that one multiplies while the other finds its weights.
    pieces, partial = problem.cut(
        items, 3 * planner.capabilities.compute_units // 2, *(_FEW_PIECES if few else _PIECES)
    )
    arguments, bound = problem.bind(planner)
    spec = (bound, memory, arguments.count(blocks), arguments.size(pieces))
    planner.launch("tile attention", _kernel, spec, arguments, items * pieces, wgmma.WARPGROUP)
    plan_merge(planner, problem, partial)
    return True


def _across(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a row's values over the four threads that share it."""
    total = ir.reduce_lanes(reduce(combine, values), combine)
    return ir.reduce_lane_group([total], lambda a, b: [combine(a[0], b[0])], 4)[0]


def _larger(a: Value, b: Value) -> Value:
    """It passes over a NaN, which still reaches the result through its own weight."""
    return ir.native("fmax", a, b)


def _exp(x: Value) -> Value:
    return wgmma.exp2(x * log2(e))


class _Row:
    """One of a thread's two rows, with its running softmax. Of the row's columns it has every fourth pair."""

    def __init__(self, problem: Attention, outer: At, first: Value, last: Value, half: int) -> None:
        self._problem, (*batch, key_head) = problem, outer
        self._place, self._column = wgmma.pair_position(half)
        self._live = first + self._place <= last
        row = ir.minimum(first + self._place, last)
        self._at = (*batch, key_head * problem.share + row % problem.share, row // problem.share)
        self._visible = problem.visible(self._at[-1])
        self._top = ir.Variable(-inf)
        self._weight = ir.Variable(0.0, 2)
        self._totals = [ir.Variable(0.0, 2) for _ in range(problem.v.shape[-1] // 8)]
        self._scale = self._fade = ir.value_of(1.0)

    def store_query(self, memory: _Memory, array: Array) -> None:
        columns = [self._column * (RUN // 2) + start for start in range(0, memory.dim, 4 * RUN)]
        runs = [ir.splat(self._problem.q[(*self._at, ir.ramp(column, RUN))], RUN) for column in columns]
        if memory.parts == 1:
            parts = [[ir.bitcast(run, ir.u32)] for run in runs]
        else:
            runs = [ir.cast(run, ir.f32) for run in runs]
            factor, self._scale = half_scale(_across([magnitude_bits(run) for run in runs], ir.maximum))
            parts = [split(run * factor) for run in runs]
        for column, words in zip(columns, parts):
            for part, run in enumerate(words):
                array.store(memory.queries(part) + wgmma.swizzled(self._place, column, wgmma.M), run)

    def weights(self, products: Sequence[Value], base: Value) -> list[list[Value]]:
        """For each pair of a block's products, the two words of its weights."""
        keys = (ir.ramp(base + self._column + 8 * number, 2) for number in range(len(products)))
        logits = [
            self._problem.logit((*self._at, key), product * self._scale, self._visible)
            for key, product in zip(keys, products)
        ]
        before = self._top.value
        self._top.value = _larger(_across(logits, _larger), before)
        shift = finite(self._top.value)
        self._fade = _exp(before - shift)
        weights = [_exp(x - shift) * WEIGHT_SCALE for x in logits]
        self._weight.value = ir.mad(self._weight.value, self._fade, reduce(Value.__add__, weights))
        return [split(weight) for weight in weights]

    def add(self, weighted: Sequence[Value]) -> None:
        """The matrix units round towards zero, so they sum only one block."""
        for total, added in zip(self._totals, weighted):
            total.value = ir.mad(total.value, self._fade, added)

    def finish(self, piece: Value) -> None:
        weight = _across([self._weight.value], Value.__add__) * (1 / WEIGHT_SCALE)
        top = self._top.value
        with ir.when(self._live):
            for number, total in enumerate(self._totals):
                column = ir.ramp(self._column + 8 * number, 2)
                self._problem.put(self._at, piece, column, total.value * (1 / WEIGHT_SCALE), top, weight)


def _kernel(problem: Attention, memory: _Memory, blocks: Value, pieces: Int) -> None:
    q = problem.q
    k = problem.k
    array = ir.shared(ir.u32, memory.queries(memory.parts))
    number, piece, *outer = views.unravel(ir.group_id(), (blocks, pieces, *k.shape[:-2]))
    first = flat_id((blocks - 1 - number) * wgmma.M, ir.i32)  # the longest first, so that groups finish together
    last = ir.assume(q.shape[-2] * problem.share - 1, 0)
    visible = problem.visible(ir.minimum(first + wgmma.M - 1, last) // problem.share)
    start, stop = piece_bounds(visible, piece, pieces, memory.keys)
    _fetch((k, problem.v), tuple(outer), start, stop, memory, array)
    rows = [_Row(problem, tuple(outer), first, last, half) for half in range(2)]
    for row in rows:
        row.store_query(memory, array)
    for base in ir.loop(start, stop, memory.keys):
        wgmma.wait_copies(0)
        ir.barrier()
        total = _start_products(memory.stage(base), memory, array)
        _fetch((k, problem.v), tuple(outer), base + memory.keys, stop, memory, array)
        wgmma.wait_mma(0)
        products = total.pairs()
        upper, lower = (row.weights(products[half::2], base) for half, row in enumerate(rows))
        weights = [words for both in zip(upper, lower) for words in both]
        weighted = _weighted_values(weights, memory.stage(base) + memory.block, memory, array)
        for half, row in enumerate(rows):
            row.add(weighted[half::2])
    for row in rows:
        row.finish(piece)


def _fetch(pair: Sequence[Source], at: At, base: Value, stop: Value, memory: _Memory, array: Array) -> None:
    """Start to fill a block's stage, if it has any keys. Those past the last repeat it."""
    each = memory.dim // RUN
    with ir.when(base < stop):
        for start in range(0, memory.keys, wgmma.WARPGROUP // each):
            key = start + ir.thread_id() // each
            column = ir.thread_id() % each * RUN
            place = memory.stage(base) + wgmma.swizzled(ir.thread_id() // each, column, memory.keys)
            for below, source in zip((0, memory.block), pair):
                run = source[(*at, ir.assume(ir.minimum(base + key, stop - 1), 0), ir.ramp(column, RUN))]
                index = place + (below + start * wgmma.ROW_WORDS)
                if wgmma.can_copy(run):
                    wgmma.copy_async(array, index, run)
                else:
                    array.store(index, ir.bitcast(ir.splat(run, RUN), ir.u32))
    wgmma.commit_copies()


def _start_products(keys: Value, memory: _Memory, array: Array) -> wgmma.Accumulator:
    total = wgmma.Accumulator(memory.keys)
    depths = range(0, memory.dim, wgmma.K)
    steps = [
        (memory.queries(part) + wgmma.operand_offset(0, at, wgmma.M), keys + wgmma.operand_offset(0, at, memory.keys))
        for part in reversed(range(memory.parts))  # the small terms first, so that less of them is rounded away
        for at in depths
    ]
    total.mma_async(array, steps, replace=True)
    return total


def _weighted_values(weights: Sequence[Sequence[Value]], values: Value, memory: _Memory, array: Array) -> list[Value]:
    lefts = [
        (ir.pack([words[part] for words in weights[key // 4 : key // 4 + 4]]), key)
        for part in (1, 0)
        for key in range(0, memory.keys, wgmma.K)
    ]
    totals = {column: wgmma.Accumulator(wgmma.SWIZZLE_WIDTH) for column in range(0, memory.dim, wgmma.SWIZZLE_WIDTH)}
    for column, total in totals.items():
        steps = [(left, values + wgmma.operand_offset(key, column, memory.keys)) for left, key in lefts]
        total.mma_async(array, steps, transpose_b=True, replace=True)
    wgmma.wait_mma(0)
    return [pair for total in totals.values() for pair in total.pairs()]
