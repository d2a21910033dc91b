"""Comparison, selection and bitwise logic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value, math
from opwright.ir.types import arithmetic_type
from opwright.ops.casting import cast
from opwright.ops.creation import filler
from opwright.ops.definition import COPY, EXACT, FLOATS, INTEGERS, NUMBERS, PLAIN, case, data, literal, op
from opwright.ops.helpers.pointwise import Definer, Formula, apply, binary, promoted, unary
from opwright.ops.helpers.rules import accept, result_type
from opwright.runtime.compiled import Eager
from opwright.tensors.dtypes import promote
from opwright.tensors.tensor import Tensor, TensorLike

_BITS = (*INTEGERS, "bool")


def _compare(formula: Formula, a: TensorLike, b: TensorLike) -> Tensor:
    """Floats are rounded to the promoted dtype first. Integers are widened, so that they never wrap."""
    dtype = result_type(PLAIN, a=a, b=b)
    if dtype.is_float:
        return apply(lambda a, b: formula(ir.cast(a, dtype), ir.cast(b, dtype)), dtype, a, b, result=ir.boolean)
    wide = arithmetic_type(promote([ir.boolean, *(accept("", x) for x in (a, b) if isinstance(x, Tensor))]))
    fits = all(wide.min <= x <= wide.max for x in (a, b) if isinstance(x, int))
    return apply(formula, wide if fits or wide is ir.u64 else ir.i64, a, b, result=ir.boolean)


def _comparison(reference: Callable[..., Any]) -> Definer:
    cases = [
        case(literal([[0], [1], [2]]), literal([0, 1, 2, 1, 0])),
        case(data(21, dtype="int32"), data(21, dtype="uint32")).only("int32"),
        case(data(9), 300).only("uint8"),
        case(data(9), -1).only("uint32"),
        case(literal([0, 1]), literal(2**32, "int64")).only("int32"),
    ]
    return binary(reference, EXACT, dtypes=PLAIN, cases=cases)


@_comparison(np.equal)
def equal(a: TensorLike, b: TensorLike) -> Tensor:
    """`a == b`."""
    return _compare(lambda a, b: a == b, a, b)


@_comparison(np.not_equal)
def not_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """`a != b`, the one comparison that a NaN passes."""
    return _compare(lambda a, b: a != b, a, b)


@_comparison(np.less)
def less(a: TensorLike, b: TensorLike) -> Tensor:
    """`a < b`."""
    return _compare(lambda a, b: a < b, a, b)


@_comparison(np.less_equal)
def less_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """`a <= b`."""
    return _compare(lambda a, b: a <= b, a, b)


@_comparison(np.greater)
def greater(a: TensorLike, b: TensorLike) -> Tensor:
    """`a > b`."""
    return _compare(lambda a, b: a > b, a, b)


@_comparison(np.greater_equal)
def greater_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """`a >= b`."""
    return _compare(lambda a, b: a >= b, a, b)


def _classify(formula: Formula, x: Tensor) -> Tensor:
    return apply(formula, accept("x", x), x, result=ir.boolean)


_CLASSES = [case(literal([0.0, -1.0, 65504, -np.inf, np.inf, np.nan])).only(*FLOATS)]


@unary(np.isnan, EXACT, dtypes=PLAIN, cases=_CLASSES)
def isnan(x: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return _classify(math.isnan, x)


@unary(np.isinf, EXACT, dtypes=PLAIN, cases=_CLASSES)
def isinf(x: Tensor) -> Tensor:
    """Whether each element is an infinity."""
    return _classify(math.isinf, x)


@unary(np.isfinite, EXACT, dtypes=PLAIN, cases=_CLASSES)
def isfinite(x: Tensor) -> Tensor:
    """Whether each element is neither NaN nor an infinity."""
    return _classify(math.isfinite, x)


def _bitwise(formula: Formula, **operands: TensorLike) -> Tensor:
    dtype = result_type(_BITS, **operands)
    if dtype.is_float:
        raise ArgumentTypeError(f"{' and '.join(operands)} must be of {', '.join(_BITS)}, and one is a float")
    return apply(formula, dtype, *operands.values())


_FLOAT_BITS = [
    case(data(2, dtype="float32"), 1).raises(ArgumentTypeError),
    case(data(2), 1.0).raises(ArgumentTypeError),
]


@binary(np.bitwise_and, EXACT, dtypes=_BITS, rejects=_FLOAT_BITS)
def bitwise_and(a: TensorLike, b: TensorLike) -> Tensor:
    """`a & b`, of integers or bools."""
    return _bitwise(lambda a, b: a & b, a=a, b=b)


@binary(np.bitwise_or, EXACT, dtypes=_BITS, rejects=_FLOAT_BITS)
def bitwise_or(a: TensorLike, b: TensorLike) -> Tensor:
    """`a | b`, of integers or bools."""
    return _bitwise(lambda a, b: a | b, a=a, b=b)


@binary(np.bitwise_xor, EXACT, dtypes=_BITS, rejects=_FLOAT_BITS)
def bitwise_xor(a: TensorLike, b: TensorLike) -> Tensor:
    """`a ^ b`, of integers or bools."""
    return _bitwise(lambda a, b: a ^ b, a=a, b=b)


def _shift(formula: Formula, a: TensorLike, b: TensorLike) -> Tensor:
    """`formula(a, count, too_far)`. The count is clamped, since a device may do anything with one that is too far."""
    dtype = result_type(_BITS, a=a, b=b)
    if not dtype.is_integer:
        raise ArgumentTypeError(f"a and b must be integers, and together they are {dtype}")

    def shifted(a: Value, b: Value) -> Value:
        too_far = ir.bits_of(b) >= a.dtype.bits
        return formula(a, ir.where(too_far, a.dtype.bits - 1, b), too_far)

    return apply(shifted, dtype, a, b)


_COUNTS = [case(data(3, 67), data(67, within=(0, 66)))]


@binary(np.left_shift, EXACT, dtypes=INTEGERS, cases=_COUNTS, rejects=_FLOAT_BITS)
def left_shift(a: TensorLike, b: TensorLike) -> Tensor:
    """`a << b`, of integers. A count that is negative, or not below the dtype's width, shifts every bit out."""
    return _shift(lambda a, count, too_far: ir.where(too_far, 0, a << count), a, b)


@binary(np.right_shift, EXACT, dtypes=INTEGERS, cases=_COUNTS, rejects=_FLOAT_BITS)
def right_shift(a: TensorLike, b: TensorLike) -> Tensor:
    """`a >> b`, which keeps the sign. Counts are as in `left_shift`."""
    return _shift(lambda a, count, too_far: ir.where(too_far & (a >= 0), 0, a >> count), a, b)


@unary(np.invert, EXACT, dtypes=_BITS, rejects=[case(data(2, dtype="float32")).raises(ArgumentTypeError)])
def invert(x: Tensor) -> Tensor:
    """`~x`: every bit of an integer flipped, or the opposite of a bool."""
    return primitives.elementwise(lambda x: ~x, x, dtype=accept("x", x, _BITS))


def _truth(name: str, x: TensorLike) -> Any:
    result_type(PLAIN, **{name: x})
    return cast(x, ir.boolean) if isinstance(x, Tensor) else bool(x)


@Eager
def logical_and(a: TensorLike, b: TensorLike) -> Tensor:
    """Whether neither is zero."""
    return bitwise_and(_truth("a", a), _truth("b", b))


@Eager
def logical_or(a: TensorLike, b: TensorLike) -> Tensor:
    """Whether either is not zero."""
    return bitwise_or(_truth("a", a), _truth("b", b))


@Eager
def logical_xor(a: TensorLike, b: TensorLike) -> Tensor:
    """Whether just one is zero."""
    return bitwise_xor(_truth("a", a), _truth("b", b))


@Eager
def logical_not(x: Tensor) -> Tensor:
    """Whether each element is zero."""
    return invert(cast(x, ir.boolean))


@op(
    reference=np.where,
    accuracy=COPY,
    dtypes=PLAIN,
    cases=[
        case(data(3, 67, dtype="bool"), data(3, 67), data(3, 67)),
        case(data(2, 1, dtype="bool"), data(9), data()),
        case(data(0, dtype="bool"), data(1), data(0)),
        case(data(21, dtype="bool"), data(21), 3).judged(EXACT),
        case(data(21, dtype="bool"), -np.inf, 0).judged(EXACT).only("float32"),
        case(data(21, dtype="bool"), data(21, dtype="int8"), data(21)).judged(EXACT).only("float16", "int32"),
    ],
    rejects=[case(data(2, dtype="bool"), data(3), 0), case(data(2, dtype="int32"), 1, 0).raises(ArgumentTypeError)],
)
def where(condition: Tensor, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where the bool `condition` holds, else `b`."""
    accept("condition", condition, ("bool",))
    dtype = result_type(PLAIN, a=a, b=b)
    sides = (cast(x, dtype) if isinstance(x, Tensor) and x.dtype is not dtype else x for x in (a, b))
    branches = (x if isinstance(x, Tensor) else filler("", x, dtype) for x in sides)
    return primitives.elementwise(lambda c, a, b: ir.where(c, a, b), condition, *branches, dtype=dtype)


def larger(a: Value, b: Value) -> Value:
    """IEEE's maximum: NaN if either is, and +0 above -0."""
    if not a.dtype.is_float:
        return ir.maximum(a, b)
    return ir.where(math.isnan(a) | (a > b) | ((a == b) & math.signbit(b)), a, b)


def smaller(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return ir.minimum(a, b)
    return ir.where(math.isnan(a) | (a < b) | ((a == b) & math.signbit(a)), a, b)


def signed_extreme(result: Any, has_zero: Any, sign: float) -> Any:
    """For references: NumPy returns either of two zeros. `has_zero` says where an operand was a zero of this `sign`."""
    if result.dtype.kind != "f":
        return result
    return np.where(result == 0, np.copysign(0.0, np.where(has_zero, sign, -sign)), result)


def _extreme(function: Any, sign: float, a: Any, b: Any) -> Any:
    first, second = ((x == 0) & (np.signbit(x) == (sign < 0)) for x in (a, b))
    return signed_extreme(function(a, b), first | second, sign)


_maximum = partial(_extreme, np.maximum, 1.0)
_minimum = partial(_extreme, np.minimum, -1.0)
_ZEROS = [case(literal([[0.0], [-0.0], [np.nan]]), literal([0.0, -0.0, np.nan, 1, -1])).only(*FLOATS)]


@binary(_maximum, EXACT, dtypes=PLAIN, cases=_ZEROS)
def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The larger operand. It is NaN if either is, and +0 counts as above -0."""
    return promoted(larger, a=a, b=b)


@binary(_minimum, EXACT, dtypes=PLAIN, cases=_ZEROS)
def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """As `maximum`, for the smaller operand."""
    return promoted(smaller, a=a, b=b)


def _clip_reference(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


@op(
    reference=_clip_reference,
    accuracy=EXACT,
    dtypes=NUMBERS,
    ggml=("CLAMP",),
    cases=[
        case(data(3, 67), 0, 2),
        case(data(2, 9), data(9), data(2, 1)),
        case(data(19), max=1),
        case(data(19), 1),
        case(data(19), 3, 1),
        case(data(19, dtype="int16"), -0.5, 40).only("float32"),
        case(data()),
        case(data(0), 0, 1),
    ],
    rejects=[case(data(2), data(3)), case(data(2), "low").raises(ArgumentTypeError)],
)
def clip(x: Tensor, min: "TensorLike | None" = None, max: "TensorLike | None" = None) -> Tensor:
    """`minimum(maximum(x, min), max)`, where either limit may be absent."""
    if min is None:
        return promoted(lambda x: x, x=x) if max is None else promoted(smaller, x=x, max=max)
    if max is None:
        return promoted(larger, x=x, min=min)
    return promoted(lambda x, low, high: smaller(larger(x, low), high), x=x, min=min, max=max)
