"""Chooses the next token of each sequence from its logits, on the device.

The steps are: logit bias, penalties, a grammar's mask, and then `ow.sample`. A `Head` says which of them are taken,
and is part of a plan's key. All numbers are tensors with a row for each sequence, so new ones trace nothing.
"""

from collections.abc import Callable, Sequence
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Device, State, Tensor
from opwright.models.llm.controls.request import Sampling
from opwright.models.llm.state import NOWHERE
from opwright.models.llm.storage import new_state

#: Some tokens, and a number for each.
_Entries = tuple[NDArray[np.int64], NDArray[np.float64]]
#: The columns of the settings. A float32 holds any `top_k` exactly.
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
#: `top_k` and `logprobs` are rounded up to these, or beyond them to a power of two, so that they share few plans.
_LEAST_SHORTLIST = 64
_LEAST_ALTERNATIVES = 32
#: Biases and counts are sent in pieces of this many, so that one plan serves any number of them.
_SCATTERED = 4096
#: A token's count has this for being in the prompt, and 1 for each time that it was generated.
_IN_PROMPT = 0.5


class Logprob(NamedTuple):
    """A generated token's natural log probability under the model itself, before any control has changed it."""

    token: int
    logprob: float
    #: The likeliest tokens at that step, with theirs. The likeliest comes first.
    top: dict[int, float]


#: Calls a stage of a head. Each may be compiled apart, so that a new mix of controls compiles nothing.
Run = Callable[..., Tensor]


def _directly(stage: Run, *arguments: Any) -> Tensor:
    return stage(*arguments)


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

    def __call__(self, logits: Tensor, random: Tensor | None, *arguments: Any, run: Run = _directly) -> Tensor:
        """[sequences, columns] of integers that fit a uint32. The `arguments` are a `Sampler`'s."""
        given = iter(arguments)
        settings = next(given) if self.draws or self.penalises else None
        x = run(_biased, logits, next(given)) if self.biased else logits
        if self.penalises:
            counts = next(given)
            x = run(_penalised, x, counts, settings)
        if self.masked:
            x = run(_masked, x, next(given))
        tokens = run(_drawn, x, random, settings, self.shortlist) if self.draws else run(_likeliest, x)
        if self.penalises:
            run(_counted, counts, tokens)
        return tokens if self.alternatives is None else run(_reported, logits, tokens, self.alternatives)


def _biased(x: Tensor, biases: State) -> Tensor:
    return x + biases.value.reshape(x.shape)


def _likeliest(x: Tensor) -> Tensor:
    return ow.argmax(x, axis=-1)[:, None]


def _drawn(x: Tensor, random: Tensor, settings: Tensor, shortlist: int) -> Tensor:
    temperature, top_k, top_p, min_p = settings.T[:4]
    k = top_k.astype("int32") if shortlist else 0
    return ow.sample(x, random, temperature=temperature, top_k=k, top_p=top_p, min_p=min_p, shortlist=shortlist)[
        :, None
    ]


def _penalised(x: Tensor, tally: State, settings: Tensor) -> Tensor:
    """Repetition is transformers' and counts the prompt too. The others are OpenAI's, and count only the answer."""
    repetition, presence, frequency = settings.T[4:, :, None]
    counts = tally.value.reshape(x.shape)
    x = ow.where(counts > 0, ow.where(x > 0, x / repetition, x * repetition), x)
    return ow.where(counts >= 1, x - presence - frequency * ow.floor(counts), x)


def _counted(tally: State, tokens: Tensor) -> None:
    rows = len(tokens)
    places = ow.arange(rows, dtype="int32", device=tokens.device) * (tally.shape[0] // rows) + tokens[:, 0]
    ow.write_rows(tally, ow.gather(tally.value, places, mode="zero") + 1, places, mode="drop")


def _masked(x: Tensor, mask: State) -> Tensor:
    words = mask.value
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
    #: The tokens that the prompt has, in any order.
    prompt: Sequence[int] | NDArray[Any] = ()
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
        if head.draws or head.penalises:
            self.arguments.append(ow.tensor(_settings(samplings), device=device))
        if head.biased:
            self.arguments.append(_scattered(list(map(_biases, samplings)), vocabulary, device))
        if head.penalises:
            self.arguments.append(_scattered(list(map(_counts, rows)), vocabulary, device))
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


def logprob_of(columns: Sequence[int], count: int | None) -> Logprob | None:
    """From the columns that a head gave for a row, with the `count` of alternatives that the row asks for."""
    if count is None:
        return None
    values = np.array(columns, np.uint32).view(np.float32).tolist()
    top = zip(columns[2 : 2 + count], values[1 + len(columns) // 2 :])
    return Logprob(columns[0], values[1], dict(top))


def _shortlist(samplings: Sequence[Sampling], vocabulary: int) -> int:
    most = max((each.top_k for each in samplings if each.temperature and each.top_k < vocabulary), default=0)
    # A row that needs more than the shortlist is only slower, which in a batch is better than to compile for it.
    return _rounded_up(most if len(samplings) == 1 else min(most, 1), _LEAST_SHORTLIST, vocabulary)


def _alternatives(samplings: Sequence[Sampling], vocabulary: int) -> int | None:
    most = max((each.logprobs for each in samplings if each.logprobs is not None), default=None)
    return None if most is None else _rounded_up(most, _LEAST_ALTERNATIVES, vocabulary)


def _rounded_up(count: int, least: int, vocabulary: int) -> int:
    return count and min(max(least, 1 << (count - 1).bit_length()), vocabulary)


def _settings(samplings: Sequence[Sampling]) -> NDArray[np.float32]:
    numbers = np.array(list(map(attrgetter(*_SETTINGS), samplings)))
    return np.asarray(np.minimum(numbers, np.finfo(np.float32).max), np.float32)


def _biases(sampling: Sampling) -> _Entries:
    return np.array(list(sampling.logit_bias), np.int64), np.array(list(sampling.logit_bias.values()), np.float64)


def _counts(row: Row) -> _Entries:
    if not row.sampling.penalises:
        return np.zeros(0, np.int64), np.zeros(0)
    prompt = np.unique(np.asarray(row.prompt, np.int64))
    tokens, places = np.unique(np.concatenate([prompt, np.asarray(row.answer, np.int64)]), return_inverse=True)
    weights = np.repeat([_IN_PROMPT, 1.0], [len(prompt), len(row.answer)])
    return tokens, np.bincount(places, weights).astype(np.float64)


def _scattered(rows: Sequence[_Entries], vocabulary: int, device: Device) -> State:
    """[rows * vocabulary], with zeros between the entries. Only those cross to the device."""
    places = np.concatenate([tokens + number * vocabulary for number, (tokens, _) in enumerate(rows)])
    padding = (0, -len(places) % _SCATTERED)
    places = np.pad(places, padding, constant_values=NOWHERE).astype(np.int32)
    with np.errstate(over="ignore"):
        values = np.pad(np.concatenate([values for _, values in rows]), padding).astype(np.float32)
    state = new_state((len(rows) * vocabulary,), "float32", device)
    for some, at in zip(values.reshape(-1, _SCATTERED), places.reshape(-1, _SCATTERED)):
        ow.write_rows(state, ow.tensor(some, device=device), ow.tensor(at, device=device), mode="drop")
    return state
