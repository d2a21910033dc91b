"""What a physical device offers, and the logical device that is made from it."""

import os
from itertools import pairwise
from typing import Any

from opwright.backends.spirv.shader import Dialect
from opwright.backends.vulkan.driver import NULL, create, ffi, lib, listed, pointer, text, vk
from opwright.backends.vulkan.heaps import Heaps, room_in_budget
from opwright.backends.vulkan.subgroups import Offer
from opwright.ir import Capabilities
from opwright.system import processors

VERSION_1_2, VERSION_1_3 = (1 << 22 | minor << 12 for minor in (2, 3))
#: The size of the uniform block that holds one launch's arguments.
ARGUMENT_BYTES = 4096

_COOPERATIVE_MATRIX = "VK_KHR_cooperative_matrix"
_BFLOAT16 = "VK_KHR_shader_bfloat16"
#: The bindings predate that extension. This is the number of both its structure of features and its component type.
_BFLOAT16_CODE = 1000141000
_SUBSET = "VK_KHR_portability_subset"
_BUDGET = "VK_EXT_memory_budget"
_NVIDIA, _INTEL = 0x10DE, 0x8086
_AMD_CORES = "VK_AMD_shader_core_properties"
#: From RDNA 2 on, a SIMD holds this many subgroups. No earlier generation has the same number.
_RDNA2_WAVES = 16
#: Part of Vulkan 1.3. Older releases of MoltenVK have it as an extension.
_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
#: For each structure of features, those that every kernel may need and those that are used where present.
_FEATURES = {
    "Features": (("shaderInt64", "shaderInt16"), ()),
    "Vulkan11Features": (("storageBuffer16BitAccess",), ()),
    "Vulkan12Features": (
        ("bufferDeviceAddress", "timelineSemaphore", "shaderInt8", "storageBuffer8BitAccess"),
        ("shaderFloat16", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"),
    ),
    "Vulkan13Features": ((), ("subgroupSizeControl", "computeFullSubgroups", "shaderIntegerDotProduct")),
    "SubgroupSizeControlFeatures": ((), ("subgroupSizeControl", "computeFullSubgroups")),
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
        self.subgroups = self._subgroups()
        self.heaps = Heaps.of(self.handle, self.type == lib.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU)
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
        exists = {
            "Vulkan13Features": self.version >= VERSION_1_3,
            "SubgroupSizeControlFeatures": self.version < VERSION_1_3 and _SIZE_CONTROL in self.extensions,
            "CooperativeMatrixFeaturesKHR": _COOPERATIVE_MATRIX in self.extensions,
        }
        if not exists.get(name, True):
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
        wanted = {_COOPERATIVE_MATRIX, _SUBSET, _BUDGET, _SIZE_CONTROL, *[_BFLOAT16] * self._has_bfloat16()}
        extensions = self.extensions & wanted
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

    def room(self, heap: int) -> int:
        """The bytes that a heap can still give. Past its budget a driver pages, or takes memory from the desktop."""
        return room_in_budget(self.handle, heap) if _BUDGET in self.extensions else self.heaps.sizes[heap]

    @property
    def memory_bytes(self) -> int:
        return self.heaps.total_bytes(processors.memory_bytes())

    @property
    def driver(self) -> str:
        version = f"{self.version >> 22}.{self.version >> 12 & 1023}"
        return f"Vulkan {version}, {text(self.v12.driverName)} {text(self.v12.driverInfo)}"

    @property
    def cache_name(self) -> str:
        properties = self._properties
        return f"{properties.vendorID:x}-{properties.deviceID:x}-{bytes(properties.pipelineCacheUUID).hex()}"

    def _subgroups(self) -> Offer:
        compute = lib.VK_SHADER_STAGE_COMPUTE_BIT
        vendor = self._properties.vendorID
        default = self.v11.subgroupSize
        if not self.has("computeFullSubgroups"):
            return Offer(vendor, default, default, default, is_usable=False, takes_requests=False)
        control = self.v13 or self._query("SubgroupSizeControlProperties")
        shuffles = self.v11.subgroupSupportedOperations & lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        is_usable = bool(shuffles and self.v11.subgroupSupportedStages & compute)
        takes_requests = self.has("subgroupSizeControl") and bool(control.requiredSubgroupSizeStages & compute)
        self._most_subgroups = control.maxComputeWorkgroupSubgroups
        return Offer(vendor, default, control.minSubgroupSize, control.maxSubgroupSize, is_usable, takes_requests)

    def _widths(self, control: str, independence: int, wanted: tuple[int, ...] = (16, 32, 64)) -> tuple[int, ...]:
        """The float widths that can be given a control. Some devices set it only for several widths at once."""
        together: dict[int, list[tuple[int, ...]]] = {
            lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL: [(16,), (32,), (64,)],
            lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: [(32,), (16, 64)],
        }
        groups = together.get(independence, [(16, 32, 64)])
        offered = {width for width in wanted if getattr(self.v12, f"shader{control}Float{width}")}
        return tuple(width for group in groups if offered.issuperset(group) for width in group)

    def _is_amd_before_rdna2(self) -> bool:
        if _AMD_CORES not in self.extensions:
            return False
        return bool(self._query("ShaderCorePropertiesAMD").wavefrontsPerSimd != _RDNA2_WAVES)

    def _thread_registers(self) -> int:
        """Only NVIDIA's GPUs, and AMD's from RDNA 2 on, run well with 256. Intel's have 64 in a subgroup of 16."""
        if self.type == lib.VK_PHYSICAL_DEVICE_TYPE_CPU:
            return 256
        if _AMD_CORES not in self.extensions:
            return {_NVIDIA: 256, _INTEL: 64}.get(self._properties.vendorID, 128)
        # Before Mesa 23, RADV uses only 128 of RDNA 3's, which is the first generation with this dot product.
        is_old_radv = self.v12.driverID == lib.VK_DRIVER_ID_MESA_RADV and self._properties.driverVersion >> 22 < 23
        is_rdna3 = self.v13 and self.v13.integerDotProduct4x8BitPackedMixedSignednessAccelerated
        return 128 if self._is_amd_before_rdna2() or (is_old_radv and is_rdna3) else 256

    def dialect(self) -> Dialect:
        # There `mad` is one instruction only as `v_mad_f32`, which rounds as two would but flushes subnormals.
        subnormals = (16, 64) if self._is_amd_before_rdna2() else (16, 32, 64)
        return Dialect(
            nearest_even=self._widths("RoundingModeRTE", self.v12.roundingModeIndependence),
            keeps_subnormals=self._widths("DenormPreserve", self.v12.denormBehaviorIndependence, subnormals),
            keeps_specials=self._widths("SignedZeroInfNanPreserve", lib.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL),
            subgroup_size=self.subgroups.size,
            hides_sign_extension=self.v12.driverID == lib.VK_DRIVER_ID_MESA_LLVMPIPE,
            only_fma=self.v12.driverID == lib.VK_DRIVER_ID_MOLTENVK,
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
        registers = self._thread_registers()
        useful = 1024 if registers == 256 else 512  # a workgroup's threads share one compute unit's registers
        group = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], useful)
        if self.subgroups.requested:
            group = min(group, self._most_subgroups * dialect.subgroup_size)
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
            thread_registers=registers,
            max_allocation=min(largest, self.v13.maxBufferSize if self.v13 else largest) // 256 * 256,
            max_arguments=ARGUMENT_BYTES // 8,
            float64=False,  # float64's math functions are the device's own, and Vulkan has none
            native_half=native_half,
            native_f16x2=native_half,
            native_fma=False,  # Vulkan lets Fma round twice
            native_dot=self.has("shaderIntegerDotProduct"),
            mma_shape=mma_shape,
            mma_registers=mma_shape == (16, 16, 16) and dialect.subgroup_size == 32,  # a guess, which the device tries
            mma_bf16=self._has_bfloat16() and mma_shape in self._mma_shapes(_BFLOAT16_CODE),
        )
