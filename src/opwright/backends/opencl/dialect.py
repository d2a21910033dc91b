"""How a driver spells what OpenCL C 1.2 lacks: through an extension, or on NVIDIA's driver through inline PTX.

A spelling is used only after a small kernel has built with it and given the right answers.
"""

import struct
from collections.abc import Iterator
from ctypes import byref, c_size_t
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from opwright.backends.opencl.driver import Driver, entry
from opwright.errors import KernelError

_PROBE_THREADS = 64
_SUB_GROUP_SIZES_INTEL = 0x4108


class Spelling(NamedTuple):
    name: str
    text: str
    #: For `shuffle_xor`, the subgroup sizes that a kernel can ask for with `SUBGROUP(size)`.
    sizes: tuple[int, ...] = ()
    #: The first version of OpenCL C in which drivers declare it.
    language: str = "1.2"


class Dialect(NamedTuple):
    flags: str
    pragmas: str
    #: The spelling of each feature that works.
    features: dict[str, Spelling]
    #: Whether `fma` is an instruction, and not a slow routine.
    fast_fma: bool
    #: Intel's CPU compiler drops a bitwise negation beside an integer `min` or `max`, and takes a negated float that
    #: lives across a barrier to be the same in every thread. So those are written with a zero that it cannot see.
    hides: bool = False
    #: PoCL miscompiles an `if` whose two branches both hold barriers. So each branch is an `if` and then a barrier.
    splits_branches: bool = False

    @property
    def options(self) -> str:
        return f"-cl-std=CL{max(['1.2', *(spelling.language for spelling in self.features.values())])}{self.flags}"

    @property
    def prelude(self) -> str:
        return "\n".join([self.pragmas, *(spelling.text.strip() for spelling in self.features.values()), ""])

    @property
    def subgroup_sizes(self) -> tuple[int, ...]:
        return self.features["shuffle_xor"].sizes if "shuffle_xor" in self.features else ()


_PTX_SHUFFLE_XOR = """
#define SUBGROUP(size)
static inline uint shuffle_xor(uint x, uint mask) {
  uint y;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 0x1f, 0xffffffff;" : "=r"(y) : "r"(x), "r"(mask));
  return y;
}"""
_PTX_DOT = """
static inline int dot_s(int a, int b, int c) {
  int d; asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c)); return d;
}
static inline int dot_u(int a, int b, int c) {
  int d; asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c)); return d;
}"""
_PTX_HALF = """
static inline float widen(ushort h) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f; }
static inline ushort narrow(float f) { ushort h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h; }"""
_PTX_PREFETCH = """
static inline void fetch(const __global void* p) { asm volatile("prefetch.global.L2 [%0];" :: "l"((ulong)p)); }"""
# NVIDIA's assembler fuses a product that has no rounding suffix, whatever the source asked of the compiler.
_PTX_MULTIPLY = """
static inline float multiply32(float a, float b) {
  float c; asm("mul.rn.f32 %0, %1, %2;" : "=f"(c) : "f"(a), "f"(b)); return c;
}
static inline double multiply64(double a, double b) {
  double c; asm("mul.rn.f64 %0, %1, %2;" : "=d"(c) : "d"(a), "d"(b)); return c;
}"""
_CORE_MULTIPLY = """
#define multiply32(a, b) (a * b)
#define multiply64(a, b) (a * b)"""
_INTEL_SHUFFLE_XOR = """
#define SUBGROUP(size) __attribute__((intel_reqd_sub_group_size(size)))
#define shuffle_xor intel_sub_group_shuffle_xor"""
_KHR_SHUFFLE_XOR = """
#define SUBGROUP(size)
#define shuffle_xor sub_group_shuffle_xor"""
_KHR_DOT = """
#define dot_s(a, b, c) as_int(as_uint(dot_4x8packed_ss_int(as_uint(a), as_uint(b))) + as_uint(c))
#define dot_u(a, b, c) as_int(as_uint(dot_4x8packed_us_int(as_uint(a), as_uint(b))) + as_uint(c))"""
_KHR_HALF = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define widen(h) convert_float(as_half(h))
#define narrow(f) as_ushort(convert_half_rte(f))"""
_CORE_HALF = """
static inline float widen(ushort h) { return vload_half(0, (const half*)&h); }
static inline ushort narrow(float f) { ushort h; vstore_half_rte(f, 0, (half*)&h); return h; }"""
# An unrolling hint that the compiler declines is no fault of the kernel.
_PRAGMAS = """#pragma OPENCL FP_CONTRACT OFF
#ifdef __has_warning
#if __has_warning("-Wpass-failed")
#pragma clang diagnostic ignored "-Wpass-failed"
#endif
#endif"""

#: For each feature, a condition that holds in every thread `t` if it works. `z` is a zero that no compiler can see.
_TESTS = {
    "shuffle_xor": "(shuffle_xor((uint)(t + z), 1u) == (t ^ 1u)) & (shuffle_xor((uint)(t + z), LAST) == (t ^ LAST))",
    "dot": "(dot_s(z - 2130706430, z + 2130706435, 5) == -16118) & (dot_u(z - 1, z - 2130706430, 5) == -31870)",
    "half": "(widen((ushort)(z + 0x8001)) == -0x1p-24f) & (narrow(as_float(z + 0x33c00000)) == 2)"
    " & (narrow(as_float(z + 0x3f801000)) == 0x3c00) & (narrow(as_float(z + 0x477ff000)) == 0x7c00)",
    "prefetch": "(fetch(words + t), true)",
    "multiply": "as_int(multiply32(as_float(z + 0x3f800001), as_float(z + 0x3f800002)) - as_float(z + 0x3f800003))"
    " == 0",
}


def nvidia_architecture(device: Any) -> int:
    """The compute capability, or 0 if the driver is not NVIDIA's."""
    if "cl_nv_device_attribute_query" not in device.extensions.split():
        return 0
    return int(10 * device.compute_capability_major_nv + device.compute_capability_minor_nv)


def is_pocl(device: Any) -> bool:
    return bool(device.platform.name.strip() == "Portable Computing Language")


def rounds_division(device: Any) -> bool:
    return bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)


def _intel_subgroup_sizes(device: Any) -> tuple[int, ...]:
    sizes = np.zeros(16, np.uintp)  # all stay 0 if the query fails
    entry("clGetDeviceInfo")(device.int_ptr, _SUB_GROUP_SIZES_INTEL, sizes.nbytes, sizes.ctypes.data, None)
    return tuple(sorted(size for size in sizes.tolist() if size))


def candidates(device: Any) -> Iterator[tuple[str, Spelling]]:
    """The spellings that a device may accept, the best for each feature first."""
    has = device.extensions.split().__contains__
    architecture = nvidia_architecture(device)
    if architecture >= 30:
        yield "shuffle_xor", Spelling("ptx", _PTX_SHUFFLE_XOR, (32,))
        yield "half", Spelling("ptx", _PTX_HALF)
        yield "prefetch", Spelling("ptx", _PTX_PREFETCH)
        yield "multiply", Spelling("core", _CORE_MULTIPLY)
        yield "multiply", Spelling("ptx", _PTX_MULTIPLY)
    if architecture >= 61:
        yield "dot", Spelling("ptx", _PTX_DOT)
    # Elsewhere the compiler picks each kernel's subgroup size, so none can be promised.
    if has("cl_intel_subgroups") and has("cl_intel_required_subgroup_size"):
        yield "shuffle_xor", Spelling("intel", _INTEL_SHUFFLE_XOR, _intel_subgroup_sizes(device))
    elif has("cl_khr_subgroup_shuffle") and has("cl_amd_device_attribute_query"):
        yield "shuffle_xor", Spelling("khr", _KHR_SHUFFLE_XOR, (int(device.wavefront_width_amd),), "2.0")
    if has("cl_khr_integer_dot_product"):
        yield "dot", Spelling("khr", _KHR_DOT, language="3.0")
    if has("cl_khr_fp16"):
        yield "half", Spelling("khr", _KHR_HALF)
    yield "half", Spelling("core", _CORE_HALF)


def find_dialect(driver: Driver) -> Dialect:
    device = driver.device
    pragmas = _PRAGMAS
    if "cl_khr_fp64" in device.extensions.split():
        pragmas += "\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
    flags = " -cl-fp32-correctly-rounded-divide-sqrt" * rounds_division(device)
    fast_fma = bool(device.single_fp_config & cl.device_fp_config.FMA or device.type & cl.device_type.CPU)
    intel_cpu = bool(device.type & cl.device_type.CPU) and "intel" in device.platform.vendor.lower()
    base = Dialect(f"{flags} -Werror", pragmas, {}, fast_fma, intel_cpu, is_pocl(device))
    offered = list(candidates(device))
    best = base._replace(features={feature: next(s for f, s in offered if f == feature) for feature, _ in offered})
    if all(spelling.name == "core" for _, spelling in offered) or _works(driver, best):  # one build at most, as a rule
        return best
    if not _works(driver, base):  # this driver warns of every kernel
        base = base._replace(flags=flags)
    features: dict[str, Spelling] = {}
    for feature, spelling in offered:
        if feature not in features and _works(driver, base._replace(features={feature: spelling})):
            features[feature] = spelling
    return base._replace(features=features)


def preferred_subgroup(sizes: tuple[int, ...]) -> int:
    """Where there is a choice, 16 leaves each thread enough registers."""
    return 16 if 16 in sizes else max(sizes, default=1)


def probe_source(dialect: Dialect, threads: int) -> str:
    """A kernel that turns a buffer of zeros into ones, if every feature works."""
    size = preferred_subgroup(dialect.subgroup_sizes)
    tests = "".join(f"  good &= {_TESTS[feature]};\n" for feature in dialect.features)
    return (
        f"\n#define LAST {size - 1}u\n"
        f"__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) {f'SUBGROUP({size})' if size > 1 else ''}\n"
        "void probe(__global int* words) {\n  uint t = get_local_id(0);\n  int z = words[t], good = 1;\n"
        f"{tests}  words[t] = z + good;\n}}\n"
    )


def _works(driver: Driver, dialect: Dialect) -> bool:
    threads = min(_PROBE_THREADS, driver.device.max_work_group_size)
    try:
        program = driver.build_source(dialect.prelude + probe_source(dialect, threads), dialect.options)
        kernel = driver.kernel(program, "probe")
    except KernelError:
        return False
    words = np.zeros(threads, np.int32)
    grid = byref(c_size_t(threads))
    buffer = driver.buffer(words.nbytes)
    driver.copy("clEnqueueWriteBuffer", buffer.int_ptr, 0, words.ctypes.data, words.nbytes)
    driver.set_argument(kernel, 0, struct.pack("P", buffer.int_ptr))
    driver.call("clEnqueueNDRangeKernel", driver.queue.int_ptr, kernel.pointer, 1, None, grid, grid, 0, None, None)
    driver.copy("clEnqueueReadBuffer", buffer.int_ptr, 0, words.ctypes.data, words.nbytes)
    return bool((words == 1).all())
