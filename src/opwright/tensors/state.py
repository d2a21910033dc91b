"""Memory that changes in place."""

from typing import Any

import numpy as np

import opwright as ow
from opwright.backends.device import Device
from opwright.errors import ArgumentError, not_a_tensor
from opwright.ir import DType
from opwright.quant.formats import Format
from opwright.tensors.layout import Layout
from opwright.tensors.storage import allocator_of
from opwright.tensors.tensor import Tensor, TensorLike
from opwright.tensors.tracing import active


class State:
    """A tensor that lasts from call to call and is written in place, such as a KV cache.

    A compiled function may take it as an argument or close over it. Reads and writes take effect in program order.
    """

    __slots__ = ("_tensor",)
    __module__ = "opwright"  # pickles name it, so it is the path that cannot move

    def __init__(self, initial: Tensor) -> None:
        """It starts as a copy of `initial`, and keeps that shape, dtype and device. It may be quantised."""
        if not isinstance(initial, Tensor):
            raise not_a_tensor("State: initial", initial)
        if active.trace is not None:
            raise ArgumentError("State: make a state outside the compiled function that uses it")
        layout = Layout.of(initial.dtype, initial.shape, initial.device, mutable=True)
        self._tensor = Tensor(allocator_of(initial.device).allocate(initial.nbytes), layout)
        self.assign(initial)

    @staticmethod
    def _showing(tensor: Tensor) -> "State":
        state = object.__new__(State)
        state._tensor = tensor
        return state

    @property
    def value(self) -> Tensor:
        """A view of the memory itself: an operator that is called after a write sees that write."""
        return self._tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def dtype(self) -> DType | Format:
        return self._tensor.dtype

    @property
    def device(self) -> Device:
        return self._tensor.device

    def assign(self, value: TensorLike) -> Tensor:
        """Overwrite it with a value, which is broadcast, and converted as by `cast` or `full`. Returns `self.value`.

        A quantised state takes only a tensor of its own shape and dtype.
        """
        region = self._tensor._region
        if isinstance(value, np.ndarray) and active.trace is None and region and self._matches(value):
            self.device.write(region, np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return self._tensor
        return ow.interchange.assign(self, value)

    def _matches(self, array: np.ndarray[Any, Any]) -> bool:
        return array.size > 0 and array.shape == self.shape and array.dtype.isnative and self.dtype == array.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self._tensor,)

    def __repr__(self) -> str:
        return f"State(shape={self.shape}, dtype={self.dtype}, device={self.device})"
