"""The capabilities that exist only for speed. Each can be switched off, and kernels then take a portable path."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from opwright.ir import Capabilities


class FastPath(NamedTuple):
    name: str
    #: The capabilities of a device that lacks it.
    limits: Mapping[str, Any]
    #: The path that it builds on.
    needs: str = ""

    def is_in(self, capabilities: Capabilities) -> bool:
        return any(getattr(capabilities, field) != value for field, value in self.limits.items())


#: Each comes after the one that it needs. Stored calibrations use these names.
FAST_PATHS = (
    FastPath("f16 instructions", {"native_half": False, "native_f16x2": False}),
    FastPath("subgroups", {"subgroup_size": 1}),
    FastPath("int8 dot products", {"native_dot": False, "unsigned_dot": False}),
    FastPath("tensor cores", {"mma_shape": None}, "subgroups"),
    FastPath("bf16 tensor cores", {"mma_bf16": False}, "tensor cores"),
    FastPath("fragments in registers", {"mma_registers": False}, "tensor cores"),
    FastPath("mma.sync", {"mma_sync": False}, "fragments in registers"),
    FastPath("wgmma", {"wgmma": False}, "mma.sync"),
)


def offered(capabilities: Capabilities) -> list[str]:
    return [path.name for path in FAST_PATHS if path.is_in(capabilities)]


def without(capabilities: Capabilities, names: Collection[str]) -> Capabilities:
    """With these paths switched off, and all that build on them."""
    gone = set(names)
    for path in FAST_PATHS:
        if path.name in gone or path.needs in gone:
            gone.add(path.name)
            capabilities = replace(capabilities, **path.limits)
    return capabilities
