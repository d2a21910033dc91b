"""The envelope of a chat completion or a completion, whole or as a stream of chunks."""

import time
from collections.abc import Callable, Coroutine
from typing import Any

from opwright.server.exchange import Exchange, dumps, event
from opwright.server.fields import Fields
from opwright.server.generating.choices import Choice, Choices

#: Stands for a token's text while a chunk is cut in two. No model's name can hold it, as a path cannot.
HOLE = "\0"


def envelope(exchange: Exchange, prefix: str, kind: str) -> dict[str, Any]:
    record = exchange.record
    return {"id": f"{prefix}-{record.id}", "object": kind, "created": int(time.time()), "model": record.model}


class Chunks:
    """Writes a stream's events. The usual one is a token's text between two strings that were made beforehand."""

    def __init__(self, body: Fields, head: dict[str, Any], choices: Choices) -> None:
        options = body.child("stream_options")
        self._ends_with_usage = options.get("include_usage", bool, False)
        self._has_running_usage = self._ends_with_usage and options.get("continuous_usage_stats", bool, False)
        self._head = head
        self._choices = choices

    async def send(self, exchange: Exchange, stream: Callable[[Choice], Coroutine[Any, Any, None]]) -> None:
        await exchange.begin_stream()
        await self._choices.each(stream)
        usage = event(self._head | {"choices": [], "usage": self._choices.usage()}) if self._ends_with_usage else ""
        await exchange.end_stream(f"{usage}data: [DONE]\n\n")

    def opened(self, item: dict[str, Any]) -> str:
        """The event with this item of `choices`, but for its `ending`."""
        return f"data: {dumps(self._head | {'choices': [item]})[:-1]}"

    def around(self, item: dict[str, Any]) -> tuple[str, str]:
        """What `opened` gives before and after the item's `HOLE`."""
        before, _, after = self.opened(item).rpartition(dumps(HOLE))
        return before, after

    def ending(self, choice: Choice, tokens: int) -> str:
        """The end of an event that follows so many of the choice's tokens."""
        if not self._has_running_usage:
            return ',"usage":null}\n\n' if self._ends_with_usage else "}\n\n"
        prompt = choice.generation.prompt_tokens
        counts = f'"prompt_tokens":{prompt},"completion_tokens":{tokens},"total_tokens":{prompt + tokens}'
        return f',"usage":{{{counts}}}}}\n\n'
