"""Moves tensors between the host and devices."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright import backends, ir, ops
from opwright.backends import find_device
from opwright.backends.device import Device
from opwright.compiler import placement, primitives
from opwright.compiler.trace import Node
from opwright.errors import ArgumentError, ArgumentTypeError, not_a_tensor
from opwright.interchange.dlpack import from_dlpack
from opwright.ir import DType
from opwright.kernels.core import sources
from opwright.kernels.quantize import blocks
from opwright.quant.formats import Format
from opwright.runtime.compiled import Eager
from opwright.tensors.dtypes import DTypeLike, any_dtype, plain_dtype
from opwright.tensors.host import from_host, host_array, require_float64
from opwright.tensors.layout import Layout
from opwright.tensors.mirror import mirror, read
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor, TensorLike, broadcast_to
from opwright.tensors.tracing import active, escaped, untraced

copy = Eager(primitives.copy)


def tensor(data: Any, dtype: DTypeLike | None = None, device: Device | str | None = None) -> Tensor:
    """A copy of an array, a nested list, a number or a tensor. An array keeps its dtype; Python floats are float32.

    `dtype` converts as `cast` does, but a Python number that an integer dtype cannot hold is an error.
    """
    wanted = None if dtype is None else any_dtype(dtype)
    if isinstance(data, Tensor):
        own = copy(data)
        place = find_device(device or data.device)
        # Only one of the two devices need have float64.
        return converted(own, wanted).to(place) if data.dtype is ir.f64 else converted(own.to(place), wanted)
    if _beyond_numpy(data):
        with untraced():
            return tensor(from_dlpack(data), wanted, find_device(device))
    place = find_device(device)
    if wanted is not ir.bf16 and not isinstance(wanted, Format):
        return from_host(data, wanted, place)
    array = host_array(data, wanted)
    with untraced():
        staged = from_host(array, device=place if array.dtype != np.float64 else "cpu")
        return converted(converted(staged, ir.bf16 if wanted is ir.bf16 else ir.f32).to(place), wanted)


def _beyond_numpy(data: Any) -> bool:
    """Whether it is another library's array that NumPy cannot read, as one on a GPU or in bfloat16 is."""
    if isinstance(data, np.ndarray) or not hasattr(data, "__dlpack__"):
        return False
    try:
        return np.asarray(data).dtype == object
    except (TypeError, RuntimeError):
        return True


def converted(x: Tensor, dtype: DType | Format | None) -> Tensor:
    if dtype is None or x.dtype is dtype:
        return x
    result: Tensor = ops.find("quantize" if isinstance(dtype, Format) else "cast")(x, dtype)
    return result


def download(x: Tensor) -> NDArray[np.uint8]:
    with untraced():
        x = x if x._layout.contiguous or x._region is None else copy(x)
    if x._region is None:
        raise escaped()
    return read(x.device, x._region, x.nbytes)


def to_numpy(x: Tensor) -> NDArray[Any]:
    if x._layout.mutable and active.trace is not None:
        raise ArgumentError("a state's values are not known inside ow.compile: compute with its tensor instead")
    return peek(x)


def to_numpy_later(x: Tensor) -> Callable[[], NDArray[Any]]:
    is_plain = not (isinstance(x.dtype, Format) or x.dtype is ir.bf16)
    if x._region is None or not x.size or active.trace is not None:
        return to_numpy(x).view
    if not (is_plain and x._layout.contiguous and not x._layout.mutable):
        x = copy(x) if is_plain else _as_float32(x)
    assert x._region
    data = np.empty(x.nbytes, np.uint8)
    wait = x.device.read_later(x._region, data)

    @cache
    def values() -> NDArray[Any]:
        wait()
        return data.view(plain_dtype(x.dtype).storage).reshape(x.shape)

    return values


def peek(x: Tensor) -> NDArray[Any]:
    if x._region is not None and (isinstance(x.dtype, Format) or x.dtype is ir.bf16):
        with untraced():
            x = _as_float32(x)
    return download(x).view(plain_dtype(x.dtype).storage).reshape(x.shape)


def to_device(x: Tensor, device: Device | str) -> Tensor:
    place = find_device(device)
    trace = active.trace
    layout = x._layout
    if place is x.device:
        return x
    if trace is not None and (layout.mutable or x._region is None):
        trace.check_owned(x)
        if x.dtype is ir.f64 and not trace.fallback:
            require_float64(place)
        # Copy first if it is a state, which may be written later, or a view, so that only its own elements move.
        whole = isinstance(x._base, Node) and x.size == x._base.size and layout.contiguous and not layout.mutable
        moved: Tensor = placement.shown_on(trace, x if whole else copy(x), place)
        return moved
    if x._region is None:
        raise escaped()
    if x.dtype is ir.f64:
        require_float64(place)
    with untraced():
        x = x if layout.contiguous else copy(x)
    return mirror(Tensor(x._base, Layout.of(x.dtype, x.shape, x.device), x._offset), place)


@Eager
def _as_float32(x: Tensor) -> Tensor:
    return primitives.convert(x, ir.f32)


@Eager
def assign(state: State, value: TensorLike) -> Tensor:
    if isinstance(state.dtype, Format):
        if not isinstance(value, Tensor) or (value.dtype, value.shape) != (state.dtype, state.shape):
            raise ArgumentTypeError(f"value must be a {state.dtype} tensor of shape {state.shape}, as the state is")
        return primitives.write(blocks.copy_word, (value.nbytes // 4,), state, copy(value), vectors=True)
    if isinstance(value, Tensor):
        values = broadcast_to(converted(value, state.dtype), state.shape)
    elif value.__class__ in (bool, int, float):
        values = ops.find("full")(state.shape, value, dtype=state.dtype, device=state.device)
    else:
        raise not_a_tensor("value", value, "a tensor, an array or a number")
    return primitives.write(sources.assign, state.shape, state, values, vectors=True, once=[0])


def synchronize(device: Device | str | None = None) -> None:
    """Wait until a device, or else every device in use, has finished its queued work."""
    for each in backends.in_use() if device is None else [find_device(device)]:
        each.synchronize()
