"""What the image and audio readers share."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import IO, Any

from opwright.errors import ArgumentError, ArgumentTypeError, MissingLibraryError, how_to_install, require

STDIN = "/dev/stdin"


def library(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # OSError: the package is there, and its shared library is not
        raise MissingLibraryError(f"{error}; {how_to_install(extra)}") from error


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
            if file.seekable():
                yield file
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                yield copy
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from error
