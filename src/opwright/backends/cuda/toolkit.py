"""NVIDIA's bindings to NVRTC, tied to the NVRTC of their own major version."""

import ctypes
from importlib import metadata

from cuda import bindings
from cuda.bindings import nvrtc

from opwright.system import libraries

__all__ = ["BINDINGS", "NVRTC_12", "architectures", "nvrtc", "nvrtc_version"]

BINDINGS = int(bindings.__version__.partition(".")[0])


def _load_nvrtc_12() -> ctypes.CDLL | None:
    """Installing `cuda12` over `cuda` leaves both NVRTCs. The bindings take one that is loaded, and else the newer."""
    name = libraries.file_name("libnvrtc.so.12", "nvrtc64_120_0.dll")
    files = (file for package in metadata.distributions(name="nvidia-cuda-nvrtc-cu12") for file in package.files or ())
    return next((ctypes.CDLL(str(file.locate())) for file in files if file.name == name), None)


NVRTC_12 = _load_nvrtc_12() if BINDINGS == 12 else None


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def architectures() -> frozenset[int]:
    """Those that NVRTC compiles for."""
    return frozenset(nvrtc.nvrtcGetSupportedArchs()[1])
