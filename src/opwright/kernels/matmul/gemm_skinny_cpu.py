"""Skinny GEMM on a CPU, for a small M or N. The large operand is read once, in the order of memory, and never packed.

A task takes some rows of the large operand. If that is K-major, the lanes of a vector run along K, and a register tile
is a few dot products that end in horizontal sums. If not, the lanes run along its rows, and each few steps of K add to
sums that stay in the L1 cache, as a GEMV does by AXPYs.
"""

from math import nan, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, Int, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import INDEX_LIMIT, Arguments, Planner, ceil_div, floor_power
from opwright.kernels.core.map import flat_id, last_vector
from opwright.kernels.core.sources import Elementwise, Epilogue, Source, Stored
from opwright.kernels.core.transpose import sum_each
from opwright.kernels.matmul.operands import K_BLOCK, Matrix
from opwright.kernels.reduce.rows import materialize
from opwright.sizes import ample, is_open, least

#: The large operand's rows in a tile of dot products, and its steps of K in one of AXPYs.
_TILE = 4
_STEPS = 8


class _Tiling(NamedTuple):
    k_major: bool
    small_m: bool
    #: The rows of the small operand in a register tile.
    rows: int
    #: The rows of the next tile that each pass over this one prefetches.
    prefetched: int
    store_lanes: int
    #: The last tile of dot products has fewer rows.
    ragged: bool

    @property
    def max_task_rows(self) -> int:
        return tuning.GEMM_SKINNY_CPU_TASK_ROWS[self.k_major]


def suits(capabilities: Capabilities, x: Source, w: Source, k_major: bool) -> bool:
    """`k_major` is said of the operand with more rows."""
    *batch, n, k = w.shape
    m = prod(x.shape[len(batch) : -1])
    small, large = (m, n) if ample(m) <= ample(n) else (n, m)
    lanes = capabilities.vector_lanes
    if is_open(small):
        return False
    if not k_major:
        return bool(small <= tuning.GEMM_SKINNY_CPU_MAX_AXPYS and large >= 4 * lanes and k >= _STEPS)
    most = tuning.GEMM_SKINNY_CPU_MAX_N if small == ample(n) else tuning.GEMM_SKINNY_CPU_MAX_M[lanes >= 16]
    return bool(small <= most and large >= lanes and k >= tuning.GEMM_SKINNY_CPU_MIN_VECTORS * lanes)


def plan(planner: Planner, x: Source, w: Source, epilogue: Epilogue, k_major: bool) -> None:
    """The sums are float32."""
    capabilities = planner.capabilities
    lanes = capabilities.vector_lanes
    *batch, n, _ = w.shape
    m = prod(x.shape[len(batch) : -1])
    small_m = ample(m) <= ample(n)
    small, large = (m, n) if small_m else (n, m)
    x, w = (_plain(planner, x), w) if small_m else (x, _plain(planner, w))
    passes = ceil_div(small, 6 if capabilities.vector_registers >= 32 else 3)
    rows = ceil_div(small, passes)
    store_lanes = lanes if n >= lanes else floor_power(n)
    tiling = _Tiling(k_major, small_m, rows, ceil_div(_TILE, passes), store_lanes, k_major and bool(small % rows))
    wanted = ceil_div((tuning.CPU_TASKS_PER_CORE if k_major else 1) * capabilities.compute_units, prod(batch))
    wanted *= ceil_div(large, wanted * tiling.max_task_rows)
    task_rows = least(ceil_div(large, wanted * lanes) * lanes, large)
    x = x if k_major or small_m else sources.reshape(x, (*batch, m, x.shape[-1]))
    # With offsets of 64 bits, LLVM steps pointers instead of computing each address of the dot products anew.
    largest_offset = INDEX_LIMIT if k_major else sources.largest_offset(x, w, epilogue)
    arguments = Arguments(capabilities, largest_offset=largest_offset, divisibility=lanes)
    spec = (bind(x, arguments), bind(w, arguments), epilogue.bind(arguments), tiling)
    tasks = ceil_div(large, task_rows)
    counts = map(arguments.count, (m, task_rows, tasks))
    planner.launch("matmul", _kernel, (*spec, *counts), arguments, prod(batch) * tasks)


def _plain(planner: Planner, source: Source) -> Source:
    """The small operand is read many times, so it should be K-major and need no conversion."""
    if isinstance(source, Stored) and source.dtype is ir.f32 and source.strides[-1] == 1:
        return source
    return materialize(planner, Elementwise(ir.f32, source.shape, sources.COPY, (source,)))


def _kernel(x: Source, w: Source, epilogue: Epilogue, tiling: _Tiling, m: Value, rows: Value, tasks: Value) -> None:
    *batch, n, _ = w.shape
    *outer, task = views.unravel(ir.cast(ir.group_id(), m.dtype), (*batch, tasks))
    matrices = (Matrix(x, tuple(outer), m), Matrix(w, tuple(outer), n))
    small, large = matrices if tiling.small_m else matrices[::-1]
    first = flat_id(ir.minimum(task * rows, large.rows - rows), m.dtype)  # the last task overlaps the one before
    pitch = tiling.max_task_rows + ir.capabilities().vector_lanes
    sums = (_by_dot_products if tiling.k_major else _by_axpys)(tiling, small, large, first, rows, pitch)
    result = Matrix(epilogue.target, tuple(outer), m)
    if tiling.small_m:
        _epilogue_store(epilogue, result, tiling, (0, m), (first, rows), sums, (pitch, 1))
    else:
        _epilogue_store(epilogue, result, tiling, (first, rows), (0, n), sums, (1, pitch))


def _by_axpys(tiling: _Tiling, small: Matrix, large: Matrix, first: Value, rows: Value, pitch: int) -> Array:
    """The task's sums, as [row of the small operand][row of the large one]."""
    lanes = ir.capabilities().vector_lanes
    k_end = large.source.shape[-1]
    sums, partial = (ir.private(ir.f32, tuning.GEMM_SKINNY_CPU_MAX_AXPYS * pitch) for _ in range(2))
    factors = ir.private(ir.f32, tuning.GEMM_SKINNY_CPU_MAX_AXPYS * _STEPS)

    def add(k: Value, steps: int, is_first: Value) -> None:
        for row in ir.loop(small.rows):
            factors.store(row * _STEPS, ir.splat(small.source[(*small.at(row), ir.ramp(k, steps))], steps))
        for offset in ir.loop(0, rows, lanes):
            start = first + last_vector(offset, rows, lanes)
            vectors = []
            for step in range(steps):
                large.source.prefetch((*large.outer, start, k + step + _STEPS))
                vectors.append(ir.cast(large.source[(*large.outer, ir.ramp(start, lanes), k + step)], ir.f32))
            for row in ir.loop(ir.cast(small.rows, ir.i64)):
                total = ir.where(is_first, 0.0, partial.load(row * pitch + offset, lanes))
                terms = vectors[0] * factors[row * _STEPS]
                for step in range(1, steps):
                    terms = ir.mad(vectors[step], factors[row * _STEPS + step], terms)
                partial.store(row * pitch + offset, total + terms)

    for block in ir.loop(0, k_end, K_BLOCK * _STEPS):
        stop = ir.minimum(block + K_BLOCK * _STEPS, k_end)
        for k in ir.loop(block, stop - (_STEPS - 1), _STEPS):
            add(k, _STEPS, k == block)
        for k in ir.loop(stop // _STEPS * _STEPS, stop) if ir.value_of(k_end).multiple % _STEPS else ():
            add(k, 1, k == block)
        for row, offset in ((row, offset) for row in ir.loop(small.rows) for offset in ir.loop(0, rows, lanes)):
            total = partial.load(row * pitch + offset, lanes)
            total += ir.where(block == 0, 0.0, sums.load(row * pitch + offset, lanes))
            sums.store(row * pitch + offset, total)
    for row in ir.loop(small.rows):  # the last vector goes back to where it was read
        sums.store(row * pitch + rows - lanes, sums.load(row * pitch + (rows - 1) // lanes * lanes, lanes))
    return sums


def _by_dot_products(tiling: _Tiling, small: Matrix, large: Matrix, first: Value, rows: Value, pitch: int) -> Array:
    """As `_by_axpys`. A tile of the large operand stays in the L1 cache while all the small one's rows pass."""
    k_end = large.source.shape[-1]
    most = max(tuning.GEMM_SKINNY_CPU_MAX_N, *tuning.GEMM_SKINNY_CPU_MAX_M)
    sums = ir.private(ir.f32, (most + tiling.rows) * pitch)
    block = K_BLOCK * ir.capabilities().vector_lanes

    def add(offset: Value, start: Value, row: Value, height: int) -> None:
        span = (start, ir.minimum(start + block, k_end))
        for at, total in enumerate(_dot_products(tiling, small, row, height, large, first + offset, span)):
            place = (row + at) * pitch + offset
            sums.store(place, total + ir.where(start == 0, 0.0, sums.load(place, _TILE)))

    whole = ir.value_of(small.rows // tiling.rows * tiling.rows)
    for offset in ir.loop(0, rows, _TILE):
        for start in ir.loop(0, k_end, block):
            for row in ir.loop(0, whole, tiling.rows):
                add(offset, start, row, tiling.rows)
            if tiling.ragged:
                add(offset, start, whole, tiling.rows - 1)
    return sums


def _dot_products(
    tiling: _Tiling, small: Matrix, row: Value, height: int, large: Matrix, first: Value, span: tuple[Value, Value]
) -> list[Value]:
    """For each of a tile's rows of the small operand, a vector of its sums over a span of K."""
    lanes = ir.capabilities().vector_lanes
    k_end = large.source.shape[-1]
    totals = [ir.Variable(0.0, lanes) for _ in range(height * _TILE)]

    def step(ks: Value, valid: Value) -> None:
        def read(matrix: Matrix, number: Value) -> Value:
            return ir.where(valid, ir.cast(matrix.source[(*matrix.at(number), ks)], ir.f32), 0.0)

        lefts = [read(small, row + at) for at in range(height)]
        for at in range(_TILE):
            right = read(large, first + at)
            for left, total in zip(lefts, totals[at::_TILE]):
                total.value = ir.mad(left, right, total.value)

    ahead = [ir.minimum(row // tiling.rows * tiling.prefetched + at, _TILE - 1) for at in range(tiling.prefetched)]
    for k in ir.loop(ir.cast(span[0], ir.i64), span[1] - (lanes - 1), lanes):
        step(ir.ramp(k, lanes), ir.value_of(True))
        for at in ahead:
            large.source.prefetch((*large.at(first + _TILE + at), k))
    if ir.value_of(k_end).multiple % lanes:
        with ir.when(span[1] % lanes != 0):
            ks = ir.ramp(ir.assume(k_end - lanes, 0), lanes)
            step(ks, ks >= k_end // lanes * lanes)
    vectors = [total.value for total in totals] + [ir.splat(0.0, lanes)] * (-len(totals) % lanes)
    summed = [sum_each(vectors[at : at + lanes]) for at in range(0, len(vectors), lanes)]
    places = (divmod(at * _TILE, lanes) for at in range(height))
    return [ir.shuffle(summed[number], range(lane, lane + _TILE)) for number, lane in places]


def _epilogue_store(
    epilogue: Epilogue,
    result: Matrix,
    tiling: _Tiling,
    rows: tuple[Int, Int],
    columns: tuple[Int, Int],
    sums: Array,
    strides: tuple[int, int],
) -> None:
    """`rows` and `columns` are each a first one and a count."""
    lanes = tiling.store_lanes
    for row in ir.loop(rows[1]):
        for column in ir.loop(0, columns[1], lanes):
            column = ir.ramp(last_vector(column, columns[1], lanes), lanes)
            total = sums[row * strides[0] + column * strides[1]]
            total = ir.where(total == total, total, nan)  # two tasks may write the overlap: give both one NaN
            epilogue.put((*result.at(rows[0] + row), columns[0] + column), total)
