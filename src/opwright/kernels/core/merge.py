"""Horizontal fusion: on a GPU a launch costs more than a small map or norm, so independent ones share one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels import tuning
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Launch
from opwright.sizes import typical

MOST_MERGED = 4

_Part = TypeVar("_Part")


def can_merge(first: Launch, second: Launch) -> bool:
    alike = (first.template, first.group_size) == (second.template, second.group_size)
    return (alike or first.template == second.template == "map") and _is_small(first) and _is_small(second)


def _is_small(launch: Launch) -> bool:
    capabilities = launch.arguments.capabilities
    small = (
        typical(launch.groups) <= tuning.MAP_GPU_MERGED_GROUPS * capabilities.compute_units
        and len(launch.arguments.refs) <= 8
    )
    return launch.template in ("map", "rows") and small and not capabilities.is_cpu


def merge(launches: Sequence[Launch]) -> Launch:
    """The launches' arguments are renumbered, so they must not be used again."""
    if len(launches) == 1:
        return launches[0]
    arguments = Arguments(launches[0].arguments.capabilities)
    for launch in launches:
        arguments.absorb(launch.arguments)
    maps = tuple((Formula(launch.body), launch.spec) for launch in launches)
    spec = (maps, tuple(arguments.count(launch.groups) for launch in launches))
    groups = sum(launch.groups for launch in launches)
    operators = sum((launch.operators for launch in launches), ())
    return Launch(launches[0].template, _kernel, spec, arguments, groups, launches[0].group_size, operators)


def _kernel(maps: tuple[tuple[Formula, tuple[Any, ...]], ...], counts: tuple[Value, ...]) -> None:
    branch_on_group(ir.group_id(), counts, maps, lambda each, group: each[0].function(*each[1], group))


def branch_on_group(
    group: Value, counts: Sequence[Int], parts: Sequence[_Part], run: Callable[[_Part, Value], None]
) -> None:
    """Give each part a range of `counts` workgroups, and call `run(part, workgroup within the range)` for this one."""
    if len(parts) == 1:
        run(parts[0], group)
        return
    with ir.when(group < counts[0]):
        run(parts[0], group)
    with ir.otherwise():
        branch_on_group(ir.assume(group - counts[0], 0), counts[1:], parts[1:], run)
