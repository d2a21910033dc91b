"""Chooses the template for a product.

`x` is [batch..., rows..., depth] and `w` is [batch..., columns, depth]. The result is [batch..., rows..., columns].
"""

from collections.abc import Sequence
from math import prod

from opwright import ir
from opwright.ir import DType, Value
from opwright.ir.types import arithmetic_type
from opwright.kernels.core import sources, views
from opwright.kernels.core.formula import Formula
from opwright.kernels.core.launch import Planner
from opwright.kernels.core.sources import LINE_BYTES, STREAM_AHEAD, At, Epilogue, Quantized, Rowwise, Source, Stored
from opwright.kernels.matmul import gemm_cpu, gemm_simt, gemm_tensor_cores, qmatmul_cpu, qmatvec_gpu
from opwright.kernels.matmul.siblings import Part
from opwright.kernels.matmul.tile_loaders import RUN
from opwright.kernels.reduce.row import Row
from opwright.kernels.reduce.rows import materialize, plan_rows

#: Up to this many rows, a GPU reads quantised weights once for each, which beats any tile.
_GPU_MATVEC_ROWS = 8
#: The same for dense weights.
_GPU_DOT_ROWS = 4


def plan_products(planner: Planner, x: Source, products: Sequence[tuple[Source, Epilogue]]) -> None:
    """Plan products that share `x`."""
    cpu = planner.capabilities.is_cpu
    parts = [Part(w, epilogue) for w, epilogue in products if isinstance(w, Quantized)]
    if len(parts) == len(products) and (cpu or prod(x.shape[parts[0].weights.ndim - 2 : -1]) <= _GPU_MATVEC_ROWS):
        (qmatmul_cpu if cpu else qmatvec_gpu).plan(planner, x, parts)
        return
    if (tiling := _tiling(planner, x, products)) is not None:
        x = x if _along_depth(x) else materialize(planner, x)
        products = [
            (readable(planner, w) if _along_depth(w) else materialize(planner, w), epilogue) for w, epilogue in products
        ]
        gemm_tensor_cores.plan(planner, x if parts else readable(planner, x), products, tiling)
        return
    x = readable(planner, x)
    for w, epilogue in products:
        _plan_dense(planner, x, readable(planner, w), epilogue)


def _tiling(
    planner: Planner, x: Source, products: Sequence[tuple[Source, Epilogue]]
) -> gemm_tensor_cores.Tiling | None:
    """How the matrix units would take these products, if they can."""
    w = products[0][0]
    rows = prod(x.shape[w.ndim - 2 : -1])
    columns = [each.shape[-2] for each, _ in products]
    halves = x.dtype is ir.f16 and w.dtype is ir.f16 and min(rows, *columns) > _GPU_DOT_ROWS
    if not (isinstance(w, Quantized) or halves) or x.shape[-1] % RUN:
        return None
    return gemm_tensor_cores.choose_tiling(planner.capabilities, x, [each for each, _ in products])


def readable(planner: Planner, source: Source) -> Source:
    """The source if it is cheap to read many times, which casts and views are. Else a copy of it in memory."""
    return source if sources.is_cheap(source) else materialize(planner, source)


def _along_depth(source: Source) -> bool:
    stored = [part for part in sources.parts(source) if isinstance(part, Stored) and part.ndim > 1]
    return not stored or abs(stored[0].strides[-1]) <= abs(stored[0].strides[-2]) or stored[0].strides[-2] == 0


def _plan_dense(planner: Planner, x: Source, w: Source, epilogue: Epilogue) -> None:
    dtype = arithmetic_type(epilogue.result.dtype)
    cpu = planner.capabilities.is_cpu
    rows = prod(x.shape[w.ndim - 2 : -1])
    columns = w.shape[-2]
    few = 1 if cpu else _GPU_DOT_ROWS
    if (rows <= few and _along_depth(w)) or (columns <= few and _along_depth(x)):
        plan_rows(planner, _as_dot_products(x, w, dtype), epilogue)
    elif cpu:
        gemm_cpu.plan(planner, x, w, epilogue, dtype, _along_depth(w))
    else:
        gemm_simt.plan(planner, x, w, epilogue, dtype, (_along_depth(x), _along_depth(w)))


def _dot_product(row: Row, x: Source, w: Source, dtype: DType) -> Value:
    def term(at: At) -> Value:
        if ir.capabilities().is_cpu:
            size = w.dtype.itemsize
            for lane in range(0, at[-1].lanes, LINE_BYTES // size):
                w.prefetch((*at[:-1], ir.lane(at[-1], 0) + lane + STREAM_AHEAD // size))
        return ir.cast(x[at], dtype) * ir.cast(w[at], dtype)

    return row.sum(term)


def _as_dot_products(x: Source, w: Source, dtype: DType) -> Source:
    """A product with few rows or few columns is a sum along each row of a broadcast."""
    batch = w.ndim - 2
    domain = (*x.shape[:-1], *w.shape[-2:])
    left, right = views.contiguous_strides(x.shape), views.contiguous_strides(w.shape)
    x = sources.view(x, domain, (*left[:-1], 0, left[-1]))
    w = sources.view(w, domain, (*right[:batch], *(0,) * (len(domain) - w.ndim), *right[batch:]))
    return Rowwise(dtype, domain[:-1], Formula(_dot_product), (x, w, dtype))
