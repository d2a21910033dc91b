"""Tensors from PyTorch to opwright and back. They are shared if both use the same device, and else copied."""

from collections.abc import Sequence
from functools import cache

import torch

import opwright as ow
from opwright.backends.sharing import Sharing
from opwright.interchange import borrowing
from opwright.tensors.mirror import copy_bytes, mirror

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES: dict[torch.dtype, str] = {getattr(torch, name): name for name in _NAMES.split()}
#: A complex tensor crosses as floats, with a last axis for its two parts.
COMPLEX = {torch.complex64: "float32", torch.complex128: "float64"}
DEVICE_TYPES = ("cpu", "cuda")
#: The driver's handle for the default stream, which PyTorch calls 0.
_LEGACY_STREAM = 1
#: Where a tensor's storage starts. Unlike `data_ptr`, it does not count as a write: see `weights.py`.
storage_address = torch._C._data_address


@cache
def device_of(place: torch.device) -> ow.Device:
    return ow.device("cpu" if place.type == "cpu" else f"cuda:{place.index}")


def address(x: torch.Tensor) -> int:
    first: int = storage_address(x) + x.storage_offset() * x.itemsize
    return first


def shared(x: torch.Tensor, constant: bool = False) -> ow.Tensor:
    """A tensor on the memory of `x`, which the caller keeps alive."""
    if x.dtype in COMPLEX:
        x = torch.view_as_real(x)
    return borrowing.borrow(address(x), DTYPES[x.dtype], tuple(x.shape), x.stride(), device_of(x.device), constant)


def on(device: ow.Device, x: torch.Tensor, constant: bool = False) -> ow.Tensor:
    """`x` itself if it is on this device, and else a copy there."""
    view = shared(x, constant)
    return view if view.device is device else mirror(view, device)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """The strides of a tensor without gaps whose axes lie in this order, outermost first."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return strides


def to_torch(
    x: ow.Tensor, dtype: torch.dtype, place: torch.device, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """A dense tensor whose memory holds the elements of `x`, which is row-major."""
    result = torch.empty_strided(shape, strides, dtype=dtype, device=place)
    target = shared(result)
    assert x._region and target._region
    copy_bytes(x.device, x._region, target.device, target._region, x.nbytes)
    return result


@cache
def _sharing(gpu: torch.device) -> Sharing:
    sharing = device_of(gpu).sharing
    assert sharing
    return sharing


def _current_stream(gpu: torch.device) -> int:
    stream: int = torch._C._cuda_getCurrentRawStream(gpu.index)
    return stream or _LEGACY_STREAM


def take_over(gpu: torch.device) -> None:
    """From here to `hand_back`, what opwright queues on this GPU takes effect as if on PyTorch's current stream."""
    _sharing(gpu).follow(_current_stream(gpu))


def hand_back(gpu: torch.device) -> None:
    _sharing(gpu).publish(_current_stream(gpu))
