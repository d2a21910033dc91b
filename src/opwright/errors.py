"""The errors that opwright raises. Each is an `Error` and also the built-in exception that matches it."""

import mmap
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path


class Error(Exception):
    """Base of every error that opwright raises."""


class ArgumentError(Error, ValueError):
    """An argument has the right type and a wrong value or shape."""


class ArgumentTypeError(Error, TypeError):
    """An argument has a type or dtype that is not accepted."""


class OutOfRangeError(Error, IndexError):
    """An index lies outside its axis."""


class OutOfMemoryError(Error, MemoryError):
    """A device cannot hold an allocation."""


class DeviceError(Error, RuntimeError):
    """A driver is missing or has failed, or the device is lost."""


class KernelError(Error, RuntimeError):
    """A kernel breaks a rule of the kernel language, or a driver cannot build it."""


class MissingLibraryError(Error, ImportError):
    """A library that belongs to an extra is not installed."""


class ModelError(Error, ValueError):
    """A model is missing, damaged or of a kind that is not supported."""


class SharingError(Error, BufferError):
    """Memory cannot be shared with another library."""


class FallbackWarning(UserWarning):
    """Something that a device cannot run or hold has moved to the CPU."""


def require(condition: object, message: str) -> None:
    """Raise an `ArgumentError` unless the condition holds."""
    if not condition:
        raise ArgumentError(message)


def require_memory(nbytes: int, purpose: str) -> None:
    """Call it before a native library that ends the process when it cannot allocate. No page is touched."""
    try:
        mmap.mmap(-1, nbytes).close()
    except (OSError, MemoryError):
        raise OutOfMemoryError(f"there is no room for the {nbytes:,} bytes that {purpose} needs") from None


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """The warning points at the first caller outside the package."""
    level = 1
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("opwright.", "functools")):
        level += 1
        frame = frame.f_back
    warnings.warn(message, category, stacklevel=level)


def type_name(value: object) -> str:
    """For a message. It has its package, since several libraries have a class called Tensor."""
    package = str(type(value).__module__).partition(".")[0]
    return type(value).__name__ if package in ("builtins", "opwright") else f"{package}.{type(value).__name__}"


def not_a_tensor(name: str, value: object, wanted: str = "a Tensor") -> ArgumentTypeError:
    hint = ": share its memory with ow.from_dlpack, or copy it with ow.tensor" if hasattr(value, "__dlpack__") else ""
    return ArgumentTypeError(f"{name} must be {wanted}, not {type_name(value)}{hint}")


def how_to_install(extra: str) -> str:
    """The command that adds an extra from where opwright itself came, as its installer recorded that."""
    import json

    for record in Path(__file__).parents[1].glob("opwright-*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError):
            match json.loads(record.read_bytes()):
                case {"url": url, "vcs_info": {"vcs": vcs, "commit_id": commit}}:
                    url = url.replace("file:///", "file://localhost/")  # pip 23 refuses a git URL without a host
                    return f'run: pip install "opwright[{extra}] @ {vcs}+{url}@{commit}"'
                case {"url": url, "archive_info": _}:
                    return f'run: pip install "opwright[{extra}] @ {url}"'
    return f'in your clone of opwright, run: pip install ".[{extra}]"'


def debug_level() -> str:
    return os.environ.get("OPWRIGHT_DEBUG") or "0"


def debug(message: str) -> None:
    """A line for those who set OPWRIGHT_DEBUG."""
    if debug_level() != "0":
        print(f"opwright: {message}", file=sys.stderr)
