"""Implicit im2col: the matrix of patches as a formula, so that a GEMM reads it straight from the image."""

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.conv.channels_last import Pixels
from opwright.kernels.conv.window import Window
from opwright.kernels.core import views
from opwright.kernels.core.formula import addressing
from opwright.kernels.core.sources import At, Source


@addressing
def patch_element(at: At, image: Source, window: Window, fixed: tuple[int], *sizes: Int) -> Value:
    """One element of [groups, images x output positions, taps x channels], from [pixels, groups x channels].

    The image is not padded. A tap that falls outside it gives zero, which an async copy does by its zero fill.
    `fixed` holds the channels of a group. `sizes` are the images, the output's size and the input's.
    """
    group, row, k_index = at
    (channels,) = fixed
    rank = len(window.kernel)
    number, *output = views.unravel(row, sizes[: rank + 1])
    tap = views.unravel(k_index // channels, window.kernel)
    pixels = Pixels(image, window, *sizes[rank + 1 :])
    element, inside = pixels.read(number, tuple(output), tap, group * channels + k_index % channels)
    return ir.where(inside, element, 0)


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
