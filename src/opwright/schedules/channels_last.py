"""Images whose channels are last in memory (NHWC). Their shape is still [batch, channels, ...]: only strides differ."""

from math import prod
from typing import Any

from opwright.compiler import primitives
from opwright.kernels import tuning
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import INDEX_LIMIT
from opwright.sizes import typical
from opwright.tensors.layout import reshaped
from opwright.tensors.tensor import Tensor


def channels_to_end(x: Tensor) -> Tensor:
    """The view [batch, ..., channels] of [batch, channels, ...]."""
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_to_front(x: Tensor) -> Tensor:
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def as_pixels(x: Tensor) -> Tensor | None:
    """[batch, channels, ...] as a matrix of [pixels, channels], if that is a view with contiguous rows."""
    x = channels_to_end(x)
    shape, strides = reshaped(x._layout, (prod(x.shape[:-1]), x.shape[-1]))
    return x.reshape(shape) if strides is not None and strides[1] == 1 else None


def planar(x: Tensor) -> Tensor:
    """`x`, or a row-major copy if another axis than its last is contiguous. That is tiled, where a formula gathers."""
    steps = [abs(typical(step)) for step, extent in zip(x._layout.strides, x.shape) if typical(extent) > 1]
    return primitives.rearranged(x) if 1 in steps[:-1] and steps[-1] > 1 else x


def has_small_positions(x: Tensor, window: Window) -> bool:
    """Whether a pixel's number fits 32 bits even in the padding, as `Pixels` needs."""
    return x.shape[0] * prod(n + s for n, s in zip(window.padded(x.shape[2:]), window.stride)) < INDEX_LIMIT


def pixel_operands(x: Tensor, window: Window) -> tuple[Any, ...] | None:
    """The operands from which a formula makes its `Pixels`, if it can read `x` in place."""
    pixels = as_pixels(x) if has_small_positions(x, window) else None
    return None if pixels is None else (pixels, window, *x.shape[2:])


def pools_before_transposing(x: Tensor, rank: int) -> bool:
    """Whether a row-major pooling of `x`, if that has its channels last, should transpose only the smaller result."""
    return x.device.capabilities.is_cpu and x.ndim == rank + 2 and x.shape[1] >= tuning.POOL_CPU_MIN_CHANNELS_LAST
