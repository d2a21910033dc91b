"""Sampling images at points: `grid_sample`, its gradients, and the patches of a deformable convolution.

Images are [batch, channels, ...], and points [batch, points, axes]. Nothing is empty.
"""

from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Int, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.conv.window import Window
from opwright.kernels.core import views
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Source
from opwright.kernels.core.views import Shape
from opwright.kernels.resize import points as kernels
from opwright.kernels.resize.points import Sampler
from opwright.schedules.convolution import with_bias
from opwright.schedules.indices import target_type
from opwright.schedules.scatter import scatter
from opwright.schedules.scatter_add import SUM
from opwright.sizes import typical
from opwright.tensors.tensor import Tensor, broadcast_to


def sampled(x: Tensor, points: Tensor, sampler: Sampler, dtype: DType, factors: Tensor | None = None) -> Tensor:
    """The result is [batch, channels, points]. `factors` of [batch, points] scale it."""
    batch, channels = x.shape[:2]
    count = points.shape[1]
    operands = (x, points, factors, sampler)
    if typical(x._layout.strides[1]) == 1 and typical(channels) >= tuning.POINTS_MIN_CHANNELS_LAST:
        pixels = primitives.indexed(kernels.of_pixels, (batch, count, channels), *operands, dtype=dtype)
        return primitives.rearranged(pixels.transpose(0, 2, 1))
    capabilities = x.device.capabilities
    block = tuning.POINTS_CHANNEL_BLOCK.on(capabilities)
    domain = (batch, ceil_div(channels, block), count)
    shape = (batch, channels, count)
    options = {"vectors": capabilities.is_cpu, "work": block * sampler.taps}
    return primitives.each(kernels.of_planes, domain, *operands, block, shape=shape, dtype=dtype, **options)  # type: ignore[arg-type]


def image_gradient(grad: Tensor, points: Tensor, size: Shape, sampler: Sampler, dtype: DType) -> Tensor:
    """[batch, channels, points] gives [batch, channels, flat positions]: each tap scatters a row of channels."""
    batch, channels, count = grad.shape
    shape = (batch, sampler.taps ** len(size), count)
    options = {"shape": shape, "vectors": grad.device.capabilities.is_cpu}
    targets, weights = (
        primitives.each(kernels.tap_table, (batch, count), points, sampler, *size, dtype=kind, **options)  # type: ignore[arg-type]
        for kind in (target_type(prod(size)), sampler.wide)
    )
    rows = primitives.rearranged(grad.transpose(0, 2, 1))
    terms = primitives.indexed(_term, (batch, shape[1] * count, channels), rows, weights, dtype=sampler.wide)
    empty = primitives.indexed(lambda at: 0, (batch, prod(size), channels), dtype=sampler.wide, device=grad.device)
    sums = scatter(empty, targets.reshape(batch, -1, 1), terms, SUM, sampler.wide, wraps=False, include_self=True)
    return primitives.convert(sums.transpose(0, 2, 1), dtype)


def _term(at: At, rows: Source, weights: Source) -> Value:
    image, number, channel = at
    tap, point = views.unravel(number, weights.shape[1:])
    return ir.cast(rows[image, point, channel], weights.dtype) * weights[image, tap, point]


def points_gradient(grad: Tensor, x: Tensor, points: Tensor, sampler: Sampler, dtype: DType) -> Tensor:
    """The filter is linear or cubic."""
    options = {"vectors": x.device.capabilities.is_cpu, "work": x.shape[1] * sampler.taps}
    operands = (grad, x, points, sampler)
    return primitives.each(
        kernels.points_gradient, points.shape[:2], *operands, shape=points.shape, dtype=dtype, **options  # type: ignore[arg-type]
    )  # fmt: skip


def convolve_deformed(
    x: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None, window: Window, dtype: DType
) -> Tensor:
    """The patches are sampled into memory, and a GEMM for each image and group follows."""
    batch, channels, *extents = x.shape
    size = offset.shape[2:]
    rank = len(size)
    taps = prod(window.kernel)
    images = batch * (offset.shape[1] // (rank * taps))  # each group of offsets samples its own channels
    wide = arithmetic_type(dtype)
    offsets = offset.reshape(images, taps, rank, prod(size)).transpose(2, 0, 1, 3)
    points = primitives.indexed(_displaced, offsets.shape, offsets, window, wide, *size, dtype=wide)
    points = points.reshape(rank, images, -1).transpose(1, 2, 0)
    sampler = Sampler("bilinear", "zeros", False, False, wide)
    factors = None if mask is None else mask.reshape(images, -1)
    patches = sampled(x.reshape(images, -1, *extents), points, sampler, dtype, factors)
    groups = channels // weight.shape[1]
    filters = weight.reshape(groups, weight.shape[0] // groups, -1)
    patches = patches.reshape(batch, groups, -1, prod(size)).transpose(0, 1, 3, 2)
    sums = primitives.matmul(broadcast_to(filters, (batch, *filters.shape)), patches, wide)
    return with_bias(sums.reshape(batch, -1, *size), bias, dtype)


def _displaced(at: At, offsets: Source, window: Window, wide: DType, *size: Int) -> Value:
    """One coordinate of [axis, image, tap, output position]."""
    each = zip(views.unravel(at[3], size), views.unravel(at[2], window.kernel), *window[1:4])
    place = ir.value_of(0)
    for axis, (i, k, stride, dilation, before) in enumerate(each):
        place = ir.where(at[0] == axis, i * stride + k * dilation - before, place)
    return ir.cast(place, wide) + ir.cast(offsets[at], wide)
