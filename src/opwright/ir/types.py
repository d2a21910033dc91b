"""The scalar types of the kernel language, which are also the plain dtypes of tensors."""

import sys
from typing import Literal

import numpy as np

Kind = Literal["bool", "int", "uint", "float"]
_LARGEST = {"float16": 65504, "bfloat16": 255 << 120, "float32": (2**24 - 1) << 104, "float64": sys.float_info.max}
_LARGEST_FLOAT32 = float(_LARGEST["float32"])


class DType:
    """A scalar type. There is one instance of each; it also compares equal to its name and its NumPy dtype."""

    def __init__(self, name: str, kind: Kind, itemsize: int) -> None:
        self.name = name
        self.kind = kind
        self.itemsize = itemsize
        self.bits = 1 if kind == "bool" else 8 * itemsize
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")
        self.is_half = self.is_float and itemsize == 2
        #: The lowest and highest finite values.
        self.max = int(_LARGEST[name]) if self.is_float else (1 << (self.bits - (kind == "int"))) - 1
        self.min = -self.max if self.is_float else -self.max - 1 if kind == "int" else 0
        #: How the host holds the same bits. NumPy has no bfloat16.
        self.storage: np.dtype[np.generic] = np.dtype("uint16" if name == "bfloat16" else name)
        #: What `Tensor.numpy` returns.
        self.dtype: np.dtype[np.generic] = np.dtype("float32" if name == "bfloat16" else name)

    def wrap(self, value: int) -> int:
        """Reduce an integer to this type's range, as two's complement does."""
        lowest = self.min if self.kind == "int" else 0  # a half is given by its bits
        return (value - lowest) % (1 << self.bits) + lowest

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self is other
        if isinstance(other, str):
            return self.name == other
        try:
            return isinstance(other, np.dtype | type) and np.dtype(other).name == self.name
        except TypeError:  # an abstract type, such as np.floating
            return False

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return named, (self.name,)


boolean = DType("bool", "bool", 1)
i8, i16, i32, i64 = (DType(f"int{8 * size}", "int", size) for size in (1, 2, 4, 8))
u8, u16, u32, u64 = (DType(f"uint{8 * size}", "uint", size) for size in (1, 2, 4, 8))
f16, f32, f64 = (DType(f"float{8 * size}", "float", size) for size in (2, 4, 8))
bf16 = DType("bfloat16", "float", 2)

INTEGERS = (i8, i16, i32, i64, u8, u16, u32, u64)
FLOATS = (f16, bf16, f32, f64)
DTYPES = {dtype.name: dtype for dtype in (boolean, *INTEGERS, *FLOATS)}
UNSIGNED = {dtype.itemsize: dtype for dtype in (u8, u16, u32, u64)}


def named(name: str) -> DType:
    return DTYPES[name]


def to_float32(number: float) -> float:
    if type(number) is float and abs(number) <= _LARGEST_FLOAT32:  # NumPy's error state costs more than the rounding
        return float(np.float32(number))
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def arithmetic_type(dtype: DType) -> DType:
    """The type that values of `dtype` are computed in: narrow types exist only in memory and in casts."""
    if dtype.itemsize >= 4:
        return dtype
    return f32 if dtype.is_float else i32
