"""Warp-level tensor core instructions: `mma.sync` on CUDA, and cooperative matrices on Vulkan.

`Capabilities.mma_shape` gives their M, N and K. Operands are f16 or bf16, read from shared arrays of uint32 that
hold two to a word. Indices and strides count array elements, and every row starts on a multiple of 16 bytes. All the
threads of a warp pass the same arguments, and how a fragment is spread over them is opaque,
unless the device has `Capabilities.mma_registers`.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from opwright.errors import KernelError
from opwright.ir import builder
from opwright.ir.arithmetic import bitcast, cast, value_of
from opwright.ir.arrays import Array
from opwright.ir.nodes import Int, Value
from opwright.ir.threads import thread_id
from opwright.ir.types import DType, f16, f32, i8, i32, u32
from opwright.ir.vectors import lane, pack

#: "a" is stored as [M][K] and "b" as [N][K]. Transposed, they are [K][M] and [K][N].
Role = Literal["a", "a_transposed", "b", "b_transposed"]


def mma_shape() -> tuple[int, int, int]:
    shape = builder.capabilities().mma_shape
    if shape is None:
        raise KernelError("the device has no MMA instruction")
    return shape


def load_fragment(array: Array, index: Int, stride: int, role: Role, dtype: DType = f16) -> Value:
    return builder.append("mma_load", dtype, 1, (value_of(index),), (array, stride, role))


def load_fragment_by_rows(array: Array, index_of: Callable[[Value, Value], Value], role: Role, dtype: DType) -> Value:
    """For any layout: `index_of(row, column)` finds a chunk of the stored 16 x 16. It needs `Capabilities.mma_sync`."""
    own = thread_id() % 32
    quarters = (own // 8 % 2, own // 16)
    down, across = quarters[::-1] if role in ("b", "a_transposed") else quarters
    return builder.append("mma_load", dtype, 1, (index_of(down * 8 + own % 8, across * 8),), (array, 0, role))


def fragment_of(words: Value, dtype: DType, role: Literal["a", "b"] = "a") -> Value:
    """A fragment from four words. A's lie as an accumulator's `pairs` do, and B's as two of `mma_sync`'s do."""
    return builder.append("mma_words", dtype, 1, tuple(lane(words, at) for at in range(4)), role)


class MmaAccumulator:
    """An M x N fragment of float32, which starts at zero."""

    def __init__(self) -> None:
        self._fragment = builder.append("mma_zero", f32)

    def mma(self, a: Value, b: Value) -> None:
        builder.append("mma_multiply", f32, 1, (self._fragment, a, b))

    def add(self, other: "MmaAccumulator") -> None:
        """Element by element, rounded to nearest."""
        builder.append("mma_add", f32, 1, (self._fragment, other._fragment))

    def pairs(self) -> list[Value]:
        """This thread's four pairs, which lie where `wgmma.pair_position` says. It needs `mma_registers`."""
        elements = [builder.append("mma_get", f32, 1, (self._fragment,), at) for at in range(8)]
        return [pack(elements[at : at + 2]) for at in range(0, 8, 2)]

    def assign(self, pairs: Sequence[Value]) -> None:
        builder.append("mma_set", f32, 1, (self._fragment, *(lane(pair, at) for pair in pairs for at in range(2))))

    def store(self, array: Array, index: Int, stride: int) -> None:
        """Write it as [M][N] to a shared array of 32-bit elements."""
        builder.append("mma_store", f32, 1, (value_of(index), self._fragment), (array, stride))


def mma_sync(total: Value, a: Value, b: Value, dtype: DType) -> Value:
    """`total + a b` for a 16 x 8 tile, on registers. It needs `Capabilities.mma_sync`, and the whole warp.

    `dtype` is f16 or bf16, with a K of 16 and a float32 total, or int8, with a K of 32 and an int32 total. A word holds
    n = 2 or 4 elements that are consecutive along K. Thread t of quad q, which is lane 4 q + t, has:

        a, 4 words       rows q, q + 8, q, q + 8, from K = n t in the first two and from K = n (t + 4) in the others
        b, 2 words       column q, from K = n t and from K = n (t + 4)
        total, 4 lanes   columns 2 t and 2 t + 1 of row q, and then of row q + 8
    """
    assert (total.lanes, a.lanes, b.lanes) == (4, 4, 2)
    kind = i32 if dtype is i8 else f32
    return builder.append("mma_sync", kind, 4, (cast(total, kind), cast(a, u32), cast(b, u32)), dtype)


def pack_pair(pair: Value, dtype: DType) -> Value:
    """Two float32 lanes rounded to f16 or bf16, as one word."""
    if not builder.capabilities().mma_sync:
        return bitcast(cast(pair, dtype), u32)
    return builder.append("mma_pack", u32, 1, (pair,), dtype)
