"""Views, and operators that only move elements."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten.elementwise import number
from opwright.frontends.torch.aten.table import Unsupported, along, cast, moved, positions, replaced, translates
from opwright.interchange import borrowing

#: What PyTorch writes for a slice without an end.
_ENDLESS = 1 << 62


@translates("view.default _unsafe_view view_copy.default _reshape_alias")
def _view(x: Tensor, shape: Sequence[int], *_: object) -> Tensor:
    return x.reshape(shape)


@translates("view.dtype")
def _bitcast(x: Tensor, _: object, *, dtype: str) -> Tensor:
    return ow.bitcast(x, dtype)


@translates("permute permute_copy prims.transpose")
def _permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.transpose(axes)


@translates("transpose transpose_copy t t_copy")
def _transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.transpose(order)


@translates("expand expand_copy")
def _expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    old = (1,) * (len(shape) - x.ndim) + x.shape
    return ow.broadcast_to(x, [before if extent == -1 else extent for before, extent in zip(old, shape)])


@translates("prims.broadcast_in_dim")
def _broadcast_in_dim(x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    return ow.broadcast_to(x[tuple(slice(None) if at in axes else None for at in range(len(shape)))], shape)


@translates("unsqueeze unsqueeze_copy")
def _unsqueeze(x: Tensor, axis: int) -> Tensor:
    return ow.expand_dims(x, axis)


@translates("squeeze squeeze_copy prims.squeeze")
def _squeeze(x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    named = range(x.ndim) if axes is None or not x.ndim else [axes] if isinstance(axes, int) else axes
    return ow.squeeze(x, tuple(axis for axis in named if x.shape[axis] == 1))


def _end(end: int | None) -> int | None:
    return None if type(end) is int and end >= _ENDLESS else end


@translates("slice.Tensor slice_copy")
def _slice(x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return along(x, axis, slice(start, _end(end), step))


@translates("select.int select_copy")
def _select(x: Tensor, axis: int, index: int) -> Tensor:
    return along(x, axis, index)


@translates("split_with_sizes unsafe_split_with_sizes split_with_sizes_copy")
def _split_with_sizes(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    return [along(x, axis, slice(end - size, end)) for size, end in zip(sizes, accumulate(sizes))]


@translates("split.Tensor unsafe_split split_copy")
def _split(x: Tensor, size: int, axis: int = 0) -> list[Tensor]:
    count = -(-x.shape[axis] // size) if x.shape[axis] else 1
    return [along(x, axis, slice(at * size, (at + 1) * size)) for at in range(count)]


@translates("unbind unbind_copy")
def _unbind(x: Tensor, axis: int = 0) -> list[Tensor]:
    return [along(x, axis, at) for at in range(x.shape[axis])]


@translates("diagonal.default diagonal_copy")
def _diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    pair = [first % x.ndim, second % x.ndim]
    x = x.transpose([*(axis for axis in range(x.ndim) if axis not in pair), *pair])
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    count = min(x.shape[-2:])
    return x[..., :count, :count].reshape(*x.shape[:-2], count * count)[..., :: count + 1]


@translates("unfold unfold_copy")
def _windows(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x[None][:size]
    strides = [1]
    for extent in x.shape[:0:-1]:
        strides.insert(0, strides[0] * extent)
    shape = [*replaced(x.shape, axis, (x.shape[axis] - size) // step + 1), size]
    return borrowing.as_strided(
        x.reshape(-1), shape, [*replaced(strides, axis, strides[axis] * step), strides[axis]], 0
    )


@translates("as_strided.default as_strided_scatter.default")
def _as_strided(*_: object) -> Tensor:
    raise AssertionError("the interpreter does this, since it depends on where PyTorch would have put the elements")


@translates("cat.default prims.cat")
def _concatenate(tensors: Sequence[Tensor], axis: int = 0, *, dtype: str) -> Tensor:
    rank = max(x.ndim for x in tensors)
    parts = [cast(x, dtype) for x in tensors if x.ndim == rank]  # an empty vector joins anything
    parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else ow.concatenate(parts, axis)


@translates("stack")
def _stack(tensors: Sequence[Tensor], axis: int = 0, *, dtype: str) -> Tensor:
    return ow.stack([cast(x, dtype) for x in tensors], axis)


@translates("repeat")
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    return ow.tile(x, tuple(repeats))


@translates("flip prims.rev")
def _flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return ow.flip(x, tuple(axes)) if x.ndim and axes else x


@translates("roll")
def _roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Tensor:
    return ow.roll(x, tuple(shifts), tuple(axes)) if axes else ow.roll(x, shifts[0])


translates("tril")(lambda x, diagonal=0: ow.tril(x, diagonal))
translates("triu")(lambda x, diagonal=0: ow.triu(x, diagonal))


def _pairs(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """NumPy's widths from PyTorch's, which start at the last axis."""
    return [(0, 0)] * (rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]


def _cropped(x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    """Without what negative widths take away."""
    return x[tuple(slice(max(-low, 0), n + min(high, 0)) for n, (low, high) in zip(x.shape, widths))]


def _padded(x: Tensor, widths: Sequence[tuple[int, int]], mode: Any, **options: Any) -> Tensor:
    added = [(max(low, 0), max(high, 0)) for low, high in widths]
    return ow.pad(x, added, mode, **options) if any(low or high for low, high in added) else x


@translates("constant_pad_nd")
def _constant_pad(x: Tensor, pad: Sequence[int], value: float = 0, *, dtype: str) -> Tensor:
    widths = _pairs(pad, x.ndim)
    return _cropped(_padded(x, widths, "constant", constant_values=number(value, dtype)), widths)


def _pad(mode: str) -> Callable[..., Tensor]:
    return lambda x, pad: _cropped(_padded(x, _pairs(pad, x.ndim), mode), _pairs(pad, x.ndim))


translates("reflection_pad1d reflection_pad2d reflection_pad3d")(_pad("reflect"))
translates("replication_pad1d replication_pad2d replication_pad3d")(_pad("edge"))


@translates("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_pad_back(grad: Tensor, x: Tensor, pad: Sequence[int]) -> Tensor:
    for axis, (low, high) in enumerate(_pairs(pad, x.ndim)):
        if low or high:
            sources = ow.clip(ow.arange(grad.shape[axis], device=x.device) - low, 0, x.shape[axis] - 1)
            grad = ow.gather_back(grad, sources, x.shape[axis], axis, "zero")
    return grad


@translates("slice_scatter")
def _slice_scatter(
    x: Tensor, values: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    extent = x.shape[axis]
    shape = _slice(x, axis, start, end, step).shape
    values = ow.broadcast_to(cast(values, x.dtype), shape)
    count = shape[axis]
    if count in (0, extent):
        return values if count else x
    first = 0 if start is None else start if start >= 0 else max(start + extent, 0)
    if step == 1:
        return _concatenate(
            [along(x, axis, slice(first)), values, along(x, axis, slice(first + count, None))], axis, dtype=x.dtype.name
        )
    offsets = ow.arange(extent, device=x.device) - first
    inside = (offsets >= 0) & (offsets < count * step) & (offsets % step == 0)
    spread = ow.gather(values, offsets // step, axis, mode="zero")
    return ow.where(inside.reshape(replaced([1] * x.ndim, axis, extent)), spread, x)


@translates("select_scatter")
def _select_scatter(x: Tensor, values: Tensor, axis: int, index: int) -> Tensor:
    chosen = positions(x.shape[axis], axis, x.ndim, x.device) == index % x.shape[axis]
    return ow.where(chosen, ow.expand_dims(cast(values, x.dtype), axis), x)


@translates("diagonal_scatter")
def _diagonal_scatter(x: Tensor, values: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    if not values.size:
        return x
    pair = [first % x.ndim, second % x.ndim]
    rows, columns = (positions(x.shape[axis], axis, x.ndim, x.device) for axis in pair)
    along_rows = ow.gather(
        cast(values, x.dtype), ow.arange(x.shape[first], device=x.device) + min(offset, 0), -1, "zero"
    )
    spread = ow.expand_dims(moved(along_rows, -1, pair[0] - (pair[1] < pair[0])), pair[1])
    return ow.where(columns - rows == offset, spread, x)


@translates("resize")
def _resize(x: Tensor, shape: Sequence[int], *, memory_format: object = None) -> Tensor:
    if memory_format is not None:
        raise Unsupported("with a memory format")
    size = 1
    for extent in shape:
        size *= extent
    flat = x.reshape(-1)
    return (flat[:size] if size <= x.size else ow.pad(flat, (0, size - x.size))).reshape(shape)
