"""Finds each launch's kernel: in this process, else on disk, else by building and compiling it."""

import os
import sys
import threading
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from opwright import system
from opwright.backends.device import Device, Header, Program, Step
from opwright.errors import Error, KernelError, debug, debug_level
from opwright.ir import Kernel
from opwright.ir.dump import dump
from opwright.kernels.core.formula import FOREIGN
from opwright.kernels.core.launch import Launch
from opwright.runtime.disk_cache import DiskCache, digest
from opwright.tensors.locks import Guarded

#: Kernels in one unit of compilation. A unit has a fixed cost, but units can be compiled side by side.
_UNIT_KERNELS = 16

Loaded = tuple[Any, Header]


class KernelCache(Guarded):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._disk = DiskCache(device)
        self._loaded: dict[str, Loaded] = {}
        self._modules: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._loaded)

    def load(self, launches: Sequence[Launch]) -> list[Loaded]:
        """The function and header for each launch. Those that are new are compiled together."""
        with self._lock:
            names: dict[str, str] = {}
            new: dict[str, Kernel | Launch] = {}
            for launch in launches:
                if launch.key not in names:
                    name, kernel = self._named(launch)
                    names[launch.key] = name
                    if name not in self._loaded and name not in new and not self._from_disk(name):
                        new[name] = kernel or launch
            if new:
                self._compile(new)
            return [self._loaded[names[launch.key]] for launch in launches]

    def record(self, steps: Sequence[Step], slots: int) -> Program:
        with self._lock:  # a back end may compile its replay loop, and a fork must wait for that too
            return self._device.record(steps, slots)

    def _named(self, launch: Launch) -> tuple[str, Kernel | None]:
        """A kernel's name, and the kernel if it had to be built to find that."""
        # A user's formula may read globals that its key does not show, so the kernel is named by a digest of its IR.
        kernel = _build(launch, "kernel") if FOREIGN in launch.key else None
        # Devices of one process may share a table of symbols, so the name covers the device too.
        text = self._disk.identity + (dump(kernel) if kernel else launch.key)
        return f"{launch.template.replace(' ', '_')}_{digest(text)}", kernel

    def _from_disk(self, name: str) -> bool:
        if (entry := self._disk.entry(name)) and self._load_unit(entry[0]):
            self._loaded[name] = (self._device.function(self._modules[entry[0]], entry[1]), entry[1])
        return name in self._loaded

    def _load_unit(self, unit: str) -> bool:
        if unit not in self._modules and (binary := self._disk.binary(unit)):
            try:
                self._modules[unit] = self._device.load(binary)
            except KernelError:  # a driver that changed without changing its version
                return False
        return unit in self._modules

    def _compile(self, new: dict[str, Kernel | Launch]) -> None:
        """Each unit goes to the driver's compiler as soon as it is built, so Python builds the next one meanwhile."""
        started = perf_counter()
        names = list(new)
        workers = min(os.cpu_count() or 1, len(names) - 1) if self._device._compiles_in_parallel else 1
        count = max(workers, -(-len(names) // _UNIT_KERNELS))
        units = ([_renamed(new[name], name) for name in names[at::count]] for at in range(count))
        if workers > 1:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(workers) as pool:
                compiled = list(pool.map(self._compile_unit, units))
        else:
            compiled = list(map(self._compile_unit, units))
        for binary, module, loaded in compiled:
            self._modules[digest(binary)] = module
            self._loaded.update(loaded)
            self._disk.store(binary, {name: header for name, (_, header) in loaded.items()})
        debug(f"compiled {', '.join(names)} in {perf_counter() - started:.2f} s")

    def _compile_unit(self, kernels: list[Kernel]) -> tuple[bytes, Any, dict[str, Loaded]]:
        """Loading is a part of it, since that is when a Vulkan driver compiles."""
        device = self._device
        if debug_level() not in ("0", "1"):
            sys.stderr.write(device.source(kernels) + "\n")
        binary = device.compile(kernels)
        module = device.load(binary)
        headers = map(Header.of, kernels)
        return binary, module, {header.name: (device.function(module, header), header) for header in headers}


def _renamed(source: Kernel | Launch, name: str) -> Kernel:
    kernel = _build(source, name) if isinstance(source, Launch) else source
    kernel.name = name
    return kernel


def _build(launch: Launch, name: str) -> Kernel:
    try:
        return launch.build(name)
    except Error as error:
        raise type(error)(f"{' + '.join(launch.operators)}: {str(error).removeprefix(name + ': ')}") from error


_caches: dict[Device, KernelCache] = {}


def kernel_cache_of(device: Device) -> KernelCache:
    return _caches[device] if device in _caches else _caches.setdefault(device, KernelCache(device))


def _before_fork() -> None:
    """Wait for the CPU's compiler, whose locks would otherwise stay taken in the child. No other device works there."""
    _forking.locks = [cache._lock for device, cache in _caches.copy().items() if device.backend == "cpu"]
    for lock in _forking.locks:
        lock.acquire()


def _after_fork() -> None:
    for lock in _forking.locks:
        lock.release()


_forking = threading.local()
system.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
