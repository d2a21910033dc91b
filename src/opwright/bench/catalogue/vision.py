"""Convolutions, pooling and patches, at the sizes of models of images and sound."""

from collections.abc import Iterator
from math import prod
from typing import Any

from opwright.bench.catalogue.describing import SIXTEEN_BITS, Scale, timed
from opwright.bench.workloads import Workload
from opwright.ops.definition import Data, case, data


def _dense(operator: str, x: Data, outputs: int, kernel: tuple[int, ...], stride: int = 1, **options: Any) -> Workload:
    transposed = "transpose" in operator
    weight = data(*((x.shape[1], outputs) if transposed else (outputs, x.shape[1])), *kernel, dtype=x.dtype)
    flops = 2 * prod(x.shape) * outputs * prod(kernel) // (1 if transposed else stride ** len(kernel))
    return timed(operator, case(x, weight, stride=stride, **options), split=(0,), flops=flops)


def _convolutions(s: Scale) -> Iterator[Workload]:
    dtype = s.product_dtype
    yield _dense("conv2d", s.maps(128, 56, 56, dtype=dtype), s.width(128), (3, 3), padding=1)
    yield _dense("conv2d", s.maps(512, 28, 28, dtype=dtype), s.width(256), (1, 1))
    yield _dense("conv2d", s.maps(3, 224, 224, dtype=dtype), s.width(64), (7, 7), 2, padding=3)
    yield _dense("conv1d", s.maps(384, 3000, dtype=dtype), s.width(384), (3,), 2, padding=1)
    yield _dense("conv3d", s.maps(32, 8, 32, 32, dtype=dtype), s.width(64), (3, 3, 3), padding=1)
    yield _dense("conv_transpose1d", s.maps(256, 512, dtype=dtype), s.width(128), (16,), 8)
    yield _dense("conv_transpose2d", s.maps(256, 64, 64, dtype=dtype), s.width(64), (2, 2), 2)
    image = s.maps(192, 56, 56)
    sound = s.maps(512, 1500)
    for operator, x, kernel in (("conv2d", image, (3, 3)), ("conv2d", image, (7, 7)), ("conv1d", sound, (31,))):
        call = case(x, data(x.shape[1], 1, *kernel), padding="same", groups=x.shape[1])
        yield timed(operator, call, split=(0,), tolerance=SIXTEEN_BITS * (x is sound))


def _windows(s: Scale) -> Iterator[Workload]:
    image = s.maps(64, 112, 112)
    sound = s.maps(512, 3000)
    yield timed("max_pool2d", case(image, 3, 2, 1))
    yield timed("avg_pool2d", case(image, 2))
    yield timed("max_pool1d", case(sound, 3, 2, 1))
    yield timed("avg_pool1d", case(sound, 2))
    yield timed("unfold", case(s.maps(64, 56, 56), 3, padding=1))
    yield timed("unfold", case(s.maps(16, 8, 32, 32), 3, padding=1))
    columns = data(s.images, 16 * s.width(128), s.width(512))
    yield timed("fold", case(columns, 8 * columns.shape[2], 16, padding=4, stride=8))
    yield timed("timestep_embedding", case(data(s.tokens, within=(0, 1000)), 320), split=(0,))


def workloads(scale: Scale) -> Iterator[Workload]:
    for subject in (_convolutions, _windows):
        yield from subject(scale)
