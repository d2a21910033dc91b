"""One row, as the threads that share it see it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import inf
from typing import NamedTuple

from opwright import ir
from opwright.ir import DType, Int, Operand, Value
from opwright.ir.threads import Combine
from opwright.ir.types import arithmetic_type
from opwright.kernels.core import sources
from opwright.kernels.core.launch import ceil_div, ceil_power
from opwright.kernels.core.map import last_vector
from opwright.kernels.core.sources import At, Rowwise, Source

#: The longest row whose values a CPU thread keeps on its stack.
KEPT_ELEMENTS = 1 << 14
MOST_UNROLLED = 8
#: A long row is merged in nested blocks of these many rounds. In one chain of additions, the rounding errors
#: of similar terms would all lean one way.
_BLOCK_ROUNDS = (1024, 32)

Term = Callable[[At], Value]
Span = tuple[Int, Int]


class Walk(NamedTuple):
    """How a row is shared: `team` threads each take `lanes` elements a round."""

    team: int
    lanes: int
    #: The rounds, if they are few enough to unroll. Values that a formula uses twice then stay in registers.
    rounds: int = 0
    #: The row goes on after those rounds, in a loop.
    more: bool = False

    @staticmethod
    def of(width: int, team: int, lanes: int) -> "Walk":
        rounds = ceil_div(width, team * lanes)
        return Walk(team, lanes, (rounds if rounds < 4 else ceil_power(rounds)) if rounds <= MOST_UNROLLED else 0)


@dataclass
class Chunk:
    at: At
    #: Which lanes are new. The others repeat positions that are in the row, so they are safe to read.
    fresh: Value


class Row:
    """What a row formula is given. `index` is the position along the leading axes, and `size` the row's length."""

    def __init__(self, index: At, size: Int, walk: Walk, span: Span | None = None) -> None:
        self.index = index
        self.size = size
        self._walk = walk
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
        team, lanes, *_ = self._walk
        empty = [ir.cast(value, dtype) for value, dtype in zip(identity, self._types(term))]

        def terms(chunks: Iterator[Chunk]) -> Iterator[Sequence[Value]]:
            for chunk in chunks:
                yield [ir.where(chunk.fresh, ir.cast(x, e.dtype), e) for x, e in zip(term(chunk.at), empty)]

        parts = list(terms(self._unrolled()))
        if rest := self._rest():
            blocks = [count * team * lanes for count in _BLOCK_ROUNDS]
            first = [ir.splat(e, lanes) for e in empty]
            parts.append(merge_in_blocks(lambda span: terms(self._looped(span)), combine, first, rest, blocks))
        merged = reduce(combine, parts)
        merged = [ir.splat(value, lanes) for value in merged]
        while (half := merged[0].lanes // 2) >= 1:
            merged = combine(*([ir.shuffle(x, range(at, at + half)) for x in merged] for at in (0, half)))
        return ir.reduce_lane_group(merged, combine, team)

    def keep(self, term: Term) -> Term:
        """`term`, computed once for a row that is short enough to hold. Use it for what is needed twice."""
        if not ir.capabilities().is_cpu or ir.value_of(self.size).high > KEPT_ELEMENTS:
            return term
        kept = None
        for chunk in self._chunks():
            value = term(chunk.at)
            kept = kept or ir.private(value.dtype, ir.value_of(self.size).high)
            kept[chunk.at[-1]] = value
        assert kept is not None
        return lambda at: kept[at[-1]]

    def _types(self, term: Callable[[At], Sequence[Value]]) -> list[DType]:
        with ir.when(False):  # the code is dropped
            return [arithmetic_type(value.dtype) for value in term((*self.index, ir.value_of(0)))]

    def _chunks(self) -> Iterator[Chunk]:
        yield from self._unrolled()
        if rest := self._rest():
            yield from self._looped(rest)

    def _rest(self) -> Span | None:
        """What the unrolled rounds leave."""
        (team, lanes, rounds, more), (start, stop) = self._walk, self._span
        return (start + rounds * team * lanes, stop) if more or not rounds else None

    def _unrolled(self) -> Iterator[Chunk]:
        team, lanes, rounds, more = self._walk
        return (self._chunk(self._span[0] + at * team * lanes, more) for at in range(rounds))

    def _looped(self, block: Span) -> Iterator[Chunk]:
        (team, lanes, *_), (start, stop) = self._walk, self._span
        whole = team == 1 or (isinstance(stop, int) and isinstance(start, int) and (stop - start) % (team * lanes) == 0)
        return (self._chunk(base, whole) for base in ir.loop(*block, team * lanes, unroll=4, runs=True))

    def _chunk(self, base: Int, whole: bool) -> Chunk:
        team, lanes, *_ = self._walk
        wanted = ir.thread_id() % team * lanes + base
        if ir.capabilities().is_cpu:
            column = ir.ramp(last_vector(wanted, self.size, lanes), lanes)
            exact = ir.value_of(self.size).multiple % lanes == 0
            return Chunk((*self.index, column), ir.value_of(True) if exact else column >= wanted)
        if whole:
            return Chunk((*self.index, ir.ramp(wanted, lanes)), ir.value_of(True))
        column = ir.ramp(ir.assume(ir.minimum(wanted, self.size - lanes), 0), lanes)
        return Chunk((*self.index, column), wanted < self._span[1])


def merge_in_blocks(
    terms: Callable[[Span], Iterator[Sequence[Value]]],
    combine: Combine,
    empty: Sequence[Value],
    span: Span,
    blocks: Sequence[int],
) -> Sequence[Value]:
    """Merge what a loop over a span that is not empty yields, through nested blocks of these falling lengths."""
    start, stop = span
    blocks = [length for length in blocks if length < ir.value_of(stop).high - ir.value_of(start).low]

    def by_block() -> Iterator[Sequence[Value]]:
        for first in ir.loop(start, stop, blocks[0], runs=True):
            yield merge_in_blocks(terms, combine, empty, (first, ir.minimum(first + blocks[0], stop)), blocks[1:])

    totals = [ir.Variable(value) for value in empty]
    for new in by_block() if blocks else terms(span):
        for total, value in zip(totals, combine([total.value for total in totals], new)):
            total.value = value
    return [total.value for total in totals]


def chunks(row: Row, source: Source) -> Iterator[tuple[Chunk, Value]]:
    """Run the reductions that a source needs for this row, then go through its elements."""
    enter(row, source)
    for chunk in row._chunks():
        yield chunk, ir.splat(source[chunk.at], chunk.at[-1].lanes)


def enter(row: Row, source: Source) -> None:
    for part in dict.fromkeys(reversed(list(sources.parts(source)))):  # the innermost first
        if isinstance(part, Rowwise):
            part.outcome = part.formula.function(row, *part.operands)
