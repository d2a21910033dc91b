"""Compiles kernels with NVRTC, which needs no GPU.

The result is a cubin, which any driver of the same major version loads. PTX would need a driver as new as NVRTC.
"""

from collections.abc import Sequence

from opwright.backends.cuda import tma, wgmma
from opwright.backends.cuda.printer import PRELUDE, CudaPrinter
from opwright.backends.cuda.toolkit import nvrtc
from opwright.errors import KernelError
from opwright.ir import Capabilities, Kernel
from opwright.ir.scalarize import scalarize

#: Only this architecture has wgmma.
_HOPPER = 90
#: These have no arithmetic on f16, or as sm_61 a 64th of float32's.
_WITHOUT_F16X2 = (50, 52, 61)


def can_overlap(architecture: int) -> bool:
    """Whether it has programmatic dependent launch."""
    return architecture >= 90


def capabilities_of(compute_units: int, shared_bytes: int, memory_bytes: int, architecture: int) -> Capabilities:
    has_dp4a = architecture >= 61
    has_mma = architecture >= 75  # Volta's tensor cores have another shape, and no `ldmatrix`
    return Capabilities(
        compute_units=compute_units,
        max_group_size=1024,
        max_groups=2**31 - 1,
        subgroup_size=32,
        shared_bytes=shared_bytes,
        max_allocation=memory_bytes,
        max_arguments=4096 // 8,
        float64=True,
        native_half=True,
        native_bf16=architecture >= 80,
        quick_math=True,
        native_fma=True,
        native_dot=has_dp4a,
        unsigned_dot=has_dp4a,
        picks_bytes=True,
        native_f16x2=architecture not in _WITHOUT_F16X2,
        mma_shape=(16, 16, 16) if has_mma else None,
        mma_bf16=architecture >= 80,
        mma_registers=has_mma,
        mma_sync=architecture >= 80,
        wgmma=architecture == _HOPPER,
    )


def source(kernels: Sequence[Kernel], capabilities: Capabilities, architecture: int, in_parts: bool = False) -> str:
    printers = (CudaPrinter(scalarize(kernel, capabilities), can_overlap(architecture), in_parts) for kernel in kernels)
    return "\n\n".join(printer.text() for printer in printers)


def compile_cubin(
    kernels: Sequence[Kernel], capabilities: Capabilities, architecture: int, in_parts: bool = False
) -> bytes:
    text = PRELUDE + wgmma.PRELUDE + tma.PRELUDE * capabilities.wgmma
    text += source(kernels, capabilities, architecture, in_parts)
    target = f"sm_{architecture}{'a' * capabilities.wgmma}"
    options = [f"--gpu-architecture={target}".encode(), b"--fmad=false", b"--std=c++17", b"-w"]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], [])
    try:
        (result,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if result:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise KernelError(f"NVRTC cannot build for sm_{architecture}: {log.decode(errors='replace')[:2000]}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
