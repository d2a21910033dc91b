"""One answer on the host: tokens go in, and text, reasoning and calls come out. It knows nothing of the network."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from opwright.models.llm.controls.dialects import dialect_of
from opwright.models.llm.controls.notations import Call
from opwright.models.llm.controls.prompts import Prompter
from opwright.models.llm.controls.readers import Piece, Start, reader_for
from opwright.models.llm.controls.request import Request
from opwright.models.llm.controls.stops import StopFilter
from opwright.models.llm.controls.tools import new_call
from opwright.models.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from opwright.models.llm.controls.grammars import Matcher, Vocabulary

FinishReason = Literal["stop", "length", "tool_calls"]
#: A tag that opens or closes the reasoning lies within this many tokens of a prompt's end.
_PROMPT_TAIL = 32


class Conventions:
    """What all of a model's answers share."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.tokenizer = tokenizer
        self.dialect = dialect_of(tokenizer)
        self.prompter = Prompter(tokenizer, self.dialect)
        self._size = vocabulary

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        from opwright.models.llm.controls.grammars import Vocabulary  # llguidance loads only if it is needed

        return Vocabulary(self.tokenizer, self._size, self.dialect)

    def start_after(self, prompt: Sequence[int]) -> Start:
        thinking = self.dialect.thinking
        tail = self.tokenizer.decode(prompt[-_PROMPT_TAIL:], show_special=True).rstrip()
        if thinking is None or tail.endswith(thinking.closer):
            return "past"
        return "inside" if tail.endswith(thinking.opener) else "may"


class Answer:
    def __init__(
        self, conventions: Conventions, request: Request, prompt: Sequence[int], most: int, chat: bool
    ) -> None:
        """It ends after `most` tokens. Without `chat` or tools it is plain text, in which nothing is a tag."""
        tokenizer = conventions.tokenizer
        dialect = conventions.dialect
        tools = request.toolbox.callable
        parsed = bool(tools or (chat and dialect.thinking))
        start = conventions.start_after(prompt) if parsed else "past"
        self.tokens: list[int] = []
        self.tool_calls: list[dict[str, Any]] = []
        self.finish_reason: FinishReason | None = None if most else "length"
        self.request = request
        self.most = most
        self._stream = tokenizer.stream(continues=not chat or request.is_constrained)
        self._reader = reader_for(dialect, tools, start, request.is_constrained) if parsed else None
        self._tags = {number: text for text, number in dialect.tags(bool(tools)).items()} if parsed else {}
        self._stops = StopFilter(request.stops)
        # A control token is no part of the text, so a stop string that spells one is an end token.
        named = {tokenizer.added.get(stop) for stop in request.stops} & tokenizer.control_ids
        #: The tokens that end it.
        self.ends = named | (set() if request.ignore_eos else tokenizer.end_ids)
        self._matcher: Matcher | None = None
        if request.is_constrained:
            self._matcher = conventions.vocabulary.matcher(
                request.shape, tools, request.toolbox.required, start, parsed
            )
            self._closer = conventions.vocabulary.closer
            self._closed = 0

    @property
    def mask(self) -> NDArray[np.uint32] | None:
        """Under a grammar, the tokens that may come next: token t has bit t % 32 of word t // 32."""
        if self._matcher is None:
            return None
        if (token := self._forced()) is None:
            return self._matcher.mask
        mask = np.zeros_like(self._matcher.mask)
        mask[token // 32] = 1 << token % 32
        return mask

    def push(self, token: int) -> list[Piece]:
        """What this token completes. After the last one, `finish_reason` is set and nothing is held back."""
        if token in self.ends:
            if self._matcher:
                self._matcher.require(token)
            return self._finish("", "stop")
        if self._matcher:
            self._closed = self._closed + 1 if token == self._forced() else 0
            self._matcher.push(token)
        self.tokens.append(token)
        text = self._stream.push(token) or self._tags.get(token, "")
        if self._matcher and self._matcher.is_complete:
            return self._finish(text, "stop")
        if len(self.tokens) == self.most:
            return self._finish(text, "length")
        pieces = self._pieces(text, final=False)
        if self._stops.stopped:
            self.finish_reason = "tool_calls" if self.tool_calls else "stop"
        return pieces

    def _forced(self) -> int | None:
        """Reasoning is closed once it has taken half of the tokens, to leave room for what the grammar asks."""
        if not (self._matcher and self._reader and self._reader.is_reasoning and 2 * len(self.tokens) >= self.most):
            return None
        token = self._closer[self._closed]
        return token if self._matcher.allows(token) else None  # it is not allowed inside a character

    def _finish(self, text: str, reason: FinishReason) -> list[Piece]:
        pieces = self._pieces(text + self._stream.finish(), final=True)
        cut = reason == "length" and not self._stops.stopped
        self.finish_reason = "length" if cut else "tool_calls" if self.tool_calls else "stop"
        return pieces

    def _pieces(self, text: str, final: bool) -> list[Piece]:
        if not (self._reader or self._stops.stops):
            return [Piece("text", text)] if text else []  # a GPU idles meanwhile, so the usual case is kept short
        pieces = []
        for item in self._reader.push(text, final) if self._reader else [Piece("text", text)]:
            if self._stops.stopped:
                break
            if isinstance(item, Call):
                self.tool_calls.append(new_call(item))
            else:
                pieces.append(Piece("text", self._stops.push(item.text)) if item.kind == "text" else item)
        if final:
            pieces.append(Piece("text", self._stops.push("", final=True)))
        return [piece for piece in pieces if piece.text]
