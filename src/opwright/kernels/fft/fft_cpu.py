"""An FFT pass on a CPU. A task takes as many transforms as a vector has lanes, so no butterfly crosses lanes.

Where a transform's own elements are the contiguous ones, squares of them are transposed on the way in and out.
"""

from collections.abc import Iterator

from opwright import ir
from opwright.ir import Array, Value
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id, last_vector
from opwright.kernels.core.transpose import transpose
from opwright.kernels.fft.butterflies import Complex
from opwright.kernels.fft.problem import Pass


def plan(planner: Planner, problem: Pass, arguments: Arguments, outer: int, columns: int) -> None:
    lanes = planner.capabilities.vector_lanes * 4 // problem.dtype.itemsize
    by_columns = columns >= lanes
    tasks = outer * ceil_div(columns, lanes) if by_columns else ceil_div(outer * columns, lanes)
    planner.launch("fft", _kernel, (problem, lanes, by_columns, arguments.count(outer * columns)), arguments, tasks)


def _get(array: Array, place: ir.Int, lanes: int) -> Complex:
    return Complex(array.load(2 * lanes * place, lanes), array.load(2 * lanes * place + lanes, lanes))


def _put(array: Array, place: ir.Int, lanes: int, value: Complex) -> None:
    array.store(2 * lanes * place, ir.splat(value.real, lanes))
    array.store(2 * lanes * place + lanes, ir.splat(value.imag, lanes))


def _transposed(square: list[Complex]) -> Iterator[Complex]:
    return map(Complex, transpose([each.real for each in square]), transpose([each.imag for each in square]))


class _Task:
    def __init__(self, problem: Pass, lanes: int, by_columns: bool, items: Value) -> None:
        self.problem = problem
        self.lanes = lanes
        self.by_columns = by_columns
        self.items = items
        self.work = ir.private(problem.dtype, 2 * lanes * problem.length)
        self.square = ir.private(problem.dtype, 2 * lanes * lanes)

    def item(self, lane: Value) -> tuple[Value, Value]:
        """The outer position and the column of a lane, or of a ramp of lanes."""
        task = ir.cast(ir.group_id(), self.items.dtype)
        columns = self.problem.x.shape[2]
        if self.by_columns:
            across = (columns + self.lanes - 1) // self.lanes
            return task // across, last_vector(task % across * self.lanes, columns, self.lanes) + lane
        item = ir.minimum(flat_id(task * self.lanes, task.dtype) + lane, self.items - 1)
        return item // columns, item % columns

    def squares(self, count: int) -> Iterator[Value]:
        return (last_vector(start, count, self.lanes) for start in ir.loop(0, count, self.lanes))

    def load(self) -> None:
        problem, lanes = self.problem, self.lanes
        if self.by_columns or problem.length < lanes or ir.value_of(problem.x.shape[2]).high > 1:
            outer, column = self.item(ir.ramp(0, lanes))
            for position in ir.loop(problem.length):
                _put(self.work, position, lanes, problem.load(outer, position, column))
            return
        for start in self.squares(problem.length):
            for lane in ir.loop(lanes, unroll=0):
                outer, column = self.item(lane)
                _put(self.square, lane, lanes, problem.load(outer, ir.ramp(start, lanes), column))
            for at, value in enumerate(_transposed([_get(self.square, lane, lanes) for lane in range(lanes)])):
                _put(self.work, start + at, lanes, value)

    def store(self) -> None:
        problem, lanes = self.problem, self.lanes
        table = ir.table(ir.i32, [problem.place_of(result) for result in range(problem.results)])  # type: ignore[misc]

        def result(position: Value) -> Complex:
            return _get(self.work, ir.assume(table[position], 0, problem.length), lanes)

        width = ir.value_of(problem.width)
        if width.high == 1 and problem.results >= lanes:
            for start in self.squares(problem.results):
                for lane, value in enumerate(_transposed([result(start + at) for at in range(lanes)])):
                    _put(self.square, lane, lanes, value)
                for each in ir.loop(lanes, unroll=0):
                    outer, column = self.item(each)
                    problem.store(ir.ramp(problem.offset(outer, start, column), lanes), _get(self.square, each, lanes))
            return
        contiguous = self.by_columns and (problem.is_last or width.multiple % lanes == 0)
        outer, column = self.item(ir.ramp(0, 1 if contiguous else lanes))
        for position in ir.loop(problem.results):
            offset = problem.offset(outer, position, column)
            problem.store(ir.ramp(offset, lanes) if contiguous else offset, result(position))


def _kernel(problem: Pass, lanes: int, by_columns: bool, items: Value) -> None:
    task = _Task(problem, lanes, by_columns, items)
    task.load()
    for radix, span in problem.stages():
        for number in ir.loop(problem.length // radix, unroll=0):
            problem.butterfly(
                radix,
                span,
                number,
                lambda place: _get(task.work, place, lanes),
                lambda place, value: _put(task.work, place, lanes, value),
            )
    task.store()
