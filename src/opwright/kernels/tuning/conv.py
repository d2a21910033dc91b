"""The choice of a convolution's algorithm and layout."""

from opwright.kernels.tuning.family import ByFamily

#: With fewer output channels in a group, or fewer terms in a sum, an implicit GEMM would mostly multiply padding.
CONV_GEMM_MIN_OUTPUTS = ByFamily(cpu=4, gpu=5)
CONV_GEMM_MIN_TERMS = 16
#: On a CPU fewer terms will do beside many output channels: the least of those, and of the terms.
CONV_GEMM_CPU_MIN_SHALLOW = (32, 8)
#: A direct convolution takes sums of up to this many terms even if there are too few results to fill the device.
CONV_DIRECT_SHORT_SUM = 256
#: A GEMM loads along K in vectors of up to this many elements, so each contiguous run is padded to a multiple of it.
CONV_K_ALIGNMENT = ByFamily(cpu=16, gpu=8)
#: A row of taps is copied into the channels, in place of padding those, if K then shrinks to this part or less.
CONV_ROW_OF_TAPS_MAX_K = 0.7
#: The side of a GEMM's usual tile, and of its narrowest, for estimating how much of its work is padding.
CONV_GPU_TILE = 128
CONV_GPU_NARROW_TILE = 64
#: A transpose takes as long as this many of a GEMM's multiply-adds, for each element and for its launch. By whether
#: the GEMM is of 16-bit floats.
CONV_GPU_TRANSPOSE_COSTS = {True: (500, 1 << 30), False: (50, 1 << 26)}
#: Over an image of at least this size, K takes all the taps of this many channels before the next channels. A tile's
#: loads of one pixel then come close together, while that is still in the L2 cache.
CONV_GPU_BLOCKED_MIN_BYTES = 16 << 20
CONV_GPU_CHANNEL_BLOCK = 64
#: A window over a channels-last image is unrolled along its last axes, up to this many taps in all.
CHANNELS_LAST_UNROLLED_TAPS = 9
#: TMA gathers the patches of an image of at least this size. A smaller one goes by `cp.async`.
CONV_WGMMA_TMA_MIN_BYTES = 128 << 10
#: For that, each tap's channels are padded to a multiple of 64, if K then grows by no more than this factor.
CONV_WGMMA_TMA_MAX_K = 1.2
#: From this many channels in a group, a transposed convolution on tensor cores is a sub-pixel convolution.
CONV_SUB_PIXEL_MIN_CHANNELS = 32
#: A weight's gradient copies the image for each tap of an axis, if shifts would lengthen it by more than this part.
CONV_GRADIENT_MAX_MARGIN = 0.15
