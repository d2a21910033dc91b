"""Picks the form of a linear recurrence that suits the device."""

from typing import Any

from opwright.kernels.core.launch import Planner
from opwright.kernels.core.sources import Source, Stored
from opwright.kernels.recurrence import recurrent_cpu, recurrent_gpu
from opwright.kernels.recurrence.problem import Recurrence, Rule


def plan_recurrence(planner: Planner, packed: Stored, rule: tuple[Any, ...], snapshots: int, *operands: Source) -> None:
    problem = Recurrence.of(Rule(*rule), packed, snapshots, *operands)
    (recurrent_cpu if planner.capabilities.is_cpu else recurrent_gpu).plan(planner, problem)
