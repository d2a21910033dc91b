"""Triangles, diagonals and outer products."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from opwright import ir
from opwright.backends.device import Device
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import Value
from opwright.kernels.core.sources import At, Number, Source
from opwright.ops.arithmetic import multiply
from opwright.ops.arranging import repeat
from opwright.ops.casting import dequantize
from opwright.ops.creation import ones, zeros
from opwright.ops.definition import COPY, EVERY_WIDTH, FLOATS, Accuracy, Array, case, data, op
from opwright.ops.helpers.pointwise import Definer
from opwright.ops.helpers.rules import accept, extents, integer, require
from opwright.ops.products import SUM_TEXT, matmul, precisely, sum_slack
from opwright.quant.formats import FORMATS
from opwright.runtime.compiled import Eager
from opwright.sizes import least, most
from opwright.tensors.dtypes import DTypeLike
from opwright.tensors.tensor import Tensor, broadcast_to


def _diagonal(k: int, *sides: int) -> Number:
    """`k` as an operand. All diagonals outside the matrix act alike, so it is clamped, and then fits its type."""
    longest = reduce(most, sides)
    return primitives.number(least(most(k, -longest), longest), ir.i32 if longest < 1 << 30 else ir.i64)


def _banded(x: Tensor, k: int, keeps: Callable[[Value, Value], Value]) -> Tensor:
    def value(at: At, x: Source, k: Source) -> Value:
        return ir.where(keeps(at[-1] - at[-2], k[()]), x[at], 0)

    dtype = accept("x", x, rank=2)
    return primitives.indexed(value, x.shape, x, _diagonal(integer("k", k), *x.shape[-2:]), dtype=dtype, once=[0])


def _triangle(reference: Callable[..., Any]) -> Definer:
    cases = [case(data(19, 19)), case(data(2, 5, 16), -1), case(data(16, 3), k=1), case(data(2, 3), 2**40)]
    cases.append(case(data(259, 259)).only("float32"))
    rejects = [case(data(3)), case(data(2, 2), 1.0).raises(ArgumentTypeError)]
    return op(reference=reference, accuracy=COPY, dtypes=EVERY_WIDTH, ggml=("TRI",), cases=cases, rejects=rejects)


@_triangle(np.tril)
def tril(x: Tensor, k: int = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes. 0 is the main diagonal, and -1 the one below."""
    return _banded(x, k, lambda diagonal, k: diagonal <= k)


@_triangle(np.triu)
def triu(x: Tensor, k: int = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes. 0 is the main diagonal, and 1 the one above."""
    return _banded(x, k, lambda diagonal, k: diagonal >= k)


def _embedded(at: At, x: Source, k: Source) -> Value:
    *batch, row, column = at
    place = ir.clamp(row + ir.minimum(k[()], 0), 0, x.shape[-1] - 1)
    return ir.where(column - row == k[()], x[(*batch, place)], 0)


def _embed_reference(x: Array, offset: int = 0) -> Any:
    side = x.shape[-1] + abs(offset)
    places = np.arange(x.shape[-1])
    result = np.zeros((*x.shape[:-1], side, side), x.dtype)
    result[..., places + max(-offset, 0), places + max(offset, 0)] = x
    return result


@op(
    reference=_embed_reference,
    accuracy=COPY,
    dtypes=EVERY_WIDTH,
    ggml=("DIAG",),
    cases=[
        case(data(19)),
        case(data(2, 3, 6), 2),
        case(data(2, 5), offset=-3),
        case(data(0), 2),
        case(data(301)).only("float32"),
    ],
    rejects=[case(data()), case(data(2), 1.0).raises(ArgumentTypeError)],
)
def diag_embed(x: Tensor, offset: int = 0) -> Tensor:
    """Square matrices of zeros, each with a row of `x` on the diagonal that is `offset` above the main one."""
    dtype = accept("x", x, rank=1)
    offset = integer("offset", offset)
    side = x.shape[-1] + abs(offset)
    shape = (*x.shape[:-1], side, side)
    if x.size == 0:
        return zeros(shape, dtype=dtype, device=x.device)
    return primitives.indexed(_embedded, shape, x, _diagonal(offset, side), dtype=dtype)


@Eager
def diag(x: Tensor, k: int = 0) -> Tensor:
    """Of a matrix, a view of diagonal `k`. Of a vector, the matrix that `diag_embed` gives."""
    accept("x", x)
    require(x.ndim in (1, 2), f"x has shape {x.shape}, and must be a vector or a matrix")
    if x.ndim == 1:
        return diag_embed(x, integer("k", k))
    corner = x[max(-integer("k", k), 0) :, max(k, 0) :]
    return corner._view(((min(corner.shape),), (sum(corner._layout.strides),), 0))


@Eager
def eye(
    n: int, m: int | None = None, k: int = 0, *, dtype: DTypeLike = "float32", device: Device | str | None = None
) -> Tensor:
    """A matrix of `n` rows and `m` columns, or `n`, with ones on diagonal `k` and zeros elsewhere."""
    shape = extents("shape", (integer("n", n), n if m is None else integer("m", m)))
    return _banded(broadcast_to(ones((), dtype=dtype, device=device), shape), k, lambda diagonal, k: diagonal == k)


@Eager
def outer(a: Tensor, b: Tensor) -> Tensor:
    """The matrix of `a[i] * b[j]`, where both count as flat."""
    accept("a", a)
    accept("b", b)
    return multiply(a.reshape(a.size, 1), b.reshape(b.size))


def _out_prod_reference(a: Array, b: Array) -> Any:
    for axis in range(a.ndim - 2):
        a = np.repeat(a, b.shape[axis] // max(a.shape[axis], 1), axis)
    return np.einsum("...ki,...kj->...ji", np.asarray(a), b)


@op(
    reference=partial(precisely, _out_prod_reference),
    accuracy=Accuracy(
        SUM_TEXT, slack=lambda eps, a, b: sum_slack(eps, _out_prod_reference(abs(a), abs(b)), a.shape[-2])
    ),
    ggml=("OUT_PROD",),
    cases=[
        case(data(9, 37), data(9, 20)),
        case(data(2, 1, 5, 16), data(4, 3, 5, 7)),
        case(data(1, 21), data(1, 6)),
        case(data(2, 6, 64, dtype="q4_0"), data(2, 6, 5)).only("float32"),
        case(data(0, 3), data(0, 4)),
    ],
    rejects=[
        case(data(3), data(3)),
        case(data(2, 3), data(3, 3)),
        case(data(2, 2, 3), data(3, 2, 3)),
        case(data(2, 3), data(1, 2, 3)),
        case(data(2, 3, dtype="int32"), data(2, 3)).raises(ArgumentTypeError),
    ],
)
def out_prod(a: Tensor, b: Tensor) -> Tensor:
    """The sum of the outer products of rows: [..., k, m] and [..., k, n] give `b.T @ a`, as [..., n, m].

    Each batch extent of `a` divides that of `b`, and each matrix of `a` serves a run of consecutive ones of `b`.
    A quantised `a` counts as float32.
    """
    accept("a", a, (*FLOATS, *FORMATS), 2)
    accept("b", b, FLOATS, 2)
    batches = list(zip(a.shape[:-2], b.shape[:-2]))
    fits = a.ndim == b.ndim and a.shape[-2] == b.shape[-2] and all(m == n or (m and n % m == 0) for m, n in batches)
    require(fits, f"a has shape {a.shape} and b {b.shape}: their depths must match, and a's batch must divide b's")
    a = dequantize(a) if a.dtype.name in FORMATS else a
    for axis, (m, n) in enumerate(batches):
        a = a if m in (1, n) else repeat(a, n // m, axis)
    return matmul(b.transpose(*range(b.ndim - 2), -1, -2), a)
