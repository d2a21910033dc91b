"""Filter taps for resampling: which inputs each output reads, and their weights.

These formulas fill small tables. Coordinates are exact fractions, so that no size rounds one to the wrong side.
"""

from math import pi
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import DType, Value, math, wide_product
from opwright.kernels.core.sources import At, Source
from opwright.sizes import least

#: Of the weights of 8-bit images, as in Pillow. That leaves an int32 room for a filter's overshoot.
FRACTION_BITS = 22


class Axis(NamedTuple):
    """An axis goes from `n` elements to `m`. Output `i` lies at `(i * step + start) / unit` in the input.

    The fields are sizes on the host, and run-time values in a formula, which takes them as its last operands.
    """

    n: Any
    m: Any
    step: Any
    start: Any
    unit: Any
    #: `reach / unit` is how far antialiasing stretches the filter.
    reach: Any

    def numerator(self, i: Value) -> Value:
        return wide_product(i, self.step) + self.start  # type: ignore[no-any-return]


class Filter(NamedTuple):
    """Of its kinds, "nearest" reads at the floor of the coordinate, and "area" averages up to the next one."""

    kind: str
    #: The parameter `a` of the cubic kernel.
    slope: float = -0.75
    #: Taps outside the axis are left out. Otherwise they read its end elements.
    excludes_outside: bool = False

    @property
    def taps(self) -> int:
        """Before any stretching."""
        return {"linear": 2, "cubic": 4, "lanczos": 6}.get(self.kind, 1)

    def most_taps(self, axis: Axis) -> Any:
        if self.kind == "area":
            return (axis.n + 2 * axis.m - 2) // axis.m
        count = -(-self.taps * axis.reach // axis.unit)
        return least(count, axis.n) if self.excludes_outside else count

    def most_readers(self, axis: Axis) -> Any:
        """How many outputs may read one input."""
        if axis.step == 0:
            return axis.m
        count = -(-self.taps * axis.reach // axis.step) + (self.kind == "area")
        return least(count, axis.m)


def nearest(at: At, *sizes: Any) -> Value:
    axis = Axis(*sizes)
    return ir.minimum(ir.maximum(axis.numerator(at[0]), 0) // axis.unit, axis.n - 1)


def _coordinate(i: Value, axis: Axis) -> tuple[Value, Value]:
    """The floor of an output's coordinate, which is at least -1, and the numerator of its fraction."""
    shifted = ir.assume(axis.numerator(i) + axis.unit, 0)
    whole = ir.cast(shifted // axis.unit, ir.i32)  # NVIDIA's Vulkan driver miscompiles its 64-bit comparisons
    return whole - 1, shifted - wide_product(whole, axis.unit)


def first(at: At, taps: tuple[int], *sizes: Any) -> Value:
    """The first of an output's consecutive taps. A tap outside the axis is clamped to the edge when it is read."""
    axis = Axis(*sizes)
    if taps[0] == 1:
        return ir.minimum(at[0], axis.n - 1)
    return _coordinate(at[0], axis)[0] - (taps[0] // 2 - 1)


def _cubic(t: Value, u: Value, near: Value, slope: float) -> Value:
    """The kernel at a distance of t if `near`, else of 1 + t, with u = 1 - t. Factoring keeps small weights exact."""
    return u * ir.where(near, 1.0 + t * (1.0 - (slope + 2) * t), slope * t * u)


def cubic_weights(t: Value, slope: float) -> list[Value]:
    """Of the four taps around a coordinate whose fraction is `t`."""
    u = 1.0 - t
    near = ir.value_of(True)
    far = ir.value_of(False)
    return [_cubic(t, u, far, slope), _cubic(t, u, near, slope), _cubic(u, t, near, slope), _cubic(u, t, far, slope)]


def _fractions(part: Value, whole: Any, dtype: DType) -> tuple[Value, Value]:
    return ir.cast(part, dtype) / ir.cast(whole, dtype), ir.cast(whole - part, dtype) / ir.cast(whole, dtype)


def _lanczos(distance: Value, one: Any, dtype: DType) -> Value:
    """Lanczos-3 at `distance / one`. Each sine is taken from its nearest zero, to keep small weights exact."""
    lobe = ir.where(distance < one, 0, ir.where(distance - one < one, 1, 2))
    within = distance - ir.cast(lobe, ir.i64) * one
    sine = math.sinpi(ir.minimum(*_fractions(within, one, dtype)))
    window = math.sinpi(ir.minimum(*_fractions(distance, ir.cast(one, ir.i64) * 3, dtype)))
    x = ir.cast(distance, dtype) / ir.cast(one, dtype)
    return ir.where(distance == 0, 1.0, ir.where(lobe == 1, -sine, sine) * window / (x * x) * (3 / pi**2))


def weight(at: At, taps: tuple[int], kernel: Filter, dtype: DType, *sizes: Any) -> Value:
    """The weight at [tap, output]."""
    axis = Axis(*sizes)
    tap, i = at
    if taps[0] == 1:
        return ir.cast(1.0, dtype)
    k, part = _coordinate(i, axis)
    if taps[0] == 2:
        t, u = _fractions(ir.where((k < 0) | (k >= axis.n - 1), 0, part), axis.unit, dtype)
        return ir.where(tap == 0, u, t)
    t, u = _fractions(ir.where(tap < 2, part, axis.unit - part), axis.unit, dtype)
    return _cubic(t, u, (tap == 1) | (tap == 2), kernel.slope)


def _span(i: Value, kernel: Filter, axis: Axis) -> tuple[Value, Value]:
    """The first and the last tap of any filter."""
    centre = ir.cast(axis.numerator(i), ir.i64)
    if kernel.taps == 1:
        start = centre // axis.unit
        last = (centre + axis.step - 1) // axis.unit if kernel.kind == "area" else start
    else:
        radius = ir.cast(axis.reach, ir.i64) * (kernel.taps // 2)
        start = (centre - radius) // axis.unit + 1
        last = (centre + radius) // axis.unit
    low, high = (0, axis.n - 1) if kernel.excludes_outside else (-1 << 30, 1 << 30)
    # Narrowed at once: NVIDIA's Vulkan compiler gets a 64-bit quotient wrong if it is multiplied by its divisor again.
    return ir.cast(ir.clamp(start, low, high), ir.i32), ir.cast(ir.clamp(last, low, high), ir.i32)


def band_ends(at: At, kernel: Filter, *sizes: Any) -> Value:
    """The first tap at [0, output], which may lie outside the axis, and the last that is inside at [1, output]."""
    axis = Axis(*sizes)
    start, last = _span(at[1], kernel, axis)
    return ir.where(at[0] == 0, start, ir.clamp(last, 0, axis.n - 1))


def band_weight(at: At, kernel: Filter, dtype: DType, *sizes: Any) -> Value:
    """The weight at [tap, output] before it is normalised. It is 0 after the last tap."""
    axis = Axis(*sizes)
    tap, i = at
    start, last = _span(i, kernel, axis)
    if kernel.taps == 1:
        return ir.cast(start + tap <= last, dtype)
    distance = abs(ir.cast(start + tap, ir.i64) * axis.unit - axis.numerator(i))
    if kernel.kind == "lanczos":
        return ir.where(start + tap <= last, _lanczos(distance, axis.reach, dtype), 0.0)
    near = distance < axis.reach
    t, u = _fractions(ir.where(near, distance, distance - axis.reach), axis.reach, dtype)
    value = ir.where(near, u, 0.0) if kernel.taps == 2 else _cubic(t, u, near, kernel.slope)
    return ir.where(start + tap <= last, value, 0.0)


def band_total(at: At, weights: Source) -> Value:
    return ir.sum_over(weights.shape[0], lambda tap: weights[tap, at[0]])


def fixed_point(weight: Value, total: Value) -> Value:
    """A normalised weight with `FRACTION_BITS` bits after the point. Halves are rounded away from 0."""
    scaled = weight / total * float(1 << FRACTION_BITS)
    return ir.cast(scaled + ir.where(scaled < 0, -0.5, 0.5), ir.i32)


def level(total: Value) -> Value:
    """The nearest 8-bit level to a sum of levels times `fixed_point` weights."""
    return ir.clamp((total + (1 << FRACTION_BITS - 1)) >> FRACTION_BITS, 0, 255)


def place_of_tap(start: Value, end: Value, tap: Value) -> Value:
    """Where a tap reads, given its output's two `band_ends`."""
    return ir.maximum(ir.minimum(start + tap, end), 0)


def transposed_ends(at: At, ends: Source) -> Value:
    """The first output that reads an input at [0, input], and the last at [1, input], by binary search."""
    side, k = at
    m = ends.shape[1]
    before = ir.Variable(0, max(side.lanes, k.lanes))  # outputs that end before the input, or start no later
    jump = ir.Variable(1 << 29)
    for _ in ir.loop(30):
        count = before.value + jump.value
        passes = ends[1 - side, ir.assume(ir.minimum(count, m) - 1, 0)] < k + side
        before.value = ir.where((count <= m) & passes, count, before.value)
        jump.value >>= 1
    return before.value - side


def transposed_weight(at: At, readers: Source, ends: Source, weights: Source, equal: bool) -> Value:
    """At [reader, input], the share that an input has in that output. The weights of a box filter are `equal`."""
    reader, k = at
    wanted = readers[0, k] + reader
    i = ir.assume(ir.minimum(wanted, ends.shape[1] - 1), 0)
    start, end = ends[0, i], ends[1, i]
    if equal:
        share = 1.0 / ir.cast(end - start + 1, weights.dtype)
    else:
        own = ir.sum_over(weights.shape[0], lambda t: ir.where(place_of_tap(start, end, t) == k, weights[t, i], 0.0))
        share = own / ir.sum_over(weights.shape[0], lambda t: weights[t, i])
    return ir.where(wanted <= readers[1, k], share, 0.0)


def is_inside(at: At, *sizes: Any) -> Value:
    axis = Axis(*sizes)
    centre = axis.numerator(at[0])
    return (centre >= 0) & (centre <= wide_product(axis.n - 1, axis.unit))
