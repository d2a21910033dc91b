"""If, Loop, Scan and SequenceMap. The branch that is taken joins its segment. A body is a program of its own."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

import opwright as ow
from opwright.errors import ModelError, require
from opwright.frontends.onnx.graph import Graph
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.operators.sequences import joined, sequence, stacked
from opwright.frontends.onnx.program import Program
from opwright.frontends.onnx.registry import translates
from opwright.frontends.onnx.scope import Inline
from opwright.frontends.onnx.values import Item, Value, numpy_dtype


@translates("If")
def branch(node: Node) -> Inline:
    name = "then_branch" if node.number(0) else "else_branch"
    operation = node.operation
    if name not in operation.cache:
        graph: Graph = node[name]
        if len(graph.outputs) != node.output_count:
            raise ModelError(f"{name} has {len(graph.outputs)} outputs, not {node.output_count}")
        aliases = map(node.scope.model.alias, graph.outputs, operation.outputs)
        operation.cache.setdefault(name, [*graph.operations, *(each for each in aliases if each.outputs[0])])
    return Inline(operation.cache[name])


def _body(node: Node, input_count: int, first_output: int = 0) -> Callable[..., list[Item]]:
    graph: Graph = node["body"]
    scope = node.scope
    if len(graph.inputs) != input_count:
        raise ModelError(f"its body has {len(graph.inputs)} inputs, not {input_count}")
    if "body" not in node.operation.cache:
        node.operation.cache["body"] = Program(scope.model, graph, graph.outputs[first_output:])
    program: Program = node.operation.cache["body"]
    captured = {name: scope[name] for name in graph.captured if name in program.inputs}

    def run(*items: Item) -> list[Item]:
        given = {name: _on_device(item, node) for name, item in zip(graph.inputs, items) if name in program.inputs}
        return program.run(captured | dict(zip(graph.inputs, items)) | given, scope.watcher)

    return run


def _on_device(item: Item, node: Node) -> Item:
    """What changes from step to step is data, so one plan serves all steps."""
    if isinstance(item, Value) and not item.is_text:
        item.on(node.device)
    return item


def _stacked(node: Node, steps: Sequence[Any], output: int, axis: int = 0) -> Value:
    if steps:
        return stacked(steps, node.axis(axis, len(steps[0].shape) + 1), node.device)
    declared = node["body"].output_types[output].tensor_type
    shape = [dim.dim_value for dim in declared.shape.dim]
    shape.insert(axis % (len(shape) + 1), 0)
    return Value(np.zeros(shape, numpy_dtype(declared.elem_type or 1)))


def _keeps_its_condition(body: Graph) -> bool:
    """Whether a loop's body only passes it on. The host then need not wait for any step."""
    copies = {each.outputs[0]: each.inputs[0] for each in body.operations if each.op_type == "Identity"}
    name = body.outputs[0]
    while name in copies:
        name = copies[name]
    return name == body.inputs[1]


@translates("Loop", eager=True)
def loop(node: Node) -> tuple[Item, ...]:
    carried = node.inputs[2:]
    counted = _keeps_its_condition(node["body"])
    body = _body(node, 2 + len(carried), first_output=int(counted))
    going = node.value(1) if node.has(1) else Value(np.array(True))
    scans: list[list[Item]] = [[] for _ in node["body"].outputs[1 + len(carried) :]]
    goes = going.read().item()
    require(node.has(0) or not (counted and goes), "it would never end: it has no trip count, and keeps its condition")
    for step in range(node.integer(0)) if node.has(0) else count():
        if not goes:
            break
        results: list[Any] = body(Value(np.array(step, np.int64)), going, *carried)
        if not counted:
            going = results.pop(0)
            goes = going.read().item()
        carried = results[: len(carried)]
        for scan, result in zip(scans, results[len(carried) :]):
            scan.append(result)
    return *carried, *(_stacked(node, scan, at) for at, scan in enumerate(scans, 1 + len(carried)))


def _scan(node: Node, states: list[Item], inputs: list[ow.Tensor], types: list[int]) -> list[Item]:
    """Each input has its steps along its first axis."""
    body = _body(node, len(states) + len(inputs))
    lengths = [x.shape[0] for x in inputs]
    require(len(set(lengths)) == 1, f"the scanned inputs differ in length: {lengths}")
    backward = node.get("scan_input_directions") or node.get("directions") or [0] * len(inputs)
    scans: list[list[Item]] = [[] for _ in node["body"].outputs[len(states) :]]
    for items in zip(*(x[::-1] if reverse else x for x, reverse in zip(inputs, backward))):
        results = body(*states, *map(Value, items, types))
        states = results[: len(states)]
        for scan, result in zip(scans, results[len(states) :]):
            scan.append(result)
    axes = node.get("scan_output_axes") or [0] * len(scans)
    directions = node.get("scan_output_directions") or [0] * len(scans)
    ordered = [scan[::-1] if reverse else scan for scan, reverse in zip(scans, directions)]
    return [*states, *(_stacked(node, scan, len(states) + at, axes[at]) for at, scan in enumerate(ordered))]


@translates("Scan", since=9, eager=True)
def scan(node: Node) -> tuple[Item, ...]:
    first = len(node.inputs) - node["num_scan_inputs"]
    scanned = range(first, len(node.inputs))
    inputs = []
    for at, given in zip(scanned, node.get("scan_input_axes") or [0] * len(scanned)):
        x = node.tensor(at)
        axis = node.axis(given, x.ndim)
        inputs.append(x.transpose(axis, *range(axis), *range(axis + 1, x.ndim)))
    return tuple(_scan(node, node.inputs[:first], inputs, [node.type(at) for at in scanned]))


@translates("Scan", until=8, eager=True)
def scan_of_batches(node: Node) -> tuple[Item, ...]:
    """Opset 8 has a batch axis in front, and a length for each item. Shorter items' outputs are padded."""
    first = len(node.inputs) - node["num_scan_inputs"]
    scanned = range(first, len(node.inputs))
    batch, longest = node.shape(first)[:2]
    rows = []
    for item, length in enumerate(node.ints(0, [longest] * batch)):
        states: list[Item] = [Value(node.tensor(at)[item], node.type(at)) for at in range(1, first)]
        inputs = [node.tensor(at)[item, :length] for at in scanned]
        results: list[Any] = _scan(node, states, inputs, [node.type(at) for at in scanned])
        for at, steps in enumerate(results[len(states) :], len(states)):
            widths = [(0, longest - length)] + [(0, 0)] * (len(steps.shape) - 1)
            results[at] = Value(ow.pad(steps.on(node.device), widths), steps.type)
        rows.append(results)
    return tuple(joined(list(column), 0, node.device, new_axis=True) for column in zip(*rows))


@translates("SequenceMap", eager=True)
def sequence_map(node: Node) -> tuple[list[Item], ...]:
    body = _body(node, len(node.inputs))
    length = len(sequence(node))
    columns = [items if isinstance(items, list) else [items] * length for items in node.inputs]
    require(all(len(column) == length for column in columns), "the sequences differ in length")
    rows = [body(*items) for items in zip(*columns)]
    return tuple([row[at] for row in rows] for at in range(node.output_count))
