"""Copies a view to another device as the bytes that it spans. That needs no kernel and no room on its own device."""

from contextlib import suppress
from math import gcd, prod

import numpy as np

from opwright.backends.device import Bytes, Device, Region
from opwright.errors import OutOfMemoryError
from opwright.ir import f64
from opwright.quant.formats import Format
from opwright.tensors.layout import Layout, packing_of
from opwright.tensors.storage import Storage, allocator_of, too_large
from opwright.tensors.tensor import Tensor

#: A copy between devices is staged through the host in chunks of this size.
_CHUNK_BYTES = 32 << 20


def mirrored(layout: Layout, device: Device) -> Layout:
    return layout.on(device, gcd(16, layout.span()[0]))


def refusal(layout: Layout, device: Device) -> str:
    """Why a device could never hold a mirror of this view, if it could not."""
    if layout.dtype is f64 and not device.capabilities.float64:
        return f"{device} has no float64"
    return too_large(mirrored(layout, device).span()[1], device)


def mirror(x: Tensor, device: Device, storage: Storage | None = None) -> Tensor:
    """`x` on a device, with the same strides."""
    assert isinstance(x._base, Storage)
    start, size = x._layout.span()
    layout = mirrored(x._layout, device)
    storage = storage or allocator_of(device).allocate(layout.span()[1])
    source = (x._base.memory, x._offset + start)
    target = (storage.memory, 0)
    if not isinstance(x.dtype, Format):
        copy_bytes(x.device, source, device, target, size)
    elif size:
        old, new = (packing_of(x.dtype, x.shape, place) for place in (x.device, device))
        device.write(target, old.convert(read(x.device, source, size), prod(x.shape[:-1]), new))
    return Tensor(storage, layout, -start)


def copy_bytes(source_device: Device, source: Region, target_device: Device, target: Region, size: int) -> None:
    if not size:
        return
    if (host := source_device.host_view(source, size)) is not None:
        return target_device.write(target, host)
    if (host := target_device.host_view(target, size)) is not None:
        return source_device.read(source, host)
    for done in range(0, size, _CHUNK_BYTES):
        chunk = read(source_device, (source[0], source[1] + done), min(_CHUNK_BYTES, size - done))
        target_device.write((target[0], target[1] + done), chunk)


def _host_bytes(device: Device, size: int) -> Bytes:
    with suppress(MemoryError):
        return np.empty(size, np.uint8)
    allocator_of(device).release()  # the device's idle memory may be the host's
    try:
        return np.empty(size, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"the host cannot allocate {size:,} bytes") from None


def read(device: Device, region: Region, size: int) -> Bytes:
    data = _host_bytes(device, size)
    if size:
        device.read(region, data)
    return data
