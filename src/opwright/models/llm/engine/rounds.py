"""A round is the work that the device is given at once: a step with prompts in it, or a run of decode steps.

It is launched, and collected later. Meanwhile the host is free.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright import Tensor
from opwright.models.llm.context import Context
from opwright.models.llm.controls.request import Sampling
from opwright.models.llm.engine.options import Habits
from opwright.models.llm.engine.stream import Stream
from opwright.models.llm.feeds import Groups, Part, padded_batch
from opwright.models.llm.plans import Output
from opwright.models.llm.runner import Runner
from opwright.models.llm.sampling import Row, Sampler
from opwright.models.llm.state import CHUNK

_PADDING = Row(Sampling())
#: A stream, and the head's columns for each of its new tokens.
Choices = tuple[Stream, list[list[int]]]


class Round(NamedTuple):
    #: Those that get tokens, in the order of their rows.
    tickets: list[weakref.ref[Stream]]
    #: [steps or more, rows, columns]. To call it waits for the device.
    result: Callable[[], NDArray[Any]] | None
    #: The decode steps that are queued. A step with prompts counts as none: its sequences have advanced already.
    steps: int = 0
    #: For each stream, the guesses that the rows after its first one verify.
    drafts: Sequence[Sequence[int]] = ()
    #: The last tokens of a plain run, on the device.
    tokens: Tensor | None = None

    def collect(self) -> list[Choices]:
        """Wait for the device, and give the streams their tokens."""
        if self.result is None:
            return []
        chosen = self.result()
        rows = (chosen[: self.steps].swapaxes(0, 1) if self.steps else chosen[:, None].astype(np.uint32)).tolist()
        found = []
        for ticket, choices in zip(self.tickets, _verified(rows, self.drafts) if self.drafts else rows):
            if (stream := ticket()) and stream.context and not stream.is_spent:
                tokens = [columns[0] for columns in choices]
                (stream.context.commit if self.steps else stream.context.extend)(tokens)
                found.append((stream, choices[: stream.take(tokens)]))
        return found


def _verified(rows: list[list[list[int]]], drafts: Sequence[Sequence[int]]) -> Iterator[list[list[int]]]:
    """A row's choice counts if all the guesses before it are the tokens that were chosen in their places."""
    first = 0
    for draft in drafts:
        choices = [row[0] for row in rows[first : first + 1 + len(draft)]]
        right = next((at for at, guess in enumerate(draft) if guess != choices[at][0]), len(draft))
        yield choices[: right + 1]
        first += len(choices)


class Launcher:
    def __init__(self, runner: Runner, habits: Habits) -> None:
        self._runner = runner
        self._habits = habits
        self._latest: tuple[list[weakref.ref[Stream]], Sampler] | None = None
        self._turns = cycle((True, False))

    def decodes(self, streams: list[Stream], steps: int, after: Round | None = None) -> Round:
        """It may go on `after` a run of the same streams that is still under way."""
        skipped = after.steps if after else 0
        parts = [Part(context_of(stream), 1, skipped) for stream in streams]
        randoms = np.array([stream.randoms(skipped + steps) for stream in streams], np.uint32).T[skipped:]
        tokens = [part.context.tokens[-1] for part in parts] if after is None or after.tokens is None else after.tokens
        sampler = self._sampler(streams)
        queued = self._runner.queue(parts, tokens, sampler.head, sampler.arguments, randoms)
        return Round(_tickets(streams), queued.choices.numpy_later(), steps, tokens=queued.tokens)

    def verifies(self, streams: list[Stream], drafts: Sequence[Sequence[int]]) -> Round:
        """Each guess is a row of one decode step, as if it were the last token of a sequence of its own."""
        owners: list[Stream] = []
        parts: list[Part] = []
        tokens: list[int] = []
        randoms: list[int] = []
        for stream, draft in zip(streams, drafts):
            context = context_of(stream)
            count = 1 + len(draft)
            owners += [stream] * count
            parts += [Part(context, 1, offset) for offset in range(count)]
            tokens += [context.tokens[-1], *draft]
            randoms += stream.randoms(count)
        sampler = self._sampler(owners)
        queued = self._runner.queue(parts, tokens, sampler.head, sampler.arguments, np.array([randoms], np.uint32))
        return Round(_tickets(streams), queued.choices.numpy_later(), 1, drafts)

    def prompts(self, prompting: list[Stream], decoding: list[Stream]) -> Round:
        """One step, in which pieces of the prompts ride along with the decodes."""
        groups: Groups | None = None
        image = next((stream for stream in prompting if context_of(stream).image_ahead()), None)
        if image or (len(prompting) == 1 and not decoding):
            lone = image or prompting[0]
            shares = {lone: [Part(context_of(lone), _next_chunk(lone))]}
        else:
            shares, prompt_group = self._shares(prompting)
            shares |= {stream: [Part(context_of(stream), 1)] for stream in decoding}
            groups = (max(self._habits.piece, padded_batch(len(shares))), 1), prompt_group
        choosing = [stream for stream, parts in shares.items() if _is_last(parts[-1])]
        parts = [shares[stream].pop() for stream in choosing] + [part for parts in shares.values() for part in parts]
        if not choosing:
            self._runner.step(parts, Output(), groups=groups)
            return Round([], None)
        rows = padded_batch(len(choosing))
        logits = self._runner.step(parts, Output("logits", first=rows), groups=groups)
        sampler = self._sampler(choosing)
        randoms = np.array([stream.randoms(1)[0] for stream in choosing] + [0] * (rows - len(choosing)), np.uint32)
        return Round(_tickets(choosing), self._runner.choose(logits, sampler.head, sampler.arguments, randoms).numpy)

    def forget(self) -> None:
        """A round was lost, so the counts that the sampler keeps for its penalties may be wrong."""
        self._latest = None

    def _shares(self, prompting: list[Stream]) -> tuple[dict[Stream, list[Part]], tuple[int, int]]:
        """The parts that each prompt gets of the step's budget, and the group that holds them all.

        The oldest prompt gets half, and the shortest come next.
        """
        piece, counts = self._habits.piece, self._habits.piece_counts
        if self._runner.cache.is_recurrent:  # its state goes from token to token, so a step takes one part
            sizes = [piece * count for count in counts if piece * count <= CHUNK]
            stream = prompting[0] if next(self._turns) else min(prompting, key=_pending)
            tokens = min(_next_chunk(stream), sizes[-1])
            return {stream: [Part(context_of(stream), tokens)]}, (1, _at_least(tokens, sizes))
        chunks = {stream: _next_chunk(stream) for stream in (prompting[0], *sorted(prompting[1:], key=_pending))}
        pieces = dict.fromkeys(prompting, 0)
        left = counts[-1]
        for most in (left // 2, left):
            for stream, chunk in chunks.items():
                more = min(min(most, -(-chunk // piece)) - pieces[stream], left)
                pieces[stream] += more
                left -= more
        shares = {
            stream: [
                Part(context_of(stream), min(piece, chunks[stream] - at), at) for at in range(0, count * piece, piece)
            ]
            for stream, count in pieces.items()
            if count
        }
        return shares, (_at_least(counts[-1] - left, counts), piece)

    def _sampler(self, owners: list[Stream]) -> Sampler:
        """For a row of each, and the padding. It is kept from round to round while those are the same."""
        tickets = _tickets(owners)
        if not self._latest or self._latest[0] != tickets:
            self._latest = None
            rows = [stream.row for stream in owners] + [_PADDING] * (padded_batch(len(owners)) - len(owners))
            self._latest = tickets, Sampler(rows, self._runner.vocabulary, self._runner.head_device)
        sampler = self._latest[1]
        if sampler.head.masked:
            sampler.allow([stream.answer.mask for stream in owners])
        return sampler


def context_of(stream: Stream) -> Context:
    assert stream.context, "a stream that runs has a context"
    return stream.context


def _tickets(streams: list[Stream]) -> list[Any]:
    return [stream.ticket for stream in streams]


def _pending(stream: Stream) -> int:
    return context_of(stream).pending


def _next_chunk(stream: Stream) -> int:
    context = context_of(stream)
    stops = [] if context.image_ahead() else [stop - context.cached for stop in stream.stops if stop > context.cached]
    return min([context.next_chunk(), *stops])


def _is_last(part: Part) -> bool:
    return part.offset + part.tokens == part.context.pending


def _at_least(size: int, sizes: Sequence[int]) -> int:
    return next(each for each in sizes if each >= size)
