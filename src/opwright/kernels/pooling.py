"""Max pooling and average pooling, and their gradients, as formulas for one result.

A gradient is a gather: each input element visits the windows that cover it, in a fixed order and with no atomics.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import DType, Int, Value, math
from opwright.ir.types import arithmetic_type
from opwright.kernels.conv.channels_last import Pixels
from opwright.kernels.conv.window import Planes, Window
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Source
from opwright.kernels.core.views import Shape, ravel


class Divisor(NamedTuple):
    """What a mean divides by: a `fixed` number, or else its taps in the image and in these margins around it."""

    before: Shape
    after: Shape
    fixed: int | None


def of_planes(at: At, dtype: DType, divisor: Divisor | None, *operands: Any) -> Value:
    """A mean, or without a `divisor` a maximum."""
    return _pooled(Planes(*operands), at[0], at[1:], dtype, divisor)


def of_pixels(at: At, dtype: DType, divisor: Divisor | None, *operands: Any) -> Value:
    return _pooled(Pixels(*operands), (at[0], at[-1]), at[1:-1], dtype, divisor)


def _pooled(image: Planes | Pixels, plane: Any, output: At, dtype: DType, divisor: Divisor | None) -> Value:
    if divisor is None:
        return image.reduce(plane, output, lowest(dtype), lowest(dtype), lambda best, tap, x: larger(best, x))
    zero = ir.cast(0, arithmetic_type(dtype))
    total = image.reduce(plane, output, zero, zero, lambda total, tap, element: total + element)
    return divided(total, output, image.window, divisor, image.extents)


def lowest(dtype: DType) -> Value:
    return ir.cast(-inf if dtype.is_float else dtype.min, arithmetic_type(dtype))


def larger(best: Value, element: Value) -> Value:
    most = ir.maximum(element, best)
    return ir.where(math.isnan(element), element, most) if element.dtype.is_float else most


def replaces(best: Value, element: Value) -> Value:
    """The first of equal maxima wins, and the last NaN, as in PyTorch."""
    return (element > best) | math.isnan(element) if element.dtype.is_float else element > best


def divided(total: Value, output: At, window: Window, divisor: Divisor, extents: Sequence[Int]) -> Value:
    count = ir.value_of(divisor.fixed or 1)
    for axis, (i, n) in enumerate(() if divisor.fixed else zip(output, extents)):
        kernel, stride, dilation, before, after = (field[axis] for field in window)
        start = i * stride - before
        first: Int = 0
        stop: Int = kernel
        if divisor.before[axis] < before:
            first = (ir.maximum(-divisor.before[axis] - start, 0) + dilation - 1) // dilation
        if divisor.after[axis] < after:
            stop = ir.minimum((ir.maximum(n + divisor.after[axis] - start, 0) + dilation - 1) // dilation, kernel)
        count *= ir.maximum(stop - first, 0)
    return math.divide(total, ir.cast(ir.maximum(count, 1), total.dtype))


def place_of_maximum(at: At, dtype: DType, *operands: Any) -> Value:
    """The flat position of a window's maximum in its plane, or -1 if the window is all padding."""
    image = Planes(*operands)
    origin = image.origin(at[1:])
    place = ir.Variable(ir.cast(-1, image.index), max(i.lanes for i in at))

    def step(best: Value, tap: At, element: Value) -> Value:
        flat = ir.cast(0, image.index)
        inside = ir.value_of(True)
        for start, k, dilation, n in zip(origin, tap, image.window.dilation, image.extents):
            position = start + k * dilation
            flat = flat * n + position
            inside &= (position >= 0) & (position < n)
        wins = inside & (replaces(best, element) | (place.value < 0))
        place.value = ir.where(wins, flat, place.value)
        return ir.where(wins, element, best)

    image.reduce(at[0], at[1:], lowest(dtype), lowest(dtype), step)
    return place.value


def adaptive_maximum(at: At, x: Source, gives_place: bool, *size: Int) -> Value:
    """The maximum of a bin of [planes, ...], or its flat position. The axes are cut into `size` bins."""
    lanes = max(i.lanes for i in at)
    best = ir.Variable(lowest(x.dtype), lanes)
    bins = []
    for i, n, m in zip(at[1:], x.shape[1:], size):
        edges = (ir.wide_product(i, n) // m, (ir.wide_product(i + 1, n) - 1) // m)
        bins.append([ir.assume(ir.cast(edge, ir.i32), 0) for edge in edges])
    place = ir.Variable(_flat([first for first, _ in bins], x.shape[1:]), lanes)

    def walk(position: At) -> None:
        if len(position) < len(bins):
            first, last = bins[len(position)]
            for k in ir.loop(ir.reduce_lanes(last - first, ir.maximum) + 1, runs=True):
                walk((*position, ir.minimum(first + k, last)))
            return
        element = ir.cast(x.nearby((at[0], *position)), best.value.dtype)
        if gives_place:
            place.value = ir.where(replaces(best.value, element), _flat(position, x.shape[1:]), place.value)
        best.value = larger(best.value, element)

    walk(())
    return place.value if gives_place else best.value


def _flat(position: Sequence[Value], extents: Sequence[Int]) -> Value:
    flat = position[0]
    for i, n in zip(position[1:], extents[1:]):
        flat = ir.wide_product(flat, n) + i
    return flat


def _over_covering_windows(at: At, grad: Source, window: Window, term: Callable[[At], Value]) -> Value:
    """The sum of `term(position in grad)` over the windows whose span covers an element of [planes, ...]."""
    total = ir.Variable(ir.cast(0, arithmetic_type(grad.dtype)), max(i.lanes for i in at))

    def walk(output: At, covers: Value) -> None:
        axis = len(output)
        if axis == len(window.kernel):
            total.value += ir.where(covers, ir.cast(term((at[0], *output)), total.value.dtype), 0)
            return
        stride, span = window.stride[axis], window.spans[axis]
        position = at[1 + axis] + window.before[axis]
        last = grad.shape[1 + axis] - 1
        count = ceil_div(span, stride)
        for back in map(ir.value_of, range(count)) if count <= 3 else ir.loop(count):
            i = position // stride - back
            hits = (i >= 0) & (i <= last) & (position - i * stride < span)
            walk((*output, ir.assume(ir.clamp(i, 0, last), 0)), covers & hits)

    walk((), ir.value_of(True))
    return total.value


def maximum_gradient(at: At, grad: Source, places: Source, window: Window, *size: Int) -> Value:
    own = ravel(at[2:], size[1:], ir.cast(at[1], places.dtype))
    return _over_covering_windows(at, grad, window, lambda i: ir.where(places.nearby(i) == own, grad.nearby(i), 0))


def share_of_mean(at: At, grad: Source, window: Window, divisor: Divisor, *size: Int) -> Value:
    """What each tap of a window gets of its gradient."""
    return divided(ir.cast(grad[at], arithmetic_type(grad.dtype)), at[1:], window, divisor, size)


def mean_gradient(at: At, shares: Source, window: Window) -> Value:
    return _over_covering_windows(at, shares, window, shares.nearby)
