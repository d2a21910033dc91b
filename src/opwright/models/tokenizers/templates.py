"""Render a model's chat template within limits.

A template is a program from a stranger. Jinja's sandbox keeps it from Python's internals, but one expression can still
take hours or gigabytes inside a single C call. So it runs in a child process, which can be limited and stopped.
A child takes a tenth of a second to start, so one that has answered is kept for the next request.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from opwright.errors import ModelError
from opwright.system import limits

MAX_CPU_SECONDS = 2
MAX_WALL_SECONDS = 20  # generous, so that a busy machine does not fail a good template
MAX_MEMORY_BYTES = 192 << 20  # where the system enforces it, as Linux and Windows do; large inputs add to it
MAX_ADDED_CHARACTERS = 1 << 20  # beyond twice the input
#: A larger request gets a child of its own, since a kept one has a lower limit on its memory.
_MOST_SHARED_BYTES = 1 << 20

_Child = subprocess.Popen[bytes]
#: By the id of their parent, so that a forked process never shares one.
_idle: defaultdict[int, deque[_Child]] = defaultdict(deque)


def render(template: str, runs: list[dict[str, Any]], stand_ins: dict[str, str] | None = None) -> list[str]:
    """The template's text for each set of variables, which must be fit for JSON.

    `stand_ins` maps characters in the variables to those that they replace. When the template compares or searches
    text, it sees the originals.
    """
    size = len(json.dumps(runs))
    request = {
        "template": template,
        "runs": runs,
        "stand_ins": stand_ins or {},
        "path": [entry for entry in sys.path if isinstance(entry, str) and entry],
        "seconds": MAX_CPU_SECONDS,
        "memory": MAX_MEMORY_BYTES + 32 * size,
        "characters": MAX_ADDED_CHARACTERS + 2 * size,
    }
    is_shared = size <= _MOST_SHARED_BYTES
    child = (is_shared and _idle_child()) or _new_child()
    try:
        texts = _ask(child, request)
    except BaseException:
        _end(child)
        raise
    if is_shared:
        _idle[os.getpid()].append(child)
    else:
        _end(child)
    return texts


def _idle_child() -> _Child | None:
    with suppress(IndexError):
        while (child := _idle[os.getpid()].pop()).poll() is not None:
            _end(child)
        return child
    return None


def _new_child() -> _Child:
    worker = Path(__file__).with_name("template_worker.py")
    command = [sys.executable, "-I", "-S", "-Xutf8", str(worker), limits.__file__]
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise ModelError(f"cannot start {sys.executable!r} to render the chat template: {error}") from error


def _ask(child: _Child, request: dict[str, Any]) -> list[str]:
    assert child.stdin and child.stdout and child.stderr
    timer = threading.Timer(MAX_WALL_SECONDS, child.kill)
    timer.start()
    try:
        with suppress(OSError):  # it has ended, and its status says why
            child.stdin.write(json.dumps(request).encode() + b"\n")
            child.stdin.flush()
        if (line := child.stdout.readline()).endswith(b"\n"):
            return list(json.loads(line))
        cause = child.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
    finally:
        timer.cancel()
    if child.wait() < 0 or not cause:
        allowance = f"{MAX_CPU_SECONDS} s of processor time, and {MAX_WALL_SECONDS} s in all"
        raise ModelError(f"the model's chat template was stopped: it may use {allowance}")
    raise ModelError(f"the model's chat template failed: {cause}")


def _end(child: _Child) -> None:
    with suppress(OSError), child:  # which closes its pipes and waits for it
        child.kill()


@atexit.register
def _end_idle() -> None:
    while child := _idle_child():
        _end(child)
