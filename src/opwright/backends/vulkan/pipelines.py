"""Builds pipelines, which all have one layout, and keeps the driver's machine code on disk."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from opwright.backends.cache_files import cache_folder, write_whole
from opwright.backends.vulkan.adapter import ARGUMENT_BYTES, Adapter
from opwright.backends.vulkan.driver import NULL, check, create, ffi, lib, pointer, vk
from opwright.backends.vulkan.memory import Block
from opwright.errors import DeviceError, KernelError

#: A cache that has grown past this starts again, since all of it is read by each process.
_MAX_CACHE_BYTES = 64 << 20
_DIGEST_BYTES = 32
_ARGUMENTS = lib.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC


class Shader(NamedTuple):
    code: bytes
    uses_subgroups: bool
    full_subgroups: bool
    has_canary: bool = False


class Pipelines:
    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._device = device
        self._named_subgroup = adapter.subgroups.requested
        binding = vk.VkDescriptorSetLayoutBinding(
            descriptorType=_ARGUMENTS, descriptorCount=1, stageFlags=lib.VK_SHADER_STAGE_COMPUTE_BIT
        )
        self._set_layout = create(
            "DescriptorSetLayout", device, vk.VkDescriptorSetLayoutCreateInfo(pBindings=[binding])
        )
        self.layout = create("PipelineLayout", device, vk.VkPipelineLayoutCreateInfo(pSetLayouts=[self._set_layout]))
        self._path = cache_folder() / "vulkan-1" / adapter.cache_name
        saved = read_cache(self._path)
        start = ffi.from_buffer(saved) if saved else None
        info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(saved), pInitialData=start)
        self._cache = create("PipelineCache", device, info)
        self._saved_bytes = len(saved)

    def build(self, name: str, shader: Shader) -> Any:
        try:
            info = vk.VkShaderModuleCreateInfo(codeSize=len(shader.code), pCode=shader.code)
            module = create("ShaderModule", self._device, info)
            try:
                return self._pipeline(name, module, shader)
            finally:
                lib.vkDestroyShaderModule(self._device, module, NULL)
        except DeviceError as error:
            raise KernelError(f"cannot build {name}: {error}") from None

    def _pipeline(self, name: str, module: Any, shader: Shader) -> Any:
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=self._named_subgroup)
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=pointer(size) if shader.uses_subgroups and self._named_subgroup else None,
            flags=lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if shader.full_subgroups else 0,
            stage=lib.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=name,
        )
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout, basePipelineIndex=-1)
        pipeline = ffi.new("VkPipeline*")
        check(lib.vkCreateComputePipelines(self._device, self._cache, 1, pointer(info), NULL, pipeline))
        return pipeline[0]

    def descriptors(self, block: Block) -> Any:
        """The set that shows a kernel its arguments, at an offset into this block that is given when it is bound."""
        if block.descriptors == NULL:
            sizes = [vk.VkDescriptorPoolSize(type=_ARGUMENTS, descriptorCount=1)]
            block.pool = create(
                "DescriptorPool", self._device, vk.VkDescriptorPoolCreateInfo(maxSets=1, pPoolSizes=sizes)
            )
            info = vk.VkDescriptorSetAllocateInfo(descriptorPool=block.pool, pSetLayouts=[self._set_layout])
            sets = ffi.new("VkDescriptorSet[1]")
            check(lib.vkAllocateDescriptorSets(self._device, pointer(info), sets))
            window = vk.VkDescriptorBufferInfo(buffer=block.handle, offset=0, range=ARGUMENT_BYTES)
            write = vk.VkWriteDescriptorSet(
                dstSet=sets[0], descriptorCount=1, descriptorType=_ARGUMENTS, pBufferInfo=[window]
            )
            lib.vkUpdateDescriptorSets(self._device, 1, pointer(write), 0, NULL)
            block.descriptors = sets
        return block.descriptors

    def save(self) -> None:
        size = ffi.new("size_t*")
        if lib.vkGetPipelineCacheData(self._device, self._cache, size, NULL) or size[0] == self._saved_bytes:
            return
        data = ffi.new("char[]", size[0])
        if lib.vkGetPipelineCacheData(self._device, self._cache, size, data) == lib.VK_SUCCESS:
            write_cache(self._path, ffi.buffer(data, size[0])[:] if size[0] <= _MAX_CACHE_BYTES else b"")
            self._saved_bytes = size[0]


def read_cache(path: Path) -> bytes:
    """What `write_cache` wrote, or nothing. It has a digest because drivers trust what they are given."""
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    data = stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == stored[:_DIGEST_BYTES] else b""


def write_cache(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, hashlib.sha256(data).digest() + data)
