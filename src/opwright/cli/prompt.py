"""Reads prompts from a file or a pipe."""

import codecs
import os
import stat
import sys
from collections.abc import Iterator

from opwright.errors import ArgumentError, require

_MOST_BYTES = 16 << 20
#: Byte order marks. UTF-32's little-endian one begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_prompt(path: str, what: str = "prompt", most: int = _MOST_BYTES) -> str:
    """The text of a file, or with "-" of standard input."""
    name = "standard input" if path == "-" else repr(path)
    require(path != "-" or sys.stdin, f"there is no {what}, and standard input is closed")
    try:
        if path == "-":
            data = sys.stdin.buffer.read(most + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(most + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read the {what} from {name}: {error.strerror}") from None
    require(len(data) <= most, f"the {what} in {name} is over the limit of {most} bytes")
    text = _decoded(data, name, what).replace("\r\n", "\n").removesuffix("\n")  # editors and `echo` add a final newline
    require(text, f"the {what} in {name} is empty")
    return text


def piped_lines() -> Iterator[str]:
    """Each as it comes, so that another program can hold a conversation."""
    while sys.stdin and (data := sys.stdin.buffer.readline(_MOST_BYTES + 1)):
        require(len(data) <= _MOST_BYTES, f"a line of standard input is over the limit of {_MOST_BYTES} bytes")
        require(not data.startswith(tuple(_MARKS)), "the lines of a chat must be UTF-8")
        yield _decoded(data, "standard input").rstrip("\r\n")


def input_is_redirected() -> bool:
    """Whether standard input is a pipe or a file with something in it. This reads nothing, so it cannot block."""
    try:
        status = os.fstat(sys.stdin.fileno())
    except (AttributeError, OSError, ValueError):  # it is closed, or is not a real file
        return False
    return stat.S_ISFIFO(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)


def _decoded(data: bytes, name: str, what: str = "prompt") -> str:
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"the {what} in {name} is not {encoding.upper()}, at byte {error.start}") from None
    require("\0" not in text, f"the {what} in {name} has zero bytes: it is not text, or is UTF-16 without a BOM")
    return text
