"""Tells reasoning, text and tool calls apart in an answer, as it comes. How it is cut into pieces changes nothing."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from opwright.models.llm.controls.dialects import Dialect
from opwright.models.llm.controls.notations import HARMONY, Call, Tools
from opwright.models.llm.controls.stops import split_at


class Piece(NamedTuple):
    kind: Literal["text", "reasoning"]
    text: str


#: Whether the prompt leaves the model "inside" its reasoning, or where it "may" begin to reason, or "past" that.
Start = Literal["inside", "may", "past"]


class Reader:
    """A state machine. Each state takes what it can of the held text, and sets the state that follows."""

    def __init__(self, dialect: Dialect, tools: Tools, start: Start, exact: bool) -> None:
        """An `exact` answer follows a grammar, so once its text has begun, nothing in it is a tag."""
        self._notation = dialect.notation
        self._thinking = dialect.thinking
        self._tools = tools
        self._exact = exact
        self._held = ""
        self._final = False
        self._found: list[Piece | Call] = []
        self._has_reasoned = False
        self._state: Callable[[], None] = self._reasoning if start == "inside" else self._beginning(start)

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    def push(self, text: str, final: bool = False) -> list[Piece | Call]:
        self._held += text
        self._final = final
        self._found = []
        before = None
        while before != (self._state, len(self._held)):
            before = (self._state, len(self._held))
            self._state()
        return self._found

    def _beginning(self, start: Start) -> Callable[[], None]:
        raise NotImplementedError

    def _after_reasoning(self) -> None:
        raise NotImplementedError

    def _emit(self, kind: Literal["text", "reasoning"], text: str) -> None:
        if text:
            self._found.append(Piece(kind, text))

    def _may_become(self, *markers: str) -> bool:
        return not self._final and any(marker.startswith(self._held.lstrip()) for marker in markers)

    def _reasoning(self) -> None:
        """It is stripped of white space at both ends."""
        assert self._thinking
        text, closer, rest = split_at(self._held, [self._thinking.closer], self._final)
        text = text if self._has_reasoned else text.lstrip()
        words = text.rstrip()
        self._has_reasoned |= bool(words)
        self._emit("reasoning", words)
        self._held = rest if closer else text[len(words) :] + rest
        if closer:
            self._state = self._after_reasoning

    def _verbatim(self) -> None:
        self._emit("text", self._held)
        self._held = ""


class TagReader(Reader):
    """Reasoning comes first, between two tags. Calls begin with an opener."""

    _dropped: tuple[str, ...] = ()
    #: The white space before the calls that are being read, and how much of them has been searched for their closer.
    _space = ""
    _searched = 0

    def _beginning(self, start: Start) -> Callable[[], None]:
        return self._before_reasoning if start == "may" and self._thinking else self._before_text

    def _before_reasoning(self) -> None:
        assert self._thinking
        opener = self._thinking.opener
        if self._held.lstrip().startswith(opener):
            self._held = self._held.lstrip().removeprefix(opener)
            self._state = self._reasoning
        elif not self._may_become(opener):
            self._state = self._before_text

    def _after_reasoning(self) -> None:
        assert self._thinking
        if not self._exact:
            self._dropped = self._thinking.wrapper
            self._state = self._space_skipped
        elif len(self._held) >= len(self._thinking.gap) or self._final:
            self._held = self._held[len(self._thinking.gap) :]
            self._state = self._before_text

    def _space_skipped(self) -> None:
        self._held = self._held.lstrip()
        if self._held:
            self._state = self._before_text

    def _before_text(self) -> None:
        openers = (*self._notation.openers, *self._notation.first_openers) if self._tools else ()
        calls = self._held.lstrip()
        if calls.startswith(openers):
            self._begin_calls(self._held[: -len(calls)], calls)
        elif not self._may_become(*openers):
            self._state = self._text if (openers or self._dropped) and not self._exact else self._verbatim

    def _text(self) -> None:
        """White space at the end is held back, since it is left out before a call."""
        openers = self._notation.openers if self._tools else ()
        text, marker, rest = split_at(self._held, (*openers, *self._dropped), self._final)
        words = text.rstrip() if openers and (marker or not self._final) else text
        self._emit("text", words)
        self._held = text[len(words) :] + rest
        if marker in openers:
            self._begin_calls(text[len(words) :], f"{marker}{rest}")

    def _begin_calls(self, space: str, calls: str) -> None:
        self._space = space
        self._held = calls
        self._searched = 0
        self._state = self._calls

    def _calls(self) -> None:
        """A closer may lie inside a string, so calls count as malformed only when the answer has ended."""
        closer = self._notation.closer
        closed = closer and closer in self._held[max(0, self._searched - len(closer) + 1) :]
        self._searched = len(self._held)
        if not (closed or self._final):
            return
        if read := self._notation.read(self._held, self._tools):
            calls, self._held = read
            self._found += calls
            self._state = self._after_calls
        elif self._final:
            self._emit("text", self._space + self._held[0])  # and the rest is searched again, for later calls
            self._held = self._held[1:]
            self._state = self._verbatim if self._exact else self._text

    def _after_calls(self) -> None:
        if self._held.strip():
            self._state = self._before_text


class HarmonyReader(Reader):
    """gpt-oss's format: messages, each with a header that names its channel and, for a call, its recipient."""

    def _beginning(self, start: Start) -> Callable[[], None]:
        return self._header

    def _after_reasoning(self) -> None:
        self._state = self._header

    def _header(self) -> None:
        header, marker, body = self._held.partition("<|message|>")
        if not self._held.lstrip().startswith(("<|", "to=")) and not self._may_become("<|", "to="):
            self._state = self._text  # the model has left the header out
        elif marker and "to=" in header:
            self._state = self._call
        elif marker:
            self._held = body
            self._state = self._reasoning if "analysis" in header else self._verbatim if self._exact else self._text
        elif self._final:
            words = re.sub(r"<\|\w*\|?>?|\s", "", header).removeprefix("assistant")
            if not any(name.startswith(words) for name in ("assistant", "analysis", "commentary", "final")):
                self._state = self._verbatim

    def _text(self) -> None:
        text, closer, self._held = split_at(self._held, ["<|end|>"], self._final)
        self._emit("text", text)
        if closer:
            self._state = self._header

    def _call(self) -> None:
        """Its token <|call|> ends the answer."""
        if not self._final:
            return
        if read := self._notation.read(self._held, self._tools):
            self._found += read[0]
            self._held = read[1].lstrip().removeprefix("<|call|>").removeprefix("<|end|>")
            self._state = self._header
        else:
            self._state = self._verbatim


def reader_for(dialect: Dialect, tools: Tools, start: Start, exact: bool) -> Reader:
    return (HarmonyReader if dialect.notation is HARMONY else TagReader)(dialect, tools, start, exact)
