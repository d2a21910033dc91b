"""Measured thresholds and tile sizes. They choose between algorithms and size their work, for speed alone.

A value that differs by family of device is a `ByFamily`. One that a single family reads has CPU or GPU in its name, or
the kind of GPU kernel that reads it: WGMMA (Hopper), MMA (other tensor cores) or SIMT (no tensor cores).
Hardware limits are not here: they come from the device's `Capabilities`.
"""

from typing import Any

from opwright.ir import Capabilities
from opwright.kernels.tuning.attention import *  # noqa: F403
from opwright.kernels.tuning.conv import *  # noqa: F403
from opwright.kernels.tuning.cpu import *  # noqa: F403
from opwright.kernels.tuning.gemm import *  # noqa: F403
from opwright.kernels.tuning.general import *  # noqa: F403
from opwright.kernels.tuning.quantized import *  # noqa: F403
from opwright.kernels.tuning.rates import *  # noqa: F403
from opwright.kernels.tuning.registers import *  # noqa: F403
from opwright.kernels.tuning.sequences import *  # noqa: F403
from opwright.kernels.tuning.vision import *  # noqa: F403


def for_device(capabilities: Capabilities, name: str) -> Any:
    """The value of this name, or what `opwright tune` found in its place. The GPUs' values here are from Hopper."""
    usual = globals()[name]
    return type(usual)(capabilities.tuned[name]) if name in capabilities.tuned else usual
