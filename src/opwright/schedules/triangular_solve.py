"""Recursive blocked triangular solve (TRSM).

A system is halved until forward substitution is quick. A GEMM then subtracts the solved half from the other.
"""

from typing import Any

from opwright import ir
from opwright.compiler import primitives
from opwright.ir import DType
from opwright.kernels import tuning
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.core.sources import At, Source, Stored
from opwright.schedules.concatenation import join
from opwright.tensors.tensor import Tensor


def solve_lower(a: Tensor, b: Tensor, unit: bool, wide: DType) -> Tensor:
    """The solution of `a @ x = b`, where `a` is lower triangular. Their batch axes are equal, and `b` is not empty."""
    blocks = _row_blocks(a, b, unit, wide)
    return join(blocks, -2) if blocks[1:] else blocks[0]


def _row_blocks(a: Tensor, b: Tensor, unit: bool, wide: DType) -> list[Tensor]:
    n = b.shape[-2]
    if n <= tuning.TRSM_MAX_ROWS:
        return [_by_substitution(a, b, unit, wide)]
    half = ceil_div(n, 2 * tuning.TRSM_REGISTER_ROWS) * tuning.TRSM_REGISTER_ROWS
    top = solve_lower(a[..., :half, :half], b[..., :half, :], unit, wide)
    known = primitives.matmul(a[..., half:, :half], top.transpose(*range(top.ndim - 2), -1, -2), wide)
    residual = primitives.elementwise(lambda b, known: ir.cast(b, wide) - known, b[..., half:, :], known, dtype=wide)
    return [top, *_row_blocks(a[..., half:, half:], residual, unit, wide)]


def _by_substitution(a: Tensor, b: Tensor, unit: bool, wide: DType) -> Tensor:
    *batch, n, columns = b.shape
    capabilities = b.device.capabilities
    vectors = capabilities.is_cpu or b.size // n >= tuning.TRSM_GPU_VECTOR_COLUMNS * capabilities.compute_units
    options: dict[str, Any] = {"vectors": vectors, "work": n * n // 2 + 1, "once": [1]}
    rows = (min(n, tuning.TRSM_REGISTER_ROWS),)
    return primitives.each(_substitute, (*batch, columns), a, b, unit, rows, shape=b.shape, dtype=wide, **options)


def _substitute(at: At, x: Stored, a: Source, b: Source, unit: bool, rows: tuple[int]) -> None:
    """Forward substitution for one column, or a vector of them, `rows` rows at a time.

    Each element of `x` is stored once, with its final value, so it does no harm if two vectors overlap.
    """
    *batch, column = at
    n = a.shape[-1]
    (height,) = rows
    a_lanes = 1 if ir.capabilities().is_cpu else height  # a GPU reads a row of `a` by vectors
    for start in ir.loop(0, n, height):
        if a_lanes > 1:
            for below in (ir.minimum(start + height + row, n - 1) for row in range(height)):
                b.prefetch((*batch, below, ir.lane(column, 0)))
                a.prefetch((*batch, below, ir.minimum(ir.lane(column, 0), below)))
        block = [ir.minimum(start + row, n - 1) for row in range(height)]
        residuals = [ir.Variable(ir.cast(b[(*batch, row, column)], x.dtype), column.lanes) for row in block]
        for first in ir.loop(0, start, a_lanes, unroll=2 if a_lanes == 1 else 1):
            factors = [a[(*batch, row, ir.ramp(first, a_lanes))] for row in block]
            for known in range(a_lanes):
                negated = -x[(*batch, first + known, column)]
                for factor, residual in zip(factors, residuals):
                    residual.value = ir.mad(ir.lane(factor, known), negated, residual.value)
        for number, (row, residual) in enumerate(zip(block, residuals)):
            solved = residual.value = residual.value if unit else residual.value / a[(*batch, row, row)]
            for below, other in zip(block[number + 1 :], residuals[number + 1 :]):
                other.value = ir.mad(a[(*batch, below, row)], -solved, other.value)
        for number, (row, residual) in enumerate(zip(block, residuals)):
            with ir.when(start + number < n):
                x[(*batch, row, column)] = residual.value
