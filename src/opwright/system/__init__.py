"""All that differs between Linux, Windows and macOS. No module outside this package asks which system it runs on."""

import glob
import os
import sys
from collections.abc import Callable
from functools import cache

_GPU_FILES = ("dri/renderD*", "nvidia*", "nvgpu", "nvhost-gpu", "kfd", "dxg", "mali*", "kgsl*", "galcore", "pvr*")


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is a fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


@cache
def may_have_gpu() -> bool:
    """Only Linux can say no without loading a driver: there each GPU has a device file."""
    return sys.platform != "linux" or any(glob.glob(f"/dev/{pattern}") for pattern in _GPU_FILES)
