"""A recurrent layer as one launch for each stage of each step, so that the whole device shares the recurrent weights.

The states lie in memory, in slots: 0 and 1 hold the hidden state by turns, 2 the memory, and 3 the vector between two
stages. The step is an argument, so all steps run one kernel. An open length gets launches up to the next power of two,
and those past its end return at once.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Value
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind, bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Launch, Planner
from opwright.kernels.core.map import plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.rnn.cells import Cell, Layer, Stage, Unit
from opwright.sizes import is_open, most


class Step(NamedTuple):
    """What one launch works on."""

    cell: Cell
    layer: Layer
    #: [slots, directions, batch, units].
    states: Stored
    number: Value
    stage_number: int

    @property
    def stage(self) -> Stage:
        return self.cell.stages[self.stage_number]

    def vector(self, direction: Value, sequence: Value, k: Value) -> Value:
        """What the stage's weights multiply."""
        return self.states[3 if self.stage_number else self.number % 2, direction, sequence, k]

    def finish(self, direction: Value, sequence: Value, unit: Value, sums: list[Value]) -> None:
        """No unit may be finished twice."""
        place = (direction, sequence, unit)
        time, within = self.layer.time(self.cell, direction, sequence, self.number)
        at = (time, sequence, direction, unit)
        hidden, memory = self.states[(self.number % 2, *place)], self.states[(2, *place)]
        value, kept = self.stage.finish(
            Unit(self.cell, self.layer, at, dict(zip(self.stage.gates, sums)), hidden, memory)
        )
        is_last = self.stage_number == len(self.cell.stages) - 1
        self.states[(1 - self.number % 2 if is_last else 3, *place)] = ir.where(within, value, hidden)
        self.states[(2, *place)] = ir.where(within, kept, memory)
        if is_last:
            self.layer.out[at] = ir.where(within, value, 0)


def plan(
    planner: Planner,
    cell: Cell,
    layer: Layer,
    weights: Source,
    kernel: Callable[..., None],
    tiling: Any,
    groups: int,
    group_size: int = 1,
) -> None:
    """`kernel(step, weights, tiling)` computes a stage's sums, and has the `Step` finish them."""
    steps, batch, directions, _, units = layer.projected.shape
    states, last = sources.scratch(layer.projected.dtype, (4, directions, batch, units))
    plan_each(planner, Formula(_begin), states.shape[1:], (states, layer.hidden, layer.cell))
    stages = []
    for stage in range(len(cell.stages)):
        arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(weights, states, *layer))
        number = arguments.count(1)
        bound = Layer(*bind_operands(layer, arguments))
        arguments.fixed = True  # the strides of the weights and the states, so that their loads are known to be aligned
        spec = (Formula(kernel), cell, bound, bind(states, arguments), number, stage, bind(weights, arguments), tiling)
        stages.append(Launch("recurrence", _kernel, spec, arguments, groups, group_size))
    for step in range(1 << most(steps - 1, 15).bit_length() if is_open(steps) else steps):
        planner.launches += (_at_step(launch, step) for launch in stages)
    plan_each(planner, Formula(_end), states.shape[1:], (layer.out, last, cell.states > 1))


def _at_step(launch: Launch, step: int) -> Launch:
    arguments = copy.copy(launch.arguments)
    arguments.values = [step + 1, *arguments.values[1:]]
    return replace(launch, arguments=arguments, _key=launch.key)


def _begin(at: At, states: Stored, hidden: Source | None, memory: Source | None) -> None:
    for slot, given in ((0, hidden), (2, memory)):
        states[(slot, *at)] = 0 if given is None else given[at]


def _end(at: At, out: Stored, states: Source, has_memory: bool) -> None:
    direction, sequence, unit = at
    steps = out.shape[0] - 1 - has_memory
    out[steps, sequence, direction, unit] = states[(steps % 2, *at)]
    if has_memory:
        out[steps + 1, sequence, direction, unit] = states[(2, *at)]


def _kernel(
    kernel: Formula, cell: Cell, layer: Layer, states: Stored, count: Value, stage: int, weights: Source, tiling: Any
) -> None:
    with ir.when(count <= layer.projected.shape[0]):
        kernel.function(Step(cell, layer, states, count - 1, stage), weights, tiling)
