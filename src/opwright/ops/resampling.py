"""Resizing with all the options of ONNX's Resize."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

import numpy as np

from opwright.errors import ArgumentTypeError
from opwright.kernels.resize.taps import Filter
from opwright.ops.creation import filler, zeros
from opwright.ops.definition import COPY, FLOATS, PLAIN, Accuracy, Array, case, data, op, ordinary
from opwright.ops.helpers import resampling
from opwright.ops.helpers.resampling import COORDINATES, FILTER_TEXT, ROUNDINGS, Method, Scales
from opwright.ops.helpers.rules import accept, choice, extents, flag, real, require
from opwright.schedules.resize import extrapolated, resampled
from opwright.tensors.tensor import Tensor


def _described(
    x: Array,
    size: Any = None,
    mode: str = "nearest",
    *,
    scales: Any = None,
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    roi: Any = None,
    extrapolation_value: float = 0,
) -> tuple[list[int], list[Method]]:
    """For the reference: the size, and each axis's method."""
    if size is None:
        size = np.floor(np.multiply(x.shape[-np.size(scales) :], scales) * (1 + 1e-9)).astype(int)
    size = np.atleast_1d(size).tolist()
    each = zip(np.broadcast_to(scales, len(size)), roi or [(0, 1)] * len(size))
    options = (cubic_coeff_a, exclude_outside, antialias)
    return size, [Method(mode, coordinates, rounding, scale, *options, tuple(ends)) for scale, ends in each]


def _outside_filled(y: Array, x: Array, methods: Sequence[Method], fill: float) -> Any:
    for axis, method in enumerate(methods, -len(methods)):
        if method.coordinates == "tf_crop_and_resize" and y.size:
            places, unit = resampling.exact_coordinates(x.shape[axis], y.shape[axis], method)
            np.moveaxis(y, axis, 0)[(places < 0) | (places > (x.shape[axis] - 1) * unit)] = fill
    return y


def _reference(x: Array, *args: Any, **options: Any) -> Any:
    size, methods = _described(x, *args, **options)
    y = resampling.resize_reference(x, size, methods)
    return _outside_filled(y, x, methods, options.get("extrapolation_value", 0))


def _slack(eps: float, x: Array, *args: Any, **options: Any) -> Any:
    size, methods = _described(x, *args, **options)
    return _outside_filled(resampling.resize_slack(eps, x, size, methods), x, methods, 0)


_CROP = {"coordinates": "tf_crop_and_resize", "extrapolation_value": 3}


@op(
    reference=_reference,
    accuracy=Accuracy(f"nearest is bit-exact; else {FILTER_TEXT} of the sum of the terms' magnitudes", slack=_slack),
    dtypes=(*FLOATS, "uint8"),
    cases=[
        case(data(2, 6, 21), scales=(1.5, 0.6)).judged(COPY).only("float32", "uint8"),
        case(data(4, 9), (7, 20), coordinates="align_corners", rounding="ceil").judged(COPY).only("float32"),
        case(data(2, 9, 11), mode="linear", scales=(0.7, 2.3)).only(*FLOATS),
        case(data(9, 11), (21, 25), "linear", scales=2.3, coordinates="half_pixel_symmetric").only("float32"),
        case(data(7, 9, 3), (12, 5, 3), "cubic", cubic_coeff_a=-0.5, exclude_outside=True).only("float32"),
        case(data(2, 20, 70), (7, 19), "cubic", coordinates="align_corners", antialias=True).only("float32"),
        case(ordinary(6, 9), (5, 20), "linear", roi=[(0.9, 0.2), (-0.3, 1.2)], **_CROP).only("float32"),
    ],
    rejects=[
        case(data(3)),
        case(data(3), 7, scales=2.0),
        case(data(3), scales=-1.0),
        case(data(3), 2, coordinates="corners"),
        case(data(3), 2, roi=[(0, 1)]),
        case(data(3), 2, antialias=True),
        case(data(3, dtype="int32"), 2, "linear").raises(ArgumentTypeError),
    ],
)
def resample(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    mode: str = "nearest",
    *,
    scales: Scales | None = None,
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    roi: Sequence[Sequence[float]] | None = None,
    extrapolation_value: float = 0,
) -> Tensor:
    """ONNX's Resize of the last axes, by "nearest", "linear" or "cubic". Every one of them is filtered.

    Give a `size`, or `scales` from which it is rounded down, or both: the scales then only place the outputs.
    `coordinates` and `rounding` are ONNX's coordinate_transformation_mode and nearest_mode. For "tf_crop_and_resize",
    `roi` has a pair (start, end) for each axis. A scale or an end counts as a simple fraction that float32 cannot tell
    from it, and coordinates are exact. A filtered output that reads a NaN or an infinity is unspecified.
    """
    choice("mode", mode, ("nearest", "linear", "cubic"))
    choice("coordinates", coordinates, COORDINATES)
    choice("rounding", rounding, ROUNDINGS)
    dtype = accept("x", x, PLAIN if mode == "nearest" else FLOATS)
    require(not flag("antialias", antialias) or mode != "nearest", "mode 'nearest' takes no antialias")
    require(isfinite(real("cubic_coeff_a", cubic_coeff_a)), f"cubic_coeff_a is {cubic_coeff_a}, and must be finite")
    fill = filler("extrapolation_value", extrapolation_value, dtype)
    size, factors = _size_and_scales(x, size, scales)
    shape = resampling.resized_shape(x.shape, size)
    resampling.require_source(x.shape, shape)
    crops = _crops(roi, coordinates, len(size))
    if 0 in shape:
        return zeros(shape, dtype=dtype, device=x.device)
    each = zip(x.shape[-len(size) :], size, factors, crops)
    axes = [resampling.axis_of_resize(n, m, scale, coordinates, antialias, crop) for n, m, scale, crop in each]
    axes = [*[None] * (x.ndim - len(size)), *axes]
    kernel = Filter(mode, float(cubic_coeff_a), flag("exclude_outside", exclude_outside))
    read = [resampling.rounded(axis, rounding) for axis in axes] if mode == "nearest" else axes
    y = resampled(x, read, kernel, dtype)
    return y if roi is None else extrapolated(y, axes, fill)


def _size_and_scales(x: Tensor, size: Any, scales: Scales | None) -> tuple[tuple[int, ...], Sequence[Any]]:
    if scales is None:
        require(size is not None, "size or scales must be given")
        size = extents("size", size)
        return size, [None] * len(size)
    if size is not None:
        size = extents("size", size)
        return size, resampling.scales_of("scales", scales, len(size))
    factors = resampling.scales_of("scales", scales, None)
    require(0 < len(factors) <= x.ndim, f"scales {scales} must give 1 to {x.ndim} numbers for x of shape {x.shape}")
    pairs = zip(x.shape[-len(factors) :], factors)
    return tuple(n if s == 1 else n * s.numerator // s.denominator for n, s in pairs), factors


def _crops(roi: Any, coordinates: str, count: int) -> list[list[Any]]:
    """The ends of each axis's crop, as fractions. A list is empty where nothing is cropped."""
    if coordinates != "tf_crop_and_resize":
        require(roi is None, f"roi needs coordinates 'tf_crop_and_resize', not {coordinates!r}")
        return [[]] * count
    fits = isinstance(roi, Sequence) and [len(x) if isinstance(x, Sequence) else 0 for x in roi] == [2] * count
    require(fits, f"roi is {roi}, and must have a pair (start, end) for each of {count} axes")
    return [[resampling.as_fraction("roi", end) for end in pair] for pair in roi]
