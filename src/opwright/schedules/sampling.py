"""Token sampling by the exponential race (the Gumbel-max trick), with top-p by rejection. Only top-k sorts.

Each token scores its weight divided by an exponential variate of its own, so the best score in any set of tokens is a
fair draw from that set. If the winner lies outside the top-p nucleus, the race is decided again, with the same scores,
among the tokens that are likelier than it.

A `top_k` that is a tensor is not known when the kernels are planned. Rows that need more than the sorted shortlist find
their k-th largest logit by radix selection, in a kernel that the other rows leave at once.
"""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Value, math
from opwright.ir.math.logarithm import log_complement
from opwright.kernels import tuning
from opwright.kernels.core.launch import ceil_power
from opwright.kernels.core.sources import At, Source
from opwright.kernels.reduce.row import Row, Term
from opwright.kernels.sort.keys import ordinal_of, pack_key, position
from opwright.schedules.top_k import sorted_keys
from opwright.tensors.tensor import Tensor

#: One number for all rows, or a tensor with one for each.
Setting = Tensor | float

#: With n tokens there are fewer than ln n rejections on average, and this many with a chance below 1e-50.
_MOST_RACES = 128


def greedy(x: Tensor) -> Tensor:
    """The position of the first largest logit in each row."""
    return primitives.rows(_first_largest, x, dtype=ir.i32, reductions=1, keep=False)


def draw(
    x: Tensor,
    random: Tensor,
    temperature: Setting,
    top_k: Tensor | int,
    top_p: Setting | None,
    min_p: Setting | None,
    shortlist: int,
) -> Tensor:
    """One token for each row of logits. `random` seeds each row. A setting of None has no code."""
    n = x.shape[1]
    settings = (random, temperature, top_p, min_p)
    if isinstance(top_k, Tensor):
        keys = _shortlist(x, shortlist)
        tokens = _each_row(_shortlist_winner, keys, x, top_k, *settings)
        return tokens if n == keys.shape[1] else _each_row(_winner_beyond_shortlist, x, keys, tokens, top_k, *settings)
    if 0 < top_k < n:
        keys = _shortlist(x, top_k)
        return _each_row(_shortlist_winner, keys, x, primitives.number(top_k, ir.i32), *settings)
    max_logits = primitives.rows(_largest, x, dtype=ir.f32, reductions=1, keep=False)
    weights = primitives.indexed(_weights, x.shape, x, max_logits, random, temperature, dtype=ir.f32)
    scores = primitives.indexed(_scores, x.shape, weights, random, temperature, min_p, dtype=ir.f32, once=[0])
    places = greedy(scores)
    return places if top_p is None else _each_row(_nucleus_winner, x, weights, scores, places, top_p)


def _shortlist(x: Tensor, least: int) -> Tensor:
    return sorted_keys(x, min(ceil_power(max(tuning.SAMPLE_MIN_SHORTLIST, least)), x.shape[1]), descending=True)


def _each_row(formula: primitives.Function, x: Tensor, *operands: Any) -> Tensor:
    return primitives.rows(formula, x, *operands, dtype=ir.i32, reductions=0, keep=False)


def _of_row(setting: Any, row: Value) -> Any:
    return setting[(row,) if setting.shape else ()] if isinstance(setting, Source) else setting


class _Race(NamedTuple):
    """The settings of one row."""

    random: Value
    temperature: Value
    top_p: Value | None = None
    min_p: Value | None = None

    @staticmethod
    def of(row: Value, *settings: Any) -> "_Race":
        return _Race(*(_of_row(setting, row) for setting in settings))

    def weight(self, logit: Value, max_logit: Value) -> Value:
        """The unnormalised probability. A logit of +inf gives 1, not NaN."""
        inverse_temperature = 1.0 / ir.minimum(ir.maximum(self.temperature, 2.0**-126), 2.0**126)
        weight = ir.where(logit == max_logit, 1.0, math.exp_nonpositive((logit - max_logit) * inverse_temperature))
        return ir.where(logit > -inf, weight, 0.0)

    def score(self, weight: Value, token: Value) -> Value:
        """The weight over an exponential variate, which is a hash of the row's seed and the token."""
        word = _murmur_mix(_murmur_mix(self.random) + (ir.cast(token, ir.u32) + 1) * ir.cast(0x9E3779B9, ir.u32))
        uniform = ir.minimum(ir.mad(ir.cast(ir.cast(word >> 1, ir.i32), ir.f32), 2.0**-31, 2.0**-32), 1 - 2.0**-24)
        score = ir.where(self.temperature > 0.0, weight / -log_complement(uniform), weight)
        return score if self.min_p is None else ir.where(weight < ir.minimum(self.min_p, 1.0), 0.0, score)


def _logit(x: Value) -> Value:
    return ir.maximum(ir.cast(x, ir.f32), -inf)  # NaN becomes -inf


def _murmur_mix(word: Value) -> Value:
    """MurmurHash3's finaliser."""
    word = (word ^ (word >> 16)) * ir.cast(0x85EBCA6B, ir.u32)
    word = (word ^ (word >> 13)) * ir.cast(0xC2B2AE35, ir.u32)
    return word ^ (word >> 16)


def _weights(at: At, x: Source, max_logits: Source, random: Source, temperature: Any) -> Value:
    return _Race.of(at[0], random, temperature).weight(_logit(x[at]), _logit(max_logits[at[0]]))


def _scores(at: At, weights: Source, random: Source, temperature: Any, min_p: Any) -> Value:
    return _Race.of(at[0], random, temperature, None, min_p).score(weights[at], at[1])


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
    running = ir.Variable(ir.any_thread(top_p < 1.0))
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
            ruled_out = (top_p < 1.0) & (mass_ahead > 0.0) & (mass_ahead >= top_p * total)
            winner.value = ir.where(ruled_out, following, place)
            # Rows that share a workgroup must reach its barriers together, so all go on while any must.
            running.value = ir.any_thread(ruled_out)

    return winner.value


def _nucleus_winner(row: Row, x: Source, weights: Source, scores: Source, first: Source, top_p: Any) -> Value:
    terms = (lambda at: _logit(x[at]), weights.__getitem__, scores.__getitem__)
    return _reject_outside_nucleus(row, first[row.index], _of_row(top_p, row.index[0]), *terms)


def _winner(row: Row, race: _Race, max_logit: Value, logits: Term, tokens: Term, kept: Term) -> Value:
    """The place of the winner among those that are `kept`, with no weights or scores in memory."""

    def weights(at: At) -> Value:
        return ir.where(kept(at), race.weight(logits(at), max_logit), 0.0)

    def scores(at: At) -> Value:
        return race.score(weights(at), tokens(at))

    place = row.reduce(lambda at: (scores(at), ir.cast(at[1], ir.i32)), _merge_best, (-inf, ir.i32.max))[1]
    return place if race.top_p is None else _reject_outside_nucleus(row, place, race.top_p, logits, weights, scores)


def _kept_count(top_k: Source, row: Row, x: Source) -> Value:
    count = _of_row(top_k, row.index[0])
    return ir.cast(ir.where(count > 0, ir.minimum(count, x.shape[1]), x.shape[1]), ir.i32)


def _shortlist_winner(row: Row, keys: Source, x: Source, top_k: Source, *settings: Any) -> Value:
    """The whole draw from the sorted top-k `keys`, in one kernel: they are too few for a launch at each step."""

    def tokens(at: At) -> Value:
        return position(keys[at])

    def logits(at: At) -> Value:
        return _logit(x[at[0], tokens(at)])

    count = _kept_count(top_k, row, x)
    max_logit = logits((*row.index, ir.value_of(0)))
    place = _winner(row, _Race.of(row.index[0], *settings), max_logit, logits, tokens, lambda at: at[1] < count)
    return ir.where(max_logit > -inf, tokens((*row.index, place)), 0)


def _winner_beyond_shortlist(row: Row, x: Source, keys: Source, found: Source, top_k: Source, *settings: Any) -> Value:
    """The draw from the whole row, where top-k keeps more than the shortlist. Other rows keep what was `found`."""

    def logits(at: At) -> Value:
        return _logit(x[at])

    def key(at: At) -> Value:
        return pack_key(ordinal_of(logits(at), descending=True), at[1])

    race = _Race.of(row.index[0], *settings)
    count = _kept_count(top_k, row, x)
    wide = (count > keys.shape[1]) & (race.temperature > 0.0)
    token = ir.Variable(found[row.index])
    with ir.when(ir.any_thread(wide)):
        selects = wide & (count < x.shape[1])
        limit = _radix_select(row, key, count, selects)
        max_logit = logits((*row.index, position(keys[(*row.index, 0)])))
        winner = _winner(row, race, max_logit, logits, lambda at: at[1], lambda at: ~selects | (key(at) < limit))
        token.value = ir.where(wide, winner, token.value)
    return token.value


def _radix_select(row: Row, key: Term, count: Value, wanted: Value) -> Value:
    """A number that exactly `count` of the row's distinct keys are below. A pass settles a bit, the highest first."""
    limit = ir.Variable(ir.cast(0, ir.u64))
    searching = ir.Variable(wanted)
    running = ir.Variable(ir.any_thread(wanted))
    for step in ir.loop(64):
        with ir.when(running.value):
            trial = limit.value | (ir.cast(1, ir.u64) << ir.cast(63 - step, ir.u64))

            def is_below(at: At, trial: Value = trial) -> Value:
                return ir.cast(key(at) < trial, ir.i32)

            below = row.sum(is_below)
            limit.value = ir.where(below <= count, trial, limit.value)
            searching.value = searching.value & (below != count)
            running.value = ir.any_thread(searching.value)
    return limit.value
