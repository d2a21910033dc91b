"""Implicit im2col: the matrix of patches as a formula, so that a GEMM reads it straight from the image."""

from opwright import ir
from opwright.ir import Int, Value
from opwright.kernels.conv.window import Window
from opwright.kernels.core import views
from opwright.kernels.core.formula import addressing
from opwright.kernels.core.sources import At, Source


@addressing
def patch_element(at: At, rows: Source, window: Window, sizes: tuple[int, int, int], *places: Int) -> Value:
    (image, group, place, depth), (channels, live, run) = at, sizes
    corner = views.unravel(place, places)
    tap = views.unravel(depth // run, window.kernel)
    along = depth % run
    *outer, column = (i * s + k * d for i, s, k, d in zip(corner, window.stride, tap, window.dilation))
    element = rows[(image, group, *outer, column * channels + along)]
    return element if live == run else ir.where(along < live, element, 0)
