"""A recurrent layer on a GPU. A lane group computes all the gates of a unit, each thread summing its own part of K.

A small layer is persistent: a workgroup takes a few sequences of one direction through all their steps. The hidden
state stays in shared memory, the recurrent weights stream from the caches, and a stage needs one barrier. Weights that
one compute unit would take long to read go `stepwise`.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from opwright import ir
from opwright.ir import Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind, bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.core.map import flat_id, lane_group_item, plan_each
from opwright.kernels.core.sources import At, Source, Stored
from opwright.kernels.rnn import stepwise
from opwright.kernels.rnn.cells import Cell, Layer, Stage, Unit
from opwright.sizes import gcd, typical

#: A thread loads this many terms of a gate at once.
_LANES = 4


class _Tiling(NamedTuple):
    units: int
    #: The threads of a lane group, and the lane groups of a workgroup.
    splits: int
    width: int
    #: The sequences of a workgroup.
    rows: int

    @property
    def rounds(self) -> int:
        """The units that a lane group takes in turn."""
        return ceil_div(self.units, self.width)

    @property
    def pitch(self) -> int:
        return ceil_div(self.units, self.splits * _LANES) * self.splits * _LANES


def plan(planner: Planner, cell: Cell, layer: Layer, recurrent: Source) -> None:
    steps, batch, directions, gates, units = layer.projected.shape
    too_wide = 3 * (units + 128) * layer.projected.dtype.itemsize > planner.capabilities.shared_bytes
    large = gates * units**2 * recurrent.dtype.itemsize > tuning.RNN_STEPWISE_BYTES.gpu
    if too_wide or (large and steps <= tuning.RNN_STEPWISE_MAX_STEPS):
        _plan_stepwise(planner, cell, layer, recurrent)
        return
    tiling = _tiling(planner, cell, layer)
    run = tiling.splits * _LANES
    target, packed = sources.scratch(recurrent.dtype, (directions, tiling.pitch // run, gates, tiling.units, run))
    plan_each(planner, Formula(_pack), target.shape, (target, recurrent))
    arguments = Arguments(planner.capabilities, largest_offset=sources.largest_offset(packed, *layer))
    bound = Layer(*bind_operands(layer, arguments))
    arguments.fixed = True  # the weights' strides, so that their loads are known to be aligned
    groups = directions * ceil_div(batch, tiling.rows)
    spec = (cell, bound, bind(packed, arguments), tiling)
    planner.launch("recurrence", _kernel, spec, arguments, groups, tiling.splits * tiling.width)


def _tiling(planner: Planner, cell: Cell, layer: Layer) -> _Tiling:
    capabilities = planner.capabilities
    _, batch, directions, _, units = layer.projected.shape
    units = int(units)
    size = planner.group_size(tuning.RNN_GPU_GROUP_SIZE)
    width = min(max(ceil_power(units), capabilities.subgroup_size), size)
    splits = min(size // width, capabilities.subgroup_size, floor_power(ceil_div(units, 4 * _LANES)))
    tiling = _Tiling(units, splits, width, 1)
    row_bytes = (1 + len(cell.stages)) * tiling.pitch * layer.projected.dtype.itemsize
    crowded = typical(batch) * directions > capabilities.compute_units
    return tiling._replace(rows=min(tuning.RNN_GPU_ROWS, capabilities.shared_bytes // row_bytes) if crowded else 1)


def _pack(at: At, out: Stored, recurrent: Source) -> None:
    direction, step, gate, unit, term = at
    k = step * out.shape[-1] + term
    last = recurrent.shape[-1] - 1
    out[at] = ir.where(k <= last, recurrent[direction, gate, unit, ir.minimum(k, last)], 0)


def _accumulate(totals: list[ir.Variable], states: list[Value], weights: list[Value]) -> None:
    """Add the dot products of short vectors to sums that lie as [row][gate]."""
    for total, (state, vector) in zip(totals, product(states, weights)):
        for lane in range(vector.lanes):
            total.value = ir.mad(ir.lane(state, lane), ir.lane(vector, lane), total.value)


def _of_row(sums: Sequence[Value], gates: int, row: Value) -> list[Value]:
    found = list(sums[:gates])
    for other in range(1, len(sums) // gates):
        found = [ir.where(row == other, a, b) for a, b in zip(sums[other * gates :], found)]
    return found


class _Workgroup:
    """Its vectors lie as [slot][row][unit]: slots 0 and 1 are the hidden state by turns, and 2 is between stages."""

    def __init__(self, cell: Cell, layer: Layer, packed: Stored, tiling: _Tiling) -> None:
        self.cell = cell
        self.layer = layer
        self.packed = packed
        self.tiling = tiling
        _, batch, directions, _, _ = layer.projected.shape
        self.direction = ir.group_id() % directions
        first = flat_id(ir.group_id() // directions * tiling.rows, ir.i32)
        # Rows past the end of the batch repeat the last, and store nothing.
        self.sequence: Callable[[Value], Value] = lambda row: ir.minimum(first + row, batch - 1)
        self.exists: Callable[[Value], Value] = lambda row: first + row < batch
        self.split = ir.thread_id() % tiling.splits
        self.vectors = ir.shared(layer.projected.dtype, (1 + len(cell.stages)) * tiling.rows * tiling.pitch)
        self.memories = ir.private(layer.projected.dtype, tiling.rounds * tiling.rows)

    def place(self, slot: ir.Int, row: ir.Int) -> Value:
        return ir.value_of((slot * self.tiling.rows + row) * self.tiling.pitch)

    def units(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over this lane group's units. Yields the round, the unit, and whether this thread stores its results."""
        for round in ir.loop(self.tiling.rounds):
            unit = round * self.tiling.width + ir.thread_id() // self.tiling.splits
            yield round, ir.minimum(unit, self.tiling.units - 1), (unit < self.tiling.units) & (self.split == 0)

    def products(self, stage: Stage, slot: ir.Int, unit: Value) -> list[Value]:
        """The sums as [row][gate]."""
        tiling = self.tiling
        dtype = self.vectors.dtype
        totals = [ir.Variable(ir.cast(0, dtype)) for _ in range(tiling.rows * len(stage.gates))]
        terms = ir.ramp(self.split * _LANES, _LANES)
        for step in ir.loop(tiling.pitch // (tiling.splits * _LANES), unroll=tuning.RNN_GPU_UNROLL):
            places = ((self.direction, step, self.cell.gates.index(gate), unit, terms) for gate in stage.gates)
            weights = [ir.cast(self.packed[at], dtype) for at in places]
            k = step * (tiling.splits * _LANES) + terms
            _accumulate(totals, [self.vectors[self.place(slot, row) + k] for row in range(tiling.rows)], weights)
        return list(ir.sum_lane_group([total.value for total in totals], tiling.splits))

    def run(self, stage: Stage, step: Value, source: ir.Int, is_last: bool) -> None:
        count = len(stage.gates)
        for round, unit, stores in self.units():
            products = self.products(stage, source, unit)
            for row in ir.loop(self.tiling.rows):
                sums = _of_row(products, count, row)
                time, within = self.layer.time(self.cell, self.direction, self.sequence(row), step)
                at = (time, self.sequence(row), self.direction, unit)
                hidden = self.vectors[self.place(step % 2, row) + unit]
                memory = self.memories[round * self.tiling.rows + row]
                value, kept = stage.finish(
                    Unit(self.cell, self.layer, at, dict(zip(stage.gates, sums)), hidden, memory)
                )
                self.memories[round * self.tiling.rows + row] = ir.where(within, kept, memory)
                with ir.when(stores):
                    self.vectors[self.place(1 - step % 2 if is_last else 2, row) + unit] = ir.where(
                        within, value, hidden
                    )
                    with ir.when(self.exists(row) & is_last):
                        self.layer.out[at] = ir.where(within, value, 0)
        ir.barrier()


def _kernel(cell: Cell, layer: Layer, packed: Stored, tiling: _Tiling) -> None:
    group = _Workgroup(cell, layer, packed, tiling)
    steps = layer.projected.shape[0]
    if tiling.pitch > tiling.units:  # what lies past the last unit is multiplied too
        for place in ir.loop(ir.thread_id(), group.vectors.size, ir.group_size()):
            group.vectors[place] = 0
        ir.barrier()
    for round, unit, stores in group.units():
        for row in ir.loop(tiling.rows):
            hidden, memory = (
                layer.first_state(state, group.direction, group.sequence(row), unit) for state in range(2)
            )
            group.memories[round * tiling.rows + row] = memory
            with ir.when(stores):
                group.vectors[group.place(0, row) + unit] = hidden
    ir.barrier()
    for step in ir.loop(steps):
        for number, stage in enumerate(cell.stages):
            group.run(stage, step, 2 if number else step % 2, number == len(cell.stages) - 1)
    for round, unit, stores in group.units():
        for row in ir.loop(tiling.rows):
            last = (group.vectors[group.place(steps % 2, row) + unit], group.memories[round * tiling.rows + row])
            with ir.when(stores & group.exists(row)):
                for state in range(cell.states):
                    layer.out[steps + state, group.sequence(row), group.direction, unit] = last[state]


def _plan_stepwise(planner: Planner, cell: Cell, layer: Layer, recurrent: Source) -> None:
    _, batch, directions, _, units = layer.projected.shape
    size = planner.group_size(tuning.RNN_GPU_STEP_GROUP_SIZE)
    rows = min(ceil_power(typical(batch)), tuning.RNN_GPU_STEP_ROWS)
    splits = tuning.RNN_GPU_STEP_SPLITS[rows > 2]
    tiling = _Tiling(int(units), splits, size // splits, rows)
    groups = ceil_div(ceil_div(batch, rows) * directions * units, tiling.width)
    stepwise.plan(planner, cell, layer, recurrent, _step, tiling, groups, size)


def _step(step: stepwise.Step, recurrent: Source, tiling: _Tiling) -> None:
    """A lane group takes one unit of a few sequences. Its first threads then each finish one of them."""
    _, batch, directions, _, _ = step.layer.projected.shape
    grid = ((batch + tiling.rows - 1) // tiling.rows, directions, tiling.units)
    item, is_valid = lane_group_item(tiling.splits, ir.cast(grid[0], step.number.dtype) * directions * tiling.units)
    tile, direction, unit = views.unravel(item, grid)
    split = ir.thread_id() % tiling.splits
    dtype = step.states.dtype
    gates = [step.cell.gates.index(gate) for gate in step.stage.gates]
    sequences = [ir.minimum(tile * tiling.rows + row, batch - 1) for row in range(tiling.rows)]
    totals = [ir.Variable(ir.cast(0, dtype)) for _ in range(tiling.rows * len(gates))]
    lanes = gcd(tiling.units, _LANES)
    for start in ir.loop(split * lanes, tiling.units, tiling.splits * lanes, unroll=2):
        k = ir.ramp(start, lanes)
        weights = [ir.cast(recurrent[direction, gate, unit, k], dtype) for gate in gates]
        _accumulate(totals, [step.vector(direction, sequence, k) for sequence in sequences], weights)
    sums = ir.sum_lane_group([total.value for total in totals], tiling.splits)
    sequence = tile * tiling.rows + split
    with ir.when(is_valid & (split < tiling.rows) & (sequence < batch)):
        step.finish(direction, sequence, unit, _of_row(sums, len(gates), split))
