"""Moves tensors between the host and devices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright import backends, ir
from opwright.backends import find_device
from opwright.backends.device import Device
from opwright.compiler import placement, primitives
from opwright.compiler.trace import Node, active, escaped, require_float64, tracing
from opwright.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from opwright.interchange.dlpack import from_dlpack
from opwright.ir import DType
from opwright.kernels.core import sources
from opwright.kernels.core.views import Shape
from opwright.kernels.quantize import blocks
from opwright.quant.formats import Format
from opwright.runtime.compiled import Eager
from opwright.tensors.dtypes import DTypeLike, any_dtype, plain_dtype
from opwright.tensors.layout import Layout
from opwright.tensors.mirror import mirror, read
from opwright.tensors.state import State
from opwright.tensors.storage import allocator_of
from opwright.tensors.tensor import METHODS, Tensor, TensorLike, broadcast_to


def tensor(data: Any, dtype: DTypeLike | None = None, device: Device | str | None = None) -> Tensor:
    """A copy of an array, a nested list, a number or a tensor. An array keeps its dtype; Python floats are float32.

    `dtype` converts as `cast` does, but a Python number that an integer dtype cannot hold is an error.
    """
    wanted = None if dtype is None else any_dtype(dtype)
    if isinstance(data, Tensor):
        own, place = copy(data), find_device(device or data.device)
        # Only one of the two devices need have float64.
        return converted(own, wanted).to(place) if data.dtype is ir.f64 else converted(own.to(place), wanted)
    if _beyond_numpy(data):
        with tracing(None):
            return tensor(from_dlpack(data), wanted, find_device(device))
    place, array = find_device(device), _host_array(data, wanted)
    if wanted is ir.bf16 or isinstance(wanted, Format):
        with tracing(None):
            staged = tensor(array, device=place if array.dtype != np.float64 else "cpu")
            return converted(converted(staged, ir.bf16 if wanted is ir.bf16 else ir.f32).to(place), wanted)
    return upload(array, any_dtype(array.dtype), array.shape, place)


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
    return METHODS["quantize" if isinstance(dtype, Format) else "cast"](x, dtype)  # type: ignore[no-any-return]


def _host_array(data: Any, dtype: DType | Format | None) -> NDArray[Any]:
    typed = hasattr(data, "dtype")
    try:
        array = np.asarray(data)
        if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
            raise ArgumentTypeError(
                f"tensor: data must hold real numbers that fit 64 bits, not {array.dtype} ({type(data).__name__})"
            )
        if isinstance(dtype, DType) and dtype is not ir.bf16:
            target: Any = dtype.storage
        elif array.dtype.kind == "f" and not typed and dtype is not ir.bf16:
            target = np.float32
        else:
            target = array.dtype.newbyteorder("=")
        with np.errstate(over="ignore", invalid="ignore"):
            if not (isinstance(dtype, DType) and dtype.is_integer):
                return np.asarray(array, target, order="C")
            whole = np.asarray(array if typed else data, target, order="C")
            return whole if array.dtype.kind in "biu" else _saturated(array, whole)
    except (ValueError, OverflowError) as error:
        raise ArgumentError(f"tensor: data is not an array of that dtype: {error}") from None
    except MemoryError:
        raise OutOfMemoryError("tensor: the host has no room for a contiguous copy of data") from None


def _saturated(floats: NDArray[Any], whole: NDArray[Any]) -> NDArray[Any]:
    """Mend what NumPy made of the floats that an integer dtype cannot hold."""
    limits, wrong = np.iinfo(whole.dtype), whole != np.trunc(floats)
    whole[wrong] = 0
    whole[wrong & (floats > 0)], whole[wrong & (floats < 0)] = limits.max, limits.min
    return whole


def upload(array: NDArray[Any], dtype: DType | Format, shape: Shape, device: Device) -> Tensor:
    if dtype is ir.f64:
        require_float64(device)
    layout = Layout.of(dtype, shape, device)
    result = Tensor(allocator_of(device).allocate(array.nbytes), layout)
    if array.size and result._region:
        device.write(result._region, array.reshape(-1).view(np.uint8))
    return result


def download(x: Tensor) -> NDArray[np.uint8]:
    with tracing(None):
        x = x if x._layout.contiguous or x._region is None else copy(x)
    if x._region is None:
        raise escaped()
    return read(x.device, x._region, x.nbytes)


def to_numpy(x: Tensor) -> NDArray[Any]:
    if x._layout.mutable and active.trace is not None:
        raise ArgumentError("a state's values are not known inside ow.compile: compute with its tensor instead")
    return _peek(x)


def _peek(x: Tensor) -> NDArray[Any]:
    if x._region is not None and (isinstance(x.dtype, Format) or x.dtype is ir.bf16):
        with tracing(None):
            x = _as_float32(x)
    return download(x).view(plain_dtype(x.dtype).storage).reshape(x.shape)


def to_device(x: Tensor, device: Device | str) -> Tensor:
    place, trace, layout = find_device(device), active.trace, x._layout
    if place is x.device:
        return x
    if trace is not None and (layout.mutable or x._region is None):
        trace.check_owned(x)
        if x.dtype is ir.f64 and not trace.fallback:
            require_float64(place)
        # A state is read now, and of a larger value only this part is to be copied.
        whole = isinstance(x._base, Node) and x.size == x._base.size and layout.contiguous and not layout.mutable
        moved: Tensor = placement.shown_on(trace, x if whole else copy(x), place)
        return moved
    if x._region is None:
        raise escaped()
    if x.dtype is ir.f64:
        require_float64(place)
    with tracing(None):
        x = x if layout.contiguous else copy(x)
    return mirror(Tensor(x._base, Layout.of(x.dtype, x.shape, x.device), x._offset), place)


@Eager
def copy(x: Tensor) -> Tensor:
    """A row-major copy."""
    if not isinstance(x.dtype, Format):
        return primitives.convert(x, x.dtype)
    if not x._layout.mutable:
        return x
    return primitives.each(blocks.copy_word, (x.nbytes // 4,), x, shape=x.shape, dtype=x.dtype, vectors=True)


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
    elif type(value) in (bool, int, float):
        values = METHODS["full"](state.shape, value, dtype=state.dtype, device=state.device)
    else:
        raise ArgumentTypeError(f"value must be a tensor, an array or a number, not {type(value).__name__}")
    return primitives.write(sources.assign, state.shape, state, values, vectors=True, once=[0])


def synchronize(device: Device | str | None = None) -> None:
    """Wait until a device, or else every device in use, has finished its queued work."""
    for each in backends.in_use() if device is None else [find_device(device)]:
        each.synchronize()


METHODS.update(tensor=tensor, numpy=to_numpy, peek=_peek, to=to_device, copy=copy, assign=assign)
