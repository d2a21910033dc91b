"""A tensor's pickled form, which any device can read. Stored pickles name this module and `_unpickle`."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.backends import find_device
from opwright.errors import require
from opwright.interchange.transfer import download
from opwright.kernels.core.views import Shape
from opwright.quant.formats import Format
from opwright.quant.packing import Packing
from opwright.tensors.dtypes import any_dtype
from opwright.tensors.host import upload
from opwright.tensors.layout import packing_of
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import escaped

_PICKLE_FORMAT = 1


def reduce(x: Tensor) -> tuple[Any, ...]:
    if x._region is None:
        raise escaped()
    data = download(x)
    if isinstance(x.dtype, Format) and data.size:  # rows that are not interleaved, whatever the device
        data = packing_of(x.dtype, x.shape, x.device).convert(data, prod(x.shape[:-1]), _portable(x.dtype, x.shape))
    return _unpickle, (_PICKLE_FORMAT, data, x.dtype.name, x.shape, x.device.name)


def _unpickle(version: int, data: NDArray[np.uint8], name: str, shape: Shape, device: str) -> Tensor:
    require(version == _PICKLE_FORMAT, f"a pickled tensor has format {version}, and this reads {_PICKLE_FORMAT}")
    dtype = any_dtype(name)
    place = find_device(device)
    if isinstance(dtype, Format) and data.size:
        data = _portable(dtype, shape).convert(data, prod(shape[:-1]), packing_of(dtype, shape, place))
    return upload(data, dtype, shape, place)


def _portable(form: Format, shape: Shape) -> Packing:
    return Packing(form, shape[-1], 1)
