"""A response's output items, and the events that tell how they grow."""

import secrets
import time
from dataclasses import dataclass, field
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, NamedTuple

from opwright.models import LanguageModel
from opwright.models.llm.engine.stream import Update
from opwright.server.exchange import dumps
from opwright.server.generating.logprobs import chat_entry
from opwright.server.refusals import Refusal

Json = dict[str, Any]


class _Kind(NamedTuple):
    """How a kind of piece is written: its item's id and fixed fields, and the type of its part."""

    prefix: str
    item: Json
    part: str


_KINDS = {
    "text": _Kind("msg", {"type": "message", "role": "assistant"}, "output_text"),
    "reasoning": _Kind("rs", {"type": "reasoning", "summary": []}, "reasoning_text"),
}


@dataclass
class _Growing:
    """The item that is being written. It has one part."""

    kind: str
    item: Json
    #: The fields by which an event names the part.
    place: Json
    #: A delta event up to its text.
    before: str
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        part = {"type": _KINDS[self.kind].part, "text": "".join(self.texts)}
        return {**part, "annotations": [], "logprobs": self.logprobs} if self.kind == "text" else part


class Output:
    def __init__(self, head: Json, model: LanguageModel, streams: bool) -> None:
        self._head = head
        self._model = model
        self._streams = streams
        self._items: list[Json] = []
        self._growing: _Growing | None = None
        self._calls = 0
        #: The logprobs of tokens whose text is still held back.
        self._held: list[Json] = []
        self._events: list[str] = []
        self._sequence = 0
        for name in ("created", "in_progress"):
            self._emit(name, response=self._response("in_progress"))

    def take_events(self) -> str:
        events = "".join(self._events)
        self._events.clear()
        return events

    def push(self, updates: list[Update], calls: list[Json]) -> None:
        """`calls` are all that the answer has so far."""
        for _, pieces, logprob, _, _, _ in updates:
            if logprob:
                self._held.append(chat_entry(self._model, logprob))
            for kind, text in pieces:
                self._add(kind, text)
        for call in calls[self._calls :]:
            self._add_call(call)

    def finish(self, is_cut: bool, usage: Json) -> Json:
        status = "incomplete" if is_cut else "completed"
        if not (self._items or self._growing):
            self._open("text")
        self._close(status)
        ending = (
            {"incomplete_details": {"reason": "max_output_tokens"}} if is_cut else {"completed_at": int(time.time())}
        )
        response = self._response(status) | ending | {"usage": usage}
        self._emit(status, response=response)
        return response

    def fail(self, refusal: Refusal) -> str:
        """The stream's last events."""
        self._close("incomplete")
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        self._emit("failed", response=self._response("failed") | {"error": {"code": code, "message": str(refusal)}})
        return self.take_events()

    def _response(self, status: str) -> Json:
        empty = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        return self._head | empty | {"status": status, "output": self._items}

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._streams:
            data = {"type": f"response.{name}", "sequence_number": self._sequence, **fields}
            self._events.append(f"event: response.{name}\ndata: {dumps(data)}\n\n")
            self._sequence += 1

    def _add(self, kind: str, text: str) -> None:
        growing = self._growing if self._growing and self._growing.kind == kind else self._open(kind)
        growing.texts.append(text)
        logprobs = ',"logprobs":[]' if kind == "text" else ""
        if self._held and kind == "text":
            growing.logprobs += self._held
            logprobs = f',"logprobs":{dumps(self._held)}'
        self._held.clear()
        if self._streams:
            self._events.append(f'{growing.before}{quoted(text)}{logprobs},"sequence_number":{self._sequence}}}\n\n')
            self._sequence += 1

    def _open(self, kind: str) -> _Growing:
        self._close("completed")
        prefix, fixed, part = _KINDS[kind]
        item = {"id": _new_id(prefix), **fixed, "status": "in_progress", "content": []}
        place = {"item_id": item["id"], "output_index": len(self._items), "content_index": 0}
        name = f"response.{part}.delta"
        before = f'event: {name}\ndata: {dumps({"type": name, **place})[:-1]},"delta":'
        self._growing = _Growing(kind, item, place, before)
        self._emit("output_item.added", output_index=len(self._items), item=item)
        self._emit("content_part.added", **place, part=self._growing.part())
        return self._growing

    def _close(self, status: str) -> None:
        if not (growing := self._growing):
            return
        self._growing = None
        part = growing.part()
        self._emit(
            f"{part['type']}.done", **growing.place, **{key: part[key] for key in part.keys() & {"text", "logprobs"}}
        )
        self._emit("content_part.done", **growing.place, part=part)
        self._done(growing.item | {"status": status, "content": [part]})

    def _add_call(self, call: Json) -> None:
        """A call is known only once it is whole, so its arguments are one delta."""
        self._close("completed")
        self._held.clear()
        self._calls += 1
        function = call["function"]
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], **function}
        place = {"item_id": item["id"], "output_index": len(self._items)}
        begun = item | {"status": "in_progress", "arguments": ""}
        self._emit("output_item.added", output_index=len(self._items), item=begun)
        self._emit("function_call_arguments.delta", **place, delta=function["arguments"])
        self._emit("function_call_arguments.done", **place, **function)
        self._done(item | {"status": "completed"})

    def _done(self, item: Json) -> None:
        self._emit("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
