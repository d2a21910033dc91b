"""Estimates how long a launch takes, for a device whose submissions must end in good time."""

from collections.abc import Callable
from math import prod
from typing import Any

from opwright.backends.device import Device, Header
from opwright.kernels import tuning
from opwright.kernels.core.launch import Launch


def rates_of(device: Device) -> dict[str, float]:
    found = device.calibration
    is_hopper = found.basis == "on record" and device.kind == "gpu"
    return found.rates or (tuning.HOPPER_RATES if is_hopper else tuning.WEAK_RATES)


def estimated_seconds(device: Device, launch: Launch, header: Header, bound: Callable[[Any], int]) -> float:
    """The longest of the times for its traffic, its multiply-adds and its instructions. `bound` evaluates a size."""
    if not device.has_watchdog:
        return 0.0
    rates = rates_of(device)
    simt = rates["matmul"]
    return max(
        sum(map(bound, launch.arguments.nbytes)) / rates["bytes"],
        prod(map(bound, launch.terms)) / rates.get(launch.template, simt),
        bound(launch.groups) * launch.group_size * header.instructions / simt,
    )
