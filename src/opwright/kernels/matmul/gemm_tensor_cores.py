"""Tensor core GEMM, for f16 operands and for quantised weights at large M (prefill): the grid and the epilogue.

Each workgroup computes one M x N tile of the result, and tiles are launched in grouped order for the sake of the L2
cache. The main loop over K belongs to the tiling's class:

    gemm_mma             warp-level MMA, or cooperative matrices on Vulkan
    gemm_wgmma           Hopper's wgmma, with both operands in shared memory
    gemm_wgmma_dequant   wgmma with weights dequantised into registers, and split-K

Activations that are not f16 in memory are first converted by a launch of their own.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from opwright import ir
from opwright.ir import Capabilities, Value
from opwright.kernels import tuning
from opwright.kernels.core import sources, views
from opwright.kernels.core.binding import bind, bind_operands
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Arguments, Planner, ceil_div
from opwright.kernels.core.map import flat_id
from opwright.kernels.core.merge import branch_on_group
from opwright.kernels.core.sources import Epilogue, Quantized, Rowwise, Source, Stored
from opwright.kernels.matmul import gemm_mma, gemm_wgmma, gemm_wgmma_dequant
from opwright.kernels.matmul.activation_quantization import magnitude_bits
from opwright.kernels.matmul.operands import Matrix
from opwright.kernels.matmul.tile_loaders import CHUNK, f16_scale
from opwright.kernels.reduce.row import Row, Term
from opwright.kernels.reduce.rows import plan_rows

Tiling = gemm_mma.Tiling | gemm_wgmma.Tiling | gemm_wgmma_dequant.Tiling


def choose_tiling(capabilities: Capabilities, x: Source, weights: Sequence[Source]) -> Tiling | None:
    """The tiling with the least estimated time, which is its waves of workgroups times a tile's measured time."""
    batch = prod(weights[0].shape[:-2])
    m = prod(x.shape[weights[0].ndim - 2 : -1])
    quantized = isinstance(weights[0], Quantized)
    in_registers = quantized and x.shape[-1] % gemm_wgmma_dequant.SLICE_K == 0
    wgmma_kernel = gemm_wgmma_dequant if in_registers else gemm_wgmma
    times: dict[Any, float] = wgmma_kernel.tilings(capabilities) if capabilities.wgmma else {}
    times |= {} if times else gemm_mma.tilings(capabilities, quantized)

    def time(tiling: Tiling) -> float:
        groups = batch * ceil_div(m, tiling.m) * sum(ceil_div(w.shape[-2], tiling.n) for w in weights)
        return ceil_div(groups, capabilities.compute_units) * times[tiling]

    return min(times, key=time, default=None)


def _scale_row(row: Row, x: Source, scales: Stored) -> Term:
    (largest,) = row.reduce(lambda at: [magnitude_bits(x[at])], lambda a, b: [ir.maximum(a[0], b[0])], [0])
    factor, scales[row.index] = f16_scale(largest)
    return lambda at: x[at] * factor


def _to_f16(planner: Planner, x: Source, k_permuted: bool) -> tuple[Source, Source]:
    """An f16 copy with each row scaled to fit f16's range, and the factors that undo the scaling in the epilogue."""
    target, converted = sources.scratch(ir.f16, x.shape)
    scales_target, scales = sources.scratch(ir.f32, x.shape[:-1])
    target = gemm_wgmma_dequant.KPermuted(**vars(target)) if k_permuted else target
    plan_rows(planner, Rowwise(ir.f16, x.shape, Formula(_scale_row), (x, scales_target)), Epilogue.into(target))
    return converted, scales


def plan(planner: Planner, x: Source, matmuls: Sequence[tuple[Source, Epilogue]], tiling: Tiling) -> None:
    """K must be a multiple of `CHUNK`. Dense weights must be f16, and operands should be K-major."""
    scales = None
    batch = matmuls[0][0].shape[:-2]
    k_permuted = isinstance(tiling, gemm_wgmma_dequant.Tiling)
    if k_permuted or x.dtype is not ir.f16 or not sources.is_cheap(x):
        x, scales = _to_f16(planner, x, k_permuted)
    m = prod(x.shape[len(batch) : -1])
    largest_offset = sources.largest_offset(x, *(each for pair in matmuls for each in pair))
    quantized = isinstance(matmuls[0][0], Quantized)
    arguments = Arguments(planner.capabilities, largest_offset=largest_offset, divisibility=CHUNK, fixed=quantized)
    tiles_m = ceil_div(m, tiling.m)
    tiles_n = [ceil_div(w.shape[-2], tiling.n) for w, _ in matmuls]
    bound = tuple(
        (bind(w, arguments), epilogue.bind(arguments), 4 if w.shape[-2] % 4 == 0 else 1) for w, epilogue in matmuls
    )
    operands = bind_operands((x, scales), arguments)
    counts = (arguments.count(m), arguments.count(tiles_m), tuple(map(arguments.count, tiles_n)))
    groups = prod(batch) * tiles_m * sum(tiles_n)
    size = tiling.threads(planner.capabilities)
    planner.launch("tile matmul", _kernel, (*operands, bound, tiling, *counts), arguments, groups, size)


def _grouped_order(number: Value, tiles_m: Value, tiles_n: Value) -> tuple[Value, Value]:
    """The tile, along M and along N, of the workgroup with this number."""
    first_m = number // tiles_n // tuning.GEMM_GROUP_M * tuning.GEMM_GROUP_M
    within = ir.assume(number - first_m * tiles_n, 0)
    height = ir.assume(ir.minimum(tiles_m - first_m, tuning.GEMM_GROUP_M), 1)
    return first_m + within % height, within // height


def _kernel(
    x: Source,
    scales: Source | None,
    matmuls: tuple[tuple[Source, Epilogue, int], ...],
    tiling: Tiling,
    m: Value,
    tiles_m: Value,
    tiles_n: tuple[Value, ...],
) -> None:
    """Each of `matmuls` is its weights, its epilogue and the width of its stores. They lie side by side along N."""
    all_tiles_n = ir.assume(sum(tiles_n[1:], tiles_n[0]), 1)
    grid = (*matmuls[0][0].shape[:-2], ir.assume(tiles_m * all_tiles_n, 1))
    *outer, tile = views.unravel(ir.cast(ir.group_id(), m.dtype), grid)
    tile_m, tile_n = _grouped_order(tile, tiles_m, all_tiles_n)
    x_matrix = Matrix(x, tuple(outer), m)
    m0 = flat_id(tile_m * tiling.m, m.dtype)
    shared = ir.shared(ir.u32, tiling.shared_words)

    def run(matmul: tuple[Source, Epilogue, int], own_tile_n: Value) -> None:
        w, epilogue, lanes = matmul
        n = w.shape[-2]
        n0 = flat_id(own_tile_n * tiling.n, m.dtype)

        def store(items: Sequence[tuple[Value, Value, Value]]) -> None:
            """All epilogues come before any store, so that their loads are in flight together."""
            finished = []
            for row, column, value in items:
                clamped = ir.assume(ir.minimum(n0 + column, n - lanes), 0)
                at = (*x_matrix.at(m0 + row), ir.ramp(clamped, lanes))
                finished.append((at, epilogue.finish(at, value if scales is None else value * scales[at[:-1]])))
            for (row, column, _), (at, value) in zip(items, finished):
                with ir.when((m0 + row < m) & (n0 + column < n)):
                    epilogue.target[at] = value

        tiling.multiply(x_matrix, Matrix(w, tuple(outer), n), (m0, n0), shared, lanes, store)

    branch_on_group(tile_n, tiles_n, matmuls, run)
