"""Dense GEMV on a GPU, for a few rows of `x` times large K-major weights.

A lane group takes a few rows of the weights, and all the rows of `x`. So each weight is read once, and each vector of
`x` serves several of them. A thread starts all its loads of weights before it touches `x`. With programmatic dependent
launch they are then in flight while the kernel that computes `x` is still running.
"""

from collections.abc import Sequence
from itertools import chain
from math import gcd, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, DType, Int, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power
from opwright.kernels.core.map import lane_group_item, widest_lanes
from opwright.kernels.core.merge import branch_on_group
from opwright.kernels.core.sources import Epilogue, Source
from opwright.kernels.matmul.operands import Matrix


class _Tiling(NamedTuple):
    dtype: DType
    m: int
    #: The rows of weights that a lane group of `threads` takes.
    rows: int
    threads: int
    #: In one iteration a thread loads `vectors` vectors of `lanes` from each row.
    vectors: int
    lanes: int

    @property
    def step(self) -> int:
        return self.threads * self.vectors * self.lanes


def suits(capabilities: Capabilities, x: Source, w: Source) -> bool:
    """Weights with too few rows to fill the device are better split, as a row reduction does."""
    *batch, n, k = w.shape
    small_m = prod(x.shape[len(batch) : -1]) <= tuning.GEMV_GPU_MAX_M and not capabilities.is_cpu
    enough_rows = prod(batch) * n >= tuning.GEMV_GPU_MIN_ROWS_PER_UNIT * capabilities.compute_units
    large = prod(w.shape) >= tuning.FIXED_SIZES_MIN_ELEMENTS and n >= tuning.GEMV_GPU_ROWS
    return small_m and enough_rows and large and k <= tuning.GEMV_GPU_MAX_K and sources.is_cheap(w)


def plan(planner: Planner, x: Source, matmuls: Sequence[tuple[Source, Epilogue]]) -> None:
    """Matmuls that share `x` are one launch, in which each has its own range of workgroups."""
    largest_offset = sources.largest_offset(x, *chain(*matmuls))
    arguments = Arguments(planner.capabilities, largest_offset=largest_offset, fixed=True)
    tilings = [_tiling_for(planner, x, w, epilogue) for w, epilogue in matmuls]
    size = planner.group_size(max(tuning.GEMV_GPU_GROUP_SIZES[0], *(tiling.threads for tiling in tilings)))
    parts = []
    groups = []
    for (w, epilogue), tiling in zip(matmuls, tilings):
        items = prod(w.shape[:-2]) * ceil_div(w.shape[-2], tiling.rows)
        parts.append((bind(w, arguments), epilogue.bind(arguments), tiling, arguments.count(items)))
        groups.append(ceil_div(items, size // tiling.threads))
    spec = (bind(x, arguments), tuple(parts), tuple(map(arguments.count, groups[:-1])))
    planner.launch("matvec", _kernel, spec, arguments, sum(groups), size)


def _tiling_for(planner: Planner, x: Source, w: Source, epilogue: Epilogue) -> _Tiling:
    k = w.shape[-1]
    widest = widest_lanes((w,))
    lanes = gcd(k, sources.aligned_lanes(w, -1, widest))
    elements = widest * tuning.GEMV_GPU_VECTORS
    threads = planner.group_size(min(ceil_power(ceil_div(k, elements)), tuning.GEMV_GPU_GROUP_SIZES[1]))
    vectors = min(elements // lanes, ceil_div(k, threads * lanes))
    m = prod(x.shape[w.ndim - 2 : -1])
    return _Tiling(arithmetic_type(epilogue.result.dtype), m, tuning.GEMV_GPU_ROWS, threads, vectors, lanes)


def _kernel(x: Source, parts: tuple[tuple[Source, Epilogue, _Tiling, Value], ...], groups: tuple[Value, ...]) -> None:
    branch_on_group(ir.group_id(), groups, parts, lambda part, group: _multiply(x, *part, group))


def _multiply(x: Source, w: Source, epilogue: Epilogue, tiling: _Tiling, items: Value, group: Value) -> None:
    *batch, n, k = w.shape
    item, live = lane_group_item(tiling.threads, items, group)
    *outer, block = views.unravel(item, (*batch, (n + tiling.rows - 1) // tiling.rows))
    first_row = block * tiling.rows
    left = Matrix(x, tuple(outer), tiling.m)
    right = Matrix(w, tuple(outer), n)
    sums = ir.Variable(_products(left, right, first_row, 0, tiling))
    if k > tiling.step:
        for start in ir.loop(tiling.step, k, tiling.step, unroll=0, runs=True):
            sums.value += _products(left, right, first_row, start, tiling)
    (totals,) = ir.sum_lane_group([sums.value], tiling.threads)
    # Each thread finishes another of the lane group's results, so that their epilogues run side by side.
    for base in range(0, totals.lanes, tiling.threads):
        number = base + ir.thread_id() % tiling.threads
        total = ir.lane(ir.permute(totals, ir.splat(number, totals.lanes)), 0) if totals.lanes > 1 else totals
        column = first_row + number % tiling.rows
        with ir.when(live & (number < totals.lanes) & (column < n)):
            epilogue.put((*left.at(number // tiling.rows), column), total)


def _products(x: Matrix, w: Matrix, first_row: Value, start: Int, tiling: _Tiling) -> Value:
    """One iteration's sums, as a vector of [M][rows]."""
    dtype, m, rows, threads, vectors, lanes = tiling
    k = w.source.shape[-1]
    columns = [start + ir.thread_id() % threads * lanes + at * threads * lanes for at in range(vectors)]
    runs = [ir.ramp(ir.minimum(column, k - lanes), lanes) for column in columns]
    weights = [[w.source[(*w.at(first_row + row), run)] for run in runs] for row in range(rows)]
    inputs = [[x.source[(*x.at(ir.value_of(row)), run)] for run in runs] for row in range(m)]

    def dot(left: list[Value], right: list[Value]) -> Value:
        total = ir.cast(0, dtype)
        for column, a, b in zip(columns, left, right):
            extended = total
            for lane in range(lanes):
                extended = ir.mad(ir.lane(ir.cast(a, dtype), lane), ir.lane(ir.cast(b, dtype), lane), extended)
            total = extended if k % tiling.step == 0 else ir.where(column < k, extended, total)
        return total

    return ir.pack([dot(left, right) for left in inputs for right in weights])
