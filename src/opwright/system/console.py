"""A command's surroundings: its standard streams, the signals that stop it, and the shell's quoting."""

import errno
import io
import os
import re
import shlex
import signal
import stat
import sys
from collections.abc import Iterable

#: The path that stands for standard input, on Windows too.
STDIN = "/dev/stdin"
#: What a Unix shell reports for a command that SIGPIPE ended.
CLOSED_PIPE_STATUS = 128 + 13

if sys.platform == "win32":
    #: The signals that ask a command to stop.
    INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
    #: Those that say that its terminal has gone.
    HANG_UPS: tuple[signal.Signals, ...] = ()
else:
    INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
    HANG_UPS = (signal.SIGHUP,)


def use_unicode_output() -> None:
    """On Windows, Python writes to a pipe or a file in a code page that lacks most characters."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def is_closed_pipe(error: BaseException) -> bool:
    """Whether the output's reader has gone. Windows' C library calls that an invalid argument, and names no file."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)


def can_seek(file: io.BufferedIOBase) -> bool:
    """On Windows a pipe claims that it can, and then reads the wrong bytes."""
    return file.seekable() and not stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)


def take_stdin() -> int:
    """Move standard input to a descriptor of its own, and leave the null device in its place.

    On Windows a blocked read holds up every other call on its pipe, and a library that loads may look at descriptor 0.
    """
    taken = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return taken


def command_line(words: Iterable[str]) -> str:
    """As a user would type them, in sh or in Windows' Command Prompt."""
    return " ".join(map(_quoted_for_windows if sys.platform == "win32" else shlex.quote, words))


def variable(name: str) -> str:
    """How that shell names an environment variable."""
    return f"%{name}%" if sys.platform == "win32" else f"${name}"


def _quoted_for_windows(word: str) -> str:
    """A backslash is special only before a quote. `subprocess.list2cmdline` would leave the shell's ^, | and & bare."""
    if re.fullmatch(r"[\w@+:./\\-]+", word):
        return word
    return '"' + re.sub(r'(\\*)("|\Z)', lambda end: 2 * end[1] + ('\\"' if end[2] else ""), word) + '"'
