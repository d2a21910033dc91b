"""Transposed convolution, as GEMM and col2im: the GEMM makes each input pixel's patch, and col2im adds them up."""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.kernels.conv.col2im import sum_of_patches
from opwright.kernels.conv.window import Window
from opwright.kernels.core.views import Shape
from opwright.schedules.padding import materialized
from opwright.tensors.tensor import Tensor, broadcast_to


def convolve_transposed(x: Tensor, weight: Tensor, groups: int, window: Window, size: Shape, wide: DType) -> Tensor:
    """[batch, channels, ...] gives [batch, outputs, *size]. Nothing is empty."""
    batch, channels, *input_size = x.shape
    filters = weight.reshape(groups, channels // groups, -1).transpose(0, 2, 1)
    if batch > 1 and not x.device.capabilities.is_cpu:
        filters = materialized(filters)  # or else the GEMM would transpose them again for each image
    pixels = x.reshape(batch, groups, channels // groups, -1).transpose(0, 1, 3, 2)
    patches = primitives.matmul(broadcast_to(filters, (batch, *filters.shape)), pixels, wide)
    patches = patches.reshape(-1, prod(window.kernel), *input_size)
    planes = primitives.indexed(sum_of_patches, (len(patches), *size), patches, window, dtype=wide)
    return planes.reshape(batch, -1, *size)
