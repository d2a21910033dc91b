"""The graph of named operators, which passes rewrite before fusion.

Its nodes are the calls that the function made, and its edges are tensors. A view is not a node: it is the shape,
strides and offset of the tensor on an edge. So any chain of reshapes, transposes and slices is already one normal form,
which a pass compares with the producer's result.

A call is expanded into primitives when it is traced, since that gives its results' shapes and raises its errors. A pass
replaces a call by calling other operators. Calls that it leaves keep their primitives, so no user's code runs twice.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

from opwright.compiler import constants, placement, primitives
from opwright.compiler.fusion import live
from opwright.compiler.precision import precision
from opwright.compiler.signature import leaves, rebuilt
from opwright.compiler.trace import Call, Node, Trace
from opwright.sizes import typical
from opwright.tensors.tensor import Tensor
from opwright.tensors.tracing import active

#: Gives tensors with the shapes, dtypes and values of a call's results, in any layout. None keeps the call.
Rule = Callable[[Call], Any]


class Graph:
    def __init__(self, trace: Trace, outputs: list[Tensor]) -> None:
        self._trace = trace
        self.outputs = outputs
        self._producers: dict[object, Call] = {}
        self._readers: dict[object, list[Call | None]] = defaultdict(list)
        self._writes_state = any(node.targets for node in trace.nodes)
        self._has_replaced = False
        self.constants = constants.Constants(trace.nodes)
        self._prune()

    @property
    def calls(self) -> list[Call]:
        """In program order. Each is needed for an output or an effect, and equal calls are one."""
        return self._trace.calls

    def producer(self, x: Tensor) -> Call | None:
        """The call whose result `x` views. An argument, a state and a tensor that is closed over have none."""
        return self._producers.get(x._base)

    def origin(self, x: Any) -> Call | None:
        """The producer of `x`, if a rule may compute the same from that call's inputs, at a later place."""
        call = self._producers.get(x._base) if type(x) is Tensor else None
        if call is None or call.number in self._trace.moved_to_cpu or x.device is not x._base.device:
            return None
        return None if self._writes_state and any(each._layout.mutable for each in call.inputs) else call

    def readers(self, x: Tensor) -> list[Call | None]:
        """The calls that read any part of the value that `x` views, as the pass began. None stands for an output."""
        return self._readers.get(x._base, [])

    def put_constants_first(self) -> None:
        """After this, a rule may use any constant at any call."""
        self._trace.nodes.sort(key=lambda node: node not in self.constants)

    def rewrite(self, rule: Rule, names: Collection[str] | None = None) -> None:
        """Offer each call, or each with one of these names, to a rule, in order. By then its inputs are what the rule
        gave for the calls before it.

        The rule runs in the call's precision mode. It is not offered a call that moved to the CPU, writes a state, or
        returns only a part of some value.
        """
        outer = active.trace
        count = len(self._trace.nodes)
        self._has_replaced = False
        try:
            active.trace = self._trace
            self._rewrite(rule, names)
        finally:
            active.trace = outer
            self._trace.replacing = None
        if self._has_replaced or len(self._trace.nodes) != count:
            self._prune()

    def _rewrite(self, rule: Rule, names: Collection[str] | None) -> None:
        trace = self._trace
        ends = {call.nodes[-1]: call for call in trace.calls}
        replaced: dict[object, Node] = {}
        stale: set[Call | None] = set()

        def current(x: Any) -> Any:
            moved = type(x) is Tensor and x._base in replaced
            return Tensor(replaced[x._base], x._layout, x._offset) if moved else x

        for node in trace.restart():
            node.operands = tuple(map(current, node.operands))
            trace.append(node)
            if (call := ends.get(node)) is None:
                continue
            if call in stale:
                call.args, call.kwargs = rebuilt((call.args, call.kwargs), current)
            trace.calls.append(call)
            if (
                (names is None or call.name in names)
                and call.number not in trace.moved_to_cpu
                and _is_replaceable(call)
            ):
                calls, nodes = len(trace.calls), len(trace.nodes)
                for old, new in self._replacements(call, rule).items():
                    replaced[old] = new
                    self._has_replaced = True
                    stale.update(self._readers[old])
                    self._readers[new] += self._readers[old]
                self._note_producers(trace.calls[calls:])
                self.constants.extend(trace.nodes[nodes:])
        self.outputs = [current(x) for x in self.outputs]

    def _replacements(self, call: Call, rule: Rule) -> dict[object, Node]:
        self._trace.replacing = call
        with mode_of(call):
            results = rule(call)
        if results is None:
            return {}
        pairs = zip(call.outputs, (x for x in leaves(results) if type(x) is Tensor), strict=True)
        return {old._base: _stored_as(old, new) for old, new in pairs}

    def _prune(self) -> None:
        trace = self._trace
        needed = set(live(trace.nodes, {x._base for x in self.outputs if isinstance(x._base, Node)}))
        trace.calls = [call for call in trace.calls if not needed.isdisjoint(call.nodes)]
        self._producers.clear()
        self._note_producers(trace.calls)
        self._readers.clear()
        for reader in (*trace.calls, None):
            for base in dict.fromkeys(x._base for x in (reader.inputs if reader else self.outputs)):
                self._readers[base].append(reader)

    def _note_producers(self, calls: list[Call]) -> None:
        for call in calls:
            self._producers.update((x._base, call) for x in call.outputs if x._base in call.nodes)


def record(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a schedule or a primitive as one node of the graph. A rule needs this for what is not an operator."""
    assert active.trace is not None
    return placement.call(active.trace, name, function, args, kwargs)


def again(call: Call, **changes: Any) -> Any:
    """Make a call once more, in its own precision mode, with some of its arguments changed."""
    with mode_of(call):
        return record(call.name, call.function, **call.arguments | changes)


def mode_of(call: Call) -> AbstractContextManager[None]:
    return precision("fast" if call.fast else "accurate")


def _is_replaceable(call: Call) -> bool:
    whole = all(x._base in call.nodes and is_whole(_in_memory_order(x, x)) for x in call.outputs)
    return whole and not any(node.targets for node in call.nodes)


def _in_memory_order(x: Tensor, like: Tensor) -> Tensor:
    """`x` with its axes in the order in which those of `like` lie in memory."""
    strides = like._layout.strides
    return (
        x if like._layout.contiguous else x.transpose(sorted(range(x.ndim), key=lambda axis: -typical(strides[axis])))
    )


def _stored_as(old: Tensor, new: Tensor) -> Node:
    """A node that has the values of `new` in the memory order of `old`, so that every view of `old` fits it."""
    assert (new.shape, new.dtype) == (old.shape, old.dtype)
    new = _in_memory_order(new, old)
    if not is_whole(new):
        new = record("copy", primitives.rearranged, new)
    assert isinstance(new._base, Node)
    return new._base


def is_whole(x: Tensor) -> bool:
    """Whether it is all of a computed value, in the order of its memory."""
    node = x._base
    return isinstance(node, Node) and node.kind != "input" and x._layout.contiguous and x.size == node.size
