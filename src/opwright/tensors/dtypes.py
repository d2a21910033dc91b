"""Dtypes as users name them, and how they combine."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from opwright import ir
from opwright.errors import ArgumentTypeError
from opwright.ir.types import DTYPES, DType
from opwright.quant.formats import ALL_FORMATS, FORMATS, Format

#: A NumPy dtype, a name such as "bfloat16" or "q4_k", or the dtype of a tensor.
DTypeLike: TypeAlias = DType | Format | str | np.dtype[Any] | type

_PYTHON = {bool: ir.boolean, int: ir.i64, float: ir.f32}


def any_dtype(dtype: DTypeLike) -> DType | Format:
    if isinstance(dtype, DType | Format):
        return dtype
    if isinstance(dtype, type) and dtype in _PYTHON:
        return _PYTHON[dtype]
    try:
        name = dtype.lower() if isinstance(dtype, str) else np.dtype(dtype).name if dtype is not None else ""
    except TypeError:
        name = ""
    found = DTYPES.get(name) or ALL_FORMATS.get(name)
    if found is None:
        raise ArgumentTypeError(f"dtype {dtype!r} is not one of {', '.join([*DTYPES, *FORMATS])}")
    return found


def plain_dtype(dtype: DTypeLike) -> DType:
    found = any_dtype(dtype)
    if isinstance(found, Format):
        raise ArgumentTypeError(f"dtype {found} is quantised, and this needs one of {', '.join(DTYPES)}")
    return found


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def _join(a: DType, b: DType) -> DType:
    if a is b or _category(a) != _category(b):
        return max(a, b, key=_category)
    if a.kind == b.kind:
        return ir.f32 if a.itemsize == b.itemsize else max(a, b, key=lambda dtype: dtype.itemsize)
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    if unsigned is ir.u64:
        raise ArgumentTypeError(f"no integer dtype holds both {a} and {b}: cast one of them")
    return DTYPES[f"int{max(signed.bits, 2 * unsigned.bits)}"]


def promote(tensors: Iterable[DType], scalars: Iterable[DType] = (), numbers: Iterable[float] = ()) -> DType:
    """PyTorch's rule. Tensors with no axes, and then Python numbers, count only if they are of a higher category."""
    result = None
    for rank in (tensors, scalars, [_PYTHON[number.__class__] for number in numbers]):
        joined = None
        for dtype in rank:
            joined = dtype if joined is None else _join(joined, dtype)
        if joined is not None and (result is None or _category(joined) > _category(result)):
            result = joined
    assert result is not None
    return result
