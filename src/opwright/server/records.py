"""What is noted of each request, and its line in the log. No text that a client sent is part of either."""

import logging
import secrets
import traceback
from dataclasses import dataclass, field
from time import perf_counter

from opwright.errors import DeviceError, KernelError, OutOfMemoryError

log = logging.getLogger("opwright.server")
#: nginx's status for a client that hung up.
HUNG_UP = 499
#: They are polled, and would drown the rest.
_QUIET_ROUTES = ("/health", "/metrics")


@dataclass
class Record:
    #: The route's pattern, and not the path that was asked for.
    route: str
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    started: float = field(default_factory=perf_counter)
    status: int = HUNG_UP
    #: The name under which the model is served, and not the one that was asked for.
    model: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    #: In seconds from the start.
    first_token: float | None = None
    seconds: float = 0.0
    #: The mean time between an answer's tokens.
    token_seconds: float | None = None

    def elapsed(self) -> float:
        return perf_counter() - self.started


def log_request(record: Record) -> None:
    level = logging.DEBUG if record.route in _QUIET_ROUTES and record.status == 200 else logging.INFO
    if not log.isEnabledFor(level):
        return
    words = [record.route, str(record.status)]
    if record.model:
        words.append(f"model={record.model}")
    if record.prompt_tokens:
        words.append(f"prompt={record.prompt_tokens}")
    if record.first_token is not None:
        words.append(f"cached={record.cached_tokens} generated={record.generated_tokens}")
        words.append(f"first_token={record.first_token:.3f}s")
    log.log(level, "%s total=%.3fs id=%s", " ".join(words), record.seconds, record.id)


def log_failure(record: Record, error: Exception) -> None:
    """An exception's message may quote the request, unless it is the device's."""
    words = f": {error}" if isinstance(error, DeviceError | KernelError | OutOfMemoryError) else ""
    where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("id=%s failed with %s%s\n%s", record.id, type(error).__name__, words, where)
