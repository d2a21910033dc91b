"""Blocked scan: one task scans one block of an axis. CPUs use it for every scan, and GPUs down columns."""

import operator
from collections.abc import Callable
from math import inf, log

from opwright import ir
from opwright.ir import DType, Value, math
from opwright.kernels.core.sources import At, Source, Stored


def _log_add_exp(a: Value, b: Value) -> Value:
    """Equal infinities have no difference, so equal values are a case of their own."""
    return ir.where(a == b, a + log(2), ir.maximum(a, b) + math.log1p(math.exp(-abs(a - b))))


#: What a scan can accumulate: an associative function of two values, and its identity.
MONOIDS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (operator.add, 0),
    "product": (operator.mul, 1),
    "logsumexp": (_log_add_exp, -inf),
}


def _scan_lanes(x: Value, monoid: str) -> Value:
    """The inclusive scan of a vector, by Hillis and Steele: combine it with a copy shifted by 1, 2, 4... lanes."""
    combine, identity = MONOIDS[monoid]
    fill = ir.splat(ir.cast(identity, x.dtype), x.lanes)
    shift = 1
    while shift < x.lanes:
        x = combine(x, ir.shuffle(fill, range(x.lanes - shift, 2 * x.lanes - shift), x))
        shift = 2 * shift
    return x


def scan_block(
    at: At, out: Stored, x: Source, block_sums: Source | None, fixed: tuple[int, int, DType, str], inclusive: bool
) -> None:
    """Scan one block of the middle axis of `x`, or without `inclusive` write only its total.

    `block_sums` is the inclusive scan of those totals. `fixed` holds the length of a block, the lanes of a vector
    along the axis, the accumulator's type and the monoid's name.
    """
    outer, block, inner = at
    length, lanes, wide, monoid = fixed
    combine, identity = MONOIDS[monoid]
    start = block * length
    total = ir.Variable(ir.cast(identity, wide), inner.lanes)
    stop = ir.minimum(start + length, x.shape[1])
    if lanes > 1:  # whole vectors along the axis, then a scalar tail
        vector_end = ir.assume(stop // lanes * lanes, 0, None, lanes)
        loops = [(start, vector_end, lanes), (vector_end, stop, 1)]
    else:
        loops = [(start, stop, 1)]
    carry = ir.cast(identity, wide)
    if block_sums is not None:
        carry = ir.where(block > 0, block_sums[outer, ir.maximum(block - 1, 0), inner], carry)
    for first, last, step in loops:
        for i in ir.loop(first, last, step, unroll=4):
            place = (outer, ir.ramp(i, step), inner)
            values = ir.cast(x[place], wide)
            values = _scan_lanes(ir.splat(values, step), monoid) if step > 1 else values
            if inclusive:
                out[place] = combine(combine(total.value, values), carry)
            total.value = combine(total.value, ir.lane(values, step - 1) if step > 1 else values)
    if not inclusive:
        out[at] = total.value
