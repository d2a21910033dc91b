"""Images laid out so that each tap of a filter reads one contiguous run, for the gradient of a convolution's weight.

Along each axis, the padded image is dealt into *phases* by the stride. Taps that are `period` apart read the same
phase, shifted. A phase of the whole batch is one flat array, in which a shift along any axis is a constant offset. The
gradient of the output is padded with zeros to the same extents, so what a run reads between rows counts for nothing.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, TypeVar

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.conv.window import Window
from opwright.kernels.core import views
from opwright.kernels.core.formula import addressing
from opwright.kernels.core.sources import At, Source
from opwright.kernels.core.views import Shape

_Number = TypeVar("_Number", int, Value)


class Phases(NamedTuple):
    window: Window
    #: How many phases each axis has. With as many as taps, none is shifted, and that axis is a plain im2col.
    periods: Shape

    def shifts(self, tap: Sequence[_Number]) -> list[_Number]:
        """How far along each axis of its phase a tap starts."""
        axes = zip(tap, self.periods, self.window.dilation, self.window.stride)
        return [k // period * (period * dilation // stride) for k, period, dilation, stride in axes]

    @property
    def margins(self) -> list[int]:
        return self.shifts(tuple(k - 1 for k in self.window.kernel))


def phase_element(at: At, x: Source, phases: Phases) -> Value:
    """One element of [channels, phases, batch, extents...], from [batch, channels, ...]."""
    channel, phase, image, *position = at
    window = phases.window
    axes = zip(position, views.unravel(phase, phases.periods), window.stride, window.dilation, window.before)
    wanted = [i * stride + k * dilation - before for i, k, stride, dilation, before in axes]
    nearest, inside = views.clamped(wanted, x.shape[2:])
    return ir.where(inside, x.nearby((image, channel, *nearest)), 0)


@addressing
def run_element(at: At, flat: Source, phases: Phases, channels: Int, *extents: Int) -> Value:
    """One element of [groups, channels of a group x taps, K], from [channels, phases, batch x extents...]."""
    group, row, k = at
    taps = prod(phases.window.kernel)
    tap = views.unravel(row % taps, phases.window.kernel)
    phase = views.ravel([i % period for i, period in zip(tap, phases.periods)], phases.periods)
    return flat[group * channels + row // taps, phase, views.ravel(phases.shifts(tap), extents) + k]
