"""Conversions between float32 and f16 or bf16 in integer code, which no driver's rounding mode can change."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opwright.ir import arithmetic
from opwright.ir.target import Capabilities
from opwright.ir.types import DType, bf16, f32, i32, u16, u32

if TYPE_CHECKING:
    from opwright.ir.nodes import Value

_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23


def rounds_natively(dtype: DType, capabilities: Capabilities) -> bool:
    """Whether the device has an instruction that `narrow` need not stand in for."""
    return capabilities.native_bf16 if dtype is bf16 else capabilities.native_half


def widen(x: Value) -> Value:
    """The float32 that equals an f16 or bf16."""
    cast, bitcast, where = arithmetic.cast, arithmetic.bitcast, arithmetic.where
    bits = cast(bitcast(x, u16), u32)
    if x.dtype is bf16:
        return bitcast(bits << 16, f32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, 2 * _REBIAS, _REBIAS)
    subnormal = bitcast(cast(cast(magnitude, i32), f32) * 2.0**-24, u32)  # exact, and a normal float32
    return bitcast(where(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16), f32)


def narrow(x: Value, dtype: DType, toward_zero: bool = False) -> Value:
    """A float32 rounded to f16 or bf16: to nearest even, or toward zero."""
    where, minimum = arithmetic.where, arithmetic.minimum
    bits = arithmetic.bitcast(x, u32)
    magnitude = bits & 0x7FFFFFFF
    if dtype is bf16:
        result = where(magnitude > _INFINITY, (magnitude >> 16) | 0x40, _shifted(magnitude, 16, toward_zero))
    else:
        normal = minimum(_shifted(magnitude - _REBIAS, 13, toward_zero), 0x7BFF if toward_zero else 0x7C00)
        count = arithmetic.clamp(126 - arithmetic.cast(magnitude >> 23, i32), 14, 25)
        subnormal = _shifted((magnitude & 0x7FFFFF) | 0x800000, count, toward_zero)
        finite = where(magnitude < _REBIAS + (1 << 23), subnormal, normal)
        result = where(magnitude < _INFINITY, finite, where(magnitude == _INFINITY, 0x7C00, 0x7E00))
    return arithmetic.bitcast(arithmetic.cast(result | ((bits >> 16) & 0x8000), u16), dtype)


def _shifted(bits: Value, count: Value | int, toward_zero: bool) -> Value:
    if toward_zero:
        return bits >> count
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count
