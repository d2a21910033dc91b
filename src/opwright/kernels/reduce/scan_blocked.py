"""Blocked prefix sum: one task scans one block of an axis. CPUs use it for every scan, and GPUs down columns."""

from opwright import ir
from opwright.ir import DType, Value
from opwright.kernels.core.sources import At, Source, Stored


def _scan_lanes(x: Value) -> Value:
    """The inclusive scan of a vector, by Hillis and Steele: add a copy shifted by 1, 2, 4... lanes."""
    zeros = ir.splat(ir.cast(0, x.dtype), x.lanes)
    shift = 1
    while shift < x.lanes:
        x = x + ir.shuffle(zeros, range(x.lanes - shift, 2 * x.lanes - shift), x)
        shift = 2 * shift
    return x


def scan_block(
    at: At, out: Stored, x: Source, block_sums: Source | None, fixed: tuple[int, int, DType], inclusive: bool
) -> None:
    """Scan one block of the middle axis of `x`, or without `inclusive` write only its total.

    `block_sums` is the inclusive scan of those totals. `fixed` holds the length of a block, the lanes of a vector
    along the axis, and the accumulator's type.
    """
    outer, block, inner = at
    length, lanes, wide = fixed
    start = block * length
    total = ir.Variable(ir.cast(0, wide), inner.lanes)
    stop = ir.minimum(start + length, x.shape[1])
    if lanes > 1:  # whole vectors along the axis, then a scalar tail
        vector_end = ir.assume(stop // lanes * lanes, 0, None, lanes)
        loops = [(start, vector_end, lanes), (vector_end, stop, 1)]
    else:
        loops = [(start, stop, 1)]
    carry = ir.cast(0, wide)
    if block_sums is not None:
        carry = ir.where(block > 0, block_sums[outer, ir.maximum(block - 1, 0), inner], 0)
    for first, last, step in loops:
        for i in ir.loop(first, last, step, unroll=4):
            place = (outer, ir.ramp(i, step), inner)
            values = ir.cast(x[place], wide)
            values = _scan_lanes(ir.splat(values, step)) if step > 1 else values
            if inclusive:
                out[place] = total.value + values + carry
            total.value = total.value + (ir.lane(values, step - 1) if step > 1 else values)
    if not inclusive:
        out[at] = total.value
