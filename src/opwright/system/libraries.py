"""Shared libraries and the C functions in them."""

import ctypes
import sys


def linked_by(extension: str, dll: str) -> ctypes.CDLL:
    """The functions of a library that the extension module at this path has loaded.

    Unix finds them through the extension. Windows searches one file only, so it needs the library's name, `dll`.
    """
    return ctypes.CDLL(dll if sys.platform == "win32" else extension)
