"""Errors in OpenAI's form."""

from collections.abc import Mapping
from typing import Any

from opwright.errors import ArgumentError, ArgumentTypeError, Error, ModelError, OutOfRangeError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
#: What a model raises for bad input. A `ModelError` is its chat template's refusal of the messages.
_BAD_INPUT = (ArgumentError, ArgumentTypeError, OutOfRangeError, ModelError)


class Refusal(Exception):
    """`param` names the field at fault, and `code` is a word for programs."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers or {}

    def as_json(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


def invalid(param: str, fault: str) -> Refusal:
    return Refusal(400, f"{param} {fault}", param)


def unsupported(param: str, reason: str) -> Refusal:
    return Refusal(400, f"{param} is not supported: {reason}", param, "unsupported_parameter")


def busy(message: str) -> Refusal:
    return Refusal(429, f"{message}; try again soon", code="server_busy", headers={"retry-after": "1"})


def require_at_most(param: str, found: float, limit: float, unit: str) -> None:
    if found > limit:
        raise Refusal(400, f"{param} has {found} {unit}, over the limit of {limit}", param, "limit_exceeded")


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, _BAD_INPUT):
        too_long = "do not fit the context" in str(error)
        return Refusal(400, str(error), code="context_length_exceeded" if too_long else None)
    if isinstance(error, MemoryError):
        return Refusal(503, "the server has no memory for this request", code="out_of_memory")
    return Refusal(500, str(error) if isinstance(error, Error) else "the server failed; its log says where")
