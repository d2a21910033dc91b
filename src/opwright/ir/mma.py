"""Warp-level tensor core instructions: `mma.sync` on CUDA, and cooperative matrices on Vulkan.

`Capabilities.mma_shape` gives their M, N and K. Operands are f16, read from shared arrays of uint32 that hold two to a
word. Indices and strides count array elements, and every row starts on a multiple of 16 bytes. All the threads of a
warp pass the same arguments, and how a fragment is spread over them is opaque.
"""

from typing import Literal

from opwright.errors import KernelError
from opwright.ir import builder
from opwright.ir.arithmetic import value_of
from opwright.ir.arrays import Array
from opwright.ir.nodes import Int, Value
from opwright.ir.types import f16, f32

#: "a" is stored as [M][K], "b" as [N][K] and "b_transposed" as [K][N].
Role = Literal["a", "b", "b_transposed"]


def mma_shape() -> tuple[int, int, int]:
    shape = builder.capabilities().mma_shape
    if shape is None:
        raise KernelError("the device has no MMA instruction")
    return shape


def load_fragment(array: Array, index: Int, stride: int, role: Role) -> Value:
    return builder.append("mma_load", f16, 1, (value_of(index),), (array, stride, role))


class MmaAccumulator:
    """An M x N fragment of float32, which starts at zero."""

    def __init__(self) -> None:
        self._fragment = builder.append("mma_zero", f32)

    def mma(self, a: Value, b: Value) -> None:
        builder.append("mma_multiply", f32, 1, (self._fragment, a, b))

    def add(self, other: "MmaAccumulator") -> None:
        """Element by element, rounded to nearest."""
        builder.append("mma_add", f32, 1, (self._fragment, other._fragment))

    def store(self, array: Array, index: Int, stride: int) -> None:
        """Write it as [M][N] to a shared array of 32-bit elements."""
        builder.append("mma_store", f32, 1, (value_of(index), self._fragment), (array, stride))
