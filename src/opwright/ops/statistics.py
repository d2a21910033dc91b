"""Variance, standard deviation and counts."""

from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, math
from opwright.ir.types import arithmetic_type
from opwright.ops.creation import zeros
from opwright.ops.definition import EXACT, FLOATS, Accuracy, Array, Data, case, data, op, ordinary
from opwright.ops.helpers.pointwise import apply
from opwright.ops.helpers.rules import accept, integer, require
from opwright.ops.logic import equal
from opwright.ops.reductions import Axes, reduced_axes, sum, sum_error
from opwright.runtime.compiled import Eager
from opwright.schedules.variance import squared_deviations
from opwright.tensors.tensor import Tensor, TensorLike


def _few(*shape: int) -> Data:
    return data(*shape, within=(0, 3), dtype="int32")


@op(
    reference=lambda a, b: np.count_nonzero(a == b),
    accuracy=EXACT,
    dtypes=("int32", "int64", "float32"),
    ggml=("COUNT_EQUAL",),
    cases=[case(data(3, 67), data(3, 67)), case(_few(2, 300_001), _few(300_001)), case(data(19), 1)],
    rejects=[case(data(2, 3), data(2)), case(data(2), None).raises(ArgumentTypeError)],
)
def count_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """`sum(a == b)`: how many elements are equal, as an int64 with no axes."""
    return sum(equal(a, b))


def _variance(x: Tensor, axis: Axes, ddof: int, keepdims: bool) -> tuple[Tensor, DType]:
    """The variance in 32 bits or more, and the dtype to round it to."""
    dtype = accept("x", x)
    dtype = dtype if dtype.is_float else ir.f32
    require(integer("ddof", ddof) >= 0, f"ddof is {ddof}, and must not be negative")
    wide = arithmetic_type(dtype)
    axes, shape, count = reduced_axes(x, axis, keepdims)
    total = squared_deviations(x, axes, wide).reshape(shape) if x.size else zeros(shape, dtype=wide, device=x.device)
    return apply(math.divide, wide, total, max(count - ddof, 0)), dtype


def _variance_reference(x: Array, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    counts = np.ones(x.shape).sum(axis, keepdims=True)
    squares = np.square(x - x.sum(axis, keepdims=True) / counts) / np.maximum(counts - ddof, 0)
    return squares.sum(axis, keepdims=keepdims) if x.size else np.nan * x.sum(axis, keepdims=keepdims)


def _variance_slack(eps: float, x: Array, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    variance = _variance_reference(x, axis, ddof=ddof, keepdims=keepdims)
    count = x.size // max(variance.size, 1)
    error = (4 + sum_error(count)) * eps
    size = np.abs(x).sum(axis, keepdims=keepdims) / count
    return error * variance + (error * size) ** 2 * count / (count - ddof)


@op(
    reference=_variance_reference,
    accuracy=Accuracy(
        "r of the result plus (r mean |x|)^2, where r is min(12 + sqrt(n) / 2, 68) eps", slack=_variance_slack
    ),
    dtypes=(*FLOATS, "int32"),
    cases=[
        case(ordinary(3, 67), -1, ddof=1),
        case(data(40, 2, 9, within=(1000, 1010)), (0, 1), keepdims=True),
        case(ordinary(5, 4)),
        case(ordinary(20, 30_004), 1).only("float32"),
        case(ordinary(600_001)).only("float32"),
    ],
    rejects=[case(data(2, 3), 2), case(data(3), ddof=-1), case([1.0]).raises(ArgumentTypeError)],
)
def var(x: Tensor, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The sum of the squared distances from the mean, over some axes or all, divided by `n - ddof`.

    Integers give float32. The sum is carried in float32 or more.
    """
    variance, dtype = _variance(x, axis, ddof, keepdims)
    return primitives.convert(variance, dtype)


@Eager
def std(x: Tensor, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`, taken before any rounding to 16 bits."""
    variance, dtype = _variance(x, axis, ddof, keepdims)
    return apply(math.sqrt, dtype, variance)
