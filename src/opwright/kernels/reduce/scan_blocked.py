"""Blocked prefix sum: one task scans one block of an axis. CPUs use it for every scan, and GPUs down columns."""

from opwright import ir
from opwright.ir import DType, Value
from opwright.kernels.core.sources import At, Source, Stored


def _lane_sums(x: Value) -> Value:
    zeros = ir.splat(ir.cast(0, x.dtype), x.lanes)
    shift = 1
    while shift < x.lanes:
        x = x + ir.shuffle(zeros, range(x.lanes - shift, 2 * x.lanes - shift), x)
        shift = 2 * shift
    return x


def scan_block(
    at: At, out: Stored, x: Source, sums: Source | None, fixed: tuple[int, int, DType], running: bool
) -> None:
    """Write a piece's running sums, or only its total. `sums` holds the running sums of the totals."""
    (outer, piece, inner), (length, lanes, wide) = at, fixed
    start = piece * length
    total = ir.Variable(ir.cast(0, wide), inner.lanes)
    stop = ir.minimum(start + length, x.shape[1])
    if lanes > 1:  # each round takes a vector along the axis
        whole = ir.assume(stop // lanes * lanes, 0, None, lanes)
        rounds = [(start, whole, lanes), (whole, stop, 1)]
    else:
        rounds = [(start, stop, 1)]
    before = ir.cast(0, wide) if sums is None else ir.where(piece > 0, sums[outer, ir.maximum(piece - 1, 0), inner], 0)
    for first, last, step in rounds:
        for i in ir.loop(first, last, step, unroll=4):
            place = (outer, ir.ramp(i, step), inner)
            values = ir.cast(x[place], wide)
            values = _lane_sums(ir.splat(values, step)) if step > 1 else values
            if running:
                out[place] = total.value + values + before
            total.value = total.value + (ir.lane(values, step - 1) if step > 1 else values)
    if not running:
        out[at] = total.value
