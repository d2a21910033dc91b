"""Int8 GEMM on a CPU, with exact int32 sums: packed panels of `w`, and a microkernel that runs over all of K.

With VNNI or Arm's `sdot`, a lane multiplies four bytes, and AMX reads the same panels as tiles. Arm's i8mm
multiplies eight bytes of two rows by those of two columns. Other processors multiply pairs that are widened to 16 bits
(`pmaddwd`), since `pmaddubsw` saturates on whole bytes.

`w` is packed by a launch of its own, which for constant weights runs only once, and stays one byte an element. Each
task packs its rows of `x`, and takes them through panels.
"""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Array, DType, Value, i8mm
from opwright.ir.amx import SIDE, Tile
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id, last_vector, plan_each
from opwright.kernels.core.sources import At, Epilogue, Source, Stored
from opwright.kernels.matmul import gemm_int8
from opwright.kernels.matmul.gemm_cpu import Block
from opwright.sizes import ample, divides, typical

#: The rows of the register tile, and of the lower tiles that take a block's last rows.
_MR = 6
_HEIGHTS = (2, 4, _MR)
#: `x` is packed in vectors of this many elements, to which a convolution aligns its runs.
_PACK_LANES = 16


class _Tiling(NamedTuple):
    lanes: int
    #: The register tile is this many vectors wide.
    vectors: int
    #: The terms that a lane takes in one step: 4 bytes, 8 with i8mm, or 2 that are widened.
    terms: int
    #: The most rows of a task, and the elements from one packed row to the next.
    mc: int
    pitch: int
    w_dtype: DType
    short_k: bool
    n_tail: bool
    amx: bool

    @property
    def mr(self) -> int:
        return 2 * SIDE if self.amx else _MR

    @property
    def nr(self) -> int:
        return self.lanes * self.vectors


def plan(planner: Planner, x: Source, w: Source, epilogue: Epilogue) -> None:
    capabilities = planner.capabilities
    *batch, n, _ = w.shape
    m = prod(x.shape[len(batch) : -1])
    tiling = _tiling(capabilities, m, w)
    panels = _packed_w(planner, w, tiling)
    count = ceil_div(n, tiling.nr)
    blocks_m = ceil_div(m, tiling.mc)
    tasks = tuning.GEMM_INT8_CPU_TASKS_PER_CORE * capabilities.compute_units
    tall = typical(prod(batch) * blocks_m) >= 2 * tasks or capabilities.compute_units == 1
    share = count if tall else ceil_div(count, tasks)
    blocks_n = ceil_div(count, share)
    largest_offset = sources.largest_offset(x, panels, epilogue)
    arguments = Arguments(capabilities, largest_offset=largest_offset, divisibility=_PACK_LANES)
    spec = (bind(x, arguments), bind(panels, arguments), epilogue.bind(arguments), tiling)
    counts = map(arguments.count, (m, blocks_m, share, blocks_n))
    planner.launch("matmul", _kernel, (*spec, *counts), arguments, prod(batch) * blocks_m * blocks_n)


def _tiling(capabilities: ir.Capabilities, m: int, w: Source) -> _Tiling:
    *_, n, k = w.shape
    lanes = capabilities.vector_lanes
    terms = 8 if capabilities.has_i8mm else 4 if gemm_int8.has_byte_dot(capabilities) else 2
    room = next(1 << bits for bits in range(8, 16) if k <= 1 << bits)
    amx = capabilities.amx and capabilities.amx_int8 and terms == 4 and room <= tuning.GEMM_INT8_AMX_MAX_K
    amx = amx and all(ample(extent) >= least for extent, least in zip((m, n, k), tuning.GEMM_INT8_AMX_MIN_SHAPE))
    vectors = 4 if capabilities.vector_registers >= 32 and ample(n) > 2 * lanes and not amx else 2
    rows = min(tuning.GEMM_INT8_CPU_BLOCK_BYTES // (room * (2 if terms == 2 else 1)), tuning.GEMM_INT8_CPU_MAX_ROWS)
    mr = 2 * SIDE if amx else _MR
    mc = mr * max(rows // mr, 1 if room > 8192 and amx else 2)
    pitch = room + sources.LINE_BYTES  # so that the rows fall in different cache sets
    return _Tiling(lanes, vectors, terms, mc, pitch, w.dtype, bool(k < _PACK_LANES), not divides(lanes, n), amx)


def _packed_w(planner: Planner, w: Source, tiling: _Tiling) -> Stored:
    """[batch..., panel, step, column], where an element holds the bytes of one step."""
    *batch, n, k = w.shape
    steps = ceil_div(k, tiling.terms * SIDE) * SIDE if tiling.amx else ceil_div(k, tiling.terms)
    shape = (*batch, ceil_div(n, tiling.nr), steps, tiling.nr)
    target, panels = sources.scratch({2: ir.i16, 4: ir.i32, 8: ir.i64}[tiling.terms], shape)
    plan_each(planner, Formula(_pack_w), shape, (target, w, (tiling.nr, tiling.terms), divides(tiling.nr, n)))
    return panels


def _pack_w(at: At, out: Stored, w: Source, fixed: tuple[int, int], whole: bool) -> None:
    *outer, panel, step, column = at
    nr, terms = fixed
    n = panel * nr + column
    row = (*outer, n if whole else ir.minimum(n, w.shape[-2] - 1))
    if terms == 8:
        low, high = (ir.cast(gemm_int8.padded_word(w, row, step * terms + first, 4), ir.i64) for first in (0, 4))
        out[at] = low & 0xFFFFFFFF | high << 32
    else:
        out[at] = gemm_int8.padded_word(w, row, step * terms, terms)


def _kernel(
    x: Source,
    panels: Stored,
    epilogue: Epilogue,
    tiling: _Tiling,
    m: Value,
    blocks_m: Value,
    share: Value,
    blocks_n: Value,
) -> None:
    *batch, count, _, _ = panels.shape
    *outer, block_m, block_n = views.unravel(ir.cast(ir.group_id(), m.dtype), (*batch, blocks_m, blocks_n))
    m0 = flat_id(block_m * tiling.mc, m.dtype)
    block = Block(tuple(outer), m0, ir.assume(ir.minimum(m - m0, tiling.mc), 1))
    packed = _packed_x(x, block, tiling)
    sums = ir.private(ir.i32, tiling.mr * tiling.nr)
    first = flat_id(block_n * share, m.dtype)
    for panel in ir.loop(first, ir.minimum(first + share, count), runs=True):
        for row in ir.loop(0, block.height, tiling.mr, runs=True):
            left = ir.minimum(block.height - row, tiling.mr)
            if tiling.amx:
                _multiply_tiles(tiling, packed, row, panels, (*outer, panel), sums)
            for lower, height in zip((0, *_HEIGHTS), () if tiling.amx else _HEIGHTS):
                with ir.when((left > lower) & (left <= height)):
                    multiply = _microkernel_i8mm if tiling.terms == 8 else _microkernel
                    for number, total in enumerate(multiply(tiling, packed, row, height, panels, (*outer, panel))):
                        sums.store(number * tiling.lanes, total)
            for at in ir.loop(left, runs=True):
                place = block.at(epilogue.target, row + at)
                _store_row(epilogue, tiling, place, flat_id(panel * tiling.nr, m.dtype), sums, at * tiling.nr)


def _packed_x(x: Source, block: Block, tiling: _Tiling) -> Array:
    """The block's rows. What lies past the end of K meets zeros in `w`, and sums past the end of M are dropped."""
    packed = ir.private(ir.i16 if tiling.terms == 2 else x.dtype, tiling.mc * tiling.pitch)
    k = x.shape[-1]
    for row in ir.loop(block.height, runs=True):
        place = block.at(x, row)
        for start in ir.loop(0, k, _PACK_LANES, runs=True):
            start = start if tiling.short_k else last_vector(start, k, _PACK_LANES)
            ks = ir.ramp(start, _PACK_LANES)
            vector = x[(*place, ir.minimum(ks, k - 1) if tiling.short_k else ks)]
            packed.store(row * tiling.pitch + start, ir.splat(vector, _PACK_LANES))
    return packed


def _microkernel(tiling: _Tiling, packed: Array, row: Value, height: int, panels: Stored, panel: At) -> Iterator[Value]:
    """The sums of one register tile, as [row][vector]."""
    lanes = tiling.lanes
    totals = [ir.Variable(0, lanes) for _ in range(height * tiling.vectors)]
    origin = panels._offset((*panel, ir.value_of(0), ir.value_of(0)))
    first = ir.cast(row * tiling.pitch, ir.i64)
    for step in ir.loop(ir.cast(panels.shape[-2], ir.i64), runs=True):
        start = ir.cast(origin, ir.i64) + step * tiling.nr
        columns = [panels.buffer.load(start + offset, lanes) for offset in range(0, tiling.nr, lanes)]
        for at in range(height):
            terms = packed.load(first + step * tiling.terms + at * tiling.pitch, tiling.terms)
            word = ir.splat(ir.bitcast(terms, ir.i32), lanes)
            for column, total in zip(columns, totals[at * tiling.vectors :]):
                if tiling.terms == 4:
                    total.value = ir.dot(total.value, [word], [column], packed.dtype.min, packed.dtype.max)
                else:
                    total.value += _pair_sums(ir.bitcast(word, ir.i16), ir.bitcast(column, tiling.w_dtype))
    return (total.value for total in totals)


def _microkernel_i8mm(
    tiling: _Tiling, packed: Array, row: Value, height: int, panels: Stored, panel: At
) -> Iterator[Value]:
    """As `_microkernel`. Until the end, a vector holds the sums of two rows and two columns."""
    lanes = tiling.lanes
    totals = [[ir.Variable(0, lanes) for _ in range(0, tiling.nr, 2)] for _ in range(0, height, 2)]
    origin = ir.cast(panels._offset((*panel, ir.value_of(0), ir.value_of(0))), ir.i64)
    first = ir.cast(row * tiling.pitch, ir.i64)
    for step in ir.loop(ir.cast(panels.shape[-2], ir.i64), runs=True):
        rows = [packed.load(first + step * tiling.terms + at * tiling.pitch, tiling.terms) for at in range(height)]
        pairs = [ir.bitcast(ir.concatenate(rows[at : at + 2]), ir.i32) for at in range(0, height, 2)]
        for at, column in enumerate(zip(*totals)):
            columns = ir.bitcast(panels.buffer.load(origin + step * tiling.nr + 2 * at, 2), ir.i32)
            for pair, total in zip(pairs, column):
                total.value = i8mm.multiply(total.value, pair, columns)
    for strip in totals:
        upper, lower = zip(*(i8mm.rows_of(left.value, right.value) for left, right in zip(strip[::2], strip[1::2])))
        yield from (*upper, *lower)


def _multiply_tiles(tiling: _Tiling, packed: Array, row: Value, panels: Stored, panel: At, sums: Array) -> None:
    """As `_microkernel`, by 2 x 2 of AMX's tiles."""
    *totals, a0, a1, b0, b1 = map(Tile, range(8))
    origin = ir.cast(panels._offset((*panel, ir.value_of(0), ir.value_of(0))), ir.i64)
    for total in totals:
        total.zero()
    for step in ir.loop(ir.cast(0, ir.i64), panels.shape[-2], SIDE, runs=True):
        for at, (a, b) in enumerate(((a0, b0), (a1, b1))):
            a.load(packed, (row + at * SIDE) * tiling.pitch + 4 * step, tiling.pitch // 4)
            b.load(panels.buffer, origin + step * tiling.nr + at * SIDE, tiling.nr)
        for total, pair in zip(totals, product((a0, a1), (b0, b1))):
            total.add_byte_product(*pair)
    for at, total in enumerate(totals):
        total.store(sums, (at // 2 * tiling.nr + at % 2) * SIDE, tiling.nr)


def _pair_sums(a: Value, b: Value) -> Value:
    """The sums of neighbouring products, in the form that LLVM turns into `pmaddwd`."""
    products = ir.cast(a, ir.i32) * ir.cast(b, ir.i32)
    return ir.shuffle(products, range(0, a.lanes, 2)) + ir.shuffle(products, range(1, a.lanes, 2))


def _store_row(epilogue: Epilogue, tiling: _Tiling, row: At, left: Value, sums: Array, first: Value) -> None:
    stop = ir.minimum(left + tiling.nr, epilogue.target.shape[-1])
    whole = stop // tiling.lanes * tiling.lanes
    for column in ir.loop(left, whole, tiling.lanes):
        epilogue.put((*row, ir.ramp(column, tiling.lanes)), sums.load(first + (column - left), tiling.lanes))
    if tiling.n_tail:
        for column in ir.loop(whole, stop):
            epilogue.put((*row, column), sums[first + (column - left)])
