"""Picks the GEMM or GEMV kernel for a matmul.

`x` is [batch..., M..., K] and `w` is [batch..., N, K]. The result is [batch..., M..., N]. The first row that applies:

    bytes, with int32 results                   gemm_int8_cpu or gemm_int8_gpu
    a convolution on a CPU                      conv/direct_cpu
    with AMX, unless M is small                 gemm_amx_cpu
    quantised, on a CPU                         qmatmul_cpu, but for FP8 with large M
    quantised, small M                          qmatvec_gpu
    quantised, with tensor cores                gemm_tensor_cores
    a GEMV with a fused norm, on a GPU          gemv_norm_gpu
    a large GEMV, on a GPU                      gemv_gpu
    small M or N (a GEMV)                       a row reduction, by `reduce/rows.py`
    16 bits, with tensor cores                  gemm_tensor_cores, which in the fast mode may round one float32 operand
    other floats, large, on Hopper              gemm_tensor_cores, on their bf16 parts
    small M or N, on a CPU                      gemm_skinny_cpu
    any other                                   gemm_cpu or gemm_simt
"""

from collections.abc import Sequence
from math import prod

from opwright import ir
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.conv import direct_cpu
from opwright.kernels.core import sources
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Planner
from opwright.kernels.core.sources import LINE_BYTES, At, Epilogue, Quantized, Rowwise, Source, Stored
from opwright.kernels.matmul import (
    gemm_amx_cpu,
    gemm_cpu,
    gemm_int8,
    gemm_int8_cpu,
    gemm_int8_gpu,
    gemm_simt,
    gemm_skinny_cpu,
    gemm_tensor_cores,
    gemv_gpu,
    gemv_norm_gpu,
    qmatmul_cpu,
    qmatvec_gpu,
)
from opwright.kernels.matmul.operands import broadcast_rows
from opwright.kernels.matmul.siblings import Sibling
from opwright.kernels.reduce.row import Row, has_row_formula
from opwright.kernels.reduce.rows import materialize, plan_rows
from opwright.sizes import ample, typical


def plan_matmuls(planner: Planner, x: Source, matmuls: Sequence[tuple[Source, Epilogue]]) -> None:
    """Plan matmuls that share `x`, such as the Q, K and V projections."""
    cpu = planner.capabilities.is_cpu
    if gemm_int8.takes(planner.capabilities, x, *matmuls[0]):
        w, epilogue = matmuls[0]
        (gemm_int8_cpu if cpu else gemm_int8_gpu).plan(planner, readable(planner, x), w, epilogue)
        return
    if direct_cpu.is_patches(matmuls[0][0]):
        direct_cpu.plan(planner, readable(planner, x), *matmuls[0])
        return
    siblings = [Sibling(w, epilogue) for w, epilogue in matmuls if isinstance(w, Quantized)]
    m = prod(x.shape[matmuls[0][0].ndim - 2 : -1])
    if len(siblings) == len(matmuls) and all(gemm_amx_cpu.supports(planner, x, w) for w, _ in matmuls):
        gemm_amx_cpu.plan_quantized(planner, x, matmuls)
        return
    if len(siblings) == len(matmuls) and (
        qmatmul_cpu.suits(m, siblings) if cpu else m <= qmatvec_gpu.max_m(planner.capabilities)
    ):
        (qmatmul_cpu if cpu else qmatvec_gpu).plan(planner, x, siblings)
        return
    if siblings and gemm_tensor_cores.multiplies(planner.capabilities, ir.f16):
        gemm_tensor_cores.plan_quantized(planner, x if is_k_major(x) else materialize(planner, x), matmuls)
        return
    if not (cpu or siblings) and has_row_formula(x):
        gemv_norm_gpu.plan(planner, x, readable(planner, matmuls[0][0]), matmuls[0][1])
        return
    x = readable(planner, x)
    for w, epilogue in matmuls:
        _plan_dense(planner, x, readable(planner, w), epilogue)


def readable(planner: Planner, source: Source) -> Source:
    """The source if it is cheap to read many times, which casts and views are. Else a copy of it in memory."""
    return source if sources.is_cheap(source) else materialize(planner, source)


def is_k_major(source: Source) -> bool:
    """Whether K is the fastest axis in memory, judged by the first stored matrix that the source reads."""
    stored = [part for part in sources.parts(source) if isinstance(part, Stored) and part.ndim > 1]
    return (
        not stored
        or abs(ample(stored[0].strides[-1])) <= abs(ample(stored[0].strides[-2]))
        or stored[0].strides[-2] == 0
    )


def _plan_dense(planner: Planner, x: Source, w: Source, epilogue: Epilogue) -> None:
    if gemv_gpu.planned(planner, x, w, epilogue, (is_k_major(x), is_k_major(w))):
        return
    dtype = arithmetic_type(epilogue.result.dtype)
    cpu = planner.capabilities.is_cpu
    m = prod(x.shape[w.ndim - 2 : -1])
    n = w.shape[-2]
    large_k_major = is_k_major(w if ample(m) <= ample(n) else x)
    gemv_limit = 1 if cpu else tuning.GEMV_GPU_MAX_M
    if (ample(m) <= gemv_limit and is_k_major(w)) or (ample(n) <= gemv_limit and is_k_major(x)):
        plan_rows(planner, _as_dot_products(x, w, dtype), epilogue)
    elif dtype is ir.f32 and gemm_amx_cpu.supports(planner, x, w):
        gemm_amx_cpu.plan_dense(planner, x, w, epilogue, is_k_major(w))
    elif cpu and dtype is ir.f32 and gemm_skinny_cpu.suits(planner.capabilities, x, w, large_k_major):
        gemm_skinny_cpu.plan(planner, x, w, epilogue, large_k_major)
    elif cpu:
        gemm_cpu.plan(planner, x, w, epilogue, dtype, is_k_major(w))
    elif not _planned_on_tensor_cores(planner, x, w, epilogue):
        gemm_simt.plan(planner, x, w, epilogue, dtype, (is_k_major(x), is_k_major(w)))


def _planned_on_tensor_cores(planner: Planner, x: Source, w: Source, epilogue: Epilogue) -> bool:
    """Plan a dense GEMM there, if they can take it."""
    capabilities = planner.capabilities
    dtypes = {x.dtype, w.dtype}
    if typical(prod(x.shape) * w.shape[-2]) < tuning.GEMM_TENSOR_CORES_MIN_TERMS or not dtypes <= {
        ir.f16,
        ir.bf16,
        ir.f32,
    }:
        return False
    halves = [*(dtypes - {ir.f32} if planner.fast else dtypes)]
    if len(halves) == 1 and gemm_tensor_cores.multiplies(capabilities, dtype := halves[0]):
        # Scaling to f16 reduces along K, which is slow if that is not contiguous.
        scales = dtype is ir.f16
        x, w = (materialize(planner, y) if scales and y.dtype is ir.f32 and not is_k_major(y) else y for y in (x, w))
        gemm_tensor_cores.plan_dense(planner, x, w, epilogue, dtype)
        return True
    # Two float32 operands lose the last bits of subnormals in parts, which only the fast mode allows.
    if (planner.fast or dtypes != {ir.f32}) and gemm_tensor_cores.parts_pay(capabilities, x, w):
        gemm_tensor_cores.plan_parts(planner, x, w, epilogue)
        return True
    return False


def _dot_product(row: Row, x: Source, w: Source, dtype: DType) -> Value:
    def term(at: At) -> Value:
        if ir.capabilities().is_cpu:
            size = w.dtype.itemsize
            for lane in range(0, at[-1].lanes, LINE_BYTES // size):
                w.prefetch((*at[:-1], ir.lane(at[-1], 0) + lane + tuning.CPU_STREAM_PREFETCH_BYTES // size))
        return ir.cast(x[at], dtype) * ir.cast(w[at], dtype)

    return row.sum(term)


def _as_dot_products(x: Source, w: Source, dtype: DType) -> Source:
    """A GEMV as a row reduction: the product of the broadcast operands, summed along K."""
    x, w = broadcast_rows(x, w)
    return Rowwise(dtype, x.shape[:-1], Formula(_dot_product), (x, w, dtype))
