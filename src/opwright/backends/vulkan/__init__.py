"""Any GPU with a Vulkan 1.2 driver. Kernels reach it as SPIR-V, so no compiler is needed."""

from opwright.backends.device import Device
from opwright.errors import DeviceError


def discover() -> list[Device | str]:
    try:
        from opwright.backends.vulkan.device import find_devices
    except OSError as error:  # the bindings open the loader when they are imported
        raise DeviceError("the Vulkan loader is missing: install it (libvulkan1 on Debian) and a driver") from error
    return list(find_devices())
