"""What a fused trial puts around an operator: a negation, or an inversion of bits, that the host can undo exactly."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.check import values
from opwright.compiler import primitives
from opwright.compiler.signature import rebuilt
from opwright.ir import DType, Value
from opwright.ops.definition import Array
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor


def flipped(stored: Array, dtype: str) -> Array:
    """What `_flip` does, on the host. Doing it twice changes nothing."""
    if not values.is_float(dtype):
        return np.asarray(~stored)
    return np.asarray(values.bits(stored) ^ (1 << (8 * stored.itemsize - 1))).view(stored.dtype)


def _flip(x: Value, kind: str) -> Value:
    return -x if kind == "float" else ~x


def between_flips(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def flip(x: Any) -> Any:
        x = x.value if type(x) is State and returning else x
        if type(x) is not Tensor or not isinstance(x.dtype, DType):
            return x
        return primitives.elementwise(_flip, x, x.dtype.kind, dtype=x.dtype)

    returning = False
    args, kwargs = rebuilt((args, kwargs), flip)
    returning = True
    return rebuilt(function(*args, **kwargs), flip)
