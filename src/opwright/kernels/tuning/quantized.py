"""Quantised matmuls on a GPU."""

#: Up to this M, one quantised GEMV for each row of `x` beats any GEMM tile, though each reads all the weights.
QMATVEC_GPU_MAX_M = 8
#: One full workgroup on each SM quantises the activations the fewest times. It was the fastest on an H200.
QMATVEC_GPU_GROUP_SIZE = 1024
#: Units of weights that a thread prefetches for its next iteration. It takes twice as many if codes are under 4 bits.
QMATVEC_GPU_UNITS_IN_FLIGHT = 2
#: The factor by which K may grow when it is rounded up to a multiple of the lane group.
QMATVEC_GPU_MAX_PADDING = 1.15
#: (M, N, split-K, stages) of the dequantising wgmma GEMM, and the nanoseconds that an SM of an H100 takes for each 128
#: of K.
GEMM_WGMMA_DEQUANT_TIMES = {
    (256, 128, 1, 3): 1750,
    (128, 128, 1, 4): 1130,
    (64, 128, 1, 4): 870,
    (128, 64, 2, 3): 700,
    (64, 64, 2, 4): 500,
    (32, 64, 4, 4): 340,
}
