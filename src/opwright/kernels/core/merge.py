"""Horizontal fusion: independent small maps run as one launch, since on a GPU a launch costs more than their work."""

from collections.abc import Sequence
from typing import Any

from opwright import ir
from opwright.ir import Value
from opwright.kernels.core.launch import Arguments, Launch
from opwright.kernels.core.map import gpu_group
from opwright.kernels.matmul.siblings import dispatch

MOST_MERGED = 4


def can_merge(launch: Launch) -> bool:
    capabilities = launch.arguments.capabilities
    small = launch.groups <= 16 * capabilities.compute_units and len(launch.arguments.refs) <= 8
    return launch.template == "map" and small and not capabilities.is_cpu


def merge(launches: Sequence[Launch]) -> Launch:
    """The launches' arguments are renumbered, so they must not be used again."""
    if len(launches) == 1:
        return launches[0]
    arguments = Arguments(launches[0].arguments.capabilities)
    for launch in launches:
        arguments.absorb(launch.arguments)
    spec = (tuple(launch.spec for launch in launches), tuple(arguments.count(launch.groups) for launch in launches))
    groups = sum(launch.groups for launch in launches)
    operators = sum((launch.operators for launch in launches), ())
    return Launch("map", _kernel, spec, arguments, groups, launches[0].group_size, operators)


def _kernel(specs: tuple[tuple[Any, ...], ...], counts: tuple[Value, ...]) -> None:
    dispatch(ir.group_id(), counts, specs, lambda spec, group: gpu_group(group, *spec))
