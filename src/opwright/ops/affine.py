"""Affine quantisation: a real number is `(code - zero_point) * scale`."""

from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value
from opwright.ir.math.division import rounded_quotient
from opwright.kernels.core.formula import addressing
from opwright.kernels.core.sources import At, Source
from opwright.kernels.reduce.row import Row
from opwright.ops.creation import full, zeros
from opwright.ops.definition import EXACT, Array, case, data, literal, op, ordinary, ulps
from opwright.ops.helpers.rules import accept, axis_of, integer, real, require, tensor_of
from opwright.tensors.dtypes import DTypeLike, plain_dtype
from opwright.tensors.tensor import Tensor

_REALS = ("float32", "float16", "bfloat16")
_CODES = ("uint8", "int8", "uint16", "int16")


def spread(name: str, parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point as a tensor that broadcasts against `x`."""
    if parameter.size == 1 and (parameter.ndim <= 1 or not block_size):
        return parameter.reshape(())
    axis = axis_of(axis, x.ndim)
    if not block_size:
        wanted = (x.shape[axis],)
        require(parameter.shape == wanted, f"{name} has shape {parameter.shape}, and must be one number or {wanted}")
        return parameter.reshape(*wanted, *[1] * (x.ndim - 1 - axis))
    blocks = (*x.shape[:axis], (x.shape[axis] + block_size - 1) // block_size, *x.shape[axis + 1 :])
    require(parameter.shape == blocks, f"{name} has shape {parameter.shape}, and blocks of {block_size} need {blocks}")
    return primitives.indexed(_of_block, x.shape, parameter, (axis, block_size), dtype=parameter.dtype)


@addressing
def _of_block(at: At, parameter: Source, fixed: tuple[int, int]) -> Value:
    axis, block_size = fixed
    return parameter[(*at[:axis], at[axis] // block_size, *at[axis + 1 :])]


def _parameters(
    x: Tensor, scale: Tensor | float, zero_point: Tensor | int | None, codes: DType, axis: int, block_size: int
) -> tuple[Tensor, Any]:
    require(integer("block_size", block_size) >= 0, f"block_size is {block_size}, and must not be negative")
    if not isinstance(scale, Tensor):
        scale = full((), real("scale", scale), dtype=ir.f32, device=x.device)
    tensor_of("scale", scale, _REALS)
    scale = spread("scale", scale, x, axis, int(block_size))
    if not isinstance(zero_point, Tensor):
        return scale, primitives.number(0 if zero_point is None else integer("zero_point", zero_point), codes)
    tensor_of("zero_point", zero_point, (codes.name,))
    return scale, spread("zero_point", zero_point, x, axis, int(block_size))


def _spread_reference(parameter: Any, x: Array, axis: int, block_size: int) -> Any:
    parameter = np.asarray(0 if parameter is None else parameter, np.float64)
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return np.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
    return np.moveaxis(parameter.reshape(-1, *[1] * (x.ndim - 1)), 0, axis)


def _quantize_reference(
    x: Array, scale: Any, zero_point: Any = None, axis: int = 1, block_size: int = 0, dtype: Any = None
) -> Any:
    limits = np.iinfo(dtype or getattr(zero_point, "dtype", "uint8"))
    scale, zero = (_spread_reference(each, x, axis, block_size) for each in (scale, zero_point))
    steps = np.rint(np.asarray(x, np.float32) / scale.astype(np.float32)).astype(np.float64)
    return np.clip(np.where(np.isnan(steps), 0, steps) + zero, limits.min, limits.max).astype(limits.dtype)


def _code(x: Value, scale: Value | None, zero: Value, dtype: DType) -> Value:
    steps = ir.rint(ir.cast(x, ir.f32) if scale is None else rounded_quotient(x, scale))
    code = ir.where(steps == steps, steps, 0.0) + ir.cast(zero, ir.f32)
    return ir.cast(ir.clamp(code, float(dtype.min), float(dtype.max)), ir.i32)


def _scales(*shape: int, dtype: str | None = None) -> Any:
    return data(*shape, dtype=dtype, within=(0.005, 0.05))


#: Numbers whose quotients by 0.1 are ties, or the floats next to those.
_NEAR_TIES = np.float32(0.1) * (np.arange(-128, 128, dtype=np.float32) + 0.5)


@op(
    reference=_quantize_reference,
    accuracy=EXACT,
    dtypes=_REALS,
    cases=[
        case(data(3, 43), 0.02, 100),
        case(data(2, 5, 19), _scales(5), data(5, dtype="int8")),
        case(data(3, 40), _scales(3, 3), data(3, 3, dtype="uint16"), -1, 16).only("float32"),
        case(data(40, within=(-300, 300)), 1.0, 7).only("float32"),
        case(literal(_NEAR_TIES, "float32"), 0.1, dtype="int8"),
    ],
    rejects=[
        case(data(2, 3), _scales(2)),
        case(data(2, 8), _scales(2, 3), block_size=4),
        case(data(2), 0.1, 256),
        case(data(2), 0.1, dtype="float32").raises(ArgumentTypeError),
        case(data(2), 0.1, data(dtype="int8"), dtype="uint8").raises(ArgumentTypeError),
    ],
)
def quantize_linear(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None = None,
    axis: int = 1,
    block_size: int = 0,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """`round(x / scale) + zero_point`, saturated to an integer of 8 or 16 bits. NaN gives the zero point.

    The quotient is a float32, and ties go to even. The dtype is the zero point's by default, or else uint8.
    `scale` and `zero_point` are each one number, or a vector along `axis`. With `block_size` they have the shape of
    `x`, but for one element to each block along `axis`.
    """
    accept("x", x, _REALS)
    codes = plain_dtype(dtype or (zero_point.dtype if isinstance(zero_point, Tensor) else ir.u8))
    if codes.name not in _CODES:
        raise ArgumentTypeError(f"the result would be {codes}, and must be one of {', '.join(_CODES)}")
    divisor, zero = _parameters(x, scale, zero_point, codes, axis, block_size)
    is_one = type(scale) is float and scale == 1  # as after an integer product, where a division would cost much
    return primitives.elementwise(_code, x, None if is_one else divisor, zero, codes, dtype=codes)


def _dequantize_reference(
    q: Array, scale: Any, zero_point: Any = None, axis: int = 1, block_size: int = 0, dtype: Any = None
) -> Any:
    scale = np.float32(scale) if isinstance(scale, float) else scale
    scale, zero = (_spread_reference(each, q, axis, block_size) for each in (scale, zero_point))
    return (q - zero) * scale


def _real(code: Value, scale: Value, zero: Value) -> Value:
    return ir.cast(code - zero, ir.f32) * scale


@op(
    reference=_dequantize_reference,
    accuracy=ulps(1.5),
    dtypes=_CODES,
    cases=[
        case(data(3, 43), 0.02, 100),
        case(data(2, 5, 19), _scales(5, dtype="float16"), data(5)).only("int8"),
        case(data(40, 3), _scales(3, 3, dtype="float32"), data(3, 3), 0, 16, "bfloat16").only("uint8"),
        case(data(21, dtype="int32"), _scales(21, dtype="float32"), axis=0),
    ],
    rejects=[
        case(data(2, 3), _scales(2, dtype="float32")),
        case(data(2, dtype="float32"), 0.1).raises(ArgumentTypeError),
        case(data(2), 0.1, dtype="int32").raises(ArgumentTypeError),
    ],
)
def dequantize_linear(
    q: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None = None,
    axis: int = 1,
    block_size: int = 0,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """`(q - zero_point) * scale`, in the scale's dtype by default. See `quantize_linear`; `q` may also be int32."""
    scale, zero = _parameters(q, scale, zero_point, accept("q", q, (*_CODES, "int32")), axis, block_size)
    reals = plain_dtype(dtype or scale.dtype)
    if reals.name not in _REALS:
        raise ArgumentTypeError(f"dtype is {reals}, and must be one of {', '.join(_REALS)}")
    return primitives.elementwise(_real, q, scale, zero, dtype=reals)


def _dynamic_reference(x: Array) -> Any:
    low, high = np.float32(np.min(x, initial=0)), np.float32(np.max(x, initial=0))
    scale = (high - low) / np.float32(255) if high > low else np.float32(1)
    zero = np.rint(np.clip(-low / scale, 0, 255)).astype(np.uint8)
    return _quantize_reference(x, scale, zero), np.float64(scale), zero


def _range(row: Row, x: Source) -> Value:
    """The least and the greatest of 0 and the row, as the halves of one word, so that one pass finds both."""

    def widened(a: Any, b: Any) -> tuple[Value, Value]:
        return ir.minimum(a[0], b[0]), ir.maximum(a[1], b[1])

    low, high = row.reduce(lambda at: widened((x[at], x[at]), (0.0, 0.0)), widened, (0.0, 0.0))
    return ir.cast(ir.bits_of(low), ir.u64) | ir.cast(ir.bits_of(high), ir.u64) << 32


def _ends(packed: Value) -> tuple[Value, Value]:
    return ir.bitcast(ir.cast(packed, ir.u32), ir.f32), ir.bitcast(ir.cast(packed >> 32, ir.u32), ir.f32)


def _dynamic_scale(packed: Value) -> Value:
    low, high = _ends(packed)
    return ir.where(high > low, rounded_quotient(high - low, ir.value_of(255.0)), 1.0)


def _dynamic_zero(packed: Value) -> Value:
    return _code(-_ends(packed)[0], _dynamic_scale(packed), ir.value_of(0), ir.u8)


@op(
    reference=_dynamic_reference,
    accuracy=EXACT,
    dtypes=_REALS,
    cases=[
        case(ordinary(3, 43)),
        case(data(21, within=(2, 5))).only("float32"),
        case(literal([0.0, -0.0])).only("float32"),
    ],
    rejects=[case(data(2, dtype="int32")).raises(ArgumentTypeError)],
)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8, with the float32 scale and the zero point that spread its range, and 0, over all 256 codes.

    The range leaves out NaN. If it is empty the scale is 1.
    """
    accept("x", x, _REALS)
    if x.size:
        packed = primitives.rows(_range, x.reshape(-1), dtype=ir.u64, reductions=1, keep=False)
    else:
        packed = zeros((), dtype=ir.u64, device=x.device)
    scale = primitives.elementwise(_dynamic_scale, packed, dtype=ir.f32)
    zero = primitives.elementwise(_dynamic_zero, packed, dtype=ir.u8)
    return quantize_linear(x, scale, zero), scale, zero
