"""Lets an OpenCL loader find Intel's CPU runtime from PyPI, which registers itself under a wrong path."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from opwright.system.libraries import file_name

_DRIVER_LIST = "OCL_ICD_FILENAMES"
_RUNTIME = file_name("libintelocl.so", "intelocl64.dll")


@contextmanager
def intel_runtime_listed() -> Iterator[None]:
    """A loader reads its list of drivers once, so the first call into it must be made in this block."""
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        files = []
    paths = [os.path.normpath(str(file.locate())) for file in files if file.name == _RUNTIME]
    before = os.environ.get(_DRIVER_LIST)
    if paths and _RUNTIME not in (before or ""):
        os.environ[_DRIVER_LIST] = os.pathsep.join([before, *paths] if before else paths)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_DRIVER_LIST, None)
        else:
            os.environ[_DRIVER_LIST] = before
