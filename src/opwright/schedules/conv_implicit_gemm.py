"""Implicit GEMM convolution: the filters times an im2col matrix that is never stored.

K runs over the taps and, within each, over the channels. So a GEMM loads whole vectors from a channels-last (NHWC)
image, and any other image is first copied into that layout. A 1x1 convolution is a plain GEMM in either layout.

A GEMM's result is row-major, so the order of its operands picks the result's layout. With the filters as M there is one
GEMM for each image, which gives NCHW. With the pixels of all images as M there is one in all, which gives NHWC.
"""

from math import prod

from opwright.compiler import primitives
from opwright.ir import DType, wgmma
from opwright.kernels import tuning
from opwright.kernels.conv import im2col, im2col_tma
from opwright.kernels.conv.window import Window
from opwright.kernels.core.launch import ceil_div
from opwright.schedules.channels_last import as_pixels, channels_to_end, channels_to_front, has_small_positions
from opwright.schedules.padding import zero_padded
from opwright.sizes import typical
from opwright.tensors.dtypes import plain_dtype
from opwright.tensors.tensor import Tensor, broadcast_to


def filters_by_pixels(x: Tensor, weight: Tensor, groups: int, window: Window, dtype: DType) -> Tensor:
    """The sums as [batch, groups, output channels of a group, output positions]."""
    filters, patches = _operands(x, weight, groups, window, per_image=True)
    return primitives.matmul(broadcast_to(filters, (x.shape[0], *filters.shape)), patches, dtype)


def pixels_by_filters(x: Tensor, weight: Tensor, groups: int, window: Window, dtype: DType) -> Tensor:
    """The sums as [groups, batch x output positions, output channels of a group]."""
    filters, patches = _operands(x, weight, groups, window, per_image=False)
    return primitives.matmul(patches, filters, dtype).reshape(groups, -1, filters.shape[1])


def _operands(x: Tensor, weight: Tensor, groups: int, window: Window, per_image: bool) -> tuple[Tensor, Tensor]:
    """The filters as [groups, outputs, K], and the patches.

    Those are [batch, groups, output positions, K] if the GEMM is `per_image`, and else [groups, pixels..., K].
    """
    channels = weight.shape[1]
    weight = channels_to_end(weight).reshape(groups, -1, *window.kernel, channels)
    pointwise = prod(window.kernel) == 1 and not any(window.before + window.after)
    readable = _is_readable(x, channels)
    if pointwise and not (readable and prod(window.stride) > 1):
        filters = weight.reshape(groups, -1, channels)
        patches = _pointwise(x, window, per_image).reshape(x.shape[0], groups, channels, -1).transpose(0, 1, 3, 2)
    elif has_small_positions(x, window) and (readable or not x.device.capabilities.is_cpu):
        return _masked(x, weight, window, per_image)
    else:
        filters, patches = _padded(x, weight, window)
    return filters, patches if per_image else patches.transpose(1, 0, 2, 3)


def _pointwise(x: Tensor, window: Window, per_image: bool) -> Tensor:
    """The pixels that a 1x1 convolution uses, copied to channels-last unless they are a matrix as they are."""
    if prod(window.stride) == 1 and (per_image or x.shape[0] == 1 or as_pixels(x) is not None):
        return x
    x = x[(..., *(slice(None, None, step) for step in window.stride))]
    return channels_to_front(primitives.rearranged(channels_to_end(x), fuses=True))


def _alignment(x: Tensor) -> int:
    return tuning.CONV_K_ALIGNMENT.on(x.device.capabilities)


def _aligned(count: int, x: Tensor) -> int:
    return ceil_div(count, _alignment(x)) * _alignment(x)


def _is_readable(x: Tensor, channels: int) -> bool:
    """Whether a GEMM can load aligned vectors of a group's channels straight from `x`."""
    pixels = as_pixels(x)
    if pixels is None or channels % _alignment(x):
        return False
    return pixels._layout.align == 16 and pixels._layout.strides[0] * plain_dtype(x.dtype).itemsize % 16 == 0


def _by_group(x: Tensor, groups: int) -> Tensor:
    """[batch, channels, ...] as [batch, ..., groups, channels of a group]."""
    x = channels_to_end(x)
    return x.reshape(*x.shape[:-1], groups, -1)


def _stored(x: Tensor, length: int) -> Tensor:
    """`x` in row-major memory, with its last axis padded to this length."""
    if x.shape[-1] < length:
        return zero_padded(x, [*[(0, 0)] * (x.ndim - 1), (0, length - x.shape[-1])])
    return x if x._layout.contiguous else primitives.rearranged(x, fuses=True)


def _masked(x: Tensor, weight: Tensor, window: Window, per_image: bool) -> tuple[Tensor, Tensor]:
    """The operands, with patches that mask the taps outside the image. `weight` is [groups, outputs, ..., channels]."""
    groups, outputs, *kernel, channels = weight.shape
    output_size = window.output_size(x.shape[2:])
    image = _by_group(x, groups)
    if _aligned(kernel[-1] * channels, x) <= tuning.CONV_ROW_OF_TAPS_MAX_K * kernel[-1] * _aligned(channels, x):
        # Padding so few channels would leave K mostly zeros. So a row of taps becomes the channels of one pixel.
        weight = weight.reshape(groups, outputs, *kernel[:-1], 1, -1)
        shape = (*image.shape[:-3], output_size[-1], groups, _aligned(weight.shape[-1], x))
        image = primitives.indexed(im2col.row_of_taps, shape, image, window, (channels,), dtype=x.dtype)
        window = Window(*((*field[:-1], last) for field, last in zip(window, (1, 1, 1, 0, 0))))
    elif not _is_readable(x, channels):
        image = _stored(image, _aligned(channels, x))
        image = image if image._layout.align == 16 else primitives.rearranged(image)
    channels = image.shape[-1]
    run = _run(image, window)
    block = _block(image, window, run)
    filters = _packed(weight, run, block)
    sizes = (x.shape[0], *output_size, *image.shape[1:-2])
    operands = (image.reshape(-1, groups * channels), window, (channels, run, block), *sizes)
    rows = (x.shape[0], groups, prod(output_size)) if per_image else (groups, x.shape[0] * prod(output_size))
    shape = (*rows, filters.shape[-1])
    return filters, primitives.indexed(im2col.patch_element, shape, *operands, dtype=x.dtype, reads_memory=True)


def _run(image: Tensor, window: Window) -> int:
    """How much of K a tap takes: its channels, or a few more if TMA can then gather the patches."""
    *_, groups, channels = image.shape
    padded = ceil_div(channels, wgmma.SWIZZLE_WIDTH) * wgmma.SWIZZLE_WIDTH
    by_tma = image.nbytes == 2 * image.size and im2col_tma.takes(image.device.capabilities, window, image.nbytes)
    return padded if by_tma and groups == 1 and padded <= tuning.CONV_WGMMA_TMA_MAX_K * channels else channels


def _block(image: Tensor, window: Window, run: int) -> int:
    """How many channels K takes through all the taps, before it goes on to the next."""
    large = typical(image.nbytes) >= tuning.CONV_GPU_BLOCKED_MIN_BYTES and not image.device.capabilities.is_cpu
    fits = run % tuning.CONV_GPU_CHANNEL_BLOCK == 0 and prod(window.kernel) > 1
    return tuning.CONV_GPU_CHANNEL_BLOCK if large and fits else run


def _packed(weight: Tensor, run: int, block: int) -> Tensor:
    """[groups, outputs, ..., channels] as [groups, outputs, K], in the order of `im2col.Patches`."""
    groups, outputs, *_, channels = weight.shape
    if block < run:
        weight = weight if channels == run else _stored(weight, run)
        weight = weight.reshape(groups, outputs, -1, run // block, block).transpose(0, 1, 3, 2, 4)
    return _stored(weight, block).reshape(groups, outputs, -1)


def _padded(x: Tensor, weight: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """As `_masked`, from a padded copy of the image. In that, a row of taps is one contiguous run of memory."""
    groups, outputs, *kernel, channels = weight.shape
    adjacent_taps = kernel[-1] if window.dilation[-1] == 1 else 1
    used = adjacent_taps * channels
    run = _aligned(used, x)
    filters = _stored(_stored(weight, channels).reshape(groups, outputs, -1, used), run).reshape(groups, outputs, -1)
    output_size = window.output_size(x.shape[2:])
    after = list(window.after)
    after[-1] += ceil_div(run - used, channels)  # so that the last run may be loaded whole
    image = _by_group(x, groups).transpose(0, -2, *range(1, x.ndim - 1), -1)
    image = zero_padded(image, [(0, 0), (0, 0), *zip(window.before, after), (0, 0)])
    runs = window._replace(kernel=(*kernel[:-1], kernel[-1] // adjacent_taps))
    operands = (image.reshape(*image.shape[:-2], -1), runs, (channels, used, run), *output_size)
    shape = (x.shape[0], groups, prod(output_size), filters.shape[-1])
    return filters, primitives.indexed(im2col.padded_patch_element, shape, *operands, dtype=x.dtype)
