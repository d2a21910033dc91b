"""Reductions, scans and sorts. PyTorch lets a tensor with no axes be reduced along axis 0 or -1."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten.table import cast, is_float, translates, wide

Axes = int | Sequence[int] | None


def axes_of(x: Tensor, axes: Axes) -> tuple[int, ...] | None:
    """No axes means all."""
    if x.ndim == 0 or axes is None:
        return None
    return (axes,) if isinstance(axes, int) else tuple(axes) or None


def _reduction(name: str) -> Callable[..., Tensor]:
    def translation(x: Tensor, axes: Axes = None, keepdim: bool = False, *, dtype: str) -> Tensor:
        result: Tensor = getattr(ow, name)(cast(x, dtype), axes_of(x, axes), keepdims=keepdim)
        return result

    return translation


translates("sum prims.sum")(_reduction("sum"))
translates("mean")(_reduction("mean"))
translates("prod prims.prod")(_reduction("prod"))
translates("amax max.default prims.amax")(_reduction("max"))
translates("amin min.default prims.amin")(_reduction("min"))


def _truth(name: str) -> Callable[..., Tensor]:
    def translation(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
        if isinstance(axes, Sequence) and not axes:  # here no axes means none
            return x != 0
        result: Tensor = getattr(ow, name)(x, axes_of(x, axes), keepdims=keepdim)
        return result

    return translation


translates("any")(_truth("any"))
translates("all")(_truth("all"))


def _position(name: str) -> Callable[..., Tensor]:
    return lambda x, axis=None, keepdim=False: getattr(ow, name)(x, axis if x.ndim else None, keepdims=keepdim)


def _extreme(name: str) -> Callable[..., Any]:
    return lambda x, axis, keepdim=False: (
        lambda: getattr(ow, name)(x, axes_of(x, axis), keepdims=keepdim),
        lambda: _position(f"arg{name}")(x, axis, keepdim),
    )


translates("argmax")(_position("argmax"))
translates("argmin")(_position("argmin"))
translates("max.dim")(_extreme("max"))
translates("min.dim")(_extreme("min"))


@translates("var.correction prims.var")
def _variance(x: Tensor, axes: Axes = None, correction: Any = None, *, keepdim: bool = False) -> Tensor:
    correction = 1 if correction is None else correction
    axes = axes_of(x, axes)
    if correction == int(correction) >= 0:
        return ow.var(x, axes, ddof=int(correction), keepdims=keepdim)
    count = x.size if axes is None else prod(x.shape[axis] for axis in axes)
    return ow.var(wide(x), axes, keepdims=keepdim) * count / max(count - correction, 0)


@translates("var.dim")
def _variance_along(x: Tensor, axes: Axes, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    return _variance(x, axes, correction=int(unbiased), keepdim=keepdim)


@translates("std.correction")
def _deviation(x: Tensor, axes: Axes = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    return ow.sqrt(_variance(wide(x), axes, correction, keepdim=keepdim))


@translates("var_mean.correction")
def _variance_and_mean(x: Tensor, axes: Axes = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return _variance(x, axes, correction=correction, keepdim=keepdim), ow.mean(x, axes_of(x, axes), keepdims=keepdim)


@translates("linalg_vector_norm")
def vector_norm(x: Tensor, order: float = 2, axes: Axes = None, keepdim: bool = False, *, dtype: str) -> Tensor:
    x = wide(cast(x, dtype))
    axes = axes_of(x, axes)
    if abs(order) == float("inf"):
        return (ow.max if order > 0 else ow.min)(ow.abs(x), axes, keepdims=keepdim)
    if order == 2:
        return ow.sqrt(ow.sum(ow.square(x), axes, keepdims=keepdim))
    if order in (0, 1):
        return ow.sum(ow.abs(x) if order else x != 0, axes, keepdims=keepdim)
    return ow.sum(ow.abs(x) ** order, axes, keepdims=keepdim) ** (1 / order)


@translates("_cdist_forward")
def _distances(a: Tensor, b: Tensor, order: float, _: object = None, *, dtype: str) -> Tensor:
    return vector_norm(wide(a)[..., :, None, :] - wide(b)[..., None, :, :], order, -1, dtype=dtype)


@translates("_cdist_backward")
def _distances_back(grad: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor) -> Tensor:
    steps = wide(a)[..., :, None, :] - wide(b)[..., None, :, :]
    lengths = distances[..., None]
    if order == float("inf"):
        slopes = ow.sign(steps) * (ow.abs(steps) == lengths)
    else:
        slopes = ow.where((steps == 0) | (order == 0), 0, ow.sign(steps) * (ow.abs(steps) / lengths) ** (order - 1))
    return ow.sum(grad[..., None] * slopes, -2)


@translates("_pdist_forward")
def _distances_within(x: Tensor, order: float = 2, *, dtype: str) -> Tensor:
    count = x.shape[0]
    pairs = ow.arange(count * (count - 1) // 2, device=x.device)
    rows = ow.arange(count, device=x.device)
    starts = rows * (2 * count - rows - 1) // 2  # of each row of the upper triangle
    first = ow.sum(pairs[:, None] >= starts, 1) - 1
    second = pairs - ow.gather(starts, first, mode="zero") + first + 1
    return vector_norm(ow.gather(x, first, mode="zero") - ow.gather(x, second, mode="zero"), order, -1, dtype=dtype)


def _scan(name: str) -> Callable[..., Tensor]:
    return lambda x, axis, *, dtype: getattr(ow, name)(cast(x, dtype), axis) if x.ndim else x


for _name in ("cumsum", "cumprod", "logcumsumexp"):
    translates(_name)(_scan(_name))


def _order(x: Tensor, axis: int, descending: bool) -> Tensor:
    """PyTorch counts NaN as the largest number, and our sort puts it last in both directions."""
    if not descending or not is_float(x.dtype):
        return ow.argsort(x, axis, descending=descending)
    return ow.flip(x.shape[axis] - 1 - ow.argsort(ow.flip(x, axis), axis), axis)


@translates("sort.default sort.stable")
def _sort(x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Any, Any]:
    if x.ndim == 0:
        return x, ow.zeros_like(x, dtype="int64")
    order = _order(x, dim, descending)
    return lambda: ow.take_along_axis(x, order, dim, "zero"), order


@translates("topk")
def _top_k(x: Tensor, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Any, Any]:
    if x.ndim == 0:
        return _sort(x)
    keys = x
    if not largest:
        keys = -x if is_float(x.dtype) else ~x
    elif is_float(x.dtype):
        keys = ow.where(ow.isnan(x), float("inf"), x)
    order = ow.top_k(keys, k, axis)[1]
    return lambda: ow.take_along_axis(x, order, axis, "zero"), order
