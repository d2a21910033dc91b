"""Normalisation. The result has the dtype of `x`, and sums are carried in float32 or more."""

from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value, math
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.sources import At, Number, Source
from opwright.kernels.reduce.row import Row, Term
from opwright.ops.definition import FLOATS, Accuracy, Array, case, data, op, ordinary
from opwright.ops.helpers.pointwise import apply
from opwright.ops.helpers.rules import accept, integer, real, require
from opwright.ops.reductions import sum_error
from opwright.tensors.tensor import Tensor


def epsilon(eps: float, dtype: DType) -> Number:
    require(0 <= real("eps", eps) < inf, f"eps is {eps}, and must be finite and not negative")
    return primitives.number(eps, dtype)


def require_per_element(extent: int, **operands: Tensor | None) -> None:
    for name, operand in operands.items():
        if operand is not None:
            accept(name, operand, FLOATS)
            require(operand.shape == (extent,), f"{name} has shape {operand.shape}, and must have {(extent,)}")


def _widened(x: Source) -> Term:
    return lambda at: ir.cast(x[at], arithmetic_type(x.dtype))


def _sum_of_squares(row: Row, term: Term) -> Value:
    def square(at: At) -> Value:
        value = term(at)
        return value * value

    return row.sum(square)


def _by_rows(formula: primitives.Function, x: Tensor, *operands: Any, reductions: int) -> Tensor:
    return primitives.rows(formula, x, *operands, dtype=x.dtype, reductions=reductions, keep=True)


def _relative(unit: float, x: Array, sizes: Array, weight: Any = None) -> Any:
    """The allowance for results of these sizes. A row whose squares overflow is unspecified."""
    largest, tiny = (1e38, 2.0**-126) if unit > 2.0**-30 else (1e308, 2.0**-1022)
    slack = (sum_error(x.shape[-1]) * unit * sizes + tiny) * (1 if weight is None else np.abs(weight))
    return np.where(np.square(x).sum(-1, keepdims=True) > largest, np.inf, slack)


def _rms_reference(x: Array, weight: Any = None, eps: float = 1e-6) -> Any:
    mean = np.square(x).sum(-1, keepdims=True) / x.shape[-1]
    return x / np.sqrt(mean + eps) * (1 if weight is None else weight)


def _rms_slack(unit: float, x: Array, weight: Any = None, eps: float = 1e-6) -> Any:
    return _relative(unit, x, np.abs(_rms_reference(x, None, eps)), weight)


def _rms(row: Row, x: Source, weight: Source | None, eps: Source) -> Term:
    value = _widened(x)
    scale = math.rsqrt(_sum_of_squares(row, value) / row.size + eps[()])
    return lambda at: value(at) * scale if weight is None else value(at) * scale * weight[at[-1]]


_RELATIVE = "min(8 + sqrt(n) / 2, 64) eps, unless the sum of squares overflows"
_ROWS = [
    *(case(data(*shape)) for shape in ((1,), (3, 5), (2, 3, 67), (0, 4), (4, 0))),
    case(ordinary(2, 100_003)).only("float32", "float16"),
    case(ordinary(600_001)).only("float32"),
]
_BAD_ROWS = [case(data()), case(data(3), eps=-1.0), case(data(3, dtype="int32")).raises(ArgumentTypeError)]


@op(
    reference=_rms_reference,
    accuracy=Accuracy(_RELATIVE, 1, _rms_slack),
    ggml=("RMS_NORM",),
    cases=[
        *_ROWS,
        case(ordinary(5, 576), ordinary(576), 1e-5),
        case(data(2, 40, within=(-1e-2, 1e-2)), ordinary(40, dtype="float32"), eps=1e-3),
        case(data(3, 33, within=(-6e4, 6e4))),
    ],
    rejects=[*_BAD_ROWS, case(data(2, 3), data(2))],
)
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight`, along the last axis."""
    dtype = accept("x", x, FLOATS, 1)
    require_per_element(x.shape[-1], weight=weight)
    return _by_rows(_rms, x, weight, epsilon(eps, dtype), reductions=1)


def _layer_reference(x: Array, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return _rms_reference(x - x.sum(-1, keepdims=True) / x.shape[-1], weight, eps) + (0 if bias is None else bias)


def _layer_slack(unit: float, x: Array, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    size = np.abs(x).sum(-1, keepdims=True) / x.shape[-1]
    centred = x - x.sum(-1, keepdims=True) / x.shape[-1]
    spread = np.sqrt(np.square(centred).sum(-1, keepdims=True) / x.shape[-1] + eps)
    return _relative(unit, x, (np.abs(centred) + size) / spread, weight)


def _layer(row: Row, x: Source, weight: Source | None, bias: Source | None, eps: Source) -> Term:
    value = _widened(x)
    mean = row.sum(value) / row.size
    # A second pass, because mean(x^2) - mean(x)^2 cancels when the mean is large.
    scale = math.rsqrt(_sum_of_squares(row, lambda at: value(at) - mean) / row.size + eps[()])

    def result(at: At) -> Value:
        y = (value(at) - mean) * scale
        y = y if weight is None else y * weight[at[-1]]
        return y if bias is None else y + bias[at[-1]]

    return result


_CENTRED = "min(8 + sqrt(n) / 2, 64) eps of (|x - mean| + mean |x|) / deviation, unless the sum of squares overflows"


@op(
    reference=_layer_reference,
    accuracy=Accuracy(_CENTRED, 1, _layer_slack),
    ggml=("NORM",),
    cases=[
        *_ROWS,
        case(ordinary(5, 768), ordinary(768), ordinary(768)),
        case(data(2, 40, within=(-1e-2, 1e-2)), None, ordinary(40, dtype="float32"), 1e-3),
        case(data(3, 100, within=(1000, 1002)), ordinary(100)).only("float32", "float64"),
        case(data(3, 33, within=(-6e4, 6e4))),
    ],
    rejects=[*_BAD_ROWS, case(data(2, 3), data(3), data(2, 3))],
)
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis."""
    dtype = accept("x", x, FLOATS, 1)
    require_per_element(x.shape[-1], weight=weight, bias=bias)
    return _by_rows(_layer, x, weight, bias, epsilon(eps, dtype), reductions=2)


def _l2_reference(x: Array, eps: float = 1e-12) -> Any:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), eps)


def _l2(row: Row, x: Source, eps: Source) -> Term:
    value = _widened(x)
    scale = ir.minimum(math.divide(1.0, eps[()]), math.rsqrt(_sum_of_squares(row, value)))
    return lambda at: value(at) * scale


@op(
    reference=_l2_reference,
    accuracy=Accuracy(
        _RELATIVE, 1, lambda unit, x, *args, **kwargs: _relative(unit, x, np.abs(_l2_reference(x, *args, **kwargs)))
    ),
    ggml=("L2_NORM",),
    cases=[*_ROWS, case(data(20, 4, within=(-1, 1)), 1.0), case(data(2, 9, within=(0, 0)))],
    rejects=_BAD_ROWS,
)
def l2_norm(x: Tensor, eps: float = 1e-12) -> Tensor:
    """`x / max(length, eps)`, where the length is that of the vector along the last axis."""
    dtype = accept("x", x, FLOATS, 1)
    return _by_rows(_l2, x, epsilon(eps, dtype), reductions=1)


def _by_groups(function: Any, x: Array, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Apply a function of layer_norm's arguments to rows that each hold a group."""
    shape = (x.shape[0], groups, prod(x.shape[1:]) // groups)
    spread = (None if p is None else np.repeat(p, prod(x.shape[2:])).reshape(shape[1:]) for p in (weight, bias))
    return function(x.reshape(shape), *spread, eps).reshape(x.shape)


@op(
    reference=partial(_by_groups, _layer_reference),
    accuracy=Accuracy(
        _CENTRED, 1, lambda unit, *args, **kwargs: _by_groups(partial(_layer_slack, unit), *args, **kwargs)
    ),
    ggml=("GROUP_NORM",),
    cases=[
        case(data(2, 6, 5, 7), 3),
        case(ordinary(2, 8, 4, 8), 2, ordinary(8), ordinary(8)),
        case(ordinary(3, 10), 2, None, ordinary(10), eps=0.1),
        case(ordinary(1, 3, 1), 3, ordinary(3, dtype="float32")),
        case(ordinary(1, 4, 150_001), 1, ordinary(4)).only("float32"),
        case(data(0, 4, 3), 2),
        case(data(2, 4, 0), 2),
    ],
    rejects=[case(data(4), 2), case(data(2, 6), 4), case(data(2, 6), 0), case(data(2, 6, 3), 2, data(3))],
)
def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`layer_norm` over each group of channels of [batch, channels, ...], with a weight and bias for each channel."""
    dtype = accept("x", x, FLOATS, 2)
    groups = integer("num_groups", num_groups)
    batch, channels, *rest = x.shape
    require(groups > 0 and channels % groups == 0, f"num_groups is {groups}, and must divide {channels} channels")
    require_per_element(channels, weight=weight, bias=bias)
    rows = x.reshape(batch, groups, channels // groups * prod(rest))
    small = epsilon(eps, dtype)
    y = primitives.rows(_layer, rows, None, None, small, dtype=arithmetic_type(dtype), reductions=2, keep=True)
    ones = (1,) * len(rest)
    scale, shift = (other if p is None else p.reshape(channels, *ones) for p, other in ((weight, 1.0), (bias, 0.0)))
    return apply(lambda y, scale, shift: y * scale + shift, dtype, y.reshape(x.shape), scale, shift)
