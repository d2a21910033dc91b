"""One request and its answer, on plain ASGI."""

import asyncio
import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from opwright.server.catalog import Catalog, Served, Task
from opwright.server.fields import Fields
from opwright.server.guard import Guard
from opwright.server.limits import Limits
from opwright.server.metrics import Metrics
from opwright.server.parsing import parse_json
from opwright.server.records import Record
from opwright.server.refusals import Refusal, busy

#: In bytes a second. An upload that keeps this rate never runs out of time.
_SLOWEST_UPLOAD = 16 << 10
#: A larger body is parsed off the event loop.
_SMALL_BODY = 64 << 10
#: The last one keeps nginx from buffering the stream.
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}

#: It writes only ASCII, so no client can take a character such as U+2028 for the end of an event's line.
dumps: Callable[[Any], str] = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def event(value: Any) -> str:
    """A server-sent event."""
    return f"data: {dumps(value)}\n\n"


@dataclass
class Service:
    """What all of an app's requests share. Only its event loop changes this."""

    catalog: Catalog
    limits: Limits
    guard: Guard
    metrics: Metrics
    #: The bytes in the bodies of the requests under way.
    buffered: int = 0


class Exchange:
    def __init__(self, service: Service, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        self.service = service
        self.limits = service.limits
        self.scope = scope
        self.headers = Headers(scope=scope)
        self.record = Record(route)
        self.body = b""
        #: It is unwound when the request ends, however that comes about.
        self.cleanup = ExitStack()
        #: The event that tells of a failure once a stream has begun.
        self.failure_event: Callable[[Refusal], str] = _error_event
        self._receive = receive
        self._send = send
        self._begun = False
        self._buffered = 0

    async def read_body(self) -> None:
        declared = self.headers.get("content-length", "")
        self._require_room(int(declared) if declared.isdecimal() else 0)
        if self.headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "the body must not be compressed")
        self.cleanup.callback(self._release_body)
        try:
            self.body = await self._received()
        except TimeoutError:
            raise Refusal(408, "the body came too slowly", headers={"connection": "close"}) from None

    async def _received(self) -> bytes:
        body = bytearray()
        deadline = asyncio.get_running_loop().time() + self.limits.upload_seconds
        while True:
            async with asyncio.timeout_at(deadline + len(body) / _SLOWEST_UPLOAD):
                message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            self._require_room(len(chunk))
            self._buffered += len(chunk)
            self.service.buffered += len(chunk)
            body += chunk
            if not message.get("more_body"):
                return bytes(body)

    def _require_room(self, more: int) -> None:
        if self._buffered + more > self.limits.body_bytes:
            raise Refusal(413, f"the body is over the limit of {self.limits.body_bytes} bytes", code="limit_exceeded")
        if more and self.service.buffered + more > self.limits.buffered_bytes:
            raise busy("the server holds too many requests")

    def _release_body(self) -> None:
        self.service.buffered -= self._buffered

    async def hung_up(self) -> None:
        """Return when the client has gone. The body must have been read."""
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def json(self) -> Fields:
        if len(self.body) <= _SMALL_BODY:
            return parse_json(self.body)
        return await asyncio.to_thread(parse_json, self.body)

    def admit(self, name: str | None, task: Task, answers: int = 1) -> Served[Any]:
        """Choose the model, and hold places in its queue until the request ends."""
        served = self.service.catalog.choose(name, task)
        self.record.model = served.name
        self.cleanup.enter_context(served.admit(answers))
        return served

    async def reply(self, value: Any) -> None:
        await self.reply_with(dumps(value).encode())

    async def reply_with(
        self, body: bytes, kind: str = "application/json", status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        await self._begin(status, {"content-type": kind, "content-length": str(len(body)), **(headers or {})})
        self.record.status = status
        await self._send({"type": "http.response.body", "body": body})

    async def begin_stream(self) -> None:
        await self._begin(200, _STREAM_HEADERS)

    async def write(self, events: str) -> None:
        """It waits while the client is behind."""
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": True})

    async def end_stream(self, events: str, status: int = 200) -> None:
        self.record.status = status
        await self._send({"type": "http.response.body", "body": events.encode()})

    async def refuse(self, refusal: Refusal) -> None:
        if self._begun:
            await self.end_stream(self.failure_event(refusal), refusal.status)
        else:
            body = dumps({"error": refusal.as_json()}).encode()
            await self.reply_with(body, status=refusal.status, headers=refusal.headers)

    async def _begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._begun = True
        named = {**headers, "x-request-id": self.record.id, "x-content-type-options": "nosniff"}
        raw = [(name.encode(), value.encode()) for name, value in named.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})


def _error_event(refusal: Refusal) -> str:
    return event({"error": refusal.as_json()})
