"""The choice of a convolution's algorithm and layout."""

from opwright.kernels.tuning.family import ByFamily

#: With fewer output channels in a group, or fewer terms in a sum, an implicit GEMM would mostly multiply padding.
CONV_GEMM_MIN_OUTPUTS = 4
CONV_GEMM_MIN_TERMS = 16
#: A direct convolution takes sums of up to this many terms even if there are too few results to fill the device.
CONV_DIRECT_SHORT_SUM = 256
#: A GEMM loads along K in vectors of up to this many elements, so each contiguous run is padded to a multiple of it.
CONV_K_ALIGNMENT = ByFamily(cpu=16, gpu=8)
#: A row of taps is copied into the channels, in place of padding those, if K then shrinks to this part or less.
CONV_ROW_OF_TAPS_MAX_K = 0.7
#: With an NCHW result each image has a GEMM of its own, unless its positions fill under this part of such tiles.
CONV_GPU_TILE_POSITIONS = 128
CONV_GPU_MIN_TILE_USE = 0.7
#: A window over a channels-last image is unrolled along its last axes, up to this many taps in all.
CHANNELS_LAST_UNROLLED_TAPS = 9
#: TMA gathers the patches of an image of at least this size. A smaller one goes by `cp.async`.
CONV_WGMMA_TMA_MIN_BYTES = 128 << 10
#: For that, each tap's channels are padded to a multiple of 64, if K then grows by no more than this factor.
CONV_WGMMA_TMA_MAX_K = 1.2
