"""Algebraic rewriting, applied as each instruction is emitted. No rule changes a float result."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from opwright.ir import builder, ramps
from opwright.ir.types import UNSIGNED, DType, i32, i64

if TYPE_CHECKING:
    from opwright.ir.nodes import Value

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "min", "max"})


def rewrite(op: str, dtype: DType, lanes: int, args: tuple[Value, ...], attr: Any) -> Value | None:
    """A simpler value equal to the instruction, if there is one."""
    if op in ("load", "gather") or not args:
        return None
    if op == "select":
        condition = ramps.uniform(args[0])
        if condition is not None and condition.op == "const":
            return args[1] if condition.attr else args[2]
        if args[1] is args[2]:
            return args[1]
    if lanes > 1 or args[0].lanes > 1:
        found = ramps.rewrite(op, dtype, lanes, args, attr)
        if found is not None:
            return found
    elif args[0].op == "const" and (number := _fold(op, dtype, args)) is not None:
        return builder.constant(number, dtype)
    if op in ("lt", "le", "eq", "ne") and args[0] is args[1] and not args[0].dtype.is_float:
        return builder.constant(op in ("le", "eq"), dtype, lanes)  # C compilers warn of these
    if op in ("lt", "le") and args[0].dtype is i64 and (narrow := _narrow_comparison(args)) is not None:
        return builder.pure(op, dtype, lanes, narrow)
    if op in ("cast", "bitcast"):
        return _conversion(op, dtype, lanes, args[0])
    if len(args) == 2 and not dtype.is_float and args[0].dtype is dtype and attr is None:
        return _integer(op, dtype, lanes, *args)
    return None


def _fold(op: str, dtype: DType, args: tuple[Value, ...]) -> float | None:
    first = args[0]
    if any(arg.op != "const" for arg in args):
        return None
    if op in _FOLDS:  # f32 sums and products are safe to round twice, through f64
        return _FOLDS[op](*(arg.attr for arg in args))  # type: ignore[no-any-return]
    if op == "cast" and not (dtype.is_half or first.dtype.is_half):
        safe = dtype.is_float if first.dtype.is_float else not dtype.is_float or abs(first.attr) < 1 << 53
        return first.attr if safe else None
    if op == "bitcast":
        source, target = (UNSIGNED[2] if side.is_half else side for side in (first.dtype, dtype))
        number: float = np.array(first.attr, source.storage).view(target.storage).item()
        return number if number == number else None  # a Python float would not keep a NaN's payload
    return None


def _conversion(op: str, dtype: DType, lanes: int, value: Value) -> Value | None:
    if value.dtype is dtype:
        return value
    if value.op != op:
        return None
    source = value.args[0]
    lossless = source.dtype.is_integer and value.dtype.is_integer
    lossless = lossless and value.dtype.min <= source.low and source.high <= value.dtype.max
    if op == "bitcast":
        return builder.pure(op, dtype, lanes, (source,), dtype.itemsize)
    return builder.pure(op, dtype, lanes, (source,)) if lossless else None


def _number(value: Value) -> int | None:
    return value.low if value.low == value.high else None


def _narrow_comparison(args: tuple[Value, ...]) -> tuple[Value, ...] | None:
    """A widened signed integer and a small constant, in 32 bits. Mesa 22 compares the wide ones as unsigned."""
    for widened, other in (args, args[::-1]):
        number = _number(other)
        lanes = widened.lanes
        signed = widened.op == "cast" and widened.args[0].dtype.kind == "int" and widened.low < 0
        if signed and number is not None and i32.min <= number <= i32.max:
            narrow = builder.pure("cast", i32, lanes, widened.args)
            constant = builder.constant(number, i32, lanes)
            return (narrow, constant) if widened is args[0] else (constant, narrow)
    return None


def _integer(op: str, dtype: DType, lanes: int, a: Value, b: Value) -> Value | None:
    number = _number(b)
    if number is None and a.low == a.high and op in _COMMUTATIVE:
        return builder.pure(op, dtype, lanes, (b, a))
    if op in ("min", "max") and (a.high <= b.low or b.high <= a.low):
        return a if (a.high <= b.low) == (op == "min") else b
    if op in ("div", "rem") and a.low >= 0 and a.high < b.low:
        return a if op == "rem" else builder.constant(0, dtype, lanes)
    if a is b and op in ("sub", "xor", "and", "or", "min", "max"):
        return builder.constant(0, dtype, lanes) if op in ("sub", "xor") else a
    if number is not None:
        return _with_constant(op, dtype, lanes, a, number)
    if op == "add" and lanes == 1:
        # Constants move outwards, where they fold into addressing modes and unrolled accesses share the rest.
        for left, right in ((a, b), (b, a)):
            if left.op == "add" and left.args[1].op == "const":
                return (left.args[0] + right) + left.args[1]
    return None


def _with_constant(op: str, dtype: DType, lanes: int, a: Value, number: int) -> Value | None:
    if number == (1 if op in ("mul", "div") else 0) and op in ("add", "sub", "mul", "div", "or", "xor", "shl", "shr"):
        return a
    if op == "and" and number & (number + 1) == 0 and (number == -1 or 0 <= a.low <= a.high <= number):
        return a
    if op == "rem" and number > 0 and a.multiple % number == 0:
        return builder.constant(0, dtype, lanes)
    if op == "sub" and dtype.kind == "int":
        return a + builder.constant(-number, dtype)
    if op in ("div", "rem") and a.low >= 0 and number > 0 and number & (number - 1) == 0:
        return a >> (number.bit_length() - 1) if op == "div" else a & (number - 1)
    if lanes == 1 and a.op == "add" and a.args[1].op == "const":
        if op == "add":
            return a.args[0] + builder.constant(a.args[1].attr + number, dtype)
        if op == "mul":
            return a.args[0] * builder.constant(number, dtype) + builder.constant(a.args[1].attr * number, dtype)
    return None
