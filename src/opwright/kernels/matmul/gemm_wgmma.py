"""The wgmma GEMM on Hopper's tensor cores, for f16 and bf16: persistent and warp-specialised, with TMA.

One workgroup stays on each SM and takes tile after tile. Its producer keeps a ring of K tiles full, running ahead into
the next tile, while consumer warpgroups share the tile's rows. Either operand may be transposed.
With `float_parts`, each stretch of K is multiplied once for every pair of parts.

A warp applies the epilogue in registers and stores through a staging buffer by TMA, which drains during the next tile.
"""

from collections.abc import Iterator, Sequence
from math import inf, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, Capabilities, DType, Int, Value, tma, wgmma
from opwright.kernels import tuning
from opwright.kernels.core import sources
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import At, Epilogue, Stored
from opwright.kernels.matmul import tile_loaders
from opwright.kernels.matmul.grid import Grid, Place, Sizes
from opwright.kernels.matmul.half_operands import Operand, suits_tma
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tma_pipeline import MBARRIER_WORDS, WARP, Load, Loader, Ring, Roles, tensor_map
from opwright.sizes import gcd, least

_K = wgmma.SWIZZLE_WIDTH
#: A staging buffer holds a warp's 16 rows of results, 128 bytes of each.
_WARP_ROWS = 16
_BUFFER_WORDS = _WARP_ROWS * wgmma.ROW_WORDS
#: With parts the result is a float32, which shows the tensor cores' rounding. So they sum at most this much of K.
_PARTS_INTERVAL = 256


class Tiling(NamedTuple):
    #: The workgroup's tile. Both are multiples of 64.
    m: int
    n: int
    consumers: int
    stages: int
    #: Staging buffers for each warp.
    buffers: int

    @property
    def k(self) -> int:
        return _K

    @property
    def ring_words(self) -> int:
        return self.stages * (self.m + self.n) * _K // 2

    @property
    def shared_words(self) -> int:
        return self.ring_words + 4 * self.consumers * self.buffers * _BUFFER_WORDS + MBARRIER_WORDS


def tilings(capabilities: Capabilities, promotes: bool) -> dict[Tiling, float]:
    """Those that fit the device, each with its time. Promotion takes a second accumulator."""

    def fits(tiling: Tiling) -> bool:
        registers = tiling.m * tiling.n // tiling.consumers // wgmma.WARPGROUP * (1 + promotes)
        most = 192 if tiling.consumers < 3 else 96
        return 4 * tiling.shared_words <= capabilities.shared_bytes and registers <= most

    times = {Tiling(*shape): time for shape, time in tuning.for_device(capabilities, "GEMM_WGMMA_TIMES").items()}
    return {tiling: time for tiling, time in times.items() if fits(tiling)}


class Term(NamedTuple):
    """One product of parts, and the factor that undoes theirs."""

    x_part: int
    w_part: int
    factor: float


class _Form(NamedTuple):
    dtype: DType
    x_transposed: bool
    w_transposed: bool
    promotes: bool
    #: Empty unless the operands' first axis is their parts. The product of the leading parts comes last.
    terms: tuple[Term, ...]

    def stretches(self, span: tuple[Int, Int], k: Int) -> Iterator[tuple[Int, Int, Value]]:
        """Loops over the ranges of K that one accumulator sums, each with the number of its term."""
        if not self.promotes:
            yield *span, ir.value_of(0)
            return
        interval = tile_loaders.promotion_interval(k)
        interval = ir.minimum(interval, _PARTS_INTERVAL) if self.terms else interval
        for start in ir.loop(*span, interval, runs=True):
            for term in ir.loop(len(self.terms) or 1, unroll=0):
                yield start, ir.minimum(start + interval, span[1]), term

    def of_term(self, number: Value) -> list[Value]:
        """The fields of a term, by its run-time number."""
        found = list(map(ir.value_of, self.terms[0]))
        for at, term in enumerate(self.terms[1:], 1):
            found = [ir.where(number == at, field, before) for field, before in zip(term, found)]
        return found


def plan(
    planner: Planner,
    x: Operand,
    w: Operand,
    epilogue: Epilogue,
    sizes: Sizes,
    tiling: Tiling,
    splits: int,
    terms: tuple[Term, ...] = (),
) -> None:
    """With splits, the epilogue has their axis."""
    capabilities = planner.capabilities
    largest_offset = sources.largest_offset(x.source, w.source, epilogue)
    arguments = Arguments(capabilities, largest_offset=largest_offset, divisibility=tile_loaders.CHUNK)
    loaders = []
    for operand, rows in ((x, tiling.m), (w, tiling.n)):
        shape = (_K, rows) if operand.transposed else (rows, _K)
        flat = operand.source.ndim == bool(terms) + len(sizes.batch) + 2
        loaders.append(Loader.of(operand.stored, *shape, arguments, tma_allowed=flat))
    (n,) = sizes.n
    matrices = sources.reshape(epilogue.target, (splits * prod(sizes.batch), sizes.m, n))
    by_tma = isinstance(matrices, Stored) and suits_tma(matrices) and matrices.dtype.itemsize in (2, 4)
    results = tensor_map(matrices, _WARP_ROWS, arguments) if by_tma and isinstance(matrices, Stored) else None
    items = sizes.tiles(tiling) * splits
    groups = least(items, capabilities.compute_units)
    form = _Form(x.source.dtype, x.transposed, w.transposed, bool(terms) or not planner.fast, terms)
    grid = Grid.of(sizes, tiling.m, tiling.n, splits, arguments)
    spec = (*loaders, epilogue.bind(arguments), results, gcd(n, 2), tiling, form, grid)
    threads = Roles(tiling.consumers, all(loader.tensor for loader in loaders)).threads
    counts = (arguments.count(items), arguments.count(groups))
    planner.launch("tile matmul", _kernel, (*spec, *counts), arguments, groups, threads, sizes.terms)


def _kernel(
    x: Loader,
    w: Loader,
    epilogue: Epilogue,
    results: tma.TensorMap | None,
    lanes: int,
    tiling: Tiling,
    form: _Form,
    grid: Grid,
    items: Value,
    groups: Value,
) -> None:
    shared = ir.shared(ir.u32, tiling.shared_words)
    ring = Ring(shared, 0, tiling.shared_words - MBARRIER_WORDS, tiling.stages, (x, w))
    roles = Roles(tiling.consumers, ring.all_by_tma)
    with ir.when(ir.thread_id() == 0):
        ring.initialize(4 * tiling.consumers)
    ir.barrier()

    def tiles() -> Iterator[tuple[Place, Value, Value]]:
        for item in ir.loop(ir.group_id(), items, groups):
            place = grid.place(item, ceil_div(tuning.GEMM_GROUP_ROWS, tiling.m))
            yield place, flat_id(place.tile_m * tiling.m, grid.m.dtype), flat_id(place.tile_n * tiling.n, grid.m.dtype)

    turn = ir.Variable(0)
    warpgroup = roles.warpgroup()
    with ir.when(warpgroup == tiling.consumers), ir.when(roles.become_producer()):
        for place, m0, n0 in tiles():
            for start, stop, term in form.stretches(place.k_span, grid.k):
                outers = [(part, *place.outer) for part in form.of_term(term)[:2]] if form.terms else [place.outer] * 2
                for k in ir.loop(start, stop, _K, unroll=0, runs=True):
                    x_load = Load(outers[0], (k, m0) if form.x_transposed else (m0, k), grid.m)
                    w_load = Load(outers[1], (k, n0) if form.w_transposed else (n0, k), epilogue.target.shape[-1])
                    ring.fill(turn.value, (x_load, w_load))
                    turn.value += 1
    with ir.otherwise():
        roles.become_consumer()
        rows = tiling.m // tiling.consumers
        first_rows = [warpgroup * rows + row for row in range(0, rows, wgmma.M)]
        for place, m0, n0 in tiles():
            totals = _Consumer(shared, ring, turn, tiling, form, first_rows).multiply(place.k_span, grid.k)
            writer = _Writer(shared, epilogue, Matrix(epilogue.target, place.result_outer, grid.m), tiling)
            for first_row, pairs in zip(first_rows, totals):
                if results is None:
                    writer.by_threads(pairs, m0 + first_row, n0, lanes)
                else:
                    writer.by_tma(pairs, m0 + first_row, n0, results, place.matrix)
        tma.wait_stores(0)


class _Consumer(NamedTuple):
    shared: Array
    ring: Ring
    turn: ir.Variable
    tiling: Tiling
    form: _Form
    #: The row of the workgroup's tile at which each of this warpgroup's accumulators starts.
    first_rows: Sequence[Value]

    def multiply(self, span: tuple[Int, Int], k: Int) -> list[list[Value]]:
        """This thread's pairs of results, for each accumulator."""
        if not self.form.promotes:
            return self._accumulate(*span)
        totals = [[ir.Variable(0.0, 2) for _ in range(self.tiling.n // 4)] for _ in self.first_rows]
        for start, stop, term in self.form.stretches(span, k):
            for variables, pairs in zip(totals, self._accumulate(start, stop)):
                for total, pair in zip(variables, pairs):
                    total.value = self._added(total.value, pair, term)
        return [[total.value for total in variables] for variables in totals]

    def _added(self, total: Value, pair: Value, term: Value) -> Value:
        if not self.form.terms:
            return total + pair
        # An infinity is the leading parts' affair. The other terms may have multiplied it by zero.
        counts = (abs(pair) < inf) | (term == len(self.form.terms) - 1)
        return ir.where(counts, ir.mad(pair, self.form.of_term(term)[2], total), total)

    def _accumulate(self, start: Int, stop: Int) -> list[list[Value]]:
        accumulators = [wgmma.Accumulator(self.tiling.n, self.form.dtype) for _ in self.first_rows]
        for k in ir.loop(start, stop, _K, unroll=0, runs=True):
            turn = self.turn.value
            self._start_wgmmas(accumulators, *self.ring.wait(turn))
            wgmma.wait_mma(len(accumulators))  # for the stage before
            with ir.when(k > start):
                self.ring.release(turn - 1)
            self.turn.value = turn + 1
        wgmma.wait_mma(0)
        self.ring.release(self.turn.value - 1)
        return [accumulator.pairs() for accumulator in accumulators]

    def _start_wgmmas(self, accumulators: Sequence[wgmma.Accumulator], x: Value, w: Value) -> None:
        def steps(transposed: bool) -> list[Int]:
            ks = range(0, _K, wgmma.K)
            return [wgmma.operand_offset(k, 0, _K) if transposed else wgmma.operand_offset(0, k, _K) for k in ks]

        form = self.form
        b = [w + offset for offset in steps(form.w_transposed)]
        for first_row, accumulator in zip(self.first_rows, accumulators):
            # Transposed or not, 64 rows of a K tile are 64 swizzled rows.
            a = [x + first_row * wgmma.ROW_WORDS + offset for offset in steps(form.x_transposed)]
            accumulator.mma_async(
                self.shared, list(zip(a, b)), transpose_a=form.x_transposed, transposed_b_rows=_K * form.w_transposed
            )


class _Writer:
    """A warp's epilogue. Its rows pass through its staging buffers, 128 bytes of each at a time."""

    def __init__(self, shared: Array, epilogue: Epilogue, matrix: Matrix, tiling: Tiling) -> None:
        self._shared = shared
        self._epilogue = epilogue
        self._matrix = matrix
        self._n = epilogue.target.shape[-1]
        self._tiling = tiling
        self._staging = tiling.ring_words + ir.thread_id() // WARP * (tiling.buffers * _BUFFER_WORDS)
        self._warp_row = ir.thread_id() % wgmma.WARPGROUP // WARP * _WARP_ROWS
        self._lane = ir.thread_id() % WARP
        self._used = 0

    def _at(self, row: Value, column: Value, lanes: int) -> At:
        """A position, moved inside the result so that the epilogue can read its operands there."""
        return (*self._matrix.at(row), ir.ramp(ir.assume(ir.minimum(column, self._n - lanes), 0, None, lanes), lanes))

    def _index(self, buffer: Value, row: Value, word: Value) -> Value:
        return buffer + row * wgmma.ROW_WORDS + (word // 4 ^ row % 8) * 4 + word % 4

    def _stage(self, buffer: Value, pairs: Sequence[Value]) -> None:
        for number, pair in enumerate(pairs):
            row, column = wgmma.pair_position(number)
            word = column * pair.dtype.itemsize // 4
            index = ir.assume(self._index(buffer, row % _WARP_ROWS, word), multiple=pair.dtype.itemsize // 2)
            self._shared.store(index, ir.bitcast(pair, ir.u32))

    def by_tma(self, pairs: Sequence[Value], m0: Value, n0: Value, results: tma.TensorMap, matrix: Value) -> None:
        dtype = self._epilogue.target.dtype
        width = 4 * wgmma.ROW_WORDS // dtype.itemsize
        boxes = self._tiling.m // self._tiling.consumers // wgmma.M * self._tiling.n // width
        buffers = gcd(boxes, self._tiling.buffers)
        for first in range(0, self._tiling.n, width):
            finished = []
            for number in range(first // 4, (first + width) // 4):
                row, column = wgmma.pair_position(number)
                value = self._epilogue.finish(self._at(m0 + row, n0 + column, 2), pairs[number])
                finished.append(ir.splat(ir.cast(value, dtype), 2))
            buffer = self._staging + self._used % buffers * _BUFFER_WORDS
            self._used += 1
            tma.wait_stores(buffers - 1)
            tma.warp_barrier()
            self._stage(buffer, finished)
            tma.fence()
            tma.warp_barrier()
            with ir.when(self._lane == 0):
                tma.store(results, (n0 + first, m0 + self._warp_row, matrix)[: len(results.extents)], buffer)

    def by_threads(self, pairs: Sequence[Value], m0: Value, n0: Value, lanes: int) -> None:
        """For rows that are not aligned. The accumulators are staged as they are, and read back along the rows."""
        width = wgmma.ROW_WORDS
        word = self._lane * lanes % width
        for first in range(0, self._tiling.n, width):
            self._stage(self._staging, pairs[first // 4 : (first + width) // 4])
            tma.warp_barrier()
            for step in ir.loop(0, _WARP_ROWS, lanes, unroll=4):
                row = step + self._lane * lanes // width
                index = ir.assume(self._index(self._staging, row, word), multiple=lanes)
                value = ir.bitcast(self._shared.load(index, lanes), ir.f32)
                position = (m0 + self._warp_row + row, n0 + first + word)
                value = self._epilogue.finish(at := self._at(*position, lanes), value)
                with ir.when((position[0] < self._matrix.rows) & (position[1] < self._n)):
                    self._epilogue.target[at] = value
            tma.warp_barrier()
