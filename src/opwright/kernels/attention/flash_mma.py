"""Attention for many queries on a GPU's matrix units, with f16 keys and values.

A group takes rows that are (query, head) pairs of one key head, and each subgroup one tile's height of them. Queries
and weights are each split into two halves, the leading bits and the rest, so the result is as good as float32.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Value, math
from opwright.ir.mma import mma_shape
from opwright.kernels.attention.problem import Attention, finite
from opwright.kernels.core import views
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import At, Source
from opwright.kernels.matmul.activation_quantization import magnitude_bits
from opwright.kernels.matmul.tile_loaders import RUN, half_scale

_SUBGROUPS = 4
#: Keys in a block: the first that fits is used.
_KEYS = (64, 32)
_MOST_DIM = 128
_PAD = 4
#: Weights are scaled up by this, so that small ones stay clear of f16's subnormals.
WEIGHT_SCALE = 16384.0


class _Memory(NamedTuple):
    """Strides in words. One array holds a block of keys and one of values, and before that the queries."""

    rows: int
    keys: int
    dim: int

    @property
    def stride(self) -> int:
        return self.dim // 2 + _PAD

    @property
    def sum_stride(self) -> int:
        """The other holds a block's products, then both halves of its weights, then its weighted values."""
        return self.keys + _PAD

    @property
    def sizes(self) -> tuple[int, int]:
        return max(2 * self.keys, self.rows) * self.stride, self.rows * self.sum_stride


def plan(planner: Planner, problem: Attention) -> bool:
    """Returns whether the device and the problem suit this template."""
    capabilities = planner.capabilities
    queries, dim = problem.q.shape[-2:]
    size = _SUBGROUPS * capabilities.subgroup_size
    tile = capabilities.mma_shape
    if tile is None or max(tile) > 16 or not tile[0] <= capabilities.subgroup_size <= 2 * tile[0]:
        return False
    halves = problem.k.dtype is ir.f16 and problem.v.dtype is ir.f16 and dim == problem.v.shape[-1]
    if not halves or dim % 16 or dim > _MOST_DIM or queries < 16 or size > capabilities.max_group_size:
        return False
    options = (_Memory(_SUBGROUPS * tile[0], keys, dim) for keys in _KEYS)
    memory = next((option for option in options if 4 * sum(option.sizes) <= capabilities.shared_bytes), None)
    if memory is None:
        return False
    arguments, bound = problem.bind(planner)
    blocks = ceil_div(queries * problem.share, memory.rows)
    planner.launch(
        "tile attention",
        _kernel,
        (bound, memory, arguments.count(blocks)),
        arguments,
        prod(problem.k.shape[:-2]) * blocks,
        size,
    )
    return True


class _Thread:
    """A row belongs to `sharers` threads of its subgroup, which take turns with its runs of columns."""

    def __init__(self) -> None:
        height = mma_shape()[0]
        subgroup = ir.capabilities().subgroup_size
        self.sharers = subgroup // height
        self.top = ir.thread_id() // subgroup * height
        self.row = self.top + ir.thread_id() % height
        self._first = ir.thread_id() % subgroup // height * RUN

    def runs(self, width: int) -> list[Value]:
        return [self._first + start for start in range(0, width, self.sharers * RUN)]

    def across(self, values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all of a row's values."""
        total = ir.reduce_lanes(reduce(combine, values), combine)
        return combine(total, ir.shuffle_xor(total, mma_shape()[0])) if self.sharers > 1 else total


def split(x: Value) -> list[Value]:
    """Words of the halves that hold the leading 11 bits, and of those nearest to the rest."""
    high = ir.bitcast(ir.bits_of(x) & 0xFFFFE000, ir.f32)
    return [ir.bitcast(ir.cast(part, ir.f16), ir.u32) for part in (high, x - high)]


def _kernel(problem: Attention, memory: _Memory, blocks: Value) -> None:
    q = problem.q
    k = problem.k
    thread = _Thread()
    number, *batch, key_head = views.unravel(ir.group_id(), (blocks, *k.shape[:-2]))
    first = flat_id((blocks - 1 - number) * memory.rows, ir.i32)  # the longest first, so that groups finish together
    last = ir.assume(q.shape[-2] * problem.share - 1, 0)
    row = ir.minimum(first + thread.row, last)
    at = (*batch, key_head * problem.share + row % problem.share, row // problem.share)
    operands, sums = (ir.shared(ir.u32, size) for size in memory.sizes)
    queries, scale = _query_tiles(q, at, thread, memory, operands)
    visible, stop = problem.visible(at[-1]), problem.visible(ir.minimum(first + memory.rows - 1, last) // problem.share)
    top, weight = ir.Variable(-inf), ir.Variable(0.0)
    totals = [ir.Variable(0.0, RUN) for _ in thread.runs(memory.dim)]
    for base in ir.loop(0, stop, memory.keys):
        _fetch((k, problem.v), (*batch, key_head), base, stop, memory, operands)
        products = _through(sums, _products(queries, memory, operands), thread, memory)
        keys = (ir.ramp(base + run, RUN) for run in thread.runs(memory.keys))
        logits = [problem.logit((*at, key), product * scale, visible) for key, product in zip(keys, products)]
        before = top.value
        top.value = ir.maximum(thread.across(logits, ir.maximum), before)
        shift = finite(top.value)
        fade = math.exp_nonpositive(before - shift)
        weights = [math.exp_nonpositive(x - shift) for x in logits]
        weight.value = ir.mad(weight.value, fade, thread.across(weights, Value.__add__))
        for total, added in zip(totals, _weighted_values(weights, thread, memory, operands, sums)):
            total.value = ir.mad(total.value, fade, added)
    with ir.when(first + thread.row <= last):
        for run, total in zip(thread.runs(memory.dim), totals):
            problem.put(at, 0, ir.ramp(run, RUN), total.value, top.value, weight.value * WEIGHT_SCALE, WEIGHT_SCALE)


def _query_tiles(q: Source, at: At, thread: _Thread, memory: _Memory, array: Array) -> tuple[list[list[Value]], Value]:
    """For each part of the queries its tiles along the dimension, and what undoes this row's scaling."""
    runs = thread.runs(memory.dim)
    values = [ir.splat(ir.cast(q[(*at, ir.ramp(run, RUN))], ir.f32), RUN) for run in runs]
    factor, scale = half_scale(thread.across([magnitude_bits(value) for value in values], ir.maximum))
    parts = [split(value * factor) for value in values]
    tiles = []
    for part in range(1 if q.dtype is ir.f16 else 2):
        for run, words in zip(runs, parts):
            array.store(thread.row * memory.stride + run // 2, words[part])
        ir.barrier()
        starts = range(0, memory.dim // 2, mma_shape()[2] // 2)
        tiles.append(
            [ir.load_fragment(array, thread.top * memory.stride + start, memory.stride, "a") for start in starts]
        )
        ir.barrier()
    return tiles, scale


def _fetch(pair: Sequence[Source], at: At, base: Value, stop: Value, memory: _Memory, array: Array) -> None:
    each = memory.dim // RUN
    moves = []
    for start in range(0, memory.keys * each, ir.group_size()):
        item = (start + ir.thread_id()) % (memory.keys * each)
        key = item // each
        column = item % each * RUN
        for below, source in zip((0, memory.keys), pair):
            run = source[(*at, ir.assume(ir.minimum(base + key, stop - 1), 0), ir.ramp(column, RUN))]
            moves.append(((below + key) * memory.stride + column // 2, ir.bitcast(ir.splat(run, RUN), ir.u32)))
    for place, words in moves:
        array.store(place, words)
    ir.barrier()


def _products(queries: list[list[Value]], memory: _Memory, array: Array) -> list[ir.MmaAccumulator]:
    _, width, deep = mma_shape()
    totals = [ir.MmaAccumulator() for _ in range(memory.keys // width)]
    for step, parts in enumerate(zip(*queries)):
        for number, total in enumerate(totals):
            keys = ir.load_fragment(array, number * width * memory.stride + step * deep // 2, memory.stride, "b")
            for part in parts:
                total.mma(part, keys)
    return totals


def _through(array: Array, tiles: Sequence[ir.MmaAccumulator], thread: _Thread, memory: _Memory) -> list[Value]:
    """This thread's runs of a row of tiles."""
    width = mma_shape()[1]
    for number, tile in enumerate(tiles):
        tile.store(array, thread.top * memory.sum_stride + number * width, memory.sum_stride)
    ir.barrier()
    runs = [array.load(thread.row * memory.sum_stride + run, RUN) for run in thread.runs(width * len(tiles))]
    ir.barrier()
    return [ir.bitcast(run, ir.f32) for run in runs]


def _weighted_values(
    weights: list[Value], thread: _Thread, memory: _Memory, operands: Array, sums: Array
) -> list[Value]:
    _, width, deep = mma_shape()
    stride = memory.sum_stride
    for run, weight in zip(thread.runs(memory.keys), weights):
        for part, words in enumerate(split(weight * WEIGHT_SCALE)):
            sums.store(thread.row * stride + (part * memory.keys + run) // 2, words)
    ir.barrier()
    keys = range(0, memory.keys, deep)
    tiles = [
        [ir.load_fragment(sums, thread.top * stride + (part + key) // 2, stride, "a") for part in (0, memory.keys)]
        for key in keys
    ]
    ir.barrier()
    found: list[Value] = []
    for start in range(0, memory.dim, memory.keys):
        columns = range(start, min(start + memory.keys, memory.dim), width)
        totals = [ir.MmaAccumulator() for _ in columns]
        for key, parts in zip(keys, tiles):
            for column, total in zip(columns, totals):
                place = (memory.keys + key) * memory.stride + column // 2
                values = ir.load_fragment(operands, place, memory.stride, "b_transposed")
                for tile in parts:
                    total.mma(tile, values)
        found += _through(sums, totals, thread, memory)
    return found
