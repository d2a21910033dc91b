"""What the state-space and linear-attention operators share: argument rules, the call, the reference and the bound."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.ir.types import arithmetic_type
from opwright.kernels.recurrence.problem import Rule
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array
from opwright.ops.helpers.rules import accept, float_type, in_type, integer, require
from opwright.schedules.recurrence import recur
from opwright.tensors.dtypes import promote
from opwright.tensors.tensor import Tensor, broadcast_to

MAX_KEYS = 1024


def working_type(dtype: DType, state: Tensor) -> DType:
    return arithmetic_type(promote([dtype, float_type(state=state)]))


def shaped(name: str, x: Tensor, axes: str, *extents: int | None) -> tuple[int, ...]:
    """Require these extents, where None allows any, and return the shape. `axes` names them for the message."""
    fits = x.ndim == len(extents) and all(wanted in (None, found) for wanted, found in zip(extents, x.shape))
    wanted = ", ".join(axis if n is None else f"{axis} = {n}" for axis, n in zip(axes.split(), extents))
    require(fits, f"{name} has shape {x.shape}, and must be [{wanted}]")
    return x.shape


def divides(name: str, what: str, count: int, total: int) -> None:
    require(
        count == total or (count > 0 and total % count == 0), f"{name} has {count} {what}, which must divide {total}"
    )


def initial_state(state: Tensor | None, axes: str, shape: tuple[int, ...], dtype: DType, beside: Tensor) -> Tensor:
    if state is None:
        return zeros(shape, dtype=arithmetic_type(dtype), device=beside.device)
    accept("state", state, FLOATS)
    shaped("state", state, axes, *shape)
    return state


def run_recurrence(
    state: Tensor,
    dtype: DType,
    *,
    scale: float = 1.0,
    snapshots: int | None = None,
    keys_first: bool = False,
    tiled: bool = False,
    **terms: Tensor,
) -> tuple[Tensor, Tensor]:
    """The output in `dtype`, and the new state in the old state's dtype. `Rule` explains the terms."""
    slots = 1 if snapshots is None else integer("snapshots", snapshots)
    keys = state.shape[-2 if keys_first else -1]
    require(slots > 0, f"snapshots must be positive, not {snapshots}")
    require(0 < keys <= MAX_KEYS, f"the state's {keys} elements for each value must be from 1 to {MAX_KEYS}")
    shape = terms["v"].shape
    states = state.shape if snapshots is None else (slots, *state.shape)
    if 0 in shape:
        kept = primitives.convert(broadcast_to(state, states), state.dtype)
        return zeros(shape, dtype=dtype, device=state.device), kept
    rule = Rule(tuple(terms), keys_first, tiled)
    out, new = recur(rule, state, terms, scale, slots, working_type(dtype, state))
    return in_type(out, dtype), in_type(new.reshape(states), float_type(state=state))


class Steps(NamedTuple):
    """A recurrence for the reference. The state is [sequences, heads, keys, values], and a token makes it
    `(diag(decay) + outer(b, a)) @ state + outer(k, v)`. The terms are [sequences, tokens, heads, dim]."""

    q: Array
    k: Array
    v: Array
    decay: Array
    state: Array | None
    a: Array | None = None
    b: Array | None = None
    #: RWKV-6's: the output then reads the state before the token, plus this times the token's `outer(k, v)`.
    bonus: Array | None = None
    keys_first: bool = True
    snapshots: int | None = None

    def states(self) -> Iterator[Array]:
        """Before the first token, and after each."""
        sequences, tokens, heads, values = self.v.shape
        state = np.zeros((sequences, heads, self.k.shape[-1], values))
        if self.state is not None:
            state = self.state if self.keys_first else self.state.swapaxes(-1, -2)
        yield state
        for t in range(tokens):
            moved = 0 if self.a is None or self.b is None else self.b[:, t, ..., None] * _dot(self.a[:, t], state)
            state = self.decay[:, t, ..., None] * state + moved + self.update(t)
            yield state

    def update(self, t: int) -> Any:
        """`outer(k, v)` of token t."""
        return self.k[:, t, :, :, None] * self.v[:, t, :, None, :]

    def state_read(self, t: int, states: list[Array]) -> Any:
        """The state that token t's query is applied to."""
        return states[t + 1] if self.bonus is None else states[t] + self.bonus[..., None] * self.update(t)

    def results(self) -> tuple[Array, Array]:
        states = list(self.states())
        out = np.zeros_like(self.v)
        for t in range(out.shape[1]):
            out[:, t] = _dot(self.q[:, t], self.state_read(t, states))[..., 0, :]
        return out, self._returned(states)

    def errors(self) -> tuple[Array, Array]:
        """Bounds on the results' errors for a unit roundoff of 1, by the norm of each column of the state."""
        states = list(self.states())
        out = np.zeros_like(self.v)
        errors = [np.zeros_like(states[0][..., :1, :])]
        for t in range(out.shape[1]):
            gain = np.abs(self.decay[:, t]).max(-1)[..., None, None]
            read = 0.0
            if self.a is not None and self.b is not None:
                a, b = self.a[:, t, :, None, :], self.b[:, t, ..., None]
                gain = np.linalg.norm(self.decay[:, t, ..., None] * np.eye(a.shape[-1]) + b * a, 2, (-2, -1), True)
                read = _norm(b) * (np.abs(a) @ np.abs(states[t]))
            errors.append(gain * errors[-1] + np.maximum(gain, 1) * _norm(states[t]) + _norm(self.update(t)) + read)
            column = (errors[-1] if self.bonus is None else errors[-2]) + _norm(self.state_read(t, states))
            out[:, t] = (_norm(self.q[:, t, ..., None]) * column)[..., 0, :]
        return out, self._returned([np.broadcast_to(error, states[0].shape) for error in errors])

    def _returned(self, states: list[Array]) -> Array:
        latest = np.stack([states[max(len(states) - 1 - back, 0)] for back in range(self.snapshots or 1)])
        latest = latest if self.keys_first else latest.swapaxes(-1, -2)
        return latest[0] if self.snapshots is None else latest


def _dot(row: Array, state: Array) -> Any:
    return row[..., None, :] @ state


def _norm(state: Array) -> Any:
    return np.linalg.norm(state, axis=-2, keepdims=True)


def judged_by(steps: Callable[..., Steps]) -> dict[str, Any]:
    """The reference and the bound of an operator, given what turns its arguments into `Steps`."""

    def slack(eps: float, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
        return tuple(8 * eps * error for error in steps(*args, **kwargs).errors())

    text = "8 eps of the norms of each token's terms, carried on as the state is"
    return {"reference": lambda *args, **kwargs: steps(*args, **kwargs).results(), "accuracy": Accuracy(text, 0, slack)}
