"""The CPU as a device. Its queue is always empty: a program has finished when `run` returns."""

import ctypes
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import llvmlite
import numpy as np

from opwright.backends.cpu import host, jit
from opwright.backends.cpu.memory import Heap
from opwright.backends.cpu.pool import MAX_THREADS, CpuProgram
from opwright.backends.cpu.printer import print_module
from opwright.backends.device import Bytes, Device, Header, Memory, Program, Region, Step
from opwright.backends.sharing import Sharing
from opwright.errors import OutOfMemoryError, require
from opwright.ir import Kernel
from opwright.system import processors

_heap = Heap()
#: One type for every size, since ctypes keeps each that it makes.
_AddressSpace = ctypes.c_char * (1 << 46)


class CpuDevice(Device):
    backend = name = "cpu"
    kind = "cpu"
    sharing = Sharing()
    _compiles_in_parallel = False

    def __init__(self, processor: host.Processor | None = None) -> None:
        """`processor` is the host's by default. Tests pass one with fewer features."""
        self.processor = processor or host.host_processor()
        architecture = self.processor.triple.partition("-")[0]
        self.description = processors.description() or f"{architecture} {self.processor.model}"
        self.driver = f"llvmlite {llvmlite.__version__}"
        self.memory_bytes = processors.memory_bytes()
        #: The threads that were asked for, and those that run. Programs share the list, so they see a change.
        self._threads = [min(processors.performance_cores(), MAX_THREADS)] * 2
        self.capabilities = self.processor.capabilities(self._threads[0], self.memory_bytes)
        self.target = " ".join([self.driver, *self.processor[:2], *sorted(self.processor.features)])

    @property
    def threads(self) -> int:
        """How many threads may share a kernel's work. It changes no result."""
        return self._threads[0]

    @threads.setter
    def threads(self, count: int) -> None:
        require(
            isinstance(count, Integral) and 1 <= count <= MAX_THREADS,
            f"threads must be 1 to {MAX_THREADS}, not {count!r}",
        )
        # A thread with no processor of its own would hold up each step until it got its turn.
        self._threads[:] = int(count), min(int(count), processors.usable_cores(hyperthreads=True))

    def allocate(self, size: int) -> Memory:
        try:
            return _heap.allocate(size)
        except (MemoryError, OSError):
            raise OutOfMemoryError(f"cpu cannot allocate {size:,} bytes") from None

    def free(self, memory: Memory) -> None:
        _heap.free(memory)

    def write(self, region: Region, data: Bytes) -> None:
        ctypes.memmove(region[0].address + region[1], data.ctypes.data, data.size)

    def read(self, region: Region, data: Bytes) -> None:
        ctypes.memmove(data.ctypes.data, region[0].address + region[1], data.size)

    def host_view(self, region: Region, size: int) -> Bytes:
        memory = memoryview(_AddressSpace.from_address(region[0].address + region[1]))
        return np.frombuffer(memory, np.uint8, size)

    def source(self, kernels: Sequence[Kernel]) -> str:
        return print_module(kernels, self.processor)

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        return jit.compile_object(self.source(kernels), self.processor)

    def load(self, binary: bytes) -> None:
        jit.link(binary)

    def function(self, module: Any, header: Header) -> int:
        return jit.address_of(header.name)

    def record(self, steps: Sequence[Step], slots: int) -> Program:
        return CpuProgram(steps, slots, self._threads)

    def synchronize(self) -> None:
        return
