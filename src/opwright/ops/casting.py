"""Copies, and conversions between dtypes."""

from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value, half
from opwright.ir.math.operands import real
from opwright.ir.types import UNSIGNED, arithmetic_type
from opwright.ops.definition import COPY, EXACT, FLOATS, PLAIN, Array, case, data, literal, op
from opwright.ops.helpers.rules import accept, choice
from opwright.quant.formats import FORMATS
from opwright.quant.samples import COMMON, IMPORTED_KINDS
from opwright.tensors.dtypes import DTypeLike, plain_dtype
from opwright.tensors.tensor import Tensor

#: Significant bits, and the largest exponent.
_PRECISION = {"float16": (11, 15), "bfloat16": (8, 127), "float32": (24, 127), "float64": (53, 1023)}


def _saturated(x: Value, dtype: DType) -> Value:
    x = real(x)
    wide = arithmetic_type(dtype)
    above = x >= float(dtype.max + 1)
    below = x < float(dtype.min)
    inside = ir.cast(ir.where((x >= float(dtype.min)) & ~above, x, 0.0), wide)
    return ir.where(above, ir.cast(dtype.max, wide), ir.where(below, ir.cast(dtype.min, wide), inside))


def _truncated(x: Value, dtype: DType) -> tuple[Value, Value]:
    """An integer or a float64 rounded toward zero to float32 or float64, and whether that changed it."""
    if x.dtype.is_float:
        nearest = ir.cast(x, dtype)
        back = ir.cast(nearest, x.dtype)
        return ir.bitcast(ir.bits_of(nearest) - ir.cast(abs(back) > abs(x), ir.u32), dtype), abs(back - x) > 0.0
    bits = ir.cast(x, UNSIGNED[x.dtype.itemsize])
    magnitude = smeared = ir.where(x < 0, 0 - bits, bits)
    for step in range(x.dtype.bits.bit_length() - 1):
        smeared = smeared | (smeared >> (1 << step))
    lost = magnitude & (smeared >> _PRECISION[dtype.name][0])
    kept = ir.cast(magnitude - lost, dtype)
    return ir.where(x < 0, -kept, kept), lost != 0


def _exceeds(source: DType, dtype: DType) -> bool:
    """Whether float32 or float64 cannot hold every value of the source."""
    return source.bits > dtype.bits if source.is_float else source.bits > _PRECISION[dtype.name][0]


def _is_plain(source: DType, dtype: DType, toward_zero: bool) -> bool:
    """Whether the kernel language's own cast does the job."""
    if source is dtype or not dtype.is_float:
        return not (source.is_float and dtype.is_integer)
    exceeds = _exceeds(source, arithmetic_type(dtype))
    return not (toward_zero or exceeds) if dtype.is_half else not (toward_zero and exceeds)


def _converted(x: Value, dtype: DType, toward_zero: bool) -> Value:
    if dtype.is_integer:
        return _saturated(x, dtype)
    if not dtype.is_half:
        return _truncated(x, dtype)[0]
    if _exceeds(x.dtype, ir.f32):
        # Round to odd: the last bit is sticky, so that rounding again, to 16 bits, has no double-rounding error.
        kept, inexact = _truncated(x, ir.f32)
        x = ir.bitcast(ir.bits_of(kept) | ir.cast(inexact, ir.u32), ir.f32)
    return half.narrow(ir.cast(x, ir.f32), dtype, True) if toward_zero else x


def _rounded_integer(number: int, bits: int, toward_zero: bool) -> float:
    unit = 1 << max(0, abs(number).bit_length() - bits)
    count, rest = divmod(abs(number), unit)
    count += not toward_zero and (2 * rest, count % 2) > (unit, 0)
    return float(count * unit if number >= 0 else -count * unit)


def cast_reference(x: Array, dtype: Any, rounding: str = "nearest") -> Any:
    x = np.asarray(x)
    name = str(dtype)
    toward_zero = rounding == "zero"
    if name not in FLOATS:
        if name == "bool" or x.dtype.kind != "f":
            return x.astype(name)
        limits = np.iinfo(name)
        whole = [int(min(max(number, limits.min), limits.max)) for number in np.nan_to_num(x).ravel().tolist()]
        return np.array(whole, name).reshape(x.shape)
    bits, top = _PRECISION[name]
    if x.dtype.kind != "f":
        x = np.reshape([_rounded_integer(int(number), bits, toward_zero) for number in x.ravel()], x.shape)
    place = np.maximum(np.frexp(x)[1], 2 - top) - bits
    rounded = np.ldexp((np.trunc if toward_zero else np.rint)(np.ldexp(x, -place)), place)
    largest = (2 - 2.0 ** (1 - bits)) * 2.0**top
    beyond = np.copysign(largest if toward_zero else np.inf, x)
    return np.where(np.isfinite(x) & (np.abs(rounded) > largest), beyond, rounded)


def _near_ties(bits: int) -> list[int]:
    """Integers at and around the ties of every float type."""
    ties = [(1 << (bits - 2)) + (odd << (bits - 2 - kept)) for kept in (8, 11, 24, 53) if kept < bits for odd in (1, 3)]
    return [sign * (tie + nudge) for tie in ties for nudge in (-1, 0, 1) for sign in (1, -1)]


_EDGES = [
    -1e30,
    -(2.0**63),
    -(2.0**31),
    -129.5,
    -128.9,
    -0.9,
    0.9,
    127.9,
    255.9,
    256,
    2.0**31,
    2.0**32,
    2.0**63,
    2.0**64,
]
_TIES = [
    literal(_near_ties(32), "int32"),
    literal(_near_ties(64), "int64"),
    literal([tie * 2.0**-46 for tie in _near_ties(48)] + [2.0**-25 + 2.0**-70, 65519.999999, 1e300], "float64"),
]


@op(
    reference=cast_reference,
    accuracy=EXACT,
    dtypes=PLAIN,
    ggml=("CPY",),
    cases=[
        *(case(data(3, 43), dtype) for dtype in PLAIN),
        *(case(data(3, 43), dtype, rounding="zero") for dtype in FLOATS),
        *(case(literal(_EDGES), dtype).only("float32", "float64") for dtype in PLAIN if "int" in dtype),
        *(case(x, dtype, way).only("float32") for x in _TIES for dtype in FLOATS[:3] for way in ("nearest", "zero")),
        case(data(), "float16"),
        case(data(0, 2), "int8"),
        case(data(2, 64, dtype="q8_0"), "float16").only("float32"),
    ],
    rejects=[
        case(data(2), "float16", rounding="up"),
        case(data(32), "q8_0").raises(ArgumentTypeError),
        case(data(2), "complex64").raises(ArgumentTypeError),
    ],
)
def cast(x: Tensor, dtype: DTypeLike, rounding: str = "nearest") -> Tensor:
    """Convert to another dtype. A float result is rounded once: to nearest even, or toward "zero".

    A float becomes an integer by truncation. It saturates, and NaN gives 0. Between integers, the low bits are kept.
    """
    source = accept("x", x, (*PLAIN, *FORMATS))
    dtype = plain_dtype(dtype)
    choice("rounding", rounding, ("nearest", "zero"))
    if _is_plain(source, dtype, rounding == "zero"):
        return primitives.convert(x, dtype)
    return primitives.elementwise(_converted, x, dtype, rounding == "zero", dtype=dtype)


@op(
    reference=np.asarray,
    accuracy=EXACT,
    dtypes=("float32",),
    cases=[
        *(case(data(2, 9, 3 * form.block, dtype=name)) for name, form in FORMATS.items()),
        *(case(data(*rows, 3 * FORMATS[name].block, dtype=name)) for name in COMMON for rows in ((), (0,))),
        case(data(17, 4096, dtype="q4_k")),
        *(case(data(9, 384, dtype=name)) for name in IMPORTED_KINDS),
    ],
    rejects=[case(data(32)).raises(ArgumentTypeError)],
)
def dequantize(q: Tensor) -> Tensor:
    """The values of a quantised tensor, as float32."""
    return primitives.convert(q, accept("q", q, tuple(FORMATS)))


@op(
    reference=np.copy,
    accuracy=COPY,
    dtypes=PLAIN,
    ggml=("CONT", "DUP"),
    cases=[
        case(data()),
        case(data(2, 3, 37)),
        case(data(3, 0)),
        case(data(100_003)).only("float16"),
        *(case(data(*shape)).only("float32", "int8") for shape in ((516, 520), (37, 3, 2371))),
    ],
    rejects=[case(1.0).raises(ArgumentTypeError)],
)
def copy(x: Tensor) -> Tensor:
    """A row-major copy. A quantised tensor has no views, so unless it is a state's value it is its own copy."""
    dtype = accept("x", x, (*PLAIN, *FORMATS))
    return primitives.convert(x, dtype) if x.dtype is dtype else primitives.copy(x)
