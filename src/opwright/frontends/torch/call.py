"""Calls a compiled function on PyTorch's tensors. All of this runs on every call, so it is kept short."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opwright as ow
from opwright.frontends.torch import memory, nodes
from opwright.frontends.torch.weights import is_followed, resident
from opwright.interchange.borrowing import Borrowing

_MOST_REPLAYS = 256
#: A plan depends on these bits of an address.
_ALIGNMENT_BITS = 15


class Output:
    """How a result lies in memory. The compiled function gives it row-major, with its axes in that order."""

    def __init__(self, fake: Tensor) -> None:
        self.dtype = fake.dtype
        self.place = fake.device
        self._order = nodes.axis_order(fake)
        self._inverse = [self._order.index(axis) for axis in range(fake.ndim)]
        self._strides = [stride if type(stride) is int else None for stride in fake.stride()]

    def geometry(self, stored: Sequence[int]) -> tuple[list[int], list[int]]:
        """PyTorch's shape and strides, from the compiled function's shape."""
        shape = [stored[at] for at in self._inverse]
        dense = memory.dense_strides(shape, self._order)
        # An axis of one element may have any stride, from which PyTorch guesses at a memory format.
        return shape, [own if n == 1 and own is not None else step for n, own, step in zip(shape, self._strides, dense)]


class _Replay(NamedTuple):
    launch: Callable[[list[int]], None]
    #: Each result's shape, strides and dtype.
    results: list[tuple[list[int], list[int], torch.dtype]]


class Call:
    """If the device is where PyTorch has the tensors, kernels work in PyTorch's memory. Else the tensors are copied."""

    def __init__(
        self,
        compiled: Borrowing,
        device: ow.Device,
        place: torch.device,
        is_weight: Sequence[bool],
        outputs: Sequence[Output],
    ) -> None:
        self._compiled = compiled
        self._device = device
        self._place = place
        self._is_weight = is_weight
        self._outputs = outputs
        self._shares = device is memory.device_of(place)
        self._elsewhere = [(at, each.place) for at, each in enumerate(outputs) if each.place != place]
        self._replays: dict[object, _Replay | None] = {}

    def __call__(self, args: list[Any]) -> list[Tensor]:
        if not self._shares:
            return self._copying(args)
        key: list[object] = []
        addresses = []
        for at, x in enumerate(args):
            if isinstance(x, Tensor):
                if x.device != self._place:  # such as a number on the CPU beside tensors on a GPU
                    x = args[at] = x.to(self._place)
                    memory.take_over(self._place)
                addresses.append(address := memory.address(x))
                key += (x.shape, x.stride(), address & _ALIGNMENT_BITS)
            else:
                key.append(x if type(x) is int else repr(x))
        replay = self._replays.get(tuple(key)) or self._prepare(tuple(key), args)
        if replay is None:
            return self._copying(args)
        place = self._place
        # PyTorch allocates the results, so that its rules for streams hold for them and freeing them never waits.
        results = [torch.empty_strided(*geometry, dtype=dtype, device=place) for *geometry, dtype in replay.results]
        replay.launch([*addresses, *map(Tensor.data_ptr, results)])
        if self._elsewhere:
            memory.hand_back(place)
            for at, wanted in self._elsewhere:
                results[at] = results[at].to(wanted)
        return results

    def _prepare(self, key: object, args: Sequence[Any]) -> _Replay | None:
        if key not in self._replays:
            if len(self._replays) >= _MOST_REPLAYS:
                self._replays = dict(list(self._replays.items())[_MOST_REPLAYS // 8 :])
            found = self._compiled.on_addresses(*[memory.shared(x) if isinstance(x, Tensor) else x for x in args])
            self._replays[key] = found and _Replay(
                found.launch, [(*each.geometry(shape), each.dtype) for each, shape in zip(self._outputs, found.shapes)]
            )
        return self._replays.get(key)

    def _copying(self, args: Sequence[Any]) -> list[Tensor]:
        arguments = [*map(self._on_device, args, self._is_weight)]
        pairs = zip(self._outputs, self._compiled(*arguments))
        return [memory.to_torch(x, each.dtype, each.place, *each.geometry(x.shape)) for each, x in pairs]

    def _on_device(self, x: Any, is_weight: bool) -> Any:
        if not isinstance(x, Tensor):
            return x
        return resident(self._device, x) if is_weight or is_followed(x) else memory.on(self._device, x)
