"""The precision mode, which says how accurately matmuls and attention must round."""

from contextvars import ContextVar
from typing import Literal

from opwright.errors import ArgumentError

Mode = Literal["accurate", "fast"]

_fast = ContextVar("fast", default=False)
#: The values that the open blocks will restore. They are not kept in a block, so that threads may share one.
_outer: ContextVar[tuple[bool, ...]] = ContextVar("outer", default=())
is_fast = _fast.get


def checked(mode: Mode) -> Mode:
    if not isinstance(mode, str) or mode not in ("accurate", "fast"):
        raise ArgumentError(f"precision is {mode!r}, and must be 'accurate' or 'fast'")
    return mode


class precision:
    """A `with` block in which operators run in this mode. It holds for the current thread or asyncio task.

    "accurate" is the default. "fast" lets matmuls, convolutions and attention round as cuBLAS and FlashAttention do,
    and the delta rule use tensor cores, within a second bound that each of them states. Every other operator is the
    same in both modes.

        with ow.precision("fast"):
            y = ow.attention(q, k, v, causal=True)
    """

    def __init__(self, mode: Mode) -> None:
        self._fast = checked(mode) == "fast"

    def __enter__(self) -> None:
        _outer.set((*_outer.get(), _fast.get()))
        _fast.set(self._fast)

    def __exit__(self, *_: object) -> None:
        outer = _outer.get()
        _fast.set(outer[-1])
        _outer.set(outer[:-1])
