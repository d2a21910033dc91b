"""A thread that works for others when it is rung, and ends when it has been idle for a moment."""

import atexit
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import ClassVar

_LINGER_SECONDS = 1.0


class Driver:
    """Unlike an executor it keeps nothing alive, and still serves threads that outlive the main one."""

    _all: ClassVar["weakref.WeakSet[Driver]"] = weakref.WeakSet()

    def __init__(self, work: Callable[[], bool]) -> None:
        """`work` is a method, and is called until it returns False."""
        self._work: Callable[[], Callable[[], bool] | None] = weakref.WeakMethod(work)
        #: Once the interpreter is ending there is no thread, and the main one works when it rings.
        self._last_work: Callable[[], Callable[[], bool] | None] | None = None
        self.forget_thread()
        self._all.add(self)

    def forget_thread(self) -> None:
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def ring(self) -> None:
        if self._last_work and threading.current_thread() is threading.main_thread():
            while (work := self._last_work()) and work():
                pass
            return
        with self._lock:
            self._bell.put(None)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="opwright engine", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while self._is_rung():
            while (work := self._work()) and work():
                pass
            del work

    def _is_rung(self) -> bool:
        with suppress(Empty):
            self._bell.get(timeout=_LINGER_SECONDS)
            with suppress(Empty):
                while True:
                    self._bell.get_nowait()
            if self._work():
                return True
        with self._lock:
            if self._bell.empty():
                self._thread = None
            return self._thread is not None

    @staticmethod
    @atexit.register
    def _stop_all() -> None:
        """A kernel that still ran would lose its memory under it."""
        for driver in list(Driver._all):
            driver._last_work, driver._work = driver._work, lambda: None
            driver._bell.put(None)
            if thread := driver._thread:
                thread.join()
