"""Picks the FlashAttention kernel. The first row that applies:

    a CPU                           flash_cpu
    Hopper                          flash_wgmma
    MMA with a known layout         flash_mma_registers
    other tensor cores              flash_mma, for prefill
    any other                       flash_simt

Tensor cores serve prefill, and decode of a long cache, if `Precision` finds that they can take K and V.
"""

from opwright.kernels import tuning
from opwright.kernels.attention import flash_cpu, flash_mma, flash_mma_registers, flash_simt, flash_wgmma
from opwright.kernels.attention.problem import Attention
from opwright.kernels.attention.tiles import Precision
from opwright.kernels.core.launch import Planner
from opwright.sizes import ample


def plan_attention(planner: Planner, problem: Attention) -> None:
    capabilities = planner.capabilities
    if capabilities.is_cpu:
        flash_cpu.plan(planner, problem)
        return
    prefill = ample(problem.q.shape[-2]) >= tuning.FLASH_GPU_PREFILL_MIN_QUERIES
    precision = Precision.of(planner, problem) if prefill or _is_long_decode(problem) else None
    if precision is None:
        flash_simt.plan(planner, problem)
    elif capabilities.wgmma and (on_hopper := flash_wgmma.choose_tiling(capabilities, problem, precision)):
        flash_wgmma.plan(planner, problem, precision, on_hopper)
    elif capabilities.mma_registers and (tiling := flash_mma_registers.choose_tiling(capabilities, problem, precision)):
        flash_mma_registers.plan(planner, problem, precision, tiling)
    elif prefill and (opaque := flash_mma.choose_tiling(capabilities, problem, precision)):
        flash_mma.plan(planner, problem, precision, opaque)
    else:
        flash_simt.plan(planner, problem)


def _is_long_decode(problem: Attention) -> bool:
    rows: int = problem.q.shape[-2] * problem.gqa_group
    return rows >= tuning.FLASH_TILE_DECODE_MIN_ROWS and problem.most_keys >= tuning.FLASH_TILE_DECODE_MIN_KEYS
