"""Products of a few rows of activations with quantised weights on a GPU, where all that counts is reading the weights.

Each group rounds a row of activations for itself, norm included, so that no launch is spent on it. Then teams of its
threads each sum a few rows of weights.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Int, Value
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.merge import branch_on_group
from opwright.kernels.core.sources import At, Source
from opwright.kernels.matmul import activation_quantization
from opwright.kernels.matmul.activation_quantization import GPU_LANES, UNIT_WORDS, Unit
from opwright.kernels.matmul.siblings import Part
from opwright.kernels.reduce.row import Row, Walk
from opwright.quant.formats import UNIT

#: One full group on each processor stages the activations the fewest times. It was the fastest on an H200.
_GROUP_SIZE = 1024
#: Units of weights that a thread loads at once, one round ahead of their use. Twice that of codes under 4 bits.
_IN_FLIGHT = 2


class _Shape(NamedTuple):
    #: Threads that share a row, rows that they sum at once, and units that each takes from a row at once.
    team: int
    rows: int
    depth: int
    #: For each part, its groups and the rows of each.
    counts: tuple[int, ...]
    bands: tuple[int, ...]


def plan(planner: Planner, x: Source, parts: Sequence[Part]) -> None:
    capabilities = planner.capabilities
    tokens = prod(x.shape[:-1])
    units = x.shape[-1] // UNIT
    size, shape = _choose(planner, units, parts)
    staged = None
    largest_offset = sources.largest_offset(x, *(each for part in parts for each in part))
    if 4 * (UNIT_WORDS * units + 16 * size // capabilities.subgroup_size) > capabilities.shared_bytes:
        target, staged = sources.scratch(ir.u32, (tokens * units * UNIT_WORDS,))
        arguments = Arguments(capabilities, largest_offset=largest_offset, fixed=True)
        spec = (bind(x, arguments), bind(target, arguments).buffer)
        planner.launch("quantise rows", _stage, spec, arguments, tokens, size)
    arguments = Arguments(capabilities, largest_offset=largest_offset, fixed=True)
    inputs = (bind(x, arguments), None) if staged is None else (None, bind(staged, arguments).buffer)
    bound = tuple(part.bind(arguments) for part in parts)
    planner.launch(
        "matvec",
        _product,
        (*inputs, bound, shape, arguments.size(tokens, True)),
        arguments,
        tokens * sum(shape.counts),
        size,
    )


def _choose(planner: Planner, units: int, parts: Sequence[Part]) -> tuple[int, _Shape]:
    widest = planner.capabilities.subgroup_size if planner.capabilities.subgroup_size > 1 else 8
    teams = (team for team in (32, 16, 8, 4, 2, 1) if team <= widest)
    team = next(team for team in teams if ceil_div(units, team) * team <= 1.15 * units or team <= 4)
    costs = [part.rows * part.weights.packing.row_bytes for part in parts]
    groups = planner.capabilities.compute_units * (_GROUP_SIZE // planner.group_size(_GROUP_SIZE))
    bands = [ceil_div(part.rows, max(1, groups * cost // sum(costs))) for part, cost in zip(parts, costs)]
    size = planner.group_size(min(ceil_power(max(64, max(bands) * team, units * UNIT // GPU_LANES)), _GROUP_SIZE))
    rounds = ceil_div(units, team)
    loaded = _IN_FLIGHT * (2 if max(part.weights.packing.format.bits for part in parts) < 4 else 1)
    depth = next(depth for depth in range(min(rounds, loaded + 1), 0, -1) if -rounds % depth <= rounds // 8)
    rows = floor_power(max(1, min(loaded // depth, ceil_div(max(bands), size // team), team)))
    counts = tuple(ceil_div(part.rows, band) for part, band in zip(parts, bands))
    return size, _Shape(team, rows, depth, counts, tuple(bands))


def _place(units: int, start: Int) -> activation_quantization.Place:
    """The layout is [part][unit], so that neighbouring threads read neighbouring 16 bytes."""
    return lambda unit, part: ir.value_of(start + (part * units + unit) * 4)


def _stage_row(x: Source, token: Value, staged: Array, start: Int) -> None:
    width = x.shape[-1]
    row = Row(views.unravel(token, x.shape[:-1]), width, Walk.of(width, ir.group_size(), GPU_LANES))
    activation_quantization.stage(row, x, staged, _place(width // UNIT, start))


def _stage(x: Source, staged: Array) -> None:
    _stage_row(x, ir.group_id(), staged, ir.group_id() * (x.shape[-1] // UNIT * UNIT_WORDS))


def _product(x: Source | None, staged: Array | None, parts: tuple[Part, ...], shape: _Shape, tokens: Int) -> None:
    units = parts[0].weights.packing.units
    token = ir.group_id() % tokens
    group = ir.assume(ir.group_id() // tokens, 0, sum(shape.counts) - 1)
    array = staged or ir.shared(ir.u32, units * UNIT_WORDS)
    place = _place(units, token * (units * UNIT_WORDS) if staged else 0)
    at = views.unravel(token, parts[0].epilogue.target.shape[:-1])

    def run(banded: tuple[Part, int], number: Value) -> None:
        band = _Band(*banded, number, shape, banded[0].first_row(at[0] if at else 0))
        # Weights do not depend on earlier kernels, so they are asked for first and arrive while the input is staged.
        held = [[ir.Variable(word) for word in words] for words in band.load(0, 0)]
        if x is not None:
            _stage_row(x, token, array, 0)
            ir.barrier()
        band.multiply(held, lambda unit: activation_quantization.load_unit(array, place, unit), at)

    branch_on_group(group, shape.counts, list(zip(parts, shape.bands)), run)


class _Band:
    """A group's rows of one part. Its teams go through them in passes, and through each row in rounds."""

    def __init__(self, part: Part, rows: int, group: Value, shape: _Shape, origin: Int) -> None:
        self.part = part
        self.rows = rows
        self.shape = shape
        self.packing = part.weights.packing
        self.origin = origin
        self.first = flat_id(group * rows, ir.i32)
        self.stop = ir.minimum(self.first + rows, part.rows)
        self.pass_rows = ir.group_size() // shape.team * shape.rows
        self.round_units = shape.team * shape.depth

    def _start(self, base: Int) -> Value:
        return self.first + base + ir.thread_id() // self.shape.team * self.shape.rows

    def _units(self, base: Int) -> list[Value]:
        return [base + self.shape.team * at + ir.thread_id() % self.shape.team for at in range(self.shape.depth)]

    def _inside(self, unit: Value) -> Value:
        return ir.minimum(unit, self.packing.units - 1)

    def load(self, row: Int, unit: Int) -> list[list[Value]]:
        numbers = (ir.minimum(self._start(row) + at, self.stop - 1) for at in range(self.shape.rows))
        rows = [self.part.weights.row(number + self.origin) for number in numbers]
        return [packed.load(self._inside(each)) for each in self._units(unit) for packed in rows]

    def multiply(self, held: list[list[ir.Variable]], activation: Callable[[Value], Unit], at: At) -> None:
        shape = self.shape
        subgroup = ir.capabilities().subgroup_size
        for base in ir.loop(0, self.rows, self.pass_rows):
            # A whole subgroup may sit out. Without subgroups the reduction has barriers, so every thread must come.
            idle = self.first + base + ir.thread_id() // subgroup * (subgroup // shape.team * shape.rows) >= self.stop
            with ir.when(subgroup < shape.team or ~idle):
                totals = self._sums(base, held, activation)
                totals = ir.sum_lane_group(totals, shape.team)
                member = ir.thread_id() % shape.team
                mine = totals[0]
                for row in range(1, shape.rows):
                    mine = ir.where(member == row, totals[row], mine)
                with ir.when((member < shape.rows) & (self._start(base) + member < self.stop)):
                    self.part.epilogue.put((*at, self._start(base) + member), mine)

    def _sums(self, base: Value, held: list[list[ir.Variable]], activation: Callable[[Value], Unit]) -> Sequence[Value]:
        totals = [ir.Variable(0.0) for _ in range(self.shape.rows)]
        units = self.packing.units
        for start in ir.loop(0, units, self.round_units):
            loaded = iter([[word.value for word in words] for words in held])
            ends = start + self.round_units >= units
            row, unit = ir.where(ends, base + self.pass_rows, base), ir.where(ends, 0, start + self.round_units)
            for variables, words in zip(held, self.load(row, ir.assume(unit, 0))):  # past the end, the last row again
                for variable, word in zip(variables, words):
                    variable.value = word
            for wanted in self._units(start):
                arguments = activation(self._inside(wanted))
                for total in totals:
                    added = activation_quantization.mma(total.value, self.packing, next(loaded), arguments)
                    total.value = ir.where(wanted < units, added, total.value)
        return [total.value for total in totals]
