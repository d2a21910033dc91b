"""The generations that answer one request: starting them, reading them together, and counting their tokens."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from opwright.models import Generation, LanguageModel
from opwright.models.llm.engine.stream import Update
from opwright.server.catalog import Served
from opwright.server.exchange import Exchange
from opwright.server.generating.options import MOST_CHARACTERS_A_TOKEN, Options
from opwright.server.records import Record
from opwright.server.refusals import Refusal

_T = TypeVar("_T")


class Choice:
    """One answer. Its attributes cover the updates that have been yielded."""

    def __init__(self, index: int, generation: Generation, record: Record, one_call: bool) -> None:
        """With `one_call` the answer ends at its first tool call."""
        self.index = index
        self.generation = generation
        self.finish_reason: str | None = None
        self.tool_calls: list[dict[str, Any]] = []
        self.tokens = 0
        #: The tokens up to the end of the reasoning.
        self.reasoning_tokens = 0
        self._record = record
        self._one_call = one_call

    async def updates(self) -> AsyncIterator[list[Update]]:
        """The tokens that have come since the last list. There is at least one list, and the last sets the reason."""
        generation = self.generation
        first = None
        async for updates in generation._updates():
            if first is None:
                first = self._note_first_token()
            self._count(updates)
            self.finish_reason = generation.finish_reason
            if generation.tool_calls:
                self._note_calls()
            if self.finish_reason and self.tokens > 1:
                self._record.token_seconds = (self._record.elapsed() - first) / (self.tokens - 1)
            yield updates
            if self.finish_reason:
                return
        self.finish_reason = generation.finish_reason
        yield []

    def _note_first_token(self) -> float:
        now = self._record.elapsed()
        if self._record.first_token is None:
            self._record.first_token = now
        return now

    def _count(self, updates: list[Update]) -> None:
        for token, pieces, _, _, _, _ in updates:
            self.tokens += token is not None
            if pieces and pieces[0].kind == "reasoning":
                self.reasoning_tokens = self.tokens

    def _note_calls(self) -> None:
        self.tool_calls = self.generation.tool_calls[: 1 if self._one_call else None]
        if self._one_call:
            self.finish_reason = "tool_calls"
            self.generation.close()


class Choices:
    """`n` answers to each prompt, in the prompts' order. They are closed when the request ends."""

    def __init__(self, exchange: Exchange, served: Served[LanguageModel], n: int = 1, one_call: bool = False) -> None:
        self.all: list[Choice] = []
        self._served = served
        self._n = n
        self._one_call = one_call
        self._record = exchange.record
        exchange.cleanup.callback(self._close)

    async def add(self, prompt: Any, options: Options) -> None:
        """All that can refuse the prompt happens here, and nothing runs yet."""
        seed = options["seed"]
        for number in range(self._n):
            own = options | {"seed": None if seed is None else seed + number}
            generation = await self._served.call(_generate, self._served.model, prompt, own)
            self.all.append(Choice(len(self.all), generation, self._record, self._one_call))

    async def each(self, read: Callable[[Choice], Coroutine[Any, Any, _T]]) -> list[_T]:
        """Read all at once, so that they share the engine's batches."""
        if len(self.all) == 1:
            return [await read(self.all[0])]
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(read(choice)) for choice in self.all]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many answers it has."""
        firsts = [choice.generation for choice in self.all[:: self._n]]
        prompt = sum(generation.prompt_tokens for generation in firsts)
        completion = sum(choice.tokens for choice in self.all)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(generation.cached_tokens for generation in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in self.all)},
        }

    def _close(self) -> None:
        for choice in self.all:
            choice.generation.close()
        usage = self.usage()
        self._record.prompt_tokens = usage["prompt_tokens"]
        self._record.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        self._record.generated_tokens = usage["completion_tokens"]


def _generate(model: LanguageModel, prompt: Any, options: Options) -> Generation:
    require_short(model, [prompt, options.get("tools"), options.get("template_args")])
    return model.generate(prompt, **options)


def require_short(model: LanguageModel, parts: Sequence[Any]) -> None:
    """Tokenising megabytes, only to find that they do not fit, would hold up other requests."""
    if (size := _size(parts)) > MOST_CHARACTERS_A_TOKEN * model.context_length:
        message = f"the prompt's {size} characters do not fit the context of {model.context_length} tokens"
        raise Refusal(400, message, code="context_length_exceeded")


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(len, value)) + _size(list(value.values()))
    if isinstance(value, list):
        return len(value) if set(map(type, value)) == {int} else sum(map(_size, value))
    return 1
