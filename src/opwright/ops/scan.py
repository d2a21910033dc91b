"""Running sums and products."""

from typing import Any

import numpy as np

from opwright import ir
from opwright.errors import ArgumentTypeError
from opwright.ops.definition import (
    EXACT,
    FLOATS,
    PLAIN,
    Accuracy,
    Array,
    Random,
    case,
    data,
    float_limits,
    literal,
    op,
    ordinary,
)
from opwright.ops.helpers.rules import accept, axis_of
from opwright.schedules.scan import prefix_sum
from opwright.tensors.tensor import Tensor

_BAD_AXES = [case(data(2, 3), 2), case(data(2, 3), 1.0).raises(ArgumentTypeError)]


def _scan(monoid: str, x: Tensor, axis: int | None) -> Tensor:
    dtype = accept("x", x)
    dtype = dtype if dtype.is_float else ir.u64 if dtype.kind == "uint" else ir.i64
    x = x.reshape(x.size) if axis is None else x
    axis = 0 if axis is None else axis_of(axis, x.ndim)
    return prefix_sum(x, axis, dtype, monoid)


def _slack(eps: float, x: Array, axis: int | None = None) -> Any:
    magnitudes = np.cumsum(np.abs(x), axis)
    limit = float_limits(eps).max
    n = x.size if axis is None else x.shape[axis]
    return np.where(magnitudes < limit, (4 + 2 * np.sqrt(min(n, 4096))) * eps * magnitudes, np.inf)


@op(
    reference=lambda x, axis=None: np.cumsum(x, axis),
    accuracy=Accuracy("(4 + 2 sqrt(min(n, 4096))) eps of the sum of the terms' magnitudes", slack=_slack),
    dtypes=PLAIN,
    ggml=("CUMSUM",),
    cases=[
        case(data(3, 101), -1),
        case(data(2, 150, 19), 1),
        case(data(70, 2), 0).only("float32"),
        case(data(4, 5)).only("float32"),
        case(data()).only("float32"),
        case(ordinary(2, 70001), 1).only("float32", "float16", "int32"),
        case(data(300_000, within=(0, 1))).only("float32"),
        case(ordinary(2, 4500), 1).only("float32"),
        case(data(3, 0), 1),
    ],
    rejects=_BAD_AXES,
)
def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    """Running sums along an axis, or of the flattened tensor. Integers and bools are summed in 64 bits."""
    return _scan("sum", x, axis)


def _product_slack(eps: float, x: Array, axis: int | None = None) -> Any:
    swing = np.cumsum(np.abs(np.log2(np.where(np.isfinite(x) & (x != 0), np.abs(x), 1))), axis)
    slack = np.cumsum(np.ones_like(x), axis) * eps * np.abs(np.cumprod(x, axis))
    return np.where(swing > -float_limits(eps).minexp, np.inf, slack)


def _units(rng: Random, shape: tuple[int, ...]) -> Any:
    """Factors of ±1 and a few of 2, whose products are exact."""
    return rng.choice([-1.0, 1.0], shape) * np.where(rng.random(shape) < 8 / shape[-1], 2, 1)


@op(
    reference=lambda x, axis=None: np.cumprod(x, axis),
    accuracy=Accuracy("n eps, unless a partial product can overflow or underflow", slack=_product_slack),
    dtypes=PLAIN,
    cases=[
        case(data(3, 21), -1),
        case(data(2, 150, 19, within=(0.8, 1.2)), 1).only(*FLOATS),
        case(data(4, 5)).only("float32"),
        case(data()).only("float32"),
        case(data(2, 70001, values=_units), 1).judged(EXACT).only("float32"),
        case(data(3, 0), 1),
    ],
    rejects=_BAD_AXES,
)
def cumprod(x: Tensor, axis: int | None = None) -> Tensor:
    """Running products along an axis, or of the flattened tensor, with the dtypes of `cumsum`."""
    return _scan("product", x, axis)


def _running_logsumexp(x: Array, axis: int | None = None) -> Any:
    return np.logaddexp.accumulate(x.ravel() if axis is None else x, axis or 0)


def _logsumexp_slack(eps: float, x: Array, axis: int | None = None) -> Any:
    exact = _running_logsumexp(x, axis)
    n = exact.shape[axis or 0]
    return (8 + 2 * np.sqrt(min(n, 4096))) * eps * (1 + np.log1p(n) + np.where(np.isfinite(exact), np.abs(exact), 0))


@op(
    reference=_running_logsumexp,
    accuracy=Accuracy("(8 + 2 sqrt(min(n, 4096))) eps of 1 + log(1 + n) + |result|", slack=_logsumexp_slack),
    dtypes=FLOATS,
    cases=[
        case(data(3, 101), -1),
        case(ordinary(2, 150, 19), 1),
        case(data(4, 5)).only("float32"),
        case(literal([-np.inf, -np.inf, -1000, 1000, np.inf, np.inf, 0, np.nan, 1]), 0),
        case(ordinary(2, 70001), 1).only("float32"),
        case(data(3, 0), 1),
    ],
    rejects=[*_BAD_AXES, case(data(3, dtype="int32"), 0).raises(ArgumentTypeError)],
)
def logcumsumexp(x: Tensor, axis: int | None = None) -> Tensor:
    """`log(cumsum(exp(x), axis))`, with no overflow or underflow on the way."""
    accept("x", x, FLOATS)
    return _scan("logsumexp", x, axis)
