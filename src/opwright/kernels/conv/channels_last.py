"""Windows over a channels-last (NHWC) image, for implicit GEMMs and pooling.

Vectors run along the channels. So every load is contiguous, and all its lanes are inside the image or outside together.
"""

from collections.abc import Sequence
from math import prod

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels import tuning
from opwright.kernels.conv.window import Step, Window
from opwright.kernels.core.sources import At, Source


class Pixels:
    """Images as one matrix of [pixels, channels] that is not empty, over whose `extents` a window slides."""

    def __init__(self, source: Source, window: Window, *extents: Int) -> None:
        self.source = source
        self.window = window
        self.extents = extents

    def origin(self, output: At) -> list[Value]:
        """The input position of an output's first tap. It is negative in the padding."""
        return [i * s - p for i, s, p in zip(output, self.window.stride, self.window.before)]

    def read(self, image: Value, output: At, tap: Sequence[Int], channel: Value) -> tuple[Value, Value]:
        """What a tap sees, and whether it is inside the image. Outside, it reads the first pixel."""
        window = self.window
        inside = ir.value_of(True)
        # Two sums, so that the one for the output's position stays out of a loop over the taps.
        first = image
        step = ir.value_of(0)
        for axis, (start, k, n) in enumerate(zip(self.origin(output), tap, self.extents)):
            shift = k * window.dilation[axis]
            first = first * n + start
            step = step * n + shift
            if window.before[axis] or window.after[axis]:
                inside &= ir.bits_of(start + shift) < ir.bits_of(ir.cast(n, start.dtype))  # unsigned: both ends at once
        return self.source[ir.assume(ir.where(inside, first + step, 0), 0), channel], inside

    def reduce(self, plane: At, output: At, first: Value, fill: Value, step: Step) -> Value:
        """Apply `step` to each tap in turn, for an (image, channel). A tap in the padding sees `fill`."""
        image, channel = plane
        kernel = self.window.kernel
        total = ir.Variable(first, max(i.lanes for i in (*plane, *output)))

        def walk(tap: At) -> None:
            if len(tap) == len(kernel):
                element, inside = self.read(image, output, tap, channel)
                total.value = step(total.value, tap, ir.where(inside, ir.cast(element, fill.dtype), fill))
                return
            unrolled = prod(kernel[len(tap) :]) <= tuning.CHANNELS_LAST_UNROLLED_TAPS
            for k in map(ir.value_of, range(kernel[len(tap)])) if unrolled else ir.loop(kernel[len(tap)]):
                walk((*tap, k))

        walk(())
        return total.value
