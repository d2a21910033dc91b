"""TMA's im2col mode, in which Hopper gathers a tile of patches by itself: 64 channels of one tap, for a run of outputs.

So one thread feeds a convolution's GEMM, where `cp.async` takes a warpgroup that works out every address.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from opwright import ir
from opwright.ir import Capabilities, Int, tma, wgmma
from opwright.kernels import tuning
from opwright.kernels.conv.im2col import Patches, patch_element
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import Arguments
from opwright.kernels.core.sources import Indexed, Source, Stored
from opwright.sizes import typical

#: For 1, 2 and 3 spatial axes, the bits in which TMA takes a padding or a tap's offset.
_OFFSET_BITS = (16, 8, 5)
_MOST_STRIDE = 8


def takes(capabilities: Capabilities, window: Window, image_bytes: int) -> bool:
    """Whether it can gather this window's patches, if each tap is a multiple of 64 along K."""
    limit = 1 << _OFFSET_BITS[len(window.kernel) - 1] - 1
    fits = max(*window.spans, *window.before, *window.after) < limit and max(window.stride) <= _MOST_STRIDE
    return capabilities.wgmma and fits and typical(image_bytes) >= tuning.CONV_WGMMA_TMA_MIN_BYTES


class Gather(NamedTuple):
    tensor: tma.TensorMap
    #: It has no image, and its sizes are the kernel's arguments.
    patches: Patches

    @staticmethod
    def of(source: Source, rows: int, arguments: Arguments) -> "Gather | None":
        """For tiles of this many rows, if the source is an im2col matrix that TMA can gather."""
        if not isinstance(source, Indexed) or source.formula.function is not patch_element:
            return None
        patches = Patches.of(*source.operands)
        image, window = patches.image, patches.window
        if not isinstance(image, Stored) or patches.block % wgmma.SWIZZLE_WIDTH:
            return None
        if image.strides[0] < image.shape[1] or not takes(arguments.capabilities, window, image.nbytes):
            return None
        extents = (image.shape[1], *patches.input_size[::-1], patches.images)
        strides = [image.strides[0] * prod(extents[1:axis]) for axis in range(1, len(extents))]
        upper = tuple(after - span + 1 for after, span in zip(window.after, window.spans))
        box = tma.PixelBox(tuple(-before for before in window.before[::-1]), upper[::-1], window.stride[::-1])
        array = arguments.buffer(image.buffer, image.dtype, image.nbytes)
        tensor = tma.TensorMap(array, _counts(extents, arguments), _counts(strides, arguments), rows, box)
        sizes = {"images": tensor.extents[-1], "output_size": _counts(patches.output_size, arguments)}
        return Gather(tensor, patches._replace(image=None, input_size=(), **sizes))  # type: ignore[arg-type]

    def coordinates(self, at: Sequence[Int]) -> tuple[Int, ...]:
        """What `tma.load` takes for the tile whose first element this is."""
        window = self.patches.window
        number, output, tap, channel = self.patches.locate(tuple(map(ir.value_of, at)))
        origin = [i * stride - before for i, stride, before in zip(output, window.stride, window.before)]
        offsets = [k * dilation for k, dilation in zip(tap, window.dilation)]
        return channel, *origin[::-1], number, *offsets[::-1]


def _counts(sizes: Sequence[Int], arguments: Arguments) -> tuple[Int, ...]:
    return tuple(arguments.count(size) for size in sizes)  # type: ignore[arg-type]
