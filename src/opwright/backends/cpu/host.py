"""The processor as a target for LLVM, and what kernels may count on it for."""

from typing import NamedTuple

import llvmlite.binding as llvm

from opwright.ir import Capabilities
from opwright.system import processors


class Processor(NamedTuple):
    """A target for LLVM."""

    triple: str
    model: str
    features: frozenset[str]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def absent(self) -> list[str]:
        """Features that LLVM must not use. A model's name implies some that a virtual machine may hide."""
        x86 = {"avx", "avx2", "avx512f", "fma", "f16c"}
        implied = x86 if self.is_x86 else {"sve", *processors.ARM_FEATURES} if self.is_arm else set()
        return sorted(implied - self.features)

    def capabilities(self, threads: int, memory_bytes: int) -> Capabilities:
        has = self.features.__contains__
        arm = self.is_arm
        wide = has("avx512bw") and has("avx512vl")
        return Capabilities(
            vector_lanes=16 if wide else 8 if has("avx2") else 4,
            vector_registers=32 if wide or arm else 16,
            compute_units=threads,
            max_group_size=1,
            max_groups=2**31 - 1,
            shared_bytes=1 << 20,  # on the stack
            max_allocation=memory_bytes,
            max_arguments=1 << 20,
            float64=True,
            native_half=has("f16c") or arm,
            native_fma=has("fma") or arm,
            native_dot=has("avx2") or has("dotprod"),
            unsigned_dot=has("avx2"),
            byte_dot=has("avx512vnni") or (has("avxvnni") and not wide) or has("dotprod"),
            i8mm=has("i8mm"),
            multiplies_by_lane=arm,
            native_lookup=has("ssse3") or arm,
            amx=wide and has("amx-tile") and has("amx-bf16"),
            amx_int8=has("amx-int8"),
            dot_bf16=wide and has("avx512bf16"),
            prefers_one_stream=self.model == "znver5",
        )


def host_processor() -> Processor:
    processor = Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), frozenset())
    if processor.is_arm:  # LLVM reports few of Arm's features, and on some systems none
        return processor._replace(features=processors.arm_features() | {"neon", "fp-armv8"})
    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot read them on every architecture
        return processor
    if "amx-tile" in features and not processors.permit_amx():
        features = frozenset(name for name in features if not name.startswith("amx-"))
    return processor._replace(features=features)
