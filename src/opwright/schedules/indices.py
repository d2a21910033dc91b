"""Indices that come from data: bounds checks, and sorting and searching them.

An index's target is the position that it names on an axis. With `wraps`, a negative index counts from the end.
"""

from collections.abc import Callable, Sequence
from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import require
from opwright.ir import DType, Int, Value
from opwright.kernels.core.bounds import bounds_checked as bounds_checked
from opwright.kernels.core.launch import INDEX_LIMIT
from opwright.kernels.core.sources import Number, Source
from opwright.kernels.sort.keys import LONGEST_ROW, int32_of, position
from opwright.schedules.top_k import sorted_keys
from opwright.tensors.tensor import Tensor


def target_of(index: Value, extent: Int, wraps: bool) -> Value:
    """An index out of range gets the target `extent`, which sorts after every real one."""
    target, inside = bounds_checked(index, extent, wraps)
    return ir.where(inside, target, extent)


def target_type(extent: int) -> DType:
    return ir.i32 if extent < INDEX_LIMIT else ir.i64


def flat_targets(indices: Sequence[Tensor], extents: Sequence[int], wraps: bool) -> Tensor:
    """The row-major positions that an index on each of several axes names, or -1. The indices broadcast."""
    dtype = target_type(prod(extents))
    count = len(indices)

    def position(*operands: Value) -> Value:
        flat = ir.cast(0, dtype)
        valid = ir.value_of(True)
        for index, extent in zip(operands[:count], operands[count:]):
            target, inside = bounds_checked(index, ir.assume(extent, 1), wraps)
            flat = flat * extent + target
            valid = valid & inside
        return ir.where(valid, flat, -1)

    return primitives.elementwise(position, *indices, *(primitives.number(n, dtype) for n in extents), dtype=dtype)


def search_steps(n: int) -> Number:
    """The steps that `count_leading` takes over `n` elements."""
    steps = 0
    while n >= 1 << steps:
        steps += 1
    return primitives.number(steps, ir.i32)


def count_leading(holds: Callable[[Value], Value], n: Int, steps: Source, lanes: int) -> Value:
    """Binary search: at how many of `n` positions a test holds, if those come first. `n` is positive."""
    count = ir.Variable(0, lanes)
    for step in ir.loop(steps[()]):
        trial = count.value + (1 << (steps[()] - 1 - step))
        count.value = ir.where((trial <= n) & holds(ir.assume(ir.minimum(trial, n) - 1, 0)), trial, count.value)
    return count.value


def sort_indices(lines: Tensor, extent: int, wraps: bool) -> tuple[Tensor | None, Tensor]:
    """Stably sort each row of a matrix of indices by target. Returns the unsorted targets, and the sorted keys.

    A key's `position` is where its index was. A key also holds an int32 target, so those targets are returned as None.
    """
    require(lines.shape[1] <= LONGEST_ROW, f"there are {lines.shape[1]} indices, and may be at most {LONGEST_ROW}")
    targets = primitives.elementwise(target_of, lines, extent, wraps, dtype=target_type(extent))
    return None if targets.dtype is ir.i32 else targets, sorted_keys(targets, lines.shape[1], False)


def sorted_target(targets: Source | None, keys: Source, line: Int, rank: Int) -> Value:
    """The target that has this rank in its line, given what `sort_indices` returned."""
    key = keys[line, rank]
    return int32_of(key) if targets is None else targets[line, position(key)]
