"""GEMM on AMX tiles, for dense and for quantised weights. Both operands become planes of bf16 (`bf16_planes_cpu.py`).

Each task computes an MC x NC block of the result, a slice of K at a time. It packs a panel of `w`, 32 columns wide,
which stays in the L1 cache while a microkernel of 2 x 2 tiles runs down the block's rows. If many tasks need the same
rows of `x`, a launch before packs them once. Without AMX, AVX-512's bf16 dot product reads the same tiles.

AMX flushes subnormals, and an infinity does not survive a split. So dense operands are scaled up until they have no
subnormal bits, and any sum that is then not finite is computed again with FMAs.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import product
from math import nan, prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, DType, Int, Value
from opwright.ir.amx import SIDE, TILE_WORDS, K
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind, bind_operands
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.sources import LINE_BYTES, At, Epilogue, Quantized, Source, Stored
from opwright.kernels.matmul import bf16_planes_cpu as planes
from opwright.kernels.matmul import expert_sort
from opwright.kernels.matmul.bf16_planes_cpu import Split, Tiles
from opwright.kernels.matmul.expert_sort import Grouping
from opwright.kernels.matmul.experts import Routing
from opwright.kernels.matmul.gemm_cpu import Block, even_parts
from opwright.kernels.matmul.half_operands import Rescaled
from opwright.kernels.matmul.operands import K_BLOCK
from opwright.sizes import computed, typical

#: The rows and the columns that the microkernel computes.
_PAIR = 2 * SIDE
_SUMS = _PAIR * _PAIR
_INFINITY_BITS = 0x7F800000


class _Tiling(NamedTuple):
    x: Split
    w: Split
    k_major: bool
    #: A launch before has packed `x`.
    x_packed: bool

    @property
    def products(self) -> int:
        return len(planes.products(self.x.planes, self.w.planes))

    @property
    def slice_steps(self) -> int:
        return tuning.GEMM_AMX_PANEL_TILES // (2 * max(self.x.planes, self.w.planes))


def supports(planner: Planner, x: Source, w: Source) -> bool:
    """Whether AMX can take this matmul, and is faster."""
    *batch, n, k = w.shape
    m = typical(prod(x.shape[len(batch) : -1]))
    has = planner.capabilities
    if not (has.is_cpu and (has.amx or has.dot_bf16)) or n < SIDE or k < SIDE:
        return False
    if isinstance(w, Quantized):
        return takes_quantized(planner, m, w)
    if x.dtype not in planes.EXACT or w.dtype not in planes.EXACT:
        return False
    products = _Tiling(*_splits(planner, x, w), True, True).products
    least = (tuning.GEMM_AMX_MIN_SHAPES if has.amx else tuning.GEMM_DOT_BF16_MIN_SHAPES).get(products)
    return least is not None and all(typical(extent) >= limit for extent, limit in zip((m, n, k), least))


def takes_quantized(planner: Planner, m: int, w: Source) -> bool:
    """Whether AMX can multiply these quantised weights, and is faster for so many rows."""
    fits = w.shape[-2] % SIDE == 0 and w.shape[-1] <= planes.MAX_SCALED_ROW
    return bool(planner.capabilities.amx and m >= tuning.GEMM_AMX_QUANTIZED_MIN_M and fits)


def _splits(planner: Planner, x: Source, w: Source) -> tuple[Split, Split]:
    def split(own: DType, other: DType) -> Split:
        return planes.NARROWED[other] if planner.fast and own is ir.f32 and other.is_half else planes.EXACT[own]

    return split(x.dtype, w.dtype), split(w.dtype, x.dtype)


def plan_dense(planner: Planner, x: Source, w: Source, epilogue: Epilogue, k_major: bool) -> None:
    """Both operands must be cheap to read. `k_major` is said of `w`."""
    tiling = _Tiling(*_splits(planner, x, w), k_major, x_packed=False)
    items, m, n = map(typical, _extents(x, w))
    nc = _task_side(1, tiling, items, m, n, planner.capabilities.compute_units)
    packed = None
    if ceil_div(n, nc) >= tuning.GEMM_AMX_MIN_SHARING_TASKS:
        tiling = tiling._replace(x_packed=True)
        packed = planes.plan_rows(planner, x, w.ndim - 2, tiling.x)
    _plan(planner, x, packed, None, w, epilogue, tiling)


def plan_quantized(planner: Planner, x: Source, matmuls: Sequence[tuple[Source, Epilogue]]) -> None:
    """Activations are rounded to one plane. Weights take two, which keep 15 bits or more."""
    packed, scales = planes.plan_scaled_rows(planner, x, matmuls[0][0].ndim - 2)
    for w, epilogue in matmuls:
        _plan(planner, None, packed, scales, w, epilogue, _Tiling(planes.ROUNDED, planes.DEQUANTIZED, True, True))


def plan_grouped(planner: Planner, x: Source, routing: Routing, matmuls: Sequence[tuple[Source, Epilogue]]) -> None:
    """The grouped GEMM of quantised experts. Each task gathers its rows of `x` as it packs them."""
    grouping = expert_sort.plan_sort(planner, routing, tuning.GEMM_AMX_MAX_MC)
    x, scales = planes.plan_scaled_copy(planner, x)
    for w, epilogue in matmuls:
        rescaled = Rescaled(**vars(epilogue), scales=routing.for_pairs(scales, epilogue.target.shape))
        _plan(planner, x, None, None, w, rescaled, _Tiling(Split(1), planes.DEQUANTIZED, True, False), grouping)


def _extents(x: Source, w: Source) -> tuple[int, int, int]:
    """The items of the batch, M and N, of an operand or a result `x`."""
    return prod(w.shape[:-2]), prod(x.shape[w.ndim - 2 : -1]), w.shape[-2]


def _plan(
    planner: Planner,
    x: Source | None,
    packed: Stored | None,
    scales: Stored | None,
    w: Source,
    epilogue: Epilogue,
    tiling: _Tiling,
    grouping: Grouping | None = None,
) -> None:
    items, m, n = (grouping.count, grouping.rows, w.shape[-2]) if grouping else _extents(epilogue.target, w)
    quantized = isinstance(w, Quantized)
    mc, nc = (computed(_task_side, side, tiling, items, m, n, planner.capabilities.compute_units) for side in (0, 1))
    blocks_m, blocks_n = ceil_div(m, mc), ceil_div(n, nc)
    largest_offset = sources.largest_offset(x, packed, w, epilogue)
    arguments = Arguments(planner.capabilities, largest_offset=largest_offset, divisibility=K, fixed=quantized)
    bound = bind(w, arguments)
    if quantized:
        bound.shape = (*bound.shape[:-2], *w.shape[-2:])  # a model has few N and K: compile them in
    arrays = (each and bind(each, arguments).buffer for each in (packed, scales))
    operands = (*bind_operands((x,), arguments), *arrays, bound, epilogue.bind(arguments))
    operands += (grouping and grouping.bind(arguments),)
    counts = map(arguments.count, (m, mc, blocks_m, nc, blocks_n), (1, _PAIR, 1, _PAIR, 1))
    planner.launch("tile matmul", _kernel, (*operands, tiling, *counts), arguments, items * blocks_m * blocks_n)


@lru_cache(64)
def _task_side(side: int, tiling: _Tiling, items: int, m: int, n: int, cores: int) -> int:
    """One of the MC and NC with the least estimated time. They do not change the order of any sum."""
    x_cost = tiling.x.planes * (tuning.GEMM_AMX_FETCH_COST if tiling.x_packed else tuning.GEMM_AMX_PACK_COST)
    w_cost = tiling.w.planes * tuning.GEMM_AMX_PACK_COST

    def time(shape: tuple[int, int]) -> float:
        mc, nc = shape
        waves = ceil_div(items * ceil_div(m, mc) * ceil_div(n, nc), cores)
        return (waves + 0.1) * (mc * nc * tiling.products + mc * x_cost + nc * w_cost)

    most = tuning.GEMM_AMX_MAX_BLOCK
    shapes = product(even_parts(m, _PAIR, tuning.GEMM_AMX_MAX_MC), even_parts(n, _PAIR, tuning.GEMM_AMX_MAX_NC))
    return min((shape for shape in shapes if prod(shape) <= most), key=time)[side]


class _Totals(NamedTuple):
    """A strip's accumulators during one slice."""

    array: Array
    start: Value
    is_first: Value
    factor: Value
    #: The bits of the largest magnitude.
    largest: ir.Variable

    def add(self, sums: Array, pair: Value, share: Int, shares: Int) -> None:
        """Add one share of the microkernel's sums for a pair of tiles of rows."""

        def run(adds: bool) -> None:
            for base in ir.loop(share * 8 * SIDE, _SUMS, shares * 8 * SIDE):
                first = ir.cast(self.start + pair * _SUMS + base, ir.i64)
                for at in range(0, 8 * SIDE, SIDE):
                    total = sums.load(ir.cast(pair % 2 * _SUMS + base, ir.i64) + at, SIDE)
                    total = total + self.array.load(first + at, SIDE) if adds else total
                    self.array.store(first + at, total * self.factor)
                    self.largest.value = ir.maximum(self.largest.value, ir.bits_of(total) & 0x7FFFFFFF)

        with ir.when(self.is_first):
            run(False)
        with ir.otherwise():
            run(True)


def _kernel(
    x: Source | None,
    packed: Array | None,
    scales: Array | None,
    w: Source,
    epilogue: Epilogue,
    grouping: Grouping | None,
    tiling: _Tiling,
    m: Value,
    mc: Value,
    blocks_m: Value,
    nc: Value,
    blocks_n: Value,
) -> None:
    """`x` is None if quantised weights read only its packed rows."""
    batch = (grouping.count,) if grouping else w.shape[:-2]
    group = ir.cast(ir.group_id(), m.dtype)
    *outer, block_m, block_n = views.unravel(group, (*batch, blocks_m, blocks_n))
    m0, n0 = flat_id(block_m * mc, m.dtype), flat_id(block_n * nc, m.dtype)
    first_row = group // ir.assume(blocks_m * blocks_n, 1) * planes.padded_rows(m) + m0
    compute = partial(_compute_block, x, packed, scales, w, epilogue, tiling, first_row, (n0, mc, nc))
    if grouping is None:
        block = Block(tuple(outer), m0, ir.minimum(mc, m - m0))
        compute(block.outer, block, block)
        return
    tile = grouping.tile(outer[0])
    with ir.when(m0 < tile.height):
        block = Block((), m0, ir.assume(ir.minimum(mc, tile.height - m0), 1))
        compute((tile.expert,), block._replace(lookup=tile.token), block._replace(lookup=tile.pair))


def _compute_block(
    x: Source | None,
    packed: Array | None,
    scales: Array | None,
    w: Source,
    epilogue: Epilogue,
    tiling: _Tiling,
    first_row: Value,
    extents: tuple[Value, Value, Value],
    w_outer: At,
    block: Block,
    results: Block,
) -> None:
    """`block` has the rows of `x`. The accumulators are [strip of 32 columns][row][column]."""
    n, k_end = w.shape[-2:]
    n0, mc, nc = extents
    pairs = ir.assume((block.height + _PAIR - 1) // _PAIR, 1)
    strips = ir.assume((ir.minimum(nc, n - n0) + _PAIR - 1) // _PAIR, 1)
    all_steps = (k_end + K - 1) // K
    panel = _private_tiles(2, tiling.slice_steps, tiling.w)
    accumulators = ir.private(ir.f32, tuning.GEMM_AMX_MAX_BLOCK)
    for first in ir.loop(0, all_steps, tiling.slice_steps):
        steps = ir.assume(ir.minimum(tiling.slice_steps, all_steps - first), 1)
        is_last = first + steps == all_steps
        if packed is None:
            assert x is not None
            rows = _pack_rows(x, block, tiling, pairs * _PAIR, first, steps)
        else:
            rows = planes.packed_rows(packed, k_end, tiling.x).after(first_row // SIDE, first)
        for strip in ir.loop(strips):
            column = n0 + strip * _PAIR
            _pack_panel(w, w_outer, tiling, panel, column, first, steps)
            # The next panel is of the next strip, else the next slice, else the next task, which may run here too.
            wraps = strip == strips - 1
            next_column = ir.where(wraps & ~is_last, n0, column + _PAIR)
            next_first = ir.where(wraps, ir.where(is_last, 0, first + steps), first)
            prefetch = partial(_prefetch_w, w, w_outer, tiling, next_column, next_first)
            factor = ir.where(is_last, 2.0 ** -(tiling.x.exponent + tiling.w.exponent), 1.0)
            largest = ir.Variable(ir.cast(0, ir.u32), SIDE)
            totals = _Totals(accumulators, strip * mc * _PAIR, first == 0, factor, largest)
            _multiply_strip(tiling, rows, pairs, panel, steps, totals, prefetch, (strip, strips))
            if x is not None and not isinstance(w, Quantized):
                with ir.when(is_last & ir.any_lane(largest.value >= _INFINITY_BITS)):
                    _redo_with_fmas(x, w, block, column, accumulators, totals.start)
    for row in ir.loop(block.height):
        at = results.at(epilogue.target, row)
        for offset in ir.loop(0, ir.minimum(nc, n - n0), SIDE):
            total = accumulators.load((offset // _PAIR * mc + row) * _PAIR + offset % _PAIR, SIDE)
            total = total if scales is None else total * scales[first_row + row]
            epilogue.put((*at, ir.ramp(planes.first_column(w, n0 + offset), SIDE)), total)


def _multiply_strip(
    tiling: _Tiling,
    rows: Tiles,
    pairs: Value,
    panel: Tiles,
    steps: Value,
    totals: _Totals,
    prefetch_w: Callable[[Value, Value, Value], None],
    share: tuple[Value, Value],
) -> None:
    """Run the microkernel down the rows. While the tiles work, the vector units add up the sums of the call before."""
    sums = ir.private(ir.f32, 2 * _SUMS)  # calls take turns with its halves

    def each_step(pair: Value, step: Value) -> None:
        prefetch_w(step, pair, pairs)
        if tiling.x_packed:
            _prefetch_rows(rows.after(2 * pair), tiling, step, *share)
        with ir.when(pair > 0):
            totals.add(sums, pair - 1, step, steps)

    for pair in ir.loop(pairs):
        planes.multiply(rows.after(2 * pair), panel, steps, sums, pair % 2 * _SUMS, partial(each_step, pair))
    totals.add(sums, pairs - 1, 0, 1)


def _private_tiles(count: int, steps: int, split: Split) -> Tiles:
    pitch = steps * split.planes * TILE_WORDS
    return Tiles(ir.private(ir.u32, count * pitch), 0, pitch, split.planes)


def _pack_rows(x: Source, block: Block, tiling: _Tiling, rows: Value, first: Value, steps: Value) -> Tiles:
    tiles = _private_tiles(tuning.GEMM_AMX_MAX_MC // SIDE, tiling.slice_steps, tiling.x)
    for row in ir.loop(rows):
        for step in ir.loop(steps):
            k = (first + step) * K
            for line in range(0, K, LINE_BYTES // x.dtype.itemsize):
                x.prefetch((*block.at(x, row + tuning.GEMM_CPU_PREFETCH_ROWS), k + line))
            tiles.store_row(row // SIDE, step, row % SIDE, planes.row_words(x, tiling.x, block.at(x, row), k))
    return tiles._replace(reused=False)


def _pack_panel(w: Source, outer: At, tiling: _Tiling, panel: Tiles, left: Value, first: Value, steps: Value) -> None:
    dense = planes.pack_k_major if tiling.k_major else planes.pack_n_major
    pack = planes.pack_quantized if isinstance(w, Quantized) else dense
    for tile in ir.loop(2 * steps):
        column = planes.first_column(w, left + tile % 2 * SIDE)
        pack(w, tiling.w, outer, column, (first + tile // 2) * K, panel.after(tile % 2, tile // 2))


def _prefetch_w(
    w: Source, outer: At, tiling: _Tiling, left: Value, first: Value, step: Value, share: Value, shares: Value
) -> None:
    """Prefetch one share of a step of the panel that starts at column `left` and step `first`."""
    step = first + step
    if isinstance(w, Quantized):
        packing = w.packing
        for half in ir.loop(share, 2, shares):
            rows = (w.number((*outer, left)) + half * SIDE) * packing.row_bytes
            for plane in packing.planes:
                unit_bytes = SIDE * plane.item.itemsize * plane.items // packing.units
                for line in range(0, unit_bytes, LINE_BYTES):
                    w.buffer.prefetch(rows + step * unit_bytes + (plane.start * SIDE + line))
        return
    for run in ir.loop(share, _PAIR, shares):
        for at in range(0, K, LINE_BYTES // w.dtype.itemsize):
            w.prefetch((*outer, left + run, step * K + at) if tiling.k_major else (*outer, left + at, step * K + run))


def _prefetch_rows(rows: Tiles, tiling: _Tiling, step: Value, share: Value, shares: Value) -> None:
    """Prefetch one share of the same step of the next slice."""
    for line in ir.loop(share, rows.planes * SIDE, shares):
        for tile in range(2):
            rows.array.prefetch(rows.place(tile, step + tiling.slice_steps) + line * SIDE)


def _redo_with_fmas(x: Source, w: Source, block: Block, left: Value, accumulators: Array, start: Value) -> None:
    """Replace those sums of a strip that are not finite."""
    k_end = w.shape[-1]
    panel = ir.private(ir.f32, K_BLOCK * SIDE)
    totals = ir.private(ir.f32, tuning.GEMM_AMX_MAX_MC * SIDE)
    for half in ir.loop(0, _PAIR, SIDE):
        for first in ir.loop(0, k_end, K_BLOCK):
            stop = ir.minimum(first + K_BLOCK, k_end)
            for k, column in ((k, column) for k in ir.loop(first, stop) for column in ir.loop(SIDE)):
                panel[(k - first) * SIDE + column] = w[(*block.outer, planes.first_column(w, left + half) + column, k)]
            for row in ir.loop(block.height):
                total = ir.Variable(0.0, SIDE)
                for k in ir.loop(first, stop):
                    total.value = ir.mad(x[(*block.at(x, row), k)], panel.load((k - first) * SIDE, SIDE), total.value)
                totals.store(row * SIDE, total.value + ir.where(first == 0, 0.0, totals.load(row * SIDE, SIDE)))
        for row in ir.loop(block.height):
            old = accumulators.load(start + row * _PAIR + half, SIDE)
            new = totals.load(row * SIDE, SIDE)
            new = ir.where(new == new, new, nan)  # two tasks may write the overlap at the end of N: give both one NaN
            accumulators.store(start + row * _PAIR + half, ir.where(abs(old) <= ir.f32.max * 1.0, old, new))
