"""Arithmetic on kernel values: promotion, comparison, selection and conversion."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opwright.errors import KernelError
from opwright.ir import builder, half, nodes, ramps
from opwright.ir.types import UNSIGNED, DType, arithmetic_type, bf16, boolean, f16, f32, f64, i32, i64, u64

if TYPE_CHECKING:
    from opwright.ir.nodes import Int, Operand, Value


def value_of(x: Operand) -> Value:
    """A kernel value for `x`. Python numbers become bool, int32, int64 or float32."""
    if isinstance(x, nodes.Value):
        return x
    if isinstance(x, bool | np.bool_):
        return builder.constant(bool(x), boolean)
    if isinstance(x, int | np.integer):
        return builder.constant(x, i32 if i32.min <= x <= i32.max else i64 if x <= i64.max else u64)
    if isinstance(x, float | np.floating):
        return builder.constant(x, f32)
    raise KernelError(f"{type(x).__name__} is not a kernel value or a number")


def splat(x: Operand, lanes: int) -> Value:
    """`x` in every lane of a vector. A vector of that length is returned as it is."""
    x = value_of(x)
    if x.lanes == lanes:
        return x
    if x.lanes != 1:
        raise KernelError(f"vectors of {x.lanes} and {lanes} lanes do not combine")
    return builder.pure("splat", x.dtype, lanes, (x,))


def _common_type(operands: tuple[Operand, ...]) -> DType:
    """As in C, narrow types compute as 32 bits. A Python number widens a value only if it must."""
    first, last = operands[0], operands[-1]
    if len(operands) <= 2 and type(first) is nodes.Value:  # most instructions, which need no promotion
        same = last.dtype is first.dtype if type(last) is nodes.Value else type(last) is int and abs(last) <= i32.max
        if same or (type(last) is float and first.dtype.is_float):
            return arithmetic_type(first.dtype)
    dtypes = [arithmetic_type(x.dtype) for x in operands if isinstance(x, nodes.Value)]
    numbers = [x for x in operands if not isinstance(x, nodes.Value)]
    if any(dtype.is_float for dtype in dtypes) or any(isinstance(x, float | np.floating) for x in numbers):
        return f64 if any(dtype is f64 for dtype in dtypes) else f32
    dtype = max(dtypes, key=lambda dtype: (dtype.itemsize, dtype.kind == "uint"), default=i32)
    if dtype is i32 and any(value_of(x).dtype.itemsize == 8 for x in numbers):
        return i64
    return dtype


def emit(op: str, dtype: DType, operands: tuple[Operand, ...], result: DType | None = None, attr: Any = None) -> Value:
    """An instruction on operands that are first converted to `dtype` and to one number of lanes."""
    values = []
    lanes = 1
    for x in operands:
        value = x if type(x) is nodes.Value and x.dtype is dtype else cast(x, dtype)
        values.append(value)
        if value.lanes > lanes:
            lanes = value.lanes
    if lanes > 1:
        values = [splat(value, lanes) for value in values]
    return builder.pure(op, result or dtype, lanes, tuple(values), attr)


def float_type(*operands: Operand) -> DType:
    """The float type that these operands compute in."""
    return f64 if _common_type(operands) is f64 else f32


def _integer_type(op: str, *operands: Operand) -> DType:
    dtype = _common_type(operands)
    if dtype.is_float:
        raise KernelError(f"{op} takes integers, not {dtype}")
    return dtype


def binary(op: str, a: Operand, b: Operand) -> Value:
    return emit(op, _common_type((a, b)), (a, b))


def compare(op: str, a: Operand, b: Operand) -> Value:
    return emit(op, _common_type((a, b)), (a, b), boolean)


def bitwise(op: str, a: Operand, b: Operand) -> Value:
    logical = value_of(a).dtype is boolean and value_of(b).dtype is boolean
    return emit(op, boolean if logical else _integer_type(op, a, b), (a, b))


def shift(op: str, a: Operand, count: Operand) -> Value:
    """The result has the type of `a`, and is unspecified for a count outside its width."""
    return emit(op, _integer_type(op, a), (a, count))


def divide(a: Operand, b: Operand) -> Value:
    return emit("div", float_type(a, b), (a, b))


def _truncated(op: str, a: Operand, b: Operand) -> Value:
    return emit(op, _integer_type("// and %", a, b), (a, b))


def floor_divide(a: Operand, b: Operand) -> Value:
    """Rounds down, as Python does. The divisor must be provably positive."""
    quotient = _truncated("div", a, b)
    if quotient.dtype.kind == "uint" or value_of(a).low >= 0:
        return quotient
    return quotient - (_truncated("rem", a, b) < 0)


def modulo(a: Operand, b: Operand) -> Value:
    remainder = _truncated("rem", a, b)
    if remainder.low >= 0:
        return remainder
    return assume(where(remainder < 0, remainder + b, remainder), 0, value_of(b).high - 1)


def negate(x: Value) -> Value:
    return emit("neg", float_type(x), (x,)) if x.dtype.is_float else 0 - x


def absolute(x: Value) -> Value:
    if x.dtype.is_float:
        return emit("abs", float_type(x), (x,))
    if x.low >= 0:
        return x
    magnitude = maximum(x, -x)
    return assume(magnitude, 0) if x.low > magnitude.dtype.min else magnitude


def invert(x: Value) -> Value:
    return x ^ (True if x.dtype is boolean else -1)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller operand. If either is NaN, `b`."""
    dtype = _common_type((a, b))
    return where(compare("lt", a, b), cast(a, dtype), b) if dtype.is_float else emit("min", dtype, (a, b))


def maximum(a: Operand, b: Operand) -> Value:
    """The larger operand. If either is NaN, `b`."""
    dtype = _common_type((a, b))
    return where(compare("lt", b, a), cast(a, dtype), b) if dtype.is_float else emit("max", dtype, (a, b))


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    """`x` limited to `low..high`. A NaN stays."""
    return minimum(high, maximum(low, x))


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    """`a` in the lanes where the condition holds, else `b`. Both are computed, so both must be safe to compute."""
    condition = cast(condition, boolean)
    dtypes = [x.dtype for x in (a, b) if isinstance(x, nodes.Value)]
    numbers = [x for x in (a, b) if not isinstance(x, nodes.Value)]
    keeps_type = dtypes and dtypes[0] is dtypes[-1] and all(x == 0 and not isinstance(x, float) for x in numbers)
    dtype = dtypes[0] if keeps_type else _common_type((a, b))  # so that a selection copies narrow types bit for bit
    args = (condition, cast(a, dtype), cast(b, dtype))
    lanes = max(arg.lanes for arg in args)
    return builder.pure("select", dtype, lanes, tuple(splat(arg, lanes) for arg in args))


def assume(x: Int, low: int | None = None, high: int | None = None, multiple: int = 1) -> Value:
    """`x`, with a promise of its range and of a factor. A false promise makes the kernel wrong."""
    x = value_of(x)
    low = x.low if low is None else max(low, x.low)
    high = x.high if high is None else min(high, x.high)
    if x.op == "const" or (low == x.low and high == x.high and x.multiple % multiple == 0):
        return x
    if multiple == 1 and (parts := ramps.split(x)) is not None:
        base, offsets = parts
        first = low - min(offsets)
        last = high - max(offsets)
        spread = high - low + max(offsets) - min(offsets)
        if x.dtype.min <= first and last <= x.dtype.max and spread < 1 << x.dtype.bits:  # no lane has wrapped
            return ramps.ramp(assume(base, first, last), offsets)
    promised = builder.narrow(builder.append("assume", x.dtype, x.lanes, (x,)), low, high, x.multiple)
    return builder.narrow(promised, low, high, multiple)


def wide_product(a: Int, b: Int) -> Value:
    """`a * b`, in 64 bits unless it provably fits in 30, which leaves room to add a few such products."""
    a, b = value_of(a), value_of(b)
    fits = max(-a.low, a.high) * max(-b.low, b.high) < 1 << 30
    return a * b if fits else cast(a, i64) * b


def cast(x: Operand, dtype: DType) -> Value:
    """Convert a value. Floats round to nearest even, through float32 on the way to a half; integers wrap.

    A float becomes an integer by truncation, and an unspecified one if it is out of range.
    """
    if isinstance(x, (int, float)) and not dtype.is_half and dtype is not boolean:
        return builder.constant(x, dtype)
    x = value_of(x)
    source = x.dtype
    if source is dtype:
        return x
    if dtype.is_half and x.op == "const" and source.is_integer and x.attr == 0:
        return builder.constant(0, dtype)
    if dtype is boolean:
        return x != 0
    if source is boolean:
        return where(x, cast(1, dtype), cast(0, dtype))
    if (source.is_half and dtype is not f32) or (dtype.is_half and source is not f32):
        return cast(cast(x, f32), dtype)
    if source is bf16 or (source is f16 and not builder.capabilities().native_half):
        return half.widen(x)
    if dtype.is_half and not half.rounds_natively(dtype, builder.capabilities()):
        return half.narrow(x, dtype)
    if source.is_float != dtype.is_float and (dtype if source.is_float else source).itemsize < 4:
        x = cast(x, i32)
    return builder.pure("cast", dtype, x.lanes, (x,))


def bitcast(x: Operand, dtype: DType) -> Value:
    """The same bits as another type. Between sizes the number of lanes changes, with the lowest bits first."""
    x = value_of(x)
    lanes, rest = divmod(x.lanes * x.dtype.itemsize, dtype.itemsize)
    if rest or boolean in (dtype, x.dtype):
        raise KernelError(f"cannot bitcast {x.lanes} of {x.dtype} to {dtype}")
    return builder.pure("bitcast", dtype, lanes, (x,), dtype.itemsize)


def bits_of(x: Value) -> Value:
    """The bits of a value, as an unsigned integer of its size."""
    return bitcast(x, UNSIGNED[x.dtype.itemsize])
