"""Repeating and reordering elements, and views with other axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value
from opwright.kernels.core.sources import At, Source
from opwright.ops.definition import COPY, EVERY_WIDTH, case, data, op
from opwright.ops.helpers.rules import accept, axis_of, extents, integer, integers, require
from opwright.runtime.compiled import Eager
from opwright.schedules.tiling import tiled
from opwright.tensors.tensor import Tensor


def _axes(axis: Any, rank: int) -> list[int]:
    axes = [axis_of(each, rank) for each in integers("axis", axis)]
    require(len(set(axes)) == len(axes), f"axis {axis} names an axis twice")
    return axes


@Eager
def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """A view with an extent of 1 at each of these axes of the result."""
    accept("x", x)
    rank = x.ndim + len(integers("axis", axis))
    added = _axes(axis, rank)
    return x[tuple(None if each in added else slice(None) for each in range(rank))]


@Eager
def squeeze(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """A view without these axes, whose extents must be 1. By default that is all such axes."""
    accept("x", x)
    dropped = [each for each, n in enumerate(x.shape) if n == 1] if axis is None else _axes(axis, x.ndim)
    require(all(x.shape[each] == 1 for each in dropped), f"x has shape {x.shape}, so axis {axis} cannot be dropped")
    return x[tuple(0 if each in dropped else slice(None) for each in range(x.ndim))]


@Eager
def flip(x: Tensor, axis: int | Sequence[int] | None = None) -> Tensor:
    """A view with some axes reversed, or all."""
    accept("x", x)
    flipped = range(x.ndim) if axis is None else _axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if each in flipped else 1) for each in range(x.ndim))]


@op(
    reference=np.tile,
    accuracy=COPY,
    dtypes=EVERY_WIDTH,
    ggml=("REPEAT",),
    cases=[
        case(data(3, 37), (2, 3)),
        case(data(2, 1, 16), (5, 1)),
        case(data(5), (2, 1, 2)),
        case(data(2, 3, 2, 2, 3), (2, 2, 3, 2, 2)).only("float32"),
        case(data(2, 3), 0),
    ],
    rejects=[case(data(2), -1), case(data(2), (1,) * 9), case(data(2), 2.0).raises(ArgumentTypeError)],
)
def tile(x: Tensor, reps: int | Sequence[int]) -> Tensor:
    """The whole of `x`, `reps` times along each axis. The shorter of `reps` and the shape gets leading ones."""
    accept("x", x)
    reps = extents("reps", reps)
    return tiled(x[(None,) * (len(reps) - x.ndim)], (1,) * (x.ndim - len(reps)) + reps)


@op(
    reference=np.repeat,
    accuracy=COPY,
    dtypes=EVERY_WIDTH,
    cases=[case(data(3, 37), 2, 0), case(data(2, 21), 3, axis=-1), case(data(3, 8), 2), case(data(4), 0)],
    rejects=[case(data(2), -1), case(data(2), 2, 1), case(data(2), (1, 2)).raises(ArgumentTypeError)],
)
def repeat(x: Tensor, repeats: int, axis: int | None = None) -> Tensor:
    """Each element `repeats` times in a row, along an axis or in the flattened tensor. ggml's REPEAT is `tile`."""
    dtype = accept("x", x)
    repeats = integer("repeats", repeats)
    require(repeats >= 0, f"repeats is {repeats}, and must not be negative")
    x = x.reshape(x.size) if axis is None else x
    axis = 0 if axis is None else axis_of(axis, x.ndim)
    shape = (*x.shape[:axis], x.shape[axis] * repeats, *x.shape[axis + 1 :])

    def value(at: At, x: Source) -> Value:
        return x.nearby((*at[:axis], at[axis] // repeats, *at[axis + 1 :]))

    return primitives.indexed(value, shape, x, dtype=dtype)


def _rolled(at: At, x: Source, axes: tuple[int, ...], *shifts: Source) -> Value:
    position = list(at)
    for axis, shift in zip(axes, shifts):
        back = at[axis] - shift[()]
        position[axis] = ir.assume(ir.where(back < 0, back + x.shape[axis], back), 0)
    return x.consecutive(position) if position else x[()]


@op(
    reference=np.roll,
    accuracy=COPY,
    dtypes=EVERY_WIDTH,
    ggml=("ROLL",),
    cases=[
        case(data(3, 37), 5, -1),
        case(data(2, 3, 5, 16), (1, -2, 13, -4), (0, 1, 2, 3)),
        case(data(4, 9), -50),
        case(data(7, 8), (1, 2), axis=0),
        case(data(0, 3), 1, 0),
    ],
    rejects=[case(data(2), 1, 1), case(data(2, 2), (1, 1, 1), (0, 1)), case(data(2), 0.5).raises(ArgumentTypeError)],
)
def roll(x: Tensor, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Tensor:
    """Move elements `shift` places up each axis, wrapping round. With no axis, `x` counts as flat."""
    dtype = accept("x", x)
    shifts = integers("shift", shift)
    if axis is None:
        return roll(x.reshape(x.size), shifts, 0).reshape(x.shape)
    axes = [axis_of(each, x.ndim) for each in integers("axis", axis)]
    count = len(axes) if len(shifts) == 1 else len(shifts)
    require(len(axes) in (1, count), f"shift {shift} and axis {axis} must be as long as each other, or one number")
    totals = dict.fromkeys(sorted(axes), 0)
    for each, places in zip(axes * count, (shifts * count)[:count]):
        totals[each] = (totals[each] + places) % max(x.shape[each], 1)
    moved = {each: places for each, places in totals.items() if places}
    numbers = (primitives.number(places, ir.i32 if x.size < 1 << 30 else ir.i64) for places in moved.values())
    return primitives.indexed(_rolled, x.shape, x, tuple(moved), *numbers, dtype=dtype, once=[0])
