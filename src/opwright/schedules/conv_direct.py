"""Direct convolution, for depthwise and other thin filters: a map in which each result sums its own window.

On a GPU a small filter is unrolled, and a thread computes a strip of rows that share their inputs. A depthwise
convolution of a channels-last input has a kernel of its own there, and its result is channels-last too.
"""

from math import prod
from typing import Any

from opwright.compiler import primitives
from opwright.ir import DType, cast, f32
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.conv import depthwise_cpu, depthwise_gpu, direct
from opwright.kernels.conv.window import Window
from opwright.kernels.core import sources
from opwright.kernels.core.formula import Strip
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.views import Shape
from opwright.schedules.channels_last import channels_to_front
from opwright.schedules.padding import materialized
from opwright.schedules.sliding_window import window_operands
from opwright.sizes import gcd, is_open
from opwright.tensors.tensor import Tensor


def is_channels_last(x: Tensor, weight: Tensor, window: Window, wanted: bool) -> bool:
    """Whether to use `convolve_channels_last`. A CPU does only if a channels-last result is `wanted`."""
    depthwise = len(weight) == x.shape[1] > 1 and weight.shape[1] == 1
    short = window.kernel[0] <= tuning.CONV_NHWC_MAX_HEIGHT
    return depthwise and short and x._layout.strides[1] == 1 and (wanted or not x.device.capabilities.is_cpu)


def convolve(x: Tensor, weight: Tensor, groups: int, window: Window, shape: Shape, wide: DType) -> Tensor:
    """The sums alone, so that a bias and an activation fuse in."""
    lanes = _load_lanes(x, window, shape)
    rows = 1
    if lanes and len(window.kernel) > 1:
        rows = _strip_rows(shape[-2], window.stride[-2], lanes * prod(window.kernel))
    operands = (Strip(len(shape) - 2, rows, lanes), *_operands(x, weight, groups, window, lanes, wide))
    return primitives.indexed(direct.result, shape, *operands, dtype=wide)


def convolve_channels_last(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, shape: Shape, dtype: DType
) -> Tensor:
    spatial = range(2, x.ndim)
    x = x.transpose(0, *spatial, 1)
    weight = materialized(weight.transpose(1, *spatial, 0))[0]
    size = (shape[0], *shape[2:], shape[1])
    if arithmetic_type(dtype) is f32 and depthwise_cpu.takes(x.device.capabilities, shape[1], window):
        sums = primitives.matmul_template(depthwise_cpu.plan, size, x, weight, window, dtype=f32)
        operands: Any = (sources.copy, sums) if bias is None else (lambda a, b: a + cast(b, f32), sums, bias)
        return channels_to_front(primitives.elementwise(*operands, dtype=dtype))
    lanes = gcd(shape[1], tuning.CONV_NHWC_LANES)
    strip = Strip(1, _strip_rows(shape[2], window.stride[0], lanes * window.kernel[0]), lanes)
    zero = primitives.number(0, arithmetic_type(dtype))
    operands = (strip, x, weight, bias, zero, window)
    return channels_to_front(primitives.indexed(depthwise_gpu.result, size, *operands, dtype=dtype))


def _strip_rows(height: int, stride: int, terms_in_row: int) -> int:
    """The length that divides the result's rows most evenly among the fewest strips."""
    most = max(1, min(tuning.CONV_STRIP_ROWS // stride, tuning.CONV_STRIP_UNROLLED_TERMS // terms_in_row))
    return most if is_open(height) else ceil_div(height, ceil_div(height, most))


def _is_unrolled(x: Tensor, window: Window) -> bool:
    return prod(window.kernel) <= tuning.CONV_UNROLLED_TAPS.on(x.device.capabilities)


def _load_lanes(x: Tensor, window: Window, shape: Shape) -> int:
    """The width of an unrolled filter's aligned loads, or 0 if it is not unrolled."""
    return gcd(x.shape[-1], shape[-1], 4) if _is_unrolled(x, window) else 0


def _operands(x: Tensor, weight: Tensor, groups: int, window: Window, lanes: int, wide: DType) -> tuple[Any, ...]:
    # The padding's zero is a run-time value. A driver may fold `w * 0` to 0, which is wrong for an infinite weight.
    zero = primitives.number(0, wide)
    return weight, x.shape[1], len(weight) // groups, zero, (lanes,), *window_operands(x, window)
