"""All that differs between Linux, Windows and macOS. No module outside this package asks which system it runs on."""

import os
import sys
from collections.abc import Callable


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is a fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
