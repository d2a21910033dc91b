"""Convolution: the choice between a direct convolution and an implicit GEMM, and of the result's layout."""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType, bf16, f16
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.views import Shape
from opwright.schedules import conv_direct, conv_direct_cpu
from opwright.schedules.channels_last import channels_to_front
from opwright.schedules.conv_implicit_gemm import filters_by_pixels, pixels_by_filters
from opwright.tensors.tensor import Tensor


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: Window, dtype: DType, channels_last: bool
) -> Tensor:
    """`x` is [batch, channels, ...] and `weight` [outputs, channels / groups, ...]. Neither is empty.

    The result is row-major. With `channels_last` it has its channels last in memory instead, if the algorithm can.
    """
    shape = (len(x), len(weight), *window.output_size(x.shape[2:]))
    wide = arithmetic_type(dtype)
    if not channels_last and conv_direct_cpu.transposes_after(x, weight, window):
        return primitives.rearranged(conv_direct.convolve_channels_last(x, weight, bias, window, shape, dtype))
    if not channels_last and conv_direct_cpu.suits(x, weight, groups, window):
        return with_bias(conv_direct_cpu.convolve(x, weight, groups, window).reshape(shape), bias, dtype)
    if is_gemm(weight, groups, shape):
        return _by_gemm(x, weight, bias, groups, window, dtype, channels_last and groups == 1)
    if conv_direct.is_channels_last(x, weight, window, wanted=channels_last):
        return conv_direct.convolve_channels_last(x, weight, bias, window, shape, dtype)
    return with_bias(conv_direct.convolve(x, weight, groups, window, shape, wide), bias, dtype)


def is_gemm(weight: Tensor, groups: int, shape: Shape) -> bool:
    """Whether a GEMM beats a direct convolution, for a result of this shape.

    It does for a few long sums even if they are thin, since most threads of a direct convolution would be idle.
    """
    terms = prod(weight.shape[1:])
    if terms < tuning.CONV_GEMM_MIN_TERMS:
        return False
    wide = len(weight) // groups >= tuning.CONV_GEMM_MIN_OUTPUTS.on(weight.device.capabilities)
    return wide or terms > max(prod(shape), tuning.CONV_DIRECT_SHORT_SUM)


def is_depthwise(x: Tensor, weight: Tensor) -> bool:
    return weight.shape[:2] == (x.shape[1], 1)


def _by_gemm(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: Window, dtype: DType, channels_last: bool
) -> Tensor:
    size = window.output_size(x.shape[2:])
    shape = (len(x), len(weight), *size)
    sum_type = dtype if bias is None else arithmetic_type(dtype)
    if not channels_last and not _transposing_pays(weight, groups, shape):
        return with_bias(filters_by_pixels(x, weight, groups, window, sum_type).reshape(shape), bias, dtype)
    sums = pixels_by_filters(x, weight, groups, window, sum_type)
    result = _rounded(sums, None if bias is None else bias.reshape(groups, 1, -1), dtype)
    if channels_last:
        return channels_to_front(result.reshape(len(x), *size, len(weight)))
    return primitives.rearranged(result.reshape(groups, len(x), prod(size), -1).transpose(1, 0, 3, 2)).reshape(shape)


def _transposing_pays(weight: Tensor, groups: int, shape: Shape) -> bool:
    """Whether an NCHW result is made sooner from an NHWC one, as when images fill little of a GPU's tiles.

    The costs are in multiply-adds, padding included.
    """
    if weight.device.capabilities.is_cpu:
        return False

    narrow = tuning.CONV_GPU_NARROW_TILE

    def padded(extent: int, tile: int = tuning.CONV_GPU_TILE) -> int:
        return narrow if extent <= narrow else ceil_div(extent, tile) * tile

    batch, outputs, *size = shape
    terms = prod(weight.shape[1:])
    per_image = groups * batch * padded(outputs // groups) * padded(prod(size)) * terms
    in_one = groups * padded(batch * prod(size)) * padded(outputs // groups, narrow) * terms
    per_result, per_launch = tuning.CONV_GPU_TRANSPOSE_COSTS[weight.dtype in (f16, bf16)]
    return in_one + prod(shape) * per_result + per_launch < per_image


def with_bias(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """Round [batch, outputs, ...] to its dtype, after adding any bias."""
    return _rounded(sums, None if bias is None else bias.reshape(len(bias), *[1] * (sums.ndim - 2)), dtype)


def _rounded(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    if bias is None:
        return sums if sums.dtype is dtype else primitives.convert(sums, dtype)
    return primitives.elementwise(lambda a, b: a + b, sums, bias, dtype=dtype)
