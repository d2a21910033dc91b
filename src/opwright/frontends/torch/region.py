"""A part of an ATen graph that runs as one compiled function, on PyTorch's tensors."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

import opwright as ow
from opwright.frontends.torch import memory, nodes
from opwright.frontends.torch.call import Call, Output
from opwright.frontends.torch.interpreter import Interpreter
from opwright.frontends.torch.options import Options
from opwright.frontends.torch.weights import Freezer, resident
from opwright.interchange.borrowing import Borrowing

_HALF = (torch.float16, torch.bfloat16)


class _Function(NamedTuple):
    call: Call
    #: The positions of the region's inputs that it takes. It closes over the others, or reads them from shapes.
    arguments: list[int]


class Region:
    def __init__(
        self,
        inputs: Sequence[Node],
        body: Sequence[Node],
        outputs: Sequence[Node],
        weights: Collection[Node],
        options: Options,
    ) -> None:
        """`weights` are the inputs that seldom change. With `options.freeze` they are constants while they do not."""
        self._inputs = inputs
        self._body = body
        self._outputs = outputs
        self._options = options
        fakes = [x for node in (*inputs, *body) for x in nodes.tensors(node)]
        self._gpus = list(dict.fromkeys(x.device for x in fakes if x.is_cuda))
        self._place = self._gpus[0] if self._gpus else torch.device("cpu")
        self._device = options.device or memory.device_of(self._place)
        self._precision = options.precision or ("fast" if any(x.dtype in _HALF for x in fakes) else "accurate")
        self._is_random = any((found := nodes.translation(node)) and "seed" in found.keywords for node in body)
        self._is_complex = any(x.is_complex() for x in fakes)
        self._is_weight = [node in weights for node in inputs]
        # One with open sizes is never a constant: the next call may bring another view of the same memory.
        self._weights = [at for at, node in enumerate(inputs) if node in weights and not nodes.has_open_sizes(node)]
        self._results = [Output(nodes.value(node)) for node in outputs]
        self._freezer = Freezer[_Function]() if options.freeze and self._weights else None
        self._thawed = self._compile({})

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        if self._is_complex:  # PyTorch may hold a conjugate as a flag on the same memory
            args = tuple(x.resolve_conj() if isinstance(x, torch.Tensor) else x for x in args)
        seed = [torch.randint(1 << 62, (), device=self._place)] if self._is_random else []
        call, positions = self._function(args)
        arguments = [args[at] for at in positions] + seed
        for gpu in self._gpus:
            memory.take_over(gpu)
        try:
            return call(arguments)
        finally:
            for gpu in self._gpus:
                memory.hand_back(gpu)

    def _function(self, args: Sequence[Any]) -> _Function:
        if self._freezer is None:
            return self._thawed
        weights = [args[at] for at in self._weights]
        return self._freezer.frozen(weights, lambda which: self._freeze(args, which)) or self._thawed

    def _freeze(self, args: Sequence[Any], which: list[int]) -> _Function:
        for gpu in self._gpus:
            memory.take_over(gpu)
        positions = [self._weights[at] for at in which]
        return self._compile({self._inputs[at]: resident(self._device, args[at], constant=True) for at in positions})

    def _compile(self, constants: dict[Node, ow.Tensor]) -> _Function:
        tensors = [node for node in self._inputs if node not in constants and nodes.tensors(node)]
        axes = [[nodes.symbol(extent) for extent in nodes.stored_shape(nodes.value(node))] for node in tensors]
        # A number that is also an extent is read from its tensor, so that both are one run-time size.
        places = {name: (node, axis) for node, names in zip(tensors, axes) for axis, name in enumerate(names) if name}
        extents = {node: places[name] for node in self._inputs if (name := nodes.symbol(nodes.value(node))) in places}
        positions = [at for at, node in enumerate(self._inputs) if node not in constants and node not in extents]

        def graph(*args: Any) -> list[ow.Tensor]:
            values: dict[Node, Any] = constants | {self._inputs[at]: x for at, x in zip(positions, args)}
            values |= {node: values[source].shape[axis] for node, (source, axis) in extents.items()}
            interpreter = Interpreter(values, self._device, args[-1] if self._is_random else None)
            return interpreter.run(self._body, self._outputs)

        is_dynamic = bool(places) or len(positions) > len(tensors)
        compiled = Borrowing(graph, self._options.fallback, self._precision, axes if is_dynamic else None)
        is_weight = [*(self._is_weight[at] for at in positions), False]  # the last is the seed
        return _Function(Call(compiled, self._device, self._place, is_weight, self._results), positions)
