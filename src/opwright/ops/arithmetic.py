"""Arithmetic. Operands broadcast, and may be Python numbers. Integers wrap."""

from fractions import Fraction
from math import nan
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value, math
from opwright.ir.arithmetic import absolute
from opwright.ir.types import UNSIGNED, arithmetic_type
from opwright.ops.definition import EXACT, FLOATS, NUMBERS, PLAIN, Accuracy, Array, case, data, literal, op, ulps
from opwright.ops.helpers.pointwise import apply, binary, floating, numeric, promoted, unary
from opwright.ops.helpers.rules import result_type
from opwright.tensors.tensor import Tensor, TensorLike

_MIXED = [
    case(data(3, 21, dtype="float16"), data(21, dtype="float32")).only("float32"),
    case(data(21, dtype="int8"), data(21, dtype="uint8")).only("float32"),
    case(data(21, dtype="int16"), 0.5).only("float32"),
    case(data(2, 50_003), data(50_003)).only("float32"),
]
_BOOLS = case(data(2, dtype="bool"), data(2, dtype="bool")).raises(ArgumentTypeError)


@binary(np.add, EXACT, "ADD", "ADD1", dtypes=PLAIN, cases=_MIXED, rejects=[case(data(2, dtype="uint8"), 256)])
def add(a: TensorLike, b: TensorLike) -> Tensor:
    """`a + b`."""
    return promoted(lambda a, b: a + b, a=a, b=b)


@binary(np.subtract, EXACT, "SUB", dtypes=NUMBERS, cases=_MIXED, rejects=[_BOOLS])
def subtract(a: TensorLike, b: TensorLike) -> Tensor:
    """`a - b`."""
    return numeric(lambda a, b: a - b, a=a, b=b)


@binary(np.multiply, EXACT, "MUL", "SCALE", dtypes=PLAIN, cases=_MIXED)
def multiply(a: TensorLike, b: TensorLike) -> Tensor:
    """`a * b`."""
    return promoted(lambda a, b: a * b, a=a, b=b)


@binary(np.divide, ulps(2.5), "DIV", cases=_MIXED)
def divide(a: TensorLike, b: TensorLike) -> Tensor:
    """`a / b`, by IEEE's rules. Integers give float32."""
    return floating(math.divide, a=a, b=b)


def _integer_divmod(a: Value, b: Value, truncates: bool = False) -> tuple[Value, Value]:
    """A quotient and its remainder. It divides magnitudes, so that neither x / 0 nor INT_MIN / -1 can trap."""
    dividend, divisor = (ir.cast(ir.where(x < 0, -x, x), UNSIGNED[x.dtype.itemsize]) for x in (a, b))
    whole = dividend // ir.maximum(divisor, 1)
    negated = -whole if truncates else ir.where(whole * divisor == dividend, -whole, ~whole)
    quotient = ir.cast(ir.where((a < 0) ^ (b < 0), negated, whole), a.dtype)
    return ir.where(b == 0, 0, quotient), ir.where(b == 0, 0, a - quotient * b)


def _signs_differ(rest: Value, b: Value) -> Value:
    return (rest != 0.0) & (math.signbit(rest) ^ math.signbit(b))


def _floor_quotient(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return _integer_divmod(a, b)[0]
    a, b = (ir.cast(x, arithmetic_type(a.dtype)) for x in (a, b))
    ratio = math.divide(a, b)
    # The nearest integer is the floor or one above it. It is above if the remainder's sign differs from that of b.
    near = ir.rint(ratio)
    rest = ir.where(near == 0.0, a, math.fma(-near, b, a))
    quotient = math.copysign(near - ir.cast(_signs_differ(rest, b), a.dtype), ratio)
    return ir.where(b == 0.0, ratio, ir.where(math.isinf(a), nan, quotient))


def _remainder(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return _integer_divmod(a, b)[1]
    rest = math.fmod(a, b)
    return math.copysign(ir.where(_signs_differ(rest, b), rest + b, rest), b)


_DIVISIONS = [
    case(literal([[7], [0], [1], [6]]), literal([0, 1, 2, 3, 7])),
    case(literal([[7], [-7], [-128], [-6]]), literal([0, -1, 2, -3, -7])).only(*FLOATS, "int8", "int32", "int64"),
    case(literal([-(2**31), 2**31 - 1]), -1).only("int32"),
    case(literal([-(2**63), 2**63 - 1]), -1).only("int64"),
]
_QUOTIENT = Accuracy("exact below 2^20, else 4 ULP", 4)


@binary(np.floor_divide, _QUOTIENT, dtypes=NUMBERS, cases=_DIVISIONS, rejects=[_BOOLS])
def floor_divide(a: TensorLike, b: TensorLike) -> Tensor:
    """`a // b`, which rounds down. An integer divided by zero gives 0."""
    return numeric(_floor_quotient, a=a, b=b)


@binary(np.remainder, EXACT, dtypes=NUMBERS, cases=_DIVISIONS, rejects=[_BOOLS])
def remainder(a: TensorLike, b: TensorLike) -> Tensor:
    """`a % b`, which has the sign of `b`. An integer divided by zero gives 0."""
    return numeric(_remainder, a=a, b=b)


def _truncated_quotient(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return _integer_divmod(a, b, truncates=True)[0]
    ratio = math.divide(a, b)
    return math.copysign(ir.where(math.isfinite(ratio), _floor_quotient(absolute(a), absolute(b)), ratio), ratio)


def _truncated_reference(a: Any, b: Any) -> Any:
    if np.result_type(a, b).kind != "f":
        return np.floor_divide(a - np.fmod(a, b), b)
    ratio = np.divide(a, b)
    return np.where(np.isfinite(ratio), np.copysign(np.floor_divide(np.abs(a), np.abs(b)), ratio), ratio)


@binary(_truncated_reference, _QUOTIENT, dtypes=NUMBERS, cases=_DIVISIONS, rejects=[_BOOLS])
def trunc_divide(a: TensorLike, b: TensorLike) -> Tensor:
    """The quotient rounded toward zero, as C divides integers. An integer divided by zero gives 0."""
    return numeric(_truncated_quotient, a=a, b=b)


def _truncated_remainder(a: Value, b: Value) -> Value:
    return math.fmod(a, b) if a.dtype.is_float else _integer_divmod(a, b, truncates=True)[1]


@binary(np.fmod, EXACT, dtypes=NUMBERS, cases=_DIVISIONS, rejects=[_BOOLS])
def fmod(a: TensorLike, b: TensorLike) -> Tensor:
    """The remainder of `trunc_divide`, which has the sign of `a`. An integer divided by zero gives 0."""
    return numeric(_truncated_remainder, a=a, b=b)


def _power_reference(a: Any, b: Any) -> Any:
    dtype = np.result_type(a, b)
    if dtype.kind == "f":
        return np.power(a, b)
    a, b = np.asarray(a, dtype), np.asarray(b, dtype)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b % 2, b)))


def _power(a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        return math.pow(a, b)
    lanes = max(a.lanes, b.lanes)
    result = ir.Variable(ir.cast(1, a.dtype), lanes)
    square = ir.Variable(a, lanes)
    for bit in ir.loop(a.dtype.bits):
        factor = square.value
        result.value = result.value * ir.where(((b >> bit) & 1) == 1, factor, 1)
        square.value = factor * factor
    return ir.where((b < 0) & (absolute(a) != 1), 0, result.value)


@binary(
    _power_reference,
    ulps(16),
    dtypes=NUMBERS,
    cases=[
        case(data(21), 2),
        case(data(3, 50, within=(0, 20)), data(50, within=(0, 8))),
        case(literal([[-2], [-1], [0], [1], [3]]), literal([-3, -2, 0, 1, 5])).only(*FLOATS, "int8", "int64"),
    ],
    rejects=[_BOOLS],
)
def pow(a: TensorLike, b: TensorLike) -> Tensor:
    """`a ** b`. An integer other than 1 and -1 to a negative integer power gives 0."""
    if type(b) in (int, float) and b == 2:
        return numeric(lambda a, b: a * a, a=a, b=b)
    return numeric(_power, a=a, b=b)


@unary(np.negative, EXACT, "NEG", dtypes=NUMBERS, rejects=[case(data(2, dtype="bool")).raises(ArgumentTypeError)])
def negative(x: Tensor) -> Tensor:
    """`-x`."""
    return numeric(lambda x: -x, x=x)


@unary(np.abs, EXACT, "ABS", dtypes=PLAIN)
def abs(x: Tensor) -> Tensor:
    """The magnitude. That of the lowest integer is itself."""
    return promoted(absolute, x=x)


@unary(np.square, EXACT, "SQR", dtypes=NUMBERS)
def square(x: Tensor) -> Tensor:
    """`x * x`."""
    return promoted(lambda x: x * x, x=x)


def _sign(x: Value) -> Value:
    return ir.where(x == 0, 0, ir.where(x > 0, 1, ir.where(x < 0, -1, x)))


@unary(np.sign, EXACT, "SGN", dtypes=NUMBERS)
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    return promoted(_sign, x=x)


def _unit_of_sign_bit(x: Value) -> Value:
    return ir.where(ir.bits_of(x) >> (x.dtype.bits - 1) != 0, -1.0, 1.0)


@binary(np.copysign, EXACT)
def copysign(a: TensorLike, b: TensorLike) -> Tensor:
    """The magnitude of `a` with the sign of `b`. Integers give float32."""
    if isinstance(b, Tensor) and b.dtype in FLOATS:  # a GPU's conversion to a wider float drops the sign of a NaN
        b = primitives.elementwise(_unit_of_sign_bit, b, dtype=b.dtype)
    return floating(math.copysign, a=a, b=b)


@binary(lambda a, b: np.where(a <= b, 0.0, np.subtract(a, b)), EXACT, cases=_MIXED)
def fdim(a: TensorLike, b: TensorLike) -> Tensor:
    """`a - b` if a > b, +0 otherwise, and NaN if either is NaN."""
    return floating(math.fdim, a=a, b=b)


#: The least number that rounds to infinity in float64.
_OVERFLOW = 2**1024 - 2**970


def _fma_reference(a: Any, b: Any, c: Any) -> Array:
    def exact(a: float, b: float, c: float) -> float:
        if not np.isfinite([a, b, c]).all():
            return c if np.isfinite([a, b]).all() else a * b + c
        total = Fraction(a) * Fraction(b) + Fraction(c)
        if total == 0:
            return a * b + c
        return float(total) if -_OVERFLOW < total < _OVERFLOW else np.inf if total > 0 else -np.inf

    if all(np.array_equal(x, np.asarray(x, np.float32).astype(float), equal_nan=True) for x in (a, b, c)):
        return np.asarray(np.multiply(a, b, dtype=float) + c)  # the product of two float32 is exact in float64
    return np.asarray(np.vectorize(exact, [float])(a, b, c))


@op(
    reference=_fma_reference,
    # Not EXACT, because the reference is itself rounded to float64 and may so land on a tie.
    accuracy=Accuracy("correctly rounded", 0.5),
    ggml=("SCALE",),
    cases=[
        case(data(3, 67), data(3, 67), data(3, 67)),
        case(data(2, 1), 1.5, data(9)),
        case(literal([1 + 2**-23]), literal([1 - 2**-23]), -1).only("float32"),
        case(data(0), data(), 1.0),
    ],
    rejects=[case(data(2), data(3), 0), case(data(2, dtype="int32"), 1, 1).raises(ArgumentTypeError)],
)
def fma(a: TensorLike, b: TensorLike, c: TensorLike) -> Tensor:
    """`a * b + c`, rounded once."""
    dtype = result_type(FLOATS, a=a, b=b, c=c)
    dtype = dtype if dtype.is_float else ir.f32
    return apply(lambda *values: math.fma(*(ir.cast(value, dtype) for value in values)), dtype, a, b, c)
