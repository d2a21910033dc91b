"""Evaluates nodes on named values, either inside a segment's trace or at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import opwright as ow
from opwright.errors import ArgumentTypeError, Error, ModelError
from opwright.frontends.onnx import bodies, halves
from opwright.frontends.onnx.graph import Model, Operation
from opwright.frontends.onnx.node import Node
from opwright.frontends.onnx.registry import FOLDS
from opwright.frontends.onnx.values import CODED, Array, Item, Map, Value, is_on_host
from opwright.tensors.tracing import untraced

#: Sees each compiled segment and its arguments before it is called.
Watcher = Callable[[Any, Sequence[Any]], None]


class Inline:
    """What a translation returns to have other nodes take its node's place."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.operations = operations


class Blocked(BaseException):
    """The host needs a value that the segment has yet to compute."""

    def __init__(self, name: str) -> None:
        self.name = name


class Scope:
    """Here tensors have values, so the host may read them at any time."""

    def __init__(self, model: Model, values: dict[str, Item], watcher: Watcher | None = None) -> None:
        self.model = model
        self.values = values
        self.watcher = watcher
        #: Where the results of recipes go.
        self._derived = model.constants

    def __getitem__(self, name: str) -> Item:
        if not name:
            return None
        if name in self.values:
            return self.values[name]
        if not self._has_constant(name):
            self._derive(name)
        return self._derived[name] if name in self._derived else self.model.constants[name]

    def run(self, operation: Operation) -> None:
        for each in self.evaluate(operation, self.values):
            self.run(each)

    def evaluate(self, operation: Operation, into: dict[str, Item]) -> Sequence[Operation]:
        """Store a node's outputs, or return the nodes that take its place."""
        node = Node(operation, [self[name] for name in operation.inputs], self)
        try:
            results = _translated(node)
            if isinstance(results, Inline):
                return results.operations
            into.update(_named(node, results))
        except Error as error:
            raise type(error)(f"{operation}: {error}").with_traceback(error.__traceback__) from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{operation} has inputs or attributes that do not fit it: {error!r}") from error
        return ()

    def read(self, name: str, value: Value) -> Array:
        return value.read()

    def measure(self, key: str, compute: Callable[[], Sequence[ow.Tensor]]) -> tuple[Any, ...]:
        counts, *others = compute()
        return counts.numpy(), *others

    def seed(self, operation: Operation) -> ow.Tensor:
        return next_seed(operation).on(self.model.device)

    def _has_constant(self, name: str) -> bool:
        return name in self._derived or name in self.model.constants

    def _derive(self, name: str) -> None:
        """Follow recipes down to the constants. A chain of them may be longer than Python's stack."""
        wanted = [name]
        while wanted:
            operation = self.model.recipes[wanted[-1]]
            missing = [each for each in operation.reads if each and not self._has_constant(each)]
            if missing:
                wanted += missing
            elif not self._has_constant(wanted.pop()):
                self._follow(operation)

    def _follow(self, recipe: Operation) -> None:
        for each in self.evaluate(recipe, self._derived):
            self._follow(each)


class Tracing(Scope):
    """Here tensors are stand-ins, and to read one raises `Blocked`."""

    def __init__(self, model: Model, values: dict[str, Item]) -> None:
        super().__init__(model, values)
        self._derived = {}
        #: The random nodes that lack a seed, by the name that it is to have.
        self.unseeded: dict[str, Operation] = {}
        #: The names of what each `measure` has left for the next segment, by its node's key.
        self.measured: list[str] = []

    def read(self, name: str, value: Value) -> Array:
        if not self.model.is_constant(name):
            raise Blocked(name)
        with untraced():
            constant = Scope(self.model, {})[name]
            assert isinstance(constant, Value)
            return constant.read()

    def measure(self, key: str, compute: Callable[[], Sequence[ow.Tensor]]) -> tuple[Any, ...]:
        if f"{key}.0" not in self.values:
            self.values.update({f"{key}.{at}": Value(x) for at, x in enumerate(compute())})
        found: list[Any] = []
        while f"{key}.{len(found)}" in self.values:
            self.measured.append(f"{key}.{len(found)}")
            found.append(self.values[self.measured[-1]])
        if found[0].host is None:
            raise Blocked(f"{key}.0")
        return found[0].host, *(value.tensor for value in found[1:])

    def seed(self, operation: Operation) -> ow.Tensor:
        seed = self.values.get(operation.key)
        if not isinstance(seed, Value):
            self.unseeded[operation.key] = operation
            raise Blocked(operation.key)
        return seed.on(self.model.device)

    def _follow(self, recipe: Operation) -> None:
        try:
            super()._follow(recipe)
        except Blocked:  # its size depends on data that is constant
            with untraced():
                Scope(self.model, {})[next(filter(None, recipe.outputs))]


def next_seed(operation: Operation) -> Value:
    if "seeds" not in operation.cache:
        given = operation.attributes.get("seed")
        operation.cache["seeds"] = np.random.default_rng(None if given is None else hash(given) % 2**64)
    return Value(np.array(operation.cache["seeds"].integers(2**63)))


def is_foldable(operation: Operation) -> bool:
    return not operation.domain and operation.op_type in FOLDS


def _translated(node: Node) -> Any:
    operation = node.operation
    results = NotImplemented
    if is_foldable(operation) and all(map(is_on_host, node.inputs)):
        with np.errstate(all="ignore"):
            results = FOLDS[operation.op_type](node)
    if results is NotImplemented and operation.translation:
        results = operation.translation.function(node)
    if node.width:
        results = halves.finished(node, results, node.width)
    return Inline(bodies.expansion(node)) if results is NotImplemented else results


def _named(node: Node, results: Any) -> dict[str, Item]:
    names = node.operation.outputs
    results = results if isinstance(results, tuple) else (results,)
    if any(names[len(results) :]):
        raise ModelError(f"it has {len(names)} outputs, and opwright gives {len(results)}")
    how = node.operation.translation
    first = node.inputs[0] if node.inputs else None
    coded = first.type if how and how.keeps_type and isinstance(first, Value) and first.type in CODED else None
    return {name: _item(result, coded) for name, result in zip(names, results) if name}


def _item(result: Any, coded: int | None) -> Item:
    if result is None or isinstance(result, Value | Map):
        return result
    if isinstance(result, list):
        return [_item(each, coded) for each in result]
    if isinstance(result, ow.Tensor):
        return Value(result, coded)
    if isinstance(result, np.ndarray | np.generic):
        return Value(np.asarray(result))
    raise ArgumentTypeError(f"its translation gave a {type(result).__name__}")
