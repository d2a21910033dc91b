"""A model's graphs, sorted and checked, with its own functions inlined and a name for each value that is unique."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, defs, helper

import opwright as ow
from opwright.compiler.precision import Mode
from opwright.errors import ModelError
from opwright.frontends.onnx import halves, idioms, registry
from opwright.frontends.onnx.registry import Translation
from opwright.frontends.onnx.values import FLOATS, Item, Value
from opwright.frontends.onnx.weights import Weights

#: How deep subgraphs and calls of functions may lie inside each other.
MOST_NESTING = 24
#: How many nodes the calls of a model's own functions may add.
MOST_INLINED = 1_000_000
_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


@dataclass(eq=False)
class Operation:
    """A node. An input or output that is left out has an empty name."""

    op_type: str
    domain: str
    opset: int
    #: For messages.
    name: str
    #: No other node has it.
    key: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    translation: Translation | None
    #: Its inputs, and what its subgraphs take from outside.
    reads: tuple[str, ...]
    #: These two are kept only where a schema's function body may be needed.
    protos: Mapping[str, Any] = field(default_factory=dict)
    opsets: Mapping[str, int] = field(default_factory=dict)
    #: What its translation or its body has worked out, for later traces.
    cache: dict[Any, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r}"


@dataclass(eq=False)
class Graph:
    inputs: list[str]
    outputs: list[str]
    #: In an order that can run, without those that depend only on constants or that nothing needs.
    operations: list[Operation]
    #: What it takes from the graphs around it, other than constants.
    captured: list[str]
    #: The outputs' TypeProtos.
    output_types: list[Any]


@dataclass(frozen=True)
class Context:
    """Where nodes are being read: the names that they see, and the attributes of the call that they are the body of."""

    names: ChainMap[str, str]
    opsets: Mapping[str, int]
    depth: int = 0
    attributes: Mapping[str, Any] = field(default_factory=dict)


class Settings(NamedTuple):
    device: ow.Device
    #: The dtype in which FLOAT tensors are computed.
    float_dtype: str
    precision: Mode | None


class Model:
    def __init__(
        self, proto: Any, weights: Weights, settings: Settings, stored: Mapping[str, Value] | None = None
    ) -> None:
        """`stored` takes the place of the main graph's initialisers."""
        self.device, self.float_dtype, self.precision = settings
        self.constants: dict[str, Item] = {}
        #: For each value that depends only on constants, the node that makes it. A segment that needs one traces it.
        self.recipes: dict[str, Operation] = {}
        self._weights = weights
        #: The main graph's initialisers, by their names in the file.
        self.stored = self._initialisers(proto.graph) if stored is None else stored
        #: Whether an initialiser is also an input. Another model may then be made from the same `stored`.
        self.has_defaults = any(each.name in self.stored for each in proto.graph.input) or stored is not None
        self._functions = {(_domain(each.domain), each.name, each.overload): each for each in proto.functions}
        self._sizes: dict[tuple[str, str, str], int] = {}
        self._inlined = 0
        self._numbers = count()
        self._unsupported: dict[str, list[str]] = defaultdict(list)
        self.graph = self._graph(proto.graph, Context(ChainMap(), opsets_of(proto)), self.stored)
        self._refuse_unsupported()
        #: For each input's name in the file, the unique one.
        self.inputs = {name.rpartition("@")[0]: name for name in self.graph.inputs}
        if self.float_dtype != "float32":
            self._restore_output_types()

    def body(self, function: Any, call: Operation, attributes: Mapping[str, Any]) -> list[Operation]:
        """The nodes that a schema's function puts in place of a call."""
        context = Context(ChainMap(), {**call.opsets, **opsets_of(function)}, 0, attributes)
        operations = self._inline(function, call.inputs, call.outputs, context)
        self._refuse_unsupported()
        for operation in operations:
            operation.name = f"{operation.name} in {call.op_type} {call.name}"
        return operations

    def alias(self, source: str, target: str) -> Operation:
        same = registry.find("", "Identity", 1)
        return Operation("Identity", "", 1, target, self._unique(""), (source,), (target,), {}, same, (source,))

    def _restore_output_types(self) -> None:
        graph = self.graph
        for at, declared in enumerate(graph.output_types):
            while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
                declared = getattr(declared, kind).elem_type
            if (element := declared.tensor_type.elem_type) in FLOATS or kind is None:
                alias = self.alias(graph.outputs[at], self._unique(""))
                how = Translation(halves.as_declared)
                graph.operations.append(replace(alias, op_type="Output", translation=how, attributes={"to": element}))
                graph.outputs[at] = alias.outputs[0]

    @cached_property
    def readers(self) -> Counter[object]:
        """How often each name is read, and each constant by its `id`, since one may have several names."""
        read = [*self.graph.outputs, *_reads([*self.graph.operations, *set(self.recipes.values())])]
        return Counter([*read, *(id(self.constants[name]) for name in read if name in self.constants)])

    def is_constant(self, name: str) -> bool:
        return name in self.constants or name in self.recipes

    def _unique(self, name: str) -> str:
        return f"{name}@{next(self._numbers)}"

    def _define(self, name: str, context: Context) -> str:
        if not name:
            return ""
        if name in context.names.maps[0]:
            raise ModelError(f"the value {name!r} is defined twice")
        context.names[name] = self._unique(name)
        return context.names[name]

    def _initialisers(self, graph: Any) -> dict[str, Value]:
        dense = {each.name: self._weights.dense(each) for each in graph.initializer}
        return dense | {each.values.name: self._weights.sparse(each) for each in graph.sparse_initializer}

    def _graph(self, proto: Any, outer: Context, stored: Mapping[str, Value]) -> Graph:
        context = replace(outer, names=outer.names.new_child(), depth=_deeper(outer.depth))
        inputs = [self._define(each.name, context) for each in proto.input if each.name not in stored]
        for name, value in stored.items():
            self.constants[self._define(name, context)] = value
        operations = self._operations(proto.node, context)
        outputs = [_resolve(each.name, context, f"the graph {proto.name!r} returns") for each in proto.output]
        operations = needed(operations, outputs)
        own = {"", *inputs, *(name for operation in operations for name in operation.outputs)}
        read = dict.fromkeys([*(name for operation in operations for name in operation.reads), *outputs])
        captured = [name for name in read if name not in own and not self.is_constant(name)]
        return Graph(inputs, outputs, operations, captured, [_copy(each.type) for each in proto.output])

    def _operations(self, nodes: Sequence[Any], context: Context) -> list[Operation]:
        outputs = [tuple(self._define(name, context) for name in node.output) for node in nodes]
        operations = [each for node, names in zip(nodes, outputs) for each in self._read(node, names, context)]
        idioms.restore_atan2(operations, self.constants)
        return [operation for operation in _sorted(operations) if not self._set_aside(operation)]

    def _set_aside(self, operation: Operation) -> bool:
        """Make it a recipe if it depends only on constants."""
        how = operation.translation
        if how is None or how.eager or how.random or operation.op_type == "If":
            return False
        if not all(self.is_constant(name) for name in operation.reads if name):
            return False
        self.recipes.update({name: operation for name in operation.outputs if name})
        return True

    def _read(self, node: Any, outputs: tuple[str, ...], context: Context) -> list[Operation]:
        domain = _domain(node.domain)
        name = node.name or next(iter(node.output), "")
        inputs = tuple(each and _resolve(each, context, f"{node.op_type} node {name!r} reads") for each in node.input)
        protos = _attribute_protos(node, context)
        opset = context.opsets.get(domain)
        translation = registry.find(domain, node.op_type, opset or 1)
        key = (domain, node.op_type, node.overload)
        if key in self._functions and (translation is None or registry.schema_of(*key[:2], opset or 1) is None):
            return self._call(key, inputs, outputs, protos, context)
        operator = f"{domain}{'.' * bool(domain)}{node.op_type}"
        if opset is None:
            self._unsupported[f"{operator} (the model does not import its domain)"].append(name)
            return []
        attributes = {label: self._attribute(each, context) for label, each in protos.items()}
        if (domain, node.op_type) == ("", "Constant"):
            self._constant(name, outputs, attributes)
            return []
        captured = [each for graph in attributes.values() if isinstance(graph, Graph) for each in graph.captured]
        operation = Operation(
            node.op_type, domain, opset, name, self._unique(""), inputs, outputs, attributes, translation,
            (*inputs, *captured),
        )  # fmt: skip
        if registry.has_body(domain, node.op_type, opset):
            operation.protos = {label: _copy(each) for label, each in protos.items()}
            operation.opsets = context.opsets
        elif translation is None:
            self._unsupported[f"{operator} (opset {opset}{_range_hint(domain, opset)})"].append(name)
        if translation and opset <= defs.onnx_opset_version():  # an older onnx lacks its schema
            _check_against_schema(operation)
        return [operation]

    def _constant(self, name: str, outputs: tuple[str, ...], attributes: Mapping[str, Any]) -> None:
        if len(outputs) != 1 or len(attributes) != 1:
            raise ModelError(f"Constant node {name!r} must have one attribute and one output")
        ((label, value),) = attributes.items()
        if not isinstance(value, Value):
            dtype = _CONSTANT_DTYPES.get(label.removeprefix("value_").removesuffix("s"))
            if dtype is None:
                raise ModelError(f"Constant node {name!r} has no tensor in its attribute {label}")
            value = Value(np.array(value, dtype))
        self.constants[outputs[0]] = value

    def _attribute(self, proto: Any, context: Context) -> Any:
        if proto.type == AttributeProto.GRAPH:
            return self._graph(proto.g, context, self._initialisers(proto.g))
        if proto.type == AttributeProto.TENSOR:
            return self._weights.dense(proto.t)
        if proto.type == AttributeProto.TENSORS:
            return [self._weights.dense(each) for each in proto.tensors]
        if proto.type == AttributeProto.SPARSE_TENSOR:
            return self._weights.sparse(proto.sparse_tensor)
        if proto.type == AttributeProto.STRING:
            return proto.s.decode(errors="replace")
        if proto.type == AttributeProto.STRINGS:
            return [each.decode(errors="replace") for each in proto.strings]
        return helper.get_attribute_value(proto)

    def _call(
        self, key: tuple[str, str, str], inputs: Sequence[str], outputs: Sequence[str], given: Any, outer: Context
    ) -> list[Operation]:
        function = self._functions[key]
        if self._inlined + self._size(key, outer.depth) > MOST_INLINED:
            raise ModelError(f"the calls of the model's functions come to more than {MOST_INLINED:,} nodes")
        self._inlined += len(function.node)
        attributes = {each.name: each for each in function.attribute_proto} | given
        context = Context(ChainMap(), {**outer.opsets, **opsets_of(function)}, _deeper(outer.depth), attributes)
        return self._inline(function, inputs, outputs, context)

    def _size(self, key: tuple[str, str, str], depth: int) -> int:
        """How many nodes a function comes to. One that calls itself passes the limit on nesting."""
        if key not in self._sizes:
            self._sizes[key] = self._count(self._functions[key].node, _deeper(depth))
        return self._sizes[key]

    def _count(self, nodes: Sequence[Any], depth: int) -> int:
        keys = [(_domain(node.domain), node.op_type, node.overload) for node in nodes]
        graphs = [each.g for node in nodes for each in node.attribute if each.type == AttributeProto.GRAPH]
        called = sum(self._size(key, depth) for key in keys if key in self._functions)
        return len(nodes) + called + sum(self._count(graph.node, _deeper(depth)) for graph in graphs)

    def _inline(
        self, function: Any, inputs: Sequence[str], outputs: Sequence[str], context: Context
    ) -> list[Operation]:
        context.names.update(dict.fromkeys(function.input, "") | dict(zip(function.input, inputs)))
        operations = self._operations(function.node, context)
        pairs = [(formal, actual) for formal, actual in zip(function.output, outputs) if actual]
        results = [_resolve(formal, context, f"the function {function.name!r} returns") for formal, _ in pairs]
        return [*needed(operations, results), *map(self.alias, results, [actual for _, actual in pairs])]

    def _refuse_unsupported(self) -> None:
        found = self._unsupported
        self._unsupported = defaultdict(list)
        if found:
            lines = [f"{operator}: {', '.join(map(repr, names))}" for operator, names in sorted(found.items())]
            raise ModelError(f"the model has operators that opwright does not support: {'; '.join(lines)}")


def _reads(operations: Iterable[Operation]) -> Iterator[str]:
    for operation in operations:
        yield from operation.inputs
        for graph in operation.attributes.values():
            if isinstance(graph, Graph):
                yield from (*graph.outputs, *_reads(graph.operations))


def opsets_of(proto: Any) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in proto.opset_import}


def _range_hint(domain: str, opset: int) -> str:
    covered = domain or registry.OLDEST_OPSET <= opset <= registry.NEWEST_OPSET
    return "" if covered else f", outside {registry.OLDEST_OPSET} to {registry.NEWEST_OPSET}"


def _check_against_schema(operation: Operation) -> None:
    operator = (operation.domain, operation.op_type, operation.opset)
    schema = registry.schema_of(*operator)
    if schema and not schema.min_input <= len(operation.inputs) <= schema.max_input:
        bound = (
            f"at most {schema.max_input}" if operation.inputs[schema.max_input :] else f"at least {schema.min_input}"
        )
        raise ModelError(
            f"{operation} has {len(operation.inputs)} inputs, and takes {bound} in opset {operation.opset}"
        )
    if missing := [name for name in registry.required_attributes(*operator) if name not in operation.attributes]:
        raise ModelError(f"{operation} lacks the attribute {missing[0]}")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _copy(proto: Any) -> Any:
    """A part of a message keeps all of it in memory, and a copy does not."""
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def _deeper(depth: int) -> int:
    if depth > MOST_NESTING:
        raise ModelError(
            f"subgraphs and functions are nested more than {MOST_NESTING} deep, or a function calls itself"
        )
    return depth + 1


def _resolve(name: str, context: Context, reader: str) -> str:
    try:
        return context.names[name]
    except KeyError:
        raise ModelError(f"{reader} {name!r}, which nothing defines") from None


def _attribute_protos(node: Any, context: Context) -> dict[str, Any]:
    found = {
        each.name: context.attributes.get(each.ref_attr_name) if each.ref_attr_name else each for each in node.attribute
    }
    return {name: each for name, each in found.items() if each is not None and each.type != AttributeProto.UNDEFINED}


def _sorted(operations: Sequence[Operation]) -> list[Operation]:
    """A topological order, which is the given one if that is one."""
    makers = {name: operation for operation in operations for name in operation.outputs if name}
    placed: dict[Operation, None] = {}
    for root in operations:
        path = {} if root in placed else {root: iter(root.reads)}
        while path:
            operation = next(reversed(path))
            maker = next(
                (makers[name] for name in path[operation] if name in makers and makers[name] not in placed), None
            )
            if maker is None:
                placed[path.popitem()[0]] = None
            elif maker in path:
                cycle = list(path)[list(path).index(maker) :]
                raise ModelError(f"the graph has a cycle of {len(cycle)} nodes: {', '.join(map(str, cycle[:8]))}")
            else:
                path[maker] = iter(maker.reads)
    return list(placed)


def needed(operations: Sequence[Operation], outputs: Iterable[str]) -> list[Operation]:
    wanted = set(outputs)
    kept = []
    for operation in reversed(operations):
        if any(name and name in wanted for name in operation.outputs):
            wanted.update(operation.reads)
            kept.append(operation)
    return kept[::-1]
