"""Implicit im2col: the matrix of patches as a formula, so that a GEMM reads it straight from the image."""

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.conv.window import Window
from opwright.kernels.core import views
from opwright.kernels.core.formula import addressing
from opwright.kernels.core.sources import At, Source


@addressing
def patch_element(at: At, rows: Source, window: Window, sizes: tuple[int, int, int], *output_size: Int) -> Value:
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
