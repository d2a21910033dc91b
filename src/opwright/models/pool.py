"""Keeps a model's KV caches, with the plans that are compiled for them, from one call to the next."""

import weakref
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from opwright.lifetime import new_token

_T = TypeVar("_T")


class Loan(NamedTuple, Generic[_T]):
    """The item is the borrower's for as long as it holds this loan."""

    item: _T
    token: object = None


class Pool(Generic[_T]):
    """It owns its items while they are lent too, so nothing is handed back: an item is idle once its loan is gone."""

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make = make
        #: Each item with its latest loan's token, by the id of that reference. To pop an entry is to claim it.
        self._entries: dict[int, tuple[weakref.ref[object], _T]] = {}

    def lend(self) -> Loan[_T]:
        """An idle item, or else a new one. Any other idle ones are dropped."""
        idle = self.take_idle()
        loan = Loan(idle[-1] if idle else self._make(), new_token())
        borrower = weakref.ref(loan.token)
        self._entries[id(borrower)] = borrower, loan.item
        return loan

    def take_idle(self) -> list[_T]:
        """Remove the items that nobody has."""
        entries = self._entries.copy()
        claimed = [self._entries.pop(key, None) for key, (borrower, _) in entries.items() if borrower() is None]
        return [entry[1] for entry in claimed if entry]
