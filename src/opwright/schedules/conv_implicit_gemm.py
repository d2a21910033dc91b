"""Implicit GEMM convolution."""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.kernels.conv.im2col import patch_element
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import ceil_div
from opwright.schedules.padding import materialized, zero_padded
from opwright.tensors.tensor import Tensor, broadcast_to

#: A GEMM reads along K in vectors of up to this many elements, and none may span two taps.
_RUN = 16


def implicit_gemm(x: Tensor, weight: Tensor, groups: int, window: Window, dtype: DType) -> Tensor:
    """[batch, groups, outputs, places]. With channels last, a row of the kernel is one run of memory."""
    outputs, channels, *kernel = weight.shape
    rank = len(window.kernel)
    x = x.reshape(len(x), groups, channels, *x.shape[2:])
    weight = weight.reshape(groups, -1, channels, *kernel)
    x, weight = (each.transpose(0, 1, *range(3, 3 + rank), 2) for each in (x, weight))
    if prod(kernel) == prod(window.stride) == 1 and not any(window.before + window.after):
        patches = x.reshape(len(x), groups, -1, channels)
        weight = weight.reshape(groups, -1, channels)
    else:
        joined = kernel[-1] if window.dilation[-1] == 1 else 1
        live, run = joined * channels, ceil_div(joined * channels, _RUN) * _RUN
        weight = materialized(weight).reshape(groups, outputs // groups, -1, live)
        weight = zero_padded(weight, ((0, 0), (0, 0), (0, 0), (0, run - live))) if live < run else weight
        weight = weight.reshape(groups, outputs // groups, -1)
        places = window.places(x.shape[2:-1])
        after = list(window.after)
        after[-1] += ceil_div(run - live, channels)  # so that the last run may be read whole
        rows = zero_padded(x, [(0, 0), (0, 0), *zip(window.before, after), (0, 0)])
        taps = window._replace(kernel=(*kernel[:-1], kernel[-1] // joined))
        operands = (rows.reshape(*rows.shape[:-2], -1), taps, (channels, live, run), *places)
        shape = (len(x), groups, prod(places), weight.shape[-1])
        patches = primitives.indexed(patch_element, shape, *operands, dtype=x.dtype)
    return primitives.product(broadcast_to(weight, (len(x), *weight.shape)), patches, dtype)
