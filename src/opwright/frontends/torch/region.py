"""A part of an ATen graph that runs as one compiled function, on PyTorch's tensors."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

import opwright as ow
from opwright.frontends.torch import memory, nodes
from opwright.frontends.torch.interpreter import Interpreter
from opwright.frontends.torch.options import Options
from opwright.frontends.torch.weights import Freezer, resident
from opwright.interchange.borrowing import Borrowing

_HALF = (torch.float16, torch.bfloat16)


class _Function(NamedTuple):
    compiled: Callable[..., list[ow.Tensor]]
    #: The positions of the region's inputs that it takes. It closes over the others.
    arguments: list[int]


class _Output:
    """How a result of the compiled function becomes PyTorch's tensor."""

    def __init__(self, fake: torch.Tensor) -> None:
        self._dtype = fake.dtype
        self._place = fake.device
        self._order = nodes.axis_order(fake)
        self._inverse = [self._order.index(axis) for axis in range(fake.ndim)]
        self._fixed = None
        if all(type(n) is int for n in (*fake.shape, *fake.stride())):
            # An axis of one element may have any stride, from which PyTorch guesses at a memory format.
            dense = memory.dense_strides(fake.shape, self._order)
            self._fixed = (
                fake.shape,
                [own if n == 1 else step for n, own, step in zip(fake.shape, fake.stride(), dense)],
            )

    def __call__(self, x: ow.Tensor) -> torch.Tensor:
        if self._fixed:
            return memory.to_torch(x, self._dtype, self._place, *self._fixed)
        shape = [x.shape[at] for at in self._inverse]
        return memory.to_torch(x, self._dtype, self._place, shape, memory.dense_strides(shape, self._order))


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
        self._is_dynamic = any(isinstance(n, torch.SymInt) for x in fakes for n in x.shape) or not all(
            map(nodes.tensors, inputs)
        )
        self._is_random = any((found := nodes.translation(node)) and "seed" in found.keywords for node in body)
        self._weights = [at for at, node in enumerate(inputs) if node in weights]
        self._is_weight = [node in weights for node in inputs]
        self._results = [_Output(nodes.value(node)) for node in outputs]
        self._freezer = Freezer[_Function]() if options.freeze and self._weights else None
        self._thawed = self._compile({})

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        seed = [torch.randint(1 << 62, (), device=self._place)] if self._is_random else []
        if not self._gpus:
            return self._run(args, seed)
        with memory.in_stream_order(self._gpus):
            return self._run(args, seed)

    def _run(self, args: Sequence[Any], seed: list[torch.Tensor]) -> list[torch.Tensor]:
        function = None
        if self._freezer:
            function = self._freezer.frozen([args[at] for at in self._weights], lambda which: self._freeze(args, which))
        compiled, positions = function or self._thawed
        arguments = [self._argument(args[at], self._is_weight[at]) for at in positions]
        results = compiled(*arguments, *[memory.on(self._device, x) for x in seed])
        return [output(x) for output, x in zip(self._results, results)]

    def _argument(self, x: Any, is_weight: bool) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return resident(self._device, x) if is_weight else memory.on(self._device, x)

    def _freeze(self, args: Sequence[Any], which: list[int]) -> _Function:
        positions = [self._weights[at] for at in which]
        return self._compile({self._inputs[at]: resident(self._device, args[at], constant=True) for at in positions})

    def _compile(self, constants: dict[Node, ow.Tensor]) -> _Function:
        positions = [at for at, node in enumerate(self._inputs) if node not in constants]

        def graph(*args: Any) -> list[ow.Tensor]:
            values = constants | {self._inputs[at]: x for at, x in zip(positions, args)}
            interpreter = Interpreter(values, self._device, args[-1] if self._is_random else None)
            return interpreter.run(self._body, self._outputs)

        compiled = Borrowing(graph, self._options.fallback, self._precision)
        if self._device is memory.device_of(self._place):
            compiled.allocate = memory.allocator(self._place)
        return _Function(compiled, positions)
