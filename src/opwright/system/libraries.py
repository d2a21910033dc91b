"""Shared libraries and the C functions in them."""

import ctypes
import sys
from pathlib import Path
from typing import Any

SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
#: The functions of math.h that a kernel may name, or that LLVM calls where the processor lacks an instruction.
_MATH = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fdim floor fma fmax fmin
    fmod hypot lgamma log log10 log1p log2 logb nearbyint nextafter pow remainder rint round sin sinh sqrt tan tanh
    tgamma trunc
"""
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # options of glibc's mallopt


def file_name(unix: str, windows: str) -> str:
    """The name that a library's file has here."""
    return windows if sys.platform == "win32" else unix


def linked_by(extension: str, dll: str) -> ctypes.CDLL:
    """The functions of a library that the extension module at this path has loaded.

    Unix finds them through the extension. Windows searches one file only, so it needs the library's name, `dll`.
    A wheel that brings its own copy keeps it in PACKAGE.libs, with a hash in its name.
    """
    if sys.platform != "win32":
        return ctypes.CDLL(extension)
    copies = Path(extension).parent.with_suffix(".libs").glob(f"{Path(dll).stem}-*.dll")
    return ctypes.CDLL(str(next(copies, dll)))


def preloaded(name: str) -> Any:
    """The function of this name in the program or in a preloaded library, or None. Windows preloads nothing."""
    return None if sys.platform == "win32" else getattr(ctypes.CDLL(None), name, None)


def runtime_symbols() -> dict[str, int]:
    """The addresses of the functions that compiled code calls, and that LLVM's own search would miss or mistake.

    On Windows that search takes the library that was loaded last, which may be an old C runtime with other results.
    """
    if sys.platform == "win32":
        names = [name + precision for name in _MATH.split() for precision in ("", "f")] + ["ldexp", "memcpy", "memset"]
        runtime = ctypes.CDLL("ucrtbase.dll")
        functions = {name: runtime["_hypotf" if name == "hypotf" else name] for name in [*names, "memmove"]}
        functions["__chkstk"] = ctypes.windll.ntdll["__chkstk"]  # touches each page of a large stack frame in turn
        functions["opwright_yield"] = ctypes.windll.kernel32.SwitchToThread
    else:
        functions = {"opwright_yield": preloaded("sched_yield")}
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}


def keep_freed_memory() -> None:
    """Have glibc's allocator keep what is freed, so that the next allocation need not fault its pages in."""
    if mallopt := preloaded("mallopt"):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
