"""Range and divisibility of integers. These facts fold index arithmetic and prove that divisors are not zero."""

from __future__ import annotations

from math import gcd
from typing import TYPE_CHECKING, Any

from opwright.ir.types import DType

if TYPE_CHECKING:
    from opwright.ir.nodes import Value

#: Lowest value, highest value and a common factor. Zero is a multiple of everything, so its factor is 0.
Facts = tuple[int, int, int]


def infer(op: str, dtype: DType, args: tuple[Value, ...], attr: Any) -> Facts:
    """What is certain of an integer or boolean result, overflow included."""
    facts = _unwrapped(op, args, attr) if args and not args[-1].dtype.is_float else None
    if facts is None:
        return dtype.min, dtype.max, 1
    low, high, multiple = facts
    if low < dtype.min or high > dtype.max:
        return dtype.min, dtype.max, gcd(multiple, 1 << dtype.bits)  # wrapping keeps only factors of two
    if multiple > 1:
        low, high = -(-low // multiple) * multiple, high // multiple * multiple
    return low, high, multiple


def cannot_wrap(value: Value) -> bool:
    """Whether an integer instruction provably stays in its type, so that a printer may tell its compiler so."""
    facts = _unwrapped(value.op, value.args, value.attr)
    return facts is not None and value.dtype.min <= facts[0] and facts[1] <= value.dtype.max


def _unwrapped(op: str, args: tuple[Value, ...], attr: Any) -> Facts | None:
    a = args[0]
    if op in ("splat", "lane", "cast", "shuffle_xor", "permute"):
        return a.low, a.high, a.multiple
    if op == "bitcast":
        return (a.low, a.high, a.multiple) if attr == a.dtype.itemsize else None
    if op == "ramp":
        return a.low + min(attr), a.high + max(attr), gcd(a.multiple, *attr)
    if op in ("pack", "shuffle", "select"):
        options = args[1:] if op == "select" else args
        return min(v.low for v in options), max(v.high for v in options), gcd(*(v.multiple for v in options))
    return _binary(op, a, args[1]) if len(args) == 2 else None


def _binary(op: str, a: Value, b: Value) -> Facts | None:
    common = gcd(a.multiple, b.multiple)
    match op:
        case "add":
            return a.low + b.low, a.high + b.high, common
        case "sub":
            return a.low - b.high, a.high - b.low, common
        case "mul":
            corners = (a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high)
            return min(corners), max(corners), a.multiple * b.multiple
        case "div" if b.low > 0:
            exact = b.low == b.high and a.multiple % b.low == 0
            low = a.low // b.high if a.low >= 0 else -(-a.low // b.low)
            return low, max(a.high, 0) // b.low, a.multiple // b.low if exact else 1
        case "rem" if b.low > 0:
            return max(min(a.low, 0), 1 - b.high), min(max(a.high, 0), b.high - 1), common
        case "min":
            return min(a.low, b.low), min(a.high, b.high), common
        case "max":
            return max(a.low, b.low), max(a.high, b.high), common
        case "and" if a.low >= 0 or b.low >= 0:
            return 0, min(v.high for v in (a, b) if v.low >= 0), max(a.multiple & -a.multiple, b.multiple & -b.multiple)
        case "or" | "xor" if a.low >= 0 and b.low >= 0:
            low = max(a.low, b.low) if op == "or" else 0
            return low, (1 << max(a.high, b.high).bit_length()) - 1, common & -common
        case "shl" if 0 <= b.low <= b.high < a.dtype.bits:
            corners = (a.low << b.low, a.low << b.high, a.high << b.low, a.high << b.high)
            return min(corners), max(corners), a.multiple << b.low
        case "shr" if 0 <= b.low <= b.high < a.dtype.bits:
            multiple = a.multiple >> b.high if a.multiple % (1 << b.high) == 0 else 1
            return min(a.low >> b.low, a.low >> b.high), max(a.high >> b.low, a.high >> b.high), multiple
        case "lt":
            return int(a.high < b.low), int(a.low < b.high), 1
        case "le":
            return int(a.high <= b.low), int(a.low <= b.high), 1
        case "eq" | "ne":
            never = a.high < b.low or b.high < a.low
            always = a.low == a.high == b.low == b.high
            return (int(always), int(not never), 1) if op == "eq" else (int(never), int(not always), 1)
    return None
