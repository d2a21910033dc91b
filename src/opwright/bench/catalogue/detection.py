"""Resampling, pooling and detection."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from opwright.bench.catalogue.describing import Scale, timed
from opwright.bench.workloads import Workload
from opwright.ops.definition import Random, case, data
from opwright.ops.regions import random_regions
from opwright.ops.suppression import random_boxes

#: The tolerance of samples whose coordinates are rounded to float32.
_COORDINATES = 1e-3


def _norms(s: Scale) -> Iterator[Workload]:
    image = s.maps(256, 56, 56)
    column = data(image.shape[1])
    yield timed("batch_norm", case(image, column, data(*column.shape, within=(0.5, 2)), column, column))
    yield timed("batch_statistics", case(image), split=())
    yield timed("instance_norm", case(image, column, column))


def _corners(rng: Random, shape: tuple[int, ...]) -> Any:
    """The indices of a 2 x 2 max pooling."""
    rows, columns = (2 * places + rng.integers(2, size=shape) for places in np.indices(shape[-2:]))
    return rows * 2 * shape[-1] + columns


def _pools(s: Scale) -> Iterator[Workload]:
    video = s.maps(64, 16, 56, 56)
    yield timed("max_pool3d", case(video, 3, 2, 1))
    yield timed("avg_pool3d", case(video, 2))
    yield timed("max_pool_indices", case(s.maps(64, 112, 112), (3, 3), 2, 1))
    pooled = s.maps(64, 56, 56)
    size = tuple(2 * n for n in pooled.shape[2:])
    yield timed("max_pool_back", case(pooled, data(*pooled.shape, dtype="int64", values=_corners), size, 2))
    yield timed("avg_pool_back", case(pooled, size, 2))
    image = s.maps(256, 50, 50)
    sound = s.maps(512, 1000)
    for kind in ("avg", "max"):
        yield timed(f"adaptive_{kind}_pool1d", case(sound, s.width(300)))
        yield timed(f"adaptive_{kind}_pool2d", case(image, 7))
        yield timed(f"adaptive_{kind}_pool3d", case(s.maps(64, 10, 30, 30), 7))


def _resizing(s: Scale) -> Iterator[Workload]:
    image = s.maps(64, 100, 100)
    yield timed("resample", case(image, mode="linear", scales=(1.5, 1.5)))
    for mode in ("nearest", "bilinear"):
        yield timed("interpolate_back", case(image, tuple(n // 2 for n in image.shape[2:]), mode))


def _convolutions(s: Scale) -> Iterator[Workload]:
    volume = s.maps(64, 16, 16, 16, dtype=s.product_dtype)
    weight = data(volume.shape[1], s.width(32), 2, 2, 2, dtype=volume.dtype)
    flops = 16 * s.width(32) * prod(volume.shape)
    yield timed("conv_transpose3d", case(volume, weight, stride=2), split=(0,), flops=flops)
    image = s.maps(128, 28, 28, dtype=s.product_dtype)
    channels = image.shape[1]
    filters = data(channels, channels, 3, 3, dtype=image.dtype)
    flops = 18 * channels * prod(image.shape)
    yield timed("conv_input_back", case(image, filters, image.shape[2:], padding=1), split=(0,), flops=flops)
    yield timed("conv_weight_back", case(image, image, 3, padding=1), split=(), flops=flops)


def _grid(rng: Random, shape: tuple[int, ...]) -> Any:
    """A slight rotation, as in warping an image."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape[1:3]), indexing="ij")
    return np.broadcast_to(np.stack([x + 0.1 * y, y - 0.1 * x], -1), shape)


def _sampling(s: Scale) -> Iterator[Workload]:
    image = s.maps(32, 128, 128)
    batch, _, *size = image.shape
    grid = data(batch, *size, 2, values=_grid)
    yield timed("affine_grid", case(data(batch, 2, 3), image.shape), split=())
    yield timed("grid_sample", case(image, grid), tolerance=_COORDINATES)
    yield timed("grid_sample_back", case(image, image, data(*grid.shape, values=_off_elements)), tolerance=_COORDINATES)
    image = s.maps(128, 32, 32)
    batch, channels, *size = image.shape
    call = case(image, data(batch, 18, *size, within=(-2, 2)), data(channels, channels, 3, 3), padding=1)
    yield timed("deform_conv", call, split=(0, 1), tolerance=_COORDINATES, flops=18 * channels * prod(image.shape))


def _off_elements(rng: Random, shape: tuple[int, ...]) -> Any:
    """The same grid, kept clear of the elements themselves, where its gradient jumps."""
    size = np.array(shape[2:0:-1])
    return (2 * np.floor((_grid(rng, shape) + 1) * size / 2) + rng.uniform(0.1, 0.9, shape)) / size - 1


def _detection(s: Scale) -> Iterator[Workload]:
    image = s.maps(256, 50, 68)
    boxes = random_regions(s.width(256), image.shape[0], *image.shape[2:])
    yield timed("roi_align", case(image, boxes, 7, sampling_ratio=2), split=(), tolerance=_COORDINATES)
    yield timed("roi_pool", case(image, boxes, 7), split=())
    count = s.width(4096)
    yield timed("nms", case(random_boxes(count, field=600, side=200), data(count), 0.5, size=count), split=())


def workloads(s: Scale) -> Iterator[Workload]:
    for subject in (_norms, _pools, _resizing, _convolutions, _sampling, _detection):
        yield from subject(s)
