"""Records what a function does to its tensors: the operators that it calls, and the primitives that make up each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, Literal, NamedTuple

from opwright import sizes
from opwright.backends.device import Device
from opwright.compiler.signature import leaves
from opwright.errors import ArgumentError
from opwright.ir import DType, f64
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.sources import Number
from opwright.kernels.core.views import Shape
from opwright.quant.formats import Format
from opwright.tensors.host import require_float64
from opwright.tensors.layout import Layout
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import escaped

Kind = Literal["input", "elementwise", "indexed", "rows", "each", "write", "check", "matmul", "attention", "template"]


class Options(NamedTuple):
    """What only some kinds of node have."""

    #: input: its place among the function's tensors, and the caller's layout.
    position: int = 0
    layout: Layout | None = None
    #: each, write and check: the positions that the formula runs at, and whether the last index may be a vector.
    domain: Shape = ()
    vectors: bool = False
    #: each: about how many elements a position computes.
    work: int = 0
    #: each, write and template: how many operands are targets.
    targets: int = 0
    #: check: the error's text.
    message: str = ""
    #: rows: how often the formula reduces a row.
    reductions: int = 0
    #: attention: whether a query sees no later key.
    causal: bool = False
    #: matmul and attention: whether it was called in the "fast" precision mode.
    fast: bool = False
    #: Its operands are read from memory: nothing that computes them is fused in.
    reads_memory: bool = False


NO_OPTIONS = Options()
_signature_of = lru_cache(256)(inspect.signature)


@dataclass(eq=False)
class Node:
    """One primitive. Its value is row-major, and tensors are views of that; an input's has the caller's strides."""

    kind: Kind
    dtype: DType | Format
    shape: Shape
    device: Device
    #: Tensors and plain values. A write's first are the states that it changes.
    operands: tuple[Any, ...] = ()
    formula: Formula | None = None
    #: The positions of operands whose elements are each read about once, so that computing them in place is free.
    once: tuple[int, ...] = ()
    options: Options = NO_OPTIONS
    #: The operator that made it.
    operator: str = ""
    #: Its index in the trace.
    number: int = 0
    #: The number of the user's call that made it.
    call: int = 0
    #: A token for the trace that made it. A reference to the trace would be a cycle, and delay freeing device memory.
    owner: object = None

    @staticmethod
    def input(position: int, layout: Layout, owner: object = None) -> "Node":
        return Node("input", layout.dtype, layout.shape, layout.device, options=Options(position, layout), owner=owner)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def layout(self) -> Layout:
        return self.options.layout or Layout.of(self.dtype, self.shape, self.device)

    @property
    def targets(self) -> tuple[Tensor, ...]:
        """The states that it changes."""
        return self.operands[: self.options.targets]

    @property
    def has_open_sizes(self) -> bool:
        """Whether a run-time size may change its value."""
        numbers = [*self.shape, *self.options.domain]
        for x in self.operands:
            numbers += (*x.shape, *x._layout.strides, x._offset) if type(x) is Tensor else [getattr(x, "value", x)]
        return sizes.Size in map(type, numbers)

    def tensors(self) -> list[tuple[int, Tensor]]:
        return [(at, operand) for at, operand in enumerate(self.operands) if type(operand) is Tensor]


@dataclass(eq=False)
class Call:
    """A call of an operator, which is a node of the graph that passes work on. See `graph.py`."""

    #: The operator's name. A user's has its module in front, so that it is never taken for one of ours.
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: What it returned: a tensor, or a nest of them.
    results: Any
    #: The primitives that it added. One that an earlier call has too belongs to that call.
    nodes: list[Node]
    #: It counts the user's calls. What a pass puts in place of a call has that call's number.
    number: int
    #: Whether it was made in the "fast" precision mode.
    fast: bool

    @property
    def arguments(self) -> dict[str, Any]:
        """Its tensors and its attributes by name, defaults included."""
        bound = _signature_of(self.function).bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments

    @property
    def inputs(self) -> list[Tensor]:
        return [x for x in leaves((self.args, self.kwargs)) if type(x) is Tensor]

    @property
    def outputs(self) -> list[Tensor]:
        return [x for x in leaves(self.results) if type(x) is Tensor]


@dataclass(frozen=True)
class Distinct:
    """States that one operator writes, which must not alias. A signature cannot tell, so each call checks."""

    operator: str
    #: Each is its position among the function's tensors, or its value if the function closes over it.
    states: Mapping[str, int | Tensor]

    def check(self, tensors: Sequence[Tensor]) -> None:
        names: dict[object, str] = {}
        for name, state in self.states.items():
            x = tensors[state] if isinstance(state, int) else state
            first = names.setdefault((x._base, x._offset), name)
            if first != name and x.size:
                raise ArgumentError(f"{self.operator}: {first} and {name} are the same State, and must be two")


class Trace:
    def __init__(self, fallback: bool = False, moved_to_cpu: Mapping[int, str] | None = None) -> None:
        self.inputs: list[Node] = []
        self.nodes: list[Node] = []
        #: The calls that added nodes.
        self.calls: list[Call] = []
        #: The operator that the user called, while it runs, and the number of that call.
        self.operator = ""
        self.call_number = 0
        #: While a pass works on a call, that call.
        self.replacing: Call | None = None
        #: Whether calls may move to the CPU, and the cause for each that does, by its number.
        self.fallback = fallback
        self.moved_to_cpu = dict(moved_to_cpu or {})
        #: While a call is traced for the CPU instead, the devices that it was meant for. Otherwise None.
        self.intended_devices: list[Device] | None = None
        #: Whether any tensor is used on a device other than its own.
        self.crosses = False
        #: The copies of such tensors that are constants, which are made once.
        self.copies: dict[object, Tensor] = {}
        #: The input node for each such view of a state that the function closes over.
        self.captured: dict[Node, Tensor] = {}
        self.distinct: list[Distinct] = []
        #: For common subexpression elimination: each node, by what it computes.
        self._known: dict[object, Node] = {}
        self._token = object()

    def input(self, layout: Layout) -> Tensor:
        self.inputs.append(Node.input(len(self.inputs), layout, self._token))
        return Tensor(self.inputs[-1], layout)

    def capture(self, view: Tensor) -> Tensor:
        """A stand-in for a view of a state that the function closes over, as if that were an argument."""
        node = Node.input(-1, view._layout, self._token)
        self.captured[node] = view
        return Tensor(node, view._layout)

    def require_distinct(self, states: Mapping[str, Tensor]) -> None:
        def origin(x: Tensor) -> int | Tensor:
            return self.captured.get(x._base, x._base.options.position) if type(x._base) is Node else x

        self.distinct.append(Distinct(self.operator, {name: origin(x) for name, x in states.items()}))

    def add(self, node: Node) -> Tensor:
        """Record a node, unless an equal one is there already. Returns its value."""
        layout = node.layout
        key = self._checked_key(node)
        known = self._known.setdefault(key, node)
        if known is node:
            node.operator = self.operator
            node.call = self.call_number
            node.owner = self._token
            self.append(node)
        return Tensor(known, layout)

    def append(self, node: Node) -> None:
        node.number = len(self.nodes)
        self.nodes.append(node)

    def rewind(self, count: int) -> None:
        """Forget all but the first `count` nodes."""
        for _ in self.nodes[count:]:  # `_known` ends with an entry for each of them
            self._known.popitem()
        del self.nodes[count:]

    def restart(self) -> list[Node]:
        """Empty it for a pass, which appends again what it keeps. Returns the nodes that it had."""
        nodes = self.nodes
        self.nodes = []
        self.calls = []
        self._known = {}
        return nodes

    def _checked_key(self, node: Node) -> object:
        """Validates the operands. A node that touches a state equals no other, since a write may come between."""
        stateful = False
        uses_f64 = node.dtype is f64
        for operand in node.operands:
            if type(operand) is Tensor:
                self.check_owned(operand)
                if operand._layout.device is not node.device:
                    raise two_devices(node.device, operand.device)
                stateful |= operand._layout.mutable
            uses_f64 |= type(operand) in (Tensor, Number) and operand.dtype is f64
        if uses_f64:
            require_float64(node.device)
        return node if stateful else (signature(node), node.device, tuple(map(identity, node.operands)))

    def check_owned(self, tensor: Tensor) -> None:
        if type(tensor._base) is Node and tensor._base.owner is not self._token:
            raise escaped()


def signature(node: Node) -> object:
    """What a node computes, but for its operands."""
    return node.kind, node.dtype.name, node.shape, node.formula and node.formula.key, node.options


def identity(operand: Any) -> object:
    """Equal only for operands that give the same result, which 1 and True, or 0.0 and -0.0, may not."""
    if type(operand) is Tensor:
        return operand._base, operand._layout, operand._offset
    return (operand.dtype.name, sizes.identity(operand.value)) if type(operand) is Number else sizes.identity(operand)


def two_devices(first: Device, second: Device) -> ArgumentError:
    return ArgumentError(f"operands are on both {first} and {second}: move one with .to()")
