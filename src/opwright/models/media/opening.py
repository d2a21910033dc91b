"""What the image and audio readers share."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import IO, Any

from opwright.errors import ArgumentError, ArgumentTypeError, MissingLibraryError, how_to_install, require
from opwright.system.console import STDIN, can_seek


def library(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # OSError: the package is there, and its shared library is not
        raise MissingLibraryError(f"{error}; {how_to_install(extra)}") from error


def pillow(module: str = "Image") -> Any:
    return library(f"PIL.{module}", "images")


@contextmanager
def open_media(argument: str, path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a file so that it can seek, even if it is a pipe. An I/O error inside the block gets the file's name."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"{argument} must be a path, not {type(path).__name__}")
    require("\0" not in os.fsdecode(path), f"{argument} must be a path, not {path!r:.80}")
    try:
        # Standard input may be a socket, which cannot be opened by name.
        with open(0 if path == STDIN else os.path.expanduser(path), "rb", closefd=path != STDIN) as file:
            require(file.peek(1), f"{path} is empty")
            if can_seek(file):
                yield file
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                yield copy
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from error


class FileSlice:
    """A range of a file's bytes, as a file. It has no name, so a decoder goes by its content and not by a suffix."""

    def __init__(self, file: IO[bytes], start: int = 0, stop: int | None = None) -> None:
        self._file = file
        self._start = start
        self._stop = max(start, file.seek(0, os.SEEK_END) if stop is None else stop)
        file.seek(start)

    def read(self, count: int) -> bytes:
        return self._file.read(max(0, min(count, self._stop - self._file.tell())))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._stop)[whence]
        return self._file.seek(max(self._start, origin + offset)) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start
