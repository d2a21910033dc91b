"""Filter taps for nearest, bilinear and bicubic resizing: which inputs each output reads, and their weights.

These formulas fill small tables. An axis goes from `n` elements to `m`. Coordinates are exact fractions, so that no
size rounds one to the wrong side.
"""

from opwright import ir
from opwright.ir import DType, Int, Value, wide_product
from opwright.kernels.core.sources import At

#: The parameter `a` of the cubic kernel, as PyTorch and OpenCV have it, and as Pillow has it for antialiasing.
_SLOPE = -0.75
_ANTIALIAS_SLOPE = -0.5


def nearest(at: At, n: Int, m: Int) -> Value:
    return wide_product(at[0], n) // m


def _coordinate(i: Value, n: Int, m: Int, aligned: bool) -> tuple[Value, Value, Value]:
    """An output's coordinate in the input: its floor, and the numerator and denominator of its fraction."""
    if aligned:
        numerator = wide_product(i, n - 1)
        denominator = ir.maximum(m - 1, 1)
    else:
        numerator = wide_product(2 * i + 1, n) - m
        denominator = ir.value_of(2 * m)
    shifted = ir.assume(numerator + denominator, 0)
    return shifted // denominator - 1, shifted % denominator, denominator


def first(at: At, n: Int, m: Int, taps: tuple[int], aligned: bool) -> Value:
    """The first of an output's consecutive taps. A tap outside the axis is clamped to the edge when it is read."""
    if taps[0] == 1:
        return ir.minimum(at[0], n - 1)
    return _coordinate(at[0], n, m, aligned)[0] - (taps[0] // 2 - 1)


def _cubic(t: Value, u: Value, near: Value, slope: float) -> Value:
    """The kernel at a distance of t if `near`, else of 1 + t, with u = 1 - t. Factoring keeps small weights exact."""
    return u * ir.where(near, 1.0 + t * (1.0 - (slope + 2) * t), slope * t * u)


def _fractions(part: Value, whole: Value, dtype: DType) -> tuple[Value, Value]:
    return ir.cast(part, dtype) / ir.cast(whole, dtype), ir.cast(whole - part, dtype) / ir.cast(whole, dtype)


def weight(at: At, n: Int, m: Int, taps: tuple[int], aligned: bool, dtype: DType) -> Value:
    """The weight at [tap, output]."""
    tap, i = at
    if taps[0] == 1:
        return ir.cast(1.0, dtype)
    k, part, whole = _coordinate(i, n, m, aligned)
    if taps[0] == 2:
        t, u = _fractions(ir.where((k < 0) | (k >= n - 1), 0, part), whole, dtype)
        return ir.where(tap == 0, u, t)
    return _cubic(*_fractions(ir.where(tap < 2, part, whole - part), whole, dtype), (tap == 1) | (tap == 2), _SLOPE)


def most_antialias_taps(n: int, m: int, taps: int) -> int:
    return min(n, -(-taps * max(n, m) // m))


def _antialias_span(i: Value, n: Int, m: Int, taps: int) -> tuple[Value, Value]:
    centre = ir.cast(2 * i + 1, ir.i64) * n + m
    radius = ir.cast(ir.maximum(n, m), ir.i64) * taps
    start = ir.maximum(centre - radius, 0) // (2 * m)
    stop = ir.minimum((centre + radius) // (2 * m), n)
    # Narrowed at once: NVIDIA's Vulkan compiler gets a 64-bit quotient wrong if it is multiplied by its divisor again.
    return ir.cast(start, ir.i32), ir.cast(stop, ir.i32)


def antialias_ends(at: At, n: Int, m: Int, taps: tuple[int]) -> Value:
    """With antialiasing, the first tap at [0, output] and the last at [1, output]."""
    start, stop = _antialias_span(at[1], n, m, taps[0])
    return ir.where(at[0] == 0, start, stop - 1)


def antialias_weight(at: At, n: Int, m: Int, taps: tuple[int], dtype: DType) -> Value:
    """With antialiasing, the weight at [tap, output] before it is normalised. It is 0 after the last tap."""
    tap, i = at
    start, stop = _antialias_span(i, n, m, taps[0])
    place = ir.cast(2 * (start + tap) + 1, ir.i64) * m
    centre = ir.cast(2 * i + 1, ir.i64) * n
    distance = abs(place - centre)
    unit = 2 * ir.maximum(n, m)
    near = distance < unit
    t, u = _fractions(ir.where(near, distance, distance - unit), unit, dtype)
    value = ir.where(near, u, 0.0) if taps[0] == 2 else _cubic(t, u, near, _ANTIALIAS_SLOPE)
    return ir.where(start + tap < stop, value, 0.0)
