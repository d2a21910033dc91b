"""Convolution on a CPU: a matmul of the filters with patches that are never formed (`kernels/conv/direct_cpu.py`)."""

from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.kernels import tuning
from opwright.kernels.conv import direct_cpu, tiling_cpu
from opwright.kernels.conv.window import Window
from opwright.schedules import conv_direct
from opwright.schedules.padding import materialized
from opwright.tensors.tensor import Tensor, broadcast_to


def suits(x: Tensor, weight: Tensor, groups: int, window: Window) -> bool:
    """Whether it can be used, and beats an implicit GEMM."""
    capabilities = x.device.capabilities
    if not capabilities.is_cpu or ir.f64 in (x.dtype, weight.dtype):
        return False
    problem = _problem(x, weight, groups, window)
    is_plain_gemm = (
        prod(window.kernel) == prod(window.stride) == 1 and problem.channels >= tuning.CONV_CPU_GEMM_CHANNELS
    )
    if is_plain_gemm or window.stride[-1] > tuning.CONV_CPU_MAX_STRIDE:
        return False
    wide = min(problem.outputs, problem.channels * prod(window.kernel)) >= tuning.CONV_AMX_MIN_EXTENT
    if capabilities.amx and wide and {x.dtype, weight.dtype} <= {ir.f16, ir.bf16}:
        return False
    return tiling_cpu.choose(capabilities, problem) is not None


def transposes_after(x: Tensor, weight: Tensor, window: Window) -> bool:
    """Whether a depthwise filter over a channels-last image has too few taps to pay for staging each input."""
    capabilities = x.device.capabilities
    few_taps = prod(window.kernel) <= tuning.CONV_CPU_CHANNELS_LAST_TAPS * prod(window.stride)
    wide = capabilities.is_cpu and x.shape[1] >= capabilities.vector_lanes
    return wide and few_taps and conv_direct.is_channels_last(x, weight, window, wanted=True)


def convolve(x: Tensor, weight: Tensor, groups: int, window: Window) -> Tensor:
    """The float32 sums, as [batch, groups, output channels of a group, output positions]."""
    problem = _problem(x, weight, groups, window)
    weight = weight.transpose(0, *range(2, weight.ndim), 1) if problem.order.k_channels_last else weight
    filters = (weight if weight._layout.contiguous else materialized(weight)).reshape(groups, problem.outputs, -1)
    shape = (x.shape[0], groups, prod(problem.output_size), filters.shape[-1])
    operands = (x, window, problem.order, problem.channels, *problem.output_size)
    patches = primitives.indexed(direct_cpu.patch, shape, *operands, dtype=x.dtype)
    return primitives.matmul(broadcast_to(filters, (x.shape[0], *filters.shape)), patches, ir.f32)


def _problem(x: Tensor, weight: Tensor, groups: int, window: Window) -> tiling_cpu.Problem:
    lanes = x.device.capabilities.vector_lanes
    order = tiling_cpu.Order(*(each._layout.strides[1] == 1 and each.shape[1] >= lanes for each in (x, weight)))
    channels = (weight.shape[1], len(weight) // groups)
    return tiling_cpu.Problem(window, order, x.shape[0], groups, *channels, window.output_size(x.shape[2:]))
