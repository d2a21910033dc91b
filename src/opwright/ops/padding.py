"""Padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value
from opwright.kernels.core.sources import At, Source
from opwright.ops.creation import filler, full
from opwright.ops.definition import COPY, EXACT, PLAIN, case, data, op
from opwright.ops.helpers.rules import accept, choice, extents, integer, require
from opwright.schedules.padding import padded
from opwright.tensors.tensor import Tensor


@op(
    reference=lambda x, left, right: np.pad(x, [(0, 0)] * (x.ndim - 1) + [(left, right)], mode="reflect"),
    accuracy=COPY,
    dtypes=PLAIN,
    ggml=("PAD_REFLECT_1D",),
    cases=[
        case(data(1), 0, 0),
        case(data(3, 5), 4, 4),
        case(data(2, 3, 100), 16, 3),
        case(data(0, 4), 1, 1),
        case(data(100_003), 70_001, 5).only("float32", "int8"),
    ],
    rejects=[
        case(data(5), 5, 0),
        case(data(5), 0, -1),
        case(data(), 0, 0),
        case(data(5), 1.0, 0).raises(ArgumentTypeError),
    ],
)
def pad_reflect_1d(x: Tensor, left: int, right: int) -> Tensor:
    """Extend the last axis by mirroring it about its end elements, which are not repeated."""
    dtype = accept("x", x, rank=1)
    n = x.shape[-1]
    left = integer("left", left)
    right = integer("right", right)
    require(0 <= left < n and 0 <= right < n, f"pads ({left}, {right}) must lie in [0, {n})")

    def value(at: At, x: Source, left: Value) -> Value:
        j = abs(at[-1] - left)
        return x.consecutive((*at[:-1], ir.minimum(j, 2 * (x.shape[-1] - 1) - j)))

    return primitives.indexed(value, (*x.shape[:-1], left + n + right), x, left, dtype=dtype, once=[0])


def widths_of(pad_width: Any, rank: int) -> list[tuple[int, ...]]:
    nested = isinstance(pad_width, Sequence) and all(isinstance(each, Sequence) for each in pad_width)
    pairs = [extents("pad_width", each) for each in (pad_width if nested else [pad_width])]
    fits = len(pairs) in (1, rank) and all(len(pair) in (1, 2) for pair in pairs)
    require(fits, f"pad_width is {pad_width}, and must be a number, a pair, or a pair for each of {rank} axes")
    return [(pair[0], pair[-1]) for pair in (pairs * rank)[:rank]]


_MODES = ("constant", "edge", "reflect", "wrap")


@op(
    reference=np.pad,
    accuracy=COPY,
    dtypes=PLAIN,
    ggml=("PAD",),
    cases=[
        *(
            each
            for mode in _MODES
            for each in (
                case(data(3, 37), ((1, 2), (8, 3)), mode),
                case(data(4, 1, 16), ((3, 0), (2, 2), (0, 0)), mode),
                case(data(3), (20, 11), mode=mode),
                case(data(0, 3), ((0, 0), (1, 1)), mode).only("float32"),
            )
        ),
        case(data(2, 5), 1, constant_values=1).judged(EXACT),
        case(data(2, 0), 2, constant_values=1).judged(EXACT),
        case(data(260, 259), ((1, 2), (8, 3)), "reflect").only("float32"),
    ],
    rejects=[
        case(data(3), -1),
        case(data(3, 3), ((1, 1),) * 3),
        case(data(3), (1, 2, 3)),
        case(data(3), 1, "mirror"),
        case(data(0), 1, "edge"),
        case(data(3), 1, "edge", constant_values=1),
        case(data(3), 1.5).raises(ArgumentTypeError),
    ],
)
def pad(
    x: Tensor,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    *,
    constant_values: float = 0,
) -> Tensor:
    """NumPy's `pad`. `pad_width` is a number, a pair (before, after), or such a pair for each axis.

    The mode is "constant", "edge", "reflect" (which does not repeat the end element) or "wrap" (circular).
    """
    dtype = accept("x", x)
    choice("mode", mode, _MODES)
    fill = filler("constant_values", constant_values, dtype)
    widths = widths_of(pad_width, x.ndim)
    require(mode == "constant" or constant_values == 0, f"constant_values {constant_values} needs mode 'constant'")
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths))
    if x.size == 0:
        copied = mode != "constant" and any(n == 0 < new for n, new in zip(x.shape, shape))
        require(not copied, f"x has shape {x.shape}, and mode {mode!r} cannot extend an empty axis")
        return full(shape, constant_values, dtype=dtype, device=x.device)
    return padded(x, widths, mode, fill)
