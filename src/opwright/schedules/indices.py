"""Positions that come from data: making them safe, and finding those that come twice."""

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import require
from opwright.ir import DType, Int, Value
from opwright.kernels.core.launch import INDEX_LIMIT
from opwright.kernels.core.sources import Source
from opwright.kernels.sort.keys import LONGEST_ROW, int32_of, position
from opwright.schedules.top_k import first_positions
from opwright.tensors.tensor import Tensor


def located(index: Value, extent: Int, wraps: bool) -> tuple[Value, Value]:
    """A position that is safe to use on an axis that is not empty, and whether the index names it."""
    extent = ir.value_of(extent)
    index = ir.cast(index, ir.i32 if index.dtype is ir.i32 and extent.dtype is ir.i32 else ir.i64)
    if wraps:
        index = ir.where(index < 0, index + extent, index)
    inside = (index >= 0) & (index < extent)
    return ir.assume(ir.cast(ir.where(inside, index, 0), extent.dtype), 0, extent.high - 1), inside


def place_of(index: Value, extent: Int, wraps: bool) -> Value:
    """The position that an index names, or the extent if it names none."""
    place, inside = located(index, extent, wraps)
    return ir.where(inside, place, extent)


def place_type(extent: int) -> DType:
    return ir.i32 if extent < INDEX_LIMIT else ir.i64


def in_order(lines: Tensor, extent: int, wraps: bool) -> tuple[Tensor | None, Tensor]:
    """Keys whose `position`s sort each line of a matrix of indices stably, after the places if no key can hold one."""
    require(lines.shape[1] <= LONGEST_ROW, f"there are {lines.shape[1]} indices, and may be at most {LONGEST_ROW}")
    places = primitives.elementwise(place_of, lines, extent, wraps, dtype=place_type(extent))
    return None if places.dtype is ir.i32 else places, first_positions(places, lines.shape[1], False)


def place_at(places: Source | None, keys: Source, line: Int, rank: Int) -> Value:
    """Of what `in_order` gives, the place that has this rank in its line."""
    key = keys[line, rank]
    return int32_of(key) if places is None else places[line, position(key)]
