"""The server's event loop.

On Windows, asyncio closes a listening socket for good if a client resets its connection before it is accepted.
"""

import asyncio
import socket
import sys
from typing import Any

if sys.platform == "win32":
    #: The value of uvicorn's option `loop`.
    UVICORN_LOOP = f"{__name__}:new_loop"
    #: ERROR_UNEXP_NET_ERR, ERROR_NETNAME_DELETED, ERROR_CONNECTION_ABORTED, WSAECONNABORTED and WSAECONNRESET.
    _CLIENT_GONE = (59, 64, 1236, 10053, 10054)

    class _Proactor(asyncio.IocpProactor):
        def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
            return asyncio.ensure_future(self._next_client(listener))

        async def _next_client(self, listener: socket.socket) -> Any:
            while True:
                try:
                    return await super().accept(listener)
                except OSError as error:
                    if error.winerror not in _CLIENT_GONE:
                        raise

    def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A client that has gone is no fault to log."""
        if getattr(context.get("exception"), "winerror", None) not in _CLIENT_GONE:
            loop.default_exception_handler(context)

    def new_loop() -> asyncio.AbstractEventLoop:
        loop = asyncio.ProactorEventLoop(_Proactor())
        loop.set_exception_handler(_report)
        return loop

else:
    UVICORN_LOOP = "auto"
