"""A generation: an answer as its reader sees it."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from opwright.models.llm.controls.answer import FinishReason
from opwright.models.llm.controls.readers import Piece
from opwright.models.llm.engine.engine import Engine
from opwright.models.llm.engine.stream import Stream, Update
from opwright.models.llm.sampling import Logprob


@dataclass
class Generation(Iterator[str]):
    """Yields text as it comes, to `for` or `async for`. Reasoning and tool calls are no part of that text.

    Nothing runs until it is read, and its fields cover what has been read. It has one reader at a time.
    """

    prompt_tokens: int
    #: The tokens generated so far.
    tokens: list[int]
    #: The time until the first token.
    prompt_seconds: float = 0.0
    #: The time from the second token to the last. The second is left out, as it waits for the decode step to compile.
    decode_seconds: float = 0.0
    #: The tokens that `decode_seconds` covers.
    decoded_tokens: int = 0
    #: The prompt's tokens that were in the cache already. Only a chat knows that before the first token.
    cached_tokens: int = 0
    _unread: deque[Piece] = field(default_factory=deque, repr=False)
    #: "length" if `max_tokens` or the context ended the answer, else "tool_calls" or "stop". None until it ends.
    finish_reason: FinishReason | None = None
    #: What the model has thought so far, before its answer.
    reasoning: str = ""
    #: In OpenAI's form: each has an "id", a "type" and a "function", whose "arguments" are JSON text.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    #: One for each of the `tokens`, if they are asked for.
    logprobs: list[Logprob] = field(default_factory=list)
    #: The text so far.
    text: str = ""
    _source: tuple[Engine, Stream] | None = field(default=None, repr=False, compare=False)
    #: A chat's message, which the answer is written into.
    _message: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    #: The times of the first two updates, and how many there have been.
    _first_seconds: list[float] = field(default_factory=list, repr=False, compare=False)
    _count: int = field(default=0, repr=False, compare=False)

    def __next__(self) -> str:
        while piece := self._next_piece():
            if piece.kind == "text":
                return piece.text
        raise StopIteration

    def __aiter__(self) -> AsyncIterator[str]:
        return self

    async def __anext__(self) -> str:
        while True:
            while not self._unread and (source := self._source):
                await source[0].wait_async(source[1])
                self._read_one()
            if not self._unread:
                raise StopAsyncIteration
            if (piece := self._unread.popleft()).kind == "text":
                return piece.text

    def pieces(self) -> Iterator[Piece]:
        """Yield the reasoning too as it comes. A piece has a `kind`, "reasoning" or "text", and a `text`."""
        while piece := self._next_piece():
            yield piece

    def close(self) -> None:
        """End it where it is, and free its share of the model. Any thread may call this. To drop it does the same."""
        source, self._source = self._source, None
        if source:
            source[0].close(source[1])

    async def _updates(self) -> AsyncIterator[list[Update]]:
        """Yield all the updates that have come since the last ones. The fields cover them, `finish_reason` included."""
        while source := self._source:
            await source[0].wait_async(source[1])
            updates = self._read_all()
            self._unread.clear()
            if updates:
                yield updates

    def _next_piece(self) -> Piece | None:
        try:
            while not self._unread and (source := self._source):
                source[0].wait(source[1])
                self._read_one()
        except BaseException:
            self.close()  # an interrupted step may have left it anyhow
            raise
        return self._unread.popleft() if self._unread else None

    def _read_all(self) -> list[Update]:
        """An error is kept for the next call, unless there is nothing else to read."""
        if not (source := self._source):
            return []
        stream = source[1]
        has_ended = stream.has_ended
        updates = self._read(stream, len(stream.updates))
        if updates[-1].finish_reason if updates else has_ended:
            self._finish(stream)
        return updates

    def _read_one(self) -> None:
        """Take in the next update. If there is none the stream has ended, and so does the generation."""
        if (source := self._source) and not self._read(source[1], min(len(source[1].updates), 1)):
            self._finish(source[1])

    def _read(self, stream: Stream, count: int) -> list[Update]:
        updates = [stream.updates.popleft() for _ in range(count)]
        if updates:
            self.cached_tokens = stream.cached_tokens
            self.tokens += [each.token for each in updates if each.token is not None]
            self.logprobs += [each.logprob for each in updates if each.logprob]
            self.tool_calls += [call for each in updates for call in each.calls]
            self._time(updates)
            self._add([piece for each in updates for piece in each.pieces])
        return updates

    def _time(self, updates: list[Update]) -> None:
        self._first_seconds += [each.seconds for each in updates[: 2 - len(self._first_seconds)]]
        self._count += len(updates)
        self.prompt_seconds = self._first_seconds[0]
        self.decode_seconds = updates[-1].seconds - self._first_seconds[-1]
        self.decoded_tokens = self._count - len(self._first_seconds)

    def _add(self, pieces: list[Piece]) -> None:
        self._unread += pieces
        self.text += "".join([piece.text for piece in pieces if piece.kind == "text"])
        self.reasoning += "".join([piece.text for piece in pieces if piece.kind != "text"])
        if self._message is None:
            return
        for piece in pieces:
            name = "content" if piece.kind == "text" else "reasoning_content"
            self._message[name] = self._message.get(name, "") + piece.text

    def _finish(self, stream: Stream) -> None:
        self._source = None
        if stream.error:
            raise stream.error
        self.finish_reason = stream.answer.finish_reason
        if self._message is not None and self.tool_calls:
            self._message["tool_calls"] = deepcopy(self.tool_calls)


def start(engine: Engine, stream: Stream) -> Generation:
    return Generation(len(stream.prompt.tokens), [], cached_tokens=stream.cached_tokens, _source=(engine, stream))


def finish_all(generations: list[Generation]) -> None:
    """Run them side by side to their ends. Their text can still be read."""
    sources = [generation._source for generation in generations]
    try:
        for engine, stream in filter(None, sources):
            stream.is_batch = True
            engine.scheduler.enlist(stream)
        for generation in generations:
            while source := generation._source:
                source[0].wait(source[1])
                generation._read_all()
    finally:
        for generation in generations:
            generation.close()
