"""What the resizing operators share: where outputs lie in the input, and their reference and its bound."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from math import inf, lcm
from typing import Any, NamedTuple

import numpy as np

from opwright.kernels.core.launch import INDEX_LIMIT
from opwright.kernels.core.views import Shape
from opwright.kernels.resize.taps import Axis
from opwright.ops.definition import Array, float_limits
from opwright.ops.helpers.rules import real, require

COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
#: How many elements each filter reads, before antialiasing stretches it.
_TAPS = {"area": 1, "linear": 2, "cubic": 4, "lanczos": 6}
Scales = float | Sequence[float]


def as_fraction(name: str, value: float) -> Fraction:
    """A simple fraction that float32 cannot tell from the number: 1/3 for 0.33333334."""
    require(abs(real(name, value)) < 1 << 24, f"{name} holds {value}, and must be below 2^24 in size")
    candidates = (Fraction(value).limit_denominator(1 << bits) for bits in range(24))
    same = (each for each in candidates if np.float32(float(each)) == np.float32(value))
    return next(same, Fraction(value).limit_denominator(1 << 24))


def scales_of(name: str, scales: Scales, count: int | None) -> list[Fraction]:
    """One number for `count` axes, or one for each."""
    listed = list(scales) if isinstance(scales, Sequence) else [scales] * (count or 1)
    require(count in (None, len(listed)), f"{name} is {scales}, and must be one number or {count}")
    found = [as_fraction(name, each) for each in listed]
    require(all(each > 0 for each in found), f"{name} is {scales}, and must be positive")
    return found


def resized_shape(shape: Shape, size: Shape, name: str = "size") -> Shape:
    require(0 < len(size) <= len(shape), f"{name} {size} must give 1 to {len(shape)} extents for shape {shape}")
    result = (*shape[: -len(size)], *size)
    fits = all(n < INDEX_LIMIT for n in (*size, *shape[-max(2, len(size)) :]))
    require(fits, f"extents must be below {INDEX_LIMIT} to go from shape {shape} to {name} {size}")
    return result


def require_source(source: Shape, target: Shape) -> None:
    fits = all(n > 0 or m == 0 for n, m in zip(source, target))
    require(fits, f"size {target} would fill an empty axis of shape {source}")


def axis_of_resize(
    n: int, m: int, scale: Fraction | None, coordinates: str, antialias: bool, crop: Sequence[Fraction] = ()
) -> Axis | None:
    """None if each output is the input at its place. Without a scale it is `m / n`."""
    if list(crop) in ([], [0, 1]) and scale in (None, 1) and n == m and coordinates != "tf_half_pixel_for_nn":
        return None
    p, q = (m, n) if scale is None else (scale.numerator, scale.denominator)
    require(scale is None or 2 * m * q <= 2 * n * p + q, f"a scale of {scale} cannot make {m} elements from {n}")
    step, start, unit = _cropped(n, m, *crop) if crop else _line(n, m, p, q, coordinates)
    if antialias and p < q:
        # The filter is stretched by q / p, which in most modes is also the distance between outputs.
        spans_ends = crop or coordinates == "align_corners"
        axis = (
            Axis(n, m, step * p, start * p, unit * p, unit * q) if spans_ends else Axis(n, m, step, start, unit, step)
        )
    else:
        axis = Axis(n, m, step, start, unit, unit)
    if scale is not None or crop or coordinates == "align_corners":
        largest = abs(axis.step) * m + abs(axis.start) + axis.unit * n + 4 * axis.reach
        require(largest < 1 << 61, f"the coordinates from {n} elements to {m} do not fit 64 bits")
    return axis


def _line(n: int, m: int, p: int, q: int, coordinates: str) -> tuple[int, int, int]:
    """An `Axis`'s step, start and unit, for a scale of `p / q`."""
    if coordinates == "align_corners":
        return (n - 1, 0, m - 1) if m > 1 else (0, 0, 1)
    if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and m == 1):
        return 2 * q, 0, 2 * p
    if coordinates == "half_pixel_symmetric":
        return 2 * q, (n - 1) * p - (m - 1) * q, 2 * p
    return 2 * q, q if coordinates == "tf_half_pixel_for_nn" else q - p, 2 * p


def _cropped(n: int, m: int, first: Fraction, last: Fraction) -> tuple[int, int, int]:
    unit = lcm(first.denominator, last.denominator)
    low, high = int(first * unit) * (n - 1), int(last * unit) * (n - 1)
    return (high - low, low * (m - 1), unit * (m - 1)) if m > 1 else (0, low + high, 2 * unit)


def rounded(axis: Axis | None, rounding: str) -> Axis | None:
    """Shift the coordinates so that their floor is the nearest element."""
    if axis is None or rounding == "floor":
        return axis
    shift = {"ceil": 2 * axis.unit - 1, "round_prefer_ceil": axis.unit, "round_prefer_floor": axis.unit - 1}[rounding]
    return Axis(axis.n, axis.m, 2 * axis.step, 2 * axis.start + shift, 2 * axis.unit, 2 * axis.unit)


class Method(NamedTuple):
    """For references: how one axis is resized. These are `resample`'s options, with the modes "area" and "lanczos"."""

    mode: str
    coordinates: str = "half_pixel"
    rounding: str = "floor"
    scale: float | None = None
    a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    roi: tuple[float, ...] = (0, 1)


def _exactly(value: float) -> Fraction:
    return Fraction(value).limit_denominator(4096)


def _exact_coordinate(i: int, n: int, m: int, method: Method) -> Fraction:
    scale = Fraction(m, n) if method.scale is None else _exactly(method.scale)
    half = Fraction(1, 2)
    along = Fraction(i, m - 1) if m > 1 else None
    first, last = map(_exactly, method.roi)
    return {
        "half_pixel": (i + half) / scale - half,
        "half_pixel_symmetric": n * half * (1 - m / (scale * n)) + (i + half) / scale - half,
        "pytorch_half_pixel": ((i + half) / scale - half) * (m > 1),
        "align_corners": (along or Fraction(0)) * (n - 1),
        "asymmetric": i / scale,
        "tf_half_pixel_for_nn": (i + half) / scale,
        "tf_crop_and_resize": (first + (half if along is None else along) * (last - first)) * (n - 1),
    }[method.coordinates]


def exact_coordinates(n: int, m: int, method: Method, scale: int = 1) -> tuple[Any, int]:
    """Every output's coordinate, as Python integers over one denominator, which is a multiple of `scale`."""
    first, second = (_exact_coordinate(i, n, m, method) for i in (0, min(1, m - 1)))
    unit = 2 * scale * first.denominator * second.denominator
    return int(first * unit) + np.arange(m, dtype=object) * int((second - first) * unit), unit


def _sine(d: Any, one: int) -> Any:
    """sin(pi d / one), which is exactly 0 at whole numbers."""
    part = d % one
    return np.where(d // one % 2 == 1, -1, 1) * np.sin(np.pi * (np.minimum(part, one - part) / one).astype(float))


def _kernel(d: Any, one: int, method: Method) -> Any:
    """A multiple of the filter's kernel at the distances `d / one`."""
    if method.mode == "linear":
        return one - d
    if method.mode == "lanczos":
        x = (d / one).astype(float)
        return np.where(d == 0, 1.0, _sine(d, one) * _sine(d, 3 * one) * 3 / (np.pi * np.where(d == 0, 1, x)) ** 2)
    p, q = method.a.as_integer_ratio()
    near = (p + 2 * q) * d**3 - (p + 3 * q) * d**2 * one + q * one**3
    return np.where(d <= one, near, p * (d**3 - 5 * d**2 * one + 8 * d * one**2 - 4 * one**3))


@lru_cache(maxsize=16)
def exact_taps(n: int, m: int, method: Method) -> tuple[Array, Array]:
    """The elements that each output reads, and their weights, as [output, tap]. Spare taps repeat one, with 0."""
    if method.mode == "nearest":
        x, unit = exact_coordinates(n, m, method)
        places = (-((unit // 2 - x) // unit), (x + unit // 2) // unit, x // unit, -(-x // unit))
        return places[ROUNDINGS.index(method.rounding)].astype(int).clip(0, n - 1)[:, None], np.ones((m, 1))
    if method.mode == "area":
        starts, stops = np.arange(m)[:, None] * n // m, -(-np.arange(1, m + 1)[:, None] * n // m)
        taps = starts + np.arange((stops - starts).max())
        return np.minimum(taps, stops - 1), (taps < stops) / (stops - starts)
    scale = Fraction(m, n) if method.scale is None else _exactly(method.scale)
    x, unit = exact_coordinates(n, m, method, scale.numerator)
    one = int(unit / scale) if method.antialias and scale < 1 else unit
    radius = one * _TAPS[method.mode] // 2
    taps = ((x - radius) // unit + 1)[:, None] + np.arange(-(-2 * radius // unit), dtype=object)
    distances = np.minimum(abs(taps * unit - x[:, None]), radius)
    weights = _kernel(distances, one, method)
    weights = np.where(method.exclude_outside & ((taps < 0) | (taps >= n)), 0, weights)
    totals = weights.sum(1, keepdims=True)
    places = np.minimum(taps, ((x + radius) // unit)[:, None]).astype(int).clip(0, n - 1)
    return places, (weights / np.where(totals == 0, 1, totals)).astype(float)


Weigh = Callable[[Array], Array]


def resize_reference(x: Array, size: Sequence[int], methods: Sequence[Method], weigh: Weigh = np.asarray) -> Any:
    if x.size == 0 or 0 in size:
        return np.zeros((*x.shape[: -len(size)], *size), x.dtype)
    for axis, m, method in zip(range(-len(size), 0), size, methods):
        places, weights = exact_taps(x.shape[axis], m, method)
        read = np.moveaxis(x, axis, -1)[..., places]
        x = np.moveaxis(read[..., 0] if method.mode == "nearest" else (read * weigh(weights)).sum(-1), -1, axis)
    return x


def levels_reference(x: Array, size: Sequence[int], methods: Sequence[Method]) -> Any:
    """For uint8: weights of 22 bits, and a rounding after each axis, from the last to the first."""
    for axis, m, method in zip(range(-1, -len(size) - 1, -1), size[::-1], methods[::-1]):
        sums = resize_reference(
            x, (m, *x.shape[x.ndim + axis + 1 :]), [method, *[Method("nearest")] * (-1 - axis)], _in_22_bits
        )
        x = np.floor(sums + 0.5).clip(0, 255).astype(np.uint8)
    return x


def _in_22_bits(weights: Array) -> Any:
    return np.trunc(weights * 2**22 + np.copysign(0.5, weights)) / 2**22


FILTER_TEXT = "(taps + 4) eps for each filtered axis, or (taps + 8) if its weights are normalised,"


def filter_roundings(shape: Sequence[int], size: Sequence[int], methods: Sequence[Method]) -> float:
    count = 0.0
    for n, m, method in zip(shape[::-1], size[::-1], methods[::-1]):
        stretch = max(1, n / max(m, 1)) if method.antialias or method.mode == "area" else 1
        normalised = method.antialias or method.exclude_outside or method.mode == "area"
        if method.mode != "nearest":
            count += _TAPS[method.mode] * stretch + (8 if normalised else 4)
    return count


def resize_slack(eps: float, x: Array, size: Sequence[int], methods: Sequence[Method]) -> Any:
    limits = float_limits(eps)
    with np.errstate(all="ignore"):
        terms = resize_reference(np.abs(x), size, methods, np.abs)
        # With antialiasing, sums are larger by the stretch until they are normalised.
        safe = resize_reference(np.abs(x), size, methods, np.ones_like) < limits.max / 2
        bound = filter_roundings(x.shape, size, methods) * (eps * terms + float(limits.smallest_subnormal))
        return np.where(safe, bound, inf)
