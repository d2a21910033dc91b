"""The window that convolution and pooling slide over the last axes: its argument rules, and its NumPy reference."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opwright.kernels.conv.window import Window
from opwright.kernels.core.views import Shape
from opwright.ops.definition import Array
from opwright.ops.helpers.rules import choice, integers, require

#: One number for every axis, or one for each.
PerAxis: TypeAlias = int | Sequence[int]
#: The same at both ends, or a pair (before, after) for each axis.
Padding: TypeAlias = PerAxis | Sequence[Sequence[int]]


def per_axis(name: str, value: Any, rank: int, least: int) -> Shape:
    numbers = integers(name, value)
    require(len(numbers) in (1, rank), f"{name} is {value}, and must be one number or {rank}")
    require(all(least <= n < 1 << 28 for n in numbers), f"{name} is {value}, and must be from {least} to below 2^28")
    return (numbers * rank)[:rank]


def _ends(padding: Any, rank: int) -> tuple[Shape, Shape]:
    """The padding before each axis, and that after it."""
    if not isinstance(padding, list | tuple) or not any(isinstance(each, list | tuple) for each in padding):
        both = per_axis("padding", padding, rank, 0)
        return both, both
    pairs = [per_axis("padding", each, 2, 0) for each in padding]
    require(len(pairs) == rank, f"padding is {padding}, and must have a pair for each of {rank} axes")
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def window_of(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, named: bool = False) -> Window:
    """With `named`, the padding may also be "same" or "valid"."""
    sizes = [per_axis(*pair, rank, 1) for pair in (("kernel size", kernel), ("stride", stride), ("dilation", dilation))]
    window = Window(sizes[0], sizes[1], sizes[2], (0,) * rank, (0,) * rank)
    if not (named and isinstance(padding, str)):
        before, after = _ends(padding, rank)
        return window._replace(before=before, after=after)
    choice("padding", padding, ("same", "valid"))
    if padding == "valid":
        return window
    require(set(window.stride) == {1}, f"padding 'same' needs a stride of 1, not {stride}")
    spans = window.spans
    return window._replace(before=tuple((n - 1) // 2 for n in spans), after=tuple(n // 2 for n in spans))


def sliding_windows(x: Array, kernel: Sequence[int], stride: Any, pads: Any, dilation: Any, fill: float = 0) -> Array:
    """For references: every window over the last axes, as [..., positions..., kernel...]. `pads` are pairs."""
    rank = len(kernel)
    stride, dilation = (np.broadcast_to(each, rank) for each in (stride, dilation))
    padded = np.pad(x, [(0, 0)] * (x.ndim - rank) + list(pads), constant_values=fill)
    spans = tuple(dilation * (np.array(kernel) - 1) + 1)
    axes = tuple(range(-rank, 0))
    every: Any = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)
    return every[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]  # type: ignore[no-any-return]


def pad_pairs(padding: Any, rank: int) -> Array:
    """For references: the padding as [axis, end]."""
    return np.broadcast_to(padding if np.ndim(padding) == 2 else np.reshape(padding, (-1, 1)), (rank, 2))
