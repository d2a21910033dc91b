"""Launches steps: one at a time if they are few, else as a CUDA graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.backends.cuda.context import Context
from opwright.backends.cuda.driver import check, cu, undisturbed
from opwright.backends.cuda.tensor_maps import TensorMap
from opwright.backends.device import Program, Region, Slot
from opwright.backends.submissions import Part
from opwright.lifetime import releasing

#: Below this many steps a graph saves less than it costs to rebind.
_GRAPH_STEPS = 3


class _Launch:
    """A part's arguments, laid out as the driver reads them. Only a kernel that runs in parts reads the last."""

    def __init__(self, part: Part) -> None:
        self.step = step = part.step
        self.groups = part.groups
        self.words = np.frombuffer(bytearray(step.words() + part.first.to_bytes(8, "little")), np.uint64)
        self.maps = [TensorMap(header, step) for header in step.header.tensor_maps or ()]
        first = self.words.ctypes.data
        last = first + self.words.nbytes - 8
        pointers = [*range(first, last, 8), *(each.pointer for each in self.maps), last]
        self.pointers = np.array(pointers, np.uint64)
        self.arguments = self.pointers.ctypes.data
        self.slots = [(at, *buffer) for at, buffer in enumerate(step.buffers) if isinstance(buffer, Slot)]

    def bind(self, addresses: Sequence[int]) -> None:
        for at, number, offset in self.slots:
            self.words[at] = addresses[number] + offset
        for each in self.maps:
            each.point_at(int(self.words[each.buffer]))

    def describe(self, record: Any) -> Any:
        record.gridDimX, record.blockDimX = self.groups, self.step.header.group_size
        record.gridDimY = record.gridDimZ = record.blockDimY = record.blockDimZ = 1
        record.sharedMemBytes = self.step.header.shared_bytes
        return record

    def launch(self, stream: Any, overlap: bool = False) -> None:
        function, header = self.step[:2]
        if not overlap:
            geometry = (self.groups, 1, 1, header.group_size, 1, 1, header.shared_bytes)
            check(cu.cuLaunchKernel(function, *geometry, stream, self.arguments, 0))
            return
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config = self.describe(cu.CUlaunchConfig())
        config.hStream, config.attrs, config.numAttrs = stream, [attribute], 1
        check(cu.cuLaunchKernelEx(config, function, self.arguments, 0))


class CudaProgram(Program):
    def __init__(self, parts: Sequence[Part], context: Context, overlap: bool) -> None:
        self._executable = None
        self._launches = [_Launch(part) for part in parts]
        self._context = context
        self._overlap = overlap
        self._addresses: list[int] = []
        #: For each slot, the launches that use it, each with its graph node and that node's parameters.
        self._users: dict[int, list[tuple[_Launch, Any, Any]]] = {}

    def run(self, slots: Sequence[Region]) -> None:
        with self._context as stream:
            self._run(stream, [memory.address + offset for memory, offset in slots])

    def _run(self, stream: Any, addresses: list[int]) -> None:
        if len(self._launches) < _GRAPH_STEPS:
            for launch in self._launches:
                launch.bind(addresses)
                launch.launch(stream)
            return
        if self._executable is None:
            with undisturbed():
                self._capture(addresses)
        elif addresses != self._addresses:
            self._rebind(addresses)
        check(cu.cuGraphLaunch(self._executable, stream))

    def _capture(self, addresses: list[int]) -> None:
        # A stream of its own, since other threads may be queueing work on the device's.
        stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._users.clear()
        try:
            check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            for number, launch in enumerate(self._launches):
                launch.bind(addresses)
                launch.launch(stream, self._overlap and number > 0)
                if launch.slots:
                    self._remember(launch, cu.cuStreamGetCaptureInfo(stream)[4][0])
            graph = check(cu.cuStreamEndCapture(stream))
            executable = check(cu.cuGraphInstantiate(graph, 0))
            self._token = releasing(_destroy, executable, graph)
            self._addresses = addresses
            self._executable = executable
        finally:
            cu.cuStreamDestroy(stream)

    def _remember(self, launch: _Launch, node: Any) -> None:
        parameters = launch.describe(cu.CUDA_KERNEL_NODE_PARAMS())
        parameters.func, parameters.kernelParams = launch.step.function, launch.arguments
        user = (launch, cu.CUgraphNode(int(node)), parameters)
        for _, number, _ in launch.slots:
            self._users.setdefault(number, []).append(user)

    def _rebind(self, addresses: list[int]) -> None:
        before = self._addresses
        self._addresses = []  # unknown, should this be interrupted
        moved = (number for number in self._users if not before or addresses[number] != before[number])
        for launch, node, parameters in {id(user): user for number in moved for user in self._users[number]}.values():
            launch.bind(addresses)
            check(cu.cuGraphExecKernelNodeSetParams(self._executable, node, parameters))
        self._addresses = addresses


class Submissions(Program):
    """Programs that reach the card one by one. On Windows the driver would otherwise gather them into one batch."""

    def __init__(self, programs: Sequence[CudaProgram], context: Context) -> None:
        self._programs = programs
        self._context = context

    def run(self, slots: Sequence[Region]) -> None:
        for program in self._programs:
            program.run(slots)
            with self._context as stream:
                cu.cuStreamQuery(stream)  # which sends the batch, and does not wait


def _destroy(executable: Any, graph: Any) -> None:
    cu.cuGraphExecDestroy(executable)
    cu.cuGraphDestroy(graph)
