"""Direct convolution: each result sums its own window over the input channels of its group."""

from collections.abc import Sequence
from typing import Any

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.conv.window import Planes
from opwright.kernels.core.formula import Strip, strip_mined
from opwright.kernels.core.sources import At, Source
from opwright.sizes import gcd


def _sums(
    at: At,
    strip: Strip,
    weight: Source,
    inputs: Int,
    group_outputs: Int,
    padding: Source,
    fixed: tuple[int],
    *operands: Any,
) -> list[Value]:
    """The results at `at` and in the rest of a strip of rows below it, which share their loads.

    `inputs` counts the input's channels. `fixed` holds the width of an unrolled filter's loads, or 0 for a loop.
    """
    image, output, *place = at
    rows = strip.length
    channels = weight.shape[1]
    zero = padding[()]
    planes = Planes(*operands)
    lanes = max(i.lanes for i in at)
    column = place[-1]
    # Unrolling needs consecutive columns of one row. A kernel that this is fused into may ask for any positions.
    consecutive = lanes == 1 or (column.op == "ramp" and column.attr == tuple(range(lanes)))
    unrolled = fixed[0] > 0 and consecutive and all(i.lanes == 1 for i in at[:-1])
    load_lanes = gcd(fixed[0], ir.lane(column, 0).multiple) if unrolled else 0
    totals = [ir.Variable(zero, lanes) for _ in range(rows)]
    for channel in ir.loop(channels):

        def add(total: Value, tap: Sequence[Int], element: Value, channel: Value = channel) -> Value:
            return ir.mad(element, ir.cast(weight[(output, channel, *tap)], zero.dtype), total)

        plane = image * inputs + output // group_outputs * channels + channel
        sums = [ir.cast(0, zero.dtype)] * rows
        if unrolled:
            for row, tap, element in planes.unrolled_taps(plane, tuple(place), rows, load_lanes, zero):
                sums[row] = add(sums[row], tap, element)
        else:
            sums = [planes.reduce(plane, tuple(place), sums[0], zero, add)]
        for total, value in zip(totals, sums, strict=True):
            total.value += value
    return [total.value for total in totals]


result = strip_mined(_sums)
