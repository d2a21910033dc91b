"""What flows along a graph's edges.

A tensor is a `Value`, a sequence is a list of them, and an empty optional is None. A value lies on the device, on the
host or on both. The host has shapes and other small constants, in object arrays where they hold run-time sizes, and
it has all strings. An element type that opwright lacks is held as codes, one to an element: see `CODED`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

import opwright as ow
from opwright.errors import ArgumentTypeError, ModelError
from opwright.sizes import is_open, plain
from opwright.tensors import host
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.tracing import active, untraced

Array: TypeAlias = NDArray[Any]
#: The most elements of a value that shape arithmetic works on.
SMALL = 64

#: The element types that are dtypes of opwright's.
PLAIN: dict[int, str] = {
    TensorProto.BOOL: "bool",
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    **{getattr(TensorProto, f"{kind}{n}".upper()): f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
}
#: The bits of each other type. Up to 8 are the low bits of a uint8, whose others are 0. A complex64 is a uint64.
CODED: dict[int, int] = {
    code: bits
    for name, code in TensorProto.DataType.items()
    for bits in (2, 4, 6, 8)
    if name.startswith(f"FLOAT{bits}E") or (name.endswith(f"INT{bits}") and bits < 8)
} | {TensorProto.COMPLEX64: 64}
INTEGERS = frozenset(code for code, name in PLAIN.items() if "int" in name)
FLOATS = frozenset(code for code, name in PLAIN.items() if "float" in name)
_TYPES = {name: code for code, name in PLAIN.items()}
#: Looking these up in protobuf's class is slow.
_STRING: int = TensorProto.STRING
_BFLOAT16: int = TensorProto.BFLOAT16
#: Arrays of these go to any device as they are.
_AS_STORED = {np.dtype(name): plain_dtype(name) for name in _TYPES if name not in ("bool", "bfloat16", "float64")}


class Value:
    """A tensor of the graph. `type` is its ONNX element type, which only codes and object arrays need to be told."""

    __slots__ = ("host", "tensor", "type")

    def __init__(self, data: "ow.Tensor | Array", type: int | None = None) -> None:
        self.tensor: ow.Tensor | None = None
        self.host: Array | None = None
        if isinstance(data, ow.Tensor):
            self.tensor = data
            if data.dtype.name not in _TYPES:
                raise ArgumentTypeError(f"ONNX has no element type for {data.dtype}")
            self.type: int = type if type in CODED else _TYPES[data.dtype.name]
        else:
            self.type = type or type_of(data.dtype)
            self.host = data

    @property
    def shape(self) -> tuple[int, ...]:
        data: Any = self.host if self.tensor is None else self.tensor
        return tuple(data.shape)

    @property
    def has_sizes(self) -> bool:
        """Whether some of its elements are run-time sizes."""
        return self.host is not None and self.host.dtype == object and not self.is_text

    @property
    def is_text(self) -> bool:
        return self.type == _STRING

    def on(self, device: ow.Device) -> ow.Tensor:
        """Its elements, or their codes, on the device."""
        if self.tensor is None:
            assert self.host is not None
            if self.has_sizes:
                items = [ow.full((), item, dtype=PLAIN[self.type], device=device) for item in self.host.flat]
                return (items[0] if len(items) == 1 else ow.stack(items)).reshape(self.shape)
            self.tensor = upload(self.host, device)
        if self.tensor.device is not device and active.trace is not None:
            return ow.copy(self.tensor).to(device)  # float64, whose operators the trace then moves to the CPU
        return self.tensor

    def read(self) -> Array:
        """Its elements on the host, in the NumPy dtype that onnx has for its type."""
        if self.host is not None:
            return self.host
        assert self.tensor is not None
        array = self.tensor.numpy()
        if self.type in CODED:
            return array.view(numpy_dtype(self.type))
        return array.astype(numpy_dtype(self.type)) if self.type == _BFLOAT16 else array


@dataclass(frozen=True)
class Map:
    """One of ai.onnx.ml's maps, of Python's numbers or strings. `type` is the element type of its values."""

    items: dict[Any, Any]
    type: int


#: A tensor, a sequence, a map or an empty optional.
Item: TypeAlias = "Value | list[Any] | Map | None"


@cache
def type_of(dtype: np.dtype[Any]) -> int:
    if dtype.kind in "OUS":
        return int(TensorProto.STRING)
    try:
        return int(helper.np_dtype_to_tensor_dtype(dtype.newbyteorder("=") if dtype.kind in "iuf" else dtype))
    except (KeyError, ValueError):
        raise ArgumentTypeError(f"ONNX has no element type for {dtype}") from None


def numpy_dtype(type: int) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(helper.tensor_dtype_to_np_dtype(type))
    except KeyError:
        raise ModelError(f"{type} is not an element type of ONNX") from None
    return dtype


def type_name(type: int) -> str:
    """As ONNX's schemas spell it."""
    return str(TensorProto.DataType.Name(type)).lower() if type in TensorProto.DataType.values() else str(type)


def upload(array: Array, device: ow.Device) -> ow.Tensor:
    if array.dtype in _AS_STORED and array.flags.c_contiguous:  # `ow.tensor`'s checks are a third of a small run
        return host.upload(array, _AS_STORED[array.dtype], array.shape, device)
    type = type_of(array.dtype)
    if type in CODED:
        array = array.view(np.uint64) if CODED[type] == 64 else array.view(np.uint8) & np.uint8(2 ** CODED[type] - 1)
    elif type not in PLAIN:
        raise ArgumentTypeError(f"a device cannot hold a tensor({type_name(type)})")
    with untraced():
        return ow.tensor(array, device=holder(type, device))


def holder(type: int, device: ow.Device) -> ow.Device:
    """Where a tensor lies for a session on this device."""
    return ow.device("cpu") if type == TensorProto.DOUBLE and not device.capabilities.float64 else device


def host_numbers(items: Sequence[Any], shape: Sequence[int] | None = None, code: int = TensorProto.INT64) -> Value:
    """A value on the host, from Python's numbers and run-time sizes. It has one axis unless `shape` says otherwise."""
    array: Array
    if any(map(is_open, items)):
        array = np.empty(len(items), object)
        for at, item in enumerate(items):
            array[at] = plain(item)
    elif code in INTEGERS:  # they wrap around
        array = np.array([int(item) % 2**64 for item in items], np.uint64).astype(PLAIN[code])
    else:
        array = np.array([plain(item) for item in items], np.float64).astype(numpy_dtype(code))
    return Value(array if shape is None else array.reshape(shape), code)


def is_small(shape: Sequence[Any]) -> bool:
    """Whether it has few elements in every run."""
    return not any(map(is_open, shape)) and prod(shape) <= SMALL


def is_on_host(item: Item) -> bool:
    """Whether shape arithmetic can work on it."""
    if not isinstance(item, Value):
        return item is None
    return item.host is not None and (item.is_text or (item.type in PLAIN and item.host.size <= SMALL))
