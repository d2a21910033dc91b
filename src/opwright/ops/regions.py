"""Pooling regions of interest, as torchvision and ONNX have it."""

from functools import partial
from math import isfinite
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.views import Shape
from opwright.kernels.detection import regions
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, Data, Random, case, data, op, ordinary
from opwright.ops.helpers.points import MOVED_TEXT, moved_slack, reference_taps, reference_terms
from opwright.ops.helpers.pools import LARGEST
from opwright.ops.helpers.rules import accept, choice, flag, float_type, integer, real, require
from opwright.ops.helpers.windows import PerAxis, per_axis
from opwright.schedules.detection import pooled_regions
from opwright.tensors.tensor import Tensor


def _pooled(formula: Any, x: Tensor, boxes: Tensor, output_size: PerAxis, scale: float, **options: Any) -> Tensor:
    wide = arithmetic_type(float_type(x=x, boxes=boxes))
    dtype = accept("x", x, FLOATS)
    require(
        x.ndim == 4 and 0 not in x.shape[2:], f"x has shape {x.shape}, and must be [batch, channels, height, width]"
    )
    require(boxes.shape[1:] == (5,), f"boxes has shape {boxes.shape}, and must be [regions, 5]")
    require(x.shape[0] > 0 or boxes.shape[0] == 0, f"x has shape {x.shape}, so it has no image for a region")
    require(isfinite(real("spatial_scale", scale)), f"spatial_scale is {scale}, and must be finite")
    size = per_axis("output_size", output_size, 2, 1)
    shape = (boxes.shape[0], x.shape[1], *size)
    if 0 in shape:
        return zeros(shape, dtype=dtype, device=x.device)
    images = primitives.elementwise(regions.image_number, boxes[:, 0], dtype=ir.i32)
    primitives.check_indices(images, 0, x.shape[0] - 1, "boxes names image {}, and the batch has {extent}")
    return pooled_regions(formula, x, boxes, size, scale, regions.Options(wide, 1, **options), dtype)


def random_regions(count: int, images: int, height: float, width: float) -> Data:
    """For cases: corners on a grid of halves, some outside the image or in the wrong order. The first is at its end."""

    def values(rng: Random, shape: Shape) -> Any:
        first = rng.uniform(-0.3, 1, (shape[0], 2))
        corners = np.hstack([first, first + rng.uniform(-0.05, 0.7, first.shape)]) * [width, height, width, height]
        rows = np.column_stack([rng.integers(images, size=shape[0]), np.round(2 * corners) / 2])
        rows[:1] = images - 1, width - 4, height - 3, width - 1, height - 1
        return rows

    return data(count, 5, values=values)


def _samples(ends: Array, bins: int, ratio: int, aligned: bool, shift: float) -> Any:
    """For the reference: an axis's coordinates as [bin, sample]."""
    low, high = ends
    length = high - low if aligned else max(high - low, 1)
    count = ratio if ratio > 0 else max(int(np.ceil(length / bins)), 0)
    fractions = (np.arange(bins * count).reshape(bins, count) + 0.5) / max(bins * count, 1)
    return low - aligned / 2 + fractions * length + shift * (abs(low) + abs(high) + 1)


def _align_reference(
    x: Array,
    boxes: Array,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    mode: str = "avg",
    *,
    shifts: Any = (0.0, 0.0),
    term: Any = np.multiply,
) -> Any:
    size = tuple(np.broadcast_to(output_size, 2))
    result = np.zeros((len(boxes), x.shape[1], *size))
    for out, image, corners in zip(result, boxes[:, 0].astype(int), boxes[:, 1:].reshape(-1, 2, 2) * spatial_scale):
        down, across = (_samples(corners[:, 1 - a], size[a], sampling_ratio, aligned, shifts[a]) for a in (0, 1))
        rows, columns = np.broadcast_arrays(down[:, None, :, None], across[:, None, :])
        if rows.size:
            places = [each.reshape(1, -1).clip(0, n - 1) for each, n in zip((rows, columns), x.shape[2:])]
            taps = reference_taps(places, x.shape[2:], "bilinear", "edge")
            terms = np.array([term(*pair) for pair in reference_terms(x[image : image + 1], taps)])
            near = (np.minimum(rows, columns) >= -1) & (rows <= x.shape[2]) & (columns <= x.shape[3])
            terms = np.where(near, terms.reshape(4, x.shape[1], *rows.shape), 0)
            out[...] = terms.sum(0).mean((-2, -1)) if mode == "avg" else terms.max((0, -2, -1))
    return result


def _align_slack(
    eps: float,
    x: Array,
    boxes: Array,
    size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    *args: Any,
    **options: Any,
) -> Any:
    result = partial(_align_reference, x, boxes, size, spatial_scale, sampling_ratio, *args, **options)
    lengths = abs(boxes[:, 4:2:-1] - boxes[:, 2:0:-1]) * abs(spatial_scale)
    samples = np.maximum(lengths / size + 1, sampling_ratio).prod(1).reshape(-1, 1, 1, 1)
    sizes = result(term=lambda value, weight: abs(value))
    return moved_slack(eps, lambda shifts: result(shifts=shifts), 2, sizes * samples, 1 + 16 / samples)


_REJECTS = [
    case(data(2, 4, 4), data(1, 5), 2),
    case(data(1, 2, 4, 4), data(1, 4), 2),
    case(data(1, 2, 4, 4), data(1, 5), 0),
]


@op(
    reference=_align_reference,
    accuracy=Accuracy(f"(16 + samples) eps of the mean of their taps' magnitudes; {MOVED_TEXT}", slack=_align_slack),
    cases=[
        case(data(2, 64, 9, 12), random_regions(7, 2, 18, 24), (2, 3), 0.5, aligned=True),
        case(data(1, 9, 9, 12), random_regions(7, 1, 9, 12), 3, 1.0, 2, False, "max").only("float32"),
        case(data(1, 35, 2, 3), random_regions(9, 1, 40, 60), 1).only("float32"),
        case(ordinary(2, 16, 46, 46), random_regions(5, 2, 46, 46), 2, 1.0, 2).only("float32"),
    ],
    rejects=[*_REJECTS, case(data(1, 2, 4, 4), data(1, 5), 2, mode="sum")],
)
def roi_align(
    x: Tensor,
    boxes: Tensor,
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    mode: str = "avg",
) -> Tensor:
    """Cut regions of [batch, channels, height, width] into bins, and average bilinear samples of each.

    A row of `boxes` is (image, x1, y1, x2, y2), and an image out of range raises `IndexError`. A bin has
    `sampling_ratio` samples along each axis or, if that is not positive, its size rounded up. `aligned` moves regions
    back by half an element, and lets them be smaller than one. Mode "max" is ONNX's: the largest weighted tap of any
    sample. The result has the dtype of `x`.
    """
    choice("mode", mode, ("avg", "max"))
    samples = max(integer("sampling_ratio", sampling_ratio), 0)
    require(samples <= 1024, f"sampling_ratio is {sampling_ratio}, and may be at most 1024")
    options = {"samples": samples, "aligned": flag("aligned", aligned), "averages": mode == "avg"}
    return _pooled(regions.aligned_bin, x, boxes, output_size, spatial_scale, **options)


def _pool_reference(x: Array, boxes: Array, output_size: Any, spatial_scale: float = 1.0) -> Any:
    size = tuple(np.broadcast_to(output_size, 2))
    result = np.zeros((len(boxes), x.shape[1], *size))
    scaled = (boxes[:, 1:].astype(np.float32) * np.float32(spatial_scale)).astype(float)
    rounded = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int).reshape(-1, 2, 2)[..., ::-1]
    for out, image, (first, last) in zip(result, boxes[:, 0].astype(int), rounded):
        bins = np.maximum(last - first + 1, 1).astype(np.float32) / np.array(size, np.float32)
        for at in np.ndindex(size):
            place = np.array(at, np.float32)
            ends = np.maximum(first + np.array([np.floor(place * bins), np.ceil((place + 1) * bins)], int), 0)
            elements = x[image, :, ends[0, 0] : ends[1, 0], ends[0, 1] : ends[1, 1]]
            out[(..., *at)] = elements.max((1, 2)) if elements.size else 0
    return result


@op(
    reference=_pool_reference,
    accuracy=LARGEST,
    cases=[
        case(data(2, 64, 9, 12), random_regions(7, 2, 18, 24), (2, 3), 0.5),
        case(data(1, 5, 20, 25), random_regions(16, 1, 20, 25), 7).only("float32"),
        case(ordinary(2, 16, 46, 46), random_regions(30, 2, 46, 46), 7).only("float32"),
    ],
    rejects=_REJECTS,
)
def roi_pool(x: Tensor, boxes: Tensor, output_size: PerAxis, spatial_scale: float = 1.0) -> Tensor:
    """As `roi_align`, but the corners are rounded to elements, and a bin gives its maximum, or 0 if it is empty."""
    return _pooled(regions.largest_in_bin, x, boxes, output_size, spatial_scale)
