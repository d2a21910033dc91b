"""Tensor core GEMM, for 16-bit operands and for quantised weights from a few rows up.

This file prepares the operands, picks the kernel and plans split-K. The kernels are:

    gemm_wgmma           Hopper's wgmma, with TMA and producer and consumer warps
    gemm_wgmma_dequant   wgmma with weights dequantised into registers
    qgemm_mma_sync       the same with `mma.sync`, for few rows
    gemm_mma             warp-level MMA, or cooperative matrices on Vulkan

The last three are main loops of the kernel here, in which each workgroup computes one tile of the result.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

from opwright import ir
from opwright.ir import Capabilities, DType, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources
from opwright.kernels.core.binding import bind
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.merge import branch_on_group
from opwright.kernels.core.sources import Epilogue, Quantized, Source, Stored
from opwright.kernels.matmul import (
    expert_sort,
    float_parts,
    gemm_mma,
    gemm_wgmma,
    gemm_wgmma_dequant,
    half_operands,
    qgemm_mma_sync,
    split_k,
)
from opwright.kernels.matmul.expert_sort import Grouping
from opwright.kernels.matmul.experts import Routing
from opwright.kernels.matmul.grid import Grid, Sizes, fastest
from opwright.kernels.matmul.half_operands import Operand, Rescaled
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import CHUNK
from opwright.sizes import gcd, typical

Tiling = gemm_mma.Tiling | gemm_wgmma_dequant.Tiling | qgemm_mma_sync.Tiling
_Matmuls = Sequence[tuple[Operand, Epilogue]]


def multiplies(capabilities: Capabilities, dtype: DType) -> bool:
    """Whether the device has tensor cores for this dtype, and room for a tile."""
    known = dtype is ir.f16 or (dtype is ir.bf16 and capabilities.mma_bf16)
    return known and bool(gemm_mma.tilings(capabilities, promotes=True, copies=False))


def plan_quantized(planner: Planner, x: Source, matmuls: Sequence[tuple[Source, Epilogue]]) -> None:
    """Quantisation's own error is far above that of the tensor cores' rounding, so one accumulator is enough."""
    sizes = Sizes.of(x, [w for w, _ in matmuls])
    tiling, splits = fastest(planner.capabilities, sizes, _dequantizing_tilings(planner.capabilities))
    tiling = tiling if splits > 1 else _or_smaller(planner.capabilities, sizes.typical(), tiling)
    x, scales = _as_f16(planner, x, tiling)
    rescaled = [(Operand(w), Rescaled.of(each, scales, of_x=True) if scales else each) for w, each in matmuls]
    _plan_split(planner, Operand(x), rescaled, sizes, tiling, splits)


def _or_smaller(capabilities: Capabilities, sizes: Sizes, tiling: Tiling) -> Tiling:
    """Small tiles that all run at once, in place of a few waves of large ones over few rows."""
    waves = ceil_div(sizes.tiles(tiling), capabilities.compute_units)
    streams = sizes.m <= tiling.m and sizes.k >= tuning.QGEMM_SMALL_TILES_MIN_K
    if not (capabilities.wgmma and streams and 1 < waves <= tuning.QGEMM_SMALL_TILES_MOST_WAVES):
        return tiling
    if shape := tuning.QGEMM_MMA_SYNC_SMALL_TILES.get(tiling.m):
        return qgemm_mma_sync.Tiling(*shape)
    small = tuning.GEMM_WGMMA_DEQUANT_SMALL_TILES.get(tiling.m)
    return gemm_wgmma_dequant.Tiling(*small) if small else tiling


def takes_grouped(planner: Planner, x: Source, w: Source) -> bool:
    """Whether `plan_grouped` can multiply these. Dense weights must be fit to be read where they lie."""
    if isinstance(w, Quantized):
        return multiplies(planner.capabilities, ir.f16)
    narrow = x.dtype is w.dtype or (planner.fast and x.dtype is ir.f32)
    return narrow and multiplies(planner.capabilities, w.dtype) and half_operands.loads_chunks(planner.capabilities, w)


def plan_grouped(planner: Planner, x: Source, routing: Routing, matmuls: Sequence[tuple[Source, Epilogue]]) -> None:
    """The grouped GEMM of a mixture of experts. `x` is converted where it lies, and each tile gathers its rows."""
    weights = [w for w, _ in matmuls]
    sizes = Sizes((), routing.pairs, tuple(w.shape[-2] for w in weights), x.shape[-1])
    tiling = _fastest_grouped(planner, sizes, routing, isinstance(weights[0], Quantized))
    grouping = expert_sort.plan_sort(planner, routing, tiling.m)
    if weights[0].dtype is ir.bf16:
        x, scales = half_operands.prepared(planner, x, 0, ir.bf16).source, None
    else:
        x, scales = _as_f16(planner, x, tiling)

    def rescaled(each: Epilogue) -> Epilogue:
        return each if scales is None else Rescaled(**vars(each), scales=routing.for_pairs(scales, each.target.shape))

    sizes = sizes._replace(batch=(grouping.count,), m=tiling.m)
    _plan_tiles(planner, Operand(x), [(Operand(w), rescaled(each)) for w, each in matmuls], sizes, tiling, 1, grouping)


def _fastest_grouped(planner: Planner, sizes: Sizes, routing: Routing, quantized: bool) -> Tiling:
    """The tiling with which the busiest SM finishes first. Experts' tiles are too many to need split-K."""
    has = planner.capabilities
    sizes = sizes.typical()
    dense = gemm_mma.tilings(has, not planner.fast, copies=has.mma_sync)
    alone: dict[Any, float] = _dequantizing_tilings(has) if quantized else dense
    sharing: dict[Any, float] = {}
    if quantized:
        skinny = tuning.EXPERT_MMA_SYNC_TIMES if has.mma_sync else tuning.EXPERT_COOPERATIVE_TIMES
        sharing |= gemm_wgmma_dequant.tilings(has, tuning.EXPERT_WGMMA_TIMES)
        sharing |= qgemm_mma_sync.tilings(has, skinny)

    def time(tiling: Tiling) -> float:
        tiles = routing.expected_tiles(tiling.m) * sum(ceil_div(n, tiling.n) for n in sizes.n)
        waves = tiles / has.compute_units + 0.5
        steps = ceil_div(sizes.k, tiling.k) * tiling.k / 64
        if tiling in sharing:
            return max(waves, tuning.EXPERT_SHARING_THREADS / tiling.threads(has)) * steps * sharing[tiling]
        ends = tuning.EXPERT_TILE_START_NS + tiling.m * tiling.n * tuning.EXPERT_RESULT_NS
        return waves * (steps * alone[tiling] + ends)

    candidates: list[Tiling] = [*alone, *sharing]
    return min(candidates, key=time)


def _dequantizing_tilings(capabilities: Capabilities) -> dict[Any, float]:
    on_hopper = tuning.for_device(capabilities, "GEMM_WGMMA_DEQUANT_TIMES")
    times: dict[Any, float] = {**gemm_wgmma_dequant.tilings(capabilities, on_hopper)}
    times = times or {**gemm_mma.tilings(capabilities, promotes=False, copies=False)}
    return times | qgemm_mma_sync.tilings(capabilities, tuning.for_device(capabilities, "QGEMM_MMA_SYNC_TIMES"))


def _as_f16(planner: Planner, x: Source, tiling: Tiling) -> tuple[Source, Stored | None]:
    """`x` as this tiling reads it, and the scales of its rows if it had to be converted."""
    if not isinstance(tiling, gemm_mma.Tiling):
        return tiling.converted(planner, x)
    if x.dtype is ir.f16 and half_operands.loads_chunks(planner.capabilities, x):
        return x, None
    return half_operands.scaled_to_f16(planner, x)


def plan_dense(planner: Planner, x: Source, w: Source, epilogue: Epilogue, dtype: DType) -> None:
    """An operand of another dtype is rounded to `dtype`, and at most one may be."""
    capabilities = planner.capabilities
    sizes = Sizes.of(x, [w])
    operands: list[Operand] = []
    for source, readers in ((x, sizes.n[0]), (w, sizes.m)):
        if source.dtype is not dtype and dtype is ir.f16:
            source, scales = half_operands.scaled_to_f16(planner, source)
            epilogue = Rescaled.of(epilogue, scales, of_x=not operands)
        operands.append(half_operands.prepared(planner, source, len(sizes.batch), dtype, readers))
    promotes = not planner.fast
    times: Mapping[Any, float] = gemm_wgmma.tilings(capabilities, promotes) if capabilities.wgmma else {}
    times = times or gemm_mma.tilings(capabilities, promotes, copies=capabilities.mma_sync)
    _plan_split(planner, operands[0], [(operands[1], epilogue)], sizes, *fastest(capabilities, sizes, times))


def parts_pay(capabilities: Capabilities, x: Source, w: Source) -> bool:
    """Whether `plan_parts` beats the SIMT GEMM. Only Hopper's tensor cores are fast enough for that."""
    sizes = Sizes.of(x, [w]).typical()
    if not capabilities.wgmma or len(sizes.batch) > 2 or min(sizes.m, *sizes.n) < 2:
        return False
    terms = len(float_parts.terms(float_parts.count(x.dtype), float_parts.count(w.dtype)))
    padded = prod(sizes.batch) * prod(ceil_div(extent, 64) * 64 for extent in (sizes.m, *sizes.n, sizes.k))
    split = [typical(prod(side.shape)) * float_parts.count(side.dtype) for side in (x, w) if side.dtype is not ir.bf16]
    time = padded * terms * tuning.GEMM_PARTS_TERM_NS + sum(split) * tuning.GEMM_PARTS_SPLIT_NS
    simt_time = prod((*sizes.batch, sizes.m, sizes.k, *sizes.n)) * tuning.GEMM_SIMT_TERM_NS
    return time + len(split) * tuning.GEMM_COMBINE_NS < simt_time and 2 * sum(split) < capabilities.max_allocation // 64


def plan_parts(planner: Planner, x: Source, w: Source, epilogue: Epilogue) -> None:
    """Floats of any precision up to float32, as sums of bf16 parts."""
    sizes = Sizes.of(x, [w])
    left, right = float_parts.FACTORS[x.dtype], float_parts.FACTORS[w.dtype]
    terms = tuple(gemm_wgmma.Term(i, j, 1 / (left[i] * right[j])) for i, j in float_parts.terms(len(left), len(right)))
    x_parts, w_parts = (half_operands.in_parts(planner, side, len(sizes.batch)) for side in (x, w))
    times = {tiling: time * len(terms) for tiling, time in gemm_wgmma.tilings(planner.capabilities, True).items()}
    _plan_split(planner, x_parts, [(w_parts, epilogue)], sizes, *fastest(planner.capabilities, sizes, times), terms)


def _plan_split(
    planner: Planner,
    x: Operand,
    matmuls: _Matmuls,
    sizes: Sizes,
    tiling: Tiling | gemm_wgmma.Tiling,
    splits: int,
    terms: tuple[gemm_wgmma.Term, ...] = (),
) -> None:
    partials = [split_k.partial_results(epilogue, splits) for _, epilogue in matmuls if splits > 1]
    stored = [(w, into) for (w, _), (into, _) in zip(matmuls, partials)] or matmuls
    if isinstance(tiling, gemm_wgmma.Tiling):
        gemm_wgmma.plan(planner, x, *stored[0], sizes, tiling, splits, terms)
    else:
        _plan_tiles(planner, x, stored, sizes, tiling, splits)
    for (_, epilogue), (_, partial) in zip(matmuls, partials):
        split_k.plan_combine(planner, partial, epilogue)


def _plan_tiles(
    planner: Planner,
    x: Operand,
    matmuls: _Matmuls,
    sizes: Sizes,
    tiling: Tiling,
    splits: int,
    grouping: Grouping | None = None,
) -> None:
    largest_offset = sources.largest_offset(
        x.source, *(each for w, epilogue in matmuls for each in (w.source, epilogue))
    )
    quantized = isinstance(matmuls[0][0].source, Quantized)
    arguments = Arguments(planner.capabilities, largest_offset=largest_offset, divisibility=CHUNK, fixed=quantized)
    bound = tuple(
        (w._replace(source=bind(w.source, arguments)), epilogue.bind(arguments), gcd(n, 4))
        for (w, epilogue), n in zip(matmuls, sizes.n)
    )
    grid = Grid.of(sizes, tiling.m, tiling.n, splits, arguments)
    spec = (x._replace(source=bind(x.source, arguments)), bound, tiling, grid, grouping and grouping.bind(arguments))
    size = tiling.threads(planner.capabilities)
    planner.launch("tile matmul", _kernel, spec, arguments, sizes.tiles(tiling) * splits, size, sizes.terms)


def _kernel(
    x: Operand,
    matmuls: tuple[tuple[Operand, Epilogue, int], ...],
    tiling: Tiling,
    grid: Grid,
    grouping: Grouping | None,
) -> None:
    """Each of `matmuls` is its weights, its epilogue and the width of its stores."""
    place = grid.place(ir.group_id(), ceil_div(tuning.GEMM_GROUP_ROWS, tiling.m))
    tile = grouping and grouping.tile(place.outer[0])
    m0 = ir.value_of(0) if tile else flat_id(place.tile_m * tiling.m, grid.m.dtype)
    shared = ir.shared(ir.u32, tiling.shared_words)

    def run(matmul: tuple[Operand, Epilogue, int], own_tile_n: Value) -> None:
        w, epilogue, lanes = matmul
        n = epilogue.target.shape[-1]
        n0 = flat_id(own_tile_n * tiling.n, grid.m.dtype)
        results = tile.results(epilogue.target) if tile else Matrix(epilogue.target, place.result_outer, grid.m)

        def store(items: Sequence[tuple[Value, Value, Value]]) -> None:
            """All epilogues come before any store, so that their loads are in flight together."""
            finished = []
            for row, column, value in items:
                clamped = ir.assume(ir.minimum(n0 + column, n - lanes), 0, None, lanes)
                at = (*results.at(m0 + row), ir.ramp(clamped, lanes))
                finished.append((at, epilogue.finish(at, value)))
            for (row, column, _), (at, value) in zip(items, finished):
                with ir.when((m0 + row < results.rows) & (n0 + column < n)):
                    epilogue.target[at] = value

        x_matrix = tile.inputs(x.source) if tile else Matrix(x.source, place.outer, grid.m, x.transposed, place.k_span)
        w_matrix = Matrix(w.source, (tile.expert,) if tile else place.outer, n, w.transposed)
        tiling.multiply(x_matrix, w_matrix, (m0, n0), shared, lanes, store)

    with ir.when(tile.height > 0) if tile else nullcontext():
        branch_on_group(place.tile_n, grid.tiles_n, matmuls, run)
