"""Compiles kernels to cubins with NVRTC, which needs no GPU."""

from collections.abc import Sequence

from cuda.bindings import nvrtc

from opwright.backends.cuda import tma, wgmma
from opwright.backends.cuda.printer import PRELUDE, CudaPrinter
from opwright.errors import DeviceError, KernelError, how_to_install
from opwright.ir import Capabilities, Kernel
from opwright.ir.scalarize import scalarize

OLDEST_ARCHITECTURE = 75
#: Only this architecture has wgmma.
_HOPPER = 90


def can_overlap(architecture: int) -> bool:
    """Whether it has programmatic dependent launch."""
    return architecture >= 90


def capabilities_of(compute_units: int, shared_bytes: int, memory_bytes: int, architecture: int) -> Capabilities:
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
        native_dot=True,
        unsigned_dot=True,
        picks_bytes=True,
        native_f16x2=True,
        mma_shape=(16, 16, 16),
        mma_bf16=architecture >= 80,
        mma_registers=True,
        mma_sync=architecture >= 80,
        wgmma=architecture == _HOPPER,
    )


def version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # the bindings raise their loader's own types
        raise DeviceError(f"NVRTC is missing; {how_to_install('cuda')}") from error
    return f"{major}.{minor}"


def source(kernels: Sequence[Kernel], capabilities: Capabilities, architecture: int) -> str:
    printers = (CudaPrinter(scalarize(kernel, capabilities), can_overlap(architecture)) for kernel in kernels)
    return "\n\n".join(printer.text() for printer in printers)


def compile_cubin(kernels: Sequence[Kernel], capabilities: Capabilities, architecture: int) -> bytes:
    text = PRELUDE + wgmma.PRELUDE + tma.PRELUDE * capabilities.wgmma + source(kernels, capabilities, architecture)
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
