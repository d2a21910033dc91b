"""Picks the form of a linear recurrence that suits the device."""

from typing import Any

from opwright.kernels.core.launch import Planner
from opwright.kernels.recurrence import recurrent_cpu, recurrent_gpu
from opwright.kernels.recurrence.problem import Recurrence


def plan_recurrence(planner: Planner, *operands: Any) -> None:
    problem = Recurrence.of(*operands)
    (recurrent_cpu if planner.capabilities.is_cpu else recurrent_gpu).plan(planner, problem)
