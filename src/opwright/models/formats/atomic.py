"""Writes a file whole or not at all, and clears away what killed writers left.

A writer fills a hidden `.ID.partial` file and holds a lock on `.ID.lock` meanwhile. The operating system releases the
lock however the process ends, so a lock that can be taken marks an abandoned file.
"""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_STEM_PATTERN = "." + "[0-9a-f]" * 32
#: A partial file with no lock file, as older versions write, counts as abandoned once it has been still for this long.
_UNLOCKED_SECONDS = 3600


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A temporary file, which takes the place of `path` if the block ends without an error."""
    for other in path.parent.glob(f"{_STEM_PATTERN}.partial"):
        with suppress(OSError):
            if _is_abandoned(other):
                _remove(other)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with _try_lock(partial.with_suffix(".lock")):
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        _remove(partial)


def _is_abandoned(partial: Path) -> bool:
    lock = partial.with_suffix(".lock")
    if not lock.exists():
        return time.time() - partial.stat().st_mtime > _UNLOCKED_SECONDS
    with _try_lock(lock) as held:
        return held


def _remove(partial: Path) -> None:
    for file in (partial, partial.with_suffix(".lock")):
        with suppress(OSError):
            file.unlink()


@contextmanager
def _try_lock(path: Path) -> Iterator[bool]:
    """Take a lock without waiting, and say whether it is held."""
    from filelock import FileLock

    lock = FileLock(path, timeout=0)
    if path.parent.is_dir():  # else the library would create the folder
        with suppress(OSError, NotImplementedError):  # it is taken, or the file system has no locks
            lock.acquire()
    try:
        yield lock.is_locked
    finally:
        lock.release()
