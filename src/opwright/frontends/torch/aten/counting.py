"""Searches, histograms and order statistics."""

from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten.table import Unsupported, along, cast, is_float, positions, translates, wide


@translates("searchsorted")
def _search(rows: Tensor, values: Any, *, right: bool = False, side: str | None = None, sorter: Any = None) -> Tensor:
    rows = rows if sorter is None else ow.take_along_axis(rows, sorter)
    return ow.searchsorted(rows, values, side or ("right" if right else "left"))


translates("bucketize")(lambda values, bounds, *, right=False: _search(bounds, values, right=right))


@translates("histc")
def _histogram(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    x = wide(x) if is_float(x.dtype) else cast(x, "int64")
    if min == max and x.size:
        min, max = ow.min(x), ow.max(x)
        min, max = ow.where(min == max, min - 1, min), ow.where(min == max, max + 1, max)
    elif min == max:
        min, max = min - 1, max + 1
    scaled = (x - min) * bins
    at = cast(scaled / (max - min) if is_float(x.dtype) else scaled // (max - min), "int64")
    at = ow.where((x >= min) & (x <= max), ow.minimum(at, bins - 1), bins)
    return ow.bincount(at.reshape(-1), size=bins)


@translates("nonzero_static")
def _nonzero(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    return ow.argwhere(x, size=size, fill_value=fill_value)


@translates("repeat_interleave.Tensor")
def _repeated_positions(counts: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        raise Unsupported("without output_size")
    return ow.searchsorted(ow.cumsum(counts), ow.arange(output_size, device=counts.device), "right")


@translates("kthvalue.default")
def _kth(x: Tensor, k: int, axis: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if x.ndim == 0:
        return x, ow.zeros_like(x, dtype="int64")
    return _taken(x, along(ow.argsort(x, axis), axis, slice(k - 1, k)), axis, keepdim)


def _taken(x: Tensor, at: Tensor, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = ow.take_along_axis(x, at, axis, "zero")
    return (values, at) if keepdim else (ow.squeeze(values, axis), ow.squeeze(at, axis))


@translates("median.dim")
def _median_along(x: Tensor, axis: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of the two in the middle, or else the first NaN."""
    if x.ndim == 0:
        return _kth(x, 1)
    at = _kth(x, (x.shape[axis] + 1) // 2, axis, True)[1]
    missing = ow.isnan(x)
    at = ow.where(ow.any(missing, axis, keepdims=True), ow.argmax(missing, axis, keepdims=True), at)
    return _taken(x, at, axis, keepdim)


translates("median.default")(lambda x: _median_along(x.reshape(-1), 0)[0])


def _running(better: Any) -> Any:
    def translation(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """A scan by doubling (Hillis and Steele). Of equal elements the last wins, and NaN beats any number."""
        if x.ndim == 0 or x.size == 0:
            return x, ow.zeros_like(x, dtype="int64")
        extent = x.shape[axis]
        at = ow.broadcast_to(positions(extent, axis, x.ndim, x.device), x.shape)
        for step in range((extent - 1).bit_length()):
            back = ow.maximum(ow.arange(extent, device=x.device) - (1 << step), 0)
            earlier, earlier_at = (ow.gather(each, back, axis, "zero") for each in (x, at))
            stays = better(x, earlier) | ow.isnan(x)
            x, at = ow.where(stays, x, earlier), ow.where(stays, at, earlier_at)
        return x, at

    return translation


translates("cummax.default")(_running(ow.greater_equal))
translates("cummin.default")(_running(ow.less_equal))
