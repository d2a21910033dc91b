"""Index checks. A kernel notes an index that is out of range and goes on, and the host looks when the work is done."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from opwright.backends.device import Device, Mailbox, Program, Region
from opwright.errors import OutOfRangeError
from opwright.tensors.storage import allocator_of

#: A check's record is a flag and the index at fault, as int64.
_RECORD_BYTES = 16


class Faults:
    """The records of one plan's checks."""

    def __init__(self, device: Device, messages: Sequence[str]) -> None:
        """`{}` in a message stands for the index."""
        self._device = device
        self._messages = messages
        self._storage = allocator_of(device).allocate(_RECORD_BYTES * len(messages))
        self._clear()

    def region(self, check: int) -> Region:
        return self._storage.memory, _RECORD_BYTES * check

    def after_run(self) -> None:
        if _waiting.faults is None:
            self.raise_any()
        else:
            _waiting.faults[self] = None

    def raise_any(self) -> None:
        """Waits for the device."""
        records = np.empty((len(self._messages), 2), np.int64)
        self._device.read(self.region(0), records.reshape(-1).view(np.uint8))
        for message, (raised, index) in zip(self._messages, records.tolist()):
            if raised:
                self._clear()
                raise OutOfRangeError(message.format(index))

    def _clear(self) -> None:
        self._device.write(self.region(0), np.zeros(_RECORD_BYTES * len(self._messages), np.uint8))


class EarlyFaults(Faults):
    """Keeps the records in a mailbox. The host then waits only for the checks, which mostly come first in a model.

    So a call still raises its own error, and the host prepares the next one while the device works.
    """

    def __init__(self, mailbox: Mailbox, messages: Sequence[str]) -> None:
        self._mailbox = mailbox
        self._messages = messages

    def region(self, check: int) -> Region:
        return self._mailbox.memory, _RECORD_BYTES * check

    def program(self, checking: Program, rest: Program | None) -> Program:
        return _Marked(checking, self._mailbox.mark, rest)

    def raise_any(self) -> None:
        records = self._mailbox.collect().view(np.int64).reshape(-1, 2)
        for message, (raised, index) in zip(self._messages, records.tolist()):
            if raised:
                records[:] = 0
                raise OutOfRangeError(message.format(index))


class _Marked(Program):
    def __init__(self, first: Program, mark: Callable[[], None], second: Program | None) -> None:
        self._first = first
        self._mark = mark
        self._second = second

    def run(self, slots: Sequence[Region]) -> None:
        self._first.run(slots)
        self._mark()
        if self._second is not None:
            self._second.run(slots)


def new_faults(device: Device, messages: Sequence[str], early: bool) -> Faults:
    mailbox = device.mailbox(_RECORD_BYTES * len(messages)) if early else None
    return Faults(device, messages) if mailbox is None else EarlyFaults(mailbox, messages)


class _Waiting(threading.local):
    faults: dict[Faults, None] | None = None


_waiting = _Waiting()


class deferred_checks:
    """In this block no call waits for its index checks. The first that failed raises at the block's end.

    It also replaces an error that the block raised, since a wrong index came earlier and may have caused that.
    """

    def __enter__(self) -> None:
        self._outer = _waiting.faults
        _waiting.faults = {}

    def __exit__(self, *_: object) -> None:
        pending = _waiting.faults or {}
        _waiting.faults = self._outer
        errors = []
        for faults in pending:
            try:
                faults.after_run()
            except OutOfRangeError as error:  # the others' records must be cleared too
                errors.append(error)
        if errors:
            raise errors[0]
