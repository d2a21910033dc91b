"""Chooses the next token of each sequence from its logits, on the device.

The steps are: logit bias, penalties, a grammar's mask, and then `ow.sample`. A `Head` says which of them are taken,
and is part of a plan's key. All numbers are tensors with a row for each sequence, so new ones trace nothing.
"""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Device, State, Tensor
from opwright.models.llm.controls.request import Sampling

#: The columns of the settings. A float32 holds any `top_k` exactly.
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
#: `top_k` and `logprobs` are rounded up to these, or beyond them to a power of two, so that they share few plans.
_LEAST_SHORTLIST = 64
_LEAST_ALTERNATIVES = 32
#: A token's count has this for being in the prompt, and 1 for each time that it was generated.
_IN_PROMPT = 0.5


class Logprob(NamedTuple):
    """A generated token's natural log probability under the model itself, before any control has changed it."""

    token: int
    logprob: float
    #: The likeliest tokens at that step, with theirs. The likeliest comes first.
    top: dict[int, float]


class Head(NamedTuple):
    """The default takes the likeliest token, and has no arguments."""

    draws: bool = False
    #: No row's `top_k` is more than this. With 0, no row has one.
    shortlist: int = 0
    penalises: bool = False
    biased: bool = False
    masked: bool = False
    #: How many of the likeliest tokens are reported beside the chosen one's log probability. None reports nothing.
    alternatives: int | None = None

    @property
    def columns(self) -> int:
        """The token, its log probability, the alternatives, and theirs."""
        return 1 if self.alternatives is None else 2 + 2 * self.alternatives

    def __call__(self, logits: Tensor, random: Tensor, *arguments: Any) -> Tensor:
        """The `arguments` are a `Sampler`'s."""
        given = iter(arguments)
        settings = dict(zip(_SETTINGS, next(given).T)) if self.draws or self.penalises else {}
        x = logits + next(given) if self.biased else logits
        if self.penalises:
            counts = next(given)
            x = _penalised(x, counts.value.reshape(x.shape), *(settings[name][:, None] for name in _SETTINGS[4:]))
        if self.masked:
            x = _masked(x, next(given).value)
        tokens = self._drawn(x, random, settings) if self.draws else ow.argmax(x, axis=-1)
        if self.penalises:
            places = ow.arange(len(x), dtype="int32", device=x.device) * x.shape[1] + tokens
            ow.write_rows(counts, ow.gather(counts.value, places, mode="zero") + 1, places, mode="drop")
        return tokens[:, None] if self.alternatives is None else _reported(logits, tokens[:, None], self.alternatives)

    def _drawn(self, x: Tensor, random: Tensor, settings: dict[str, Tensor]) -> Tensor:
        top_k = settings["top_k"].astype("int32") if self.shortlist else 0
        numbers = {name: settings[name] for name in ("temperature", "top_p", "min_p")}
        return ow.sample(x, random, top_k=top_k, shortlist=self.shortlist, **numbers)


def _penalised(x: Tensor, counts: Tensor, repetition: Tensor, presence: Tensor, frequency: Tensor) -> Tensor:
    """Repetition is transformers' and counts the prompt too. The others are OpenAI's, and count only the answer."""
    x = ow.where(counts > 0, ow.where(x > 0, x / repetition, x * repetition), x)
    return ow.where(counts >= 1, x - presence - frequency * ow.floor(counts), x)


def _masked(x: Tensor, words: Tensor) -> Tensor:
    bits = ow.bitwise_and(ow.right_shift(words[:, :, None], ow.arange(32, dtype="uint32", device=x.device)), 1)
    return ow.where(bits.reshape(len(x), -1)[:, : x.shape[1]] != 0, x, -inf)


def _reported(logits: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    logprobs = ow.log_softmax(logits)
    columns = [tokens.astype("int32"), ow.take_along_axis(logprobs, tokens, mode="zero")]
    if alternatives:
        values, ids = ow.top_k(logprobs, alternatives)
        columns += [ids.astype("int32"), values]
    return ow.concatenate([ow.bitcast(column, "uint32") for column in columns], axis=1)


class Row(NamedTuple):
    """One sequence of a batch."""

    sampling: Sampling
    prompt: Sequence[int] = ()
    answer: Sequence[int] = ()
    #: Whether it follows a grammar.
    masked: bool = False


class Sampler:
    """The head for a batch of sequences, and its arguments. It counts the tokens that the head chooses."""

    def __init__(self, rows: Sequence[Row], vocabulary: int, device: Device) -> None:
        samplings = [row.sampling for row in rows]
        self.head = head = Head(
            draws=any(each.temperature for each in samplings),
            shortlist=_shortlist(samplings, vocabulary),
            penalises=any(each.penalises for each in samplings),
            biased=any(each.logit_bias for each in samplings),
            masked=any(row.masked for row in rows),
            alternatives=_alternatives(samplings, vocabulary),
        )
        self.arguments: list[Tensor | State] = []
        self._samplings = samplings
        if head.draws or head.penalises:
            self.arguments.append(ow.tensor(_settings(samplings), device=device))
        if head.biased:
            self.arguments.append(ow.tensor(_biases(samplings, vocabulary), device=device))
        if head.penalises:
            self.arguments.append(State(ow.tensor(_counts(rows, vocabulary).reshape(-1), device=device)))
        if head.masked:
            self._words = np.full((len(rows), (vocabulary + 31) // 32), 2**32 - 1, np.uint32)
            self._mask = State(ow.tensor(self._words, device=device))
            self.arguments.append(self._mask)

    def allow(self, masks: Sequence[NDArray[np.uint32] | None]) -> None:
        """Set the bits of the tokens that the next step may choose, for each row that follows a grammar."""
        if self.head.masked:
            for words, mask in zip(self._words, masks):
                words[:] = 2**32 - 1 if mask is None else mask
            self._mask.assign(self._words)

    def logprob(self, row: int, columns: Sequence[int]) -> Logprob | None:
        """From the columns that the head gave for a row, if that asks for it."""
        count = self._samplings[row].logprobs
        if count is None:
            return None
        values = np.array(columns, np.uint32).view(np.float32).tolist()
        top = zip(columns[2 : 2 + count], values[2 + (self.head.alternatives or 0) :])
        return Logprob(columns[0], values[1], dict(top))


def _shortlist(samplings: Sequence[Sampling], vocabulary: int) -> int:
    most = max((each.top_k for each in samplings if each.temperature and each.top_k < vocabulary), default=0)
    return _rounded_up(most, _LEAST_SHORTLIST, vocabulary)


def _alternatives(samplings: Sequence[Sampling], vocabulary: int) -> int | None:
    most = max((each.logprobs for each in samplings if each.logprobs is not None), default=None)
    return None if most is None else _rounded_up(most, _LEAST_ALTERNATIVES, vocabulary)


def _rounded_up(count: int, least: int, vocabulary: int) -> int:
    return count and min(max(least, 1 << (count - 1).bit_length()), vocabulary)


def _settings(samplings: Sequence[Sampling]) -> NDArray[np.float32]:
    numbers = np.array([[getattr(each, name) for name in _SETTINGS] for each in samplings])
    return np.asarray(np.minimum(numbers, np.finfo(np.float32).max), np.float32)


def _biases(samplings: Sequence[Sampling], vocabulary: int) -> NDArray[np.float32]:
    biases = np.zeros((len(samplings), vocabulary), np.float32)
    with np.errstate(over="ignore"):
        for row, each in zip(biases, samplings):
            row[list(each.logit_bias)] = list(each.logit_bias.values())
    return biases


def _counts(rows: Sequence[Row], vocabulary: int) -> NDArray[np.float32]:
    counts = np.zeros((len(rows), vocabulary), np.float32)
    for tally, row in zip(counts, rows):
        tally[list(row.prompt)] = _IN_PROMPT
        np.add.at(tally, list(row.answer), 1)
    return counts
