"""Direct convolution."""

from collections.abc import Sequence
from math import gcd
from typing import Any

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels import tuning
from opwright.kernels.conv.window import Planes
from opwright.kernels.core.sources import At, Source, Stored


def _sums(
    at: At, rows: int, weight: Source, inputs: Int, share: Int, padding: Source, fixed: tuple[int], *operands: Any
) -> list[Value]:
    """The results at `at` and in the rows below. `fixed` holds the grain with which they may be swept, or 0."""
    image, output, *place = at
    channels = weight.shape[1]
    zero = padding[()]
    planes = Planes(*operands)
    lanes = max(i.lanes for i in at)
    column = place[-1]
    # Fused into another kernel, it may be given positions of any pattern.
    run = lanes == 1 or (column.op == "ramp" and column.attr == tuple(range(lanes)))
    grain = gcd(fixed[0], ir.lane(column, 0).multiple) if fixed[0] and run and all(i.lanes == 1 for i in at[:-1]) else 0
    totals = [ir.Variable(zero, lanes) for _ in range(rows)]
    for channel in ir.loop(channels):

        def add(total: Value, tap: Sequence[Int], element: Value, channel: Value = channel) -> Value:
            return ir.mad(element, ir.cast(weight[(output, channel, *tap)], zero.dtype), total)

        plane = image * inputs + output // share * channels + channel
        sums = [ir.cast(0, zero.dtype)] * rows
        if grain:
            for row, tap, element in planes.sweep(plane, tuple(place), rows, grain, zero):
                sums[row] = add(sums[row], tap, element)
        else:
            sums = [planes.reduce(plane, tuple(place), sums[0], zero, add)]
        for total, value in zip(totals, sums, strict=True):
            total.value += value
    return [total.value for total in totals]


def result(at: At, *operands: Any) -> Value:
    return _sums(at, 1, *operands)[0]


def result_tile(at: At, out: Stored, bias: Source | None, fixed: tuple[int], *operands: Any) -> None:
    """Rows of results that share what they read. `out` is flat."""
    (image, output, band, strip), (lanes,), (outputs, height, width, *rest) = at, fixed, operands
    sums = _sums(
        (image, output, band * tuning.CONV_TILE_ROWS, ir.ramp(strip * lanes, lanes)), tuning.CONV_TILE_ROWS, *rest
    )
    sums = sums if bias is None else [total + bias[output] for total in sums]
    for row, total in enumerate(sums):
        first = (
            (ir.cast(image, out.index) * outputs + output) * height + band * tuning.CONV_TILE_ROWS + row
        ) * width + strip * lanes
        with ir.when(band * tuning.CONV_TILE_ROWS + row < height):
            out[ir.ramp(ir.assume(first, 0, None, lanes), lanes)] = total
