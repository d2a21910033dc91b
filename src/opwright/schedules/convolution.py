"""Convolution: the choice between a direct convolution and an implicit GEMM, and of the result's layout."""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType, bf16, f16
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.conv import zero_filled
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.views import Shape
from opwright.kernels.matmul.gemm_tensor_cores import multiplies
from opwright.schedules import conv_direct, conv_direct_cpu
from opwright.schedules.channels_last import channels_to_front
from opwright.schedules.conv_implicit_gemm import filters_by_pixels, pixels_by_filters
from opwright.sizes import typical
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.tensor import Tensor


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: Window, dtype: DType, channels_last: bool
) -> Tensor:
    """`x` is [batch, channels, ...] and `weight` [outputs, channels / groups, ...]. Neither is empty.

    The result is row-major. With `channels_last` it has its channels last in memory instead, if the algorithm can.
    So does a GPU's depthwise convolution of a channels-last input.
    """
    shape = (x.shape[0], len(weight), *window.output_size(x.shape[2:]))
    wide = arithmetic_type(dtype)
    if not channels_last and conv_direct_cpu.transposes_after(x, weight, window):
        return primitives.rearranged(conv_direct.convolve_channels_last(x, weight, bias, window, shape, dtype))
    if not channels_last and conv_direct_cpu.suits(x, weight, groups, window):
        return with_bias(conv_direct_cpu.convolve(x, weight, groups, window).reshape(shape), bias, dtype)
    if is_gemm(weight, groups, shape):
        if (merged := _groups_to_merge(x, weight, groups)) > 1:
            return _by_merged_groups(x, weight, bias, groups, merged, window, channels_last)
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
        least_outputs, least_terms = tuning.CONV_GEMM_CPU_MIN_SHALLOW
        return weight.device.capabilities.is_cpu and len(weight) // groups >= least_outputs and terms >= least_terms
    wide = len(weight) // groups >= tuning.CONV_GEMM_MIN_OUTPUTS.on(weight.device.capabilities)
    return wide or terms > max(typical(prod(shape)), tuning.CONV_DIRECT_SHORT_SUM)


def is_depthwise(x: Tensor, weight: Tensor) -> bool:
    return weight.shape[:2] == (x.shape[1], 1)


def on_tensor_cores(x: Tensor, weight: Tensor) -> bool:
    return x.dtype is weight.dtype and isinstance(x.dtype, DType) and multiplies(x.device.capabilities, x.dtype)


def _groups_to_merge(x: Tensor, weight: Tensor, groups: int) -> int:
    """How many narrow groups fill one tile. The zeros between them cost no more than each one's own padding would."""
    if groups == 1 or not on_tensor_cores(x, weight):
        return 1
    most = tuning.CONV_GPU_NARROW_TILE // max(weight.shape[1], len(weight) // groups)
    return max((count for count in range(1, most + 1) if groups % count == 0), default=1)


def _by_merged_groups(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, merged: int, window: Window, channels_last: bool
) -> Tensor:
    """`merged` groups at a time become one. See `kernels/conv/zero_filled.py`."""
    outputs, channels, *kernel = weight.shape
    size = window.output_size(x.shape[2:])
    dtype = plain_dtype(x.dtype)
    sizes = (channels, outputs // groups, merged)
    shape = (outputs, *kernel, merged * channels)
    filters = channels_to_front(primitives.indexed(zero_filled.block_diagonal, shape, weight, sizes, dtype=dtype))
    if channels_last:
        result = _pixels_first(x, filters, bias, groups // merged, window, dtype).transpose(1, 0, 2)
    else:
        result = _by_gemm(x, filters, bias, groups // merged, window, dtype, False).reshape(-1)
    operands = (result, x, weight, bias, window, (channels_last, outputs // groups), *size)
    result = primitives.indexed(zero_filled.merged_result, result.shape, *operands, dtype=dtype, reads_memory=True)
    batch = x.shape[0]
    return channels_to_front(result.reshape(batch, *size, -1)) if channels_last else result.reshape(batch, -1, *size)


def _by_gemm(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: Window, dtype: DType, channels_last: bool
) -> Tensor:
    size = window.output_size(x.shape[2:])
    shape = (x.shape[0], len(weight), *size)
    if not channels_last and not _transposing_pays(weight, groups, shape):
        sums = filters_by_pixels(x, weight, groups, window, _sum_type(bias, dtype))
        return with_bias(sums.reshape(shape), bias, dtype)
    result = _pixels_first(x, weight, bias, groups, window, dtype)
    if channels_last:
        return channels_to_front(result.reshape(x.shape[0], *size, len(weight)))
    by_image = result.reshape(groups, x.shape[0], prod(size), -1).transpose(1, 0, 3, 2)
    return primitives.rearranged(by_image).reshape(shape)


def _pixels_first(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: Window, dtype: DType) -> Tensor:
    """The result as [groups, batch x output positions, output channels of a group]."""
    sums = pixels_by_filters(x, weight, groups, window, _sum_type(bias, dtype))
    return _rounded(sums, None if bias is None else bias.reshape(groups, 1, -1), dtype)


def _sum_type(bias: Tensor | None, dtype: DType) -> DType:
    return dtype if bias is None else arithmetic_type(dtype)


def _transposing_pays(weight: Tensor, groups: int, shape: Shape) -> bool:
    """Whether an NCHW result is made sooner from an NHWC one, as when images fill little of a GPU's tiles.

    The costs are in multiply-adds, padding included.
    """
    if weight.device.capabilities.is_cpu:
        return False

    narrow = tuning.CONV_GPU_NARROW_TILE

    def padded(extent: int, tile: int = tuning.CONV_GPU_TILE) -> int:
        return narrow if extent <= narrow else ceil_div(extent, tile) * tile

    shape = tuple(map(typical, shape))
    batch, outputs, *size = shape
    terms = prod(weight.shape[1:])
    per_image = groups * batch * padded(outputs // groups) * padded(prod(size)) * terms
    in_one = groups * padded(batch * prod(size)) * padded(outputs // groups, narrow) * terms
    if outputs // groups % 8:  # rows that are not aligned are slow to store
        in_one += in_one // 3
    per_result, per_launch = tuning.CONV_GPU_TRANSPOSE_COSTS[weight.dtype in (f16, bf16)]
    return in_one + prod(shape) * per_result + per_launch < per_image


def with_bias(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """Round [batch, outputs, ...] to its dtype, after adding any bias."""
    return _rounded(sums, None if bias is None else bias.reshape(len(bias), *[1] * (sums.ndim - 2)), dtype)


def _rounded(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    if bias is None:
        return sums if sums.dtype is dtype else primitives.convert(sums, dtype)
    return primitives.elementwise(lambda a, b: a + b, sums, bias, dtype=dtype)
