"""All that a plan depends on about a tensor, and how views change it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opwright.backends.device import Device
from opwright.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, require, type_name
from opwright.ir import DType
from opwright.kernels.core.views import Shape, compose, contiguous_strides, extremes
from opwright.quant.formats import Format
from opwright.quant.packing import Packing
from opwright.sizes import Size, plain

MAX_RANK = 8
_MOST_ELEMENTS = 1 << 60
#: A new shape, its strides, and the elements by which its start moves.
View = tuple[Shape, Shape, int]


class Layout:
    """Layouts are interned, so that a call's signature is quick to hash."""

    __slots__ = ("__weakref__", "align", "contiguous", "device", "dtype", "mutable", "shape", "strides")
    dtype: DType | Format
    shape: Shape
    strides: Shape
    device: Device
    #: The first element's address is a multiple of this.
    align: int
    #: It views the memory of a `State`.
    mutable: bool
    contiguous: bool

    @staticmethod
    def of(
        dtype: DType | Format,
        shape: Shape,
        device: Device,
        strides: Shape | None = None,
        align: int = 16,
        mutable: bool = False,
    ) -> Layout:
        if strides is None or 0 in shape:
            strides = contiguous_strides(shape)
        elif 1 in shape:
            strides = tuple([0 if extent == 1 else stride for extent, stride in zip(shape, strides)])
        key = (dtype.name, shape, strides, device, 16 if device.capabilities.is_cpu else align, mutable)
        layout = _layouts.get(key)
        if layout is None:
            require(len(shape) <= MAX_RANK, f"shape {shape} has more than {MAX_RANK} axes")
            require(prod(filter(None, shape)) <= _MOST_ELEMENTS, f"shape {shape} has more than 2^60 elements")
            layout = Layout()
            layout.dtype = dtype
            layout.shape, layout.strides, layout.device, layout.align, layout.mutable = key[1:]
            layout.contiguous = strides == contiguous_strides(shape)
            _layouts[key] = layout  # last, since another thread may use it as soon as it is there
        return layout

    def on(self, device: Device, align: int) -> Layout:
        return Layout.of(self.dtype, self.shape, device, self.strides, align, self.mutable)

    def bound(self, value: Callable[[int], int]) -> Layout:
        """With a value for each of its run-time sizes."""
        if Size not in map(type, self.shape + self.strides):
            return self
        shape, strides = (tuple(map(value, sizes)) for sizes in (self.shape, self.strides))
        return Layout.of(self.dtype, shape, self.device, strides, self.align, self.mutable)

    def span(self) -> tuple[int, int]:
        """Its lowest byte's offset from the first element (below 0 with a reversed axis), and the bytes it covers."""
        if self.contiguous or isinstance(self.dtype, Format):
            return 0, stored_bytes(self.dtype, self.shape, self.device)
        low, high = extremes(self.shape, self.strides)
        return low * self.dtype.itemsize, (high - low + 1) * self.dtype.itemsize


_layouts: WeakValueDictionary[object, Layout] = WeakValueDictionary()


_packing = lru_cache(maxsize=256)(Packing)


def packing_of(form: Format, shape: Shape, device: Device) -> Packing:
    return _packing(form, shape[-1], device.capabilities.vector_lanes)


def stored_bytes(dtype: DType | Format, shape: Shape, device: Device) -> int:
    if isinstance(dtype, Format):
        return packing_of(dtype, shape, device).nbytes(prod(shape[:-1]))
    return prod(shape) * dtype.itemsize


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if type(value) is Size and isinstance(value, int):
        return plain(value)
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    found = "an array: give a Python int, or a tuple of them" if hasattr(value, "shape") else repr(value)
    raise ArgumentTypeError(f"{name} must be an integer, not {found}")


def integers(name: str, values: Any) -> Shape:
    """One integer or a sequence of them."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    several = type(values) is tuple or (isinstance(values, Sequence) and not isinstance(values, str | bytes))
    return tuple([integer(name, value) for value in values]) if several else (integer(name, values),)


def extents(name: str, values: Any) -> Shape:
    shape = integers(name, values)
    if any(extent < 0 for extent in shape):
        raise ArgumentError(f"{name} {shape} has a negative extent")
    return shape


def axis_of(axis: Any, rank: int, name: str = "axis") -> int:
    """An axis in 0..rank-1, from one that may count from the end."""
    number = int(integer(name, axis))
    require(-rank <= number < rank, f"{name} {number} is out of range for {rank} axes")
    return number % rank


def indexed(layout: Layout, index: Any) -> View:
    items = list(index) if isinstance(index, tuple) else [index]
    taken = sum(item is not None and item is not ... for item in items)
    ellipses = [x is ... for x in items]
    if taken > len(layout.shape) or sum(ellipses) > 1:
        raise OutOfRangeError(f"index {index!r} does not fit shape {layout.shape}")
    at = ellipses.index(True) if any(ellipses) else len(items)
    items[at : at + 1] = [slice(None)] * (len(layout.shape) - taken)
    axes = iter(zip(layout.shape, layout.strides))
    shape = []
    strides = []
    offset = 0
    for item in items:
        extent, stride = (1, 0) if item is None else next(axes)
        if item is None or isinstance(item, slice):
            start, count, step = _sliced(item or slice(None), extent)
            shape.append(count)
            strides.append(stride * step)
            offset += stride * start
            continue
        position = _position(item)
        if not -extent <= position < extent:
            raise OutOfRangeError(f"index {position} is out of range for an axis of extent {extent}")
        offset += stride * (position + extent if position < 0 else position)
    return tuple(shape), tuple(strides), offset


def _position(item: Any) -> int:
    try:
        return integer("an index", item)
    except ArgumentTypeError:
        kind = type_name(item)
        raise ArgumentTypeError(
            f"an index must be an integer, a slice, None or ..., not {kind}: use ow.gather"
        ) from None


def _sliced(item: slice, extent: int) -> tuple[int, int, int]:
    """Its first position, its length and its step. `range` would give them too, but pin a run-time size."""
    start, stop, step = (x if x is None else integer("a slice's bound", x) for x in (item.start, item.stop, item.step))
    step = 1 if step is None else step
    require(step != 0, "a slice's step must not be 0")
    first, last = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        return max(bound + extent, first) if bound < 0 else min(bound, last)

    start = clamped(start, first if step > 0 else last)
    stop = clamped(stop, last if step > 0 else first)
    return start, max(-((start - stop) // step), 0), step


def transposed(layout: Layout, axes: Shape) -> View:
    rank = len(layout.shape)
    order = [axis_of(axis, rank) for axis in axes] or list(reversed(range(rank)))
    require(sorted(order) == list(range(rank)), f"transpose: axes {axes} are not a permutation of {rank} axes")
    return tuple(layout.shape[axis] for axis in order), tuple(layout.strides[axis] for axis in order), 0


def reshaped(layout: Layout, wanted: Shape) -> tuple[Shape, Shape | None]:
    """The shape with any -1 filled in, and its strides if a view can have it."""
    size = prod(layout.shape)
    known = prod(extent for extent in wanted if extent != -1)
    shape = tuple(size // known if extent == -1 and known > 0 else extent for extent in wanted)
    if wanted.count(-1) > 1 or any(extent < 0 for extent in shape) or prod(shape) != size:
        raise ArgumentError(f"reshape: shape {layout.shape} cannot become {wanted}")
    strides = contiguous_strides(shape)
    found = (strides, 0) if layout.contiguous else compose(shape, strides, 0, layout.shape, layout.strides)
    return shape, found and found[0]


def broadcast(layout: Layout, shape: Shape) -> View:
    extra = len(shape) - len(layout.shape)
    fits = extra >= 0 and all(old in (1, new) for old, new in zip(layout.shape, shape[extra:]))
    require(fits, f"shape {layout.shape} does not broadcast to {shape}")
    return shape, (0,) * extra + layout.strides, 0


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes), default=0)
    result = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        found = [extent for extent in column if extent != 1] or [1]
        if any(extent != found[0] for extent in found):
            raise ArgumentError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(plain(found[0]))
    return tuple(result)
