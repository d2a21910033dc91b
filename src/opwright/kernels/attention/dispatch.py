"""Picks the FlashAttention kernel. The first row that applies:

    a CPU                           flash_cpu
    Hopper                          flash_wgmma, but for some kinds of decode
    MMA with a known layout         flash_mma_registers
    other tensor cores              flash_mma, for prefill
    any other                       flash_simt

Tensor cores serve prefill, and decode of a long cache or of many heads, if `Precision` finds that they can take K
and V.
"""

from math import prod

from opwright.ir import Capabilities
from opwright.kernels import tuning
from opwright.kernels.attention import flash_cpu, flash_mma, flash_mma_registers, flash_simt, flash_wgmma
from opwright.kernels.attention.paging import Paged
from opwright.kernels.attention.problem import Attention
from opwright.kernels.attention.register_softmax import WARP_ROWS
from opwright.kernels.attention.tiles import Precision
from opwright.kernels.core.launch import Planner
from opwright.kernels.core.sources import Stored
from opwright.kernels.reduce.rows import materialize
from opwright.sizes import ample, typical


def plan_attention(planner: Planner, problem: Attention) -> None:
    capabilities = planner.capabilities
    if capabilities.is_cpu:
        flash_cpu.plan(planner, problem)
        return
    prefill = ample(problem.q.shape[-2]) >= tuning.FLASH_GPU_PREFILL_MIN_QUERIES
    precision = Precision.of(planner, problem) if prefill or _is_large_decode(capabilities, problem) else None
    if precision is None:
        flash_simt.plan(planner, problem)
        return
    if problem.q.shape[-1] > tuning.FLASH_TILE_FUSED_QUERY_MAX_DIM and not isinstance(problem.q, Stored):
        problem.q = materialize(planner, problem.q)
    if _suits_wgmma(capabilities, problem, precision) and (
        on_hopper := flash_wgmma.choose_tiling(capabilities, problem, precision)
    ):
        flash_wgmma.plan(planner, problem, precision, on_hopper)
    elif capabilities.mma_registers and (tiling := flash_mma_registers.choose_tiling(capabilities, problem, precision)):
        flash_mma_registers.plan(planner, problem, precision, tiling)
    elif prefill and (opaque := flash_mma.choose_tiling(capabilities, problem, precision)):
        flash_mma.plan(planner, problem, precision, opaque)
    else:
        flash_simt.plan(planner, problem)


def _is_large_decode(capabilities: Capabilities, problem: Attention) -> bool:
    """Whether tensor cores beat the SIMT kernel, though most of a tile's rows may be idle."""
    rows: int = problem.q.shape[-2] * problem.gqa_group
    dim: int = problem.q.shape[-1]
    long_cache = problem.most_keys >= tuning.FLASH_TILE_DECODE_MIN_KEYS
    wide_cache = dim >= tuning.FLASH_WIDE_HEAD and typical(problem.k.shape[-2]) > tuning.FLASH_UNSPLIT_KEYS
    if capabilities.mma_sync and (wide_cache or (long_cache and isinstance(problem.k, Paged))):
        return True
    work = typical(problem.rows) * problem.most_keys * typical(dim + problem.v.shape[-1])
    much_work = work >= tuning.FLASH_TILE_DECODE_MIN_WORK * capabilities.compute_units
    many_heads = much_work and (capabilities.wgmma or rows >= WARP_ROWS)
    return rows >= tuning.FLASH_TILE_DECODE_MIN_ROWS and (long_cache or many_heads)


def _suits_wgmma(capabilities: Capabilities, problem: Attention, precision: Precision) -> bool:
    """One tile of wide rows is faster in warps that share its columns.

    So it is in the accurate mode once there are many workgroups, since one with wgmma is slow to start.
    """
    if not capabilities.wgmma or ample(problem.q.shape[-2]) * problem.gqa_group > WARP_ROWS:
        return capabilities.wgmma
    dim: int = problem.q.shape[-1]
    is_split = problem.most_keys > tuning.FLASH_UNSPLIT_KEYS and (problem.ragged or dim > 64)
    columns = typical(prod(problem.k.shape[:-2]) * dim)
    many = is_split or columns > tuning.FLASH_WGMMA_DECODE_COLUMNS * capabilities.compute_units
    return dim < tuning.FLASH_WIDE_HEAD and not (precision.promotes and many)
