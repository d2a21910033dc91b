"""Drawing a token from logits, without sorting them.

Tokens race: each scores its weight over an exponential variate of its own, so the winner of any set of them is a fair
draw from that set. A winner that `top_p` rules out leaves the race to the likelier tokens, which is seldom needed.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value, math
from opwright.ir.math.logarithm import log_complement
from opwright.kernels.core.launch import ceil_power
from opwright.kernels.core.sources import At, Source
from opwright.kernels.reduce.row import Row, Term
from opwright.ops.definition import Accuracy, Array, Case, case, data, literal, op
from opwright.ops.helpers.rules import accept, integer, real, require
from opwright.schedules.ordering import LONGEST_ROW, first_positions, position
from opwright.tensors.tensor import Tensor

_LOGITS = ("float32", "float16", "bfloat16")
#: Every `top_k` up to this one selects as many tokens, and so runs the same kernels.
_SHORTLIST = 64
#: A race of n tokens is rerun fewer than ln n times on average, and this often with a chance below 1e-50.
_MOST_RACES = 128


def _logit(x: Value) -> Value:
    return ir.maximum(ir.cast(x, ir.f32), -inf)  # which a NaN gives too


def _scrambled(word: Value) -> Value:
    word = (word ^ (word >> 16)) * ir.cast(0x85EBCA6B, ir.u32)
    word = (word ^ (word >> 13)) * ir.cast(0xC2B2AE35, ir.u32)
    return word ^ (word >> 16)


def _weight(logit: Value, peak: Value, sharpness: Value) -> Value:
    weight = ir.where(logit == peak, 1.0, math.exp_nonpositive((logit - peak) * sharpness))
    return ir.where(logit > -inf, weight, 0.0)


def _score(weight: Value, random: Value, token: Value) -> Value:
    word = _scrambled(_scrambled(random) + (ir.cast(token, ir.u32) + 1) * ir.cast(0x9E3779B9, ir.u32))
    uniform = ir.minimum(ir.mad(ir.cast(ir.cast(word >> 1, ir.i32), ir.f32), 2.0**-31, 2.0**-32), 1 - 2.0**-24)
    return weight / -log_complement(uniform)


def _weights(at: At, x: Source, peaks: Source, sharpness: Value) -> Value:
    return _weight(_logit(x[at]), _logit(peaks[at[0]]), sharpness)


def _scores(at: At, weights: Source, random: Source) -> Value:
    return _score(weights[at], random[at[0]], at[1])


def _better(a: Sequence[Value], b: Sequence[Value]) -> Sequence[Value]:
    """Of two (score, place, sums...), the higher score or else the earlier place, with the sums added."""
    first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return [*(ir.where(first, x, y) for x, y in zip(a[:2], b[:2])), *(x + y for x, y in zip(a[2:], b[2:]))]


def _first_largest(row: Row, x: Source) -> Value:
    return row.reduce(lambda at: (_logit(x[at]), ir.cast(at[1], ir.i32)), _better, (-inf, ir.i32.max))[1]


def _largest(row: Row, x: Source) -> Value:
    return row.max(lambda at: _logit(x[at]))


def _in_nucleus(row: Row, first: Value, top_p: Value, logits: Term, weights: Term, scores: Term) -> Value:
    """The place of the winner once `top_p` has had its say, given that of the first race."""
    winner, running = ir.Variable(first), ir.Variable(True)
    for _ in ir.loop(_MOST_RACES):
        with ir.when(running.value):
            place = winner.value
            logit = logits((*row.index, place))

            def term(at: At, place: Value = place, logit: Value = logit) -> Sequence[Value]:
                ahead = (logits(at) > logit) | ((logits(at) == logit) & (at[1] < place))
                score = ir.where(ahead, scores(at), -1.0)
                weight = weights(at)
                return score, ir.cast(at[1], ir.i32), ir.where(ahead, weight, 0.0), weight

            _, following, ahead, total = row.reduce(term, _better, (-inf, ir.i32.max, 0.0, 0.0))
            ruled_out = (ahead > 0.0) & (ahead >= top_p * total)
            winner.value = ir.where(ruled_out, following, place)
            running.value = ir.any_thread(ruled_out)  # rows that share a group reach its barriers together
    return winner.value


def _nucleus_winner(row: Row, x: Source, weights: Source, scores: Source, first: Source, top_p: Value) -> Value:
    return _in_nucleus(row, first[row.index], top_p, lambda at: _logit(x[at]), weights.__getitem__, scores.__getitem__)


def _listed_winner(
    row: Row, keys: Source, x: Source, random: Source, count: Source, sharpness: Value, top_p: Value | None
) -> Value:
    """The whole draw from a shortlist, which is too short to be worth a launch for each step."""

    def logits(at: At) -> Value:
        return _logit(x[at[0], position(keys[at])])

    def weights(at: At) -> Value:
        return ir.where(at[1] < count[()], _weight(logits(at), peak, sharpness), 0.0)

    def scores(at: At) -> Value:
        return _score(weights(at), random[at[0]], position(keys[at]))

    peak = logits((*row.index, ir.value_of(0)))
    place = row.reduce(lambda at: (scores(at), ir.cast(at[1], ir.i32)), _better, (-inf, ir.i32.max))[1]
    place = place if top_p is None else _in_nucleus(row, place, top_p, logits, weights, scores)
    return ir.where(peak > -inf, position(keys[(*row.index, place)]), 0)


def _draw(x: Tensor, random: Tensor, temperature: float, count: int, top_p: float) -> Tensor:
    sharpness = min(max(1 / temperature, 2.0**-126), 2.0**127)
    if count < x.shape[1]:
        keys = first_positions(x, min(max(_SHORTLIST, ceil_power(count)), x.shape[1]), descending=True)
        operands = (x, random, primitives.number(count, ir.i32), sharpness, top_p if top_p < 1 else None)
        return primitives.rows(_listed_winner, keys, *operands, dtype=ir.i32, reductions=0, keep=False)
    peaks = primitives.rows(_largest, x, dtype=ir.f32, reductions=1, keep=False)
    weights = primitives.indexed(_weights, x.shape, x, peaks, sharpness, dtype=ir.f32)
    scores = primitives.indexed(_scores, x.shape, weights, random, dtype=ir.f32, once=[0])
    places = primitives.rows(_first_largest, scores, dtype=ir.i32, reductions=1, keep=False)
    if top_p == 1:
        return places
    return primitives.rows(_nucleus_winner, x, weights, scores, places, top_p, dtype=ir.i32, reductions=0, keep=False)


def _variates(seed: int, n: int) -> Any:
    def finalise(words: Array) -> Any:  # MurmurHash3's
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            words = (words ^ words >> shift) * factor % 2**32
        return words

    words = finalise(
        (finalise(np.array([seed], np.uint64)) + np.arange(1, n + 1, dtype=np.uint64) * 0x9E3779B9) % 2**32
    )
    return -np.log1p(-(words // 2 + 0.5) / 2**31)


def _reference(logits: Array, random: Array, *, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Any:
    tokens = np.zeros(random.shape, np.int32)
    for at in np.ndindex(random.shape):
        row = np.where(np.isnan(logits[at]), -inf, logits[at])
        order = np.argsort(-row, kind="stable")[: top_k or None]
        if temperature == 0 or row.max() == -inf:
            tokens[at] = order[0]
            continue
        weights = 1.0 * (row[order] == inf) if row.max() == inf else np.exp((row[order] - row.max()) / temperature)
        kept = 1 + np.count_nonzero(np.cumsum(weights)[:-1] < top_p * weights.sum())
        tokens[at] = order[np.argmax((weights / _variates(int(random[at]), len(row))[order])[:kept])]
    return tokens


def _case(*shape: int, **options: Any) -> Case:
    return case(data(*shape), data(*shape[:-1], dtype="uint32", within=(0, 2**32)), **options)


_ODD_ROWS = literal([[-inf, np.nan, -inf, -inf], [np.nan, -inf, 3, np.nan], [0, inf, 9, inf], [2, 2, 2, 2]] * 8)


@op(
    reference=_reference,
    accuracy=Accuracy("the same token, unless two scores, or a sum and top_p, agree to within float32 rounding"),
    dtypes=_LOGITS,
    cases=[
        _case(9, 100, temperature=0),
        _case(9, 100, temperature=0.7),
        _case(3, 5, 100, temperature=1.5, top_p=0.3),
        _case(9, 100, temperature=1.0, top_k=5, top_p=0.8),
        _case(9, 7, temperature=1.0, top_k=50, top_p=0),
        _case(1, temperature=1.0),
        _case(0, 5, temperature=1.0, top_k=2),
        _case(49152, temperature=0.8, top_k=40, top_p=0.95),
        _case(2, 70001, temperature=0.8, top_p=0.1).only("float32"),
        _case(3, 5000, temperature=2.0, top_k=300).only("float32"),
        *(
            case(_ODD_ROWS, literal(np.arange(32), "uint32"), temperature=1.0, **options).only("float32")
            for options in ({}, {"top_k": 3}, {"top_p": 0.5})
        ),
    ],
    rejects=[
        _case(2, 0, temperature=1.0),
        _case(2, 5, temperature=-1.0),
        _case(2, 5, temperature=np.nan),
        _case(2, 5, temperature=1.0, top_k=-1),
        _case(2, 5, temperature=1.0, top_p=1.5),
        case(data(2, 5), data(3, dtype="uint32"), temperature=1.0),
        case(data(2, 5), data(2, dtype="float32"), temperature=1.0).raises(ArgumentTypeError),
    ],
)
def sample(logits: Tensor, random: Tensor, *, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """Draw an int32 position along the last axis, with the chances of `softmax(logits / temperature)`.

    `random` holds a uint32 for each row, which settles its draw. A counter serves as well as random bits.
    `top_k`, unless 0, keeps that many of the largest logits. Of those, `top_p` keeps the fewest largest whose chances
    add up to that share, and at least one. A temperature of 0 picks the largest.

    Of equal logits the earlier counts as larger. NaN counts as -inf, which is never drawn; a row with nothing else
    gives 0. Logits of +inf share all the chance.
    """
    accept("logits", logits, _LOGITS, rank=1)
    accept("random", random, ("uint32",))
    temperature = real("temperature", temperature)
    top_k = integer("top_k", top_k)
    top_p = real("top_p", top_p)
    rows, n = logits.shape[:-1], logits.shape[-1]
    require(0 < n <= LONGEST_ROW, f"logits has shape {logits.shape}, and needs rows of 1 to {LONGEST_ROW} elements")
    require(random.shape == rows, f"random has shape {random.shape}, and must have one element a row: {rows}")
    require(0 <= temperature < inf, f"temperature must be finite and not negative, not {temperature}")
    require(top_k >= 0, f"top_k must not be negative, not {top_k}")
    require(0 <= top_p <= 1, f"top_p must lie in [0, 1], not {top_p}")
    x = logits.reshape(random.size, n)
    if temperature == 0 or top_k == 1 or top_p == 0 or random.size == 0:
        return primitives.rows(_first_largest, x, dtype=ir.i32, reductions=1, keep=False).reshape(rows)
    return _draw(x, random.reshape(-1), temperature, min(top_k or n, n), top_p).reshape(rows)
