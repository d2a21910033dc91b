"""A node as its translation sees it: inputs by position, and attributes by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from onnx import TensorProto

import opwright as ow
from opwright.errors import ArgumentError, ArgumentTypeError, ModelError
from opwright.frontends.onnx import halves
from opwright.frontends.onnx.values import CODED, PLAIN, Array, Item, Value, type_name

if TYPE_CHECKING:
    from opwright.frontends.onnx.graph import Operation
    from opwright.frontends.onnx.scope import Scope

_REQUIRED: Any = object()


class Node:
    """`ints`, `integer`, `floats`, `number`, `array` and `measure` give values on the host.

    If only the device will know such a value, they end the segment by raising, and the translation is called again in
    the next. So a translation has no side effects, and catches no `BaseException`. An integer that changes between
    runs is a run-time size. A float that does so needs a new plan each time: use `tensor` or `operand` where possible.
    """

    def __init__(self, operation: Operation, inputs: list[Item], scope: Scope) -> None:
        self.operation = operation
        self.op_type = operation.op_type
        #: The version of its domain that the model imports.
        self.opset = operation.opset
        #: Each is a `Value`, a list for a sequence, or None.
        self.inputs = inputs
        self.output_count = len(operation.outputs)
        self.device = scope.model.device
        self.scope = scope
        #: In a session of 16 bits, the dtype that its floats are brought to.
        self.width = halves.width(self)
        self._measured = 0

    def __getitem__(self, name: str) -> Any:
        """An attribute that must be there. Strings are `str`, lists are lists, and a tensor is a `Value`."""
        if name not in self.operation.attributes:
            raise ModelError(f"the attribute {name} is missing")
        return self.operation.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute that may be left out."""
        return self.operation.attributes.get(name, default)

    def has(self, at: int) -> bool:
        return at < len(self.inputs) and self.inputs[at] is not None

    def wants(self, at: int) -> bool:
        """Whether the node names this output."""
        return at < self.output_count and bool(self.operation.outputs[at])

    def value(self, at: int) -> Value:
        if not self.has(at):
            raise ModelError(f"input {at} is missing")
        value = self.inputs[at]
        if not isinstance(value, Value):
            raise ArgumentTypeError(f"input {at} must be a tensor, not a sequence")
        return value

    def shape(self, at: int) -> tuple[int, ...]:
        return self.value(at).shape

    def type(self, at: int) -> int:
        """An input's ONNX element type."""
        return self.value(at).type

    def tensor(self, at: int) -> ow.Tensor:
        """An input on the device. For a type in `CODED`, its codes."""
        x = self.value(at).on(self.device)
        return halves.fitted(self, at, x, self.width) if self.width else x

    def optional(self, at: int) -> ow.Tensor | None:
        return self.tensor(at) if self.has(at) else None

    def tensors(self) -> list[ow.Tensor]:
        return [self.tensor(at) for at in range(len(self.inputs))]

    def operand(self, at: int) -> Any:
        """As `tensor`, but a Python number if it has no axes and the host knows it."""
        value = self.value(at)
        if value.host is not None and not value.host.ndim and value.type in PLAIN:
            return halves.fitted_number(value.host.item(), self.width) if self.width else value.host.item()
        return self.tensor(at)

    def known(self, at: int) -> Array | None:
        """An input's elements if the host has them already, as it has those of small constants."""
        value = self.value(at)
        return None if value.has_sizes else value.host

    def array(self, at: int) -> Array:
        """An input's elements on the host. It is an object array if it holds strings or run-time sizes."""
        value = self.value(at)
        return value.host if value.host is not None else self.scope.read(self.operation.inputs[at], value)

    def ints(self, at: int, default: Any = _REQUIRED) -> Any:
        """An input as a flat list of ints and run-time sizes."""
        if not self.has(at) and default is not _REQUIRED:
            return default
        array = self.array(at)
        return array.ravel().tolist() if array.dtype.kind in "iuO" else [int(item) for item in array.flat]

    def floats(self, at: int, default: Any = _REQUIRED) -> Any:
        if not self.has(at) and default is not _REQUIRED:
            return default
        return [float(item) for item in self.array(at).flat]

    def integer(self, at: int, default: Any = _REQUIRED) -> Any:
        """An input of one element, as an int or a run-time size."""
        return default if not self.has(at) and default is not _REQUIRED else _only(at, self.ints(at))

    def number(self, at: int, default: Any = _REQUIRED) -> Any:
        """An input of one element, as the Python bool, int or float that suits its type."""
        if not self.has(at) and default is not _REQUIRED:
            return default
        return _only(at, self.array(at).ravel().tolist())

    def measure(self, compute: Callable[[], Sequence[ow.Tensor]]) -> tuple[Any, ...]:
        """For an output whose size depends on data.

        `compute` returns a small integer tensor, and then any others. They are computed once, and the segment ends. In
        the next, this returns them with the first as an int, or as a flat list if it has axes.
        """
        self._measured += 1
        counts, *others = self.scope.measure(f"{self.operation.key}#{self._measured}", compute)
        return (counts.ravel().tolist() if counts.ndim else counts.item()), *others

    def seed(self) -> ow.Tensor:
        """An int64 with no axes that is new for each node and each run. The attribute `seed` fixes their sequence."""
        return self.scope.seed(self.operation)

    def dtype(self, type: int) -> str:
        """The dtype that holds an ONNX element type. For FLOAT it is the session's, which may have 16 bits."""
        if type in CODED:
            return "uint8" if CODED[type] <= 8 else "uint64"
        if type not in PLAIN:
            raise ArgumentTypeError(f"a device cannot hold a tensor({type_name(type)})")
        return self.scope.model.float_dtype if type == TensorProto.FLOAT else PLAIN[type]

    def upload(self, array: Array) -> ow.Tensor:
        """A table from the host, as a constant on the device."""
        return Value(array).on(self.device)

    def axis(self, axis: int, rank: int) -> int:
        """An axis counted from the front."""
        if not -rank <= axis < rank:
            raise ArgumentError(f"axis {axis} is out of range for {rank} axes")
        return int(axis) % rank


def _only(at: int, items: list[Any]) -> Any:
    if len(items) != 1:
        raise ArgumentError(f"input {at} must have one element, not {len(items)}")
    return items[0]
