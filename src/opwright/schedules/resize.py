"""Separable image resampling: nearest, bilinear and bicubic, with or without antialiasing.

Small launches first make a table for each axis, of the input positions that each output reads and their weights. The
filters work on [planes, rows, columns], and `count` is their taps along an axis: 2 for bilinear, or 4 for bicubic.
"""

from math import prod

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.core.formula import touching
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Source
from opwright.kernels.core.views import Shape
from opwright.kernels.resize import antialias_gpu, separable, taps
from opwright.tensors.tensor import Tensor


def resize_nearest(x: Tensor, shape: Shape, dtype: DType) -> Tensor:
    if x.device.capabilities.is_cpu and prod(shape) > x.size and x.ndim and abs(x._layout.strides[-1]) > 1:
        x = primitives.rearranged(x)  # a transpose of the smaller tensor spares every result a gather
    tables = [
        None if n == m else primitives.indexed(taps.nearest, (m,), n, m, dtype=ir.i32, device=x.device)
        for n, m in zip(x.shape, shape)
    ]
    return primitives.indexed(
        _nearest_element, shape, x, *tables, dtype=dtype, once=[0] if prod(shape) <= x.size else []
    )


@touching(0)
def _nearest_element(at: At, x: Source, *tables: Source | None) -> Value:
    return x.nearby([i if table is None else ir.assume(table[i], 0) for i, table in zip(at, tables)])


def resize_filtered(x: Tensor, shape: tuple[int, int, int], count: int, aligned: bool, dtype: DType) -> Tensor:
    """Both passes in one launch. The result is flat."""
    wide = arithmetic_type(dtype)
    counts = []
    tables = []
    for n, m in zip(x.shape[1:], shape[1:]):
        counts.append(1 if n in (1, m) else count)
        axis = (n, m, (counts[-1],), aligned)
        tables.append(primitives.indexed(taps.first, (m,), *axis, dtype=ir.i32, device=x.device))
        tables.append(primitives.indexed(taps.weight, (counts[-1], m), *axis, wide, dtype=wide, device=x.device))
    lanes, band, strip = separable.Tiling.of(x.device.capabilities, shape, count, dtype.itemsize)
    domain = (shape[0], ceil_div(shape[1], band), ceil_div(shape[2], strip))
    windows = separable.windows_for(x.device.capabilities, x.shape[2], shape[2], counts[1], wide)
    steps = separable.steps_for(x.device.capabilities, x.shape[2], shape[2], lanes, aligned)
    x = _widened(x, wide) if x.device.capabilities.is_cpu else x
    operands = (x, (lanes, windows, *counts), steps, band, strip, *tables)
    return primitives.each(separable.tile, domain, *operands, shape=(prod(shape),), dtype=dtype, work=band * strip)


def resize_antialiased(x: Tensor, shape: tuple[int, int, int], count: int, dtype: DType) -> Tensor:
    """The filter widens as an axis shrinks. There is a launch for each axis, unless a GPU can fuse the two."""
    wide = arithmetic_type(dtype)
    capabilities = x.device.capabilities
    # The horizontal pass needs gathers, so it runs on whichever of the input and the output has fewer rows.
    axes = [axis for axis in ((1, 2) if shape[1] < x.shape[1] else (2, 1)) if shape[axis] != x.shape[axis]]
    tables = {axis: _antialias_tables(x, axis, shape[axis], count, wide) for axis in axes}
    if axes == [1, 2] and antialias_gpu.can_shrink(capabilities, len(tables[2][1]), wide):
        return primitives.template(antialias_gpu.plan_shrink, shape, x, *tables[1], *tables[2], dtype=dtype)
    for axis in axes:
        windows = separable.windows_for(capabilities, x.shape[2], shape[2], 1, wide) if axis == 2 else 0
        resized = (*x.shape[:axis], shape[axis], *x.shape[axis + 1 :])
        operands = (_widened(x, wide), *tables[axis], (axis, windows))
        x = primitives.indexed(separable.antialias, resized, *operands, dtype=dtype if axis == axes[-1] else wide)
    return x


def _antialias_tables(x: Tensor, axis: int, m: int, count: int, wide: DType) -> tuple[Tensor, Tensor]:
    n = x.shape[axis]
    ends = primitives.indexed(taps.antialias_ends, (2, m), n, m, (count,), dtype=ir.i32, device=x.device)
    size = (taps.most_antialias_taps(n, m, count), m)
    return ends, primitives.indexed(taps.antialias_weight, size, n, m, (count,), wide, dtype=wide, device=x.device)


def _widened(x: Tensor, wide: DType) -> Tensor:
    return x if x.dtype is wide else primitives.convert(x, wide)
