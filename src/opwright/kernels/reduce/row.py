"""The reduction of one row, by a lane group on a GPU or by one thread on a CPU.

Each thread accumulates interleaved vectors of the row. The vector's lanes are then folded, and the threads combine by a
butterfly of warp shuffles, and across warps through shared memory. The order is fixed, so results are deterministic.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import inf
from typing import NamedTuple

from opwright import ir
from opwright.ir import DType, Int, Operand, Value
from opwright.ir.threads import Combine
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core import sources
from opwright.kernels.core.launch import ceil_div, ceil_power
from opwright.kernels.core.map import last_vector
from opwright.kernels.core.sources import At, Rowwise, Source, Stored
from opwright.sizes import is_open

#: A long row is summed in nested blocks of these many iterations. In one long sum, the rounding errors of similar terms
#: would all have one sign.
_BLOCK_ITERATIONS = (1024, 32)

Term = Callable[[At], Value]
Span = tuple[Int, Int]


class RowTiling(NamedTuple):
    """In one iteration over a row, each of `threads` threads takes `vectors` vectors of `lanes` elements."""

    threads: int
    lanes: int
    #: Iterations that are unrolled, or 0 for a plain loop. What they load stays in registers for a formula's next pass.
    unrolled: int = 0
    #: A loop takes the rest of the row, after the unrolled iterations.
    has_tail: bool = False
    #: Where rows allow only narrow vectors, several keep as many bytes in flight as one wide vector would.
    vectors: int = 1

    @staticmethod
    def of(width: int, threads: int, lanes: int, vectors: int = 1) -> "RowTiling":
        if is_open(width):
            return RowTiling(threads, lanes, vectors=vectors)
        steps = ceil_div(width, threads * lanes * vectors)
        unrolled = steps if steps < 4 else ceil_power(steps)
        return RowTiling(threads, lanes, unrolled if steps <= tuning.ROW_MAX_UNROLLED else 0, vectors=vectors)

    @property
    def step(self) -> int:
        """The elements in one iteration."""
        return self.threads * self.lanes * self.vectors


@dataclass
class Chunk:
    """One thread's vector of positions in one iteration."""

    at: At
    #: The mask of lanes that count. The others are clamped to positions that another chunk covers, so they can be read.
    valid: Value


class Row:
    """What a row formula is given. `index` is the position along the leading axes, and `size` the row's length."""

    def __init__(self, index: At, size: Int, tiling: RowTiling, span: Span | None = None) -> None:
        self.index = index
        self.size = size
        self._tiling = tiling
        self._span = span or (0, size)

    def sum(self, term: Term) -> Value:
        """The sum of `term(at)` over the row, in 32 bits or more."""
        return self.reduce(lambda at: (term(at),), lambda a, b: (a[0] + b[0],), (0,))[0]

    def max(self, term: Term) -> Value:
        """The largest float. Whether a NaN is the largest is unspecified."""
        larger = ir.maximum if ir.capabilities().is_cpu else partial(ir.native, "fmax")  # each is one instruction
        return self.reduce(lambda at: (term(at),), lambda a, b: (larger(a[0], b[0]),), (-inf,))[0]

    def reduce(
        self, term: Callable[[At], Sequence[Value]], combine: Combine, identity: Sequence[Operand]
    ) -> Sequence[Value]:
        """Merge tuples of values over the row. `combine` must be commutative, and the order is fixed on a device."""
        threads, lanes, *_ = self._tiling
        neutral = [ir.cast(value, dtype) for value, dtype in zip(identity, self._types(term))]

        def masked(chunk: Chunk) -> Sequence[Value]:
            return [ir.where(chunk.valid, ir.cast(x, e.dtype), e) for x, e in zip(term(chunk.at), neutral)]

        def terms(iterations: Iterator[list[Chunk]]) -> Iterator[Sequence[Value]]:
            return (merge_pairwise(combine, [masked(chunk) for chunk in each]) for each in iterations)

        parts = list(terms(self._unrolled()))
        if tail := self._tail():
            blocks = [count * self._tiling.step for count in _BLOCK_ITERATIONS]
            first = [ir.splat(e, lanes) for e in neutral]
            parts.append(merge_in_blocks(lambda span: terms(self._looped(span)), combine, first, tail, blocks))
        merged = reduce(combine, parts)
        merged = [ir.splat(value, lanes) for value in merged]
        while (half := merged[0].lanes // 2) >= 1:
            merged = combine(*([ir.shuffle(x, range(at, at + half)) for x in merged] for at in (0, half)))
        return ir.reduce_lane_group(merged, combine, threads)

    def keep(self, term: Term) -> Term:
        """`term`, computed once for a row that is short enough to hold. Use it for what is needed twice."""
        if not ir.capabilities().is_cpu or ir.value_of(self.size).high > tuning.ROW_CPU_MAX_KEPT:
            return term
        kept = None
        for (chunk,) in self._iterations():
            value = term(chunk.at)
            kept = kept or ir.private(value.dtype, ir.value_of(self.size).high)
            kept[chunk.at[-1]] = value
        assert kept is not None
        return lambda at: kept[at[-1]]

    def _types(self, term: Callable[[At], Sequence[Value]]) -> list[DType]:
        with ir.when(False):  # the code is dropped
            return [arithmetic_type(value.dtype) for value in term((*self.index, ir.value_of(0)))]

    def _iterations(self) -> Iterator[list[Chunk]]:
        yield from self._unrolled()
        if tail := self._tail():
            yield from self._looped(tail)

    def _tail(self) -> Span | None:
        """The part of the row that the unrolled iterations leave to a loop."""
        tiling = self._tiling
        start, stop = self._span
        return (start + tiling.unrolled * tiling.step, stop) if tiling.has_tail or not tiling.unrolled else None

    def _unrolled(self) -> Iterator[list[Chunk]]:
        tiling = self._tiling
        return (self._chunks(self._span[0] + at * tiling.step, tiling.has_tail) for at in range(tiling.unrolled))

    def _looped(self, block: Span) -> Iterator[list[Chunk]]:
        tiling = self._tiling
        start, stop = self._span
        even = isinstance(stop, int) and isinstance(start, int) and (stop - start) % tiling.step == 0
        in_bounds = tiling.step == tiling.lanes or even
        unroll = 4 if tiling.vectors == 1 else 2
        return (self._chunks(base, in_bounds) for base in ir.loop(*block, tiling.step, unroll=unroll, runs=True))

    def _chunks(self, base: Int, in_bounds: bool) -> list[Chunk]:
        threads, lanes, *_ = self._tiling
        return [self._chunk(base + at, in_bounds) for at in range(0, self._tiling.step, threads * lanes)]

    def _chunk(self, base: Int, in_bounds: bool) -> Chunk:
        threads, lanes, *_ = self._tiling
        wanted = ir.thread_id() % threads * lanes + base
        if ir.capabilities().is_cpu:
            column = ir.ramp(last_vector(wanted, self.size, lanes), lanes)
            exact = ir.value_of(self.size).multiple % lanes == 0
            return Chunk((*self.index, column), ir.value_of(True) if exact else column >= wanted)
        if in_bounds:
            return Chunk((*self.index, ir.ramp(wanted, lanes)), ir.value_of(True))
        column = ir.ramp(ir.assume(ir.minimum(wanted, self.size - lanes), 0), lanes)
        return Chunk((*self.index, column), wanted < self._span[1])


def merge_pairwise(combine: Combine, parts: list[Sequence[Value]]) -> Sequence[Value]:
    """Combine a power of two of partial results, as a tree."""
    half = len(parts) // 2
    return combine(merge_pairwise(combine, parts[:half]), merge_pairwise(combine, parts[half:])) if half else parts[0]


def merge_in_blocks(
    terms: Callable[[Span], Iterator[Sequence[Value]]],
    combine: Combine,
    neutral: Sequence[Value],
    span: Span,
    blocks: Sequence[int],
) -> Sequence[Value]:
    """A blocked sum, or other reduction: combine the terms of a span in nested blocks, whose lengths `blocks` gives.

    `terms(span)` loops over a part of the span. The span must not be empty, and the longest block comes first.
    """
    start, stop = span
    blocks = [length for length in blocks if length < ir.value_of(stop).high - ir.value_of(start).low]

    def by_block() -> Iterator[Sequence[Value]]:
        for first in ir.loop(start, stop, blocks[0], runs=True):
            yield merge_in_blocks(terms, combine, neutral, (first, ir.minimum(first + blocks[0], stop)), blocks[1:])

    totals = [ir.Variable(value) for value in neutral]
    for new in by_block() if blocks else terms(span):
        for total, value in zip(totals, combine([total.value for total in totals], new)):
            total.value = value
    return [total.value for total in totals]


def chunks(row: Row, source: Source) -> Iterator[tuple[Chunk, Value]]:
    """Run the reductions that a source needs for this row, then go through its elements."""
    for each in iterations(row, source):
        yield from [(chunk, ir.splat(source[chunk.at], chunk.at[-1].lanes)) for chunk in each]


def iterations(row: Row, source: Source) -> Iterator[list[Chunk]]:
    """Run the reductions that a source needs for this row, then give each iteration's chunks."""
    run_reductions(row, source)
    return row._iterations()


def run_reductions(row: Row, source: Source) -> None:
    """Emit every row formula that the source reads, so that its elements in this row can then be read."""
    for part in dict.fromkeys(reversed(list(sources.parts(source)))):  # the innermost first
        if isinstance(part, Rowwise):
            part.outcome = part.formula.function(row, *part.operands)


def has_row_formula(source: Source) -> bool:
    return any(isinstance(part, Rowwise) for part in sources.parts(source))


def load_norm_weights(x: Source, row: Row) -> None:
    """Load them first, or the norm would ask DRAM for them only once its sum is known.

    Its own loads are then common subexpressions of these. Any that it does not repeat are dead code.
    """
    for part in sources.parts(x):
        if (
            isinstance(part, Stored)
            and part.buffer.constant
            and part.ndim == 1
            and repr(part.shape[0]) == repr(row.size)
        ):
            list(chunks(row, part))
