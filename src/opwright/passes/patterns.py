"""Reading a graph backwards from a value, to match patterns.

An elementwise operator commutes with any view of its result. So a `Matcher` gives a call's operands as they are seen
through the view that it started from: broadcast, reshaped and transposed to that view's shape. Two operands hold the
same elements at each position exactly if they are the `same` view.
"""

from collections.abc import Mapping
from math import isclose
from typing import Any, NamedTuple

from opwright import ir
from opwright.compiler.graph import Graph
from opwright.compiler.trace import Call
from opwright.kernels.conv.window import Window
from opwright.kernels.core.views import Shape, compose, same_sizes
from opwright.ops.helpers.rules import axis_of
from opwright.ops.helpers.windows import window_of
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.layout import integers
from opwright.tensors.tensor import Tensor, broadcast_to
from opwright.tensors.tracing import untraced

#: The spatial axes of each.
CONVOLUTIONS = {"conv1d": 1, "conv2d": 2, "conv3d": 3}
#: The floats that are computed in float32. Leaving out a cast between two of them only leaves out a rounding.
NARROW = (ir.f16, ir.bf16, ir.f32)
_ROUNDOFF: dict[object, float] = {ir.f16: 2.0**-11, ir.bf16: 2.0**-8, ir.f32: 2.0**-24, ir.f64: 2.0**-53}
#: How many casts and copies in a row are looked through, which keeps a pass linear.
_MOST_CASTS = 8


class Reduced(NamedTuple):
    """What a reduction was given, in the shape of the view of its result that repeats it."""

    x: Tensor
    #: Counted from the end, and in rising order.
    axes: Shape
    call: Call


def same(a: Any, b: Any) -> bool:
    """Whether two tensors are one view on every call. Unlike `==` on their sizes, it adds no guard."""
    if type(a) is not Tensor or type(b) is not Tensor or a._base is not b._base:
        return False
    return same_sizes((*a.shape, *a._layout.strides, a._offset), (*b.shape, *b._layout.strides, b._offset))


def window_in(arguments: Mapping[str, Any]) -> Window:
    """That of a convolution's call."""
    kernel = arguments["weight"].shape[2:]
    return window_of(len(kernel), kernel, arguments["stride"], arguments["padding"], arguments["dilation"], named=True)


def is_float(x: Any) -> bool:
    return type(x) is Tensor and x.dtype in _ROUNDOFF


def is_close(found: float | None, wanted: float, like: Tensor) -> bool:
    """Whether a constant is the one that is wanted, but for a few roundings to the dtype of `like`."""
    return found is not None and isclose(found, wanted, rel_tol=3 * _ROUNDOFF[like.dtype])


def is_reshape(x: Tensor, result: Tensor) -> bool:
    """Whether `x`, a view of a call's result, has all its elements in the same order."""
    in_order = x._layout.contiguous and result._layout.contiguous
    return same(x, result) or (in_order and same_sizes((x.size,), (result.size,)))


def operands_of(call: Call) -> list[Any]:
    """The arguments in order, with at least those that have no default."""
    return list(call.arguments.values() if call.kwargs else call.args)


def seen_through(view: Tensor, result: Tensor, operand: Any) -> Any:
    """An operand of an elementwise call, viewed as `view` views its result. None if strides cannot express that."""
    if type(operand) is not Tensor:
        return operand
    if operand._layout is not result._layout:
        operand = broadcast_to(operand, result.shape)
    if view._layout is result._layout and view._offset == result._offset:
        return operand
    if not result._layout.contiguous or result._offset or view.size == 0:
        return None
    offset = view._offset // plain_dtype(view.dtype).itemsize
    found = compose(view.shape, view._layout.strides, offset, result.shape, operand._layout.strides)
    return None if found is None else operand._view((view.shape, *found))


def unbroadcast(x: Tensor) -> Tensor:
    """`x` with an extent of 1 on each axis along which it repeats."""
    return x[tuple(slice(None) if stride != 0 else slice(1) for stride in x._layout.strides)]


def vector_along(x: Any, axis: int) -> Tensor | None:
    """The one row of a float tensor that varies along no other axis."""
    if not is_float(x) or x.size == 0:
        return None
    axis %= x.ndim
    if any(stride != 0 for at, stride in enumerate(x._layout.strides) if at != axis):
        return None
    row: Tensor = x[tuple(slice(None) if at == axis else 0 for at in range(x.ndim))]
    return row


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._numbers: dict[object, float] = {}

    def own_operands(self, call: Call) -> list[Any]:
        """Those of an elementwise call, in the shape of its result."""
        return [seen_through(call.results, call.results, x) for x in operands_of(call)]

    def made_by(self, x: Any, *names: str) -> list[Any]:
        """The operands of the elementwise call that made `x`, if it has one of these names. Else an empty list."""
        x = self.uncast(x)
        call = self.graph.origin(x)
        return self._operands(x, call) if call and call.name in names else []

    def either_order(self, x: Any, name: str) -> list[tuple[Any, Any]]:
        """The two operands of a commutative call, both ways round."""
        found = self.made_by(x, name)
        return [(found[0], found[1]), (found[1], found[0])] if found else []

    def uncast(self, x: Any, exact: bool = False) -> Any:
        """`x` before any copies, and casts between floats. With `exact`, only before casts that round nothing."""
        for _ in range(_MOST_CASTS):
            call = self.graph.origin(x)
            if call is None or call.name not in ("cast", "copy") or not is_plain_cast(call, exact):
                break
            if (source := seen_through(x, call.results, operands_of(call)[0])) is None:
                break
            x = source
        return x

    def equal(self, a: Any, b: Any) -> bool:
        return same(self.uncast(a, exact=True), self.uncast(b, exact=True))

    def number(self, x: Any) -> float | None:
        """The value of a Python number, or of a constant that is one number everywhere."""
        if type(x) in (int, float):
            return float(x)
        if type(x) is not Tensor or x.size == 0:
            return None
        x = self.uncast(x, exact=True)
        call = self.graph.origin(x)
        if call and call.name in ("full", "full_like", "zeros", "zeros_like", "ones", "ones_like"):
            value = {"z": 0, "o": 1}[call.name[0]] if call.name[0] != "f" else call.arguments["value"]
            return _rounded(value, x) if type(value) in (int, float) and is_float(x) else None
        if x._region is None or any(stride != 0 for stride in x._layout.strides) or not self.graph.constants.holds(x):
            return None
        key = (x._base, x._offset)
        if key not in self._numbers:
            with untraced():
                self._numbers[key] = float(x[(0,) * x.ndim].item())
        return self._numbers[key]

    def scaled(self, x: Any) -> tuple[Tensor, float] | None:
        """`x` as a tensor times a number, if a product or a quotient made it so."""
        for tensor, other in self.either_order(x, "multiply"):
            if is_float(tensor) and (factor := self.number(other)) is not None:
                return tensor, factor
        found = self.made_by(x, "divide")
        divisor = self.number(found[1]) if found and is_float(found[0]) else None
        return (found[0], 1 / divisor) if divisor else None

    def reduced(self, x: Any, name: str) -> Reduced | None:
        """What was reduced, if `x` repeats the result of this reduction along the axes that it reduced."""
        x = self.uncast(x)
        call = self.graph.origin(x)
        if call is None or call.name != name or x.size == 0:
            return None
        arguments = call.arguments
        source, axis = arguments["x"], arguments["axis"]
        chosen = range(source.ndim) if axis is None else integers("axis", axis)
        axes = tuple(sorted(axis_of(each, source.ndim) - source.ndim for each in chosen))
        if not axes or -axes[0] > x.ndim:
            return None
        if any(x._layout.strides[at] != 0 or not same_sizes((x.shape[at],), (source.shape[at],)) for at in axes):
            return None
        firsts = source[tuple(0 if at in axes else slice(None) for at in range(-source.ndim, 0))]
        if (found := seen_through(x, call.results.reshape(firsts.shape), firsts)) is None:
            return None
        strides = [(source if at in axes else found)._layout.strides[at] for at in range(-x.ndim, 0)]
        return Reduced(found._view((x.shape, tuple(strides), 0)), axes, call)

    def is_sole(self, x: Tensor) -> bool:
        """Whether one call reads the value that `x` views, so that it is dead once that call is replaced."""
        return len(self.graph.readers(x)) == 1

    def _operands(self, x: Tensor, call: Call) -> list[Any]:
        found = [seen_through(x, call.results, operand) for operand in operands_of(call)]
        return [] if any(each is None for each in found) else found


def is_plain_cast(call: Call, exact: bool = False) -> bool:
    """Whether a call of `cast` or `copy` keeps the dtype, or rounds to nearest between two `NARROW` floats."""
    source, *options = operands_of(call)
    dtype = call.results.dtype
    if source.dtype is dtype:
        return isinstance(dtype, ir.DType)
    return source.dtype in NARROW and dtype in NARROW and "zero" not in options[1:] and (dtype is ir.f32 or not exact)


def _rounded(value: float, like: Tensor) -> float | None:
    """A number as `like` holds it. One of 16 bits is known only if it is among the few that need no rounding."""
    if like.dtype in (ir.f32, ir.f64):
        return float(value) if like.dtype is ir.f64 else ir.types.to_float32(value)
    return float(value) if abs(value) in (0, 0.5, 1, 2, 3, float("inf")) else None
