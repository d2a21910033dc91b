"""The same bits as another dtype."""

from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value
from opwright.ir.types import UNSIGNED
from opwright.kernels.core.sources import At, Source
from opwright.ops.definition import COPY, FLOATS, PLAIN, Array, case, data, op
from opwright.ops.helpers.rules import accept, require
from opwright.tensors.dtypes import DTypeLike, plain_dtype
from opwright.tensors.tensor import Tensor


def _bits(x: Value) -> Value:
    return ir.cast(x, ir.u8) if x.dtype is ir.boolean else ir.bits_of(x)


def _from_bits(bits: Value, dtype: DType) -> Value:
    bits = ir.cast(bits, UNSIGNED[dtype.itemsize])
    return bits != 0 if dtype is ir.boolean else ir.bitcast(bits, dtype)


def _split(at: At, x: Source, dtype: DType) -> Value:
    parts = x.dtype.itemsize // dtype.itemsize
    whole = _bits(x[(*at[:-1], at[-1] // parts)])
    return _from_bits(whole >> (at[-1] % parts * (8 * dtype.itemsize)), dtype)


def _joined(at: At, x: Source, dtype: DType) -> Value:
    parts = dtype.itemsize // x.dtype.itemsize
    pieces = (ir.cast(_bits(x[(*at[:-1], at[-1] * parts + part)]), UNSIGNED[dtype.itemsize]) for part in range(parts))
    return _from_bits(reduce(or_, (piece << (8 * x.dtype.itemsize * n) for n, piece in enumerate(pieces))), dtype)


def _reference(x: Array, dtype: Any) -> Any:
    """Floats come and go as their bits."""
    if dtype == "bool":
        return x.copy().view(np.uint8) != 0
    return x.copy().view("uint" + dtype[-2:] if dtype in FLOATS else dtype)


@op(
    reference=_reference,
    accuracy=COPY,
    dtypes=PLAIN,
    cases=[
        case(data(3, 68), "int32"),
        case(data(2, 20), "float16").only("bfloat16", "int16", "float32", "uint8"),
        case(data(19), "uint8").only("float64", "bool"),
        case(data(21, dtype="int8"), "bool"),
        case(data(dtype="uint32"), "float32"),
        case(data(2, 16), "int64").only("uint8", "float32"),
    ],
    rejects=[
        case(data(3, dtype="int16"), "int32"),
        case(data(dtype="int32"), "int8"),
        case(data(32), "q8_0").raises(ArgumentTypeError),
    ],
)
def bitcast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """The same bits as another dtype, as NumPy's `view` gives on a little-endian machine.

    Between dtypes of two widths, the last axis grows or shrinks to match. A byte that is not zero gives True.
    """
    source = accept("x", x)
    dtype = plain_dtype(dtype)
    if source.itemsize == dtype.itemsize:
        return primitives.elementwise(lambda x: _from_bits(_bits(x), dtype), x, dtype=dtype)
    fits = x.ndim > 0 and x.shape[-1] * source.itemsize % dtype.itemsize == 0
    require(fits, f"x is {source} of shape {x.shape}, and needs a last axis that holds whole elements of {dtype}")
    shape = (*x.shape[:-1], x.shape[-1] * source.itemsize // dtype.itemsize)
    formula = _split if source.itemsize > dtype.itemsize else _joined
    return primitives.indexed(formula, shape, x, dtype, dtype=dtype, once=[0])
