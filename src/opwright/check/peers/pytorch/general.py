"""The operators that NumPy has too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from opwright.check.peers.common import NAN_LOST, NO_SUCH_INTEGER, each_axis, needs, ties
from opwright.check.subject import Difference

_OF_ONE = (
    "abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "isfinite", "isinf", "isnan", "log", "log1p", "log2",
    "negative", "reciprocal", "rsqrt", "sign", "sin", "sqrt", "square", "tan", "tanh", "trunc",
)  # fmt: skip
_OF_TWO = (
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "not_equal", "less", "less_equal",
    "greater", "greater_equal", "bitwise_and", "bitwise_or", "bitwise_xor",
)  # fmt: skip
_PAD_MODES = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: function(a, b)


def of_tensors(function: Callable[..., Any], a: Any, b: Any) -> Any:
    dtype = torch.result_type(a, b)
    device = (a if torch.is_tensor(a) else b).device
    return function(*(torch.as_tensor(x, dtype=dtype, device=device) for x in (a, b)))


def dtype_named(name: Any) -> Any:
    needs(name is None or hasattr(torch, str(name)), f"it has no {name}")
    return None if name is None else getattr(torch, str(name))


def _fma(a: Any, b: Any, c: Any) -> Any:
    needs(all(map(torch.is_tensor, (a, b, c))), "it takes tensors alone")
    return torch.addcmul(c, a, b)


def _round(x: Any, *, ties: str = "even") -> Any:
    needs(ties == "even", "its ties go to even")
    return torch.round(x)


def _cast(x: Any, dtype: Any, rounding: str = "nearest") -> Any:
    needs(rounding == "nearest", "it rounds to nearest")
    return x.to(dtype_named(dtype))


def _arange(start: Any, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    return torch.arange(start, stop, step, dtype=dtype_named(dtype), device=device)


def _linspace(start: float, stop: float, num: int = 50, *, dtype: Any = "float32", device: Any = None) -> Any:
    return torch.linspace(start, stop, num, dtype=dtype_named(dtype), device=device)


def _full(shape: Any, value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return torch.full(each_axis(shape, 1), value, dtype=dtype_named(dtype), device=device)


def _reduced(function: Callable[..., Any], x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    needs(axis != (), "no axes mean all of them")
    return function(x, axis, keepdim=keepdims)


def _prod(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    needs(isinstance(axis, int) or (axis is None and not keepdims), "it multiplies along one axis, or all")
    return torch.prod(x) if axis is None else torch.prod(x, axis, keepdims)


def _sorted(part: int, x: Any, axis: int = -1, *, descending: bool = False) -> Any:
    return torch.sort(x, dim=axis, descending=descending, stable=True)[part]


def _split(x: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    return list(torch.tensor_split(x, indices_or_sections, axis))


def _pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    if mode == "constant":
        return functional.pad(x, widths[::-1].reshape(-1).tolist(), value=constant_values)
    kept = next((axis for axis in range(x.ndim) if widths[axis].any()), x.ndim - 1)
    planes = x.reshape(1, x.shape[:kept].numel(), *x.shape[kept:])
    padded = functional.pad(planes, widths[kept:][::-1].reshape(-1).tolist(), _PAD_MODES[mode])
    return padded.reshape(*x.shape[:kept], *padded.shape[2:])


def _gather(x: Any, indices: Any, axis: int = 0, mode: str = "raise") -> Any:
    needs(mode == "raise", "it has no mode that gives zeros")
    return x[(*[slice(None)] * (axis % x.ndim), torch.as_tensor(indices).long())]


def _stored_as(values: Any, target: Any) -> Any:
    values = torch.as_tensor(values)
    needs(target.is_floating_point() or not values.is_floating_point(), "it does not saturate floats to integers")
    return values.to(target.dtype)


def _write_rows(state: Any, rows: Any, positions: Any, axis: int = 0, mode: str = "raise") -> Any:
    needs(mode == "raise", "it has no mode that drops rows")
    rows = _stored_as(rows, state)
    state[(*[slice(None)] * (axis % state.ndim), torch.as_tensor(positions).long())] = rows
    return state


def _roll(x: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return torch.roll(x, shift)
    shifts, axes = (np.atleast_1d(each).tolist() for each in np.broadcast_arrays(shift, axis))
    return torch.roll(x, shifts, axes)


def _take_along_axis(x: Any, indices: Any, axis: int = -1, mode: str = "raise") -> Any:
    needs(mode == "raise", "it has no mode that gives zeros")
    return torch.take_along_dim(x, from_start(indices, x.shape[axis]), axis)


def _put_along_axis(state: Any, indices: Any, values: Any, axis: int = -1, mode: str = "raise") -> Any:
    needs(mode == "raise", "it has no mode that drops values")
    shape = list(state.shape)
    shape[axis] = indices.shape[axis]
    at = from_start(indices, state.shape[axis]).expand(shape)
    return state.scatter_(axis, at, _stored_as(values, state).expand(shape))


def from_start(indices: Any, count: int) -> Any:
    return torch.where(indices.long() < 0, indices.long() + count, indices.long())


def _as_strided_scatter(x: Any, values: Any, strides: Any, offset: int = 0, *, accumulate: bool = False) -> Any:
    result = x.clone(memory_format=torch.contiguous_format)
    part = result.as_strided(values.shape, each_axis(strides, 1), offset)
    (part.add_ if accumulate else part.copy_)(_stored_as(values, x))
    return result


def _solve_triangular(a: Any, b: Any, *, upper: bool = False, left: bool = True, unitriangular: bool = False) -> Any:
    return torch.linalg.solve_triangular(a, b, upper=upper, left=left, unitriangular=unitriangular)


def _narrowed(a: Any, b: Any) -> Any:
    """A number, or a tensor with no axes, that the other operand's integer dtype cannot hold."""
    pairs = ((np.asarray(a), np.asarray(b)), (np.asarray(b), np.asarray(a)))
    return any(
        x.dtype.kind in "iu" and y.dtype.kind in "iu" and not y.ndim and y.astype(x.dtype) != y for x, y in pairs
    )


def _has_nan(x: Any, axis: int) -> Any:
    return np.isnan(x).any(axis, keepdims=True)


def _scan(function: Callable[..., Any], x: Any, axis: int | None = None) -> Any:
    result = function(x.reshape(-1), 0) if axis is None else function(x, axis)
    return result if x.dtype.is_signed else result.view(torch.uint64)  # PyTorch keeps the same bits as int64


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: unary(getattr(torch, name)) for name in _OF_ONE},
    **{name: _binary(getattr(torch, name)) for name in _OF_TWO},
    **{name: partial(of_tensors, getattr(torch, name)) for name in ("maximum", "minimum")},
    **{name: partial(_reduced, getattr(torch, name)) for name in ("sum", "mean", "any", "all", "argmax", "argmin")},
    "max": partial(_reduced, torch.amax),
    "min": partial(_reduced, torch.amin),
    "var": lambda x, axis=None, *, ddof=0, keepdims=False: torch.var(x, axis, correction=ddof, keepdim=keepdims),
    "count_equal": lambda a, b: torch.eq(a, b).sum(),
    "linspace": _linspace,
    "prod": _prod,
    "fma": _fma,
    "equal": _binary(torch.eq),
    "invert": unary(torch.bitwise_not),
    "heaviside": lambda x, at_zero: of_tensors(torch.heaviside, x, at_zero),
    "round": _round,
    "where": lambda condition, a, b: torch.where(condition, a, b),
    "clip": lambda x, min=None, max=None: torch.clip(x, min, max),
    **{name: partial(_scan, getattr(torch, name)) for name in ("cumsum", "cumprod", "logcumsumexp")},
    "sort": partial(_sorted, 0),
    "argsort": partial(_sorted, 1),
    "top_k": lambda x, k, axis=-1: tuple(torch.topk(x, k, axis)),
    "cast": _cast,
    "copy": lambda x: x.clone(memory_format=torch.contiguous_format),
    "arange": _arange,
    "full": _full,
    "zeros": lambda shape, *, dtype="float32", device=None: _full(shape, 0, dtype=dtype, device=device),
    "ones": lambda shape, *, dtype="float32", device=None: _full(shape, 1, dtype=dtype, device=device),
    "concatenate": lambda tensors, axis=0: torch.cat(tensors, axis),
    "stack": lambda tensors, axis=0: torch.stack(tensors, axis),
    "split": _split,
    "pad": _pad,
    "pad_reflect_1d": lambda x, left, right: _pad(x, [(0, 0)] * (x.ndim - 1) + [(left, right)], "reflect"),
    "gather": _gather,
    "write_rows": _write_rows,
    "tile": lambda x, reps: torch.tile(x, each_axis(reps, 1)),
    "repeat": lambda x, repeats, axis=None: torch.repeat_interleave(x, repeats, axis),
    "roll": _roll,
    "tril": lambda x, k=0: torch.tril(x, k),
    "triu": lambda x, k=0: torch.triu(x, k),
    "diag_embed": lambda x, offset=0: torch.diag_embed(x, offset),
    "take_along_axis": _take_along_axis,
    "put_along_axis": _put_along_axis,
    "as_strided_scatter": _as_strided_scatter,
    "solve_triangular": _solve_triangular,
    "out_prod": lambda a, b: torch.matmul(b.mT, a),
    "matmul": _binary(torch.matmul),
}
_NAN_FIRST = Difference(
    "in descending order NaN comes first, where opwright puts it last",
    lambda x, axis=-1, descending=False: descending & _has_nan(x, axis),
)
_NARROWED = Difference("a number wraps to the integer dtype of the tensor, where opwright compares values", _narrowed)
DIFFERENCES: dict[str, Sequence[Difference]] = {
    "sign": [NAN_LOST],
    "heaviside": [NAN_LOST],
    "sort": [_NAN_FIRST],
    "argsort": [_NAN_FIRST],
    "top_k": [
        *ties("equal elements come in any order, where opwright keeps theirs")["top_k"],
        _NAN_FIRST._replace(where=lambda x, k, axis=-1: _has_nan(x, axis)),
    ],
    "cast": [NO_SUCH_INTEGER],
    **{name: [_NARROWED] for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")},
}
