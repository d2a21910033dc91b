"""Sliding windows: the input of a direct convolution, a pooling or an im2col, as one flat array."""

from math import prod
from typing import Any

from opwright import ir
from opwright.compiler import primitives
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import INDEX_LIMIT
from opwright.tensors.tensor import Tensor


def window_operands(x: Tensor, window: Window) -> tuple[Any, ...]:
    """The operands from which a formula makes its `Planes`."""
    extents = x.shape[-len(window.kernel) :]
    largest_offset = prod(x.shape[: -len(extents)]) * prod(n + s for n, s in zip(window.padded(extents), window.stride))
    if not x._layout.contiguous:
        # Unlike `primitives.copy`, this is stored. Fused in, it would make every tap compute a strided address.
        x = primitives.elementwise(lambda value: value, x, dtype=x.dtype)
    return x.reshape(-1), window, ir.i32 if largest_offset < INDEX_LIMIT else ir.i64, *extents
