"""A traced function that spans devices, as plans of one device each with copies between them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from opwright.backends import find_device
from opwright.backends.device import Device
from opwright.compiler import placement
from opwright.compiler.fusion import live
from opwright.compiler.trace import Node, Trace
from opwright.errors import OutOfMemoryError
from opwright.ir import f64
from opwright.kernels.core.launch import Launch
from opwright.quant.formats import Format
from opwright.runtime.plan import Plan
from opwright.runtime.shared_arena import Arenas
from opwright.tensors.host import require_float64
from opwright.tensors.layout import Layout
from opwright.tensors.locks import Guarded
from opwright.tensors.mirror import copy_bytes, mirror, mirrored, refusal
from opwright.tensors.storage import Storage, allocator_of
from opwright.tensors.tensor import Tensor

#: A node's value on each device that has it so far.
_Values = dict[tuple[Node, Device], Tensor]
#: Runs a plan on its inputs and the storage for its outputs.
_Runner = Callable[[Plan, Sequence[Tensor], Sequence[Storage]], list[Tensor]]


class Copy(NamedTuple):
    source: str
    target: str
    bytes_moved: int


class _Segment(NamedTuple):
    plan: Plan
    inputs: list[Node]
    outputs: list[Node]
    #: Inputs that are copied to its device just before it runs.
    fetched: list[Node]
    #: States of another device, which are copied in for each run, and whether it writes them.
    staged: dict[Node, bool]


class Segments(Guarded):
    """A sequence of plans on different devices. It has the same methods as a `Plan`."""

    def __init__(self, name: str, trace: Trace, outputs: Sequence[Tensor], keep: Arenas | None) -> None:
        super().__init__()
        self._name = name
        self._fallback = trace.fallback
        self._inputs = trace.inputs
        self._captured = trace.captured
        #: Why work or a result is not where it was asked to be.
        self.reasons = placement.reasons_of(trace)
        self._outputs = [(output, self._final_device(output)) for output in outputs]
        results = {output._base for output in outputs if isinstance(output._base, Node)}
        groups = _split(live(trace.nodes, results))
        needed = results.union(*map(_outside, groups))
        self._segments: list[_Segment] = []
        fetched: set[tuple[Node, Device]] = set()
        for group in groups:
            segment = _segment(group, needed, fetched, keep)
            fetched.update((node, segment.plan.device) for node in segment.fetched)
            self._segments.append(segment)

    def _final_device(self, output: Tensor) -> Device:
        """The device that a result ends on: its own, or the CPU if its own cannot hold it."""
        if not isinstance(output._base, Node) or output._base.device is output.device:
            return output.device
        if not (cause := refusal(output._layout, output.device)):
            return output.device
        if not self._fallback or not placement.fallback_allowed(output.device):
            if output.dtype is f64:
                require_float64(output.device)
            raise OutOfMemoryError(f"{self._name}: {cause}")
        self._note(cause)
        return find_device("cpu")

    def _note(self, cause: str) -> None:
        if (reason := f"a result is on cpu: {cause}") not in self.reasons:
            self.reasons.append(reason)

    @property
    def plans(self) -> list[Plan]:
        return [segment.plan for segment in self._segments]

    @property
    def launches(self) -> list[Launch]:
        return [launch for plan in self.plans for launch in plan.launches]

    def copies(self) -> list[Copy]:
        """What each run copies between devices."""
        found = []
        for plan, _, _, fetched, staged in self._segments:
            found += [Copy(x.device.name, plan.device.name, x.layout.span()[1]) for x in (*fetched, *staged)]
            found += [Copy(plan.device.name, x.device.name, x.layout.span()[1]) for x in staged if staged[x]]
        for output, target in self._outputs:
            if isinstance(output._base, Node) and output._base.device is not target:
                found.append(Copy(output._base.device.name, target.name, output._layout.span()[1]))
        return found

    def prepare(self) -> None:
        for plan in self.plans:
            plan.prepare()

    def forget_launches(self) -> None:
        for plan in self.plans:
            plan.forget_launches()

    def run(self, inputs: Sequence[Tensor], runner: _Runner = Plan.run) -> list[Tensor]:
        # Allocate everything first: if that fails the call is planned again, and must not have written a state.
        memory = [_allocate(segment) for segment in self._segments]
        values: _Values = {(node, node.device): x for node, x in (*zip(self._inputs, inputs), *self._captured.items())}
        with self._lock:
            for segment, (copies, fresh) in zip(self._segments, memory):
                device = segment.plan.device
                for node, storage in zip(segment.fetched, copies):
                    values[node, device] = mirror(values[node, node.device], device, storage)
                staging = _stage_states(segment, values)
                try:
                    results = runner(segment.plan, [values[node, device] for node in segment.inputs], fresh)
                finally:
                    _write_back(segment, values, staging)
                values.update({(node, device): x for node, x in zip(segment.outputs, results)})
        return [self._result(output, target, values) for output, target in self._outputs]

    def _result(self, output: Tensor, target: Device, values: _Values) -> Tensor:
        if not isinstance(output._base, Node):
            return output
        whole = values[output._base, output._base.device]
        offset = whole._offset + output._offset
        view = Tensor(whole._base, output._layout.on(whole.device, gcd(16, offset)), offset)
        try:
            return view if view.device is target else mirror(view, target)
        except OutOfMemoryError as error:
            if not self._fallback or not placement.fallback_allowed(target):
                raise OutOfMemoryError(f"{self._name}: {error}") from None
            silent = not self.reasons
            self._note(f"{target} is full")
            if silent:
                placement.warn_of_fallback(self._name, self.reasons)
        return view if view.device is find_device("cpu") else mirror(view, find_device("cpu"))

    def time_steps(self, inputs: Sequence[Tensor], repeats: int) -> list[float]:
        seconds: list[float] = []

        def timed(plan: Plan, arguments: Sequence[Tensor], fresh: Sequence[Storage]) -> list[Tensor]:
            seconds.extend(plan.time_steps(arguments, repeats))
            return plan.run(arguments, fresh)

        self.run(inputs, timed)
        return seconds


def _split(nodes: Sequence[Node]) -> list[list[Node]]:
    """Group nodes by device. Each joins its device's latest group, unless it depends on a later group.

    Nodes that touch states stay in program order.
    """
    groups: list[list[Node]] = []
    places: dict[object, int] = {}
    latest: dict[Device, int] = {}
    last_with_state = 0
    for node in nodes:
        tensors = [tensor for _, tensor in node.tensors()]
        stateful = any(tensor._layout.mutable for tensor in tensors)
        earliest = max([last_with_state * stateful, *(places.get(tensor._base, 0) for tensor in tensors)])
        if latest.get(node.device, -1) < earliest:
            latest[node.device] = len(groups)
            groups.append([])
        places[node] = latest[node.device]
        groups[places[node]].append(node)
        last_with_state = places[node] if stateful else last_with_state
    return groups


def _segment(group: list[Node], needed: set[Node], fetched: set[tuple[Node, Device]], keep: Arenas | None) -> _Segment:
    """`needed` has the nodes that are read outside their group, and `fetched` the copies that earlier segments make."""
    device = group[0].device
    inputs = _outside(group)
    local = {node: Node.input(at, _layout_on(node, device)) for at, node in enumerate(inputs)}

    def moved(x: object) -> object:
        if type(x) is Tensor and isinstance(x._base, Node):
            return Tensor(local[x._base], x._layout, x._offset)
        return x

    for node in group:
        local[node] = replace(node, operands=tuple(map(moved, node.operands)))
    outputs = [node for node in group if node in needed]
    values = [Tensor(local[node], node.layout) for node in outputs]
    plan = Plan(device, [local[node] for node in inputs], [local[node] for node in group], values, keep)
    foreign = [node for node in inputs if node.device is not device and (node, device) not in fetched]
    written = {target._base for node in group for target in node.targets}
    staged = {node: node in written for node in foreign if node.layout.mutable}
    return _Segment(plan, inputs, outputs, [x for x in foreign if x not in staged], staged)


def _outside(group: list[Node]) -> list[Node]:
    """What a group reads and does not compute."""
    own = set(group)
    bases = dict.fromkeys(tensor._base for node in group for _, tensor in node.tensors())
    return [base for base in bases if isinstance(base, Node) and base not in own]


def _layout_on(node: Node, device: Device) -> Layout:
    return node.layout if node.device is device else mirrored(node.layout, device)


def _allocate(segment: _Segment) -> tuple[list[Storage], list[Storage]]:
    plan = segment.plan
    try:
        copies = [allocator_of(plan.device).allocate(_layout_on(x, plan.device).span()[1]) for x in segment.fetched]
    except OutOfMemoryError as error:
        raise plan.no_room(error) from None
    return copies, plan.allocate()


def _stage_states(segment: _Segment, values: _Values) -> dict[Storage, Storage]:
    """Copy states whole and once each, so that two arguments that view one state still share their memory."""
    device = segment.plan.device
    staging = dict[Storage, Storage]()
    for node in segment.staged:
        view = values[node, node.device]
        state = view._base
        assert isinstance(state, Storage)
        if state not in staging and isinstance(view.dtype, Format):  # its packing differs from device to device
            staging[state] = allocator_of(device).allocate(_layout_on(node, device).span()[1])
            mirror(view, device, staging[state])
        elif state not in staging:
            staging[state] = allocator_of(device).allocate(state.memory.size)
            copy_bytes(view.device, (state.memory, 0), device, (staging[state].memory, 0), state.memory.size)
        values[node, device] = Tensor(staging[state], _layout_on(node, device), view._offset)
    return staging


def _write_back(segment: _Segment, values: _Values, staging: dict[Storage, Storage]) -> None:
    owners = {values[node, node.device]._base: node for node, written in segment.staged.items() if written}
    for state, copy in staging.items():
        node = owners.get(state)
        device = segment.plan.device
        if node is not None and isinstance(node.dtype, Format):
            mirror(values[node, device], node.device, state)
        elif node is not None:
            copy_bytes(device, (copy.memory, 0), node.device, (state.memory, 0), state.memory.size)
