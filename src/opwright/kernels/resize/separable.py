"""Bilinear and bicubic resizing of [planes, rows, columns], as a separable filter with tables of taps.

A thread takes a tile of the output, a band of rows by a strip of columns, and goes down it with a sliding window: it
keeps the last few input rows after their horizontal pass, so that output rows which read the same input share that
work. On a GPU the strip is one vector and the window is in registers. On a CPU the window is a ring buffer.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, DType, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.map import last_vector
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.core.views import Shape
from opwright.kernels.resize.taps import Axis, place_of_tap
from opwright.sizes import gcd, is_open, most, same, typical


class Tiling(NamedTuple):
    lanes: int
    band: int
    strip: int

    @staticmethod
    def of(capabilities: Capabilities, shape: Shape, taps: int, itemsize: int) -> "Tiling":
        _, height, width = shape
        if capabilities.is_cpu:
            strip = _even_part(width, tuning.RESIZE_CPU_STRIP)
            lanes = capabilities.vector_lanes
            while lanes > 1 and (strip < lanes or lanes < 4):
                lanes //= 2
            return Tiling(lanes, _even_part(height, tuning.RESIZE_CPU_BAND), strip)
        # A longer band filters fewer rows twice, and a shorter one keeps the writes of all threads closer together.
        lanes = gcd(width, 8 if itemsize < 4 else 4)
        longest = tuning.RESIZE_GPU_BAND_BYTES * taps // min(itemsize, 4)
        rows_per_thread = typical(prod(shape)) // (lanes * tuning.RESIZE_GPU_THREADS * capabilities.compute_units)
        return Tiling(lanes, min(max(rows_per_thread, 2), longest), lanes)


def _even_part(extent: int, longest: int) -> int:
    """An open extent is cut in two at least, since a single part would need a kernel of its own."""
    return ceil_div(extent, most(ceil_div(extent, longest), 2 if is_open(extent) else 1))


class _Axis(NamedTuple):
    taps: int
    firsts: Source
    weights: Source

    @property
    def size(self) -> Int:
        return self.firsts.shape[0]  # type: ignore[no-any-return]

    def weights_at(self, i: Value) -> list[Value]:
        return [self.weights[tap, i] for tap in range(self.taps)]


def _weighted(weights: Sequence[Value], values: Sequence[Value]) -> Value:
    total = weights[0] * values[0] if len(weights) > 1 else ir.cast(values[0], weights[0].dtype)
    for weight, value in zip(weights[1:], values[1:]):
        total = ir.mad(weight, value, total)
    return total


def _clamped(k: Value, extent: Int) -> Value:
    return ir.maximum(ir.minimum(k, extent - 1), 0)


def windows_for(capabilities: Capabilities, axis: Axis, taps: int, dtype: DType) -> int:
    """How many consecutive vectors of a row cover the taps of one vector of outputs, for a CPU to load and permute.

    Returns 0 if a gather is better.
    """
    lanes = capabilities.vector_lanes
    if lanes < 8 or axis.m < lanes or dtype is not ir.f32 or axis.step < 0:
        return 0
    span = ceil_div((lanes - 1) * axis.step, axis.unit) + taps
    windows = ceil_div(typical(span), lanes)
    return windows if windows <= tuning.RESIZE_CPU_MAX_PERMUTES and span <= windows * lanes <= axis.n else 0


def steps_for(capabilities: Capabilities, axis: Axis, lanes: int) -> tuple[int, ...]:
    """For upscaling on a GPU: each lane's first tap is this far after lane 0's, or one further. Else empty."""
    fixed_ratio = same(axis.step * typical(axis.unit), axis.unit * typical(axis.step))
    if capabilities.is_cpu or lanes == 1 or not fixed_ratio or axis.n == 1 or axis.step >= axis.unit:
        return ()
    return tuple(sum(lane * axis.step >= k * axis.unit for k in range(1, lane)) for lane in range(lanes))


def _read(x: Source, plane: Value, row: Value, places: Sequence[Value], windows: int) -> list[Value]:
    """The elements at vectors of columns, by gathers or from `windows` loads. Lane 0 of the first is the lowest."""
    if not windows:
        return [x[plane, row, place] for place in places]
    lanes = places[0].lanes
    start = ir.assume(ir.minimum(ir.lane(places[0], 0), x.shape[2] - windows * lanes), 0)
    runs = [ir.splat(x[plane, row, ir.ramp(start + number * lanes, lanes)], lanes) for number in range(windows)]

    def picked(offset: Value) -> Value:
        value, *others = (ir.permute(run, offset & (lanes - 1) if windows > 1 else offset) for run in runs)
        for number, other in enumerate(others, 1):
            value = ir.where(offset >= number * lanes, other, value)
        return value

    return [picked(place - start) for place in places]


class _Tile(NamedTuple):
    x: Source
    out: Stored
    plane: Value
    rows: tuple[Value, Value]
    left: Value
    lanes: int
    vertical: _Axis
    horizontal: _Axis

    def places(self, columns: Value) -> list[Value]:
        return [_clamped(self.horizontal.firsts[columns] + tap, self.x.shape[2]) for tap in range(self.horizontal.taps)]

    def read(self, row: Value, places: Sequence[Value], windows: int = 0) -> list[Value]:
        return _read(self.x, self.plane, _clamped(row, self.x.shape[1]), places, windows)

    def offset(self, row: Value, column: Value) -> Value:
        return (ir.cast(self.plane, self.out.index) * self.vertical.size + row) * self.horizontal.size + column

    def put(self, row: Value, column: Value, window: Sequence[Value], multiple: int = 1) -> None:
        flat = ir.assume(self.offset(row, column), 0, ir.value_of(self.out.shape[0]).high, multiple)
        self.out[ir.ramp(flat, self.lanes)] = _weighted(self.vertical.weights_at(row), window)


def tile(
    at: At, out: Stored, x: Source, fixed: tuple[int, ...], steps: Sequence[int], band: Int, strip: Int, *tables: Source
) -> None:
    """`out` is flat. `fixed` holds the lanes, the windows, and the vertical and horizontal taps."""
    lanes, windows, *taps = fixed
    vertical = _Axis(taps[0], *tables[:2])
    horizontal = _Axis(taps[1], *tables[2:])
    top = ir.assume(at[1] * band, 0)
    rows = (top, ir.minimum(top + band, vertical.size))
    if ir.capabilities().is_cpu:
        left = ir.assume(ir.minimum(at[2] * strip, horizontal.size - strip), 0)
        _cpu(_Tile(x, out, at[0], rows, left, lanes, vertical, horizontal), strip, windows)
    else:
        _gpu(_Tile(x, out, at[0], rows, at[2] * lanes, lanes, vertical, horizontal), steps)


def _horizontal_pass(tile: _Tile, steps: Sequence[int]) -> tuple[list[Value], Callable[[Sequence[Value]], Value]]:
    """The columns that a strip reads, and a function that filters the elements from there."""
    columns = ir.ramp(tile.left, tile.lanes)
    taps = tile.horizontal.taps
    weights = tile.horizontal.weights_at(columns)
    firsts = tile.horizontal.firsts[columns]
    if not steps:
        return tile.places(columns), lambda values: _weighted(weights, values)
    # When upscaling, all lanes read from one short run of elements, at constant offsets. A lane whose taps start one
    # further is `late`: it swaps its first element for the one after its last, and rotates its weights to match.
    start = ir.lane(firsts, 0)
    late = ir.pack(
        [ir.lane(firsts, lane) > start + step if lane else ir.value_of(False) for lane, step in enumerate(steps)]
    )
    rotated = [ir.where(late, weights[tap - 1], weights[tap]) for tap in range(taps)]

    def filtered(run: Sequence[Value]) -> Value:
        run = [ir.cast(element, weights[0].dtype) for element in run]
        first, *inner, after = (ir.pack([run[step + tap] for step in steps]) for tap in range(taps + 1))
        return _weighted(rotated, [ir.where(late, after, first), *inner])

    return [_clamped(start + at, tile.x.shape[2]) for at in range(steps[-1] + taps + 1)], filtered


def _gpu(tile: _Tile, steps: Sequence[int]) -> None:
    """The strip's weights and the window are in registers. Each input row is loaded one step before it is filtered."""
    vertical = tile.vertical
    places, filtered = _horizontal_pass(tile, steps)
    # Prefetch the whole band's input at once, on back ends that have a prefetch instruction.
    for row in ir.loop(*tile.rows, ir.maximum(vertical.size // tile.x.shape[1], 1), unroll=4):
        tile.x.prefetch(
            (tile.plane, _clamped(vertical.firsts[row] + vertical.taps - 1, tile.x.shape[1]), ir.lane(places[0], 0))
        )
    top = vertical.firsts[tile.rows[0]]
    *above, last = (tile.read(top + tap, places) for tap in range(vertical.taps))
    window = [ir.Variable(value, tile.lanes) for value in (ir.cast(0, vertical.weights.dtype), *map(filtered, above))]
    first = ir.Variable(top)
    fetched = ir.Variable(top + vertical.taps - 1)
    prefetched = [ir.Variable(_as_word(x)) for x in last]

    def fetch(missing: Value, then: Value, depth: int) -> None:
        """Slide the window by `missing` rows, as `depth` nested branches. The last one prefetches row `then`."""
        with ir.when(missing > vertical.taps - depth):
            if depth > 1:
                fetch(missing, then, depth - 1)
            values = [_from_word(each.value, tile.x.dtype) for each in prefetched]
            fetched.value = then if depth == vertical.taps else fetched.value + 1
            _assign(prefetched, [_as_word(value) for value in tile.read(fetched.value, places)])
            _assign(window, [*(newer.value for newer in window[1:]), filtered(values)])

    for row in ir.loop(*tile.rows, runs=True):
        stop = first.value + vertical.taps
        first.value = vertical.firsts[ir.minimum(row + 1, vertical.size - 1)]
        fetch(stop - fetched.value, ir.maximum(stop, first.value), vertical.taps)
        tile.put(row, tile.left, [each.value for each in window], tile.lanes)


def _as_word(element: Value) -> Value:
    """Keep a 16-bit float as raw bits. Converting it here would stall on its load."""
    return ir.cast(ir.bits_of(element), ir.u32) if element.dtype.is_half else element


def _from_word(word: Value, dtype: DType) -> Value:
    return ir.bitcast(ir.cast(word, ir.u16), dtype) if dtype.is_half else word


def _assign(variables: Sequence[ir.Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values):
        variable.value = value


def _cpu(tile: _Tile, strip: Int, windows: int) -> None:
    """The window is a ring buffer on the stack, so that input and output are both streamed a row at a time."""
    lanes = tile.lanes
    vertical = tile.vertical
    pitch = tuning.RESIZE_CPU_STRIP + 16  # padded, so that the rows do not share cache sets
    ring = ir.private(tile.x.dtype, vertical.taps * pitch)

    def starts() -> Iterator[Value]:
        return (last_vector(start, strip, lanes) for start in ir.loop(0, strip, lanes, runs=True))

    def slot(row: Value) -> Value:
        return (row & (vertical.taps - 1)) * pitch

    fetched = ir.Variable(-vertical.taps)
    for row in ir.loop(*tile.rows, runs=True):
        first = vertical.firsts[row]
        for new in ir.loop(ir.maximum(fetched.value, first), first + vertical.taps):
            for start in starts():
                columns = ir.ramp(tile.left + start, lanes)
                places = tile.places(columns)
                # Prefetching both sides overlaps the memory traffic with this loop's arithmetic.
                tile.x.prefetch((tile.plane, _clamped(new + 2, tile.x.shape[1]), ir.lane(places[0], 0)))
                tile.out.prefetch((tile.offset(row + 1, tile.left + start),))
                value = _weighted(tile.horizontal.weights_at(columns), tile.read(new, places, windows))
                ring.store(slot(new) + start, ir.splat(value, lanes))
        fetched.value = first + vertical.taps
        for start in starts():
            tile.put(
                row, tile.left + start, [ring.load(slot(first + tap) + start, lanes) for tap in range(vertical.taps)]
            )


def banded(at: At, x: Source, ends: Source, weights: Source, fixed: tuple[int, int, bool]) -> Value:
    """One pass of any filter. `fixed` holds the axis, the windows if it is the last, and whether to normalise."""
    plane, row, column = at
    axis, windows, normalises = fixed
    i = at[axis]
    lanes = max(index.lanes for index in at)
    start, end = ends[0, i], ends[1, i]
    # Loads and permutes need consecutive columns. Fused into another kernel, it may be given any positions.
    plain = column.op == "ramp" and column.attr == tuple(range(ir.capabilities().vector_lanes))
    windows = windows if plain and plane.lanes == row.lanes == 1 else 0
    total = ir.Variable(ir.cast(0, x.dtype), lanes)
    norm = ir.Variable(ir.cast(0, x.dtype), i.lanes)
    for tap in ir.loop(weights.shape[0], runs=True):
        k = place_of_tap(start, end, tap)
        weight = weights[tap, i]
        value = _read(x, plane, row, [k], windows)[0] if axis == 2 else x[plane, k, column]
        new_total = ir.mad(weight, value, total.value) if x.dtype.is_float else weight * value + total.value
        new_norm = norm.value + weight
        total.value = new_total
        norm.value = new_norm
    return total.value / norm.value if normalises else total.value
