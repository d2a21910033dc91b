"""FlashAttention-2 with warp-level MMA, where its layout in registers is known: prefill, and decode of a long cache.

Each warp has one or two tiles of 16 rows. A block of K and a block of V lie in shared memory, and S, P and the results
stay in registers. So does Q, if there is room. V is fetched while Q K^T is computed, and the next K during P V.

A wide head does not fit one warp's registers, and decode has rows for only one warp. Several warps then share the same
rows, and each takes a *span* of the columns of Q, K and V. They add up their parts of S through shared memory.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, Int, MmaAccumulator, Value, async_copy
from opwright.ir.mma import fragment_of
from opwright.kernels import tuning
from opwright.kernels.attention.problem import Attention, plan_combine
from opwright.kernels.attention.register_softmax import WARP_ROWS, WarpRows
from opwright.kernels.attention.tile_rows import pairs_of
from opwright.kernels.attention.tiles import Grid, Item, Precision, divided, readable_cache
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Planner, ceil_div
from opwright.kernels.core.sources import Source
from opwright.kernels.matmul import float_parts, tile_loaders
from opwright.kernels.matmul.shared_tile import SharedTile, tile_words
from opwright.sizes import ample, gcd, typical

_WARP = 32
#: The side of a fragment.
_SIDE = 16


class Tiling(NamedTuple):
    warps: int
    #: Tiles of 16 rows in each warp.
    tiles: int
    keys: int
    q_in_registers: bool
    #: The warps that share rows. If there are several, Q is in registers.
    spans: int
    #: Q and K's columns, and a workgroup's columns of V. Both are padded to a multiple of 32, and to whole fragments.
    dim: int
    columns: int

    @property
    def rows(self) -> int:
        return self.warps // self.spans * self.tiles * WARP_ROWS

    @property
    def exchange_words(self) -> int:
        """Of the shared memory through which spans add up S."""
        return self.spans * self.rows * self.keys if self.spans > 1 else 0

    def shared_tiles(self, precision: Precision) -> list[tuple[int, int]]:
        """The shape of each part of K, then of V, and then of Q."""
        kv = [(self.keys, self.dim)] * precision.kv_parts + [(self.keys, self.columns)] * precision.kv_parts
        return kv + [(self.rows, self.dim)] * precision.q_parts * (not self.q_in_registers)

    def registers(self, precision: Precision, prefetches: bool) -> int:
        """An estimate for a thread. Without `cp.async` it also holds its share of the block that is on its way."""
        block = max(self.keys // 2, self.keys // 4 * precision.p_parts + 16 * precision.promotes)
        q = self.dim // 4 * precision.q_parts * self.q_in_registers
        prefetched = self.keys * max(self.dim, self.columns) * precision.kv_parts // (2 * self.warps * _WARP)
        return self.tiles * ((self.columns // 2 + q) // self.spans + block) + prefetched * prefetches


def choose_tiling(capabilities: Capabilities, problem: Attention, precision: Precision) -> Tiling | None:
    """The first of the table that fits shared memory and the registers, and that the problem can fill."""
    rows = ample(problem.q.shape[-2]) * problem.gqa_group
    shapes = tuning.for_device(capabilities, "FLASH_MMA_REGISTER_TILINGS")
    if rows <= WARP_ROWS:
        shapes = tuning.FLASH_MMA_ONE_TILE_TILINGS + shapes
    if rows <= WARP_ROWS and problem.ragged and capabilities.mma_sync and precision.promotes:
        shapes = tuning.FLASH_MMA_RAGGED_TILINGS.get(int(problem.q.shape[-1]), ()) + shapes
    for widest, shape in product((512, 256, 128, 64), shapes):
        slices = ceil_div(problem.v.shape[-1], widest)
        unit = max(32, shape[-1] * _SIDE)
        widths = (ceil_div(problem.q.shape[-1], unit) * unit, ceil_div(problem.v.shape[-1], slices * unit) * unit)
        tiling = Tiling._make((*shape, *widths))
        groups = typical(prod(problem.k.shape[:-2])) * slices * ceil_div(rows, tiling.rows)
        fills = tiling.rows <= 64 or (rows > 64 and groups >= capabilities.compute_units)
        words = tiling.exchange_words + sum(tile_words(capabilities, *each) for each in tiling.shared_tiles(precision))
        fits = 4 * words <= capabilities.shared_bytes and tiling.warps * _WARP <= capabilities.max_group_size
        if fills and fits and tiling.registers(precision, not capabilities.mma_sync) <= 208:
            return tiling
    return None


def plan(planner: Planner, problem: Attention, precision: Precision, tiling: Tiling) -> None:
    k, v = readable_cache(planner, problem, precision, tiling.keys)
    arguments, bound, grid, items, splits = divided(planner, problem, tiling.rows, tiling.columns, tiling.keys, 2)
    spec = (bound, bind(k, arguments), bind(v, arguments), precision, tiling, grid.boxed(k, v))
    planner.launch("tile attention", _kernel, spec, arguments, items, tiling.warps * _WARP, problem.terms)
    plan_combine(planner, problem, splits)


def _shared_tiles(precision: Precision, tiling: Tiling) -> list[list[SharedTile]]:
    """The parts of K, of V and of Q."""
    shapes = tiling.shared_tiles(precision)
    *starts, words = accumulate((tile_words(ir.capabilities(), *shape) for shape in shapes), initial=0)
    shared = ir.shared(ir.u32, words)
    tiles = [SharedTile(shared, start, *shape, precision.dtype) for start, shape in zip(starts, shapes)]
    parts = precision.kv_parts
    return [tiles[:parts], tiles[parts : 2 * parts], tiles[2 * parts :]]


def _kernel(problem: Attention, k: Source, v: Source, precision: Precision, tiling: Tiling, grid: Grid) -> None:
    grid.prefetch_sequence(problem, ir.group_id())
    item = grid.item(problem, ir.group_id())
    k_tiles, v_tiles, q_tiles = _shared_tiles(precision, tiling)
    with ir.when(item.blocks > 0):
        _fetch(k, item, (item.first_key(0), 0), k_tiles)()
    warp = _Warp(problem, precision, tiling, item, q_tiles)
    exchange = _Exchange(tiling, warp.rows) if tiling.spans > 1 else None
    for block in ir.loop(item.blocks, unroll=0):
        tile_loaders.join()
        land = _fetch(v, item, (item.first_key(block), item.first_column), v_tiles)
        qks = warp.qk(k_tiles)
        if exchange:
            exchange.put(qks)
        land()
        tile_loaders.join()
        land = _fetch(k, item, (item.first_key(ir.minimum(block + 1, item.blocks - 1)), 0), k_tiles)
        warp.add_pv(exchange.sums() if exchange else qks, item.first_key(block), v_tiles)
        land()
    if ir.capabilities().mma_sync:
        async_copy.wait_copies(0)
    warp.finish()


def _fetch(source: Source, item: Item, corner: tuple[Value, Int], parts: Sequence[SharedTile]) -> Callable[[], None]:
    """Start to fetch a block. Returns a function that stores whatever had to be loaded into registers."""
    steps = []
    for tile, outer in zip(parts, item.outers(len(parts))):
        shape = (tile.rows, tile.columns)
        matrix, row = item.block(source, outer, corner[0])
        width = gcd(tile.columns, 64)
        steps += tile_loaders.fill(matrix, (row, corner[1]), shape, width, ir.group_size(), tile.array, tile.word)
    return partial(tile_loaders.emit, steps)


def _span(tiling: Tiling) -> Value:
    return ir.thread_id() // _WARP % tiling.spans


class _Exchange:
    """Adds up the spans' parts of S. All of them get the same sums, and so the same softmax."""

    def __init__(self, tiling: Tiling, rows: Sequence[WarpRows]) -> None:
        self._tiling = tiling
        self._shared = ir.shared(ir.f32, tiling.exchange_words)
        self._q_scales = [each.take_q_scales() for each in rows]

    def _index(self, tile: int, key: int, thread: Value) -> Value:
        """Of a thread's two pairs for the eight keys from `key` on."""
        return ((tile * self._tiling.keys + key) // 8 * ir.group_size() + thread) * 4

    def put(self, qks: Sequence[Sequence[Value]]) -> None:
        """A barrier must follow."""
        for tile, (pairs, scales) in enumerate(zip(qks, self._q_scales)):
            for key, *both in zip(range(0, self._tiling.keys, 8), pairs[::2], pairs[1::2]):
                unscaled = [pair if scale is None else pair * scale for pair, scale in zip(both, scales)]
                self._shared.store(
                    self._index(tile, key, ir.thread_id()), ir.shuffle(unscaled[0], range(4), unscaled[1])
                )

    def sums(self) -> list[list[Value]]:
        tiling = self._tiling
        first = ir.thread_id() // (tiling.spans * _WARP) * (tiling.spans * _WARP) + ir.thread_id() % _WARP

        def total(tile: int, key: int) -> Value:
            threads = (first + span * _WARP for span in range(tiling.spans))
            return reduce(Value.__add__, (self._shared.load(self._index(tile, key, thread), 4) for thread in threads))

        keys = range(0, tiling.keys, 8)
        return [[pair for key in keys for pair in pairs_of(total(tile, key))] for tile in range(tiling.tiles)]


class _Warp:
    def __init__(
        self, problem: Attention, precision: Precision, tiling: Tiling, item: Item, q_tiles: Sequence[SharedTile]
    ) -> None:
        self._precision = precision
        self._tiling = tiling
        #: This warp's columns of Q and K, and of V, and the first of each.
        self._dim = problem.q.shape[-1] if tiling.spans == 1 else tiling.dim // tiling.spans
        self._columns = tiling.columns // tiling.spans
        self._first_dim = _span(tiling) * self._dim
        self._first_column = _span(tiling) * self._columns
        self._q_tiles = q_tiles
        self._first_row = ir.thread_id() // (tiling.spans * _WARP) * (tiling.tiles * WARP_ROWS)
        own = item._replace(first_column=item.first_column + self._first_column)
        self.rows = [WarpRows(problem, precision, own, self._first_row + at * WARP_ROWS) for at in range(tiling.tiles)]
        #: For each tile of rows, an accumulator for every 16 columns.
        self._results = [[MmaAccumulator() for _ in range(0, self._columns, _SIDE)] for _ in self.rows]
        self._held = [self._load_queries(rows) for rows in self.rows]

    def _load_queries(self, rows: WarpRows) -> list[list[Value]]:
        """Either stores them, or returns their fragments as [part][step along the head dimension]."""
        if self._q_tiles:
            for part, row, column, words in rows.queries(self._tiling.dim, tile_loaders.CHUNK):
                self._q_tiles[part].array.store(self._q_tiles[part].word(row, 0, column, 0), words)
            return []
        found = rows.queries(self._tiling.dim // self._tiling.spans, 2, self._first_dim)
        parts = ([word for own, *_, word in found if own == part] for part in range(self._precision.q_parts))
        dtype = self._precision.dtype
        return [[fragment_of(ir.pack(each[at : at + 4]), dtype) for at in range(0, len(each), 4)] for each in parts]

    def _query(self, tile: int, part: int, column: int) -> Value:
        if self._q_tiles:
            return self._q_tiles[part].fragment(self._first_row, tile * WARP_ROWS, 0, column, "a")
        return self._held[tile][part][column // _SIDE]

    def qk(self, k_tiles: Sequence[SharedTile]) -> list[list[Value]]:
        """The pairs of S, for each tile of rows."""
        keys = range(0, self._tiling.keys, _SIDE)
        totals = [[MmaAccumulator() for _ in keys] for _ in self.rows]
        terms = float_parts.terms(self._precision.q_parts, len(k_tiles))
        for (q_part, k_part), column in product(terms, range(0, self._dim, _SIDE)):
            queries = [self._query(tile, q_part, column) for tile in range(len(totals))]
            for number, key in enumerate(keys):
                b = k_tiles[k_part].fragment(0, key, self._first_dim, column, "b")
                for a, row in zip(queries, totals):
                    row[number].mma(a, b)
        return [_pairs(each) for each in totals]

    def add_pv(self, qks: Sequence[Sequence[Value]], first_key: Value, v_tiles: Sequence[SharedTile]) -> None:
        dtype, _, p_parts, _, promotes = self._precision
        keys = range(0, self._tiling.keys, _SIDE)
        softmaxes = [rows.softmax(each, first_key) for rows, each in zip(self.rows, qks)]
        fragments = [
            [[fragment_of(words, dtype) for words in part] for part in rows.fragments(ps)]
            for rows, (ps, _) in zip(self.rows, softmaxes)
        ]
        for number, column in enumerate(range(0, self._columns, _SIDE)):
            vs = [
                [tile.fragment(0, key, self._first_column, column, "b_transposed") for key in keys] for tile in v_tiles
            ]
            for ps, (_, rescales), results in zip(fragments, softmaxes, self._results):
                total = results[number]
                rescaled = [pair * rescales[at % 2] for at, pair in enumerate(total.pairs())]
                total.assign(rescaled)
                accumulator = MmaAccumulator() if promotes else total
                for p_part, v_part in float_parts.terms(p_parts, len(vs)):
                    for a, b in zip(ps[p_part], vs[v_part]):
                        accumulator.mma(a, b)
                if promotes:
                    total.add(accumulator)

    def finish(self) -> None:
        for rows, results in zip(self.rows, self._results):
            rows.finish(_pairs(results))


def _pairs(accumulators: Sequence[MmaAccumulator]) -> list[Value]:
    return [pair for accumulator in accumulators for pair in accumulator.pairs()]
