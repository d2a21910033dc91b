"""Tensor core GEMM, for 16-bit operands and for quantised weights from a few rows up.

This file prepares the operands, picks the kernel and plans split-K. The kernels are:

    gemm_wgmma           Hopper's wgmma, with TMA and producer and consumer warps
    gemm_wgmma_dequant   wgmma with weights dequantised into registers
    qgemm_mma_sync       the same with `mma.sync`, for few rows
    gemm_mma             warp-level MMA, or cooperative matrices on Vulkan

The last three are main loops of the kernel here, in which each workgroup computes one tile of the result.
"""

from collections.abc import Mapping, Sequence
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
from opwright.kernels.core.sources import Epilogue, Quantized, Source
from opwright.kernels.matmul import (
    float_parts,
    gemm_mma,
    gemm_wgmma,
    gemm_wgmma_dequant,
    half_operands,
    qgemm_mma_sync,
    split_k,
)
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
    capabilities = planner.capabilities
    sizes = Sizes.of(x, [w for w, _ in matmuls])
    times: dict[Any, float] = {**gemm_wgmma_dequant.tilings(capabilities)}
    times = times or {**gemm_mma.tilings(capabilities, promotes=False, copies=False)}
    tiling, splits = fastest(capabilities, sizes, times | qgemm_mma_sync.tilings(capabilities))
    scales = None
    if not isinstance(tiling, gemm_mma.Tiling):
        x, scales = tiling.converted(planner, x)
    elif x.dtype is not ir.f16 or not half_operands.loads_chunks(capabilities, x):
        x, scales = half_operands.scaled_to_f16(planner, x)
    rescaled = [(Operand(w), Rescaled.of(each, scales, of_x=True) if scales else each) for w, each in matmuls]
    _plan_split(planner, Operand(x), rescaled, sizes, tiling, splits)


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


def _plan_tiles(planner: Planner, x: Operand, matmuls: _Matmuls, sizes: Sizes, tiling: Tiling, splits: int) -> None:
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
    spec = (x._replace(source=bind(x.source, arguments)), bound, tiling, grid)
    size = tiling.threads(planner.capabilities)
    planner.launch("tile matmul", _kernel, spec, arguments, sizes.tiles(tiling) * splits, size)


def _kernel(x: Operand, matmuls: tuple[tuple[Operand, Epilogue, int], ...], tiling: Tiling, grid: Grid) -> None:
    """Each of `matmuls` is its weights, its epilogue and the width of its stores."""
    place = grid.place(ir.group_id(), ceil_div(tuning.GEMM_GROUP_ROWS, tiling.m))
    m0 = flat_id(place.tile_m * tiling.m, grid.m.dtype)
    shared = ir.shared(ir.u32, tiling.shared_words)

    def run(matmul: tuple[Operand, Epilogue, int], own_tile_n: Value) -> None:
        w, epilogue, lanes = matmul
        n = epilogue.target.shape[-1]
        n0 = flat_id(own_tile_n * tiling.n, grid.m.dtype)
        results = Matrix(epilogue.target, place.result_outer, grid.m)

        def store(items: Sequence[tuple[Value, Value, Value]]) -> None:
            """All epilogues come before any store, so that their loads are in flight together."""
            finished = []
            for row, column, value in items:
                clamped = ir.assume(ir.minimum(n0 + column, n - lanes), 0, None, lanes)
                at = (*results.at(m0 + row), ir.ramp(clamped, lanes))
                finished.append((at, epilogue.finish(at, value)))
            for (row, column, _), (at, value) in zip(items, finished):
                with ir.when((m0 + row < grid.m) & (n0 + column < n)):
                    epilogue.target[at] = value

        x_matrix = Matrix(x.source, place.outer, grid.m, x.transposed, place.k_span)
        tiling.multiply(x_matrix, Matrix(w.source, place.outer, n, w.transposed), (m0, n0), shared, lanes, store)

    branch_on_group(place.tile_n, grid.tiles_n, matmuls, run)
