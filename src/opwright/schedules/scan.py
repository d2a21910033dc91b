"""Prefix sum (scan), by reduce-then-scan.

A long axis is cut into blocks. One launch sums each block, those totals are scanned in the same way, and a last launch
scans each block, starting from the total of the blocks before it.
"""

from math import prod
from typing import Any

from opwright.compiler import primitives
from opwright.ir import DType
from opwright.ir.types import arithmetic_type
from opwright.kernels import tuning
from opwright.kernels.core.launch import ceil_div
from opwright.kernels.reduce.scan_blocked import scan_block
from opwright.kernels.reduce.scan_gpu import plan_scan
from opwright.tensors.tensor import Tensor


def prefix_sum(x: Tensor, axis: int, dtype: DType, monoid: str = "sum") -> Tensor:
    """Inclusive running sums along an axis, or the running values of another of `scan_blocked.MONOIDS`."""
    lines = x.reshape(prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :]))
    return _scan_middle_axis(lines, dtype, monoid).reshape(x.shape)


def _scan_middle_axis(x: Tensor, dtype: DType, monoid: str) -> Tensor:
    """Of [outer, n, inner]. With an `inner` above 1, vector lanes or threads take neighbouring columns."""
    outer, n, inner = x.shape
    capabilities = x.device.capabilities
    wide = arithmetic_type(dtype)
    if inner == 1 and not capabilities.is_cpu:
        return primitives.template(plan_scan, (outer, n), x.reshape(outer, n), monoid, dtype=dtype, once=[0])
    length = tuning.SCAN_COLUMN_BLOCK if inner > 1 else tuning.SCAN_CPU_ROW_BLOCK
    lanes = 1 if inner > 1 else capabilities.vector_lanes
    domain = (outer, ceil_div(n, length), inner)
    fixed = (length, lanes, wide, monoid)
    block_sums = None
    options: dict[str, Any] = {"vectors": inner > 1, "work": min(n, length), "once": [0]}
    if n > length:
        totals = primitives.each(scan_block, domain, x, None, fixed, False, shape=domain, dtype=wide, **options)
        block_sums = _scan_middle_axis(totals, wide, monoid)
    return primitives.each(scan_block, domain, x, block_sums, fixed, True, shape=x.shape, dtype=dtype, **options)
