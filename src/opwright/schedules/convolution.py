"""Convolution: the choice between a direct convolution and an implicit GEMM."""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.conv.window import Window
from opwright.schedules import conv_direct, conv_direct_cpu
from opwright.schedules.conv_implicit_gemm import implicit_gemm
from opwright.tensors.tensor import Tensor


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: Window, dtype: DType) -> Tensor:
    """`x` is [batch, channels, ...] and `weight` [outputs, channels / groups, ...]. Neither is empty."""
    shape = (len(x), len(weight), *window.output_size(x.shape[2:]))
    wide = arithmetic_type(dtype)
    if conv_direct_cpu.suits(x, weight, groups, window):
        return with_bias(conv_direct_cpu.convolve(x, weight, groups, window).reshape(shape), bias, dtype)
    if not _is_thin(len(weight) // groups, prod(weight.shape[1:]), prod(shape)):
        return with_bias(implicit_gemm(x, weight, groups, window, wide).reshape(shape), bias, dtype)
    if conv_direct.is_tiled(x, window):
        return conv_direct.convolve_tiled(x, weight, bias, groups, window, shape, dtype)
    return with_bias(conv_direct.convolve(x, weight, groups, window, shape, wide), bias, dtype)


def _is_thin(outputs: int, terms: int, results: int) -> bool:
    """Whether a direct convolution beats a GEMM. With a few long sums it does not: most threads would be idle."""
    if terms < tuning.CONV_GEMM_MIN_TERMS:
        return True
    return outputs < tuning.CONV_GEMM_MIN_OUTPUTS and terms <= max(results, tuning.CONV_DIRECT_SHORT_SUM)


def with_bias(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """Round [batch, outputs, ...] to its dtype, after adding any bias."""
    if bias is None:
        return sums if sums.dtype is dtype else primitives.convert(sums, dtype)
    return primitives.elementwise(
        lambda a, b: a + b, sums, bias.reshape(len(bias), *[1] * (sums.ndim - 2)), dtype=dtype
    )
