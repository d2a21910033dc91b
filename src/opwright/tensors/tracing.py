"""Whether this thread is tracing a function, in which case tensors are stand-ins that have no values."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opwright.errors import ArgumentError

if TYPE_CHECKING:
    from opwright.compiler.trace import Trace


def escaped() -> ArgumentError:
    return ArgumentError("a tensor that was made inside ow.compile has no values: return it from the function")


class _Active(threading.local):
    trace: Trace | None = None


active = _Active()


@contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    """Record into this trace. With None, operators run at once again."""
    outer, active.trace = active.trace, trace
    try:
        yield
    finally:
        active.trace = outer
