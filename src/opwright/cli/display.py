"""What the commands share for showing and saving results."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opwright.errors import ArgumentError, require


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def complain(error: Exception) -> None:
    """Print an error as one line."""
    print("opwright:", *filter(None, map(str.strip, str(error).splitlines())), file=sys.stderr)


@contextmanager
def progress_bar(**options: Any) -> Iterator[Callable[..., None]]:
    """Gives a function of the work done, its total and perhaps a label. It draws only at a terminal."""
    from tqdm import tqdm

    with tqdm(leave=False, disable=None, **options) as bar:

        def show(done: int, total: int, label: str | None = None) -> None:
            bar.total = total
            if label is not None:
                bar.set_description(label, refresh=False)
            bar.update(done - bar.n)

        yield show


def require_place(option: str, path: Path) -> None:
    """Refuse a path that `save` could not write, before a run that may take hours."""
    require(os.path.isdir(path.parent), f"{option}: there is no folder {str(path.parent)!r}")
    require(not os.path.isdir(path), f"{option}: {str(path)!r} is a folder")


def save(option: str, path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise ArgumentError(f"{option}: cannot write {str(path)!r}: {error.strerror}") from None
