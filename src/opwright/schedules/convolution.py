"""Convolution: the choice between a direct convolution and an implicit GEMM, and of the result's layout."""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType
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
    if not channels_last and conv_direct_cpu.suits(x, weight, groups, window):
        return with_bias(conv_direct_cpu.convolve(x, weight, groups, window).reshape(shape), bias, dtype)
    if is_gemm(weight, groups, shape):
        sum_type = dtype if bias is None else wide
        if not (channels_last or _folds_batch(x, shape)):
            return with_bias(filters_by_pixels(x, weight, groups, window, sum_type).reshape(shape), bias, dtype)
        sums = pixels_by_filters(x, weight, groups, window, sum_type)
        return _laid_out(
            _rounded(sums, None if bias is None else bias.reshape(groups, 1, -1), dtype), shape, channels_last
        )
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
    wide = len(weight) // groups >= tuning.CONV_GEMM_MIN_OUTPUTS
    return wide or terms > max(prod(shape), tuning.CONV_DIRECT_SHORT_SUM)


def is_depthwise(x: Tensor, weight: Tensor) -> bool:
    return weight.shape[:2] == (x.shape[1], 1)


def _folds_batch(x: Tensor, shape: Shape) -> bool:
    """Whether images are so small that one GEMM for them all, and a transpose, beats a GEMM for each."""
    positions = prod(shape[2:])
    tile = tuning.CONV_GPU_TILE_POSITIONS
    wasteful = positions < tuning.CONV_GPU_MIN_TILE_USE * ceil_div(positions, tile) * tile or positions % 8 > 0
    return not x.device.capabilities.is_cpu and len(x) > 1 and wasteful


def _laid_out(result: Tensor, shape: Shape, channels_last: bool) -> Tensor:
    """[groups, batch x output positions, output channels of a group] as `shape`."""
    batch, outputs, *size = shape
    result = result.reshape(len(result), batch, -1, result.shape[-1])
    if not channels_last:
        return _row_major(result.transpose(1, 0, 3, 2)).reshape(shape)
    return channels_to_front(_row_major(result.transpose(1, 2, 0, 3)).reshape(batch, *size, outputs))


def _row_major(x: Tensor) -> Tensor:
    return x if x._layout.contiguous else primitives.rearranged(x)


def with_bias(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """Round [batch, outputs, ...] to its dtype, after adding any bias."""
    return _rounded(sums, None if bias is None else bias.reshape(len(bias), *[1] * (sums.ndim - 2)), dtype)


def _rounded(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    if bias is None:
        return sums if sums.dtype is dtype else primitives.convert(sums, dtype)
    return primitives.elementwise(lambda a, b: a + b, sums, bias, dtype=dtype)
