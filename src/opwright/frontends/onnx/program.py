"""Runs a graph as compiled segments, with a cut only where the host needs a value from the device.

The cuts are found by tracing. A segment takes every node that it can reach. A node is *blocked* if its translation
asks for the elements of a stand-in, if it must run eagerly, or if it reads a blocked node. Beside its results, a trace
returns an `Exit`, which names the segment that has the blocked nodes. So a replay looks at no node.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from onnx import TensorProto

import opwright as ow
from opwright.frontends.onnx.carrying import OUTSIDE, Varying, is_outside, named_sizes, packed, unpacked, varying
from opwright.frontends.onnx.graph import Graph, Model, Operation, needed
from opwright.frontends.onnx.scope import Blocked, Scope, Tracing, Watcher, is_foldable, next_seed
from opwright.frontends.onnx.values import INTEGERS, Item, Value, is_small
from opwright.runtime.compiled import Compiled
from opwright.runtime.dynamic import Axes


class Program:
    def __init__(
        self, model: Model, graph: Graph, outputs: Sequence[str], axes: Mapping[str, Varying] | None = None
    ) -> None:
        """`axes` names the extents of inputs that are run-time sizes at once. Others become so if they change."""
        self.model = model
        self.outputs = list(outputs)
        self._segments: dict[object, Segment] = {}
        operations = needed(graph.operations, self.outputs)
        given = {name for name in (*graph.inputs, *graph.captured) if not model.is_constant(name)}
        read = [name for name in _reads(operations) if name in given]
        #: What a run must be given.
        self.inputs = given.intersection([*read, *self.outputs])
        self._first = self.segment(operations, read, frozenset(), axes or {})

    def run(self, values: dict[str, Item], watcher: Watcher | None = None) -> list[Item]:
        """`values` has the graph's inputs and what it captures, and is used up."""
        scope = Scope(self.model, values, watcher)
        segment = self._first
        while segment is not None:
            exit = segment.run(values, watcher)
            for operation in exit.eager:
                scope.run(operation)
            for name in exit.dead:
                values.pop(name, None)
            segment = exit.next
        return [scope[name] for name in self.outputs]

    def segment(
        self,
        operations: Sequence[Operation],
        inputs: Sequence[str],
        on_host: frozenset[str],
        sizes: Mapping[str, Varying],
    ) -> "Segment | None":
        """Traces that leave the same work share its segment, and with that its plans."""
        if not operations:
            return None
        key = (tuple(operations), tuple(inputs), on_host)
        if key not in self._segments:
            self._segments[key] = Segment(self, *key)
        self._segments[key].sizes.update(sizes)
        return self._segments[key]


class Exit:
    """What follows a trace of a segment."""

    __slots__ = ("dead", "eager", "names", "next")

    def __init__(self, names: list[str], eager: list[Operation], dead: list[str], next: "Segment | None") -> None:
        #: Of the values that it returns.
        self.names = names
        self.eager = eager
        self.dead = dead
        self.next = next


class _Needs(NamedTuple):
    """Which of a segment's inputs the host reads before the call, and which nodes take a seed."""

    on_host: frozenset[str]
    seeded: Mapping[str, Operation]


class _Retrace(BaseException):
    """A trace has found that the host could have told it more."""

    def __init__(self, needs: _Needs) -> None:
        self.needs = needs


class _Compiled(Compiled[Any, Any]):
    """A segment's function. Its arguments may differ in form from run to run, so their sizes are named for each."""

    def __init__(self, function: Callable[..., Any], segment: "Segment") -> None:
        super().__init__(function, fallback=True, precision=segment.program.model.precision, dynamic=())
        self._inputs = segment.inputs
        self._sizes = segment.sizes

    def _named_sizes(self, args: Sequence[Any]) -> Axes:
        names = [self._sizes.get(name, Varying()) for name in self._inputs]
        return list(chain.from_iterable(map(named_sizes, args, names)))


class Segment:
    def __init__(
        self, program: Program, operations: Sequence[Operation], inputs: Sequence[str], on_host: frozenset[str]
    ) -> None:
        #: Links back are weak, so that a session's memory is freed as soon as it is dropped.
        self.program: Program = weakref.proxy(program)
        self.operations = operations
        self.inputs = inputs
        self.sizes: dict[str, Varying] = {}
        self._prepare(_Needs(on_host, {}))

    def _prepare(self, needs: _Needs) -> None:
        own = weakref.proxy(self)

        def segment(*arguments: Any) -> tuple[Any, ...]:
            return _Walk(own, needs, arguments).finish()

        self._current = needs, _Compiled(segment, self)

    def run(self, values: dict[str, Item], watcher: Watcher | None) -> Exit:
        while True:
            needs, compiled = self._current
            arguments = [
                OUTSIDE if is_outside(values[name]) else packed(values[name], name in needs.on_host)
                for name in self.inputs
            ]
            arguments += [next_seed(each).on(self.program.model.device) for each in needs.seeded.values()]
            try:
                if watcher:
                    watcher(compiled, arguments)
                exit, *results = compiled(*arguments)
            except _Retrace as found:
                self._prepare(found.needs)
            else:
                values.update(zip(exit.names, map(unpacked, results)))
                return exit  # type: ignore[no-any-return]


class _Walk:
    """One trace of a segment."""

    def __init__(self, segment: Segment, needs: _Needs, arguments: Sequence[Any]) -> None:
        self._segment = segment
        self._needs = needs
        self._given = dict(zip([*segment.inputs, *needs.seeded], map(unpacked, arguments)))
        self._scope = Tracing(segment.program.model, dict(self._given))
        #: The blocked nodes: those that run eagerly after this segment, and the rest.
        self._eager: list[Operation] = []
        self._later: list[Operation] = []
        #: The outputs of each.
        self._eager_outputs: set[str] = set()
        self._later_outputs: set[str] = set()
        #: What the host must read.
        self._wanted: set[str] = set()
        #: Shape arithmetic that ran on the device for want of some values, with those *roots* for each output.
        #: The host reads the roots and does it again, which keeps what it knows of the other operands.
        self._arithmetic: list[Operation] = []
        self._roots: dict[str, frozenset[str]] = {}
        pending = list(reversed(segment.operations))
        while pending:
            pending += reversed(self._visit(pending.pop()))

    def _visit(self, operation: Operation) -> Sequence[Operation]:
        values = self._scope.values
        eager = bool(operation.translation and operation.translation.eager)
        if not self._later_outputs.isdisjoint(operation.reads):
            self._postpone(operation)
        elif eager or any(values.get(name) is OUTSIDE for name in operation.inputs):
            self._eager.append(operation)
            self._eager_outputs.update(filter(None, operation.outputs))
        elif not self._eager_outputs.isdisjoint(operation.reads):
            self._postpone(operation)
        else:
            try:
                replacement = self._scope.evaluate(operation, values)
            except Blocked as blocked:
                self._wanted |= self._roots.get(blocked.name, {blocked.name})
                self._postpone(operation)
            else:
                if not replacement and is_foldable(operation):
                    self._note_roots(operation)
                return replacement
        return ()

    def _postpone(self, operation: Operation) -> None:
        self._later.append(operation)
        self._later_outputs.update(filter(None, operation.outputs))

    def _note_roots(self, operation: Operation) -> None:
        items: dict[str, Any] = {name: self._scope[name] for name in (*operation.inputs, *operation.outputs) if name}
        if not all(map(_is_shape_like, items.values())):
            return
        unknown = [name for name in operation.inputs if name and items[name].host is None]
        if unknown and not any(map(self._scope.model.is_constant, unknown)):
            roots = frozenset().union(*(self._roots.get(name, {name}) for name in unknown))
            self._roots.update(dict.fromkeys(filter(None, operation.outputs), roots))
            self._arithmetic.append(operation)

    def finish(self) -> tuple[Any, ...]:
        """The exit, and the values that it names."""
        scope = self._scope
        program = self._segment.program
        if scope.unseeded or not self._wanted.isdisjoint(self._given):
            on_host = self._needs.on_host | (self._wanted & self._given.keys())
            raise _Retrace(_Needs(on_host, {**self._needs.seeded, **scope.unseeded}))
        again = [each for each in self._arithmetic if self._roots[next(filter(None, each.outputs))] <= self._wanted]
        again = needed(again, _reads(self._later))
        later = [*again, *self._later]
        made_later = self._later_outputs.union(*(each.outputs for each in again))
        keys = {each.key for each in later}
        measured = [name for name in scope.measured if name.partition("#")[0] in keys]
        inputs = [name for name in _reads(later) if name not in made_later and not scope.model.is_constant(name)]
        inputs += dict.fromkeys(measured)
        kept = dict.fromkeys([*inputs, *program.outputs])
        names = [
            name
            for name in dict.fromkeys([*kept, *_reads(self._eager)])
            if name in scope.values and name not in self._given
        ]
        dead = [name for name in (*self._given, *names, *self._eager_outputs) if name not in kept]
        on_host = frozenset(self._wanted | self._needs.on_host) & frozenset(inputs)
        following = program.segment(later, inputs, on_host, self._varying(inputs))
        results = [packed(_leaving(scope.values[name], name in program.outputs)) for name in names]
        return Exit(names, self._eager, dead, following), *results

    def _varying(self, names: Iterable[str]) -> dict[str, Varying]:
        """A size that is open here stays open in the next segment."""
        items = {name: self._scope.values.get(name) for name in names}
        return {name: varying(name, x, name in self._wanted) for name, x in items.items() if isinstance(x, Value)}


def _leaving(item: Item, is_output: bool) -> Item:
    """What the host knows leaves without a tensor, which would have to be copied on every run.

    An output is made contiguous here, since an eager copy would need a plan for each shape.
    """
    if not isinstance(item, Value):
        return item
    if item.tensor is None or item.host is not None:
        return Value(item.read(), item.type)
    return Value(ow.copy(item.tensor), item.type) if is_output and not item.tensor._layout.contiguous else item


def _is_shape_like(item: Item) -> bool:
    return isinstance(item, Value) and (item.type in INTEGERS or item.type == TensorProto.BOOL) and is_small(item.shape)


def _reads(operations: Iterable[Operation]) -> list[str]:
    return list(dict.fromkeys(name for operation in operations for name in operation.reads if name))
