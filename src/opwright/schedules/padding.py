"""Padding, as a map in which each output element reads the input element that it copies."""

from collections.abc import Sequence

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import Int, Value
from opwright.kernels.core.sources import At, Number, Source
from opwright.sizes import most, same
from opwright.tensors.tensor import Tensor


def zero_padded(x: Tensor, widths: Sequence[Sequence[int]]) -> Tensor:
    return padded(x, widths, "constant", primitives.number(0, x.dtype))


def materialized(x: Tensor) -> Tensor:
    """A row-major copy that is really stored. A GEMM would fuse a plain copy in, and read the old strides."""
    return zero_padded(x, [(0, 0)] * x.ndim)


def padded(x: Tensor, widths: Sequence[Sequence[int]], mode: str, fill: Number) -> Tensor:
    """`x` is not empty, and `widths` has a pair (before, after) for each axis."""
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths))
    changed = [(axis, pair) for axis, pair in enumerate(widths) if not all(same(width, 0) for width in pair)]
    repeats = mode in ("reflect", "wrap")
    axes = tuple((axis, repeats and most(*pair) >= x.shape[axis]) for axis, pair in changed)

    def value(at: At, x: Source, fill: Source, *before: Value) -> Value:
        position = list(at)
        inside = ir.value_of(True)
        for (axis, far), shift in zip(axes, before):
            position[axis] = ir.assume(_copied_position(at[axis] - shift, x.shape[axis], mode, far), 0)
            inside &= position[axis] == at[axis] - shift
        element = x.consecutive(position) if position else x[()]
        return ir.where(inside, element, ir.cast(fill[()], x.dtype)) if mode == "constant" else element

    return primitives.indexed(value, shape, x, fill, *(widths[axis][0] for axis, _ in axes), dtype=x.dtype, once=[0])


def _copied_position(j: Value, n: Int, mode: str, far: bool) -> Value:
    """The input position for `j`, which may lie off either end. With `far`, a pad is as long as the axis or longer."""
    if mode in ("constant", "edge") or ir.value_of(n).high == 1:
        return ir.clamp(j, 0, n - 1)
    if mode == "wrap":
        return j % n if far else ir.where(j < 0, j + n, ir.where(j < n, j, j - n))
    j = abs(j) % (2 * (n - 1)) if far else abs(j)
    return ir.minimum(j, 2 * (n - 1) - j)
