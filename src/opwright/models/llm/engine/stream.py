"""One request as the engine sees it. The engine fills it with updates, and one reader takes them."""

import weakref
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from time import thread_time
from typing import Any, NamedTuple

import numpy as np

from opwright.errors import ArgumentError
from opwright.models.llm.context import Context
from opwright.models.llm.controls.answer import Answer, FinishReason
from opwright.models.llm.controls.readers import Piece
from opwright.models.llm.sampling import Logprob, Row, logprob_of
from opwright.models.llm.vision.prompt import Prompt

#: Random bits are drawn for this many tokens at a time.
_DRAWN_AHEAD = 64
#: All streams wait while a grammar's mask is made. So beside others one may take this much processor time a token,
#: and so much more in a burst. A JSON schema's masks take a small part of that.
_MASK_SECONDS = 0.005
_MASK_BURST_SECONDS = 0.3


class Update(NamedTuple):
    """What one token adds to an answer."""

    #: None for the end token, which is no part of the answer.
    token: int | None
    pieces: list[Piece]
    logprob: Logprob | None
    calls: list[dict[str, Any]]
    #: The engine's working time since it was first asked for this answer.
    seconds: float
    finish_reason: FinishReason | None


class Stream:
    """Its prompt and `chosen` tokens are the truth. Its context only caches them, and may go between steps."""

    def __init__(self, prompt: Prompt, answer: Answer, is_turn: bool, context: Context | None = None) -> None:
        """`is_turn` says that the prompt went through the chat template. A chat brings its own `context`."""
        self.prompt = prompt
        self.answer = answer
        self.is_turn = is_turn
        self.chat_context = context
        self.context: Context | None = None
        self.chosen: list[int] = []
        self.updates: deque[Update] = deque()
        #: The prompt's tokens that did not have to be computed.
        self.cached_tokens = context.cached if context else 0
        self.was_admitted = False
        #: Whether it needs no more steps, and whether it gets no more updates.
        self.is_spent = self.has_ended = not answer.most
        self.error: BaseException | None = None
        #: Whether its reader takes all the updates at the end.
        self.is_batch = False
        #: The scheduler's reference to it. If that is dead, as after the collector has run, it must be enlisted again.
        self.ticket: weakref.ref[Stream] | None = None
        #: By the engine's clock.
        self.started: float | None = None
        #: Where its prompt's steps must end, so that a recurrent state is kept for others.
        self.stops: list[int] = []
        #: A stream that is computing the same start of a prompt, and that start's length.
        self.twin: tuple[weakref.ref[Stream], int] | None = None
        #: What speculation keeps for it.
        self.guesses: Any = None
        self._randoms: list[int] = []
        self._mask_debt = 0.0

    @property
    def left(self) -> int:
        """The most tokens that it may still take."""
        return self.answer.most - len(self.chosen)

    @property
    def is_constrained(self) -> bool:
        return self.answer.request.is_constrained

    @property
    def row(self) -> Row:
        sampling = self.answer.request.sampling
        return Row(sampling, self._prompt_set if sampling.penalises else (), self.chosen, self.is_constrained)

    def randoms(self, count: int) -> list[int]:
        """For the next tokens. Each place in the answer has its own bits, whichever step comes to choose it."""
        if not self.answer.request.sampling.temperature:
            return [0] * count
        while len(self._randoms) < len(self.chosen) + count:
            self._randoms += self._rng.integers(1 << 32, size=_DRAWN_AHEAD).tolist()
        return self._randoms[len(self.chosen) : len(self.chosen) + count]

    def take(self, tokens: list[int]) -> int:
        """Note chosen tokens, and return how many count. Steps that were queued ahead may have gone past the end."""
        ends = self.answer.ends
        count = len(tokens) if ends.isdisjoint(tokens) else 1 + [token in ends for token in tokens].index(True)
        self.chosen += tokens[:count]
        self.is_spent = not self.left or self.chosen[-1] in ends
        return count

    def deliver(self, choices: Sequence[Sequence[int]], start: float, stop: float) -> None:
        """Turn a head's columns into updates. The steps ran between those times."""
        answer = self.answer
        alternatives = answer.request.sampling.logprobs
        each = (stop - start) / len(choices)
        for number, columns in enumerate(choices, 1):
            tokens = len(answer.tokens)
            calls = len(answer.tool_calls)
            try:
                pieces = answer.push(columns[0])
            except Exception as error:  # such as a grammar that is stuck, which must harm no other stream
                self.end(error)
                return
            token = columns[0] if len(answer.tokens) > tokens else None
            logprob = None if token is None else logprob_of(columns, alternatives)
            seconds = start + number * each - (self.started or 0.0)
            self.updates.append(
                Update(token, pieces, logprob, answer.tool_calls[calls:], seconds, answer.finish_reason)
            )
            if answer.finish_reason:
                self.end()
                return

    def deliver_within_budget(self, choices: Sequence[Sequence[int]], start: float, stop: float) -> None:
        """As `deliver`, but a grammar that keeps other streams waiting ends its own."""
        before = thread_time()
        self.deliver(choices, start, stop)
        self._mask_debt = max(self._mask_debt + thread_time() - before - _MASK_SECONDS, 0.0)
        if self._mask_debt > _MASK_BURST_SECONDS and not self.has_ended:
            self.end(ArgumentError("the grammar or schema is too slow beside other requests, and may be ambiguous"))

    def end(self, error: BaseException | None = None) -> None:
        self.error = self.error or error
        self.is_spent = self.has_ended = True

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.answer.request.seed)

    @cached_property
    def _prompt_set(self) -> Any:
        return np.unique(self.prompt.tokens)
