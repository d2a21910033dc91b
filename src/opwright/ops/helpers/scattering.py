"""What the scatters that return a new tensor share: the reductions, their reference and their bound."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import numpy as np

from opwright import ir
from opwright.compiler import primitives
from opwright.errors import ArgumentTypeError
from opwright.ir import DType, Value, math
from opwright.ir.types import arithmetic_type
from opwright.ops.creation import full, ones
from opwright.ops.definition import Accuracy, Array, float_limits
from opwright.ops.helpers.rules import accept, in_type, require
from opwright.ops.logic import larger, smaller
from opwright.schedules.scatter import scatter
from opwright.schedules.scatter_add import SUM, Fold
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.tensor import Tensor, TensorLike, broadcast_to

_REDUCTIONS = (None, "sum", "prod", "mean", "amax", "amin")
#: Enough dtypes to cover every kind and width.
DTYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "uint8", "bool")


def checked_values(x: Tensor, values: TensorLike, reduce: str | None) -> Tensor:
    """The values as a tensor of the dtype of `x`."""
    dtype = accept("x", x, rank=1)
    require(reduce in _REDUCTIONS, f"reduce must be one of {', '.join(map(repr, _REDUCTIONS))}, not {reduce!r}")
    if reduce == "mean" and dtype is ir.boolean:
        raise ArgumentTypeError("x is bool, which has no mean")
    if isinstance(values, int | float):
        return full((), values, dtype=dtype, device=x.device)
    accept("values", values)
    assert isinstance(values, Tensor)
    return in_type(values, dtype)


def _fold(reduce: str | None, dtype: DType) -> Fold | None:
    if reduce == "amax":
        return larger, -inf if dtype.is_float else dtype.min
    if reduce == "amin":
        return smaller, inf if dtype.is_float else dtype.max
    if reduce == "prod":
        return lambda a, b: a * b, 1
    return None if reduce is None else SUM


def scattered(
    x: Tensor, indices: Tensor, values: Tensor, reduce: str | None, *, wraps: bool, include_self: bool = True
) -> Tensor:
    """The `scatter` schedule, with a reduction by its name."""
    dtype = plain_dtype(x.dtype)
    apply = partial(scatter, wraps=wraps, include_self=include_self, reduction="sum" if reduce == "mean" else reduce)
    if reduce != "mean":
        return apply(x, indices, values, _fold(reduce, dtype), dtype)
    wide = arithmetic_type(dtype) if dtype.is_float else dtype
    sums = apply(x, indices, values, SUM, wide)
    one = ones((), dtype=ir.i32, device=x.device)
    start = broadcast_to(one, (indices.shape[0], x.shape[1], indices.shape[2]))
    counts = apply(start, indices, broadcast_to(one, indices.shape), SUM, ir.i32)
    return primitives.elementwise(_mean, sums, counts, dtype=dtype)


def _mean(total: Value, count: Value) -> Value:
    if total.dtype.is_float:
        return ir.where(count == 1, total, math.divide(total, count))
    return total // ir.maximum(ir.cast(count, arithmetic_type(total.dtype)), 1)


def scatter_reference(x: Array, at: tuple[Any, ...], values: Any, reduce: str | None, include_self: bool = True) -> Any:
    """`at` is a NumPy index that names the position of each of `values`."""
    result = x.copy()
    values = np.broadcast_to(np.asarray(values, x.dtype), result[at].shape)
    if reduce is None or not include_self:
        positions = np.arange(x.size).reshape(x.shape)[at].ravel()
        distinct, last = np.unique(positions[::-1], return_index=True)
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(str(reduce))  # an extreme may count one of its values twice
        result.flat[distinct] = values.ravel()[::-1][last] if neutral is None else neutral
    if reduce is not None:
        {"prod": np.multiply, "amax": np.maximum, "amin": np.minimum}.get(reduce, np.add).at(result, at, values)
    if reduce == "mean":
        counts = scatter_reference(np.ones(x.shape, np.int64), at, 1, "sum", include_self)
        return result / counts if x.dtype.kind == "f" else (result // counts).astype(x.dtype)
    return result


def scatter_accuracy(arguments: Callable[..., tuple[Any, ...]]) -> Accuracy:
    """`arguments` turns an operator's arguments into those of `scatter_reference`."""

    def slack(eps: float, *args: Any, **kwargs: Any) -> Any:
        x, at, values, reduce, include_self = arguments(*args, **kwargs)
        if reduce not in ("sum", "mean", "prod"):
            return 0.0

        def total(function: Callable[[Any], Any]) -> Any:
            return scatter_reference(function(x), at, function(np.asarray(values, float)), "sum", include_self)

        counts = total(np.ones_like)
        limits = float_limits(eps)
        if reduce == "prod":
            swing = total(lambda each: np.abs(np.log2(np.where(np.isfinite(each) & (each != 0), np.abs(each), 1))))
            product = scatter_reference(x, at, values, reduce, include_self)
            return np.where(swing > -limits.minexp, np.inf, (counts - 1) * eps * np.abs(product))
        sizes = total(lambda each: np.where(np.isfinite(each), np.abs(each), 0))
        error = (counts - 1) * eps * sizes if reduce == "sum" else (6 * eps * sizes + limits.tiny) * (counts > 1)
        return np.where(sizes > limits.max, np.inf, error)

    text = "(n - 1) eps of a product of n terms or of the sum of their magnitudes (6 eps for a mean), short of overflow"
    return Accuracy(text, slack=slack)
