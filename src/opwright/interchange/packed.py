"""Tensors from and to the bytes that a model file holds."""

from collections.abc import Sequence
from functools import partial
from io import BufferedIOBase
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.backends import find_device
from opwright.backends.device import Device
from opwright.errors import ArgumentTypeError, not_a_tensor, require
from opwright.interchange.transfer import converted, download, tensor
from opwright.ir import DType, f64
from opwright.kernels.quantize import blocks
from opwright.quant import grids
from opwright.quant.formats import Format
from opwright.schedules.repacking import pack
from opwright.tensors.dtypes import DTypeLike, any_dtype
from opwright.tensors.host import require_float64, upload
from opwright.tensors.layout import Layout, extents, stored_bytes
from opwright.tensors.storage import allocator_of
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import untraced

#: A staging buffer above this size is not kept for reuse, since loading a model is when memory peaks.
_KEPT_STAGING_BYTES = 32 << 20
#: A large GPU keeps one up to this share of its memory, since freeing it waits for all the queued work.
_KEPT_STAGING_SHARE = 1 / 128


def from_blocks(data: Any, dtype: DTypeLike, shape: Sequence[int], device: Device | str | None = None) -> Tensor:
    """A tensor from bytes as a GGUF or safetensors file holds them. Quantised blocks are repacked on the device.

    `data` is a uint8 array, bytes, or an open binary file. A file is read from its position on, a little at a time.
    """
    form = any_dtype(dtype)
    shape = extents("from_blocks: shape", shape)
    place = find_device(device)
    data = data if isinstance(data, BufferedIOBase) else _byte_array(data)
    if isinstance(form, Format):
        blocks.require_whole(form, shape, "from_blocks: ")
    needed = prod(shape) // form.block * form.bytes if isinstance(form, Format) else stored_bytes(form, shape, place)
    size = f"from_blocks: {form} of shape {shape} takes {needed} bytes"
    if isinstance(data, np.ndarray):
        require(data.size == needed, f"{size}, not {data.size}")
        uploaded = partial(upload, np.ascontiguousarray(data))
    else:
        require(not data.closed and data.readable(), "from_blocks: data is a file that is not open for reading")
        uploaded = partial(_streamed, data, f"{size}, and the file ends before that")
    if isinstance(form, DType):
        return uploaded(form, shape, place)
    with untraced():
        items = (*shape[:-1], shape[-1] // form.block, form.bytes // form.item.itemsize)
        grid = [tensor(grids.points(form.name), device=place)] if form.grid else []
        packed = pack(uploaded(form.item, items, place), form, *grid)
    if needed > max(_KEPT_STAGING_BYTES, place.memory_bytes * _KEPT_STAGING_SHARE * (place.kind == "gpu")):
        allocator_of(place).release()
    return packed


def _byte_array(data: Any) -> NDArray[np.uint8]:
    if isinstance(data, memoryview) and not data.c_contiguous:
        data = data.tobytes()
    array = np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray | memoryview) else data
    if not isinstance(array, np.ndarray) or array.dtype != np.uint8:
        raise ArgumentTypeError(f"from_blocks: data must be a uint8 array, not {getattr(data, 'dtype', type(data))}")
    return array


def _streamed(file: BufferedIOBase, too_short: str, dtype: DType, shape: tuple[int, ...], device: Device) -> Tensor:
    def fill(chunk: NDArray[np.uint8]) -> None:
        require(file.readinto(chunk.data) == chunk.size, too_short)

    if dtype is f64:
        require_float64(device)
    size = stored_bytes(dtype, shape, device)
    storage = allocator_of(device).allocate(size)
    device.write_from((storage.memory, 0), size, fill)
    return Tensor(storage, Layout.of(dtype, shape, device))


def to_blocks(x: Tensor, dtype: DTypeLike) -> NDArray[np.uint8]:
    """Round `x` to a dtype, and give the bytes that a GGUF file holds and `from_blocks` takes, as [rows..., bytes]."""
    if not isinstance(x, Tensor):
        raise not_a_tensor("to_blocks: x", x)
    if isinstance(x.dtype, Format):
        raise ArgumentTypeError(f"to_blocks: x must be a Tensor that is not quantised, not {x.dtype}")
    form = any_dtype(dtype)
    *rows, width = x.shape or (1,)
    if isinstance(form, Format):
        from opwright.ops.quantization import stored_blocks  # an operator's file is imported on first use

        blocks.require_whole(form, x.shape, "to_blocks: ")
        return download(stored_blocks(x, form)).reshape(*rows, width // form.block * form.bytes)
    return download(converted(x, form)).reshape(*rows, width * form.itemsize)
