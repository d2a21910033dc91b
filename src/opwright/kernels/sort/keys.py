"""Radix keys for sorting: 32 bits that order as an element's value does, above 32 bits that hold its position.

No two keys of a row are equal, so any way of sorting them is stable.
"""

from opwright import ir
from opwright.ir import Value
from opwright.ir.types import UNSIGNED
from opwright.kernels.core.launch import INDEX_LIMIT, ceil_div
from opwright.kernels.core.sources import At, Source

#: Positions, padding included, must fit an int32.
LONGEST_ROW = INDEX_LIMIT
#: The length of the sorted runs from which a CPU's merge sort starts. Every row of keys is padded to a multiple of it.
RUN = 32
_INFINITIES = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80 << 16, "float64": 0x7FF << 52}


def padded_length(length: int) -> int:
    return ceil_div(length, RUN) * RUN


def ordinal_of(x: Value, descending: bool) -> Value:
    """An unsigned integer that orders as `x` does. Zeros are equal, and NaN is last in both directions."""
    word = UNSIGNED[max(4, x.dtype.itemsize)]
    middle = ir.cast(1 << (word.bits - 1), word)
    if not x.dtype.is_float:
        ordinal = ir.cast(x, word) ^ middle if x.dtype.kind == "int" else ir.cast(x, word)
        return ~ordinal if descending else ordinal
    bits = ir.cast(ir.bits_of(x), word)
    magnitude = bits & ((1 << (x.dtype.bits - 1)) - 1)
    early = bits == magnitude if descending else bits != magnitude
    ordinal = ir.where(early, middle - magnitude, middle + magnitude)
    return ir.where(magnitude > _INFINITIES[x.dtype.name], ir.cast(word.max, word), ordinal)


def pack_key(ordinal: Value, column: Value) -> Value:
    return (ir.cast(ordinal, ir.u64) << 32) | ir.cast(column, ir.u64)


def key_at(at: At, x: Source, descending: bool) -> Value:
    """The key of an element of a matrix. Positions past the end of a row are padding, whose keys sort last."""
    row, column = at
    ordinal = ordinal_of(x.consecutive((row, ir.minimum(column, x.shape[1] - 1))), descending)
    return pack_key(ir.where(column < x.shape[1], ordinal, ir.cast(ir.u32.max, ir.u32)), column)


def position(key: Value) -> Value:
    """Where in its row a key's element was."""
    return ir.assume(ir.cast(key, ir.i32), 0)


def int32_of(key: Value) -> Value:
    """A key's element, if that was an int32 and the order ascending."""
    return ir.cast(key >> 32, ir.i32) ^ ir.i32.min
