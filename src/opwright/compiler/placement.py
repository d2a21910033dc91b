"""Moves operators that a device cannot run or hold to the CPU, while a function is traced.

An operator's schedule depends on its device, so one that must move is traced again for the CPU. Its results still
report the original device. Wherever a tensor's device is not that of its node, `segments` inserts a copy.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any

from opwright.backends import find_device
from opwright.backends.device import Device
from opwright.compiler.precision import is_fast
from opwright.compiler.signature import leaves, rebuilt
from opwright.compiler.trace import Call, Trace, two_devices
from opwright.errors import FallbackWarning, OutOfMemoryError, warn
from opwright.sizes import gcd
from opwright.tensors.host import NoFloat64
from opwright.tensors.mirror import mirror, refusal
from opwright.tensors.state import State
from opwright.tensors.tensor import Tensor


class NoRoom(OutOfMemoryError):
    """A device cannot hold what these calls need. None of the function's kernels has run."""

    def __init__(self, message: str, device: Device | None = None, calls: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.device = device
        self.calls = frozenset(calls)


def fallback_allowed(device: Device | None = None) -> bool:
    """Whether the environment lets work move to the CPU, and this device is not the CPU itself."""
    if os.environ.get("OPWRIGHT_NO_FALLBACK", "") not in ("", "0"):
        return False
    return device is None or device.backend != "cpu" or device is not find_device("cpu")


def warn_of_fallback(name: str, reasons: Iterable[str]) -> None:
    warn(f"{name}: {'; '.join(reasons)}", FallbackWarning)


def reasons_of(trace: Trace) -> list[str]:
    """For each cause, a sentence that names the operators that it moved."""
    moved: dict[str, dict[str, None]] = {}
    for node in trace.nodes:
        if node.call in trace.moved_to_cpu:
            moved.setdefault(trace.moved_to_cpu[node.call], {})[node.operator] = None
    return [f"{', '.join(names)} moved to cpu: {cause}" for cause, names in moved.items()]


def call(trace: Trace, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Record an operator that the user called, on the CPU if it has to be."""
    trace.operator = name
    trace.call_number = trace.call_number + 1 if trace.replacing is None else trace.replacing.number
    recorded = len(trace.nodes)
    try:
        results = _placed(trace, function, args, kwargs)
    finally:
        trace.operator = ""
        trace.intended_devices = None
    if nodes := trace.nodes[recorded:]:
        module = str(getattr(function, "__module__", ""))
        name = name if module.startswith("opwright.") else f"{module}.{name}"
        parts = (args, kwargs, results)
        if list in map(type, (*args, *kwargs.values(), results)):  # the caller may change a list afterwards
            parts = rebuilt(parts, lambda leaf: leaf)
        trace.calls.append(Call(name, function, *parts, nodes, trace.call_number, is_fast()))
    return results


def _placed(trace: Trace, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if trace.call_number not in trace.moved_to_cpu:
        recorded = len(trace.nodes)
        try:
            return function(*args, **kwargs)
        except NoFloat64 as error:
            if not trace.fallback:
                raise
            trace.rewind(recorded)
            trace.moved_to_cpu[trace.call_number] = str(error).partition(": ")[0]
    return _call_on_cpu(trace, function, args, kwargs)


def _call_on_cpu(trace: Trace, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    devices = list(dict.fromkeys(item.device for item in leaves((args, kwargs)) if type(item) in (Tensor, State)))
    if len(devices) > 1:
        raise two_devices(*devices[:2])
    trace.intended_devices = devices
    args, kwargs = shown_on(trace, (args, kwargs), find_device("cpu"))
    result = function(*args, **kwargs)
    return shown_on(trace, result, devices[0]) if devices else result


def shown_on(trace: Trace, items: Any, device: Device) -> Any:
    """The same nest, with each tensor and state replaced by a stand-in for its copy on a device."""

    def shown(item: Any) -> Any:
        if type(item) is State:
            return State._showing(shown(item._tensor))
        if type(item) is not Tensor or item.device is device:
            return item
        trace.crosses = True
        if item._region is not None and not item._layout.mutable:  # a constant, which is copied once
            key = (item._base, item._layout, item._offset, device)
            if key not in trace.copies:
                trace.copies[key] = item if refusal(item._layout, device) else mirror(item, device)
            return trace.copies[key]
        if item._region is not None:
            item = trace.capture(item)
        return Tensor(item._base, item._layout.on(device, gcd(16, item._offset)), item._offset)

    return rebuilt(items, shown)
