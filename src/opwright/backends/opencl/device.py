"""An OpenCL device: its limits, memory and programs."""

import itertools
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import pyopencl as cl

from opwright.backends.device import Bytes, Device, Header, Kind, Memory, Program, Region, Step, symbol
from opwright.backends.opencl.dialect import (
    Dialect,
    find_dialect,
    is_pocl,
    nvidia_architecture,
    preferred_subgroup,
    rounds_division,
)
from opwright.backends.opencl.driver import Driver, Handle
from opwright.backends.opencl.printer import print_program
from opwright.backends.opencl.program import OpenClProgram
from opwright.errors import OutOfMemoryError
from opwright.ir import Capabilities, Kernel

_AMD, _INTEL = 0x1002, 0x8086
#: NVIDIA's driver takes a little local memory for itself from every kernel.
_NVIDIA_RESERVED_BYTES = 64
_serials = itertools.count()
_dialect_of = cache(find_dialect)


class _Allocation(NamedTuple):
    buffer: Any
    serial: int


def kind_of(handle: Any) -> Kind | None:
    if handle.type & cl.device_type.CPU:
        return "software"
    if handle.type & cl.device_type.GPU:
        return "integrated" if handle.host_unified_memory else "gpu"
    return None  # an FPGA takes hours over a build


def _group_limit(handle: Any) -> int:
    """A size at which every kernel launches. Only some compilers fit a kernel's registers to its declared size."""
    if nvidia_architecture(handle) or kind_of(handle) == "software":
        safe = 1024
    else:
        safe = 256 if handle.vendor_id in (_AMD, _INTEL) else 128
    return int(min(safe, handle.max_work_group_size, handle.max_work_item_sizes[0]))


def _float_mode(handle: Any) -> dict[str, str]:
    flags, single = cl.device_fp_config, handle.single_fp_config
    return {
        "f32 rounding": "nearest" if single & flags.ROUND_TO_NEAREST else "zero",
        "f32 subnormals": "kept" if single & flags.DENORM else "flushed",
        "f32 divide and sqrt": "correctly rounded" if rounds_division(handle) else "within 3 ulp",
        # Halves are only converted, and OpenCL requires this much of every device.
        "f16 rounding": "nearest",
        "f16 subnormals": "kept",
    }


class OpenClDevice(Device):
    backend = name = "opencl"

    def __init__(self, handle: Any) -> None:
        self.description = handle.name.strip()
        self.driver = f"{handle.platform.name.strip()} {handle.driver_version.strip()}"
        self.kind = kind_of(handle) or "gpu"
        self.memory_bytes = int(handle.global_mem_size)
        self.float_mode = _float_mode(handle)
        self._driver = Driver(handle)
        #: PoCL has a cache of its own. To give a binary, it compiles every kernel once more, in a form that never runs.
        self._keeps_text = is_pocl(handle)
        # Built in several threads, some kernels hang Intel's CPU runtime, and Oclgrind aborts.
        self._compiles_in_parallel = self._keeps_text or (self.kind != "software" and "Oclgrind" not in self.driver)
        #: Builds by their binaries, until they are loaded: loading would otherwise build it again.
        self._built: dict[bytes, Handle] = {}

    @property
    def dialect(self) -> Dialect:
        """Found on first use, because it takes a context and a build."""
        with self._driver.entered():
            return _dialect_of(self._driver)

    @cached_property
    def claimed(self) -> Capabilities:  # type: ignore[override]
        handle = self._driver.device
        found = self.dialect
        nvidia = nvidia_architecture(handle)
        group_limit = _group_limit(handle)
        return Capabilities(
            compute_units=handle.max_compute_units,
            max_group_size=group_limit,
            max_groups=(2**31 - 1) // (1 if nvidia else group_limit),  # some drivers count threads in 32 bits
            subgroup_size=preferred_subgroup(found.subgroup_sizes),
            shared_bytes=handle.local_mem_size - (_NVIDIA_RESERVED_BYTES if nvidia else 0),
            thread_registers=64 if handle.vendor_id == _INTEL and self.kind != "software" else 256,
            max_allocation=handle.max_mem_alloc_size,
            max_arguments=min(handle.max_parameter_size // 8, 255),  # many drivers compile by way of SPIR-V
            float64="cl_khr_fp64" in handle.extensions.split(),
            native_half="half" in found.features,
            native_fma=True,
            native_dot="dot" in found.features,
            slow_compiler=self.kind == "software",
        )

    @cached_property
    def target(self) -> str:  # type: ignore[override]
        spellings = (f"{feature}={spelling.name}" for feature, spelling in self.dialect.features.items())
        return " ".join([self.description, self.driver, self._driver.device.version, self.dialect.options, *spellings])

    def allocate(self, size: int) -> Memory:
        if size > (limit := self.capabilities.max_allocation):
            raise OutOfMemoryError(f"{self.name} cannot allocate {size:,} bytes: its limit for one piece is {limit:,}")
        buffer = self._driver.buffer(max(size, 1))
        return Memory(size, buffer.int_ptr, _Allocation(buffer, next(_serials)))

    def free(self, memory: Memory) -> None:
        memory.handle = None  # the driver keeps it until queued work is done

    def write(self, region: Region, data: Bytes) -> None:
        if data.size:
            self._driver.copy("clEnqueueWriteBuffer", region[0].address, region[1], data.ctypes.data, data.size)

    def read(self, region: Region, data: Bytes) -> None:
        if data.size:
            self._driver.copy("clEnqueueReadBuffer", region[0].address, region[1], data.ctypes.data, data.size)

    def source(self, kernels: Sequence[Kernel]) -> str:
        return print_program(kernels, self.capabilities, self.dialect)

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        text = self.dialect.prelude + self.source(kernels)
        program = self._driver.build_source(text, self.dialect.options)
        binary = text.encode() if self._keeps_text else self._driver.binary_of(program)
        self._built[binary] = program
        return binary

    def load(self, binary: bytes) -> Handle:
        if program := self._built.pop(binary, None):
            return program
        if self._keeps_text:
            return self._driver.build_source(binary.decode(errors="replace"), self.dialect.options)
        return self._driver.build_binary(binary, self.dialect.options)

    def function(self, module: Handle, header: Header) -> Handle:
        self._driver.kernel(module, symbol(header.name))  # only to raise now if it is missing
        return module

    def record(self, steps: Sequence[Step], slots: int) -> Program:
        return OpenClProgram(self._driver, steps, slots, self.capabilities.max_groups)

    def synchronize(self) -> None:
        with self._driver.entered():
            self._driver.call("clFinish", self._driver.queue.int_ptr)
