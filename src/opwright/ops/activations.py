"""Activation functions, and their gated forms. An infinity gives the function's limit."""

from collections.abc import Callable
from math import erfc, inf, log, pi, sqrt
from typing import Any

import numpy as np

from opwright import ir
from opwright.errors import ArgumentTypeError
from opwright.ir import Value, math
from opwright.ir.math import quick
from opwright.ir.math.coefficients import LOG1P
from opwright.ir.math.precise import polynomial
from opwright.ir.math.special import normal_distribution
from opwright.ops.definition import EXACT, FLOATS, NUMBERS, Accuracy, Array, case, data, float_limits, literal, op, ulps
from opwright.ops.helpers.pointwise import Definer, Formula, binary, floating, promoted, unary
from opwright.ops.helpers.rules import accept, choice, flag, real, require
from opwright.tensors.tensor import Tensor, TensorLike

_FAR = [case(data(1021, within=(-110, 110)))]


def _underflow_slack(eps: float, *args: Any, **kwargs: Any) -> float:
    """An exponential that is subnormal may count as zero."""
    return 2.0**-118 if float_limits(eps).bits == 32 else 2.0**-1010


_SMOOTH = Accuracy("6 ULP, or 2^-118", 6, _underflow_slack)


def _relu(x: Value) -> Value:
    return ir.where(x <= 0, 0, x)


def _relu_reference(x: Array) -> Any:
    return np.where(x <= 0, 0, x)


@unary(_relu_reference, EXACT, "RELU", dtypes=NUMBERS)
def relu(x: Tensor) -> Tensor:
    """`x` where it is positive or NaN, else 0."""
    return promoted(_relu, x=x)


@unary(
    lambda x, negative_slope=0.01: np.where(x > 0, x, x * negative_slope),
    ulps(1.5),
    "LEAKY_RELU",
    cases=[case(data(21), 0.2), case(data(21), negative_slope=2)],
)
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, else `x * negative_slope`."""
    return floating(lambda x, slope: ir.where(x > 0.0, x, x * slope), x=x, slope=real("negative_slope", negative_slope))


@unary(lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)), ulps(5), "ELU", cases=[case(data(21), 0.3)])
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return floating(lambda x, alpha: ir.where(x > 0.0, x, alpha * math.expm1(x)), x=x, alpha=real("alpha", alpha))


@binary(np.heaviside, EXACT, "STEP", cases=[case(literal([-1, -0.0, 0, 2, np.nan]), 0.5)])
def heaviside(x: TensorLike, at_zero: TensorLike) -> Tensor:
    """0 below zero, `at_zero` there, and 1 above. NaN stays."""

    def step(x: Value, at_zero: Value) -> Value:
        return ir.where(x == 0.0, at_zero, ir.where(x < 0.0, 0.0, ir.where(x > 0.0, 1.0, x)))

    return floating(step, x=x, at_zero=at_zero)


def _logistic(x: Array) -> Any:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def _sigmoid(x: Value) -> Value:
    small = math.exp_nonpositive(-abs(x))
    return quick.divide(ir.where(x < 0.0, small, 1.0), small + 1.0)


@unary(_logistic, _SMOOTH, "SIGMOID", cases=_FAR)
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return floating(_sigmoid, x=x)


def _weighted(x: Value, weight: Value) -> Value:
    """`x * weight`, for a weight that is 0 at very negative `x`. The clamp makes -inf give that limit, not NaN."""
    return ir.maximum(-1e30, x) * weight


def _weighted_reference(x: Array, weight: Array) -> Any:
    return np.where(weight == 0, -0.0, x * weight)


def silu_formula(x: Value) -> Value:
    return _weighted(x, _sigmoid(x))


@unary(lambda x: _weighted_reference(x, _logistic(x)), _SMOOTH, "SILU", cases=_FAR)
def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return floating(silu_formula, x=x)


def _hardsigmoid(x: Value) -> Value:
    return ir.clamp(x + 3.0, 0.0, 6.0) * (1 / 6)


@unary(lambda x: np.clip(x + 3, 0, 6) / 6, ulps(2.5), "HARDSIGMOID")
def hardsigmoid(x: Tensor) -> Tensor:
    """`clip(x + 3, 0, 6) / 6`."""
    return floating(_hardsigmoid, x=x)


@unary(lambda x: _weighted_reference(x, np.clip(x + 3, 0, 6) / 6), ulps(4), "HARDSWISH")
def hardswish(x: Tensor) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return floating(lambda x: _weighted(x, _hardsigmoid(x)), x=x)


def _softplus(x: Value) -> Value:
    small = math.exp_nonpositive(-abs(x))
    if small.dtype is ir.f64:
        return ir.maximum(x, 0.0) + math.log1p(small)
    # `log1p` for [0, 1] alone, which needs no division and no special cases. Write 1 + small as 1 + f or as
    # 2 (1 + f), whichever has f nearer 0, and take a polynomial in f.
    doubled = small > sqrt(2) - 1
    f = ir.where(doubled, ir.mad(small, 0.5, -0.5), small)
    return ir.maximum(x, 0.0) + (ir.mad(polynomial(f, LOG1P), f * f, f) + ir.where(doubled, log(2), 0.0))


@unary(lambda x: np.logaddexp(0, x), _SMOOTH, "SOFTPLUS", cases=_FAR)
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`."""
    return floating(_softplus, x=x)


#: 1 + tanh(u) is 2 sigmoid(2u), which neither cancels nor overflows.
_GELUS: dict[str, Formula] = {
    "none": lambda x: _weighted(x, normal_distribution(x)),
    "tanh": lambda x: _weighted(x, _sigmoid(x * ir.mad(x * x, 0.044715 * sqrt(8 / pi), sqrt(8 / pi)))),
    "quick": lambda x: _weighted(x, _sigmoid(x * 1.702)),
}


def _gelu(approximate: str) -> Formula:
    choice("approximate", approximate, tuple(_GELUS))
    return _GELUS[approximate]


def _gelu_weight(x: Array, approximate: str = "none") -> Any:
    if approximate == "none":
        return np.vectorize(erfc, [float])(-x / np.sqrt(2)) / 2
    return _logistic(1.702 * x if approximate == "quick" else 2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


def _tail_slack(eps: float, x: Array, weight: Array) -> Any:
    """In the tail, the rounding of the weight's argument is magnified by about the logarithm of the weight."""
    size = np.abs(_weighted_reference(x, weight))
    return np.where(
        np.isfinite(size), (16 - 6 * np.log(np.maximum(weight, 1e-320))) * eps * size, 0
    ) + _underflow_slack(eps)


_TAIL = "(16 + 6 |log(activation / x)|) eps, or 2^-118"


@unary(
    lambda x, approximate="none": _weighted_reference(x, _gelu_weight(x, approximate)),
    Accuracy(_TAIL, 1, lambda eps, x, approximate="none": _tail_slack(eps, x, _gelu_weight(x, approximate))),
    "GELU",
    "GELU_ERF",
    "GELU_QUICK",
    cases=[case(x, approximate=form) for form in _GELUS for x in (data(203), data(1021, within=(-15, 15)))],
    rejects=[case(data(2), approximate="erf")],
)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution at `x`. That is exact, or approximated by "tanh" or by a "quick" sigmoid."""
    return floating(_gelu(approximate), x=x)


def _xielu_terms(x: Array, alpha_n: float, alpha_p: float, beta: float = 0.5, eps: float = -1e-6) -> Any:
    negative, positive = np.logaddexp(0, alpha_n), np.logaddexp(0, alpha_p)
    below = np.stack([(beta + negative) * np.expm1(np.minimum(x, eps)), -negative * x])
    return np.where(x > 0, np.stack([positive * x * x, beta * x]), below)


@op(
    reference=lambda *args, **kwargs: _xielu_terms(*args, **kwargs).sum(0),
    accuracy=Accuracy(
        "8 eps of the terms' magnitudes",
        1,
        lambda unit, *args, **kwargs: 8 * unit * np.nan_to_num(np.abs(_xielu_terms(*args, **kwargs)).sum(0)),
    ),
    ggml=("XIELU",),
    cases=[case(data(3, 67), 0.8, 0.8), case(data(40), -4.0, 20.0, beta=0.25, eps=-0.5), case(data(0), 1.0, 1.0)],
    rejects=[case(data(2), data(), 1.0).raises(ArgumentTypeError)],
)
def xielu(x: Tensor, alpha_n: float, alpha_p: float, beta: float = 0.5, eps: float = -1e-6) -> Tensor:
    """`p x^2 + beta x` above zero, else `n (expm1(min(x, eps)) - x) + beta x`.

    The alphas are as a model stores them: p is `softplus(alpha_p)`, and n is `beta + softplus(alpha_n)`.
    """
    n, p = (float(np.logaddexp(0, real(name, alpha))) for name, alpha in (("alpha_n", alpha_n), ("alpha_p", alpha_p)))

    def formula(x: Value, n: Value, p: Value, beta: Value, eps: Value) -> Value:
        return ir.where(x > 0.0, ir.mad(p, x, beta) * x, (beta + n) * math.expm1(ir.minimum(eps, x)) - n * x)

    return floating(formula, x=x, n=n, p=p, beta=real("beta", beta), eps=real("eps", eps))


def _gated(formula: Formula, x: Tensor, up: Tensor | None, swapped: bool, **numbers: float) -> Tensor:
    accept("x", x, FLOATS, 1 if up is None else 0)
    if up is None:
        half = x.shape[-1] // 2
        require(x.shape[-1] == 2 * half, f"x has shape {x.shape}, and without up its last extent must be even")
        x, up = x[..., :half], x[..., half:]
    accept("up", up, FLOATS)
    gate, up = (up, x) if flag("swapped", swapped) else (x, up)
    return floating(formula, x=gate, up=up, **numbers)


def _gated_op(parts: Callable[..., tuple[Array, Array, Array]], *ggml: str, options: Any = ({},)) -> Definer:
    """`op` for a gated form, given `parts(gate, up, **options)`: the gate, its weight, and the other factor."""

    def split(x: Array, up: Any = None, swapped: bool = False, **rest: Any) -> tuple[Array, Array, Array]:
        sides = np.split(x, 2, -1) if up is None else [x, up]
        return parts(*(sides[::-1] if swapped else sides), **rest)

    def reference(*args: Any, **kwargs: Any) -> Any:
        gate, weight, up = split(*args, **kwargs)
        return _weighted_reference(gate, weight) * up

    def slack(eps: float, *args: Any, **kwargs: Any) -> Any:
        gate, weight, up = split(*args, **kwargs)
        return _tail_slack(eps, gate, weight) * np.abs(up)

    wide, narrow = data(3, 134, within=(-12, 12)), data(3, 67, within=(-12, 12))
    cases = [each for rest in options for each in (case(wide, **rest), case(narrow, narrow, **rest))]
    cases += [case(wide, swapped=True), case(data(2)), case(data(3, 0)), case(data(2, 9), data(9, within=(1, 2)))]
    rejects = [case(data(2, 3)), case(data(2), data(3)), case(data(2, dtype="int32")).raises(ArgumentTypeError)]
    accuracy = Accuracy(f"1 ULP, and the other factor times the activation's {_TAIL}", 1, slack)
    return op(reference=reference, accuracy=accuracy, cases=cases, rejects=rejects, ggml=ggml)


@_gated_op(lambda gate, up: (gate, np.where(gate <= 0, 0.0, 1.0), up), "REGLU")
def reglu(x: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """`relu(x) * up`. Without `up`, the two are the halves of the last axis of `x`. `swapped` exchanges them."""
    return _gated(lambda gate, up: _relu(gate) * up, x, up, swapped)


@_gated_op(
    lambda gate, up, **form: (gate, _gelu_weight(gate, **form), up),
    "GEGLU",
    "GEGLU_ERF",
    "GEGLU_QUICK",
    options=[{"approximate": form} for form in _GELUS],
)
def geglu(x: Tensor, up: Tensor | None = None, *, swapped: bool = False, approximate: str = "none") -> Tensor:
    """As `reglu`, with `gelu`."""
    activation = _gelu(approximate)
    return _gated(lambda gate, up: activation(gate) * up, x, up, swapped)


def _limit(limit: float) -> float:
    require(real("limit", limit) > 0, f"limit is {limit}, and must be positive")
    return float(limit)


def _swiglu_parts(gate: Array, up: Array, limit: float = inf, alpha: float = 1, bias: float = 0) -> Any:
    gate = np.minimum(gate, limit)
    return gate, _logistic(alpha * gate), np.clip(up, -limit, limit) + bias


@_gated_op(_swiglu_parts, "SWIGLU", "SWIGLU_CLAMP", options=[{}, {"limit": 2.5}])
def swiglu(x: Tensor, up: Tensor | None = None, *, swapped: bool = False, limit: float | None = None) -> Tensor:
    """As `reglu`, with `silu`. With a limit it is `silu(minimum(x, limit)) * clip(up, -limit, limit)`."""
    if limit is None:
        return _gated(lambda gate, up: silu_formula(gate) * up, x, up, swapped)

    def formula(gate: Value, up: Value, limit: Value) -> Value:
        return silu_formula(ir.minimum(limit, gate)) * ir.clamp(up, -limit, limit)

    return _gated(formula, x, up, swapped, limit=_limit(limit))


@_gated_op(
    lambda gate, up, alpha=1.702, limit=7.0: _swiglu_parts(gate, up, limit, alpha, 1),
    "SWIGLU_OAI",
    options=[{}, {"alpha": 0.5, "limit": 2.5}],
)
def swiglu_oai(
    x: Tensor, up: Tensor | None = None, *, swapped: bool = False, alpha: float = 1.702, limit: float = 7.0
) -> Tensor:
    """As `swiglu` with a limit, in the form of gpt-oss: `x * sigmoid(alpha * x) * (up + 1)`."""

    def formula(gate: Value, up: Value, alpha: Value, limit: Value) -> Value:
        gate = ir.minimum(limit, gate)
        return _weighted(gate, _sigmoid(gate * alpha)) * (ir.clamp(up, -limit, limit) + 1.0)

    return _gated(formula, x, up, swapped, alpha=real("alpha", alpha), limit=_limit(limit))
