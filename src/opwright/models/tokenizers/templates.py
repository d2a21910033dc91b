"""Render a model's chat template within limits.

A template is a program from a stranger. Jinja's sandbox keeps it from Python's internals, but one expression can still
take hours or gigabytes inside a single C call. So it runs in a child process, which can be limited and stopped.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from opwright.errors import ModelError

MAX_CPU_SECONDS = 2
MAX_WALL_SECONDS = 20  # generous, so that a busy machine does not fail a good template
MAX_MEMORY_BYTES = 192 << 20  # where the system enforces it, as Linux does; large inputs add to it
MAX_ADDED_CHARACTERS = 1 << 20  # beyond twice the input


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
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("template_worker.py"))]
    try:
        child = subprocess.run(
            command, input=json.dumps(request).encode(), capture_output=True, timeout=MAX_WALL_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ModelError(f"the model's chat template did not finish within {MAX_WALL_SECONDS} s") from None
    except OSError as error:
        raise ModelError(f"cannot start {sys.executable!r} to render the chat template: {error}") from error
    if child.returncode < 0:
        raise ModelError(f"the model's chat template was stopped: it may use {MAX_CPU_SECONDS} s of processor time")
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(f"the model's chat template failed: {cause}")
    texts: list[str] = json.loads(child.stdout)
    return texts
