"""Implicit im2col: the matrix of patches as a formula, so that a GEMM reads it straight from the image."""

from math import prod
from typing import Any, NamedTuple

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.conv.channels_last import Pixels
from opwright.kernels.conv.window import Window
from opwright.kernels.core import views
from opwright.kernels.core.formula import addressing
from opwright.kernels.core.sources import At, Source


class Patches(NamedTuple):
    """The operands of `patch_element`. The image is not padded: a tap that falls outside it gives zero."""

    #: [pixels, groups x channels].
    image: Source
    window: Window
    #: A group's channels, and how much of K each tap takes. With one group that may be more, and the rest is zeros.
    channels: int
    run: int
    #: K runs over blocks of this many channels, then over the taps, and then over a block's channels.
    block: int
    images: Int
    output_size: tuple[Int, ...]
    input_size: tuple[Int, ...]

    @staticmethod
    def of(image: Source, window: Window, fixed: tuple[int, int, int], images: Int, *sizes: Int) -> "Patches":
        rank = len(window.kernel)
        return Patches(image, window, *fixed, images, sizes[:rank], sizes[rank:])

    @property
    def pads(self) -> bool:
        return self.run > self.channels

    def locate(self, at: At) -> tuple[Value, At, At, Value]:
        """An element's image, output position, tap and channel."""
        if len(at) == 4:
            number, group, position, k_index = at
            output = views.unravel(position, self.output_size)
        else:
            group, row, k_index = at
            number, *rest = views.unravel(row, (self.images, *self.output_size))
            output = tuple(rest)
        taps = prod(self.window.kernel)
        step = k_index // self.block
        first, tap = (step // taps * self.block, step % taps) if self.block < self.run else (0, step)
        return (
            number,
            output,
            views.unravel(tap, self.window.kernel),
            group * self.channels + first + k_index % self.block,
        )


@addressing
def patch_element(at: At, *operands: Any) -> Value:
    """One element of [images, groups, output positions, K] or of [groups, images x output positions, K].

    It is a load or else zero, which an async copy does by its zero fill.
    """
    patches = Patches.of(*operands)
    number, output, tap, channel = patches.locate(at)
    pixels = Pixels(patches.image, patches.window, *patches.input_size)
    element, inside = pixels.read(number, output, tap, channel % patches.channels if patches.pads else channel)
    return ir.where(inside & (channel < patches.channels) if patches.pads else inside, element, 0)


@addressing
def padded_patch_element(at: At, rows: Source, window: Window, sizes: tuple[int, int, int], *output_size: Int) -> Value:
    """One element of [batch, groups, output positions, K], from a padded, channels-last image.

    Along K, each tap of `window` has `run` elements: `used` that are consecutive in the image, and then zeros.
    """
    image, group, output, k_index = at
    channels, used, run = sizes
    corner = views.unravel(output, output_size)
    tap = views.unravel(k_index // run, window.kernel)
    along = k_index % run
    *outer, column = (i * s + k * d for i, s, k, d in zip(corner, window.stride, tap, window.dilation))
    element = rows[(image, group, *outer, column * channels + along)]
    return element if used == run else ir.where(along < used, element, 0)


def row_of_taps(at: At, x: Source, window: Window, fixed: tuple[int]) -> Value:
    """im2col along the last axis alone: [batch, ..., output column, groups, taps x channels], and then zeros.

    `x` is [batch, ..., column, groups, channels], and `fixed` holds its channels.
    """
    *outer, output, group, along = at
    (channels,) = fixed
    tap = along // channels
    column = output * window.stride[-1] + tap * window.dilation[-1] - window.before[-1]
    nearest = ir.clamp(column, 0, x.shape[-3] - 1)
    element = x[(*outer, ir.assume(nearest, 0), group, along % channels)]
    return ir.where((nearest == column) & (tap < window.kernel[-1]), element, 0)
