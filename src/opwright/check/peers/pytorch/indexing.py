"""Indexing by data, einsum, random numbers and the rarer math functions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opwright.check.peers.common import needs
from opwright.check.peers.pytorch.general import dtype_named, from_start, of_tensors, unary
from opwright.check.subject import Difference

_OF_ONE = (
    "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "exp2", "log10", "erfc", "erfinv", "lgamma",
)  # fmt: skip
_OF_TWO = {
    **{name: getattr(torch, name) for name in ("atan2", "copysign", "fmod", "hypot", "logaddexp")},
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
}


def _trunc_divide(a: Any, b: Any) -> Any:
    traps = not a.is_floating_point() and a.is_signed() and ((a == torch.iinfo(a.dtype).min) & (b == -1)).any()
    needs(not traps, "the lowest integer over -1 ends its process")
    if a.dtype in (torch.float16, torch.bfloat16):  # or it would round the quotient to 16 bits before it truncates
        return torch.div(a.float(), b.float(), rounding_mode="trunc").to(a.dtype)
    return torch.div(a, b, rounding_mode="trunc")


def _bitcast(x: Any, dtype: Any) -> Any:
    needs(dtype != "bool", "it leaves a byte above 1 in a bool")
    return x.contiguous().view(dtype_named(dtype))


def _fitted(x: Any, size: int, fill_value: Any, axis: int = 0) -> Any:
    x = x.movedim(axis, 0)[:size]
    return torch.cat([x, x.new_full((size - len(x), *x.shape[1:]), fill_value)]).movedim(0, axis)


def _argwhere(x: Any, *, size: int, fill_value: int = 0) -> Any:
    return torch.nonzero_static(x, size=size, fill_value=fill_value)


def _compress(condition: Any, x: Any, axis: int | None = None, *, size: int, fill_value: Any = 0) -> Any:
    kept = torch.index_select(x.flatten() if axis is None else x, axis or 0, condition.nonzero()[:, 0])
    return _fitted(kept, size, fill_value, axis or 0)


def _unique(
    x: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    size: int,
    fill_value: Any = 0,
) -> Any:
    needs(not return_index, "it gives no first indices")
    needs(not x.isnan().any(), "each of its NaNs is distinct")
    values, inverse, counts = torch.unique(x, True, True, True, axis)
    others = [inverse] * return_inverse + [_fitted(counts, size, 0)] * return_counts
    return (_fitted(values, size, fill_value, axis or 0), *others)


def _bincount(x: Any, weights: Any = None, minlength: int = 0, *, size: int) -> Any:
    bins = torch.bincount(x, weights, size)[:size]
    return bins if weights is None else bins.to(weights.dtype)


def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    needs(not a.isnan().any(), "a NaN misleads its search")
    return torch.searchsorted(a, v, side=side)


def _index_tuple(indices: Any) -> tuple[Any, ...]:
    return tuple(each.long() for each in (indices if isinstance(indices, tuple) else indices.unbind(-1)))


def _gather_nd(x: Any, indices: Any, batch_dims: int = 0) -> Any:
    at = _index_tuple(indices)
    trailing = max(each.ndim for each in at) - 1
    counters = (torch.arange(n, device=x.device) for n in x.shape[:batch_dims])
    return x[(*(each.reshape(-1, *[1] * (trailing - axis)) for axis, each in enumerate(counters)), *at)]


def _scatter_nd(x: Any, indices: Any, values: Any, reduce: str | None = None) -> Any:
    needs(reduce in (None, "sum"), "index_put only overwrites or adds")
    return torch.index_put(x, _index_tuple(indices), values, accumulate=reduce == "sum")


def _scatter_reduce(x: Any, indices: Any, values: Any, reduce: Any, axis: int = 0, *, include_self: bool = True) -> Any:
    at = from_start(indices, x.shape[axis])
    values = values if torch.is_tensor(values) and values.ndim else x.new_full(at.shape, values)
    if reduce is None:
        return torch.scatter(x, axis, at, values)
    return torch.scatter_reduce(x, axis, at, values, reduce, include_self=include_self)


def _index_reduce(x: Any, indices: Any, values: Any, reduce: Any, axis: int = 0, *, include_self: bool = True) -> Any:
    at = from_start(indices, x.shape[axis])
    if reduce is None:
        return torch.index_copy(x, axis, at, values)
    if reduce == "sum":
        return torch.index_add(x if include_self else x.index_fill(axis, at, 0), axis, at, values)
    return torch.index_reduce(x, axis, at, values, reduce, include_self=include_self)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: unary(getattr(torch, name)) for name in _OF_ONE},
    **{name: partial(of_tensors, function) for name, function in _OF_TWO.items()},
    "trunc_divide": partial(of_tensors, _trunc_divide),
    "gather_nd": _gather_nd,
    "scatter_nd": _scatter_nd,
    "scatter_reduce": _scatter_reduce,
    "index_reduce": _index_reduce,
    "bitcast": _bitcast,
    "einsum": lambda equation, *operands: torch.einsum(equation, *operands),
    "det": lambda a: torch.linalg.det(a),
    "slogdet": lambda a: tuple(torch.linalg.slogdet(a)),
    "argwhere": _argwhere,
    "nonzero": lambda x, *, size, fill_value=0: _argwhere(x, size=size, fill_value=fill_value).unbind(1),
    "compress": _compress,
    "unique": _unique,
    "bincount": _bincount,
    "searchsorted": _searchsorted,
}
DIFFERENCES: dict[str, Sequence[Difference]] = {}
