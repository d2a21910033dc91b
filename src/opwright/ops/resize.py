"""Resizing."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from math import floor, prod, trunc
from typing import Any

import numpy as np

from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.kernels.core.launch import INDEX_LIMIT
from opwright.ops.definition import COPY, FLOATS, PLAIN, Accuracy, Array, case, data, float_limits, op
from opwright.ops.helpers.rules import accept, choice, extents, flag, require
from opwright.schedules.resize import resize_antialiased, resize_filtered, resize_nearest
from opwright.tensors.tensor import Tensor

_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}


def _cubic_kernel(distance: Fraction, a: Fraction) -> Fraction:
    d = min(abs(distance), Fraction(2))
    return (a + 2) * d**3 - (a + 3) * d**2 + 1 if d <= 1 else a * (d**3 - 5 * d**2 + 8 * d - 4)


@lru_cache(maxsize=1 << 13)
def _exact_taps(i: int, n: int, m: int, mode: str, aligned: bool, antialias: bool) -> tuple[list[int], list[float]]:
    """The elements that output i reads, and their weights."""
    if mode == "nearest":
        return [i * n // m], [1.0]
    scale = Fraction(m - 1, n - 1) if aligned and m > 1 and n > 1 else Fraction(m, n)
    offset = Fraction(0 if aligned else 1, 2)
    x = (i + offset) / scale - offset
    stretch = 1 / scale if antialias and scale < 1 else Fraction(1)
    radius = stretch * (1 if mode == "bilinear" else 2)
    if antialias:
        span = range(max(trunc(x - radius + 1), 0), min(trunc(x + radius + 1), n))
    else:
        span = range(floor(x - radius) + 1, floor(x + radius) + 1)
    if mode == "bilinear":
        weights = [max(Fraction(0), 1 - abs(k - x) / stretch) for k in span]
    else:
        weights = [_cubic_kernel((k - x) / stretch, Fraction(-2 if antialias else -3, 4)) for k in span]
    total = sum(weights)
    return [min(max(k, 0), n - 1) for k in span], [float(weight / total) for weight in weights]


def _reference(
    x: Array,
    size: Any,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    weigh: Callable[[Array], Array] = lambda weights: weights,
) -> Any:
    for axis, m in enumerate(np.atleast_1d(size).tolist(), -np.size(size)):
        lines = np.moveaxis(x, axis, 0)
        kind = mode if axis >= -2 else "nearest"
        result = np.empty((m, *lines.shape[1:]), x.dtype)
        for i in range(m):
            places, weights = _exact_taps(i, len(lines), m, kind, align_corners, antialias)
            read = lines[places]
            result[i] = read[0] if kind == "nearest" else np.tensordot(weigh(np.array(weights)), read, 1)
        x = np.moveaxis(result, 0, axis)
    return x


def _slack(
    eps: float, x: Array, size: Any, mode: str = "nearest", align_corners: bool = False, antialias: bool = False
) -> Any:
    limits = float_limits(eps)
    stretches = [max(1, n / max(m, 1)) if antialias else 1 for n, m in zip(x.shape[::-1], np.atleast_1d(size)[:-3:-1])]
    roundings = sum(_TAPS[mode] * stretch + (8 if antialias else 4) for stretch in stretches)
    with np.errstate(all="ignore"):
        terms = _reference(np.abs(x), size, mode, align_corners, antialias, np.abs)
        # With antialiasing, sums are larger by the stretch until they are normalised.
        safe = _reference(np.abs(x), size, mode, align_corners, antialias, np.ones_like) < limits.max / 2
        return np.where(safe, roundings * (eps * terms + float(limits.smallest_subnormal)), np.inf)


_FILTERS: list[dict[str, Any]] = [
    {"mode": mode, **options}
    for mode in ("bilinear", "bicubic")
    for options in ({}, {"align_corners": True}, {"antialias": True})
]


@op(
    reference=_reference,
    accuracy=Accuracy(
        "nearest is bit-exact; else (taps + 4) eps for each filtered axis, or (taps + 8) with antialias, of the sum"
        " of the terms' magnitudes",
        slack=_slack,
    ),
    dtypes=PLAIN,
    ggml=("UPSCALE",),
    cases=[
        case(data(2, 3, 14, 21), (2, 50)).judged(COPY),
        case(data(2, 3, 5, 40), (3, 2, 5, 40)).judged(COPY).only("float32"),
        case(data(14), 2).judged(COPY).only("float32", "uint8"),
        case(data(3, 0), (2, 0)).judged(COPY),
        *(case(data(2, 9, 21), (20, 44), **options).only(*FLOATS) for options in _FILTERS),
        *(case(data(2, 40, 100), (7, 19), **options).only("float32") for options in _FILTERS),
        *(case(data(4, 1), (8, 2), **options).only("float32") for options in _FILTERS[:3]),
        *(case(data(5, 7), (1, 1), **options).only("float32") for options in _FILTERS),
        case(data(3, 2, 5, 6), (3, 9, 4), "bilinear").only("float32"),
        case(data(2, 5, 4200), (2, 901), "bilinear", antialias=True).only("float16"),
        case(data(2, 7, 23), (4, 40), "bicubic").only("float16"),
        case(data(700), (1100,), "bicubic").only("float32"),
        case(data(3, 60, 20), (150, 20), "bilinear").only("float16"),
        case(data(0, 4, 4), (8, 8), "bicubic").only("float32"),
        case(data(4, 4), (0, 8), "bilinear", antialias=True).only("float32"),
        case(data(3, 120, 130), (150, 163), "bilinear").only("float32"),
    ],
    rejects=[
        case(data(3, 0), (3, 2)),
        case(data(3), (2, 2)),
        case(data(3), ()),
        case(data(3), (-1,)),
        case(data(3), (2,), "linear"),
        case(data(3), (2,), align_corners=True),
        case(data(3), (2,), antialias=True),
        case(data(3), (2,), "bilinear", True, True),
        case(data(3), (2.0,)).raises(ArgumentTypeError),
        case(data(3, dtype="int32"), (2,), "bilinear").raises(ArgumentTypeError),
    ],
)
def interpolate(
    x: Tensor, size: int | Sequence[int], mode: str = "nearest", align_corners: bool = False, antialias: bool = False
) -> Tensor:
    """Resize the last `len(size)` axes, by "nearest", "bilinear" or "bicubic".

    The last two axes are filtered, and any earlier one is resized by nearest. `align_corners` maps the end elements
    of an axis onto each other, in place of its outer edges. `antialias` widens the filter when an axis shrinks, as
    Pillow does. Neither goes with nearest or with the other. An output that reads a NaN or an infinity is unspecified,
    except by nearest, which copies any dtype.
    """
    choice("mode", mode, tuple(_TAPS))
    dtype = accept("x", x, PLAIN if mode == "nearest" else FLOATS)
    size = extents("size", size)
    aligned = flag("align_corners", align_corners)
    antialias = flag("antialias", antialias)
    require(0 < len(size) <= x.ndim, f"size {size} must give 1 to {x.ndim} extents for x of shape {x.shape}")
    require(mode != "nearest" or not (aligned or antialias), "mode 'nearest' takes no align_corners or antialias")
    require(not (aligned and antialias), "align_corners and antialias cannot both be True")
    shape = (*x.shape[: -len(size)], *size)
    require(all(n or not m for n, m in zip(x.shape, shape)), f"size {size} would fill an empty axis of shape {x.shape}")
    longest = max(*size, *x.shape[-max(2, len(size)) :])
    require(longest < INDEX_LIMIT, f"extents must be below {INDEX_LIMIT} to go from shape {x.shape} to size {size}")
    if 0 in shape:
        return primitives.indexed(lambda at: 0, shape, dtype=dtype, device=x.device)
    if mode == "nearest" or shape[-2:] == x.shape[-2:]:
        return resize_nearest(x, shape, dtype)
    if shape[:-2] != x.shape[:-2]:
        x = resize_nearest(x, (*shape[:-2], *x.shape[-2:]), dtype)
    planes = x.reshape(-1, *(1, *x.shape)[-2:])
    target = (prod(shape[:-2]), (1, *shape)[-2], shape[-1])
    if antialias:
        return resize_antialiased(planes, target, _TAPS[mode], dtype).reshape(shape)
    return resize_filtered(planes, target, _TAPS[mode], aligned, dtype).reshape(shape)
