"""A Vulkan device, as the rest of opwright sees it."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from opwright.backends import fragment_layout
from opwright.backends.device import Bytes, Device, Header, Kind, Memory, Program, Region, Step
from opwright.backends.spirv.emitter import uses_subgroups
from opwright.backends.spirv.module import Module
from opwright.backends.spirv.shader import shader_module
from opwright.backends.vulkan import loop_limit
from opwright.backends.vulkan.adapter import ARGUMENT_BYTES, VERSION_1_3, Adapter
from opwright.backends.vulkan.context import Context
from opwright.backends.vulkan.driver import NULL, check, ffi, lib, listed, pointer, text, vk
from opwright.backends.vulkan.pipelines import Shader
from opwright.backends.vulkan.program import VulkanProgram
from opwright.errors import DeviceError, KernelError, OutOfMemoryError
from opwright.ir import Capabilities, Kernel
from opwright.lifetime import releasing

_KINDS: dict[int, Kind] = {
    lib.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "gpu",
    lib.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
_NO_DRIVER = "no Vulkan driver was found: install your GPU's, or mesa-vulkan-drivers on Debian"
#: Before each shader of a binary: the bytes of its name and of its code, and its three flags.
_ENTRY = struct.Struct("<II???")


def _instance() -> Any:
    offered = listed(lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", NULL)
    portability = [name for each in offered if (name := text(each.extensionName)) == "VK_KHR_portability_enumeration"]
    info = vk.VkInstanceCreateInfo(
        flags=lib.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
        pApplicationInfo=vk.VkApplicationInfo(pEngineName="opwright", apiVersion=VERSION_1_3),
        ppEnabledExtensionNames=portability or None,
    )
    instance = ffi.new("VkInstance*")
    result = lib.vkCreateInstance(pointer(info), NULL, instance)
    if result == lib.VK_ERROR_INCOMPATIBLE_DRIVER:
        raise DeviceError(_NO_DRIVER)
    check(result)
    return instance[0]


def find_devices() -> list["VulkanDevice | str"]:
    instance = _instance()
    try:
        handles = list(listed(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance))
    except DeviceError as error:  # which is how the loader answers when no driver finds its hardware
        raise DeviceError(f"{_NO_DRIVER} ({error})") from None
    adapters = [Adapter(instance, handle) for handle in handles]
    usable = [adapter for adapter in adapters if not adapter.problem]
    ruled_out = [f"{each.name} is ruled out: {each.problem}" for each in adapters if each.problem]
    if not usable:
        raise DeviceError("; ".join(ruled_out) or _NO_DRIVER)
    return [*(VulkanDevice(index, adapter) for index, adapter in enumerate(usable)), *ruled_out]


class VulkanDevice(Device):
    backend = "vulkan"
    reads_early = True

    def __init__(self, index: int, adapter: Adapter) -> None:
        self.name = f"vulkan:{index}"
        self.description = adapter.name
        self.driver = adapter.driver
        self.kind = _KINDS.get(adapter.type, "integrated")
        self.memory_bytes = adapter.memory_bytes
        self.claimed = adapter.capabilities()
        self.dialect = dialect = adapter.dialect()
        self.target = f"Vulkan {dialect}"
        #: What the driver promises. Where it promises nothing, it may do as it likes.
        self.float_mode: dict[str, str] = {}
        for bits in (32, 16):
            self.float_mode[f"f{bits} rounding"] = "nearest" if bits in dialect.nearest_even else "unspecified"
            self.float_mode[f"f{bits} subnormals"] = "kept" if bits in dialect.keeps_subnormals else "unspecified"
        self._context = Context(adapter)
        self._cuts_loops = adapter.v12.driverID == lib.VK_DRIVER_ID_MESA_LLVMPIPE
        #: The pipelines that end with `loop_limit`'s canary.
        self._with_canary: set[Any] = set()

    def confirmed(self, capabilities: Capabilities) -> Capabilities:
        if capabilities.mma_registers and not fragment_layout.is_known(self.twin(capabilities), capabilities):
            return replace(capabilities, mma_registers=False)
        return capabilities

    def allocate(self, size: int) -> Memory:
        if size > (most := self.capabilities.max_allocation):
            raise OutOfMemoryError(f"{self.name} cannot allocate {size:,} bytes: its limit is {most:,} in one piece")
        with self._context.entered():
            try:
                return self._context.allocate(size)
            except OutOfMemoryError as error:
                raise OutOfMemoryError(f"{self.name} cannot allocate {size:,} bytes: {error}") from None

    def free(self, memory: Memory) -> None:
        self._context.later(partial(self._context.free, memory))
        self._context.tidy()

    def write(self, region: Region, data: Bytes) -> None:
        with self._context.entered():
            self._context.queue.write(region, data)

    def read(self, region: Region, data: Bytes) -> None:
        with self._context.entered():
            self._context.queue.read(region, data)

    def read_later(self, region: Region, data: Bytes) -> Callable[[], None]:
        with self._context.entered():
            finish = self._context.queue.read_later(region, data)

        def wait() -> None:
            with self._context.entered():
                finish()

        return wait

    def _module(self, kernel: Kernel) -> Module:
        if (wanted := self.capabilities.subgroup_size) > self.dialect.subgroup_size:
            raise KernelError(f"{self.name} has subgroups of {self.dialect.subgroup_size}, not of {wanted}")
        if (count := len(kernel.buffers) + len(kernel.scalars)) >= ARGUMENT_BYTES // 8:
            raise KernelError(f"{kernel.name} has {count} arguments, and {self.name} takes {ARGUMENT_BYTES // 8 - 1}")
        if self._needs_canary(kernel):
            kernel = loop_limit.with_canary(kernel, self.capabilities)
        return shader_module(kernel, self.capabilities, self.dialect)

    def _needs_canary(self, kernel: Kernel) -> bool:
        return self._cuts_loops and loop_limit.has_loop(kernel)

    def source(self, kernels: Sequence[Kernel]) -> str:
        return "\n\n".join(self._module(kernel).text() for kernel in kernels)

    def compile(self, kernels: Sequence[Kernel]) -> bytes:
        parts = []
        for kernel in kernels:
            name = kernel.name.encode()
            code = self._module(kernel).binary()
            flags = uses_subgroups(kernel), self.dialect.full_subgroups(kernel), self._needs_canary(kernel)
            parts += [_ENTRY.pack(len(name), len(code), *flags), name, code]
        return b"".join(parts)

    def load(self, binary: bytes) -> dict[str, Shader]:
        shaders = {}
        at = 0
        while at < len(binary):
            name_bytes, code_bytes, *flags = _ENTRY.unpack(binary[at : at + _ENTRY.size].ljust(_ENTRY.size, b"\xff"))
            name_at, code_at = at + _ENTRY.size, at + _ENTRY.size + name_bytes
            if (at := code_at + code_bytes) > len(binary):
                raise KernelError(f"{self.name} cannot load a binary that is damaged")
            shaders[binary[name_at:code_at].decode(errors="replace")] = Shader(binary[code_at:at], *flags)
        return shaders

    def function(self, module: dict[str, Shader], header: Header) -> Any:
        if header.name not in module:
            raise KernelError(f"the binary lacks {header.name}")
        with self._context.entered():
            pipelines = self._context.pipelines
        pipeline = pipelines.build(header.name, module[header.name])  # slow, and safe outside the lock
        if module[header.name].has_canary:
            self._with_canary.add(pipeline)
        return pipeline

    def record(self, steps: Sequence[Step], slots: int) -> Program:
        if not any(step.function in self._with_canary for step in steps):
            return VulkanProgram(self._context, steps, self.capabilities.max_groups)
        flag = (self.allocate(loop_limit.FLAG_BYTES), 0)
        steps = [x._replace(buffers=(*x.buffers, flag)) if x.function in self._with_canary else x for x in steps]
        program = VulkanProgram(self._context, steps, self.capabilities.max_groups)
        token = releasing(self._context.later, partial(self._context.free, flag[0]))
        return loop_limit.CheckedProgram(self, program, flag, token)

    def synchronize(self) -> None:
        with self._context.entered():
            self._context.queue.finish()
