"""Child processes: starting one with a connection to its parent, and telling how it ended."""

import os
import signal
import subprocess
import sys
from multiprocessing import Pipe
from typing import Any

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

__all__ = ["MOST_AWAITED", "Connection", "connection_to_parent", "ending", "start_connected", "was_stopped"]

#: The most children that a process can wait for at once. Windows takes 64 handles, and Python needs some of them.
MOST_AWAITED = 61 if sys.platform == "win32" else sys.maxsize
#: On Windows a crash ends a process with an NTSTATUS, and errors' codes start here.
_FIRST_NT_ERROR = 0xC0000000
_CONTROL_C_EXIT = 0xC000013A


def start_connected(command: list[str], **options: Any) -> tuple[subprocess.Popen[bytes], Connection]:
    """`Popen`, with one more argument, from which the child's `connection_to_parent` makes the other end."""
    ours, theirs = Pipe()
    with theirs:
        handle = theirs.fileno()
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
            options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        else:
            options["pass_fds"] = [handle]
        return subprocess.Popen([*command, str(handle)], **options), ours


def connection_to_parent() -> Connection:
    return Connection(int(sys.argv[-1]))


def was_stopped(status: int) -> bool:
    """Whether a child was ended from outside, as by Ctrl-C or a lack of memory, and did not crash."""
    if sys.platform == "win32":
        return status == _CONTROL_C_EXIT
    return -status in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)


def ending(status: int) -> str:
    """A child's `returncode`, in words."""
    if status < 0:
        return signal.strsignal(-status) or "a signal"
    return f"exception 0x{status:X}" if status >= _FIRST_NT_ERROR else f"exit status {status}"
