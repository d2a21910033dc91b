"""Normalisation of each channel of [batch, channels, ...]: batch norm and instance norm."""

from math import prod
from typing import Any

import numpy as np

from opwright.errors import ArgumentTypeError
from opwright.ir import math
from opwright.ir.types import arithmetic_type
from opwright.ops.creation import full
from opwright.ops.definition import FLOATS, Accuracy, Array, case, data, float_limits, op, ordinary
from opwright.ops.helpers.pointwise import apply
from opwright.ops.helpers.rules import accept, require
from opwright.ops.norms import epsilon, group_norm, require_per_element
from opwright.ops.reductions import sum_error
from opwright.schedules.batch_statistics import channel_moments
from opwright.tensors.tensor import Tensor


def _per_channel(x: Array) -> Any:
    """For references: a row for each channel."""
    return np.moveaxis(x, 1, 0).reshape(x.shape[1], len(x) * prod(x.shape[2:]))


def _statistics_reference(x: Array) -> Any:
    rows = _per_channel(x)
    mean = rows.sum(1) / np.float64(rows.shape[1])
    return mean, np.square(rows - mean[:, None]).sum(1) / np.float64(rows.shape[1])


def _statistics_slack(eps: float, x: Array) -> Any:
    error = (4 + sum_error(_per_channel(x).shape[1])) * eps
    drift = error * _statistics_reference(np.abs(x))[0]
    variance = _statistics_reference(x)[1]
    return drift, error * variance + drift * (drift + 2 * np.sqrt(variance))


@op(
    reference=_statistics_reference,
    accuracy=Accuracy(
        "d = r mean |x| for the mean, and r variance + d (d + 2 deviation) for the variance, where r is"
        " min(12 + sqrt(n) / 2, 68) eps",
        slack=_statistics_slack,
    ),
    cases=[
        case(ordinary(3, 4, 5, 7)),
        case(data(9, 20, within=(1000, 1002))).only("float32"),
    ],
    rejects=[case(data(3)), case(data(2, 3, dtype="int32")).raises(ArgumentTypeError)],
)
def batch_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel of [batch, channels, ...], in float32 or more."""
    wide = arithmetic_type(accept("x", x, FLOATS, 2))
    if x.size == 0:
        undefined = full(x.shape[1], np.nan, dtype=wide, device=x.device)
        return undefined, undefined
    return channel_moments(x, wide)


def _terms(x: Array, mean: Any, var: Any, weight: Any, bias: Any, eps: float) -> Any:
    """For references: the mean, the factor and the bias, which broadcast against `x`."""
    mean, var = _statistics_reference(x) if mean is None else (mean, var)
    factor = (1 if weight is None else weight) / np.sqrt(var + eps)
    return (np.reshape(each, (-1, *[1] * (x.ndim - 2))) for each in (mean, factor, 0 if bias is None else bias))


def _batch_reference(
    x: Array, mean: Any = None, var: Any = None, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    centre, factor, shift = _terms(x, mean, var, weight, bias, eps)
    return (x - centre) * factor + shift


def _batch_slack(
    unit: float, x: Array, mean: Any = None, var: Any = None, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    centre, factor, _ = _terms(x, mean, var, weight, bias, eps)
    limits = float_limits(unit)
    product = np.abs((x - centre) * factor)
    slack = 6 * unit * product + float(limits.tiny)
    if mean is None:
        drift, spread = (each.reshape(centre.shape) for each in _statistics_slack(unit, x))
        slack += drift * np.abs(factor) + product * spread / (_statistics_reference(x)[1].reshape(centre.shape) + eps)
    return np.where(product > limits.max / 2, np.inf, slack)


@op(
    reference=_batch_reference,
    accuracy=Accuracy(
        "1 ULP and 6 eps of the term before the bias, plus the errors of `batch_statistics` if it is used",
        1,
        _batch_slack,
    ),
    cases=[
        case(data(2, 3, 5, 19), ordinary(3), data(3, within=(0, 3)), ordinary(3), ordinary(3)),
        case(ordinary(4, 21), ordinary(21, dtype="float32"), data(21, within=(0, 1e-2)), eps=1e-2).only("float16"),
        case(ordinary(3, 2, 17), bias=ordinary(2)).only("float32"),
    ],
    rejects=[case(data(3)), case(data(2, 3), data(3)), case(data(2, 3), data(2), data(2)), case(data(2, 3), eps=-1.0)],
)
def batch_norm(
    x: Tensor,
    mean: Tensor | None = None,
    var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, with one of each for a channel of [batch, channels, ...].

    Without `mean` and `var` it uses `batch_statistics(x)`, as in training.
    """
    dtype = accept("x", x, FLOATS, 2)
    wide = arithmetic_type(dtype)
    epsilon(eps, dtype)
    require((mean is None) == (var is None), "mean and var must both be given, or neither")
    require_per_element(x.shape[1], mean=mean, var=var, weight=weight, bias=bias)
    if mean is None or var is None:
        mean, var = batch_statistics(x)
    column = (x.shape[1], *[1] * (x.ndim - 2))
    gain = 1.0 if weight is None else weight.reshape(column)
    shift = 0.0 if bias is None else bias.reshape(column)
    scale = apply(lambda var, gain, eps: gain * math.rsqrt(var + eps), wide, var.reshape(column), gain, eps)
    return apply(lambda x, mean, scale, shift: (x - mean) * scale + shift, dtype, x, mean.reshape(column), scale, shift)


def _by_channels(function: Any, *leading: Any) -> Any:
    """A function of `group_norm`'s arguments, as one of `instance_norm`'s."""
    return lambda x, *args, **options: function(*leading, x, max(x.shape[1], 1), *args, **options)


_GROUPS = group_norm.definition


@op(
    reference=_by_channels(_GROUPS.reference),
    accuracy=Accuracy(
        _GROUPS.accuracy.text,
        1,
        lambda unit, *args, **options: _by_channels(_GROUPS.accuracy.slack, unit)(*args, **options),
    ),
    cases=[case(ordinary(2, 3, 5, 7), ordinary(3), ordinary(3)), case(data(2, 4, 33), eps=0.1).only("float32")],
    rejects=[case(data(4, 3)), case(data(2, 6, 3), data(3))],
)
def instance_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`layer_norm` over each channel of each item of [batch, channels, ...], with a weight and bias for a channel."""
    accept("x", x, FLOATS, 3)
    return group_norm(x, max(x.shape[1], 1), weight, bias, eps)
