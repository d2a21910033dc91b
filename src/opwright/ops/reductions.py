"""Reductions over any axes."""

import builtins
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from opwright import ir
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value
from opwright.ir.math import isnan
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.launch import INDEX_LIMIT
from opwright.ops.creation import full
from opwright.ops.definition import (
    EXACT,
    FLOATS,
    PLAIN,
    Accuracy,
    Array,
    Case,
    Data,
    Random,
    case,
    data,
    float_limits,
    literal,
    op,
    ordinary,
)
from opwright.ops.helpers.rules import accept, axis_of, flag, integer, integers, require
from opwright.ops.logic import larger, signed_extreme, smaller
from opwright.schedules.column_reduction import Reduction
from opwright.schedules.reduction import averaging, folding, reduce_axes, summing
from opwright.tensors.tensor import Tensor

Axes: TypeAlias = int | Sequence[int] | None


def reduced_axes(x: Tensor, axis: Axes, keepdims: bool) -> tuple[list[int], list[int], int]:
    """The axes in order, the shape of the result, and how many elements each result comes from."""
    axes = list(range(x.ndim)) if axis is None else sorted(axis_of(each, x.ndim) for each in integers("axis", axis))
    require(len(set(axes)) == len(axes), f"axis {axis} names an axis twice")
    keepdims = flag("keepdims", keepdims)
    shape = [1 if each in axes else n for each, n in enumerate(x.shape) if keepdims or each not in axes]
    return axes, shape, math.prod(x.shape[each] for each in axes)


def _reduce(reduction: Reduction, x: Tensor, axis: Axes, keepdims: bool, dtype: DType, empty: float | None) -> Tensor:
    """`empty` is the result for no elements, if there is one."""
    axes, shape, count = reduced_axes(x, axis, keepdims)
    if count == 0:
        require(empty is not None, f"x has shape {x.shape}, and axis {axis} holds no element to choose")
        return full(shape, empty or 0, dtype=dtype, device=x.device)
    return reduce_axes(reduction, x, axes, dtype).reshape(shape)


def _order_key(x: Value, least: bool) -> Value:
    """An integer that is largest for the element to choose. A NaN beats everything, and the two zeros are equal."""
    x = ir.cast(x, arithmetic_type(x.dtype))
    if not x.dtype.is_float:
        return ~x if least else x
    bits = ir.bitcast(-x if least else x, ir.i64 if x.dtype is ir.f64 else ir.i32)
    return ir.where(isnan(x), bits.dtype.max, ir.where(bits < 0, -(bits & bits.dtype.max), bits))


def _first_best(a: Sequence[Value], b: Sequence[Value]) -> Sequence[Value]:
    """Of two (key, position), the larger key, or the earlier position in a tie."""
    wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return ir.maximum(a[0], b[0]), ir.where(wins, a[1], b[1])


def _arg_extreme(x: Tensor, axis: int | None, keepdims: bool, least: bool) -> Tensor:
    wide = arithmetic_type(accept("x", x))
    key_type = (ir.i64 if wide is ir.f64 else ir.i32) if wide.is_float else wide
    axis = None if axis is None else integer("axis", axis)
    index = ir.i32 if (x.size if axis is None else x.shape[axis_of(axis, x.ndim)]) < INDEX_LIMIT else ir.i64

    def term(element: Value, position: Value) -> Sequence[Value]:
        return _order_key(element, least), ir.cast(position, index)

    return _reduce(
        Reduction(term, _first_best, (key_type.min, index.max), (key_type, index)), x, axis, keepdims, ir.i64, None
    )


_ONE_AXIS = [
    case(data()),
    case(data(3, 5)),
    case(data(4, 67), -1),
    case(data(2, 7, 19), 1, keepdims=True),
    case(data(300, 5), 0),
    case(data(3, 1), 1),
    case(data(0, 3), 1),
    case(ordinary(2, 100_003), 1).only("float32", "int8"),
    case(ordinary(600_001)).only("float32", "float16", "int64"),
]
_BAD_AXES = [
    case(data(2, 3), 2),
    case(data(2, 3), 0.0).raises(ArgumentTypeError),
    case([1.0]).raises(ArgumentTypeError),
]
_TIED = [
    case(data(5, 300, within=(0, 3), dtype="int8"), 1).only("float32"),
    case(data(700_000, within=(0, 50_000), dtype="int32")).only("float32"),
    case(literal([[0.0, -0.0], [-0.0, 0.0], [np.inf, np.nan], [-np.inf, -np.inf], [np.nan, -np.nan]]), 1).only(*FLOATS),
]


@op(
    reference=np.argmax,
    accuracy=EXACT,
    dtypes=PLAIN,
    ggml=("ARGMAX",),
    cases=[*_ONE_AXIS, *_TIED],
    rejects=[*_BAD_AXES, case(data(3, 0), 1)],
)
def argmax(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The int64 position of the first largest element, or of the first NaN. With no axis, `x` counts as flat."""
    return _arg_extreme(x, axis, keepdims, least=False)


@op(
    reference=np.argmin,
    accuracy=EXACT,
    dtypes=PLAIN,
    cases=[*_ONE_AXIS, *_TIED],
    rejects=[*_BAD_AXES, case(data(3, 0), 1)],
)
def argmin(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """As `argmax`, for the smallest element."""
    return _arg_extreme(x, axis, keepdims, least=True)


def _total_type(x: Tensor) -> DType:
    dtype = accept("x", x)
    return dtype if dtype.is_float or dtype is ir.u64 else ir.i64


def _total_reference(function: Any, x: Array, axis: Any = None, keepdims: bool = False) -> Any:
    return function(x, axis, x.dtype if x.dtype in (np.float64, np.uint64) else np.int64, keepdims=keepdims)


def _count(x: Array, axis: Any) -> int:
    return x.size if axis is None else math.prod(x.shape[each] for each in np.atleast_1d(axis))


def sum_error(count: int) -> float:
    """The bound on a sum along a row, in eps of the sum of the magnitudes."""
    return builtins.min(8 + math.sqrt(count) / 2, 64)


def _sum_slack(eps: float, x: Array, axis: Any = None, keepdims: bool = False) -> Any:
    size = np.where(np.isfinite(x), np.abs(x.astype(np.float64)), 0).sum(axis, keepdims=keepdims)
    overflows = size > float_limits(eps).max
    return np.where(overflows, np.inf, sum_error(_count(x, axis)) * eps * size)


def _whole(*shape: int, choices: Sequence[float]) -> Data:
    return data(*shape, values=lambda rng, shape: rng.choice(choices, shape))


def _signs_then_factor(rng: Random, shape: tuple[int, ...]) -> Array:
    """Rows of ±1 that each end in a factor of their own, so that a lost or misplaced one shows."""
    x = rng.choice((1, -1), shape)
    x[:, -1] = np.arange(2, 2 + len(x))
    return x


def _constant_along(axis: int, n: int) -> Data:
    """Equal terms, whose rounding errors do not cancel."""
    shape = (n, 256) if axis == 0 else (4, n)
    return data(
        *shape, values=lambda rng, shape: np.expand_dims(rng.uniform(1, 2, shape[1 - axis]), axis).repeat(n, axis)
    )


_SOME_AXES = [
    case(data(3, 4, 5), (0, 2)),
    case(data(2, 3, 4, 16), (-2, 0), keepdims=True),
    case(data(2, 9), ()),
    case(data(*(2,) * 8), ()).only("float32"),
]
_EMPTY = [case(data(3, 0), 1), case(data(0))]
_BAD_SETS = [*_BAD_AXES, case(data(2, 3), (1, -1))]
_SUM_TEXT = "min(8 + sqrt(n) / 2, 64) eps of the sum of the terms' magnitudes, unless that overflows"
#: A bound on a long sum cannot see one missing term. Sums of small integers are exact, and can.
_WHOLE = Accuracy("exact", slack=lambda eps, *args, **kwargs: 0.0)


@op(
    reference=partial(_total_reference, np.sum),
    accuracy=Accuracy(_SUM_TEXT, slack=_sum_slack),
    dtypes=PLAIN,
    ggml=("SUM", "SUM_ROWS"),
    cases=[
        *_ONE_AXIS,
        *_SOME_AXES,
        *_EMPTY,
        *(case(_whole(3, n, choices=(1, 2, 3)), 1).judged(_WHOLE).only("float32") for n in (4099, 100_003, 600_001)),
        *(case(_constant_along(axis, n), axis).only("float32") for axis, n in ((1, 16_000), (1, 500_000), (0, 4000))),
        case(literal([60000, 60000, -60000, -60000, 1] * 9)).judged(_WHOLE).only("float16"),
    ],
    rejects=_BAD_SETS,
)
def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum over some axes, or all.

    16-bit floats are summed in float32. Integers and bools give int64, except that uint64 stays uint64.
    """
    dtype = _total_type(x)
    return _reduce(summing(dtype), x, axis, keepdims, dtype, 0)


@op(
    reference=lambda x, axis=None, keepdims=False: x.sum(axis, np.float64, keepdims=keepdims) / _count(x, axis),
    accuracy=Accuracy(
        f"3 ULP, and that of the sum: {_SUM_TEXT}",
        3,
        lambda eps, x, axis=None, **rest: _sum_slack(eps, x, axis, **rest) / builtins.max(_count(x, axis), 1),
    ),
    dtypes=PLAIN,
    ggml=("MEAN",),
    cases=[*_ONE_AXIS, *_SOME_AXES, *_EMPTY, case(literal([60000, 60000])).only("float16")],
    rejects=_BAD_SETS,
)
def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean over some axes, or all. Integers give float32, and no elements give NaN."""
    dtype = accept("x", x)
    dtype = dtype if dtype.is_float else ir.f32
    return _reduce(averaging(dtype), x, axis, keepdims, dtype, math.nan)


def _product_slack(eps: float, x: Array, axis: Any = None, keepdims: bool = False) -> Any:
    swing = np.abs(np.log2(np.where(np.isfinite(x) & (x != 0), np.abs(x), 1))).sum(axis, keepdims=keepdims)
    slack = _count(x, axis) * eps * np.abs(x.prod(axis, keepdims=keepdims))
    return np.where(swing > -float_limits(eps).minexp, np.inf, slack)


@op(
    reference=partial(_total_reference, np.prod),
    accuracy=Accuracy("n eps, unless a partial product can overflow or underflow", slack=_product_slack),
    dtypes=PLAIN,
    cases=[
        case(data()),
        case(data(7, 5), 1),
        case(data(2, 7, 19), 1, keepdims=True),
        *_SOME_AXES,
        *_EMPTY,
        case(data(3, 67, within=(0.7, 1.4)), -1).only(*FLOATS),
        case(data(4, 600_001, values=_signs_then_factor), 1).judged(_WHOLE).only("float32"),
        case(_whole(2, 1001, choices=(1, -3, 5)), 1).only("int8", "int64"),
        case(literal([300, 300, 2**-8])).only("float16"),
    ],
    rejects=_BAD_SETS,
)
def prod(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The product over some axes, or all, with the dtypes of `sum`."""
    dtype = _total_type(x)
    return _reduce(folding(lambda a, b: a * b, 1, dtype), x, axis, keepdims, dtype, 1)


def _extreme_reference(function: Any, sign: float, x: Array, axis: Any = None, keepdims: bool = False) -> Any:
    preferred = (x == 0) & (np.signbit(x) == (sign < 0))
    return signed_extreme(function(x, axis, keepdims=keepdims), preferred.any(axis, keepdims=keepdims), sign)


_NEGATIVE = case(data(3, 37, within=(-100, -1)), 1).only(*FLOATS, "int8", "int64")


@op(
    reference=partial(_extreme_reference, np.max, 1.0),
    accuracy=EXACT,
    dtypes=PLAIN,
    cases=[*_ONE_AXIS, *_SOME_AXES, *_TIED, _NEGATIVE],
    rejects=[*_BAD_SETS, *_EMPTY],
)
def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over some axes, or all. It is NaN if any is, and +0 counts as above -0."""
    dtype = accept("x", x)
    return _reduce(folding(larger, -math.inf if dtype.is_float else dtype.min, dtype), x, axis, keepdims, dtype, None)


_LEAST_LAST = case(data(70_001, values=lambda rng, shape: np.linspace(9, 1, shape[0]))).only("float32")


@op(
    reference=partial(_extreme_reference, np.min, -1.0),
    accuracy=EXACT,
    dtypes=PLAIN,
    cases=[*_ONE_AXIS, *_SOME_AXES, *_TIED, case(data(3, 37, within=(1, 100)), 1), _LEAST_LAST],
    rejects=[*_BAD_SETS, *_EMPTY],
)
def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """As `max`, for the smallest element."""
    dtype = accept("x", x)
    return _reduce(folding(smaller, math.inf if dtype.is_float else dtype.max, dtype), x, axis, keepdims, dtype, None)


def _decided_by_an_end(value: int) -> list[Case]:
    """Rows in which the first or the last element alone decides, and one in which none does."""

    def values(rng: Random, shape: tuple[int, ...]) -> Array:
        x = np.full(shape, 1 - value)
        x[0, 0] = x[-1, -1] = value
        return x

    return [case(data(3, 37, values=values), 1), case(data(3, 600_001, values=values), 1).only("bool")]


@op(
    reference=np.any,
    accuracy=EXACT,
    dtypes=PLAIN,
    cases=[*_ONE_AXIS[:7], *_SOME_AXES, *_EMPTY, *_decided_by_an_end(1)],
    rejects=_BAD_SETS,
)
def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    accept("x", x)
    return _reduce(folding(lambda a, b: a | b, 0, ir.boolean), x, axis, keepdims, ir.boolean, 0)


@op(
    reference=np.all,
    accuracy=EXACT,
    dtypes=PLAIN,
    cases=[*_ONE_AXIS[:7], *_SOME_AXES, *_EMPTY, *_decided_by_an_end(0)],
    rejects=_BAD_SETS,
)
def all(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    accept("x", x)
    return _reduce(folding(lambda a, b: a & b, 1, ir.boolean), x, axis, keepdims, ir.boolean, 1)
