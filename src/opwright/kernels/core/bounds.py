"""The bounds check of an index that comes from data."""

from opwright import ir
from opwright.ir import Int, Value


def bounds_checked(index: Value, extent: Int, wraps: bool) -> tuple[Value, Value]:
    """A position that is always safe to access on an axis that is not empty, and whether the index was in range."""
    extent = ir.value_of(extent)
    index = ir.cast(index, ir.i32 if index.dtype is ir.i32 and extent.dtype is ir.i32 else ir.i64)
    if wraps:
        index = ir.where(index < 0, index + extent, index)
    inside = (index >= 0) & (index < extent)
    return ir.assume(ir.cast(ir.where(inside, index, 0), extent.dtype), 0, extent.high - 1), inside
