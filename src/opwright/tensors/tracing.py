"""Whether this thread is tracing a function, in which case tensors are stand-ins that have no values."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from opwright.errors import ArgumentError

if TYPE_CHECKING:
    from opwright.compiler.trace import Trace


class NoValues(ArgumentError):
    """Something asked for the elements of a stand-in."""


def escaped() -> NoValues:
    return NoValues("a tensor that was made inside ow.compile has no values: return it from the function")


class _Active(threading.local):
    trace: Trace | None = None


active = _Active()


class untraced:
    """In this block operators run at once, even while a function is traced.

    It is a class and not a `contextmanager`: after Ctrl-C, a generator's `finally` may not run until it is collected.
    """

    def __enter__(self) -> None:
        self._outer = active.trace
        active.trace = None

    def __exit__(self, *_: object) -> None:
        active.trace = self._outer
