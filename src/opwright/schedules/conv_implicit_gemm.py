"""Implicit GEMM convolution: the filters times an im2col matrix that is never stored.

The input is copied once, padded and with its channels last (NHWC). A row of the filter then covers one contiguous run
of memory, which the GEMM loads in vectors. A 1x1 convolution is a plain GEMM.
"""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.kernels.conv.im2col import patch_element
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import ceil_div
from opwright.schedules.padding import materialized, zero_padded
from opwright.tensors.tensor import Tensor, broadcast_to

#: A GEMM loads along K in vectors of up to this many elements, so each contiguous run is padded to a multiple of it.
_K_ALIGNMENT = 16


def implicit_gemm(x: Tensor, weight: Tensor, groups: int, window: Window, dtype: DType) -> Tensor:
    """The result is [batch, groups, output channels of a group, output positions]."""
    _, channels, *kernel = weight.shape
    x = x.reshape(len(x), groups, channels, *x.shape[2:])
    weight = weight.reshape(groups, -1, channels, *kernel)
    x, weight = (each.transpose(0, 1, *range(3, 3 + len(kernel)), 2) for each in (x, weight))
    if prod(kernel) == prod(window.stride) == 1 and not any(window.before + window.after):
        patches = x.reshape(len(x), groups, -1, channels)
        weight = weight.reshape(groups, -1, channels)
    else:
        weight, patches = _im2col_operands(x, weight, window)
    return primitives.matmul(broadcast_to(weight, (len(x), *weight.shape)), patches, dtype)


def _im2col_operands(x: Tensor, weight: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """From channels-last views: the filters as [groups, outputs, K], and the patches as [batch, groups, N, K]."""
    groups, outputs, *kernel, channels = weight.shape
    adjacent_taps = kernel[-1] if window.dilation[-1] == 1 else 1
    used = adjacent_taps * channels
    run = ceil_div(used, _K_ALIGNMENT) * _K_ALIGNMENT
    weight = materialized(weight).reshape(groups, outputs, -1, used)
    weight = zero_padded(weight, ((0, 0), (0, 0), (0, 0), (0, run - used))) if used < run else weight
    weight = weight.reshape(groups, outputs, -1)
    output_size = window.output_size(x.shape[2:-1])
    after = list(window.after)
    after[-1] += ceil_div(run - used, channels)  # so that the last run may be loaded whole
    image = zero_padded(x, [(0, 0), (0, 0), *zip(window.before, after), (0, 0)])
    runs = window._replace(kernel=(*kernel[:-1], kernel[-1] // adjacent_taps))
    operands = (image.reshape(*image.shape[:-2], -1), runs, (channels, used, run), *output_size)
    shape = (len(x), groups, prod(output_size), weight.shape[-1])
    return weight, primitives.indexed(patch_element, shape, *operands, dtype=x.dtype)
