"""A recurrent layer on a CPU. Each task takes some sequences of one direction through all their steps.

A stage is a small GEMM with packed panels of the recurrent weights, and then the cell on vectors of units. Every other
step takes the panels in reverse, so that weights which overflow a cache begin with the part that is still there.
With large weights and fewer sequences than cores, it goes `stepwise`, and a task takes a panel of each gate.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind, bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, floor_power
from opwright.kernels.core.map import flat_id, last_vector, plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.rnn import stepwise
from opwright.kernels.rnn.cells import Cell, Layer, Stage, Unit
from opwright.sizes import gcd, least, most, typical

#: The vectors across a panel.
_VECTORS = 4


class _Tiling(NamedTuple):
    units: int
    lanes: int
    #: The sequences of a register tile, and the most of a task.
    mr: int
    rows: int

    @property
    def nr(self) -> int:
        return _VECTORS * self.lanes

    @property
    def panels(self) -> int:
        """Of one gate."""
        return ceil_div(self.units, self.nr)

    @property
    def pitch(self) -> int:
        return self.panels * self.nr


def plan(planner: Planner, cell: Cell, layer: Layer, recurrent: Source) -> None:
    capabilities = planner.capabilities
    steps, batch, directions, gates, units = layer.projected.shape
    dtype = layer.projected.dtype
    mr = 6 if capabilities.vector_registers >= 32 else 3
    rows = min(max(tuning.RNN_CPU_STATE_BYTES // (10 * int(units) * dtype.itemsize), 1), tuning.RNN_CPU_MAX_TILES * mr)
    tiling = _Tiling(int(units), capabilities.vector_lanes * 4 // dtype.itemsize, mr, rows)
    target, packed = sources.scratch(recurrent.dtype, (directions, gates, tiling.panels, units, tiling.nr))
    plan_each(planner, Formula(_pack), target.shape, (target, recurrent))
    large = gates * units**2 * recurrent.dtype.itemsize > tuning.RNN_STEPWISE_BYTES.cpu
    if large and typical(batch) * directions < capabilities.compute_units and steps <= tuning.RNN_STEPWISE_MAX_STEPS:
        stepwise.plan(planner, cell, layer, packed, _step, tiling, directions * tiling.panels)
        return
    tasks = most(ceil_div(batch, rows), least(batch, ceil_div(capabilities.compute_units, directions)))
    share = ceil_div(batch, tasks)
    arguments = Arguments(capabilities, largest_offset=sources.largest_offset(packed, *layer))
    spec = (cell, Layer(*bind_operands(layer, arguments)), bind(packed, arguments), tiling, arguments.count(share))
    planner.launch("recurrence", _kernel, spec, arguments, directions * ceil_div(batch, share))


def _pack(at: At, out: Stored, recurrent: Source) -> None:
    direction, gate, panel, k, column = at
    out[at] = recurrent[direction, gate, ir.minimum(panel * out.shape[-1] + column, recurrent.shape[-2] - 1), k]


def _sums(
    packed: Stored, panel: At, tiling: _Tiling, height: int, state: Callable[[int, Value], Value]
) -> list[list[Value]]:
    """A register tile, as [row][vector]. One row has too few sums to hide an FMA's latency, so it takes two terms."""
    dtype = state(0, ir.value_of(0)).dtype
    ways = 2 if height == 1 and tiling.units % 2 == 0 else 1
    totals = [[ir.Variable(ir.cast(0, dtype), tiling.lanes) for _ in range(_VECTORS)] for _ in range(height * ways)]
    origin = ir.cast(packed._offset((*panel, ir.value_of(0), ir.value_of(0))), ir.i64)
    for k in ir.loop(ir.cast(0, ir.i64), tiling.units, ways):
        for way in range(ways):
            scalars = [state(at, k + way) for at in range(height)]
            for vector in range(_VECTORS):
                start = origin + k * tiling.nr + (way * _VECTORS + vector) * tiling.lanes
                weights = ir.cast(packed.buffer.load(start, tiling.lanes), dtype)
                for scalar, total in zip(scalars, totals[way:]):
                    total[vector].value = ir.mad(scalar, weights, total[vector].value)
    sums = [[total.value for total in row] for row in totals]
    return sums if ways == 1 else [[a + b for a, b in zip(*sums)]]


class _Task:
    """Its states lie in slots, as [slot][row][unit]. A step reads one slot of a pair and writes the other.

    Slots 0 and 1 hold the hidden state, 2 and 3 the memory, and 4 the vector between two stages.
    """

    def __init__(self, cell: Cell, layer: Layer, packed: Stored, tiling: _Tiling, share: Value) -> None:
        self.cell = cell
        self.layer = layer
        self.packed = packed
        self.tiling = tiling
        _, batch, directions, _, _ = layer.projected.shape
        self.direction = ir.group_id() % directions
        self.first = flat_id(ir.group_id() // directions * share, share.dtype)
        self.rows = ir.assume(ir.minimum(share, batch - self.first), 1, tiling.rows)
        self.states = ir.private(layer.projected.dtype, 5 * tiling.rows * tiling.pitch)
        self.sums = ir.private(layer.projected.dtype, len(cell.gates) * tiling.rows * tiling.pitch)

    def place(self, slot: ir.Int, row: ir.Int) -> Value:
        return ir.value_of((slot * self.tiling.rows + row) * self.tiling.pitch)

    def vectors(self) -> Iterator[Value]:
        """Loop over the units. The last vector may overlap the one before."""
        lanes = min(self.tiling.lanes, floor_power(self.tiling.units))
        for start in ir.loop(0, self.tiling.units, lanes):
            yield ir.ramp(last_vector(start, self.tiling.units, lanes), lanes)

    def multiply(self, stage: Stage, slot: ir.Int, backwards: Value) -> None:
        tiling = self.tiling
        count = len(stage.gates) * tiling.panels
        numbers = ir.table(ir.i32, [self.cell.gates.index(gate) for gate in stage.gates])
        for number in ir.loop(count):
            number = ir.assume(ir.where(backwards, count - 1 - number, number), 0, count - 1)
            panel = (ir.assume(numbers[number // tiling.panels], 0), number % tiling.panels)
            whole = self.rows // tiling.mr * tiling.mr
            for row in ir.loop(0, whole, tiling.mr):
                self.microkernel(slot, row, tiling.mr, *panel)
            for row in ir.loop(whole, self.rows):
                self.microkernel(slot, row, 1, *panel)

    def microkernel(self, slot: ir.Int, row: Value, height: int, gate: Value, panel: Value) -> None:
        tiling = self.tiling
        first = ir.cast(self.place(slot, row), ir.i64)
        where = (self.direction, gate, panel)
        sums = _sums(self.packed, where, tiling, height, lambda at, k: self.states[first + k + at * tiling.pitch])
        for at, vectors in enumerate(sums):
            for number, total in enumerate(vectors):
                self.sums.store(self.place(gate, row + at) + panel * tiling.nr + number * tiling.lanes, total)

    def finish(self, stage: Stage, step: Value, is_first: bool, is_last: bool) -> None:
        old, new = step % 2, 1 - step % 2
        states: Array = self.states
        for row in ir.loop(self.rows, runs=True):
            sequence = self.first + row
            time, within = self.layer.time(self.cell, self.direction, sequence, step)
            for unit in self.vectors():
                at = (time, sequence, self.direction, unit)
                sums = {gate: self.sums[self.place(self.cell.gates.index(gate), row) + unit] for gate in stage.gates}
                hidden = states[self.place(old, row) + unit]
                memory = states[self.place(2 + (old if is_first else new), row) + unit]
                value, remembered = stage.finish(Unit(self.cell, self.layer, at, sums, hidden, memory))
                states[self.place(new if is_last else 4, row) + unit] = ir.where(within, value, hidden)
                states[self.place(2 + new, row) + unit] = ir.where(within, remembered, memory)
                if is_last:
                    self.layer.out[at] = ir.where(within, value, 0)


def _kernel(cell: Cell, layer: Layer, packed: Stored, tiling: _Tiling, share: Value) -> None:
    task = _Task(cell, layer, packed, tiling, share)
    steps = layer.projected.shape[0]
    for row in ir.loop(task.rows):
        for unit in task.vectors():
            for state in range(2):
                first = layer.first_state(state, task.direction, task.first + row, unit)
                task.states[task.place(2 * state, row) + unit] = first
    for step in ir.loop(steps):
        for number, stage in enumerate(cell.stages):
            task.multiply(stage, 4 if number else step % 2, step % 2 == 1)
            task.finish(stage, step, number == 0, number == len(cell.stages) - 1)
    for row in ir.loop(task.rows):
        for unit in task.vectors():
            for state in range(cell.states):
                last = task.states[task.place(2 * state + steps % 2, row) + unit]
                layer.out[steps + state, task.first + row, task.direction, unit] = last


def _step(step: stepwise.Step, packed: Stored, tiling: _Tiling) -> None:
    direction, number = ir.group_id() // tiling.panels, ir.group_id() % tiling.panels
    panel = ir.assume(ir.where(step.number % 2 == 1, tiling.panels - 1 - number, number), 0, tiling.panels - 1)
    gates = [step.cell.gates.index(gate) for gate in step.stage.gates]
    sums = ir.private(step.states.dtype, len(gates) * tiling.nr)
    first = panel * tiling.nr
    lanes = gcd(tiling.units, tiling.lanes)
    for sequence in ir.loop(step.layer.projected.shape[1]):
        for at, gate in enumerate(gates):
            where = (direction, ir.value_of(gate), panel)
            [vectors] = _sums(packed, where, tiling, 1, lambda _, k: step.vector(direction, sequence, k))  # noqa: B023
            for vector, total in enumerate(vectors):
                sums.store(at * tiling.nr + vector * tiling.lanes, total)
        for start in ir.loop(0, ir.minimum(tiling.nr, tiling.units - first), lanes):
            found = [sums.load(at * tiling.nr + start, lanes) for at in range(len(gates))]
            step.finish(direction, sequence, ir.ramp(first + start, lanes), found)
