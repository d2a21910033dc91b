"""Separable resampling: nearest, linear, cubic, Lanczos and area filters, antialiased or not, and their transposes.

Small launches first make a table for each axis, of the input positions that each output reads and their weights. One
launch does the last two axes of a plain linear or cubic filter. Every other axis is a pass with a banded matrix.
The functions take an `Axis` for each axis of `x`, or None for one that stays as it is.
"""

from collections.abc import Sequence
from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.formula import touching
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Number, Source
from opwright.kernels.core.views import Shape
from opwright.kernels.resize import antialias_gpu, separable, taps
from opwright.kernels.resize.taps import Axis, Filter
from opwright.schedules.channels_last import planar
from opwright.sizes import typical
from opwright.tensors.tensor import Tensor

Axes = Sequence[Axis | None]


def resampled(x: Tensor, axes: Axes, kernel: Filter, dtype: DType) -> Tensor:
    """The result is not empty."""
    changed = [number for number, axis in enumerate(axes) if axis]
    if kernel.kind == "nearest" or not changed:
        return _by_nearest(x, axes, dtype)
    if dtype is ir.u8:
        return _in_fixed_point(planar(x), axes, kernel)
    shape = _shape(x, axes)
    wide = arithmetic_type(dtype)
    x = planar(x)
    for number, axis in enumerate(axes[:-2]):
        if axis:
            x = _pass(x, number, axis, _band(x, axis, kernel, wide), dtype if number == changed[-1] else wide)
    last = (None, *axes)[-2:]
    if not any(last):
        return x
    planes = x.reshape(prod(x.shape[:-2]), *(1, *x.shape)[-2:])
    plain = kernel.taps > 1 and not kernel.excludes_outside and all(map(_is_plain, filter(None, last)))
    return (_by_tiles if plain else _by_passes)(planes, (None, *last), kernel, dtype).reshape(shape)


def _in_fixed_point(x: Tensor, axes: Axes, kernel: Filter) -> Tensor:
    """Integer sums, rounded to 8 bits after each axis. The last axis is first."""
    for number, axis in reversed(list(enumerate(axes))):
        if axis:
            ends, weights = _band(x, axis, kernel, ir.f64)
            totals = primitives.indexed(taps.band_total, (axis.m,), weights, dtype=ir.f64)
            fixed = primitives.elementwise(taps.fixed_point, weights, totals, dtype=ir.i32)
            sums = _pass(x, number, axis, (ends, fixed), ir.i32, normalises=False)
            x = primitives.elementwise(taps.level, sums, dtype=ir.u8)
    return x


def _shape(x: Tensor, axes: Axes) -> Shape:
    return tuple(axis.m if axis else n for n, axis in zip(x.shape, axes))


def _is_plain(axis: Axis) -> bool:
    """Whether the filter is not stretched, and the coordinates rise and stay near the axis."""
    within = axis.start >= -axis.unit and axis.step * (axis.m - 1) + axis.start <= axis.n * axis.unit
    return bool(axis.reach == axis.unit and axis.step >= 0 and within)


def _table(formula: primitives.Function, axis: Axis, dtype: DType, beside: Tensor) -> Tensor:
    return primitives.indexed(formula, (axis.m,), *axis, dtype=dtype, device=beside.device)


def _by_nearest(x: Tensor, axes: Axes, dtype: DType) -> Tensor:
    shape = _shape(x, axes)
    grows = typical(prod(shape)) > typical(x.size)
    x = planar(x) if grows else x  # a transpose of the smaller tensor spares every result a gather
    tables = [axis and _table(taps.nearest, axis, ir.i32, x) for axis in axes]
    return primitives.indexed(_nearest_element, shape, x, *tables, dtype=dtype, once=[] if grows else [0])


@touching(0)
def _nearest_element(at: At, x: Source, *tables: Source | None) -> Value:
    return x.nearby([i if table is None else ir.assume(table[i], 0) for i, table in zip(at, tables)])


def _by_tiles(x: Tensor, axes: Axes, kernel: Filter, dtype: DType) -> Tensor:
    """Both passes over [planes, rows, columns] in one launch. The result is flat."""
    wide = arithmetic_type(dtype)
    capabilities = x.device.capabilities
    shape = _shape(x, axes)
    counts = []
    tables = []
    for n, given in zip(x.shape[1:], axes[1:]):
        counts.append(kernel.taps if given and n > 1 else 1)
        axis = given or Axis(n, n, 1, 0, 1, 1)
        operands = ((counts[-1],), kernel, wide, *axis)
        tables.append(primitives.indexed(taps.first, (axis.m,), operands[0], *axis, dtype=ir.i32, device=x.device))
        tables.append(primitives.indexed(taps.weight, (counts[-1], axis.m), *operands, dtype=wide, device=x.device))
    lanes, band, strip = separable.Tiling.of(capabilities, shape, kernel.taps, dtype.itemsize)
    domain = (shape[0], ceil_div(shape[1], band), ceil_div(shape[2], strip))
    windows = separable.windows_for(capabilities, axis, counts[1], wide)
    steps = separable.steps_for(capabilities, axis, lanes)
    x = _widened(x, wide) if capabilities.is_cpu else x
    arguments = (x, (lanes, windows, *counts), steps, band, strip, *tables)
    return primitives.each(separable.tile, domain, *arguments, shape=(prod(shape),), dtype=dtype, work=band * strip)


def _by_passes(x: Tensor, axes: Axes, kernel: Filter, dtype: DType) -> Tensor:
    """A launch for each changed axis of [planes, rows, columns], unless a GPU can fuse the two."""
    wide = arithmetic_type(dtype)
    shape = _shape(x, axes)
    # The horizontal pass needs gathers, so it runs on whichever of the input and the output has fewer rows.
    order = [
        (number, axis)
        for number in ((1, 2) if typical(shape[1]) < typical(x.shape[1]) else (2, 1))
        if (axis := axes[number])
    ]
    tables = {number: _band(x, axis, kernel, wide) for number, axis in order}
    capabilities = x.device.capabilities
    if list(tables) == [1, 2] and antialias_gpu.can_shrink(capabilities, order[1][1], tables[2][1].shape[0], wide):
        columns = order[1][1]
        operands = (x, columns.step, columns.unit, *tables[1], *tables[2])
        return primitives.template(antialias_gpu.plan_shrink, shape, *operands, dtype=dtype)
    for number, axis in order:
        x = _pass(x, number, axis, tables[number], dtype if number == order[-1][0] else wide)
    return x


def _band(x: Tensor, axis: Axis, kernel: Filter, wide: DType) -> tuple[Tensor, Tensor]:
    """A banded matrix: the ends of each output's taps, and their weights."""
    ends = primitives.indexed(taps.band_ends, (2, axis.m), kernel, *axis, dtype=ir.i32, device=x.device)
    size = (kernel.most_taps(axis), axis.m)
    return ends, primitives.indexed(taps.band_weight, size, kernel, wide, *axis, dtype=wide, device=x.device)


def _pass(x: Tensor, number: int, axis: Axis, band: Sequence[Tensor], dtype: DType, normalises: bool = True) -> Tensor:
    wide = arithmetic_type(dtype)
    outer, inner = x.shape[:number], x.shape[number + 1 :]
    if inner:
        before, after, fixed = (prod(outer),), (prod(inner),), (1, 0, normalises)
    else:
        before, after = (prod(outer[:-1]), prod(outer[-1:])), ()  # type: ignore[assignment]
        fixed = (2, separable.windows_for(x.device.capabilities, axis, 1, wide), normalises)
    lines = _widened(x, wide).reshape(*before, axis.n, *after)
    result = primitives.indexed(separable.banded, (*before, axis.m, *after), lines, *band, fixed, dtype=dtype)
    return result.reshape(*outer, axis.m, *inner)


def transposed(grad: Tensor, axes: Axes, kernel: Filter, dtype: DType) -> Tensor:
    """The gradient of `resampled`, whose coordinates must rise and stay within half an element of the axis."""
    wide = arithmetic_type(dtype)
    changed = [(number, axis) for number, axis in enumerate(axes) if axis]
    grad = planar(grad)
    for number, axis in changed:
        ends, weights = _band(grad, axis, kernel, wide)
        readers = primitives.indexed(taps.transposed_ends, (2, axis.n), ends, dtype=ir.i32)
        size = (kernel.most_readers(axis), axis.n)
        shares = primitives.indexed(taps.transposed_weight, size, readers, ends, weights, kernel.taps == 1, dtype=wide)
        inverse = Axis(axis.m, axis.n, axis.unit, 0, axis.step, axis.step)
        grad = _pass(grad, number, inverse, (readers, shares), dtype if number == changed[-1][0] else wide, False)
    return grad if changed else primitives.copy(grad)


def extrapolated(y: Tensor, axes: Axes, fill: Number) -> Tensor:
    """Replace the results whose coordinates lie outside the input."""
    for number, axis in enumerate(axes):
        if axis:
            inside = _table(taps.is_inside, axis, ir.boolean, y).reshape(axis.m, *[1] * (y.ndim - number - 1))
            y = primitives.elementwise(lambda keep, y, fill: ir.where(keep, y, fill), inside, y, fill, dtype=y.dtype)
    return y


def _widened(x: Tensor, wide: DType) -> Tensor:
    return x if x.dtype is wide else primitives.convert(x, wide)
