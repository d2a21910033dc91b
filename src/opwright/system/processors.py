"""What the operating system says about the processor and the memory, and how much of them this process may use."""

import ctypes
import math
import os
import struct
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_SYS = Path("/sys")


class Core(NamedTuple):
    """A physical core that this process may run on."""

    #: How many of its hyperthreads the process may use.
    threads: int
    is_efficiency: bool


class _ArmFeature(NamedTuple):
    """How each system is asked for one feature."""

    #: The key for `getauxval`, and a bit of its answer.
    linux: tuple[int, int]
    #: The name after "hw.optional." for `sysctlbyname`.
    macos: str
    #: The argument of `IsProcessorFeaturePresent`.
    windows: int


_AT_HWCAP, _AT_HWCAP2 = 16, 26
#: The optional features that change our code, by LLVM's names.
ARM_FEATURES = {
    "lse": _ArmFeature((_AT_HWCAP, 8), "armv8_1_atomics", 34),
    "fullfp16": _ArmFeature((_AT_HWCAP, 10), "arm.FEAT_FP16", 67),
    "dotprod": _ArmFeature((_AT_HWCAP, 20), "arm.FEAT_DotProd", 43),
    "i8mm": _ArmFeature((_AT_HWCAP2, 13), "arm.FEAT_I8MM", 66),
    "bf16": _ArmFeature((_AT_HWCAP2, 14), "arm.FEAT_BF16", 68),
}


def description() -> str:
    """The processor's name, or "" if the system does not tell, as Linux does not on Arm."""
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    if sys.platform == "darwin":
        return _sysctl_text("machdep.cpu.brand_string")
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    return next((line.partition(":")[2].strip() for line in lines if "model name" in line), "")


def arm_features() -> frozenset[str]:
    """Those of `ARM_FEATURES` that this Arm processor has. Only the system may read the registers that tell."""
    return frozenset(name for name, feature in ARM_FEATURES.items() if _has(feature))


def _has(feature: _ArmFeature) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(feature.windows))
    if sys.platform == "darwin":
        return bool(_sysctl_number(f"hw.optional.{feature.macos}"))
    key, bit = feature.linux
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return bool(getauxval(key) >> bit & 1)


def permit_amx() -> bool:
    """Linux kills a process that uses the tiles without asking. It may refuse, as when a signal stack is too small."""
    if sys.platform != "linux":
        return True
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def memory_bytes() -> int:
    """Physical memory, or the container's limit if that is lower."""
    limits = (_read(_SYS / "fs/cgroup" / name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def cache_bytes() -> int:
    """The size of all the caches together, each counted once, or 0 if the system does not tell."""
    if sys.platform == "win32":
        return sum(struct.unpack_from("<12xI", record)[0] for record in _windows_records(_RELATION_CACHE))
    if sys.platform == "darwin":
        return _macos_cache_bytes()
    indices = _SYS.glob("devices/system/cpu/cpu[0-9]*/cache/index*")
    sizes = {(index.name, _read(index / "shared_cpu_list")): _read(index / "size") for index in indices}
    return 1024 * sum(int(size.removesuffix("K") or 0) for size in sizes.values())


def usable_cores(hyperthreads: bool = False) -> int:
    """The cores in the affinity mask, within the container's quota. Hyperthreads share a core's vector units."""
    return _within_quota(sum(core.threads if hyperthreads else 1 for core in _cores()))


def performance_cores() -> int:
    """`usable_cores` without the efficiency cores, for which each step would wait, unless they leave fewer than two."""
    cores = _cores()
    fast = sum(not core.is_efficiency for core in cores)
    return _within_quota(fast if fast > 1 else len(cores))


def _cores() -> list[Core]:
    if sys.platform == "win32":
        # Since Windows 11 and Server 2022 a process runs on every group of 64 processors, and not only on one.
        spans_groups = sys.getwindowsversion().build >= 20348
        return _windows_cores(_windows_records(_RELATION_CORE), psutil.Process().cpu_affinity(), spans_groups)
    if sys.platform == "darwin":
        return _macos_cores()
    return _linux_cores(os.sched_getaffinity(0))


# Linux


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _within_quota(count: int) -> int:
    cgroup = _SYS / "fs/cgroup"
    older = [_read(cgroup / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    fields = _read(cgroup / "cpu.max").split() or older
    if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
        return min(count, math.ceil(int(fields[0]) / int(fields[1])))
    return count


def _linux_cores(allowed: Collection[int]) -> list[Core]:
    folders = {cpu: _SYS / f"devices/system/cpu/cpu{cpu}" for cpu in allowed}
    slow = set(_numbers(_read(_SYS / "devices/cpu_atom/cpus")))  # Intel's name for its efficiency cores
    slow = slow or _slowest_tier({cpu: int(_read(folder / "cpu_capacity") or 0) for cpu, folder in folders.items()})
    cores = Counter((_read(folders[cpu] / "topology/thread_siblings_list") or cpu, cpu in slow) for cpu in allowed)
    return [Core(threads, is_efficiency) for (_, is_efficiency), threads in cores.items()]


def _numbers(ranges: str) -> Iterator[int]:
    """The members of a list such as "0-3,8"."""
    for item in filter(None, ranges.split(",")):
        first, _, last = item.partition("-")
        yield from range(int(first), int(last or first) + 1)


def _slowest_tier(capacities: dict[int, int]) -> set[int]:
    """Only the last of three tiers counts, and none if the cores are of one kind and differ just in their clocks."""
    limit = min(1.2 * min(capacities.values()), 2 / 3 * max(capacities.values()))
    return {cpu for cpu, capacity in capacities.items() if capacity < limit}


# macOS


def _sysctl(name: str) -> bytes:
    """The value's bytes, or none if this version of macOS lacks the name."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def _sysctl_text(name: str) -> str:
    return _sysctl(name).rstrip(b"\0").decode()


def _macos_levels() -> list[str]:
    """The prefix of the names that describe each kind of core. Before macOS 12 there is just one."""
    return [f"hw.perflevel{level}" for level in range(_sysctl_number("hw.nperflevels"))] or ["hw"]


def _macos_cores() -> list[Core]:
    cores = []
    for level in _macos_levels():
        count = _sysctl_number(f"{level}.physicalcpu")
        threads = _sysctl_number(f"{level}.logicalcpu") // count
        cores += [Core(threads, _sysctl_text(f"{level}.name") == "Efficiency")] * count
    return cores


def _macos_cache_bytes() -> int:
    total = 0
    for level in _macos_levels():
        threads = _sysctl_number(f"{level}.logicalcpu")
        for cache in ("l2", "l3"):
            sharers = _sysctl_number(f"{level}.cpusper{cache}") or threads
            total += _sysctl_number(f"{level}.{cache}cachesize") * math.ceil(threads / sharers)
    return total


# Windows

_RELATION_CORE, _RELATION_CACHE = 0, 2

if sys.platform == "win32":

    def _windows_records(relation: int) -> Iterator[bytes]:
        """Each SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX of one kind. The first call only asks for their size."""
        ask = ctypes.windll.kernel32.GetLogicalProcessorInformationEx
        size = ctypes.c_uint32()
        ask(relation, None, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        ask(relation, buffer, ctypes.byref(size))
        rest = buffer.raw
        while length := int.from_bytes(rest[4:8], "little"):
            yield rest[:length]
            rest = rest[length:]


def _windows_cores(records: Iterator[bytes], allowed: Collection[int], spans_groups: bool) -> list[Core]:
    """`allowed` numbers the processors within one group. The higher a core's EfficiencyClass, the faster it is."""
    ranks, masks, groups = zip(*(struct.unpack_from("<9xB22xQH", record) for record in records))
    if not (spans_groups and any(groups)):
        affinity = sum(1 << cpu for cpu in allowed)
        masks = tuple(0 if group else mask & affinity for mask, group in zip(masks, groups))
    return [Core(mask.bit_count(), rank == min(ranks) < max(ranks)) for rank, mask in zip(ranks, masks) if mask]
