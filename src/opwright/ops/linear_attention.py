"""Linear attention: each head keeps a matrix of keys by values in place of a cache."""

from typing import Any

import numpy as np

from opwright.errors import ArgumentTypeError
from opwright.ir import math
from opwright.ops.definition import Array, Case, Data, Random, case, data, literal, op, ordinary
from opwright.ops.helpers.pointwise import apply
from opwright.ops.helpers.recurrences import (
    Steps,
    divides,
    initial_state,
    judged_by,
    run_in_slots,
    run_recurrence,
    shaped,
    slot_pair,
    slot_pool,
    working_type,
)
from opwright.ops.helpers.rules import Indices, flag, float_type, real, require
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor

_BY_KEY = "sequences tokens heads keys"
_BY_VALUE = "sequences tokens heads values"
_KEYS_FIRST = "sequences heads keys values"
_VALUES_FIRST = "sequences heads values keys"


def _sizes(v: Tensor, **by_key: Tensor) -> tuple[int, int, int, int]:
    """Sequences, heads, keys and values."""
    sequences, tokens, heads, values = shaped("v", v, _BY_VALUE, None, None, None, None)
    keys = None
    for name, x in by_key.items():
        keys = shaped(name, x, _BY_KEY, sequences, tokens, heads, keys)[-1]
    return sequences, heads, keys or 0, values


def _scale(scale: float | None, keys: int) -> float:
    return float(max(keys, 1) ** -0.5) if scale is None else real("scale", scale)


def _decays(*shape: int) -> Data:
    return data(*shape, within=(0.5, 1))


def _unit(*shape: int) -> Data:
    def values(rng: Random, shape: tuple[int, ...]) -> Any:
        rows = rng.normal(size=shape)
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

    return data(*shape, values=values)


def _gated(*by_key: int, values: int, state: str | None = None, **options: Any) -> Case:
    sequences, _, heads, keys = by_key
    v = ordinary(*by_key[:-1], values)
    first = ordinary(sequences, heads, keys, values, dtype=state)
    return case(ordinary(*by_key), ordinary(*by_key), v, _decays(*by_key), state=first, **options)


def _gated_steps(q: Array, k: Array, v: Array, decay: Array, state: Any = None, *, scale: Any = None) -> Steps:
    return Steps(q * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale), k, v, decay, state)


@op(
    **judged_by(_gated_steps),
    ggml=("GATED_LINEAR_ATTN",),
    cases=[
        _gated(2, 9, 2, 64, values=64),
        _gated(1, 1, 3, 128, values=128, state="float32", scale=0.3),
        case(ordinary(3, 2, 1, 5), ordinary(3, 2, 1, 5), ordinary(3, 2, 1, 7), _decays(3, 2, 1, 5)),
        _gated(2, 0, 1, 4, values=3),
        _gated(1, 19, 2, 16, values=6).only("float32"),
    ],
    rejects=[
        case(ordinary(1, 2, 1, 4), ordinary(1, 2, 1, 3), ordinary(1, 2, 1, 4), ordinary(1, 2, 1, 4)),
        case(ordinary(2, 1, 4), ordinary(2, 1, 4), ordinary(2, 1, 4), ordinary(2, 1, 4)),
        case(
            ordinary(1, 2, 1, 4), ordinary(1, 2, 1, 4), ordinary(1, 2, 1, 3), ordinary(1, 2, 1, 4), ordinary(1, 1, 3, 4)
        ),
        _gated(1, 1, 1, 1025, values=1),
        _gated(1, 1, 1, 4, values=4, state="int32").raises(ArgumentTypeError),
    ],
)
def gated_linear_attn(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, state: Tensor | None = None, *, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Gated linear attention. Returns the output, which has the shape of `v`, and the state after the last token.

    `q`, `k` and `decay` are [sequences, tokens, heads, keys], with up to 1,024 keys, and `v` is
    [sequences, tokens, heads, values]. `state` is [sequences, heads, keys, values] and keeps its dtype; without it
    the state starts as float32 zeros. The scale defaults to `1 / sqrt(keys)`. For each token and head:

        state = decay[:, None] * state + outer(k, v)
        output = scale * q @ state
    """
    dtype = float_type(q=q, k=k, v=v, decay=decay)
    sizes = _sizes(v, q=q, k=k, decay=decay)
    state = initial_state(state, _KEYS_FIRST, sizes, dtype, v)
    return run_recurrence(state, dtype, scale=_scale(scale, sizes[2]), keys_first=True, q=q, k=k, v=v, decay=decay)


def _wkv6(*by_key: int, values: int) -> Case:
    gated = _gated(*by_key, values=values)
    return case(*gated.args, ordinary(*by_key[2:]), **gated.kwargs)


@op(
    **judged_by(lambda r, k, v, decay, bonus, state=None: Steps(r, k, v, decay, state, bonus=bonus)),
    ggml=("RWKV_WKV6",),
    cases=[
        _wkv6(2, 7, 3, 64, values=64),
        _wkv6(1, 1, 2, 32, values=32),
        _wkv6(1, 515, 8, 16, values=16).only("float32"),
    ],
    rejects=[
        case(*[ordinary(1, 2, 3, 4)] * 4, ordinary(4)),
        case(*[ordinary(1, 2, 3, 4)] * 4, None).raises(ArgumentTypeError),
    ],
)
def rwkv_wkv6(
    r: Tensor, k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """RWKV-6's time mixing. Returns the output, which has the shape of `v`, and the state after the last token.

    `bonus` is [heads, keys], and the others are as in `gated_linear_attn`, with `r` for `q`. `decay` is the factor
    itself, not its logarithm. For each token and head:

        output = r @ (state + bonus[:, None] * outer(k, v))
        state = decay[:, None] * state + outer(k, v)
    """
    dtype = float_type(r=r, k=k, v=v, decay=decay, bonus=bonus)
    sizes = _sizes(v, r=r, k=k, decay=decay)
    bonus = bonus.reshape(1, 1, *shaped("bonus", bonus, "heads keys", *sizes[1:3]))
    state = initial_state(state, _KEYS_FIRST, sizes, dtype, v)
    return run_recurrence(state, dtype, keys_first=True, q=r, k=k, v=v, decay=decay, bonus=bonus)


def _wkv7(*by_key: int, values: int, decays: tuple[float, float] = (0.5, 1)) -> Case:
    """Over many tokens the decays must be small enough that the state contracts, or the bound grows without limit."""
    sequences, _, heads, keys = by_key
    v = ordinary(*by_key[:-1], values)
    low_rank = (_unit(*by_key), data(*by_key, within=(-0.5 * keys**-0.5, keys**-0.5)))
    return case(
        ordinary(*by_key),
        ordinary(*by_key),
        v,
        data(*by_key, within=decays),
        *low_rank,
        ordinary(sequences, heads, values, keys),
    )


@op(
    **judged_by(lambda r, k, v, decay, a, b, state=None: Steps(r, k, v, decay, state, a, b, keys_first=False)),
    ggml=("RWKV_WKV7",),
    cases=[
        _wkv7(2, 7, 3, 64, values=64),
        _wkv7(3, 1, 2, 9, values=6),
        _wkv7(1, 5, 2, 16, values=8).only("float32"),
        _wkv7(1, 515, 4, 8, values=32, decays=(0.2, 0.5)).only("float32"),
    ],
    rejects=[
        case(*[ordinary(1, 2, 3, 4)] * 5, ordinary(1, 2, 3, 5)),
        case(*[ordinary(1, 2, 3, 4)] * 6, ordinary(3, 4, 4)),
    ],
)
def rwkv_wkv7(
    r: Tensor, k: Tensor, v: Tensor, decay: Tensor, a: Tensor, b: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """RWKV-7's time mixing. Returns the output, which has the shape of `v`, and the state after the last token.

    `v` is [sequences, tokens, heads, values], and the other terms are [sequences, tokens, heads, keys], with up to
    1,024 keys. `state` is [sequences, heads, values, keys] and keeps its dtype; without it the state starts as float32
    zeros. `decay` is the factor itself, not its logarithm. For each token and head:

        state = state * decay + outer(v, k) + outer(state @ a, b)
        output = state @ r
    """
    dtype = float_type(r=r, k=k, v=v, decay=decay, a=a, b=b)
    sequences, heads, keys, values = _sizes(v, r=r, k=k, decay=decay, a=a, b=b)
    state = initial_state(state, _VALUES_FIRST, (sequences, heads, values, keys), dtype, v)
    return run_recurrence(state, dtype, q=r, k=k, v=v, decay=decay, a=a, b=b)


def _delta_steps(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Any = None,
    *,
    scale: Any = None,
    snapshots: Any = None,
    interleaved: bool = False,
    slots: Any = None,
) -> Steps:
    def for_each_head(x: Array) -> Array:
        x = np.repeat(x, v.shape[0] // max(x.shape[0], 1), 0)
        copies = v.shape[2] // max(x.shape[2], 1)
        return np.repeat(x, copies, 2) if interleaved else np.tile(x, (copies, 1))

    q = for_each_head(q) * (q.shape[-1] ** -0.5 if scale is None else scale)
    k = for_each_head(k)
    decay = np.exp(g if g.ndim == 4 else g[..., None])
    written = beta[..., None] * k
    return Steps(q, written, v, decay, state, -k * decay, written, keys_first=False, snapshots=snapshots, slots=slots)


def _delta(by_key: tuple[int, ...], by_value: tuple[int, ...], each_key: bool = False, **options: Any) -> Case:
    sequences, tokens, heads, values = by_value
    keys = by_key[-1]
    g = data(*by_value[:3], *[keys] * each_key, within=(-1, 0))
    beta = data(sequences, tokens, heads, within=(0, 1))
    state = ordinary(sequences, heads, values, keys)
    return case(ordinary(*by_key), _unit(*by_key), ordinary(*by_value), g, beta, state, **options)


def _delta_in_slots(tokens: int, read: list[int], write: list[int], dims: int = 32, **options: Any) -> Case:
    *terms, state = _delta((len(read), tokens, 1, dims), (len(read), tokens, 2, dims)).args
    pool = data(5, *state.shape[1:], special=False, state=True)
    return case(*terms, pool, slots=(literal(read, "int32"), literal(write, "int32")), **options)


def _delta_prompt(g: Data, alike: bool = False) -> Case:
    """Several chunks of tokens. Keys that are `alike` make each token undo most of what the one before it wrote."""

    def keys(rng: Random, shape: tuple[int, ...]) -> Any:
        rows = rng.normal(size=shape) + 30 * alike * rng.normal(size=shape[-1])
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

    by_key = (*g.shape[:2], 1, 64)
    q, _, v, _, *rest = _delta(by_key, (*g.shape, 32)).args
    return case(q, data(*by_key, values=keys), v, g, *rest, interleaved=True).only("float32")


@op(
    **judged_by(_delta_steps, chunkwise=True),
    ggml=("GATED_DELTA_NET",),
    cases=[
        _delta((1, 6, 2, 128), (1, 6, 4, 128)),
        _delta((1, 1, 2, 64), (1, 1, 2, 64), each_key=True),
        _delta((2, 3, 2, 16), (4, 3, 2, 16), each_key=True, snapshots=3),
        _delta((2, 2, 2, 20), (2, 2, 6, 3), interleaved=True, scale=0.5, snapshots=4),
        _delta((1, 19, 1, 12), (1, 19, 2, 4), snapshots=4).only("float32"),
        _delta((1, 515, 2, 16), (1, 515, 4, 32)).only("float32"),
        _delta((1, 70, 2, 128), (1, 70, 4, 128)).only("float32", "bfloat16"),
        _delta_prompt(data(2, 200, 2, within=(-0.01, 0)), alike=True),
        _delta_prompt(data(2, 200, 2, values=lambda rng, shape: -np.exp(rng.uniform(-12, 6, shape)))),
        _delta_in_slots(1, [3, -1, 0, 0], [3, 4, 5, 1]),
        _delta_in_slots(3, [1, 7], [1, -1], dims=5),
        _delta_in_slots(40, [2, 5, 0], [2, 1, -1]).only("float32", "float16"),
        _delta_in_slots(0, [2, 5], [3, 1]),
    ],
    rejects=[
        _delta((1, 2, 2, 4), (1, 2, 3, 4)),
        _delta((2, 2, 1, 4), (3, 2, 1, 4)),
        _delta((1, 2, 1, 4), (1, 3, 1, 4)),
        _delta((1, 2, 1, 4), (1, 2, 1, 4), snapshots=0),
        case(*[ordinary(1, 2, 3, 4)] * 5),
        _delta((1, 2, 1, 4), (1, 2, 1, 4), snapshots=1.0).raises(ArgumentTypeError),
        _delta_in_slots(1, [0, 1], [0]),
        _delta_in_slots(1, [0], [0], snapshots=2),
        _delta((1, 2, 1, 4), (1, 2, 1, 4), slots=(literal([0], "int32"),) * 2).raises(ArgumentTypeError),
    ],
)
def gated_delta_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | State | None = None,
    *,
    scale: float | None = None,
    snapshots: int | None = None,
    interleaved: bool = False,
    slots: tuple[Indices, Indices] | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule. Returns the output, which has the shape of `v`, and the state after the last token.

    `q` and `k` are [sequences, tokens, heads, keys], with up to 1,024 keys, and `v` is
    [sequences, tokens, heads, values]. `beta` is [sequences, tokens, heads]. So is `g`, or it has a last axis of keys
    too, as in Kimi Delta Attention. `state` is [sequences, heads, values, keys] and keeps its dtype; without it the
    state starts as float32 zeros. The scale defaults to `1 / sqrt(keys)`. For each token and head:

        state = state * exp(g)
        state = state + outer(beta * (v - state @ k), k)
        output = scale * state @ q

    `q` and `k` may have n heads, where n divides those of `v`. Head h then reads their head `h % n`, or with
    `interleaved`, `h // (heads / n)`. Fewer sequences are shared in the second way.

    With `snapshots`, the returned state has a first axis of that extent, and element s is the state s tokens before
    the end. Those from before the first token are the state that was given.

    With `slots=(read, write)`, `state` is an `ow.State` of [slots, heads, values, keys], which is updated in place and
    whose value is returned. Sequence s starts from slot `read[s]` and ends in slot `write[s]`. A slot out of range,
    such as -1, reads as zeros and is not written. If a sequence writes a slot that another one uses, the results of
    both are unspecified.

    A CPU takes a prompt in chunks, and so may a GPU with tensor cores in the fast mode. There a term that is not finite
    may spoil the outputs of its whole chunk of 32 tokens.
    """
    dtype = float_type(q=q, k=k, v=v, g=g, beta=beta)
    sequences, tokens, heads, values = shaped("v", v, _BY_VALUE, None, None, None, None)
    keys = shaped("q", q, _BY_KEY, None, tokens, None, None)[-1]
    shaped("k", k, _BY_KEY, None, tokens, None, keys)
    for name, x in (("q", q), ("k", k)):
        divides(name, "sequences", x.shape[0], sequences)
        divides(name, "heads", x.shape[2], heads)
    shaped("beta", beta, _BY_KEY, sequences, tokens, heads)
    shaped("g", g, _BY_KEY, sequences, tokens, heads, *[keys] * (g.ndim > 3))
    options: dict[str, Any] = {"scale": _scale(scale, keys), "tiled": not flag("interleaved", interleaved)}

    def terms(state: Tensor) -> dict[str, Any]:
        decay = apply(math.exp, working_type(dtype, state), g if g.ndim > 3 else g[..., None])
        return {"q": q, "k": k, "v": v, "decay": decay, "beta": beta[..., None]}

    if slots is not None:
        require(snapshots is None, f"snapshots is {snapshots}, and must be None with slots")
        pool = slot_pool(state, "heads values keys", heads, values, keys)
        return run_in_slots(pool, slot_pair(slots, v), dtype, **options, **terms(pool.value)), pool.value
    if isinstance(state, State):
        raise ArgumentTypeError("state is an ow.State: pass its value, or give slots to update it in place")
    state = initial_state(state, _VALUES_FIRST, (sequences, heads, values, keys), dtype, v)
    return run_recurrence(state, dtype, snapshots=snapshots, **options, **terms(state))
