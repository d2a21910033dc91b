"""A matrix of codes and scales, whichever library stored it, and its repacking into blocks that the kernels read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ModelError
from opwright.models.formats.derived import Derived, Factored
from opwright.models.formats.encodings import ENCODINGS, FLOATS
from opwright.models.formats.quantized.bits import Bytes, as_bytes, packed, unpacked
from opwright.models.formats.stored import StoredTensor

Tensors = dict[str, StoredTensor]
Floats = NDArray[np.float32]
#: Larger blocks would save little more.
_LARGEST_BLOCK = 128
#: With act-order (GPTQ's `desc_act`) a group's columns are scattered. The blocks then hold `matrix[:, order]`, in which
#: each group is a run, and this part is the order.
ORDER = "_order"


@dataclass(frozen=True)
class CodedMatrix:
    """Its elements are `scale * (code - zero)`. The functions read the file."""

    source: StoredTensor
    shape: tuple[int, int]
    bits: int
    #: The columns that share a scale.
    group: int
    #: [rows, bytes]: unsigned integers, or FP8 numbers if that is the source's dtype.
    codes: Callable[[], Bytes]
    #: [rows, groups]
    scales: Callable[[], Floats]
    #: The same. Without them, the zero point is the middle code.
    zeros: Callable[[], NDArray[Any]] | None = None

    def weight(self, group_ids: StoredTensor | None = None, act_order: bool = True) -> Derived:
        """In blocks, with the same values, or in float32 if no blocks fit. `group_ids` has each column's group.

        With `act_order` an expert has an order even if calibration left its columns in place, so that it stacks.
        """
        dtype = self._block_type()
        runs = np.arange(self.shape[1]) // self.group
        groups = runs if group_ids is None else _checked_groups(group_ids, runs)
        floats = self._derived("float32", lambda: self._values(groups))
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if dtype not in ENCODINGS or not np.array_equal(groups[order], runs):
            return floats
        is_ordered_expert = group_ids and act_order and ".experts." in self.source.name
        if np.array_equal(groups, runs) and not is_ordered_expert:
            return self._derived(dtype, lambda: self._blocks(dtype, None))
        blocks = self._derived(dtype, lambda: self._blocks(dtype, order))
        columns = Derived("int32", order.shape, (self.source,), lambda start, stop: order)
        return Factored(**vars(floats), by_row={"": blocks}, shared={ORDER: columns})

    def _derived(self, dtype: str, read: Callable[[], NDArray[Any]]) -> Derived:
        return Derived(dtype, self.shape, (self.source,), lambda start, stop: read()[start:stop], by_rows=False)

    @property
    def _width(self) -> int:
        """The bits that a code takes in a block."""
        return next(width for width in (2, 4, 8) if width >= self.bits)

    def _block_type(self) -> str:
        block = math.gcd(self.group, self.shape[1], _LARGEST_BLOCK)
        if self.source.dtype.startswith("float8"):
            return f"fp8_{block}" if self.source.dtype == "float8_e4m3" else ""
        return f"affine{self._width}_{block}_{1 if self.zeros is None else 2}"

    def _values(self, groups: NDArray[Any]) -> Floats:
        codes = unpacked(self.codes(), self.bits, self.shape[1])
        if self.source.dtype.startswith("float8"):
            numbers = _fp8_numbers(codes, self.source.dtype)
        else:
            zeros = 2 ** (self.bits - 1) if self.zeros is None else self.zeros().astype(np.float32)[:, groups]
            numbers = codes.astype(np.float32) - zeros
        return np.multiply(numbers, self.scales()[:, groups], dtype=np.float32)

    def _blocks(self, dtype: str, order: NDArray[np.int32] | None) -> Bytes:
        rows, columns = self.shape
        codes = self.codes()
        if order is not None or self._width != self.bits:
            codes = unpacked(codes, self.bits, columns)
            if self.zeros is None:  # the middle code of more bits is a larger one
                codes = codes + np.uint8(2 ** (self._width - 1) - 2 ** (self.bits - 1))
            codes = packed(codes if order is None else np.take(codes, order, -1), self._width)
        scales = self.scales()
        factors = np.stack([scales] if self.zeros is None else [scales, scales * self.zeros()], -1).astype("<f4")
        groups = np.arange(0, columns, ENCODINGS[dtype].block_size) // self.group
        blocks = [as_bytes(factors[:, groups]), codes.reshape(rows, len(groups), -1)]
        return np.concatenate(blocks, -1).reshape(rows, -1)


def _fp8_numbers(codes: Bytes, dtype: str) -> Floats:
    """E5M2 is the top of an f16. E4M3 is too, once its exponent has a fifth bit, whose bias is larger by 8."""
    tops = codes.astype(np.uint16) << 8
    if dtype == "float8_e5m2":
        return tops.view(np.float16).astype(np.float32)
    return ((tops & 0x8000) | (tops & 0x7F00) >> 1).view(np.float16).astype(np.float32) * 256


def _checked_groups(group_ids: StoredTensor, runs: NDArray[Any]) -> NDArray[Any]:
    groups = expect(group_ids, ("int32", "int64"), runs.shape).read()
    if (groups == -1).all():  # compressed-tensors' mark for none
        return runs
    if groups.min() < 0 or groups.max() > runs[-1]:
        raise ModelError(f"{group_ids.where} names groups {groups.min()} to {groups.max()}, of {runs[-1] + 1}")
    return groups


def take(tensors: Tensors, name: str, owner: StoredTensor) -> StoredTensor:
    """Remove a tensor without which `owner` cannot be read."""
    if name not in tensors:
        raise ModelError(f"{owner.where} is quantised, but the checkpoint lacks {name!r}")
    return tensors.pop(name)


def expect(tensor: StoredTensor, dtypes: Sequence[str], shape: Sequence[int | None]) -> StoredTensor:
    """None in `shape` stands for any extent above 0."""
    fits = len(shape) == len(tensor.shape) and all(n > 0 and m in (n, None) for n, m in zip(tensor.shape, shape))
    if tensor.dtype not in dtypes or not fits:
        wanted = f"{' or '.join(dtypes)} ({', '.join('any' if n is None else str(n) for n in shape)})"
        raise ModelError(f"{tensor.where} is {tensor.dtype} {tensor.shape}, but its quantisation calls for {wanted}")
    return tensor


def span(scales: StoredTensor, extent: int, count: int, stated: Sequence[int]) -> int:
    """How much of an axis shares each of its `count` scales. Only a size that is `stated` may leave a short block."""
    for size in (extent, *stated, extent // max(count, 1)):
        if size > 0 and -(-extent // size) == count and (size in stated or extent % size == 0):
            return size
    raise ModelError(f"{scales.where} has {count} scales for an axis of {extent}, which fits no size of group or block")


def read_scales(scales: StoredTensor) -> Floats:
    """Bytes are powers of two (E8M0)."""
    if scales.dtype == "uint8":
        return np.ldexp(np.float32(1), scales.read().astype(np.int32) - 127)
    if scales.dtype not in FLOATS:
        raise ModelError(f"{scales.where} has dtype {scales.dtype}, which is not supported for scales")
    data = scales.read()
    return (data.astype(np.uint32) << 16).view(np.float32) if scales.dtype == "bfloat16" else data.astype(np.float32)
