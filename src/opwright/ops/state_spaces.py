"""Mamba's selective scan, and the short convolution that comes before it."""

from typing import Any, Literal

import numpy as np

from opwright.errors import ArgumentTypeError, OutOfRangeError
from opwright.ir import math
from opwright.ops.activations import silu, silu_formula, softplus
from opwright.ops.creation import zeros
from opwright.ops.definition import Accuracy, Array, Case, case, data, literal, op, ordinary
from opwright.ops.helpers.pointwise import apply
from opwright.ops.helpers.recurrences import (
    Steps,
    copy_slots,
    divides,
    for_each_sequence,
    initial_state,
    judged_by,
    run_recurrence,
    shaped,
    slot_pair,
    slot_pool,
    slots_read,
    slots_written,
    working_type,
)
from opwright.ops.helpers.rules import Indices, as_indices, choice, float_type, in_type, require
from opwright.ops.indexing import gather
from opwright.schedules.conv_causal import causal_conv1d, causal_conv1d_in_slots
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor, broadcast_to

_STATE = "sequences heads dim size"
_MOST_TAPS = 16


def _conv_reference(x: Array, weight: Array) -> Any:
    tokens = x.shape[2] - weight.shape[1] + 1
    return np.einsum("sctk,ck->stc", x[..., np.arange(tokens)[:, None] + np.arange(weight.shape[1])], weight)


def _conv_slack(eps: float, x: Array, weight: Array) -> Any:
    return (weight.shape[1] + 1) * eps * _conv_reference(np.abs(x), np.abs(weight))


@op(
    reference=_conv_reference,
    accuracy=Accuracy("(taps + 1) eps of the sum of the terms' magnitudes", slack=_conv_slack),
    ggml=("SSM_CONV",),
    cases=[
        case(ordinary(2, 48, 4), ordinary(48, 4)),
        case(ordinary(2, 24, 40), ordinary(24, 4)),
        case(ordinary(3, 5, 9), ordinary(5, 3)),
        case(ordinary(1, 6, 50), ordinary(6, 20)),
        case(ordinary(1, 6, 2), ordinary(6, 3)),
        case(ordinary(1, 130, 515), ordinary(130, 4)).only("float32"),
    ],
    rejects=[
        case(ordinary(1, 6, 2), ordinary(6, 4)),
        case(ordinary(1, 6, 4), ordinary(5, 4)),
        case(ordinary(6, 4), ordinary(6, 4)),
        case(ordinary(1, 6, 4), ordinary(6, 0)),
        case(ordinary(1, 6, 4, dtype="int32"), ordinary(6, 4)).raises(ArgumentTypeError),
    ],
)
def ssm_conv(x: Tensor, weight: Tensor) -> Tensor:
    """Filter each channel along the tokens: `out[s, t, c] = sum(x[s, c, t : t + taps] * weight[c])`.

    `weight` is [channels, taps]. `x` is [sequences, channels, taps - 1 + tokens], and so starts with the inputs that
    came before. The result is [sequences, tokens, channels].
    """
    dtype = float_type(x=x, weight=weight)
    _, channels, length = shaped("x", x, "sequences channels length", None, None, None)
    taps = shaped("weight", weight, "channels taps", channels, None)[1]
    require(0 < taps <= length + 1, f"weight has {taps} taps, and x of shape {x.shape} allows 1 to {length + 1}")
    return causal_conv1d(x, weight, dtype)


def _update_reference(
    x: Array, weight: Array, state: Array, slots: Any, *, lengths: Any = None, activation: Any = None
) -> tuple[Array, Array]:
    sequences, tokens, _ = x.shape
    lengths = np.full(sequences, tokens) if lengths is None else np.clip(lengths, 0, tokens)
    joined = np.concatenate([slots_read(state, slots[0]), x], 1)
    out = _conv_reference(joined.swapaxes(1, 2), weight)
    out = silu.definition.reference(out) if activation else out
    out[np.arange(tokens) >= lengths[:, None]] = 0
    last = joined[np.arange(sequences)[:, None], lengths[:, None] + np.arange(state.shape[1])]
    return out, slots_written(state, slots[1], last)


def _update_slack(
    eps: float, x: Array, weight: Array, state: Array, slots: Any, *, lengths: Any = None, activation: Any = None
) -> tuple[Array, Array]:
    terms = _update_reference(np.abs(x), np.abs(weight), np.abs(state), slots, lengths=lengths)[0]
    return (weight.shape[1] + (9 if activation else 1)) * eps * terms, np.zeros_like(state)


def _update(tokens: int, channels: int, taps: int, read: list[int], write: list[int], **options: Any) -> Case:
    pool = data(5, max(taps - 1, 0), channels, special=False, state=True)
    slots = (literal(read, "int32"), literal(write, "int32"))
    return case(ordinary(len(read), tokens, channels), ordinary(channels, taps), pool, slots, **options)


@op(
    reference=_update_reference,
    accuracy=Accuracy("(taps + 1) eps of the sum of the terms' magnitudes, and 8 more with SiLU", slack=_update_slack),
    cases=[
        _update(1, 48, 4, [3, -1, 0, 0], [3, 2, 5, 1], activation="silu"),
        _update(1, 20, 4, [0, 1], [0, 2], lengths=literal([1, 0], "int32")),
        _update(19, 32, 4, [0, 1, 2, 9], [0, 1, 3, 4], lengths=literal([2, -1, 17, 40], "int64"), activation="silu"),
        _update(30, 5, 12, [4], [4]).only("float32"),
        _update(2, 6, 1, [0], [0]).only("float32"),
        _update(0, 6, 3, [2, 5], [3, 1]),
    ],
    rejects=[
        _update(2, 6, 0, [0], [0]),
        _update(2, 6, 17, [0], [0]),
        _update(2, 6, 4, [0, 1], [0]),
        _update(2, 6, 4, [0], [0], lengths=literal([1, 1], "int32")),
        _update(2, 6, 4, [0], [0], activation="relu"),
        case(ordinary(1, 2, 6), ordinary(6, 4), ordinary(1, 3, 6), ([0], [0])).raises(ArgumentTypeError),
    ],
)
def ssm_conv_update(
    x: Tensor,
    weight: Tensor,
    state: State,
    slots: tuple[Indices, Indices],
    *,
    lengths: Indices | None = None,
    activation: Literal["silu"] | None = None,
) -> tuple[Tensor, Tensor]:
    """`ssm_conv` for sequences that arrive in steps. Returns the output, of the shape of `x`, and the state's value.

    `x` is [sequences, tokens, channels], and `weight` is [channels, taps] with up to 16 taps. `state` is
    [slots, taps - 1, channels], holds the inputs that came before, and is updated in place. `slots` is as in
    `gated_delta_net`.

    Only the first `lengths[s]` tokens of sequence s count. The others give zeros, and do not enter the state.
    """
    dtype = float_type(x=x, weight=weight)
    channels = shaped("x", x, "sequences tokens channels", None, None, None)[2]
    taps = shaped("weight", weight, "channels taps", channels, None)[1]
    require(0 < taps <= _MOST_TAPS, f"weight has {taps} taps, and must have 1 to {_MOST_TAPS}")
    pool = slot_pool(state, "taps-1 channels", taps - 1, channels)
    wide = working_type(dtype, pool.value)
    pair = slot_pair(slots, x)
    counts = None if lengths is None else for_each_sequence("lengths", lengths, x)
    if activation is not None:
        choice("activation", activation, ["silu"])
    if x.size == 0:
        copy_slots(pool, pair)
        return zeros(x.shape, dtype=dtype, device=x.device), pool.value
    formula = silu_formula if activation else None
    return causal_conv1d_in_slots(x, weight, pool.value, pair, counts, formula, dtype, wide), pool.value


def _scan_steps(
    x: Array, dt: Array, a: Array, b: Array, c: Array, state: Any = None, *, ids: Any = None, snapshots: Any = None
) -> Steps:
    step = np.logaddexp(dt, 0)[..., None]
    k, q = (np.repeat(term, x.shape[2] // max(term.shape[2], 1), 2) for term in (b, c))
    decay = np.exp(step * (a if a.ndim == 2 else a[:, None]))
    first = state if ids is None else state[ids]
    return Steps(q, k, x * step, decay, first, keys_first=False, snapshots=snapshots)


def _scan(x: tuple[int, ...], groups: int, size: int, each: bool = False, states: int = 0, **options: Any) -> Case:
    sequences, tokens, heads, dim = x
    a = data(x[2], *[size] * each, within=(-1, 0))
    b = ordinary(sequences, tokens, groups, size)
    state = ordinary(states or sequences, heads, dim, size)
    return case(ordinary(*x), ordinary(sequences, tokens, heads), a, b, b, state, **options)


@op(
    **judged_by(_scan_steps),
    ggml=("SSM_SCAN",),
    cases=[
        _scan((2, 9, 4, 16), 2, 128, states=3, ids=literal([2, 0], "int32")),
        _scan((2, 5, 40, 1), 1, 16, each=True),
        _scan((1, 1, 3, 8), 1, 96, states=2, ids=literal([-1], "int64")),
        _scan((3, 4, 6, 3), 3, 5, each=True, snapshots=2),
        _scan((1, 16, 4, 1), 1, 16, each=True).only("float32"),
        _scan((1, 515, 8, 16), 2, 16).only("float32"),
    ],
    rejects=[
        _scan((1, 2, 3, 4), 2, 4),
        _scan((1, 2, 2, 4), 1, 4, states=2),
        _scan((1, 2, 2, 4), 1, 4, states=2, ids=literal([0, 1], "int32")),
        _scan((1, 2, 2, 4), 1, 4, states=2, ids=literal([2], "int32")).raises(OutOfRangeError),
        _scan((1, 2, 2, 4), 1, 4, ids=literal([0], "float32")).raises(ArgumentTypeError),
        case(*_scan((1, 2, 2, 4), 1, 4).args[:5], ids=literal([0], "int32")),
    ],
)
def ssm_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor | None = None,
    *,
    ids: Indices | None = None,
    snapshots: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba's selective scan. Returns the output, which has the shape of `x`, and the state after the last token.

    `x` is [sequences, tokens, heads, dim] and `dt` is [sequences, tokens, heads]. `b` and `c` are
    [sequences, tokens, groups, size], with a size of up to 1,024, and head h reads group `h // (heads / groups)`.
    `a` is [heads] as in Mamba-2, or [heads, size] as in Mamba-1, whose dim is 1. `state` is
    [sequences, heads, dim, size] and keeps its dtype; without it the state starts as float32 zeros. For each token
    and head:

        step = softplus(dt)
        state = state * exp(step * a) + outer(step * x, b)
        output = state @ c

    With `ids`, sequence s starts from `state[ids[s]]`. An id out of range raises `IndexError`, as in `gather`.
    `snapshots` is as in `gated_delta_net`.
    """
    dtype = float_type(x=x, dt=dt, a=a, b=b, c=c)
    sequences, tokens, heads, dim = shaped("x", x, "sequences tokens heads dim", None, None, None, None)
    shaped("dt", dt, "sequences tokens heads", sequences, tokens, heads)
    groups, size = shaped("b", b, "sequences tokens groups size", sequences, tokens, None, None)[2:]
    shaped("c", c, "sequences tokens groups size", *b.shape)
    shaped("a", a, "heads size", heads, *[size] * (a.ndim > 1))
    divides("b", "groups", groups, heads)
    if ids is not None:
        state = _gathered_states(state, as_indices("ids", ids, x), (sequences, heads, dim, size))
    state = initial_state(state, _STATE, (sequences, heads, dim, size), dtype, x)
    wide = working_type(dtype, state)
    step = softplus(in_type(dt, wide))[..., None]
    v = apply(lambda x, step: x * step, wide, x, step)
    if a.ndim == 1:
        decay = apply(lambda step, a: math.exp(step * a), wide, step, a[:, None])
        return run_recurrence(state, dtype, snapshots=snapshots, q=c, k=b, v=v, decay=decay)
    # In Mamba-1 every element of the state has its own decay. The heads of a group then share all else, and run as one.
    merged = (groups, heads // max(groups, 1) * dim)
    v, step = (broadcast_to(term, x.shape).reshape(sequences, tokens, *merged) for term in (v, step))
    rates = broadcast_to(a[:, None], (heads, dim, size)).reshape(*merged, size)
    first = state.reshape(sequences, *merged, size)
    out, new = run_recurrence(first, dtype, snapshots=snapshots, q=c, k=b, v=v, step=step, rates=rates)
    return out.reshape(x.shape), new.reshape(*new.shape[:-4], *state.shape)


def _gathered_states(states: Tensor | None, ids: Tensor, shape: tuple[int, ...]) -> Tensor:
    require(states is not None, "ids needs a state to choose from")
    assert states is not None
    float_type(state=states)
    shaped("state", states, "states heads dim size", None, *shape[1:])
    shaped("ids", ids, "sequences", shape[0])
    return gather(states, ids)
