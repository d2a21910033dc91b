"""What the int8 GEMMs share: the signs of bytes that a device multiplies, and the packing of bytes into words."""

from collections.abc import Sequence
from functools import reduce

from opwright import ir
from opwright.ir import Capabilities, DType, Value
from opwright.kernels.core.sources import Epilogue, Source

BYTES = (ir.i8, ir.u8)
#: A CPU's task keeps whole rows of `x` on its stack.
MOST_TERMS = 1 << 15


def has_byte_dot(capabilities: Capabilities) -> bool:
    """Whether a CPU multiplies four bytes to a lane. If not, it multiplies two, widened to 16 bits."""
    return capabilities.native_dot and capabilities.byte_dot


def operand_types(capabilities: Capabilities, x: DType, w: DType) -> tuple[DType, DType]:
    """The types that the device multiplies in place of these. They differ at most in their signs."""
    if not capabilities.is_cpu:
        return x, ir.i8
    if not has_byte_dot(capabilities):
        return x, w
    return ir.u8 if capabilities.unsigned_dot else ir.i8, ir.i8


def takes(capabilities: Capabilities, x: Source, w: Source, epilogue: Epilogue) -> bool:
    if x.dtype not in BYTES or w.dtype not in BYTES or epilogue.result.dtype is not ir.i32:
        return False
    fits = not capabilities.is_cpu or w.shape[-1] <= MOST_TERMS
    return fits and operand_types(capabilities, x.dtype, w.dtype) == (x.dtype, w.dtype)


def word_of(items: Sequence[Value]) -> Value:
    """Up to four bytes in an int32, the first lowest."""
    return reduce(Value.__or__, ((ir.cast(item, ir.i32) & 0xFF) << 8 * at for at, item in enumerate(items)))


def padded_word(source: Source, row: Sequence[Value], first: Value, count: int) -> Value:
    """A word of `count` bytes along K from `first` on, with zeros past the end."""
    k = source.shape[-1]
    places = [first + at for at in range(count)]
    return word_of([ir.where(place < k, source[(*row, ir.minimum(place, k - 1))], 0) for place in places])
