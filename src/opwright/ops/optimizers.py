"""Steps of optimisers, which change their states in place."""

from collections.abc import Sequence
from math import expm1, inf, log
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value, math
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.sources import Number
from opwright.ops.definition import FLOATS, NUMBERS, Accuracy, Array, Data, case, data, literal, op, ordinary
from opwright.ops.helpers.pointwise import apply
from opwright.ops.helpers.rules import accept, integer, real, require
from opwright.schedules.in_place_update import update_in_place
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor


def _computed_in(grad: Tensor, **states: State) -> DType:
    accept("grad", grad, FLOATS)
    for name, state in states.items():
        if not isinstance(state, State):
            raise ArgumentTypeError(f"{name} must be an ow.State, not {type(state).__name__}")
        accept(name, state.value, FLOATS)
        require(state.shape == grad.shape, f"{name} has shape {state.shape}, and grad has {grad.shape}")
    primitives.require_distinct(**states)
    return arithmetic_type(accept("weights", states["weights"].value))


def _setting(name: str, value: float, dtype: DType) -> Number:
    require(0 <= real(name, value) < inf, f"{name} is {value}, and must be finite and not negative")
    return primitives.number(value, dtype)


def _changing(name: str, value: Tensor | float, dtype: DType) -> Tensor | Number:
    """A setting that may be a tensor, so that a new value needs no new plan."""
    if not isinstance(value, Tensor):
        return _setting(name, value, dtype)
    accept(name, value, NUMBERS)
    require(value.ndim == 0, f"{name} has shape {value.shape}, and must have no axes")
    return value


def _state(*shape: int, within: tuple[float, float] | None = None, dtype: str | None = None) -> Data:
    return data(*shape, dtype=dtype, within=within, special=False, state=True)


def _sgd(weight: Value, grad: Value, lr: Value, decay: Value) -> Sequence[Value]:
    return (weight - lr * (grad + decay * weight),)


def _sgd_slack(eps: float, weights: Array, grad: Array, *, lr: Any = 1e-3, weight_decay: float = 0.0) -> Any:
    return 5 * eps * lr * (np.abs(grad) + weight_decay * np.abs(weights))


@op(
    reference=lambda weights, grad, lr=1e-3, weight_decay=0.0: weights * (1 - lr * weight_decay) - lr * grad,
    accuracy=Accuracy("2 ULP, plus 5 eps of the magnitudes of the change's terms", 2, _sgd_slack),
    ggml=("OPT_STEP_SGD",),
    cases=[
        case(_state(3, 37), ordinary(3, 37), lr=0.3, weight_decay=0.2),
        case(_state(2, 32), ordinary(2, 32), lr=literal(0.25, "float32")),
        case(_state(), ordinary()),
    ],
    rejects=[
        case(_state(3), data(2)),
        case(_state(3), data(3), lr=-1.0),
        case(_state(3), data(3), lr=data(1)),
        case(data(3), data(3)).raises(ArgumentTypeError),
    ],
)
def opt_step_sgd(weights: State, grad: Tensor, *, lr: Tensor | float = 1e-3, weight_decay: float = 0.0) -> Tensor:
    """Set `weights` to `weights * (1 - lr * weight_decay) - lr * grad`, and return `weights.value`.

    Give an `lr` that changes as a tensor with no axes, so that each step replays the same plan.
    """
    wide = _computed_in(grad, weights=weights)
    update_in_place(
        _sgd, wide, [weights], grad, _changing("lr", lr, wide), _setting("weight_decay", weight_decay, wide)
    )
    return weights.value


def _adamw(weight: Value, m: Value, v: Value, grad: Value, *settings: Value) -> Sequence[Value]:
    lr, decay, eps, keep_m, take_m, scale_m, keep_v, take_v, scale_v = settings
    m = m * keep_m + grad * take_m
    v = v * keep_v + grad * grad * take_v
    return weight - lr * (m * scale_m / (math.sqrt(v * scale_v) + eps) + decay * weight), m, v


def _bias_correction(step: Value, log_beta: Value) -> Value:
    """Adam's bias correction, 1 / (1 - beta^step)."""
    return -1.0 / math.expm1(ir.where(step < 1.0, 1.0, step) * log_beta)


def _moments(
    grad: Array, m: Array, v: Array, step: Any, betas: Any = (0.9, 0.999), eps: float = 1e-8
) -> tuple[Any, Any, Any]:
    """The direction of the step, and the new moments."""
    m = betas[0] * m + (1 - betas[0]) * grad
    v = betas[1] * v + (1 - betas[1]) * grad**2
    first, second = (-np.expm1(np.maximum(step, 1) * np.log(beta)) for beta in betas)
    return m / first / (np.sqrt(v / second) + eps), m, v


def _adamw_reference(weights: Array, *args: Any, lr: Any = 1e-3, weight_decay: float = 1e-2, **rest: Any) -> Any:
    direction, m, v = _moments(*args, **rest)
    return weights * (1 - lr * weight_decay) - lr * direction, m, v


def _adamw_slack(
    unit: float,
    weights: Array,
    grad: Array,
    m: Array,
    *args: Any,
    lr: Any = 1e-3,
    weight_decay: float = 1e-2,
    **rest: Any,
) -> Any:
    direction, m, v = _moments(np.abs(grad), np.abs(m), *args, **rest)
    return 24 * unit * lr * (direction + weight_decay * np.abs(weights)), 2 * unit * m, 2 * unit * v


def _adamw_operands(*shape: int, moments: str | None = None) -> tuple[Data, ...]:
    return _state(*shape), ordinary(*shape), _state(*shape, dtype=moments), _state(*shape, within=(0, 2), dtype=moments)


@op(
    reference=_adamw_reference,
    accuracy=Accuracy(
        "2 ULP, plus 24 eps of the magnitudes of the change's terms, or 2 eps of a moment's terms", 2, _adamw_slack
    ),
    ggml=("OPT_STEP_ADAMW",),
    cases=[
        case(*_adamw_operands(3, 37), 3, lr=0.3, betas=(0.8, 0.95), eps=0.01, weight_decay=0.2),
        case(*_adamw_operands(2, 32, moments="float32"), literal(1, "int32"), lr=literal(0.5, "float32")).only(
            "float32", "bfloat16"
        ),
        case(*_adamw_operands(3), literal(0, "int32")).only("float32"),
        case(*_adamw_operands(), 10**6, betas=(0.0, 0.999)).only("float32"),
    ],
    rejects=[
        case(*_adamw_operands(3), 0),
        case(*_adamw_operands(3), 1, betas=(0.9, 1.0)),
        case(*_adamw_operands(3), 1, betas=(0.9,)),
        case(*_adamw_operands(3)[:3], _state(2), 1),
        case(*_adamw_operands(3)[:3], data(3), 1).raises(ArgumentTypeError),
    ],
)
def opt_step_adamw(
    weights: State,
    grad: Tensor,
    m: State,
    v: State,
    step: Tensor | int,
    *,
    lr: Tensor | float = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> tuple[Tensor, Tensor, Tensor]:
    """One step of AdamW, as PyTorch's. It updates three different states, and returns their values.

    `m` and `v` are the running means of `grad` and of its square, and start as zeros. `step` counts from 1.
    Give it, and an `lr` that changes, as tensors with no axes, so that each step replays the same plan.
    Such a `step` is not checked, and below 1 it counts as 1.
    """
    wide = _computed_in(grad, weights=weights, m=m, v=v)
    require(isinstance(step, Tensor) or integer("step", step) >= 1, f"step is {step}, and must be at least 1")
    fits = isinstance(betas, Sequence) and len(betas) == 2 and all(0 <= real("each of betas", x) < 1 for x in betas)
    require(fits, f"betas is {betas}, and must be two numbers in [0, 1)")
    settings = [_changing("lr", lr, wide), _setting("weight_decay", weight_decay, wide), _setting("eps", eps, wide)]
    steps = _changing("step", step, wide)
    for beta in betas:
        settings += [primitives.number(weight, wide) for weight in (beta, 1 - beta)]
        log_beta = log(beta) if beta else -inf
        if isinstance(steps, Tensor):
            settings.append(apply(_bias_correction, wide, steps, log_beta))
        else:
            settings.append(primitives.number(-1 / expm1(steps.value * log_beta), wide))
    update_in_place(_adamw, wide, [weights, m, v], grad, *settings)
    return weights.value, m.value, v.value
