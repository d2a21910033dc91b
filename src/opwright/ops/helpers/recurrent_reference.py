"""The reference and the bound of the recurrent layers, a step at a time in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.ops.definition import Accuracy, Array


def _logistic(x: Array) -> Any:
    return (1 + np.tanh(x / 2)) / 2


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sigmoid": _logistic,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "leaky_relu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "thresholded_relu": lambda x, alpha=1.0: x * (x > alpha),
    "scaled_tanh": lambda x, alpha=1.0, beta=1.0: alpha * np.tanh(beta * x),
    "hard_sigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "elu": lambda x, alpha=1.0: np.where(x < 0, alpha * np.expm1(x), x),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "softplus": lambda x: np.logaddexp(0, x),
}
_DEFAULTS = {4: ("ifgo", ("sigmoid", "tanh", "tanh")), 3: ("rzn", ("sigmoid", "tanh")), 1: ("h", ("tanh",))}


def _stepper(direction: int, count: int, weights: tuple[Any, ...], options: dict[str, Any]) -> Callable[..., Any]:
    """A function from an input and the states to the next states."""
    gates = options.get("gates", _DEFAULTS[count][0])
    names = options.get("activations", _DEFAULTS[count][1])
    names = names[-len(_DEFAULTS[count][1]) :] if direction else names
    limit = options.get("clip") or np.inf

    def by_gate(array: Any, letters: str) -> dict[str, Any]:
        return dict(zip(letters, [0] * 4 if array is None else np.split(array[direction], len(letters))))

    w, r, wb, rb = (by_gate(each, gates) for each in weights)
    peep = by_gate(options.get("peepholes"), gates.replace("g", ""))

    def act(number: int, x: Array, limit: float = limit) -> Any:
        name, *numbers = [names[number]] if isinstance(names[number], str) else names[number]
        return _FUNCTIONS[name](np.clip(x, -limit, limit), *(float(np.float32(each)) for each in numbers))

    def step(x: Array, h: Array, c: Array) -> Any:
        def total(gate: str, state: Array = h) -> Any:
            return x @ w[gate].T + wb[gate] + state @ r[gate].T + rb[gate]

        if count == 1:
            return act(0, total("h")), c
        if count == 3:
            reset, update = act(0, total("r")), act(0, total("z"))
            after = x @ w["n"].T + wb["n"] + reset * (h @ r["n"].T + rb["n"])
            candidate = act(1, after if options.get("linear_before_reset", True) else total("n", reset * h))
            return candidate + update * (h - candidate), c
        i = act(0, total("i") + peep["i"] * c)
        f = 1 - i if options.get("input_forget") else act(0, total("f") + peep["f"] * c)
        c = f * c + i * act(1, total("g"))
        return act(0, total("o") + peep["o"] * c) * act(2, c, np.inf), c

    return step


def reference(
    count: int,
    x: Array,
    weight: Array,
    recurrent: Array,
    bias: Any = None,
    recurrent_bias: Any = None,
    hidden: Any = None,
    cell: Any = None,
    **options: Any,
) -> tuple[Array, ...]:
    """For a layer of `count` gates."""
    x = x.swapaxes(0, 1) if options.get("batch_first") else x
    steps, batch, _ = x.shape
    directions, _, units = recurrent.shape
    h, c = (np.zeros((directions, batch, units)) + (0 if given is None else given) for given in (hidden, cell))
    lengths = np.full(batch, steps) if options.get("lengths") is None else options["lengths"]
    y = np.zeros((steps, batch, directions, units))
    for direction in range(directions):
        step = _stepper(direction, count, (weight, recurrent, bias, recurrent_bias), options)
        for time in range(steps)[:: -1 if direction or options.get("reverse") else 1]:
            live = time < lengths
            h[direction, live], c[direction, live] = step(x[time, live], h[direction, live], c[direction, live])
            y[time, live, direction] = h[direction, live]
    y = y.reshape(steps, batch, directions * units)  # type: ignore[assignment]
    return (y.swapaxes(0, 1) if options.get("batch_first") else y, h, c)[: 3 if count == 4 else 2]


def _slack(eps: float, x: Array, weight: Array, recurrent: Array, *args: Any, **options: Any) -> float:
    terms = x.shape[-1] + recurrent.shape[-1]
    sizes = np.max(np.abs(x) @ np.abs(weight).reshape(len(weight) * weight.shape[1], x.shape[-1]).T, initial=0)
    return float(2 * (8 + 2 * np.sqrt(terms)) * eps * (1 + sizes + np.max(np.abs(recurrent).sum(-1), initial=0)))


ACCURACY = Accuracy(
    "2 (8 + 2 sqrt(terms)) eps of 1 plus the largest sum of a gate's terms' magnitudes, for finite inputs, states"
    " near 1 or below, and weights under which a step does not amplify the errors of earlier ones",
    slack=_slack,
)
