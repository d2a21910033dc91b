"""Linear layers and convolutions on a CPU with constant weights, which are packed when constants are folded."""

from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Source
from opwright.kernels.core.views import merged_shape
from opwright.kernels.matmul import gemm_packed_cpu
from opwright.schedules.channels_last import channels_to_end, channels_to_front
from opwright.schedules.padding import zero_padded
from opwright.tensors.tensor import Tensor

#: With fewer outputs or terms, the panels would be mostly padding.
_LEAST_EXTENT = 16


def suits(x: Tensor, weight: Tensor) -> bool:
    """`weight` is [outputs, ...]."""
    capabilities = x.device.capabilities
    if not capabilities.is_cpu or x.dtype is not ir.f32 or weight.dtype is not ir.f32:
        return False
    outputs = weight.shape[0]
    nr = gemm_packed_cpu.panel_width(capabilities, outputs)
    return min(outputs, prod(weight.shape[1:])) >= _LEAST_EXTENT and 2 * ceil_div(outputs, nr) * nr <= 3 * outputs


def linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    rows = x if x._layout.strides[-1] == 1 else primitives.rearranged(x, fuses=True)
    return _product(rows, x.ndim - 1, w, bias).reshape(*x.shape[:-1], w.shape[0])


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """With one group. The result has its channels last in memory."""
    size = window.output_size(x.shape[2:])
    image = channels_to_end(x)
    if any(window.before + window.after):
        image = zero_padded(image, [(0, 0), *zip(window.before, window.after), (0, 0)])
    elif image._layout.strides[-1] != 1:
        image = primitives.rearranged(image, fuses=True)
    batch, *steps, channel = image._layout.strides
    pixel_steps = (step * stride for step, stride in zip(steps, window.stride))
    tap_steps = (step * dilation for step, dilation in zip(steps, window.dilation))
    shape = (x.shape[0], *size, *window.kernel, x.shape[1])
    patches = image._view((shape, (batch, *pixel_steps, *tap_steps, channel), 0))
    result = _product(patches, 1 + len(size), channels_to_end(weight).reshape(weight.shape[0], -1), bias)
    return channels_to_front(result.reshape(x.shape[0], *size, weight.shape[0]))


def _product(x: Tensor, row_axes: int, w: Tensor, bias: Tensor | None) -> Tensor:
    """[rows..., K...] times [N, K], as [M, N]."""
    strides = x._layout.strides
    rows = merged_shape(x.shape[:row_axes], strides[:row_axes])
    terms = merged_shape(x.shape[row_axes:], strides[row_axes:])
    x = x.reshape(*rows, *terms)
    if x._layout.strides[-1] != 1:  # one channel, whose taps are not adjacent
        x = x[..., None]
    outputs, depth = w.shape
    nr = gemm_packed_cpu.panel_width(x.device.capabilities, outputs)
    panels = primitives.indexed(_packed, (ceil_div(outputs, nr), depth, nr), w, nr, dtype=ir.f32, once=[0])
    sums = primitives.matmul_template(gemm_packed_cpu.plan, (prod(rows), outputs), x, panels, len(rows), dtype=ir.f32)
    return sums if bias is None else primitives.elementwise(lambda a, b: a + b, sums, bias, dtype=ir.f32)


def _packed(at: At, w: Source, nr: ir.Int) -> ir.Value:
    """An element of [panels, K, NR]. The last panel repeats the last output."""
    panel, k, column = at
    return w[ir.minimum(panel * nr + column, w.shape[0] - 1), k]
