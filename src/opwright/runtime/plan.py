"""A traced function, ready to replay on its device."""

import copy
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opwright.backends.device import Device, Program, Region, Slot, Step
from opwright.compiler import arena
from opwright.compiler.arena import Span
from opwright.compiler.constants import bytes_of
from opwright.compiler.fusion import Fused
from opwright.compiler.lowering import fuse_and_lower, is_external, launches_of
from opwright.compiler.placement import NoRoom
from opwright.compiler.trace import Node
from opwright.errors import OutOfMemoryError
from opwright.kernels.core.launch import Launch
from opwright.runtime.estimate import estimated_seconds
from opwright.runtime.faults import EarlyFaults, Faults, new_faults
from opwright.runtime.folded import Folded, fold
from opwright.runtime.kernel_cache import Loaded, kernel_cache_of
from opwright.runtime.memory_plan import MemoryPlanner
from opwright.runtime.shared_arena import Arena, Arenas
from opwright.sizes import typical
from opwright.tensors.layout import Layout
from opwright.tensors.storage import Storage, allocator_of, too_large
from opwright.tensors.tensor import Tensor

#: A plan folds nothing if its folded constants would take more than this part of the device's memory.
_MOST_FOLDED = 1 / 8


class _Output(NamedTuple):
    #: A slot, or the storage of a captured tensor.
    buffer: int | Storage
    layout: Layout
    offset: int


class Plan:
    """A slot is a buffer whose address is given at each run: first the inputs, then the outputs, then any arenas.

    Its launches may hold run-time sizes. It then runs the traced ones, and `sized` gives a plan for others.
    """

    #: Whether a run waits only for its index checks, if the device can tell of those early. Set it before `prepare`.
    checks_early = False
    #: The positions of the launches whose steps differ from size to size, once that is known.
    _varying: list[int] | None

    def __init__(
        self,
        device: Device,
        inputs: Sequence[Node],
        nodes: Sequence[Node],
        outputs: Sequence[Tensor],
        keep: Arenas | None,
    ) -> None:
        """With `keep` its arena comes from there, and is held. Otherwise each run allocates it, as slots.

        Constants are folded only with `keep`, and only if something varies from call to call.
        """
        self.device = device
        self._allocator = allocator_of(device)
        self._slots = {node: at for at, node in enumerate(inputs)}
        bases = dict.fromkeys(output._base for output in outputs)
        fresh = [base for base in bases if isinstance(base, Node) and base not in self._slots]
        self._slots.update({node: at for at, node in enumerate(fresh, len(inputs))})
        self._traced_outputs = [
            _Output(self._slots[x._base] if isinstance(x._base, Node) else x._base, x._layout, x._offset)
            for x in outputs
        ]
        self._checks = {node: at for at, node in enumerate(node for node in nodes if node.kind == "check")}
        self._calls = frozenset(node.call for node in nodes)
        self._takes_state = any(node.layout.mutable for node in inputs)
        self._nodes = nodes
        self._fresh = set(fresh)
        self._output_bytes = [*map(bytes_of, fresh)]
        self._keep = keep
        varies = bool(inputs) or any(x._layout.mutable for node in nodes for _, x in node.tensors())
        if not (keep and varies and self._lowers_with_folding()):
            self._lower(folds=False)
        self._place(typical)

    def sized(self, binding: Callable[[Any], Any]) -> "Plan":
        """The same kernels and constants, for other values of its sizes. It is yet to be prepared."""
        if self._varying is None:
            self._varying = [at for at, each in enumerate(self.launches) if each.has_open_sizes or self._is_check(each)]
        plan = copy.copy(self)
        plan._place(binding)
        return plan

    def _place(self, bound: Callable[[Any], Any]) -> None:
        """Set all that depends on the values of its sizes."""
        self._bound = bound
        self._outputs = [_Output(buffer, layout.bound(bound), bound(at)) for buffer, layout, at in self._traced_outputs]
        self._memory = self._memory_planner.plan(bound)
        self._places = self._memory.places
        self.arenas = self._memory.arenas
        #: The size of each buffer that a run allocates.
        self.fresh_bytes: list[int] = [*map(bound, self._output_bytes), *(() if self._keep else self.arenas)]
        self._arena = Arena()
        self._program: Program | None = None
        self._faults: Faults | None = None

    def _lowers_with_folding(self) -> bool:
        try:
            self._lower(folds=True)
        except NoRoom:  # a folded value may be too large for a buffer, although it needs none when it is fused
            return False
        return self.folded_bytes <= _MOST_FOLDED * self.device.memory_bytes

    def _lower(self, folds: bool) -> None:
        device = self.device
        kernels, self._folding, self.launches = fuse_and_lower(self._nodes, self._fresh, device.capabilities, folds)
        buffers, folding = (_buffers(launches) for launches in (self.launches, self._folding))
        sizes = {buffer: bytes_of(buffer) for buffer in buffers | folding if not isinstance(buffer, Storage)}
        if cause := next(filter(None, (too_large(size, device) for size in sizes.values())), ""):
            raise NoRoom(cause, device, _oversized_calls(kernels, device))
        #: The buffers that folding fills and each call reads, and their values once they are computed.
        self._to_fold = [buffer for buffer in buffers & folding if buffer in sizes]
        self._folded: dict[Hashable, Folded] = {}
        self.folded_bytes = sum(sizes[buffer] for buffer in self._to_fold)
        for buffer in (*self._slots, *self._checks, *folding):
            sizes.pop(buffer, None)
        self._memory_planner = MemoryPlanner(self.launches, sizes, device.capabilities.max_allocation)
        self._varying = None
        self._loaded: list[Loaded] = []
        #: Constants and states that the function closes over, and folded constants. They must outlive the plan.
        self._held: list[object] = [buffer for buffer in buffers if isinstance(buffer, Storage)]

    def steps(self) -> list[Step]:
        """Compile what is needed, fold the constants, and take the memory that the plan holds."""
        self._loaded = self._loaded or kernel_cache_of(self.device).load([*self.launches, *self._folding])
        try:
            if self._to_fold and not self._folded:
                self._folded = fold(self.device, self._folding, self._to_fold)
                self._held += self._folded.values()
            if self._keep and not self._arena.storages:
                self._arena = self._keep.take(self.device, self.arenas)
            if self._checks and self._faults is None:
                self._faults = new_faults(self.device, [*map(self._message, self._checks)], self.checks_early)
        except OutOfMemoryError as error:
            raise self.no_room(error) from None
        memory = self._memory
        memory.barriers = memory.barriers or arena.barriers(self.launches, self._span)
        last = memory.last_steps
        if last and last[0] is self._arena and self._varying is not None:
            steps = last[1].copy()
            for at in self._varying:
                steps[at] = self._step(at)
        else:
            steps = [*map(self._step, range(len(self.launches)))]
            memory.last_steps = self._arena, steps
        return steps

    def _is_check(self, launch: Launch) -> bool:
        return any(ref.buffer in self._checks for ref in launch.arguments.refs)

    def _message(self, check: Node) -> str:
        return check.options.message.replace("{extent}", str(self._bound(check.operands[-1].value) + 1))

    def prepare(self) -> None:
        if self.launches:
            steps = self._steps_that_fit()
            slots = len(self._slots) + len(self.arenas) * (not self._keep)
            self._program = self._record(steps, slots)
        self._size_classes = [self._allocator.size_class(size) for size in self.fresh_bytes]

    def _record(self, steps: list[Step], slots: int) -> Program:
        record = kernel_cache_of(self.device).record
        if not isinstance(self._faults, EarlyFaults):
            return record(steps, slots)
        checking = [at for at, launch in enumerate(self.launches) if self._is_check(launch)]
        cut = max(checking, default=0) + 1
        return self._faults.program(record(steps[:cut], slots), record(steps[cut:], slots) if steps[cut:] else None)

    def _steps_that_fit(self) -> list[Step]:
        """If folded constants leave no room, they are computed on each call instead."""
        if self._folding and not self._folded:
            with suppress(NoRoom):
                return self.steps()
            self._lower(folds=False)
            self._place(self._bound)
        return self.steps()

    def allocate(self) -> list[Storage]:
        """The memory that is new on each run."""
        fresh = []
        try:
            for size_class in self._size_classes:
                fresh.append(size_class.allocate())
        except OutOfMemoryError as error:
            fresh.clear()  # the error's traceback holds this frame
            raise self.no_room(error) from None
        return fresh

    def no_room(self, error: OutOfMemoryError) -> NoRoom:
        return NoRoom(str(error), self.device, self._calls)

    def forget_launches(self) -> None:
        """Drop what only planning and `explain` need, which is most of a plan's memory."""
        self.launches = []
        self._nodes = []
        self._fresh = set()
        self._folding = []
        self._to_fold = []
        self._folded = {}
        self._places = {}
        del self._memory, self._memory_planner
        self._traced_outputs = []
        self._loaded = []
        self._bound = typical
        self._slots = {}
        self._checks = {}

    def _step(self, at: int) -> Step:
        launch = self.launches[at]
        buffers = tuple([self._resolve(ref.buffer, self._bound(ref.offset)) for ref in launch.arguments.refs])
        scalars = tuple(map(self._bound, launch.arguments.values))
        function, header = self._loaded[at]
        seconds = estimated_seconds(self.device, launch, header, self._bound)
        return Step(function, header, self._bound(launch.groups), buffers, scalars, self._memory.barriers[at], seconds)

    def _resolve(self, buffer: Hashable, offset: int) -> Region | Slot:
        if isinstance(buffer, Storage):
            return buffer.memory, offset
        if buffer in self._folded:
            return self._folded[buffer].storage.memory, offset
        if buffer in self._places:
            number, start, _ = self._places[buffer]
            assert isinstance(number, int)
            if self._keep:
                return self._arena.storages[number].memory, start + offset
            return Slot(len(self._slots) + number, start + offset)
        assert isinstance(buffer, Node)
        if buffer.kind == "check" and self._faults:
            return self._faults.region(self._checks[buffer])
        return Slot(self._slots[buffer], offset)

    def _span(self, buffer: Hashable) -> Span:
        if buffer in self._places:
            return self._places[buffer]
        # A state that is an argument may alias any state, so all states then count as one buffer.
        return Span("states" if self._takes_state and is_external(buffer) else buffer, 0, 1)

    def run(self, inputs: Sequence[Tensor], fresh: Sequence[Storage] = (), start: int = 0) -> list[Tensor]:
        """The checker passes its own `fresh` storage for each of `fresh_bytes`, with guard bytes before `start`."""
        # Plain loops, since this is most of a small operator's time and a comprehension is one more call.
        fresh = fresh or self.allocate()
        if self._program is not None:
            regions: list[Any] = []
            for tensor in inputs:
                regions.append(tensor._region)
            for storage in fresh:
                regions.append((storage.memory, start))
            with self._arena._lock:
                self._program.run(regions)
                if self._faults is not None:
                    self._faults.after_run()
        results = []
        count = len(inputs)
        for buffer, layout, offset in self._outputs:
            if not isinstance(buffer, int):
                results.append(Tensor(buffer, layout, offset))
            elif buffer >= count:
                results.append(Tensor(fresh[buffer - count], layout, start + offset))
            else:
                results.append(Tensor(inputs[buffer]._base, layout, inputs[buffer]._offset + offset))
        return results

    def whole_results(self, inputs: int) -> list[Layout] | None:
        """The results' layouts, if the slots after this many inputs are exactly the results, in order."""
        places = [(buffer, offset, layout.span()[1]) for buffer, layout, offset in self._outputs]
        whole = places == [(at, 0, size) for at, size in enumerate(self.fresh_bytes, inputs)]
        return [output.layout for output in self._outputs] if whole else None

    def launch(self, regions: Sequence[Region]) -> None:
        """As `run`, with memory for every slot from the caller."""
        if self._program is not None:
            with self._arena._lock:
                self._program.run(regions)
                if self._faults is not None:
                    self._faults.after_run()

    def time_steps(self, inputs: Sequence[Tensor], repeats: int) -> list[float]:
        """The median seconds of each launch, from running them in order, one at a time."""
        fresh = self.allocate()
        regions = [tensor._region for tensor in inputs if tensor._region] + [(each.memory, 0) for each in fresh]
        programs = [self.device.record([step._replace(barrier=True)], len(regions)) for step in self.steps()]
        with self._arena._lock:
            rounds = [[self.device.time(partial(each.run, regions)) for each in programs] for _ in range(repeats + 1)]
        return [float(np.median(times)) for times in zip(*rounds[1:])]


def _buffers(launches: Sequence[Launch]) -> set[Hashable]:
    return {ref.buffer for launch in launches for ref in launch.arguments.refs}


def _oversized_calls(kernels: Sequence[Fused], device: Device) -> set[int]:
    """The calls in each kernel that has a buffer above the device's limit."""
    calls: set[int] = set()
    for kernel in kernels:
        refs = [ref for launch in launches_of(kernel, device.capabilities) for ref in launch.arguments.refs]
        if any(too_large(bytes_of(ref.buffer), device) for ref in refs):
            calls.update(node.call for node in kernel.members)
    return calls
