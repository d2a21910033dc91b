"""An FFT pass on a GPU. A workgroup holds a few transforms in shared memory, and a thread takes a butterfly at a time.

The first stage reads global memory itself. There and in the store, neighbouring threads take neighbouring columns if
there are any, and otherwise neighbouring elements of one transform.
"""

from collections.abc import Iterator
from functools import partial

from opwright import ir
from opwright.ir import Capabilities, DType, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.core.map import flat_id
from opwright.kernels.fft.butterflies import Complex, radices
from opwright.kernels.fft.problem import Pass

_BANKS = 32


def capacity(capabilities: Capabilities, dtype: DType) -> int:
    """The complex numbers that a workgroup can hold, with room for padding."""
    return floor_power(min(capabilities.shared_bytes, tuning.FFT_GPU_SHARED_BYTES) * 3 // (8 * dtype.itemsize))


def plan(planner: Planner, problem: Pass, arguments: Arguments, outer: int, columns: int) -> None:
    least = 1 if columns == 1 else tuning.FFT_GPU_COLUMNS
    fitting = capacity(planner.capabilities, problem.dtype) // problem.length
    rows = floor_power(min(max(tuning.FFT_GPU_ELEMENTS // problem.length, least), fitting))
    butterflies = rows * problem.length // max(radices(problem.length))
    size = planner.group_size(min(max(ceil_power(butterflies), 64), tuning.FFT_GPU_GROUP_SIZE))
    spec = (problem, rows, arguments.count(outer * columns))
    planner.launch("fft", _kernel, spec, arguments, ceil_div(outer * columns, rows), size)


class _Workgroup:
    def __init__(self, problem: Pass, rows: int, items: Value) -> None:
        self.problem = problem
        self.rows = rows
        self.items = items
        self.first = flat_id(ir.cast(ir.group_id(), items.dtype) * rows, items.dtype)
        size = rows * problem.length
        self.parts = [ir.shared(problem.dtype, size + size // _BANKS) for _ in range(2)]

    def each(self, count: int, columns: Int = 1) -> Iterator[tuple[Value, Value]]:
        """Loop over this thread's share of `count` things in each row. Yields the row and the thing."""
        by_rows = ir.value_of(columns).high > 1
        for at in ir.loop(ir.thread_id(), self.rows * count, ir.group_size()):
            yield (at % self.rows, at // self.rows) if by_rows else (at // count, at % count)

    def item(self, row: Value) -> tuple[Value, Value]:
        item = ir.minimum(self.first + row, self.items - 1)
        return item // self.problem.x.shape[2], item % self.problem.x.shape[2]

    def _padded(self, row: Value, place: Int) -> Value:
        """So that strides which are powers of two fall in different banks."""
        at = row * self.problem.length + place
        return at + at // _BANKS

    def load(self, row: Value, position: Value) -> Complex:
        outer, column = self.item(row)
        return self.problem.load(outer, position, column)

    def get(self, row: Value, place: Int) -> Complex:
        return Complex(*(part[self._padded(row, place)] for part in self.parts))

    def put(self, row: Value, place: Value, value: Complex) -> None:
        self.parts[0][self._padded(row, place)] = value.real
        self.parts[1][self._padded(row, place)] = value.imag


def _kernel(problem: Pass, rows: int, items: Value) -> None:
    group = _Workgroup(problem, rows, items)
    for stage, (radix, span) in enumerate(problem.stages()):
        for row, number in group.each(problem.length // radix, 1 if stage else problem.x.shape[2]):
            problem.butterfly(
                radix, span, number, partial(group.get if stage else group.load, row), partial(group.put, row)
            )
        ir.barrier()
    for row, position in group.each(problem.results, problem.width):
        outer, column = group.item(row)
        with ir.when(group.first + row < items):
            problem.store(problem.offset(outer, position, column), group.get(row, problem.place_of(position)))
