"""A CUDA device: its context, memory and modules."""

from collections.abc import Callable, Sequence
from typing import Any

from opwright.backends.cuda import compiler, toolkit
from opwright.backends.cuda.cards import Card
from opwright.backends.cuda.context import Context
from opwright.backends.cuda.driver import check, cu
from opwright.backends.cuda.mailbox import CudaMailbox
from opwright.backends.cuda.program import CudaProgram, Submissions
from opwright.backends.cuda.sharing import CudaSharing
from opwright.backends.cuda.staging import Ring, Staging
from opwright.backends.device import CHUNK_BYTES, Bytes, Device, Header, Mailbox, Memory, Program, Region, Step
from opwright.backends.submissions import Part, submissions
from opwright.errors import OutOfMemoryError
from opwright.ir import Kernel

_STATIC_SHARED_BYTES = 48 * 1024
#: The driver puts a copy of up to this much pageable memory into the stream itself, which is sooner done than DMA.
_INLINE_BYTES = 64 * 1024
#: From this version of CUDA on, a graph can hold a programmatic dependent launch.
_GRAPHS_OVERLAP = (12, 3)


class CudaDevice(Device):
    backend = "cuda"
    reads_early = True

    def __init__(self, card: Card) -> None:
        handle = check(cu.cuDeviceGet(card.ordinal))

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(check(cu.cuDeviceGetAttribute(key, handle)))

        self.name = f"cuda:{card.ordinal}"
        self.description = card.name
        self.driver = "CUDA {}.{}, NVRTC {}.{}".format(*card.cuda, *toolkit.nvrtc_version())
        self.kind = "integrated" if attribute("INTEGRATED") else "gpu"
        self.memory_bytes = int(check(cu.cuDeviceTotalMem(handle)))
        self.architecture = card.architecture
        compute_units = attribute("MULTIPROCESSOR_COUNT")
        shared_bytes = max(
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), _STATIC_SHARED_BYTES
        )  # Volta began opting in
        self.claimed = compiler.capabilities_of(compute_units, shared_bytes, self.memory_bytes, self.architecture)
        self.has_watchdog = bool(attribute("KERNEL_EXEC_TIMEOUT"))  # as a card that drives a display has
        self.target = f"sm_{self.architecture} {self.driver}{', in parts' * self.has_watchdog}"
        self._overlaps = compiler.can_overlap(self.architecture) and card.cuda >= _GRAPHS_OVERLAP
        self._context = Context(handle)
        self._staging = Staging()
        self._pageable_ring = Ring(pinned=False)
        self._pinned_ring = Ring(pinned=True)
        #: Idle ones for `read_later`, by their size, since pinned memory is slow to allocate.
        self._mailboxes: dict[int, list[CudaMailbox]] = {}
        self.sharing = CudaSharing(self._context)

    def allocate(self, size: int) -> Memory:
        with self._context:
            try:
                return Memory(size, int(check(cu.cuMemAlloc(size))))
            except OutOfMemoryError:
                free = cu.cuMemGetInfo()[1]
                raise OutOfMemoryError(f"{self.name} cannot allocate {size:,} bytes: {free:,} are free") from None

    def free(self, memory: Memory) -> None:
        with self._context as stream:
            check(cu.cuStreamSynchronize(stream))
            check(cu.cuMemFree(memory.address))

    def write(self, region: Region, data: Bytes) -> None:
        address = region[0].address + region[1]
        with self._context as stream:
            if data.size > CHUNK_BYTES:
                _copy_now(cu.cuMemcpyHtoDAsync, address, data.ctypes.data, data.size, stream)
            elif data.size:
                ring = self._pageable_ring if data.size <= _INLINE_BYTES else self._pinned_ring
                ring.write(address, data, stream)

    def write_from(self, region: Region, size: int, fill: Callable[[Bytes], None]) -> None:
        if size < CHUNK_BYTES:
            super().write_from(region, size, fill)
            return
        with self._context as stream:
            self._staging.upload(region[0].address + region[1], size, fill, stream)

    def read(self, region: Region, data: Bytes) -> None:
        with self._context as stream:
            _copy_now(cu.cuMemcpyDtoHAsync, data.ctypes.data, region[0].address + region[1], data.size, stream)

    def read_later(self, region: Region, data: Bytes) -> Callable[[], None]:
        size = 1 << data.size.bit_length()
        with self._context as stream:
            idle = self._mailboxes.setdefault(size, [])
            mailbox = idle.pop() if idle else CudaMailbox(self._context, size)
            check(cu.cuMemcpyDtoHAsync(mailbox.memory.address, region[0].address + region[1], data.size, stream))
        mailbox.mark()

        def wait() -> None:
            data[:] = mailbox.collect()[: data.size]
            idle.append(mailbox)

        return wait

    def source(self, kernels: Sequence[Kernel]) -> str:
        return compiler.source(kernels, self.capabilities, self.architecture, self.has_watchdog)

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        return compiler.compile_cubin(kernels, self.capabilities, self.architecture, self.has_watchdog)

    def load(self, binary: bytes) -> Any:
        with self._context:
            return check(cu.cuModuleLoadData(binary))

    def function(self, module: Any, header: Header) -> Any:
        with self._context:
            function = check(cu.cuModuleGetFunction(module, header.name.encode()))
            if header.shared_bytes > _STATIC_SHARED_BYTES:
                key = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(cu.cuFuncSetAttribute(function, key, header.shared_bytes))
        return function

    def record(self, steps: Sequence[Step], slots: int) -> Program:
        if not self.has_watchdog:
            return CudaProgram([Part(step, 0, step.groups) for step in steps], self._context, self._overlaps)
        batches = submissions(steps, self.capabilities.max_groups)
        programs = [CudaProgram(parts, self._context, self._overlaps) for parts in batches]
        return programs[0] if len(programs) == 1 else Submissions(programs, self._context)

    def synchronize(self) -> None:
        with self._context as stream:
            check(cu.cuStreamSynchronize(stream))

    def mailbox(self, size: int) -> Mailbox:
        return CudaMailbox(self._context, size)

    def time(self, work: Callable[[], object]) -> float:
        with self._context as stream:
            start, stop = check(cu.cuEventCreate(0)), check(cu.cuEventCreate(0))
            try:
                check(cu.cuEventRecord(start, stream))
                work()
                check(cu.cuEventRecord(stop, stream))
                check(cu.cuEventSynchronize(stop))
                return float(check(cu.cuEventElapsedTime(start, stop))) / 1000
            finally:
                cu.cuEventDestroy(start)
                cu.cuEventDestroy(stop)


def _copy_now(copy: Callable[..., Any], target: int, source: int, size: int, stream: Any) -> None:
    """It waits even if it is interrupted, since the host's array may then be freed."""
    try:
        check(copy(target, source, size, stream))
    finally:
        check(cu.cuStreamSynchronize(stream))
