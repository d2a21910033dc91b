"""Arithmetic on shapes and strides, in elements."""

from collections.abc import Sequence
from math import prod
from typing import Any

from opwright import ir
from opwright.ir import Int, Value
from opwright.sizes import same

Shape = tuple[int, ...]


def contiguous_strides(shape: Sequence[int]) -> Shape:
    """Row-major strides. An axis of extent 1 has stride 0 everywhere in opwright, so equal views have equal strides."""
    strides = []
    step = 1
    for extent in reversed(shape):
        strides.append(0 if extent == 1 else step)
        step *= extent
    return tuple(reversed(strides))


def same_sizes(a: Sequence[int], b: Sequence[int]) -> bool:
    """`a == b`, for where "no" is always a safe answer. It does not guard that open sizes stay different."""
    return len(a) == len(b) and all(map(same, a, b))


def extremes(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The lowest and highest offsets in a view that is not empty."""
    ends = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


def merged_shape(shape: Shape, *all_strides: Shape) -> Shape:
    """The shape with the fewest axes over which each of these views is still a view."""
    merged: list[int] = []
    previous = -1
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        if merged and all(same(strides[previous], strides[axis] * extent) for strides in all_strides):
            merged[-1] *= extent
        else:
            merged.append(extent)
        previous = axis
    return tuple(merged) or (1,)


def axis_steps(shape: Shape, strides: Shape, offset: int, base: Shape) -> tuple[Shape, list[tuple[int, int]]] | None:
    """Express a view of a row-major `base` by its axes: a first position, and an (axis, step) for each of the view's.

    None if some axis of the view runs across more than one of the base's.
    """
    units = [prod(base[axis + 1 :]) for axis in range(len(base))]
    first = tuple(offset // unit % extent for unit, extent in zip(units, base))
    low = list(first)
    high = list(first)
    steps = []
    for extent, stride in zip(shape, strides):
        if stride == 0 or extent == 1:
            steps.append((0, 0))
            continue
        axis = next(axis for axis, unit in enumerate(units) if unit <= abs(stride))
        step, rest = divmod(stride, units[axis])
        (high if step > 0 else low)[axis] += step * (extent - 1)
        if rest or low[axis] < 0 or high[axis] >= base[axis]:
            return None
        steps.append((axis, step))
    return first, steps


def compose(shape: Shape, strides: Shape, offset: int, base: Shape, base_strides: Shape) -> tuple[Shape, int] | None:
    """The strides and offset of a view of a view, if strides can express it."""
    merged = merged_shape(base, base_strides)
    inner = [stride for extent, stride in zip(base, base_strides) if extent != 1]
    kept = []
    position = 0
    extents = [extent for extent in base if extent != 1]
    for extent in merged:
        while extent > 1:
            extent //= extents[position]
            position += 1
        kept.append(inner[position - 1] if inner else 0)
    found = axis_steps(shape, strides, offset, merged)
    if found is None:
        return None
    return tuple(kept[axis] * step for axis, step in found[1]), sum(at * step for at, step in zip(found[0], kept))


def unravel(flat: Value, shape: Sequence[Int]) -> tuple[Value, ...]:
    """The position of a row-major offset that lies inside the shape."""
    position = []
    for extent in reversed(shape[1:]):
        position.append(flat % extent)
        flat //= extent
    position += [ir.assume(flat, 0, ir.value_of(extent).high - 1) for extent in shape[:1]]
    return tuple(reversed(position))


def ravel(position: Sequence[Int], shape: Sequence[Int], outer: Int = 0) -> Any:
    """The row-major offset of a position, in item `outer` of an array of such shapes. It is an int if they all are."""
    for i, n in zip(position, shape):
        outer = outer * n + i
    return outer


def clamped(position: Sequence[Value], shape: Sequence[Int]) -> tuple[tuple[Value, ...], Value]:
    """The nearest position inside a shape that is not empty, and whether that is the position itself."""
    nearest = tuple(ir.assume(ir.clamp(i, 0, n - 1), 0) for i, n in zip(position, shape))
    inside = ir.value_of(True)
    for i, j in zip(position, nearest):
        inside &= i == j
    return nearest, inside


def deal_tile(lines: int, length: int, lanes: int) -> list[tuple[Value, Value]]:
    """Deal a tile of `lines` by `length` to a workgroup in vectors. Gives the line and start of each of this thread's.

    All the sizes are powers of two. If there are fewer vectors than threads, several threads get the same one.
    """
    size = ir.group_size()
    across = min(length // lanes, size)
    line = ir.thread_id() // across % lines
    start = ir.thread_id() % across * lanes
    return [(line + i, start + j) for i in range(0, lines, size // across) for j in range(0, length, across * lanes)]
