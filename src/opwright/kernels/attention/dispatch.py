"""Picks the FlashAttention kernel. The first row that applies:

a CPU                                                       flash_cpu
Hopper and f16 KV, for prefill or to decode a long cache    flash_wgmma
other tensor cores and f16 KV, for prefill                  flash_mma
any other                                                   flash_simt
"""

from opwright.kernels import tuning
from opwright.kernels.attention import flash_cpu, flash_mma, flash_simt, flash_wgmma
from opwright.kernels.attention.problem import Attention
from opwright.kernels.core.launch import Planner


def plan_attention(planner: Planner, problem: Attention) -> None:
    capabilities = planner.capabilities
    prefill = problem.q.shape[-2] >= tuning.FLASH_GPU_PREFILL_MIN_QUERIES
    if capabilities.is_cpu:
        flash_cpu.plan(planner, problem)
    elif flash_wgmma.supports(capabilities, problem) and (prefill or _is_long_decode(problem)):
        flash_wgmma.plan(planner, problem, prefill)
    elif flash_mma.supports(capabilities, problem) and prefill:
        flash_mma.plan(planner, problem)
    else:
        flash_simt.plan(planner, problem)


def _is_long_decode(problem: Attention) -> bool:
    rows: int = problem.q.shape[-2] * problem.gqa_group
    return rows >= tuning.FLASH_WGMMA_DECODE_MIN_ROWS and problem.most_keys >= tuning.FLASH_WGMMA_DECODE_MIN_KEYS
