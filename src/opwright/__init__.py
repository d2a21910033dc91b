"""Tensor operators that are written once, compiled at run time for each device, and checked there."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opwright import graph as graph
from opwright import interchange as interchange
from opwright import lang, ops
from opwright.backends import devices, set_threads
from opwright.backends import find_device as device
from opwright.backends.device import Device
from opwright.compiler.precision import precision
from opwright.errors import Error, FallbackWarning, require
from opwright.graph import pickling as _pickling  # noqa: F401
from opwright.interchange.dlpack import from_dlpack
from opwright.interchange.packed import from_blocks, to_blocks
from opwright.interchange.transfer import synchronize, tensor
from opwright.ops.definition import COPY, EXACT, Accuracy, case, data, literal, op, ulps
from opwright.runtime.compiled import compile
from opwright.sizes import Size
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor, broadcast_to

if TYPE_CHECKING:
    from opwright import check, models, onnx
    from opwright.ops.everything import *  # noqa: F403

__version__ = "0.1.0"
__all__ = [
    "COPY",
    "EXACT",
    "Accuracy",
    "Device",
    "Error",
    "FallbackWarning",
    "Size",
    "State",
    "Tensor",
    "broadcast_to",
    "case",
    "check",
    "compile",
    "data",
    "device",
    "devices",
    "from_blocks",
    "from_dlpack",
    "lang",
    "literal",
    "models",
    "onnx",
    "op",
    "precision",
    "require",
    "set_threads",
    "synchronize",
    "tensor",
    "to_blocks",
    "ulps",
]  # fmt: skip
if not TYPE_CHECKING:
    __all__ += ops.NAMES


def __getattr__(name: str) -> Any:
    if name in ("check", "models", "onnx"):  # their libraries take longer to import than all the rest
        return import_module(f"opwright.{name}")
    if name in ops.NAMES:
        return globals().setdefault(name, ops.find(name))
    raise AttributeError(f"module 'opwright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
