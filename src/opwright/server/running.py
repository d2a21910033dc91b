"""Runs the app in uvicorn."""

import asyncio
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from opwright.errors import ArgumentError, require
from opwright.server.limits import Limits
from opwright.system.event_loop import UVICORN_LOOP

#: The most bytes in a request's line and headers.
MOST_HEAD_BYTES = 64 << 10
#: Longer than clients and load balancers keep an idle connection, so that none is closed just as it is used again.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before the server runs wait for it. Port 0 is any free one."""
    require(0 <= port < 1 << 16, f"the port must be from 0 to 65535, and is {port}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # a TypeError is a name that cannot be encoded
        cause = error.__context__ if isinstance(error.__context__, OSError) else error  # what `bind` itself raised
        reason = "no such host" if isinstance(cause, socket.gaierror | TypeError) else cause.strerror
        raise ArgumentError(f"cannot listen on {host} port {port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; Nagle would delay tokens
    return listener


def url_of(listener: socket.socket) -> str:
    """Where a client on this machine finds it."""
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: ASGIApp, limits: Limits) -> uvicorn.Server:
    """Its `run([listener])` returns once `should_exit` is set and the running answers have ended."""
    config = uvicorn.Config(
        app,
        http=type("Protocol", (_BoundedProtocol,), {"limits": limits}),
        loop=UVICORN_LOOP,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)


class _BoundedProtocol(HttpToolsProtocol):
    """Drops what an app cannot see: a head that is too long or too slow, and a client that has stopped reading."""

    limits: Limits
    _head_bytes = 0
    #: Each runs only while the server waits for that.
    _head_timer: asyncio.TimerHandle | None = None
    _reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_head()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._await_head()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_timer:
            self._head_bytes += len(data)
            if self._head_bytes > MOST_HEAD_BYTES:
                self.transport.abort()

    def on_headers_complete(self) -> None:
        _cancel(self._head_timer)
        self._head_timer = None
        super().on_headers_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reader_timer = self.loop.call_later(self.limits.stall_seconds, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel(self._reader_timer)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_timer)
        _cancel(self._reader_timer)
        super().connection_lost(exc)

    def _await_head(self) -> None:
        _cancel(self._head_timer)
        self._head_bytes = 0
        self._head_timer = self.loop.call_later(self.limits.upload_seconds, self.transport.abort)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
