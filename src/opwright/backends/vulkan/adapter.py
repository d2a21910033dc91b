"""What a physical device offers, and the logical device that is made from it."""

import os
from itertools import pairwise
from typing import Any

from opwright.backends.spirv.shader import Dialect
from opwright.backends.vulkan.driver import NULL, create, ffi, lib, listed, pointer, text, vk
from opwright.ir import Capabilities

VERSION_1_2, VERSION_1_3 = (1 << 22 | minor << 12 for minor in (2, 3))
#: The size of the uniform block that holds one launch's arguments.
ARGUMENT_BYTES = 4096

_COOPERATIVE_MATRIX = "VK_KHR_cooperative_matrix"
_BFLOAT16 = "VK_KHR_shader_bfloat16"
#: The bindings predate that extension. This is the number of both its structure of features and its component type.
_BFLOAT16_CODE = 1000141000
_SUBSET = "VK_KHR_portability_subset"
#: For each structure of features, those that every kernel may need and those that are used where present.
_FEATURES = {
    "Features": (("shaderInt64", "shaderInt16"), ()),
    "Vulkan11Features": (("storageBuffer16BitAccess",), ()),
    "Vulkan12Features": (
        ("bufferDeviceAddress", "timelineSemaphore", "shaderInt8", "storageBuffer8BitAccess"),
        ("shaderFloat16", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
    ),
    "Vulkan13Features": ((), ("subgroupSizeControl", "computeFullSubgroups", "shaderIntegerDotProduct")),
    "CooperativeMatrixFeaturesKHR": ((), ("cooperativeMatrix",)),
}
#: Where a vendor tells the number of compute units.
_PROCESSORS = {
    "VK_NV_shader_sm_builtins": ("ShaderSMBuiltinsPropertiesNV", "shaderSMCount"),
    "VK_AMD_shader_core_properties2": ("ShaderCoreProperties2AMD", "activeComputeUnitCount"),
}


def _structure(name: str, **fields: Any) -> Any:
    return getattr(vk, f"VkPhysicalDevice{name}")(**fields)


def _bfloat16_features(enabled: bool) -> Any:
    """It has the layout of this older structure. Its flags are for the type, dot products and cooperative matrices."""
    return _structure(
        "BufferDeviceAddressFeatures",
        sType=_BFLOAT16_CODE,
        bufferDeviceAddress=enabled,
        bufferDeviceAddressMultiDevice=enabled,
    )


class Adapter:
    """A physical device. If `problem` is not empty, opwright cannot use it."""

    def __init__(self, instance: Any, handle: Any) -> None:
        self._instance = instance
        self.handle = handle
        self._properties = ffi.new("VkPhysicalDeviceProperties*")
        lib.vkGetPhysicalDeviceProperties(handle, self._properties)
        self.name = text(self._properties.deviceName)
        self.limits = self._properties.limits
        self.version = self._properties.apiVersion
        self.type = self._properties.deviceType
        self.problem = "it predates Vulkan 1.2" if self.version < VERSION_1_2 else self._inspect()

    def _inspect(self) -> str:
        extensions = listed(lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", self.handle, NULL)
        self.extensions = {text(extension.extensionName) for extension in extensions}
        self.features = {name: self._features(name) for name in _FEATURES}
        self.v11 = self._query("Vulkan11Properties")
        self.v12 = self._query("Vulkan12Properties")
        self.v13: Any = self._query("Vulkan13Properties") if self.version >= VERSION_1_3 else None
        self.memory = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(self.handle, self.memory)
        families = listed(lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", self.handle)
        usable = [at for at, family in enumerate(families) if family.queueFlags & lib.VK_QUEUE_COMPUTE_BIT]
        # A queue that cannot draw does not wait behind the desktop.
        self.family = min(usable, key=lambda at: families[at].queueFlags & lib.VK_QUEUE_GRAPHICS_BIT, default=None)
        missing = [name for needed, _ in _FEATURES.values() for name in needed if not self.has(name)]
        missing += ["a compute queue"] * (self.family is None)
        return f"it lacks {', '.join(missing)}" if missing else ""

    def _query(self, name: str) -> Any:
        found = _structure(name)
        kind = "Features2" if "Features" in name else "Properties2"
        head = _structure(kind, pNext=pointer(found))
        getattr(lib, f"vkGetPhysicalDevice{kind}")(self.handle, pointer(head))
        return found

    def _features(self, name: str) -> list[str]:
        if (name == "Vulkan13Features" and self.version < VERSION_1_3) or (
            "KHR" in name and _COOPERATIVE_MATRIX not in self.extensions
        ):
            return []
        if name == "Features":
            offered = ffi.new("VkPhysicalDeviceFeatures*")
            lib.vkGetPhysicalDeviceFeatures(self.handle, offered)
        else:
            offered = self._query(name)
        return [feature for group in _FEATURES[name] for feature in group if getattr(offered, feature)]

    def has(self, feature: str) -> bool:
        return any(feature in offered for offered in self.features.values())

    def open(self) -> Any:
        """A logical device with one queue, and every feature that kernels may use."""
        enabled = {name: _structure(name, **dict.fromkeys(on, 1)) for name, on in self.features.items() if on}
        core, *chain = enabled.values()
        chain += [_bfloat16_features(True)] * self._has_bfloat16()
        extensions = self.extensions & {_COOPERATIVE_MATRIX, _SUBSET, *[_BFLOAT16] * self._has_bfloat16()}
        for structure, following in pairwise(chain):
            structure.pNext = pointer(following)
        # A list copies its structures but not the arrays that they own, so this one must outlive the call by name.
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=pointer(chain[0]),
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=sorted(extensions) or None,
            pEnabledFeatures=core,
        )
        return create("Device", self.handle, info)

    def memory_type(self, allowed: int, needed: int, wanted: int, unwanted: int) -> int:
        """The best memory type among the `allowed` bits that has the `needed` properties."""
        flags = {at: self.memory.memoryTypes[at].propertyFlags for at in range(self.memory.memoryTypeCount)}
        usable = [at for at in flags if allowed >> at & 1 and flags[at] & needed == needed]
        return min(usable, key=lambda at: (~flags[at] & wanted, flags[at] & unwanted))

    @property
    def memory_bytes(self) -> int:
        heaps = (self.memory.memoryHeaps[at] for at in range(self.memory.memoryHeapCount))
        return max(int(heap.size) for heap in heaps if heap.flags & lib.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)

    @property
    def driver(self) -> str:
        version = f"{self.version >> 22}.{self.version >> 12 & 1023}"
        return f"Vulkan {version}, {text(self.v12.driverName)} {text(self.v12.driverInfo)}"

    @property
    def cache_name(self) -> str:
        properties = self._properties
        return f"{properties.vendorID:x}-{properties.deviceID:x}-{bytes(properties.pipelineCacheUUID).hex()}"

    @property
    def varies_subgroups(self) -> bool:
        """Whether the driver chooses among subgroup sizes, unless a pipeline names one."""
        return self.v13 is not None and bool(self.v13.minSubgroupSize != self.v13.maxSubgroupSize)

    def _subgroup_size(self) -> int:
        compute = lib.VK_SHADER_STAGE_COMPUTE_BIT
        usable = (
            self.has("computeFullSubgroups")
            and self.v11.subgroupSupportedStages & compute
            and self.v11.subgroupSupportedOperations & lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
            and (not self.varies_subgroups or self.v13.requiredSubgroupSizeStages & compute)
        )
        return int(self.v11.subgroupSize) if usable else 1

    def _widths(self, control: str, independence: int) -> tuple[int, ...]:
        """The float widths that can be given a control. Some devices set it only for several widths at once."""
        together: dict[int, list[tuple[int, ...]]] = {
            lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL: [(16,), (32,), (64,)],
            lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: [(32,), (16, 64)],
        }
        groups = together.get(independence, [(16, 32, 64)])
        offered = {width for width in (16, 32, 64) if getattr(self.v12, f"shader{control}Float{width}")}
        return tuple(width for group in groups if offered.issuperset(group) for width in group)

    def dialect(self) -> Dialect:
        return Dialect(
            nearest_even=self._widths("RoundingModeRTE", self.v12.roundingModeIndependence),
            keeps_subnormals=self._widths("DenormPreserve", self.v12.denormBehaviorIndependence),
            keeps_specials=self._widths("SignedZeroInfNanPreserve", lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL),
            subgroup_size=self._subgroup_size(),
            hides_sign_extension=self.v12.driverID == lib.VK_DRIVER_ID_MESA_LLVMPIPE,
        )

    def _has_bfloat16(self) -> bool:
        if _BFLOAT16 not in self.extensions or not self.has("cooperativeMatrix"):
            return False
        offered = _bfloat16_features(False)
        lib.vkGetPhysicalDeviceFeatures2(self.handle, pointer(_structure("Features2", pNext=pointer(offered))))
        return bool(offered.bufferDeviceAddress and offered.bufferDeviceAddressMultiDevice)

    def _mma_shapes(self, half: int) -> list[tuple[int, int, int]]:
        """Those with operands of this component type and a float32 accumulator."""
        if not all(map(self.has, ("cooperativeMatrix", "vulkanMemoryModel", "shaderFloat16"))):
            return []
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        function = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(self._instance, name.encode()))
        tag = lib.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR
        single = lib.VK_COMPONENT_TYPE_FLOAT32_KHR
        offers = listed(function, "VkCooperativeMatrixPropertiesKHR", self.handle, sType=tag)
        shapes = [
            (offer.MSize, offer.NSize, offer.KSize)
            for offer in offers
            if (offer.AType, offer.BType, offer.CType, offer.ResultType) == (half, half, single, single)
            and offer.scope == lib.VK_SCOPE_SUBGROUP_KHR
            and not offer.saturatingAccumulation
        ]
        return [shape for shape in shapes if max(shape) <= 16]

    def _compute_units(self) -> int:
        for extension, (structure, field) in _PROCESSORS.items():
            if extension in self.extensions:
                return int(getattr(self._query(structure), field))
        return os.cpu_count() or 1 if self.type == lib.VK_PHYSICAL_DEVICE_TYPE_CPU else 32

    def capabilities(self) -> Capabilities:
        dialect = self.dialect()
        limits = self.limits
        group = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024)
        if self.varies_subgroups and dialect.subgroup_size > 1:
            group = min(group, self.v13.maxComputeWorkgroupSubgroups * dialect.subgroup_size)
        largest = min(self.v11.maxMemoryAllocationSize, self.memory_bytes)
        controls = (dialect.nearest_even, dialect.keeps_subnormals, dialect.keeps_specials)
        shapes = self._mma_shapes(lib.VK_COMPONENT_TYPE_FLOAT16_KHR) if dialect.subgroup_size > 1 else []
        mma_shape = max(shapes, default=None)
        native_half = self.has("shaderFloat16") and all(16 in widths for widths in controls)
        return Capabilities(
            compute_units=self._compute_units(),
            max_group_size=1 << (group.bit_length() - 1),
            max_groups=min(limits.maxComputeWorkGroupCount[0], 2**31 - 1),
            subgroup_size=dialect.subgroup_size,
            shared_bytes=limits.maxComputeSharedMemorySize,
            max_allocation=min(largest, self.v13.maxBufferSize if self.v13 else largest) // 256 * 256,
            max_arguments=ARGUMENT_BYTES // 8,
            float64=False,  # float64's math functions are the device's own, and Vulkan has none
            native_half=native_half,
            native_f16x2=native_half,
            native_fma=False,  # Vulkan lets Fma round twice
            native_dot=self.has("shaderIntegerDotProduct"),
            mma_shape=mma_shape,
            mma_bf16=self._has_bfloat16() and mma_shape in self._mma_shapes(_BFLOAT16_CODE),
        )
