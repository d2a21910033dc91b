"""Tensors from PyTorch to opwright and back. They are shared if both use the same device, and else copied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

import opwright as ow
from opwright.interchange import borrowing
from opwright.tensors.mirror import copy_bytes, mirror

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES: dict[torch.dtype, str] = {getattr(torch, name): name for name in _NAMES.split()}
#: A complex tensor crosses as floats, with a last axis for its two parts.
COMPLEX = {torch.complex64: "float32", torch.complex128: "float64"}
DEVICE_TYPES = ("cpu", "cuda")
#: Where a tensor's storage starts. Unlike `data_ptr`, it does not count as a write: see `weights.py`.
storage_address = torch._C._data_address


@cache
def device_of(place: torch.device) -> ow.Device:
    return ow.device("cpu" if place.type == "cpu" else f"cuda:{place.index}")


def shared(x: torch.Tensor, constant: bool = False) -> ow.Tensor:
    """A tensor on the memory of `x`, which the caller keeps alive."""
    if x.dtype in COMPLEX:
        x = torch.view_as_real(x)
    address = storage_address(x) + x.storage_offset() * x.itemsize
    return borrowing.borrow(address, DTYPES[x.dtype], tuple(x.shape), x.stride(), device_of(x.device), constant)


def on(device: ow.Device, x: torch.Tensor, constant: bool = False) -> ow.Tensor:
    """`x` itself if it is on this device, and else a copy there."""
    view = shared(x, constant)
    return view if view.device is device else mirror(view, device)


def allocator(place: torch.device) -> borrowing.Allocate:
    """Results are in PyTorch's memory, so that its rules for streams hold for them and freeing them never waits."""

    def allocate(size: int) -> tuple[int, object]:
        storage = torch.empty(size, dtype=torch.uint8, device=place).untyped_storage()
        return storage.data_ptr(), storage

    return allocate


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
    storage, offset = borrowing.holder(x)
    if storage is not None and offset == 0 and x.device is device_of(place):
        return torch.empty(0, dtype=dtype, device=place).set_(storage, 0, shape, strides)
    result = torch.empty_strided(shape, strides, dtype=dtype, device=place)
    target = shared(result)
    assert x._region and target._region
    copy_bytes(x.device, x._region, target.device, target._region, x.nbytes)
    return result


@cache
def _our_stream(place: torch.device) -> torch.cuda.Stream:
    sharing = device_of(place).sharing
    assert sharing
    return torch.cuda.ExternalStream(sharing.stream(), place)


@contextmanager
def in_stream_order(places: Sequence[torch.device]) -> Iterator[None]:
    """What opwright queues on these GPUs in the block takes effect as if it were on PyTorch's current streams."""
    streams = [(_our_stream(place), torch.cuda.current_stream(place)) for place in places]
    for ours, theirs in streams:
        ours.wait_stream(theirs)
    try:
        yield
    finally:
        for ours, theirs in streams:
            theirs.wait_stream(ours)
