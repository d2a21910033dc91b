"""Transposed convolution, as GEMM and col2im: the GEMM makes each input pixel's patch, and col2im adds them up.

Tensor cores would spend most of their time storing patches that overlap. There it is a sub-pixel convolution instead:
an ordinary one with a filter for each phase of the stride, whose results are then interleaved.
"""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.conv import zero_filled
from opwright.kernels.conv.col2im import depthwise_patch, sum_of_patches
from opwright.kernels.conv.window import Window
from opwright.kernels.core.views import Shape
from opwright.schedules.channels_last import channels_to_front
from opwright.schedules.convolution import convolve, on_tensor_cores, with_bias
from opwright.schedules.padding import materialized
from opwright.sizes import most
from opwright.tensors.tensor import Tensor, broadcast_to


def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: Window, size: Shape, dtype: DType
) -> Tensor:
    """[batch, channels, ...] gives [batch, outputs, *size]. Nothing is empty."""
    overlaps = prod(window.kernel) > prod(window.stride) and prod(window.dilation) == 1
    if overlaps and len(weight) // groups >= tuning.CONV_SUB_PIXEL_MIN_CHANNELS and on_tensor_cores(x, weight):
        return _by_phases(x, weight, bias, groups, window, size, dtype)
    return with_bias(_by_patches(x, weight, groups, window, size, arithmetic_type(dtype)), bias, dtype)


def _by_phases(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: Window, size: Shape, dtype: DType
) -> Tensor:
    """Output `j` is phase `(j + padding) % stride` at position `(j + padding) // stride` of the input."""
    sizes = (len(weight) // groups, weight.shape[1])
    outputs = groups * weight.shape[1]
    phases = prod(window.stride)
    taps = zero_filled.phase_taps(window)
    shape = (outputs * phases, *taps, sizes[0])
    filters = primitives.indexed(zero_filled.phase_filter, shape, weight, window, taps, sizes, dtype=dtype)
    biases = None if bias is None else broadcast_to(bias[:, None], (outputs, phases)).reshape(-1)
    first = [min(pad // stride, count - 1) for pad, stride, count in zip(window.before, window.stride, taps)]
    last = [(n - 1 + pad) // stride for n, pad, stride in zip(size, window.before, window.stride)]
    before = tuple(count - 1 - start for count, start in zip(taps, first))
    after = tuple(most(0, end + 1 - n) for end, n in zip(last, x.shape[2:]))
    ones = (1,) * len(size)
    result = convolve(
        x, channels_to_front(filters), biases, groups, Window(taps, ones, ones, before, after), dtype, False
    )
    result = result.reshape(x.shape[0], outputs, phases, *result.shape[2:])
    operands = (result, x, weight, bias, window, (*sizes, *first))
    shape = (x.shape[0], outputs, *size)
    return primitives.indexed(zero_filled.transposed_result, shape, *operands, dtype=dtype, reads_memory=True)


def _by_patches(x: Tensor, weight: Tensor, groups: int, window: Window, size: Shape, wide: DType) -> Tensor:
    batch, channels, *input_size = x.shape
    if channels == groups and weight.shape[1] == 1:  # depthwise: each patch element is one product, and is not stored
        planes = (x.reshape(batch * groups, *input_size), weight.reshape(groups, -1))
        shape = (batch * groups, prod(window.kernel), *input_size)
        patches = primitives.indexed(depthwise_patch, shape, *planes, dtype=wide)
        return _folded(patches, window, batch, size, wide)
    filters = weight.reshape(groups, channels // groups, -1).transpose(0, 2, 1)
    if batch > 1 and not x.device.capabilities.is_cpu:
        filters = materialized(filters)  # or else the GEMM would transpose them again for each image
    pixels = x.reshape(batch, groups, channels // groups, -1).transpose(0, 1, 3, 2)
    patches = primitives.matmul(broadcast_to(filters, (batch, *filters.shape)), pixels, wide)
    return _folded(patches.reshape(-1, prod(window.kernel), *input_size), window, batch, size, wide)


def _folded(patches: Tensor, window: Window, batch: int, size: Shape, wide: DType) -> Tensor:
    planes = primitives.indexed(sum_of_patches, (patches.shape[0], *size), patches, window, dtype=wide, once=[0])
    return planes.reshape(batch, -1, *size)
