"""Row reductions: sums, norms, softmax, and any other formula that reduces along the last axis.

On a GPU a lane group takes a row: part of a warp for a short one, and up to a workgroup for a long one. On a CPU a task
takes whole rows.

With too few rows to fill the device, long rows are split among workgroups. Each reduction in the formula then has a
launch, which leaves a partial result for each split, and later launches combine those in a fixed order. For a dense
GEMV, whose dot products are such rows, this is split-K.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.errors import KernelError
from opwright.ir import Capabilities, Int, Operand, Value
from opwright.ir.threads import Combine
from opwright.ir.types import UNSIGNED
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind, bind_shape
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power, is_large
from opwright.kernels.core.map import (
    by_width,
    flat_id,
    lane_group_item,
    lanes_for,
    may_be_short,
    plan_copy,
    widest_lanes,
    with_strips_stored,
)
from opwright.kernels.core.sources import At, Epilogue, Reshaped, Rowwise, Source, Stored
from opwright.kernels.core.transpose_gpu import transposed_axis
from opwright.kernels.core.views import Shape
from opwright.kernels.reduce.row import Row, RowTiling, has_row_formula, iterations, load_norm_weights, run_reductions
from opwright.sizes import ample, computed, divides, gcd, is_open, most, typical

#: The most values that one reduction may carry when its row is split.
_PARTIAL_VALUES = 4


class _Split(NamedTuple):
    splits: Int
    length: Value
    #: Partial results of earlier reductions, and where to leave this launch's, as [row, split, value] of raw bits.
    earlier: tuple[Stored, ...]
    target: Stored | None


def plan_rows(planner: Planner, source: Source, *epilogues: Epilogue | None, few: bool = False) -> None:
    """Compute a source that holds row formulas. Its shape is theirs, with or without the last axis.

    Each epilogue that is given stores one output. `few` is for rows of a fixed width that a GPU must wait for.
    """
    stores = [each for each in epilogues if each]
    source = _with_long_rows_contiguous(planner, with_strips_stored(planner, source))
    rowwise = [part for part in dict.fromkeys(sources.parts(source)) if isinstance(part, Rowwise)]
    *outer, width = domain = rowwise[0].operands[0].shape
    rows = prod(outer)
    reductions = sum(part.reductions for part in rowwise)
    length = _split_length(planner.capabilities, rows, width) if all(part.reductions for part in rowwise) else width
    splits = 1 if length is width else ceil_div(width, length)
    partials = [sources.scratch(ir.u64, (rows, splits, _PARTIAL_VALUES)) for _ in range(reductions * (splits > 1))]
    for stage in range(len(partials) + 1):
        last = stage == len(partials)
        tiling = _tiling_for(planner, length, domain, source, stores, few)
        reads_twice = reductions + (source.shape == domain) > 1
        if reads_twice and not (planner.capabilities.is_cpu or tiling.unrolled or partials or is_open(width)):
            tiling = _cache_in_registers(tiling, source, domain)
        arguments = Arguments(
            planner.capabilities,
            largest_offset=sources.largest_offset(source, *stores),
            divisibility=tiling.lanes,
            fixed=few or (is_large(rows * width) and rows > 1),
        )
        arguments.streams = planner.capabilities.is_cpu
        spec = (
            bind(source, arguments),
            tuple(each.bind(arguments) for each in stores if last),
            bind_shape(domain, arguments),
            tiling,
            planner.capabilities.is_cpu and may_be_short(width, tiling.lanes),
            () if planner.capabilities.is_cpu else _broadcast_axes(source, domain),
            few and not partials and tiling.unrolled > 0 and not tiling.has_tail,
        )
        split = None
        if partials:
            earlier = tuple(bind(reader, arguments) for _, reader in partials[:stage])
            target = None if last else bind(partials[stage][0], arguments)
            split = _Split(arguments.count(splits), arguments.count(length, 1024), earlier, target)
        items = rows if last and source.shape != domain else rows * splits
        size = planner.group_size(max(tiling.threads, tuning.ROW_GPU_GROUP_SIZES[0]))
        rows_per_task = most(1, tuning.CPU_TASK_ELEMENTS // length)
        per_group = rows_per_task if planner.capabilities.is_cpu else size // tiling.threads
        counts = (arguments.count(items), arguments.count(per_group))
        planner.launch("rows", _kernel, (*spec, split, *counts), arguments, ceil_div(items, per_group), size)


def _with_long_rows_contiguous(planner: Planner, source: Source) -> Source:
    """Transpose long strided rows first if they are reduced more than once, as in a norm of a channels-last image."""
    stored: dict[Source, Source] = {}
    inputs = (part.operands[0] for part in sources.parts(source) if isinstance(part, Rowwise) and part.reductions > 1)
    for rows in dict.fromkeys(inputs):
        if typical(rows.shape[-1]) < tuning.ROW_MIN_TRANSPOSED_WIDTH or not is_large(prod(rows.shape)):
            continue
        for x in [part.source for part in sources.elementwise_parts(rows) if isinstance(part, Reshaped)] or [rows]:
            if x not in stored and transposed_axis(x) is not None and Rowwise not in map(type, sources.parts(x)):
                stored[x] = materialize(planner, x)
        for part in sources.elementwise_parts(rows):
            if isinstance(part, Reshaped) and part.source in stored:
                stored[part] = sources.view(stored[part.source], part.shape, part.strides, part.offset)
    return sources.substituted(source, stored) if stored else source


def materialize(planner: Planner, source: Source) -> Stored:
    """Compute a source into scratch memory, for a template that would otherwise compute each element many times."""
    target, result = sources.scratch(source.dtype, source.shape)
    if has_row_formula(source):
        plan_rows(planner, source, Epilogue.into(target))
    else:
        plan_copy(planner, target, source)
    return result


def _tiling_for(
    planner: Planner, length: int, domain: Shape, source: Source, stores: list[Epilogue], few: bool
) -> RowTiling:
    capabilities = planner.capabilities
    width = domain[-1]
    lanes = lanes_for(capabilities, width, (source, *stores))
    if capabilities.is_cpu:
        # Two accumulators hide an add's latency.
        two_vectors = divides(2 * lanes, width) or typical(width) >= 16 * lanes
        return RowTiling(1, 2 * lanes if two_vectors else lanes)
    elements = lanes
    if (
        not few and typical(prod(domain)) >= tuning.FIXED_SIZES_MIN_ELEMENTS
    ):  # it is bound by bandwidth, and not by latency
        elements = min(widest_lanes((source, *stores)), ceil_power(ample(width)))
        largest = sources.heaviest(*_full_size_operands(source, domain))
        lanes = lanes if largest is None else gcd(lanes, sources.aligned_lanes(largest, -1))
    steps = tuning.ROW_GPU_VECTORS if ample(length) > (tuning.ROW_GPU_FEW_THREADS if few else 32) * elements else 1
    threads = planner.group_size(
        min(ceil_power(ceil_div(ample(length), elements * steps)), tuning.ROW_GPU_GROUP_SIZES[1])
    )
    return RowTiling.of(length, threads, lanes, elements // lanes)


def _full_size_operands(source: Source, domain: Shape) -> list[Stored]:
    return [part for part in sources.parts(source) if isinstance(part, Stored) and views.same_sizes(part.shape, domain)]


def _cache_in_registers(tiling: RowTiling, source: Source, domain: Shape) -> RowTiling:
    """Unroll the first iterations of a long row, so that their elements stay in registers and are read only once."""
    streams = {part.buffer for part in _full_size_operands(source, domain) if part.strides[-1]}
    elements = tiling.lanes * tiling.vectors * max(len(streams), 1)
    unrolled = min(tuning.ROW_GPU_CACHED_ELEMENTS // elements, tuning.ROW_MAX_UNROLLED)
    return tiling._replace(unrolled=unrolled, has_tail=unrolled > 0)


def _broadcast_axes(source: Source, domain: Shape) -> tuple[int, ...]:
    """The leading axes along which a large operand, such as a mask, is broadcast."""
    large = [part for part in _full_size_operands(source, domain) if typical(part.nbytes) > tuning.ROW_GPU_REUSE_BYTES]
    return tuple(axis for axis, n in enumerate(domain[:-1]) if n > 1 and any(not x.strides[axis] for x in large))


def _split_length(capabilities: Capabilities, rows: int, width: int) -> int:
    """The length of a split, which is the whole width if the rows are not to be split."""
    enough_rows = typical(rows) >= capabilities.compute_units
    longest = tuning.ROW_MAX_UNSPLIT if enough_rows else tuning.ROW_MAX_UNSPLIT_FEW_ROWS
    short = typical(width) <= longest.on(capabilities)
    many = typical(rows) >= 2 * capabilities.compute_units
    if (short or many) and width <= 1 << 20:  # longer rows are split for accuracy too
        return width
    return most(tuning.ROW_MIN_SPLIT.on(capabilities), computed(ceil_power, ceil_div(width, tuning.ROW_MAX_SPLITS)))


def _kernel(
    source: Source,
    stores: tuple[Epilogue, ...],
    domain: tuple[Int, ...],
    tiling: RowTiling,
    short: bool,
    broadcast_axes: tuple[int, ...],
    few: bool,
    split: _Split | None,
    items: Value,
    per_group: Value,
    group: Value | None = None,
) -> None:
    if ir.capabilities().is_cpu:
        first = flat_id(ir.cast(ir.group_id(), items.dtype) * per_group, items.dtype)
        for item in ir.loop(first, ir.minimum(first + per_group, items), runs=True):
            for lanes in by_width(domain[-1], tiling.lanes, short):
                _item(source, stores, domain, RowTiling(1, lanes), broadcast_axes, split, item, ir.value_of(True))
    else:
        if few:
            ir.brief()
            load_norm_weights(source, Row((), domain[-1], tiling))
        _item(source, stores, domain, tiling, broadcast_axes, split, *lane_group_item(tiling.threads, items, group))


def _item(
    source: Source,
    stores: tuple[Epilogue, ...],
    domain: tuple[Int, ...],
    tiling: RowTiling,
    broadcast_axes: tuple[int, ...],
    split: _Split | None,
    item: Value,
    live: Value,
) -> None:
    reduced = source.ndim < len(domain)
    leader = live & (ir.thread_id() % tiling.threads == 0)
    if split is None:
        row = Row(_row_index(item, domain, broadcast_axes), domain[-1], tiling)
    else:
        only_combines = stores and reduced
        place = (item, ir.value_of(0)) if only_combines else (item // split.splits, item % split.splits)
        row = _SplitRow(_row_index(place[0], domain, broadcast_axes), domain[-1], tiling, split, place, leader)
    if not stores:
        with suppress(_StageOver):
            run_reductions(row, source)
    elif reduced:
        run_reductions(row, source)
        with ir.when(leader):
            for store in stores:
                store.put(row.index, source[row.index])
    else:
        for chunks in iterations(row, source):
            # A compiler may not move a load above a store, so an iteration computes all its values first.
            places = list(product(chunks, stores))
            values = [store.finish(each.at, ir.splat(source[each.at], tiling.lanes)) for each, store in places]
            for (chunk, store), value in zip(places, values):
                with ir.when(live if ir.capabilities().is_cpu else live & chunk.valid):
                    store.target[chunk.at] = value


def _row_index(number: Value, domain: tuple[Int, ...], broadcast_axes: tuple[int, ...]) -> At:
    """The broadcast axes vary fastest, so rows that read the same data run together and share it in the cache."""
    order = sorted(range(len(domain) - 1), key=broadcast_axes.__contains__)
    places = views.unravel(number, tuple(domain[axis] for axis in order))
    return tuple(places[order.index(axis)] for axis in range(len(order)))


class _StageOver(Exception):
    """Stops a formula once the reduction that this launch is for has been emitted."""


class _SplitRow(Row):
    """One split of a row. The formula is replayed in each launch, and gets one reduction further each time."""

    def __init__(
        self, index: At, size: Int, tiling: RowTiling, split: _Split, place: tuple[Value, Value], leader: Value
    ) -> None:
        start = flat_id(place[1] * split.length, split.length.dtype)
        super().__init__(index, size, tiling, (start, ir.minimum(start + split.length, size)))
        self._split = split
        self._place = place
        self._leader = leader
        self._stage = 0

    def keep(self, term: Callable[[At], Value]) -> Callable[[At], Value]:
        return term

    def reduce(
        self, term: Callable[[At], Sequence[Value]], combine: Combine, identity: Sequence[Operand]
    ) -> Sequence[Value]:
        split = self._split
        self._stage = self._stage + 1
        if self._stage > len(split.earlier):
            if split.target is None or len(identity) > _PARTIAL_VALUES:
                raise KernelError("a row formula has more reductions than declared, or one of over 4 values")
            values = super().reduce(term, combine, identity)
            with ir.when(self._leader):
                for at, value in enumerate(values):
                    split.target[(*self._place, at)] = ir.bits_of(value)
            raise _StageOver
        dtypes = self._types(term)
        partials = split.earlier[self._stage - 1]

        def partial(at: At) -> list[Value]:
            bits = (ir.cast(partials[self._place[0], at[-1], n], UNSIGNED[t.itemsize]) for n, t in enumerate(dtypes))
            return [ir.bitcast(value, dtype) for value, dtype in zip(bits, dtypes)]

        return Row((), split.splits, RowTiling(self._tiling.threads, 1)).reduce(partial, combine, identity)
