"""Filters the last two axes of [planes, rows, columns], given tables of taps.

A position of the domain is (plane, band of output rows, strip of output columns). It walks down its band and keeps
the last few input rows, filtered along the strip, so that output rows which read the same input share that work.
"""

from collections.abc import Callable, Iterator, Sequence
from math import gcd, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, DType, Int, Value
from opwright.kernels.core.launch import ceil_div, floor_power
from opwright.kernels.core.map import last_vector
from opwright.kernels.core.sources import At, Source, Stored

#: The widest strip of a CPU thread, whose kept rows and tables then stay in its nearest cache.
_STRIP = 1024
#: Threads that keep one processor of a GPU busy.
_THREADS = 1024
#: Up to this many loads and permutes are faster than one gather.
_MOST_WINDOWS = 5
#: Bytes of each output column that a GPU thread writes at the most, for each tap.
_BAND = 16


class Tiling(NamedTuple):
    lanes: int
    band: int
    strip: int

    @staticmethod
    def of(capabilities: Capabilities, shape: tuple[int, int, int], taps: int, itemsize: int) -> "Tiling":
        _, height, width = shape
        if capabilities.is_cpu:
            lanes = min(capabilities.vector_lanes, floor_power(width)) if width >= 4 else 1
            return Tiling(lanes, ceil_div(height, ceil_div(height, 64)), ceil_div(width, ceil_div(width, _STRIP)))
        # A longer band filters fewer rows twice, and a shorter one keeps the writes of all threads closer together.
        lanes = gcd(width, 8 if itemsize < 4 else 4)
        longest = _BAND * taps // min(itemsize, 4)
        spare = prod(shape) // (lanes * _THREADS * capabilities.compute_units)
        return Tiling(lanes, min(max(spare, 2), longest), lanes)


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


def _inside(k: Value, extent: Int) -> Value:
    return ir.maximum(ir.minimum(k, extent - 1), 0)


def windows_for(capabilities: Capabilities, n: int, m: int, taps: int, dtype: DType) -> int:
    """How many consecutive vectors of a row hold these taps of a vector of outputs. 0 if a gather is better."""
    lanes = capabilities.vector_lanes
    if lanes < 8 or m < lanes or dtype is not ir.f32:
        return 0
    spread = max(ceil_div((lanes - 1) * n, m), ceil_div((lanes - 1) * (n - 1), m - 1))
    windows = ceil_div(spread + taps, lanes)
    return windows if windows <= _MOST_WINDOWS and windows * lanes <= n else 0


def steps_for(capabilities: Capabilities, n: int, m: int, lanes: int, aligned: bool) -> tuple[int, ...]:
    """For a GPU that enlarges: how far each lane's first tap lies after the first lane's, or else one further."""
    if capabilities.is_cpu or lanes == 1 or not 1 < n < m:
        return ()
    return tuple(lane * (n - aligned) // (m - aligned) for lane in range(lanes))


def _read(x: Source, plane: Value, row: Value, places: Sequence[Value], windows: int) -> list[Value]:
    """The elements at vectors of columns, of which the very first is the lowest."""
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
    down: _Axis
    across: _Axis

    def places(self, columns: Value) -> list[Value]:
        return [_inside(self.across.firsts[columns] + tap, self.x.shape[2]) for tap in range(self.across.taps)]

    def read(self, row: Value, places: Sequence[Value], windows: int = 0) -> list[Value]:
        return _read(self.x, self.plane, _inside(row, self.x.shape[1]), places, windows)

    def offset(self, row: Value, column: Value) -> Value:
        return (ir.cast(self.plane, self.out.index) * self.down.size + row) * self.across.size + column

    def put(self, row: Value, column: Value, kept: Sequence[Value], multiple: int = 1) -> None:
        flat = ir.assume(self.offset(row, column), 0, ir.value_of(self.out.shape[0]).high, multiple)
        self.out[ir.ramp(flat, self.lanes)] = _weighted(self.down.weights_at(row), kept)


def tile(
    at: At, out: Stored, x: Source, fixed: tuple[int, ...], steps: Sequence[int], band: Int, strip: Int, *tables: Source
) -> None:
    """`out` is flat. `fixed` holds the lanes, the windows, and the taps down and across."""
    lanes, windows, *taps = fixed
    down = _Axis(taps[0], *tables[:2])
    across = _Axis(taps[1], *tables[2:])
    top = ir.assume(at[1] * band, 0)
    rows = (top, ir.minimum(top + band, down.size))
    if ir.capabilities().is_cpu:
        left = ir.assume(ir.minimum(at[2] * strip, across.size - strip), 0)
        _cpu(_Tile(x, out, at[0], rows, left, lanes, down, across), strip, windows)
    else:
        _gpu(_Tile(x, out, at[0], rows, at[2] * lanes, lanes, down, across), steps)


def _across(tile: _Tile, steps: Sequence[int]) -> tuple[list[Value], Callable[[Sequence[Value]], Value]]:
    """The columns that a strip reads, and what filters the elements there."""
    columns = ir.ramp(tile.left, tile.lanes)
    taps = tile.across.taps
    weights = tile.across.weights_at(columns)
    firsts = tile.across.firsts[columns]
    if not steps:
        return tile.places(columns), lambda values: _weighted(weights, values)
    # The lanes share one run of elements. One that is late reads the element after its taps in place of the first.
    start = ir.lane(firsts, 0)
    late = ir.pack(
        [ir.lane(firsts, lane) > start + step if lane else ir.value_of(False) for lane, step in enumerate(steps)]
    )
    turned = [ir.where(late, weights[tap - 1], weights[tap]) for tap in range(taps)]

    def filtered(run: Sequence[Value]) -> Value:
        run = [ir.cast(element, weights[0].dtype) for element in run]
        first, *inner, after = (ir.pack([run[step + tap] for step in steps]) for tap in range(taps + 1))
        return _weighted(turned, [ir.where(late, after, first), *inner])

    return [_inside(start + at, tile.x.shape[2]) for at in range(steps[-1] + taps + 1)], filtered


def _gpu(tile: _Tile, steps: Sequence[int]) -> None:
    """The taps of the strip and the kept rows are in registers. Each input row is loaded one turn before its use."""
    down = tile.down
    places, filtered = _across(tile, steps)
    # Where there is such a hint, the whole band is on its way at once.
    for row in ir.loop(*tile.rows, ir.maximum(down.size // tile.x.shape[1], 1), unroll=4):
        tile.x.prefetch((tile.plane, _inside(down.firsts[row] + down.taps - 1, tile.x.shape[1]), ir.lane(places[0], 0)))
    top = down.firsts[tile.rows[0]]
    *above, last = (tile.read(top + tap, places) for tap in range(down.taps))
    kept = [ir.Variable(value, tile.lanes) for value in (ir.cast(0, down.weights.dtype), *map(filtered, above))]
    first = ir.Variable(top)
    fetched = ir.Variable(top + down.taps - 1)
    coming = [ir.Variable(_held(x)) for x in last]

    def fetch(missing: Value, then: Value, most: int) -> None:
        with ir.when(missing > down.taps - most):
            if most > 1:
                fetch(missing, then, most - 1)
            values = [_element(each.value, tile.x.dtype) for each in coming]
            fetched.value = then if most == down.taps else fetched.value + 1
            _assign(coming, [_held(value) for value in tile.read(fetched.value, places)])
            _assign(kept, [*(newer.value for newer in kept[1:]), filtered(values)])

    for row in ir.loop(*tile.rows, runs=True):
        stop = first.value + down.taps
        first.value = down.firsts[ir.minimum(row + 1, down.size - 1)]
        fetch(stop - fetched.value, ir.maximum(stop, first.value), down.taps)
        tile.put(row, tile.left, [each.value for each in kept], tile.lanes)


def _held(element: Value) -> Value:
    """A half as a word. To convert it would be to wait for its load."""
    return ir.cast(ir.bits_of(element), ir.u32) if element.dtype.is_half else element


def _element(held: Value, dtype: DType) -> Value:
    return ir.bitcast(ir.cast(held, ir.u16), dtype) if dtype.is_half else held


def _assign(variables: Sequence[ir.Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values):
        variable.value = value


def _cpu(tile: _Tile, strip: Int, windows: int) -> None:
    """The kept rows are a ring on the stack, so that input and output are both streamed a row at a time."""
    lanes, down, pitch = tile.lanes, tile.down, _STRIP + 16  # padded, so that the rows do not share cache sets
    ring = ir.private(tile.x.dtype, down.taps * pitch)

    def starts() -> Iterator[Value]:
        return (last_vector(start, strip, lanes) for start in ir.loop(0, strip, lanes, runs=True))

    def slot(row: Value) -> Value:
        return (row & (down.taps - 1)) * pitch

    fetched = ir.Variable(-down.taps)
    for row in ir.loop(*tile.rows, runs=True):
        first = down.firsts[row]
        for new in ir.loop(ir.maximum(fetched.value, first), first + down.taps):
            for start in starts():
                columns = ir.ramp(tile.left + start, lanes)
                places = tile.places(columns)
                # Memory is then busy while this loop computes.
                tile.x.prefetch((tile.plane, _inside(new + 2, tile.x.shape[1]), ir.lane(places[0], 0)))
                tile.out.prefetch((tile.offset(row + 1, tile.left + start),))
                value = _weighted(tile.across.weights_at(columns), tile.read(new, places, windows))
                ring.store(slot(new) + start, ir.splat(value, lanes))
        fetched.value = first + down.taps
        for start in starts():
            tile.put(row, tile.left + start, [ring.load(slot(first + tap) + start, lanes) for tap in range(down.taps)])


def smooth(at: At, x: Source, ends: Source, weights: Source, fixed: tuple[int, int]) -> Value:
    """Filter with any number of taps, and normalise. `fixed` holds the axis, and the windows if it is the last."""
    (plane, row, column), (axis, windows) = at, fixed
    i = at[axis]
    lanes = max(index.lanes for index in at)
    start, end = ends[0, i], ends[1, i]
    # Fused into another kernel, it may be given positions of any pattern.
    plain = column.op == "ramp" and column.attr == tuple(range(ir.capabilities().vector_lanes))
    windows = windows if plain and plane.lanes == row.lanes == 1 else 0
    total, norm = ir.Variable(ir.cast(0, x.dtype), lanes), ir.Variable(ir.cast(0, x.dtype), i.lanes)
    for tap in ir.loop(weights.shape[0], runs=True):
        k = ir.assume(ir.minimum(start + tap, end), 0)
        weight = weights[tap, i]
        value = _read(x, plane, row, [k], windows)[0] if axis == 2 else x[plane, k, column]
        total.value, norm.value = ir.mad(weight, value, total.value), norm.value + weight
    return total.value / norm.value
