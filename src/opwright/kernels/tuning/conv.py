"""The choice of a convolution's algorithm and layout."""

#: With fewer output channels in a group, or fewer terms in a sum, an implicit GEMM would mostly multiply padding.
CONV_GEMM_MIN_OUTPUTS = 4
CONV_GEMM_MIN_TERMS = 16
#: A direct convolution takes sums of up to this many terms even if there are too few results to fill the device.
CONV_DIRECT_SHORT_SUM = 256
