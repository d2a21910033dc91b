"""Tensors from and to the bytes that a model file holds."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.backends import find_device
from opwright.backends.device import Device
from opwright.errors import ArgumentTypeError, not_a_tensor, require
from opwright.interchange.transfer import converted, download, tensor
from opwright.ir import DType
from opwright.kernels.quantize import blocks
from opwright.quant import grids
from opwright.quant.formats import Format
from opwright.schedules.repacking import pack
from opwright.tensors.dtypes import DTypeLike, any_dtype
from opwright.tensors.host import upload
from opwright.tensors.layout import extents, stored_bytes
from opwright.tensors.storage import allocator_of
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import untraced

#: A staging buffer above this size is not kept for reuse, since loading a model is when memory peaks.
_KEPT_STAGING_BYTES = 32 << 20


def from_blocks(data: Any, dtype: DTypeLike, shape: Sequence[int], device: Device | str | None = None) -> Tensor:
    """A tensor from bytes as a GGUF or safetensors file holds them. Quantised blocks are repacked on the device."""
    form = any_dtype(dtype)
    shape = extents("from_blocks: shape", shape)
    place = find_device(device)
    if isinstance(data, memoryview) and not data.c_contiguous:
        data = data.tobytes()
    array = np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray | memoryview) else data
    if not isinstance(array, np.ndarray) or array.dtype != np.uint8:
        raise ArgumentTypeError(f"from_blocks: data must be a uint8 array, not {getattr(data, 'dtype', type(data))}")
    if isinstance(form, Format):
        blocks.require_whole(form, shape, "from_blocks: ")
    needed = prod(shape) // form.block * form.bytes if isinstance(form, Format) else stored_bytes(form, shape, place)
    require(array.size == needed, f"from_blocks: {form} of shape {shape} takes {needed} bytes, not {array.size}")
    array = np.ascontiguousarray(array)
    if isinstance(form, DType):
        return upload(array, form, shape, place)
    with untraced():
        items = (*shape[:-1], shape[-1] // form.block, form.bytes // form.item.itemsize)
        grid = [tensor(grids.points(form.name), device=place)] if form.grid else []
        packed = pack(upload(array, form.item, items, place), form, *grid)
    if needed > _KEPT_STAGING_BYTES:
        allocator_of(place).release()
    return packed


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
