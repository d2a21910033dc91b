"""A SYCL device, as the rest of opwright sees it."""

from collections.abc import Sequence
from typing import Any

import dpctl
import dpctl.program
import dpctl.utils

from opwright.backends.device import Bytes, Device, Header, Kind, Memory, Program, Region, Step, symbol
from opwright.backends.spirv.kernel import kernel_module
from opwright.backends.spirv.module import Module
from opwright.backends.sycl.program import SyclProgram
from opwright.backends.sycl.queue import Queue
from opwright.errors import DeviceError, KernelError, OutOfMemoryError
from opwright.ir import Capabilities, Kernel

#: The SYCL back ends that take SPIR-V, the better first, with the option that makes each round as IEEE does.
_BUILD_OPTIONS = {
    "level_zero": "-ze-fp32-correctly-rounded-divide-sqrt",
    "opencl": "-cl-fp32-correctly-rounded-divide-sqrt",
}


def _problem(handle: Any) -> str:
    if handle.backend.name not in _BUILD_OPTIONS:
        return f"SYCL's {handle.backend.name} back end takes no SPIR-V"
    if not (handle.has_aspect_cpu or handle.has_aspect_gpu):
        return "it is neither a CPU nor a GPU"
    return "" if handle.has_aspect_usm_device_allocations else "it lacks unified shared memory"


def find_devices() -> list["SyclDevice"]:
    handles = dpctl.get_devices()
    usable = [handle for handle in handles if not _problem(handle)]
    if not usable:
        reasons = "".join(f"; {handle.name} is ruled out: {_problem(handle)}" for handle in handles)
        raise DeviceError(f"no SYCL device is usable: install intel-opencl-rt, or an Intel GPU's driver{reasons}")
    usable.sort(key=lambda handle: (handle.has_aspect_cpu, list(_BUILD_OPTIONS).index(handle.backend.name)))
    return [SyclDevice(index, handle) for index, handle in enumerate(usable)]


def _kind(handle: Any) -> Kind:
    if handle.has_aspect_cpu:
        return "software"
    return "gpu" if "memory_clock_rate" in dpctl.utils.intel_device_info(handle) else "integrated"


class SyclDevice(Device):
    backend = "sycl"

    def __init__(self, index: int, handle: Any) -> None:
        self.name = f"sycl:{index}"
        self.description = handle.name.strip()
        self.driver = f"{handle.sycl_platform.name} {handle.driver_version}, dpctl {dpctl.__version__}"
        self.kind = _kind(handle)
        self.memory_bytes = handle.global_mem_size
        #: The sizes that a kernel can ask for. `shuffle_xor` is an instruction of Intel's.
        self.subgroup_sizes: tuple[int, ...] = tuple(handle.sub_group_sizes) if "Intel" in handle.vendor else ()
        group = min(handle.max_work_group_size, 1024 if handle.has_aspect_cpu else 256)
        self.claimed = Capabilities(
            compute_units=handle.max_compute_units if handle.has_aspect_cpu else max(1, handle.max_compute_units // 8),
            max_group_size=group,
            max_groups=(2**31 - 1) // group,  # the runtime wants a launch's threads to fit an int
            subgroup_size=16 if 16 in self.subgroup_sizes else min(self.subgroup_sizes, default=1),
            shared_bytes=min(handle.local_mem_size, 65536),
            thread_registers=256 if handle.has_aspect_cpu else 64,  # on Intel's GPUs, in a subgroup of 16
            max_allocation=handle.max_mem_alloc_size,
            float64=handle.has_aspect_fp64,
            native_half=handle.has_aspect_fp16 and "Intel" in handle.vendor,  # subnormal halves are optional elsewhere
            native_fma=True,
            slow_compiler=handle.has_aspect_cpu,
        )
        self.target = f"SPIR-V Kernel, subgroups {self.subgroup_sizes}"
        # SYCL requires the rounding. dpctl cannot ask about subnormals.
        self.float_mode = {
            "f32 rounding": "nearest",
            "f32 subnormals": "unspecified",
            "f16 rounding": "nearest",
            "f16 subnormals": "unspecified",
        }
        self._options = _BUILD_OPTIONS[handle.backend.name]
        self._queue = Queue(handle, self.name)

    def allocate(self, size: int) -> Memory:
        if size > (most := self.capabilities.max_allocation):
            raise OutOfMemoryError(f"{self.name} cannot allocate {size:,} bytes: its limit is {most:,} in one piece")
        with self._queue.entered():
            if not (address := self._queue.allocate(size)):
                raise OutOfMemoryError(f"{self.name} cannot allocate {size:,} bytes")
        return Memory(size, address)

    def free(self, memory: Memory) -> None:
        with self._queue.entered():
            self._queue.free(memory.address)

    def write(self, region: Region, data: Bytes) -> None:
        with self._queue.entered():
            self._queue.copy(region[0].address + region[1], data.ctypes.data, data.size)

    def read(self, region: Region, data: Bytes) -> None:
        with self._queue.entered():
            self._queue.copy(data.ctypes.data, region[0].address + region[1], data.size)

    def _module(self, kernels: Sequence[Kernel]) -> Module:
        wanted = self.capabilities.subgroup_size
        sizes = [size for size in (1, *self.subgroup_sizes) if size >= wanted]
        if not sizes:
            raise KernelError(f"{self.name} has subgroups of {self.subgroup_sizes}, not of {wanted}")
        return kernel_module(kernels, self.capabilities, min(sizes))

    def source(self, kernels: Sequence[Kernel]) -> str:
        return self._module(kernels).text()

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        return self._module(kernels).binary()

    def load(self, binary: bytes) -> Any:
        with self._queue.entered():
            handle = self._queue.queue
        try:
            return dpctl.program.create_program_from_spirv(handle, binary, self._options)
        except dpctl.program.SyclProgramCompilationError:
            raise KernelError(f"{self.name} cannot build a module; DPCTL_VERBOSITY=error says why") from None

    def function(self, module: Any, header: Header) -> Any:
        if not module.has_sycl_kernel(symbol(header.name)):
            raise KernelError(f"the binary lacks {header.name}")
        return module.get_sycl_kernel(symbol(header.name))

    def record(self, steps: Sequence[Step], slots: int) -> Program:
        with self._queue.entered():
            return SyclProgram(self._queue, steps, slots, self.capabilities.max_groups)

    def synchronize(self) -> None:
        with self._queue.entered():
            self._queue.finish()
