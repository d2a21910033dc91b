"""What the host's processor is, and how much of it this process may use."""

import ctypes
import math
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from opwright.ir import Capabilities


class Processor(NamedTuple):
    """A target for LLVM."""

    triple: str
    model: str
    features: frozenset[str]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def capabilities(self, threads: int, memory_bytes: int) -> Capabilities:
        has = self.features.__contains__
        arm = self.triple.startswith(("aarch64", "arm64"))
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
            native_lookup=has("ssse3") or arm,
            amx=wide and has("amx-tile") and has("amx-bf16"),
            amx_int8=has("amx-int8"),
            dot_bf16=wide and has("avx512bf16"),
            prefers_one_stream=self.model == "znver5",
        )


def host_processor() -> Processor:
    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot read them on every system
        features = frozenset()
    if "amx-tile" in features and not _permit_amx():
        features = frozenset(name for name in features if not name.startswith("amx-"))
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _permit_amx() -> bool:
    """Linux kills a process that uses the tiles without asking. It may refuse, as when a signal stack is too small."""
    if sys.platform != "linux":
        return True
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def description() -> str:
    names = (line.partition(":")[2].strip() for line in _read("/proc/cpuinfo").splitlines() if "model name" in line)
    return next(names, "") or platform.processor() or platform.machine()


def memory_bytes() -> int:
    """Physical memory, or the container's limit if that is lower."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = (_read(f"/sys/fs/cgroup/{name}").strip() for name in ("memory.max", "memory/memory.limit_in_bytes"))
    return min([total, *(int(limit) for limit in limits if limit.isdigit())])


def usable_cores(root: Path = Path("/sys"), hyperthreads: bool = False) -> int:
    """The cores in the affinity mask, within the container's quota. Hyperthreads share a core's vector units."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = {cpu: _read(root / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in allowed}
    cores = {cpu if hyperthreads else siblings[cpu] or cpu for cpu in allowed}
    cgroup = root / "fs/cgroup"
    older = [field for name in ("quota", "period") for field in _read(cgroup / f"cpu/cpu.cfs_{name}_us").split()]
    fields = _read(cgroup / "cpu.max").split() or older
    if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
        return max(1, min(len(cores), math.ceil(int(fields[0]) / int(fields[1]))))
    return len(cores)
