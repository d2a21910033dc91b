"""FlashAttention's decode on a CPU. A task takes a few heads of one query, and lanes run along the head dimension.

A block of keys is taken in three passes: Q K^T, the softmax, and P V. So the running max moves once for a block, and
each product is a register tile of independent sums. The first pass prefetches both K and V.
"""

from collections.abc import Callable, Iterator
from math import inf

from opwright import ir
from opwright.ir import Int, Value, math
from opwright.kernels import tuning
from opwright.kernels.attention.paging import Paged, located
from opwright.kernels.attention.problem import Attention, finite, split_bounds
from opwright.kernels.attention.rows_cpu import copy_row, prefetch_row
from opwright.kernels.attention.unpacking_cpu import UnpackedRows
from opwright.kernels.core import views
from opwright.kernels.core.launch import floor_power
from opwright.kernels.core.sources import At, Quantized, Source
from opwright.kernels.core.transpose import sum_each

_BLOCK = tuning.FLASH_CPU_DECODE_BLOCK_KEYS
#: The most keys in a register tile of Q K^T. It divides every width of vector.
_TILE_KEYS = 4
#: Gives a vector of float32, from a key's place in a vector of keys and from a column.
_Reader = Callable[[Value, Value], Value]


def kernel(problem: Attention, heads: int, lanes: int, splits: int) -> None:
    grid = (*problem.k.shape[:-2], problem.gqa_group // heads, problem.q.shape[-2], splits)
    *batch, kv_head, chunk, query, split = views.unravel(ir.group_id(), grid)
    first = kv_head * problem.gqa_group + chunk * heads

    def position(head: Int) -> At:
        return (*batch, first + head, query)

    visible = problem.visible_keys(position(0))
    start, stop = split_bounds(visible, split, splits, lanes, problem.first_key(position(0)))
    keys, values = (_Cache(source, (*batch, kv_head), lanes) for source in (problem.k, problem.v))
    task = _Task(problem, position, heads, lanes, stop)
    for base in ir.loop(start, stop, _BLOCK):
        for offset in task.vectors(base):
            ahead = [cache.located(base + offset + lanes) for cache in (keys, values)]
            task.compute_logits(keys.reader(base + offset), base, offset, ahead)
        task.update_softmax(base)
        for offset in task.vectors(base):
            task.accumulate(values.reader(base + offset), base, offset)
    task.store(split)


def _loop(stop: Int, step: int = 1) -> Iterator[Value]:
    """A loop that surely runs, with a counter as wide as an address."""
    return ir.loop(0, ir.cast(stop, ir.i64), step, runs=True)


class _Cache:
    """The K or the V of one KV head, read a vector of keys at a time. Such a vector never straddles two pages."""

    def __init__(self, source: Source, head: At, lanes: int) -> None:
        self._source = source
        self._head = head
        self._lanes = lanes
        pool = source.pool if isinstance(source, Paged) else None
        self._unpacked = (
            UnpackedRows(pool) if isinstance(pool, Quantized) and pool.packing.interleave == lanes else None
        )

    def located(self, key: Value) -> tuple[Source, At]:
        return located(self._source, (*self._head, key))

    def reader(self, first: Value) -> _Reader:
        """For the vector of keys that starts at `first`."""
        source, (*outer, slot) = self.located(first)
        if self._unpacked:
            self._unpacked.take((*outer, slot), self.located(first + self._lanes)[1])
            return self._unpacked.vector
        lanes = self._lanes
        return lambda key, column: ir.cast(source[(*outer, ir.assume(slot + key, 0), ir.ramp(column, lanes))], ir.f32)


class _Task:
    """The online softmax of some heads. Each has a vector of partial denominators, and a block of logits and then P."""

    def __init__(self, problem: Attention, position: Callable[[Int], At], heads: int, lanes: int, stop: Value) -> None:
        self._problem, self._position, self._heads, self._lanes, self._stop = problem, position, heads, lanes, stop
        self._dim, self._v_dim = problem.q.shape[-1], problem.v.shape[-1]
        #: The vectors of sums that each head may keep in registers.
        self._room = max(1, (ir.capabilities().vector_registers - 4) // heads)
        sizes = (self._dim, self._v_dim, _BLOCK, lanes * lanes, lanes, 1)
        self._queries, self._accumulators, self._scores, self._partial_qks, self._denominators, self._maxima = (
            ir.private(ir.f32, heads * size) for size in sizes
        )
        for head in ir.loop(heads):
            copy_row(problem.q, position(head), self._queries, head * self._dim)
            self._maxima[head] = -inf
            self._denominators.store(head * lanes, ir.splat(0.0, lanes))
        for at in ir.loop(0, heads * self._v_dim, lanes):
            self._accumulators.store(at, ir.splat(0.0, lanes))

    def vectors(self, base: Value) -> Iterator[Value]:
        """Loop over the offsets of a block's vectors of keys."""
        return ir.loop(0, ir.minimum(_BLOCK, self._stop - base), self._lanes, runs=True)

    def compute_logits(self, read: _Reader, base: Value, offset: Value, ahead: list[tuple[Source, At]]) -> None:
        """For a vector of keys. The vectors that start at `ahead` are prefetched meanwhile."""
        lanes, first = self._lanes, base + offset
        tile = min(floor_power(self._room), _TILE_KEYS)
        for start in _loop(lanes, tile):
            keys = [start + at for at in range(tile)]
            for key in keys:
                for source, (*outer, slot) in ahead:
                    prefetch_row(source, (*outer, slot + key))
            self._multiply_keys(read, keys, self._stop - 1 - first)
        for head in ir.loop(self._heads):
            qk = sum_each([self._partial_qks.load((head * lanes + at) * lanes, lanes) for at in range(lanes)])
            logits = self._problem.logit((*self._position(head), ir.ramp(first, lanes)), qk, self._stop)
            self._scores.store(head * _BLOCK + offset, logits)

    def _multiply_keys(self, read: _Reader, keys: list[Value], last: Value) -> None:
        """Leave a vector of partial sums of Q K^T for each head and key. Keys past `last` read that one."""
        lanes = self._lanes
        totals = [[ir.Variable(0.0, lanes) for _ in range(self._heads)] for _ in keys]
        for column in _loop(self._dim, lanes):
            queries = [self._queries.load(head * self._dim + column, lanes) for head in range(self._heads)]
            for key, row in zip(keys, totals):
                vector = read(ir.minimum(key, last), column)
                for query, total in zip(queries, row):
                    total.value = ir.mad(query, vector, total.value)
        for key, row in zip(keys, totals):
            for head, total in enumerate(row):
                self._partial_qks.store((head * lanes + key) * lanes, total.value)

    def update_softmax(self, base: Value) -> None:
        """Turn the block's logits into P, and rescale what the earlier blocks left."""
        lanes = self._lanes
        for head in ir.loop(self._heads):
            old_max = self._maxima[head]
            largest = ir.Variable(old_max, lanes)
            for offset in self.vectors(base):
                largest.value = ir.maximum(self._scores.load(head * _BLOCK + offset, lanes), largest.value)
            self._maxima[head] = row_max = ir.reduce_lanes(largest.value, ir.maximum)
            rescale = math.exp_nonpositive(old_max - finite(row_max))
            denominator = ir.Variable(self._denominators.load(head * lanes, lanes) * rescale)
            for offset in self.vectors(base):
                p = math.exp_nonpositive(self._scores.load(head * _BLOCK + offset, lanes) - finite(row_max))
                self._scores.store(head * _BLOCK + offset, p)
                denominator.value += p
            self._denominators.store(head * lanes, denominator.value)
            for column in ir.loop(0, self._v_dim, lanes):
                at = head * self._v_dim + column
                self._accumulators.store(at, self._accumulators.load(at, lanes) * rescale)

    def accumulate(self, read: _Reader, base: Value, offset: Value) -> None:
        """Add P V for a vector of keys, a register tile of columns at a time."""
        lanes = self._lanes
        tile = max(count for count in range(1, self._room + 1) if self._v_dim // lanes % count == 0)
        for left in _loop(self._v_dim, tile * lanes):
            columns = [left + at * lanes for at in range(tile)]
            cells = [head * self._v_dim + column for column in columns for head in range(self._heads)]
            totals = [ir.Variable(self._accumulators.load(cell, lanes)) for cell in cells]
            for key in _loop(ir.minimum(lanes, self._stop - (base + offset))):
                ps = [self._scores[head * _BLOCK + offset + key] for head in range(self._heads)]
                for at, column in enumerate(columns):
                    vector = read(key, column)
                    for p, total in zip(ps, totals[at * self._heads :]):
                        total.value = ir.mad(p, vector, total.value)
            for cell, total in zip(cells, totals):
                self._accumulators.store(cell, total.value)

    def store(self, split: Value) -> None:
        lanes = self._lanes
        for head in ir.loop(self._heads):
            denominator = ir.reduce_lanes(self._denominators.load(head * lanes, lanes), Value.__add__)
            write = self._problem.writer(self._position(head), split, self._maxima[head], denominator)
            for column in ir.loop(0, self._v_dim, lanes):
                write(ir.ramp(column, lanes), self._accumulators.load(head * self._v_dim + column, lanes))
