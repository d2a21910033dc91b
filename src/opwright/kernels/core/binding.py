"""Binding: turning a planned operand's buffers and sizes into a kernel's arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from opwright import ir
from opwright.ir import Int
from opwright.ir.types import to_float32
from opwright.kernels.core.launch import Arguments
from opwright.kernels.core.views import Shape
from opwright.sizes import computed


class Bindable:
    """A dataclass with a shape. Its bound copy has kernel arguments in place of buffers and run-time sizes."""

    shape: tuple[Any, ...]

    def _bound_fields(self, arguments: Arguments) -> dict[str, Any]:
        """The fields, besides the shape, that differ in the bound copy."""
        return {}


_Bound = TypeVar("_Bound", bound=Bindable)


def bind(source: _Bound, arguments: Arguments) -> _Bound:
    """The bound copy. A source that is read in several places of a kernel is bound once."""
    if source not in arguments.bound:
        shape = bind_shape(source.shape, arguments)
        fields = source._bound_fields(arguments)
        arguments.bound[source] = replace(source, shape=shape, **fields)  # type: ignore[type-var]
    return arguments.bound[source]  # type: ignore[no-any-return]


def bind_shape(shape: Shape, arguments: Arguments) -> tuple[Int, ...]:
    """Equal shapes share their arguments. The outermost leading extent above 1 always stays a run-time value."""
    if shape not in arguments.bound:
        outermost = next((axis for axis, extent in enumerate(shape[:-1]) if extent > 1), -1)
        arguments.bound[shape] = tuple(arguments.size(extent, axis == outermost) for axis, extent in enumerate(shape))
    return arguments.bound[shape]  # type: ignore[no-any-return]


def bind_operands(operands: Sequence[Any], arguments: Arguments) -> tuple[Any, ...]:
    """Bind a formula's operands. An int is a size, a float a run-time number, and anything else a constant."""

    def bound(operand: Any) -> Any:
        if isinstance(operand, Bindable):
            return bind(operand, arguments)
        if operand.__class__ is int:
            return arguments.size(operand)
        return arguments.number(computed(to_float32, operand), ir.f32) if operand.__class__ is float else operand

    return tuple(map(bound, operands))
