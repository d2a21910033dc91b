"""Locks that a forked child can take, whichever thread of its parent held them."""

import threading
from weakref import WeakSet

from opwright import system


class Guarded:
    """Has a `_lock`, which is new in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _owners.add(self)


_owners: WeakSet[Guarded] = WeakSet()


def _renew() -> None:
    for owner in _owners:
        owner._lock = threading.RLock()


system.register_at_fork(after_in_child=_renew)
