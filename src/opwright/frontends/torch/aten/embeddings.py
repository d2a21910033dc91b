"""Embeddings and bags of them, with their gradients."""

from typing import Any

import opwright as ow
from opwright import Tensor
from opwright.frontends.torch.aten.indexing import checked
from opwright.frontends.torch.aten.table import cast, translates, wide

_SUM, _MEAN, _MAX = range(3)
_REDUCTIONS: Any = ("sum", "mean", "amax")


@translates("embedding")
def _embedding(table: Tensor, ids: Tensor, *_: object) -> Tensor:
    return ow.gather(table, checked(ids, table.shape[0]), 0, "zero")


@translates("embedding_dense_backward")
def _embedding_back(grad: Tensor, ids: Tensor, rows: int, padding_id: int, scale_by_frequency: bool) -> Tensor:
    if padding_id >= 0:
        ids = ow.where(ids == padding_id, -1, ids)
    sums = ow.gather_back(grad, ids, rows, 0, "zero")
    if not scale_by_frequency:
        return sums
    return sums / ow.maximum(ow.gather_back(ow.ones_like(ids, dtype="float32"), ids, rows, 0, "zero"), 1)[:, None]


def _bags(ids: Tensor, offsets: Tensor) -> Tensor:
    """The bag of each id."""
    return ow.searchsorted(offsets, ow.arange(ids.shape[0], dtype=offsets.dtype, device=ids.device), "right") - 1


@translates("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_id: int = -1,
    *,
    shapes: list[list[int | None]],
    place: str,
) -> tuple[Any, ...]:
    """The last three results serve the gradient. Their lengths differ with PyTorch's device and mode."""
    count = offsets.shape[0] - include_last_offset
    bags = ow.where(ids == padding_id, count, _bags(ids, offsets))  # an extra bag, which is dropped
    rows = wide(_embedding(table, ids))
    if weights is not None:
        rows = rows * weights[:, None]
    empty = ow.zeros((count + 1, table.shape[1]), dtype=rows.dtype, device=table.device)
    result = ow.index_reduce(empty, bags, rows, _REDUCTIONS[mode], include_self=False)

    def sizes(length: int | None) -> Tensor:
        counts = ow.pad(ow.bincount(bags, size=count), (0, 1))
        return counts[: (count if place == "cpu" else offsets.shape[0]) if length is None else length]

    def largest() -> Tensor:
        """The id of the first row that holds each maximum."""
        positions = ow.arange(ids.shape[0], device=ids.device)[:, None]
        candidates = ow.where(rows == ow.gather(result, bags, 0, "zero"), positions, ids.shape[0])
        first = ow.index_reduce(ow.full_like(empty, ids.shape[0], dtype="int64"), bags, candidates, "amin")
        return ow.gather(ids, first[:count], 0, "zero")

    return (
        result[:count],
        lambda: _bags(ids, offsets)[: shapes[1][0]],
        lambda: sizes(shapes[2][0]),
        largest if mode == _MAX else lambda: sizes(shapes[3][0]),
    )


@translates("_embedding_bag_backward")
def _embedding_bag_back(
    grad: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _: Tensor,
    sizes: Tensor,
    largest: Tensor,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding_id: int = -1,
) -> Tensor:
    grad = wide(grad)
    sizes = sizes[: grad.shape[0], None]
    if mode == _MAX:
        zeros = ow.zeros((rows, grad.shape[1]), dtype=grad.dtype, device=grad.device)
        return ow.scatter_reduce(zeros, ow.maximum(largest, 0), ow.where(sizes > 0, grad, 0), "sum")
    if mode == _MEAN:
        grad = grad / cast(ow.maximum(sizes, 1), grad.dtype)
    spread = ow.gather(grad, _bags(ids, offsets), 0, "zero")
    spread = spread if weights is None else spread * weights[:, None]
    return _embedding_back(spread, ids, rows, padding_id, scale_by_frequency)


@translates("_embedding_bag_per_sample_weights_backward")
def _sample_weights_back(
    grad: Tensor, table: Tensor, ids: Tensor, offsets: Tensor, _: Tensor, mode: int, padding_id: int = -1
) -> Tensor:
    products = wide(ow.gather(grad, _bags(ids, offsets), 0, "zero")) * ow.gather(table, ids, 0, "zero")
    return ow.where(ids == padding_id, 0, ow.sum(products, 1))
