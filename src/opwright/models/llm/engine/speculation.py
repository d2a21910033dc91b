"""Speculative decoding: guess a stream's next tokens, and verify them all in one step.

Each place in an answer has its own random bits, and a guess counts only if the model chooses that very token with
them. So the answer is the one that it would be anyway. A draft model samples with the same bits, which in the
exponential race of `ow.sample` makes it agree as often as its distribution allows.

Each stream has an account of the time that guessing has saved, and guesses only while that is not overdrawn. A draft
model must first read a stream's prompt, which no new account could pay for. So it has one of its own, over all streams.
"""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np

from opwright.models.llm.context import Context
from opwright.models.llm.controls.request import Sampling
from opwright.models.llm.engine.options import Habits
from opwright.models.llm.engine.rounds import Choices, Round, context_of
from opwright.models.llm.engine.stream import Stream
from opwright.models.llm.feeds import Part, padded_batch
from opwright.models.llm.plans import Output
from opwright.models.llm.prefixes import common_length
from opwright.models.llm.runner import Runner
from opwright.models.llm.sampling import Row, Sampler

#: The share of the plain steps' time that may be lost on guesses, and the most steps' time that an account saves up.
_ALLOWANCE = 0.02
_MOST_CREDIT = 4.0
#: The most seconds that a draft model saves up.
_MOST_FUNDS = 5.0
#: N-gram lookup: if so many of the last tokens have occurred before, so many of those that followed are guessed.
_LOOKUPS = ((16, 15), (6, 7), (3, 3))
#: The fewest guesses that are worth a round, which is also what a draft model begins with.
_FEW = 3


@dataclass
class _Guesses:
    #: The stream's tokens, as bytes can be searched.
    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    #: In plain steps.
    credit: float = 0.0
    #: Whether all its latest guesses were right.
    is_lucky: bool = False
    #: The answer's length until which it counts as worth watching, since a guess was right.
    hot_until: int = 0
    #: The draft model's sequence, and how many of its tokens are known to be the stream's.
    context: Context | None = None
    agreed: int = 0


class Speculator:
    def __init__(self, habits: Habits, draft: Runner | None, counts: Counter[str]) -> None:
        self.draft = draft
        self._most_rows = habits.verified_rows
        self._counts = counts
        #: The draft model's account, in seconds.
        self._funds = 0.0
        #: The time of a plain step, by its rows.
        self._step_seconds: dict[int, float] = {}
        #: The kinds of round that have run. The first of each compiles, so its time says nothing.
        self._known: set[tuple[int, int, bool]] = set()
        #: Whether the draft model has run for the round under way, and whether it had to read a prompt for that.
        self._has_drafted = self._has_read_prompt = False

    def may_guess(self, streams: list[Stream]) -> bool:
        """Whether guesses are likely after the round under way, so that no other should be queued behind it."""
        if self._most_guesses(streams) < _FEW:
            return False
        solvent = [stream for stream in streams if _guesses_of(stream).credit >= 0]
        return any(self._may_draft(each) or _is_hot(each) or looked_up(_searchable(each), _FEW) for each in solvent)

    def plain_steps(self, streams: list[Stream], steps: int) -> int:
        """Fewer while guesses have lately been right, as in a copy that has just skipped a word."""
        return min(steps, _FEW - 1) if any(map(_is_hot, streams)) and self.may_guess(streams) else steps

    def _may_draft(self, stream: Stream) -> bool:
        """Once a prompt has been read, right guesses may go on to earn that back."""
        guesses = _guesses_of(stream)
        return self.draft is not None and (self._funds >= 0 or (guesses.context is not None and guesses.is_lucky))

    def _most_guesses(self, streams: list[Stream]) -> int:
        if not streams or any(each.is_constrained or each.answer.request.sampling.penalises for each in streams):
            return 0
        return self._most_rows // padded_batch(len(streams)) - 1

    def drafts(self, streams: list[Stream]) -> list[list[int]] | None:
        """Guesses for each stream, or None if a plain round is likely to be better."""
        most = self._most_guesses(streams)
        if most < _FEW or padded_batch(len(streams)) not in self._step_seconds:
            return None
        drafts = [self._guessed(stream, most) for stream in streams]
        return drafts if any(drafts) else None

    def learn(self, latest: Round, choices: list[Choices], seconds: float) -> None:
        """Settle the accounts for a round that has been collected."""
        rows = padded_batch(len(latest.tickets))
        kind = (rows, padded_batch(len(latest.tickets) + sum(map(len, latest.drafts))), self._has_drafted)
        is_known = kind in self._known
        is_timed = is_known and not self._has_read_prompt
        self._known.add(kind)
        if not latest.drafts:
            self._funds = min(self._funds + _ALLOWANCE * seconds, _MOST_FUNDS)
        elif is_known and self._has_drafted:
            tokens = sum(len(columns) for _, columns in choices) / len(latest.tickets)
            self._funds += tokens * self._step_seconds[rows] - seconds
        self._has_drafted = self._has_read_prompt = False
        if latest.drafts:
            self._settle(latest, dict(choices), seconds / self._step_seconds[rows] - 1 if is_timed else 0.0)
            return
        if is_timed:
            step = seconds / latest.steps
            self._step_seconds[rows] = min(step, 0.75 * self._step_seconds.get(rows, step) + 0.25 * step)
        for stream, _ in choices:
            guesses = _guesses_of(stream)
            guesses.credit = min(guesses.credit + _ALLOWANCE * latest.steps, _MOST_CREDIT)

    def _settle(self, latest: Round, choices: dict[Stream, list[list[int]]], extra_steps: float) -> None:
        """All the streams have waited the `extra_steps`, and those that guessed pay for that."""
        cost = extra_steps * len(latest.drafts) / sum(map(bool, latest.drafts))
        for ticket, draft in zip(latest.tickets, latest.drafts):
            if draft and (stream := ticket()) and stream in choices:
                right = len(choices[stream]) - 1
                guesses = _guesses_of(stream)
                guesses.credit = min(guesses.credit + right - cost, _MOST_CREDIT)
                guesses.is_lucky = right == len(draft)
                guesses.hot_until = len(stream.chosen) + 2 * right
                self._counts.update(drafted_tokens=len(draft), accepted_tokens=right)

    def _guessed(self, stream: Stream, most: int) -> list[int]:
        guesses = _guesses_of(stream)
        context = context_of(stream)
        most = min(most, stream.left - 1, context.steps_left() - 1)
        if guesses.credit < 0 or most < _FEW:
            return []
        if not guesses.is_lucky:
            most = min(most, _FEW if guesses.credit < 1 else 2 * _FEW + 1)
        found = looked_up(_searchable(stream), most)
        if found or not (self.draft and self._may_draft(stream)):
            return found
        return self._drafted(self.draft, stream, guesses, min(most, 2 * _FEW + 1) if guesses.is_lucky else _FEW)

    def _drafted(self, draft: Runner, stream: Stream, guesses: _Guesses, count: int) -> list[int]:
        tokens = context_of(stream).tokens
        if len(tokens) + count > draft.context_length:
            return []
        # To read the prompt is a cost that comes once, and says nothing of whether guessing pays.
        self._has_read_prompt |= guesses.context is None
        self._has_drafted = True
        context = guesses.context = guesses.context or draft.context()
        agreed = guesses.agreed + common_length(context.tokens[guesses.agreed :], tokens[guesses.agreed : -1])
        context.rewind(agreed)
        context.extend(tokens[agreed:])
        guesses.agreed = len(tokens) - 1
        sampling: Sampling = stream.answer.request.sampling._replace(logit_bias={}, logprobs=None)
        sampler = Sampler([Row(sampling)], draft.vocabulary, draft.head_device)
        _catch_up(draft, context, sampler)
        randoms = [[bits] for bits in stream.randoms(min(count, context.steps_left()))]
        chosen: list[int] = draft.decode([context], sampler.head, sampler.arguments, randoms)[:, 0, 0].tolist()
        return chosen


def _guesses_of(stream: Stream) -> _Guesses:
    stream.guesses = stream.guesses or _Guesses()
    guesses: _Guesses = stream.guesses
    return guesses


def _is_hot(stream: Stream) -> bool:
    return len(stream.chosen) < _guesses_of(stream).hot_until


def _searchable(stream: Stream) -> "array[int]":
    tokens = _guesses_of(stream).tokens
    tokens.extend(context_of(stream).tokens[len(tokens) :])
    return tokens


def _catch_up(draft: Runner, context: Context, sampler: Sampler) -> None:
    """Compute all the pending tokens but the last. One alone is a decode step, which is faster than a prompt's."""
    while context.pending > 2:
        draft.step([Part(context, min(context.next_chunk(), context.pending - 1))], Output())
    if context.pending == 2:
        draft.queue(
            [Part(context, 1)], context.tokens[-2:-1], sampler.head, sampler.arguments, np.zeros((1, 1), np.uint32)
        )
        context.holding.advance(1)


def looked_up(tokens: "array[int]", most: int) -> list[int]:
    """What followed when the last tokens last occurred. A longer match earns more guesses."""
    data = tokens.tobytes()
    size = tokens.itemsize
    for length, count in _LOOKUPS:
        at = data.rfind(data[-length * size :], 0, len(data) - size) if len(tokens) > length else -1
        if at >= 0 and at % size == 0:
            following: Sequence[int] = tokens[at // size + length :][:count]
            return list(islice(cycle(following), min(count, most)))  # if it runs into the end, the text repeats
    return []
