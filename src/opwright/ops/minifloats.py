"""Conversion to and from floats of 8, 6 and 4 bits, which are held as codes in uint8."""

from functools import cache
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value
from opwright.ops.definition import EXACT, FLOATS, Array, case, data, literal, op
from opwright.ops.helpers.rules import accept, choice, flag
from opwright.quant import minifloats
from opwright.quant.minifloats import E8M0, MINIFLOATS
from opwright.tensors.dtypes import DTypeLike, plain_dtype
from opwright.tensors.tensor import Tensor


@cache
def _values(format: str) -> Array:
    """What each code stands for, from the format's name."""
    if "e8m0" in format:
        return np.append(2.0 ** np.arange(-127, 128), np.nan)
    exponent, mantissa = int(format[8]), int(format[10])
    field, fraction = np.divmod(np.arange(2 ** (exponent + mantissa)), 2**mantissa)
    bias = 2 ** (exponent - 1) - ("uz" not in format)
    sizes = ((field > 0) + fraction / 2**mantissa) * 2.0 ** (np.maximum(field, 1) - bias)
    if format == "float8_e5m2":
        sizes[-4:] = np.inf, np.nan, np.nan, np.nan
    if format == "float8_e4m3fn":
        sizes[-1] = np.nan
    values = np.concatenate([sizes, -sizes])
    if "uz" in format:
        values[128] = np.nan
    return values


def _power_reference(size: Array, saturate: bool, rounding: str) -> Any:
    powers = 2.0 ** np.arange(-127, 129)
    thresholds = {"up": np.nextafter(powers[:-1], np.inf), "nearest": 1.5 * powers[:-1], "down": powers[1:]}[rounding]
    code = np.searchsorted(thresholds, size, "right")
    return np.where(np.isnan(size), 255, np.minimum(code, 254) if saturate else np.where(size < powers[0], 255, code))


def _encode_reference(x: Array, format: str, saturate: bool = True, rounding: str = "nearest") -> Any:
    if "e8m0" in format:
        return _power_reference(np.abs(x), saturate, rounding).astype(np.uint8)
    values = _values(format)
    sign = len(values) // 2
    finite = values[:sign][np.isfinite(values[:sign])]
    levels = finite if saturate or sign < 128 else np.append(finite, 2 * finite[-1] - finite[-2])
    below, above = (np.searchsorted((levels[1:] + levels[:-1]) / 2, np.abs(x), side) for side in ("left", "right"))
    code = np.where(below % 2, above, below)
    if "uz" in format:
        return np.where(np.isnan(x), 128, code | 128 * (np.signbit(x) & (code > 0))).astype(np.uint8)
    code = np.where(np.isnan(x), 127, code) | sign * np.signbit(x)
    return np.where(np.isnan(x) & (sign < 128), 0, code).astype(np.uint8)


def _edges(format: str) -> Any:
    """Every value and every tie of a format, the float32 numbers beside those, and what is not finite."""
    # Which of the two zeros a sort keeps depends on the processor. Adding 0 makes it the positive one.
    finite = np.unique(_values(format)[np.isfinite(_values(format))] + 0.0)
    finite = np.append(finite, 2 * finite[-1] - finite[-2])
    marks = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, [-0.0]]).astype(np.float32)
    beside = [np.nextafter(marks, np.float32(way)) for way in (-np.inf, np.inf)]
    return literal(np.concatenate([marks, *beside, [np.inf, -np.inf, np.nan]]), "float32")


def _encoded(x: Value, format: str, saturate: bool, rounding: str) -> Value:
    form = MINIFLOATS[format]
    return minifloats.encode_power(x, saturate, rounding) if form == E8M0 else minifloats.encode(x, form, saturate)


@op(
    reference=_encode_reference,
    accuracy=EXACT,
    cases=[
        case(data(3, 43), "float8_e4m3fn"),
        case(data(3, 43), "float8_e8m0fnu", rounding="up"),
        *(case(_edges(format), format, False) for format in MINIFLOATS),
    ],
    rejects=[
        case(data(2), "float8"),
        case(data(2), "float8_e5m2", rounding="up"),
        case(data(2, dtype="int32"), "float8_e5m2").raises(ArgumentTypeError),
    ],
)
def encode_float(x: Tensor, format: str, saturate: bool = True, rounding: str = "nearest") -> Tensor:
    """Round to a float of 8, 6 or 4 bits, with ties to even. The result is uint8, with a code in each element.

    `format` is float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float8_e8m0fnu, float6_e2m3fn,
    float6_e3m2fn or float4_e2m1fn. What is too large gives the largest number, or without `saturate` an infinity or
    NaN if the format has one. A format without NaN has 0 for it.

    float8_e8m0fnu takes the magnitude, which may also be too small. Its ties go up, and it may round "up" or "down".
    """
    accept("x", x, FLOATS)
    choice("format", format, tuple(MINIFLOATS))
    choice("rounding", rounding, ("nearest", "up", "down") if MINIFLOATS[format] == E8M0 else ("nearest",))
    return primitives.elementwise(_encoded, x, format, flag("saturate", saturate), rounding, dtype=ir.u8)


def _decoded(code: Value, format: str) -> Value:
    return minifloats.decode(code, MINIFLOATS[format])


@op(
    reference=lambda codes, format, dtype="float32": _values(format)[codes.astype(int) % len(_values(format))],
    accuracy=EXACT,
    dtypes=("uint8",),
    cases=[
        case(data(3, 43), "float8_e4m3fn", "float16"),
        *(case(literal(range(256)), format) for format in MINIFLOATS),
    ],
    rejects=[
        case(data(2), "float8"),
        case(data(2), "float8_e5m2", "int32").raises(ArgumentTypeError),
        case(data(2, dtype="int8"), "float8_e5m2").raises(ArgumentTypeError),
    ],
)
def decode_float(codes: Tensor, format: str, dtype: DTypeLike = "float32") -> Tensor:
    """The numbers that uint8 codes stand for. See `encode_float`."""
    accept("codes", codes, ("uint8",))
    choice("format", format, tuple(MINIFLOATS))
    if not plain_dtype(dtype).is_float:
        raise ArgumentTypeError(f"dtype is {dtype}, and must be one of {', '.join(FLOATS)}")
    return primitives.elementwise(_decoded, codes, format, dtype=dtype)
