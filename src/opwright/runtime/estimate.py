"""Estimates how long a launch takes, for a device whose submissions must end in good time."""

from collections.abc import Callable
from math import prod
from typing import Any

from opwright.backends.device import Device, Header
from opwright.kernels.core.launch import Launch


def estimated_seconds(device: Device, launch: Launch, header: Header, bound: Callable[[Any], int]) -> float:
    """The longest of the times for its traffic, its multiply-adds and its instructions. `bound` evaluates a size."""
    if not device.has_watchdog:
        return 0.0
    rates = device.calibration.rates
    simt = rates["matmul"]
    return max(
        sum(map(bound, launch.arguments.nbytes)) / rates["bytes"],
        prod(map(bound, launch.terms)) / rates.get(launch.template, simt),
        bound(launch.groups) * launch.group_size * header.instructions / simt,
    )
