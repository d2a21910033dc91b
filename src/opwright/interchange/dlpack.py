"""Shares memory with other libraries through DLPack.

A deleter may be called from any thread, while an exception is pending, or after Python has ended, so none is written
in Python. NumPy makes the exported capsules. An imported one is kept unconsumed, so its own destructor frees it.
"""

import ctypes
import threading
from contextlib import suppress
from math import gcd
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opwright import ops
from opwright.backends import find_device
from opwright.backends.device import ALIGNMENT, Device, Memory
from opwright.backends.sharing import DLPACK_TYPES, Sharing
from opwright.errors import ArgumentTypeError, DeviceError, SharingError
from opwright.ir import DType
from opwright.ir.types import DTYPES
from opwright.lifetime import releasing
from opwright.tensors.host import upload
from opwright.tensors.layout import MAX_RANK, Layout
from opwright.tensors.storage import Storage
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import active, escaped, untraced

_VERSION = (1, 0)
_PLAIN = b"dltensor"
_VERSIONED = b"dltensor_versioned"
_READ_ONLY = 1
_COPIED = 2
#: DLPack's type for a device that it has no name for.
_OTHER = 12
_HOST = (DLPACK_TYPES["cpu"], 0)
#: The back end that can address each type of memory. 3 is CUDA's pinned memory, and 13 its managed memory.
_BACKENDS = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_named = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)


def _contents(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    if _is_named(capsule, _PLAIN):
        return _Tensor.from_address(_pointer(capsule, _PLAIN)), None
    if not _is_named(capsule, _VERSIONED):
        raise SharingError(f"__dlpack__ gave {capsule!r:.80}, which is not an unused DLPack capsule")
    versioned = _Versioned.from_address(_pointer(capsule, _VERSIONED))
    if versioned.major != _VERSION[0]:
        raise SharingError(f"DLPack {versioned.major}.{versioned.minor} is not supported, only version {_VERSION[0]}")
    return versioned.tensor, versioned


def _code(dtype: DType) -> tuple[int, int]:
    return _CODES[dtype.name.rstrip("0123456789")], 8 * dtype.itemsize


_DTYPES = {_code(dtype): dtype for dtype in DTYPES.values()}


class _KeepAlive:
    """Keeps shared memory alive, until the work that is queued on it has ended."""

    __array_interface__: dict[str, Any]

    def __init__(self, owner: object, sharing: Sharing) -> None:
        self._token = releasing(_settle, sharing, owner)


def _settle(sharing: Sharing, owner: object) -> None:
    """Wait for queued work. `owner` is an argument only so that its memory lives until then."""
    with suppress(DeviceError):  # a lost device, or a forked child: nothing is running
        sharing.settle()


#: Views of states that have been exported. If one is imported again, fusion must know that it is mutable.
_exported_states: WeakKeyDictionary[_KeepAlive, Tensor] = WeakKeyDictionary()
_exported_lock = threading.Lock()


def _as_state(device: Device, address: int, layout: Layout) -> Tensor | None:
    with _exported_lock:
        exported = list(_exported_states.values())
    for state in exported:
        assert state._region
        offset = address - state._region[0].address
        if state.device is device and 0 <= offset < state._region[0].size:
            return Tensor(
                state._base, Layout.of(layout.dtype, layout.shape, device, layout.strides, layout.align, True), offset
            )
    return None


def device_of(x: Tensor) -> tuple[int, int]:
    return DLPACK_TYPES.get(x.device.backend, _OTHER), int(x.device.name.partition(":")[2] or 0)


def to_capsule(x: Tensor, stream: int | None, max_version: Any, dl_device: Any, copy: bool | None) -> object:
    if x._region is None:
        raise escaped()
    if x._layout.mutable and active.trace is not None:
        raise SharingError("a state's memory cannot be shared inside ow.compile")
    if not isinstance(x.dtype, DType):
        raise SharingError(f"DLPack has no dtype {x.dtype}: ow.dequantize the tensor first")
    with untraced():
        shared = _shareable(x, device_of(x) if dl_device is None else tuple(dl_device), copy)
    assert shared._region and shared.device.sharing
    shared.device.sharing.publish(stream)
    keep_alive = _KeepAlive(shared, shared.device.sharing)
    size = x.dtype.itemsize
    if shared._layout.mutable:
        with _exported_lock:
            _exported_states[keep_alive] = shared
    keep_alive.__array_interface__ = {
        "version": 3,
        "data": (shared._region[0].address + shared._region[1], False),
        "typestr": f"=u{size}",
        "shape": shared.shape,
        "strides": None if shared._layout.contiguous else tuple(size * step for step in shared._layout.strides),
    }
    capsule = np.asarray(keep_alive).__dlpack__(max_version=max_version)  # NumPy never reads the elements
    record, versioned = _contents(capsule)
    record.device_type, record.device_id = device_of(shared)
    record.code, record.bits = _code(x.dtype)
    if versioned:
        versioned.flags = _READ_ONLY if shared is x else _COPIED
    return capsule


def _shareable(x: Tensor, place: tuple[int, ...], copy: bool | None) -> Tensor:
    """`x` itself, or a copy where one is asked for or needed."""
    if place not in (device_of(x), _HOST):
        raise SharingError(f"a tensor on {x.device} cannot go to DLPack device {place}: move it with `to` first")
    moves = place != device_of(x)
    if not moves and x.device.sharing is None:
        raise SharingError(f"only memory of the CPU and of CUDA can be shared, not of {x.device}: use x.to('cpu')")
    reversed_ = min(x._layout.strides, default=0) < 0  # PyTorch ends the process on these
    if copy is False and (moves or reversed_):
        raise SharingError(
            f"a {'reversed view' if reversed_ else f'tensor on {x.device}'} needs a copy, and copy=False"
        )
    if moves:
        return x.to("cpu")
    return ops.find("copy")(x) if copy or reversed_ else x


def from_dlpack(x: Any) -> Tensor:
    """A tensor on the memory of a NumPy array, a PyTorch tensor or any other DLPack array, on the CPU or on CUDA.

    Nothing is copied, so the tensor shows what the owner writes. `ow.tensor` makes a copy.
    """
    if isinstance(x, Tensor):
        return x
    if not hasattr(x, "__dlpack__") or not hasattr(x, "__dlpack_device__"):
        raise ArgumentTypeError(f"from_dlpack: x must have __dlpack__ and __dlpack_device__, not be {type(x).__name__}")
    try:
        device = _device_for(*x.__dlpack_device__())
        assert device.sharing
        capsule = _request(x, device.sharing.stream())
        return _imported(_contents(capsule)[0], device, _KeepAlive(capsule, device.sharing))
    except DeviceError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:  # libraries differ in what they raise
        raise SharingError(f"from_dlpack: {error}") from None


def _device_for(kind: int, number: int) -> Device:
    if kind not in _BACKENDS:
        raise SharingError(f"only memory of the CPU and of CUDA can be shared, and DLPack's device type is {int(kind)}")
    return find_device("cpu" if _BACKENDS[kind] == "cpu" else f"{_BACKENDS[kind]}:{number}")


def _request(x: Any, stream: int | None) -> object:
    try:
        return x.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # it predates DLPack 1.0
        return x.__dlpack__(stream=stream)


def _imported(record: _Tensor, device: Device, keep_alive: _KeepAlive) -> Tensor:
    dtype = _DTYPES.get((record.code, record.bits))
    if dtype is None or record.lanes != 1:
        raise SharingError(f"no dtype has DLPack's code {record.code}, {record.bits} bits and {record.lanes} lanes")
    if _device_for(record.device_type, record.device_id) is not device:
        raise SharingError(f"the memory is not on {device}, where __dlpack_device__ places it")
    if not 0 <= record.ndim <= MAX_RANK:
        raise SharingError(f"x has {record.ndim} axes, and a tensor has at most {MAX_RANK}")
    shape = tuple(record.shape[: record.ndim]) if record.ndim else ()
    if 0 in shape:  # its address may be null
        return upload(np.empty(0, np.uint8), dtype, shape, device)
    address = (record.data or 0) + record.byte_offset
    if address % dtype.itemsize or not address:
        raise SharingError(f"{dtype} cannot lie at address {address:#x}: copy it with ow.tensor")
    strides = tuple(record.strides[: record.ndim]) if record.strides and shape else None
    layout = Layout.of(dtype, shape, device, strides, gcd(16, address))
    if (state := _as_state(device, address, layout)) is not None:
        return state
    # Kernels assume aligned allocations, so this is a view into one that starts lower. The extra bytes are not touched.
    low, size = layout.span()
    start = (address + low) // ALIGNMENT * ALIGNMENT
    return Tensor(Storage(Memory(address + low + size - start, start, keep_alive)), layout, address - start)
