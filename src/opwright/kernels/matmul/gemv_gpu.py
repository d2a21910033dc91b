"""Dense GEMV on a GPU: a large matrix times a few vectors, on either side. The matrix is read once, in wide loads.

If it is K-major, a lane group takes a few of its rows, and each load of a vector serves them all. Otherwise a thread
takes neighbouring rows and a share of K, and the shares are added through shared memory and then by split-K.

A thread starts its loads of the matrix before it touches the vectors. With programmatic dependent launch, weights are
then in flight while the kernel that computes the vectors is still running.
"""

from functools import reduce
from math import isqrt, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import DType, Int, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div, ceil_power, floor_power
from opwright.kernels.core.map import flat_id, lane_group_item, widest_lanes
from opwright.kernels.core.sources import At, Epilogue, Source
from opwright.kernels.matmul import split_k
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.reduce.rows import materialize
from opwright.sizes import ample, gcd, is_open, typical


class _Product(NamedTuple):
    #: [batch..., rows..., K] and [batch..., vectors..., K].
    matrix: Source
    vectors: Source
    batch_axes: int
    vector_count: int
    #: The matrix is `x`, so its axes come first in the result.
    matrix_first: bool
    dtype: DType

    @property
    def batch(self) -> tuple[int, ...]:
        return self.matrix.shape[: self.batch_axes]

    @property
    def rows(self) -> int:
        rows: int = prod(self.matrix.shape[self.batch_axes : -1])
        return rows

    @property
    def k(self) -> int:
        return int(self.matrix.shape[-1])

    def bind(self, arguments: Arguments) -> "_Product":
        return self._replace(matrix=bind(self.matrix, arguments), vectors=bind(self.vectors, arguments))

    def sides(self, outer: At) -> tuple[Matrix, Matrix]:
        """The matrix and the vectors of one item of the batch."""
        rows = prod(self.matrix.shape[self.batch_axes : -1])
        return Matrix(self.matrix, outer, rows), Matrix(self.vectors, outer, self.vector_count)

    def position(self, outer: At, row: Value, vector: Value) -> At:
        """Where a sum lies in the result."""
        matrix, vectors = self.sides(outer)
        first, second = matrix.at(row), vectors.at(vector)
        return (*first, second[-1]) if self.matrix_first else (*second, first[-1])


class _Tiling(NamedTuple):
    """Along the matrix's fastest axis, each of `threads` threads takes `runs` runs of `lanes` elements at a time."""

    threads: int
    runs: int
    lanes: int
    #: A thread loads that from this many lines: rows if the matrix is K-major, and else values of K.
    lines: int

    @property
    def width(self) -> int:
        return self.threads * self.runs * self.lanes

    def starts(self) -> list[Value]:
        """Where this thread's runs begin."""
        first = ir.thread_id() % self.threads * self.lanes
        return [first + at for at in range(0, self.width, self.threads * self.lanes)]


def planned(planner: Planner, x: Source, w: Source, epilogue: Epilogue, k_major: tuple[bool, bool]) -> bool:
    """Plan the matmul here, if it is a GEMV that is large enough to be bound by memory."""
    batch_axes = w.ndim - 2
    m = prod(x.shape[batch_axes:-1])
    n = w.shape[-2]
    dtype = arithmetic_type(epilogue.result.dtype)
    tall = ample(n) < ample(m)
    product = _Product(x, w, batch_axes, n, True, dtype) if tall else _Product(w, x, batch_axes, m, False, dtype)
    matrix_k_major, vectors_k_major = k_major if tall else k_major[::-1]
    if planner.capabilities.is_cpu or ample(product.vector_count) > tuning.GEMV_GPU_MAX_M or is_open(w.shape[-1]):
        return False
    if typical(prod(product.matrix.shape)) < tuning.FIXED_SIZES_MIN_ELEMENTS or product.k > tuning.GEMV_GPU_MAX_K:
        return False
    if not matrix_k_major:
        return _planned_across_rows(planner, product, epilogue)
    lanes = gcd(product.k, sources.aligned_lanes(product.matrix, -1, widest_lanes((product.matrix,))))
    # A row reduction can split a few long rows, and is faster with narrow loads if it too reads the matrix once.
    fewest_rows = tuning.GEMV_GPU_MIN_ROWS_PER_UNIT * planner.capabilities.compute_units
    too_few = typical(prod(product.batch) * product.rows) < fewest_rows or product.rows < tuning.GEMV_GPU_BLOCKS[0][0]
    if too_few or (product.vector_count == 1 and lanes < 4):
        return False
    product = product if vectors_k_major else product._replace(vectors=materialize(planner, product.vectors))
    _plan_along_k(planner, product, epilogue, lanes)
    return True


def _arguments(planner: Planner, product: _Product, epilogue: Epilogue) -> Arguments:
    largest_offset = sources.largest_offset(product.matrix, product.vectors, epilogue)
    return Arguments(planner.capabilities, largest_offset=largest_offset, fixed=True)


def _plan_along_k(planner: Planner, product: _Product, epilogue: Epilogue, lanes: int) -> None:
    rows, wide_runs = tuning.GEMV_GPU_BLOCKS[product.vector_count > 2]
    if product.vector_count > 1:
        wide_runs = tuning.within_registers(planner.capabilities, wide_runs)
    elements = widest_lanes((product.matrix,)) * wide_runs
    threads = planner.group_size(min(ceil_power(ceil_div(product.k, elements)), tuning.GEMV_GPU_GROUP_SIZES[1]))
    tiling = _Tiling(threads, min(elements // lanes, ceil_div(product.k, threads * lanes)), lanes, rows)
    arguments = _arguments(planner, product, epilogue)
    blocks = ceil_div(product.rows, rows)
    items = prod(product.batch) * blocks
    size = planner.group_size(max(threads, tuning.GEMV_GPU_GROUP_SIZES[0]))
    spec = (product.bind(arguments), epilogue.bind(arguments), tiling, arguments.count(blocks), arguments.count(items))
    planner.launch("matvec", _along_k, spec, arguments, ceil_div(items, size // threads), size)


def _along_k(product: _Product, epilogue: Epilogue, tiling: _Tiling, blocks: Value, items: Value) -> None:
    item, live = lane_group_item(tiling.threads, items)
    *batch, block = views.unravel(item, (*product.batch, blocks))
    outer = tuple(batch)
    first_row = flat_id(block * tiling.lines, items.dtype)
    sums = ir.Variable(_dot_products(product, outer, first_row, 0, tiling))
    if product.k > tiling.width:
        for start in ir.loop(tiling.width, product.k, tiling.width, unroll=0, runs=True):
            sums.value += _dot_products(product, outer, first_row, start, tiling)
    (totals,) = ir.sum_lane_group([sums.value], tiling.threads)
    # Each thread finishes another of the lane group's results, so that their epilogues run side by side.
    for base in range(0, totals.lanes, tiling.threads):
        number = base + ir.thread_id() % tiling.threads
        total = ir.lane(ir.permute(totals, ir.splat(number, totals.lanes)), 0)
        row = first_row + number % tiling.lines
        with ir.when(live & (number < totals.lanes) & (row < product.sides(outer)[0].rows)):
            epilogue.put(product.position(outer, row, number // tiling.lines), total)


def _dot_products(product: _Product, outer: At, first_row: Value, start: Int, tiling: _Tiling) -> Value:
    """This thread's sums over one iteration, as [vector][row]."""
    matrix, vectors = product.sides(outer)
    columns = [start + at for at in tiling.starts()]
    runs = [ir.ramp(ir.minimum(column, product.k - tiling.lanes), tiling.lanes) for column in columns]
    rows = [[matrix.source[(*matrix.at(first_row + row), run)] for run in runs] for row in range(tiling.lines)]
    others = [
        [vectors.source[(*vectors.at(ir.value_of(at)), run)] for run in runs] for at in range(product.vector_count)
    ]

    def dot(left: list[Value], right: list[Value]) -> Value:
        total = ir.cast(0, product.dtype)
        for column, *pair in zip(columns, left, right):
            a, b = (ir.cast(each, product.dtype) for each in pair)
            extended = total
            for lane in range(tiling.lanes):
                extended = ir.mad(ir.lane(a, lane), ir.lane(b, lane), extended)
            total = extended if product.k % tiling.width == 0 else ir.where(column < product.k, extended, total)
        return total

    return ir.pack([dot(vector, row) for vector in others for row in rows])


def _planned_across_rows(planner: Planner, product: _Product, epilogue: Epilogue) -> bool:
    if product.dtype is not ir.f32 or product.matrix.ndim != product.batch_axes + 2:
        return False
    widest = widest_lanes((product.matrix,))
    lanes = gcd(product.rows, sources.aligned_lanes(product.matrix, -2, widest))
    size = planner.group_size(tuning.GEMV_GPU_GROUP_SIZES[1])
    narrow = 1 if lanes == widest else 2  # narrow loads need more threads to fill a sector, and more registers
    threads = min(ceil_power(ceil_div(ample(product.rows), widest)), tuning.GEMV_GPU_THREADS_ACROSS * narrow, size)
    lines = tuning.within_registers(planner.capabilities, tuning.GEMV_GPU_LINES_ACROSS // narrow)
    if product.vector_count > 2:  # their sums take more registers
        lines = tuning.within_registers(planner.capabilities, lines)
    tiling = _Tiling(threads, widest // lanes, lanes, max(1, min(lines, floor_power(product.k) * threads // size)))
    step = size // threads * tiling.lines
    blocks = ceil_div(product.rows, tiling.width)
    wanted = (
        tuning.GEMV_GPU_GROUPS_PER_UNIT * planner.capabilities.compute_units // typical(prod(product.batch) * blocks)
    )
    needed = ceil_div(isqrt(product.k), step)  # a thread's running sum must stay short enough for the error bound
    length = ceil_div(product.k, step * min(max(wanted, needed), tuning.GEMV_GPU_MAX_SPLITS)) * step
    splits = ceil_div(product.k, length)
    stores, partial = split_k.partial_results(epilogue, splits) if splits > 1 else (epilogue, None)
    arguments = _arguments(planner, product, stores)
    spec = (product.bind(arguments), stores.bind(arguments), tiling, splits, length, arguments.count(blocks))
    planner.launch("matvec", _across_rows, spec, arguments, splits * prod(product.batch) * blocks, size)
    if partial is not None:
        split_k.plan_combine(planner, partial, epilogue)
    return True


def _across_rows(
    product: _Product, epilogue: Epilogue, tiling: _Tiling, splits: int, length: int, blocks: Value
) -> None:
    split, *batch, block = views.unravel(ir.cast(ir.group_id(), blocks.dtype), (splits, *product.batch, blocks))
    outer = tuple(batch)
    first_row = flat_id(block * tiling.width, blocks.dtype)
    shares = ir.group_size() // tiling.threads
    share = ir.thread_id() // tiling.threads
    sums = [ir.Variable(0.0, tiling.runs * tiling.lanes) for _ in range(product.vector_count)]
    stop = ir.minimum((split + 1) * length, product.k)
    for start in ir.loop(split * length, stop, shares * tiling.lines, unroll=0, runs=True):
        ks = [start + share + line * shares for line in range(tiling.lines)]
        for total, terms in zip(sums, _scaled_columns(product, outer, first_row, ks, tiling)):
            total.value += terms
    shared = ir.shared(ir.f32, shares * tiling.width)
    for number, total in enumerate(sums):
        for run, at in enumerate(tiling.starts()):
            lanes = range(run * tiling.lanes, (run + 1) * tiling.lanes)
            shared.store(share * tiling.width + at, ir.shuffle(total.value, lanes))
        ir.barrier()
        for base in range(0, tiling.width, ir.group_size()):
            at = base + ir.thread_id()
            with ir.when((at < tiling.width) & (first_row + at < product.sides(outer)[0].rows)):
                value = ir.sum_over(shares, lambda each, at=at: shared[each * tiling.width + at])  # type: ignore[misc]
                position = product.position(outer, first_row + at, ir.value_of(number))
                epilogue.put((split, *position) if splits > 1 else position, value)
        ir.barrier()


def _scaled_columns(product: _Product, outer: At, first_row: Value, ks: list[Value], tiling: _Tiling) -> list[Value]:
    """For each vector, the sum over these values of K of its element times this thread's rows of the matrix."""
    matrix, vectors = product.sides(outer)
    starts = [
        ir.assume(ir.minimum(first_row + at, matrix.rows - tiling.lanes), 0, None, tiling.lanes)
        for at in tiling.starts()
    ]
    exact = product.k % (len(ks) * ir.group_size() // tiling.threads) == 0
    places = ks if exact else [ir.minimum(k, product.k - 1) for k in ks]
    loaded = [[matrix.source[(*outer, ir.ramp(at, tiling.lanes), k)] for at in starts] for k in places]
    columns = [
        ir.pack([ir.lane(ir.cast(run, ir.f32), at) for run in runs for at in range(tiling.lanes)]) for runs in loaded
    ]

    def total(vector: At) -> Value:
        def add(total: Value, line: int) -> Value:
            extended = ir.mad(columns[line], vectors.source[(*vector, places[line])], total)
            return extended if exact else ir.where(ks[line] < product.k, extended, total)

        return reduce(add, range(len(ks)), ir.value_of(0.0))

    return [total(vectors.at(ir.value_of(number))) for number in range(product.vector_count)]
