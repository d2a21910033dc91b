"""Sampling."""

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
from opwright.schedules.top_k import first_positions
from opwright.tensors.tensor import Tensor

#: A race of n tokens is rerun fewer than ln n times on average, and this often with a chance below 1e-50.
_MOST_RACES = 128


def greedy(x: Tensor) -> Tensor:
    """The position of the first largest logit in each row."""
    return primitives.rows(_first_largest, x, dtype=ir.i32, reductions=1, keep=False)


def draw(x: Tensor, random: Tensor, temperature: float, count: int, top_p: float) -> Tensor:
    sharpness = min(max(1 / temperature, 2.0**-126), 2.0**127)
    if count < x.shape[1]:
        keys = first_positions(x, min(max(tuning.SAMPLE_MIN_SHORTLIST, ceil_power(count)), x.shape[1]), descending=True)
        operands = (x, random, primitives.number(count, ir.i32), sharpness, top_p if top_p < 1 else None)
        return primitives.rows(_listed_winner, keys, *operands, dtype=ir.i32, reductions=0, keep=False)
    peaks = primitives.rows(_largest, x, dtype=ir.f32, reductions=1, keep=False)
    weights = primitives.indexed(_weights, x.shape, x, peaks, sharpness, dtype=ir.f32)
    scores = primitives.indexed(_scores, x.shape, weights, random, dtype=ir.f32, once=[0])
    places = greedy(scores)
    if top_p == 1:
        return places
    return primitives.rows(_nucleus_winner, x, weights, scores, places, top_p, dtype=ir.i32, reductions=0, keep=False)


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
