"""Gathers and scatters."""

from collections.abc import Sequence
from math import prod
from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten.elementwise import number
from opwright.frontends.torch.aten.table import Unsupported, cast, translates
from opwright.interchange.borrowing import check_indices

Indices = Sequence[Tensor | None]
_REDUCTIONS = {"add": "sum", "multiply": "prod"}


def _with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


def checked(indices: Tensor, extent: int) -> Tensor:
    """Where PyTorch does not let a negative index count from the end."""
    check_indices(indices, extent)
    return indices


@translates("index_select")
def _index_select(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    rows = _with_an_axis(x)
    result = ow.gather(rows, checked(indices.reshape(-1), rows.shape[axis]), axis, "zero")
    return result if x.ndim else result.reshape(())


def _cut_to(x: Tensor, shape: Sequence[int], but: int | None = None) -> Tensor:
    """PyTorch lets a tensor be longer than the indices, along any axis."""
    return x[tuple(slice(None) if axis == but else slice(extent) for axis, extent in enumerate(shape))]


@translates("gather")
def _gather(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    if indices.size == 0:
        return ow.zeros(indices.shape, dtype=x.dtype, device=x.device)
    x = _with_an_axis(x)
    lines = checked(_with_an_axis(indices), x.shape[axis])
    return ow.take_along_axis(_cut_to(x, lines.shape, axis % x.ndim), lines, axis, "zero").reshape(indices.shape)


@translates("scatter scatter_reduce")
def _scatter(
    x: Tensor, axis: int, indices: Tensor, values: Any, reduce: Any = None, *, include_self: bool = True
) -> Tensor:
    if indices.size == 0:
        return x
    indices = _with_an_axis(indices)
    if isinstance(values, Tensor):
        values = _cut_to(_with_an_axis(values), indices.shape)
    else:
        values = ow.full(indices.shape, number(values, x.dtype.name), dtype=x.dtype, device=x.device)
    reduce = _REDUCTIONS.get(reduce, reduce)
    return ow.scatter_reduce(_with_an_axis(x), indices, values, reduce, axis, include_self=include_self).reshape(
        x.shape
    )


translates("scatter_add")(lambda x, axis, indices, values: _scatter(x, axis, indices, values, "sum"))


@translates("index_reduce index_copy")
def _index_reduce(
    x: Tensor, axis: int, indices: Tensor, values: Tensor, reduce: Any = None, *, include_self: bool = True
) -> Tensor:
    rows, values = _with_an_axis(x), _with_an_axis(values)
    return ow.index_reduce(rows, indices.reshape(-1), values, reduce, axis, include_self=include_self).reshape(x.shape)


@translates("index_add")
def _index_add(x: Tensor, axis: int, indices: Tensor, values: Tensor, *, alpha: Any = 1) -> Tensor:
    return _index_reduce(x, axis, indices, values if alpha == 1 else cast(values * alpha, x.dtype), "sum")


def _indexed_first(x: Tensor, indices: Indices) -> tuple[list[int], tuple[Tensor, ...], int]:
    """An order of the axes with the indexed ones first, their indices, and where NumPy's rule puts the new axes."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = tuple(index for index in indices if index is not None)
    if any(index.dtype in ("bool", "uint8") for index in given):
        raise Unsupported("with a mask")
    adjacent = axes[-1] - axes[0] == len(axes) - 1
    return [*axes, *(axis for axis in range(x.ndim) if axis not in axes)], given, axes[0] if adjacent else 0


@translates("index.Tensor _unsafe_index")
def _index(x: Tensor, indices: Indices) -> Tensor:
    order, given, place = _indexed_first(x, indices)
    if len(given) == 1:
        return ow.gather(x, given[0], order[0])
    result = ow.gather_nd(x.transpose(order), given)
    new = max(index.ndim for index in given)
    return result.transpose([*range(new, new + place), *range(new), *range(new + place, result.ndim)])


@translates("index_put _unsafe_index_put")
def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    values = cast(values, x.dtype)
    if len(masks := [index for index in indices if index is not None]) == 1 and masks[0].dtype in ("bool", "uint8"):
        return _put_where(
            x, cast(masks[0], "bool"), [index is None for index in indices].index(False), values, accumulate
        )
    order, given, place = _indexed_first(x, indices)
    new = max(index.ndim for index in given)
    rank = x.ndim - len(given) + new
    values = values.reshape(((1,) * rank + values.shape)[values.ndim :])
    values = values.transpose([*range(place, place + new), *range(place), *range(place + new, rank)])
    result = ow.scatter_nd(x.transpose(order), given, values, "sum" if accumulate else None)
    return result.transpose([order.index(axis) for axis in range(x.ndim)])


def _put_where(x: Tensor, mask: Tensor, axis: int, values: Tensor, accumulate: bool) -> Tensor:
    """`x[..., mask] = values`, where the mask starts at `axis`. The count of its Trues is never needed on the host."""
    after = x.shape[axis + mask.ndim :]
    flat = x.reshape(*x.shape[:axis], mask.size, *after)
    mask = mask.reshape(-1)
    values = values.reshape(((1,) * flat.ndim + values.shape)[values.ndim :])
    if values.shape[axis] != 1:
        check_indices(ow.sum(mask) - values.shape[axis], 1, "the mask has {} more Trues than there are values")
        values = ow.gather(values, ow.cumsum(mask) - 1, axis, "zero")
    chosen = mask.reshape(mask.size, *[1] * len(after))
    return ow.where(chosen, flat + values if accumulate else values, flat).reshape(x.shape)


@translates("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x = ow.where(mask, x, x)  # each broadcasts to the other
    mask = ow.broadcast_to(mask, x.shape)
    check_indices(ow.sum(mask), source.size + 1, "the mask has {} Trues, which is more than there are values")
    if source.size == 0 or x.size == 0:
        return x
    return ow.where(mask, ow.gather(source.reshape(-1), ow.cumsum(mask).reshape(x.shape) - 1, 0, "zero"), x)


@translates("masked_scatter_backward")
def _masked_scatter_back(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    chosen = ow.broadcast_to(mask, grad.shape).reshape(-1)
    return ow.compress(chosen, grad.reshape(-1), size=prod(shape)).reshape(shape)


@translates("put")
def _put(x: Tensor, indices: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return _index_put(x.reshape(-1), [indices.reshape(-1)], values.reshape(-1), accumulate).reshape(x.shape)
