"""What a device can do. Kernels read this record and never a back end's name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Capabilities:
    """The defaults describe the least GPU that opwright supports. Tests lower a real device's record towards them."""

    #: Lanes of 32 bits in a vector register. Above 1 the CPU templates are used, and a workgroup is one thread.
    vector_lanes: int = 1
    #: Vector registers that a CPU template may keep live.
    vector_registers: int = 16
    #: Workgroups that run side by side at full speed: a GPU's SMs, or a CPU's cores.
    compute_units: int = 8
    max_group_size: int = 128
    #: Workgroups on one axis of the driver's grid. Kernels see one flat grid, which the back end folds.
    max_groups: int = 65535
    #: The size of a warp: the threads that `shuffle_xor` spans. With 1, reductions go through shared memory.
    subgroup_size: int = 1
    shared_bytes: int = 16384
    #: The 32-bit registers beyond which a GPU's thread spills, or leaves too few others running: 256, 128 or 64.
    thread_registers: int = 256
    #: The largest single allocation.
    max_allocation: int = 1 << 27
    #: The arguments that one kernel may take, at 8 bytes each. OpenCL promises 1,024 bytes.
    max_arguments: int = 128
    float64: bool = False
    #: Conversions between f32 and f16 round to nearest even and keep subnormals. If not, integer code does them.
    native_half: bool = False
    #: The same holds of a conversion from f32 to bf16.
    native_bf16: bool = False
    #: `ex2.approx` and `rcp.approx` exist, which `math/quick.py` uses.
    quick_math: bool = False
    #: The `fma` instruction rounds once. If not, `fma` is emulated.
    native_fma: bool = False
    #: The `dot` instruction exists (`dp4a`, VNNI). If not, it is written out with shifts and multiplies.
    native_dot: bool = False
    #: `dot` is fastest with unsigned bytes on the left, over their whole range.
    unsigned_dot: bool = False
    #: A CPU's `dot` of whole bytes is one instruction (VNNI, `sdot`). AVX2 alone takes several.
    byte_dot: bool = False
    #: Arm's int8 matrix product (`i8mm.py`) exists too.
    i8mm: bool = False
    #: A CPU's products take a factor from any lane of a register, as Arm's do. x86's broadcast it from memory.
    multiplies_by_lane: bool = False
    #: The `lookup` instruction exists for a whole vector. If not, it is written out with masks.
    native_lookup: bool = False
    #: A CPU's tile registers and their bf16 product (`amx.py`) exist. Then vectors have 16 lanes.
    amx: bool = False
    #: Their int8 product exists too.
    amx_int8: bool = False
    #: AVX-512's dot product of pairs of bf16 exists.
    dot_bf16: bool = False
    #: A core reads memory faster from one place than from several at once, unlike most.
    prefers_one_stream: bool = False
    #: The `pick_bytes` instruction exists (`prmt`), which stands in for `lookup`.
    picks_bytes: bool = False
    #: The `mad_f16x2` instruction exists. If not, it is computed in float32.
    native_f16x2: bool = False
    #: M, N and K of the tensor cores' f16 MMA (`mma.py`), if there is one.
    mma_shape: tuple[int, int, int] | None = None
    #: That MMA takes bf16 too.
    mma_bf16: bool = False
    #: That MMA is 16 x 16 x 16, and its fragments lie over a warp of 32 threads as `mma.sync`'s do.
    mma_registers: bool = False
    #: `mma.sync` itself, `ldmatrix` and `cp.async` exist, as from sm_80 on. Warps have 32 threads.
    mma_sync: bool = False
    #: Hopper's wgmma (`wgmma.py`) and TMA (`tma.py`) exist.
    wgmma: bool = False
    #: The driver may take minutes over a long unrolled kernel, as those of OpenCL and SYCL on a CPU do.
    slow_compiler: bool = False
    #: What `opwright tune` found for tables of `kernels/tuning`, by name. No binary depends on it but through its key.
    tuned: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)

    @property
    def is_cpu(self) -> bool:
        return self.vector_lanes > 1

    @property
    def has_i8mm(self) -> bool:
        """It is switched off with the dot product that it extends."""
        return self.i8mm and self.native_dot and self.byte_dot

    @property
    def adds_byte_pairs(self) -> bool:
        """Whether its dot products are made of the instructions in `byte_pairs.py`."""
        return self.is_cpu and self.native_dot and self.unsigned_dot and not self.byte_dot
