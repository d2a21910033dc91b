"""Weights that are computed from a file's tensors as they are read, such as a stack of experts or reordered rows.

Arrays are as `StoredTensor.read` gives them: the last axis of a quantised one counts bytes. So rows of any type can be
moved, and so can runs of whole blocks. For anything else take `in_float32` first.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import Device, Tensor
from opwright.errors import ModelError
from opwright.models.formats.encodings import ENCODINGS, stored_bytes
from opwright.models.formats.stored import StoredTensor

Change = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Derived:
    """It stands in for a `StoredTensor`, and holds no data either."""

    dtype: str
    shape: tuple[int, ...]
    #: What it is made from. The first names it in messages.
    sources: tuple["Weight", ...]
    #: Gives the rows from a start to a stop.
    reader: Callable[[int, int], NDArray[Any]]
    #: Whether a few rows cost less than all.
    by_rows: bool = True

    @property
    def name(self) -> str:
        return self.sources[0].name

    @property
    def where(self) -> str:
        return self.sources[0].where

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.dtype, self.shape)

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) > 1 else 1

    def read(self, start_row: int = 0, stop_row: int | None = None) -> NDArray[Any]:
        return np.ascontiguousarray(self.reader(start_row, self.rows if stop_row is None else stop_row))


Weight = StoredTensor | Derived


@dataclass(frozen=True, kw_only=True)
class Factored(Derived):
    """A float32 matrix that can also run as smaller parts, such as LoRA's two factors. Their keys are suffixes.

    This module's functions that move rows or columns, or stack matrices, keep the parts. A `changed` one has none.
    """

    #: Parts that have a row for each of the matrix's.
    by_row: Mapping[str, Weight]
    #: Parts that all its rows share: floats for each column, or int32 numbers of columns. Each expert has its own.
    shared: Mapping[str, Weight]


def _with_parts(result: Derived, weight: Weight, move_rows: Callable[[Weight], Weight]) -> Derived:
    if not isinstance(weight, Factored):
        return result
    by_row = {suffix: move_rows(part) for suffix, part in weight.by_row.items()}
    return Factored(**vars(result), by_row=by_row, shared=weight.shared)


def stored_tensors(weight: Weight) -> Iterator[StoredTensor]:
    if isinstance(weight, StoredTensor):
        yield weight
    else:
        for source in weight.sources:
            yield from stored_tensors(source)


def raw_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def loaded(weight: Weight, device: Device) -> Tensor:
    if isinstance(weight, Derived):
        return ow.from_blocks(raw_bytes(weight.read()), weight.dtype, weight.shape, device)
    with weight.opened() as file:
        return ow.from_blocks(file, weight.dtype, weight.shape, device)


def chunks(weight: Weight, elements: int) -> Iterator[NDArray[Any]]:
    """All its rows, about this many elements at a time."""
    step = max(elements // max(math.prod(weight.shape[1:]), 1), 1) if _by_rows(weight) else weight.rows
    for start in range(0, weight.rows, step):
        yield weight.read(start, min(start + step, weight.rows))


def _by_rows(weight: Weight) -> bool:
    return isinstance(weight, StoredTensor) or weight.by_rows


def changed(weight: Weight, change: Change, shape: tuple[int, ...] | None = None, dtype: str | None = None) -> Derived:
    """`change` of the whole array. The shape and dtype are those of the result, if they differ."""
    shape = shape or weight.shape

    def reader(start: int, stop: int) -> NDArray[Any]:
        whole = change(weight.read())
        return whole[start:stop] if len(shape) > 1 else whole

    return Derived(dtype or weight.dtype, shape, (weight,), reader, by_rows=False)


def changed_by_rows(
    weight: Weight, change: Change, shape: tuple[int, ...] | None = None, dtype: str | None = None
) -> Derived:
    """As `changed`, for a change that keeps the first axis, and so can take a few rows or experts at a time."""

    def reader(start: int, stop: int) -> NDArray[Any]:
        return change(weight.read(start, stop))

    return Derived(dtype or weight.dtype, shape or weight.shape, (weight,), reader, _by_rows(weight))


def in_float32(weight: Weight) -> Weight:
    def widened(data: NDArray[Any]) -> NDArray[Any]:
        shape = (*data.shape[:-1], weight.shape[-1])
        return np.asarray(ow.from_blocks(raw_bytes(data), weight.dtype, shape, "cpu").numpy(), np.float32)

    return weight if weight.dtype == "float32" else changed_by_rows(weight, widened, dtype="float32")


def reordered(weight: Weight, order: NDArray[Any]) -> Derived:
    """`weight[order]`"""
    result = changed(weight, lambda data: data[order], (len(order), *weight.shape[1:]))
    return _with_parts(result, weight, lambda part: reordered(part, order)) if len(weight.shape) == 2 else result


def reordered_columns(weight: Weight, order: NDArray[Any]) -> Derived:
    """`weight[:, order]`. An order that takes a quantised weight's blocks apart gives float32."""
    if isinstance(weight, Factored):
        result = changed_by_rows(weight, lambda rows: rows[:, order])
        shared = {suffix: _following_columns(part, order) for suffix, part in weight.shared.items()}
        return Factored(**vars(result), by_row=weight.by_row, shared=shared)
    encoding = ENCODINGS[weight.dtype]
    blocks = order.reshape(-1, encoding.block_size)
    firsts = blocks[:, 0] // encoding.block_size
    if not np.array_equal(blocks, np.arange(len(order)).reshape(blocks.shape)[firsts]):
        return reordered_columns(in_float32(weight), order)
    return changed_by_rows(weight, lambda rows: rows.reshape(len(rows), len(blocks), -1)[:, firsts].reshape(rows.shape))


def _following_columns(part: Weight, order: NDArray[Any]) -> Derived:
    if part.dtype == "int32":
        return changed(part, lambda columns: np.argsort(order).astype(np.int32)[columns])
    return reordered_columns(part, order)


def plus_one(weight: Weight) -> Derived:
    """For a norm whose file stores its weight less 1."""
    return changed(in_float32(weight), lambda data: data + 1)


def sliced(weight: Weight, start: int, stop: int) -> Weight:
    """`weight[start:stop]`"""
    if isinstance(weight, StoredTensor):
        return list(weight.split([start, stop - start]))[1]
    return reordered(weight, np.arange(start, stop))


def expert_rows(weight: Weight, rows: slice) -> Derived:
    """`weight[:, rows]`"""
    experts, extent, *rest = weight.shape
    result = changed_by_rows(weight, lambda data: data[:, rows], (experts, len(range(extent)[rows]), *rest))
    return _with_parts(result, weight, lambda part: expert_rows(part, rows)) if rest else result


def stacked(weights: Sequence[Weight]) -> Derived:
    """Weights of one shape along a new first axis."""
    first = weights[0]
    for weight in weights:
        if (weight.dtype, weight.shape) != (first.dtype, first.shape):
            raise ModelError(
                f"{weight.where} is {weight.dtype} {weight.shape}, but {first.name!r} is {first.dtype} {first.shape}"
            )

    def reader(start: int, stop: int) -> NDArray[Any]:
        return np.stack([weight.read() for weight in weights[start:stop]])

    result = Derived(first.dtype, (len(weights), *first.shape), tuple(weights), reader)
    factored = [weight for weight in weights if isinstance(weight, Factored)]
    if len(factored) < len(weights) or len({_kinds_of_parts(weight) for weight in factored}) > 1:
        return result
    by_row = {suffix: stacked([each.by_row[suffix] for each in factored]) for suffix in factored[0].by_row}
    shared = {suffix: stacked([each.shared[suffix] for each in factored]) for suffix in factored[0].shared}
    return Factored(**vars(result), by_row=by_row, shared=shared)


def _kinds_of_parts(weight: Factored) -> tuple[object, ...]:
    return tuple((suffix, part.dtype, part.shape) for suffix, part in {**weight.by_row, **weight.shared}.items())
