"""What every route shares: the guard, the body, the watch for a hang-up, errors, the log and the metrics."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from opwright.server.exchange import Exchange, Service
from opwright.server.records import log_failure, log_request
from opwright.server.refusals import Refusal, refusal_for

Handler = Callable[[Exchange], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Endpoint:
    """An ASGI app. With no `method` it takes any."""

    service: Service
    route: str
    method: str | None
    handler: Handler
    guarded: bool = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.service, self.route, scope, receive, send)
        try:
            with exchange.cleanup:
                await self._answer(exchange)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = refusal_for(error)
            if refusal.status >= 500:
                log_failure(exchange.record, error)
            await exchange.refuse(refusal)
        finally:
            exchange.record.seconds = exchange.record.elapsed()
            self.service.metrics.observe(exchange.record)
            log_request(exchange.record)

    async def _answer(self, exchange: Exchange) -> None:
        if self.guarded:
            self.service.guard.check(exchange.scope, exchange.headers)
        method = exchange.scope["method"].replace("HEAD", "GET")
        if self.method not in (None, method):
            raise Refusal(405, f"{self.route} takes only {self.method}", headers={"allow": str(self.method)})
        if self.method == "POST":
            await exchange.read_body()
            await _until_hung_up(self.handler, exchange)
        else:
            await self.handler(exchange)


async def _until_hung_up(handler: Handler, exchange: Exchange) -> None:
    """The handler is cancelled wherever it waits: for a thread, for the engine or for the client."""
    try:
        async with asyncio.timeout(None) as deadline:

            async def watch() -> None:
                await exchange.hung_up()
                deadline.reschedule(0)

            watcher = asyncio.create_task(watch())
            try:
                await handler(exchange)
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
