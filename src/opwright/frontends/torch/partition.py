"""Cuts an ATen graph into regions, which opwright compiles, and the nodes between them, which the host runs.

A node goes to the earliest stage in which its operands are ready. Views and arithmetic on sizes belong to no stage:
they are repeated wherever they are needed. So a result that is a view is made by PyTorch, and aliases what it should.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from opwright.errors import ArgumentError, FallbackWarning, warn
from opwright.frontends.torch import host, nodes
from opwright.frontends.torch.interpreter import Untranslatable
from opwright.frontends.torch.options import Options
from opwright.frontends.torch.region import Region


class Partitioned:
    """A graph as a function of the list of its inputs. It is cut when first called, and if a translation fails."""

    def __init__(self, module: GraphModule, graph: Graph, weights: Collection[Node], options: Options) -> None:
        """`module` holds the graph's constants."""
        self._boxed_call = True  # on the instance, from where AOTAutograd's wrappers copy it
        self._module = module
        self._graph = graph
        self._weights = {*weights, *(node for node in graph.find_nodes(op="get_attr") if nodes.tensors(node))}
        self._options = options
        #: The nodes that PyTorch must compute, each with what a message says of it.
        self._lacking = {node: found for node in graph.nodes if (found := _lack(node))}
        self._function: Callable[..., Any] | None = None

    def __call__(self, args: list[Any]) -> Any:
        while True:
            if self._function is None:
                self._report()
                self._function = _Cut(self._module, self._graph, self._lacking, self._weights, self._options).function
            try:
                results = self._function(*args)
            except Untranslatable as failure:
                self._lacking[failure.node] = f"{failure.node.target} ({failure.reason})"
                self._function = None
            else:
                args.clear()
                return results

    def _report(self) -> None:
        names = list(dict.fromkeys(name for node, name in self._lacking.items() if not nodes.is_view(node)))
        if names and not self._options.fallback:
            raise ArgumentError(
                f"opwright has no translation of {', '.join(names)}, and the option 'fallback' is False"
            )
        for name in names:
            if name not in warned:
                warned.add(name)
                warn(f"opwright has no translation of {name}, which runs in PyTorch", FallbackWarning)


#: What a warning has named already.
warned: set[str] = set()
#: PyTorch's wrappers of an operator that has effects, and which of their arguments that operator is.
_WRAPPED = {"with_effects": 1, "auto_functionalized": 0, "auto_functionalized_v2": 0}


def _lack(node: Node) -> str:
    if node.op != "call_function" or node.target is operator.getitem or nodes.is_arithmetic(node) or host.step(node):
        return ""
    target = node.args[_WRAPPED[str(node.target)]] if str(node.target) in _WRAPPED else node.target
    name = str(target if hasattr(target, "namespace") else getattr(target, "__name__", target))
    if obstacle := next(filter(None, map(nodes.obstacle, nodes.touched(node))), ""):
        return f"{name} (on {obstacle})"
    if node.kwargs.get("generator") is not None:
        return f"{name} (with a generator)"
    if nodes.translation(node):
        return ""
    return f"{name} (on complex numbers)" if any(x.is_complex() for x in nodes.touched(node)) else name


class _Cut:
    def __init__(
        self, module: GraphModule, graph: Graph, lacking: Collection[Node], weights: set[Node], options: Options
    ) -> None:
        self._order = {node: at for at, node in enumerate(graph.nodes)}
        self._weights = weights
        self._options = options
        #: A stage's region runs first, and then its nodes on the host.
        self._stage: dict[Node, int] = {}
        self._on_host: dict[Node, None] = {}
        self._floating: set[Node] = set()
        self._assign(lacking)
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._emit()
        self.function: Callable[..., Any] = GraphModule(module, self._graph).forward

    def _assign(self, lacking: Collection[Node]) -> None:
        #: The first stage whose region can read each value.
        ready: dict[Node, int] = {}
        last_host_stage = -1
        for node in self._order:
            operands = node.all_input_nodes
            is_item = node.target is operator.getitem
            ready[node] = stage = max((ready[each] for each in operands), default=0)
            if node.op != "call_function" or node in lacking or host.step(node) or self._is_host_item(node):
                after = max((self._stage[each] for each in operands), default=-1)
                # The host's nodes keep their order, since some have effects.
                stage = -1 if node.op == "get_attr" else max(after, last_host_stage)
                last_host_stage = max(stage, last_host_stage)
                ready[node] = stage + 1
                self._on_host[node] = None
            elif nodes.is_arithmetic(node) or nodes.is_view(node):
                self._floating.add(node)
                stage = max((self._stage[each] for each in operands), default=-1)
            elif is_item:
                stage = self._stage[node.args[0]]
            self._stage[node] = stage

    def _is_host_item(self, node: Node) -> bool:
        return node.target is operator.getitem and node.args[0] in self._on_host

    def _emit(self) -> None:
        stages = range(max(self._stage.values()) + 1)
        #: The values that each stage's region must give. Later stages say what they need of earlier ones.
        exports: defaultdict[int, dict[Node, None]] = defaultdict(dict)
        self._export((each for node in self._on_host for each in node.all_input_nodes), exports)
        regions = {}
        for stage in reversed(stages):
            inputs, body = self._reached(exports[stage], stage)
            self._export(inputs, exports)
            regions[stage] = (inputs, body, list(exports[stage]))
        on_host = defaultdict(list)
        for node in self._on_host:
            on_host[self._stage[node] if node.op != "output" else len(stages)].append(node)
        for stage in range(-1, len(stages) + 1):
            if exports[stage]:
                self._call_region(*regions[stage])
            for node in on_host[stage]:
                self._copy(node)

    def _export(self, needed: Iterable[Node], exports: defaultdict[int, dict[Node, None]]) -> None:
        for node in needed:
            if node in self._floating:
                self._export(node.all_input_nodes, exports)
            elif node not in self._on_host:
                exports[self._stage[node]][node] = None

    def _reached(self, outputs: Iterable[Node], stage: int) -> tuple[list[Node], list[Node]]:
        """The inputs and the nodes of the region that gives these values."""
        inputs: set[Node] = set()
        body: set[Node] = set()
        pending = list(outputs)
        while pending:
            node = pending.pop()
            if node in self._on_host or (node not in self._floating and self._stage[node] != stage):
                inputs.add(node)
            elif node not in body:
                body.add(node)
                pending += node.all_input_nodes
        return sorted(inputs, key=self._order.__getitem__), sorted(body, key=self._order.__getitem__)

    def _call_region(self, inputs: Sequence[Node], body: Sequence[Node], outputs: Sequence[Node]) -> None:
        region = Region(inputs, body, outputs, self._weights, self._options)
        results = self._graph.call_function(_named(region), tuple(map(self._copy, inputs)))
        for at, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, at))

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            copy = self._copies[node] = self._graph.node_copy(node, self._copy)
            copy.meta = {}
            if (step := host.step(node)) and step is not node.target:
                copy.target = _named(lambda *args, **kwargs: step(self._options, *args, **kwargs))
        return self._copies[node]


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, which FX can put in the code that it generates."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return run
