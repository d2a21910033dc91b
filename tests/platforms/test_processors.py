"""Cores and caches, as read from each system's description of machines that we lack."""

import struct

import pytest

from opwright.backends.cpu.device import CpuDevice
from opwright.system import processors


@pytest.fixture
def linux(tmp_path, monkeypatch):
    def describe(allowed, files):
        monkeypatch.setattr(processors, "_SYS", tmp_path)
        monkeypatch.setattr(processors, "_cores", lambda: processors._linux_cores(allowed))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return describe


def counts():
    return processors.performance_cores(), processors.usable_cores(), processors.usable_cores(hyperthreads=True)


SIBLINGS = {f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}\n" for n in range(8)}
QUOTA, PERIOD = "fs/cgroup/cpu/cpu.cfs_quota_us", "fs/cgroup/cpu/cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("allowed", "files", "cores"),
    [
        (range(8), {}, 8),
        (range(8), SIBLINGS, 4),
        ({0, 4, 5}, SIBLINGS, 2),
        (range(8), {"fs/cgroup/cpu.max": "max 100000\n"}, 8),
        (range(8), {"fs/cgroup/cpu.max": "250000 100000\n"}, 3),
        (range(8), {"fs/cgroup/cpu.max": "1000 100000\n"}, 1),
        (range(8), {"fs/cgroup/cpu.max": "600000 100000\n", **SIBLINGS}, 4),
        (range(8), {QUOTA: "-1\n", PERIOD: "100000\n"}, 8),
        (range(8), {QUOTA: "200000\n", PERIOD: "100000\n"}, 2),
        (range(8), {QUOTA: "200000", PERIOD: "100000"}, 2),
        (range(8), {QUOTA: "200000\n"}, 8),
        (range(8), {"fs/cgroup/cpu.max": "200000 0\n"}, 8),
    ],
)
def test_cores_follow_the_affinity_mask_and_the_quota(linux, allowed, files, cores):
    linux(allowed, files)
    assert processors.usable_cores() == processors.performance_cores() == cores


def capacities(*values):
    return {f"devices/system/cpu/cpu{n}/cpu_capacity": f"{value}\n" for n, value in enumerate(values)}


TWO_TIERS = capacities(*[414] * 4, *[1024] * 4)
INTEL_HYBRID = {"devices/cpu_atom/cpus": "8-10,11\n", **SIBLINGS}


@pytest.mark.parametrize(
    ("allowed", "files", "expected"),
    [
        pytest.param(range(8), TWO_TIERS, (4, 8, 8), id="two tiers"),
        pytest.param(range(8), capacities(*[280] * 3, *[600] * 4, 1024), (5, 8, 8), id="three tiers"),
        pytest.param(range(8), capacities(250, 250, 280, 280, *[820] * 3, 1024), (4, 8, 8), id="two slow clusters"),
        pytest.param(range(8), capacities(*[870] * 6, 1024, 1024), (8, 8, 8), id="two cores boost"),
        pytest.param(range(4), TWO_TIERS, (4, 4, 4), id="only slow cores allowed"),
        pytest.param(range(5), TWO_TIERS, (5, 5, 5), id="one fast core allowed"),
        pytest.param(range(8), {"fs/cgroup/cpu.max": "600000 100000", **TWO_TIERS}, (4, 6, 6), id="quota"),
        pytest.param(range(12), INTEL_HYBRID, (4, 8, 12), id="Intel"),
    ],
)
def test_linux_tells_the_efficiency_cores(linux, allowed, files, expected):
    linux(allowed, files)
    assert counts() == expected


def test_only_the_default_leaves_the_efficiency_cores_out(linux):
    linux(range(8), TWO_TIERS)
    device = CpuDevice()
    assert device.threads == device.capabilities.compute_units == 4
    device.threads = 8
    assert device._threads == [8, 8]


def test_memory_follows_the_containers_limit(linux):
    linux([0], {"fs/cgroup/memory.max": "max\n"})
    assert processors.memory_bytes() > 1 << 28
    linux([0], {"fs/cgroup/memory.max": f"{1 << 28}\n"})
    assert processors.memory_bytes() == 1 << 28


def level(number, name, cores, sharers, megabytes):
    facts = {"name": name, "physicalcpu": cores, "logicalcpu": cores, "cpusperl2": sharers}
    return {f"hw.perflevel{number}.{key}": fact for key, fact in {**facts, "l2cachesize": megabytes << 20}.items()}


@pytest.mark.parametrize(
    ("names", "expected", "megabytes"),
    [
        (
            {"hw.nperflevels": 2, **level(0, "Performance", 8, 4, 12), **level(1, "Efficiency", 2, 2, 4)},
            (8, 10, 10),
            28,
        ),
        ({"hw.nperflevels": 2, **level(0, "Super", 6, 6, 16), **level(1, "Performance", 12, 6, 8)}, (18, 18, 18), 32),
        ({"hw.physicalcpu": 4, "hw.logicalcpu": 8, "hw.l3cachesize": 6 << 20}, (4, 4, 8), 6),
    ],
)
def test_macos_tells_its_cores_and_caches(linux, monkeypatch, names, expected, megabytes):
    def sysctl(name):
        value = names.get(name, b"")
        return struct.pack("i", value) if isinstance(value, int) else value and f"{value}\0".encode()

    linux([], {})  # no quota
    monkeypatch.setattr(processors, "_sysctl", sysctl)
    monkeypatch.setattr(processors, "_cores", processors._macos_cores)
    assert counts() == expected
    assert processors._macos_cache_bytes() == megabytes << 20


def core(rank, mask, group=0):
    """A SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX that holds a PROCESSOR_RELATIONSHIP."""
    return struct.pack("IIBB20sHQH6s", 0, 48, mask.bit_count() > 1, rank, b"", 1, mask, group, b"")


HYBRID = [core(1, 0b11), core(1, 0b1100), core(0, 0b10000), core(0, 0b100000)]
GROUPS = [core(0, 0b11 << 2 * n, group) for group in (0, 1) for n in range(32)]


@pytest.mark.parametrize(
    ("records", "allowed", "spans_groups", "expected"),
    [
        (HYBRID, range(6), True, (2, 4, 6)),
        (HYBRID, [0, 2, 3, 5], True, (2, 3, 4)),
        ([core(0, 1), core(1, 2), core(1, 4), core(2, 8)], range(4), True, (3, 4, 4)),
        (GROUPS, range(64), True, (64, 64, 128)),
        (GROUPS, range(64), False, (32, 32, 64)),
    ],
)
def test_windows_tells_its_cores(linux, monkeypatch, records, allowed, spans_groups, expected):
    linux([], {})  # no quota
    monkeypatch.setattr(processors, "_cores", lambda: processors._windows_cores(records, allowed, spans_groups))
    assert counts() == expected
