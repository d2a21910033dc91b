"""Token sampling by the exponential race (the Gumbel-max trick), with top-p by rejection. Only top-k sorts.

Each token scores its weight divided by an exponential variate of its own, so the best score in any set of tokens is a
fair draw from that set. If the winner lies outside the top-p nucleus, the race is decided again, with the same scores,
among the tokens that are likelier than it.
"""

from collections.abc import Sequence
from math import inf

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value, math
from opwright.ir.math.logarithm import log_complement
from opwright.kernels import tuning
from opwright.kernels.core.launch import ceil_power
from opwright.kernels.core.sources import At, Source
from opwright.kernels.reduce.row import Row, Term
from opwright.kernels.sort.keys import position
from opwright.schedules.top_k import sorted_keys
from opwright.tensors.tensor import Tensor

#: With n tokens there are fewer than ln n rejections on average, and this many with a chance below 1e-50.
_MOST_RACES = 128


def greedy(x: Tensor) -> Tensor:
    """The position of the first largest logit in each row."""
    return primitives.rows(_first_largest, x, dtype=ir.i32, reductions=1, keep=False)


def draw(x: Tensor, random: Tensor, temperature: float, count: int, top_p: float) -> Tensor:
    """One token for each row of logits, from its `count` largest. `random` seeds each row."""
    inverse_temperature = min(max(1 / temperature, 2.0**-126), 2.0**127)
    if count < x.shape[1]:
        keys = sorted_keys(x, min(max(tuning.SAMPLE_MIN_SHORTLIST, ceil_power(count)), x.shape[1]), descending=True)
        operands = (x, random, primitives.number(count, ir.i32), inverse_temperature, top_p if top_p < 1 else None)
        return primitives.rows(_shortlist_winner, keys, *operands, dtype=ir.i32, reductions=0, keep=False)
    max_logits = primitives.rows(_largest, x, dtype=ir.f32, reductions=1, keep=False)
    weights = primitives.indexed(_weights, x.shape, x, max_logits, inverse_temperature, dtype=ir.f32)
    scores = primitives.indexed(_scores, x.shape, weights, random, dtype=ir.f32, once=[0])
    places = greedy(scores)
    if top_p == 1:
        return places
    return primitives.rows(_nucleus_winner, x, weights, scores, places, top_p, dtype=ir.i32, reductions=0, keep=False)


def _logit(x: Value) -> Value:
    return ir.maximum(ir.cast(x, ir.f32), -inf)  # NaN becomes -inf


def _murmur_mix(word: Value) -> Value:
    """MurmurHash3's finaliser."""
    word = (word ^ (word >> 16)) * ir.cast(0x85EBCA6B, ir.u32)
    word = (word ^ (word >> 13)) * ir.cast(0xC2B2AE35, ir.u32)
    return word ^ (word >> 16)


def _weight(logit: Value, max_logit: Value, inverse_temperature: Value) -> Value:
    """The unnormalised probability. A logit of +inf gives 1, not NaN."""
    weight = ir.where(logit == max_logit, 1.0, math.exp_nonpositive((logit - max_logit) * inverse_temperature))
    return ir.where(logit > -inf, weight, 0.0)


def _score(weight: Value, random: Value, token: Value) -> Value:
    """The weight over an exponential variate, which is a hash of the row's seed and the token."""
    word = _murmur_mix(_murmur_mix(random) + (ir.cast(token, ir.u32) + 1) * ir.cast(0x9E3779B9, ir.u32))
    uniform = ir.minimum(ir.mad(ir.cast(ir.cast(word >> 1, ir.i32), ir.f32), 2.0**-31, 2.0**-32), 1 - 2.0**-24)
    return weight / -log_complement(uniform)


def _weights(at: At, x: Source, max_logits: Source, inverse_temperature: Value) -> Value:
    return _weight(_logit(x[at]), _logit(max_logits[at[0]]), inverse_temperature)


def _scores(at: At, weights: Source, random: Source) -> Value:
    return _score(weights[at], random[at[0]], at[1])


def _merge_best(a: Sequence[Value], b: Sequence[Value]) -> Sequence[Value]:
    """Of two (score, place, sums...), the higher score or else the earlier place, with the sums added."""
    first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return [*(ir.where(first, x, y) for x, y in zip(a[:2], b[:2])), *(x + y for x, y in zip(a[2:], b[2:]))]


def _first_largest(row: Row, x: Source) -> Value:
    return row.reduce(lambda at: (_logit(x[at]), ir.cast(at[1], ir.i32)), _merge_best, (-inf, ir.i32.max))[1]


def _largest(row: Row, x: Source) -> Value:
    return row.max(lambda at: _logit(x[at]))


def _reject_outside_nucleus(row: Row, first: Value, top_p: Value, logits: Term, weights: Term, scores: Term) -> Value:
    """The position of the winner within the top-p nucleus, given the `first` winner among all tokens.

    A token is outside the nucleus if the likelier tokens already hold `top_p` of the total weight. One pass finds
    that weight, and the winner among them.
    """
    winner = ir.Variable(first)
    running = ir.Variable(True)
    for _ in ir.loop(_MOST_RACES):
        with ir.when(running.value):
            place = winner.value
            logit = logits((*row.index, place))

            def term(at: At, place: Value = place, logit: Value = logit) -> Sequence[Value]:
                ahead = (logits(at) > logit) | ((logits(at) == logit) & (at[1] < place))
                score = ir.where(ahead, scores(at), -1.0)
                weight = weights(at)
                return score, ir.cast(at[1], ir.i32), ir.where(ahead, weight, 0.0), weight

            _, following, mass_ahead, total = row.reduce(term, _merge_best, (-inf, ir.i32.max, 0.0, 0.0))
            ruled_out = (mass_ahead > 0.0) & (mass_ahead >= top_p * total)
            winner.value = ir.where(ruled_out, following, place)
            # Rows that share a workgroup must reach its barriers together, so all go on while any must.
            running.value = ir.any_thread(ruled_out)

    return winner.value


def _nucleus_winner(row: Row, x: Source, weights: Source, scores: Source, first: Source, top_p: Value) -> Value:
    return _reject_outside_nucleus(
        row, first[row.index], top_p, lambda at: _logit(x[at]), weights.__getitem__, scores.__getitem__
    )


def _shortlist_winner(
    row: Row, keys: Source, x: Source, random: Source, count: Source, inverse_temperature: Value, top_p: Value | None
) -> Value:
    """The whole draw from the sorted top-k `keys`, in one kernel: they are too few for a launch at each step."""

    def logits(at: At) -> Value:
        return _logit(x[at[0], position(keys[at])])

    def weights(at: At) -> Value:
        return ir.where(at[1] < count[()], _weight(logits(at), max_logit, inverse_temperature), 0.0)

    def scores(at: At) -> Value:
        return _score(weights(at), random[at[0]], position(keys[at]))

    max_logit = logits((*row.index, ir.value_of(0)))
    place = row.reduce(lambda at: (scores(at), ir.cast(at[1], ir.i32)), _merge_best, (-inf, ir.i32.max))[1]
    place = place if top_p is None else _reject_outside_nucleus(row, place, top_p, logits, weights, scores)
    return ir.where(max_logit > -inf, position(keys[(*row.index, place)]), 0)
