"""Who may ask: whoever has the key, or without one, anyone but a web page."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import Scope

from opwright.errors import require
from opwright.server.refusals import Refusal

#: Public DNS has no names under these, so a stranger cannot point one at this machine.
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")


class Guard:
    def __init__(self, api_key: str | None, origins: Sequence[str]) -> None:
        require_key(api_key)
        self._key = None if api_key is None else _digest(api_key)
        self._origins = origins

    def check(self, scope: Scope, headers: Headers) -> None:
        if self._key is not None:
            self._check_key(self._key, headers.get("authorization", ""))
            return
        self._check_origin(headers.get("origin", ""))
        address = (scope.get("server") or [""])[0]
        if is_loopback(address) and not _is_local(headers.get("host", "")):
            # A page whose name is pointed at 127.0.0.1 (DNS rebinding) is of the same origin, but sends that name.
            raise Refusal(403, "the Host header names another machine; behind a proxy, give the server an API key")

    def _check_key(self, key: bytes, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        if not (hmac.compare_digest(_digest(given.strip()), key) and scheme.lower() == "bearer"):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise Refusal(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})

    def _check_origin(self, origin: str) -> None:
        """A page may POST to any server without asking first. Desktop apps and extensions have other schemes."""
        is_page = origin == "null" or origin.startswith(("http://", "https://"))
        if is_page and origin not in self._origins and "*" not in self._origins:
            raise Refusal(403, "requests from web pages are refused; allow this one's origin with --allow-origin")


def require_key(key: str | None) -> None:
    sendable = key is None or (isinstance(key, str) and key.isascii() and key.split() == [key])
    require(sendable, "the API key must be ASCII text without spaces, and not empty")


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken does not tell the key's length either."""
    return hashlib.sha256(key.encode()).digest()


def is_loopback(address: str) -> bool:
    return address == "::1" or address.removeprefix("::ffff:").startswith("127.")


def _is_local(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
    if "." not in name or name.endswith(_LOCAL_DOMAINS):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
