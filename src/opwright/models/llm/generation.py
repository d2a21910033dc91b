"""A generation: the loop that chooses its tokens, and what it gives."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from opwright import Device
from opwright.models.llm.context import Context
from opwright.models.llm.controls.answer import Answer, FinishReason
from opwright.models.llm.controls.readers import Piece
from opwright.models.llm.plans import MOST_AHEAD
from opwright.models.llm.runner import Runner
from opwright.models.llm.sampling import Logprob, Row, Sampler


@dataclass
class Generation(Iterator[str]):
    """Yields text as it comes, and counts tokens and time. Reasoning and tool calls are no part of that text."""

    prompt_tokens: int
    #: The tokens generated so far.
    tokens: list[int]
    #: The time until the first token.
    prompt_seconds: float = 0.0
    #: The time from the second token to the last. The second is left out, as it waits for the decode step to compile.
    decode_seconds: float = 0.0
    #: The tokens that `decode_seconds` covers.
    decoded_tokens: int = 0
    #: The prompt's tokens that a chat had in its cache already.
    cached_tokens: int = 0
    _pieces: Iterator[Piece] = field(default_factory=lambda: iter(()), repr=False)
    #: "length" if `max_tokens` or the context ended the answer, else "tool_calls" or "stop". None until it ends.
    finish_reason: FinishReason | None = None
    #: What the model has thought so far, before its answer.
    reasoning: str = ""
    #: In OpenAI's form: each has an "id", a "type" and a "function", whose "arguments" are JSON text.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    #: One for each of the `tokens`, if they are asked for.
    logprobs: list[Logprob] = field(default_factory=list)

    def __next__(self) -> str:
        for piece in self._pieces:
            if piece.kind == "text":
                return piece.text
        raise StopIteration

    def pieces(self) -> Iterator[Piece]:
        """Yield the reasoning too as it comes. A piece has a `kind`, "reasoning" or "text", and a `text`."""
        while piece := next(self._pieces, None):
            yield piece


def start(runner: Runner, context: Context, answer: Answer, vocabulary: int, device: Device) -> Generation:
    """The answer to the prompt that the context holds. The logits lie on `device`. Nothing runs until it is read."""
    result = Generation(len(context.tokens), answer.tokens, cached_tokens=context.cached, tool_calls=answer.tool_calls)
    # With no cycle, a generation that is dropped lets go of its cache at once.
    result._pieces = _decode(weakref.proxy(result), runner, context, answer, vocabulary, device)
    return result


def _decode(
    result: Generation, runner: Runner, context: Context, answer: Answer, vocabulary: int, device: Device
) -> Iterator[Piece]:
    start = perf_counter()
    request = answer.request
    masked = request.is_constrained
    sampler = Sampler([Row(request.sampling, context.tokens, masked=masked)], vocabulary, device)
    rng = np.random.default_rng(request.seed)
    randoms = iter(lambda: int(rng.integers(1 << 32)) if sampler.head.draws else 0, None)
    # A grammar's mask depends on the token before, so then no step can be queued ahead.
    ahead = 1 if masked else MOST_AHEAD
    sampler.allow([answer.mask])
    steps = runner.continuation(context, sampler.head, sampler.arguments, randoms, answer.most, ahead)
    for number, columns in enumerate(steps):
        pieces = answer.push(columns[0])
        if len(answer.tokens) > number and (logprob := sampler.logprob(0, columns)):
            result.logprobs.append(logprob)
        if masked and not answer.finish_reason:
            sampler.allow([answer.mask])
        if number == 0:
            result.prompt_seconds = perf_counter() - start
        elif number > 1:
            result.decode_seconds += perf_counter() - start
            result.decoded_tokens += 1
        for piece in pieces:
            if piece.kind == "reasoning":
                result.reasoning += piece.text
            yield piece
        if answer.finish_reason:
            break
        start = perf_counter()
    result.finish_reason = answer.finish_reason
