"""A CUDA device: its context, memory and modules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opwright.backends.cuda import compiler
from opwright.backends.cuda.context import Context
from opwright.backends.cuda.driver import check, cu
from opwright.backends.cuda.mailbox import CudaMailbox
from opwright.backends.cuda.program import CudaProgram
from opwright.backends.cuda.sharing import CudaSharing
from opwright.backends.cuda.staging import Staging
from opwright.backends.device import CHUNK_BYTES, Bytes, Device, Header, Mailbox, Memory, Program, Region, Step
from opwright.errors import DeviceError, OutOfMemoryError
from opwright.ir import Kernel

_STATIC_SHARED_BYTES = 48 * 1024


def find_devices() -> Iterator["CudaDevice"]:
    try:
        result = cu.cuInit(0)
    except Exception as error:  # the bindings raise their loader's own types
        raise DeviceError("no NVIDIA driver was found: install one, of release 580 or later") from error
    check(result)
    driver = check(cu.cuDriverGetVersion())
    nvrtc = compiler.version()
    if driver // 1000 < int(nvrtc.partition(".")[0]):
        raise DeviceError(f"the NVIDIA driver serves CUDA {driver // 1000} and NVRTC is {nvrtc}: update the driver")
    for index in range(check(cu.cuDeviceGetCount())):
        device = CudaDevice(index, f"CUDA {driver // 1000}.{driver % 1000 // 10}, NVRTC {nvrtc}")
        if device.architecture >= compiler.OLDEST_ARCHITECTURE:
            yield device


class CudaDevice(Device):
    backend = "cuda"
    reads_early = True

    def __init__(self, index: int, driver: str) -> None:
        handle = check(cu.cuDeviceGet(index))

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(check(cu.cuDeviceGetAttribute(key, handle)))

        self.name = f"cuda:{index}"
        self.description = check(cu.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
        self.driver = driver
        self.kind = "integrated" if attribute("INTEGRATED") else "gpu"
        self.memory_bytes = int(check(cu.cuDeviceTotalMem(handle)))
        self.architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        compute_units, shared_bytes = attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.capabilities = compiler.capabilities_of(compute_units, shared_bytes, self.memory_bytes, self.architecture)
        self.target = f"sm_{self.architecture} {driver}"
        self._context = Context(handle)
        self._staging = Staging()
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
        with self._context as stream:
            check(cu.cuMemcpyHtoDAsync(region[0].address + region[1], host := data.ctypes.data, data.size, stream))
            # By now the driver has staged pageable memory. Pinned memory, which it knows, it reads when it copies.
            wanted = [cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE]
            if int(check(cu.cuPointerGetAttributes(1, wanted, host))[0]):
                check(cu.cuStreamSynchronize(stream))

    def write_from(self, region: Region, size: int, fill: Callable[[Bytes], None]) -> None:
        if size < CHUNK_BYTES:
            super().write_from(region, size, fill)
            return
        with self._context as stream:
            self._staging.upload(region[0].address + region[1], size, fill, stream)

    def read(self, region: Region, data: Bytes) -> None:
        with self._context as stream:
            check(cu.cuMemcpyDtoHAsync(data.ctypes.data, region[0].address + region[1], data.size, stream))
            check(cu.cuStreamSynchronize(stream))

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
        return compiler.source(kernels, self.capabilities, self.architecture)

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        return compiler.compile_cubin(kernels, self.capabilities, self.architecture)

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
        return CudaProgram(steps, self._context, compiler.can_overlap(self.architecture))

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
