"""The data of the kernel language: values in nested blocks, arrays, and the finished kernel.

Every instruction is a `Value`, and an instruction's operands always have the types that it needs. These are all:

| `op` | `args` | `attr` | Meaning |
|---|---|---|---|
| const, param | | number; position | In no block. A param is a scalar argument of the kernel. |
| group_id, thread_id | | | int32 positions in the flat grid and in the workgroup |
| add, sub, mul, div | a, b | | Integers wrap and `div` truncates. Floats round once and are never contracted. |
| rem, min, max, and, or, xor, shl, shr | a, b | | Integers, by their signedness; `and`, `or`, `xor` also bools |
| neg, abs, sqrt, floor, ceil, trunc, rint | a | | Floats |
| mad, fma | a, b, c | | a * b + c. `mad` rounds once or twice, `fma` once. |
| lt, le, eq, ne | a, b | | With a NaN, only `ne` is true. |
| select | condition, a, b | | |
| cast | a | | Integer to integer, either to and from f32 or f64, f32 to and from f16 and f64, f32 to bf16. |
| bitcast, assume | a | | The same bits. `assume` only carries facts. |
| native | operands | name | The device's own function of that C name, of unknown accuracy |
| dot | sum, n words, n words | (low, high) | Adds products of bytes: those in low..high by signed ones above -128 |
| dot_pairs | sum, word, word | keep order | Adds two products of bytes to each half of the sum: see `byte_pairs.py` |
| add_halves, sign_bytes | a; a, b | | The sum of both signed halves; a's bytes times the nonzero signs of b's |
| i8mm | sum, a, b | | Adds the product of two 2 x 8 matrices of signed bytes: see `i8mm.py` |
| dot_bf16 | sum, word, word | | Adds the products of two pairs of bf16, flushing subnormals: see `amx.py` |
| lookup | word | table | Replaces each byte by that entry of a table of up to 16 bytes |
| pick_bytes | a, b, selector | | Four of the eight bytes of a then b, by the selector's low nibbles, each below 8 |
| mad_f16x2 | a, b, c | | a * b + c of the two f16 in each word, rounded once or twice |
| splat, ramp | scalar | ramp: offsets | A vector of the scalar, plus a constant in each lane for `ramp` |
| pack, lane, shuffle | scalars; a; a, b | ; lane; lanes | Make a vector, take one lane, pick lanes from a then b |
| permute, all | a, lanes; a | | Pick lanes by a vector of positions; whether every lane is true |
| load, gather | index | array | `lanes` elements from a scalar index; one element for each lane of the index |
| store, prefetch | index, value; index | array | A prefetch is a hint, and its index may be out of bounds. |
| amx_zero, amx_multiply(_bytes) | | tile; (tile, a, b) | Clears a CPU's tile register; adds a b to it: see `amx.py` |
| amx_load, amx_store | index | (array, stride, tile, ...) | Moves a tile from or to an array |
| stream | index, value | array | On a CPU, a store that bypasses the caches if it is aligned |
| claim | index | array | On a CPU, a prefetch for writing |
| store_max | index, value | array | Raises an int32 of a buffer to at least the value, atomically |
| store_add | index, value | array | Adds to an int32 of a buffer, atomically |
| variable, get, set | first value; variable; variable, value | | |
| loop | start, stop, step | unroll hint | Runs `body`, in which it is the counter. The step is positive. |
| if | condition | | Runs `body` or `orelse` |
| barrier | | | Joins the workgroup's threads, and orders their use of shared arrays |
| shuffle_xor | a | mask | `a` from the thread of the warp whose number differs by xor with the mask |
| mma_zero | | | Declares a warp's f32 accumulator, of zeros: see `mma.py` |
| mma_multiply, mma_add | accumulator, a, b; accumulator, other | | Adds a b on the tensor cores; adds another |
| mma_load | index | (array, stride, role) | A fragment from shared words. With stride 0, a thread gives a row |
| mma_get, mma_set | accumulator; accumulator, 8 floats | element; | Read and write this thread's elements |
| mma_words | 4 words | role | An A or B fragment from this thread's elements |
| mma_store | index, accumulator | (array, stride) | Writes an accumulator by rows to a shared array |
| mma_sync | total, a, b | dtype | A warp's MMA on registers |
| mma_pack | pair | dtype | Two float32 rounded to f16 or bf16, in one word |
| async_copy | buffer's index, index, in bounds | (buffer, array) | Starts a copy: see `async_copy.py` |
| async_commit, async_wait | | ; pending | Ends a group of copies; waits for all but the last groups |
| wgmma | accumulator, operands | (array, columns, ...) | Starts a warpgroup's MMAs into a variable |
| wgmma_wait | | pending | Waits for all but the last `wgmma` instructions |
| wgmma_fence_registers | accumulator | | Keeps the compiler from reading the variable before that wait |
| tma_*, mbarrier_*, sync_* | | | Hopper's bulk copies, and how its warps synchronise: see `tma.py` |

Narrow integers, f16 and bf16 appear only in constants, memory, `select`, `cast` and `bitcast`, and a half is its 16
bits. `scalarize` removes every vector but wide loads and stores, for back ends that have no others.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from opwright.errors import KernelError
from opwright.ir import arithmetic
from opwright.ir.types import DType

if TYPE_CHECKING:
    from opwright.ir.arrays import Array

#: Instructions that are kept although nothing uses their value.
EFFECTS = frozenset({
    "store", "store_max", "store_add", "prefetch", "set", "loop", "if", "barrier",
    "mma_multiply", "mma_add", "mma_set", "mma_store",
    "async_copy", "async_commit", "async_wait", "wgmma", "wgmma_wait", "wgmma_fence_registers",
    "tma_load", "tma_store", "tma_wait", "tma_fence", "mbarrier_init", "mbarrier_arrive", "mbarrier_expect",
    "mbarrier_copies", "mbarrier_wait", "sync_warp", "sync_warpgroup", "sync_registers",
})  # fmt: skip
# Only on a CPU:
EFFECTS |= {"stream", "claim", "amx_zero", "amx_multiply", "amx_multiply_bytes", "amx_load", "amx_store"}
#: The prefixes of the instructions in `tma.py`.
TMA = ("tma_", "mbarrier_", "sync_")
_ARRAY_FIRST = frozenset({"mma_load", "mma_store", "async_copy", "wgmma", "tma_load", "tma_store"})
_ARRAY_FIRST |= {"amx_load", "amx_store"}


class Value:
    """One instruction and its result: a scalar, or a vector of `lanes` scalars.

    Of an integer it is known that every lane lies in `low..high` and is a multiple of `multiple`.
    """

    __slots__ = ("args", "attr", "body", "depth", "dtype", "high", "lanes", "low", "multiple", "op", "orelse")
    __array_ufunc__ = None  # so that NumPy scalars defer to the reflected operators
    body: list[Value]
    orelse: list[Value]

    def __init__(self, op: str, dtype: DType, lanes: int = 1, args: tuple[Value, ...] = (), attr: Any = None) -> None:
        self.op = op
        self.dtype = dtype
        self.lanes = lanes
        self.args = args
        self.attr = attr
        self.depth = 0  # how many blocks enclose it
        self.low = dtype.min
        self.high = dtype.max
        self.multiple = 1

    def __repr__(self) -> str:
        # Kernels are keyed by the repr of their specification, so a param's shows all that is known of it.
        return f"{self.op}({self.attr},{self.dtype},{self.low},{self.high},{self.multiple})"

    def __bool__(self) -> bool:
        if self.op == "const":
            return bool(self.attr)
        raise KernelError("a kernel value is not known while the kernel is built: use where() or when(), not if")

    __hash__ = object.__hash__

    def __add__(self, other: Operand) -> Value:
        return arithmetic.binary("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return arithmetic.binary("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return arithmetic.binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return arithmetic.binary("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return arithmetic.binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return arithmetic.binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return arithmetic.divide(self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return arithmetic.divide(other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return arithmetic.floor_divide(self, other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return arithmetic.floor_divide(other, self)

    def __mod__(self, other: Operand) -> Value:
        return arithmetic.modulo(self, other)

    def __rmod__(self, other: Operand) -> Value:
        return arithmetic.modulo(other, self)

    def __and__(self, other: Operand) -> Value:
        return arithmetic.bitwise("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return arithmetic.bitwise("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return arithmetic.bitwise("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: Operand) -> Value:
        return arithmetic.shift("shl", self, other)

    def __rlshift__(self, other: Operand) -> Value:
        return arithmetic.shift("shl", other, self)

    def __rshift__(self, other: Operand) -> Value:
        return arithmetic.shift("shr", self, other)

    def __rrshift__(self, other: Operand) -> Value:
        return arithmetic.shift("shr", other, self)

    def __neg__(self) -> Value:
        return arithmetic.negate(self)

    def __abs__(self) -> Value:
        return arithmetic.absolute(self)

    def __invert__(self) -> Value:
        return arithmetic.invert(self)

    def __lt__(self, other: Operand) -> Value:
        return arithmetic.compare("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return arithmetic.compare("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return arithmetic.compare("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return arithmetic.compare("le", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return arithmetic.compare("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return arithmetic.compare("ne", self, other)


Operand: TypeAlias = Value | int | float | bool
#: An integer that is known either while the kernel is built or only when it runs.
Int: TypeAlias = Value | int


@dataclass(eq=False)
class Kernel:
    """A finished kernel. It is launched over a flat grid of workgroups, with its buffers and then its scalars."""

    name: str
    buffers: list[Array]
    scalars: list[Value]
    #: Its shared, private and constant arrays.
    arrays: list[Array]
    group_size: int
    body: list[Value]
    #: See `ir.brief`.
    is_brief: bool = False


def walk(block: list[Value]) -> list[Value]:
    """Every instruction of a block and of the blocks inside it, in order."""
    values = []
    for value in block:
        values.append(value)
        if value.op in ("loop", "if"):
            values += walk(value.body) + walk(value.orelse)
    return values


def has_barrier(block: list[Value]) -> bool:
    return any(value.op == "barrier" for value in walk(block))


def array_of(value: Value) -> Array | None:
    """The array that an instruction reads or writes, if any."""
    if value.op in ("load", "gather", "store", "stream", "store_max", "store_add", "prefetch", "claim"):
        return value.attr  # type: ignore[no-any-return]
    return value.attr[0] if value.op in _ARRAY_FIRST else None
