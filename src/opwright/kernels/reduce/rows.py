"""The row template: formulas that reduce along the last axis, such as sums, norms and softmax.

Few long rows are cut into pieces, so that they fill the device. Each reduction of the formula is then a launch
that leaves a partial result for each piece, and later launches merge these in a fixed order.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.errors import KernelError
from opwright.ir import Capabilities, Int, Operand, Value
from opwright.ir.threads import Combine
from opwright.ir.types import UNSIGNED
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind, bind_shape
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.map import FIXED_ELEMENTS, TASK_ELEMENTS, flat_id, lane_group_item, lanes_for, plan_copy
from opwright.kernels.core.sources import At, Epilogue, Rowwise, Source, Stored
from opwright.kernels.core.views import Shape
from opwright.kernels.reduce.row import MOST_UNROLLED, Row, Walk, chunks, enter

#: The most values that one reduction may carry when its row is cut.
_PARTIAL_VALUES = 4
#: Vectors of a row that a GPU thread holds, where the row is short enough for one group to hold it.
_GPU_ROUNDS = 4
#: Elements that a GPU thread holds of a longer row that is read again. The rest is then likelier to stay in a cache.
_HELD = 32
#: A cache that a stream passes through keeps an operand of up to this many bytes until its next use.
_CACHED_BYTES = 1 << 20


class _Pieces(NamedTuple):
    pieces: Int
    length: Value
    #: Partial results of earlier reductions, and where to leave this launch's, as [row, piece, value] of raw bits.
    earlier: tuple[Stored, ...]
    target: Stored | None


def plan_rows(planner: Planner, source: Source, epilogue: Epilogue) -> None:
    """Compute a source that holds row formulas. Its shape is theirs, with or without the last axis."""
    rowwise = [part for part in dict.fromkeys(sources.parts(source)) if isinstance(part, Rowwise)]
    *outer, width = domain = rowwise[0].operands[0].shape
    rows = prod(outer)
    reductions = sum(part.reductions for part in rowwise)
    length = _piece_length(planner.capabilities, rows, width) if all(part.reductions for part in rowwise) else width
    pieces = ceil_div(width, length)
    partials = [sources.scratch(ir.u64, (rows, pieces, _PARTIAL_VALUES)) for _ in range(reductions * (pieces > 1))]
    for stage in range(len(partials) + 1):
        last = stage == len(partials)
        walk = walk_for(planner, length, width, (source, epilogue))
        if not (planner.capabilities.is_cpu or walk.rounds or partials) and reductions + (source.shape == domain) > 1:
            walk = _holding(walk, source, domain)
        arguments = Arguments(
            planner.capabilities,
            largest_offset=sources.largest_offset(source, epilogue),
            divisibility=walk.lanes,
            fixed=rows * width >= FIXED_ELEMENTS and rows > 1,
        )
        arguments.streams = planner.capabilities.is_cpu
        spec = (
            bind(source, arguments),
            epilogue.bind(arguments) if last else None,
            bind_shape(domain, arguments),
            walk,
            () if planner.capabilities.is_cpu else _sharing_axes(source, domain),
        )
        cut = None
        if partials:
            earlier = tuple(bind(reader, arguments) for _, reader in partials[:stage])
            target = None if last else bind(partials[stage][0], arguments)
            cut = _Pieces(arguments.count(pieces), arguments.count(length, 1024), earlier, target)
        items = rows if last and source.shape != domain else rows * pieces
        size = planner.group_size(max(walk.team, 128))
        band = max(1, TASK_ELEMENTS // length) if planner.capabilities.is_cpu else size // walk.team
        counts = (arguments.count(items), arguments.count(band))
        planner.launch("rows", _kernel, (*spec, cut, *counts), arguments, ceil_div(items, band), size)


def materialize(planner: Planner, source: Source) -> Stored:
    """Compute a source into scratch memory, for a template that would otherwise compute each element many times."""
    target, result = sources.scratch(source.dtype, source.shape)
    if any(isinstance(part, Rowwise) for part in sources.parts(source)):
        plan_rows(planner, source, Epilogue.into(target))
    else:
        plan_copy(planner, target, source)
    return result


def walk_for(planner: Planner, length: int, width: int, operands: Sequence[object]) -> Walk:
    capabilities = planner.capabilities
    lanes = lanes_for(capabilities, width, operands)
    if capabilities.is_cpu:
        return Walk(1, 2 * lanes if width % (2 * lanes) == 0 or width >= 16 * lanes else lanes)  # two chains of sums
    team = planner.group_size(
        min(ceil_power(ceil_div(length, lanes * (_GPU_ROUNDS if length > 32 * lanes else 1))), 1024)
    )
    return Walk.of(length, team, lanes)


def _by_element(source: Source, domain: Shape) -> list[Stored]:
    return [part for part in sources.parts(source) if isinstance(part, Stored) and part.shape == domain]


def _holding(walk: Walk, source: Source, domain: Shape) -> Walk:
    """Unroll the first rounds of a long row, so that they are read once."""
    streams = {part.buffer for part in _by_element(source, domain) if part.strides[-1]}
    rounds = min(_HELD // (walk.lanes * max(len(streams), 1)), MOST_UNROLLED)
    return walk._replace(rounds=rounds, more=rounds > 0)


def _sharing_axes(source: Source, domain: Shape) -> tuple[int, ...]:
    """The leading axes along which a large operand repeats, as a mask does. Rows that share it are taken together."""
    large = [part for part in _by_element(source, domain) if part.nbytes > _CACHED_BYTES]
    return tuple(axis for axis, n in enumerate(domain[:-1]) if n > 1 and any(not x.strides[axis] for x in large))


def _piece_length(capabilities: Capabilities, rows: int, width: int) -> int:
    shortest = 1 << (16 if capabilities.is_cpu else 12)
    if width <= 8 * shortest and (capabilities.is_cpu or width <= 4 * shortest or rows >= capabilities.compute_units):
        return width
    if rows >= 2 * capabilities.compute_units and width <= 1 << 20:  # beyond that, pieces also bound rounding errors
        return width
    return max(shortest, ceil_power(ceil_div(width, 1024)))


def _kernel(
    source: Source,
    epilogue: Epilogue | None,
    domain: tuple[Int, ...],
    walk: Walk,
    sharing: tuple[int, ...],
    cut: _Pieces | None,
    items: Value,
    band: Value,
) -> None:
    if ir.capabilities().is_cpu:
        first = flat_id(ir.cast(ir.group_id(), items.dtype) * band, items.dtype)
        for item in ir.loop(first, ir.minimum(first + band, items), runs=True):
            _item(source, epilogue, domain, walk, sharing, cut, item, ir.value_of(True))
    else:
        _item(source, epilogue, domain, walk, sharing, cut, *lane_group_item(walk.team, items))


def _item(
    source: Source,
    epilogue: Epilogue | None,
    domain: tuple[Int, ...],
    walk: Walk,
    sharing: tuple[int, ...],
    cut: _Pieces | None,
    item: Value,
    live: Value,
) -> None:
    reduced = source.ndim < len(domain)
    leader = live & (ir.thread_id() % walk.team == 0)
    if cut is None:
        row = Row(_index(item, domain, sharing), domain[-1], walk)
    else:
        number, piece = (item, ir.value_of(0)) if epilogue and reduced else (item // cut.pieces, item % cut.pieces)
        row = _CutRow(_index(number, domain, sharing), domain[-1], walk, cut, (number, piece), leader)
    if epilogue is None:
        with suppress(_StageOver):
            enter(row, source)
    elif reduced:
        enter(row, source)
        with ir.when(leader):
            epilogue.put(row.index, source[row.index])
    else:
        for chunk, value in chunks(row, source):
            with ir.when(live if ir.capabilities().is_cpu else live & chunk.fresh):
                epilogue.put(chunk.at, value)


def _index(number: Value, domain: tuple[Int, ...], sharing: tuple[int, ...]) -> At:
    order = sorted(range(len(domain) - 1), key=sharing.__contains__)
    places = views.unravel(number, tuple(domain[axis] for axis in order))
    return tuple(places[order.index(axis)] for axis in range(len(order)))


class _StageOver(Exception):
    """Stops a formula once the reduction that this launch is for has been emitted."""


class _CutRow(Row):
    def __init__(
        self, index: At, size: Int, walk: Walk, cut: _Pieces, place: tuple[Value, Value], leader: Value
    ) -> None:
        start = flat_id(place[1] * cut.length, cut.length.dtype)
        super().__init__(index, size, walk, (start, ir.minimum(start + cut.length, size)))
        self._cut = cut
        self._place = place
        self._leader = leader
        self._stage = 0

    def keep(self, term: Callable[[At], Value]) -> Callable[[At], Value]:
        return term

    def reduce(
        self, term: Callable[[At], Sequence[Value]], combine: Combine, identity: Sequence[Operand]
    ) -> Sequence[Value]:
        cut = self._cut
        self._stage = self._stage + 1
        if self._stage > len(cut.earlier):
            if cut.target is None or len(identity) > _PARTIAL_VALUES:
                raise KernelError("a row formula has more reductions than declared, or one of over 4 values")
            values = super().reduce(term, combine, identity)
            with ir.when(self._leader):
                for at, value in enumerate(values):
                    cut.target[(*self._place, at)] = ir.bits_of(value)
            raise _StageOver
        dtypes = self._types(term)
        partials = cut.earlier[self._stage - 1]

        def partial(at: At) -> list[Value]:
            bits = (ir.cast(partials[self._place[0], at[-1], n], UNSIGNED[t.itemsize]) for n, t in enumerate(dtypes))
            return [ir.bitcast(value, dtype) for value, dtype in zip(bits, dtypes)]

        return Row((), cut.pieces, Walk(self._walk.team, 1)).reduce(partial, combine, identity)
