"""Finds devices.

A back end is a package here, imported only when needed. Its `discover()` lists its devices, and in place of each one
that it cannot use, a sentence that says why.
"""

import dataclasses
import os
import threading
from importlib import import_module
from typing import Any, NamedTuple

from opwright import system
from opwright.backends.device import Device
from opwright.errors import ArgumentError, ArgumentTypeError, DeviceError, how_to_install

#: In order of preference, where two back ends serve one device.
BACKENDS = ("cuda", "vulkan", "sycl", "opencl", "cpu")
_KINDS = ("gpu", "integrated", "cpu", "software")


class Status(NamedTuple):
    devices: tuple[Device, ...]
    #: Why there are none, and what to install.
    problem: str = ""
    #: If there are some, a sentence on each further one that cannot be used.
    ruled_out: tuple[str, ...] = ()


_found: dict[str, Status] = {}
_loading: set[str] = set()
_lock = threading.RLock()


def status(backend: str) -> Status:
    with _lock:
        if backend not in _found:
            _loading.add(backend)
            try:
                _found[backend] = _discover(backend)
            finally:
                _loading.discard(backend)
        return _found[backend]


def _after_fork() -> None:
    """Drivers share libraries, whose threads are gone in a child. One that is loaded beside them can hang."""
    global _lock
    _lock = threading.RLock()
    has_drivers = any(found.devices for name, found in _found.items() if name != "cpu") or _loading - {"cpu"}
    for name in _loading | (set(BACKENDS) - {"cpu"} if has_drivers else set()):
        problem = "this process was forked after a driver began to load: start processes with the spawn method"
        _found.setdefault(name, Status((), problem))
    _loading.clear()


system.register_at_fork(after_in_child=_after_fork)


def _discover(backend: str) -> Status:
    try:
        found = tuple(import_module(f"{__name__}.{backend}").discover())
    except ModuleNotFoundError as error:
        return Status((), f"the package {error.name} is missing; {how_to_install(backend)}")
    except Exception as error:  # a broken driver can raise anything, and must disable only its own back end
        return Status((), " ".join(str(error).split()) or type(error).__name__)
    usable = tuple(each for each in found if isinstance(each, Device))
    ruled_out = tuple(each for each in found if isinstance(each, str))
    if not usable:
        return Status((), "; ".join(ruled_out) or "its driver lists no usable device")
    return Status(usable, "", ruled_out)


def _rank(device: Device) -> int:
    return _KINDS.index(device.kind)


def devices() -> list[Device]:
    """Every usable device, the fastest kind first."""
    return sorted((device for backend in BACKENDS for device in status(backend).devices), key=_rank)


def in_use() -> list[Device]:
    """The devices of the back ends that are loaded so far."""
    with _lock:
        return [device for found in _found.values() for device in found.devices]


def default_device() -> Device:
    """The device that OPWRIGHT_DEVICE names, else the first real GPU that beats the CPU, else the CPU."""
    if name := os.environ.get("OPWRIGHT_DEVICE"):
        try:
            return find_device(name)
        except (ArgumentError, DeviceError) as error:
            raise type(error)(f"{error} (OPWRIGHT_DEVICE names it)") from None
    found: list[Device] = []
    # Without a GPU the other back ends have only software drivers, which are large and slow to load.
    for backend in BACKENDS if system.may_have_gpu() or not status("cpu").devices else ("cpu",):
        found += status(backend).devices
        for device in status(backend).devices:
            if device.kind == "gpu" and device.calibration.beats_the_cpu:
                return device  # nothing outranks it, so the other drivers need not load
    if not found:
        raise DeviceError(f"no device is usable; cpu: {status('cpu').problem}")
    found.sort(key=_rank)
    return next((each for each in found if each.kind == "cpu" or each.calibration.beats_the_cpu), found[0])


def find_device(device: Device | str | None) -> Device:
    """The device of this name. A back end's name alone means its best device, and None the default."""
    if isinstance(device, Device):
        return device
    if device is None:
        return default_device()
    if not isinstance(device, str):
        raise ArgumentTypeError(f"device must be a name such as 'cpu' or a Device, not {device!r}")
    backend = device.partition(":")[0]
    if backend in BACKENDS:
        found, problem, _ = status(backend)
        if not found:
            raise DeviceError(f"device {device!r} is unavailable: {problem}")
        for candidate in sorted(found, key=_rank):
            if device in (backend, candidate.name):
                return candidate
    import difflib

    names = [candidate.name for candidate in devices()]
    hint = "".join(f" (did you mean {near!r}?)" for near in difflib.get_close_matches(device, [*names, *BACKENDS], 1))
    raise ArgumentError(f"unknown device {device!r}{hint}; the devices here are {', '.join(names)}")


def set_threads(count: int) -> None:
    """Set how many threads the CPU uses, up to the processors that the process has. No result depends on it."""
    find_device("cpu").threads = count  # type: ignore[attr-defined]


def limited(device: Device, **limits: Any) -> Device:
    """A twin of a device with lower capabilities, for testing the code that a lesser device would get."""
    return device.twin(dataclasses.replace(device.capabilities, **limits))
