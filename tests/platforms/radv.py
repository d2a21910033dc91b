"""AMD's real shader compiler, with no AMD GPU: RADV builds for any generation that RADV_FORCE_FAMILY names."""

import dataclasses
import glob
import os
import re
import shutil
import subprocess
from collections import Counter
from functools import cache
from typing import NamedTuple
from unittest import mock

from vendor_tools import missing

from opwright.backends.spirv.emitter import uses_subgroups
from opwright.backends.spirv.shader import shader_module
from opwright.backends.vulkan import pipelines
from opwright.backends.vulkan.adapter import Adapter
from opwright.backends.vulkan.device import _instance
from opwright.backends.vulkan.driver import NULL, check, ffi, lib, listed, pointer, text, vk

#: GCN 4 and 5, and RDNA 1 to 3, with the compute units of a card of each.
FAMILIES = {"polaris10": 36, "vega10": 56, "navi10": 40, "navi21": 72, "gfx1100": 96}
_CAPTURE = (
    lib.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR | lib.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR
)


class Built(NamedTuple):
    #: By RADV's names, such as "Spilled VGPRs" and "Latency", which is its estimate of the cycles.
    statistics: dict[str, int]
    #: How often each instruction stands in the machine code.
    instructions: Counter[str]


class _Card(Adapter):
    memory_bytes = 8 << 30  # a forced family has none


def _manifests():
    """Other releases name the families differently, and abort on a name that they do not know."""
    query = ["dpkg-query", "--show", "--showformat=${Version}", "mesa-vulkan-drivers"]
    if not shutil.which(query[0]) or not subprocess.run(query, capture_output=True, check=False).stdout.startswith(
        b"22."
    ):
        missing("RADV 22", "Debian 12's mesa-vulkan-drivers")
    return os.pathsep.join(glob.glob("/usr/share/vulkan/icd.d/radeon_icd*.json"))


@cache
class Compiler:
    """Builds pipelines as the back end does, and asks the driver what it made of them."""

    def __init__(self, family):
        with mock.patch.dict(os.environ, RADV_FORCE_FAMILY=family, VK_ICD_FILENAMES=_manifests()):
            instance = _instance()
            adapter = _Card(instance, listed(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance)[0])
        create_info = vk.VkDeviceCreateInfo
        extensions = {"ppEnabledExtensionNames": ["VK_KHR_pipeline_executable_properties"]}
        with mock.patch.object(vk, "VkDeviceCreateInfo", lambda **fields: create_info(**fields | extensions)):
            self._device = adapter.open()
        self._pipelines = pipelines.Pipelines(adapter, self._device)
        self.capabilities = dataclasses.replace(adapter.capabilities(), compute_units=FAMILIES[family])
        self.dialect = adapter.dialect()

    def build(self, kernel, dialect=None):
        code = shader_module(kernel, self.capabilities, dialect or self.dialect).binary()
        shader = pipelines.Shader(code, uses_subgroups(kernel), self.dialect.full_subgroups(kernel))
        create_info = vk.VkComputePipelineCreateInfo
        with mock.patch.object(vk, "VkComputePipelineCreateInfo", lambda **x: create_info(**x, flags=_CAPTURE)):
            pipeline = self._pipelines.build(kernel.name, shader)
        executable = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline)
        names = re.findall(r"^\s+(\w+?)(?:_e32|_e64|_dpp|_sdwa)*\s", self._assembly(executable), re.MULTILINE)
        built = Built(self._statistics(executable), Counter(names))
        lib.vkDestroyPipeline(self._device, pipeline, NULL)
        return built

    def _function(self, name):
        return ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(self._device, name.encode()))

    def _statistics(self, executable):
        function = self._function("vkGetPipelineExecutableStatisticsKHR")
        tag = lib.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR
        found = listed(function, "VkPipelineExecutableStatisticKHR", self._device, pointer(executable), sType=tag)
        return {text(each.name): each.value.u64 for each in found}

    def _assembly(self, executable):
        function = self._function("vkGetPipelineExecutableInternalRepresentationsKHR")
        tag = lib.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR
        owner = (self._device, pointer(executable))
        forms = listed(function, "VkPipelineExecutableInternalRepresentationKHR", *owner, sType=tag)
        (form,) = (each for each in forms if text(each.name) == "Assembly")
        form.pData = assembly = ffi.new("char[]", form.dataSize)
        check(function(*owner, ffi.new("uint32_t*", len(forms)), forms))
        return text(assembly)
