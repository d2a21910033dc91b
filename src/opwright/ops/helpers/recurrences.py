"""What the state-space and linear-attention operators share: argument rules, the call, the reference and the bound."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType
from opwright.ir.types import arithmetic_type
from opwright.kernels.recurrence.problem import Rule
from opwright.ops.creation import zeros
from opwright.ops.definition import FLOATS, Accuracy, Array, Fast
from opwright.ops.helpers.rules import accept, as_indices, float_type, in_type, integer, require
from opwright.ops.indexing import gather, write_rows
from opwright.schedules.recurrence import recur
from opwright.tensors.dtypes import promote
from opwright.tensors.state import State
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
    require(slots > 0, f"snapshots must be positive, not {snapshots}")
    _check_keys(state.shape[-2 if keys_first else -1])
    shape = terms["v"].shape
    states = state.shape if snapshots is None else (slots, *state.shape)
    if 0 in shape:
        kept = primitives.convert(broadcast_to(state, states), state.dtype)
        return zeros(shape, dtype=dtype, device=state.device), kept
    rule = Rule(tuple(terms), keys_first, tiled)
    out, new = recur(rule, state, terms, scale, slots, working_type(dtype, state))
    return in_type(out, dtype), in_type(new.reshape(states), float_type(state=state))


def slot_pool(state: object, axes: str, *extents: int) -> State:
    """A state whose first axis counts slots. `axes` names the others, which must have these extents."""
    if not isinstance(state, State):
        raise ArgumentTypeError(f"with slots, state must be an ow.State, not {type(state).__name__}")
    count = shaped("state", state.value, f"slots {axes}", None, *extents)[0]
    require(count > 0, f"state has shape {state.shape}, and must have at least one slot")
    return state


def slot_pair(slots: Any, x: Tensor) -> list[Tensor]:
    """The slot to read and the slot to write, for each sequence of `x`."""
    if not isinstance(slots, tuple | list) or len(slots) != 2:
        raise ArgumentTypeError(f"slots must be a pair of the slots to read and to write, not {slots!r:.80}")
    return [for_each_sequence("slots", each, x) for each in slots]


def for_each_sequence(name: str, integers: Any, x: Tensor) -> Tensor:
    found = as_indices(name, integers, x)
    shaped(name, found, "sequences", x.shape[0])
    return found


def copy_slots(pool: State, slots: Sequence[Tensor]) -> None:
    """What a step of no tokens does."""
    write_rows(pool, gather(pool.value, slots[0], mode="zero"), slots[1], mode="drop")


def slots_read(pool: Array, slots: Array) -> Any:
    """For references: each sequence's state."""
    inside = (slots >= 0) & (slots < len(pool))
    states = pool[slots * inside]
    states[~inside] = 0
    return states


def slots_written(pool: Array, slots: Array, states: Array) -> Array:
    """For references: the pool with each sequence's new state."""
    inside = (slots >= 0) & (slots < len(pool))
    pool = pool.copy()
    pool[slots[inside]] = states[inside]
    return pool


def run_in_slots(
    pool: State, slots: Sequence[Tensor], dtype: DType, *, scale: float, tiled: bool, **terms: Tensor
) -> Tensor:
    """As `run_recurrence`, from each sequence's first slot of a pool to its second. Returns the output alone."""
    _check_keys(pool.shape[-1])
    shape = terms["v"].shape
    if 0 in shape:
        copy_slots(pool, slots)
        return zeros(shape, dtype=dtype, device=pool.value.device)
    rule = Rule(tuple(terms), tiled=tiled)
    return in_type(recur(rule, pool.value, terms, scale, 0, working_type(dtype, pool.value), slots)[0], dtype)


def _check_keys(keys: int) -> None:
    require(0 < keys <= MAX_KEYS, f"the state's {keys} elements for each value must be from 1 to {MAX_KEYS}")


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
    #: Each sequence's slot to read and its slot to write, if the state is a pool of slots.
    slots: tuple[Array, Array] | None = None

    def states(self) -> Iterator[Array]:
        """Before the first token, and after each."""
        sequences, tokens, heads, values = self.v.shape
        state = np.zeros((sequences, heads, self.k.shape[-1], values))
        if self.state is not None:
            state = self.state if self.keys_first else self.state.swapaxes(-1, -2)
        if self.slots is not None:
            state = slots_read(state, self.slots[0])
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
        return out, self._returned(states, 1)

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
        return out, self._returned([np.broadcast_to(error, states[0].shape) for error in errors], 0)

    def _returned(self, states: list[Array], unwritten: float) -> Array:
        """A pool's slots that are not written are multiplied by `unwritten`."""
        latest = np.stack([states[max(len(states) - 1 - back, 0)] for back in range(self.snapshots or 1)])
        latest = latest if self.keys_first else latest.swapaxes(-1, -2)
        if self.slots is not None and self.state is not None:
            return slots_written(self.state * unwritten, self.slots[1], latest[0])
        return latest[0] if self.snapshots is None else latest


def _dot(row: Array, state: Array) -> Any:
    return row[..., None, :] @ state


def _norm(state: Array) -> Any:
    return np.linalg.norm(state, axis=-2, keepdims=True)


def judged_by(steps: Callable[..., Steps], chunkwise: bool = False) -> dict[str, Any]:
    """The reference and the bound of an operator, given what turns its arguments into `Steps`.

    A `chunkwise` operator has a fast mode, in which it multiplies chunks of tokens on tensor cores.
    """

    def slack(eps: float, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
        return tuple(8 * eps * error for error in steps(*args, **kwargs).errors())

    def fast_slack(dtypes: Sequence[str], *args: Any, **kwargs: Any) -> tuple[Array, ...]:
        return slack(0.0 if "float64" in dtypes else 2.0**-16, *args, **kwargs)

    text = "8 eps of the norms of each token's terms, carried on as the state is"
    fast = Fast("the same is added with an eps of 2^-16, except in float64", fast_slack) if chunkwise else None
    accuracy = Accuracy(text, 0, slack, fast=fast)
    return {"reference": lambda *args, **kwargs: steps(*args, **kwargs).results(), "accuracy": accuracy}
