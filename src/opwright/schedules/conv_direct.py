"""Direct convolution, for depthwise and other thin filters: a map in which each result sums its own window.

On a GPU a small filter is unrolled. If it is also tall, a thread computes a tile of rows that share their inputs.
"""

from math import gcd, prod
from typing import Any

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.conv import direct
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.views import Shape
from opwright.schedules.sliding_window import window_operands
from opwright.tensors.tensor import Tensor


def is_tiled(x: Tensor, window: Window) -> bool:
    """Whether to use `convolve_tiled`."""
    tall = len(window.kernel) == 2 and window.kernel[0] >= tuning.CONV_TILED_MIN_HEIGHT * window.stride[0]
    return tall and window.dilation[0] == 1 and _is_unrolled(x, window)


def convolve(x: Tensor, weight: Tensor, groups: int, window: Window, shape: Shape, wide: DType) -> Tensor:
    """The sums alone, so that a bias and an activation fuse in."""
    lanes = _load_lanes(x, window, shape)
    return primitives.indexed(direct.result, shape, *_operands(x, weight, groups, window, lanes, wide), dtype=wide)


def convolve_tiled(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: Window, shape: Shape, dtype: DType
) -> Tensor:
    lanes = _load_lanes(x, window, shape)
    domain = (*shape[:2], ceil_div(shape[2], tuning.CONV_TILE_ROWS), shape[3] // lanes)
    operands = (bias, (lanes,), *shape[1:], *_operands(x, weight, groups, window, lanes, arithmetic_type(dtype)))
    return primitives.each(direct.result_tile, domain, *operands, shape=(prod(shape),), dtype=dtype).reshape(shape)


def _is_unrolled(x: Tensor, window: Window) -> bool:
    return prod(window.kernel) <= tuning.CONV_UNROLLED_TAPS.on(x.device.capabilities)


def _load_lanes(x: Tensor, window: Window, shape: Shape) -> int:
    """The width of an unrolled filter's aligned loads, or 0 if it is not unrolled."""
    return gcd(x.shape[-1], shape[-1], 4) if _is_unrolled(x, window) else 0


def _operands(x: Tensor, weight: Tensor, groups: int, window: Window, lanes: int, wide: DType) -> tuple[Any, ...]:
    # The padding's zero is a run-time value. A driver may fold `w * 0` to 0, which is wrong for an infinite weight.
    zero = primitives.number(0, wide)
    return weight, x.shape[1], len(weight) // groups, zero, (lanes,), *window_operands(x, window)
