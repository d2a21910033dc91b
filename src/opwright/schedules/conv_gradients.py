"""The gradients of a convolution.

That of the input is a convolution with flipped filters, or with a stride a transposed convolution. That of the weight
is one GEMM for each group, whose K runs over the batch and the output positions. See `kernels/conv/shifted.py`.
"""

from math import gcd, prod

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.kernels import tuning
from opwright.kernels.conv import shifted
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.views import Shape, ravel
from opwright.schedules.channels_last import as_pixels, planar
from opwright.schedules.conv_transposed import convolve_transposed
from opwright.schedules.convolution import convolve, on_tensor_cores
from opwright.schedules.padding import materialized, zero_padded
from opwright.sizes import typical
from opwright.tensors.tensor import Tensor


def input_gradient(grad: Tensor, weight: Tensor, groups: int, window: Window, size: Shape, dtype: DType) -> Tensor:
    """[batch, outputs, ...] gives [batch, channels, *size]. Nothing is empty."""
    before, after = (tuple(span - 1 - pad for span, pad in zip(window.spans, pads)) for pads in window[3:])
    if prod(window.stride) > 1 or min(before + after) < 0:
        return convolve_transposed(grad, weight, None, groups, window, size, dtype)
    outputs, channels, *kernel = weight.shape
    flipped = weight.reshape(groups, outputs // groups, channels, prod(kernel)).transpose(0, 2, 1, 3)[..., ::-1]
    filters = materialized(flipped).reshape(groups * channels, outputs // groups, *kernel)
    return convolve(grad, filters, None, groups, window._replace(before=before, after=after), dtype, False)


def weight_gradient(grad: Tensor, x: Tensor, groups: int, window: Window, dtype: DType) -> Tensor:
    """The result is [groups, outputs of a group, channels of a group x taps]. Nothing is empty."""
    if prod(window.kernel + window.stride) == 1 and not any(window.before + window.after):
        return primitives.matmul(_by_channel(grad, groups), _by_channel(x, groups), dtype)
    batch, outputs, *size = grad.shape
    wide = outputs // groups >= tuning.CONV_GEMM_MIN_OUTPUTS.on(x.device.capabilities)
    aligned = wide and on_tensor_cores(x, grad)
    phases = _phases(window, size, wide, aligned)
    extents = [n + margin for n, margin in zip(size, phases.margins)]
    if aligned:
        alignment = tuning.CONV_K_ALIGNMENT.on(x.device.capabilities)
        extents[-1] = ceil_div(extents[-1], alignment) * alignment
    length = batch * prod(extents) - ravel(phases.margins, extents)
    widths = [(0, 0), (0, 0), *((0, extent - n) for n, extent in zip(size, extents))]
    rows = zero_padded(planar(grad).transpose(1, 0, *range(2, x.ndim)), widths).reshape(groups, outputs // groups, -1)
    return primitives.matmul(rows[..., :length], _runs(planar(x), groups, phases, extents, length), dtype)


def _phases(window: Window, size: list[int], wide: bool, aligned: bool) -> shifted.Phases:
    """An axis gets a copy for each tap if its margin would waste much of a `wide` GEMM, or shifts must be `aligned`."""
    periods = tuple(min(k, s // gcd(s, d)) for k, s, d in zip(*window[:3]))
    margins = shifted.Phases(window, periods).margins
    copied = [wide and margin > tuning.CONV_GRADIENT_MAX_MARGIN * typical(n) for margin, n in zip(margins, size)]
    copied[-1] |= aligned
    return shifted.Phases(window, tuple(k if copy else p for k, p, copy in zip(window.kernel, periods, copied)))


def _runs(x: Tensor, groups: int, phases: shifted.Phases, extents: list[int], length: int) -> Tensor:
    """[groups, channels of a group x taps, length], which is stored only as its phases."""
    batch, channels = x.shape[:2]
    count = prod(phases.periods)
    flat = primitives.indexed(shifted.phase_element, (channels, count, batch, *extents), x, phases, dtype=x.dtype)
    taps = prod(phases.window.kernel)
    if count == taps:
        return flat.reshape(groups, -1, length)
    operands = (flat.reshape(channels, count, -1), phases, channels // groups, *extents)
    shape = (groups, channels // groups * taps, length)
    return primitives.indexed(shifted.run_element, shape, *operands, dtype=x.dtype, reads_memory=True)


def _by_channel(x: Tensor, groups: int) -> Tensor:
    """[batch, channels, ...] as [groups, channels of a group, batch x positions]."""
    pixels = as_pixels(x)
    rows = materialized(x.reshape(*x.shape[:2], -1).transpose(1, 0, 2)) if pixels is None else pixels.transpose(1, 0)
    return rows.reshape(groups, x.shape[1] // groups, -1)
