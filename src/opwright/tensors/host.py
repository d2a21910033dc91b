"""Makes tensors from data on the host. No kernel runs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright import ir
from opwright.backends import find_device
from opwright.backends.device import Device
from opwright.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from opwright.ir import DType
from opwright.kernels.core.views import Shape
from opwright.quant.formats import Format
from opwright.sizes import Size
from opwright.tensors.dtypes import DTypeLike, any_dtype
from opwright.tensors.layout import Layout
from opwright.tensors.storage import allocator_of
from opwright.tensors.tensor import Tensor


class NoFloat64(ArgumentTypeError):
    """A device lacks float64."""


def require_float64(device: Device) -> None:
    if not device.capabilities.float64:
        raise NoFloat64(f'{device} has no float64: use dtype="float32"')


def from_host(data: Any, dtype: DTypeLike | None = None, device: Device | str | None = None) -> Tensor:
    """As `ow.tensor`, of an array, a list or a number, and for the dtypes that NumPy has."""
    array = host_array(data, None if dtype is None else any_dtype(dtype))
    return upload(array, any_dtype(array.dtype), array.shape, find_device(device))


def host_array(data: Any, dtype: DType | Format | None) -> NDArray[Any]:
    typed = hasattr(data, "dtype")
    try:
        array = np.asarray(data)
        if array.dtype == object and not typed and Size in map(type, array.flat):
            data = np.frompyfunc(lambda item: item.pin() if type(item) is Size else item, 1, 1)(array)
            array = np.asarray(data := np.asarray(data).tolist())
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
            integers = np.asarray(array if typed else data, target, order="C")
            return integers if array.dtype.kind in "biu" else _saturated(array, integers)
    except (ValueError, OverflowError) as error:
        raise ArgumentError(f"tensor: data is not an array of that dtype: {error}") from None
    except MemoryError:
        raise OutOfMemoryError("tensor: the host has no room for a contiguous copy of data") from None


def _saturated(floats: NDArray[Any], integers: NDArray[Any]) -> NDArray[Any]:
    """Clamp the floats that the integer dtype cannot hold, and make NaN 0. NumPy's cast leaves those undefined."""
    limits = np.iinfo(integers.dtype)
    wrong = integers != np.trunc(floats)
    integers[wrong] = 0
    integers[wrong & (floats > 0)] = limits.max
    integers[wrong & (floats < 0)] = limits.min
    return integers


def upload(array: NDArray[Any], dtype: DType | Format, shape: Shape, device: Device) -> Tensor:
    if dtype is ir.f64:
        require_float64(device)
    layout = Layout.of(dtype, shape, device)
    result = Tensor(allocator_of(device).allocate(array.nbytes), layout)
    if array.size and result._region:
        device.write(result._region, array.reshape(-1).view(np.uint8))
    return result
